"""A download that contradicts the provider's counts is a failed download, and never a reason to pay again."""

import httpx
import pytest

from deuz_airflow import BatchError
from deuz_airflow.table.environment import Environment
from deuz_airflow.table.repair import abandon_batch
from tests.table.conftest import ANTHROPIC, CHAT, GEMINI, MISTRAL, OPENAI, on_each_that_serves_files, tickets

ROWS = tickets(10)
HOUR = 3600
OPENROUTER = "openrouter:openai/gpt-6-luna"
GARBLES = ["html", "empty", "json-error"]
on_each_host = pytest.mark.parametrize("model", [OPENAI, ANTHROPIC, GEMINI, "azure:nightly", OPENROUTER, MISTRAL])
on_each_garble = pytest.mark.parametrize("kind", GARBLES)


def run(job, rows=ROWS, **options):
    return job.run(rows, **{"transport": job.sim.transport, "base_url": job.sim.base_url(job.model)} | options)


def stops(job, rows=ROWS, **options):
    """Gives the name that the error says to abandon."""
    with pytest.raises(BatchError, match="deuz resolve") as caught:
        run(job, rows, **options)
    assert (caught.value.kind, caught.value.retryable, len(job.sim.batches)) == ("stopped", False, 1)
    return str(caught.value).partition("--abandon ")[2].partition("`")[0]


def assert_paid_once(job, rows=ROWS):
    assert job.column("llm_text") == [f"re: {row['text']}" for row in rows]
    assert job.billed == sorted(row["text"] for row in rows)


def rewriting(job, change, times=10**6):
    """A proxy that changes the list of lines in the next downloads."""

    def handle(request):
        response = job.sim.transport.handle_request(request)
        if job.sim.calls[-1].operation != "download" or len(job.calls("download")) > times:
            return response
        return httpx.Response(200, content=b"".join(change(response.read().splitlines(keepends=True))))

    return httpx.MockTransport(handle)


@on_each_host
@on_each_garble
@pytest.mark.parametrize("times", [4, 20])
def test_garbled_downloads_are_waited_out(job, kind, times):
    job.sim.garble_download(kind, times=times)
    run(job)
    assert_paid_once(job)


@on_each_host
@on_each_garble
@pytest.mark.parametrize("rows", [tickets(1), tickets(3)], ids=["one", "as many as the page has lines"])
def test_downloads_that_stay_garbled_stop_the_run_within_hours_and_a_rerun_pays_nothing(job, kind, rows):
    job.sim.garble_download(kind, times=None)
    began = job.clock.now()
    stops(job, rows)
    assert HOUR < job.clock.now() - began < 2 * HOUR
    assert len(job.calls("download")) < 40
    job.sim.heal()
    job.sim.garble_download(kind, times=20)
    run(job, rows)
    assert_paid_once(job, rows)


def test_the_waiting_is_done_between_steps_and_fits_a_short_wait_timeout(job):
    job.sim.garble_download("html", times=None)
    phases, began = [], job.clock.now()
    stops(job, wait_timeout=600, on_progress=lambda progress: phases.append(progress.phase))
    assert job.clock.now() - began < 300
    assert phases.count("Waiting to read incomplete results again") == 9


def test_one_unreadable_batch_holds_up_no_other(job):
    job.sim.damage("missing", prompt="ticket 1")
    with pytest.raises(BatchError, match="deuz resolve"):
        run(job, batch_size=5)
    job.sim.archive()
    abandon_batch(job.output, Environment(), job.sim.batches[0].id)
    run(job)
    assert [batch.size for batch in job.sim.batches] == [5, 5, 5]


@on_each_that_serves_files
@pytest.mark.parametrize(
    "change",
    [
        lambda lines: lines[:-1],
        lambda lines: [*lines[:-1], b'{"error": {"message": "Upstream closed."}}\n'],
        lambda lines: [*lines[:-2], b"<html>\n", b"</html>\n"],
        lambda lines: [*lines[:-1], lines[0]],
        lambda lines: [line[:-9] + b"\n" for line in lines],
        lambda lines: [line.replace(b"-", b"_") for line in lines],
    ],
    ids=["cut", "error at the end", "page at the end", "line twice", "all corrupt", "other ids"],
)
def test_a_proxy_that_spoils_each_download_alike_causes_no_resend(job, change):
    stops(job, transport=rewriting(job, change))
    run(job)
    assert_paid_once(job)


@on_each_that_serves_files
@pytest.mark.parametrize(
    "spoil",
    [
        lambda line: b"\x00\x00\n",
        lambda line: line.replace(b"-", b"_"),
        lambda line: line.replace(b'"re: ', b'["re: ').replace(b'"}', b'"]}', 1),
        lambda line: line.replace(b'"response":', b'"response":1,"x":').replace(b'"result":', b'"result":1,"x":'),
    ],
)
def test_a_line_that_is_spoilt_in_two_downloads_only_is_read_from_the_third(job, spoil):
    summary = run(job, transport=rewriting(job, lambda lines: [spoil(lines[0]), *lines[1:]], times=2))
    job.assert_whole_and_paid_once(ROWS)
    assert summary.spent_usd == pytest.approx(job.sim.bill)


@pytest.mark.parametrize("model", [OPENAI, ANTHROPIC, OPENROUTER])
@on_each_garble
@pytest.mark.parametrize("omit_unfinished", [False, True])
def test_the_finished_rows_of_an_expired_batch_are_not_bought_again(job, kind, omit_unfinished):
    job.sim.omit_unfinished = omit_unfinished
    job.sim.stick(0.5, then="expired")
    job.sim.garble_download(kind, times=12)
    run(job)
    assert_paid_once(job)


@on_each_that_serves_files
@on_each_garble
def test_the_finished_rows_of_a_cancelled_batch_are_not_bought_again(job, kind):
    job.sim.stick(0.5)
    job.sim.garble_download(kind, times=12)
    run(job, fallback_at="PT10M")
    assert_paid_once(job)


@pytest.mark.parametrize("model", [CHAT])
def test_the_lines_of_the_error_file_do_not_stand_in_for_an_empty_output_file(job):
    job.sim.stick(0.3, then="expired")
    stops(job, transport=rewriting(job, lambda lines: [line for line in lines if b"batch_expired" in line]))


@on_each_that_serves_files
@pytest.mark.parametrize(("where", "content_length"), [("line-end", False), ("mid-line", False), ("mid-line", True)])
def test_abandoning_a_batch_that_is_always_cut_pays_only_for_the_lines_past_the_cut(job, where, content_length):
    def cut_the_first_batch_only(call, stage):
        if len(job.sim.batches) > 1:
            job.sim.heal()

    job.sim.on_call = cut_the_first_batch_only
    job.sim.cut_download(where, times=None, content_length=content_length)
    abandon_batch(job.output, Environment(), stops(job, max_attempts=1))
    assert run(job, max_attempts=1).succeeded == 10
    assert job.sim.batches[1].size in (5, 6)


@on_each_host
def test_a_line_that_the_provider_lost_stops_the_run_and_is_all_that_abandoning_buys_again(job):
    job.sim.damage("missing", prompt="ticket 4")
    name = stops(job)
    abandon_batch(job.output, Environment(), name)
    abandon_batch(job.output, Environment(), name)
    assert run(job).succeeded == 10
    assert [request.prompt for request in job.sim.requests[10:]] == ["ticket 4"]


@pytest.mark.parametrize("model", [ANTHROPIC, OPENROUTER])
@on_each_garble
@pytest.mark.parametrize("times", [20, None])
def test_a_garbled_download_never_rules_our_own_batch_out(job, kind, times):
    job.sim.fail("create", after_effect=True, drop=True)
    job.sim.garble_download(kind, times=times)
    if times is None:
        stops(job)
        job.sim.heal()
    run(job)
    assert_paid_once(job)


@on_each_host
@on_each_garble
@pytest.mark.parametrize("operation", ["list", "status"])
def test_a_garbled_listing_or_status_does_not_mean_that_there_is_no_batch(job, kind, operation):
    job.sim.fail("create", after_effect=True, drop=True)
    job.sim.garble(operation, kind, times=150)
    run(job)
    assert_paid_once(job)
