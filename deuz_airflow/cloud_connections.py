"""The credentials of Airflow's `aws`, `google_cloud_platform` and `azure` connections. All of this may block."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from typing import Any, NamedTuple

from deuz_airflow.compat import AirflowNotFoundException, BaseHook, Connection
from deuz_airflow.core.errors import BatchError
from deuz_airflow.core.providers.host import CloudName, Host


def _aws(hooks: Any, conn_id: str) -> Any:
    hook = hooks.AwsBaseHook(conn_id, client_type="bedrock")
    return hook.get_session(region_name=hook.region_name)


def _google(hooks: Any, conn_id: str) -> Any:
    return hooks.GoogleBaseHook(gcp_conn_id=conn_id).get_credentials_and_project_id()


def _azure(hooks: Any, conn_id: str) -> Any:
    connection = BaseHook.get_connection(conn_id)
    # Without this extra, the hook gives a kind of credential that has no tokens.
    extras = connection.extra_dejson | {"use_azure_identity_object": True}
    with_tokens = SimpleNamespace(login=connection.login, password=connection.password, extra_dejson=extras)
    return hooks.AzureBaseHook(conn_id=conn_id).get_credential(conn=with_tokens)


class _Kind(NamedTuple):
    conn_type: str
    module: str
    extra: str
    read: Callable[[Any, str], Any]


_KINDS: dict[CloudName | None, _Kind] = {
    "aws": _Kind("aws", "amazon.aws.hooks.base_aws", "s3", _aws),
    "google": _Kind("google_cloud_platform", "google.common.hooks.base_google", "gcs", _google),
    "azure": _Kind("azure", "microsoft.azure.hooks.base_azure", "azure", _azure),
}


def cloud_of(conn_id: str) -> CloudName | None:
    conn_type = _connection(conn_id).conn_type
    return next((cloud for cloud, kind in _KINDS.items() if kind.conn_type == conn_type), None)


def credentials_reader(conn_id: str, host: Host) -> Callable[[], Any]:
    """It reads the connection anew each time, since someone may be renewing a token in it."""
    if (kind := _KINDS.get(host.cloud)) is None:
        raise BatchError(f"{host.title} takes an API key, not a cloud's sign-in. Remove the extra cloud_conn_id.")
    if cloud_of(conn_id) != host.cloud:
        raise BatchError(f"For {host.title}, cloud_conn_id must name a connection of type {kind.conn_type}.")
    try:
        return partial(kind.read, import_module(f"airflow.providers.{kind.module}"), conn_id)
    except ImportError:
        raise BatchError(
            f"The connection {conn_id!r} needs its provider. Install deuz-airflow[{kind.extra}]."
        ) from None


def _connection(conn_id: str) -> Connection:
    try:
        return BaseHook.get_connection(conn_id)
    except AirflowNotFoundException:
        raise BatchError(f"There is no connection {conn_id!r}, which cloud_conn_id names. Add it.") from None
