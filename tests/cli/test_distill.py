import json
from pathlib import Path

import pyarrow.parquet as pq

from tests.cli.conftest import MODEL
from tests.report.test_page import words_of
from tests.support.topics import answering, schema_for, topics

HOSTILE = "<script>alert(1)</script>"


def test_a_distilled_table_is_estimated_run_and_reported(deuz, sim):
    table = topics(2000)
    labels = [each.replace("topic 0", HOSTILE) for each in table["truth"].to_pylist()]
    pq.write_table(table := table.set_column(2, "truth", [labels]), "topics.parquet")
    sim.answer = answering(table)
    job = ["topics.parquet", "out.parquet", "--model", MODEL, "--prompt", "{{ row.text }}"]
    job += ["--schema", json.dumps(schema_for(labels)), "--distill", '{"features": "embedding"}']

    assert "Between" in deuz("estimate", *job).out
    figures = deuz("run", *job, "--json").json["distill"]
    assert figures["rows_local"] == 2000 - len(sim.requests) > 1200
    status = " ".join(deuz("status", "out.parquet").out.split())
    assert f"{figures['rows_local']:,} of 2,000 rows" in status
    assert "by distilling" in status

    assert deuz("report", "out.parquet", "--to", "page.html").code == 0
    page = Path("page.html").read_text()
    assert f"{figures['rows_local']:,} of the 2,000 rows" in words_of(page)
    assert "label: topic 1" in words_of(page)
    assert HOSTILE not in page
