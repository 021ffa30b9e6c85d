"""Records each event in a batch's life, and does what follows from it for the batch's hold, upload and files."""

import logging
from collections.abc import Iterable, Sequence

import numpy as np

from deuz_airflow.core.clock import Clock
from deuz_airflow.core.errors import BatchError, BudgetError
from deuz_airflow.core.money import dollars
from deuz_airflow.core.types.batches import BatchStatus
from deuz_airflow.core.types.replies import Reply
from deuz_airflow.table.answers.kind import AnswerKind
from deuz_airflow.table.answers.records import write_answers
from deuz_airflow.table.environment import Connect
from deuz_airflow.table.send.budgets import Budgets
from deuz_airflow.table.send.collector import Collector
from deuz_airflow.table.send.selection import Selection, Selector
from deuz_airflow.table.state import lifecycle
from deuz_airflow.table.state.experience import Experience
from deuz_airflow.table.state.holds import write_holds
from deuz_airflow.table.state.journal import Journal, OvertakenError
from deuz_airflow.table.state.packing import pack
from deuz_airflow.table.state.records import Batch, Origin, State
from deuz_airflow.table.terms.holds import frame_of

log = logging.getLogger(__name__)

_HOLD_MARGIN_SECONDS = 3600


class Tracker:
    def __init__(self, journal: Journal, budgets: Budgets, kind: AnswerKind, connect: Connect, clock: Clock) -> None:
        self._journal, self._folder = journal, journal.folder
        self._budgets, self._kind, self._connect, self._clock = budgets, kind, connect, clock

    @property
    def state(self) -> State:
        return self._journal.state

    def record_intent(
        self, token: str, selector: Selector, chosen: Selection, upload_id: str | None = None, streak: int = 0
    ) -> Batch | None:
        """Write the intent, then reserve its hold. None means that another run took the shared room first."""
        plan, index, tokens = selector.snapshot.plan, selector.snapshot.index, chosen.hold_tokens
        gateway, output_tokens = self._connect(plan.options.model), selector.writer.max_output_tokens
        likely = selector.writer.likely_input_tokens(index.text_bytes(np.array(chosen.rows)), len(chosen))
        batch = Batch(
            token,
            "intent",
            model=plan.options.model,
            tier=selector.tier,
            key_id=gateway.key_id,
            count=len(chosen),
            rows=pack(chosen.rows),
            max_output_tokens=output_tokens,
            estimated_tokens=sum(chosen.input_tokens),
            hold_pico=sum(chosen.hold_pico),
            hold_tokens=sum(tokens),
            sent_at=self._clock.now(),
            provider_ahead=selector.provider_ahead,
            upload_id=upload_id,
            queue_full_streak=streak,
            cuts=selector.cuts,
            tight=output_tokens < plan.max_output_tokens,
            embeds=plan.options.embed,
            seen=Experience(plan.job, frame_of(selector.writer), likely_tokens=likely),
        )
        write_holds(self._folder, batch, index.key.take(chosen.rows), chosen.hold_pico, tokens)
        budget = self._budgets.current(self.state)
        try:
            self._journal.put(batch)
        except OvertakenError:
            self._clean_up(batch)
            raise
        try:
            expires_at = batch.sent_at + gateway.model.host.window_seconds + _HOLD_MARGIN_SECONDS
            budget.reserve(token, chosen.hold_pico, tokens, expires_at=expires_at)
        except BatchError as error:
            self.void(batch)
            if isinstance(error, BudgetError):
                return None
            raise
        return batch

    def attach(self, batch: Batch, batch_id: str) -> None:
        """Record the provider's id for an intent."""
        if not self._journal.record(batch.token, lifecycle.Attached(batch_id)):
            now = self.state.batches.get(batch.token)
            if now and now.batch_id is None:
                log.warning("Batch %s came to exist after it was given up for lost. It is cancelled.", batch_id)
                self._connect(batch.model).cancel(batch_id)

    def rule_out(self, batch: Batch, foreign: list[str]) -> None:
        self._journal.record(batch.token, lifecycle.OthersRuledOut([*batch.foreign, *foreign]))

    def note(self, batch: Batch, event: lifecycle.Sought | lifecycle.ReadFailed | lifecycle.Abandoned) -> None:
        self._journal.record(batch.token, event)

    def mark_cancelled(self, batch: Batch) -> None:
        """If another worker has written meanwhile, this raises, since the batch may be wanted again."""
        if not batch.cancelled:
            self._journal.put(lifecycle.after(batch, lifecycle.CancelAsked()))

    def void(self, batch: Batch, why: lifecycle.NotMade | lifecycle.QueueRefused | None = None) -> None:
        """Record that nothing of a batch ran, which frees its rows and its hold."""
        if self._journal.record(batch.token, why or lifecycle.NotMade(self._clock.now())):
            # Released even if it was never reserved, so that a stalled worker cannot reserve it later.
            self._budgets.current(self.state).release(batch.token)
            self._clean_up(batch)

    def collect(
        self, batch: Batch, blocks: Iterable[list[Reply]], status: BatchStatus | None, uncounted: Sequence[int] = ()
    ) -> None:
        """Repeating this, or racing another worker, changes nothing. `uncounted` positions use up no attempt."""
        more_to_send = self.state.run.phase == "open" and bool(self._journal.backlog)
        collector = Collector(batch, self.state.run, self._folder, self._budgets, self._kind, self._clock, more_to_send)
        file = write_answers(self._folder, Origin.SENT, map(collector.take, blocks), self._clock.now(), [batch])
        outcome = collector.finish(status, uncounted)
        if self._journal.record(batch.token, outcome, file):
            self._clean_up(batch)
            counts = ", ".join(f"{count:,} {status}" for status, count in outcome.statuses.items()) or "nothing"
            spent = dollars(self.state.bill.usd)
            log.info("Collected %s: %s. Spent so far: %s.", batch.batch_id or "direct calls", counts, spent)
        elif file:
            self._folder.delete([file.name])

    def has_closed(self, batch: Batch) -> bool:
        """Whether another worker has done so meanwhile, and so has removed its staged results."""
        self._journal.refresh()
        return not (now := self.state.batches.get(batch.token)) or not now.in_flight

    def _clean_up(self, batch: Batch) -> None:
        self._folder.delete([batch.holds_file])
        if batch.upload_id:
            try:
                self._connect(batch.model).delete_upload(batch.upload_id)
            except BatchError as error:
                log.warning("The upload %s was not deleted, and is left for later: %s", batch.upload_id, error)
