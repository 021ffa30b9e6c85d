"""What `dag.test()` can't show: a real scheduler and triggerer, clears, approvals and listeners."""

import json
import shutil
import socket
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pytest

from deuz_airflow.testing import Answer, Simulator
from tests.support.airflow_server import EXAMPLE_DAGS, connection_to, database_dump, running_airflow
from tests.support.s3 import bucket, s3_endpoint  # noqa: F401
from tests.tasks.jobs import aws_role, calls, column, tickets, write

pytestmark = pytest.mark.live_airflow

HEADER_SECRET = "opens-the-gate"


@pytest.fixture(scope="module")
def sim():
    with Simulator() as simulator:
        yield simulator


@pytest.fixture(scope="module")
def statsd():
    with socket.socket(type=socket.SOCK_DGRAM) as server:
        server.bind(("127.0.0.1", 0))
        server.setblocking(False)
        yield server


@pytest.fixture(scope="module")
def airflow(sim, statsd, tmp_path_factory):
    home = tmp_path_factory.mktemp("airflow")
    lineage = {"type": "file", "log_file_path": str(home / "lineage.jsonl"), "append": True}
    env = connection_to(sim, headers={"X-Gate": HEADER_SECRET}) | {
        "AIRFLOW_CONN_DEUZ_BUDGET": json.dumps({"conn_type": "sqlite", "host": str(home / "ledger.db")}),
        "AIRFLOW__CORE__TEST_CONNECTION": "Enabled",
        "AIRFLOW__METRICS__STATSD_ON": "True",
        "AIRFLOW__METRICS__STATSD_HOST": "127.0.0.1",
        "AIRFLOW__METRICS__STATSD_PORT": str(statsd.getsockname()[1]),
        "AIRFLOW__METRICS__METRICS_ALLOW_LIST": "^deuz",
        "AIRFLOW__OPENLINEAGE__TRANSPORT": json.dumps(lineage),
    }
    with running_airflow(home, [*EXAMPLE_DAGS.glob("*.py"), Path(__file__).with_name("live_dags.py")], env) as server:
        yield server
        logs = server.logs()
        assert sim.api_key not in logs
        assert HEADER_SECRET not in logs
        assert calls(sim, "cancel") == []


def table_conf(folder, numbers):
    source = write(tickets(numbers), folder / "tickets.parquet")
    return {"source": source, "output_path": str(folder / "labels.parquet"), "poll_interval": 0.5}


def counters(statsd):
    totals = Counter()
    with suppress(BlockingIOError):
        while True:
            name, _, value = statsd.recv(1024).decode().partition(":")
            totals[name.removeprefix("airflow.deuz.")] += int(value.partition("|")[0])
    return totals


def test_the_sensor_defers_and_outlives_its_triggerer_and_a_clear(airflow, sim, statsd, tmp_path):
    sim.stick()
    counters(statsd)
    batches, bill = len(sim.batches), sim.bill
    run = airflow.trigger("classify_table", table_conf(tmp_path, range(30)))
    run.until("wait", "deferred")
    airflow.until(lambda: "deuz_airflow.triggers" in run.log("wait"), "the trigger's first line")
    airflow.stop("triggerer")
    airflow.start("triggerer")
    run.clear("wait")
    assert run.until("wait", "deferred")["try_number"] == 2
    sim.release()
    assert run.finish() == "success"

    assert column(tmp_path / "labels.parquet", "ticket_id") == list(range(30))
    assert len(sim.batches) == batches + 1
    assert "0 of 30 rows done" in run.log("wait")
    summary = run.xcom("collect")
    (event,) = airflow.call("GET", "/assets/events", source_run_id=run.run_id)["asset_events"]
    assert event["extra"] == summary
    dump = database_dump(airflow.home)
    assert not [text for text in ("private words", sim.api_key, HEADER_SECRET) if text in dump]

    counted = counters(statsd)
    assert counted["rows.succeeded"] == counted["rows.sent"] == 30
    assert counted["tokens"] == summary["input_tokens"] + summary["output_tokens"]
    assert counted["spent_microusd"] == pytest.approx((sim.bill - bill) * 1e6, abs=1)

    def collected():
        *whole_lines, _ = (airflow.home / "lineage.jsonl").read_text().split("\n")
        events = map(json.loads, whole_lines)
        return [each for each in events if each["job"]["name"].endswith(".collect") and each["eventType"] == "COMPLETE"]

    (lineage,) = airflow.until(collected, "the lineage event")
    assert [each["name"] for each in lineage["inputs"]] == [str(tmp_path / "tickets.parquet")]
    assert {"label", "llm_cost_usd"} <= {field["name"] for field in lineage["outputs"][0]["facets"]["schema"]["fields"]}


def test_a_clear_reads_the_source_again_and_keeps_the_open_batch_or_stops_if_it_cannot_see_it(airflow, sim, tmp_path):
    connection = {"connection_id": "stored", "conn_type": "deuz", "host": sim.url, "password": sim.api_key}
    assert airflow.call("POST", "/connections/test", connection | dict.fromkeys(["extra", "login", "port", "schema"]))[
        "status"
    ]
    airflow.call("POST", "/connections", connection)
    sim.stick()
    before = len(sim.requests)
    run = airflow.trigger("one_task", table_conf(tmp_path, range(3)))
    run.until("label", "deferred")
    assert run.xcom("label", "deuz_run")["output_path"] == str(tmp_path / "labels.parquet")
    # As on a worker with a disk of its own. The clear empties the task's state store, and still nothing is sent.
    (tmp_path / "_deuz").rename(tmp_path / "elsewhere")
    run.clear("label")
    assert run.finish() == "failed"
    assert "storage that all workers share" in run.log("label")
    (tmp_path / "elsewhere").rename(tmp_path / "_deuz")

    table_conf(tmp_path, range(5))
    run.clear("label")
    airflow.until(lambda: len(sim.requests) > before + 3, "the new rows to be sent")
    sim.release()
    assert run.finish() == "success"
    assert column(tmp_path / "labels.parquet", "ticket_id") == list(range(5))
    assert len(sim.requests) == before + 5
    assert not [each for each in airflow.call("GET", "/variables")["variables"] if "deuz_run" in each["key"]]


def test_a_clear_after_publishing_pays_nothing_whether_or_not_the_worker_sees_the_output(airflow, sim, tmp_path):
    run = airflow.trigger("classify_table", table_conf(tmp_path, range(3)))
    assert run.finish() == "success"
    paid = len(sim.requests)
    shutil.rmtree(tmp_path / "_deuz")
    (tmp_path / "labels.parquet").rename(tmp_path / "on another disk")
    run.clear("submit", downstream=True)
    assert run.finish() == "failed"
    assert "Put output_path on storage that all workers share" in run.log("submit")

    (tmp_path / "on another disk").rename(tmp_path / "labels.parquet")
    run.clear("submit", downstream=True)
    assert run.finish() == "success"
    assert len(sim.requests) == paid


def test_clearing_only_the_collect_task_resends_the_failed_rows(airflow, sim, tmp_path):
    sim.answer = lambda _: Answer(outcome="errored", status_code=400)
    run = airflow.trigger("classify_table", table_conf(tmp_path, range(4)))
    assert run.finish() == "failed"
    sim.answer = None
    assert run.tasks("collect")[0]["try_number"] == 1
    run.clear("collect")
    assert run.finish() == "success"
    assert column(tmp_path / "labels.parquet", "llm_status") == ["succeeded"] * 4


def test_a_backfill_sends_nothing_before_it_is_approved(airflow, sim, tmp_path):
    airflow.call("POST", "/pools", {"name": "deuz_backfill", "slots": 2, "include_deferred": True})
    write(tickets(range(5)), tmp_path / "in" / "month=2026-01" / "tickets.parquet")
    before = len(sim.requests)
    roots = {"source_root": str(tmp_path / "in"), "output_root": str(tmp_path / "out")}
    run = airflow.trigger("backfill", {**roots, "last_month": "2026-01", "poll_interval": 0.5})
    run.until("approve", "awaiting_input")
    assert run.xcom("add_up").startswith("5 of 5 rows")
    assert "private words 0" in run.log("estimate")
    assert len(sim.requests) == before
    run.answer("approve", "Approve")
    assert run.finish() == "success"
    assert run.tasks("label")[0]["rendered_map_index"] == "2026-01"
    assert len(sim.requests) == before + 5


def test_airflows_backfill_command_summarises_past_days_at_batch_prices(airflow, tmp_path):
    days = ["2026-03-01", "2026-03-02"]
    for day in days:
        messages = pa.table({"customer": ["Alder"], "sent_at": [day], "message": [day]})
        write(messages, tmp_path / "in" / f"ds={day}" / "messages.parquet")
    conf = json.dumps({"source_root": str(tmp_path / "in"), "output_root": str(tmp_path)})
    airflow.until_parsed("nightly_summary")
    dates = ["--from-date", days[0], "--to-date", days[-1]]
    # On SQLite, any other write during the command's long transaction fails it.
    writers = ["scheduler", "dag-processor", "triggerer"]
    for name in writers:
        airflow.stop(name)
    airflow.cli("backfill", "create", "--dag-id", "nightly_summary", *dates, "--dag-run-conf", conf)
    for name in writers:
        airflow.start(name)

    def states():
        found = [run["state"] for run in airflow.call("GET", "/dags/nightly_summary/dagRuns")["dag_runs"]]
        return found if set(found) <= {"success", "failed"} else None

    assert airflow.until(states, "the backfill") == ["success"] * 2
    assert column(tmp_path / "customers", "llm_tier") == ["batch"] * 2
    assert sorted(path.name for path in (tmp_path / "digest").iterdir()) == [f"ds={day}" for day in days]


def test_a_deferred_run_outlives_its_credentials_and_none_is_kept(airflow, sim, bucket, tmp_path):  # noqa: F811
    def add(conn_id, extra, **fields):
        airflow.call("POST", "/connections", {"connection_id": conn_id, "extra": json.dumps(extra), **fields})

    def accepted():
        return {call.headers["x-amz-security-token"] for call in calls(sim, "status")[looks:] if call.status == 200}

    add("cloud", **aws_role(sim))
    add("lake", {"endpoint_url": bucket.endpoint}, conn_type="aws", login="dummy", password="dummy")
    extra = {"cloud_conn_id": "cloud", "batch_role_arn": "arn:aws:iam::123456789012:role/batches"}
    add("keyless", extra, conn_type="deuz", host=sim.base_url("bedrock:any"))
    sim.stick()
    batches, bill, looks = len(sim.batches), sim.bill, len(calls(sim, "status"))
    conf = table_conf(tmp_path, range(120)) | {"output_path": f"s3://lake@{bucket.name}/ds=2027-01-01/labels.parquet"}
    run = airflow.trigger("keyless", conf)
    run.until("label", "deferred")
    # The simulator's clock jumps past each token's end, which botocore can't foresee.
    for renewals in range(2, 5):
        sim.clock_skew += sim.token_seconds
        airflow.until(lambda renewals=renewals: len(accepted()) >= renewals, "a call with new credentials")
    sim.release()
    assert run.finish() == "success"

    summary = run.xcom("label")
    assert (summary["rows_by_status"]["succeeded"], len(sim.batches)) == (120, batches + 1)
    assert summary["spent_usd"] == pytest.approx(sim.bill - bill)
    assert "cannot follow" not in run.log("label")
    assert not [key for key in bucket.keys() if "staging" in key]  # noqa: SIM118
    kept = [airflow.logs(), database_dump(airflow.home), *(str(bucket.get(key)) for key in bucket.keys())]  # noqa: SIM118
    assert not [secret for secret in (*sim.tokens, sim.secret_key) for text in kept if secret in text]
