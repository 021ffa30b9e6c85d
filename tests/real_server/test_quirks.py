"""Each way in which OGX and llama.cpp differ from the vendors is read correctly, or gives a clear error."""

import time
from datetime import timedelta

import httpx
import pyarrow.parquet as pq
import pytest
from pydantic import BaseModel

from deuz_airflow import BadRequestError, BatchClient, BatchError, BatchRequest, NotFoundError, run_table
from tests.real_server.servers import CONTEXT_TOKENS

pytestmark = pytest.mark.real_server
on_both_batch_apis = pytest.mark.parametrize("route", ["ogx-openai", "ogx-anthropic"])
on_each_route = pytest.mark.parametrize("route", ["ogx-openai", "ogx-anthropic", "llama"])

GREETING = "Say hi"


class Greeting(BaseModel):
    text_of_greeting: str


def sums(count):
    return [f"What is {number}+1?" for number in range(count)]


@pytest.fixture
def run(routes, tmp_path):
    def run(route, texts, **options):
        output = tmp_path / "answers.parquet"
        run_table([{"text": text} for text in texts], output, prompt="{{ row.text }}", **routes[route] | options)
        return pq.read_table(output).to_pylist()

    return run


@pytest.fixture
def client(routes, route):
    options = routes[route]
    prices = {options["model"]: {"batch": {"input": 1, "output": 1}}}
    with BatchClient(options["model"], base_url=options["base_url"], prices=prices) as client:
        yield client


def requests(texts):
    return [BatchRequest(id=f"r{number}", prompt=text, max_output_tokens=8) for number, text in enumerate(texts)]


def test_a_string_body_an_empty_error_file_and_no_final_newline_are_read(run, ogx_url):
    [row] = run("ogx-openai", [GREETING])
    batch = httpx.get(f"{ogx_url}/v1/batches/{row['llm_batch_id']}").json()
    answers, errors = (
        httpx.get(f"{ogx_url}/v1/files/{batch[name]}/content") for name in ("output_file_id", "error_file_id")
    )
    assert isinstance(answers.json()["response"]["body"], str)
    assert (answers.text[-1], errors.text) == ("}", "")
    assert row["llm_status"] == "succeeded"


def test_a_relative_results_url_is_followed(run, ogx_url):
    [row] = run("ogx-anthropic", [GREETING])
    assert httpx.get(f"{ogx_url}/v1/messages/batches/{row['llm_batch_id']}").json()["results_url"].startswith("/")
    assert row["llm_status"] == "succeeded"


def test_a_responses_batch_names_the_prefix_to_use_and_leaves_nothing_behind(run, ogx_url):
    def files():
        return {file["id"] for file in httpx.get(f"{ogx_url}/v1/files").json()["data"]}

    before = files()
    with pytest.raises(BadRequestError, match="use the prefix openai-chat:"):
        run("ogx-openai", [GREETING], model="openai:local/smol")
    assert files() == before
    assert run("ogx-openai", [GREETING])[0]["llm_status"] == "succeeded"


@pytest.mark.parametrize("model", ["openai-chat:smol", "anthropic:smol"])
def test_a_batch_sent_to_llama_names_the_tier_to_use(run, model):
    with pytest.raises(NotFoundError, match='tier="standard"'):
        run("llama", [GREETING], model=model, tier="batch")


def test_an_unknown_model_stops_the_run_with_the_servers_reason(run, tmp_path):
    with pytest.raises(BatchError, match="Model 'local/absent' does not exist"):
        run("ogx-openai", sums(2), model="openai-chat:local/absent")
    assert not (tmp_path / "answers.parquet").exists()


@on_each_route
def test_a_prompt_that_is_too_long_fails_alone_and_is_sent_once(run, route):
    long, short = run(route, ["word " * CONTEXT_TOKENS, GREETING], max_failed_fraction=0.5)
    assert (long["llm_status"], long["llm_attempts"], short["llm_status"]) == ("errored", 1, "succeeded")
    assert "exceeds the available context size" in long["llm_error"]


@on_each_route
def test_an_answer_that_reaches_the_cap_is_truncated(run, route):
    [row] = run(route, [GREETING], max_output_tokens=2, max_failed_fraction=1)
    assert (row["llm_status"], row["llm_output_tokens"]) == ("truncated", 2)


@pytest.mark.parametrize("schema_mode", ["native", "tool"])
def test_a_schema_that_the_server_ignores_gives_an_invalid_row_with_its_text(run, schema_mode):
    [row] = run("ogx-anthropic", [GREETING], output_schema=Greeting, schema_mode=schema_mode, max_failed_fraction=1)
    assert (row["llm_status"], row["llm_validated"], row["text_of_greeting"]) == ("invalid", False, None)
    assert row["llm_text"]
    assert "does not fit the schema" in row["llm_error"]


@pytest.mark.parametrize("route", ["ogx-openai"])
def test_duplicate_ids_which_the_server_would_take_are_refused(client):
    with pytest.raises(BatchError, match="r0"):
        client.submit(requests([GREETING]) * 2)


@on_both_batch_apis
def test_a_batch_is_found_again_from_its_intent(client):
    intent = client.prepare(requests([GREETING]))
    job = client.send(intent)
    client.wait(job, interval=0.2, timeout=300)
    assert client.find(intent).id == job.id


@pytest.mark.parametrize("route", ["ogx-openai"])
def test_answers_that_a_cancel_throws_away_have_an_unknown_cost(client):
    job = client.submit(requests(sums(200)))
    while not ((status := client.status(job)).counts.succeeded or status.ended):
        time.sleep(0.1)
    client.cancel(job)
    assert client.wait(job, interval=0.2, timeout=300).state == "cancelled"
    results = client.collect(job)
    assert {(result.status, result.cost_usd) for result in results} == {("cancelled", None)}
    assert "returned none of the answers" in results[0].error


@pytest.mark.parametrize("route", ["ogx-anthropic"])
def test_answers_that_a_cancel_keeps_are_priced_and_the_rest_are_free(client, llama_url):
    job = client.submit(requests(sums(200)))
    # This API shows no progress, so ask the model's own server when it has moved on to a third request.
    tasks = set()
    while len(tasks) < 4 and not client.status(job).ended:
        tasks.add(httpx.get(f"{llama_url}/slots").json()[0].get("id_task"))
    client.cancel(job)
    finished = client.wait(job, interval=0.2, timeout=300).counts.succeeded
    results = client.collect(job)
    assert 0 < finished == sum(result.cost_usd > 0 for result in results)
    assert [result.cost_usd for result in results if result.status == "cancelled"] == [0] * (200 - finished)


@on_both_batch_apis
def test_a_fallback_answers_directly_what_the_cancelled_batch_did_not(run, route):
    late = {"fallback_at": timedelta(seconds=1), "max_concurrency": 2}
    rows = run(route, sums(24), max_output_tokens=6, max_failed_fraction=1, **late)
    assert all(row["llm_text"] for row in rows)
    assert "standard" in {row["llm_tier"] for row in rows}
