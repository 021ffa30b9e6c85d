"""The user's buckets, where Bedrock and Vertex read their input and leave their results."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from .switches import Switches
from .wire import Rejection


class Buckets:
    def __init__(self, switches: Switches) -> None:
        self._switches = switches
        self._written: list[str] = []

    def lines(self, uri: str) -> list[bytes]:
        storage, path = self._locate(uri)
        try:
            content: bytes = storage.cat_file(path)
        except OSError as error:
            raise Rejection(400, f"The input file {uri} could not be read: {type(error).__name__}.") from error
        return content.splitlines()

    def write(self, files: Mapping[str, bytes]) -> None:
        for uri, content in files.items():
            storage, path = self._locate(uri)
            if "file" in getattr(storage, "fs", storage).protocol:
                storage.makedirs(path.rpartition("/")[0], exist_ok=True)
            storage.pipe_file(path, content)
            self._written.append(uri)

    def remove_results(self) -> None:
        while self._written:
            storage, path = self._locate(self._written.pop())
            with suppress(FileNotFoundError):
                storage.rm_file(path)

    def _locate(self, uri: str) -> tuple[Any, str]:
        import fsspec

        scheme, _, path = uri.partition("://")
        return self._switches.storage or fsspec.filesystem(scheme), path
