"""Finds the batch of a create call whose reply was lost: by its label, or else by its time, size and result ids."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial

from deuz_airflow.core import errors
from deuz_airflow.core.providers.base import BatchApi, Protocol
from deuz_airflow.core.providers.host import HOUR
from deuz_airflow.core.providers.listing import OddBatch
from deuz_airflow.core.types.batches import BatchStatus, Search
from deuz_airflow.core.wire.download import ResultReader
from deuz_airflow.core.wire.http import Http
from deuz_airflow.core.wire.provider_clock import ProviderClock
from deuz_airflow.core.wire.sweep import LISTING_PAGE

# An ended batch is cheap to check, so its margin is wide. An open look-alike has to be waited for.
_WIDE_MARGIN_SECONDS = 24 * HOUR
_OPEN_MARGIN_SECONDS = 2 * HOUR


@dataclass(frozen=True)
class SendingTime:
    sent_at: float
    """By the sender's clock. It counts in any case, since a `Date` can be a proxy's and wrong."""
    ahead: float | None
    """How far the provider's clock was ahead of the sender's, if that was known."""
    provider_clock: ProviderClock

    @property
    def earliest(self) -> float:
        if self.ahead is not None:
            return min(self.sent_at, self.sent_at + self.ahead) - _WIDE_MARGIN_SECONDS
        # The sender's clock may have been this process's, or another that ran ahead.
        guesses = (self.sent_at, self.provider_clock.at(self.sent_at), self.provider_clock.now())
        return min(guess for guess in guesses if guess is not None) - _WIDE_MARGIN_SECONDS

    def fits(self, batch: BatchStatus, count: int) -> bool:
        # One that is still being validated may not have counted yet.
        if batch.counts.total not in (count, 0):
            return False
        if batch.created_at is None or self.ahead is None:
            return batch.created_at is None or batch.created_at >= self.earliest
        margin = _WIDE_MARGIN_SECONDS if batch.ended else _OPEN_MARGIN_SECONDS
        return any(abs(batch.created_at - time) <= margin for time in (self.sent_at, self.sent_at + self.ahead))


@dataclass(frozen=True)
class Finder:
    http: Http
    api: BatchApi
    protocol: Protocol

    def find(self, token: str, count: int, sent: SendingTime, ignore: Collection[str]) -> Search:
        search = Search()
        for batch in self._listed(sent):
            if batch.id in ignore:
                continue
            if isinstance(batch, OddBatch):
                if batch.id and batch.has(token):
                    return Search(batch.sketch(), foreign=search.foreign)
                if self._may_be_ours(batch, token, sent):
                    search = replace(search, unreadable=_doubt(batch))
                    search.undecided.append(batch.sketch().id)
                continue
            if not (self.api.labelled or sent.fits(batch, count)):
                continue
            try:
                owned = self.owns(batch, token)
            except (errors.IncompleteResultsError, errors.NotFoundError) as error:
                owned, search = None, replace(search, unreadable=error)
            if owned:
                return Search(batch, foreign=search.foreign)
            if not self.api.labelled:
                (search.undecided if owned is None else search.foreign).append(batch.id)
        return search

    def owns(self, batch: BatchStatus, token: str) -> bool | None:
        """None where that can't be told until the batch ends."""
        if self.api.labelled:
            return f"-{batch.label}".endswith(f"-{token}")
        return ResultReader(self.http, self.api, self.protocol, batch).has_token(token) if batch.ended else None

    def _may_be_ours(self, batch: OddBatch, token: str, sent: SendingTime) -> bool:
        is_labelled = self.api.labelled and batch.shows_label
        return batch.has(token) or (not is_labelled and sent.fits(batch.sketch(), 0))

    def _listed(self, sent: SendingTime) -> Iterator[BatchStatus | OddBatch]:
        """The account's batches. Not every provider promises an order, so we stop early only on seeing one."""
        cursors: list[str | None] = [None]
        times: list[float] = []
        while True:
            call, read = self.api.listing(LISTING_PAGE, cursors[-1]), partial(self.api.read_listing, cursors[-1])
            batches, odd, cursor = self.http.retrying()(self.http.fetch, call, read)
            yield from batches
            yield from odd
            times += [batch.created_at for batch in batches if batch.created_at is not None]
            newest_first = len(set(times)) >= LISTING_PAGE // 2 and times == sorted(times, reverse=True)
            if cursor in cursors or (newest_first and times[-1] < sent.earliest):
                return
            cursors.append(cursor)


def _doubt(batch: OddBatch) -> errors.BatchError:
    message = f"A batch in the provider's listing can't be read ({batch.fault}), and may be the one that is looked for."
    return errors.BatchError(message, "provider")
