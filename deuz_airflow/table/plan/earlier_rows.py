"""The rows that an output has answered, found again by their own cells although the job has changed."""

from collections import Counter
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from deuz_airflow.core.errors import BatchError
from deuz_airflow.table.answers.kind import AnswerKind
from deuz_airflow.table.answers.quotes import without_quotes
from deuz_airflow.table.answers.records import has_status, is_local
from deuz_airflow.table.columns import CELLS_HASH
from deuz_airflow.table.options import TableOptions
from deuz_airflow.table.output.footer import Footer
from deuz_airflow.table.plan.cells import hash_cells
from deuz_airflow.table.sources.record_batches import TableStream, Wanted
from deuz_airflow.table.state.keys import KeySet, as_keys, count_occurrences, find, fingerprint, from_hex
from deuz_airflow.table.state.packing import Indices
from deuz_airflow.table.state.records import Definition

_FEWEST_ROWS_GUARDED = 20
_ABOUT_THE_ANSWER = ("output_schema", "response_format")


class Today(NamedTuple):
    """What the output is compared with."""

    options: TableOptions
    kind: AnswerKind
    definition: Definition
    fingerprints: dict[str, str]
    source_columns: Collection[str]
    prompt_columns: Collection[str]


class Basis(NamedTuple):
    """On which columns rows are compared."""

    columns: list[str]
    is_hashed: bool
    """Whether the output has their hash, and so need not have the cells."""
    is_whole: bool
    """Whether they are all that the earlier jobs and today's read."""


class Found(NamedTuple):
    """For each of some rows."""

    hashes: pa.Array
    """The request hashes, of only the rows that were found."""
    definitions: Indices
    """The place in `EarlierRows.definitions`, or -1 where the row was not found."""


def columns_that_count(footer: Footer | None, today: Today) -> list[str]:
    """A kept answer still stands for the columns that its own job read."""
    earlier = {name for definition in footer.definitions for name in definition.columns} if footer else set()
    return sorted({*today.prompt_columns, *earlier.intersection(today.source_columns)})


def basis_for(footer: Footer, names: Collection[str], today: Today) -> Basis | None:
    """None where the output, whose columns are `names`, has too little to go by."""
    wanted, then, has_hash = columns_that_count(footer, today), footer.cell_columns, footer.prefix + CELLS_HASH in names
    if has_hash and then == wanted:
        return Basis(wanted, is_hashed=True, is_whole=True)
    if set(wanted) <= set(names):
        return Basis(wanted, is_hashed=False, is_whole=bool(then) and set(then) <= set(wanted))
    if not (then and set(then) <= set(today.source_columns)):
        return None
    if set(then) <= set(names):
        return Basis(sorted({*then, *set(wanted).intersection(names)}), is_hashed=False, is_whole=False)
    return Basis(then, is_hashed=True, is_whole=False)


class EarlierRows:
    """The source's rows with equal cells are paired in order with the output's, since their answers may differ."""

    def __init__(self, parquet: TableStream, footer: Footer, today: Today, basis: Basis, keeps_local: bool) -> None:
        self._drops_local = footer.local_agreement is not None and not keeps_local
        self.footer, self.basis, self._today = footer, basis, today
        self.definitions = footer.definitions or [_definition_of_format_1(parquet, footer, today)]
        cells, hashes, places = (pa.concat_arrays(list(arrays)) for arrays in zip(*self._read(parquet), strict=True))
        self._hashes, self._places = hashes, places.to_numpy()

        # A group is named by the first row that has its cells.
        groups, requests = find(cells, cells), find(hashes, hashes)
        usable = self._can_be_kept(requests)
        if not basis.is_whole:
            # These rows differed in a column that can't be compared, so nothing tells whose answer is whose.
            usable &= ~np.isin(groups, groups[requests != requests[groups]])
        rows = np.flatnonzero(usable)
        self._rows = rows[np.argsort(groups[rows], kind="stable")].astype(np.int32)
        self._counts = np.bincount(groups[rows], minlength=len(groups)).astype(np.int32)
        self._starts, self._taken = np.cumsum(self._counts, dtype=np.int32) - self._counts, np.zeros_like(self._counts)
        self._groups = KeySet(cells)

    def _can_be_kept(self, requests: Indices) -> np.ndarray:
        """Where equal requests each have an answer, they are told apart by order, so none after a gap can be kept."""
        usable, options = self._places >= 0, self._today.options
        if options.shares_answers and self.footer.shares_answers:
            return np.asarray(usable)
        occurrences = count_occurrences(requests)
        first_gap = np.full(len(requests), 1 if self.footer.shares_answers else len(requests))
        np.minimum.at(first_gap, requests[~usable], occurrences[~usable])
        return np.asarray(occurrences < first_gap[requests])

    def find(self, cells: pa.Array) -> Found:
        """Is given the source's rows in order, each once."""
        groups = self._groups.places(cells)
        found = np.flatnonzero(groups >= 0)
        groups = groups[found]
        _, firsts, inverse = np.unique(groups, return_index=True, return_inverse=True)
        turns = self._taken[groups] + count_occurrences(firsts[inverse].astype(np.int32))
        np.add.at(self._taken, groups, 1)
        if self.basis.is_whole and self._today.options.shares_answers:
            # One more equal row shares an answer, as it would have under the earlier job.
            turns = np.minimum(turns, np.maximum(self._counts[groups] - 1, 0))
        is_paired = turns < self._counts[groups]
        rows = self._rows[(self._starts[groups] + turns)[is_paired]]
        definitions = np.full(len(cells), -1, np.int32)
        definitions[found[is_paired]] = self._places[rows]
        return Found(self._hashes.take(rows), definitions)

    def _read(self, parquet: TableStream) -> Iterator[tuple[pa.Array, pa.Array, pa.Array]]:
        """Each row's cells, its request hash, and its place in `definitions` or -1 if its answer can't be kept."""
        footer, options = self.footer, self._today.options
        # Judging every answer takes long, and only a new schema or a retry of misfits can change the verdict.
        is_judged = "invalid" in options.retry_on or any(
            footer.fingerprints.get(name) != self._today.fingerprints.get(name) for name in _ABOUT_THE_ANSWER
        )
        is_judged &= options.on_change == "keep"
        ours = ["request_hash", "status", *["job"] * bool(footer.definitions), *["text"] * is_judged]
        ours += [CELLS_HASH] * self.basis.is_hashed + ["tier"] * self._drops_local
        names = [footer.prefix + name for name in ours]
        ids = pa.array([definition.id for definition in self.definitions])
        tried, held, reasons = Counter[int](), Counter[int](), list[str]()
        for chunk in parquet.batches(Wanted([*names, *([] if self.basis.is_hashed else self.basis.columns)], ())):
            rows = chunk.select(names).rename_columns(ours)
            places = pc.index_in(rows["job"], ids).fill_null(-1).to_numpy() if footer.definitions else 0
            places = np.where(has_status(rows, ["succeeded"]), places, -1).astype(np.int32)
            if self._drops_local:
                places[is_local(rows)] = -1
            if is_judged:
                misfits = self._misfits(rows["text"], places)
                tried.update(places.tolist())
                places[list(misfits)], reasons = -1, reasons or list(misfits.values())[:1]
                held.update(places.tolist())
            cells = (
                as_keys(from_hex(rows[CELLS_HASH])) if self.basis.is_hashed else hash_cells(chunk, self.basis.columns)
            )
            yield cells, as_keys(from_hex(rows["request_hash"])), pa.array(places)
        for place in tried.keys() - held.keys() - {-1}:
            self._refuse_to_lose_all(self.definitions[place], tried[place], reasons[0])

    def _misfits(self, texts: pa.Array, places: Indices) -> dict[int, str]:
        kind, misfits = self._today.kind.for_plan(self._today.options), dict[int, str]()
        for place, definition in enumerate(self.definitions):
            rows = np.flatnonzero(places == place)
            misfits |= {int(rows[at]): why for at, why in kind.misfits_among(texts.take(rows), definition).items()}
        return misfits

    def _refuse_to_lose_all(self, definition: Definition, rows: int, reason: str) -> None:
        """A field that was only added should cost no answer."""
        fields = set(self._today.definition.fields)
        if rows >= _FEWEST_ROWS_GUARDED and definition.fields and set(definition.fields) < fields:
            raise BatchError(
                f"None of {rows:,} earlier answers fits the new schema with its added fields as None, so all would be "
                f"bought again. The first: {without_quotes(reason, None, ' '.join(fields))} Nothing was sent. Let "
                "validators and computed fields accept None, give a JSON Schema its properties at the top, or set "
                "on_change=redo.",
                "stopped",
            )


def _definition_of_format_1(parquet: TableStream, footer: Footer, today: Today) -> Definition:
    if footer.fingerprints == today.fingerprints:
        return today.definition
    fields = [name for name in today.definition.fields if name in parquet.schema.names]
    return Definition(fingerprint(footer.fingerprints), fields)
