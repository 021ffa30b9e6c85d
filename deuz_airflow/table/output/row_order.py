"""Putting answers, which lie shuffled across many files, into the order of the plan's rows.

The answers may be far larger than memory. So they are dealt into buckets of neighbouring rows in a temporary file,
and each bucket is then sorted by itself.
"""

from collections import defaultdict
from collections.abc import Generator, Iterator
from tempfile import TemporaryFile

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from deuz_airflow.table.answers.kind import AnswerKind
from deuz_airflow.table.answers.records import ANSWERS, has_status, read_answers
from deuz_airflow.table.chunks import joined, merged, row_bytes, spans
from deuz_airflow.table.output.attempts import one_for_each_row, uncounted
from deuz_airflow.table.output.late_prices import LatePrices
from deuz_airflow.table.output.row_answers import RowAnswers
from deuz_airflow.table.state.folder import StateFolder
from deuz_airflow.table.state.index import ASKED, Index
from deuz_airflow.table.state.packing import Indices
from deuz_airflow.table.state.records import AnswerFile

_DEALT = pa.schema([*ANSWERS, ("row", pa.int32())])
_RECORD_BYTES = 400
"""About what a record takes beside its text and its error."""


class RowOrder(RowAnswers):
    def __init__(self, folder: StateFolder, index: Index, files: list[AnswerFile], prices: LatePrices) -> None:
        super().__init__(folder, index, files)
        self._prices = prices

    def records(self, file: AnswerFile) -> Iterator[tuple[pa.RecordBatch, Indices]]:
        start = 0
        for chunk in merged(read_answers(self._folder, file)):
            span = slice(start, start + chunk.num_rows)
            yield self._prices.fill(uncounted(chunk, self._repeats[file][span])), self.leaders[file][span]
            start = span.stop

    def finished_texts(self, model: str) -> Iterator[str]:
        """Of the plan's rows, or if they have none, of any that the model has answered. It reads only as asked."""
        files = [file for file in self.leaders if not file.ignored]
        has_own = any((self.leaders[file] >= 0).any() for file in files)
        for chunk, leaders in (each for file in files for each in self.records(file)):
            rows = chunk.filter(has_status(chunk, ["succeeded"]) & ((leaders >= 0) | (not has_own)))
            yield from rows["text"].filter(pc.equal(rows["model"], model)).to_pylist()

    def sorted_records(self, kind: AnswerKind) -> Generator[pa.RecordBatch, None, None]:
        """One record for each row, all null where the row was never sent. No chunk ends within a group."""
        files = [file for file in self.leaders if not file.ignored]
        buckets = self._buckets(files, _RECORD_BYTES + kind.row_bytes)
        # A file with no name, so that it goes with the process, however that ends.
        with TemporaryFile(prefix="deuz-") as scratch:
            pieces = defaultdict(list)
            with pa.ipc.new_file(scratch, _DEALT) as writer:
                for number, (bucket, piece) in enumerate(self._deal(files, buckets)):
                    writer.write_batch(piece)
                    pieces[bucket].append(number)
            reader = pa.ipc.open_file(scratch, options=pa.ipc.IpcReadOptions(use_threads=False))
            for bucket, (start, stop) in enumerate(buckets):
                attempts = [pa.RecordBatch.from_pylist([], _DEALT), *map(reader.get_batch, pieces[bucket])]
                records = one_for_each_row(joined(attempts), start, stop, kind)
                unanswered = records["status"].is_null().to_numpy(zero_copy_only=False)
                is_due = self._index.kind[start:stop] == ASKED
                if self._index.tree:
                    tree = self._index.tree.within(slice(start, stop))
                    is_due &= (tree.parent < 0) & ~tree.is_merge
                assert not (unanswered & is_due).any(), "a row was never sent"
                yield records

    def _buckets(self, files: list[AnswerFile], least: int) -> list[tuple[int, int]]:
        """By each record's own size: one long answer, shared by many rows, would not show in its file's average."""
        weight = np.full(len(self._index) + 1, least, np.int32)
        for file in files:
            sizes = np.concatenate(list(map(row_bytes, read_answers(self._folder, file, ["text", "error"]))))
            np.add.at(weight, self.leaders[file], sizes.astype(np.int32))
        weights, tree = weight[self._index.leader], self._index.tree
        if tree is None:
            return spans(weights)
        groups = spans(tree.sum(weights.astype(np.int64)))
        return [(int(tree.starts[first]), int(tree.roots[stop - 1]) + 1) for first, stop in groups]

    def _deal(self, files: list[AnswerFile], buckets: list[tuple[int, int]]) -> Iterator[tuple[int, pa.RecordBatch]]:
        """Give each record to every row that shares its key."""
        edges = [0, *(stop for _, stop in buckets)]
        by_leader = np.argsort(self._index.leader, kind="stable").astype(np.int32)
        sharers = np.append(np.bincount(self._index.leader, minlength=len(self._index)), 0).astype(np.int32)
        firsts = np.cumsum(sharers, dtype=np.int32) - sharers
        for file in files:
            for chunk, leaders in self.records(file):
                counts = sharers[leaders]
                places = np.repeat(np.arange(len(leaders), dtype=np.int32), counts)
                nth = np.arange(len(places)) - (np.cumsum(counts) - counts)[places]
                rows = by_leader[firsts[leaders][places] + nth]
                order = np.argsort(rows)
                rows, places = rows[order], places[order]
                cuts = np.searchsorted(rows, edges)
                for bucket in np.flatnonzero(np.diff(cuts)).tolist():
                    part = slice(cuts[bucket], cuts[bucket + 1])
                    yield bucket, chunk.take(places[part]).append_column("row", pa.array(rows[part]))
