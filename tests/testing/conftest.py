from datetime import UTC, datetime

import pytest
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.local import LocalFileSystem

from deuz_airflow.testing import ManualClock, Simulator

from . import vendors


@pytest.fixture
def sim():
    with Simulator(clock=ManualClock(datetime(2027, 1, 2, tzinfo=UTC).timestamp())) as simulator:
        yield simulator


@pytest.fixture
def storage(tmp_path):
    (tmp_path / "bucket").mkdir()
    return DirFileSystem(str(tmp_path), LocalFileSystem())


@pytest.fixture
def bucket_sim(storage):
    """Reached through its transport."""
    return Simulator(clock=ManualClock(), storage=storage, least_records=1)


@pytest.fixture
def connect(sim):
    clients = []

    def connect(kind, **options):
        clients.append(kind(sim, **options))
        return clients[-1]

    yield connect
    for client in clients:
        client.http.close()


@pytest.fixture(params=vendors.ALL)
def vendor(request, connect):
    return connect(request.param)


@pytest.fixture(params=vendors.WITH_JSONL)
def jsonl_vendor(request, connect):
    return connect(request.param)
