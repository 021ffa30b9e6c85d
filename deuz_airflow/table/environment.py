"""What a run needs from its surroundings. This is the plain Python form; Airflow supplies its own."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from os import PathLike
from os.path import commonprefix
from typing import TYPE_CHECKING, Any

from fsspec import AbstractFileSystem, filesystem
from upath import UPath

from deuz_airflow.core.clock import WALL_CLOCK, Clock
from deuz_airflow.core.errors import BatchError, ErrorKind
from deuz_airflow.table.addresses import Address, without_secrets
from deuz_airflow.table.stores import as_store

if TYPE_CHECKING:
    from deuz_airflow.core.wire.gateway import Gateway

PathArgument = str | PathLike[str] | UPath
Connect = Callable[[str], "Gateway"]
Locate = Callable[[PathArgument], "Location"]


@dataclass(frozen=True)
class Location:
    """A path on a file system. `url` is the form to show, and to give to `Environment.locate` again."""

    fs: AbstractFileSystem
    path: str
    url: str

    @classmethod
    def on_store(cls, fs: AbstractFileSystem, address: Address) -> "Location":
        # adlfs lets a connection string overrule the account that it is asked for.
        if address.account and (account := fs.service_client.account_name) != address.account:
            raise BatchError(
                f"{address.url} is in the storage account {address.account}, and the credentials given are for "
                f"{account}. Change one of them."
            )
        return cls(as_store(fs), address.path, address.url)

    @property
    def is_local(self) -> bool:
        return "file" in self.fs.protocol

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    def sibling(self, name: str) -> "Location":
        return Location(self.fs, self.path.removesuffix(self.name) + name, self.url.removesuffix(self.name) + name)

    def at(self, path: str) -> "Location":
        """Another path on the same file system, as its listings give it."""
        # Only the ends are swapped, since a URL may hold an account between its container and its key.
        own, other = self.path.lstrip("/"), path.lstrip("/")
        shared = len(commonprefix([own, other]))  # noqa: RUF071 - commonpath would drop a doubled slash
        return Location(self.fs, path, self.url.removesuffix(own[shared:]) + other[shared:])

    def __truediv__(self, name: str) -> "Location":
        return Location(self.fs, f"{self.path}/{name}", f"{self.url}/{name}")


@contextmanager
def opening(path: object, advice: str, *mistakes: type[Exception]) -> Iterator[None]:
    """A store may fetch a token as it is opened, so an error that is no mistake of the user's may pass."""
    try:
        yield
    except BatchError:
        raise
    except Exception as error:
        kind: ErrorKind = "invalid-request" if isinstance(error, (ImportError, ValueError, *mistakes)) else "store"
        raise BatchError(without_secrets(f"Cannot open {path}: {str(error).rstrip('.')}. {advice}"), kind) from None


@dataclass
class Environment:
    api_key: str | None = field(default=None, repr=False)
    base_url: str | None = None
    headers: Mapping[str, str] | None = field(default=None, repr=False)
    transport: Any = None
    clock: Clock = WALL_CLOCK
    context: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """Names that prompts may use beside `row` and `vars`."""
    search_path: Sequence[str] = (".",)
    """Where a relative `prompt_file` is looked for."""
    cloud: Mapping[str, Any] | None = field(default=None, repr=False)

    def connect(self, model: str, **settings: Any) -> "Gateway":
        from deuz_airflow.core.wire.gateway import Gateway

        account: dict[str, Any] = {"api_key": self.api_key, "base_url": self.base_url, "headers": self.headers}
        return Gateway(model, **account, cloud=self.cloud, transport=self.transport, clock=self.clock, **settings)

    def locate(self, path: PathArgument) -> Location:
        if address := Address.parse(path):
            return self.locate_on_store(address)
        with opening(path, "Check the scheme, or install its fsspec package."):
            found = path if isinstance(path, UPath) else UPath(path)
            if found.protocol in ("", "file", "local"):
                local = UPath(found.path).expanduser().resolve()
                return Location(local.fs, local.path, local.path)
            return Location(as_store(found.fs), found.path.rstrip("/"), str(found).rstrip("/"))

    def locate_on_store(self, address: Address) -> Location:
        """With the credentials that the store's library finds by itself."""
        if address.conn_id:
            raise BatchError(
                f"{address.url} names the Airflow connection {address.conn_id!r}, and none is read outside a task. "
                f"Remove `{address.conn_id}@` to use this process's own credentials."
            )
        with opening(address.url, f"Check the store's credentials, and install {address.extra}."):
            options = {"account_name": address.account} if address.account else {}
            return Location.on_store(filesystem(address.protocol, **options), address)

    def locate_staged(self, output: Location, url: str) -> tuple[AbstractFileSystem, str]:
        """In the output's own bucket it has the output's credentials, which a path object may have brought."""
        if url.split("/")[:3] == output.url.split("/")[:3] and (address := Address.parse(url)):
            return output.fs, address.path
        found = self.locate(url)
        return found.fs, found.path

    def locate_output(self, path: PathArgument) -> Location:
        output = self.locate(path)
        if not output.url.isprintable():
            raise BatchError(f"output_path {output.url!r} holds a control character or a line end. Remove it.")
        return output

    def database_url(self, conn_id: str) -> str:
        """The SQLAlchemy URL behind the name that a `SharedBudget` or a `SqlSource` gives."""
        if "://" not in conn_id:
            raise BatchError(f"{conn_id!r} is not a database URL. Outside Airflow, give one such as sqlite:///file.db.")
        return conn_id

    @contextmanager
    def database_connection(self, conn_id: str) -> Iterator[Any]:
        """An open DB-API connection for a `SqlSource`. Nothing is committed on it."""
        from sqlalchemy import create_engine
        from sqlalchemy.pool import NullPool

        with closing(create_engine(self.database_url(conn_id), poolclass=NullPool).raw_connection()) as connection:
            yield connection.dbapi_connection
