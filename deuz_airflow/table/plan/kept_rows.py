"""Applies `on_change` to a source's rows as they are read, and notes what a later run needs in order to do the same.

A row that keeps its answer is given the request hash that it has in the earlier output. To every later stage it is then
a row whose request has been answered before.
"""

from collections.abc import Callable, Collection

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from deuz_airflow.core.types.requests import Content
from deuz_airflow.table.answers.records import Mask
from deuz_airflow.table.output.published import open_published
from deuz_airflow.table.plan import changes
from deuz_airflow.table.plan.cells import hash_cells
from deuz_airflow.table.plan.earlier_rows import EarlierRows, Found, Today, basis_for, columns_that_count
from deuz_airflow.table.plan.last_output import LastOutput
from deuz_airflow.table.sources.files.parquet import read_parquet
from deuz_airflow.table.state.keys import with_keys
from deuz_airflow.table.state.packing import Indices
from deuz_airflow.table.state.records import Definition
from deuz_airflow.table.terms.forecast import Forecast

_FEWEST_ROWS_GUARDED = 100


class KeptRows:
    def __init__(self, today: Today, last: LastOutput | None, carried_over: Collection[str]) -> None:
        options, self._today, self._last = today.options, today, last
        self._earlier: EarlierRows | None = None
        if last:
            with open_published(last.location, last.footer) as file:
                parquet = read_parquet(file)
                if basis := basis_for(last.footer, parquet.schema.names, today):
                    self._earlier = EarlierRows(parquet, last.footer, today, basis, last.keeps_local)
        self._keeps = self._earlier is not None and options.on_change == "keep"
        self.columns = columns_that_count(last.footer if last and self._keeps else None, today)
        self.needed_columns = {*self.columns, *(self._earlier.basis.columns if self._earlier else ())}
        self.hashes_cells = options.on_change != "redo" or not set(self.columns) <= set(carried_over)
        self.skips_prompts = self._keeps and options.shares_answers and not (options.include_prompt or options.distill)
        """Whether a row that is found needs no prompt, even if its request is the same as before."""
        self.definitions = [today.definition]
        self._row_definitions, self._changed, self._found = bytearray(), bytearray(), 0

    @property
    def row_definitions(self) -> np.ndarray:
        return np.frombuffer(self._row_definitions, np.int16)

    def look_up(self, rows: pa.RecordBatch) -> tuple[pa.Array | None, Found | None]:
        """The hashes of their cells where those are to be stored, and what the output has of them."""
        cells = hash_cells(rows, self.columns) if self.hashes_cells else None
        if self._earlier is None:
            return cells, None
        compared = self._earlier.basis.columns
        return cells, self._earlier.find(cells if compared == self.columns else hash_cells(rows, compared))

    def still_needed(self, contents: list[Content | None], found: Found | None) -> list[Content | None]:
        if not (found and self.skips_prompts):
            return contents
        return [
            content if place < 0 else None for content, place in zip(contents, found.definitions.tolist(), strict=True)
        ]

    def apply(self, hashes: pa.Array, found: Found | None) -> tuple[pa.Array, Mask]:
        """The request hashes that the rows are to have, and which of them are not today's."""
        places, changed = np.zeros(len(hashes), np.int16), np.zeros(len(hashes), bool)
        if found and self._earlier:
            earlier = with_keys(hashes, found.definitions >= 0, found.hashes)
            changed = pc.not_equal(hashes, earlier).to_numpy(zero_copy_only=False)
            self._changed += changed.data
            self._found += len(found.hashes)
            if self._keeps:
                hashes = earlier
                for place in np.unique(found.definitions[found.definitions >= 0]).tolist():
                    places[found.definitions == place] = self._place_of(self._earlier.definitions[place])
        self._row_definitions += places.data
        return hashes, changed & self._keeps

    def _place_of(self, definition: Definition) -> int:
        if definition.id not in (ids := [each.id for each in self.definitions]):
            self.definitions.append(definition)
            return len(ids)
        return ids.index(definition.id)

    @property
    def warnings(self) -> list[str]:
        """Once every row has been read."""
        fields = set(self._today.definition.fields)
        renamed = [each for each in self.definitions[1:] if set(each.fields) - fields and fields - set(each.fields)]
        return [changes.maybe_renamed(each.fields, self._today.definition.fields) for each in renamed[:1]]

    def objection(self, unanswered: Indices, forecast: Callable[[Indices], Forecast]) -> str | None:
        """Why the run must not go on to send these rows, if it must not."""
        if self._last is None or not len(unanswered):
            return None
        today, footer, rows = self._today, self._last.footer, len(self.row_definitions)
        is_same_job = (footer.definitions or [today.definition]) == [today.definition]
        is_same_job &= footer.fingerprints == today.fingerprints
        if self._earlier is None:
            is_bought_again = not is_same_job and 2 * len(unanswered) > rows
            return changes.nothing_to_go_by(self._last, today.fingerprints) if is_bought_again else None
        is_large = min(len(unanswered), footer.run_summary.succeeded) >= _FEWEST_ROWS_GUARDED
        if is_large and not (self._found or is_same_job or today.definition.columns):
            return changes.EVERY_ROW_EDITED
        if not self._keeps and len(again := unanswered[np.frombuffer(self._changed, bool)[unanswered]]):
            return changes.refusal(footer, today.fingerprints, forecast(again))
        return None
