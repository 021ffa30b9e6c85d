"""One vocabulary for how a request ended and whether it can have been billed, whichever provider reports it."""

import re
from typing import Any, Literal

import msgspec

from deuz_airflow.core import errors
from deuz_airflow.core.providers.base import Wire
from deuz_airflow.core.providers.codec import UNREADABLE, decode
from deuz_airflow.core.types.batches import BatchStatus
from deuz_airflow.core.types.replies import STRAY, Reply, Status, Usage

NOTHING_RAN = frozenset({400, 401, 402, 403, 404, 413, 422, 429})
"""The HTTP statuses which prove that a request was turned away before any model saw it."""

NORMAL_STOPS = frozenset(
    {"stop", "STOP", "completed", "complete", "COMPLETE", "end_turn", "stop_sequence", "eos", "eos_token", "end"}
)
"""The finish reasons that mean a finished answer. Compatible servers pass on their engine's or their upstream's."""

NEVER_FITS = re.compile(r"request too large|is too large to process", re.IGNORECASE)
"""OpenAI says so with 429, of a request above the whole limit for a minute, and llama.cpp with 500."""

BATCH_FAILED = "The batch failed: "
"""Starts an error that all of a batch's requests get, and that may be about any of them."""

# Gemini words an ordinary rate limit as "check your plan and billing details", so "billing" alone proves nothing.
_NO_CREDIT = re.compile(
    r"credit[ _]balance|insufficient[ _](quota|credits)|billing_(error|hard_limit)|spend(ing)?[ _](limit|cap)"
    r"|usage_limit_exceeded|API usage limits|credits are depleted|out of credit"
    r"|INVALID_PAYMENT_INSTRUMENT|requires billing to be enabled",
    re.IGNORECASE,
)
_BAD_KEY = re.compile(r"API key not valid|API_KEY_INVALID|API key expired")
_FILTER_CODES = ("content_filter", "content_policy_violation", "ResponsibleAIPolicyViolation")
# Azure's words, OpenAI's and OpenRouter's. A gateway passes them on without the code.
_FILTERED = re.compile(
    r"triggering Azure OpenAI.{1,2}s content management policy|flagged as potentially violating our usage policy"
    r"|requires moderation.*was flagged"
)
_QUEUE_FULL = re.compile(r"Enqueued \w+ limit reached", re.IGNORECASE)
_QUEUE_LIMIT = re.compile(r"limit\D{0,20}?(\d[\d,]*) (?:enqueued )?tokens|Limit: (\d[\d,]*)", re.IGNORECASE)
# A server that passes requests on with OpenAI's SDK may keep the upstream status only in the SDK's message.
_RELAYED_STATUS = re.compile(r"Error code: (\d{3}) - ")
_STATUS_BY_TYPE = {
    "invalid_request_error": 400,
    "invalid_request": 400,
    "invalid_prompt": 400,
    "authentication_error": 401,
    "billing_error": 402,
    "permission_error": 403,
    "not_found_error": 404,
    "request_too_large": 413,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "ValidationException": 400,
    "AccessDeniedException": 403,
    "ThrottlingException": 429,
}
_LONGEST_MESSAGE = 2000


class FilteredError(errors.BadRequestError):
    """A content filter turned the prompt away before any model saw it."""


class Fault(Wire):
    """An error object. The providers agree on `message` and on little else."""

    said: "str | Fault | None" = msgspec.field(default=None, name="message")
    """Azure's batches put a whole error body here."""
    type: str | None = None
    code: str | int | None = None
    details: Any = None
    error: "Fault | str | None" = None
    """The same again, one level down, as in an HTTP error's body."""

    @property
    def message(self) -> str | None:
        return self.said.inner.message if isinstance(self.said, Fault) else self.said

    @property
    def inner(self) -> "Fault":
        below = self.said if isinstance(self.said, Fault) else self.error
        return Fault(below) if isinstance(below, str) else below.inner if below else self

    @property
    def text(self) -> str:
        name = self.code if isinstance(self.code, str) and self.code else self.type
        return ": ".join(filter(None, (name, self.message)))[:_LONGEST_MESSAGE]

    @property
    def implied_status(self) -> int:
        """The HTTP status that the error stands for where it came without one, or 0."""
        if isinstance(self.code, int):
            return self.code
        if relayed := _RELAYED_STATUS.match(self.message or ""):
            return int(relayed[1])
        return _STATUS_BY_TYPE.get(self.code or "") or _STATUS_BY_TYPE.get(self.type or "", 0)

    @property
    def out_of_credit(self) -> bool:
        return bool(_NO_CREDIT.search(f"{self.type} {self.code} {self.message} {self.details}"))

    @property
    def filtered(self) -> bool:
        return self.code in _FILTER_CODES or bool(_FILTERED.search(self.message or ""))

    @property
    def queue_full(self) -> bool:
        is_named = self.code == "token_limit_exceeded" or self.type == "ServiceQuotaExceededException"
        return is_named or bool(_QUEUE_FULL.search(self.message or ""))

    @property
    def queue_limit(self) -> int | None:
        """In tokens. A limit on the number of requests tells nothing about those."""
        message = self.message or ""
        named = _QUEUE_LIMIT.search(message) if self.queue_full and "enqueued request" not in message.lower() else None
        return int((named[1] or named[2]).replace(",", "")) if named else None


_FAULT = msgspec.json.Decoder(Fault)


def read_fault(content: bytes) -> Fault:
    """The error in a failed call's body. A proxy may have answered in HTML, which is then the message."""
    try:
        fault = decode(_FAULT, content).inner
    except UNREADABLE:
        fault = Fault()
    return fault if fault.text else Fault(" ".join(content[:_LONGEST_MESSAGE].decode(errors="replace").split()))


def error_class(status_code: int, fault: Fault) -> type[errors.ProviderError]:
    if status_code == 402 or fault.out_of_credit:
        return errors.OutOfCreditError
    if status_code == 429 or fault.queue_full:
        return errors.RateLimitError
    if status_code in (0, 400, 403) and fault.filtered:
        return FilteredError
    # OpenRouter answers 403 to one flagged prompt, which says nothing about the key.
    if status_code == 401 or (status_code == 403 and "flagged" not in fault.text) or _BAD_KEY.search(fault.text):
        return errors.AuthenticationError
    if status_code in (404, 410):
        return errors.NotFoundError
    is_our_fault = 300 <= status_code < 500 and status_code not in (408, 409, 499)
    return errors.BadRequestError if is_our_fault else errors.ServerError


def answered(
    status: Status, text: str | None, reason: str | None, usage: Usage | None, detail: str | None = None
) -> Reply:
    """A request that the model ran. `detail` is the provider's explanation of a refusal."""
    billing: Literal["charged", "unknown"] = "unknown" if usage is None else "charged"
    if status == "succeeded":
        return Reply(STRAY, status, text or "", reason, usage, None, billing)
    if status == "truncated":
        error = f"The answer was cut off ({reason}). Raise max_output_tokens or lower the effort."
    elif status == "refused":
        error = f"The model refused ({reason})" + (f": {detail}" if detail else ".")
    else:
        error = f"The model did not finish its answer ({reason or 'no stop reason'})."
    return Reply(STRAY, status, text, reason, usage, error, billing)


def errored(status_code: int, fault: Fault, *, usage: Usage | None = None, free: bool = False) -> Reply:
    """A request that got an error and no answer. `free` is for a provider that never bills those."""
    kind = error_class(status_code, fault)
    if kind is FilteredError:
        return filtered(fault.message, usage)
    fatal = kind is errors.OutOfCreditError or status_code == 401
    never_fits = bool(NEVER_FITS.search(fault.message or ""))
    released = free or fatal or never_fits or status_code in NOTHING_RAN
    return Reply(
        STRAY,
        "errored",
        usage=usage,
        error=fault.text or f"The provider gave status {status_code} and no reason.",
        billing="charged" if usage else "released" if released else "unknown",
        transient=(kind.transient and not never_fits) or fatal,
        fatal=fatal,
    )


def filtered(message: str | None, usage: Usage | None = None) -> Reply:
    error = f"The provider refused the prompt: {message or 'its content filter gave no reason.'}"
    return Reply(STRAY, "refused", None, "content_filter", usage, error, "charged" if usage else "released")


def not_run(status: Literal["cancelled", "expired"]) -> Reply:
    how = "was cancelled" if status == "cancelled" else "expired"
    return Reply(STRAY, status, error=f"The batch {how} before this request ran.", billing="released", transient=True)


def dropped(reply: Reply) -> Reply:
    """A request that the provider cancelled by itself. Nobody wanted it stopped, so it is an error like any other."""
    error = "The provider cancelled this request, in a batch that was not cancelled."
    return msgspec.structs.replace(reply, status="errored", error=error)


def discarded(batch: BatchStatus) -> Reply:
    """A request of a stopped batch whose answers were thrown away. Nothing tells which requests had run."""
    ending = "was cancelled" if batch.state == "cancelled" else batch.state
    loss = f"the provider returned none of the answers it had finished ({batch.counts.succeeded:,})"
    error = f"The batch {ending}, and {loss}. {batch.error or ''}".rstrip()
    return msgspec.structs.replace(missing(batch), error=error, billing="unknown")


def unreadable(reason: object, usage: Usage | None = None) -> Reply:
    """A reply in a form that we don't know. Not `transient`: a second one would cost as much and read no better.

    With usage it is a paid answer, and so `invalid`, which later runs don't buy again either.
    """
    error = f"The provider's reply could not be read: {reason}"
    if usage is None:
        return Reply(STRAY, "errored", error=error, billing="unknown")
    return Reply(STRAY, "invalid", usage=usage, error=error)


def missing(batch: BatchStatus) -> Reply:
    """A request that has no line in the results of an ended batch."""
    if batch.state in ("cancelled", "expired"):
        return not_run(batch.state)
    if batch.state == "failed":
        error = f"{BATCH_FAILED}{batch.error or 'the provider gave no reason.'}"
        return Reply(STRAY, "errored", error=error, billing="released", transient=True, fatal=batch.out_of_credit)
    error = "The batch's results hold no readable line for this request."
    return Reply(STRAY, "errored", error=error, billing="unknown", transient=True)
