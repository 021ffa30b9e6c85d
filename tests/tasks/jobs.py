"""Synthetic jobs that the tests of this folder share."""

from typing import Literal

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel

from deuz_airflow import SqlBudgetStore

MODEL = "anthropic:claude-haiku-5-5"


class Mood(BaseModel):
    mood: Literal["glad", "sad"]


def rows(count, word="note"):
    return [{"text": f"{word} {number}"} for number in range(count)]


def job(output_path, **changes):
    options = {"model": MODEL, "source": rows(3), "prompt": "{{ row.text }}", "poll_interval": 0.05}
    return {**options, "output_path": output_path, **changes}


def tickets(numbers):
    return pa.Table.from_pylist(
        [{"ticket_id": n, "subject": f"Case {n}", "body": f"private words {n}"} for n in numbers]
    )


def write(table, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path)
    return str(path)


def column(path, name):
    return pq.read_table(path, partitioning=None)[name].to_pylist()


def ledger_spent(url, scope):
    (balance,) = [each for each in SqlBudgetStore(url).scopes() if each.name == scope]
    assert balance.held.pico == balance.unknown.pico == 0
    return balance.spent.usd


def calls(sim, operation):
    return [call for call in sim.calls if call.operation == operation]


def release_after(sim, looks):
    """Keeps the next batch open for some status calls, so that a task has to wait for it."""
    sim.stick()

    def count(*_):
        if len(calls(sim, "status")) > looks:
            sim.on_call = None
            sim.release()

    sim.on_call = count


def aws_role(sim):
    """The fields of an `aws` connection that assumes a role at the simulator, and so has credentials that expire."""
    extra = {"role_arn": "arn:aws:iam::123456789012:role/worker", "region_name": "eu-west-1"}
    extra["service_config"] = {"sts": {"endpoint_url": f"{sim.url}/sts"}}
    return {"conn_type": "aws", "login": sim.api_key, "password": sim.secret_key, "extra": extra}
