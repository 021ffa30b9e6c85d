import pytest

from deuz_airflow import BatchClient, MemoryBudgetStore, MemoryJobStore, SqlBudgetStore, SqlJobStore
from deuz_airflow.testing import ManualClock, Simulator
from tests.client.common import HAIKU, START
from tests.support.postgres import postgres_server, postgres_url  # noqa: F401

DATABASES = ["sqlite", pytest.param("postgresql", marks=pytest.mark.postgres)]


@pytest.fixture
def clock():
    return ManualClock(start=START)


@pytest.fixture
def sim(clock):
    with Simulator(clock=clock) as simulator:
        yield simulator


@pytest.fixture
def connect(sim, clock):
    """Makes clients of the simulator, and closes them after the test."""
    clients = []

    def connect(model=HAIKU, **options):
        options = {"api_key": sim.api_key, "base_url": sim.base_url(model), "clock": clock, **options}
        clients.append(BatchClient(model, **options))
        return clients[-1]

    yield connect
    for client in clients:
        client.close()


def url_of(request):
    if request.param == "sqlite":
        return f"sqlite:///{request.getfixturevalue('tmp_path')}/deuz.db"
    return request.getfixturevalue("postgres_url")


@pytest.fixture(params=DATABASES)
def database_url(request):
    return url_of(request)


@pytest.fixture(params=["memory", *DATABASES])
def store(request, clock):
    if request.param == "memory":
        return MemoryBudgetStore(clock=clock)
    return SqlBudgetStore(url_of(request), clock=clock)


@pytest.fixture(params=["memory", *DATABASES])
def job_store(request):
    return MemoryJobStore() if request.param == "memory" else SqlJobStore(url_of(request))
