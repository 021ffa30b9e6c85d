"""The rows that are left to send: wanted, not answered, not in flight, and with attempts left."""

import numpy as np

from deuz_airflow.table.state.packing import Indices, unpack
from deuz_airflow.table.state.records import Batch, Run, State

_SCAN_ROWS = 1 << 18


class Backlog:
    """Follows from the journal alone. Catching up costs only the batches that changed, so many waves stay cheap."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self._max_attempts = run.plan.options.max_attempts
        todo = unpack(run.todo)
        self.total = len(todo)
        """The rows that the run's rounds have taken."""
        self.planned = self.total + len(unpack(run.waiting))
        # One place more than there are rows, where a batch's -1 entries land.
        self._reasons_not_to_send = np.ones(run.plan.rows + 1, np.int8)
        self._reasons_not_to_send[todo] = 0
        self._attempts = np.zeros(run.plan.rows + 1, np.int8)
        self._cuts = np.zeros(run.plan.rows + 1, np.int8)
        self._cuts[unpack(run.long_rows)] = 1
        self._counted: dict[str, Batch] = {}
        self._left = self._find_left()

    def catch_up(self, state: State) -> "Backlog":
        changed = [batch for token, batch in state.batches.items() if self._counted.get(token) != batch]
        for batch in changed:
            if before := self._counted.get(batch.token):
                self._count(before, -1)
            self._count(batch, 1)
            self._counted[batch.token] = batch
        if changed:
            self._left = self._find_left()
        return self

    def _count(self, batch: Batch, sign: int) -> None:
        if batch.rows:
            rows = unpack(batch.rows)
            self._reasons_not_to_send[np.delete(rows, unpack(batch.resend))] += sign
            self._attempts[np.delete(rows, unpack(batch.uncounted))] += sign
            self._cuts[rows[unpack(batch.cut_short)]] += sign

    def _find_left(self) -> np.ndarray:
        return np.asarray((self._reasons_not_to_send[:-1] == 0) & (self._attempts[:-1] < self._max_attempts))

    def __len__(self) -> int:
        return int(np.count_nonzero(self._left))

    @property
    def all_tried(self) -> bool:
        return bool(self._attempts[:-1][self._left].all())

    def attempts(self, rows: Indices) -> np.ndarray:
        return self._attempts[rows]

    @property
    def given_up(self) -> int:
        """How many rows are still worth another attempt and have none left."""
        return int(np.count_nonzero(self._reasons_not_to_send[:-1] == 0)) - len(self)

    @property
    def least_cut(self) -> tuple[int, int]:
        """The fewest times that any of the rows has been truncated, and how many rows that is true of."""
        cuts = self._cuts[:-1][self._left]
        return int(cuts.min()), int(np.count_nonzero(cuts == cuts.min()))

    def first(self, count: int, cuts: int | None = None) -> Indices:
        found, left = np.empty(0, np.int32), self._left if cuts is None else self._left & (self._cuts[:-1] == cuts)
        for start in range(int(left.argmax()) if len(left) else 0, len(left), _SCAN_ROWS):
            found = np.append(found, start + np.flatnonzero(left[start : start + _SCAN_ROWS]).astype(np.int32))
            if len(found) >= count:
                break
        return found[:count]


def spread(rows: Indices, count: int) -> Indices:
    """One from each of `count` equal stretches, and always the same one. A fixed step could meet a pattern in them."""
    count = min(count, len(rows))
    edges = np.arange(count + 1, dtype=np.int64) * len(rows) // max(count, 1)
    return rows[edges[:-1] + (np.random.RandomState(0).random(count) * np.diff(edges)).astype(np.int64)]
