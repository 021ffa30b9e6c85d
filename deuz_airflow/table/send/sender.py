"""Decides what happens next to the rows that have no answer: send by which route, wait, cancel or stop."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from deuz_airflow.core.billing.prices import Tier
from deuz_airflow.core.billing.records import Amount
from deuz_airflow.core.clock import Clock
from deuz_airflow.core.errors import BatchError, BudgetError, OutOfCreditError
from deuz_airflow.core.money import dollars, to_usd
from deuz_airflow.core.types.batches import BatchStatus
from deuz_airflow.core.wire.writer import RequestWriter
from deuz_airflow.table.answers.kind import AnswerKind
from deuz_airflow.table.environment import Connect
from deuz_airflow.table.send.batches import BatchRoute
from deuz_airflow.table.send.budgets import Budgets
from deuz_airflow.table.send.direct import DirectRoute
from deuz_airflow.table.send.doom import Doom
from deuz_airflow.table.send.pacing import leaves_only_a_sliver, next_batch, next_slice
from deuz_airflow.table.send.queue import Queue, queue_room
from deuz_airflow.table.send.rereading import next_read_at
from deuz_airflow.table.send.selection import Selection, Selector
from deuz_airflow.table.send.tracker import Tracker
from deuz_airflow.table.state.journal import Journal
from deuz_airflow.table.state.packing import Indices
from deuz_airflow.table.state.records import Batch, State
from deuz_airflow.table.state.snapshot import Snapshot
from deuz_airflow.table.terms.forecast import Forecast
from deuz_airflow.table.terms.holds import Holds
from deuz_airflow.table.terms.writers import Writers

_NEWEST = 50


class Blocked(NamedTuple):
    """Why nothing can be sent now. It lasts until an open batch ends, or until `until`."""

    reason: str
    until: float | None = None
    poll: bool = False
    """No batch of ours will signal its end, so look again after one poll interval."""


class Sender:
    def __init__(self, journal: Journal, budgets: Budgets, kind: AnswerKind, connect: Connect, clock: Clock) -> None:
        self._journal, self._budgets, self._clock = journal, budgets, clock
        self._connect = connect
        self.tracker = Tracker(journal, budgets, kind, connect, clock)
        self._batches = BatchRoute(self.tracker, connect, clock, journal.folder.output.url)
        self._direct = DirectRoute(self.tracker, connect, clock, journal.folder)
        self._doom = Doom(kind)
        self.writers = lru_cache(maxsize=1)(
            lambda snapshot: Writers(
                snapshot.plan.options, kind.schema, snapshot.plan.instructions, snapshot.index.shared
            )
        )

    def forecast(self, state: State, snapshot: Snapshot, rows: Indices) -> Forecast:
        rates = self._budgets.rates(state.options.model, state.options.tier)
        return Forecast.of(self.writers(snapshot), rates, state.lessons, len(rows), snapshot.index.text_bytes(rows))

    def reconcile(self, *, newest_only: bool = False) -> None:
        """Bring the journal up to date with the provider: find intents, collect, and cancel what is not wanted.

        `newest_only` is for looks between sends, which must not cost more with each batch that is sent.
        """
        journal, now = self._journal, self._clock.now()
        if journal.state.in_flight and not journal.state.run.fell_back and journal.state.run.is_past_fallback(now):
            journal.change_run(fell_back=True)
        due = [batch for batch in journal.state.in_flight if not next_read_at(batch, journal.state.options, now)]
        due = due[-_NEWEST:] if newest_only else due
        listed = self._listed(due)
        for token in [batch.token for batch in due]:
            if (batch := journal.state.batches.get(token)) and batch.phase == "intent":
                (self._direct.recover if batch.tier == "standard" else self._batches.look_for)(batch)
            if (batch := journal.state.batches.get(token)) and batch.phase == "open":
                run = journal.state.run
                # A preview must not end the batches of the full run that it interrupts.
                unwanted = run.fell_back if batch.is_wanted else not run.plan.partial
                cancel, status = batch.cancelled or unwanted, listed.get(str(batch.batch_id))
                if status is None or status.ended or (cancel and status.can_be_cancelled):
                    self._batches.follow(batch, cancel=cancel)

    def _listed(self, batches: list[Batch]) -> dict[str, BatchStatus]:
        listed: dict[str, BatchStatus] = {}
        for model in {batch.model for batch in batches if batch.batch_id}:
            ids = [batch.batch_id for batch in batches if batch.batch_id and batch.model == model]
            listed |= self._connect(model).sweep(ids).seen
        return listed

    def is_done(self) -> bool:
        """Whether nothing is left to send or collect. A run that may send no more fails here, once nothing is open."""
        state = self._journal.state
        if state.awaited:
            return False
        if state.run.stopped:
            raise BatchError(state.run.stopped, "stopped")
        if fault := self._account_fault():
            advice = "Paid answers are kept. Mend that, then clear the task or run again, to pay only for the rest."
            self._stop(OutOfCreditError(f"The provider stopped taking requests: {fault.rstrip('.')}. {advice}"))
        return not self._journal.backlog

    def send(self, snapshot: Snapshot, announce: Callable[[str], None]) -> Blocked | None:
        """Send one batch or one slice of direct calls, or say what has to be waited for."""
        state, backlog, now = self._journal.state, self._journal.backlog, self._clock.now()
        if state.run.stopped or self._account_fault() or not backlog:
            return Blocked("Waiting for the provider")
        if reason := self._doom.reason(state, snapshot, backlog):
            self._journal.change_run(stopped=reason)
            return None
        is_few = len(backlog) < state.options.can.least_batch_requests
        if state.options.tier == "standard" or state.run.is_past_fallback(now) or is_few:
            if state.awaited:
                return Blocked("Waiting for open work before calling directly")
            chosen = self._send_directly(snapshot, announce)
        else:
            queue = queue_room(state, now)
            if now < queue.closed_until:
                return Blocked("Waiting for room in the provider's queue", queue.closed_until)
            announce("Sending")
            chosen = self._send_batch(snapshot, queue)
            if chosen.too_few and not self._may_find_room(chosen):
                self._require_money_for_full_price(snapshot, chosen)
                chosen = self._send_directly(snapshot, announce, np.array(chosen.too_few, np.int32))
        if chosen:
            return None
        if chosen.short_of != "budget":
            return Blocked("Waiting for room in the provider's queue")
        if not state.in_flight:
            self._require_room_later(chosen.next_hold)
        return Blocked("Waiting for room in the budget", poll=self._budgets.shared is not None)

    def _may_find_room(self, chosen: Selection) -> bool:
        """Whether waiting can let more rows into a batch."""
        room = self._budgets.current(self._journal.state).room()
        return bool(self._journal.state.in_flight) or (chosen.short_of == "budget" and room.now != room.later)

    def _require_money_for_full_price(self, snapshot: Snapshot, chosen: Selection) -> None:
        """Direct calls only shrink the room for a batch, unless they teach how short the answers are."""
        state, backlog, writers = self._journal.state, self._journal.backlog, self.writers(snapshot)
        if chosen.short_of != "budget" or (writers.may_tighten and state.lessons.answers_to_learn):
            return
        rest = self.forecast(state, snapshot, backlog.first(len(backlog)))
        room = self._budgets.current(state).room()
        if (replace(rest, rates=self._budgets.rates(state.options.model, "standard")).pico or 0) > room.later.pico:
            least = state.options.can.least_batch_requests
            message = (
                f"{len(backlog):,} rows are still unanswered. The smallest batch that the host takes has {least:,}, "
                f"whose worst case of about {dollars(to_usd(least * chosen.next_hold.pico))} does not fit "
                f"{room.figures}, nor would all the rows at the standard price. Paid answers are kept. Raise the cap, "
                "or lower max_output_tokens, then clear the task that submits, or run again."
            )
            self._stop(BudgetError(message))

    def _send_directly(
        self, snapshot: Snapshot, announce: Callable[[str], None], rows: Indices | None = None
    ) -> Selection:
        state = self._journal.state
        announce("Calling the model directly")
        self._connect(state.options.model).direct_patience = state.options.wait_timeout
        selector = self._selector(snapshot, "standard", self._money)
        if rows is None:
            rows = next_slice(state, self._journal.backlog, marks_cache=selector.writer.marks_cache)
        return self._direct.send(rows, selector, self._journal.backlog.attempts(rows))

    def _send_batch(self, snapshot: Snapshot, queue: Queue) -> Selection:
        state, money = self._journal.state, self._money
        if short_of := leaves_only_a_sliver(state.in_flight, queue, money):
            return Selection(short_of=short_of)
        selector, writers = self._selector(snapshot, "batch", money), self.writers(snapshot)
        pace = next_batch(state, self._journal.backlog, selector, queue.tokens, may_tighten=writers.may_tighten)
        holds = replace(selector.holds, writer=self._writer(snapshot, "batch", pace.cap))
        return self._batches.send(
            pace.rows, replace(selector, holds=holds, cuts=pace.cuts), queue, len(self._journal.backlog)
        )

    @property
    def _money(self) -> Amount:
        return self._budgets.current(self._journal.state).room().now

    def _selector(self, snapshot: Snapshot, tier: Tier, money: Amount) -> Selector:
        state, model = self._journal.state, snapshot.plan.options.model
        ahead = self._connect(model).provider_ahead()
        rates = self._budgets.rates(model, tier, self._clock.now() + (ahead or 0))
        return Selector(snapshot, Holds(self._writer(snapshot, tier), rates, state.lessons.known), tier, money, ahead)

    def _writer(self, snapshot: Snapshot, tier: Tier, cap: int | None = None) -> RequestWriter:
        state, backlog = self._journal.state, self._journal.backlog
        return self.writers(snapshot).next(state.lessons, left=len(backlog), total=backlog.planned, tier=tier, cap=cap)

    def _account_fault(self) -> str | None:
        return next((batch.fatal for batch in self._journal.state.batches.values() if batch.fatal and batch.rows), None)

    def _require_room_later(self, hold: Amount) -> None:
        """Stop if the next request would not fit even once the open batches of other runs have been charged."""
        room = self._budgets.current(self._journal.state).room()
        if hold.pico > room.later.pico or hold.tokens > room.later.tokens:
            message = (
                f"{len(self._journal.backlog):,} rows are still unanswered, and the worst case of the next one does "
                f"not fit {room.figures}. Paid answers are kept. Raise the cap, or lower max_output_tokens, then clear "
                "the task that submits, or run again, to pay only for the rest."
            )
            self._stop(BudgetError(message))

    def _stop(self, error: BatchError) -> None:
        self._journal.change_run(stopped=str(error))
        raise error
