"""Takes one HTTP call through routing, the key check, its handler and whatever faults are due."""

import re
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from email.utils import formatdate
from functools import partial

import msgspec

from deuz_airflow.core.clock import WALL_CLOCK, Clock

from .backend import Backend
from .host import Host
from .hosts.anthropic import ANTHROPIC, check_version
from .hosts.bedrock import BEDROCK
from .hosts.gemini import GEMINI
from .hosts.groq import GROQ
from .hosts.mistral import MISTRAL
from .hosts.openai import AZURE, OPENAI
from .hosts.openrouter import OPENROUTER
from .hosts.token_services import TOKEN_SERVICES
from .hosts.vertex import VERTEX
from .switches import Cut, Dribble, Failure, Garble, take
from .wire import Call, Rejection, Response, json_response

HOSTS = {host.name: host for host in (GEMINI, AZURE, OPENROUTER, GROQ, MISTRAL, OPENAI, ANTHROPIC, BEDROCK, VERTEX)}

_WEB_PAGE = b"<html>\n<body>We will be back shortly.</body>\n</html>\n"
_LISTS = ("data", "operations", "invocationJobSummaries", "batchPredictionJobs")
_ROUTES = [
    (host, method, re.compile(host.prefix + path), operation, handler)
    for host in (*HOSTS.values(), TOKEN_SERVICES)
    for method, path, operation, handler in host.routes
]


class Router:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.switches = backend.switches
        self.calls: list[Call] = []

    @property
    def clock(self) -> Clock:
        return self.switches.clock or WALL_CLOCK

    def latency(self, call: Call) -> float:
        """How long the reply takes. The caller waits, since only it knows whether it may block."""
        return self.switches.latency.get(call.operation, 0) if call.operation else 0

    def handle(self, call: Call) -> Response:
        host, effect = self._route(call)
        call.host, call.at = host.name, self.backend.now()
        if self.switches.keep_requests or call.operation != "direct":
            self.calls.append(call)
        if self.switches.on_call:
            self.switches.on_call(call, "before")
        with self.backend.lock:
            failure = take(self.backend.faults, Failure, lambda fault: fault.operation == call.operation)
        response = Response()
        if failure is None or failure.after_effect:
            response = self._respond(host, call, effect)
        if failure:
            response = _failed(host, failure)
        elif response.status in (200, 202):
            response = self._garbled(host, call, self._edited(call, response))
            if call.operation == "download":
                response = self._cut(response)
        response = self._slowed(call, response)
        response.headers["date"] = formatdate(self.backend.now(), usegmt=True)
        call.status = None if response.drop else response.status
        if self.switches.on_call:
            self.switches.on_call(call, "after")
        if not self.switches.keep_requests:
            call.body = b""
        return response

    def _route(self, call: Call) -> tuple[Host, Callable[[], Response]]:
        if call.path.startswith("/signed/"):
            call.operation = "download"
            return OPENAI, partial(self._signed_download, call.path.removeprefix("/signed/"))
        for host, method, pattern, operation, handler in _ROUTES:
            if _meant_for_another(host, call):
                continue
            if method == call.method and (match := pattern.fullmatch(call.path)):
                call.operation = operation
                return host, partial(handler, self.backend, host, call, *match.groups())
        return OPENAI, partial(_error, OPENAI, Rejection(404, f"Invalid URL ({call.method} {call.path})."))

    def _respond(self, host: Host, call: Call, effect: Callable[[], Response]) -> Response:
        try:
            self._authenticate(host, call)
            # With batch_seconds=0, a batch stays open and queued until a call reads it, so that tests can fill the
            # queue. Without keep_requests it ends at the next call, to free its memory.
            looks = call.operation not in ("upload", "create", "direct", "token")
            if looks or self.switches.batch_seconds or not self.switches.keep_requests:
                with self.backend.lock:
                    self.backend.catch_up()
            with nullcontext() if call.operation == "direct" else self.backend.lock:
                return effect()
        except Rejection as rejection:
            return _error(host, rejection)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            return _error(host, Rejection(400, f"The request body is not valid: {error}"))

    def _authenticate(self, host: Host, call: Call) -> None:
        ticketed = call.path.startswith("/signed/") or (host is GEMINI and "upload_id" in call.query)
        if ticketed or host is TOKEN_SERVICES:
            return
        call.account = self.backend.credentials.account(host, call)
        if host is ANTHROPIC:
            check_version(call)

    def _signed_download(self, ticket: str) -> Response:
        content = self.backend.tickets.pop(ticket, None)
        return Response(content) if isinstance(content, bytes) else Response(status=404)

    def _edited(self, call: Call, response: Response) -> Response:
        edit = self.switches.edit_batch
        if edit is None or call.operation not in ("create", "status", "list") or "/files" in call.path:
            return response
        body = msgspec.json.decode(response.body)
        if call.operation == "list":
            body |= {name: list(map(edit, body[name])) for name in _LISTS if name in body}
        else:
            body = edit(body)
        return replace(response, body=msgspec.json.encode(body))

    def _garbled(self, host: Host, call: Call, response: Response) -> Response:
        with self.backend.lock:
            garble = take(self.backend.faults, Garble, lambda fault: fault.operation == call.operation)
        if garble is None:
            return response
        if garble.kind == "json-error":
            return json_response(host.error_body(Rejection(500, "Something went wrong on our side.")))
        return Response(_WEB_PAGE if garble.kind == "html" else b"", headers={"content-type": "text/html"})

    def _slowed(self, call: Call, response: Response) -> Response:
        with self.backend.lock:
            dribble = take(self.backend.faults, Dribble, lambda fault: fault.operation == call.operation)
        return replace(response, pace=dribble.pace, slow_headers=dribble.part == "headers") if dribble else response

    def _cut(self, response: Response) -> Response:
        with self.backend.lock:
            cut = take(self.backend.faults, Cut)
        if cut is None:
            return response
        body = response.body
        end = body.rfind(b"\n", 0, len(body) // 2 + 1) + 1
        if cut.where == "mid-line":
            end += len(body[end:].partition(b"\n")[0]) // 2
        if cut.content_length:
            return replace(response, break_at=end)
        return replace(response, body=body[:end], announce_length=False)


def _meant_for_another(host: Host, call: Call) -> bool:
    """Three vendors share paths such as /v1/models, and only the headers tell their clients apart."""
    if host is GEMINI:
        return call.path.startswith("/v1/") and "x-goog-api-key" not in call.headers
    return host is OPENAI and "anthropic-version" in call.headers


def _error(host: Host, rejection: Rejection) -> Response:
    headers = host.error_headers(rejection) if host.error_headers else None
    return json_response(host.error_body(rejection), rejection.status, headers)


def _failed(host: Host, failure: Failure) -> Response:
    response = _error(host, Rejection(failure.status, failure.message, failure.code))
    response.drop = failure.drop
    if failure.retry_after is not None:
        response.headers["retry-after"] = f"{failure.retry_after:g}"
    return response
