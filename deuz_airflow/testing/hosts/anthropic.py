"""Anthropic's Message Batches API and its direct calls."""

from functools import partial
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from ..backend import Backend
from ..batch import Batch
from ..host import DAY, Host, read_row
from ..records import ModelRequest, Result, Settings
from ..wire import Call, Rejection, Response, Strict, json_response, quoted, rfc3339, tool_input
from . import anthropic_requests
from .openai import listing

_ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    409: "conflict_error",
    413: "request_too_large",
    422: "invalid_request_error",
    429: "rate_limit_error",
    504: "timeout_error",
    529: "overloaded_error",
}
_STOP_REASONS = {"truncated": "max_tokens", "refused": "refusal", "filtered": "refusal"}


class Row(Strict):
    custom_id: Annotated[str, Meta(pattern=r"^[a-zA-Z0-9_-]{1,64}\Z")]
    params: msgspec.Raw


class Create(Strict):
    requests: Annotated[list[Row], Meta(min_length=1)]


def error_body(error: Rejection) -> dict[str, Any]:
    inner: dict[str, Any] = {"type": _ERROR_TYPES.get(error.status, "api_error"), "message": error.message}
    if error.status == 429 and error.code:
        inner["details"] = {"error_code": error.code}
    return {"type": "error", "error": inner, "request_id": None}


def message(request: ModelRequest, result: Result) -> dict[str, Any]:
    tokens, tool = result.tokens, request.settings.tool
    stop_reason = _STOP_REASONS.get(result.outcome, "tool_use" if tool else "end_turn")
    details = None
    if stop_reason == "refusal":
        category = result.answer.reason or "general_harms"
        details = {"type": "refusal", "category": category, "explanation": "This request was declined."}
    else:
        stop_reason = result.answer.reason or stop_reason
    content: list[dict[str, Any]] = []
    if tokens.reasoning:
        content.append({"type": "thinking", "thinking": "Let me think.", "signature": result.id})
    if result.text and tool:
        content.append({"type": "tool_use", "id": f"toolu_{result.id}", "name": tool, "input": tool_input(result.text)})
    elif result.text:
        content.append({"type": "text", "text": quoted(result.text)})
    usage = {
        "input_tokens": tokens.input - tokens.cached - tokens.written,
        "cache_creation_input_tokens": tokens.written,
        "cache_read_input_tokens": tokens.cached,
        "cache_creation": {
            "ephemeral_5m_input_tokens": tokens.written - tokens.written_long,
            "ephemeral_1h_input_tokens": tokens.written_long,
        },
        "output_tokens": tokens.output,
        "output_tokens_details": {"thinking_tokens": tokens.reasoning},
        "service_tier": request.tier,
        "inference_geo": "not_available",
    }
    return {
        "model": result.model,
        "id": f"msg_{result.id}",
        "type": "message",
        "role": "assistant",
        "content": content if result.answer.readable else {"said": quoted(result.text)},
        "stop_reason": stop_reason,
        "stop_sequence": None,
        "stop_details": details,
        **({"usage": usage} if result.answer.report_usage else {}),
    }


def _line(request: ModelRequest, result: Result, custom_id: str | None) -> dict[str, Any]:
    outcome: dict[str, Any]
    if result.outcome in ("expired", "cancelled"):
        outcome = {"type": "canceled" if result.outcome == "cancelled" else "expired"}
    elif result.error:
        outcome = {"type": "errored", "error": error_body(result.error)}
    else:
        outcome = {"type": "succeeded", "message": message(request, result)}
    return {"custom_id": custom_id, "result": outcome}


def check_version(call: Call) -> str:
    version = call.headers.get("anthropic-version")
    if version not in (anthropic_requests.OLD_VERSION, anthropic_requests.NEW_VERSION):
        raise Rejection(400, "anthropic-version: the header is required and must name a known version.")
    return version


def create(backend: Backend, host: Host, call: Call) -> Response:
    most_requests, most_bytes = backend.limits(host)
    if len(call.body) > most_bytes:
        raise Rejection(413, f"Request exceeds the maximum of {most_bytes} bytes.")
    rows = msgspec.json.decode(call.body, type=Create).requests
    if len(rows) > most_requests:
        raise Rejection(400, f"requests: a batch holds at most {most_requests} requests.")
    if len({row.custom_id for row in rows}) < len(rows):
        raise Rejection(400, "requests: each custom_id must be unique within a batch.")
    backend.check_credit(host)
    long_output = "output-300k" in call.headers.get("anthropic-beta", "")
    read, blank = partial(anthropic_requests.read, check_version(call), long_output), Settings("messages", "")
    requests = [read_row(read, row.params, blank, row.custom_id) for row in rows]
    batch = backend.new_batch(host, call.account, requests, {})
    backend.start(batch, "This request would exceed your limit of batch requests in the processing queue.")
    return json_response(_batch(backend, call, batch))


def _batch(backend: Backend, call: Call, batch: Batch) -> dict[str, Any]:
    # No progress shows before the end.
    counts = {"processing": batch.size, "succeeded": 0, "errored": 0, "canceled": 0, "expired": 0}
    if batch.ended and backend.switches.lying_counts:
        counts |= {"processing": 0, "succeeded": batch.size}
    elif batch.ended:
        found = batch.counts
        counts |= {"processing": 0, "succeeded": found["ok"], "errored": found["errored"]}
        counts |= {"canceled": found["cancelled"], "expired": found["expired"]}
    origin = backend.other_url if "results_url" in backend.switches.elsewhere else call.origin
    archived = batch.output.expires_at if batch.output and batch.output.expires_at <= backend.now() else None
    return {
        "id": batch.id,
        "type": "message_batch",
        "processing_status": "ended" if batch.ended else "canceling" if batch.state == "cancelling" else "in_progress",
        "request_counts": counts,
        "ended_at": rfc3339(batch.ended_at),
        "created_at": rfc3339(batch.created_at),
        "expires_at": rfc3339(batch.expires_at),
        "archived_at": rfc3339(archived),
        "cancel_initiated_at": rfc3339(batch.cancelled_at),
        "results_url": f"{origin}/v1/messages/batches/{batch.id}/results" if batch.ended else None,
    }


def status(backend: Backend, host: Host, call: Call, batch_id: str) -> Response:
    return json_response(_batch(backend, call, backend.batch(call, batch_id)))


def list_batches(backend: Backend, host: Host, call: Call) -> Response:
    step = -1 if "before_id" in call.query else 1
    cursor = call.query.get("before_id") or call.query.get("after_id")
    page, more = backend.page(backend.listing(call)[::step], cursor, call.number("limit", 20, 1000))
    return listing([_batch(backend, call, batch) for batch in page[::step]], more)


def results(backend: Backend, host: Host, call: Call, batch_id: str) -> Response:
    output = backend.batch(call, batch_id).output
    if output is None:
        raise Rejection(400, f"Message Batch {batch_id} has no results yet.")
    return backend.download(backend.file(call, output.id).content)


def cancel(backend: Backend, host: Host, call: Call, batch_id: str) -> Response:
    batch = backend.batch(call, batch_id)
    if batch.ended:
        raise Rejection(400, f"Batch {batch_id} cannot be canceled: it has already ended.")
    backend.cancel(batch)
    return json_response(_batch(backend, call, batch))


def delete(backend: Backend, host: Host, call: Call, batch_id: str) -> Response:
    batch = backend.batch(call, batch_id)
    if not batch.ended:
        raise Rejection(400, f"Batch {batch_id} cannot be deleted before it has ended.")
    batch.deleted = True
    return json_response({"id": batch_id, "message_batch_id": batch_id, "type": "message_batch_deleted"})


def direct(backend: Backend, host: Host, call: Call) -> Response:
    request = anthropic_requests.read(check_version(call), False, call.body)
    return json_response(message(request, backend.direct(host, request)))


def models(backend: Backend, host: Host, call: Call) -> Response:
    names = ("claude-haiku-5-5", "claude-opus-5-5")
    return listing([{"id": name, "type": "model", "display_name": name, "created_at": rfc3339(0)} for name in names])


ANTHROPIC = Host(
    name="anthropic",
    prefix="(?:/v1)?",
    routes=[
        ("POST", "/messages/batches", "create", create),
        ("GET", "/messages/batches", "list", list_batches),
        ("GET", "/messages/batches/([^/]+)", "status", status),
        ("GET", "/messages/batches/([^/]+)/results", "download", results),
        ("POST", "/messages/batches/([^/]+)/cancel", "cancel", cancel),
        ("DELETE", "/messages/batches/([^/]+)", "delete", delete),
        ("POST", "/messages", "direct", direct),
        ("GET", "/models", "models", models),
    ],
    key_headers=["x-api-key", "authorization"],
    line=_line,
    error_body=error_body,
    no_credit=(400, "Your credit balance is too low to access the Anthropic API. Please purchase credits.", None),
    max_requests=100_000,
    max_bytes=256_000_000,
    keep_seconds=29 * DAY,
    batch_id="msgbatch_{:.24}",
)
