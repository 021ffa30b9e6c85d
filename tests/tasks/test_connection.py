import asyncio
from urllib.parse import quote

import pytest
from airflow.providers_manager import ProvidersManager

from deuz_airflow import BatchError, BatchRequest, DeuzHook
from deuz_airflow.compat import Connection
from deuz_airflow.core.providers.hosts import HOSTS
from tests.support.airflow_dags import migrate
from tests.support.airflow_versions import VERSION, redact
from tests.tasks.jobs import MODEL


def test_the_provider_registers_its_connection_and_its_form():
    manager = ProvidersManager()
    assert isinstance(Connection(conn_id="any", conn_type="deuz").get_hook(), DeuzHook)
    names = ("provider", "headers", "cloud_conn_id", "region", "batch_role_arn", "project", "location")
    fields = {name for name in manager.connection_form_widgets if name.startswith("extra__deuz__")}
    assert fields == ({f"extra__deuz__{name}" for name in names} if VERSION >= (3, 2) else set())
    if VERSION[0] == 2 or VERSION >= (3, 2):  # Between them, only with the FAB provider.
        assert manager.field_behaviours["deuz"]["relabeling"]["password"] == "API key"


def test_the_hook_gives_a_working_client(sim):
    sim.answer = lambda request: request.prompt.upper()
    with DeuzHook().get_client(MODEL) as client:
        batch = client.submit([BatchRequest(id="a", prompt="hello")])
        client.wait(batch)
        assert [result.text for result in client.results(batch)] == ["HELLO"]


@pytest.mark.parametrize("provider", [None, "openai", "anthropic", "gemini", "azure", "openrouter"])
def test_testing_a_connection_tells_a_good_key_from_a_bad_one(sim, connect, provider):
    fields = {"host": sim.base_url(f"{provider}:any") if provider else sim.url, "extra": {"provider": provider}}
    assert DeuzHook(connect("good", password=sim.api_key, **fields)).test_connection()[0]
    works, message = DeuzHook(connect("bad", password="another-key", **fields)).test_connection()
    assert not works
    assert "Check the API key" in message
    assert "another-key" not in message
    assert sim.bill == 0


def test_testing_never_guesses_which_vendor_a_key_is_for(sim, connect, monkeypatch):
    for host in HOSTS.values():
        monkeypatch.setenv(host.base_url_variable, sim.url)
    works, message = DeuzHook(connect("bare", password="some-key")).test_connection()
    assert not works
    assert "Choose the Provider" in message
    assert sim.calls == []


def test_a_missing_key_is_refused_when_the_client_is_made(connect):
    with pytest.raises(BatchError, match="There is no API key for Anthropic"):
        DeuzHook(connect("keyless")).get_client(MODEL)


def test_a_connection_can_be_a_uri(sim, monkeypatch):
    address = sim.base_url("openrouter:any").replace("://", f"://:{quote(sim.api_key)}@")
    monkeypatch.setenv("AIRFLOW_CONN_URI", f"deuz://{address}?provider=openrouter&X-Team=support")
    assert DeuzHook("uri").test_connection()[0]
    assert sim.calls[-1].headers["x-team"] == "support"


@pytest.mark.parametrize("in_trigger", [False, True])
def test_headers_are_sent_and_masked_whatever_their_names(sim, connect, in_trigger):
    value = f"plain-looking-{in_trigger}"
    hook = DeuzHook(connect("gate", host=sim.url, password=sim.api_key, extra={"headers": {"X-Gate": value}}))
    with asyncio.run(hook.aget_gateway(MODEL)) if in_trigger else hook.get_gateway(MODEL) as gateway:
        gateway.check()
    assert sim.calls[-1].headers["x-gate"] == value
    assert redact(f"{value} {sim.api_key}") == "*** ***"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"conn_type": "postgres"}, "is of type 'postgres'"),
        ({"extra": {"provider": "openai"}}, "holds a key for openai"),
        ({"extra": {"provider": "antropic"}}, "Choose one of openai, anthropic"),
        ({"extra": {"headers": "a: b"}}, "extras of the wrong shape"),
    ],
)
def test_an_unsuitable_connection_is_refused(sim, connect, fields, message):
    with pytest.raises(BatchError, match=message):
        DeuzHook(connect("odd", host=sim.url, password="some-key", **fields)).get_client(MODEL)


def test_a_missing_connection_says_what_to_add():
    migrate()
    with pytest.raises(BatchError, match=r"no connection 'absent'\. Add one of type deuz"):
        DeuzHook("absent").get_client(MODEL)


@pytest.mark.slow
@pytest.mark.timeout(30)
def test_testing_a_connection_does_not_wait_for_a_host_that_dribbles(sim, connect):
    sim.dribble("list", "headers", times=None)
    works, message = DeuzHook(connect("slow", host=sim.url, password=sim.api_key)).test_connection()
    assert not works
    assert "timed out" in message
