"""Our calls against botocore's model of the service. botocore itself does not check its patterns."""

import json
import re

import botocore.session
import pytest
from botocore.validate import validate_parameters

from deuz_airflow import BatchError, BatchRequest, ImagePart, Message, PdfPart, TextPart
from tests.core.common import BEDROCK, PDF, PNG, calls, questions
from tests.support.buckets import buckets_for, staging_for

CONVERSE = "bedrock:amazon.nova-lite-v1:0"


def check(service, operation, parameters):
    model = botocore.session.get_session().get_service_model(service).operation_model(operation)
    validate_parameters(parameters, model.input_shape)
    check_values(model.input_shape, parameters)
    return model.http


def check_values(shape, value):
    if shape.type_name == "structure":
        for name, item in value.items():
            check_values(shape.members[name], item)
    elif shape.type_name == "list":
        for item in value:
            check_values(shape.member, item)
    elif shape.type_name in ("string", "integer"):
        rules = shape.metadata
        assert re.fullmatch(rules.get("pattern", "(?s).*"), str(value)), (shape.name, value)
        assert value in rules.get("enum", [value])
        assert (len(value) if isinstance(value, str) else value) <= rules.get("max", float("inf"))


@pytest.fixture(autouse=True)
def _buckets(sim):
    created = botocore.session.get_session().get_service_model("bedrock").shape_for("CreateModelInvocationJobRequest")
    if "modelInvocationType" not in created.members:
        pytest.skip("this botocore is older than Converse jobs")
    sim.least_records = 1
    with buckets_for(sim):
        yield


@pytest.mark.parametrize("model", [BEDROCK, CONVERSE])
@pytest.mark.parametrize("name", [None, "_", "nightly_labels/scheduled__2027-01-01T00:00:00+00:00 é" * 2])
def test_job_calls(sim, connect, model, name):
    client = connect(model, **staging_for(model))
    sim.stick()
    sim.page_size = 1
    intent = client.prepare(questions(2), name)
    job = client.send(intent)
    sim.add_foreign_batch(model, 1)
    client.cancel(client.find(intent))

    listed = calls(sim, "list")[-1]
    for call, operation, parameters in (
        (calls(sim, "create")[0], "CreateModelInvocationJob", json.loads(calls(sim, "create")[0].body)),
        (listed, "ListModelInvocationJobs", listed.query | {"maxResults": int(listed.query["maxResults"])}),
        (calls(sim, "status")[0], "GetModelInvocationJob", {"jobIdentifier": job.id}),
        (calls(sim, "cancel")[0], "StopModelInvocationJob", {"jobIdentifier": job.id}),
    ):
        http = check("bedrock", operation, parameters)
        assert (call.method, call.path) == (http["method"], "/bedrock" + http["requestUri"].format(**parameters))
    assert "nextToken" in listed.query


def test_a_converse_body(sim, connect):
    parts = [TextPart(text="Look."), ImagePart(data=PNG), PdfPart(data=PDF)]
    schema = {"type": "object", "properties": {"label": {"type": "string"}}}
    settings = {"temperature": 0.5, "top_p": 0.9, "stop_sequences": ["END"], "instructions": "Judge."}
    request = BatchRequest(id="a", messages=[Message(content=parts)], output_schema=schema, **settings)
    connect(CONVERSE, **staging_for(CONVERSE)).submit([request])
    check("bedrock-runtime", "Converse", {"modelId": CONVERSE.partition(":")[2], **sim.requests[0].body})
    assert sim.requests[0].outcome == "succeeded"


def test_the_client_makes_no_job_that_is_too_small(sim, connect):
    with pytest.raises(BatchError, match=r"fewer than 100 requests, and this has 99"):
        connect(BEDROCK, staging_path="s3://lake/staging").submit(questions(99))
    assert sim.calls == []
