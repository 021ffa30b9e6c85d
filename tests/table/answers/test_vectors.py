"""Embeddings."""

import json
import sqlite3

import duckdb
import httpx
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from deuz_airflow import BatchError, Message, SqlTarget, compare_tables, embed_table, estimate_table, export_table
from deuz_airflow.testing import Answer, simulated_vector
from tests.report.runs import load
from tests.table.conftest import ANTHROPIC, CHAT, tickets

OPENAI, AZURE, LOCAL = "openai:text-embedding-3-small", "azure:search", "openai-chat:minilm"
MISTRAL, TITAN = "mistral:mistral-embed", "bedrock:amazon.titan-embed-text-v2:0"
GEMINI, GEMINI_2 = "gemini:gemini-embedding-001", "gemini:gemini-embedding-2"
VERTEX, VERTEX_2 = "vertex:gemini-embedding-001", "vertex:gemini-embedding-2"
SIZES = {OPENAI: 1536, MISTRAL: 1024, TITAN: 1024} | dict.fromkeys([GEMINI, GEMINI_2, VERTEX, VERTEX_2], 3072)
ROWS = tickets(7)


@pytest.fixture
def model():
    return OPENAI


@pytest.fixture
def embed(job):
    return lambda rows, **options: embed_table(rows, **job.options(**options))


def vectors(job):
    return np.array(job.column("embedding"), float)


def expected(rows, size):
    return np.array([simulated_vector(row["text"], size) for row in rows])


@pytest.mark.parametrize("model", SIZES)
@pytest.mark.parametrize("tier", ["batch", "standard"])
def test_each_row_gets_its_own_vector_and_the_costs_are_the_bill(job, embed, tier):
    summary = embed(ROWS, tier=tier, batch_size=4)
    assert pq.read_schema(job.output).field("embedding").type == pa.list_(pa.float32(), SIZES[job.model])
    assert vectors(job) == pytest.approx(expected(ROWS, SIZES[job.model]), abs=1e-6)
    assert (set(job.column("llm_tier")), set(job.column("llm_text"))) == ({tier}, {None})
    if job.model == GEMINI:  # It reports no tokens.
        assert (summary.cost_usd, summary.unknown_usd >= job.sim.bill) == (None, True)
    else:
        assert sum(job.column("llm_cost_usd")) == pytest.approx(job.sim.bill, abs=1e-12) == summary.spent_usd
        assert summary.spent_usd > 0 == summary.output_tokens


@pytest.mark.parametrize("model", [OPENAI, GEMINI, VERTEX, TITAN])
def test_shortened_vectors_have_unit_length(job, embed):
    embed(ROWS, dimensions=256)
    assert vectors(job) == pytest.approx(expected(ROWS, 256), abs=1e-6)


@pytest.mark.parametrize("model", [AZURE, LOCAL])
def test_hosts_without_batches_are_called_directly_with_many_texts_and_a_bad_one_fails_alone(job, embed):
    rows = tickets(300)
    rows[150]["text"] = "word " * 3000
    job.sim.context_tokens = 2000
    summary = embed(rows)
    assert (summary.succeeded, job.column("llm_status")[150], job.sim.batches) == (299, "errored", [])
    assert len(job.calls("direct")) < 20
    assert job.billed == sorted(row["text"] for row in rows if len(row["text"]) < 100)
    assert np.delete(vectors(job), 150, 0) == pytest.approx(np.delete(expected(rows, 384), 150, 0), abs=1e-6)
    assert summary.input_tokens == sum(request.prompt_tokens for request in job.sim.requests if request.billed)
    assert any("cut a text short" in each for each in summary.warnings) == (job.model == LOCAL)


@pytest.mark.parametrize("model", SIZES)
@pytest.mark.parametrize("tier", ["batch", "standard"])
def test_a_text_that_is_too_long_fails_its_row_and_is_never_cut(job, embed, tier):
    just_too_long = "abcdefg " * (1030 if "001" in job.model else 4100)
    embed([{"text": "a"}, {"text": just_too_long}, {"text": "b"}], tier=tier, max_failed_fraction=1)
    assert (job.column("llm_status"), job.billed) == (["succeeded", "errored", "succeeded"], ["a", "b"])


def test_pandas_polars_and_duckdb_read_a_file_with_failed_rows(job, embed):
    given = {"error": Answer(outcome="errored", status_code=400), "zero": [0.0] * 4, "short": [1.0], "ok": [0, 3, 0, 4]}
    job.sim.answer = lambda request: given[request.prompt]
    embed([{"text": text} for text in [*given, None]], dimensions=4, max_failed_fraction=1)
    assert job.column("llm_status") == ["errored", "invalid", "invalid", "succeeded", "skipped"]
    assert "1 dimensions, not 4" in job.column("llm_error")[2]
    wanted = [[None] * 4] * 3 + [pytest.approx([0, 0.6, 0, 0.8]), [None] * 4]
    assert pl.read_parquet(job.output)["embedding"].to_list() == wanted
    assert [each for (each,) in duckdb.read_parquet(str(job.output)).select("embedding").fetchall()] == wanted
    assert np.isnan(np.stack(pd.read_parquet(job.output)["embedding"])).all(1).tolist() == [1, 1, 1, 0, 1]


@pytest.mark.parametrize("model", [GEMINI, LOCAL])
def test_later_runs_reuse_vectors_to_the_bit_even_from_another_output(job, embed, tmp_path):
    options = {"dimensions": 64} if job.model == GEMINI else {}
    embed(ROWS, **options)
    first = vectors(job)
    assert embed(tickets(9)[::-1], **options).rows_sent == 2
    assert (vectors(job)[:1:-1] == first).all()
    assert embed(ROWS, output_path=tmp_path / "other.parquet", reuse_from=job.output, **options).rows_sent == 0
    assert pq.read_table(tmp_path / "other.parquet")["embedding"].to_pylist() == first.tolist()
    assert embed(ROWS, dimensions=32).rows_sent == len(ROWS)


@pytest.mark.parametrize("model", [OPENAI, MISTRAL, GEMINI_2, VERTEX, TITAN])
@pytest.mark.parametrize("died_at", [("create", "after"), ("download", "before")])
def test_a_kill_pays_nothing_twice(job, embed, died_at):
    job.kill(*died_at, ROWS, embed=True)
    embed(ROWS)
    assert job.billed == sorted(row["text"] for row in ROWS)
    assert sum(job.column("llm_cost_usd")) == pytest.approx(job.sim.bill, abs=1e-12)


def test_an_interrupted_direct_run_loses_only_the_call_in_flight(job, embed):
    rows, options = tickets(450), {"tier": "standard", "max_concurrency": 1, "dimensions": 8}
    job.kill("direct", "before", rows, after_calls=2, embed=True, **options)
    summary = embed(rows, **options)
    assert job.billed == sorted(row["text"] for row in rows)
    assert vectors(job) == pytest.approx(expected(rows, 8), abs=1e-6)
    assert summary.cost_usd == pytest.approx(job.sim.bill)


def test_a_budget_holds_and_the_estimate_is_near(job, embed):
    rows = [{"text": f"{n} " + "some words " * 100} for n in range(200)]
    estimate = estimate_table(rows, model=OPENAI, prompt="{{ row.text }}", embed=True, dimensions=8)
    with pytest.raises(BatchError, match="does not fit"):
        embed(rows, dimensions=8, budget_usd=estimate.likely_usd / 2)
    summary = embed(rows, dimensions=8, budget_usd=estimate.likely_usd * 1.2)
    assert summary.spent_usd == job.sim.bill == pytest.approx(estimate.likely_usd, rel=0.02)
    assert (estimate.output_tokens, job.sim.bill < estimate.worst_case_usd) == (0, True)


@pytest.mark.parametrize(
    ("model", "task_type", "sent"),
    [
        (GEMINI, "clustering", '"task_type": "CLUSTERING"'),
        (VERTEX, "CLUSTERING", '"task_type": "CLUSTERING"'),
        (GEMINI_2, "RETRIEVAL_QUERY", "task: search result | query: ticket 0"),
        (VERTEX_2, "RETRIEVAL_DOCUMENT", "title: none | text: ticket 0"),
    ],
)
def test_a_task_type_is_given_as_the_model_takes_it(job, embed, task_type, sent):
    embed(tickets(1), task_type=task_type)
    assert sent in json.dumps(job.sim.requests[0].body)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperature": 0, "instructions": "Be brief."}, "take no `temperature`, `instructions`"),
        ({"output_schema": {"type": "object"}}, "take no `output_schema`"),
        ({"group_by": []}, "take no `group_by`"),
        ({"on_change": "keep"}, "mix vectors"),
        ({"task_type": "CLUSTERING"}, "has no task types"),
        ({"dimensions": 2000}, "at most 1,536"),
        ({"model": MISTRAL, "dimensions": 256}, "always gives 1,024"),
        ({"provider_options": {"dimensions": 256}}, "Remove 'dimensions' from provider_options"),
        ({"model": ANTHROPIC}, "can't get embeddings"),
        ({"prompt": lambda row: [Message(role="system", content="a"), Message(content="b")]}, "of one text"),
        ({"source": [{"text": "a", "Embedding": 1}]}, "two columns named 'embedding'"),
    ],
)
def test_what_makes_no_sense_is_refused_before_any_call(job, options, message):
    with pytest.raises(BatchError, match=message):
        embed_table(**{"source": ROWS} | job.options(**options))
    assert job.sim.calls == []


def test_dimensions_are_refused_for_answers(job):
    with pytest.raises(BatchError, match="are for embeddings"):
        job.run(ROWS, dimensions=8)


def test_an_output_can_be_reported_on_exported_and_read_as_a_source(job, embed, tmp_path):
    embed([*ROWS, {"id": 99, "text": None}], dimensions=4)
    assert load(job.output).rows_by_status["succeeded"] == len(ROWS)
    export_table(job.output, SqlTarget(f"sqlite:///{tmp_path}/db", "vectors", key=["id"]))
    stored = sqlite3.connect(tmp_path / "db").execute("SELECT embedding FROM vectors ORDER BY id").fetchall()
    assert np.array([json.loads(each) for (each,) in stored]) == pytest.approx(expected(ROWS, 4), abs=1e-6)
    again = {"output_path": tmp_path / "again.parquet", "column_prefix": "second_", "field_prefix": "second_"}
    assert embed(job.output, **again).succeeded == len(ROWS)


def test_vectors_are_neither_kept_as_answers_nor_compared(job, embed, tmp_path):
    embed(ROWS, dimensions=4)
    with pytest.raises(BatchError, match="holds embeddings"):
        compare_tables({"a": job.output, "b": job.output})
    job.run(ROWS, model=CHAT, on_change="keep")
    assert job.column("llm_text") == [f"re: {row['text']}" for row in ROWS]


@pytest.mark.parametrize("model", [GEMINI_2])
def test_the_words_for_a_task_count_in_the_worst_case(job, embed):
    rows, options = [{"text": f"w{n}"} for n in range(50)], {"dimensions": 4, "task_type": "SEMANTIC_SIMILARITY"}
    estimate = estimate_table(rows, model=job.model, prompt="{{ row.text }}", embed=True, **options)
    assert embed(rows, **options).spent_usd <= estimate.worst_case_usd


@pytest.mark.parametrize("model", [LOCAL, TITAN])
def test_a_night_with_no_vector_keeps_the_columns_size_or_says_that_it_is_unknown(job, embed, tmp_path):
    def size():
        return pq.read_schema(job.output).field("embedding").type.list_size

    is_unknown = any("size is unknown" in each for each in embed([{"text": ""}]).warnings)
    assert (size(), is_unknown) == ((1, True) if job.model == LOCAL else (1024, False))
    embed(ROWS)
    usual = size()
    embed([{"text": ""}])
    assert size() == usual > 1


@pytest.mark.parametrize("model", [LOCAL])
def test_a_text_that_makes_the_server_fail_takes_no_other_with_it(job, embed):
    job.sim.answer = lambda request: Answer(outcome="errored") if request.prompt == "ticket 130" else None
    assert embed(tickets(200), dimensions=4).failed == 1
    assert job.column("llm_status")[130] == "errored"


@pytest.mark.parametrize("model", [LOCAL])
def test_an_odd_item_fails_only_its_row_and_what_was_paid_for_is_kept(job, embed):
    data = [{"embedding": each} for each in ([1, 0], [None, 1], [0, 1], [1, 0, 0])]
    calls = []
    transport = httpx.MockTransport(lambda call: calls.append(call) or httpx.Response(200, json={"data": data}))
    embed(tickets(4), transport=transport, max_failed_fraction=1)
    assert job.column("llm_status") == ["succeeded", "invalid", "succeeded", "invalid"]
    embed(tickets(4), transport=transport, max_failed_fraction=1, capabilities={"dimensions": 3})
    assert (job.column("embedding")[3], [call.method for call in calls].count("POST")) == ([1, 0, 0], 1)
