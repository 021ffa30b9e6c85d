"""The pytest plugin."""

import json
from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from .simulator import Simulator


@pytest.fixture
def deuz_simulator(monkeypatch: pytest.MonkeyPatch) -> Iterator["Simulator"]:
    """A running simulator, with the Airflow connection `deuz_default` pointing at it."""
    from .simulator import Simulator

    with Simulator() as simulator:
        connection = {"conn_type": "deuz", "host": simulator.url, "password": simulator.api_key}
        monkeypatch.setenv("AIRFLOW_CONN_DEUZ_DEFAULT", json.dumps(connection))
        yield simulator
