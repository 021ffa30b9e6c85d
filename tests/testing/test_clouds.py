"""Bedrock's and Vertex's jobs: their lives, and what they refuse."""

import json
from functools import reduce

import pytest

from deuz_airflow.testing import Answer

from .clouds import Bedrock, Vertex, VertexClaude

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"], "additionalProperties": False}
CONVERSE = {"messages": [{"role": "user", "content": [{"text": "Hi"}]}]}


@pytest.fixture
def sim(bucket_sim):
    return bucket_sim


@pytest.fixture(params=[Bedrock, Vertex, VertexClaude])
def cloud(request, sim):
    return request.param(sim)


def test_a_job_echoes_its_input_and_costs_half(sim, cloud):
    sim.answer = lambda request: Answer(outcome="errored", status_code=400) if "3" in request.prompt else None
    lines = cloud.run()
    assert len(lines) == 4
    assert all("prompt" in json.dumps(line.get("request") or line["modelInput"]) for line in lines)
    assert sum("error" in line or line.get("status", "").startswith("Bad Request: {") for line in lines) == 1
    action = {Bedrock: "/model/{}/invoke", Vertex: "/publishers/google/models/{}:generateContent"}
    path = action.get(type(cloud), "/publishers/anthropic/models/{}:rawPredict").format(cloud.name)
    cloud.http.post(path, json=cloud.body("prompt 0")).raise_for_status()
    assert sim.requests[-1].cost_usd == 2 * sim.requests[0].cost_usd > 0
    sim.archive()
    assert cloud.result_files() == []


def test_a_stopped_job_leaves_its_finished_rows(sim, cloud):
    sim.stick(0.5)
    job_id = cloud.submit()
    cloud.http.post(f"{cloud.jobs}/{job_id}{cloud.stop}").raise_for_status()
    assert cloud.status(job_id)[cloud.state] in ("Stopped", "JOB_STATE_CANCELLED")
    assert len({json.dumps(line) for line in cloud.lines()}) == 2
    if cloud.host == "vertex":
        assert len(cloud.lines()) == 3
        assert all("/incremental_predictions" in path for path in cloud.result_files())


@pytest.mark.parametrize(("fraction", "status"), [(0, "Expired"), (0.5, "PartiallyCompleted")])
def test_bedrock_runs_out_of_the_time_it_was_given(sim, fraction, status):
    sim.stick(fraction)
    bedrock = Bedrock(sim)
    job_id = bedrock.submit(timeoutDurationInHours=48)
    sim.clock.sleep(47 * 3600)
    assert "endTime" not in bedrock.status(job_id)
    sim.clock.sleep(3600)
    assert (bedrock.status(job_id)["status"], len(bedrock.lines())) == (status, 4 * fraction)


def test_foreign_jobs_are_listed_and_fill_the_queue(sim, cloud):
    sim.add_foreign_batch(f"{cloud.host}:{cloud.name}", 3)
    sim.add_foreign_batch(f"{cloud.host}:{cloud.name}", 3, stuck=True)
    sim.queue_batches, sim.edit_batch = 1, lambda job: job | {"edited": True}
    assert [job["edited"] for job in cloud.http.get(cloud.listing).json()[cloud.listed]] == [True, True]
    refusal = cloud.create()
    if cloud.host == "bedrock":
        assert refusal.status_code == 400
        assert refusal.headers["x-amzn-errortype"].startswith("ServiceQuotaExceededException")
        sim.bedrock_throttles_full_queue = True
        refusal = cloud.create()
    assert (refusal.status_code, cloud.result_files()) == (429, [])


@pytest.mark.parametrize(
    "order",
    [
        {"jobName": "a_job"},
        {"clientRequestToken": "ends-"},
        {"roleArn": "batch"},
        {"outputDataConfig": {"s3OutputDataConfig": {"s3Uri": "s3://bucket/dt=1/"}}},
    ],
)
def test_bedrock_enforces_its_patterns(sim, order):
    refusal = Bedrock(sim).create(**order)
    assert (refusal.status_code, refusal.headers["x-amzn-errortype"].partition(":")[0]) == (400, "ValidationException")


def test_bedrock_makes_one_job_for_a_token_and_fails_a_small_one(sim):
    sim.least_records, sim.listing_delay = 100, 60
    bedrock = Bedrock(sim)
    (job_id,) = {bedrock.submit(clientRequestToken="once") for _ in range(2)}
    job = bedrock.status(job_id)
    assert (job["status"], sim.bill) == ("Failed", 0)
    assert "contains less records" in job["message"]


def test_bedrock_fails_a_job_with_a_short_record_id(sim):
    bedrock = Bedrock(sim)
    bedrock.line = lambda row_id, body: {"recordId": "r1", "modelInput": body}
    assert "11 letters" in bedrock.status(bedrock.submit())["message"]


@pytest.mark.parametrize(
    "change",
    [
        {"model": "claude-haiku-5-5"},
        {"anthropic_version": "2023-06-01"},
        {"temperature": 0},
        {"system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]},
        {"messages": [{"role": "user", "content": [{"type": "image", "source": {"type": "url", "url": "x"}}]}]},
    ],
)
def test_bedrock_fails_a_bad_claude_row(sim, change):
    bedrock = Bedrock(sim)
    assert bedrock.run([bedrock.body("Hi") | change])[0]["error"]["errorCode"] == 400


@pytest.mark.parametrize(
    "change",
    [
        {"toolConfig": {"tools": [{"toolSpec": {"name": "x", "inputSchema": {"json": SCHEMA}}}]}},
        {"system": [{"text": "Be brief."}, {"cachePoint": {"type": "default"}}]},
        {"inferenceConfig": {"temperature": 0}},
    ],
)
def test_bedrock_fails_a_bad_converse_row(sim, change):
    assert Bedrock(sim).run([CONVERSE | change], modelInvocationType="Converse")[0]["error"]["errorCode"] == 400


@pytest.mark.parametrize("model", [Bedrock.name, "amazon.nova-lite-v1:0"])
def test_a_converse_job_follows_its_schema(sim, model):
    text_format = {"type": "json_schema", "structure": {"jsonSchema": {"schema": json.dumps(SCHEMA)}}}
    body = CONVERSE | {"outputConfig": {"textFormat": text_format}}
    (line,) = Bedrock(sim, model).run([body], modelInvocationType="Converse")
    assert json.loads(line["modelOutput"]["output"]["message"]["content"][0]["text"]).keys() == {"n"}


def with_schema(schema, field="responseJsonSchema"):
    return {"generationConfig": {"responseMimeType": "application/json", field: schema}}


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (with_schema({"$schema": "x"}), "field name"),
        (with_schema(reduce(lambda inner, _: {"items": inner}, range(13), {"type": "string"})), "nested"),
        (with_schema({"properties": {"a": {"type": "string"}, "A": {"type": "string"}}}), "case"),
        ({"generationConfig": {}}, "empty"),
        ({"labels": {"deuz_id": "Upper"}}, "label"),
    ],
)
def test_vertex_fails_a_job_that_bigquery_cannot_load(sim, change, complaint):
    vertex = Vertex(sim)
    job = vertex.status(vertex.submit([vertex.body("Fine"), vertex.body("Hi") | change]))
    assert (job["state"], sim.bill) == ("JOB_STATE_FAILED", 0)
    assert complaint in job["error"]["message"]


def test_vertex_answers_fit_the_openapi_form(sim):
    properties = {"a": {"type": "INTEGER", "enum": ["7"]}, "b": {"type": "BOOLEAN", "nullable": True}}
    schema = {"type": "OBJECT", "properties": properties, "propertyOrdering": ["b", "a"]}
    vertex = Vertex(sim)
    bodies = [vertex.body("Hi") | with_schema(each, "responseSchema") for each in (schema, {"const": 1})]
    good, bad = sorted(vertex.run(bodies), key=lambda line: line["key"])
    answer = json.loads(good["response"]["candidates"][0]["content"]["parts"][0]["text"])
    assert (list(answer), answer["a"], bad["response"]) == (["b", "a"], 7, {})


def test_vertex_can_return_an_id_only_in_its_label(sim):
    sim.vertex_echoes_key = False
    sim.damage("null-id", prompt="prompt 1")
    lines = Vertex(sim).run()
    assert not any("key" in line for line in lines)
    assert {line["request"]["labels"]["deuz_id"] for line in lines} == {None, *(f"r{n:010}" for n in (0, 2, 3))}


def test_vertex_keeps_locations_apart(sim):
    vertex = VertexClaude(sim)
    job_id = vertex.submit()
    vertex.http.base_url = str(vertex.http.base_url).replace("us-east5", "global")
    assert vertex.http.get(f"{vertex.jobs}/{job_id}").status_code == 404
    assert vertex.http.get(vertex.jobs).json() == {}
    assert vertex.create().status_code == 400
