"""Matching a plan's rows with the answers that were already paid for."""

from collections.abc import Generator, Iterator
from contextlib import closing
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa

from deuz_airflow.table.answers.records import Mask, as_columns, has_status, make_records, read_answers
from deuz_airflow.table.answers.retry import RetryPolicy
from deuz_airflow.table.chunks import CHUNK_BYTES, merged
from deuz_airflow.table.columns import TOKENS
from deuz_airflow.table.environment import Locate, Location
from deuz_airflow.table.output.footer import Footer
from deuz_airflow.table.output.published import answers_in
from deuz_airflow.table.plan.lenders import open_lenders
from deuz_airflow.table.state.experience import Experience
from deuz_airflow.table.state.folder import StateFolder
from deuz_airflow.table.state.holds import read_holds
from deuz_airflow.table.state.index import Index
from deuz_airflow.table.state.keys import find
from deuz_airflow.table.state.packing import Indices
from deuz_airflow.table.state.records import AnswerFile, Batch

_LEAST_RECORD_BYTES = 150


class Matching:
    """Starts with every leading row wanted, and crosses rows off as answers are shown to it."""

    def __init__(self, index: Index, policy: RetryPolicy) -> None:
        self.index = index
        self._policy = policy
        self.wanted = index.leads()
        self.covered: dict[str, Indices] = {}
        """By token, the wanted row that each of a batch's requests will answer, or -1."""
        self.truncated = np.zeros(len(index), bool)
        """The rows whose answer was cut off under a lower cap than today's."""
        self.warnings: list[str] = []
        self.lent: list[Experience] = []
        """Of the other outputs that were read, in order."""

    def cross_off(self, chunks: Iterator[pa.RecordBatch]) -> None:
        final, truncated = [], []
        for chunk in chunks:
            is_final = self._policy.is_final(chunk)
            final.append(chunk["key"].filter(is_final))
            truncated.append(chunk["key"].filter(has_status(chunk, ["truncated"]) & ~is_final))
        self.wanted[self._rows_of(final)] = False
        self.truncated[self._rows_of(truncated)] = True
        self._spare_parts()

    def _spare_parts(self) -> None:
        """Nothing below a merge that has its answer is wanted, unless another group needs it."""
        index = self.index
        if index.tree:
            needed = np.zeros(len(index), bool)
            needed[index.leader[index.tree.needed(self.wanted[index.leader])]] = True
            self.wanted &= needed

    def _rows_of(self, keys: list[pa.Array]) -> Indices:
        rows = find(pa.concat_arrays(keys), self.index.key) if any(map(len, keys)) else np.empty(0, np.int32)
        return rows[rows >= 0]

    def cross_off_state(self, folder: StateFolder, answers: list[AnswerFile], in_flight: list[Batch]) -> None:
        """Cross off what is stored, and note in `covered` what the batches in flight will answer."""
        files = [file for file in answers if not file.ignored]
        self.cross_off(chunk for file in files for chunk in read_answers(folder, file, self._policy.columns))
        for batch in in_flight:
            rows = find(read_holds(folder, batch)["key"], self.index.key)
            self.covered[batch.token] = np.where(np.append(self.wanted, False)[rows], rows, -1).astype(np.int32)

    @property
    def unsent(self) -> Mask:
        """The wanted rows that no batch in flight will answer."""
        unsent = self.wanted.copy()
        for rows in self.covered.values():
            unsent[rows[rows >= 0]] = False
        return unsent

    def experience(
        self, job: str, fingerprints: dict[str, str], footer: Footer | None, stored: Experience | None
    ) -> Experience | None:
        """What the job showed when it last succeeded: by the state, else the output, else the last other output."""
        own = footer.experience_of(job, fingerprints) if footer else None
        return next((each for each in (stored, own, *reversed(self.lent)) if each and each.job == job), None)

    def borrow(self, others: Generator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        """Take, at no cost, the answers that other outputs have for rows that are wanted and not on their way."""
        needed = np.flatnonzero(self.unsent)
        with closing(others):
            # A search costs by the rows needed, so records are gathered until there may be enough to end it.
            while len(needed) and (records := next(merged(others, _enough_for(len(needed))), None)):
                records = records.filter(has_status(records, ["succeeded"]) & self._policy.is_final(records))
                found = find(self.index.key.take(needed), records["key"])
                self.wanted[needed[found >= 0]] = False
                needed, taken = needed[found < 0], records.take(found[found >= 0])
                free = dict.fromkeys([*TOKENS, "cost_usd", "attempts"], 0) | {"reported_cost_usd": None, "reused": True}
                yield make_records(taken.num_rows, as_columns(taken) | free)
        self._spare_parts()

    def other_outputs(
        self, reuse_from: Any, locate: Locate, own: Location | None, *, simulated: bool
    ) -> Generator[pa.RecordBatch]:
        with closing(open_lenders(map(locate, reuse_from), own)) as lenders:
            for url, at_place in groupby(lenders, lambda lender: lender.place.url):
                found = False
                for _, is_own, opened in at_place:
                    found |= is_own or opened is not None
                    if opened and (simulated or not opened.footer.simulated):
                        self.lent += filter(None, [opened.footer.experience])
                        yield from answers_in(*opened)
                if not found:
                    self.warnings.append(f"reuse_from finds no output of ours at {url}, so it saves nothing.")


def _enough_for(rows: int) -> int:
    return min(CHUNK_BYTES, rows * _LEAST_RECORD_BYTES)
