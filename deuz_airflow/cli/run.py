"""`deuz run`."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rich import progress as bars

from deuz_airflow.cli.console import AsJson, BaseUrl, err, note, outcome, print_json, say
from deuz_airflow.cli.options import Query, Source, Target, table_options, with_table_options
from deuz_airflow.cli.paths import ShellEnvironment
from deuz_airflow.report.text import money, one_line
from deuz_airflow.table.engine.progress import Progress, ProgressLog
from deuz_airflow.table.run import run_to_end

log = logging.getLogger(__name__)

_INTERRUPTED = (
    "Interrupted. Batches that were sent go on at the provider. The same command resumes and pays for none of them "
    "again; `deuz cancel` stops them."
)


@with_table_options
def command(
    source: Source,
    output: Target,
    query: Query = None,
    base_url: BaseUrl = None,
    as_json: AsJson = False,
    **flags: Any,
) -> None:
    """Send a table through a model, wait, and write it as Parquet with an answer and a cost on every row.

    The key is read from the vendor's usual variable, such as OPENAI_API_KEY. Ctrl-C leaves the batches running, and
    the same command resumes. JSON is written out, or is the name of a file.
    """
    with outcome(as_json, interrupted=_INTERRUPTED):
        options = table_options(source, query, output, flags)
        with _progress_bar() as on_progress:
            summary = run_to_end(options, ShellEnvironment(base_url=base_url), on_progress)
        if as_json:
            print_json(summary.model_dump())
            return
        say(summary)
        for error in summary.errors:
            say(f"  {error.rows:,} failed: {one_line(error.message)}")
        for warning in summary.warnings:
            log.warning("%s", warning)


@contextmanager
def _progress_bar() -> Iterator[Callable[[Progress], None]]:
    """A live bar in a terminal, and an occasional line anywhere else."""
    if not err.is_terminal:
        yield ProgressLog(note)
        return
    columns = (
        bars.SpinnerColumn(),
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.TextColumn("{task.completed:,.0f}/{task.total:,.0f} rows, {task.fields[spent]} spent", markup=False),
        bars.TimeElapsedColumn(),
    )
    with bars.Progress(*columns, console=err, transient=True) as display:
        task = display.add_task("Starting", total=0, spent=money(0))

        def show(now: Progress) -> None:
            phase, spent = one_line(now.phase), money(now.spent_usd)
            display.update(task, description=phase, completed=now.rows_done, total=now.rows_total, spent=spent)
            # Rich stops the clock for good once a bar is full, as ours is at 0 of 0.
            display.tasks[0].finished_time = None
            display.refresh()

        yield show
