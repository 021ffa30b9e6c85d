from contextlib import ExitStack

import pytest

from deuz_airflow import BatchClient
from deuz_airflow.core.gateway import Gateway
from deuz_airflow.testing import ManualClock, Simulator
from tests.wire.common import START


@pytest.fixture
def clock():
    return ManualClock(start=START)


@pytest.fixture
def sim(clock):
    with Simulator(clock=clock) as simulator:
        yield simulator


def opener(kind, sim, clock):
    with ExitStack() as opened:
        yield lambda model, **options: opened.enter_context(
            kind(model, **{"api_key": sim.api_key, "base_url": sim.base_url(model), "clock": clock, **options})
        )


@pytest.fixture
def connect(sim, clock):
    yield from opener(BatchClient, sim, clock)


@pytest.fixture
def gateway_to(sim, clock):
    yield from opener(Gateway, sim, clock)
