"""What the model has said of a plan's rows, as something to learn from."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from deuz_airflow.core.schemas.verdicts import checked_json
from deuz_airflow.table.answers.kind import AnswerKind
from deuz_airflow.table.answers.records import has_status, read_answers
from deuz_airflow.table.output.row_answers import RowAnswers
from deuz_airflow.table.state.records import Origin, State
from deuz_airflow.table.state.snapshot import Snapshot

NONE = -1


class ModelAnswers:
    """Equal answers share a number. `given` has it for each leading row, or `NONE`."""

    def __init__(self, state: State, snapshot: Snapshot, kind: AnswerKind) -> None:
        self._kind, index = kind.for_plan(state.options, snapshot), snapshot.index
        self._numbers: dict[tuple[Any, ...], int] = {}
        self._texts: list[str] = []
        self._usd: list[float] = []
        self.given = np.full(len(index), NONE, np.int32)
        self.tried = np.zeros(len(index), bool)
        for records, rows in _records(state, snapshot):
            # A row that keeps an earlier job's answer says nothing of this job.
            is_ours = (rows >= 0) & (index.definition[rows] == 0)
            self.tried[rows[is_ours]] = True
            is_ours &= has_status(records, ["succeeded"])
            self._add(records.filter(is_ours), rows[is_ours])

    def _add(self, records: pa.RecordBatch, rows: np.ndarray) -> None:
        texts, fields, misfits = self._kind.convert(records)
        answers = zip(*(field.to_pylist() for field in fields), strict=True)
        for place, (row, answer, text) in enumerate(zip(rows.tolist(), answers, texts.to_pylist(), strict=True)):
            if place not in misfits:
                self.given[row] = number = self._numbers.setdefault(answer, len(self._numbers))
                if number == len(self._texts):
                    self._texts.append(text)
                elif len(text) < len(self._texts[number]):
                    self._texts[number] = text
        self._usd += [usd for usd in records["worth_usd"].to_pylist() if usd is not None]

    @property
    def average_usd(self) -> float | None:
        return float(np.mean(self._usd)) if self._usd else None

    @property
    def texts(self) -> pa.Array:
        """By number. Anything that the model wrote around its JSON was about another row."""
        return pa.array([checked_json(text, True) for text in self._texts], pa.string())

    def labels(self) -> tuple[list[tuple[str, Any]], np.ndarray]:
        """Each field's values, and for each answer a 1 under those that it has."""
        names = [field.name for field in self._kind.fields]
        pairs = [list(zip(names, answer, strict=True)) for answer in self._numbers]
        columns = {pair: place for place, pair in enumerate(dict.fromkeys(pair for each in pairs for pair in each))}
        matrix = np.zeros((len(pairs), len(columns)), np.float32)
        for number, each in enumerate(pairs):
            matrix[number, [columns[pair] for pair in each]] = 1
        return list(columns), matrix


def _records(state: State, snapshot: Snapshot) -> Iterator[tuple[pa.RecordBatch, np.ndarray]]:
    files = [file for file in state.answers if not file.ignored and file.origin != Origin.LOCAL]
    for file, leaders in RowAnswers(snapshot.folder, snapshot.index, files).leaders.items():
        for records in read_answers(snapshot.folder, file):
            rows, leaders = np.split(leaders, [len(records)])
            yield records, rows
