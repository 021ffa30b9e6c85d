"""Writing the output: stage the file, name it in the journal, move it into place, then clear up."""

from contextlib import closing

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq
from msgspec.structs import replace

from deuz_airflow.core.clock import Clock
from deuz_airflow.table.answers.kind import AnswerKind
from deuz_airflow.table.answers.records import write_answers
from deuz_airflow.table.chunks import grouped
from deuz_airflow.table.output.figures import Figures
from deuz_airflow.table.output.footer import FOOTER_KEY, Footer, read_own_footer
from deuz_airflow.table.output.keeping import ProviderTime, current_receipts, unused_answers
from deuz_airflow.table.output.late_prices import LatePrices, RatesAt
from deuz_airflow.table.output.row_order import RowOrder
from deuz_airflow.table.output.rows import OutputRows
from deuz_airflow.table.output.withholding import withheld_message
from deuz_airflow.table.state.experience import Experience
from deuz_airflow.table.state.folder import new_id
from deuz_airflow.table.state.journal import FORMAT, Journal, OvertakenError
from deuz_airflow.table.state.packing import pack
from deuz_airflow.table.state.receipts import write_receipt
from deuz_airflow.table.state.records import Batch, Origin, Receipt, Run, State
from deuz_airflow.table.state.snapshot import Snapshot
from deuz_airflow.table.state.sweeping import replace_and_sweep
from deuz_airflow.table.summary import RunSummary

_ROW_GROUP_BYTES = 24 << 20
_REPETITIVE = ["status", "error", "finish_reason", "model", "served_by", "tier", "batch_id", "run_id", "job"]


class Publisher:
    def __init__(self, journal: Journal, kind: AnswerKind, rates: RatesAt, clock: Clock) -> None:
        self._journal, self._folder, self._output = journal, journal.folder, journal.folder.output
        self._kind, self._rates, self._clock = kind, rates, clock

    def stage(self, snapshot: Snapshot, provider_time: ProviderTime) -> None:
        """Build the output. It stays aside if too many rows failed, or if it is a preview of a full output."""
        now, before, folder = self._clock.now(), self._journal.state, self._folder
        prices = LatePrices(self._rates, long_cache=before.options.prompt_caching == "long")
        order = RowOrder(folder, snapshot.index, before.answers, prices)
        kind = self._kind.for_plan(before.options, snapshot).fitted_to(order.finished_texts(before.options.model))
        figures = Figures(before, snapshot, order, kind)
        run = replace(before.run, staged=f"rows-{new_id(now)}.pq", ended_at=now)
        summary = self._write(run, kind, OutputRows(snapshot, kind, figures), order, figures)
        earlier, fraction = read_own_footer(self._output), before.options.max_failed_fraction
        aside = summary.model_copy(update={"output_path": (folder.root / str(run.staged)).url})
        if excess := figures.failures.excess(fraction, summary, earlier):
            reason = withheld_message(excess, fraction, self._output.url, aside)
            run = replace(run, stopped=reason, summary=aside.model_dump())
        elif run.plan.partial and earlier and not earlier.partial:
            aside.warnings.append(
                f"A limited run never replaces a full output, so its rows are in {aside.output_path}."
            )
            run = replace(run, phase="published", summary=aside.model_dump())
        else:
            unused = write_answers(folder, Origin.UNUSED, unused_answers(order, provider_time), now)
            receipt = Receipt(str(run.staged), write_receipt(snapshot, figures.succeeded, now))
            receipts = [*current_receipts(before.header.receipts, provider_time), receipt]
            run = replace(run, phase="publishing", summary=summary.model_dump(), unused=unused, receipts=receipts)
        experience = (not excess and _experience(before, summary)) or before.header.experience
        after = replace(before, header=replace(before.header, run=run, experience=experience))
        try:
            replace_and_sweep(self._journal, after, now)
        except OvertakenError:
            folder.delete(after.files - before.files)
            raise

    def _write(self, run: Run, kind: AnswerKind, rows: OutputRows, order: RowOrder, figures: Figures) -> RunSummary:
        plan, options, enums = run.plan, run.plan.options, list(kind.enum_fields)
        repetitive = [*enums, *(options.column_prefix + column for column in _REPETITIVE)]
        with (
            closing(order.sorted_records(kind)) as records,
            self._folder.write(str(run.staged)) as file,
            pq.ParquetWriter(file, rows.schema, use_dictionary=repetitive) as writer,
        ):
            for group in grouped(rows.chunks(records), _ROW_GROUP_BYTES):
                writer.write_table(pa.Table.from_batches(group))
                group.clear()
            summary = figures.summary(self._output.url)
            footer = Footer(
                format=FORMAT,
                plan=plan.id,
                owner=run.claim.owner,
                prefix=options.column_prefix,
                shares_answers=options.shares_answers,
                partial=plan.partial,
                simulated=plan.simulated,
                fingerprints=plan.fingerprints,
                truncated_at=pack(figures.truncated_at),
                misfits=pack(figures.misfits),
                enum_fields=enums,
                answers=figures.answers,
                summary=summary.model_dump(),
                columns=rows.schema.names,
                staged_as=run.staged,
                filled_cells=plan.filled_cells,
                nuls_judged=True,
                experience=_experience(self._journal.state, summary),
                definitions=plan.definitions,
                cell_columns=plan.cell_columns,
                field_prefix=options.field_prefix,
                grouped_rows=plan.grouped_rows,
                vector_column=kind.vector_column,
                local_agreement=figures.local_agreement,
            )
            writer.add_key_value_metadata({FOOTER_KEY: msgspec.json.encode(footer)})
        return summary

    def finish_any(self) -> None:
        """Complete what a worker left half published, so that the next plan starts from that output."""
        if self._journal.exists and self._journal.state.run.phase == "publishing":
            self.finish()

    def finish(self) -> None:
        """Put the staged file in place. Any worker may do this, any number of times."""
        before, run = self._journal.state, self._journal.state.run
        if not self._move_into_place(before):
            # The answers are all still here, so it is built again.
            replace_and_sweep(self._journal, before.with_run(_reopened(run)), self._clock.now())
            return
        # While the staged file exists, a stalled worker could still copy it over a later output.
        self._folder.delete_surely(str(run.staged))
        published = replace(run, phase="published", staged=None, unused=None, receipts=[], todo=b"", long_rows=b"")
        batches = {token: batch if batch.in_flight else _accounted(batch) for token, batch in before.batches.items()}
        header = replace(before.header, run=published, imported=None, receipts=run.receipts)
        replace_and_sweep(self._journal, State(header, batches, [run.unused] if run.unused else []), self._clock.now())

    def _move_into_place(self, state: State) -> bool:
        """False if the staged file is gone, or if it would replace an output whose answers the state lacks."""
        ours = (state.run.staged, state.run.plan.id)
        if (version := self._version_in_place()) not in (None, state.header.imported):
            return version in ours
        try:
            self._folder.move_to_output(str(state.run.staged))
        except FileNotFoundError:
            return self._version_in_place() in ours
        return True

    def _version_in_place(self) -> str | None:
        footer = read_own_footer(self._output)
        return footer.version if footer else None


def _reopened(run: Run) -> Run:
    return replace(run, phase="open", staged=None, unused=None, receipts=[], summary=None)


def _accounted(batch: Batch) -> Batch:
    return replace(batch, rows=b"", resend=b"", uncounted=b"", cut_short=b"", failed=0, seen=Experience())


def _experience(state: State, summary: RunSummary) -> Experience | None:
    plan, lessons = state.run.plan, state.lessons
    # Answers that were kept from another job prove nothing about this one.
    is_tried = len(plan.definitions) <= 1 or lessons.earlier or lessons.seen.answers
    if summary.succeeded and plan.job and is_tried:
        return lessons.kept(summary.succeeded + summary.failed, summary.failed)
    return None
