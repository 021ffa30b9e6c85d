"""The folders in the user's bucket through which Bedrock and Vertex AI take requests and give results."""

import re
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from deuz_airflow.core.errors import BatchError
from deuz_airflow.core.providers.base import BLOCK_BYTES, Payload, StagingBatchApi
from deuz_airflow.core.types.batches import BatchStatus

Locate = Callable[[str], tuple[Any, str]]
"""From a URL to its fsspec file system, and its `bucket/key` there."""

_PART_BYTES = 8 * BLOCK_BYTES
_SPELLINGS = {"s3": ("s3", "s3a"), "gs": ("gs", "gcs")}
_FOLDER = re.compile(r"/deuz-(\d+)-[\w-]+(?=/)")


def plain_locate(url: str) -> tuple[Any, str]:
    """With the credentials that the store's library finds by itself."""
    import fsspec

    scheme, _, path = url.partition("://")
    return fsspec.filesystem(scheme), path


def locate_beside(path: Any) -> Locate:
    """A path object has its own credentials, which then serve for all of its bucket."""
    return (lambda url: (path.fs, re.sub(r"^\w+://([^/]*@)?", "", url))) if hasattr(path, "fs") else plain_locate


@dataclass(frozen=True)
class Staging:
    """Folders are named by URLs, which may hold an Airflow connection's id."""

    api: StagingBatchApi
    locate: Locate

    def is_on_its_store(self, url: str) -> bool:
        return url.partition("://")[0].lower() in _SPELLINGS[str(self.api.model.host.staging)]

    def usable_part(self, url: str) -> str:
        """The URL up to the first folder whose name the host does not take."""
        found = re.match(rf"\w+://[^/]+(/{self.api.name_pattern}(?=/|$))*", url)
        return found[0] if found else ""

    def check(self, root: str | None) -> None:
        host = self.api.model.host
        if root is None or not self.is_on_its_store(root):
            raise BatchError(
                f"{host.title} takes a batch's files through your own bucket. Give staging_path as "
                f"{host.staging}://bucket/folder."
            )
        if (usable := self.usable_part(root)) != root:
            raise BatchError(
                f"{host.title} does not take the characters in {root.removeprefix(usable + '/').partition('/')[0]!r}. "
                f"Give a staging_path of letters, digits, `-`, `_` and `.`, such as {usable}/deuz. Runs can share one."
            )

    def put(self, root: str, token: str, payload: Payload, now: float) -> str:
        folder = f"{root}/deuz-{int(now)}-{token}"
        with self._at(folder) as (fs, path), fs.open(path + self.api.INPUT, "wb", block_size=_PART_BYTES) as file:
            for block in payload:
                file.write(block)
        return folder

    def uri(self, folder: str) -> str:
        """As the host is told it."""
        with self._at(folder) as (_, path):
            return f"{self.api.model.host.staging}://{path}"

    def result_files(self, batch: BatchStatus, folder: str) -> tuple[str, ...]:
        with self._at(folder) as (fs, path):
            found = self.api.result_files(batch, _files_in(fs, path + self.api.RESULTS))
            return tuple(folder + each.removeprefix(path) for each in found)

    def read(self, url: str) -> Generator[bytes]:
        with self._at(url) as (fs, path), fs.open(path, "rb", cache_type="none") as file:
            for part in iter(partial(file.read, _PART_BYTES), b""):
                yield from (part[start : start + BLOCK_BYTES] for start in range(0, len(part), BLOCK_BYTES))

    def folders(self, root: str) -> dict[str, int]:
        """Those that `put` has made there, each with its time."""
        with self._at(root) as (fs, path):
            found = (_FOLDER.match(each.removeprefix(path)) for each in _files_in(fs, f"{path}/"))
            return {root + name[0]: int(name[1]) for name in found if name}

    def remove(self, folder: str, *, keep_results: bool = False) -> None:
        with self._at(folder) as (fs, path):
            for each in [path + self.api.INPUT] if keep_results else _files_in(fs, f"{path}/"):
                with suppress(FileNotFoundError):
                    fs.rm_file(each)

    @contextmanager
    def _at(self, url: str) -> Iterator[tuple[Any, str]]:
        try:
            yield self.locate(url)
        except BatchError:
            raise
        except Exception as error:  # The stores' libraries raise errors with no common base.
            raise BatchError(
                f"The staging folder {url} can't be used ({type(error).__name__}: {error}). Check that the bucket "
                "exists and that we may list, read, write and delete there, or give another staging_path.",
                "store",
                retryable=not isinstance(error, PermissionError | ImportError),
            ) from None


def _files_in(fs: Any, folder: str) -> list[str]:
    fs.invalidate_cache()
    return sorted(path for path in fs.find(folder) if not path.endswith("/"))
