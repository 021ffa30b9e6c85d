"""Vertex AI: batch prediction jobs, whose files are on Cloud Storage, and direct calls to Gemini and Claude."""

import re
from dataclasses import replace
from decimal import Decimal
from functools import partial
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from ..backend import Backend
from ..batch import Batch
from ..host import Host
from ..wire import Call, Rejection, Response, Strict, decode_fields, json_response, rfc3339
from . import anthropic, gemini_embeddings, gemini_replies, gemini_requests, vertex_rows
from .vertex_columns import labels_in

_STATES = {
    "validating": "PENDING",
    "cancelling": "CANCELLING",
    "completed": "SUCCEEDED",
    "cancelled": "CANCELLED",
    "expired": "EXPIRED",
    "failed": "FAILED",
}
_MANY_REGIONS = ("global", "us", "eu")
_MODEL = re.compile(r"(?:projects/[^/]+/locations/[^/]+/)?publishers/(google|anthropic)/models/([^/]+)")
_FILTER = re.compile(r'(?:display_name|displayName) ?= ?(?:"([^"]*)"|([\w-]+))')
_JOBS = "/batchPredictionJobs"
_Uri = Annotated[str, Meta(pattern=r"^gs://[^/]+")]


class Source(Strict):
    uris: Annotated[list[_Uri], Meta(min_length=1)]


class Destination(Strict, rename="camel"):
    output_uri_prefix: _Uri


class Input(Strict, rename="camel"):
    instances_format: Literal["jsonl"]
    gcs_source: Source


class Output(Strict, rename="camel"):
    predictions_format: Literal["jsonl"]
    gcs_destination: Destination


class Create(Strict, rename="camel", omit_defaults=True):
    display_name: Annotated[str, Meta(min_length=1, max_length=128)]
    model: str
    input_config: Input
    output_config: Output
    labels: dict[str, str] | None = None
    encryption_spec: dict[str, str] | None = None
    service_account: str | None = None


def create(backend: Backend, host: Host, call: Call, parent: str) -> Response:
    order = msgspec.json.decode(call.body, type=Create)
    publisher, model = _served_model(backend, host, parent, order.model)
    backend.check_credit(host)
    try:
        texts = backend.input_lines(host, order.input_config.gcs_source.uris)
        requests, fault = vertex_rows.read_lines(publisher, model, texts), None
    except Rejection as rejection:
        requests, fault = [], rejection.message
    host = replace(
        _priced(host, parent, model), line=partial(vertex_rows.line, echoes_key=backend.switches.vertex_echoes_key)
    )
    # A manual clock can give two jobs the same time, but each has a folder of its own.
    moment = rfc3339(backend.now() + len(backend.batches) / 10**6)
    folder = f"{order.output_config.gcs_destination.output_uri_prefix.rstrip('/')}/prediction-model-{moment}"
    details = {"order": order, "displayName": order.display_name, "parent": parent, "folder": folder}
    batch = backend.new_batch(host, call.account, requests, details)
    batch.model = model
    response = json_response(_job(backend, parent, batch))
    if fault:
        backend.fail(batch, "invalid_input", fault)
    else:
        backend.start(batch, "Quota exceeded for concurrent batch prediction jobs.")
    return response


def _priced(host: Host, parent: str, model: str) -> Host:
    is_listed = parent.endswith("/global") or model == "gemini-embedding-001"
    return host if is_listed else replace(host, price_factor=Decimal("1.1"))


def _served_model(backend: Backend, host: Host, parent: str, name: str) -> tuple[str, str]:
    if not (match := _MODEL.fullmatch(name)):
        raise Rejection(400, f"Invalid model resource name '{name}'.")
    publisher, model = match.groups()
    if (publisher == "anthropic") != model.startswith("claude"):
        raise Rejection(404, f"The publisher model '{name}' was not found.")
    if missing := backend.models.missing(host, model):
        raise missing
    if publisher == "anthropic" and (location := parent.rpartition("/")[2]) in _MANY_REGIONS:
        raise Rejection(400, f"Batch prediction with {model} is not supported in the location '{location}'.")
    return publisher, model


def _result_files(batch: Batch) -> dict[str, bytes]:
    lines, half = batch.lines, len(batch.lines) // 2
    files = {"predictions.jsonl": lines}
    if batch.state == "cancelled":
        # Users report that these can repeat a row.
        files = {"incremental_predictions_1.jsonl": lines[: half + 1], "incremental_predictions_2.jsonl": lines[half:]}
    return {f"{batch.details['folder']}/{name}": b"\n".join([*rows, b""]) for name, rows in files.items()}


def _job(backend: Backend, parent: str, batch: Batch) -> dict[str, Any]:
    job: dict[str, Any] = {
        "name": f"{parent}{_JOBS}/{batch.id}",
        "displayName": "another-job",
        "model": f"publishers/google/models/{batch.model}",
        **msgspec.to_builtins(batch.details.get("order", {})),
        "state": "JOB_STATE_" + _STATES.get(batch.state, "QUEUED" if batch.stall and not batch.done else "RUNNING"),
        "createTime": rfc3339(batch.created_at),
        "updateTime": rfc3339(batch.ended_at or batch.created_at),
    }
    if batch.done:
        good, bad = batch.shown_counts(backend.switches)
        counts = {"successfulCount": good, "failedCount": bad, "incompleteCount": batch.size - good - bad}
        job["completionStats"] = {name: str(count) for name, count in counts.items() if count}
        job["startTime"] = job["createTime"]
    if batch.done and "folder" in batch.details:
        job["outputInfo"] = {"gcsOutputDirectory": batch.details["folder"]}
    if batch.ended:
        job["endTime"] = job["updateTime"]
    if batch.error:
        job["error"] = {"code": 3 if batch.error["code"] == "invalid_input" else 13, "message": batch.error["message"]}
    elif batch.state == "cancelled":
        job["error"] = {"code": 1, "message": "CANCELED"}
    return job


def _is_under(parent: str, batch: Batch) -> bool:
    return bool(batch.details.get("parent", parent) == parent)


def _find(backend: Backend, call: Call, parent: str, job_id: str) -> Batch:
    batch = backend.batch(call, job_id)
    if not _is_under(parent, batch):
        raise Rejection(404, f"The job '{job_id}' does not exist in {parent}.")
    return batch


def status(backend: Backend, host: Host, call: Call, parent: str, job_id: str) -> Response:
    return json_response(_job(backend, parent, _find(backend, call, parent, job_id)))


def list_jobs(backend: Backend, host: Host, call: Call, parent: str) -> Response:
    batches = [batch for batch in backend.listing(call) if _is_under(parent, batch)]
    if condition := call.query.get("filter"):
        if not (match := _FILTER.fullmatch(condition)):
            raise Rejection(400, "The simulator filters jobs only by display_name.")
        batches = [batch for batch in batches if batch.details.get("displayName") == (match[1] or match[2] or "")]
    page, more = backend.page(batches, call.query.get("pageToken"), call.number("pageSize", 100, 1000))
    body: dict[str, Any] = {"batchPredictionJobs": [_job(backend, parent, batch) for batch in page]} if page else {}
    return json_response({**body, "nextPageToken": page[-1].id} if more else body)


def cancel(backend: Backend, host: Host, call: Call, parent: str, job_id: str) -> Response:
    batch = _find(backend, call, parent, job_id)
    if batch.ended:
        raise Rejection(400, "A job that has ended cannot be cancelled.", "FAILED_PRECONDITION")
    backend.cancel(batch)
    return json_response({})


def delete(backend: Backend, host: Host, call: Call, parent: str, job_id: str) -> Response:
    batch = _find(backend, call, parent, job_id)
    if not batch.ended:
        raise Rejection(400, "A job cannot be deleted before it has ended.", "FAILED_PRECONDITION")
    batch.deleted = True
    return json_response({"name": f"{parent}/operations/{job_id}", "done": True})


def generate(backend: Backend, host: Host, call: Call, parent: str, model: str) -> Response:
    labels_in(decode_fields(call.body))
    request = gemini_requests.read_direct(model, call.body, labelled=True)
    return json_response(vertex_rows.gemini_reply(request, backend.direct(_priced(host, parent, model), request)))


def embed(backend: Backend, host: Host, call: Call, parent: str, model: str) -> Response:
    result = backend.direct(_priced(host, parent, model), gemini_embeddings.read(model, call.body, vertex=True))
    return json_response(gemini_embeddings.reply(result, vertex=True))


def embed_many(backend: Backend, host: Host, call: Call, parent: str, model: str) -> Response:
    if model.startswith("gemini-embedding-2"):
        host = replace(host, most_inputs=1)
    results = backend.embed(_priced(host, parent, model), gemini_embeddings.read_many(model, call.body, vertex=True))
    return json_response(gemini_embeddings.reply_to_many(results, vertex=True))


def raw_predict(backend: Backend, host: Host, call: Call, parent: str, model: str) -> Response:
    try:
        request = vertex_rows.read_claude(model, call.body)
        return json_response(anthropic.message(request, backend.direct(_priced(host, parent, model), request)))
    except Rejection as rejection:
        if rejection.status != 400:
            raise
        # What the model itself refuses comes in its vendor's format.
        return json_response(anthropic.error_body(rejection), 400)


def _error_body(error: Rejection) -> dict[str, Any]:
    body = gemini_replies.error_body(error)
    if error.code == "FAILED_PRECONDITION":
        body["error"]["status"] = error.code
    elif error.code and error.code.isupper():
        body["error"]["details"] = [{"@type": "type.googleapis.com/google.rpc.ErrorInfo", "reason": error.code}]
    return body


_BAD_TOKEN = "Request had invalid authentication credentials. Expected an OAuth 2 access token."

VERTEX = Host(
    name="vertex",
    base_path="/vertex",
    prefix="/vertex/v1(?:beta1)?/(projects/[^/]+/locations/[^/]+)",
    routes=[
        ("POST", _JOBS, "create", create),
        ("GET", _JOBS, "list", list_jobs),
        ("GET", f"{_JOBS}/([^/:]+)", "status", status),
        ("POST", f"{_JOBS}/([^/:]+):cancel", "cancel", cancel),
        ("DELETE", f"{_JOBS}/([^/:]+)", "delete", delete),
        ("POST", "/publishers/google/models/([^/:]+):generateContent", "direct", generate),
        ("POST", "/publishers/google/models/([^/:]+):embedContent", "direct", embed),
        ("POST", "/publishers/google/models/([^/:]+):batchEmbedContents", "direct", embed_many),
        ("POST", "/publishers/anthropic/models/([^/:]+):rawPredict", "direct", raw_predict),
    ],
    key_headers=["authorization"],
    takes_tokens=True,
    bad_key=(401, _BAD_TOKEN, None),
    expired_key=(401, _BAD_TOKEN, "ACCESS_TOKEN_EXPIRED"),
    line=vertex_rows.line,
    lists_unfinished=False,
    result_files=_result_files,
    error_body=_error_body,
    no_credit=(403, "This API method requires billing to be enabled on the project.", "BILLING_DISABLED"),
    max_requests=200_000,
    max_bytes=1_000_000_000,
    most_inputs=250,
    most_input_tokens=20_000,
    batch_id="{number}",
)
