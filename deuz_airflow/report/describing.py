"""Turns what is stored of runs and batches into views."""

from deuz_airflow.core.money import to_usd
from deuz_airflow.report.views import BatchState, BatchView, OutputView, RunState, Spend, sum_or_unknown
from deuz_airflow.table.send.doom import rough_failures
from deuz_airflow.table.state.backlog import Backlog
from deuz_airflow.table.state.history import Outcome, RunRecord, record_of
from deuz_airflow.table.state.journal import Journal
from deuz_airflow.table.state.packing import unpack
from deuz_airflow.table.state.records import Batch, Bill, State
from deuz_airflow.table.summary import RunSummary

_STATES: dict[Outcome, RunState] = {
    "finished": "finished",
    "derived": "finished",
    "stopped": "stopped",
    "unplanned": "stopped",
    "unfinished": "running",
}
_TAKEN_OVER = "It had not finished when a later run took the output over, with its answers and any open batches."


def describe_record(record: RunRecord, url: str, *, is_latest: bool = False) -> OutputView:
    spend = [Spend(paid.day, paid.model, to_usd(paid.pico) if paid.is_priced else None) for paid in record.paid]
    is_overtaken = record.outcome == "unfinished" and not is_latest
    view = OutputView(
        output_path=url,
        state="stopped" if is_overtaken else _STATES[record.outcome],
        message=_TAKEN_OVER if is_overtaken else record.message,
        owner=record.owner,
        run_id=record.run_id,
        model=record.model,
        started_at=record.started_at or None,
        ended_at=record.ended_at,
        simulated=record.simulated,
        is_preview=record.partial,
        rows=record.rows,
        rows_by_status=record.statuses,
        rows_reused=record.rows_reused,
        rows_failed=sum(rows for status, rows in record.statuses.items() if status not in ("succeeded", "skipped")),
        spend=spend,
        budget_usd=record.budget_usd,
        saved_by_reuse_usd=record.saved_by_reuse_usd,
    )
    unknown_savings = int(bool(spend))
    _add_bill(view, record.bill or Bill(saved_unknown=unknown_savings, cache_saved_unknown=unknown_savings))
    view.spent_usd = view.total_spent_usd = sum_or_unknown(each.usd for each in spend)
    return view


def describe_journal(journal: Journal) -> OutputView:
    state, run = journal.state, journal.state.run
    view = describe_record(record_of(journal), journal.folder.output.url, is_latest=True)
    _add_bill(view, state.bill)
    view.rows_by_status = _rows_by_stage(state, journal.backlog)
    view.rows_failed = view.rows_by_status.get("failed", 0)
    view.held_usd, view.shared_caps = to_usd(state.held.pico), run.plan.shared_caps
    view.warnings = [*run.plan.warnings, *run.notes]
    view.batches = [describe_batch(batch) for batch in state.batches.values()]
    if run.summary and run.phase != "publishing":
        add_summary(view, RunSummary.model_validate(run.summary))
    return view


def _add_bill(view: OutputView, bill: Bill) -> None:
    view.spent_usd, view.unknown_usd = bill.usd, to_usd(bill.unknown_pico)
    view.saved_by_batching_usd, view.saved_by_caching_usd = bill.saved_usd, bill.cache_saved_usd


def _rows_by_stage(state: State, backlog: Backlog) -> dict[str, int]:
    unsent = len(backlog) + backlog.planned - backlog.total
    sent = sum(int((unpack(batch.rows) >= 0).sum()) for batch in state.in_flight)
    ended = backlog.planned - sent - unsent
    failed = min(ended, rough_failures(state, backlog))
    stages = {
        "collected": ended - failed,
        "failed": failed,
        "at the provider": sent,
        "still to send": unsent,
        "reused or empty": state.run.plan.rows - backlog.planned if state.run.plan.groups is None else 0,
    }
    return {stage: rows for stage, rows in stages.items() if rows > 0}


def add_summary(view: OutputView, summary: RunSummary) -> None:
    """Copies the fields that both have, except the path: the summary's may name a staged file, not the output."""
    for name in RunSummary.model_fields.keys() & set(view.__struct_fields__) - {"output_path"}:
        setattr(view, name, summary[name])
    view.rows_by_status = {status: rows for status, rows in summary.rows_by_status.items() if rows}
    view.rows_failed, view.distill = summary.failed, summary.distill.model_dump() if summary.distill else None
    view.errors = {error.message: error.rows for error in summary.errors}


def describe_batch(batch: Batch) -> BatchView:
    states: dict[str, BatchState] = {
        "intent": "unconfirmed" if batch.tier == "batch" else "open",
        "open": "ended" if batch.abandoned else "cancelling" if batch.cancelled else "open",
        "ended": "ended",
        "void": "not run",
    }
    return BatchView(
        token=batch.token,
        batch_id=batch.batch_id,
        model=batch.model,
        tier=batch.tier,
        state=states[batch.phase],
        provider_state="queue full" if batch.queue_full else batch.provider_state,
        rows=batch.count,
        rows_by_status=batch.statuses,
        sent_at=batch.sent_at,
        ended_at=batch.ended_at,
        spent_usd=batch.bill.usd,
        held_usd=to_usd(batch.hold_pico) if batch.in_flight else 0,
    )
