"""The `deuz` connection: an API key or a cloud's sign-in, a base URL and headers."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import astuple, dataclass, field
from functools import cached_property
from hashlib import sha256
from importlib import import_module
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit
from weakref import WeakValueDictionary

from deuz_airflow.cloud_connections import cloud_of, credentials_reader
from deuz_airflow.compat import (
    AirflowNotFoundException,
    BaseHook,
    Connection,
    amask_secret,
    aread_connection,
    mask_secret,
    read_connection,
)
from deuz_airflow.core.errors import AuthenticationError, BatchError
from deuz_airflow.core.providers.host import Host
from deuz_airflow.core.providers.hosts import HOSTS, parse_model
from deuz_airflow.core.wire.event_loop import signing_in, start_in_turn
from deuz_airflow.provider import CLOUD_FIELDS, FORM_BEHAVIOUR, PROVIDERS

if TYPE_CHECKING:
    from deuz_airflow.core.client.client import BatchClient
    from deuz_airflow.core.wire.gateway import Gateway

_TEST_SECONDS = 10
_IN_USE: "WeakValueDictionary[bytes, Gateway]" = WeakValueDictionary()


class DeuzHook(BaseHook):
    """Opens clients with the key, base URL and headers of a `deuz` connection."""

    conn_name_attr = "deuz_conn_id"
    default_conn_name = "deuz_default"
    conn_type = "deuz"
    hook_name = "Deuz"

    def __init__(self, deuz_conn_id: str = default_conn_name) -> None:
        super().__init__()
        self.deuz_conn_id = deuz_conn_id

    @classmethod
    def get_ui_field_behaviour(cls) -> dict[str, Any]:
        """For an Airflow that does not read it from the provider's information."""
        return {name.replace("-", "_"): value for name, value in FORM_BEHAVIOUR.items()}

    def get_client(self, model: str, **options: Any) -> "BatchClient":
        """A client for one model. `options` go to `BatchClient`, such as `budget` and `prices`."""
        from deuz_airflow.core.client.client import BatchClient

        return BatchClient(model, **self._account.arguments(model), **options)

    def get_gateway(self, model: str, **options: Any) -> "Gateway":
        """The single calls that tasks are built on."""
        return self._account.gateway(model, **options)

    async def aget_gateway(self, model: str) -> "Gateway":
        """`get_gateway` for a trigger, which must not block its event loop. Triggers with equal settings share one."""
        await start_in_turn(lambda: import_module("deuz_airflow.core.wire.gateway"))
        with self._explained_if_missing():
            account = _Account.of(*await aread_connection(self.deuz_conn_id))
        await amask_secret(account.secrets)
        settings = sha256(repr((model, astuple(account))).encode()).digest()
        if (gateway := _IN_USE.get(settings)) is not None:
            return gateway
        # A cloud's library may read files or ask a server.
        may_block = account.is_for_a_cloud(parse_model(model).host)
        gateway = await signing_in(lambda: account.gateway(model)) if may_block else account.gateway(model)
        return _IN_USE.setdefault(settings, gateway)

    def test_connection(self) -> tuple[bool, str]:
        """Make one free call that needs the key. It answers within ten seconds."""
        try:
            providers = self._account.likely_providers()
        except BatchError as error:
            return False, str(error)
        # In a thread, since no timeout reaches the look-up of a host's name.
        pool = ThreadPoolExecutor(1)
        try:
            return pool.submit(self._test, providers, time.time() + _TEST_SECONDS).result(_TEST_SECONDS)
        except TimeoutError:
            return False, f"The test timed out after {_TEST_SECONDS} seconds. Check the network and the base URL."
        finally:
            pool.shutdown(wait=False)

    def _test(self, providers: list[str], end: float) -> tuple[bool, str]:
        from deuz_airflow.core.wire.deadline import calls_end_by

        faults: list[BatchError] = []
        for provider in providers:
            try:
                with calls_end_by(lambda: end), self.get_gateway(f"{provider}:any") as gateway:
                    gateway.check()
            except BatchError as error:
                faults.append(error)
                if error.retryable:
                    break
            else:
                return True, f"{gateway.base_url} accepted the key."
        return False, str(next((fault for fault in faults if isinstance(fault, AuthenticationError)), faults[0]))

    @cached_property
    def _account(self) -> "_Account":
        with self._explained_if_missing():
            account = _Account.of(*read_connection(self.deuz_conn_id))
        mask_secret(account.secrets)
        return account

    @contextmanager
    def _explained_if_missing(self) -> Iterator[None]:
        try:
            yield
        except AirflowNotFoundException:
            raise BatchError(
                f"There is no connection {self.deuz_conn_id!r}. Add one of type deuz with the API key as its "
                "password, or name another in deuz_conn_id."
            ) from None


@dataclass(frozen=True)
class _Account:
    conn_id: str
    provider: str | None
    base_url: str | None
    api_key: str | None = field(repr=False)
    headers: dict[str, Any] = field(repr=False)
    cloud_conn_id: str | None
    others: dict[str, Any] = field(repr=False)
    """The remaining extras. They are a cloud's settings, or else headers as on an HTTP connection."""

    @classmethod
    def of(cls, connection: Connection, extras: Any) -> "_Account":
        name = f"The connection {connection.conn_id!r}"
        # Any other connection's password is a secret of some other system, and must not go to a model's host.
        if connection.conn_type != DeuzHook.conn_type:
            raise BatchError(
                f"{name} is of type {connection.conn_type!r}. Give deuz_conn_id a connection of type deuz, with the "
                "API key as its password."
            )
        if not isinstance(extras, dict) or not isinstance(extras.get("headers") or {}, dict):
            raise BatchError(f'{name} has extras of the wrong shape. Write {{"headers": {{"name": "value"}}}}.')
        provider = extras.pop("provider", None) or None
        if provider not in (None, *PROVIDERS):
            raise BatchError(f"{name} names the provider {provider!r}. Choose one of {', '.join(PROVIDERS)}.")
        headers, cloud_conn_id = extras.pop("headers", None) or {}, extras.pop("cloud_conn_id", None) or None
        if cloud_conn_id and connection.password:
            raise BatchError(f"{name} has both an API key and cloud_conn_id. Remove one.")
        # Airflow's form saves its empty fields too.
        others = {key: value for key, value in extras.items() if value or key not in CLOUD_FIELDS}
        key = connection.password or None
        return cls(connection.conn_id, provider, _base_url(connection), key, headers, cloud_conn_id, others)

    def is_for_a_cloud(self, host: Host) -> bool:
        return bool(host.staging or self.cloud_conn_id)

    @property
    def secrets(self) -> list[Any]:
        """Airflow masks only extras with well-known names, and a gateway's header can be called anything."""
        others = (value for name, value in self.others.items() if name not in CLOUD_FIELDS)
        return [value for value in (self.api_key, *self.headers.values(), *others) if value]

    def arguments(self, model: str) -> dict[str, Any]:
        host = parse_model(model).host
        if self.provider not in (None, host.provider):
            raise BatchError(
                f"The connection {self.conn_id!r} holds a key for {self.provider}, and {model} runs on {host.title}. "
                "Name another connection in deuz_conn_id, or another model."
            )
        arguments = {"api_key": self.api_key, "base_url": self.base_url}
        if not self.is_for_a_cloud(host):
            return arguments | {"headers": self.headers | self.others}
        credentials = self.cloud_conn_id and credentials_reader(self.cloud_conn_id, host)
        return arguments | {"headers": self.headers, "cloud": self.others | {"credentials": credentials}}

    def gateway(self, model: str, **options: Any) -> "Gateway":
        from deuz_airflow.core.wire.gateway import Gateway

        return Gateway(model, **self.arguments(model), **options)

    def likely_providers(self) -> list[str]:
        """The protocols to test. More than one only at the user's own URL, so no vendor sees another's key."""
        if self.provider:
            return [self.provider]
        if self.cloud_conn_id and (cloud := cloud_of(self.cloud_conn_id)):
            return [name for name in PROVIDERS if HOSTS[name].cloud == cloud]
        if not self.base_url:
            raise BatchError("Choose the Provider, or give a Base URL, so that the test knows where to send the key.")
        hostname = f".{urlsplit(self.base_url).hostname}"
        known = [name for name in PROVIDERS if any(hostname.endswith(f".{domain}") for domain in HOSTS[name].domains)]
        return known or [name for name in PROVIDERS if not HOSTS[name].staging]


def _base_url(connection: Connection) -> str | None:
    """A connection that was given as a URI comes back with its port and path taken off the host."""
    if not connection.host:
        return None
    port = f":{connection.port}" if connection.port else ""
    return connection.host + port + (f"/{connection.schema}" if connection.schema else "")
