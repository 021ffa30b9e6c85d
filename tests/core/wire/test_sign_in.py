"""Credentials that expire, found and refreshed by each cloud's own library."""

import asyncio
import sys
import threading
import time
from types import SimpleNamespace

import httpx
import pytest

from deuz_airflow import AuthenticationError, BatchClient, BatchError, NetworkError
from tests.core.common import AZURE, BEDROCK, VERTEX, calls, questions
from tests.support.buckets import buckets_for, staging_for


@pytest.fixture(autouse=True)
def staged(sim, monkeypatch, tmp_path):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "none"))
    sim.least_records, sim.token_seconds, sim.batch_seconds = 1, 240, 1000
    with buckets_for(sim) as files:
        yield files


@pytest.fixture
def cloud(sim, model, monkeypatch, tmp_path):
    """What to give as `cloud`, with each library's usual chain set up where that stays on loopback."""
    if model == BEDROCK:
        keys = f"aws_access_key_id = {sim.api_key}\naws_secret_access_key = {sim.secret_key}"
        role = "role_arn = arn:aws:iam::123456789012:role/worker\nsource_profile = base"
        (tmp_path / "config").write_text(f"[default]\n{role}\n[profile base]\n{keys}\n")
        monkeypatch.setenv("AWS_ENDPOINT_URL_STS", f"{sim.url}/sts")
        return None
    if model == VERTEX:
        from google.oauth2.credentials import Credentials

        client = {"client_id": "id", "client_secret": "dummy", "token_uri": f"{sim.url}/oauth/token"}
        return {"credentials": Credentials(None, refresh_token="dummy", **client)}
    token = lambda scope: SimpleNamespace(token=sim.new_token(), expires_on=time.time() + 3600)  # noqa: E731
    return {"credentials": SimpleNamespace(get_token=token)}


on_each_cloud = pytest.mark.parametrize("model", [BEDROCK, VERTEX, AZURE])


@on_each_cloud
def test_a_batch_outlives_its_tokens_and_is_found_under_a_later_one(sim, clock, connect, model, cloud, staged):
    options = {"api_key": None, "cloud": cloud, **staging_for(model)}
    first = connect(model, **options)
    intent = first.prepare(questions(3))
    sent = first.send(intent)
    clock.advance(300)
    client = connect(model, **options)
    assert client.find(intent).id == sent.id
    assert client.find(client.prepare(questions(3))) is None
    client.wait(sent)
    assert [result.status for result in client.collect(sent) + client.collect(sent)] == ["succeeded"] * 6
    assert len(sim.tokens) > 3
    assert not [name for name in staged if name.endswith("requests.jsonl")]
    assert not [token for token in sim.tokens if token in sent.to_json()]


def test_an_entra_token_that_is_given_by_hand_does_not_name_the_account(sim, connect):
    headers = [{"Authorization": f"Bearer {sim.new_token()}"} for _ in range(2)]
    first, second = (connect(AZURE, api_key=None, headers=each) for each in headers)
    assert second.find(first.prepare(questions(1))) is None


@pytest.mark.parametrize("model", [AZURE])
def test_signing_stays_off_the_event_loop(sim, connect, cloud):
    threads, credential = [], cloud["credentials"]
    job = connect(AZURE).submit(questions(1))
    client = connect(
        AZURE, api_key=None, cloud={"credentials": lambda: threads.append(threading.get_ident()) or credential}
    )
    asyncio.run(client.await_end(job))
    assert threads
    assert threading.get_ident() not in threads


@on_each_cloud
def test_a_token_that_an_error_quotes_is_blanked(sim, connect, model, cloud):
    def quote(request):
        secret = request.headers.get("x-amz-security-token") or request.headers["authorization"]
        return httpx.Response(403, json={"message": f"The string to sign held {secret}"})

    job = connect(model, **staging_for(model)).submit(questions(1))
    with pytest.raises(AuthenticationError, match=r"held (Bearer )?\*\*\*.*cloud's credentials") as caught:
        connect(model, api_key=None, cloud=cloud, transport=httpx.MockTransport(quote)).status(job)
    assert not [token for token in sim.tokens if token in str(caught.value)]


@pytest.mark.parametrize("model", [BEDROCK, VERTEX])
@pytest.mark.parametrize("fault", [{"drop": True}, {"status": 502}])
def test_a_token_service_that_is_down_passes_and_proves_that_nothing_was_sent(
    sim, connect, model, cloud, fault, monkeypatch
):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    job = connect(model, **staging_for(model)).submit(questions(1))
    sim.fail("token", times=None, **fault)
    with pytest.raises(NetworkError, match="Signing in") as caught:
        connect(model, api_key=None, cloud=cloud).status(job)
    assert (caught.value.retryable, caught.value.sent, calls(sim, "status")) == (True, False, [])


@pytest.mark.parametrize("model", [BEDROCK])
def test_no_create_call_starts_after_a_sign_in_that_outlasts_its_minute(sim, clock, connect, cloud):
    sim.token_seconds, sim.latency = 3600, {"token": 120}
    with pytest.raises(NetworkError, match="took too long"):
        connect(BEDROCK, api_key=None, **staging_for(BEDROCK)).submit(questions(1))
    assert calls(sim, "create") == []


def test_with_no_credentials_the_error_says_where_to_put_them(sim, connect):
    with pytest.raises(AuthenticationError, match=r"Unable to locate credentials.*cloud_conn_id"):
        connect(BEDROCK, api_key=None, **staging_for(BEDROCK)).submit(questions(1))
    assert sim.calls == []


def test_a_missing_library_names_its_extra(monkeypatch):
    monkeypatch.delenv("GOOGLE_CLOUD_PROJECT")
    monkeypatch.setitem(sys.modules, "google.auth", None)
    with pytest.raises(BatchError, match=r"deuz-airflow\[vertex\]"):
        BatchClient(VERTEX)


@pytest.mark.parametrize(
    ("model", "options", "origins"),
    [
        (
            BEDROCK,
            {"cloud": {"region": "eu-west-1"}},
            ["bedrock.eu-west-1.amazonaws.com", "bedrock-runtime.eu-west-1.amazonaws.com"],
        ),
        (VERTEX, {}, ["aiplatform.googleapis.com"] * 2),
        (VERTEX, {"cloud": {"location": "eu"}}, ["aiplatform.eu.rep.googleapis.com"] * 2),
        (VERTEX, {"cloud": {"location": "us-east5"}}, ["us-east5-aiplatform.googleapis.com"] * 2),
    ],
)
def test_the_region_gives_the_hosts(gateway_to, model, options, origins):
    seen = []
    transport = httpx.MockTransport(lambda request: seen.append(request) or httpx.Response(200, json={}))
    gateway = gateway_to(model, base_url=None, transport=transport, **options)
    gateway.check()
    gateway.ask(b"{}", 0)
    assert [request.url.host for request in seen] == origins
    assert all("authorization" in request.headers for request in seen)


@pytest.mark.parametrize("model", [BEDROCK])
def test_the_machines_own_credentials_go_to_no_third_party(gateway_to, cloud):
    seen = []
    transport = httpx.MockTransport(lambda request: seen.append(request) or httpx.Response(200, json={}))
    gateway_to(BEDROCK, api_key=None, base_url="https://gateway.example", transport=transport).check()
    assert not {"authorization", "x-amz-security-token"} & set(seen[0].headers)
