"""The route by direct calls, a slice of rows at a time, under the same intent, hold and collection as a batch.

Replies are saved in numbered checkpoints, about once a second. Each says first how many calls may begin before the
next, so a hard kill loses no call that the books do not know of. An exception loses none that can still be saved.

Checkpoints are also a heartbeat: no call starts more than a minute after the last. A worker that finds them stale seals
them by taking the next number, which stops a stalled writer.
"""

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import tenacity

from deuz_airflow.core.clock import Clock
from deuz_airflow.core.errors import NetworkError, RateLimitError
from deuz_airflow.core.types.batches import new_token
from deuz_airflow.core.types.replies import Reply
from deuz_airflow.core.types.requests import Content
from deuz_airflow.table.environment import Connect
from deuz_airflow.table.send.calls import Calls, is_outage
from deuz_airflow.table.send.checkpoints import Checkpoints
from deuz_airflow.table.send.collector import lost_reply
from deuz_airflow.table.send.selection import Selection, Selector
from deuz_airflow.table.send.tracker import Tracker
from deuz_airflow.table.state.folder import StateFolder
from deuz_airflow.table.state.packing import Indices
from deuz_airflow.table.state.records import Batch

log = logging.getLogger(__name__)

_SILENCE_SECONDS = 60
"""How long a writer may save nothing before it is taken for dead."""
_HEARTBEAT_SECONDS = 10
_SAVE_SECONDS = 1
_SHORTEST_SAMPLE_SECONDS = 0.05
_TEXTS_IN_A_CALL, _TOKENS_IN_A_CALL = 100, 16_000
"""The least that any host takes of each, where it embeds several texts at once."""


@dataclass(frozen=True)
class DirectRoute:
    tracker: Tracker
    connect: Connect
    clock: Clock
    folder: StateFolder

    def send(self, rows: Indices, selector: Selector, attempts: np.ndarray) -> Selection:
        """Ask for as many of the rows as fit in memory and in the budget."""
        writer, chosen, bodies = selector.writer, Selection(), list[bytes]()

        def encode(_: int, contents: Sequence[Content], own: Sequence[str | None] | None) -> list[bytes]:
            return list(map(writer.body, contents, own or [None] * len(contents)))

        for encoded, piece in selector.select(rows, encode, writer.model.host.max_bytes):
            bodies += encoded
            chosen += piece
        if chosen and (batch := self.tracker.record_intent(new_token(), selector, chosen)):
            saved = Checkpoints(self.folder, batch, self.clock)
            gateway, sizes = self.connect(batch.model).speaking(embeds=batch.embeds), chosen.input_tokens

            def ask(start: int, stop: int) -> list[Reply]:
                return gateway.ask_together(bodies[start:stop], sizes[start:stop], start)

            # One text can fail a whole call, so a row has less company each time, and none on its last attempt.
            is_last = (attempts > 0) & (attempts + 1 >= self.tracker.state.options.max_attempts)
            most = np.select([is_last, attempts > 0], [1, _TEXTS_IN_A_CALL // 10], _TEXTS_IN_A_CALL).tolist()
            edges = _packed(sizes, most) if gateway.asks_together else range(len(bodies) + 1)
            calls = Calls(ask, edges, self.tracker.state.options.max_concurrency, self.clock)
            if self._make(calls, saved):
                self._collect(batch, saved)
                saved.delete(keep_seal=False)
            else:
                log.warning("Another worker has taken over these direct calls.")
            failures = [reply for reply in saved.replies if reply.transient and not reply.fatal]
            if failures and (is_outage(saved.replies) or len(failures) == len(chosen)):
                # The step pauses on either, so that attempts are not all spent within one bad second.
                raise (RateLimitError if failures[-1].throttled else NetworkError)(str(failures[-1].error))
        return chosen

    def _make(self, calls: Calls, saved: Checkpoints) -> bool:
        """Make the calls and seal their replies, whatever is raised. False if another worker sealed them first."""
        with ThreadPoolExecutor(calls.width) as pool:
            try:
                for _ in range(calls.width):
                    pool.submit(calls.work)
                self._keep_saving(calls, saved)
                calls.stop()
                is_ours = saved.save(calls.started, calls.replies, sealed=True)
            except BaseException:
                self._wind_down(calls, saved)
                raise
        if calls.errors:
            raise calls.errors[0]
        return is_ours

    def _keep_saving(self, calls: Calls, saved: Checkpoints) -> None:
        def is_due() -> bool:
            pause = _SAVE_SECONDS if len(calls.replies) > saved.reply_count else _HEARTBEAT_SECONDS
            return not 0 <= self.clock.now() - saved.last.at < pause

        while not calls.are_over:
            fresh, seconds = len(calls.replies) - saved.reply_count, self.clock.now() - saved.last.at
            bound = calls.next_bound(_enough_calls(fresh, seconds))
            if not saved.save(bound, calls.replies):
                return
            calls.allow(bound, saved.last.at + _SILENCE_SECONDS)
            calls.wait(is_due)

    def _wind_down(self, calls: Calls, saved: Checkpoints) -> None:
        """Wait for the calls in flight, which are paid for. Saving goes on, since a kill often follows a signal."""
        calls.stop()
        try:
            with suppress(OSError):
                self._keep_saving(calls, saved)
            calls.wait()
        finally:
            # Tried for some seconds, as it is the last chance of the replies that are not saved.
            retrying = tenacity.Retrying(
                retry=tenacity.retry_if_exception_type(OSError),
                wait=tenacity.wait_exponential(multiplier=0.5),
                stop=tenacity.stop_after_attempt(6),
                sleep=self.clock.sleep,
                reraise=True,
            )
            retrying(saved.save, calls.started, calls.replies, sealed=True)

    def recover(self, batch: Batch) -> None:
        """Collect a slice whose writer has stopped, or that was cancelled."""
        saved = Checkpoints(self.folder, batch, self.clock)
        saved.read_on()
        if not saved.last.sealed and (batch.cancelled or self._writers_now(batch) > saved.last.at + _SILENCE_SECONDS):
            saved.add(saved.last.started, [], sealed=True)
        if saved.last.sealed:
            self._collect(batch, saved)
            # The seal is what stops a writer that was only stalled.
            saved.delete(keep_seal=True)

    def _writers_now(self, batch: Batch) -> float:
        """The present by the clock that dated a slice's checkpoints, which may be far from ours."""
        if batch.provider_ahead is None or (ahead := self.connect(batch.model).provider_ahead()) is None:
            return self.clock.now()
        return self.clock.now() + ahead - batch.provider_ahead

    def _collect(self, batch: Batch, saved: Checkpoints) -> None:
        if not saved.last.started:
            self.tracker.void(batch)
            return
        gateway = self.connect(batch.model)
        gateway.price(saved.replies, "standard", batch.dated(gateway.provider_time()).received_at)
        arrived = {reply.position: reply for reply in saved.replies}
        lost = set(range(saved.last.started)) - arrived.keys()
        # In an outage, being turned away says nothing about a row, so it leaves no record and uses no attempt.
        outage = is_outage(saved.replies)
        replies = [each for each in arrived.values() if not (outage and each.transient and each.billing == "released")]
        uncounted = set(range(batch.count)) - {reply.position for reply in replies}
        replies += [lost_reply(position, "The worker stopped while this call was in flight.") for position in lost]
        replies += [Reply(position, "skipped", billing="released", transient=True) for position in uncounted - lost]
        self.tracker.collect(batch, [replies], None, list(uncounted))


def _packed(sizes: Sequence[int], most: Sequence[int]) -> list[int]:
    """Where each call's requests start, and where the last one's end. Each is in a call of at `most` so many."""
    edges, tokens = [0], 0
    for position, size in enumerate(sizes):
        if tokens and (
            position - edges[-1] >= min(most[edges[-1] : position + 1]) or tokens + size > _TOKENS_IN_A_CALL
        ):
            edges.append(position)
            tokens = 0
        tokens += size
    return [*edges, len(sizes)]


def _enough_calls(replies: int, seconds: float) -> int:
    """For twice the time to the next checkpoint at the recent pace, so that no call waits for a write."""
    return round(2 * _SAVE_SECONDS * replies / max(seconds, _SHORTEST_SAMPLE_SECONDS))
