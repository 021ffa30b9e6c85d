"""What the state keeps for 30 days after an output is published: unused answers, and the receipts of earlier outputs.

Days are counted by the provider's clock, since one worker whose own is wrong would drop paid answers. Where the
provider does not tell the time, nothing ages.
"""

from collections.abc import Callable, Iterator

import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from deuz_airflow.table.answers.records import as_columns, is_billed, make_records
from deuz_airflow.table.columns import TIME
from deuz_airflow.table.output.row_order import RowOrder
from deuz_airflow.table.state.records import Origin, Receipt

ProviderTime = Callable[[], float | None]

_KEPT_SECONDS = 30 * 86_400


def unused_answers(order: RowOrder, provider_time: ProviderTime) -> Iterator[pa.RecordBatch]:
    """Paid answers that no row uses, for as long as they are kept."""
    files = [file for file, leaders in order.leaders.items() if (leaders < 0).any() and file.origin != Origin.LOCAL]
    now = provider_time() if files else None
    for file in files:
        for records, rows in order.records(file):
            unused = records.filter((rows < 0) & is_billed(records))
            yield unused if now is None else _aged(unused, now)


def _aged(records: pa.RecordBatch, now: float) -> pa.RecordBatch:
    this_moment, oldest = (pa.scalar(int(moment * 1e6), TIME) for moment in (now, now - _KEPT_SECONDS))
    since = records["unused_since"].fill_null(this_moment)
    marked = make_records(records.num_rows, as_columns(records) | {"unused_since": since})
    return marked.filter(pc.greater(since, oldest))


def current_receipts(receipts: list[Receipt], provider_time: ProviderTime) -> list[Receipt]:
    """Of outputs that were taken away, and whose place a later one is about to take."""
    if not receipts or (now := provider_time()) is None:
        return receipts
    dated = (replace(receipt, since=receipt.since or now) for receipt in receipts)
    return [receipt for receipt in dated if (receipt.since or now) > now - _KEPT_SECONDS]
