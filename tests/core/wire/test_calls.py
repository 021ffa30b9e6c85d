import json

import httpx
import pytest

from deuz_airflow import (
    AuthenticationError,
    BadRequestError,
    BatchClient,
    BatchError,
    NetworkError,
    NotFoundError,
    OutOfCreditError,
    RateLimitError,
    ServerError,
    Usage,
)
from deuz_airflow.core.types.requests import RequestSettings
from deuz_airflow.core.wire.writer import RequestWriter
from deuz_airflow.testing import Answer
from tests.core.common import (
    AZURE,
    CHAT,
    CLAUDE,
    GEMINI,
    GROQ,
    HOSTS,
    HOUR,
    MISTRAL,
    OPENROUTER,
    PROTOCOLS,
    RESPONSES,
    START,
    calls,
    canned,
    questions,
)

UNLABELLED = [CLAUDE, OPENROUTER]


def lose_create(sim, client, count=2):
    sim.fail("create", after_effect=True, drop=True)
    with pytest.raises(BatchError) as raised:
        client.submit(questions(count))
    return raised.value.intent.token


def ask(gateway):
    reply = gateway.ask(RequestWriter(str(gateway.model), RequestSettings()).body("Hi"), 5)
    gateway.price([reply], "standard", START)
    return reply


@pytest.mark.parametrize(("model", "endpoint"), [(RESPONSES, "/v1/responses"), (CHAT, "/v1/chat/completions")])
def test_openai_gets_an_expiring_file_and_then_a_labelled_batch(sim, connect, model, endpoint):
    job = connect(model).submit(questions(2), display_name="nightly")
    [(file_id, file)] = sim.files.items()
    assert (file.name.endswith(".jsonl"), file.expires_at) == (True, START + 14 * 24 * HOUR)
    assert json.loads(calls(sim, "create")[0].body) == {
        "input_file_id": file_id,
        "endpoint": endpoint,
        "completion_window": "24h",
        "metadata": {"display_name": "nightly", "deuz_token": job.token},
    }


def test_anthropic_gets_one_body_and_each_beta_once(sim, connect):
    connect(CLAUDE, headers={"anthropic-beta": "a, b,a", "Anthropic-Beta": "b,c"}).submit(questions(2))
    [call] = sim.calls
    assert (call.headers["anthropic-beta"], list(json.loads(call.body))) == ("a,b,c", ["requests"])


@pytest.mark.parametrize(("given", "start"), [(None, "deuz-batch"), ("nightly", "nightly")])
def test_gemini_gets_a_file_and_a_display_name_with_our_token(sim, connect, given, start):
    job = connect(GEMINI).submit(questions(2), display_name=given)
    batch = json.loads(calls(sim, "create")[0].body)["batch"]
    assert (batch["displayName"], list(batch["inputConfig"])) == (f"{start}-{job.token}", ["fileName"])


@pytest.mark.parametrize("path", ["", "/", "/openai", "/openai/v1/"])
@pytest.mark.parametrize("bearer", [False, True])
def test_azure_takes_either_credential_and_any_form_of_its_endpoint(sim, connect, path, bearer):
    credential = {"api_key": None, "headers": {"Authorization": f"Bearer {sim.api_key}"}} if bearer else {}
    client = connect(AZURE, base_url=sim.url + path, **credential)
    assert client.collect(client.submit(questions(1)))[0].status == "succeeded"
    assert {("api-key" in call.headers, "authorization" in call.headers) for call in sim.calls} == {
        (not bearer, bearer)
    }


def test_openrouter_results_are_paged_and_its_cost_and_provider_reported(sim, connect):
    client = connect(OPENROUTER)
    job = client.submit(questions(501))
    results = client.collect(job)
    assert (sim.requests[0].model, len(calls(sim, "download"))) == ("anthropic/claude-haiku-5.5:floor", 2)
    assert all(result.status == "succeeded" and result.served_by for result in results)
    assert client.status(job).reported_cost_pico == round(sim.bill * 10**12)


def test_rows_that_openrouter_withholds_after_a_cancel_have_an_unknown_cost(sim, connect):
    sim.stick(0.5)
    client = connect(OPENROUTER)
    job = client.submit(questions(2))
    client.cancel(job)
    assert [(result.status, result.cost_usd) for result in client.collect(job)] == [("cancelled", None)] * 2


def test_a_cost_that_openrouter_reports_for_a_direct_call_is_the_cost(sim, gateway_to):
    reply = ask(gateway_to("openrouter:openai/gpt-6-luna"))
    assert reply.cost_pico == reply.reported_cost_pico == round(sim.bill * 10**12) > 0
    assert reply.served_by


@pytest.mark.parametrize("model", ["together:qwen", "gpt-6-luna"])
def test_other_prefixes_are_unsupported(model):
    with pytest.raises(BatchError, match="openai:, openai-chat:, anthropic:, gemini:, azure:, openrouter:") as raised:
        BatchClient(model, api_key="key")
    assert raised.value.kind == "unsupported"


@pytest.mark.parametrize("model", [RESPONSES, GEMINI])
@pytest.mark.parametrize("fault", [{"status": 503}, {"status": 429}, {"drop": True}])
def test_an_upload_is_repeated_whole(sim, connect, model, fault):
    sim.fail("upload", times=2, **fault)
    client = connect(model)
    assert [result.status for result in client.collect(client.submit(questions(2)))] == ["succeeded"] * 2


@pytest.mark.parametrize("model", HOSTS)
@pytest.mark.parametrize("fault", [{"status": 500}, {"status": 408}, {"drop": True}])
def test_a_create_that_may_have_arrived_is_never_repeated(sim, connect, model, fault):
    sim.fail("create", after_effect=True, **fault)
    with pytest.raises(BatchError) as raised:
        connect(model).submit(questions(1))
    assert (raised.value.kind, raised.value.retryable, len(calls(sim, "create"))) == ("outcome-unknown", False, 1)


@pytest.mark.parametrize(
    ("fault", "kind", "retryable"),
    [
        ({"status": 400}, BadRequestError, False),
        ({"status": 401}, AuthenticationError, False),
        ({"status": 404}, NotFoundError, False),
        ({"status": 429}, RateLimitError, True),
        ({"status": 429, "code": "credit_balance_exhausted"}, OutOfCreditError, False),
        ({"status": 400, "code": "token_limit_exceeded"}, RateLimitError, True),
    ],
)
def test_a_refused_create_raises_a_typed_error_at_once_in_the_providers_words(sim, connect, fault, kind, retryable):
    sim.fail("create", message="Not today.", retry_after=7, **fault)
    with pytest.raises(kind, match="Not today") as raised:
        connect(CHAT).submit(questions(1))
    error = raised.value
    assert (error.retryable, error.provider_message, error.retry_after) == (retryable, "Not today.", 7)
    assert len(calls(sim, "create")) == 1


def test_a_create_that_does_not_see_the_fresh_upload_yet_is_repeated(sim, connect):
    sim.fail("create", status=400, message="File file-abc not found.")
    connect(CHAT).submit(questions(1))
    assert len(sim.batches) == 1


def test_a_create_that_cannot_connect_proves_that_no_batch_was_made(connect):
    def refuse(request):
        raise httpx.ConnectError("Connection refused")

    with pytest.raises(NetworkError, match="could not connect") as raised:
        connect(CLAUDE, transport=httpx.MockTransport(refuse)).submit(questions(1))
    assert (raised.value.sent, raised.value.intent) == (False, None)


@pytest.mark.parametrize("status", [200, 502])
def test_a_web_page_in_place_of_an_answer_is_a_clear_error(status):
    with pytest.raises(ServerError, match=r"base URL|Bad gateway"):
        canned(CHAT, lambda request: httpx.Response(status, text="<html>Bad gateway</html>")).status("b")


@pytest.mark.parametrize(
    ("headers", "details"),
    [
        ({"retry-after-ms": "30000", "retry-after": "1"}, []),
        ({"retry-after": "Sat, 02 Jan 2027 12:00:30 GMT"}, []),
        ({"retry-after-ms": "soon"}, [{"retryDelay": "30s"}]),
    ],
)
def test_every_form_of_retry_after_is_read(gateway_to, headers, details):
    response = httpx.Response(429, headers=headers, json={"error": {"message": "Slow down", "details": details}})
    with pytest.raises(RateLimitError) as raised:
        gateway_to(GEMINI, transport=httpx.MockTransport(lambda request: response)).status("b")
    assert raised.value.retry_after == 30


@pytest.mark.parametrize("model", [RESPONSES, CLAUDE, GEMINI, OPENROUTER, GROQ, MISTRAL])
@pytest.mark.parametrize(("order", "skew"), [("newest", -HOUR), ("oldest", HOUR), ("shuffled", 0)])
def test_a_lost_batch_is_found_in_any_listing_order_under_clock_skew(sim, connect, gateway_to, model, order, skew):
    sim.listing_order, sim.clock_skew, sim.page_size = order, skew, 2
    theirs = [sim.add_foreign_batch(model, 2) for _ in range(2)]
    token = lose_create(sim, connect(model))
    theirs += [sim.add_foreign_batch(model, 2) for _ in range(2)]
    gateway = gateway_to(model)
    assert gateway.find(token, 2, START).found.id.endswith(sim.batches[0].id)
    assert (gateway.owns(sim.batches[0].id, token), gateway.owns(theirs[0].id, token)) == (True, False)


@pytest.mark.parametrize("model", UNLABELLED)
def test_an_unlabelled_look_alike_is_undecided_until_its_ids_show_whose_it_is(sim, gateway_to, model):
    theirs = sim.add_foreign_batch(model, 2, stuck=True)
    sim.add_foreign_batch(model, 3, stuck=True)
    gateway = gateway_to(model)
    assert (gateway.find("ours", 2, START).undecided, gateway.owns(theirs.id, "ours")) == ([theirs.id], None)
    sim.release()
    search = gateway.find("ours", 2, START)
    assert (search.found, search.undecided, search.foreign) == (None, [], [theirs.id])
    assert gateway.find("ours", 2, START, ignore=search.foreign).foreign == []


@pytest.mark.parametrize("where", ["mid-line", "line-end"])
def test_a_cut_download_never_proves_a_batch_foreign(sim, connect, gateway_to, where):
    token = lose_create(sim, connect(CLAUDE), count=1)
    sim.cut_download(where, times=2, content_length=False)
    assert gateway_to(CLAUDE).find(token, 1, START).found


@pytest.mark.parametrize("model", UNLABELLED)
@pytest.mark.parametrize("damage", ["null-id", "unknown-id", "corrupt", "missing"])
def test_a_spoilt_line_does_not_hide_our_unlabelled_batch(sim, connect, gateway_to, model, damage):
    sim.damage(damage)
    assert gateway_to(model).find(lose_create(sim, connect(model)), 2, START).found


def test_a_long_listing_is_read_only_as_far_back_as_the_batch_could_be(sim, gateway_to, clock):
    for _ in range(250):
        sim.add_foreign_batch(CHAT, 1)
        clock.advance(HOUR)
    assert gateway_to(CHAT).find("ours", 1, clock.now()).found is None
    assert len(calls(sim, "list")) == 1


def test_a_batch_that_failed_on_the_queue_quota_is_found_and_names_the_limit(sim, connect, gateway_to):
    sim.queue_tokens = 1_000
    found = gateway_to(CHAT).find(lose_create(sim, connect(CHAT), count=500), 500, START).found
    assert (found.state, found.queue_full, found.queue_limit) == ("failed", True, 1_000)


@pytest.mark.parametrize("model", HOSTS)
def test_cancelling_twice_or_after_the_end_is_fine(sim, connect, model):
    sim.cancelling_seconds = 60
    sim.stick()
    client = connect(model)
    job = client.submit(questions(1))
    client.cancel(job)
    client.cancel(job)
    assert client.wait(job).state == "cancelled"
    client.cancel(job)


@pytest.mark.parametrize("model", [CHAT, GEMINI])
def test_deleting_an_upload_twice_is_fine(sim, connect, gateway_to, model):
    connect(model).submit(questions(1))
    [upload_id] = sim.files
    for _ in range(2):
        gateway_to(model).delete_upload(upload_id)
    assert not sim.files


@pytest.mark.parametrize("model", HOSTS)
def test_the_connection_check_needs_a_good_key(gateway_to, model):
    gateway_to(model).check()
    with pytest.raises(AuthenticationError):
        gateway_to(model, api_key="a-wrong-key").check()


def test_the_connection_check_passes_on_a_server_without_batches(sim, gateway_to):
    sim.fail("list", status=404)
    gateway_to(CHAT).check()


@pytest.mark.parametrize("model", PROTOCOLS)
def test_a_direct_call_backs_off_on_429_and_is_priced_at_the_standard_tier(sim, gateway_to, clock, model):
    sim.fail("direct", status=429, times=2, retry_after=20)
    reply = ask(gateway_to(model))
    assert (reply.position, reply.status, reply.cost_pico) == (5, "succeeded", round(sim.bill * 10**12))
    assert clock.now() >= START + 40


@pytest.mark.parametrize(
    ("fault", "billing", "passing", "fatal"),
    [
        ({"status": 500}, "unknown", True, False),
        ({"drop": True}, "unknown", True, False),
        ({"status": 400}, "released", False, False),
        ({"status": 401}, "released", True, True),
        ({"status": 402}, "released", True, True),
        ({"status": 429, "retry_after": HOUR}, "released", True, False),
    ],
)
def test_a_failed_direct_call_is_a_reply_and_is_not_repeated(sim, gateway_to, fault, billing, passing, fatal):
    sim.fail("direct", **fault)
    reply = ask(gateway_to(CHAT))
    assert (reply.status, reply.billing, reply.transient, reply.fatal) == ("errored", billing, passing, fatal)
    assert len(sim.calls) == 1


def test_a_gemini_reply_without_candidates_is_charged_for_its_input(sim, connect, gateway_to):
    sim.answer = lambda _: Answer(outcome="empty", input_tokens=1000)
    direct = ask(gateway_to(GEMINI))
    assert (direct.status, direct.transient, direct.billing) == ("errored", True, "charged")
    assert (direct.usage, direct.cost_pico) == (Usage(1000), round(sim.bill * 10**12))
    client = connect(GEMINI)
    [result] = client.collect(client.submit(questions(1)))
    assert (result.status, result.usage) == ("errored", Usage(1000))
    assert result.cost_usd == float(sim.requests[1].cost_usd) > 0
