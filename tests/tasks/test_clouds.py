"""`deuz` connections that name a cloud's connection, and the embedding operator."""

import asyncio
import json

import pytest

from deuz_airflow import BatchError, DeuzCollectOperator, DeuzEmbedOperator, DeuzHook, DeuzSubmitOperator
from deuz_airflow.testing import simulated_vector
from tests.support.airflow_dags import new_dag
from tests.tasks.jobs import aws_role, calls, column, job

BEDROCK, VERTEX, AZURE = "bedrock:us.anthropic.claude-haiku-5-5", "vertex:gemini-3.8-flash", "azure:nightly"
EMBEDDER = "gemini:gemini-embedding-2"


def check(conn_id, model):
    """In a task and in a trigger."""
    assert DeuzHook(conn_id).test_connection()[0]
    asyncio.run(DeuzHook(conn_id).aget_gateway(model)).check()


def test_an_aws_connection_gives_the_region_and_the_signature(sim, connect):
    connect("cloud", **aws_role(sim))
    check(connect("keyless", host=sim.base_url(BEDROCK), extra={"cloud_conn_id": "cloud", "project": ""}), BEDROCK)
    assert all("/eu-west-1/bedrock/" in call.headers["authorization"] for call in calls(sim, "list"))
    assert calls(sim, "list")[-1].headers["x-amz-security-token"] in sim.tokens


@pytest.mark.stores
def test_a_google_connection_gives_the_project_and_the_token(sim, connect, monkeypatch):
    from cryptography.hazmat.primitives import serialization as forms
    from cryptography.hazmat.primitives.asymmetric import rsa

    monkeypatch.delenv("GOOGLE_CLOUD_PROJECT")
    key = rsa.generate_private_key(65537, 2048).private_bytes(
        forms.Encoding.PEM, forms.PrivateFormat.PKCS8, forms.NoEncryption()
    )
    account = {"type": "service_account", "project_id": "from-the-key", "client_email": "dummy@example.invalid"}
    account |= {"private_key": key.decode(), "token_uri": f"{sim.url}/oauth/token"}
    connect("cloud", "google_cloud_platform", extra={"keyfile_dict": json.dumps(account)})
    check(connect("keyless", host=sim.base_url(VERTEX), extra={"cloud_conn_id": "cloud"}), VERTEX)
    assert "/projects/from-the-key/locations/global/" in calls(sim, "list")[-1].path


@pytest.mark.stores
def test_an_azure_connection_gives_a_token_without_any_extra(sim, connect, monkeypatch, tmp_path):
    # The one link of Azure's chain that can be kept on this machine is its command line.
    token = json.dumps({"accessToken": sim.new_token(), "expires_on": 2**32})
    (tmp_path / "az").write_text(f"#!/bin/sh\necho '{token}'\n")
    (tmp_path / "az").chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.setenv("AZURE_TOKEN_CREDENTIALS", "AzureCliCredential")
    connect("cloud", "azure")
    check(connect("keyless", host=sim.base_url(AZURE), extra={"cloud_conn_id": "cloud"}), AZURE)
    assert calls(sim, "list")[-1].headers["authorization"] == f"Bearer {sim.tokens[0]}"


@pytest.mark.parametrize(
    ("model", "fields", "message"),
    [
        (BEDROCK, {"extra": {"cloud_conn_id": "cloud", "region_name": "x"}}, "no setting 'region_name'.*region"),
        (BEDROCK, {"extra": {"aws_secret_access_key": "dummy"}}, "no setting 'aws_secret_access_key'"),
        (VERTEX, {"extra": {"cloud_conn_id": "cloud"}}, "of type google_cloud_platform"),
        (BEDROCK, {"extra": {"cloud_conn_id": "cloud"}, "password": "a-key"}, "both an API key and cloud_conn_id"),
        ("openai:gpt-6-luna", {"extra": {"cloud_conn_id": "cloud"}}, "takes an API key"),
    ],
)
def test_an_unsuitable_connection_is_refused_and_nothing_becomes_a_header(sim, connect, model, fields, message):
    connect("cloud", **aws_role(sim))
    with pytest.raises(BatchError, match=message):
        DeuzHook(connect("odd", host=sim.base_url(model), **fields)).get_client(model)
    assert sim.calls == []


def test_embeddings_in_one_task_in_mapped_tasks_and_in_two(sim, run_dag, tmp_path):
    def options(name):
        return job(str(tmp_path / f"{name}.parquet"), model=EMBEDDER, dimensions=4, task_type="CLUSTERING")

    with new_dag(default_args={"temperature": 0}) as dag:
        DeuzEmbedOperator(task_id="one", **options("one"))
        shared = options("mapped")
        paths = [shared.pop("output_path")]
        DeuzEmbedOperator.partial(task_id="mapped", **shared).expand(output_path=paths)
        DeuzCollectOperator(
            task_id="collect", run=DeuzSubmitOperator(task_id="submit", embed=True, **options("two")).output
        )
    run_dag(dag).succeeded()
    assert [dag.get_task(name).task_type for name in ("one", "mapped")] == ["DeuzEmbedOperator"] * 2
    for name in ("one", "mapped", "two"):
        vector = column(tmp_path / f"{name}.parquet", "embedding")[0]
        assert vector == pytest.approx(simulated_vector("task: clustering | query: note 0", 4), abs=1e-6)


def test_an_option_for_answers_fails_when_the_dag_is_parsed():
    with new_dag(), pytest.raises(BatchError, match="Embeddings take no `effort`"):
        DeuzEmbedOperator(task_id="embed", **job("out.parquet", model=EMBEDDER, effort="low"))
