import io
import itertools
import re
import signal
import threading
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import pyarrow.parquet as pq
import pytest

from deuz_airflow import BatchError, BudgetError, NetworkError
from deuz_airflow.testing import Answer
from tests.support.watched_store import WatchedStore, watch_store
from tests.table.conftest import WATCHED, Killed, echo, on_each_protocol, on_each_provider, tickets
from tests.table.engine.workers import SkewedClock

ROWS = tickets(20)


def on_direct_calls(hook):
    return lambda call, stage: call.operation == "direct" and hook(call, stage)


@on_each_protocol
def test_direct_calls_fill_the_same_columns_at_the_standard_price(job):
    summary = job.run(ROWS, tier="standard")
    job.assert_whole_and_paid_once(ROWS)
    assert (set(job.column("llm_tier")), job.sim.batches, summary.saved_by_batching_usd) == ({"standard"}, [], 0)
    assert [path.name for path in job.state.iterdir() if path.name.startswith("calls")] == []


def test_as_many_calls_as_max_concurrency_are_in_flight_and_no_more(job):
    together, in_flight, peak = threading.Barrier(4, timeout=10), set(), []

    def hook(call, stage):
        if stage == "before":
            in_flight.add(id(call))
            peak.append(len(in_flight))
            together.wait()
        else:
            in_flight.remove(id(call))

    job.sim.on_call = on_direct_calls(hook)
    job.run(ROWS, tier="standard", max_concurrency=4, transport=job.sim.transport)
    assert max(peak) == 4


@on_each_provider
def test_429s_are_backed_off_without_using_up_attempts(job):
    job.sim.fail("direct", status=429, times=40, retry_after=30)
    started = job.clock.now()
    job.run(ROWS, tier="standard", max_attempts=1, max_concurrency=1)
    job.assert_whole_and_paid_once(ROWS)
    assert job.clock.now() - started >= 30 * 30


def test_a_crash_loses_only_the_call_in_flight(job):
    job.kill("direct", "after", ROWS, after_calls=12, tier="standard", max_concurrency=1)
    summary = job.run(ROWS, tier="standard")
    assert job.billed == sorted([row["text"] for row in ROWS] + ["ticket 12"])
    assert summary.spent_usd < job.sim.bill < summary.spent_usd + summary.unknown_usd


def test_a_wrong_key_stops_direct_calls_at_once(job):
    with pytest.raises(BatchError, match="key"):
        job.run(tickets(200), tier="standard", api_key="wrong", max_concurrency=2)
    assert len(job.calls("direct")) <= 4


def test_direct_calls_stay_inside_the_budget(job):
    job.sim.answer = lambda request: Answer(echo(request), output_tokens=100)
    with pytest.raises(BudgetError):
        job.run(ROWS, tier="standard", max_output_tokens=100, budget_usd=0.0005)
    assert 0.0004 < job.sim.bill <= 0.0005


def test_a_local_server_needs_no_key(job):
    job.sim.require_key, job.sim.prices = False, {"llama": {"standard": {"input": 0, "output": 0}}}
    assert job.run(ROWS, model="openai-chat:llama", tier="standard", api_key=None).succeeded == 20


@on_each_provider
def test_at_the_fallback_time_a_stuck_batch_is_cancelled_and_only_then_is_the_rest_sent_directly(job):
    job.sim.answer = lambda request: Answer(echo(request), input_tokens=1000, output_tokens=100)
    job.sim.stick(0.5)
    job.sim.cancelling_seconds, job.sim.rows_while_cancelling = 1800, 2
    started, seen = job.clock.now(), []
    job.run(ROWS, fallback_at=timedelta(hours=6), max_attempts=1, on_progress=seen.append)

    job.assert_whole_and_paid_once(ROWS)
    costs = {"batch": [], "standard": []}
    for tier, cost in zip(job.column("llm_tier"), job.column("llm_cost_usd"), strict=True):
        costs[tier].append(cost)
    assert (len(costs["batch"]), len(costs["standard"])) == (12, 8)
    assert set(costs["standard"]) == {2 * costs["batch"][0]}
    assert job.calls("cancel")[0].at == started + 6 * 3600
    assert job.sim.batches[0].ended_at <= job.calls("direct")[0].at <= started + 6 * 3600 + 1800 + 60
    assert "gemini" in job.model or any(re.search("(?i)cancel|stopping", progress.phase) for progress in seen)


def test_a_fallback_time_that_is_past_at_the_start_means_no_fallback(job, caplog):
    job.sim.batch_seconds = 3600
    job.run(ROWS, fallback_at=datetime(2020, 1, 1, tzinfo=UTC))
    assert set(job.column("llm_tier")) == {"batch"}
    assert "already past" in caplog.text


def test_a_full_queue_does_not_hold_up_the_fallback(job):
    job.sim.fail("create", status=429, times=None)
    started = job.clock.now()
    job.run(ROWS, fallback_at=timedelta(hours=1))
    assert job.calls("direct")[0].at == started + 3600


def test_a_host_that_is_out_of_reach_fails_the_run_soon_and_a_later_try_starts_clean(job):
    with pytest.raises(NetworkError):
        job.run(tickets(200), tier="standard", base_url="http://127.0.0.1:0")
    job.run(ROWS, tier="standard")
    assert set(job.column("llm_attempts")) == {1}


def test_endless_429s_on_direct_calls_end_at_the_timeout(job):
    job.sim.fail("direct", status=429, times=None)
    with pytest.raises(BatchError, match="no progress"):
        job.run(ROWS[:4], tier="standard", wait_timeout=600)


@pytest.mark.parametrize(("status", "unknown"), [(500, True), (503, False), (529, False)])
def test_a_short_outage_is_waited_out_and_an_overloaded_host_leaves_nothing_held(job, status, unknown):
    job.sim.fail("direct", status=status, times=None)
    ends = job.clock.now() + 100
    job.sim.on_call = lambda *_: job.clock.now() > ends and job.sim.heal()
    summary = job.run(ROWS, tier="standard", max_concurrency=1)
    job.assert_whole_and_paid_once(ROWS)
    assert bool(summary.unknown_usd) == unknown


def test_rows_that_always_fail_use_up_their_attempts_and_hold_up_no_other(job):
    faults = {"ticket 3": 429, "ticket 9": 500}
    job.sim.answer = lambda r: Answer(outcome="errored", status_code=faults[r.prompt]) if r.prompt in faults else "ok"
    assert job.run(ROWS, tier="standard", max_failed_fraction=0.1, max_concurrency=1).failed == 2
    assert [job.column("llm_attempts")[row] for row in (3, 9)] == [3, 3]


def test_a_writer_that_stalled_before_its_first_call_makes_none_once_its_rows_are_taken_over(job):
    options = {"output_path": "watched://lake/out.parquet", "tier": "standard"}
    stalled = []

    def stall(operation, path, stage):
        if (operation, stage) == ("write", "before") and "/calls-" in path and not stalled:
            stalled.append(path)
            job.run(ROWS, **options)

    watch_store(stall)
    assert job.run(ROWS, **options).succeeded == len(job.billed) == 20


class TaskTimeout(BaseException):
    """As Airflow's is."""


def assert_a_rerun_pays_only_for_the_rest(job, rows, **options):
    job.sim.on_call = None
    summary = job.run(rows, tier="standard", **options)
    if "output_path" in options:
        job.output.write_bytes(WatchedStore.files["lake/labels.parquet"])
    job.assert_whole_and_paid_once(rows)
    return summary


def test_a_prices_function_that_raises_loses_no_reply(job):
    failing = [True]

    def prices(*_):
        if failing and job.calls("direct"):
            raise ZeroDivisionError

    with pytest.raises((ZeroDivisionError, BatchError)):
        job.run(ROWS, tier="standard", prices=prices)
    failing.clear()
    assert assert_a_rerun_pays_only_for_the_rest(job, ROWS, prices=prices).unknown_usd == 0


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt, SystemExit, TaskTimeout])
def test_a_transport_that_raises_loses_no_other_reply(job, error):
    numbers, together = itertools.count(), threading.Barrier(4, timeout=10)

    def hook(call, stage):
        if stage == "before" and 8 <= (number := next(numbers)) < 12:
            together.wait()
            if number == 8:
                raise error
            time.sleep(0.05)

    job.sim.on_call = on_direct_calls(hook)
    with pytest.raises(error):
        job.run(ROWS, tier="standard", max_concurrency=4, transport=job.sim.transport)
    assert_a_rerun_pays_only_for_the_rest(job, ROWS, max_attempts=1)
    assert sorted(job.column("llm_attempts")) == [1] * 19 + [2]


@pytest.mark.parametrize("error", [KeyboardInterrupt, SystemExit, TaskTimeout])
def test_on_a_signal_what_has_arrived_is_saved_at_once_and_the_calls_in_flight_are_waited_for(job, error):
    numbers, saved, signals, waits = itertools.count(), threading.Event(), [], []

    def interrupt(*_):
        signals.append(error)
        raise error

    def watch(operation, path, stage):
        if signals and stage == "after" and "/calls-" in path:
            saved.set()

    def hook(call, stage):
        if stage == "after" and (number := next(numbers)) >= 10:
            if number == 13:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
            waits.append(saved.wait(10))

    job.sim.on_call, before = on_direct_calls(hook), signal.signal(signal.SIGUSR1, interrupt)
    watch_store(watch)
    try:
        with pytest.raises(error):
            job.run(ROWS, tier="standard", max_concurrency=4, transport=job.sim.transport, output_path=WATCHED)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert waits == [True] * 4
    assert assert_a_rerun_pays_only_for_the_rest(job, ROWS, output_path=WATCHED).unknown_usd == 0
    assert set(job.column("llm_attempts")) == {1}


@pytest.mark.parametrize("stage", ["before", "after"])
@pytest.mark.parametrize(("error", "times"), [(OSError, 1), (OSError, 4), (TaskTimeout, 1)])
@pytest.mark.parametrize("first", [0, 1, 2])
def test_a_checkpoint_that_fails_loses_no_reply(job, first, error, times, stage):
    numbers = itertools.count()

    def fail(operation, path, at):
        if (operation, at) == ("write", stage) and "/calls-" in path and first <= next(numbers) < first + times:
            raise error

    watch_store(fail)
    with suppress(BatchError, TaskTimeout):
        job.run(ROWS, tier="standard", max_concurrency=2, output_path=WATCHED)
    assert assert_a_rerun_pays_only_for_the_rest(job, ROWS, output_path=WATCHED).unknown_usd == 0
    assert set(job.column("llm_attempts")) == {1}


def take_seconds_a_call(job, seconds):
    job.sim.on_call = lambda call, stage: stage == "after" and job.clock.advance(seconds)


@pytest.mark.parametrize("seconds", [0, 10, 60])
def test_about_one_checkpoint_is_written_a_second(job, seconds):
    writes = []
    watch_store(lambda operation, path, stage: (operation, stage) == ("write", "after") and writes.append(path))
    take_seconds_a_call(job, seconds / 300)
    job.run(tickets(300), tier="standard", transport=job.sim.transport, output_path=WATCHED)
    # The first 100 rows are a slice of their own.
    assert len([path for path in writes if "/calls-" in path]) <= seconds + 2 * 4


def test_calls_go_on_while_a_checkpoint_is_written(job):
    went_on, writing = threading.Event(), threading.Event()

    def hook(call, stage):
        if stage == "after":
            job.clock.advance(0.1)
            if len(job.calls("direct")) == 16:
                writing.wait(10)
            elif len(job.calls("direct")) == 20:
                went_on.set()

    def write_slowly(operation, path, stage):
        if path.endswith("-2.json") and "/calls-" in path and (operation, stage) == ("write", "before"):
            writing.set()
            assert went_on.wait(10)

    job.sim.on_call = on_direct_calls(hook)
    watch_store(write_slowly)
    job.run(tickets(40), tier="standard", max_concurrency=1, transport=job.sim.transport, output_path=WATCHED)


def test_a_hard_kill_loses_a_bounded_number_of_calls_which_count_as_unknown_and_use_no_attempt(job):
    rows, killed = tickets(300), [True]

    def die(*_):
        if killed and len(job.calls("direct")) >= 100:
            raise Killed

    watch_store(die)
    take_seconds_a_call(job, 0.1)
    options = {"tier": "standard", "max_concurrency": 2, "max_attempts": 1, "output_path": WATCHED}
    with pytest.raises(Killed):
        job.run(rows, transport=job.sim.transport, **options)
    killed.clear()
    summary = job.run(rows, **options)
    attempts = pq.read_table(io.BytesIO(WatchedStore.files["lake/labels.parquet"]))["llm_attempts"].to_pylist()
    assert summary.succeeded == 300
    assert len(job.billed) - 300 <= attempts.count(2) <= 35
    assert summary.spent_usd <= job.sim.bill <= summary.spent_usd + summary.unknown_usd


def test_no_call_starts_more_than_a_minute_after_the_last_checkpoint(job):
    checkpoints, ages = [], []
    watch_store(lambda _, path, stage: stage == "after" and "/calls-" in path and checkpoints.append(job.clock.now()))

    def hook(call, stage):
        if stage == "before":
            ages.append(job.clock.now() - checkpoints[-1])
        elif len(ages) % 5 == 0:
            job.clock.advance(61)

    job.sim.on_call = on_direct_calls(hook)
    job.run(ROWS, tier="standard", max_concurrency=1, transport=job.sim.transport, output_path=WATCHED)
    assert max(ages) <= 60


@pytest.mark.parametrize("skew", [-40 * 86_400, 40 * 86_400])
def test_a_dead_writer_is_taken_over_after_a_minute_whatever_its_clock_said(job, skew):
    def die(*_):
        if job.calls("direct"):
            raise Killed

    options = {"tier": "standard", "output_path": WATCHED}
    files, started = watch_store(die), job.clock.now()
    with pytest.raises(Killed):
        job.run(ROWS, clock=SkewedClock(job.clock, skew), **options)
    watch_store().update(files)
    assert job.run(ROWS, **options).succeeded == 20
    assert 60 <= job.clock.now() - started <= 180
