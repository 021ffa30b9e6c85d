"""boto3, google-genai and google-auth work against the simulator's Bedrock and Vertex, and sign in to them."""

import json
from contextlib import closing

import httpx
import pytest
from google import genai
from google.oauth2.credentials import Credentials

from deuz_airflow.testing import ManualClock, Simulator, simulated_vector

from .clouds import Bedrock, Vertex, VertexClaude
from .vendors import Azure

boto3 = pytest.importorskip("boto3")
ClientError = pytest.importorskip("botocore.exceptions").ClientError

PROFILE = f"arn:aws:bedrock:eu-west-1:123456789012:inference-profile/{Bedrock.name}"
ROLE = "arn:aws:iam::123456789012:role/batch"


@pytest.fixture
def sim(storage, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    options = {"clock": ManualClock(), "storage": storage, "least_records": 1}
    with Simulator(answer=lambda request: request.prompt.upper(), **options) as simulator:
        yield simulator


@pytest.fixture(scope="module")
def session():
    return boto3.Session(region_name="eu-west-1")


@pytest.fixture
def aws(sim, session):
    def client(service, key=sim.api_key, secret=sim.secret_key, token=None):
        url = f"{sim.url}/sts" if service == "sts" else sim.base_url("bedrock:x")
        keys = {"aws_access_key_id": key, "aws_secret_access_key": secret, "aws_session_token": token}
        return session.client(service, endpoint_url=url, **keys)

    return client


@pytest.fixture
def google(sim):
    options = {"base_url": sim.base_url("vertex:x"), "api_version": "v1"}
    place = {"project": "p", "location": "us-east5"}
    return genai.Client(vertexai=True, credentials=Credentials(sim.new_token()), http_options=options, **place)


def refusal(call):
    with pytest.raises(ClientError) as raised:
        call()
    return raised.value.response["ResponseMetadata"]["HTTPStatusCode"], raised.value.response["Error"]["Code"]


def test_boto3_completes_a_job(sim, aws):
    client, bucket = aws("bedrock"), Bedrock(sim)
    order = bucket.order(bucket.put(bucket.line(f"r{n:010}", bucket.body(f"row {n}")) for n in range(3)))
    arn = client.create_model_invocation_job(**order)["jobArn"]
    assert client.get_model_invocation_job(jobIdentifier=arn)["status"] == "Completed"
    assert arn.startswith("arn:aws:bedrock:eu-west-1:")
    assert sim.storage.exists(f"bucket/out/{arn[-12:]}/manifest.json.out")
    assert sorted(line["modelOutput"]["content"][0]["text"] for line in bucket.lines()) == ["ROW 0", "ROW 1", "ROW 2"]

    sim.stick()
    second = client.create_model_invocation_job(**order | {"jobName": "a-job+2"})["jobArn"]
    client.stop_model_invocation_job(jobIdentifier=second[-12:])
    pages = client.get_paginator("list_model_invocation_jobs").paginate
    listed = pages(sortOrder="Ascending", PaginationConfig={"PageSize": 1}).search("invocationJobSummaries[].status")
    assert list(listed) == ["Completed", "Stopped"]
    assert list(pages(nameContains="job+2").search("invocationJobSummaries[].jobArn")) == [second]


def test_boto3_makes_direct_calls(sim, aws):
    client = aws("bedrock-runtime")
    reply = client.invoke_model(modelId=PROFILE, body=json.dumps(Bedrock(sim).body("hi")))
    assert json.load(reply["body"])["content"][0]["text"] == "HI"
    content = [{"text": "hi"}, {"document": {"format": "pdf", "name": "a", "source": {"bytes": b"%PDF"}}}]
    reply = client.converse(modelId="amazon.nova-lite-v1:0", messages=[{"role": "user", "content": content}])
    assert (reply["output"]["message"]["content"], reply["stopReason"]) == ([{"text": "HI"}], "end_turn")
    body = json.dumps({"inputText": "hi", "dimensions": 256})
    reply = client.invoke_model(modelId="amazon.titan-embed-text-v2:0", body=body)
    assert json.load(reply["body"])["embedding"] == simulated_vector("hi", 256).tolist()
    assert all(request.cost_usd for request in sim.requests if request.model != PROFILE)


def test_a_wrong_secret_or_key_is_refused(aws):
    assert refusal(aws("bedrock", secret="wrong").list_model_invocation_jobs) == (403, "InvalidSignatureException")
    assert refusal(aws("bedrock", key="wrong").list_model_invocation_jobs) == (403, "UnrecognizedClientException")


def test_a_signature_covers_the_body(sim, aws):
    client = aws("bedrock-runtime")
    client.invoke_model(modelId=Bedrock.name, body=json.dumps(Bedrock(sim).body("hi")))
    call = sim.calls[-1]
    with httpx.Client(transport=sim.transport, headers=call.headers) as http:
        bodies = (call.body, call.body.replace(b"hi", b"ho"))
        assert [http.post(sim.url + call.raw_path, content=body).status_code for body in bodies] == [200, 403]


def test_an_assumed_role_expires(sim, aws):
    given = aws("sts").assume_role(RoleArn=ROLE, RoleSessionName="test")["Credentials"]
    key, *secrets = given["AccessKeyId"], given["SecretAccessKey"], given["SessionToken"]
    assert sim.tokens == secrets
    client = aws("bedrock", key, *secrets)
    assert client.list_model_invocation_jobs()["invocationJobSummaries"] == []
    assert refusal(aws("bedrock", key, secrets[0]).list_model_invocation_jobs)[0] == 403
    sim.clock.sleep(3600)
    assert refusal(client.list_model_invocation_jobs) == (403, "ExpiredTokenException")


def test_a_token_from_google_auth_expires(sim, connect):
    transport = pytest.importorskip("google.auth.transport.requests")
    client = {"client_id": "dummy", "client_secret": "dummy", "refresh_token": "dummy"}
    credentials = Credentials(None, token_uri=f"{sim.url}/oauth/token", **client)
    credentials.refresh(transport.Request())
    assert (sim.tokens, sim.calls[0].operation) == ([credentials.token], "token")
    vertex, azure = Vertex(sim, key=credentials.token), connect(Azure)
    azure.http.headers = {"authorization": f"Bearer {credentials.token}"}
    assert (vertex.create().status_code, azure.ask().status_code) == (200, 200)
    assert Bedrock(sim, key=credentials.token).create().status_code == 403
    sim.clock.sleep(3600)
    assert (vertex.create().json()["error"]["status"], azure.ask().status_code) == ("UNAUTHENTICATED", 401)


def test_google_genai_completes_a_job(sim, google):
    bucket = Vertex(sim)
    source = bucket.put(bucket.line(f"r{n}", bucket.body(f"row {n}")) for n in range(3))
    job = google.batches.create(model=bucket.name, src=source, config={"dest": "gs://bucket/out", "display_name": "a"})
    assert (job.state, google.batches.get(name=job.name).state) == ("JOB_STATE_PENDING", "JOB_STATE_SUCCEEDED")
    answers = {line["key"]: line["response"]["candidates"][0]["content"]["parts"][0] for line in bucket.lines()}
    assert answers == {f"r{n}": {"text": f"ROW {n}"} for n in range(3)}

    sim.stick()
    second = google.batches.create(model=bucket.name, src=source, config={"dest": "gs://bucket/out"})
    google.batches.cancel(name=second.name)
    assert [each.name for each in google.batches.list(config={"filter": 'display_name="a"'})] == [job.name]
    assert [each.state for each in google.batches.list(config={"page_size": 1})] == [
        "JOB_STATE_CANCELLED",
        "JOB_STATE_SUCCEEDED",
    ]
    google.batches.delete(name=job.name)
    assert [each.name for each in google.batches.list()] == [second.name]
    assert google.models.generate_content(model=bucket.name, contents="hi").text == "HI"


@pytest.mark.parametrize(("model", "texts"), [("gemini-embedding-001", ["a", "b"]), ("gemini-embedding-2", ["a"])])
def test_google_genai_embeds_on_vertex(google, model, texts):
    if not hasattr(getattr(genai.types, "EmbeddingApiType", None), "BATCH_EMBED_CONTENTS"):
        pytest.skip("This google-genai embeds through :predict")
    reply = google.models.embed_content(model=model, contents=texts)
    assert [each.values for each in reply.embeddings] == [simulated_vector(text, 3072).tolist() for text in texts]


def test_anthropic_calls_claude_on_vertex(sim):
    from anthropic import AnthropicVertex

    options = {"base_url": f"{sim.base_url('vertex:x')}/v1", "access_token": sim.new_token()}
    with closing(AnthropicVertex(project_id="p", region="global", **options)) as client:
        messages = [{"role": "user", "content": "hi"}]
        assert client.messages.create(model=VertexClaude.name, max_tokens=9, messages=messages).content[0].text == "HI"
