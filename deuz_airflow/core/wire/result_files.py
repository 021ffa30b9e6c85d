"""One download of an ended batch's results, read a block at a time, with a note of all that was wrong with it."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from typing import Any

from deuz_airflow.core.errors import CallTimeoutError, NetworkError, ServerError
from deuz_airflow.core.providers.base import BLOCK_BYTES, Call, Download, Protocol
from deuz_airflow.core.providers.codec import UNREADABLE, decode, dig, plain
from deuz_airflow.core.providers.salvage import salvage_line
from deuz_airflow.core.types.replies import Reply
from deuz_airflow.core.wire.http import Http

_LONGEST_LINE_BYTES = 64 * BLOCK_BYTES

Block = tuple[list[Any], list[Reply]]
"""The ids on the wire, and their replies."""
Source = Download | Generator[bytes, None, None]
"""At the host, or a file that is read from elsewhere."""


class ResultFiles:
    """Gives the lines that can be read. The attributes are whole once `blocks` has ended."""

    def __init__(self, http: Http, protocol: Protocol, downloads: list[Source], id_start: str) -> None:
        self._http, self._protocol, self._downloads = http, protocol, downloads
        self._prefix = id_start.encode()
        self._ends_in_junk = False
        self.fault: str | None = None
        """What shows, without any count, that this was not the provider's whole file."""
        self.corrupt = 0
        self.corrupt_with_token = False
        self.misshapen: Block = ([], [])
        """Lines that have an id, in a form that we don't know."""

    def blocks(self) -> Iterator[Block]:
        for download in self._downloads:
            self._ends_in_junk = False
            if not isinstance(download, Download):
                yield from self._file(download)
            else:
                yield from self._pages(download) if download.read_page else self._file(self._streamed(download.call))
            if self._ends_in_junk:
                self.fault = self.fault or "the download ends in something that is no result"

    def _pages(self, download: Download) -> Iterator[Block]:
        call: Call | None = download.call
        with self._noting_breaks():
            while call and download.read_page:
                lines, call = self._http.fetch(call, download.read_page)
                yield self._read_each(map(bytes, lines))

    def _streamed(self, call: Call) -> Generator[bytes]:
        with self._http.stream(call) as response:
            yield from response.iter_bytes()

    def _file(self, content: Generator[bytes]) -> Iterator[Block]:
        """Lines end at byte 0x0A only: JSON strings may hold U+2028 and its kin unescaped."""
        pieces: list[bytes] = []
        size = 0
        with self._noting_breaks(), closing(content):
            for piece in content:
                size += len(piece)
                if size >= BLOCK_BYTES and (end := piece.rfind(b"\n") + 1):
                    yield self._read(b"".join([*pieces, piece[:end]]))
                    pieces, size = [piece[end:]], len(piece) - end
                elif size > _LONGEST_LINE_BYTES:
                    self.fault = "the download is not JSONL"
                    return
                else:
                    pieces.append(piece)
        whole, _, last = b"".join(pieces).rpartition(b"\n")
        yield self._read(whole)
        # Some servers write no final newline, so only a last line that doesn't parse shows a cut.
        corrupt_before = self.corrupt
        yield self._read_each([last])
        if self.corrupt > corrupt_before:
            self._ends_in_junk = True

    @contextmanager
    def _noting_breaks(self) -> Iterator[None]:
        """So that the lines before a break are kept. A host that is down or slow says nothing about its results."""
        try:
            yield
        except NetworkError as error:
            if not error.sent or isinstance(error, CallTimeoutError):
                raise
            self.fault = "the download broke off"
        except ServerError as error:
            if error.status_code != 200:
                raise
            self.fault = "the download is not a page of results"

    def _read(self, data: bytes) -> Block:
        try:
            lines = self._protocol.line.decode_lines(data)
        except UNREADABLE:
            return self._read_each(data.split(b"\n"))
        ids = [line.custom_id for line in lines]
        if not ids or None in ids:
            return self._read_each(data.split(b"\n"))
        self._ends_in_junk = False
        return ids, list(map(self._protocol.read_line, lines))

    def _read_each(self, lines: Iterable[bytes]) -> Block:
        """The slow way, in which a bad line costs only itself."""
        readable: Block = ([], [])
        for data in filter(bytes.strip, lines):
            try:
                line = decode(self._protocol.line, data)
            except UNREADABLE as error:
                odd, block = plain(data), self.misshapen
                wire_id = next(filter(None, (dig(odd, *keys) for keys in self._protocol.ids_in_line)), None)
                reply = salvage_line(self._protocol, odd, error)
            else:
                wire_id, reply, block = line.custom_id, self._protocol.read_line(line), readable
            # An error page in JSON reads as a failed request without an id.
            if wire_id is None and (reply.usage is None or block is self.misshapen):
                self.corrupt += 1
                self._ends_in_junk = self._prefix not in data
                self.corrupt_with_token |= not self._ends_in_junk
            else:
                self._ends_in_junk = False
                block[0].append(wire_id)
                block[1].append(reply)
        return readable
