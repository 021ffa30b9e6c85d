"""Making a plan: snapshot the source, and match it with what is already paid for."""

from collections.abc import Iterator
from contextlib import closing
from datetime import timedelta
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from msgspec.structs import replace

from deuz_airflow.core.clock import Clock
from deuz_airflow.core.errors import BatchError
from deuz_airflow.table.answers.kind import AnswerKind
from deuz_airflow.table.answers.records import write_answers
from deuz_airflow.table.answers.retry import RetryPolicy
from deuz_airflow.table.environment import Locate
from deuz_airflow.table.options import StoredOptions, TableOptions
from deuz_airflow.table.output.derived_runs import derived_runs
from deuz_airflow.table.output.footer import Footer, read_own_footer
from deuz_airflow.table.output.published import (
    answers_in,
    has_all_answers,
    open_published,
    read_back,
    replaced_meanwhile,
    succeeded_hashes,
)
from deuz_airflow.table.plan.accidents import require_published_answers, rows_bought_again
from deuz_airflow.table.plan.changes import what_changed
from deuz_airflow.table.plan.lenders import open_lenders
from deuz_airflow.table.plan.live import live_fingerprints
from deuz_airflow.table.plan.local_answers import with_standing_local
from deuz_airflow.table.plan.requests import RequestStream
from deuz_airflow.table.plan.reuse import Matching
from deuz_airflow.table.state.arrow_files import write_chunks
from deuz_airflow.table.state.folder import StateFolder, made_at, new_id
from deuz_airflow.table.state.history import add_to_history
from deuz_airflow.table.state.keys import KeySet, as_keys
from deuz_airflow.table.state.packing import pack, unpack
from deuz_airflow.table.state.records import Origin, Plan, Run, State
from deuz_airflow.table.state.snapshot import Snapshot

_NO_ROWS = "The source has no rows, so the output is empty. Earlier answers stay reusable for 30 days."
_ANSWERS_LOST = (
    "Some rows had usable answers when the source was read, so their attachments were not, and now they need them. "
    "Clear the task that submits, or run again."
)


class Planner:
    """Writes files to the state folder, which count only once the engine has put them in the journal."""

    def __init__(self, folder: StateFolder, kind: AnswerKind, locate: Locate, clock: Clock) -> None:
        self._folder, self._output = folder, folder.output
        self._kind, self._locate, self._clock = kind, locate, clock

    def take_snapshot(
        self, stream: RequestStream, warnings: list[str], staging: str | None, *, simulated: bool
    ) -> Snapshot:
        options, plan_id = stream.options, new_id(self._clock.now())
        plan = Plan(
            plan_id,
            options.stored(),
            live_fingerprints(options, self._kind, options.model, made_at(plan_id)),
            stream.fingerprints,
            stream.instructions,
            stream.writer.max_output_tokens,
            partial=options.is_preview,
            simulated=simulated,
            sources=[location.url for location in stream.source.files[:20]],
            warnings=[*stream.writer.warnings, *warnings],
            shared_caps=dict(options.shared_budget.scopes) if options.shared_budget else {},
            cell_columns=stream.kept_rows.columns,
            hashes_cells=stream.kept_rows.hashes_cells,
            job=stream.job,
            staging=staging,
            has_attachments=stream.attached is not None,
        )
        try:
            return self._write(plan, stream)
        except BaseException:
            self._folder.delete(plan.files)
            raise

    def _write(self, plan: Plan, stream: RequestStream) -> Snapshot:
        answered, left_out = (
            KeySet(as_keys(b"") if stream.kept_rows.skips_prompts else self._needing_no_prompt(stream.options)),
            bytearray(),
        )
        with (
            write_chunks(self._folder, plan.file("rows"), stream.kept) as rows,
            write_chunks(self._folder, plan.file("requests"), stream.requests) as requests,
        ):
            for chunk in stream.chunks():
                rows.write_batch(chunk.kept)
                unneeded = answered.has(chunk.hashes) | chunk.keeps_answer
                left_out += unneeded.data
                needed = pa.array(np.arange(len(unneeded)), mask=unneeded)
                requests.write_batch(chunk.requests.take(needed) if unneeded.any() else chunk.requests)
        warnings = [*plan.warnings, *(stream.warnings if stream.rows else [_NO_ROWS])]
        index, starts = stream.index(), pack(stream.chunk_starts)
        plan = replace(plan, rows=stream.rows, chunk_starts=starts, warnings=warnings, filled_cells=stream.filled_cells)
        plan = replace(plan, digest=index.digest, unordered_digest=index.unordered_digest)
        plan = replace(plan, definitions=stream.kept_rows.definitions)
        if index.tree and stream.grouping:
            plan = replace(plan, groups=len(index.tree.roots), grouped_rows=stream.grouping.grouped_rows)
        if stream.attached:
            plan = replace(plan, unread=pack(stream.attached.unread))
            stream.attached.digests.write(self._folder, plan)
        index.write(self._folder, plan)
        return Snapshot(self._folder, plan, index, np.frombuffer(left_out, bool))

    def _needing_no_prompt(self, options: TableOptions) -> pa.Array:
        """The hashes that the output answers for good. On a nightly run, their prompts would be half the snapshot."""
        # `include_prompt` publishes every prompt, and under `retry_on` a stricter validator sends old rows again.
        # `distill` learns from them.
        needs_all = options.fresh or options.include_prompt or "invalid" in options.retry_on or options.distill
        if options.shares_answers and not needs_all:
            footer = read_own_footer(self._output)
            if footer and footer.shares_answers:
                return succeeded_hashes(self._output, footer)
        return as_keys(b"")

    def match(self, state: State, snapshot: Snapshot, reuse_from: Any = None) -> State:
        """Work out which of the plan's rows have no answer. Their attempts start again from none."""
        footer, options = read_own_footer(self._output), state.options
        state = with_standing_local(self.with_output_imported(state, footer), snapshot, footer, self._clock.now())
        run, answers = state.run, state.answers
        if options.fresh != run.freshened:
            run = replace(run, freshened=options.fresh)
            answers = [replace(file, ignored=options.fresh) for file in answers]

        state = replace(state.with_run(run), answers=answers)
        matching = self._matching(state, snapshot)
        if reuse_from is not None and not options.fresh:
            if rows_bought_again(state.header.receipts, snapshot, matching.unsent):
                state = self._with_moved_outputs(state, reuse_from)
                matching = self._matching(state, snapshot)
            others = matching.other_outputs(reuse_from, self._locate, self._output, simulated=run.plan.simulated)
            if borrowed := write_answers(self._folder, Origin.BORROWED, matching.borrow(others), self._clock.now()):
                state = replace(state, answers=[*state.answers, borrowed])
        if not options.fresh:
            require_published_answers(state.header.receipts, snapshot, matching.unsent)

        todo, covered = np.flatnonzero(matching.wanted), matching.covered
        # A wanted row has no stored prompt only if the output was replaced while the source was being read.
        if snapshot.left_out is not None and snapshot.left_out[todo].any():
            raise replaced_meanwhile(self._output)
        if np.isin(unpack(run.plan.unread), todo).any():
            raise BatchError(_ANSWERS_LOST, "store")
        is_merge = snapshot.index.merges_among(todo)
        run = replace(
            run,
            todo=b"",
            waiting=pack(todo[~is_merge]),
            blocked=pack(todo[is_merge]),
            long_rows=pack(todo[matching.truncated[todo]]),
            experience=matching.experience(run.plan.job, run.plan.fingerprints, footer, state.header.experience),
            stopped=None,
            summary=None,
            notes=run.notes + matching.warnings,
        )
        batches = {token: replace(batch, rows=pack(covered.get(token, []))) for token, batch in state.batches.items()}
        follows_preview = footer and footer.partial and footer.fingerprints == run.plan.fingerprints
        if footer and not (options.fresh or follows_preview) and len(todo) > 0.9 * snapshot.index.leads().sum():
            run = replace(run, notes=list(dict.fromkeys([*run.notes, _nothing_matches(footer, run.plan, len(todo))])))
        return replace(state.with_run(run), batches=batches)

    def with_output_imported(self, state: State, footer: Footer | None) -> State:
        """Copy the output's answers into the folder, so that the plan holds whatever becomes of that file."""
        if footer is None or footer.version == state.header.imported:
            return state
        if footer.format == 1 or all(receipt.version != footer.version for receipt in state.header.receipts):
            # No history tells of the runs behind this file, and the next output may lose their rows.
            with open_published(self._output, footer) as file:
                runs = derived_runs(pq.ParquetFile(file), footer, state)
            add_to_history(self._folder, runs, self._clock.now())
        state = self._with_answers_of(state, footer, read_back(self._output, footer))
        return replace(state, header=replace(state.header, imported=footer.version))

    def _with_moved_outputs(self, state: State, reuse_from: Any) -> State:
        """An output of our own is more than a lender: its failed rows and its costs carry over, as if it were back."""
        with closing(open_lenders(map(self._locate, reuse_from), self._output)) as lenders:
            for opened in (lender.opened for lender in lenders if lender.opened):
                is_missed = any(receipt.version == opened.footer.version for receipt in state.header.receipts)
                if is_missed and has_all_answers(*opened):
                    state = self._with_answers_of(state, opened.footer, answers_in(*opened))
        return state

    def _with_answers_of(self, state: State, footer: Footer, records: Iterator[pa.RecordBatch]) -> State:
        answers, run = state.answers, state.run
        if file := write_answers(self._folder, Origin.PUBLISHED, records, self._clock.now(), state.in_flight):
            # A file that is put back during a `fresh` run is as old as those that the run passes over.
            is_old = run.freshened and bool(state.batches) and footer.run_summary.run_id != run.claim.run_id
            answers = [*answers, replace(file, ignored=is_old)]
        receipts = [receipt for receipt in state.header.receipts if receipt.version != footer.version]
        return State(replace(state.header, receipts=receipts), state.batches, answers)

    def _matching(self, state: State, snapshot: Snapshot) -> Matching:
        policy = RetryPolicy(state.options, state.run.plan.max_output_tokens, self._kind, snapshot)
        matching = Matching(snapshot.index, policy)
        matching.cross_off_state(self._folder, state.answers, state.in_flight)
        return matching


def with_fallback(run: Run, before: Run | None, options: StoredOptions, now: float) -> Run:
    """Fix the fallback time. One that is past already, as in a backfill, must not send a table at full price."""
    wish = options.fallback_at
    if wish is None or options.tier == "standard":
        return run
    moment = run.started_at + wish.total_seconds() if isinstance(wish, timedelta) else wish.timestamp()
    resumes = before and not before.stopped and (before.fallback_at, before.plan.digest) == (moment, run.plan.digest)
    if moment > now or resumes:
        return replace(run, fallback_at=moment)
    return replace(run, notes=[*run.notes, f"fallback_at ({wish}) was already past, so this run has no fallback."])


def _nothing_matches(footer: Footer, plan: Plan, wanted: int) -> str:
    cause = what_changed(footer, plan.fingerprints)
    return f"The earlier output answers almost none of these rows, so {wanted:,} are sent. {cause}"
