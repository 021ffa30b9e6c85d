"""Gemini's Files and Batches API. Requests always go up as a file, so the inline size limit never applies."""

from typing import Any

import msgspec

from deuz_airflow.core.errors import ServerError
from deuz_airflow.core.providers import base
from deuz_airflow.core.providers.base import Call, Download, Framing, Payload, Wire, present, segment
from deuz_airflow.core.providers.codec import decode, encode, unix_seconds
from deuz_airflow.core.providers.gemini_content import Camel
from deuz_airflow.core.providers.hosts import HOSTS, ModelRef
from deuz_airflow.core.providers.listing import Listing, read_page
from deuz_airflow.core.providers.outcomes import Fault
from deuz_airflow.core.types.batches import BatchStatus, Counts, State

_STATES: dict[str, State] = {
    **dict.fromkeys(("UNSPECIFIED", "QUEUED", "PENDING"), "pending"),
    "CANCELLING": "cancelling",
    "SUCCEEDED": "completed",
    "CANCELLED": "cancelled",
    **dict.fromkeys(("EXPIRED", "PARTIALLY_SUCCEEDED"), "expired"),
    "FAILED": "failed",
}
GRPC_EXHAUSTED = 8
_LONGEST_NAME = 64
_JSONL = "application/jsonl"


def state_of(state: str) -> State:
    return _STATES.get(state.upper().rpartition("_STATE_")[2], "running")


def job_name(token: str, display_name: str | None) -> str:
    return f"{(display_name or 'deuz-batch')[:_LONGEST_NAME]}-{token}"


class _Stats(Camel):
    request_count: int | None = None
    successful_request_count: int | None = None
    failed_request_count: int | None = None

    def normalized(self) -> Counts:
        return Counts(self.request_count or 0, self.successful_request_count or 0, self.failed_request_count or 0)


class _Inlined(Camel):
    inlined_responses: list[msgspec.Raw] = msgspec.field(default_factory=list)


class _Output(Camel):
    responses_file: str | None = None
    inlined_responses: _Inlined | None = None


class _Metadata(Camel):
    state: str = "BATCH_STATE_UNSPECIFIED"
    display_name: str | None = None
    create_time: Any = None
    batch_stats: _Stats | None = None
    output: _Output | None = None


class _Operation(Wire):
    name: str
    metadata: _Metadata = msgspec.field(default_factory=_Metadata)
    error: Fault | None = None
    response: _Output | None = None

    @property
    def output(self) -> _Output:
        """It is given in two places, and either may be left out."""
        given = (self.metadata.output, self.response)
        return next((each for each in given if each and (each.responses_file or each.inlined_responses)), _Output())

    def normalized(self) -> BatchStatus:
        job, fault = self.metadata, self.error or Fault()
        created_at = unix_seconds(job.create_time)
        state = state_of(job.state)
        ref = self.output.responses_file or (self.name if self.output.inlined_responses else None)
        return BatchStatus(
            id=self.name,
            state=state,
            provider_state=job.state,
            counts=(job.batch_stats or _Stats()).normalized(),
            created_at=created_at,
            expires_at=created_at and created_at + HOSTS["gemini"].window_seconds,
            error=fault.text or None,
            queue_full=state == "failed" and fault.code == GRPC_EXHAUSTED and not (ref or fault.out_of_credit),
            out_of_credit=fault.out_of_credit,
            label=job.display_name,
            result_refs=(ref,) if ref else (),
        )


class _File(Wire):
    name: str


class _Uploaded(Wire):
    file: _File


# Not strict, because Gemini writes its counts as strings.
_OPERATION = msgspec.json.Decoder(_Operation, strict=False)
_UPLOADED = msgspec.json.Decoder(_Uploaded)


class GeminiBatches(base.FileBatchApi):
    batch_decoder = _OPERATION
    drops_requests = True

    @staticmethod
    def framing(model: ModelRef) -> Framing:
        return Framing(b'{"key":"%b","request":' % base.ID)

    def upload(self, payload: Payload, token: str) -> base.Flow[str]:
        started = yield Call(
            "POST",
            f"{self.url.removesuffix('/v1beta')}/upload/v1beta/files",
            headers={
                "x-goog-upload-protocol": "resumable",
                "x-goog-upload-command": "start",
                "x-goog-upload-header-content-length": str(payload.size),
                "x-goog-upload-header-content-type": _JSONL,
            },
            content=encode({"file": {"displayName": f"deuz-{token}"}}),
        )
        if "x-goog-upload-url" not in started.headers:
            raise ServerError("Gemini named no URL to upload to. Check that proxies pass X-Goog-Upload-URL on.")
        headers = {"x-goog-upload-command": "upload, finalize", "x-goog-upload-offset": "0", "content-type": _JSONL}
        finished = yield Call("POST", started.headers["x-goog-upload-url"], headers=headers, content=payload)
        return decode(_UPLOADED, finished.content).file.name

    def delete_upload(self, upload_id: str) -> Call:
        return Call("DELETE", self._resource("files", upload_id))

    def create(self, payload: Payload, token: str, upload_id: str | None, display_name: str | None) -> Call:
        batch = {"displayName": job_name(token, display_name), "inputConfig": {"fileName": upload_id}}
        return self.ask(
            ":asyncBatchEmbedContent" if self.model.embeds else ":batchGenerateContent", encode({"batch": batch})
        )

    def ask(self, path: str, body: bytes) -> Call:
        return Call("POST", self._resource("models", self.model.name) + path, content=body)

    def status(self, batch_id: str) -> Call:
        return Call("GET", self._resource("batches", batch_id))

    def listing(self, size: int, cursor: str | None) -> Call:
        return Call("GET", f"{self.url}/batches", present(pageSize=size, pageToken=cursor))

    def read_listing(self, cursor: str | None, content: bytes) -> Listing:
        return read_page(content, "operations", "nextPageToken", self.read_status)

    def cancel(self, batch_id: str) -> Call:
        return Call("POST", f"{self._resource('batches', batch_id)}:cancel")

    def download(self, ref: str) -> Download:
        if ref.startswith("batches/"):
            return Download(self.status(ref), _read_inlined)
        # The Files API refuses the long names of its own result files in every call but this one.
        return Download(Call("GET", f"{self._resource('files', ref)}:download", {"alt": "media"}))

    def _resource(self, collection: str, name: str) -> str:
        return f"{self.url}/{collection}/{segment(name.removeprefix(f'{collection}/'))}"


def _read_inlined(content: bytes) -> tuple[list[msgspec.Raw], None]:
    inlined = decode(_OPERATION, content).output.inlined_responses
    return inlined.inlined_responses if inlined else [], None
