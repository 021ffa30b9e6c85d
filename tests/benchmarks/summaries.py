"""Jobs with `group_by` and with `attachments`."""

from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tests.benchmarks.rig import mean, object_store, provider, show, side_by_side
from tests.benchmarks.tables import prose
from tests.support.documents import pdf
from tests.support.facts import PROMPT

GROUPED = {"prompt": PROMPT, "group_by": "customer", "order_by": "sent_at"}
INTERFACES = ("run_table", "operator", "cli")
_WRITTEN_TOGETHER = 100_000


def _write_messages(path, rows, customers, size=100):
    """In no order. Every tenth is from the first customer, and the others are dealt out in turn."""
    numbers = np.random.default_rng(0).permutation(rows)
    schema = pa.schema({"customer": pa.string(), "sent_at": pa.timestamp("ms"), "message": pa.string()})
    with pq.ParquetWriter(path, schema) as writer:
        for first in range(0, rows, _WRITTEN_TOGETHER):
            some = numbers[first : first + _WRITTEN_TOGETHER].tolist()
            names = [f"Customer {n % 10 and 1 + n // 10 % (customers - 1)}" for n in some]
            writer.write_table(pa.table([names, some, [prose(n, size) for n in some]], schema=schema))
    return path


def groups(rig):
    """Messages of 100 bytes in no order, 100 to a group on average, with a tenth of them in one group"""

    def measure(interface, rows, customers, source):
        with provider() as url:
            figures = rig.measure(interface, url, customers, source, small=small, **GROUPED)
        figures.micros = figures.cpu / rows * 1e6
        return figures

    small = _write_messages(rig.new_path(".parquet"), 100, 2)
    million = _write_messages(rig.new_path(".parquet"), 1_000_000, 10_000)
    for name in INTERFACES:
        show(f"100 in 2 groups, {name}", measure(name, 100, 2, small))
        show(f"1,000,000 in 10,000, {name}", measure(name, 1_000_000, 10_000, million))
    ten_million = _write_messages(rig.new_path(".parquet"), 10_000_000, 100_000)
    small_job = partial(measure, "run_table", 1_000_000, 10_000, million)
    rounds = [
        side_by_side(small_job, partial(measure, "run_table", 10_000_000, 100_000, ten_million)) for _ in range(3)
    ]
    few, many = map(mean, zip(*rounds, strict=True))
    show("1,000,000 in 10,000, beside the next", few)
    show("10,000,000 in 100,000, mean of three", many, f"{many.cpu / few.cpu:.1f} x 1,000,000")
    print("  round by round: " + ", ".join(f"{large.cpu / first.cpu:.1f}" for first, large in rounds))
    for rows, customers, size in ((500_000, 50_001, 600), (1000, 10, 1_000_000), (100, 10, 8_000_000)):
        source = _write_messages(rig.new_path(".parquet"), rows, customers, size)
        pq.write_table(pq.read_table(source), source, use_dictionary=False, write_batch_size=max(1, 8_000_000 // size))
        show(f"{rows:,} of {size:,} bytes in {customers:,}", measure("run_table", rows, customers, source))


def attachments(rig):
    """2,000 PDFs of 1 MB on S3; needs about 10 GB of temporary disk"""

    def listing(numbers):
        paths = [f"s3://lake/pdfs/{n}.pdf" for n in numbers]
        pq.write_table(pa.table({"id": numbers, "path": paths}), source := rig.new_path(".parquet"))
        return source

    with object_store() as (s3, calls):
        for n in range(2002):
            s3.put_object(Bucket="lake", Key=f"pdfs/{n}.pdf", Body=pdf(n, 1_000_000))
        job = {"prompt": "What is owed?", "attachments": "path", "small": listing([2000, 2001])}
        # The state holds the files that are to be sent, and moto fails on an object of 2 GB.
        on_disk = rig.new_path(".parquet")
        cases = [(f"the {night} night", "run_table", 2000, on_disk) for night in ("first", "second")]
        cases += [(f"200 with the state on S3, {each}", each, 200, f"s3://lake/{each}.parquet") for each in INTERFACES]
        for name, interface, rows, output in cases:
            calls.clear()
            with provider() as url:
                figures = rig.measure(interface, url, rows, listing(range(rows)), output=output, **job)
            downloads = sum(calls.count(("GET", f"pdfs/{n}.pdf")) for n in range(rows))
            show(name, figures, f"{downloads:,} downloads, {figures.wall:.0f} s of wall time")
