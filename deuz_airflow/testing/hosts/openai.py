"""OpenAI's Files and Batches APIs and its direct calls. Azure OpenAI is the same under other paths and limits."""

import math
from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from io import BytesIO
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta
from python_multipart import create_form_parser
from python_multipart.multipart import Field
from python_multipart.multipart import File as FormFile

from ..backend import Backend
from ..batch import Batch
from ..host import DAY, Host, read_row
from ..records import File, ModelRequest, Settings
from ..wire import Call, Rejection, Response, Strict, decode_fields, json_response, refuse_unknown
from . import openai_embeddings, openai_replies, openai_requests
from .openai_requests import Api

BatchApi = Api | Literal["embeddings"]

_APIS: dict[str, Api] = {"/v1/responses": "responses", "/v1/chat/completions": "chat"}
_EMBEDDINGS = "/v1/embeddings"
_Key = Annotated[str, Meta(max_length=64)]
_Value = Annotated[str, Meta(max_length=512)]


class Expiry(Strict):
    anchor: Literal["created_at"]
    seconds: Annotated[int, Meta(ge=3600, le=30 * DAY)]


class Create(Strict):
    input_file_id: str
    endpoint: str
    completion_window: Literal["24h"]
    metadata: Annotated[dict[_Key, _Value], Meta(max_length=16)] | None = None
    output_expires_after: Expiry | None = None


class Line(Strict):
    custom_id: Annotated[str, Meta(min_length=1)]
    method: Literal["POST"]
    url: str
    body: msgspec.Raw


_decode_line = msgspec.json.Decoder(Line).decode


def upload(backend: Backend, host: Host, call: Call) -> Response:
    return json_response(store_upload(backend, host, call, "expires_after[anchor]", "expires_after[seconds]"))


def store_upload(backend: Backend, host: Host, call: Call, *optional_fields: str) -> dict[str, Any]:
    form, name, content = _read_form(call)
    refuse_unknown(form, ("purpose", *optional_fields))
    if form.get("purpose") not in ("batch", "user_data") or not content:
        raise Rejection(400, "An upload needs a 'purpose' and a 'file' that is not empty.")
    if form["purpose"] == "batch" and not name.endswith(".jsonl"):
        raise Rejection(400, "Invalid file format for Batch API. Must be .jsonl")
    if len(content) > (most := backend.limits(host)[1]):
        raise Rejection(413, f"The file is larger than the maximum of {most} bytes.")
    expiry = {key[len("expires_after[") : -1]: value for key, value in form.items() if key.startswith("expires")}
    seconds = msgspec.convert(expiry, Expiry, strict=False).seconds if expiry else 30 * DAY
    file = backend.upload(call, f"file-{backend.new_id()[:22]}", name, form["purpose"], content, seconds)
    return _file(file)


def _read_form(call: Call) -> tuple[dict[str, str], str, bytes]:
    fields: list[Field] = []
    files: list[FormFile] = []
    headers = {"Content-Type": call.headers.get("content-type", "").encode()}
    try:
        parser = create_form_parser(headers, fields.append, files.append, config={"MAX_MEMORY_FILE_SIZE": math.inf})
        parser.write(call.body)
        parser.finalize()
    except ValueError as error:
        raise Rejection(400, f"The body is not a multipart form: {error}") from error
    form = {(field.field_name or b"").decode(): (field.value or b"").decode() for field in fields}
    for file in files:
        if file.field_name == b"file" and isinstance(file.file_object, BytesIO):
            return form, (file.file_name or b"").decode(), file.file_object.getvalue()
    return form, "", b""


def _file(file: File) -> dict[str, Any]:
    return {
        "object": "file",
        "id": file.id,
        "purpose": file.purpose,
        "filename": file.name,
        "bytes": file.size,
        "created_at": int(file.created_at),
        "expires_at": int(file.expires_at),
        "status": "processed",
        "status_details": None,
    }


def get_file(backend: Backend, host: Host, call: Call, file_id: str) -> Response:
    return json_response(_file(backend.file(call, file_id)))


def list_files(backend: Backend, host: Host, call: Call) -> Response:
    files = [file for file in backend.uploads() if (file.host, file.account) == (call.host, call.account)]
    files = [file for file in files if call.query.get("purpose", file.purpose) == file.purpose]
    return listing([_file(file) for file in (files if call.query.get("order") == "asc" else files[::-1])])


def download(backend: Backend, host: Host, call: Call, file_id: str) -> Response:
    return backend.download(backend.file(call, file_id).content)


def delete_file(backend: Backend, host: Host, call: Call, file_id: str) -> Response:
    del backend.files[backend.file(call, file_id).id]
    return json_response({"object": "file", "id": file_id, "deleted": True})


def create(backend: Backend, host: Host, call: Call) -> Response:
    order = msgspec.json.decode(call.body, type=Create)
    api = batch_api(host, order.endpoint)
    content = input_of(backend, host, call, order.input_file_id)
    details: dict[str, Any] = {key: getattr(order, key) for key in ("input_file_id", "endpoint", "metadata")}
    if order.output_expires_after:
        details["keep_seconds"] = order.output_expires_after.seconds
    requests, fault = read_file(backend, host, api, content, partial(_read_line, order.endpoint))
    batch = backend.new_batch(host, call.account, requests, details)
    # Validation comes later, so the reply to the create call never shows what it found.
    response = json_response(batch_object(backend, batch))
    if fault:
        backend.fail(batch, *fault)
    elif backend.exceeded_quota(batch):
        backend.fail(batch, *_queue_fault(backend, batch))
    else:
        backend.start(batch)
    return response


def batch_api(host: Host, endpoint: str) -> BatchApi:
    if endpoint == _EMBEDDINGS and host.batches_embeddings:
        return "embeddings"
    api = _APIS.get(endpoint) or (_APIS.get(f"/v1{endpoint}") if host.name == "azure" else None)
    if api is None:
        raise Rejection(400, f"Invalid value for 'endpoint': '{endpoint}'.", "invalid_value")
    return api


def input_of(backend: Backend, host: Host, call: Call, file_id: str) -> bytes:
    try:
        content = backend.file(call, file_id).content
    except Rejection as missing:
        raise Rejection(400, missing.message) from missing
    backend.check_credit(host)
    return content


def _read_line(endpoint: str, text: bytes) -> tuple[str, msgspec.Raw]:
    line = _decode_line(text)
    if line.url != endpoint:
        raise Rejection(400, "The URL of this request does not match the batch's endpoint.", "invalid_url")
    return line.custom_id, line.body


def _queue_fault(backend: Backend, batch: Batch) -> tuple[str, str]:
    switches = backend.switches
    by_requests = backend.exceeded_quota(batch) == "requests"
    unit, quota = ("request", switches.queue_requests) if by_requests else ("token", switches.queue_tokens)
    limit = "" if quota is None else f" Limit: {quota:,} enqueued {unit}s."
    message = f"Enqueued {unit} limit reached for {batch.model} in organization org-simulated.{limit}"
    return f"{unit}_limit_exceeded", f"{message} Please try again once some in_progress batches have been completed."


def read_file(
    backend: Backend, host: Host, api: BatchApi, content: bytes, read_line: Callable[[bytes], tuple[str, msgspec.Raw]]
) -> tuple[list[ModelRequest], tuple[str, str, int | None] | None]:
    """The requests, or the code, message and line number of a fault that fails the whole batch."""
    lines = content.removesuffix(b"\n").split(b"\n")
    if len(lines) > (most := backend.limits(host)[0]):
        return [], ("too_many_requests", f"The batch has more than the maximum of {most} requests.", None)
    reader = openai_embeddings.read_one if api == "embeddings" else partial(openai_requests.read, api)
    read, blank = partial(reader, host.name), Settings(api, "")
    requests: dict[str, ModelRequest] = {}
    model = ""
    for number, text in enumerate(lines, 1):
        try:
            custom_id, body = read_line(text)
        except msgspec.DecodeError as error:
            return [], ("invalid_json_line", f"This line is not a valid request: {error}", number)
        except Rejection as rejection:
            return [], (str(rejection.code), rejection.message, number)
        if custom_id in requests:
            return [], ("duplicate_custom_id", "The custom_id for this request is a duplicate of another.", number)
        request = requests[custom_id] = read_row(read, body, blank, custom_id)
        model = model or request.model
        if request.model not in (model, ""):
            return [], ("mismatched_model", "Each batch must contain requests for a single model.", number)
    if model and (missing := backend.models.missing(host, model)):
        return [], ("model_not_found", missing.message, 1)
    return list(requests.values()), None


def status_name(batch: Batch) -> str:
    return "in_progress" if batch.state == "running" else batch.state


def whole_seconds(moment: float | None) -> int | None:
    return None if moment is None else int(moment)


def batch_object(backend: Backend, batch: Batch) -> dict[str, Any]:
    validating = batch.state == "validating"
    good, bad = batch.shown_counts(backend.switches)
    no_file = "" if backend.switches.empty_file_ids else None
    endings = ("completed", "failed", "expired", "cancelled")
    shown = {
        "id": batch.id,
        "object": "batch",
        "endpoint": batch.details.get("endpoint", "/v1/chat/completions"),
        "model": None if validating else batch.model or None,
        "errors": {"object": "list", "data": [batch.error]} if batch.error else None,
        "input_file_id": batch.details.get("input_file_id", f"file-{batch.id[-22:]}"),
        "completion_window": "24h",
        "status": status_name(batch),
        "output_file_id": batch.output.id if batch.output else no_file,
        "error_file_id": batch.errors.id if batch.errors else no_file,
        "created_at": int(batch.created_at),
        "in_progress_at": None if validating or batch.error else int(batch.created_at),
        "expires_at": int(batch.created_at + DAY),
        "finalizing_at": int(batch.created_at + backend.switches.batch_seconds) if batch.done == batch.size else None,
        "cancelling_at": whole_seconds(batch.cancelled_at),
        **{f"{state}_at": whole_seconds(batch.ended_at) if batch.state == state else None for state in endings},
        "request_counts": {"total": 0 if validating else batch.size, "completed": good, "failed": bad},
        "metadata": batch.details.get("metadata"),
    }
    return _as_microsoft_shows(shown) if backend.switches.microsoft_samples else shown


def _as_microsoft_shows(batch: dict[str, Any]) -> dict[str, Any]:
    times = {name: value for name, value in batch.items() if name.endswith("_at") and value}
    return batch | {
        **{name: f"{datetime.fromtimestamp(at, UTC):%Y-%m-%dT%H:%M:%S}.0000001+00:00" for name, at in times.items()},
        "request_counts": {"total": batch["request_counts"]["total"] or None, "completed": None, "failed": None},
        "status": batch["status"].capitalize(),
    }


def status(backend: Backend, host: Host, call: Call, batch_id: str) -> Response:
    return json_response(batch_object(backend, backend.batch(call, batch_id)))


def listing(items: list[dict[str, Any]], more: bool = False) -> Response:
    first, last = (items[0]["id"], items[-1]["id"]) if items else (None, None)
    return json_response({"object": "list", "data": items, "first_id": first, "last_id": last, "has_more": more})


def list_batches(backend: Backend, host: Host, call: Call) -> Response:
    batches, more = backend.page(backend.listing(call), call.query.get("after"), call.number("limit", 20, 100))
    return listing([batch_object(backend, batch) for batch in batches], more)


def cancel(backend: Backend, host: Host, call: Call, batch_id: str) -> Response:
    batch = backend.batch(call, batch_id)
    if batch.ended:
        raise Rejection(409, f"Cannot cancel a batch with status '{batch.state}'.")
    backend.cancel(batch)
    return json_response(batch_object(backend, batch))


def direct(backend: Backend, host: Host, call: Call, deployment: str | None, path: str) -> Response:
    request = openai_requests.read(_APIS[f"/v1/{path}"], host.name, _body(call, deployment))
    return json_response(openai_replies.reply(request, backend.direct(host, request)))


def embed(backend: Backend, host: Host, call: Call, deployment: str | None) -> Response:
    return json_response(embeddings(backend, host, _body(call, deployment)))


def embeddings(backend: Backend, host: Host, body: bytes) -> dict[str, Any]:
    requests = openai_embeddings.read(host.name, body)
    return openai_embeddings.reply(requests[0].settings, backend.embed(host, requests))


def _body(call: Call, deployment: str | None) -> bytes:
    return msgspec.json.encode({**decode_fields(call.body), "model": deployment}) if deployment else call.body


def models(backend: Backend, host: Host, call: Call) -> Response:
    names = ("gpt-6-luna", "gpt-6.1-sol")
    return listing([{"id": name, "object": "model", "created": 0, "owned_by": "system"} for name in names])


OPENAI = Host(
    name="openai",
    base_path="/v1",
    prefix="(?:/v1)?",
    routes=[
        ("POST", "/files", "upload", upload),
        ("GET", "/files", "list", list_files),
        ("GET", "/files/([^/]+)", "status", get_file),
        ("GET", "/files/([^/]+)/content", "download", download),
        ("DELETE", "/files/([^/]+)", "delete", delete_file),
        ("POST", "/batches", "create", create),
        ("GET", "/batches", "list", list_batches),
        ("GET", "/batches/([^/]+)", "status", status),
        ("POST", "/batches/([^/]+)/cancel", "cancel", cancel),
        ("POST", "(?:/deployments/([^/]+))?/(responses|chat/completions)", "direct", direct),
        ("POST", "(?:/deployments/([^/]+))?/embeddings", "direct", embed),
        ("GET", "/models", "models", models),
    ],
    key_headers=["authorization"],
    line=openai_replies.line,
    error_body=openai_replies.error_body,
    no_credit=(429, "You have no credits remaining. Check your plan and billing details.", "credit_balance_exhausted"),
    max_requests=50_000,
    max_bytes=209_715_200,
    has_error_file=True,
    batches_embeddings=True,
    most_inputs=2048,
    most_input_tokens=300_000,
)

AZURE = replace(
    OPENAI,
    name="azure",
    base_path="/openai/v1",
    prefix="/openai(?:/v1)?",
    key_headers=["api-key", "authorization"],
    takes_tokens=True,
    batches_embeddings=False,
    max_requests=100_000,
    window_seconds=math.inf,
)
