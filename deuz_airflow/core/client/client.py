"""Runs independent prompts for one model as a provider batch, and prices each reply.

Money stays reserved while a batch might exist, and a result reaches the caller only after it has been accounted for.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple, Self

import httpx

from deuz_airflow.core.billing.budget import Budget
from deuz_airflow.core.billing.prices import Prices
from deuz_airflow.core.billing.records import ZERO, Amount
from deuz_airflow.core.client.draft import Draft
from deuz_airflow.core.client.job_store import JobStore
from deuz_airflow.core.client.jobs import BatchIntent, BatchJob, BatchResult
from deuz_airflow.core.client.results import ResultMaker, Schemas, schemas_by_position
from deuz_airflow.core.clock import WALL_CLOCK, Clock
from deuz_airflow.core.errors import BatchError, BudgetError
from deuz_airflow.core.providers.capabilities import Capabilities
from deuz_airflow.core.providers.host import HOUR
from deuz_airflow.core.schemas.output import OutputSchema
from deuz_airflow.core.types.batches import BatchStatus, new_token
from deuz_airflow.core.types.replies import STRAY
from deuz_airflow.core.types.requests import BatchRequest, Content
from deuz_airflow.core.wire.gateway import Gateway
from deuz_airflow.core.wire.spool import Spool
from deuz_airflow.core.wire.staging import locate_beside
from deuz_airflow.core.wire.watch import Watched

log = logging.getLogger(__name__)

OnStatus = Callable[[BatchStatus], object]

# `find` looks for a batch near the time in its intent, and would miss one that was sent much later.
_SEND_WITHIN = timedelta(hours=1)


class _Asked(NamedTuple):
    """What a job's JSON does not hold, kept until its first full read."""

    schemas: list[OutputSchema | None] | None = None
    prompts: list[Content] | None = None


class BatchClient:
    """Submits, follows and reads batches for one model, such as `anthropic:claude-haiku-5-5`.

    The key and base URL default to the variables that the vendor's SDK reads. `store` records every accepted job.
    `hold_for` is how long a budget expects a batch to stay open: by default the provider's window and an hour.
    Bedrock and Vertex AI need a `staging_path` in your bucket, and take their region and the like in `cloud`.
    """

    def __init__(
        self,
        model: str,
        *,
        api_key: str | None = None,
        base_url: str | None = None,
        headers: Mapping[str, str] | None = None,
        cloud: Mapping[str, Any] | None = None,
        staging_path: Any = None,
        transport: httpx.BaseTransport | httpx.AsyncBaseTransport | None = None,
        capabilities: Capabilities | Mapping[str, Any] | None = None,
        prices: Prices | None = None,
        budget: Budget | None = None,
        store: JobStore | None = None,
        hold_for: timedelta | None = None,
        clock: Clock = WALL_CLOCK,
        token_source: Callable[[], str] = new_token,
    ) -> None:
        if hold_for is not None and not (isinstance(hold_for, timedelta) and hold_for > timedelta(0)):
            raise BatchError(f"hold_for can't be {hold_for!r}. Pass a positive timedelta, such as timedelta(hours=25).")
        self.model = model
        self.budget = budget
        self.store = store
        self._capabilities = capabilities
        self._clock = clock
        self._token_source = token_source
        account: dict[str, Any] = {"api_key": api_key, "base_url": base_url, "headers": headers, "cloud": cloud}
        locate, self._staging_root = locate_beside(staging_path), staging_path and str(staging_path).rstrip("/")
        self._gateway = Gateway(model, **account, transport=transport, prices=prices, clock=clock, locate=locate)
        self._hold_for = hold_for or timedelta(seconds=self._gateway.model.host.window_seconds + HOUR)
        self._unsent: dict[str, Spool] = {}
        self._asked: dict[str, _Asked] = {}
        self._logged: set[str] = set()

    def __repr__(self) -> str:
        return f"BatchClient({self.model!r})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Let go of connections and of batches that were prepared and not sent. Running batches go on."""
        while self._unsent:
            self._unsent.popitem()[1].close()
        self._asked.clear()
        self._gateway.close()

    def submit(self, requests: Iterable[BatchRequest], display_name: str | None = None) -> BatchJob:
        """`prepare`, then `send`."""
        return self.send(self.prepare(requests, display_name))

    def prepare(self, requests: Iterable[BatchRequest], display_name: str | None = None) -> BatchIntent:
        """Check and encode the requests. Nothing is sent or reserved yet."""
        model, budget, token = self._gateway.model, self.budget, self._token_source()
        self._gateway.check_batches(self._staging_root)
        draft = Draft(model, requests, self._capabilities)
        rates = self._gateway.rates("batch", self._clock.now())
        unpriced = budget.require_price(self.model, rates) if budget else None
        with ExitStack() as on_failure:
            spool = on_failure.enter_context(closing(Spool(self.model)))
            draft.write(token, spool, with_holds=budget is not None, rates=rates)
            intent = BatchIntent(
                token=token,
                model=self.model,
                provider=model.host.provider,
                protocol=model.host.protocol,
                key_id=self._gateway.key_id,
                display_name=display_name,
                request_ids=draft.ids,
                structured=draft.structured,
                with_nul=draft.with_nul,
                budget_scope=budget.scope_id if budget else None,
                shared_scopes=list(budget.scopes) if budget else [],
                hold_pico=draft.hold_pico,
                hold_tokens=draft.hold_tokens,
                warnings=draft.warnings + ([unpriced] if unpriced else []),
                prepared_at=self._now(),
            )
            on_failure.pop_all()
        self._unsent[token] = spool
        self._asked[token] = _Asked(draft.schemas, draft.contents)
        for warning in intent.warnings:
            if warning not in self._logged:
                self._logged.add(warning)
                log.warning("%s", warning)
        return intent

    def send(self, intent: BatchIntent) -> BatchJob:
        """Reserve the holds and make the paid call, once. If its outcome is unknown, the error carries the intent."""
        spool = self._unsent.pop(intent.token, None)
        if spool is None:
            raise BatchError(
                "An intent can be sent once, by the client that prepared it. Use find(intent) to learn whether this "
                "one became a batch, and submit the requests again if it did not."
            )
        sent_at = self._now()
        with closing(spool):
            try:
                if sent_at - intent.prepared_at > _SEND_WITHIN:
                    raise BatchError("This intent was prepared over an hour ago. Prepare the requests again.")
                self._reserve(intent, sent_at)
                upload_id = self._gateway.upload(spool, intent.token, self._staging_root)
            except BaseException as error:
                self._undo(intent, error)
                raise
            try:
                status = self._gateway.create(spool, intent.token, upload_id, intent.display_name)
            except BatchError as error:
                if error.kind == "outcome-unknown":
                    error.intent = intent
                    error.add_note("Pass this error's `intent` to BatchClient.find before you submit again.")
                else:
                    self._undo(intent, error)
                    self._unstage([upload_id])
                raise
        return self._record(self._job(intent, status, sent_at))

    def find(self, intent: BatchIntent) -> BatchJob | None:
        """Look for the batch of an intent whose reply was lost. None means not listed, and listings can lag."""
        self._check_reader(intent)
        search = self._gateway.find(intent.token, len(intent.request_ids), intent.prepared_at.timestamp())
        if search.found:
            job = self._job(intent, search.found, intent.prepared_at)
            self.adopt(job)
            return (None if self.store is None else self.store.get(job.id)) or self._record(job)
        if search.unreadable:
            doubt = "A batch of the same size may be this one, and its results can't be read"
            error = BatchError(f"{doubt}. {search.unreadable}", "outcome-unknown", retryable=True)
        elif search.undecided:
            doubt = (
                f"Open batches of the same size ({', '.join(search.undecided)}) can be told apart only once they end"
            )
            error = BatchError(f"{doubt}. Call find again later.", "outcome-unknown", retryable=True)
        elif intent.key_id != self._gateway.key_id:
            doubt = "The batch is not listed under this key, but it was sent with another"
            error = BatchError(f"{doubt}. Call find with the key that sent it.", "outcome-unknown")
        else:
            return None
        error.intent = intent
        raise error

    def abandon(self, intent: BatchIntent) -> None:
        """Free the holds of an intent that you are sure never became a batch."""
        self._check_reader(intent)
        self._asked.pop(intent.token, None)
        if (spool := self._unsent.pop(intent.token, None)) is not None:
            spool.close()
        if self.budget:
            self.budget.release(intent.token)

    def adopt(self, job: BatchJob) -> None:
        """Count the holds of a job from another process against this client's budget. `results` does so too."""
        self._check_reader(job)
        if self.budget and job.budget_scope:
            admitted_at, expires_at = job.submitted_at.timestamp(), job.hold_until.timestamp()
            self.budget.adopt(job.token, job.hold_pico, job.hold_tokens, admitted_at=admitted_at, expires_at=expires_at)
            self.budget.request_ids[job.token] = job.request_ids

    def pending(self) -> list[BatchJob]:
        """This model's recorded jobs that nobody has read to the end, oldest first."""
        if self.store is None:
            raise BatchError("This client records no jobs. Give it a store, such as store=SqlJobStore(url).")
        return [job for job in self.store.list(pending=True) if job.model == self.model]

    def status(self, job: BatchJob) -> BatchStatus:
        return self._gateway.status(self._id_of(job))

    async def astatus(self, job: BatchJob) -> BatchStatus:
        return await self._gateway.astatus(self._id_of(job))

    def wait(
        self, job: BatchJob, interval: float = 60, timeout: float | None = None, on_status: OnStatus | None = None
    ) -> BatchStatus:
        """Poll until the batch ends, riding out transient faults. A timeout leaves the batch running."""
        watched = self._gateway.watch([self._id_of(job)], **self._watching(interval, timeout, on_status))
        return _ended(job, watched, timeout)

    async def await_end(
        self, job: BatchJob, interval: float = 60, timeout: float | None = None, on_status: OnStatus | None = None
    ) -> BatchStatus:
        """The async twin of `wait`. Cancelling the task stops the polling and leaves the batch running."""
        watched = await self._gateway.awatch([self._id_of(job)], **self._watching(interval, timeout, on_status))
        return _ended(job, watched, timeout)

    def cancel(self, job: BatchJob) -> None:
        """Ask the provider to stop, unless the batch has ended. Wait and read as usual: finished answers are billed."""
        self._gateway.cancel(self._id_of(job))

    def results(self, job: BatchJob, schemas: Schemas | None = None, *, partial: bool = False) -> Iterator[BatchResult]:
        """Stream one result a request, in the provider's order. Reading again never charges again.

        If lines that the provider counts do not arrive, this raises. With `partial`, they are given as failed.
        """
        asked = self._asked.get(job.token, _Asked())
        maker = ResultMaker(job, asked.schemas if schemas is None else schemas_by_position(job, schemas), asked.prompts)
        self.adopt(job)
        status = self._gateway.status(job.id, retry=True)
        if not status.ended:
            raise BatchError(f"Batch {job.id} is still {status.state}. Call wait(job) first.", "not-ended")
        return self._read(job, status, maker, partial)

    def collect(self, job: BatchJob, schemas: Schemas | None = None, *, partial: bool = False) -> list[BatchResult]:
        """All results, in the order of the requests."""
        by_id = {result.id: result for result in self.results(job, schemas, partial=partial)}
        return [by_id[request_id] for request_id in job.request_ids]

    def _read(self, job: BatchJob, status: BatchStatus, maker: ResultMaker, partial: bool) -> Iterator[BatchResult]:
        budget = self.budget if job.budget_scope else None
        stray = ZERO
        count, sent_at = len(job.request_ids), job.submitted_at.timestamp()
        for replies in self._gateway.replies(status, job.token, count, priced_at=sent_at, partial=partial):
            if budget:
                budget.settle(job.token, replies)
            for reply in replies:
                if reply.position != STRAY:
                    yield maker.make(reply)
                elif reply.usage:
                    stray = stray.plus(Amount(reply.cost_pico or 0, reply.usage.total_tokens))
        if budget:
            budget.finish(job.token, stray=stray, reported_pico=status.reported_cost_pico)
        if self.store is not None and (recorded := self.store.get(job.id)) and not recorded.closed_at:
            self.store.put(recorded.model_copy(update={"closed_at": self._now()}))
        self._asked.pop(job.token, None)
        self._unstage(status.result_refs)

    def _unstage(self, folders: Iterable[str | None]) -> None:
        """Results stay, so that they can be read again."""
        if staging := self._gateway.staging:
            for folder in filter(None, folders):
                try:
                    staging.remove(folder, keep_results=True)
                except BatchError as error:
                    log.warning("The staged requests were not removed: %s", error)

    def _reserve(self, intent: BatchIntent, now: datetime) -> None:
        if self.budget:
            expires_at = (now + self._hold_for).timestamp()
            self.budget.reserve(intent.token, intent.hold_pico, intent.hold_tokens, expires_at=expires_at)
            self.budget.request_ids[intent.token] = intent.request_ids

    def _undo(self, intent: BatchIntent, cause: BaseException) -> None:
        """Free what a send that provably made no batch had reserved, without hiding why it failed."""
        self._asked.pop(intent.token, None)
        if self.budget is None or isinstance(cause, BudgetError):
            return
        try:
            self.budget.release(intent.token)
        except BatchError:
            if isinstance(cause, BatchError):
                cause.intent = intent
            cause.add_note("No batch was made, but its holds could not be freed. Call abandon(error.intent) later.")

    def _job(self, intent: BatchIntent, status: BatchStatus, sent_at: datetime) -> BatchJob:
        hold_until = sent_at + self._hold_for
        kept = {name: value for name, value in intent if name != "prepared_at"}
        expiry = datetime.fromtimestamp(status.expires_at, UTC) if status.expires_at else None
        return BatchJob(**kept, id=status.id, submitted_at=sent_at, expires_at=expiry, hold_until=hold_until)

    def _record(self, job: BatchJob) -> BatchJob:
        try:
            if self.store is not None:
                self.store.put(job)
        except Exception as cause:  # A user's own store may raise anything, and the job is paid for by now.
            error = BatchError(
                f"Batch {job.id} was accepted, but recording it failed. Keep this error's `job` and do not submit "
                f"again. {cause}",
                "store",
                retryable=False,
            )
            error.job = job
            raise error from cause
        return job

    def _id_of(self, job: BatchJob) -> str:
        self._check_model(job)
        return job.id

    def _check_model(self, batch: BatchJob | BatchIntent) -> None:
        if batch.model != self.model:
            raise BatchError(f"This batch is for {batch.model}, not {self.model}. Use BatchClient({batch.model!r}).")

    def _check_reader(self, batch: BatchJob | BatchIntent) -> None:
        """Refuse a reader that would see answers without charging the budget that holds money for them."""
        self._check_model(batch)
        budget = self.budget
        if batch.budget_scope and (budget is None or budget.scope_id != batch.budget_scope):
            mend = f"Give the client budget=Budget({batch.budget_scope!r})."
        elif batch.shared_scopes and (budget is None or budget.store is None):
            mend = f"Give that budget the store and the scopes {batch.shared_scopes} again."
        else:
            return
        raise BudgetError(f"Budget {batch.budget_scope!r} holds money for this batch. {mend}", "reservation-conflict")

    def _watching(self, interval: float, timeout: float | None, on_status: OnStatus | None) -> dict[str, Any]:
        if not interval > 0:
            raise BatchError(f"interval can't be {interval!r}. Pass the seconds between polls, above 0.")
        until = None if timeout is None else self._clock.now() + timeout
        report = (lambda statuses: on_status(statuses[0])) if on_status else None
        return {"interval": interval, "until": until, "on_status": report}

    def _now(self) -> datetime:
        return datetime.fromtimestamp(self._clock.now(), UTC)


def _ended(job: BatchJob, watched: Watched, timeout: float | None) -> BatchStatus:
    if watched.reason != "ended":
        raise BatchError(
            f"Batch {job.id} did not end within {timeout} seconds. It is still running and may be billed: wait "
            "again, or cancel it.",
            "timeout",
        )
    return watched.statuses[0]
