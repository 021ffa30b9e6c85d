"""Vertex AI: its batch prediction jobs, and the lines in which they give each protocol's replies."""

from dataclasses import replace
from functools import partial
from http import HTTPStatus
from typing import Any
from urllib.parse import quote

import msgspec

from deuz_airflow.core.errors import BatchError
from deuz_airflow.core.providers import anthropic_messages, embeddings, gemini_content
from deuz_airflow.core.providers.base import (
    ID,
    Call,
    Framing,
    Json,
    Payload,
    Protocol,
    Recipe,
    StagingBatchApi,
    Wire,
    present,
    segment,
)
from deuz_airflow.core.providers.codec import UNREADABLE, decode, encode, plain, unix_seconds
from deuz_airflow.core.providers.gemini_batches import GRPC_EXHAUSTED, job_name, state_of
from deuz_airflow.core.providers.gemini_content import Camel
from deuz_airflow.core.providers.hosts import ModelRef
from deuz_airflow.core.providers.listing import Listing, read_page
from deuz_airflow.core.providers.outcomes import Fault, not_run, read_fault
from deuz_airflow.core.providers.salvage import salvage
from deuz_airflow.core.providers.vertex_schemas import as_columns
from deuz_airflow.core.types.batches import BatchStatus, Counts
from deuz_airflow.core.types.replies import Reply
from deuz_airflow.core.types.requests import Message

_STATUS_BY_PHRASE = {status.phrase: status.value for status in HTTPStatus}
_NOT_ONE_REGION = ("global", "us", "eu")


def _write_gemini(recipe: Recipe, instructions: str | None, turns: list[Message]) -> Json:
    if recipe.direct:
        return gemini_content.write(recipe, instructions, turns)
    # Only labels are known to come back, so the id is there too.
    labels = {"labels": {"deuz_id": msgspec.Raw(b'"%b"' % ID)}}
    return labels | gemini_content.write(recipe, instructions, turns, schema_keys=("responseSchema", "parameters"))


class _Labels(Wire):
    deuz_id: Any = None


class _Request(Wire):
    labels: _Labels | None = None


class _Line(Wire):
    custom_id: Any = None
    key: Any = None
    request: _Request | None = None
    status: str | Fault | None = None
    response: msgspec.Raw = msgspec.Raw(b"{}")

    def __post_init__(self) -> None:
        labels = self.request and self.request.labels
        self.custom_id = self.custom_id or self.key or (labels and labels.deuz_id)


def _fault(status: str | Fault) -> Fault:
    """From text such as `Bad Request: {...}`."""
    if isinstance(status, Fault):
        return status
    phrase, brace, rest = status.partition("{")
    fault = read_fault((brace + rest).encode()) if brace else Fault(status)
    if not fault.implied_status:
        fault.code = _STATUS_BY_PHRASE.get(phrase.partition(":")[0].strip())
    return fault


def _in_jobs(protocol: Protocol) -> Protocol:
    def read_line(line: _Line) -> Reply:
        if line.status:
            return gemini_content.failure(_fault(line.status))
        if (response := bytes(line.response)) in (b"{}", b"null"):
            return not_run("cancelled")
        try:
            return protocol.read_body(decode(protocol.body, response))
        except UNREADABLE as error:
            return salvage(protocol, plain(response), error)

    ids = (("custom_id",), ("key",), ("request", "labels", "deuz_id"))
    line = msgspec.json.Decoder(_Line)
    return replace(protocol, line=line, read_line=read_line, body_in_line=("response",), ids_in_line=ids)


_write_claude = partial(anthropic_messages.write_for_cloud, "vertex-2023-10-16")
GEMINI = _in_jobs(replace(gemini_content.PROTOCOL, write=_write_gemini, batch_schema=as_columns))
CLAUDE = _in_jobs(replace(anthropic_messages.PROTOCOL, path=":rawPredict", write=_write_claude))
EMBEDDINGS, SINGLE_EMBEDDINGS = _in_jobs(embeddings.VERTEX), _in_jobs(embeddings.VERTEX_SINGLE)


class _Stats(Camel):
    successful_count: int = 0
    failed_count: int = 0
    incomplete_count: int = 0


class _Destination(Camel):
    output_uri_prefix: str = ""


class _Output(Camel):
    gcs_destination: _Destination = msgspec.field(default_factory=_Destination)


class _Job(Camel):
    name: str
    display_name: str | None = None
    state: str = "JOB_STATE_PENDING"
    create_time: Any = None
    error: Fault | None = None
    completion_stats: _Stats = msgspec.field(default_factory=_Stats)
    output_config: _Output = msgspec.field(default_factory=_Output)

    def normalized(self) -> BatchStatus:
        state, fault, stats = state_of(self.state), self.error or Fault(), self.completion_stats
        done = stats.successful_count + stats.failed_count
        return BatchStatus(
            id=self.name.rpartition("/")[2],
            state=state,
            provider_state=self.state,
            # An incomplete count of -1 means that it is not known.
            counts=Counts(done + max(0, stats.incomplete_count), stats.successful_count, stats.failed_count),
            created_at=unix_seconds(self.create_time),
            error=fault.text or None,
            queue_full=state == "failed" and fault.code == GRPC_EXHAUSTED and not (done or fault.out_of_credit),
            out_of_credit=fault.out_of_credit,
            label=self.display_name,
            result_refs=StagingBatchApi.refs(self.output_config.gcs_destination.output_uri_prefix),
        )


class VertexJobs(StagingBatchApi):
    # Not strict, because Google writes its counts as strings.
    batch_decoder = msgspec.json.Decoder(_Job, strict=False)
    drops_requests = repeats_lines = True

    @staticmethod
    def framing(model: ModelRef) -> Framing:
        return Framing(b'{"%b":"%b","request":' % (b"custom_id" if _is_claude(model) else b"key", ID))

    def check(self) -> None:
        if _is_claude(self.model) and self.place.location in _NOT_ONE_REGION:
            raise BatchError(
                f"Vertex AI takes Claude's batches only in a single region, and the location is {self.place.location}. "
                "Give one such as us-east5 as `location`, in the connection's extras or in `cloud`, or set "
                "GOOGLE_CLOUD_LOCATION."
            )

    def create(self, payload: Payload, token: str, upload_id: str | None, display_name: str | None) -> Call:
        results = {"outputUriPrefix": f"{upload_id}{self.RESULTS}"}
        job = {
            "displayName": job_name(token, display_name),
            "model": f"{self._publisher}/models/{self.model.name}",
            "inputConfig": {"instancesFormat": "jsonl", "gcsSource": {"uris": [f"{upload_id}{self.INPUT}"]}},
            "outputConfig": {"predictionsFormat": "jsonl", "gcsDestination": results},
        }
        return Call("POST", self._jobs, content=encode(job))

    def status(self, batch_id: str) -> Call:
        return Call("GET", f"{self._jobs}/{segment(batch_id.rpartition('/')[2])}")

    def listing(self, size: int, cursor: str | None) -> Call:
        return Call("GET", self._jobs, present(pageSize=size, pageToken=cursor))

    def read_listing(self, cursor: str | None, content: bytes) -> Listing:
        return read_page(content, "batchPredictionJobs", "nextPageToken", self.read_status)

    def cancel(self, batch_id: str) -> Call:
        return Call("POST", f"{self.status(batch_id).url}:cancel", content=b"{}")

    def result_files(self, batch: BatchStatus, paths: list[str]) -> list[str]:
        """Incremental files repeat the final ones, and may be all that a job leaves when it stops early."""
        early = [path for path in paths if "incremental" in path.rpartition(self.RESULTS)[2]]
        final = [path for path in paths if path not in early]
        return final if final and batch.state == "completed" else final + early

    def ask(self, path: str, body: bytes) -> Call:
        model = f"{self._publisher}/models/{quote(self.model.name, safe='@')}"
        return Call("POST", f"{self._parent}/{model}{path}", content=body)

    @property
    def _publisher(self) -> str:
        return f"publishers/{'anthropic' if _is_claude(self.model) else 'google'}"

    @property
    def _parent(self) -> str:
        return f"{self.url}/projects/{segment(self.place.project)}/locations/{self.place.location}"

    @property
    def _jobs(self) -> str:
        return f"{self._parent}/batchPredictionJobs"


def _is_claude(model: ModelRef) -> bool:
    return model.host.protocol == "vertex-claude"
