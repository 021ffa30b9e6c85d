import pytest

from tests.support.answering import Bench


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    bench = Bench(tmp_path_factory.mktemp("outputs"))
    with bench.simulator:
        yield bench
