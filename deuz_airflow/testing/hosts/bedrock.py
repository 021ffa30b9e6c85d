"""Amazon Bedrock: invocation jobs, whose files are on S3, and the runtime's direct calls."""

import re
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from ..backend import Backend
from ..batch import Batch
from ..host import Host, read_row
from ..records import ModelRequest, Result, Settings
from ..sigv4 import signature_of
from ..wire import Call, Rejection, Response, Strict, json_response, rfc3339
from . import anthropic, anthropic_requests, bedrock_converse, bedrock_titan

_VERSION = "bedrock-2023-05-31"
_ERROR_TYPES = {
    401: "UnrecognizedClientException",
    403: "AccessDeniedException",
    404: "ResourceNotFoundException",
    408: "ModelTimeoutException",
    429: "ThrottlingException",
    503: "ServiceUnavailableException",
}
_STATUSES = {
    "validating": "Submitted",
    "cancelling": "Stopping",
    "completed": "Completed",
    "cancelled": "Stopped",
    "failed": "Failed",
}
_REPLIES = {"converse": bedrock_converse.reply, "embeddings": bedrock_titan.reply}
_JOB = "/model-invocation-job/(?:arn:aws[^/]*:model-invocation-job/)?([^/]+)"
_RECORD_ID = re.compile(r"[a-zA-Z0-9]{11}")

# These accept what the patterns in botocore's service model do, without their nested repeats.
_Name = Annotated[str, Meta(pattern=r"^[a-zA-Z0-9][a-zA-Z0-9+.-]*\Z", max_length=63)]
_Token = Annotated[str, Meta(pattern=r"^[a-zA-Z0-9]([a-zA-Z0-9-]*[a-zA-Z0-9])?\Z", max_length=256)]
_Role = Annotated[str, Meta(pattern=r"^arn:aws(-[^:]+)?:iam::([0-9]{12})?:role/.+\Z", max_length=2048)]
_URI = r"^s3://[a-z0-9][-.a-z0-9]{1,61}[a-z0-9](/[-!_*'().a-zA-Z0-9]+)*/?\Z"


class Place(Strict, rename="camel", omit_defaults=True):
    s3_uri: Annotated[str, Meta(pattern=_URI, max_length=1024)]
    s3_bucket_owner: str | None = None


class Input(Place):
    s3_input_format: Literal["JSONL"] | None = None


class Output(Place):
    s3_encryption_key_id: str | None = None


class InputConfig(Strict):
    place: Input = msgspec.field(name="s3InputDataConfig")


class OutputConfig(Strict):
    place: Output = msgspec.field(name="s3OutputDataConfig")


class Create(Strict, rename="camel", omit_defaults=True):
    job_name: _Name
    role_arn: _Role
    model_id: Annotated[str, Meta(min_length=1)]
    input_data_config: InputConfig
    output_data_config: OutputConfig
    client_request_token: _Token | None = None
    model_invocation_type: Literal["InvokeModel", "Converse"] = "InvokeModel"
    timeout_duration_in_hours: Annotated[int, Meta(ge=24, le=168)] = 24
    vpc_config: dict[str, list[str]] | None = None
    tags: list[dict[Literal["key", "value"], str]] | None = None


class Line(Strict, rename="camel"):
    record_id: str
    model_input: msgspec.Raw


_decode_line = msgspec.json.Decoder(Line).decode
_FOREIGN = Create(
    "another-job",
    "arn:aws:iam::123456789012:role/another",
    "",
    InputConfig(Input("s3://another/input.jsonl")),
    OutputConfig(Output("s3://another/output/")),
)


def create(backend: Backend, host: Host, call: Call) -> Response:
    order = msgspec.json.decode(call.body, type=Create)
    token = order.client_request_token
    earlier = (each for each in backend.visible(call) if token and _order(each).client_request_token == token)
    return json_response({"jobArn": _arn(next(earlier, None) or _submit(backend, host, call, order))})


def _submit(backend: Backend, host: Host, call: Call, order: Create) -> Batch:
    if missing := backend.models.missing(host, order.model_id):
        raise missing
    backend.check_credit(host)
    try:
        requests, fault = _read_input(backend, host, order), None
    except Rejection as rejection:
        requests, fault = [], rejection.message
    signature = signature_of(call)
    details = {"order": order, "jobName": order.job_name, "region": signature.region if signature else None}
    host = replace(host, window_seconds=order.timeout_duration_in_hours * 3600)
    batch = backend.new_batch(host, call.account, requests, details)
    batch.model = order.model_id
    if backend.exceeded_quota(batch):
        if backend.switches.bedrock_throttles_full_queue:
            raise Rejection(429, "Too many requests, please wait before trying again.")
        message = "You have reached the quota of submitted and in-progress batch inference jobs for this model."
        raise Rejection(400, message, "ServiceQuotaExceededException")
    if fault:
        backend.fail(batch, "invalid_input", fault)
    else:
        backend.start(batch)
    return batch


def _read_input(backend: Backend, host: Host, order: Create) -> list[ModelRequest]:
    uri, model = order.input_data_config.place.s3_uri, order.model_id
    if not uri.endswith(".jsonl"):
        raise Rejection(400, f"No file that ends in .jsonl was found at {uri}.")
    texts, least = backend.input_lines(host, [uri]), backend.switches.least_records
    if len(texts) < max(least, 1):
        raise Rejection(400, f"The input contains less records ({len(texts)}) than the required minimum of {least}.")
    converse = order.model_invocation_type == "Converse"
    read = partial(bedrock_converse.read if converse else _read_native, model, in_batch=True)
    blank, requests = Settings("converse" if converse else "messages", model), []
    for number, text in enumerate(texts, 1):
        try:
            line = _decode_line(text)
        except msgspec.DecodeError as error:
            raise Rejection(400, f"Line {number} is not a valid record: {error}") from error
        if not _RECORD_ID.fullmatch(line.record_id):
            raise Rejection(400, f"The recordId on line {number} must be 11 letters or digits.")
        requests.append(read_row(read, line.model_input, blank, line.record_id))
    return requests


def _read_native(model: str, body: bytes, *, in_batch: bool) -> ModelRequest:
    if "embed" in model:
        return bedrock_titan.read(model, body)
    return anthropic_requests.read_on_cloud(_VERSION, model, body, caches=not in_batch)


def _reply(request: ModelRequest, result: Result) -> dict[str, Any]:
    return _REPLIES.get(request.settings.api, anthropic.message)(request, result)


def _line(request: ModelRequest, result: Result, record_id: str | None) -> dict[str, Any]:
    outcome: dict[str, Any]
    if error := result.failure:
        outcome = {"error": {"errorCode": error.status, "errorMessage": error.message}}
    else:
        outcome = {"modelOutput": _reply(request, result)}
    return {"modelInput": msgspec.Raw(request.raw_body), **outcome, "recordId": record_id}


def _result_files(batch: Batch) -> dict[str, bytes]:
    order = _order(batch)
    folder = f"{order.output_data_config.place.s3_uri.rstrip('/')}/{batch.id}"
    name = order.input_data_config.place.s3_uri.rpartition("/")[2]
    manifest = _counts(batch, batch.counts["ok"], batch.done - batch.counts["ok"])
    manifest |= {"inputTokenCount": batch.input_tokens, "outputTokenCount": batch.output_tokens}
    return {
        f"{folder}/{name}.out": b"\n".join([*batch.lines, b""]),
        f"{folder}/manifest.json.out": msgspec.json.encode(manifest),
    }


def _counts(batch: Batch, good: int, bad: int) -> dict[str, int]:
    return {
        "totalRecordCount": batch.size,
        "processedRecordCount": good + bad,
        "successRecordCount": good,
        "errorRecordCount": bad,
    }


def _order(batch: Batch) -> Create:
    order: Create = batch.details.get("order", _FOREIGN)
    return order


def _arn(batch: Batch) -> str:
    return f"arn:aws:bedrock:{batch.details.get('region') or 'us-east-1'}:123456789012:model-invocation-job/{batch.id}"


def _status(batch: Batch) -> str:
    if batch.state == "expired":
        return "PartiallyCompleted" if batch.done else "Expired"
    return _STATUSES.get(batch.state, "Scheduled" if batch.stall and not batch.done else "InProgress")


def _job(backend: Backend, batch: Batch) -> dict[str, Any]:
    order = _order(batch)
    job = {
        **msgspec.to_builtins(order),
        "jobArn": _arn(batch),
        "modelId": batch.model,
        "modelInvocationType": order.model_invocation_type,
        "timeoutDurationInHours": order.timeout_duration_in_hours,
        "status": _status(batch),
        "message": batch.error and batch.error["message"],
        "submitTime": rfc3339(batch.created_at),
        "lastModifiedTime": rfc3339(batch.ended_at or batch.created_at),
        "endTime": rfc3339(batch.ended_at),
        "jobExpirationTime": rfc3339(batch.expires_at),
        **(_counts(batch, *batch.shown_counts(backend.switches)) if batch.done else {}),
    }
    return {name: value for name, value in job.items() if value is not None and name != "tags"}


def status(backend: Backend, host: Host, call: Call, job_id: str) -> Response:
    return json_response(_job(backend, backend.batch(call, job_id)))


def list_jobs(backend: Backend, host: Host, call: Call) -> Response:
    query, batches = call.query, backend.listing(call)
    if "nameContains" in query:
        part = msgspec.convert(query["nameContains"], _Name)
        batches = [batch for batch in batches if part in _order(batch).job_name]
    if "statusEquals" in query:
        batches = [batch for batch in batches if _status(batch) == query["statusEquals"]]
    if direction := msgspec.convert(query.get("sortOrder"), Literal["Ascending", "Descending"] | None):
        listed = set(batches)
        batches = [batch for batch in backend.visible(call) if batch in listed][
            :: 1 if direction == "Ascending" else -1
        ]
    page, more = backend.page(batches, query.get("nextToken"), call.number("maxResults", 100, 1000))
    body = {"invocationJobSummaries": [_job(backend, batch) for batch in page]}
    return json_response({**body, "nextToken": page[-1].id} if more else body)


def stop(backend: Backend, host: Host, call: Call, job_id: str) -> Response:
    batch = backend.batch(call, job_id)
    if batch.ended:
        raise Rejection(400, f"A job that is {_status(batch)} cannot be stopped.", "ConflictException")
    backend.cancel(batch)
    return json_response({})


def direct(backend: Backend, host: Host, call: Call, model: str, action: str) -> Response:
    request = (bedrock_converse.read if action == "converse" else _read_native)(model, call.body, in_batch=False)
    return json_response(_reply(request, backend.direct(host, request)))


def _error_headers(error: Rejection) -> dict[str, str]:
    usual = _ERROR_TYPES.get(error.status, "InternalServerException" if error.status >= 500 else "ValidationException")
    kind = error.code if error.code and error.code.endswith("Exception") else usual
    return {"x-amzn-ErrorType": f"{kind}:http://internal.amazon.com/coral/com.amazon.bedrock/"}


BEDROCK = Host(
    name="bedrock",
    base_path="/bedrock",
    prefix="/bedrock",
    routes=[
        ("POST", "/model-invocation-job", "create", create),
        ("GET", "/model-invocation-jobs", "list", list_jobs),
        ("GET", _JOB, "status", status),
        ("POST", f"{_JOB}/stop", "cancel", stop),
        ("POST", "/model/(.+)/(invoke|converse)", "direct", direct),
    ],
    key_headers=["authorization"],
    signing_service="bedrock",
    bad_key=(403, "The security token included in the request is invalid.", "UnrecognizedClientException"),
    expired_key=(403, "The security token included in the request is expired", "ExpiredTokenException"),
    line=_line,
    lists_unfinished=False,
    result_files=_result_files,
    error_body=lambda error: {"message": error.message},
    error_headers=_error_headers,
    no_credit=(403, "Model access is denied due to INVALID_PAYMENT_INSTRUMENT: provide a valid one.", None),
    max_requests=100_000,
    max_bytes=1_000_000_000,
    batch_id="{:.12}",
)
