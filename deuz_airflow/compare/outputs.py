"""Finds and names the outputs to compare, and reads single columns of them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from deuz_airflow.compare.fields import field_columns
from deuz_airflow.core.errors import BatchError
from deuz_airflow.table.addresses import path_of, paths_of
from deuz_airflow.table.environment import Locate, Location
from deuz_airflow.table.output.finding import find_parquet
from deuz_airflow.table.output.footer import footer_in
from deuz_airflow.table.output.published import open_published
from deuz_airflow.table.sources.column_names import find_column
from deuz_airflow.table.state.folder import SUFFIX, open_uncached
from deuz_airflow.table.state.packing import Indices

_MOST_OUTPUTS = 12
_ANSWERS_READ = 100


class Output:
    def __init__(self, name: str, location: Location) -> None:
        self.name, self.location, footer = name, location, None
        with open_uncached(location) as file, suppress(pa.ArrowInvalid):
            metadata = pq.read_metadata(file)
            footer = footer_in(metadata, location)
        if footer is None:
            raise BatchError(f"{location.url} was not written by deuz-airflow. Give the output path of a run.")
        if footer.vector_column:
            raise BatchError(f"{location.url} holds embeddings, which have no answers to compare. Leave it out.")
        self.footer = footer
        self.has_answers = footer.run_summary.succeeded > 0
        self.rows: int = metadata.num_rows
        if not self.rows:
            raise BatchError(f"{location.url} has no rows to compare. Leave it out.")
        self.schema: pa.Schema = metadata.schema.to_arrow_schema()
        names = self.schema.names[: self.schema.names.index(self.find(footer.prefix + "status"))]
        if footer.definitions:
            self.fields = {name: footer.field_prefix + name for name in footer.definitions[0].fields}
        else:
            self.fields = field_columns(names, self._some_answers(), footer.enum_fields)
        """Each field of its output schema, and the column that holds it."""
        self.inputs = [name for name in names if name not in self.fields.values()]

    def find(self, name: str, advice: str = "") -> str:
        try:
            return find_column(name, self.schema.names)
        except BatchError as error:
            raise BatchError(f"In the output {self.name!r}: {error} {advice}".strip()) from None

    def column(self, name: str) -> pa.ChunkedArray:
        with self._open() as file:
            return file.read([name], use_threads=False)[name]

    def added(self, name: str) -> pa.ChunkedArray:
        return self.column(self.find(self.footer.prefix + name))

    def cells(self, names: list[str], rows: Indices) -> list[dict[str, Any]]:
        """A few rows, without holding the columns whole."""
        found: dict[int, dict[str, Any]] = {}
        start = 0
        with self._open() as file:
            for batch in file.iter_batches(8192, columns=names, use_threads=False):
                if len(found) == len(rows):
                    break
                here = rows[(rows >= start) & (rows < start + len(batch))]
                found.update(zip(here.tolist(), batch.take(here - start).to_pylist(), strict=True))
                start += len(batch)
        return [found.get(row, {}) for row in np.asarray(rows).tolist()]

    def _some_answers(self) -> list[str]:
        names = [self.find(self.footer.prefix + name) for name in ("text", "validated")]
        with self._open() as file:
            for batch in file.iter_batches(8192, columns=names, use_threads=False):
                if answers := batch[names[0]].filter(batch[names[1]])[:_ANSWERS_READ].to_pylist():
                    return list(answers)
        return []

    @contextmanager
    def _open(self) -> Iterator[pq.ParquetFile]:
        with open_published(self.location, self.footer) as file:
            yield pq.ParquetFile(file)


def open_outputs(given: Any, locate: Locate) -> list[Output]:
    """From a path, a folder, a glob, a summary, a list of these, or a mapping of names to them."""
    if isinstance(given, Mapping) and path_of(given) is None:
        named = [(str(name), _only(name, _locations(value, locate))) for name, value in given.items()]
    else:
        locations = list({each.url: each for each in _locations(given, locate)}.values())
        named = list(zip(_names(locations), locations, strict=True))
    if not 1 <= len(named) <= _MOST_OUTPUTS:
        raise BatchError(f"Give between 1 and {_MOST_OUTPUTS} outputs to compare, not {len(named):,}.")
    return [Output(name, location) for name, location in named]


def _locations(given: Any, locate: Locate) -> list[Location]:
    try:
        places = list(map(locate, paths_of(given)))
    except ValueError as error:
        raise BatchError(f"Mend `outputs`: {error}.") from None
    locations = []
    for place in places:
        if not (found := find_parquet(place)):
            raise BatchError(f"There is no output at {place.url}. Check the path, and that its run has finished.")
        locations += [location for location, _ in found]
    return locations


def _only(name: object, locations: list[Location]) -> Location:
    if len(locations) != 1:
        raise BatchError(f"The name {name!r} must stand for one output, not {len(locations):,}.")
    return locations[0]


def _names(locations: list[Location]) -> list[str]:
    """The shortest ends of the paths that tell them apart."""
    paths = [PurePosixPath(location.url.removesuffix(SUFFIX)).parts for location in locations]
    for depth in range(1, max(map(len, paths), default=0)):
        if len(set(names := ["/".join(parts[-depth:]) for parts in paths])) == len(paths):
            return names
    return [location.url for location in locations]
