import json
import shutil

import httpx
import pytest

from deuz_airflow import BatchError
from deuz_airflow.table.environment import Environment
from deuz_airflow.table.repair import abandon_batch, attach_batch, cancel_run
from tests.table.conftest import BEDROCK, OPENAI, VERTEX, on_each_provider, tickets

ROWS = tickets(6)


def environment(job):
    return Environment(job.sim.api_key, job.sim.base_url(job.model), clock=job.clock)


def last_token(job):
    return json.loads((job.state / "journal/0000000001.json").read_bytes())["batch"]["token"]


@on_each_provider
def test_a_worker_killed_after_the_create_call_arrived_makes_one_batch_in_all(job):
    job.kill("create", "after", ROWS)
    job.run(ROWS)
    assert len(job.sim.batches) == 1
    job.assert_whole_and_paid_once(ROWS)


@on_each_provider
@pytest.mark.parametrize("reply", [{"drop": True}, {"status": 502}])
def test_a_lost_reply_to_the_create_call_makes_one_batch_in_all_even_if_listed_late(job, reply):
    job.sim.fail("create", after_effect=True, **reply)
    job.sim.listing_delay = 600
    job.run(ROWS)
    assert len(job.sim.batches) == 1
    job.assert_whole_and_paid_once(ROWS)


@on_each_provider
def test_a_create_call_that_never_arrived_is_repeated_only_after_the_grace_period(job):
    # Bedrock is asked again at once, under the same idempotency token.
    job.sim.fail("create", drop=True, times=6 if job.model == BEDROCK else 1)
    job.run(ROWS)
    *_, lost, repeated = job.calls("create")
    assert repeated.at - lost.at > 15 * 60
    job.assert_whole_and_paid_once(ROWS)


def test_someone_elses_batch_of_the_same_size_is_waited_out_and_never_touched(job):
    job.sim.batch_seconds = 3600
    theirs = job.sim.add_foreign_batch(job.model, len(ROWS))
    job.sim.fail("create", drop=True)
    job.run(ROWS)
    assert job.calls("create")[1].at >= theirs.ended_at
    assert job.calls("cancel") == job.calls("delete") == []
    job.assert_whole_and_paid_once(ROWS)


@on_each_provider
@pytest.mark.parametrize("died_at", [("status", "before"), ("create", "after")])
def test_under_another_key_the_run_stops_and_says_so_and_sends_nothing(job, died_at):
    job.kill(*died_at, ROWS)
    job.clock.advance(3600)
    cloud = {BEDROCK: {"batch_role_arn": "arn:aws:iam::999999999999:role/x"}, VERTEX: {"project": "other"}}
    with pytest.raises(BatchError, match=r"another API key.*deuz resolve") as caught:
        job.run(ROWS, api_key=job.sim.add_key(), cloud=cloud.get(job.model))
    assert not caught.value.retryable
    job.run(ROWS)
    job.assert_whole_and_paid_once(ROWS)


@on_each_provider
def test_a_rotated_key_of_the_same_account_carries_on(job):
    job.kill("create", "after", ROWS)
    job.run(ROWS, api_key=job.sim.add_key(same_account=True))
    job.assert_whole_and_paid_once(ROWS)


@on_each_provider
def test_a_restart_a_timeout_and_poll_errors_cancel_nothing(job):
    job.sim.stick(0.5)
    job.kill("status", "after", ROWS)
    job.sim.fail("status", times=20, status=503)
    with pytest.raises(BatchError, match=r"no progress.*left running") as caught:
        job.run(ROWS, wait_timeout=3600)
    assert (caught.value.kind, caught.value.retryable) == ("timeout", True)
    job.sim.release()
    job.run(ROWS)
    assert job.calls("cancel") == []
    job.assert_whole_and_paid_once(ROWS)


@on_each_provider
def test_a_new_plan_cancels_only_a_batch_that_it_has_no_use_for_and_keeps_what_that_finished(job):
    job.sim.stick(2 / 3, times=2)
    job.kill("status", "before", ROWS, batch_size=3)
    unwanted, wanted = job.sim.batches
    job.run(ROWS[4:], poll_interval=4 * 3600)
    assert (unwanted.state, wanted.state) == ("cancelled", "expired")
    sent = len(job.sim.requests)
    job.run(ROWS[:3])
    assert len(job.sim.requests) == sent + 1


def test_a_batch_open_at_another_provider_never_gets_this_providers_key(job):
    job.kill("status", "before", ROWS)
    calls = len(job.sim.calls)
    with pytest.raises(BatchError, match=r"still has a batch open.*deuz cancel"):
        job.run(ROWS, model=OPENAI)
    assert len(job.sim.calls) == calls


@on_each_provider
def test_cancelling_keeps_the_finished_rows_and_a_rerun_pays_only_for_the_rest(job):
    job.sim.stick(0.5)
    job.kill("status", "before", ROWS)
    (batch,) = cancel_run(job.output, environment(job))
    assert batch.statuses == {"succeeded": 3, "cancelled": 3}
    job.run(ROWS)
    job.assert_whole_and_paid_once(ROWS)


def test_a_run_that_is_cancelled_while_it_waits_stops_instead_of_resending(job):
    def cancel_once(progress):
        if progress.phase == "Waiting for the provider" and not job.calls("cancel"):
            cancel_run(job.output, environment(job), wait=False)

    job.sim.stick(0.5)
    with pytest.raises(BatchError, match="deuz cancel"):
        job.run(ROWS, on_progress=cancel_once)
    assert len(job.sim.batches) == 1


@on_each_provider
def test_results_that_the_provider_no_longer_has_stop_the_run_until_the_batch_is_abandoned(job):
    job.kill("download", "before", ROWS)
    job.sim.archive()
    with pytest.raises(BatchError, match="deuz resolve"):
        job.run(ROWS)
    assert len(job.sim.batches) == 1

    abandon_batch(job.output, Environment(), last_token(job))
    summary = job.run(ROWS)
    assert summary.succeeded == len(ROWS)
    assert summary.unknown_usd > summary.spent_usd > 0


@on_each_provider
def test_a_batch_is_attached_by_hand_only_if_it_is_ours(job):
    job.kill("create", "after", ROWS)
    theirs = job.sim.add_foreign_batch(job.model, len(ROWS))
    prefix = "batches/" if job.model.startswith("gemini") and "/" not in theirs.id else ""
    with pytest.raises(BatchError, match="holds other requests"):
        attach_batch(job.output, environment(job), last_token(job), prefix + theirs.id)
    attach_batch(job.output, environment(job), last_token(job), prefix + job.sim.batches[0].id)
    job.run(ROWS)
    assert [call for call in job.calls("list") if "100" in call.query.values() or not call.query] == []
    job.assert_whole_and_paid_once(ROWS)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state: (state / "journal/0000000001.json").write_text("{"), "0000000001.json is damaged"),
        (lambda state: (state / "journal/0000000001.json").unlink(), "0000000001.json is missing"),
        (lambda state: (state / "journal/0000000002.json").write_text('{"format": 99}'), "later deuz-airflow"),
        (lambda state: next(state.glob("sent-*")).unlink(), "is missing"),
        (lambda state: next(state.glob("sent-*")).write_text("half"), "damaged"),
    ],
)
def test_state_that_cannot_be_read_is_not_taken_for_no_state(job, damage, message):
    job.kill("status", "before", ROWS)
    damage(job.state)
    with pytest.raises(BatchError, match=message) as caught:
        job.run(ROWS)
    assert not caught.value.retryable
    assert len(job.sim.batches) == 1


def test_a_state_folder_that_vanishes_during_a_run_stops_it(job):
    def delete_state(progress):
        if progress.phase == "Waiting for the provider":
            shutil.rmtree(job.state)

    with pytest.raises(BatchError, match=r"missing|no run state"):
        job.run(ROWS, on_progress=delete_state)
    assert len(job.sim.batches) == 1


def test_no_key_is_stored(job):
    job.kill("download", "before", ROWS)
    stored = [file.read_bytes() for file in job.state.rglob("*") if file.is_file()]
    assert stored
    assert not any(job.sim.api_key.encode() in content for content in stored)


@pytest.mark.parametrize("seconds_to_fail", [15, 2000])
def test_a_create_call_that_cannot_connect_is_not_repeated_later_than_a_minute_after_its_intent(job, seconds_to_fail):
    # Another worker takes the batch for never made 16 minutes after the intent, so a late call would pay twice.
    starts = []

    def connect(request):
        if request.method == "POST":
            starts.append(job.clock.now())
            job.clock.advance(seconds_to_fail)
            raise httpx.ConnectTimeout("timed out")
        return job.sim.transport.handle_request(request)

    with pytest.raises(BatchError, match="could not connect"):
        job.run(tickets(3), transport=httpx.MockTransport(connect))
    assert starts[-1] - starts[0] <= 60
    assert (len(starts) > 1) == (seconds_to_fail < 60)
    job.run(tickets(3))
    job.assert_whole_and_paid_once(tickets(3))
