"""Which URL is called with which credentials. No secret leaves this module except in a header to that URL."""

import hashlib
import os
import re
from collections.abc import Mapping
from functools import cached_property, lru_cache
from typing import Any
from urllib.parse import urlsplit

import httpx

from deuz_airflow.core.errors import BatchError
from deuz_airflow.core.providers.base import Place
from deuz_airflow.core.providers.host import Host
from deuz_airflow.core.wire.clouds import open_cloud

_KEY_HEADERS = ("authorization", "api-key", "x-api-key", "x-goog-api-key")
_ACCOUNT_HEADERS = (*_KEY_HEADERS, "openai-organization", "openai-project", "anthropic-workspace-id")
_SECRET_HEADER = re.compile(r"auth|key|token|secret|cookie|password")
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_SIMULATOR_KEY = "simulated-key"
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
# Local servers take any key, and blanking a key such as "x" would garble every message.
_SHORTEST_SECRET = 6
_SECRETS_KEPT = 64


class Credentials:
    """A base URL and the headers for it. With an API key this is cheap, as thousands are built on one event loop."""

    def __init__(
        self,
        host: Host,
        api_key: str | None,
        base_url: str | None,
        headers: Mapping[str, str] | None,
        cloud: Mapping[str, Any] | None = None,
    ) -> None:
        self.headers = host.headers | _checked(headers) if headers else dict(host.headers)
        has_key = bool(api_key) or any(name in self.headers for name in _KEY_HEADERS)
        in_cloud = open_cloud(host, cloud)
        given_url = base_url or os.environ.get(host.base_url_variable) or host.base_url
        if not (given_url := given_url or (in_cloud.default_url() if in_cloud else None)):
            raise BatchError(f"{host.title} needs your endpoint. Give base_url, or set {host.base_url_variable}.")
        self.url, hostname = _normalize(given_url, host.api_root)

        signs_in = bool(cloud and cloud.get("credentials")) and not has_key
        if not (has_key or signs_in):
            api_key, signs_in = _from_environment(host, base_url, hostname)
        if api_key:
            api_key = _checked_value("The API key", api_key)
            self.headers[host.key_header] = f"Bearer {api_key}" if host.key_header == "authorization" else api_key
        self.has_key = has_key or signs_in or bool(api_key)
        self.sign_in = in_cloud if signs_in else None
        self.place = in_cloud.place(self.url, signs_in=signs_in) if in_cloud else Place(self.url, self.url)
        self._api_key, self._is_in_cloud = api_key, in_cloud is not None
        self._signed: list[str] = []
        """The latest secrets that signing has given."""

    def headers_for(self, request: httpx.Request) -> Mapping[str, str]:
        """For one attempt. With `sign_in` this may block."""
        if self.sign_in is None:
            return self.headers
        try:
            signed = self.sign_in.sign(request)
        except BatchError as error:
            error.args = (self.redact(str(error)),)
            raise
        self._signed = list(dict.fromkeys([*_secrets_in(signed), *self._signed]))[:_SECRETS_KEPT]
        return self.headers | dict(signed)

    @property
    def is_simulated(self) -> bool:
        if self.sign_in:
            return _SIMULATOR_KEY in str(self.headers_for(httpx.Request("GET", self.url)))
        return bool(self._api_key and self._api_key.startswith(_SIMULATOR_KEY))

    @cached_property
    def key_id(self) -> str:
        """Tells accounts apart, and is safe to store. A cloud's tokens come and go, so there it is of the place."""
        names = [self.headers.get(name, "") for name in _ACCOUNT_HEADERS]
        if self._is_in_cloud and "api-key" not in self.headers:
            # AWS takes only a role of the caller's own account.
            place, aws_account = self.place, self.place.batch_role_arn.partition(":role/")[0]
            names = [place.url, place.project, place.location, aws_account]
        return hashlib.sha256("\n".join(["deuz-airflow key", *names]).encode()).hexdigest()[:12]

    def redact(self, text: str) -> str:
        """Providers and proxies quote a rejected key back in their errors."""
        for secret in (*_secrets_in(self.headers), *self._signed):
            text = text.replace(secret, "***")
        return text


def _secrets_in(headers: Mapping[str, str]) -> list[str]:
    values = (value.rpartition(" ")[2] for name, value in headers.items() if _SECRET_HEADER.search(name.lower()))
    return [value for value in values if len(value) >= _SHORTEST_SECRET]


@lru_cache(maxsize=64)
def _normalize(base_url: str, api_root: str) -> tuple[str, str]:
    """The URL under which the API's paths go, and its host name. The error never quotes what may hold a password."""
    try:
        url = urlsplit(base_url.strip())
        _ = url.port  # raises if it is no port number
        sound = url.scheme in ("http", "https") and not re.search(r"[\s?#]", base_url.strip())
    except ValueError:
        sound = False
    if not sound or not url.hostname or "@" in url.netloc:
        raise BatchError(
            "The base URL must look like https://host/path, with no user, password or query. "
            "Give credentials as the API key or as headers."
        )
    path = url.path.rstrip("/").removesuffix(api_root).removesuffix(api_root.rpartition("/")[0])
    return f"{url.scheme}://{url.netloc}{path}{api_root}", url.hostname


def _from_environment(host: Host, base_url: str | None, hostname: str) -> tuple[str | None, bool]:
    """The vendor's usual variable, or else whether its cloud's usual credentials apply.

    Neither goes to a third party that merely speaks the vendor's protocol.
    """
    at_vendor = any(f".{hostname}".endswith(f".{domain}") for domain in host.domains)
    if base_url and not at_vendor and hostname not in _LOOPBACK:
        paired_url = os.environ.get(host.base_url_variable, "")
        if urlsplit(paired_url).hostname != hostname:
            return None, False
    key = next(filter(None, map(os.environ.get, host.key_variables)), None)
    # A proxy in front of Azure commonly adds the key itself.
    if key is None and host.cloud and (at_vendor or host.staging):
        return None, True
    if key is None and at_vendor:
        raise BatchError(
            f"There is no API key for {host.title}. Set {' or '.join(host.key_variables)}, give api_key, "
            "or in Airflow put the key in the connection's password."
        )
    return key, False


def _checked(headers: Mapping[str, str]) -> dict[str, str]:
    checked: dict[str, str] = {}
    for given_name, given_value in headers.items():
        if not _HEADER_NAME.fullmatch(given_name):
            raise BatchError("A header's name holds a space, a colon or the like. Give headers as {name: value}.")
        name, value = given_name.lower(), _checked_value(f"The header {given_name!r}", given_value)
        if name == "anthropic-beta":
            betas = (beta.strip() for beta in f"{checked.get(name, '')},{value}".split(","))
            value = ",".join(dict.fromkeys(filter(None, betas)))
        checked[name] = value
    return checked


def _checked_value(what: str, value: object) -> str:
    """The HTTP library would refuse these too, but with the secret in its message."""
    value = value.strip() if isinstance(value, str) else None
    if not value or not value.isascii() or not value.isprintable():
        raise BatchError(f"{what} must be one line of ASCII text. Look for a stray character in it.")
    return value
