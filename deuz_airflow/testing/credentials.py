"""Who a call comes from: keys, signatures, and the credentials that expire."""

import secrets
from collections.abc import Callable
from typing import NamedTuple

from .host import Host
from .sigv4 import Signature, signature_of
from .switches import Switches
from .wire import Call, Rejection

MAIN_ACCOUNT = "main"


class Session(NamedTuple):
    """Temporary AWS credentials."""

    key: str
    secret: str
    token: str
    expires_at: float


class Credentials:
    def __init__(self, switches: Switches, now: Callable[[], float]) -> None:
        self._switches, self._now = switches, now
        self._accounts: dict[str, str] = {}
        """The account of each key besides `api_key`."""
        self._token_expiries: dict[str, float] = {}
        self._sessions: dict[str, Session] = {}
        self.given_out: list[str] = []

    def new_key(self, same_account: bool) -> str:
        number = len(self._accounts) + 2
        key = f"simulated-key-{number}"
        self._accounts[key] = MAIN_ACCOUNT if same_account else f"account-{number}"
        return key

    def new_token(self) -> str:
        token = _made_up("key")
        self._token_expiries[token] = self._now() + self._switches.token_seconds
        self.given_out.append(token)
        return token

    def new_session(self) -> Session:
        expires_at = self._now() + self._switches.token_seconds
        session = Session(_made_up("key"), _made_up("secret"), _made_up("session"), expires_at)
        self._sessions[session.key] = session
        self.given_out += [session.secret, session.token]
        return session

    def account(self, host: Host, call: Call) -> str:
        try:
            if host.signing_service and (signature := signature_of(call)):
                return self._signer(host, host.signing_service, call, signature)
            return self._bearer(host, call)
        except Rejection:
            if self._switches.require_key:
                raise
            return MAIN_ACCOUNT

    def _bearer(self, host: Host, call: Call) -> str:
        given = next((call.headers[name] for name in host.key_headers if name in call.headers), "")
        if not given:
            raise Rejection(*(host.no_key or host.bad_key))
        key = given.removeprefix("Bearer ")
        if host.takes_tokens and key != given and key in self._token_expiries:
            self._check_expiry(host, self._token_expiries[key])
            return MAIN_ACCOUNT
        return self._owner(host, key)

    def _signer(self, host: Host, service: str, call: Call, signature: Signature) -> str:
        if session := self._sessions.get(signature.key):
            if call.headers.get("x-amz-security-token") != session.token:
                raise Rejection(*host.bad_key)
            self._check_expiry(host, session.expires_at)
            account, secret = MAIN_ACCOUNT, session.secret
        else:
            account, secret = self._owner(host, signature.key), self._switches.secret_key
        if not signature.fits(call, service, secret):
            message = "The request signature we calculated does not match the signature you provided."
            raise Rejection(403, message, "InvalidSignatureException")
        return account

    def _owner(self, host: Host, key: str) -> str:
        account = MAIN_ACCOUNT if key == self._switches.api_key else self._accounts.get(key)
        if account is None:
            raise Rejection(*host.bad_key)
        return account

    def _check_expiry(self, host: Host, expires_at: float) -> None:
        if self._now() >= expires_at:
            raise Rejection(*host.expired_key)


def _made_up(kind: str) -> str:
    return f"simulated-{kind}-{secrets.token_hex(12)}"
