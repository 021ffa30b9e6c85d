"""Serves the simulator on loopback from a background thread."""

import asyncio
import logging
import socket
import threading
from concurrent.futures import Future
from contextlib import suppress

import uvicorn
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from .router import Router
from .wire import Call, Pace, Response

log = logging.getLogger(__name__)

_CHUNK_BYTES = 1 << 20


class Server(uvicorn.Server):
    """Listens on two ports, so that a reply can point at another origin."""

    def __init__(self, router: Router, port: int) -> None:
        config = uvicorn.Config(
            self._serve_call,
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="error",
            proxy_headers=False,
            date_header=False,
            # An idle connection closed just as a client reuses it would be a fault that no test asked for.
            timeout_keep_alive=3600,
        )
        config.load()
        super().__init__(config)
        self._router = router
        self._sockets = [_listen(port), _listen(0)]
        self.url, self.other_url = (f"http://127.0.0.1:{each.getsockname()[1]}" for each in self._sockets)
        self._stopping = asyncio.Event()
        self._runner = asyncio.Runner(loop_factory=asyncio.SelectorEventLoop)
        self._loop = self._runner.get_loop()
        self._thread = threading.Thread(target=self._run, name="deuz-simulator", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._loop.call_soon_threadsafe(self._stopping.set)
        self._thread.join()

    def _run(self) -> None:
        with self._runner:
            self._runner.run(self.serve(self._sockets))

    # uvicorn's own main loop and shutdown poll every 0.1 s, which would delay every test twice.

    async def main_loop(self) -> None:
        await self._stopping.wait()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for server in self.servers:
            server.close()
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await asyncio.sleep(0)

    async def _serve_call(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(ClientDisconnect, asyncio.CancelledError):
            request = Request(scope, receive)
            origin = f"http://{request.url.netloc}"
            query, headers = dict(request.query_params), dict(request.headers)
            body, raw_path = await request.body(), scope["raw_path"].decode()
            call = Call(request.method, origin, scope["path"], query, headers, body, raw_path)
            # A thread of its own, since an `on_call` hook may block forever and a pool would wait for it when stopping.
            handled: Future[Response] = Future()
            handled.set_running_or_notify_cancel()
            threading.Thread(target=lambda: handled.set_result(self._handle(call)), daemon=True).start()
            response = await asyncio.wrap_future(handled)
            if seconds := self._router.latency(call):
                await self._router.clock.asleep(seconds)
            if not (response.drop or response.pace):
                await _send(response, send)
            if response.drop or response.pace or response.break_at is not None:
                # ASGI has no way to hang up or to send headers slowly, so this reaches for uvicorn's connection.
                for connection in list(self.server_state.connections):
                    if connection.transport.get_extra_info("peername") == scope["client"]:
                        if response.pace and not response.drop:
                            await self._dribble(response, response.pace, connection.transport)
                        connection.transport.close()
                await receive()

    async def _dribble(self, response: Response, pace: Pace, transport: asyncio.Transport) -> None:
        headers = "".join(f"{name}: {value}\r\n" for name, value in response.wire_headers.items())
        head = f"HTTP/1.1 {response.status} Slow\r\n{headers}connection: close\r\n\r\n".encode()
        at_once, slow = (b"", head) if response.slow_headers else (head, b"")
        transport.write(at_once)
        for piece in pace.pieces(slow + response.body[: response.break_at]):
            await self._router.clock.asleep(pace.seconds)
            if transport.is_closing():
                return
            transport.write(piece)

    def _handle(self, call: Call) -> Response:
        try:
            return self._router.handle(call)
        except BaseException:
            log.exception("Dropping the connection of %s %s.", call.method, call.path)
            return Response(drop=True)


def _listen(port: int) -> socket.socket:
    listener = socket.create_server(("127.0.0.1", port), backlog=4096)
    # Accepted sockets inherit this. Without it a reply's body waits 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


async def _send(response: Response, send: Send) -> None:
    headers = [(name.encode(), value.encode()) for name, value in response.wire_headers.items()]
    await send({"type": "http.response.start", "status": response.status, "headers": headers})
    body = response.body[: response.break_at]
    for start in range(0, len(body), _CHUNK_BYTES):
        await send({"type": "http.response.body", "body": body[start : start + _CHUNK_BYTES], "more_body": True})
    if response.break_at is None:
        await send({"type": "http.response.body"})
