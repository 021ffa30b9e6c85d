"""The engine's surroundings inside Airflow: connections, object stores, databases and the task's context."""

from collections import ChainMap
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any, cast
from urllib.parse import quote, quote_plus

from deuz_airflow.compat import (
    AirflowException,
    AirflowNotFoundException,
    BaseHook,
    Context,
    ObjectStoragePath,
    has_fs,
    mask_secret,
)
from deuz_airflow.core.errors import BatchError
from deuz_airflow.core.wire.gateway import Gateway
from deuz_airflow.hooks import DeuzHook
from deuz_airflow.table.addresses import Address
from deuz_airflow.table.environment import Environment, Location, opening
from deuz_airflow.table.stores import as_store


class AirflowEnvironment(Environment):
    """Connections are looked up only when used. Without a `context`, prompts see none."""

    def __init__(self, deuz_conn_id: str = DeuzHook.default_conn_name, context: Context | None = None) -> None:
        super().__init__()
        self._hook = DeuzHook(deuz_conn_id)
        if context is not None:
            dag = context["dag"]
            self.context = ChainMap[str, Any](cast(dict[str, Any], context), dag.user_defined_macros or {})
            self.search_path = [dag.folder, *(dag.template_searchpath or ())]

    def connect(self, model: str, **settings: Any) -> Gateway:
        return self._hook.get_gateway(model, **settings)

    def locate(self, path: Any) -> Location:
        """Also takes `s3://conn_id@bucket/key`. The location's URL keeps the connection id."""
        if isinstance(path, ObjectStoragePath) and "account_name" in path.storage_options:
            raise BatchError("ObjectStoragePath misreads an Azure path that names its account. Give it as a string.")
        url = str(path) if isinstance(path, ObjectStoragePath) else path
        if address := Address.parse(url):
            return self.locate_on_store(address)
        if not isinstance(path, ObjectStoragePath) and not (isinstance(path, str) and "://" in path):
            return super().locate(path)
        with opening(path, "Check the scheme and the connection id, and install its provider.", AirflowException):
            found = path if isinstance(path, ObjectStoragePath) else ObjectStoragePath(path)
            if found.protocol in ("", "file", "local"):
                return super().locate(found.path)
            if "@" not in str(found) and not has_fs(found.protocol):
                return super().locate(url)
            return Location(as_store(found.fs), found.path.rstrip("/"), str(found).rstrip("/"))

    def locate_on_store(self, address: Address) -> Location:
        with opening(address.url, f"Check the connection, and install {address.extra}.", AirflowException):
            # Airflow has no way to pass on an account that only the path names.
            if not address.conn_id and (address.account or not has_fs(address.protocol)):
                return super().locate_on_store(address)
            root = ObjectStoragePath(f"{address.protocol}://{address.bucket}/", conn_id=address.conn_id)
            return Location.on_store(root.fs, address)

    def database_url(self, conn_id: str) -> str:
        return conn_id if "://" in conn_id else str(database_hook(conn_id).get_uri())

    @contextmanager
    def database_connection(self, conn_id: str) -> Iterator[Any]:
        opened = (
            super().database_connection(conn_id) if "://" in conn_id else closing(database_hook(conn_id).get_conn())
        )
        with opened as connection:
            yield connection


def database_hook(conn_id: str) -> Any:
    """The common-sql hook of a connection."""
    from airflow.providers.common.sql.hooks.sql import DbApiHook

    try:
        connection = BaseHook.get_connection(conn_id)
        hook = connection.get_hook()  # type: ignore[no-untyped-call]
    except AirflowNotFoundException:
        raise BatchError(f"There is no connection {conn_id!r}. Add one for the database.") from None
    except AirflowException as error:
        raise BatchError(
            f"The connection {conn_id!r} cannot be opened: {error}. Install the Airflow provider of its database."
        ) from None
    if not isinstance(hook, DbApiHook):
        raise BatchError(f"The connection {conn_id!r} is of type {connection.conn_type!r}. Name a SQL database.")
    if password := connection.password:
        # In a URL the password is quoted, and Airflow would no longer know it.
        mask_secret([password, quote(password, safe=""), quote(password, safe=" +"), quote_plus(password)])
    return hook
