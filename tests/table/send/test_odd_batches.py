"""Batch objects that differ from the vendors' usual ones."""

import pytest

from deuz_airflow import BatchError
from tests.table.conftest import OPENAI, on_each_provider, tickets

AZURE = "azure:gpt-6-luna"
ROWS = tickets(3)
HOUR = 3600


def name_of(batch):
    return (batch.get("id") or batch.get("jobArn") or batch["name"]).rpartition("/")[2]


def spoilt(batch):
    if "state" in batch:
        return batch | {"state": {"code": 7}}
    if "name" in batch:
        return batch | {"metadata": batch["metadata"] | {"state": {"code": 7}}}
    return batch | {"processing_status" if "processing_status" in batch else "status": {"code": 7}}


def run(job, **options):
    return job.run(ROWS, transport=job.sim.transport, **options)


@pytest.mark.parametrize("model", [OPENAI])
def test_a_full_queue_of_requests_uses_no_attempt_and_names_no_token_limit(job):
    job.sim.queue_requests = 4
    job.run(tickets(20), max_attempts=1, transport=job.sim.transport)
    job.assert_whole_and_paid_once(tickets(20))
    assert "Enqueued request limit reached" in job.sim.batches[0].error["message"]
    assert max(batch.size for batch in job.sim.batches) > 1


@pytest.mark.parametrize("model", [OPENAI])
@pytest.mark.parametrize("lost", [0, 1])
def test_microsofts_samples_are_read(job, lost):
    job.sim.microsoft_samples = True
    job.sim.fail("create", after_effect=True, drop=True, times=lost)
    run(job, wait_timeout=HOUR)
    job.assert_whole_and_paid_once(ROWS)


@pytest.mark.parametrize("model", [AZURE])
def test_a_failed_batch_in_microsofts_form_is_not_polled(job):
    job.sim.microsoft_samples, job.sim.missing_models = True, ["gpt-6-luna"]
    with pytest.raises(BatchError, match="no usable answer"):
        run(job, wait_timeout=HOUR)


@on_each_provider
@pytest.mark.parametrize("after", [0, 300])
def test_a_status_that_cannot_be_read_stops_the_run_soon_and_nothing_is_sent_again(job, after):
    began, job.sim.batch_seconds = job.clock.now(), 600
    job.sim.edit_batch = lambda batch: spoilt(batch) if job.clock.now() >= began + after else batch
    with pytest.raises(BatchError, match="can't be read") as caught:
        run(job, wait_timeout=3 * HOUR)
    assert (caught.value.retryable, caught.value.kind != "timeout") == (False, True)
    assert job.clock.now() - began < HOUR
    job.sim.edit_batch = None
    run(job)
    job.assert_whole_and_paid_once(ROWS)


@pytest.mark.parametrize("model", [OPENAI])
def test_a_status_that_is_odd_for_a_moment_is_ridden_out(job):
    began, job.sim.batch_seconds = job.clock.now(), 600
    job.sim.edit_batch = lambda batch: spoilt(batch) if 100 < job.clock.now() - began < 250 else batch
    run(job)
    job.assert_whole_and_paid_once(ROWS)


@on_each_provider
@pytest.mark.parametrize("made", [True, False])
def test_anothers_odd_batch_does_not_spoil_the_search_for_a_lost_one(job, made):
    job.sim.page_size = 1
    theirs = job.sim.add_foreign_batch(job.model, 3).id
    job.clock.sleep(3 * HOUR)
    job.sim.edit_batch = lambda batch: spoilt(batch) if name_of(batch) == theirs else batch
    job.sim.listing_order = "oldest"
    job.sim.fail("create", after_effect=made, drop=True)
    run(job, wait_timeout=HOUR)
    job.assert_whole_and_paid_once(ROWS)


@on_each_provider
@pytest.mark.parametrize("edit", [lambda batch: None, lambda batch: spoilt(batch) | {"metadata": "hidden"}])
def test_a_lost_batch_that_is_listed_oddly_is_not_taken_for_never_made(job, edit):
    job.sim.edit_batch = edit
    with pytest.raises(BatchError, match="Nothing is sent again"):
        run(job)
    job.sim.edit_batch = None
    run(job)
    job.assert_whole_and_paid_once(ROWS)
