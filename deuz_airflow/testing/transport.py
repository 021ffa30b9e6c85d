"""The simulator as an httpx transport: no socket and no thread, and an `on_call` hook's error reaches the caller."""

from collections.abc import AsyncIterator, Iterator

import httpx

from deuz_airflow.core.clock import Clock

from .router import Router
from .wire import Call, Pace, Response


class Transport(httpx.BaseTransport, httpx.AsyncBaseTransport):
    def __init__(self, router: Router) -> None:
        self._router = router

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        call = _call(request, request.read())
        response = self._router.handle(call)
        if seconds := self._router.latency(call):
            self._router.clock.sleep(seconds)
        return _reply(request, response, self._router.clock)

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        call = _call(request, await request.aread())
        response = self._router.handle(call)
        if seconds := self._router.latency(call):
            await self._router.clock.asleep(seconds)
        return _reply(request, response, self._router.clock)


class _Body(httpx.SyncByteStream, httpx.AsyncByteStream):
    def __init__(self, response: Response, clock: Clock) -> None:
        self._response, self._clock = response, clock
        self._pace = response.pace or Pace(len(response.body) or 1, 0)

    def __iter__(self) -> Iterator[bytes]:
        for piece in self._pieces():
            if self._pace.seconds:
                self._clock.sleep(self._pace.seconds)
            yield piece

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for piece in self._pieces():
            if self._pace.seconds:
                await self._clock.asleep(self._pace.seconds)
            yield piece

    def _pieces(self) -> Iterator[bytes]:
        yield from self._pace.pieces(self._response.body[: self._response.break_at])
        if self._response.break_at is not None:
            raise httpx.RemoteProtocolError("peer closed connection without sending complete message body")


def _call(request: httpx.Request, body: bytes) -> Call:
    url = request.url
    origin = f"{url.scheme}://{url.netloc.decode()}"
    raw_path = url.raw_path.decode().partition("?")[0]
    return Call(request.method, origin, url.path, dict(url.params), dict(request.headers), body, raw_path)


def _reply(request: httpx.Request, response: Response, clock: Clock) -> httpx.Response:
    if response.drop:
        raise httpx.RemoteProtocolError("Server disconnected without sending a response.", request=request)
    return httpx.Response(response.status, headers=response.wire_headers, stream=_Body(response, clock))
