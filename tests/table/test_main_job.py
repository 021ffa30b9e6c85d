from typing import Literal

import duckdb
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pydantic import BaseModel

from deuz_airflow import BatchError, estimate_table
from deuz_airflow.testing import Answer
from tests.table.conftest import GEMINI, GROQ, IN_CLOUDS, OPENAI, PROTOCOLS, tickets


class Ticket(BaseModel):
    label: Literal["billing", "bug"]
    number: int


def classify(request):
    return {"label": "bug", "number": int(request.prompt.split()[-1])}


@pytest.mark.parametrize("model", [*PROTOCOLS, GROQ, *IN_CLOUDS])
def test_a_table_comes_back_whole_and_in_order_with_its_own_answers_and_the_bill(job):
    job.sim.answer = classify
    summary = job.run(tickets(250), output_schema=Ticket, batch_size=100)

    assert job.column("id") == job.column("number") == list(range(250))
    assert set(job.column("llm_validated")) == {True}
    assert sum(job.column("llm_cost_usd")) == pytest.approx(job.sim.bill, abs=1e-12)
    assert summary.spent_usd == summary["cost_usd"] == job.sim.bill > 0
    assert summary.saved_by_batching_usd == pytest.approx(job.sim.bill)
    assert [name.removeprefix("batches/") for name in summary.batch_ids] == [batch.id for batch in job.sim.batches]
    assert (summary.batch_count, summary.rows_sent, summary.succeeded, summary.failed) == (3, 250, 250, 0)


def test_a_known_usage_has_its_known_price(job):
    job.sim.answer = lambda _: Answer("yes", input_tokens=1200, output_tokens=300)
    job.run(tickets(1))
    assert job.column("llm_cost_usd") == [0.000135]


def test_the_columns_are_the_input_then_the_fields_then_ours(job):
    job.sim.answer = classify
    job.run(tickets(2), output_schema=Ticket, keep=["ID"], column_prefix="ai_", include_prompt=True)
    added = (
        "status text error finish_reason validated input_tokens cached_input_tokens cache_write_tokens output_tokens "
        "reasoning_tokens cost_usd reported_cost_usd model served_by tier batch_id attempts run_id answered_at "
        "request_hash reused job cells_hash prompt"
    )
    assert pq.read_schema(job.output).names == ["id", "label", "number", *(f"ai_{name}" for name in added.split())]
    assert job.column("ai_prompt") == ["ticket 0", "ticket 1"]


def test_no_input_column_need_be_kept(job):
    job.run(tickets(3), keep=[])
    assert job.column("llm_text") == ["re: ticket 0", "re: ticket 1", "re: ticket 2"]


def test_empty_rows_are_skipped_at_no_cost_and_are_no_failure(job):
    summary = job.run([{"text": None}, {"text": "a"}, {"text": " "}], max_failed_fraction=0)
    assert job.column("llm_status") == ["skipped", "succeeded", "skipped"]
    assert job.column("llm_cost_usd") == [0, job.sim.bill, 0]
    assert (summary.failed, job.billed) == (0, ["a"])


def test_answers_larger_than_one_chunk_stay_with_their_rows(job):
    job.sim.answer = lambda request: Answer(f"re: {request.prompt} " + "x" * 12_000, output_tokens=10)
    rows = tickets(3000) + tickets(1000, first=500)
    job.run(rows, batch_size=1100)
    job.run(rows[::-1])
    assert [text.rstrip(" x") for text in job.column("llm_text")] == [f"re: {row['text']}" for row in rows[::-1]]
    assert len(job.billed) == 3000


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"api_key": None, "base_url": None}, "ANTHROPIC_API_KEY"),
        ({"model": "claude:haiku"}, "prefix 'claude'.*anthropic:"),
        ({"source": "nowhere.parquet"}, "nowhere.parquet"),
        ({"prompt": "{{ row.txet }}"}, "txet.*text"),
        ({"keep": ["idd"]}, "idd.*id"),
        ({"budget": 5}, "`budget` is not an option.*budget_usd"),
        ({"budget_usd": -1}, "budget_usd.*greater than or equal to 0"),
        ({"fallback_at": 3600}, "fallback_at.*timedelta"),
        ({"output_path": "labels\n.parquet"}, "control character"),
        ({"output_path": "labels.csv"}, r"must end in \.parquet"),
        ({"source": [{"text": "a", "Label": 1}], "output_schema": Ticket}, "two columns named 'label'.*`keep`"),
        ({"source": [{"text": "a", "llm_text": 1}]}, "two columns named 'llm_text'.*column_prefix"),
        ({"model": "anthropic:made-up", "budget_usd": 5}, "No price is known"),
    ],
)
def test_bad_input_gives_one_clear_error_before_anything_is_sent(job, options, message):
    with pytest.raises(BatchError, match=message) as caught:
        job.run(**{"source": tickets(2)} | options)
    assert not caught.value.retryable
    assert job.sim.calls == []


def test_a_wrong_key_fails_at_once_and_the_right_one_then_runs(job):
    with pytest.raises(BatchError, match="key") as caught:
        job.run(tickets(2), api_key="wrong")
    assert not caught.value.retryable
    job.run(tickets(2))
    job.assert_whole_and_paid_once(tickets(2))


@pytest.mark.parametrize("model", [GEMINI])
def test_a_row_too_large_is_errored_by_itself_with_its_size(job):
    summary = job.run([{"text": "a"}, {"text": "x" * 21_000_000}, {"text": "b"}], keep=[])
    assert job.column("llm_status") == ["succeeded", "errored", "succeeded"]
    assert "is 21,000,1" in job.column("llm_error")[1]
    assert any("1 row was too large" in warning for warning in summary.warnings)


@pytest.mark.parametrize("model", [GEMINI])
def test_a_row_that_only_its_encoding_makes_too_large_does_not_stop_the_rest(job):
    job.run([{"text": "a"}, {"text": '"' * 11_000_000}], keep=[])
    assert job.column("llm_status") == ["succeeded", "errored"]


def test_days_with_no_errors_some_errors_and_no_rows_read_as_one_table_while_another_runs(job, tmp_path):
    def day(number):
        return {"output_path": tmp_path / f"labels/ds=2027-01-0{number}/labels.parquet", "output_schema": Ticket}

    job.sim.answer = lambda request: "not json" if request.prompt.endswith("7") else classify(request)
    job.run(tickets(5), **day(1))
    job.run(tickets(5, first=5), **day(2))
    empty = job.run(pa.Table.from_pylist(tickets(1))[:0], **day(3))
    job.kill("download", "before", tickets(5, first=10), **day(4))

    assert "no rows" in empty.warnings[0]
    folder, glob = tmp_path / "labels", f"{tmp_path}/labels/**/*.parquet"
    assert len({pq.read_schema(file) for file in folder.glob("**/*.parquet")}) == 1
    assert list(pd.read_parquet(folder)["id"]) == list(range(10))
    assert pl.read_parquet(glob, hive_partitioning=True)["label"].null_count() == 1
    assert duckdb.execute("select count(*), count(distinct ds) from read_parquet(?)", [glob]).fetchall() == [(10, 2)]


@pytest.mark.parametrize("model", [OPENAI])
def test_an_estimate_counts_what_a_run_then_sends_and_touches_nothing(job, tmp_path):
    options = {"model": job.model, "prompt": "{{ row.text }}", "batch_size": 4}
    rows = [*tickets(10), *tickets(2), {"id": 99, "text": None}]
    first = estimate_table(rows, job.output, max_enqueued_tokens=1000, **options)
    assert (first.rows, first.rows_to_send, first.rows_reused, first.rows_skipped) == (13, 10, 2, 1)
    assert (first.batches, first.queue_fills, first.sample_prompts) == (3, 1, ["ticket 0", "ticket 1", "ticket 2"])
    assert (list(tmp_path.iterdir()), job.sim.calls) == ([], [])

    job.run(rows, batch_size=4)
    assert len(job.sim.batches) == 3
    assert job.sim.bill < first.likely_usd < first.worst_case_usd
    assert estimate_table(tickets(15), job.output, **options).rows_to_send == 5
    assert estimate_table(tickets(15), reuse_from=tmp_path, **options).rows_to_send == 5
    assert estimate_table(tickets(15), job.output, fresh=True, **options).rows_to_send == 15


def test_an_estimate_for_an_unpriced_model_has_no_dollars():
    estimate = estimate_table(tickets(2), model="openai:made-up", prompt="{{ row.text }}")
    assert (estimate.likely_usd, estimate.worst_case_usd) == (None, None)
    assert "No batch price" in estimate.warnings[0]
