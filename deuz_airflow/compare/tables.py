"""The way in: `compare_tables`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from deuz_airflow.compare.comparison import Comparison
from deuz_airflow.compare.costs import usd_per_1000_rows
from deuz_airflow.compare.labels import FAILED, NO_VALUE, Labels
from deuz_airflow.compare.matching import KEEP_IT, natural_key, shared_rows
from deuz_airflow.compare.outputs import Output, open_outputs
from deuz_airflow.compare.questions import Question, questions
from deuz_airflow.compare.results import ComparedField, ComparedOutput, DifferingRow
from deuz_airflow.compare.scores import differing, pairs, score
from deuz_airflow.core.errors import BatchError
from deuz_airflow.core.text import counted
from deuz_airflow.table.distill_types import LOCAL
from deuz_airflow.table.environment import Environment
from deuz_airflow.table.sources.column_names import matching_columns
from deuz_airflow.table.state.packing import Indices

_MOST_DIFFERING = 100
_MOST_CHARACTERS = 300


def compare_tables(
    outputs: Any, *, key: str | Sequence[str] | None = None, expected: Mapping[str, str | None] | None = None
) -> Comparison:
    """Put outputs side by side, on the rows that they share.

    `outputs` is a path or a run's summary, a list of them, or a mapping of names to them. `key` names the columns
    that identify a row. `expected` maps each field to compare to the column of its right answers, or to None.
    """
    return compare(open_outputs(outputs, Environment().locate), key, expected)


def compare(
    outputs: list[Output], key: str | Sequence[str] | None, expected: Mapping[str, str | None] | None
) -> Comparison:
    asked = questions(outputs, expected)
    given = [key] if isinstance(key, str) else list(key or ())
    matched_on = given or natural_key(outputs, [question.gold for question in asked])
    places = shared_rows(outputs, matched_on, is_unique=bool(given))
    left_out = list(_unshared(outputs, len(places[0])))
    skipped = np.all([_has_status(*each, "skipped") for each in zip(outputs, places, strict=True)], axis=0)
    if skipped.all():
        raise BatchError("Every shared row was skipped, so there are no answers to compare.")
    if skipped.any():
        left_out.append(f"Left out: {counted(int(skipped.sum()), 'row')} that no output sent, for an empty prompt.")
    sides = [_Side(output, rows[~skipped]) for output, rows in zip(outputs, places, strict=True)]
    described = {side.output.name: side.describe() for side in sides}
    result = Comparison(
        rows=len(sides[0].rows),
        matched_on=matched_on,
        outputs=described,
        fields={},
        pairs=[],
        warnings=[*left_out, *_mixed_jobs(outputs), *_cost_caveats(list(described.values()))],
    )
    for question in asked:
        _add_field(result, question, sides, given)
    return result


class _Side:
    """An output, and where the shared rows stand in it."""

    def __init__(self, output: Output, rows: Indices) -> None:
        self.output, self.rows = output, rows
        self._succeeded = _has_status(output, rows, "succeeded")

    def describe(self) -> ComparedOutput:
        return ComparedOutput(
            path=self.output.location.url,
            models=self._distinct("model"),
            tiers=self._distinct("tier"),
            simulated=self.output.footer.simulated,
            rows=self.output.rows,
            failed=int((~self._succeeded).sum()),
            usd_per_1000_rows=usd_per_1000_rows(self.output, self.rows),
            scores={},
        )

    def codes(self, column: str, labels: Labels) -> Indices:
        return labels.encode(self.output.column(column).take(self.rows))

    def answers(self, column: str, labels: Labels) -> Indices:
        return np.where(self._succeeded, self.codes(column, labels), FAILED)

    def cells(self, key: list[str], rows: Indices) -> list[dict[str, str]]:
        output = self.output
        read = [name for name in output.inputs if name in output.footer.filled_cells] or output.inputs
        found = output.cells(list(dict.fromkeys([*map(output.find, key), *read[:3]])), self.rows[rows])
        return [{name: _cut("" if cell is None else str(cell)) for name, cell in row.items()} for row in found]

    def _distinct(self, name: str) -> list[str]:
        return sorted(self.output.added(name).take(self.rows).unique().drop_null().to_pylist())


def _add_field(result: Comparison, question: Question, sides: list[_Side], key: list[str]) -> None:
    columns = list(zip(sides, question.columns, strict=True))
    labels = Labels([side.output.schema.field(column).type for side, column in columns])
    gold = None if question.gold is None else _gold(question.gold, columns, labels, result.warnings)
    answers = {side.output.name: side.answers(column, labels) for side, column in columns}
    if gold is not None:
        for name, codes in answers.items():
            result.outputs[name].scores[question.field] = score(codes, gold, labels)
    result.pairs += pairs(question.field, answers, gold)
    rows = differing(list(answers.values()), gold)
    listed = rows[:_MOST_DIFFERING]
    examples = [
        DifferingRow(
            cells=cells,
            expected=None if gold is None or gold[row] == NO_VALUE else _cut(labels.shown(gold[row])),
            answers={name: _cut(labels.shown(codes[row])) for name, codes in answers.items()},
        )
        for row, cells in zip(listed, sides[0].cells(key, listed), strict=True)
    ]
    result.fields[question.field] = ComparedField(gold=question.gold, differing=len(rows), differing_rows=examples)


def _gold(name: str, columns: list[tuple[_Side, str]], labels: Labels, warnings: list[str]) -> Indices:
    """From the first output that has the column as an input, or else as a field, which a stronger model filled."""
    sides = [side for side, _ in columns]
    holders = [side for side in sides if matching_columns(name, side.output.inputs)]
    first, *others = holders or [side for side in sides if matching_columns(name, side.output.schema.names)] or sides
    column = first.output.find(name, KEEP_IT)
    if (first, column) in columns:
        raise BatchError(f"{name!r} holds the answers themselves. Name the column of right answers in `expected`.")
    gold = first.codes(column, labels)
    if (missing := int((gold == NO_VALUE).sum())) == len(gold):
        raise BatchError(f"The gold column {name!r} is empty on every shared row. Fill it, or leave out `expected`.")
    if missing:
        warnings.append(f"Left out of the accuracy: {counted(missing, 'row')} with no value in {name!r}.")
    for side in others:
        if changed := int((side.codes(side.output.find(name), labels) != gold).sum()):
            warnings.append(
                f"{name!r} differs on {counted(changed, 'row')} of {side.output.name!r}. "
                f"That of {first.output.name!r} is used."
            )
    return gold


def _has_status(output: Output, rows: Indices, status: str) -> NDArray[np.bool_]:
    return np.asarray(pc.equal(output.added("status"), status).to_numpy()[rows])


def _unshared(outputs: list[Output], shared: int) -> Iterator[str]:
    for output in outputs:
        if extra := output.rows - shared:
            yield f"Left out: {counted(extra, 'row')} of {output.name!r} that another output lacks."


def _cost_caveats(outputs: list[ComparedOutput]) -> Iterator[str]:
    if any(output.simulated for output in outputs):
        yield "Some or all of these answers and costs are simulated."
    if len({tier for output in outputs for tier in output.tiers} - {LOCAL}) > 1:
        yield "Some rows went in batches and some as direct calls, which cost more. That affects the dollars."


def _cut(text: str) -> str:
    return text if len(text) <= _MOST_CHARACTERS else text[:_MOST_CHARACTERS] + "…"


def _mixed_jobs(outputs: list[Output]) -> list[str]:
    distilled = [
        f"{output.name} has answers that `distill` gave locally, so its figures are not those of the model alone."
        for output in outputs
        if output.footer.local_agreement
    ]
    return distilled + [
        f"{output.name} has kept answers of earlier jobs, so its figures are not those of one job, and a field that "
        "was added since counts as wrong on those rows. Compare previews to judge a job."
        for output in outputs
        if len(output.footer.definitions) > 1
    ]
