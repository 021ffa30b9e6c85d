"""The state that all simulated providers share: files, batches and the queue."""

import itertools
import random
import threading
import zlib
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import msgspec

from deuz_airflow.core.clock import WALL_CLOCK

from .answering import Models
from .batch import Batch, State
from .buckets import Buckets
from .credentials import Credentials
from .host import Host
from .records import ANSWERED, Answer, File, ModelRequest, Outcome, Result
from .switches import Damage, DamageKind, Fault, Stall, Switches, take
from .wire import Call, Rejection, Response

_ID_STEP = 0x9E3779B97F4A7C15F39CC0605CEDC835


class Backend:
    """Callers hold `lock`, except around a direct call, so that a slow `answer` function lets those overlap."""

    def __init__(self, switches: Switches) -> None:
        self.switches = switches
        self.lock = threading.RLock()
        self.faults: list[Fault] = []
        self.batches: dict[str, Batch] = {}
        self.files: dict[str, File] = {}
        self.requests: list[ModelRequest] = []
        self.tickets: dict[str, Any] = {}
        """What each URL that needs no key stands for: an upload under way, or a download."""
        self.direct_usd = Decimal(0)
        self.other_url = "http://localhost:0"
        self.models = Models(switches)
        self.buckets = Buckets(switches)
        self.credentials = Credentials(switches, self.now)
        self._open: list[Batch] = []
        self._random = random.Random(switches.seed)
        self._ids = itertools.count(self._random.getrandbits(127), _ID_STEP)
        self._catching_up = False

    def now(self) -> float:
        return (self.switches.clock or WALL_CLOCK).now() + self.switches.clock_skew

    def new_id(self) -> str:
        return f"{next(self._ids) % 2**128:032x}"

    # Files

    def upload(self, call: Call, file_id: str, name: str, purpose: str, content: bytes, seconds: float) -> File:
        if self.switches.storage_bytes is not None:
            used = sum(file.size for file in self.uploads() if file.account == call.account)
            if used + len(content) > self.switches.storage_bytes:
                raise Rejection(400, "You have exceeded your file storage quota.", "storage_quota_exceeded")
        now, packed = self.now(), zlib.compress(content, 1)
        file = File(file_id, call.host, call.account, name, purpose, len(content), now, now + seconds, packed)
        self.files[file_id] = file
        return file

    def uploads(self) -> list[File]:
        return [file for file in self.files.values() if file.purpose != "batch_output" and self.now() < file.expires_at]

    def file(self, call: Call, file_id: str) -> File:
        file = self.files.get(file_id)
        if file is None or (file.host, file.account) != (call.host, call.account) or self.now() >= file.expires_at:
            raise Rejection(404, f"File {file_id} not found.")
        return file

    def download(self, content: bytes) -> Response:
        response = Response(content, headers={"content-type": "application/octet-stream"})
        if "redirect" not in self.switches.elsewhere:
            return response
        ticket = self.new_id()
        self.tickets[ticket] = content
        return Response(status=302, headers={"location": f"{self.other_url}/signed/{ticket}"})

    # Batches

    def limits(self, host: Host) -> tuple[int, int]:
        return self.switches.max_requests or host.max_requests, self.switches.max_bytes or host.max_bytes

    def input_lines(self, host: Host, uris: list[str]) -> list[bytes]:
        """From the user's bucket."""
        lines = [line for uri in uris for line in self.buckets.lines(uri)]
        most_requests, most_bytes = self.limits(host)
        if len(lines) > most_requests or sum(map(len, lines)) + len(lines) > most_bytes:
            raise Rejection(400, f"The input exceeds the maximum of {most_requests} records or {most_bytes} bytes.")
        return lines

    def new_batch(self, host: Host, account: str, requests: list[ModelRequest], details: dict[str, Any]) -> Batch:
        """A batch that no client can see until it is passed to `start` or `fail`."""
        model = requests[0].model if requests else ""
        digits = self.new_id()
        batch_id = host.batch_id.format(digits, number=10**18 + int(digits[:15], 16))
        batch = Batch(batch_id, host, account, model, len(requests), self.now(), requests, details)
        batch.queued_tokens = sum([request.prompt_tokens for request in requests])
        return batch

    def check_credit(self, host: Host) -> None:
        if self.switches.credit_rows == 0:
            raise Rejection(*host.no_credit)

    def exceeded_quota(self, batch: Batch) -> str | None:
        """Which of the queue's quotas has no room for the batch, if any."""
        owner = (batch.host.name, batch.account)
        queued = [batch, *(other for other in self._open if (other.host.name, other.account) == owner)]
        tokens = sum(each.queued_tokens for each in queued if each.model == batch.model)
        demands = (
            ("tokens", self.switches.queue_tokens, tokens),
            ("requests", self.switches.queue_requests, sum(each.size for each in queued)),
            ("batches", self.switches.queue_batches, len(queued)),
        )
        free = 1 - self.switches.queue_taken
        return next((name for name, quota, demand in demands if quota is not None and demand > quota * free), None)

    def start(self, batch: Batch, when_full: str | None = None) -> None:
        """`when_full` is the message of a host that answers 429 where the queue is full."""
        if when_full and self.exceeded_quota(batch):
            raise Rejection(429, when_full)
        for request in batch.requests:
            request.batch_id = batch.id
        if not batch.foreign:
            batch.stall = take(self.faults, Stall)
            if self.switches.keep_requests:
                self.requests += batch.requests
            elif upload := self.files.get(batch.details.get("input_file_id", "")):
                upload.packed = zlib.compress(b"")
        self._random.shuffle(batch.requests)
        self.batches[batch.id] = batch
        self._open.append(batch)

    def fail(self, batch: Batch, code: str, message: str, line: int | None = None) -> None:
        """Record a batch that failed validation. None of its rows run."""
        batch.set_error(code, message, line)
        batch.ended_at, batch.requests, batch.size = self.now(), [], 0
        self.batches[batch.id] = batch

    def batch(self, call: Call, batch_id: str) -> Batch:
        batch = self.batches.get(batch_id)
        if batch is None or not _visible(batch, call):
            raise Rejection(404, f"No batch found with id '{batch_id}'.")
        return batch

    def cancel(self, batch: Batch) -> None:
        if batch.cancelled_at is None and not batch.ended:
            batch.state, batch.cancelled_at = "cancelling", self.now()

    def visible(self, call: Call) -> list[Batch]:
        """Oldest first, also those that are not listed yet."""
        return [batch for batch in self.batches.values() if _visible(batch, call)]

    def listing(self, call: Call) -> list[Batch]:
        newest = self.now() - self.switches.listing_delay
        found = [batch for batch in self.visible(call) if batch.created_at <= newest]
        if self.switches.listing_order == "shuffled":
            return sorted(found, key=lambda batch: zlib.crc32(batch.id.encode()))
        return found[::-1] if self.switches.listing_order == "newest" else found

    def page(self, batches: list[Batch], after: str | None, limit: int) -> tuple[list[Batch], bool]:
        """One page of a listing, and whether there is more."""
        ids = [batch.id for batch in batches]
        if after and after not in ids:
            raise Rejection(400, f"The page cursor '{after}' is not valid.")
        first = ids.index(after) + 1 if after else 0
        last = first + min(limit, self.switches.page_size or limit)
        return batches[first:last], last < len(batches)

    def catch_up(self) -> None:
        """Advance every open batch to the clock's current time."""
        # An `answer` function may itself read the simulator's state, which calls this again.
        if self._catching_up:
            return
        self._catching_up = True
        try:
            now = self.now()
            for batch in list(self._open):
                rows, batch.state = batch.due(now, self.switches)
                for request in batch.requests[batch.done : rows]:
                    self._run_row(batch, request)
                if batch.state in ("completed", "cancelled", "expired", "failed"):
                    self.end(batch, batch.state)
        finally:
            self._catching_up = False

    def end(self, batch: Batch, state: State) -> None:
        batch.state, batch.ended_at = state, self.now()
        self._open.remove(batch)
        outcome: Outcome = "cancelled" if state == "cancelled" else "errored" if state == "failed" else "expired"
        if state == "failed":
            batch.set_error("server_error", "The batch failed.")
        gemini, listed = batch.host.name == "gemini", batch.host.lists_unfinished
        lost = state == "failed" or (gemini and state == "expired")
        lost |= gemini and state == "cancelled" and not self.switches.gemini_keeps_cancelled
        if lost:
            batch.cost_usd, batch.lines, batch.error_lines = Decimal(0), [], []
            batch.counts = dict.fromkeys(batch.counts, 0)
        for request in batch.requests[0 if lost else batch.done :]:
            request.outcome, request.text, request.billed, request.cost_usd = outcome, None, False, Decimal(0)
            batch.counts[outcome] += listed
            if listed and not (self.switches.omit_unfinished or (lost and batch.host.has_error_file)):
                result = Result(outcome, self.new_id(), 0, batch.model, error=Rejection(500, "The batch failed."))
                batch.write(request, result, None)
        if batch.host.result_files:
            self._deliver(batch, batch.host.result_files)
        else:
            batch.output = self._keep(batch, "output", batch.lines)
            batch.errors = self._keep(batch, "error", batch.error_lines)
        if not self.switches.keep_requests:
            batch.requests = []

    def _deliver(self, batch: Batch, result_files: Callable[[Batch], dict[str, bytes]]) -> None:
        try:
            if batch.done and batch.state != "failed" and not batch.foreign:
                self.buckets.write(result_files(batch))
        except OSError as error:
            batch.set_error("unwritable_output", f"The results could not be written: {error}")
        batch.lines = []

    def _keep(self, batch: Batch, kind: str, lines: list[bytes]) -> File | None:
        host = batch.host
        if not lines and (host.has_error_file or host.name == "gemini" or kind == "error"):
            return None
        content = b"\n".join([*lines, b""])
        lines.clear()
        file_id = f"file-{self.new_id()[:22]}"
        if host.name == "gemini":
            file_id = f"batch-{batch.id}"[: None if self.switches.gemini_long_names else 40]
        name, now, packed = f"{batch.id}_{kind}.jsonl", self.now(), zlib.compress(content, 1)
        expires_at = now + batch.details.get("keep_seconds", host.keep_seconds)
        file = File(file_id, host.name, batch.account, name, "batch_output", len(content), now, expires_at, packed)
        self.files[file_id] = file
        return file

    # Requests

    def direct(self, host: Host, request: ModelRequest) -> Result:
        return self._call(host, [request])[0]

    def embed(self, host: Host, requests: list[ModelRequest]) -> list[Result]:
        self.models.check_inputs(host, requests)
        return self._call(host, requests)

    def _call(self, host: Host, requests: list[ModelRequest]) -> list[Result]:
        """The requests of one direct call succeed or fail together."""
        now = self.now()
        results = [self.models.run(host, request, self.new_id(), now) for request in requests]
        failure = next(filter(None, (result.failure for result in results)), None)
        if failure:
            for request in requests:
                if request.billed:
                    self.models.take_back(request)
        with self.lock:
            self.direct_usd += sum(request.cost_usd for request in requests)
            if self.switches.keep_requests:
                self.requests += requests
        if failure:
            raise failure
        return results

    def _run_row(self, batch: Batch, request: ModelRequest) -> None:
        damage = self._damage(batch, request) if self.faults and not batch.foreign else None
        answer = Answer() if batch.foreign else None
        if damage == "status-zero":
            answer = Answer(outcome="errored", status_code=0)
        result = self.models.run(batch.host, request, self.new_id(), batch.created_at, answer)
        if damage == "two-messages":
            result.answer = msgspec.structs.replace(result.answer, draft=result.text[: len(result.text) // 2])
        batch.done += 1
        batch.counts["ok" if result.outcome in ANSWERED or damage == "status-zero" else result.outcome] += 1
        batch.input_tokens += result.tokens.input
        batch.output_tokens += result.tokens.output
        batch.cost_usd += request.cost_usd
        batch.write(request, result, damage)

    def _damage(self, batch: Batch, request: ModelRequest) -> DamageKind | None:
        def applies(fault: Damage) -> bool:
            if fault.prompt is not None:
                return fault.prompt in request.prompt
            # Sparing the first line where possible puts the damage between good ones.
            return batch.done > 0 or fault.times is None or fault.times >= batch.size

        fault = take(self.faults, Damage, applies)
        return fault.kind if fault else None


def _visible(batch: Batch, call: Call) -> bool:
    return (batch.host.name, batch.account) == (call.host, call.account) and not batch.deleted
