"""The only module that touches the network: it sends `Call`s, repeats them, and turns failures into our errors."""

import asyncio
import math
import re
import ssl
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import cache
from typing import Any, TypeVar

import anyio
import httpx
import tenacity

from deuz_airflow.core import errors
from deuz_airflow.core.clock import Clock
from deuz_airflow.core.errors import BatchError
from deuz_airflow.core.providers.base import Call, Flow, Payload, Response
from deuz_airflow.core.providers.codec import UNREADABLE
from deuz_airflow.core.providers.outcomes import Fault, FilteredError, error_class, read_fault
from deuz_airflow.core.wire.credentials import Credentials
from deuz_airflow.core.wire.deadline import end_of_calls
from deuz_airflow.core.wire.event_loop import signing_in, start_in_turn
from deuz_airflow.core.wire.provider_clock import ProviderClock, parse_date
from deuz_airflow.core.wire.timed_call import TimedCall

T = TypeVar("T")

ATTEMPTS = 6
LONGEST_WAIT_SECONDS = 120
"""A longer `Retry-After` goes to the caller, who may be able to wait without holding a worker."""

_BACKOFF = tenacity.wait_random_exponential(multiplier=0.5, min=0.25, max=30)
_PATIENCE_SECONDS = 120
_LONG_PATIENCE_SECONDS = 900
"""For a call with a body. A reasoning model can think for minutes before the first byte of a direct answer."""
# Idle connections go before servers drop them, since a paid call on a dead one would count as "may have arrived".
_LIMITS = httpx.Limits(max_connections=None, max_keepalive_connections=None, keepalive_expiry=2)
_MOST_REDIRECTS = 5
_NEVER_LEFT = (httpx.ConnectError, httpx.ConnectTimeout, httpx.PoolTimeout, httpx.ProxyError, httpx.UnsupportedProtocol)
_SECONDS = re.compile(r"\d{1,9}(\.\d+)?")
_RETRY_DELAY = re.compile(r"'retryDelay': '([\d.]+)s'")

_ADVICE: dict[type[errors.ProviderError], str] = {
    errors.AuthenticationError: "Check the API key, and that it may use this model and the batch API.",
    errors.BadRequestError: "Mend what the message names, and check the base URL and the model's prefix.",
    FilteredError: "Change the prompt, or the settings of the provider's content filter.",
    errors.NotFoundError: "Check the base URL and the model, and that the key is of the account that made the batch.",
    errors.OutOfCreditError: "Add credit or raise the account's spend limit, then try again.",
    errors.RateLimitError: "Try again later.",
    errors.ServerError: "Try again later.",
}


class Http:
    """Sends calls with one set of credentials. Thread-safe, and free until first used."""

    def __init__(self, title: str, credentials: Credentials, transport: Any, clock: Clock) -> None:
        self._title = title
        self._credentials = credentials
        self._transport = transport
        self._clock = clock
        self.provider_clock = ProviderClock(clock)
        self._lock = threading.Lock()
        self._client: httpx.Client | None = None

    def close(self) -> None:
        """Drop idle connections. A caller's own transport is the caller's to close."""
        with self._lock:
            client, self._client = self._client, None
        if client is not None and self._transport is None:
            client.close()

    def apart(self) -> "closing[Http]":
        """A twin with connections of its own."""
        twin = Http(self._title, self._credentials, self._transport, self._clock)
        twin.provider_clock = self.provider_clock
        return closing(twin)

    def retrying(
        self,
        when: Callable[[BatchError], bool] = lambda error: error.retryable,
        *,
        until: float = math.inf,
        attempts: int = ATTEMPTS,
    ) -> tenacity.Retrying:
        until = min(until, end_of_calls())

        def is_worth_repeating(error: BaseException) -> bool:
            return isinstance(error, BatchError) and when(error) and (error.retry_after or 0) <= LONGEST_WAIT_SECONDS

        def pause(state: tenacity.RetryCallState) -> None:
            self._clock.sleep(max(0, min(state.upcoming_sleep, until - self._clock.now())))
            # Checked after the sleep, since a process may have been suspended for far longer than it asked.
            if self._clock.now() >= until and state.outcome:
                state.outcome.result()  # raises the last error

        return tenacity.Retrying(
            retry=tenacity.retry_if_exception(is_worth_repeating),
            wait=_wait,
            stop=tenacity.stop_after_attempt(attempts),
            before_sleep=pause,
            sleep=lambda _: None,
            reraise=True,
        )

    def send(self, call: Call) -> Response:
        """One attempt."""
        with self._translated(call), closing(self._open(call)) as response:
            return Response(response.read(), response.headers)

    def fetch(self, call: Call, read: Callable[[bytes], T]) -> T:
        """One attempt, with the answer read."""
        with self._translated(call):
            return read(self.send(call).content)

    def run(self, flow: Flow[T]) -> T:
        """One attempt at all of a flow's calls."""
        call = next(flow)
        try:
            while True:
                with self._translated(call):
                    call = flow.send(self.send(call))
        except StopIteration as end:
            result: T = end.value
            return result

    @contextmanager
    def stream(self, call: Call) -> Iterator[httpx.Response]:
        """One attempt, with the answer's body still to be read."""
        with self._translated(call), closing(self._open(call)) as response:
            yield response

    async def afetch(self, call: Call, read: Callable[[bytes], T]) -> T:
        """`fetch` for an event loop. It keeps no connection, so thousands of sleeping watchers hold no socket."""
        # In a task of its own, since httpx leaves bookkeeping on the calling task for as long as that lives.
        return await asyncio.create_task(self._afetch(call, read))

    async def _afetch(self, call: Call, read: Callable[[bytes], T]) -> T:
        client = await start_in_turn(self._new_async_client)
        try:
            with self._translated(call):
                current = call
                for hop in range(_MOST_REDIRECTS):
                    response = await self._timed(call, await self._arequest(current)).afetch(client)
                    if (following := self._follow_up(current, response, hop)) is None:
                        break
                    current = following
                if not response.is_success:
                    raise self._error(call, response)
                return read(response.content)
        finally:
            if self._transport is None:
                await client.aclose()

    async def _arequest(self, call: Call) -> httpx.Request:
        if self._credentials.sign_in is None:
            return self._request(call)
        return await signing_in(lambda: self._request(call))

    def _new_async_client(self) -> httpx.AsyncClient:
        """Runs in a thread: it loads certificates, proxy settings and modules."""
        _load_async_backend()
        return httpx.AsyncClient(transport=self._transport, verify=_tls_context())

    def _open(self, call: Call) -> httpx.Response:
        with self._lock:
            if self._client is None:
                self._client = httpx.Client(transport=self._transport, verify=_tls_context(), limits=_LIMITS)
            client = self._client
        current = call
        for hop in range(_MOST_REDIRECTS):
            request, asked_at = self._request(current), self._clock.now()
            if asked_at > call.starts_by:
                raise errors.NetworkError(self._about(call, "Signing in took too long. Try again."), sent=False)
            response = self._timed(call, request).open(client)
            if response.is_success:
                if self._is_home(request.url):
                    self.provider_clock.set(response.headers.get("date", ""), asked_at)
                return response
            with closing(response):
                response.read()
            if (following := self._follow_up(current, response, hop)) is None:
                break
            current = following
        raise self._error(call, response)

    def _timed(self, call: Call, request: httpx.Request) -> TimedCall:
        patience = _LONG_PATIENCE_SECONDS if call.content or call.files else _PATIENCE_SECONDS
        return TimedCall(request, self._clock, min(patience, call.patience))

    def _follow_up(self, call: Call, response: httpx.Response, hop: int) -> Call | None:
        """The call once more with new credentials, since a refused one did nothing, or else a GET's redirect.

        That is followed here because httpx would pass `x-api-key` on to another host.
        """
        if (sign_in := self._credentials.sign_in) and response.status_code == sign_in.refusal and not hop:
            sign_in.forget()
            return call
        if call.method != "GET" or response.next_request is None:
            return None
        return Call("GET", str(response.next_request.url), headers=call.headers)

    def _is_home(self, url: httpx.URL) -> bool:
        homes = map(httpx.URL, {self._credentials.url, self._credentials.place.direct_url})
        return any((url.scheme, url.host, url.port) == (home.scheme, home.host, home.port) for home in homes)

    def _request(self, call: Call) -> httpx.Request:
        url = httpx.URL(call.url)
        headers = {"user-agent": "deuz-airflow", "accept-encoding": "gzip"}
        if call.content is not None:
            headers["content-type"] = "application/json"
        if isinstance(call.content, Payload):
            headers["content-length"] = str(call.content.size)
        request = httpx.Request(
            call.method,
            url,
            params=call.params,
            headers=headers,
            content=call.content,
            data=call.form,
            files=call.files,
        )
        if self._is_home(url):
            request.headers.update(self._credentials.headers_for(request))
        request.headers.update(call.headers)
        return request

    @contextmanager
    def _translated(self, call: Call) -> Iterator[None]:
        # `from None` throughout: httpx's errors carry the request, and so the key.
        try:
            yield
        except (httpx.ReadTimeout, httpx.WriteTimeout):
            message = "The call timed out: it stood still, or crawled. Check the network, then try again."
            raise errors.CallTimeoutError(self._about(call, message)) from None
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            sent = not isinstance(error, (*_NEVER_LEFT, httpx.InvalidURL))
            what = "broke off" if sent else "could not connect"
            cause = f"{type(error).__name__}: {error}".removesuffix(": ")
            message = f"The call {what} ({cause}). Check the network and the base URL, then try again."
            raise errors.NetworkError(self._about(call, message), sent=sent) from None
        except UNREADABLE as error:
            message = f"The call got an answer that is not {self._title}'s ({error}). Check the base URL."
            raise errors.ServerError(self._about(call, message), status_code=200) from None

    def _error(self, call: Call, response: httpx.Response) -> errors.ProviderError:
        fault = read_fault(response.content)
        fault.type = fault.type or response.headers.get("x-amzn-errortype", "").partition(":")[0] or None
        kind = error_class(response.status_code, fault)
        said = self._credentials.redact(fault.text) or response.reason_phrase
        advice = _ADVICE[kind]
        if kind is errors.AuthenticationError and not self._credentials.has_key:
            advice = "No API key was sent. Give api_key, or in Airflow put the key in the connection's password."
        elif kind is errors.AuthenticationError and self._credentials.sign_in:
            advice = "Check that the cloud's credentials are current, and may use this model and the batch API."
        return kind(
            self._about(call, f"{self._title} answered {response.status_code}: {said.rstrip('.')}. {advice}"),
            status_code=response.status_code,
            provider_message=self._credentials.redact(fault.message or said),
            retry_after=self._asked_wait(response.headers, fault),
        )

    def _asked_wait(self, headers: httpx.Headers, fault: Fault) -> float | None:
        if _SECONDS.fullmatch(milliseconds := headers.get("retry-after-ms", "")):
            return float(milliseconds) / 1000
        in_body = _RETRY_DELAY.search(str(fault.details))
        asked = headers.get("retry-after", in_body[1] if in_body else "")
        if _SECONDS.fullmatch(asked):
            return float(asked)
        until, now = parse_date(asked), parse_date(headers.get("date", "")) or self._clock.now()
        return None if until is None else max(0.0, until - now)

    def _about(self, call: Call, message: str) -> str:
        """The URL comes last, since log views cut long lines, and without the query, which can grant access."""
        return self._credentials.redact(f"{message} ({call.method} {call.url.partition('?')[0]})")


def may_have_arrived(error: BatchError) -> bool:
    return isinstance(error, errors.ServerError) or (isinstance(error, errors.NetworkError) and error.sent)


def _wait(state: tenacity.RetryCallState) -> float:
    return max(_BACKOFF(state), getattr(state.outcome and state.outcome.exception(), "retry_after", None) or 0)


@cache
def _tls_context() -> ssl.SSLContext:
    """Loading the certificates takes 20 ms, so a process does it once."""
    return httpx.create_ssl_context()


@cache
def _load_async_backend() -> None:
    """httpx would import this on its first call, on the event loop."""
    anyio.run(anyio.sleep, 0)
