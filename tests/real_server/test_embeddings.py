"""A real embedding model, called directly and through a batch. Run with -rP to see the figures."""

import time

import httpx
import numpy as np
import pyarrow.parquet as pq
import pytest

from deuz_airflow import BatchError, embed_table
from tests.real_server import banking77, servers

pytestmark = pytest.mark.real_server

SIZE = 384
TEXTS = [
    "My card has not arrived.",
    "How do I change my PIN?",
    "Refund",
    "Why was I charged a fee of 3 € at the café, when the app says that payments abroad are free?",
    "What is today's exchange rate?\nI need pounds.",
]
TOO_LONG = "word " * servers.EMBEDDING_TOKENS


@pytest.fixture(scope="module")
def batch_route(tmp_path_factory, embedder_url):
    with servers.running_ogx(tmp_path_factory.mktemp("ogx"), embedder_url) as url:
        yield {"model": "openai:local/embedder", "base_url": f"{url}/v1", "api_key": "unchecked", "poll_interval": 0.5}


@pytest.fixture(params=["llama", "ogx"])
def route(request):
    return request.getfixturevalue("batch_route") if request.param == "ogx" else {}


@pytest.fixture
def output(tmp_path):
    return tmp_path / "vectors.parquet"


@pytest.fixture
def embed(embedder_url, output):
    direct = {"model": "openai-chat:embedder", "base_url": f"{embedder_url}/v1", "max_concurrency": 2}

    def embed(texts, **options):
        rows = [{"text": text} for text in texts]
        summary = embed_table(rows, output, prompt="{{ row.text }}", wait_timeout=900, **direct | options)
        return summary, pq.read_table(output)

    return embed


@pytest.fixture(scope="module")
def alone(embedder_url):
    """The server's own reply to each text, asked for without this package."""
    return [httpx.post(f"{embedder_url}/v1/embeddings", json={"input": text}).json() for text in TEXTS]


def vectors_of(table):
    return table["embedding"].combine_chunks().flatten().to_numpy(zero_copy_only=False).reshape(len(table), -1)


def assert_same_vectors(vectors, replies):
    np.testing.assert_allclose(vectors, [reply["data"][0]["embedding"] for reply in replies], atol=1e-5)


def nearest_others(vectors):
    nearest = []
    for start in range(0, len(vectors), 1000):
        likeness = vectors[start : start + 1000] @ vectors.T
        np.fill_diagonal(likeness[:, start:], -1)
        nearest.extend(likeness.argmax(axis=1))
    return nearest


@banking77.needs(banking77.TRAIN, banking77.TEST)
def test_the_nearest_neighbour_of_a_banking77_message_mostly_has_its_intent(embed):
    messages = banking77.read(banking77.TRAIN) + banking77.read(banking77.TEST)
    texts, started = [row["text"] for row in messages], time.monotonic()
    summary, table = embed(texts)
    seconds = time.monotonic() - started
    assert table["text"].to_pylist() == texts
    assert summary.rows_by_status["succeeded"] == len(texts)
    vectors, intents = vectors_of(table), np.array([row["category"] for row in messages])
    assert (vectors.shape, vectors.dtype) == ((len(texts), SIZE), np.float32)
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), 1, atol=1e-4)
    share = np.mean(intents[nearest_others(vectors)] == intents)
    print(f"{len(texts):,} rows, {summary.rows_sent:,} sent, {summary.input_tokens:,} tokens, {seconds:.0f} s")
    print(f"{share:.1%} have the intent of their nearest neighbour")
    assert share > 0.85


def test_each_row_has_the_vector_of_its_own_text(embed, route, alone):
    _, table = embed(TEXTS, **route)
    assert set(table["llm_tier"].to_pylist()) == {"batch" if route else "standard"}
    assert_same_vectors(vectors_of(table), alone)


def test_the_rows_tokens_add_up_to_the_servers_count(embed, route, alone):
    summary, table = embed(TEXTS, **route)
    shares, counts = table["llm_input_tokens"].to_pylist(), [reply["usage"]["prompt_tokens"] for reply in alone]
    print(f"Tokens of each row: {shares}. Of each text alone: {counts}.")
    assert (summary.input_tokens, sum(shares), summary.output_tokens) == (sum(counts), sum(counts), 0)
    # A direct call has one count for all its texts, so a row's share of it is an estimate.
    assert shares == (counts if route else pytest.approx(counts, abs=4))


def test_a_text_that_is_too_long_fails_alone(embed, route, alone):
    _, table = embed([*TEXTS[:2], TOO_LONG, *TEXTS[2:]], max_failed_fraction=0.2, **route)
    rows = table.to_pylist()
    long = rows.pop(2)
    assert (long["llm_status"], long["embedding"]) == ("errored", [None] * SIZE)
    assert "too large to process" in long["llm_error"]
    assert {(row["llm_status"], row["llm_attempts"]) for row in rows} == {("succeeded", 1)}
    assert_same_vectors([row["embedding"] for row in rows], alone)
    assert long["llm_attempts"] == 1


def test_a_second_run_sends_nothing(embed, embedder_url):
    def last_task():
        return httpx.get(f"{embedder_url}/slots").json()[0].get("id_task")

    at_start = last_task()
    first, before = embed(TEXTS)
    after_first = last_task()
    second, after = embed(TEXTS)
    assert (first.rows_sent, second.rows_sent) == (len(TEXTS), 0)
    assert at_start != after_first == last_task()
    assert after["embedding"] == before["embedding"]


def test_dimensions_that_the_server_ignores_give_an_error_and_no_vectors(embed, output):
    with pytest.raises(BatchError, match="384 dimensions, not 128"):
        embed(TEXTS, dimensions=128)
    _, table = embed(TEXTS, dimensions=128, max_failed_fraction=1)
    assert table["llm_status"].to_pylist() == ["invalid"] * len(TEXTS)
    assert table["embedding"].to_pylist() == [[None] * 128] * len(TEXTS)
