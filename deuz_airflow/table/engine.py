"""One table's run, as steps that can be killed anywhere and repeated by any worker.

A step compares the journal with the provider and does what is missing. It holds nothing between calls that it
could not read again, so operators defer between steps while `run_table` sleeps.
"""

import logging
from collections.abc import Callable
from dataclasses import replace as with_changes
from typing import Literal, TypeVar

from msgspec.structs import replace

from deuz_airflow.core.errors import BatchError, BudgetError, OutOfCreditError, RateLimitError
from deuz_airflow.table import collecting, direct, ownership, planning, publishing, sending
from deuz_airflow.table.journal import RESTORE_OR_RESET, OvertakenError
from deuz_airflow.table.options import TableOptions
from deuz_airflow.table.outputs import read_own_footer
from deuz_airflow.table.pacing import backlog, queue_room
from deuz_airflow.table.packing import Rows, unpack
from deuz_airflow.table.reading import read_source
from deuz_airflow.table.snapshot import Snapshot
from deuz_airflow.table.state import Batch, Claim, State
from deuz_airflow.table.summary import RunSummary
from deuz_airflow.table.waiting import Progress, Wait
from deuz_airflow.table.workbench import Workbench

log = logging.getLogger(__name__)
T = TypeVar("T")

_BATCHES_BETWEEN_LOOKS = 8
"""OpenAI reports a full queue only later, so look at what was sent before uploading much more."""


class Engine:
    def __init__(self, bench: Workbench, on_progress: Callable[[Progress], None] = lambda _: None) -> None:
        self._bench = bench
        self._journal = bench.journal
        self._on_progress = on_progress
        self._digest: str | None = None

    def begin(self, options: TableOptions, claim: Claim | None = None, *, must_exist: bool = False) -> Claim:
        """Plan the run, unless this is a retry of one that has its plan. `must_exist` says an earlier try began it."""
        bench = self._bench
        bench.gateway(options.model)
        self.repeat(self._finish_any_publishing)
        if claim and (must_exist or self._journal.exists) and bench.run.claim == claim:
            return claim
        self._require_free(claim or Claim(Claim.UNNAMED, ""), options)
        with read_source(bench, options) as reading:
            bench.folder.require_exclusive_create()
            self._on_progress(Progress("Reading the source", 0, 0, 0))
            snapshot = planning.take_snapshot(bench, reading)
        try:
            return self.repeat(lambda: self._adopt(snapshot, options, claim))
        except BatchError:
            bench.folder.delete(snapshot.plan.files)
            raise

    def renew(self, claim: Claim, attempt: str) -> None:
        """For the collect task: where it has been cleared by itself, give failed rows their attempts again."""

        def once() -> None:
            bench, run = self._bench, self._require_mine(claim).run
            if run.phase != "open" or run.collector_attempt == attempt:
                return
            state = bench.state
            if run.collector_attempt is not None:
                state = planning.match(bench, state, bench.snapshot, bench.options)
            self._journal.replace(state.with_run(replace(state.run, collector_attempt=attempt)))

        self.repeat(once)

    def look(self, claim: Claim) -> Wait | None:
        """For the sensor: what is open, if anything. Writes nothing and calls no provider."""
        self._journal.refresh()
        self._require_mine(claim, working=False)
        wait = self._wait("Waiting for the provider", self._bench.clock.now())
        return with_changes(wait, need="all") if wait.batch_ids and not self._is_past_fallback() else None

    def step(
        self, claim: Claim, progressed_at: float, goal: Literal["sent", "published"] = "published"
    ) -> Wait | RunSummary | None:
        """Do all that can be done now. None means that the goal `sent` is reached.

        `progressed_at` is when the caller began, or last saw a batch move.
        """
        try:
            return self.repeat(lambda: self._step(claim, progressed_at, goal))
        except BatchError as error:
            # Before anything is accepted, a host that can't be reached is more likely a wrong address than an outage.
            if not error.retryable or error.kind == "timeout" or not self._journal.exists:
                raise
            if not (self._bench.state.accepted or isinstance(error, RateLimitError)):
                raise
            self._require_progress(progressed_at, f" The last error: {error}")
            log.warning("Trying again soon: %s", error)
            return with_changes(self._wait("Waiting out an error", progressed_at, soon=True), batch_ids=[])

    def repeat(self, work: Callable[[], T]) -> T:
        """Do the work on the latest journal, and again whenever another worker has got in first."""
        self._journal.refresh()
        while True:
            try:
                return work()
            except OvertakenError:
                self._journal.refresh()
            except FileNotFoundError as error:
                number = self._journal.number
                self._journal.refresh()
                if self._journal.number == number:
                    raise BatchError(
                        f"A file of the run in {self._bench.folder.root.url} is missing or unreadable ({error}), and "
                        f"carrying on could pay twice. {RESTORE_OR_RESET}",
                        "stopped",
                    ) from error

    def _finish_any_publishing(self) -> None:
        if self._journal.exists and self._bench.run.phase == "publishing":
            publishing.finish_publishing(self._bench)

    def _require_free(self, claim: Claim, options: TableOptions) -> None:
        state, output = self._bench.state if self._journal.exists else None, self._bench.output
        ownership.require_free(claim, options, state, read_own_footer(output), output.url)

    def _adopt(self, snapshot: Snapshot, options: TableOptions, claim: Claim | None) -> Claim:
        bench, now = self._bench, self._bench.clock.now()
        self._finish_any_publishing()
        before = bench.state if self._journal.exists else None
        claim = claim or ownership.unnamed_claim(before, snapshot.plan.shape)
        self._require_free(claim, options)
        bench.square_holds()
        state = ownership.inherit(before, claim, snapshot.plan, now)
        state = state.with_run(planning.with_fallback(state.run, before.run if before else None, options, now))
        state = planning.match(bench, state, snapshot, options)
        try:
            self._journal.replace(state)
        except OvertakenError:
            bench.folder.delete({file.name for file in state.answers} - (before.files if before else set()))
            raise
        bench.snapshot, self._digest = snapshot, snapshot.plan.digest
        bench.folder.delete(before.files - state.files if before else ())
        for warning in (*snapshot.plan.warnings, *state.run.notes):
            log.warning("%s", warning)
        log.info(
            "Planned %s rows, of which %s need a request.",
            f"{snapshot.plan.rows:,}",
            f"{len(unpack(state.run.todo)):,}",
        )
        return claim

    def _require_mine(self, claim: Claim, *, working: bool = True) -> State:
        run = self._bench.run
        # Calls outside Airflow have no run id of their own, and are one job if they make the same requests.
        equal_call = run.claim.is_unnamed and run.plan.digest == self._digest
        if not (equal_call if claim.is_unnamed else run.claim.is_same_run(claim)):
            raise ownership.taken_over(claim, run, self._bench.output.url)
        if working:
            self._bench.require_planned_options()
        return self._bench.state

    def _step(self, claim: Claim, progressed_at: float, goal: str) -> Wait | RunSummary | None:
        bench = self._bench
        while True:
            self._require_mine(claim)
            self._finish_any_publishing()
            if bench.run.phase == "published":
                return RunSummary.model_validate(bench.run.summary)
            bench.square_holds()
            self.reconcile()
            if blocked := self._send(claim, progressed_at):
                if isinstance(blocked, Wait):
                    rest = backlog(bench.state, bench.options.max_attempts)
                    sent = not rest.unsent and all(batch.phase == "open" for batch in bench.state.in_flight)
                    return None if goal == "sent" and sent else blocked
            elif goal == "sent":
                return None
            else:
                self._on_progress(self._wait("Writing the output", progressed_at).progress())
                publishing.publish(bench)

    def reconcile(self) -> None:
        """Settle intents, collect what has ended, and cancel what is no longer wanted."""
        bench = self._bench
        for token in [batch.token for batch in bench.state.in_flight]:
            if (batch := bench.state.batches.get(token)) and batch.phase == "intent":
                if batch.tier == "standard":
                    direct.recover(bench, batch, at_once=batch.cancelled)
                else:
                    collecting.look_for(bench, batch)
            if (batch := bench.state.batches.get(token)) and batch.phase == "open":
                # A preview must not end the batches of the full run that it interrupts.
                unwanted = self._is_past_fallback() if _is_wanted(batch) else not bench.plan.partial
                collecting.follow(bench, batch, cancel=batch.cancelled or unwanted)

    def _is_past_fallback(self) -> bool:
        fallback_at = self._bench.run.fallback_at
        return fallback_at is not None and self._bench.clock.now() >= fallback_at

    def _awaited(self) -> list[Batch]:
        return [batch for batch in self._bench.state.in_flight if _is_wanted(batch) or not self._bench.plan.partial]

    def _send(self, claim: Claim, progressed_at: float) -> Wait | bool:
        """Send what fits. Gives what to wait for, True to look again at once, or False when nothing is left."""
        bench = self._bench
        for turn in range(_BATCHES_BETWEEN_LOOKS):
            state = self._require_mine(claim)
            if state.run.phase != "open":
                break
            rows = backlog(state, bench.options.max_attempts).rows
            fatal = next((batch.fatal for batch in state.batches.values() if batch.fatal and batch.rows), None)
            if not self._awaited():
                if state.run.stopped:
                    raise BatchError(state.run.stopped, "stopped")
                if fatal:
                    self._stop(OutOfCreditError(_account_fault(fatal)))
                if not len(rows):
                    return False
            if not turn:
                self._require_progress(progressed_at)
            if state.run.stopped or fatal or not len(rows):
                return self._wait("Waiting for the provider", progressed_at)
            if wait := self._send_one(rows, progressed_at):
                return wait
        return True

    def _send_one(self, rows: Rows, progressed_at: float) -> Wait | None:
        bench = self._bench
        if bench.options.tier == "standard" or self._is_past_fallback():
            if self._awaited():
                return self._wait("Waiting for open work before calling directly", progressed_at)
            self._on_progress(self._wait("Calling the model directly", progressed_at).progress())
            load = direct.send_directly(bench, rows)
        else:
            queue = queue_room(bench.state, bench.options)
            if bench.clock.now() < queue.closed_until:
                return self._wait("Waiting for room in the provider's queue", progressed_at, until=queue.closed_until)
            self._on_progress(self._wait("Sending", progressed_at).progress())
            load = sending.send_batch(bench, rows, queue)
        if load:
            return None
        if load.short_of != "money":
            return self._wait("Waiting for room in the provider's queue", progressed_at)
        room = bench.budget().room()
        if not bench.state.in_flight and any(
            need > most for need, most in zip(load.next_hold, room.later, strict=True)
        ):
            self._stop(
                BudgetError(
                    f"{len(rows):,} rows are still unanswered, and the worst case of the next one does not fit "
                    f"{room.figures}. Paid answers are kept. Raise the cap, or lower max_output_tokens, then clear "
                    "the task that submits, or run again, to pay only for the rest."
                )
            )
        return self._wait("Waiting for room in the budget", progressed_at, soon=bench.live.shared_budget is not None)

    def _stop(self, error: BatchError) -> None:
        self._journal.change_run(stopped=str(error))
        raise error

    def _last_progress(self, progressed_at: float) -> float:
        return max([progressed_at, *(batch.ended_at or 0 for batch in self._bench.state.accepted)])

    def _deadline(self, progressed_at: float) -> float:
        # A batch counts as progress only while it stands: the provider may yet refuse it for a full queue.
        sent = (batch.sent_at for batch in self._bench.state.accepted)
        return max([self._last_progress(progressed_at), *sent]) + self._bench.options.wait_timeout

    def _require_progress(self, progressed_at: float, detail: str = "") -> None:
        bench = self._bench
        if bench.clock.now() >= self._deadline(progressed_at):
            ids = ", ".join(batch.batch_id or "one that is being looked for" for batch in bench.state.in_flight[:5])
            cause = f"Open batches ({ids}) are left running" if ids else "The provider's queue or a budget stayed full"
            raise BatchError(
                f"The run for {bench.output.url} made no progress for wait_timeout ({bench.options.wait_timeout:,.0f} "
                f"seconds). {cause}. The next try carries on from here, and pays for nothing twice.{detail}",
                "timeout",
            )

    def _wait(self, reason: str, progressed_at: float, *, until: float | None = None, soon: bool = False) -> Wait:
        bench, options, awaited = self._bench, self._bench.options, self._awaited()
        ids = [batch.batch_id for batch in awaited if batch.batch_id]
        if len(ids) < len(awaited):
            reason = "Looking for work whose outcome is not known"
        times = [until, None if self._is_past_fallback() else bench.run.fallback_at]
        if soon or len(ids) < len(awaited) or not (ids or until):
            times.append(bench.clock.now() + options.poll_interval)
        total = len(unpack(bench.run.todo))
        left = len(backlog(bench.state, options.max_attempts).rows) + sum(batch.count for batch in awaited)
        return Wait(
            model=options.model,
            batch_ids=ids,
            interval=options.poll_interval,
            until=min((time for time in times if time is not None), default=None),
            progressed_at=self._last_progress(progressed_at),
            stall_seconds=self._deadline(progressed_at) - self._last_progress(progressed_at),
            reason=reason,
            rows_total=total,
            rows_done=max(0, total - left),
            spent_usd=bench.state.bill.usd,
        )


def _is_wanted(batch: Batch) -> bool:
    return bool((unpack(batch.rows) >= 0).any())


def _account_fault(message: str) -> str:
    return (
        f"The provider stopped taking requests: {message.rstrip('.')}. Paid answers are kept. Mend that, then clear "
        "the task or run again, to pay only for the rest."
    )
