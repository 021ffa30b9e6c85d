"""The route through a provider's batch API: sending a batch, finding one whose reply was lost, and following it."""

import logging
import math
from contextlib import closing
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from deuz_airflow.core.clock import Clock
from deuz_airflow.core.errors import BatchError, IncompleteResultsError, NotFoundError, RateLimitError
from deuz_airflow.core.money import dollars, to_usd
from deuz_airflow.core.text import counted
from deuz_airflow.core.types.batches import BatchStatus, new_token
from deuz_airflow.core.wire.deadline import calls_end_by, end_of_calls
from deuz_airflow.core.wire.gateway import Gateway
from deuz_airflow.core.wire.http import ATTEMPTS
from deuz_airflow.core.wire.spool import Spool
from deuz_airflow.core.wire.status import UnreadableStatusError
from deuz_airflow.table.environment import Connect
from deuz_airflow.table.send.collector import lost_reply
from deuz_airflow.table.send.queue import Queue
from deuz_airflow.table.send.rereading import MOST_FAILED_READS
from deuz_airflow.table.send.selection import Selection, Selector
from deuz_airflow.table.send.tracker import Tracker
from deuz_airflow.table.state.lifecycle import NotMade, QueueRefused, ReadFailed, Sought
from deuz_airflow.table.state.packing import Indices
from deuz_airflow.table.state.records import Batch
from deuz_airflow.table.terms.balance import balanced

log = logging.getLogger(__name__)

_CALL_STARTS_WITHIN = 60
"""Seconds after an intent's time, past which its writer neither starts nor repeats the paid call."""
_GRACE_SECONDS = 15 * 60
"""How much longer a batch may be missing from the provider's listing before it is taken for never made."""
_LEAST_CREATE_SECONDS = 60
_QUICK_ATTEMPTS = 3


@dataclass(frozen=True)
class BatchRoute:
    tracker: Tracker
    connect: Connect
    clock: Clock
    url: str
    """Of the output, for messages."""

    def send(self, rows: Indices, selector: Selector, queue: Queue, backlog: int) -> Selection:
        """Send as many of the rows as fit: upload, then intent, then hold, then the paid call."""
        plan, in_flight, least = (
            selector.snapshot.plan,
            self.tracker.state.in_flight,
            selector.writer.can.least_batch_requests,
        )
        options, token, chosen = plan.options, new_token(), Selection()
        gateway = self.connect(options.model).speaking(embeds=options.embed)
        host, encode = gateway.model.host, partial(selector.writer.lines, token)
        with closing(Spool(options.model, embeds=options.embed)) as spool:
            max_bytes = host.max_bytes - spool.size
            for lines, piece in selector.select(rows, encode, max_bytes, queue.tokens, alone=not in_flight):
                spool.add(lines)
                chosen += piece
            if len(chosen) < least:
                return Selection(short_of=chosen.short_of, next_hold=chosen.next_hold, too_few=chosen.rows)
            # What is left must make a batch too, or it would go at full price.
            if (count := balanced(backlog, len(chosen), least)) == len(chosen):
                upload_id, streak = gateway.upload(spool, token, plan.staging), queue.full_streak + 1
                if batch := self.tracker.record_intent(token, selector, chosen, upload_id, streak):
                    self._create(batch, spool)
                return chosen
        return self.send(rows[:count], selector, queue, backlog)

    def _gateway(self, batch: Batch) -> Gateway:
        return self.connect(batch.model).speaking(embeds=batch.embeds)

    def _create(self, batch: Batch, spool: Spool) -> None:
        deadline, rows = batch.sent_at + _CALL_STARTS_WITHIN, counted(batch.count, "row")
        if self.clock.now() > deadline:
            self.tracker.void(batch)
            return
        # `fallback_at` waits for it: a batch whose reply is cut off may not be found, or cancelled, until it has ended.
        end = max(
            end_of_calls(), self.clock.now() + min(_LEAST_CREATE_SECONDS, self.tracker.state.options.wait_timeout)
        )
        try:
            with calls_end_by(lambda: end):
                status = self._gateway(batch).create(spool, batch.token, batch.upload_id, until=deadline)
        except RateLimitError as error:
            log.info("The provider's queue is full, so a batch of %s waits: %s", rows, error.provider_message)
            self.tracker.void(batch, NotMade(self.clock.now(), queue_full=True, retry_after=error.retry_after or 0))
        except BatchError as error:
            if error.kind != "outcome-unknown":
                self.tracker.void(batch)
                raise
            log.warning("No reply came to the call that creates a batch. It is looked for, not sent again.")
        else:
            self.tracker.attach(batch, status.id)
            log.info("Sent %s as batch %s, holding at most %s.", rows, status.id, dollars(to_usd(batch.hold_pico)))

    def look_for(self, batch: Batch) -> None:
        """Find out from the provider's listing whether an intent became a batch, if that can be told yet."""
        gateway, asked_at, rows = self.connect(batch.model), self.clock.now(), counted(batch.count, "row")
        known = {other.batch_id for other in self.tracker.state.batches.values() if other.batch_id}
        search = gateway.find(batch.token, batch.count, batch.sent_at, known | set(batch.foreign), batch.provider_ahead)
        if search.found:
            log.info("Found batch %s, whose creation was never confirmed.", search.found.id)
            self.tracker.attach(batch, search.found.id)
        elif gateway.key_id != batch.key_id:
            raise BatchError(
                f"A batch of {rows} may have been made under another API key, account or region, and is not listed "
                f"here. Nothing is sent again. Go back to the earlier one, or use `deuz resolve {self.url}`.",
                "stopped",
            )
        elif self._age(batch, asked_at) > _CALL_STARTS_WITHIN + _GRACE_SECONDS and not search.undecided:
            log.info("The provider never made the batch of %s, so it is sent again.", rows)
            self.tracker.void(batch)
        else:
            if search.foreign:
                self.tracker.rule_out(batch, search.foreign)
            if search.unreadable:
                self._read_later(batch, search.unreadable)

    def _age(self, batch: Batch, at: float) -> float:
        """The least time between an intent and our time `at`. It goes by the provider's clock, which all share."""
        now = self.connect(batch.model).provider_time(at)
        if now is None:
            return at - batch.sent_at
        if batch.provider_ahead is not None:
            return now - batch.received_at
        if batch.first_sought_at is not None:
            return now - batch.first_sought_at
        self.tracker.note(batch, Sought(now))
        return 0

    def follow(self, batch: Batch, *, cancel: bool) -> None:
        """Look at an open batch, and collect it if it has ended."""
        gateway, batch_id = self.connect(batch.model), str(batch.batch_id)
        try:
            status = gateway.status(batch_id, retry=True)
            if status.ended:
                self._close(batch.dated(status.created_at), status)
            elif cancel and status.can_be_cancelled:
                # Recorded first, so that its rows are not taken for cancelled by someone else.
                self.tracker.mark_cancelled(batch)
                log.info("Cancelling batch %s. What it has finished is kept.", batch_id)
                gateway.cancel(batch_id)
        except IncompleteResultsError as error:
            self._read_later(batch, error)
        except UnreadableStatusError as error:
            if batch.abandoned:
                give_up(self.tracker, batch)
                return
            advice = f"Nothing is sent again. To give the batch up, use `deuz resolve {self.url}`."
            raise BatchError(f"{error} {advice}", "stopped") from error
        except NotFoundError as error:
            if self.tracker.has_closed(batch):
                return
            if batch.abandoned:
                give_up(self.tracker, batch)
                return
            is_same = gateway.key_id == batch.key_id
            cause = "It may have been deleted" if is_same else "It was sent under another API key, account or region"
            raise BatchError(
                f"The provider does not know batch {batch_id} or its results ({error.provider_message}). {cause}. "
                f"Nothing is sent again. Use the key that sent it, or give it up with `deuz resolve {self.url}`.",
                "stopped",
            ) from error

    def _close(self, batch: Batch, status: BatchStatus) -> None:
        if status.queue_full and not _can_never_fit(batch, status):
            rows = counted(batch.count, "row")
            log.info("The provider's queue was full, so the batch of %s (%s) waits.", rows, status.id)
            self.tracker.void(batch, QueueRefused(self.clock.now(), status.provider_state, status.queue_limit))
            return
        # Once downloads are known to fail, the waiting is done between steps, where it holds no worker.
        attempts = _QUICK_ATTEMPTS if any(each.failed_reads for each in self.tracker.state.in_flight) else ATTEMPTS
        replies = self._gateway(batch).replies(
            status,
            batch.token,
            batch.count,
            priced_at=batch.received_at,
            partial=batch.abandoned,
            attempts=attempts,
            upload_id=batch.upload_id,
        )
        self.tracker.collect(batch, replies, status, range(batch.count) if batch.abandoned else ())

    def _read_later(self, batch: Batch, error: BatchError) -> None:
        # The count starts anew with a stop, so that a clear is as patient as the first try.
        failed_reads = (batch.failed_reads + 1) % MOST_FAILED_READS
        self.tracker.note(batch, ReadFailed(failed_reads, self.clock.now()))
        if not failed_reads:
            raise BatchError(
                f"{error} Nothing is sent again. Clear the task or run again to read them anew, which is free. If they "
                f"stay so, `deuz resolve {self.url} --abandon {batch.batch_id or batch.token}` lets the next run pay "
                "again for the rows that it can't read.",
                "stopped",
            ) from error
        log.warning("%s The run tries again by itself.", error)


def give_up(tracker: Tracker, batch: Batch) -> None:
    """Close a batch without any of its results. Its hold stays counted, since it may have been billed."""
    replies = [lost_reply(position, "The batch was abandoned.") for position in range(batch.count)]
    status = BatchStatus(id=batch.batch_id or batch.token, state="failed", provider_state="abandoned")
    # Its upload is left to expire, since no key that can delete it may be at hand.
    tracker.collect(replace(batch, upload_id=None), [replies], status, range(batch.count))


def _can_never_fit(batch: Batch, status: BatchStatus) -> bool:
    """A single row that we estimate above the whole quota fails once the queue has refused it three times."""
    is_too_large = batch.estimated_tokens > (status.queue_limit or math.inf)
    return batch.count == 1 and is_too_large and batch.queue_full_streak >= 3
