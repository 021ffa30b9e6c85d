"""A plan's snapshot: the source as it was read, so that retries and other workers all see the same table.

`rows` holds the kept input columns and `requests` the prompts that may be needed, in the same chunks. A merge's prompt
is known only later, and lies in one of `Plan.merges`.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from deuz_airflow.core.types.requests import Content
from deuz_airflow.table.chunks import merged
from deuz_airflow.table.state.arrow_files import open_chunks
from deuz_airflow.table.state.contents import contents_in
from deuz_airflow.table.state.folder import StateFolder
from deuz_airflow.table.state.index import Index
from deuz_airflow.table.state.packing import Indices, unpack
from deuz_airflow.table.state.records import Plan

_PIECE_ROWS = 2048


def _take(chunk: pa.RecordBatch, places: Indices) -> pa.RecordBatch:
    """Neighbouring rows, as a first run sends them, need no copy."""
    return chunk.slice(places[0], len(places)) if places[-1] - places[0] == len(places) - 1 else chunk.take(places)


@dataclass(eq=False)
class Snapshot:
    """Reads a plan's files. It keeps the index and the last chunk, which the next wave most likely starts in."""

    folder: StateFolder
    plan: Plan
    _index: Index | None = None
    left_out: NDArray[np.bool_] | None = None
    """For the worker that took the snapshot: the rows whose prompt it did not store."""
    _chunk: tuple[int, pa.RecordBatch] | None = None

    @property
    def index(self) -> Index:
        if self._index is None:
            self._index = Index.read(self.folder, self.plan).with_merges_of(self.plan)
        return self._index

    def requests(
        self, rows: Indices, most: int = _PIECE_ROWS
    ) -> Iterator[tuple[list[Content], list[str | None] | None]]:
        """The contents and any per-row instructions of the given rows, which are in order.

        The pieces start small, so that a small wave does not prepare thousands of rows that it then leaves out.
        None has more than `most` rows, or is larger than a chunk.
        """
        piece = min(128, most)
        for chunk, places in self.chunks_with(rows):
            while len(places):
                taken, places = _take(chunk, places[:piece]), places[piece:]
                piece = min(piece + piece // 2, _PIECE_ROWS, most)
                instructions = taken["instructions"]
                own = instructions.to_pylist() if instructions.null_count < len(instructions) else None
                yield contents_in(taken), own

    def chunks_with(self, rows: Indices) -> Iterator[tuple[pa.RecordBatch, Indices]]:
        """Each with the places in it of the next few rows."""
        if not self.plan.merges:
            yield from self._planned(rows)
            return
        for are_merges, each in groupby(rows.tolist(), self._merges.__contains__):
            stretch = list(each)
            yield from self._merged(stretch) if are_merges else self._planned(np.array(stretch, np.int32))

    @cached_property
    def _merges(self) -> dict[int, tuple[str, int]]:
        """By row, the file and the chunk that hold its prompt."""
        files = self.plan.merges
        return {row: (file.name, place) for file in files for place, row in enumerate(unpack(file.rows).tolist())}

    def _merged(self, rows: list[int]) -> Iterator[tuple[pa.RecordBatch, Indices]]:
        places = [self._merges[row] for row in rows]
        with ExitStack() as opened:
            files = {name: opened.enter_context(open_chunks(self.folder, name)) for name in dict(places)}
            for chunk in merged(files[name].get_batch(place) for name, place in places):
                yield chunk, np.arange(len(chunk), dtype=np.int32)

    def _planned(self, rows: Indices) -> Iterator[tuple[pa.RecordBatch, Indices]]:
        starts = unpack(self.plan.chunk_starts)
        chunk_of = np.searchsorted(starts, rows, side="right") - 1
        edges = np.flatnonzero(np.diff(chunk_of)) + 1
        numbers = chunk_of[np.r_[0, edges]].tolist()
        for number, chunk, group in zip(numbers, self._read_chunks(numbers), np.split(rows, edges), strict=True):
            yield chunk, group - starts[number]

    def _read_chunks(self, numbers: list[int]) -> Iterator[pa.RecordBatch]:
        if self._chunk and self._chunk[0] == numbers[0]:
            yield self._chunk[1]
            numbers = numbers[1:]
        if numbers:
            with open_chunks(self.folder, self.plan.file("requests")) as reader:
                for number in numbers:
                    self._chunk = number, reader.get_batch(number)
                    yield self._chunk[1]
