"""The Gemini Developer API: resumable uploads, batches from a file or inline, and direct calls."""

import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import msgspec

from ..backend import Backend
from ..batch import Batch
from ..host import DAY, Host
from ..records import File, ModelRequest
from ..wire import NULL, Call, Rejection, Response, Strict, decode_fields, json_response, rfc3339
from . import gemini_embeddings, gemini_replies, gemini_requests
from .gemini_requests import fields_of

_TYPE = "type.googleapis.com/google.ai.generativelanguage.v1main.{}ContentBatch"
_STATES = {"completed": "SUCCEEDED", "failed": "FAILED", "cancelled": "CANCELLED", "expired": "EXPIRED"}
_FILE_ID = re.compile(r"[a-z0-9]([a-z0-9-]{0,38}[a-z0-9])?")
_MAX_INLINE_BYTES = 20_000_000
_BAD_KEY = "API key not valid. Please pass a valid API key."


class Row(Strict):
    request: msgspec.Raw
    key: str | None = None
    metadata: dict[str, Any] | None = None


@dataclass
class Upload:
    started_by: Call
    file_id: str
    name: str
    size: int
    received: bytearray = field(default_factory=bytearray)


_decode_row = msgspec.json.Decoder(Row).decode


def start_upload(backend: Backend, host: Host, call: Call) -> Response:
    headers = {name.removeprefix("x-goog-upload-"): value for name, value in call.headers.items()}
    size = headers.get("header-content-length", "")
    if (headers.get("protocol"), headers.get("command")) != ("resumable", "start") or not size.isdecimal():
        raise Rejection(400, "An upload starts with the resumable protocol and the file's length.")
    if int(size) > (most := backend.limits(host)[1]):
        raise Rejection(413, f"The file is larger than the maximum of {most} bytes.")
    given = fields_of(msgspec.json.decode(call.body or b"{}"), "file").get("file", {})
    file = fields_of(given, "name displayName mimeType sizeBytes")
    file_id = _checked_id(file.get("name", backend.new_id()[:12]).removeprefix("files/"))
    if file_id in backend.files:
        raise Rejection(409, f"File files/{file_id} already exists.")
    ticket = backend.new_id()
    backend.tickets[ticket] = Upload(call, file_id, file.get("displayName", ""), int(size))
    origin = backend.other_url if "upload" in backend.switches.elsewhere else call.origin
    url = f"{origin}/upload/v1beta/files?upload_id={ticket}&upload_protocol=resumable"
    return Response(headers={"x-goog-upload-url": url, "x-goog-upload-status": "active"})


def upload(backend: Backend, host: Host, call: Call) -> Response:
    if "upload_id" not in call.query:
        return start_upload(backend, host, call)
    session = backend.tickets.get(call.query["upload_id"])
    if not isinstance(session, Upload):
        raise Rejection(404, "The upload session was not found.")
    if call.headers.get("x-goog-upload-offset") != str(len(session.received)) or "content-length" not in call.headers:
        raise Rejection(400, f"A chunk needs a Content-Length and the offset {len(session.received)}.")
    session.received += call.body
    if "finalize" not in call.headers.get("x-goog-upload-command", ""):
        return Response(headers={"x-goog-upload-status": "active"})
    del backend.tickets[call.query["upload_id"]]
    if len(session.received) != session.size:
        raise Rejection(400, f"{session.size} bytes were announced and {len(session.received)} sent.")
    file = backend.upload(session.started_by, session.file_id, session.name, "batch", bytes(session.received), 2 * DAY)
    return json_response({"file": _file(call, file)}, headers={"x-goog-upload-status": "final"})


def _checked_id(file_id: str) -> str:
    if not _FILE_ID.fullmatch(file_id):
        raise Rejection(400, "File ID cannot be more than 40 characters: lower-case letters, digits and inner dashes.")
    return file_id


def _file(call: Call, file: File) -> dict[str, Any]:
    return {
        "name": f"files/{file.id}",
        "displayName": file.name,
        "mimeType": "application/jsonl",
        "sizeBytes": str(file.size),
        "createTime": rfc3339(file.created_at),
        "expirationTime": rfc3339(file.expires_at),
        "uri": f"{call.origin}/v1beta/files/{file.id}",
        "state": "ACTIVE",
    }


def get_file(backend: Backend, host: Host, call: Call, file_id: str) -> Response:
    return json_response(_file(call, backend.file(call, _checked_id(file_id))))


def delete_file(backend: Backend, host: Host, call: Call, file_id: str) -> Response:
    del backend.files[backend.file(call, _checked_id(file_id)).id]
    return json_response({})


def download(backend: Backend, host: Host, call: Call, file_id: str) -> Response:
    file = backend.file(call, file_id)
    if file.purpose != "batch_output" or call.query.get("alt") != "media":
        raise Rejection(400, "Only generated files can be downloaded, with alt=media.")
    return backend.download(file.content)


def create(backend: Backend, host: Host, call: Call, model: str, method: str) -> Response:
    if len(call.body) > (most := min(_MAX_INLINE_BYTES, backend.switches.max_bytes or _MAX_INLINE_BYTES)):
        raise Rejection(400, f"Request payload size exceeds the limit: {most} bytes.")
    given = fields_of(decode_fields(call.body), "batch").get("batch", NULL)
    order = fields_of(msgspec.json.decode(given), "displayName inputConfig priority webhookConfig model")
    source = fields_of(order.get("inputConfig"), "fileName requests")
    if "displayName" not in order:
        raise Rejection(400, "batch.display_name is required.")
    if missing := backend.models.missing(host, model):
        raise missing
    backend.check_credit(host)
    if file_id := source.get("fileName", "").removeprefix("files/"):
        lines = backend.file(call, file_id).content.splitlines()
    else:
        lines = [msgspec.json.encode(row) for row in fields_of(source.get("requests"), "requests").get("requests", ())]
    if not 1 <= len(lines) <= backend.limits(host)[0]:
        raise Rejection(400, "The batch has no requests, or too many.")
    embeds = method == "asyncBatchEmbedContent"
    read = partial(gemini_embeddings.read if embeds else gemini_requests.read, model)
    requests = [_read_line(read, number, line) for number, line in enumerate(lines, 1)]
    if backend.switches.gemini_ignores_batch_schema:
        for request in requests:
            gemini_requests.ignore_response_schema(request)
    inline = not file_id or backend.switches.gemini_inline_results
    details = {"displayName": order["displayName"], "inline": inline, "input_file_id": file_id, "embeds": embeds}
    batch = backend.new_batch(host, call.account, requests, details)
    backend.start(batch, "Resource has been exhausted (e.g. check quota).")
    return json_response(_operation(backend, batch))


def _read_line(read: Callable[[bytes], ModelRequest], number: int, line: bytes) -> ModelRequest:
    try:
        row = _decode_row(line)
        request = read(bytes(row.request))
    except (Rejection, msgspec.DecodeError) as error:
        raise Rejection(400, f"Error on line {number}: {error}") from error
    request.custom_id = row.key or (row.metadata or {}).get("key")
    return request


def _operation(backend: Backend, batch: Batch, *, with_rows: bool = True) -> dict[str, Any]:
    good, bad = batch.shown_counts(backend.switches)
    counts = {
        "requestCount": batch.size,
        "successfulRequestCount": good,
        "failedRequestCount": bad,
        "pendingRequestCount": batch.size - good - bad,
    }
    waiting = batch.state == "validating" or (batch.stall and not batch.done)
    kind = _TYPE.format("Embed" if batch.details.get("embeds") else "Generate")
    metadata: dict[str, Any] = {
        "@type": kind,
        "name": f"batches/{batch.id}",
        "model": f"models/{batch.model}",
        "displayName": batch.details.get("displayName", "another-job"),
        "createTime": rfc3339(batch.created_at),
        "updateTime": rfc3339(batch.ended_at or batch.created_at),
        "batchStats": {name: str(count) for name, count in counts.items() if count},
        "state": "BATCH_STATE_" + _STATES.get(batch.state, "PENDING" if waiting else "RUNNING"),
    }
    operation: dict[str, Any] = {"name": metadata["name"], "metadata": metadata}
    if batch.ended:
        operation["done"], metadata["endTime"] = True, rfc3339(batch.ended_at)
    if batch.error:
        operation["error"] = {"code": 13, "message": batch.error["message"]}
    if batch.output and (with_rows or not batch.details.get("inline")):
        metadata["output"] = {"responsesFile": f"files/{batch.output.id}"}
        if batch.details.get("inline"):
            rows = [gemini_replies.inlined(line) for line in batch.output.content.splitlines()]
            metadata["output"] = {"inlinedResponses": {"inlinedResponses": rows}}
        operation["response"] = {"@type": f"{kind}Output", **metadata["output"]}
    return operation


def status(backend: Backend, host: Host, call: Call, batch_id: str) -> Response:
    return json_response(_operation(backend, backend.batch(call, batch_id)))


def list_batches(backend: Backend, host: Host, call: Call) -> Response:
    page, more = backend.page(backend.listing(call), call.query.get("pageToken"), call.number("pageSize", 50, 1000))
    body: dict[str, Any] = {}
    if page:
        body["operations"] = [_operation(backend, batch, with_rows=False) for batch in page]
    if more:
        body["nextPageToken"] = page[-1].id
    return json_response(body)


def cancel(backend: Backend, host: Host, call: Call, batch_id: str) -> Response:
    batch = backend.batch(call, batch_id)
    if batch.ended and batch.output:
        # Users report that this throws away the results. They stay on the bill.
        del backend.files[batch.output.id]
        batch.state, batch.output = "cancelled", None
    backend.cancel(batch)
    return json_response({})


def delete(backend: Backend, host: Host, call: Call, batch_id: str) -> Response:
    backend.batch(call, batch_id).deleted = True
    return json_response({})


def direct(backend: Backend, host: Host, call: Call, model: str) -> Response:
    request = gemini_requests.read_direct(model, call.body)
    return json_response(gemini_replies.reply(request, backend.direct(host, request)))


def embed(backend: Backend, host: Host, call: Call, model: str) -> Response:
    return json_response(gemini_embeddings.reply(backend.direct(host, gemini_embeddings.read(model, call.body))))


def embed_many(backend: Backend, host: Host, call: Call, model: str) -> Response:
    results = backend.embed(host, gemini_embeddings.read_many(model, call.body))
    return json_response(gemini_embeddings.reply_to_many(results))


def models(backend: Backend, host: Host, call: Call) -> Response:
    return json_response({"models": [{"name": "models/gemini-3.8-flash"}, {"name": "models/gemini-4-argon"}]})


GEMINI = Host(
    name="gemini",
    prefix="(?:/upload|/download)?/v1(?:beta)?",
    routes=[
        ("POST", "/files", "upload", upload),
        ("GET", "/files/([^/:]+)", "status", get_file),
        ("GET", "/files/([^/:]+):download", "download", download),
        ("DELETE", "/files/([^/:]+)", "delete", delete_file),
        ("POST", "/models/([^/:]+):(batchGenerateContent|asyncBatchEmbedContent)", "create", create),
        ("GET", "/batches", "list", list_batches),
        ("GET", "/batches/([^/:]+)", "status", status),
        ("POST", "/batches/([^/:]+):cancel", "cancel", cancel),
        ("DELETE", "/batches/([^/:]+)", "delete", delete),
        ("POST", "/models/([^/:]+):generateContent", "direct", direct),
        ("POST", "/models/([^/:]+):embedContent", "direct", embed),
        ("POST", "/models/([^/:]+):batchEmbedContents", "direct", embed_many),
        ("GET", "/models", "models", models),
    ],
    key_headers=["x-goog-api-key"],
    bad_key=(400, _BAD_KEY, None),
    no_key=(403, _BAD_KEY, None),
    line=gemini_replies.line,
    lists_unfinished=False,
    error_body=gemini_replies.error_body,
    no_credit=(402, "Your prepayment credits are depleted. Please manage your project and billing.", None),
    max_requests=sys.maxsize,
    max_bytes=2_000_000_000,
    most_inputs=100,
    window_seconds=2 * DAY,
    keep_seconds=42 * DAY,
    batch_id="{0}{0:.4}",
)
