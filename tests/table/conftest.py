from contextlib import nullcontext
from types import SimpleNamespace

import pyarrow.parquet as pq
import pytest

from deuz_airflow import run_table
from deuz_airflow.table.environment import Environment
from deuz_airflow.table.options import TableOptions
from deuz_airflow.table.run import run_to_end
from deuz_airflow.testing import ManualClock, Simulator
from tests.support.answering import bench  # noqa: F401
from tests.support.buckets import buckets_for, staging_for
from tests.support.watched_store import watch_store

OPENAI, CHAT = "openai:gpt-6-luna", "openai-chat:gpt-6-luna"
ANTHROPIC, GEMINI = "anthropic:claude-haiku-5-5", "gemini:gemini-3.8-flash"
GROQ, MISTRAL = "groq:openai/gpt-oss-120b", "mistral:mistral-small-latest"
BEDROCK, CONVERSE = "bedrock:us.anthropic.claude-haiku-5-5", "bedrock:amazon.nova-lite-v1:0"
VERTEX, VERTEX_CLAUDE = "vertex:gemini-3.8-flash", "vertex:claude-haiku-5-5"
PROTOCOLS = [OPENAI, CHAT, ANTHROPIC, GEMINI, MISTRAL]
IN_CLOUDS = [BEDROCK, CONVERSE, VERTEX, VERTEX_CLAUDE]
WATCHED = "watched://lake/labels.parquet"
on_each_protocol = pytest.mark.parametrize("model", PROTOCOLS)
on_each_provider = pytest.mark.parametrize("model", [OPENAI, ANTHROPIC, GEMINI, GROQ, MISTRAL, BEDROCK, VERTEX])
on_each_that_serves_files = pytest.mark.parametrize("model", [OPENAI, ANTHROPIC, GEMINI, GROQ, MISTRAL])
on_the_big_three = pytest.mark.parametrize("model", [OPENAI, ANTHROPIC, GEMINI])

GUIDE = "".join(
    f"intent_{n}: the customer asks about a card, a transfer or a fee of the kind numbered {n}, and nothing else.\n"
    for n in range(70)
)
"""Synthetic, and about 1,850 tokens long."""


class Killed(BaseException):
    """Like SIGKILL, it gives the engine's `except` blocks no chance."""


def tickets(count, first=0):
    return [{"id": n, "text": f"ticket {n}"} for n in range(first, first + count)]


def die_waiting(progress):
    if progress.phase.startswith("Waiting"):
        raise Killed


def echo(request):
    return f"re: {request.prompt}"


class Job:
    """One output, and a simulator on a clock that jumps whenever the engine sleeps."""

    def __init__(self, sim, folder, model):
        self.sim, self.clock, self.model = sim, sim.clock, model
        self.output = folder / "labels.parquet"
        self.state = folder / "_deuz" / "labels"
        self.cloud = {"location": "us-east5"} if model == VERTEX_CLAUDE else None

    def on_bucket_call(self, operation, path, stage):
        """So that a test can stop a run at an upload or a download, wherever the host has its files."""
        if self.sim.on_call and operation in ("write", "read"):
            self.sim.on_call(SimpleNamespace(operation="upload" if operation == "write" else "download"), stage)

    def options(self, **options):
        defaults = {"model": self.model, "prompt": "{{ row.text }}", "api_key": self.sim.api_key}
        defaults |= staging_for(self.model) | {"cloud": self.cloud}
        return (
            defaults
            | {"base_url": self.sim.base_url(self.model), "clock": self.clock, "output_path": self.output}
            | options
        )

    def run(self, source, **options):
        return run_table(source, **self.options(**options))

    def run_as(self, claim, source, on_progress=None, **options):
        """Run as one try of an Airflow task."""
        given = {"source": source, "output_path": self.output, "model": self.model, "prompt": "{{ row.text }}"}
        url = self.sim.base_url(self.model)
        environment = Environment(self.sim.api_key, url, transport=self.sim.transport, clock=self.clock)
        return run_to_end(
            TableOptions.check(given | staging_for(self.model) | options), environment, on_progress, claim
        )

    def kill(self, operation, stage, source, *, after_calls=0, **options):
        """Run until the given HTTP call, and die there. In-process, so that the hook's exception reaches the run."""
        matching = []

        def hook(call, at):
            if (call.operation, at) == (operation, stage):
                matching.append(call)
                if len(matching) > after_calls:
                    raise Killed

        self.sim.on_call = hook
        with pytest.raises(Killed):
            self.run(source, transport=self.sim.transport, **options)
        self.sim.on_call = None

    def column(self, name):
        return pq.read_table(self.output)[name].to_pylist()

    def calls(self, operation):
        return [call for call in self.sim.calls if call.operation == operation]

    @property
    def billed(self):
        return sorted(request.prompt for request in self.sim.requests if request.billed)

    @property
    def waves(self):
        """Needs `batch_seconds`, so that a batch which waited for another is made later."""
        return len({batch.created_at for batch in self.sim.batches})

    def assert_whole_and_paid_once(self, rows):
        texts = [row["text"] for row in rows]
        assert self.column("id") == [row["id"] for row in rows]
        assert self.column("llm_text") == [f"re: {text}" for text in texts]
        assert self.billed == sorted(set(texts))
        assert sum(self.column("llm_cost_usd")) == pytest.approx(self.sim.bill, abs=1e-12)


@pytest.fixture(autouse=True)
def _unwatch():
    yield
    watch_store()


@pytest.fixture
def model():
    return ANTHROPIC


@pytest.fixture
def sim():
    with Simulator(answer=echo, clock=ManualClock()) as simulator:
        yield simulator


@pytest.fixture
def job(sim, tmp_path, model):
    made, sim.least_records = Job(sim, tmp_path, model), 1
    with buckets_for(sim, made.on_bucket_call) if staging_for(model) else nullcontext() as made.staged:
        yield made
