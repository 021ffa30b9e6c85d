"""All calls to one host about one model. The client and the table engine both go through it."""

import asyncio
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any, Self

import httpx

from deuz_airflow.core import errors
from deuz_airflow.core.billing.prices import Rates, Tier, rates_for
from deuz_airflow.core.clock import WALL_CLOCK, Clock
from deuz_airflow.core.errors import BatchError
from deuz_airflow.core.providers.base import FileBatchApi, StagingBatchApi
from deuz_airflow.core.providers.hosts import ModelRef, parse_model
from deuz_airflow.core.providers.registry import BATCH_APIS, PROTOCOLS
from deuz_airflow.core.types.batches import BatchStatus, Search
from deuz_airflow.core.types.replies import Reply
from deuz_airflow.core.wire.credentials import Credentials
from deuz_airflow.core.wire.direct import Asker
from deuz_airflow.core.wire.download import ResultReader
from deuz_airflow.core.wire.event_loop import places_at
from deuz_airflow.core.wire.http import ATTEMPTS, Http, may_have_arrived
from deuz_airflow.core.wire.search import Finder, SendingTime
from deuz_airflow.core.wire.spool import Spool
from deuz_airflow.core.wire.staging import Locate, Staging, plain_locate
from deuz_airflow.core.wire.status import UnreadableStatusError, read_status
from deuz_airflow.core.wire.sweep import Sweep, doing_without_listing
from deuz_airflow.core.wire.watch import Watch, Watched

_TIME_PATIENCE_SECONDS = 10
_TOKEN_SECONDS = 60
"""How long a host is trusted to remember an idempotency token. None says."""
_UPLOAD_NOT_READY = re.compile(
    r"file.*(not found|not exist|not in an active state|not (yet )?processed)|(not find|no such) file", re.IGNORECASE
)


class Gateway:
    """Cheap to build, thread-safe, and a context manager that closes its connections."""

    def __init__(
        self,
        model: str,
        *,
        api_key: str | None = None,
        base_url: str | None = None,
        headers: Mapping[str, str] | None = None,
        transport: httpx.BaseTransport | httpx.AsyncBaseTransport | None = None,
        prices: Any = None,
        clock: Clock = WALL_CLOCK,
        cloud: Mapping[str, Any] | None = None,
        locate: Locate = plain_locate,
    ) -> None:
        host = parse_model(model).host
        self._credentials = Credentials(host, api_key, base_url, headers, cloud)
        self.base_url = self._credentials.url
        self._http = Http(host.title, self._credentials, transport, clock)
        self._locate = locate
        self._speak(parse_model(model))
        self._prices = prices
        self._clock = clock
        self.direct_patience = math.inf
        """Seconds to wait for a direct call at most, where that is less than usual."""

    def _speak(self, model: ModelRef) -> None:
        self.model = model
        self._api = BATCH_APIS[model.host.batch_api](model, self._credentials.place)
        self._protocol = PROTOCOLS[model.host.protocol]
        self.staging = Staging(self._api, self._locate) if isinstance(self._api, StagingBatchApi) else None

    def speaking(self, *, embeds: bool) -> Self:
        """A twin on the same connections, for requests of that kind. Batches of either are followed alike."""
        twin = copy(self)
        twin._speak(parse_model(str(self.model), embeds))
        return twin

    def __repr__(self) -> str:
        return f"Gateway({str(self.model)!r}, base_url={self.base_url!r})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    @property
    def is_simulated(self) -> bool:
        """Whether the key is one that only our simulator takes."""
        return self._credentials.is_simulated

    @property
    def key_id(self) -> str:
        """A one-way fingerprint of the key and the account headers."""
        return self._credentials.key_id

    def check(self) -> None:
        """Make one free call that needs the key."""
        try:
            self._http.fetch(self._api.listing(1, None), partial(self._api.read_listing, None))
        except errors.NotFoundError:
            # A local server may answer direct calls and have no batch API.
            self._http.send(self._api.models())

    def provider_time(self, at: float | None = None) -> float | None:
        """The present, or our time `at`, by the provider's clock. It costs one free call if no reply has told it."""
        if self._http.provider_clock.now() is None:
            self._ask_the_time()
        return self._http.provider_clock.at(self._clock.now() if at is None else at)

    def provider_ahead(self) -> float | None:
        """By how many seconds the provider's clock is ahead of ours, give or take half a minute."""
        error = self._ask_the_time() if self._http.provider_clock.ahead is None else None
        # A batch is not worth sending with a rejected key. Hosts that take uploads have keys that may not list models.
        rejected = isinstance(error, errors.AuthenticationError) and error.status_code == 401
        if error and rejected and not isinstance(self._api, FileBatchApi):
            raise error
        return self._http.provider_clock.ahead

    def _ask_the_time(self) -> BatchError | None:
        try:
            with self._http.stream(replace(self._api.models(), patience=_TIME_PATIENCE_SECONDS)):
                return None
        except BatchError as error:
            return error

    def check_batches(self, staging_root: str | None) -> None:
        """Refuse settings under which no batch can be made."""
        if self.staging:
            self.staging.check(staging_root)
            self.staging.api.check()

    def upload(self, spool: Spool, token: str, staging_root: str | None = None) -> str | None:
        """Upload the requests, which is free. None where the host takes them in the create call."""
        api = self._api
        if self.staging:
            return self.staging.put(str(staging_root), token, spool.payload(), self._clock.now())
        if not isinstance(api, FileBatchApi):
            return None
        with _naming_other_routes():
            return self._http.retrying()(lambda: self._http.run(api.upload(spool.payload(), token)))

    def delete_upload(self, upload_id: str) -> None:
        """A file that is gone already is fine. Where it was staged, the batch's results go with it."""
        if self.staging:
            self.staging.remove(upload_id)
        if not isinstance(self._api, FileBatchApi):
            return
        try:
            self._http.retrying()(self._http.send, self._api.delete_upload(upload_id))
        except errors.ProviderError as error:
            # Gemini answers 403 for a file that it no longer has.
            if not isinstance(error, errors.NotFoundError) and "may not exist" not in error.provider_message:
                raise

    def create(
        self, spool: Spool, token: str, upload_id: str | None, name: str | None = None, until: float = math.inf
    ) -> BatchStatus:
        """The paid call. Any `BatchError` but one of kind `outcome-unknown` proves that no batch was made.

        A call that can't make a second batch is repeated, but no repeat starts after the time `until`.
        """
        upload_id = self.staging.uri(str(upload_id)) if self.staging else upload_id
        until = min(until, self._clock.now() + _TOKEN_SECONDS) if self._api.idempotent else until
        call = replace(self._api.create(spool.payload(), token, upload_id, name), starts_by=until)
        doubts: list[BatchError] = []

        def worth_repeating(error: BatchError) -> bool:
            if may_have_arrived(error):
                doubts.append(error)
                return self._api.idempotent
            if isinstance(error, errors.BadRequestError | errors.NotFoundError):
                return upload_id is not None and bool(_UPLOAD_NOT_READY.search(error.provider_message))
            return isinstance(error, errors.NetworkError)

        try:
            # On a connection of its own: one that the server has just dropped would leave the outcome in doubt.
            with _naming_other_routes(), self._http.apart() as http:
                retrying = http.retrying(worth_repeating, until=until)
                return self._redacted(retrying(http.fetch, call, self._api.read_status))
        except BatchError as error:
            if not doubts:
                raise
            raise BatchError(
                f"{error} The batch may or may not have been made, so look for it by its token {token} before sending "
                "it again.",
                "outcome-unknown",
            ) from error

    def find(
        self, token: str, count: int, sent_at: float, ignore: Collection[str] = (), ahead: float | None = None
    ) -> Search:
        """Look for the batch of a create call whose reply was lost. `ahead` is the sender's `provider_ahead`."""
        sent = SendingTime(sent_at, ahead, self._http.provider_clock)
        search = Finder(self._http, self._api, self._protocol).find(token, count, sent, ignore)
        return replace(search, found=search.found and self._redacted(search.found))

    def owns(self, batch_id: str, token: str) -> bool | None:
        """Whether the batch is the token's. None where that can't be told until it ends."""
        return Finder(self._http, self._api, self._protocol).owns(self.status(batch_id, retry=True), token)

    def sweep(self, batch_ids: Sequence[str]) -> Sweep:
        """What the listing shows of many batches. Of a few it is not asked."""
        sweep = Sweep(self._api, batch_ids)
        with doing_without_listing():
            for call in sweep.calls():
                self._http.fetch(call, sweep.read)
        return sweep

    async def _asweep(self, batch_ids: Sequence[str]) -> Sweep:
        sweep = Sweep(self._api, batch_ids)
        with doing_without_listing():
            for call in sweep.calls():
                await self._http.afetch(call, sweep.read)
        return sweep

    def status(self, batch_id: str, *, retry: bool = False) -> BatchStatus:
        """One call, or with `retry` a few where the fault is a transient one."""
        fetch = self._http.retrying(_may_pass).wraps(self._http.fetch) if retry else self._http.fetch
        return self._redacted(fetch(self._api.status(batch_id), partial(read_status, self._api, batch_id)))

    async def astatus(self, batch_id: str) -> BatchStatus:
        async with places_at(self.base_url):
            return await self._afetch_status(batch_id)

    async def _afetch_status(self, batch_id: str) -> BatchStatus:
        read = partial(read_status, self._api, batch_id)
        return self._redacted(await self._http.afetch(self._api.status(batch_id), read))

    def _redacted(self, batch: BatchStatus) -> BatchStatus:
        return replace(batch, error=self._credentials.redact(batch.error)) if batch.error else batch

    def cancel(self, batch_id: str) -> None:
        """Ask the provider to stop. A batch that has ended, or is being cancelled already, is left as it is."""

        def look_and_cancel() -> None:
            # Cancelling a finished batch is reported to destroy its results on Gemini.
            if self.status(batch_id).can_be_cancelled:
                self._http.send(self._api.cancel(batch_id))

        try:
            self._http.retrying(lambda error: error.retryable and not _refuses_cancel(error))(look_and_cancel)
        except errors.ProviderError as error:
            if not _refuses_cancel(error) or self.status(batch_id, retry=True).can_be_cancelled:
                raise

    def replies(
        self,
        status: BatchStatus,
        token: str,
        count: int,
        *,
        priced_at: float,
        partial: bool = False,
        attempts: int = ATTEMPTS,
        upload_id: str | None = None,
    ) -> Iterator[list[Reply]]:
        """Exactly one priced reply for each position, the missing ones last, and any strays, in blocks.

        Results that contradict the provider's counts raise `IncompleteResultsError`, unless `partial` accepts them.
        """
        # Unlike the host's name for a staging folder, ours says with which credentials to open it.
        status = replace(status, result_refs=(upload_id,)) if self.staging and upload_id else status
        reader = ResultReader(self._http, self._api, self._protocol, status, attempts, self.staging)
        for block in reader.replies(token, count, partial=partial):
            if status.served_by:
                for reply in block:
                    reply.served_by = reply.served_by or (status.served_by if reply.usage else None)
            self._redact(block)
            self.price(block, "batch", priced_at)
            yield block

    def ask(self, body: bytes, position: int) -> Reply:
        """One direct call. The reply is not priced, so that it can be saved before a user's `prices` can raise."""
        return self.ask_together([body], [1], position)[0]

    @property
    def asks_together(self) -> bool:
        return self._protocol.packing is not None

    def ask_together(self, bodies: Sequence[bytes], sizes: Sequence[int], first: int) -> list[Reply]:
        """`ask` for neighbouring requests, which share the call's tokens by their `sizes`."""
        replies = Asker(self._http, self._api, self._protocol, self.direct_patience).ask(bodies, sizes)
        for position, reply in enumerate(replies, first):
            reply.position = position
        self._redact(replies)
        return replies

    def rates(self, tier: Tier, at: float) -> Rates | None:
        regional = self._credentials.place.location != "global"
        return rates_for(str(self.model), tier, at, self._prices, regional=regional)

    def price(self, replies: list[Reply], tier: Tier, at: float) -> None:
        """Fill in each reply's cost, at the rates of the time `at`. Repeating this changes nothing."""
        rates = self.rates(tier, at)
        for reply in replies:
            if reply.reported_cost_pico is not None:
                reply.cost_pico, reply.billing = reply.reported_cost_pico, "charged"
            elif reply.billing == "released":
                reply.cost_pico = 0
            elif rates is not None and reply.usage is not None:
                reply.cost_pico = rates.cost_pico(reply.usage)

    def _redact(self, replies: list[Reply]) -> None:
        for reply in replies:
            if reply.error:
                reply.error = self._credentials.redact(reply.error)

    def watch(self, batch_ids: Sequence[str], **options: Any) -> Watched:
        """Poll until batches end or time is up, riding out transient faults. `options` are the fields of `Watch`."""
        watch = Watch(self._clock, batch_ids, **options)
        while True:
            with watch.round():
                for batch_id in watch.still_unseen(self.sweep(watch.open_ids())):
                    with watch.riding_out_faults():
                        watch.saw(batch_id, self.status(batch_id))
            if isinstance(outcome := watch.decide(), Watched):
                return outcome
            self._clock.sleep(outcome)

    async def awatch(self, batch_ids: Sequence[str], **options: Any) -> Watched:
        """`watch` for an event loop, which thousands of these can share."""
        watch = Watch(self._clock, batch_ids, **options)
        while True:
            with watch.round() as seconds, suppress(TimeoutError):
                # One place for the round, taken before any call is built, so that queuing for it holds next to nothing.
                async with asyncio.timeout(seconds), places_at(self.base_url):
                    for batch_id in watch.still_unseen(await self._asweep(watch.open_ids())):
                        with watch.riding_out_faults():
                            watch.saw(batch_id, await self._afetch_status(batch_id))
            if isinstance(outcome := watch.decide(), Watched):
                return outcome
            await self._clock.asleep(outcome)


@contextmanager
def _naming_other_routes() -> Iterator[None]:
    """Many compatible servers have no batch API, or none for Responses. Their errors don't say what to use."""
    try:
        yield
    except (errors.BadRequestError, errors.NotFoundError) as error:
        if "/v1/responses" in error.provider_message:
            error.args = (f"{error} If the server has no Responses batches, use the prefix openai-chat:.",)
        elif isinstance(error, errors.NotFoundError):
            error.args = (f'{error} If the server has no batch API, run the table with tier="standard".',)
        raise


def _may_pass(error: BatchError) -> bool:
    return error.retryable or isinstance(error, UnreadableStatusError)


def _refuses_cancel(error: BatchError) -> bool:
    """Providers answer 400 or 409 where there is nothing left to cancel."""
    return isinstance(error, errors.ProviderError) and error.status_code in (400, 409)
