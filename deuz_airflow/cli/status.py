"""`deuz status`."""

import time

import msgspec
import typer

from deuz_airflow.cli.console import AsJson, Exit, outcome, print_facts, print_json, print_table, say
from deuz_airflow.cli.paths import Outputs, ShellEnvironment
from deuz_airflow.core.text import counted
from deuz_airflow.report.loading import load_report
from deuz_airflow.report.text import counts, duration, moment, money, one_line
from deuz_airflow.report.views import BatchView, OutputView, Report
from deuz_airflow.table.distill_types import DistillSummary

_BATCHES_SHOWN = 10


def command(path: Outputs, as_json: AsJson = False) -> None:
    """Show where an output's latest run stands. It needs no key and calls no provider.

    The exit code is 0 if the run has finished, 3 if it has not yet, and 1 if it has stopped or can't be read.
    """
    with outcome(as_json):
        report = load_report(ShellEnvironment().locate(path), with_spread=False)
        if as_json:
            print_json({"state": report.state, "outputs": msgspec.to_builtins(report.outputs)})
        elif len(report.outputs) == 1:
            _show_one(report.outputs[0])
        else:
            _show_many(report)
        raise typer.Exit({"finished": 0, "running": Exit.UNFINISHED}.get(report.state, Exit.FAILED))


def _show_one(view: OutputView) -> None:
    say(f"{one_line(view.output_path, 1000)}: {view.state}", "bold")
    if view.message:
        say(view.message, "red")
    if view.state == "unreadable":
        return
    cached = view.saved_by_caching_usd
    saved = {"by batching": view.saved_by_batching_usd, "by caching": cached, "by reuse": view.saved_by_reuse_usd}
    saved["by distilling"] = view.distill["saved_usd"] if view.distill else None
    print_facts(
        {
            "Run": f"{view.run_id} of {view.owner}",
            "Started": view.started_at and moment(view.started_at),
            "Model": view.model + " (simulated)" * view.simulated,
            "Rows": f"{view.rows:,}" + (f" ({counts(view.rows_by_status)})" if view.rows else ""),
            "Rows are in": view.rows_path != view.output_path and view.rows_path,
            "Reused": view.rows_reused and counted(view.rows_reused, "row"),
            "Distilled": view.distill and str(DistillSummary(**view.distill)),
            "Spent": money(view.spent_usd) + ("" if view.budget_usd is None else f" of {money(view.budget_usd)}"),
            "All runs": view.total_spent_usd != view.spent_usd and money(view.total_spent_usd),
            "Held": view.held_usd and f"{money(view.held_usd)}, the worst case of open batches",
            "Unknown": view.unknown_usd and f"up to {money(view.unknown_usd)} more may have been billed",
            "Saved": ", ".join(f"{money(usd)} {way}" for way, usd in saved.items() if (usd or 0) > 0),
            "Lost": cached is not None
            and cached < 0
            and f"{money(-cached)} to caching, whose misses cost more than its hits saved",
        }
    )
    for message, rows in view.errors.items():
        say(f"{rows:,} failed: {one_line(message)}")
    for warning in view.warnings:
        say(f"Warning: {warning}", "yellow")
    if view.batches:
        say()
        show_batches(view.batches[-_BATCHES_SHOWN:])
    if len(view.batches) > _BATCHES_SHOWN:
        say(f"These are the last {_BATCHES_SHOWN} of {len(view.batches):,} batches. --json gives them all.", "dim")


def show_batches(batches: list[BatchView]) -> None:
    rows = []
    for batch in batches:
        took = duration((batch.ended_at or time.time()) - batch.sent_at)
        spent = "" if batch.is_unsettled else money(batch.spent_usd)
        rows.append((batch.name, batch.state, f"{batch.rows:,}", moment(batch.sent_at), took, spent))
    print_table(["Batch", "State", "Rows", "Sent", "Time", "Spent"], rows, numbers=["Rows", "Time", "Spent"])


def _show_many(report: Report) -> None:
    rows = (
        (view.output_path, view.state, counts(view.rows_by_status), money(view.total_spent_usd))
        for view in report.outputs
    )
    print_table(["Output", "State", "Rows", "All runs spent"], rows, numbers=["All runs spent"])
    say(f"\n{len(report.outputs):,} outputs. All their runs spent {money(report.paid())}.")
