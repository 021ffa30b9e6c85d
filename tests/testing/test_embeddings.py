"""Embeddings on each host: their vectors, limits and bill."""

from decimal import Decimal

import numpy as np
import openai
import pytest
from google import genai

from deuz_airflow.testing import Answer, simulated_vector

from .clouds import Bedrock, Vertex
from .vendors import Azure, Gemini, OpenAI, jsonl

SMALL, GEMINI = "text-embedding-3-small", "gemini-embedding-001"


class Embeddings(OpenAI):
    model, direct = f"openai:{SMALL}", "/embeddings"

    def body(self, prompt, **extra):
        return {"model": self.name, "input": prompt, **extra}


class AzureEmbeddings(Embeddings, Azure):
    model = "azure:prod"


def made_up(texts, dimensions):
    return [simulated_vector(text, dimensions).tolist() for text in texts]


def content(text, **options):
    return {"content": {"parts": [{"text": text}]}, **options}


@pytest.mark.parametrize("dimensions", [1, 384, 3072])
def test_a_made_up_vector_has_unit_length(dimensions):
    vector = simulated_vector("a", dimensions)
    assert (vector.dtype, vector.shape, np.linalg.norm(vector)) == (np.float32, (dimensions,), pytest.approx(1))


@pytest.mark.parametrize("model", [f"openai:{SMALL}", "azure:prod"])
def test_openai_embeds_many_inputs_out_of_order(sim, model):
    sim.deployments = {"prod": SMALL}
    with openai.OpenAI(api_key=sim.api_key, base_url=sim.base_url(model)) as client:
        reply = client.embeddings.create(model=model.partition(":")[2], input=["a", "b"])
    assert sim.requests[0].body["encoding_format"] == "base64"
    assert [(each.index, each.embedding) for each in reply.data] == list(enumerate(made_up("ab", 1536)))[::-1]
    assert (reply.usage.prompt_tokens, sim.bill) == (2, 0.00000004)


def test_openai_batches_embeddings_and_azure_does_not(sim, connect):
    sim.answer = lambda request: [0.5, 0.1]
    vendor = connect(Embeddings)
    (line,) = vendor.lines(vendor.submit(1))
    assert line["response"]["body"]["data"][0]["embedding"] == [0.5, 0.1]
    assert connect(AzureEmbeddings).create().status_code == 400


def test_one_failed_input_fails_its_call_at_no_cost(sim, connect):
    sim.answer = lambda request: Answer(outcome="errored", status_code=503) if request.prompt == "b" else None
    sim.credit_rows = 5
    assert connect(Embeddings).ask(["a", "b", "c"]).status_code == 503
    assert ({request.outcome for request in sim.requests}, sim.bill, sim.credit_rows) == ({"errored"}, 0, 5)


@pytest.mark.parametrize(
    ("texts", "options"),
    [(["a"] * 2049, {}), (["a" * 32_772], {}), (["a" * 32_000] * 38, {}), ([""], {}), (["a"], {"dimensions": 1537})],
)
def test_openai_refuses_what_is_over_its_limits(sim, connect, texts, options):
    assert (connect(Embeddings).ask(texts, **options).status_code, sim.bill) == (400, 0)


def test_mistral_embeds_directly_and_by_batch(sim):
    sdk = pytest.importorskip("mistralai.client")
    with sdk.Mistral(api_key=sim.api_key, server_url=sim.base_url("mistral:x")) as client:
        reply = client.embeddings.create(model="codestral-embed", inputs=["a"], output_dimension=8)
        assert [each.embedding for each in reply.data] == made_up("a", 8)
        with pytest.raises(Exception, match="8 dimensions"):
            client.embeddings.create(model="mistral-embed", inputs=["a"], output_dimension=8)
        upload = {"file_name": "in.jsonl", "content": jsonl([{"custom_id": "r", "body": {"input": "a"}}])}
        file, jobs = client.files.upload(file=upload, purpose="batch"), client.batch.jobs
        job = jobs.create(input_files=[file.id], endpoint="/v1/embeddings", model="mistral-embed")
        assert jobs.get(job_id=job.id).succeeded_requests == 1


@pytest.mark.filterwarnings("ignore:.*experimental")
def test_gemini_shortens_without_rescaling_and_cuts_long_input(sim):
    client = genai.Client(api_key=sim.api_key, http_options={"base_url": sim.url})
    config = {"output_dimensionality": 768, "task_type": "CLUSTERING"}
    reply = client.models.embed_content(model=GEMINI, contents=["a", "b" * 9000], config=config)
    assert np.allclose([each.values for each in reply.embeddings], np.array(made_up(["a", "b" * 8192], 768)) / 2)
    assert sim.requests[1].cost_usd == 2048 * Decimal("0.15") / 10**6
    if not hasattr(client.batches, "create_embeddings"):
        pytest.skip("This google-genai has no batches of embeddings")
    job = client.batches.create_embeddings(
        model=GEMINI, src={"inlined_requests": {"contents": ["a"]}}, config={"display_name": "a"}
    )
    rows = client.batches.get(name=job.name).dest.inlined_embed_content_responses
    assert [row.response.embedding.values for row in rows] == made_up("a", 3072)


@pytest.mark.parametrize(("model", "counted"), [(GEMINI, False), ("gemini-embedding-2", True)])
def test_only_the_newer_gemini_model_counts_tokens(connect, model, counted):
    requests = [content("a", model=f"models/{model}")]
    reply = connect(Gemini).http.post(f"/v1beta/models/{model}:batchEmbedContents", json={"requests": requests})
    assert ("usageMetadata" in reply.raise_for_status().json()) == counted


def test_vertex_batches_embeddings_at_four_fifths(bucket_sim):
    bucket_sim.context_tokens = 2
    bodies = [content("long enough", embed_content_config={"auto_truncate": cuts}) for cuts in (True, False)]
    cut, refused = sorted(Vertex(bucket_sim, GEMINI).run(bodies), key=lambda line: line["key"])
    assert cut["response"]["usageMetadata"] == {"promptTokenCount": 2}
    assert refused["status"].startswith("Bad Request")
    assert bucket_sim.bill == 0.00000024


def test_vertex_takes_one_input_for_the_newer_model(bucket_sim):
    path = "/publishers/google/models/gemini-embedding-2:batchEmbedContents"
    assert Vertex(bucket_sim).http.post(path, json={"requests": [content("a")] * 2}).status_code == 400


def test_bedrock_batches_titan(bucket_sim):
    bodies = [{"inputText": "a"}, {"inputText": "a", "dimensions": 300}]
    lines = Bedrock(bucket_sim, "amazon.titan-embed-text-v2:0").run(bodies)
    good, bad = sorted(lines, key=lambda line: line["recordId"])
    assert ([good["modelOutput"]["embedding"]], bad["error"]["errorCode"]) == (made_up("a", 1024), 400)
