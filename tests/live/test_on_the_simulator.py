"""The live checks, run as a person runs them, with every host's address pointed at the simulator."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from deuz_airflow.core.providers import hosts
from deuz_airflow.testing import Simulator

HOSTS = {name: host for name, host in hosts.HOSTS.items() if not host.staging}
"""The checks have no bucket."""


@pytest.fixture
def sim():
    with Simulator(batch_seconds=0.5, deployments={"prod": "gpt-6-luna"}) as simulator:
        yield simulator


def live(sim, *names, keys=HOSTS):
    addresses = {host.base_url_variable: sim.base_url(f"{name}:any") for name, host in HOSTS.items()}
    environment = os.environ | addresses | {HOSTS[name].key_variables[0]: sim.api_key for name in keys}
    command = [sys.executable, "-m", "tests.live", *names, "--poll-interval", "0.1"]
    done = subprocess.run(
        command, env=environment | {"COLUMNS": "300"}, cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert "Traceback" not in done.stderr, done.stderr
    return done.returncode, [re.split(r"\s{2,}", line.strip()) for line in done.stdout.splitlines()[1:]]


def test_every_check_passes_on_every_host_for_a_few_cents(sim):
    code, rows = live(sim, *(name if name != "azure" else "azure:prod" for name in HOSTS))
    assert [row for row in rows if row[2] != "passed"] == []
    assert (code, len(rows)) == (0, 4 * len(HOSTS))
    assert 0 < sim.bill < 0.02 * len(HOSTS)
    assert sum(call.operation == "cancel" for call in sim.calls) > 0


def test_only_hosts_that_are_named_and_have_a_key_are_called_and_a_failure_shows(sim):
    sim.answer = lambda _: "not JSON"
    code, rows = live(sim, "anthropic", "gemini", keys=["anthropic", "openai"])
    assert (code, [row[2] for row in rows]) == (1, ["FAILED", "passed", "passed", "passed", *["skipped"] * 4])
    assert {request.model for request in sim.requests} == {"claude-haiku-5-5"}


def test_nothing_is_called_unless_a_host_is_named(sim):
    assert (live(sim), sim.calls) == ((2, []), [])
