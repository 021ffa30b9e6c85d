"""One table's run, as steps that can be killed anywhere and repeated by any worker.

A step compares the journal with the provider and does what is missing. It holds nothing between calls that it
could not read again, so operators defer between steps while `run_table` sleeps.
"""

import dataclasses
import itertools
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any, Literal

from msgspec.structs import replace

from deuz_airflow.core.errors import BatchError, CallTimeoutError, NotFoundError, RateLimitError
from deuz_airflow.core.text import counted
from deuz_airflow.core.wire.deadline import calls_end_by
from deuz_airflow.core.wire.watch import Watched
from deuz_airflow.table.answers import answer_kind
from deuz_airflow.table.distill.sizes import fewest_sent
from deuz_airflow.table.engine import ownership
from deuz_airflow.table.engine.adoption import Adoption
from deuz_airflow.table.engine.progress import Progress, Wait
from deuz_airflow.table.engine.stops import Stops
from deuz_airflow.table.engine.timeout import Timeout
from deuz_airflow.table.environment import Connect, Environment, PathArgument
from deuz_airflow.table.options import LiveOptions, TableOptions
from deuz_airflow.table.output.footer import read_own_footer
from deuz_airflow.table.output.publish import Publisher
from deuz_airflow.table.plan.canary import Canary
from deuz_airflow.table.plan.distilling import Distilling
from deuz_airflow.table.plan.kept_rows import KeptRows
from deuz_airflow.table.plan.live import changed_options, live_fingerprints
from deuz_airflow.table.plan.merging import Merging
from deuz_airflow.table.plan.planner import Planner
from deuz_airflow.table.plan.requests import open_requests
from deuz_airflow.table.plan.rounds import Rounds
from deuz_airflow.table.send.budgets import Budgets
from deuz_airflow.table.send.sender import Sender
from deuz_airflow.table.send.staged import checked_staging, sweep_staged
from deuz_airflow.table.state.backlog import Backlog, spread
from deuz_airflow.table.state.folder import StateFolder, explaining_storage_errors, made_at
from deuz_airflow.table.state.journal import Journal
from deuz_airflow.table.state.packing import unpack
from deuz_airflow.table.state.records import Claim, Run, State
from deuz_airflow.table.state.snapshot import Snapshot
from deuz_airflow.table.summary import RunSummary

log = logging.getLogger(__name__)
Goal = Literal["sent", "published"]

_TURNS_BETWEEN_LOOKS = 10
"""OpenAI reports a full queue only later, so look at what was sent before uploading much more."""


@contextmanager
def open_engine(
    output_path: PathArgument, environment: Environment, live: LiveOptions | None = None
) -> Iterator["Engine"]:
    """Connections are opened when first used, and closed when the block ends."""
    output, live = environment.locate_output(output_path), live or LiveOptions.check({})
    settings = {"prices": live.prices, "locate": partial(environment.locate_staged, output)}
    with ExitStack() as opened:
        connect = cache(lambda model: opened.enter_context(environment.connect(model, **settings)))
        engine = Engine(Journal(StateFolder(output)), connect, environment, live)
        try:
            with explaining_storage_errors(output.url):
                yield engine
        except Exception as error:
            engine.stops.note(error, environment.clock.now())
            raise


class Engine:
    """Hands each stage what it may touch, and calls the stages in order."""

    def __init__(self, journal: Journal, connect: Connect, environment: Environment, live: LiveOptions) -> None:
        self.journal, self.output = journal, journal.folder.output
        self.connect, self.environment = connect, environment
        self.on_progress: Callable[[Progress], None] = lambda _: None
        self.stops = Stops(journal)
        self._folder, self._clock = journal.folder, environment.clock
        self._kind = answer_kind(live)
        self._live = cache(partial(live_fingerprints, live, self._kind))
        self._budgets = Budgets(self.output.url, live, environment, connect)
        self._planner = Planner(self._folder, self._kind, environment.locate, self._clock)
        self.sender = Sender(journal, self._budgets, self._kind, connect, self._clock)
        self.rounds: Rounds = Merging(Distilling(Canary(self.sender.forecast), self._clock), self._clock)
        self._publisher = Publisher(journal, self._kind, self._budgets.rates, self._clock)
        self._last_snapshot: Snapshot | None = None
        self._digest: str | None = None
        self._kept_rows: KeptRows | None = None

    def begin(self, options: TableOptions, claim: Claim | None = None, *, must_exist: bool = False) -> Claim:
        """Plan the run, unless this is a retry of one that has its plan. `must_exist` says an earlier try began it."""
        self.stops.planning(claim or ownership.new_unnamed_claim(), options, self._clock.now(), must_exist=must_exist)
        self.journal.repeat(self._publisher.finish_any)
        if claim and (must_exist or self.journal.exists) and self._run.claim == claim:
            return self.stops.planned(claim)
        simulated = self.connect(options.model).is_simulated
        adoption = Adoption(self.journal, self._publisher, self._budgets, self._clock, options, claim, simulated)
        claim, snapshot = adoption.plan(partial(self._take_snapshot, options, simulated=simulated), self._match)
        self._last_snapshot, self._digest = snapshot, snapshot.plan.digest
        for warning in (*snapshot.plan.warnings, *self._run.notes):
            log.warning("%s", warning)
        to_send, groups = self.journal.backlog.planned, snapshot.plan.groups
        if groups is None:
            log.info("Planned %s, with %s to send.", counted(snapshot.plan.rows, "row"), f"{to_send:,}")
        else:
            log.info(
                "Planned %s, with %s to send ahead of any merges.",
                counted(groups, "group"),
                counted(to_send, "request"),
            )
        return self.stops.planned(claim)

    def renew(self, claim: Claim, generation: str) -> None:
        """For the collect task: where it has been cleared by itself, give failed rows their attempts again."""

        def once() -> None:
            run, state = self._require_mine(claim), self.journal.state
            if run.phase == "open" and run.collect_generation != generation:
                if run.collect_generation is not None:
                    state = self._match(state, self._snapshot)
                self.journal.replace(state.with_run(replace(state.run, collect_generation=generation)))

        self.journal.repeat(once)

    def look(self, claim: Claim) -> Wait | None:
        """For the sensor: what is open, if anything. It calls no provider, and writes only that a try is on."""
        run, now = self.journal.repeat(lambda: self._require_mine(claim, working=False)), self._clock.now()
        wait = Timeout(self.journal, self._clock, now).wait("Waiting for the provider")
        return dataclasses.replace(wait, need="all") if wait.batch_ids and not run.is_past_fallback(now) else None

    def step(self, claim: Claim, progressed_at: float, goal: Goal = "published") -> Wait | RunSummary | None:
        """Do all that can be done now. None means that the goal `sent` is reached.

        `progressed_at` is when the caller began, or last saw a batch move.
        """
        timeout = Timeout(self.journal, self._clock, progressed_at)
        try:
            with calls_end_by(timeout.next_stop):
                return self.journal.repeat(lambda: self._step(claim, timeout, goal))
        except BatchError as error:
            if not error.retryable or error.kind == "timeout" or not self.journal.exists:
                raise
            # Before anything is accepted, a host that can't be reached is more likely a wrong address than an outage.
            was_reached = self.journal.state.in_flight or isinstance(error, RateLimitError | CallTimeoutError)
            if not (self.journal.state.accepted or was_reached):
                raise
            timeout.require_time_left(f" The last error: {error}")
            log.warning("Trying again soon: %s", error)
            return dataclasses.replace(timeout.wait("Waiting out an error", poll=True), batch_ids=[])

    def sleep_through(self, wait: Wait) -> float:
        """Block until the next step is due, and give the time of the last progress."""
        self.on_progress(wait.progress())
        return self._watch(wait, on_status=lambda statuses: self.on_progress(wait.progress(statuses))).progressed_at

    def is_still_open(self, wait: Wait) -> bool:
        """Look once at what a run waits for."""
        watched = self._watch(wait, until=self._clock.now())
        self.on_progress(wait.progress(watched.statuses))
        return watched.reason != "ended"

    def _watch(self, wait: Wait, **changes: Any) -> Watched:
        try:
            return self.connect(wait.model).watch(**wait.watch_arguments(**changes))
        except NotFoundError:
            # The next step meets the same error, and knows what it means.
            return Watched("ended", [], wait.progressed_at)

    def _step(self, claim: Claim, timeout: Timeout, goal: Goal) -> Wait | RunSummary | None:
        def announce(phase: str) -> None:
            self.on_progress(timeout.wait(phase).progress())

        for turn in itertools.count():
            if (run := self._require_mine(claim)).phase == "published":
                break
            if run.phase == "publishing":
                self._publisher.finish()
            elif turn % _TURNS_BETWEEN_LOOKS == 0:
                self._budgets.reconcile(self.journal.state)
                self.sender.reconcile(newest_only=turn > 0)
            elif (state := self._with_next_round()) is not self.journal.state:
                self.journal.replace(state)
            elif not self.sender.is_done():
                timeout.require_time_left()
                if blocked := self.sender.send(self._snapshot, announce):
                    is_sent = goal == "sent" and self.journal.backlog.all_tried and not run.waiting
                    all_open = all(batch.phase == "open" for batch in self.journal.state.awaited)
                    return None if is_sent and all_open else timeout.wait(*blocked)
            elif goal == "sent":
                return None
            elif (state := self._with_output_imported()) is not self.journal.state:
                self.journal.replace(state)
            else:
                announce("Writing the output")
                gateway = self.connect(run.plan.options.model)
                sweep_staged(self.journal.state, gateway, self._clock.now())
                self._publisher.stage(self._snapshot, gateway.provider_time)
        return RunSummary.model_validate(self._run.summary)

    @property
    def _run(self) -> Run:
        return self.journal.state.run

    @property
    def _snapshot(self) -> Snapshot:
        last, plan = self._last_snapshot, self._run.plan
        if last is None or (last.plan.id, last.plan.merges) != (plan.id, plan.merges):
            self._last_snapshot = last = Snapshot(self._folder, plan)
        return last

    def _with_next_round(self) -> State:
        state = self.journal.state
        if not (state.run.waiting or state.run.blocked) or state.run.stopped or state.awaited:
            return state
        return self.rounds.next(state, self._snapshot, self._kind, self.journal.backlog)

    def _with_output_imported(self) -> State:
        """The file may not be the one that was planned against, if it or the state has been restored since."""
        return self._planner.with_output_imported(self.journal.state, read_own_footer(self.output))

    def _take_snapshot(self, options: TableOptions, *, simulated: bool) -> Snapshot:
        staging = checked_staging(options, self.output, self.connect(options.model), self.environment.locate)
        self.stops.is_reading = True
        with open_requests(options, self._kind, self.environment, self.output, simulated=simulated) as stream:
            self._kept_rows = stream.kept_rows
            self._folder.require_exclusive_create()
            self.on_progress(Progress("Reading the source", 0, 0, 0))
            return self._planner.take_snapshot(
                stream, self._budgets.require_prices(options), staging, simulated=simulated
            )

    def _match(self, state: State, snapshot: Snapshot, reuse_from: Any = None) -> State:
        state = self._planner.match(state, snapshot, reuse_from)
        todo = unpack(state.run.waiting)
        forecast = partial(self.sender.forecast, state, snapshot)
        if self._kept_rows and (objection := self._kept_rows.objection(todo, forecast)):
            raise BatchError(objection, "stopped")
        if len(todo) and not state.accepted:
            wish = state.options.distill
            sure_to_go = spread(todo, fewest_sent(wish, len(todo), len(snapshot.index) - len(todo))) if wish else todo
            self._budgets.require_input_fits(state.options, forecast(sure_to_go))
        if notes := self.sender.writers(snapshot).notes(state.lessons, len(todo)):
            state = state.with_run(replace(state.run, notes=list(dict.fromkeys([*state.run.notes, *notes]))))
        return self.rounds.next(state, snapshot, self._kind, Backlog(state.run)) if len(todo) else state

    def _require_mine(self, claim: Claim, *, working: bool = True) -> Run:
        self.stops.working(claim)
        run = self._run
        # Calls outside Airflow have no run id of their own, and are one job if they make the same requests.
        equal_call = run.claim.is_unnamed and run.plan.digest == self._digest
        if not (equal_call if claim.is_unnamed else run.claim.is_same_run(claim)):
            raise ownership.taken_over(claim, run, self.output.url)
        plan = run.plan
        if working and (changed := changed_options(plan, self._live(plan.options.model, made_at(plan.id)))):
            raise BatchError(
                f"This task's `{changed[0]}` is not the one that the run for {self.output.url} was planned with. Give "
                "it the same one, or clear the task that submitted the run to plan it again.",
                "stopped",
            )
        return run
