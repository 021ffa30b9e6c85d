"""Mistral's jobs. Its error lines, full queue and results of a stopped job are undocumented, so those are guesses."""

from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from ..backend import Backend
from ..batch import Batch
from ..host import DAY, Host
from ..records import ModelRequest, Result
from ..wire import Call, Rejection, Response, Strict, decode_fields, json_response
from . import openai, openai_replies

_STATUSES = {
    "validating": "QUEUED",
    "cancelling": "CANCELLATION_REQUESTED",
    "completed": "SUCCESS",
    "failed": "FAILED",
    "expired": "TIMEOUT_EXCEEDED",
    "cancelled": "CANCELLED",
}


class Create(Strict):
    input_files: Annotated[list[str], Meta(min_length=1)]
    endpoint: Literal["/v1/chat/completions", "/v1/embeddings"]
    model: str
    metadata: dict[Annotated[str, Meta(max_length=32)], Annotated[str, Meta(max_length=512)]] | None = None
    timeout_hours: Annotated[int, Meta(ge=1, lt=168)] = 24


class Line(Strict):
    custom_id: str
    body: msgspec.Raw


_decode_line = msgspec.json.Decoder(Line).decode


def upload(backend: Backend, host: Host, call: Call) -> Response:
    file = openai.store_upload(backend, host, call, "visibility")
    return json_response(file | {"sample_type": "batch_request", "source": "upload"})


def create(backend: Backend, host: Host, call: Call) -> Response:
    order = msgspec.json.decode(call.body, type=Create)
    content = b"\n".join(openai.input_of(backend, host, call, each).removesuffix(b"\n") for each in order.input_files)
    api = openai.batch_api(host, order.endpoint)
    requests, fault = openai.read_file(backend, host, api, content, partial(_read_line, order.model))
    details = {
        "input_file_id": order.input_files[0],
        "metadata": order.metadata,
        "keep_seconds": DAY,
        "endpoint": order.endpoint,
    }
    batch = backend.new_batch(host, call.account, requests, details)
    response = json_response(_job(backend, batch))
    if fault:
        backend.fail(batch, *fault)
    else:
        backend.start(batch, "The workspace has too many pending requests.")
    return response


def _read_line(model: str, text: bytes) -> tuple[str, msgspec.Raw]:
    """The job names the model."""
    line = _decode_line(text)
    return line.custom_id, msgspec.Raw(msgspec.json.encode({**decode_fields(bytes(line.body)), "model": model}))


def _job(backend: Backend, batch: Batch) -> dict[str, Any]:
    good, bad = batch.shown_counts(backend.switches)
    queued = batch.state == "validating"
    errors = [{"message": batch.error["message"], "count": 1}] if batch.error else []
    return {
        "id": batch.id,
        "object": "batch",
        "input_files": [batch.details.get("input_file_id", batch.id)],
        "metadata": batch.details.get("metadata"),
        "endpoint": batch.details.get("endpoint", "/v1/chat/completions"),
        "model": batch.model,
        "output_file": batch.output and batch.output.id,
        "error_file": batch.errors and batch.errors.id,
        "errors": errors or [{"message": "A request failed.", "count": bad}] * bool(bad),
        "status": _STATUSES.get(batch.state, "RUNNING"),
        "created_at": int(batch.created_at),
        "total_requests": 0 if queued else batch.size,
        "completed_requests": good + bad,
        "succeeded_requests": good,
        "failed_requests": bad,
        "started_at": None if queued else int(batch.created_at),
        "completed_at": openai.whole_seconds(batch.ended_at),
    }


def status(backend: Backend, host: Host, call: Call, job_id: str) -> Response:
    return json_response(_job(backend, backend.batch(call, job_id)))


def list_jobs(backend: Backend, host: Host, call: Call) -> Response:
    batches, size = backend.listing(call), min(call.number("page_size", 100, 1000), backend.switches.page_size or 1000)
    page = batches[int(call.query.get("page", 0)) * size :][:size]
    return json_response({"object": "list", "data": [_job(backend, each) for each in page], "total": len(batches)})


def cancel(backend: Backend, host: Host, call: Call, job_id: str) -> Response:
    backend.cancel(batch := backend.batch(call, job_id))
    return json_response(_job(backend, batch))


def embed(backend: Backend, host: Host, call: Call) -> Response:
    body = openai.embeddings(backend, host, call.body)
    if "usage" in body:
        body["usage"]["completion_tokens"] = 0
    return json_response(body)


def error_body(error: Rejection) -> dict[str, Any]:
    return {"object": "error", **openai_replies.error_body(error)["error"]}


def line(request: ModelRequest, result: Result, custom_id: str | None) -> dict[str, Any]:
    found = openai_replies.line(request, result, custom_id)
    if found["response"] and result.error and result.error.status:
        found["response"]["body"] = error_body(result.error)
    return found


MISTRAL = replace(
    openai.OPENAI,
    name="mistral",
    base_path="/mistral",
    prefix="/mistral/v1",
    routes=[
        ("POST", "/files", "upload", upload),
        ("POST", "/batch/jobs", "create", create),
        ("GET", "/batch/jobs", "list", list_jobs),
        ("GET", "/batch/jobs/([^/]+)", "status", status),
        ("POST", "/batch/jobs/([^/]+)/cancel", "cancel", cancel),
        ("POST", "/embeddings", "direct", embed),
        *(route for route in openai.OPENAI.routes if not route[1].startswith("/batches")),
    ],
    line=line,
    error_body=error_body,
    max_requests=100_000,
    max_bytes=512_000_000,
    most_inputs=512,
    most_input_tokens=16_384,
    batch_id="{}",
)
