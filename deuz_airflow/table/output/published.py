"""Published outputs, read back as answers."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from deuz_airflow.core.errors import BatchError
from deuz_airflow.table.answers.records import (
    COPIED,
    MAX_OUTPUT_TOKENS,
    as_columns,
    has_status,
    is_local,
    make_records,
    with_normal_stops,
)
from deuz_airflow.table.answers.vectors import vector_texts
from deuz_airflow.table.columns import ADDED, PARTS
from deuz_airflow.table.environment import Location
from deuz_airflow.table.output.footer import Footer, footer_in
from deuz_airflow.table.state.folder import open_uncached
from deuz_airflow.table.state.keys import as_keys, count_occurrences, find, from_hex, mix
from deuz_airflow.table.state.packing import Indices, unpack

_READ_BACK = ["request_hash", *COPIED]
_INDISPENSABLE = ["request_hash", "status", "text"]
_VECTORS_AT_ONCE = 512
_EARLY_MISFIT_MARK = "The answer does not fit the schema: "
"""Stored data: in an output whose footer has no `misfits`, these words start the error of each such row."""


def columns_read_back(footer: Footer) -> set[str]:
    """Those that `answers_in` reads."""
    return set(_columns_for(footer, _READ_BACK))


def _columns_for(footer: Footer, names: list[str]) -> list[str]:
    added = [footer.prefix + name for name in [*names, *[PARTS] * (footer.grouped_rows is not None)]]
    return [*added, footer.vector_column] if footer.vector_column and "text" in names else added


def read_back(location: Location, footer: Footer) -> Iterator[pa.RecordBatch]:
    with open_published(location, footer) as file:
        yield from answers_in(file, footer)


def published_hashes(file: IO[bytes], footer: Footer) -> pa.Array:
    return as_keys(b"".join(from_hex(chunk[0]) for chunk in _read_columns(file, footer, ["request_hash"])))


def answers_in(file: IO[bytes], footer: Footer, *, local: bool = False) -> Iterator[pa.RecordBatch]:
    """The model's answers as records, or else the classifier's, without rows that only repeat another."""
    hashes = published_hashes(file, footer)
    occurrences = count_occurrences(find(hashes, hashes))
    keys, start = mix(hashes, occurrences), 0
    truncated_at, misfits = unpack(footer.truncated_at), unpack(footer.misfits or b"")
    for chunk in _read_columns(file, footer, COPIED):
        if footer.misfits is None:
            is_misfit = pc.starts_with(chunk["error"], _EARLY_MISFIT_MARK).fill_null(False)
        else:
            is_misfit, misfits = _spread(misfits, chunk, "invalid")
        max_output_tokens, truncated_at = _spread(truncated_at, chunk, "truncated")
        derived = {
            "key": keys.slice(start, chunk.num_rows),
            # A misfit is checked again. It keeps its error meanwhile, to show that it had failed in this output.
            "status": pc.if_else(is_misfit.cast(pa.bool_()), "succeeded", chunk["status"]),
            MAX_OUTPUT_TOKENS: max_output_tokens,
            "worth_usd": chunk["cost_usd"],
        }
        records = with_normal_stops(make_records(chunk.num_rows, as_columns(chunk) | derived))
        # A row with no model was never sent: it is skipped or too large.
        useful = chunk["model"].is_valid().to_numpy(zero_copy_only=False) & (is_local(chunk) == local)
        if footer.shares_answers:
            useful &= occurrences[start : start + chunk.num_rows] == 0
        start += chunk.num_rows
        yield records if useful.all() else records.filter(useful)


def has_all_answers(file: IO[bytes], footer: Footer) -> bool:
    """Someone may have saved the file without some of its rows or of our columns."""
    parquet = pq.ParquetFile(file)
    has_columns = columns_read_back(footer) <= set(parquet.schema_arrow.names)
    return has_columns and parquet.metadata.num_rows == footer.run_summary.rows


def succeeded_hashes(location: Location, footer: Footer) -> pa.Array:
    """Those whose prompts are never needed again. An earlier release's answers have yet to be compared with theirs."""
    if not footer.nuls_judged:
        return as_keys(b"")
    with open_published(location, footer) as file:
        chunks = _read_columns(file, footer, ["request_hash", "status", "tier"])
        final = (chunk[0].filter(has_status(chunk, ["succeeded"]) & ~is_local(chunk)) for chunk in chunks)
        return as_keys(b"".join(map(from_hex, final)))


@contextmanager
def open_published(location: Location, footer: Footer) -> Iterator[IO[bytes]]:
    try:
        with open_uncached(location) as file:
            found = footer_in(pq.read_metadata(file), location)
            if found is None or found.version != footer.version:
                raise replaced_meanwhile(location)
            yield file
    except FileNotFoundError:
        raise replaced_meanwhile(location) from None


def _read_columns(file: IO[bytes], footer: Footer, names: list[str]) -> Iterator[pa.RecordBatch]:
    parquet = pq.ParquetFile(file)
    usable = {each.name for each in parquet.schema_arrow if each.name != footer.vector_column or each.type.num_fields}
    if set(_columns_for(footer, _INDISPENSABLE + ["tier"] * bool(footer.local_agreement))) <= usable:
        yield from read_requests(parquet, footer, names)


def read_requests(parquet: pq.ParquetFile, footer: Footer, names: list[str]) -> Iterator[pa.RecordBatch]:
    """These added columns for each row, and in place of a group that was cut, for each of its requests."""
    read = _columns_for(footer, names)
    for table in _tables(parquet, read, has_vectors=footer.vector_column in read):
        # A lender may have been saved without a column, or with another type for it, as pandas does to integers.
        found = dict(zip(table.column_names, table.columns, strict=True))
        if footer.vector_column in found:
            text = found.get(footer.prefix + "text", pa.nulls(len(table))).cast(pa.string())
            found[footer.prefix + "text"] = pc.coalesce(vector_texts(found[footer.vector_column]), text)
        columns = [found.get(footer.prefix + name, pa.nulls(len(table))).cast(ADDED.field(name).type) for name in names]
        rows, parts = pa.table(columns, names), found.get(footer.prefix + PARTS)
        yield from (rows if parts is None else _with_parts(rows, parts.combine_chunks())).to_batches()


def _tables(parquet: pq.ParquetFile, names: list[str], *, has_vectors: bool) -> Iterator[pa.Table]:
    """Vectors take many times their size while they are read."""
    for group in range(parquet.num_row_groups):
        if has_vectors:
            batches = parquet.iter_batches(_VECTORS_AT_ONCE, [group], names, use_threads=False)
            yield from (pa.Table.from_batches([batch]) for batch in batches)
        else:
            yield parquet.read_row_group(group, names, use_threads=False)


def _with_parts(rows: pa.Table, parts: pa.Array) -> pa.Table:
    if parts.null_count == len(parts):
        return rows
    whole, flat = parts.is_null(), parts.flatten()
    requests = pa.table([flat.field(name) for name in rows.schema.names], rows.schema.names).cast(rows.schema)
    owners = np.append(np.flatnonzero(whole.to_numpy(zero_copy_only=False)), parts.value_parent_indices())
    return pa.concat_tables([rows.filter(whole), requests]).take(np.argsort(owners, kind="stable"))


def replaced_meanwhile(location: Location) -> BatchError:
    return BatchError(f"{location.url} was replaced while it was being read. Try again.", "store")


def _spread(values: Indices, rows: pa.RecordBatch, status: str) -> tuple[pa.Array, Indices]:
    """A column with the next of the footer's values on each row of that status, and the values left over."""
    places, column = has_status(rows, [status]), np.zeros(rows.num_rows, np.int64)
    column[places], left = np.split(values, [places.sum()])
    return pa.array(column), left
