"""S3, Cloud Storage and Azure Blob Storage, each on its emulator."""

# ruff: noqa: F811 - fixtures are imported by name
import inspect
import io
import json
import random
import subprocess
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from deuz_airflow import BatchError
from deuz_airflow.table.environment import Environment
from deuz_airflow.table.state.folder import StateFolder, open_uncached
from tests.support.airflow_dags import new_dag, run_dag  # noqa: F401
from tests.support.stores import AZURE_HOST, KEY, emulators, on_azure, on_each_store, store  # noqa: F401
from tests.table.conftest import ANTHROPIC, Job, Killed, die_waiting, tickets

pytestmark = pytest.mark.stores
ROWS = tickets(4)
OUTPUT = "out/labels.parquet"
GOOGLE_FS = "airflow.providers.google.cloud.fs.gcs"
MEGABYTE = 1 << 20
SPELLINGS = {
    "s3": ["s3a://{}"],
    "gs": ["gcs://{}"],
    "abfs": ["az://{}", f"abfss://{{}}@{AZURE_HOST}", "wasbs://{}@test.blob.core.windows.net"],
}


def jsonl(rows):
    return "".join(f"{json.dumps(row)}\n" for row in rows).encode()


def published(store):
    return pq.read_table(io.BytesIO(store.get(OUTPUT)))


def assert_whole_and_paid_once(job, store, rows, key=OUTPUT):
    job.output.write_bytes(store.get(key))
    job.assert_whole_and_paid_once(rows)


def deuz(*arguments, code=0):
    done = subprocess.run([Path(sys.executable).with_name("deuz"), *arguments, "--json"], capture_output=True)
    assert done.returncode == code, done.stderr
    return json.loads(done.stdout)


@on_each_store
def test_a_job_lives_on_the_store_and_under_any_spelling_a_rerun_pays_nothing(job, store):
    key = "out/at=2027-01-04T00:00+00:00/the labels.parquet"
    store.put("in/day=1/a.jsonl", jsonl(ROWS[:2]))
    store.put("in/_SUCCESS", b"")
    job.run(f"{store.url}/in/", output_path=f"{store.url}/{key}")
    store.put("in/day=2/b.jsonl", jsonl(ROWS[2:]))
    assert job.run(f"{store.url}/in/*/?.jsonl", output_path=f"{store.url}/{key}").rows_sent == 2
    assert_whole_and_paid_once(job, store, ROWS, key)
    assert not [name for name in store.find("out") if name.endswith((".arrow", ".pq")) and "/receipt-" not in name]

    for number, spelling in enumerate(SPELLINGS[store.protocol]):
        root = spelling.format(store.name)
        summary = job.run(f"{root}/in", output_path=f"{root}/copy-{number}.parquet", reuse_from=f"{root}/out")
        assert (summary.rows_reused, summary.output_path) == (4, f"{root}/copy-{number}.parquet")
        with pytest.raises(BatchError, match="is the source"):
            job.run(f"{root}/out", output_path=f"{store.url}/{key}", column_prefix="second_")
    assert job.run(f"{store.url}/in/", output_path=f"{store.url}/{key}").rows_sent == 0
    assert len(job.billed) == len(ROWS)


@on_each_store
def test_files_of_several_blocks_come_through_whole(job, store):
    noise = random.Random(0)
    rows = [row | {"scan": noise.randbytes(MEGABYTE)} for row in tickets(20)]
    pq.write_table(pa.Table.from_pylist(rows), source := io.BytesIO(), row_group_size=5)
    store.put("in.parquet", source.getvalue())
    for sent in (20, 0):
        assert job.run(f"{store.url}/in.parquet", output_path=f"{store.url}/{OUTPUT}").rows_sent == sent
    assert_whole_and_paid_once(job, store, rows)
    assert job.column("scan") == [row["scan"] for row in rows]


@on_each_store
@pytest.mark.parametrize(("size", "writers", "rounds"), [(100, 6, 10), (65 * MEGABYTE, 2, 1)], ids=["small", "large"])
def test_of_those_who_create_one_file_at_once_only_one_does(store, size, writers, rounds):
    folder, together = StateFolder(Environment().locate(f"{store.url}/{OUTPUT}")), threading.Barrier(writers)

    def create(name, writer):
        together.wait()
        return folder.create(name, bytes([writer]) * size)

    for name in map(str, range(rounds)):
        with ThreadPoolExecutor(writers) as pool:
            won = list(pool.map(create, [name] * writers, range(writers)))
        assert won.count(True) == 1
        assert not folder.create(name, b"\xff" * size)
        assert store.get(f"out/_deuz/labels/{name}") == bytes([won.index(True)]) * size


@on_each_store
def test_a_create_whose_reply_is_an_error_is_known_for_ours(store):
    folder = StateFolder(Environment().locate(f"{store.url}/{OUTPUT}"))
    store.relay.on_call = lambda call, stage: stage == "after" and call.changes and (400, {}, b"")
    assert folder.create("record", b"ours")


@on_each_store
def test_a_write_that_breaks_off_leaves_no_file(store):
    def write():
        with StateFolder(Environment().locate(f"{store.url}/{OUTPUT}")).write("half") as file:
            file.write(bytes(9 * MEGABYTE))
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        write()
    assert store.find("out") == []


@on_each_store
@pytest.mark.parametrize("name", ["/journal/", "/answers-", ".pq", "/labels.parquet"])
def test_a_refused_write_is_a_storage_error_that_loses_nothing_and_shows_no_credential(job, store, name):
    output = f"{store.url}/{OUTPUT}"
    job.run(ROWS[:1], output_path=output)
    before, words = store.get(OUTPUT), "No to /x?sv=1&sig=hush"
    xml = f"<Error><Code>Refused</Code><Message>{words.replace('&', '&amp;')}</Message></Error>"
    body = json.dumps({"error": {"code": 400, "message": words}}) if store.protocol == "gs" else xml
    refusal = (400, {"content-type": "application/xml"}, body.encode())
    store.relay.on_call = lambda call, _: call.changes and call.names(name) and refusal
    with pytest.raises(BatchError, match=r"(?s)Storage failed.*No to") as caught:
        job.run(ROWS, output_path=output)
    assert caught.value.retryable
    assert "sig=hush" not in "".join(traceback.format_exception(caught.value))
    assert store.get(OUTPUT) == before

    store.relay.on_call = None
    job.run(ROWS, output_path=output)
    assert_whole_and_paid_once(job, store, ROWS)


@on_each_store
def test_a_file_that_is_replaced_while_it_is_read_is_never_a_mix(store):
    old, new, location = b"o" * MEGABYTE, b"n" * (MEGABYTE // 2), Environment().locate(f"{store.url}/{OUTPUT}")
    store.put(OUTPUT, old)

    def replace_on_opening(call, stage):
        if "range" in call.headers or "x-ms-range" in call.headers:
            store.relay.on_call = None
            store.put(OUTPUT, new)

    store.relay.on_call = replace_on_opening
    with open_uncached(location) as file:
        assert file.read() == new
    with open_uncached(location) as file:
        store.put(OUTPUT, old)
        with pytest.raises(OSError, match="was replaced or deleted"):
            file.read()
    with open_uncached(location) as file:
        store.client.rm(location.path)
        with pytest.raises(FileNotFoundError):
            file.read()


@on_azure
def test_on_azure_readers_see_the_old_output_or_the_new_even_where_copies_take_time(job, store):
    """Azurite copies at once. Azure may leave the target empty for a while, and fails if the source goes meanwhile."""
    output, seen, pending = f"{store.url}/{OUTPUT}", set(), []
    job.run(ROWS[:1], output_path=output)
    before = store.get(OUTPUT)

    def copy_slowly(call, stage):
        if "x-ms-copy-source" in call.headers:
            store.put(OUTPUT, b"")
            pending.append(threading.Timer(1, store.relay.forward, [call]))
            pending[-1].start()
            return 202, {"x-ms-copy-status": "pending", "x-ms-copy-id": "1"}, b""
        if call.method == "DELETE" and call.names(".pq"):
            seen.add(("the staged file is deleted", store.get(OUTPUT)))
        seen.add(("any call", store.get(OUTPUT)))
        return None

    store.relay.on_call = copy_slowly
    job.run(ROWS, output_path=output)
    for copy in pending:
        copy.join()
    after = store.get(OUTPUT)
    assert seen == {("any call", before), ("any call", after), ("the staged file is deleted", after)}
    assert_whole_and_paid_once(job, store, ROWS)


@on_azure
@pytest.mark.parametrize("call_name", ["blockid=", "comp=blocklist"])
def test_on_azure_a_worker_that_stalls_while_publishing_cannot_put_its_output_over_a_later_one(job, store, call_name):
    output = f"{store.url}/{OUTPUT}"

    def let_a_later_run_finish(call, _):
        if call.changes and call.names(OUTPUT) and call.names(call_name):
            store.relay.on_call = None
            job.run(tickets(6), output_path=output)

    store.relay.on_call = let_a_later_run_finish
    with pytest.raises(BatchError, match="has taken over"):
        job.run(ROWS, output_path=output)
    assert_whole_and_paid_once(job, store, tickets(6))


@on_azure
def test_on_azure_a_path_in_another_account_than_the_credentials_is_refused(job, store):
    with pytest.raises(BatchError, match="account other, and the credentials given are for test"):
        job.run(ROWS, output_path=f"abfs://{store.name}@other.dfs.core.windows.net/{OUTPUT}")


@on_azure
def test_on_azure_a_name_that_adlfs_would_cut_short_is_refused(job, store):
    with pytest.raises(BatchError, match="holds a #"):
        job.run(ROWS, output_path=f"{store.url}/labels#1.parquet")


@on_azure
def test_on_azure_a_path_object_that_has_lost_its_container_is_refused(store):
    from deuz_airflow.compat import ObjectStoragePath
    from deuz_airflow.tasks.environment import AirflowEnvironment

    url = f"abfss://{store.name}@{AZURE_HOST}/{OUTPUT}"
    assert AirflowEnvironment().locate(url).path == f"{store.name}/{OUTPUT}"
    with pytest.raises(BatchError, match="as a string"):
        AirflowEnvironment().locate(ObjectStoragePath(url))


@on_each_store
def test_a_bucket_that_does_not_exist_is_reported_before_anything_is_sent(job, store):
    with pytest.raises(BatchError, match="bucket or container") as caught:
        job.run(ROWS, output_path=f"{store.url}-typo/{OUTPUT}")
    assert job.sim.calls == []
    assert not caught.value.retryable


@on_each_store
def test_the_command_takes_a_path_from_a_tasks_log(job, store, tmp_path, monkeypatch):
    root = SPELLINGS[store.protocol][-1].format(store.name)
    logged = root.replace("://", "://lake@")
    job.sim.stick()
    with pytest.raises(Killed):
        job.run(ROWS, output_path=f"{store.url}/{OUTPUT}", on_progress=die_waiting)
    monkeypatch.setenv("ANTHROPIC_API_KEY", job.sim.api_key)

    (found,) = deuz("status", logged, code=3)["outputs"]
    assert found["output_path"] == f"{root}/{OUTPUT}"
    assert deuz("cancel", f"{logged}/{OUTPUT}", "--base-url", job.sim.url, "--no-wait")["cancelled"]
    assert len(job.calls("cancel")) == 1
    deuz("report", f"{logged}/out/*.parquet", "--to", tmp_path / "report.html")
    assert "claude-haiku" in (tmp_path / "report.html").read_text()


@on_each_store
def test_a_task_reaches_the_store_through_its_connection(store, run_dag, deuz_simulator, monkeypatch):
    from deuz_airflow import DeuzBatchOperator
    from deuz_airflow.compat import ObjectStoragePath
    from deuz_airflow.tasks.handle import RUN_KEY

    if store.protocol == "gs" and "_get_access_token" in inspect.getsource(import_module(GOOGLE_FS)):
        pytest.skip("This Google provider always fetches a token, and the emulator issues none.")
    conn_id, without_connection = f"lake_{store.protocol}", []
    monkeypatch.setenv(f"AIRFLOW_CONN_{conn_id.upper()}", json.dumps(store.connection))
    store.relay.on_call = lambda call, _: without_connection.append(call)
    store.put("in/a.jsonl", jsonl(ROWS))
    source = ObjectStoragePath(f"{store.url}/in", conn_id=conn_id)
    output = f"{SPELLINGS[store.protocol][-1].format(f'{conn_id}@{store.name}')}/{OUTPUT}"
    options = {"model": ANTHROPIC, "prompt": "{{ row.text }}", "poll_interval": 0.05, "multiple_outputs": False}
    with new_dag() as dag:
        DeuzBatchOperator(task_id="t", source=source, output_path=output, **options)
    for sent in (4, 0):
        outcome = run_dag(dag).succeeded()
        summary = outcome.xcom("t")
        assert (summary["output_path"], summary["rows_sent"]) == (output, sent)
    assert published(store)["id"].to_pylist() == [0, 1, 2, 3]
    assert (len(deuz_simulator.requests), without_connection) == (4, [])
    assert KEY not in str([summary, outcome.xcom("t", RUN_KEY), *map(store.get, store.find("out"))])


@pytest.mark.parametrize(
    ("store", "model"), [("s3", "bedrock:amazon.nova-lite-v1:0"), ("gs", "vertex:gemini-3.8-flash")], indirect=["store"]
)
def test_batches_are_staged_beside_the_state_and_removed(store, sim, model, tmp_path):
    sim.storage = store.client
    job = Job(sim, tmp_path, model)
    summary = job.run(tickets(100), output_path=f"{store.url}/{OUTPUT}", staging_path=None, capabilities=None)
    assert (summary.succeeded, summary.batch_count, summary.spent_usd) == (100, 1, sim.bill)
    assert not [key for key in store.find("") if "staging" in key]
