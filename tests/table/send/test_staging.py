"""Bedrock and Vertex AI, whose files go through the user's bucket."""

import json
import sys
from typing import Literal

import pytest
from pydantic import BaseModel

from deuz_airflow import BatchError, estimate_table
from deuz_airflow.core.wire.gateway import Gateway
from deuz_airflow.table.environment import Environment
from deuz_airflow.table.repair import abandon_batch
from deuz_airflow.testing import Answer
from tests.support.documents import image, pdf
from tests.support.s3 import bucket, s3_endpoint  # noqa: F401
from tests.table.conftest import BEDROCK, CONVERSE, GUIDE, IN_CLOUDS, VERTEX, VERTEX_CLAUDE, Job, echo, tickets

ROWS = tickets(6)
on_both = pytest.mark.parametrize("model", [BEDROCK, VERTEX])
on_bedrock, on_vertex = pytest.mark.parametrize("model", [BEDROCK]), pytest.mark.parametrize("model", [VERTEX])


def results(job):
    return next(name for name in job.staged if name.endswith((".jsonl.out", "predictions.jsonl")))


@pytest.mark.parametrize("model", IN_CLOUDS)
@pytest.mark.parametrize("tier", ["batch", "standard"])
def test_a_run_leaves_nothing_in_the_bucket_and_its_cost_is_the_bill(job, tier):
    job.run(ROWS, tier=tier, instructions=GUIDE, prompt_caching=True)
    job.assert_whole_and_paid_once(ROWS)
    assert (job.staged, set(job.column("llm_tier"))) == ({}, {tier})


def test_by_default_files_are_staged_beside_the_state_above_folders_that_bedrock_refuses(sim, bucket, tmp_path):  # noqa: F811
    job, seen = Job(sim, tmp_path, BEDROCK), []
    sim.on_call = lambda call, _: call.operation == "create" and seen.extend(bucket.keys())
    output = f"{bucket.url}/labels/ds=2027-01-01/scheduled__2027-01-01T00:00:00+00:00/part.parquet"
    summary = job.run(tickets(100), output_path=output, staging_path=None, capabilities=None)
    assert (summary.succeeded, summary.batch_count, summary.spent_usd) == (100, 1, sim.bill)
    assert any(key.startswith("labels/_deuz_staging/") for key in seen)
    assert not [key for key in bucket.keys() if "staging" in key]  # noqa: SIM118


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (BEDROCK, {"staging_path": None}, "Give staging_path as s3://"),
        (VERTEX, {"staging_path": "s3://lake/x"}, "Give staging_path as gs://"),
        (BEDROCK, {"staging_path": "s3://lake/x/ds=1/y"}, "'ds=1'.*such as s3://lake/x/deuz"),
        (BEDROCK, {"cloud": {"batch_role_arn": "batches"}}, "need a role.*batch_role_arn"),
        (BEDROCK, {"cloud": {"regoin": "eu-west-1"}}, "no setting 'regoin'.*region"),
        (BEDROCK, {"capabilities": None, "batch_size": 50}, "fewer than 100 rows. Raise batch_size"),
        (VERTEX_CLAUDE, {"cloud": None}, "single region.*location"),
        (VERTEX, {"cloud": {"location": "example.com/"}}, "has no location"),
    ],
)
def test_what_would_fail_a_job_is_refused_before_any_call(job, options, message):
    with pytest.raises(BatchError, match=message) as caught:
        job.run(ROWS, **options)
    assert (caught.value.retryable, job.sim.calls, job.staged) == (False, [], {})


@on_both
def test_what_killed_workers_staged_is_removed_and_another_runs_results_are_not(job):
    theirs = {"lake/staging/deuz-1-theirs/results/x.jsonl.out": b"{}", "lake/staging/notes.txt": b"mine"}
    job.staged.update(theirs)
    job.kill("upload", "after", ROWS)
    job.clock.advance(9 * 86_400)
    job.run(ROWS)
    job.assert_whole_and_paid_once(ROWS)
    assert job.staged == theirs


@on_both
@pytest.mark.parametrize("spoil", [lambda lines: lines[:3], lambda lines: [*lines[:5], lines[5][:-9], b"<html>"]])
def test_a_result_file_that_is_short_causes_no_resend(job, spoil):
    job.kill("download", "before", ROWS)
    whole = job.staged[results(job)]
    job.staged[results(job)] = b"\n".join(spoil(whole.splitlines()))
    with pytest.raises(BatchError, match=r"incomplete.*Nothing is sent again"):
        job.run(ROWS)
    job.staged[results(job)] = whole
    job.run(ROWS)
    job.assert_whole_and_paid_once(ROWS)


@on_both
def test_a_worker_whose_rival_has_collected_and_removed_the_results_goes_on(job):
    def let_a_rival_finish(call, stage):
        if (call.operation, stage) == ("status", "after") and job.sim.batches[0].ended:
            job.sim.on_call = None
            job.run(ROWS)

    job.sim.on_call = let_a_rival_finish
    job.run(ROWS, transport=job.sim.transport)
    job.assert_whole_and_paid_once(ROWS)


@on_bedrock
@pytest.mark.parametrize("then", [None, 429, 400])
def test_a_repeated_create_uses_its_idempotency_token_and_a_later_refusal_proves_nothing(job, then):
    job.sim.fail("create", after_effect=True, drop=True)
    if then:
        job.sim.fail("create", status=then)
    job.run(ROWS)
    first, second = (json.loads(call.body)["clientRequestToken"] for call in job.calls("create"))
    assert (first, len(job.sim.batches)) == (second, 1)
    job.assert_whole_and_paid_once(ROWS)


@on_bedrock
@pytest.mark.parametrize("throttles", [False, True])
def test_a_full_queue_is_waited_out_in_either_form(job, throttles):
    job.sim.queue_batches, job.sim.batch_seconds, job.sim.bedrock_throttles_full_queue = 1, 600, throttles
    job.run(ROWS, batch_size=2, max_attempts=1)
    job.assert_whole_and_paid_once(ROWS)
    assert {call.status for call in job.calls("create")} == {200, 429 if throttles else 400}


@pytest.fixture
def run_with_minimum(job):
    job.sim.least_records = 100

    def run(rows, **options):
        summary = job.run(rows, capabilities=None, **options)
        job.assert_whole_and_paid_once(rows)
        assert all(batch.state == "completed" for batch in job.sim.batches)
        return summary

    return run


@on_bedrock
@pytest.mark.parametrize(
    ("rows", "options", "sizes"),
    [
        (100, {}, [100]),
        (430, {"batch_size": 200}, [200, 130, 100]),
        (310, {"batch_size": 120}, [110, 100, 100]),
        (150, {"batch_size": 100}, [100]),
        (250, {"max_enqueued_tokens": 50}, [100, 100]),
    ],
)
def test_batches_are_balanced_so_that_none_is_too_small(job, run_with_minimum, rows, options, sizes):
    estimate = estimate_table(tickets(rows), model=job.model, prompt="{{ row.text }}", **options)
    run_with_minimum(tickets(rows), **options)
    assert [batch.size for batch in job.sim.batches] == sizes
    direct = [f"{rows - sum(sizes)} requests"] if rows > sum(sizes) else []
    assert (estimate.batches, [each.partition(" would be sent")[0] for each in estimate.warnings]) == (
        len(sizes),
        direct,
    )


@on_bedrock
def test_a_small_table_goes_directly_and_the_estimate_and_the_summary_say_so(job, run_with_minimum):
    job.sim.answer = lambda request: Answer(echo(request), input_tokens=10, output_tokens=300)
    options = {"model": job.model, "prompt": "{{ row.text }}"}
    estimate, standard = (estimate_table(tickets(99), **options, tier=tier) for tier in ("batch", "standard"))
    summary = run_with_minimum(tickets(99))
    assert (estimate.likely_usd, estimate.worst_case_usd) == (standard.likely_usd, standard.worst_case_usd)
    assert estimate.likely_usd == pytest.approx(summary.spent_usd, rel=0.01)
    assert (estimate.batches, estimate.waves, summary.batch_count) == (0, 0, 0)
    for said in (estimate, summary):
        assert any(each.startswith("99 requests") and "standard price" in each for each in said.warnings)


@on_bedrock
def test_the_last_few_resends_go_directly(job, run_with_minimum):
    fails = lambda request: request.tier == "batch" and request.prompt.endswith("7")  # noqa: E731
    job.sim.answer = lambda request: Answer(outcome="errored") if fails(request) else echo(request)
    summary = run_with_minimum(tickets(120))
    assert job.column("llm_tier").count("standard") == 12
    assert summary.warnings[-1].startswith("12 requests were sent directly")


@on_bedrock
def test_a_budget_too_tight_for_a_first_batch_holds_and_most_rows_still_go_at_half_price(job, run_with_minimum):
    summary = run_with_minimum(tickets(1000), budget_usd=0.08)
    assert summary.spent_usd <= 0.08
    assert 0 < job.column("llm_tier").count("standard") < 100


@on_bedrock
def test_a_budget_that_fits_neither_a_batch_nor_full_price_stops_the_run_before_it_spends(job, run_with_minimum):
    thinking = {"thinking": {"type": "adaptive"}, "metadata": {"user_id": "reasoning"}}
    with pytest.raises(BatchError, match=r"smallest batch.*has 100.*Raise the cap"):
        run_with_minimum(tickets(800), budget_usd=0.1, provider_options=thinking)
    assert job.sim.bill == 0


@on_both
@pytest.mark.parametrize("ending", ["expired", "cancelled"])
def test_a_job_that_ended_early_and_whose_results_are_not_there_yet_is_not_bought_again(job, ending):
    job.sim.stick(0.5)
    job.kill("status", "after", ROWS)
    if ending == "cancelled":
        with Gateway(job.model, api_key=job.sim.api_key, base_url=job.sim.base_url(job.model)) as console:
            console.cancel(job.sim.batches[0].id)
    job.sim.expire()
    hidden = {name: job.staged.pop(name) for name in [*job.staged] if "/results/" in name}
    with pytest.raises(BatchError, match=r"incomplete.*Nothing is sent again"):
        job.run(ROWS)
    job.staged.update(hidden)
    job.run(ROWS, max_failed_fraction=1)
    assert len(set(job.billed)) == len(job.billed) >= 3


@on_vertex
def test_an_empty_line_does_not_hide_an_answer_in_another_file(job):
    job.sim.stick(0.5, then="expired")
    job.kill("download", "before", ROWS)
    name = results(job)
    job.staged[name.replace("predictions.", "incremental_predictions.")] = whole = job.staged[name]
    job.staged[name] = "\n".join(
        json.dumps(json.loads(line) | {"response": {}}) for line in whole.splitlines()
    ).encode()
    job.run(ROWS)
    job.assert_whole_and_paid_once(ROWS)


@on_vertex
def test_a_batch_is_given_up_with_no_credentials_at_hand(job, monkeypatch):
    job.kill("status", "before", ROWS)
    monkeypatch.delenv("GOOGLE_CLOUD_PROJECT")
    monkeypatch.setitem(sys.modules, "google.auth", None)
    assert abandon_batch(job.output, Environment(), job.sim.batches[0].id).phase == "ended"


@on_bedrock
def test_a_higher_minimum_than_ours_names_the_mend(job):
    job.sim.least_records = 1000
    with pytest.raises(BatchError, match="no usable answer"):
        job.run(ROWS, max_attempts=1)
    job.run(ROWS, max_attempts=1, max_failed_fraction=1)
    assert "least_batch_requests" in job.column("llm_error")[0]


@on_vertex
def test_rows_are_found_by_their_label_where_the_key_does_not_come_back(job):
    job.sim.vertex_echoes_key = False
    job.run(ROWS, provider_options={"labels": {"team": "support"}})
    job.assert_whole_and_paid_once(ROWS)


@on_vertex
def test_a_region_costs_a_tenth_more_than_the_global_endpoint(job):
    spent = [job.run(ROWS, fresh=True, cloud={"location": each}).spent_usd for each in ("global", "europe-west4")]
    assert (spent[1], sum(spent)) == pytest.approx((1.1 * spent[0], job.sim.bill))


class Part(BaseModel):
    name: str | None
    kind: Literal["a", "b"] | None = None


class Nested(BaseModel):
    reason: str
    first: Part | None
    parts: list[Part]


class Tree(BaseModel):
    children: list["Tree"] = []


def fields(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


@on_vertex
@pytest.mark.parametrize("mode", ["native", "tool"])
@pytest.mark.parametrize(
    ("schema", "is_enforced"),
    [
        (Nested, True),
        (Tree, False),
        (fields(inner=fields(a={"type": "string"}, A={"type": "string"})), False),
        (fields(**{"price $": {"type": "number"}}), False),
        (fields(either={"anyOf": [{"type": "string"}, {"type": "integer"}]}), False),
        (fields(anything={}), False),
        (fields(a=fields(b=fields(c=fields(d=fields(e=fields(f=fields(g={"type": "string"}))))))), False),
    ],
)
def test_no_schema_fails_a_gemini_job(job, schema, is_enforced, mode):
    job.sim.answer = None
    summary = job.run(ROWS, output_schema=schema, schema_mode=mode, max_failed_fraction=1)
    assert [batch.state for batch in job.sim.batches] == ["completed"]
    assert any("only in the instructions" in each for each in summary.warnings) != is_enforced
    assert summary.succeeded == len(ROWS) or "JSON Schema" in job.sim.requests[0].instructions
    assert b"anyOf" not in json.dumps(job.sim.requests[0].body["generationConfig"]).encode()


@pytest.mark.parametrize("model", [CONVERSE])
def test_converse_takes_a_schema_and_files_and_leaves_out_what_it_lacks(job):
    job.sim.answer = None
    rows = [{"text": "a", "files": [pdf(1), pdf(2), image()]}]
    summary = job.run(rows, output_schema=Part, schema_mode="tool", effort="low", attachments="files", keep=[])
    assert (summary.succeeded, job.sim.requests[0].attachments, len(summary.warnings)) == (1, 3, 2)
