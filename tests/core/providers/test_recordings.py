"""Real providers' replies that other people recorded. They are not part of this repository."""

import json
import re
from contextlib import closing
from itertools import count
from pathlib import Path

import httpx
import numpy as np
import pyarrow.parquet as pq
import pytest

from deuz_airflow import NotFoundError, Usage, embed_table
from deuz_airflow.core.wire.spool import Spool
from tests.core.common import CHAT, CLAUDE, GEMINI, MISTRAL, RESPONSES, TOKEN, all_replies, canned, read_file

RECORDED = Path(__file__).parents[4] / "shared" / "recorded"
pytestmark = pytest.mark.skipif(not RECORDED.is_dir(), reason="the recordings are not here")

MODELS = {"anthropic": CLAUDE, "gemini": GEMINI, "mistral": MISTRAL, "openai": CHAT}

# For each line: its status, a word of its text, and its input, output and reasoning tokens.
OK = "succeeded"
RESULTS = {
    "anthropic/curator-basic": [(OK, "spaghetti", 11, 273, 0), (OK, "Sushi", 10, 259, 0), (OK, "Ramen", 10, 313, 0)],
    "anthropic/genai-basic": [(OK, "scarecrow", 15, 20, 0)],
    "anthropic/libai-errored": [("errored", "at least one"), (OK, "BETA", 14, 5, 0), (OK, "ALPHA", 14, 5, 0)],
    "anthropic/rubyllm-haiku": [(OK, "4", 20, 5, 0), (OK, "Jupiter", 19, 4, 0)],
    "gemini/7shi-structured-output": [
        (OK, "Tokyo", 11, 42, 0),
        (OK, "people", 33, 98, 0),
        (OK, "movies", 67, 107, 0),
        (OK, "revenue", 36, 87, 0),
        (OK, "books", 54, 110, 0),
    ],
    "gemini/cookbook-thinking": [(OK, "patterns", 8, 840, 829), (OK, "qubits", 9, 1243, 1180)],
    "openai/chatlas-responses-structured": [(OK, "Paris", 36, 6, 0), (OK, "Berlin", 36, 6, 0)],
    "openai/curator-chat-length": [("truncated", "Ramen", 9, 76, 0)],
    "openai/curator-chat": [(OK, "Spaghetti", 10, 72, 0), (OK, "Sushi", 9, 97, 0), (OK, "Ramen", 9, 110, 0)],
    "openai/genai-chat": [(OK, "computer", 13, 69, 48)],
    "openai/rubyllm-responses": [(OK, "4", 18, 109, 64), (OK, "Jupiter", 18, 115, 64)],
}

# For each recorded batch object: its state, the requests done and in all, and the number of places with results.
BATCHES = {
    "anthropic/curator-basic.http": "running 0/3 1, running 0/3 1, completed 3/3 1",
    "anthropic/genai-basic.http": "running 0/1 1",
    "anthropic/genai-list-delete.http": "running 0/1 1, running 0/1 1",
    "anthropic/rubyllm-cancel.http": "running 0/1 1, cancelling 0/1 1",
    "anthropic/rubyllm-haiku.http": "running 0/2 1, running 0/2 1, completed 2/2 1",
    "gemini/chatlas-create.http": "pending 0/2 0",
    "gemini/rubyllm-inline.http": "pending 0/2 0, running 0/2 0, completed 2/2 1",
    "mistral/rubyllm-batch.http": "pending 0/0 0, running 0/2 0, completed 2/2 1",
    "openai/curator-cancel.http": "pending 0/0 0, pending 0/0 0, cancelling 0/0 0",
    "openai/curator-chat.http": (
        "pending 0/0 0, pending 0/0 0, running 0/3 0, running 1/3 0, running 3/3 0, completed 3/3 1"
    ),
    "openai/genai-chat.http": "pending 0/0 0, pending 0/0 0, running 0/1 0, running 1/1 0, completed 1/1 1",
    "openai/rubyllm-responses.http": "pending 0/0 0, pending 0/0 0, running 0/2 0, running 1/2 0, completed 2/2 1",
    "openai/rubyopenai-list.http": "pending 0/0 0",
    "openai/dotnet-statuses.batches": (
        "cancelling 0/0 0, pending 0/0 0, pending 0/0 0, cancelled 0/0 0, cancelled 0/0 0, completed 1/1 1, "
        "completed 1/1 1, cancelled 0/1 1, cancelled 0/1 1, expired 0/1 1, expired 0/1 1, expired 0/1 1"
    ),
}


def bodies(name):
    lines = map(json.loads, (RECORDED / f"{name}.jsonl").read_bytes().splitlines())
    return [line.get("body", line) for line in lines]


def answering(name, body, status=200):
    return canned(MODELS[name.partition("/")[0]], lambda request: httpx.Response(status, json=body))


def test_every_recording_of_a_supported_host_is_covered():
    present = {str(path.relative_to(RECORDED)) for host in MODELS for path in RECORDED.glob(f"{host}/*")}
    assert present == {f"{name}.results.jsonl" for name in RESULTS} | {f"{name}.jsonl" for name in BATCHES}


@pytest.mark.parametrize("name", RESULTS)
def test_recorded_results_are_read(name):
    positions = count()
    content = re.sub(
        rb'("(?:custom_id|key)": ?")[^"]*',
        lambda match: match[1] + f"{TOKEN}-{next(positions)}".encode(),
        (RECORDED / f"{name}.results.jsonl").read_bytes(),
    )
    model = RESPONSES if "responses" in name else MODELS[name.partition("/")[0]]
    replies = read_file(model, content, len(RESULTS[name]))
    for reply, (status, word, *tokens) in zip(replies, RESULTS[name], strict=True):
        assert reply.status == status
        assert word in (reply.text or reply.error)
        assert reply.usage == (Usage(*tokens[:2], reasoning_tokens=tokens[2]) if tokens else None)
        assert (reply.billing, reply.cost_pico > 0) == (("charged", True) if tokens else ("released", False))


@pytest.mark.parametrize("name", BATCHES)
def test_recorded_batch_objects_are_read(name):
    seen = []
    for body in bodies(name):
        if {"request_counts", "total_requests", "name"} & body.keys():
            status = answering(name, body).status("b")
            assert status.id == (body.get("id") or body["name"])
            hours = status.expires_at and round((status.expires_at - status.created_at) / 3600)
            assert hours == {"gemini": 48, "mistral": None}.get(name.partition("/")[0], 24)
            seen.append(f"{status.state} {status.counts.done}/{status.counts.total} {len(status.result_refs)}")
    assert ", ".join(seen) == BATCHES[name]


@pytest.mark.parametrize("name", ["curator-cancel", "curator-chat", "genai-chat", "rubyllm-responses"])
def test_recorded_upload_replies_are_read(name):
    file = bodies(f"openai/{name}.http")[0]
    with closing(Spool(CHAT)) as spool:
        assert answering("openai", file).upload(spool, TOKEN) == file["id"]


def test_recorded_inline_results_are_read():
    operation = json.dumps(bodies("gemini/rubyllm-inline.http")[-1]).replace('"custom_id": "', f'"key": "{TOKEN}-')
    gateway = answering("gemini", json.loads(operation))
    assert [(reply.text, reply.usage) for reply in all_replies(gateway, gateway.status("b"), 2)] == [
        ("4", Usage(13, 44, reasoning_tokens=43)),
        ("Jupiter", Usage(13, 54, reasoning_tokens=53)),
    ]


def test_mistrals_recorded_result_lines_are_read():
    lines = bodies("mistral/rubyllm-batch.http")[-1]["outputs"]
    content = "".join(json.dumps(line | {"custom_id": f"{TOKEN}-{line['custom_id']}"}) + "\n" for line in lines)
    assert [(reply.text, reply.usage, reply.cost_pico > 0) for reply in read_file(MISTRAL, content, 2)] == [
        ("4", Usage(27, 2), True),
        ("Jupiter", Usage(27, 3), True),
    ]


def test_the_recorded_refusal_of_early_results_is_not_found():
    with pytest.raises(NotFoundError, match="has no available results"):
        answering("anthropic", bodies("anthropic/genai-basic.http")[1], 404).status("b")


def test_the_recorded_anthropic_listing_shows_its_open_look_alikes():
    created, _, listing, _ = bodies("anthropic/genai-list-delete.http")
    sent_at = answering("anthropic", created).status("b").created_at
    ended = [batch["id"] for batch in listing["data"][2:]]
    search = answering("anthropic", listing).find(TOKEN, 1, sent_at, ignore=ended)
    assert created["id"] in search.undecided
    assert len(search.undecided) == 2


def test_the_recorded_openai_listing_is_paged_to_our_batch():
    first, _, second = bodies("openai/rubyopenai-list.http")
    second["data"][4]["metadata"] = {"deuz_token": TOKEN}
    pages = {None: first, first["last_id"]: second}
    gateway = canned(CHAT, lambda request: httpx.Response(200, json=pages[request.url.params.get("after")]))
    found = gateway.find(TOKEN, 1, first["data"][0]["created_at"]).found
    assert (found.id, found.state) == (second["data"][4]["id"], "completed")


@pytest.mark.parametrize(
    ("name", "model", "tokens"),
    [
        ("openai-direct", "openai:text-embedding-3-small", [7]),
        ("openai-batch", "openai:text-embedding-3-small", [6, 7]),
        ("mistral-direct", "mistral:mistral-embed", [11]),
        ("gemini-direct", "gemini:gemini-embedding-001", [None]),
        ("titan-direct", "bedrock:amazon.titan-embed-text-v2:0", [8]),
    ],
)
def test_recorded_embeddings_are_read(name, model, tokens, tmp_path):
    *earlier, last = bodies(f"embeddings/{name}.http")
    recorded = [json.loads(line)["response"]["body"] for line in last.splitlines()] if earlier else [last]
    first = (recorded[0].get("data") or recorded[0].get("embeddings") or recorded)[0]
    vector = np.array(first.get("embedding") or first["values"])

    def reply(request):
        if not earlier:
            return httpx.Response(200, json=last)
        if request.url.path.endswith("/files"):
            reply.token = re.search(rb'"custom_id":"(\w+)-', request.read())[1].decode()
            return httpx.Response(200, json=earlier[0])
        if request.url.path.endswith("/content"):
            return httpx.Response(200, text=last.replace('"custom_id": "', f'"custom_id": "{reply.token}-'))
        return httpx.Response(200, json=earlier[-1])

    wiring = {"api_key": "a-test-key", "base_url": "http://127.0.0.1:0", "transport": httpx.MockTransport(reply)}
    options = {"model": model, "dimensions": len(vector), "tier": "batch" if earlier else "standard"}
    rows = [{"text": f"text {n}"} for n in range(len(tokens))]
    embed_table(rows, tmp_path / "out.parquet", prompt="{{ row.text }}", **options, **wiring)
    found = pq.read_table(tmp_path / "out.parquet").to_pydict()
    assert found["embedding"][0] == pytest.approx(vector / np.linalg.norm(vector), abs=1e-5)
    assert found["llm_input_tokens"] == tokens
    # The batch asked for a second vector of another size.
    assert found["llm_error"][1:] == [] or "has 256 dimensions" in found["llm_error"][1]
