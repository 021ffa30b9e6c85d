"""Answer files: one record for each attempt at a request, keyed so that any later plan can use it.

A record's status is the provider's verdict. The verdict on its text is given when the output is published, so
mending a validator costs nothing.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from operator import attrgetter
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from deuz_airflow.core.money import PICO_PER_USD
from deuz_airflow.core.providers.outcomes import NORMAL_STOPS
from deuz_airflow.core.types.replies import Reply, Usage
from deuz_airflow.table.chunks import merged
from deuz_airflow.table.columns import ADDED, TIME, TOKENS
from deuz_airflow.table.distill_types import LOCAL
from deuz_airflow.table.state.arrow_files import read_chunks, write_chunks
from deuz_airflow.table.state.folder import StateFolder, new_id
from deuz_airflow.table.state.keys import KEY
from deuz_airflow.table.state.records import AnswerFile, Batch, Origin

Mask = NDArray[np.bool_]

MAX_OUTPUT_TOKENS = "cap"
COPIED = [name for name in ADDED.names if name not in ("validated", "request_hash", "job")]
ANSWERS = pa.schema(
    [
        ("key", KEY),
        *(ADDED.field(name) for name in COPIED),
        (MAX_OUTPUT_TOKENS, pa.int64()),  # A truncated row is sent again only under a higher one.
        ("worth_usd", pa.float64()),  # What was paid for it, here or in the output that it was borrowed from.
        ("unused_since", TIME),
    ]
)
_PAID = ["succeeded", "invalid", "truncated", "refused"]
_NOTHING = Usage()


def has_status(records: pa.RecordBatch, statuses: Sequence[str]) -> Mask:
    matches = pc.is_in(records["status"], pa.array(statuses, pa.string()))
    return np.asarray(matches.to_numpy(zero_copy_only=False))


def is_paid(records: pa.RecordBatch) -> Mask:
    return has_status(records, _PAID)


def is_local(records: pa.RecordBatch) -> Mask:
    return np.asarray(pc.equal(records["tier"], LOCAL).fill_null(False).to_numpy(zero_copy_only=False))


def is_billed(records: pa.RecordBatch) -> Mask:
    """An attempt can be billed and give no answer, as when only its input is charged."""
    tokens = pc.add(records["input_tokens"], records["output_tokens"]).fill_null(0)
    billed: Mask = is_paid(records) | (tokens.to_numpy() > 0)
    return billed


def make_records(size: int, columns: dict[str, Any]) -> pa.RecordBatch:
    """Build records from arrays and from single values for all. Other columns are null."""
    given = ((columns.get(field.name), field.type) for field in ANSWERS)
    arrays = [each if isinstance(each, pa.Array) else pa.repeat(pa.scalar(each, kind), size) for each, kind in given]
    return pa.record_batch(arrays, schema=ANSWERS)


def as_columns(records: pa.RecordBatch) -> dict[str, Any]:
    return dict(zip(records.schema.names, records.columns, strict=True))


def with_normal_stops(records: pa.RecordBatch) -> pa.RecordBatch:
    """Stored data: earlier releases took some normal finish reasons, such as `eos`, for an unfinished answer."""
    if not {"status", "finish_reason"} <= set(records.schema.names):
        return records
    invalid = pc.equal(records["status"], "invalid")
    if not invalid.true_count:
        return records
    finished = pc.and_(invalid, pc.is_in(records["finish_reason"], pa.array(NORMAL_STOPS, pa.string())))
    status = pc.if_else(finished, "succeeded", records["status"])
    return pa.record_batch(as_columns(records) | {"status": status}, schema=records.schema)


def from_replies(replies: Sequence[Reply], keys: pa.Array, common: dict[str, Any]) -> pa.RecordBatch:
    def column(name: str, kind: pa.DataType) -> pa.Array:
        return pa.array(list(map(attrgetter(name), replies)), kind)

    def usd(name: str) -> pa.Array:
        return pc.divide(column(name, pa.int64()).cast(pa.float64(), safe=False), float(PICO_PER_USD))

    usages = [reply.usage or _NOTHING for reply in replies]
    counts = np.fromiter(chain.from_iterable(map(attrgetter(*TOKENS), usages)), np.int64).reshape(-1, len(TOKENS))
    billing = column("billing", pa.string())
    unknown = pc.equal(billing, "unknown").to_numpy(zero_copy_only=False)
    cost = pc.if_else(pc.equal(billing, "released"), 0.0, usd("cost_pico"))
    columns = {
        "key": keys.take(column("position", pa.int64())),
        **{name: column(name, pa.string()) for name in ("status", "text", "error", "finish_reason", "served_by")},
        **{name: pa.array(counts[:, place], mask=unknown) for place, name in enumerate(TOKENS)},
        "cost_usd": cost,
        "worth_usd": cost,
        "reported_cost_usd": usd("reported_cost_pico"),
        "attempts": 1,
        "reused": False,
    }
    return make_records(len(replies), columns | common)


def write_answers(
    folder: StateFolder, origin: Origin, records: Iterable[pa.RecordBatch], now: float, batches: Iterable[Batch] = ()
) -> AnswerFile | None:
    chunks = merged(records, 1 << 20)
    if (first := next(chunks, None)) is None:
        return None
    name = f"answers-{new_id(now)}.arrow"
    rows = size = 0
    with write_chunks(folder, name, ANSWERS, compress=True) as writer:
        for chunk in chain([first], chunks):
            writer.write_batch(chunk)
            rows += chunk.num_rows
            size += chunk.nbytes
    return AnswerFile(name, origin, rows, size, batches=tuple(batch.token for batch in batches))


def read_answers(folder: StateFolder, file: AnswerFile, names: Sequence[str] = ()) -> Iterator[pa.RecordBatch]:
    return map(with_normal_stops, read_chunks(folder, file.name, [ANSWERS.get_field_index(name) for name in names]))


def read_column(folder: StateFolder, files: Iterable[AnswerFile], name: str) -> pa.Array:
    chunks = [chunk[0] for file in files for chunk in read_answers(folder, file, [name])]
    return pa.chunked_array(chunks, ANSWERS.field(name).type).combine_chunks()
