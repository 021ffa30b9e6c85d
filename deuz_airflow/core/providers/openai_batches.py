"""OpenAI's Files and Batches API, which Azure and Groq speak too."""

from dataclasses import replace
from typing import Any

import msgspec

from deuz_airflow.core.providers import base
from deuz_airflow.core.providers.base import Call, Download, Framing, Payload, Wire, present, segment
from deuz_airflow.core.providers.codec import decode, encode, unix_seconds
from deuz_airflow.core.providers.hosts import ModelRef
from deuz_airflow.core.providers.outcomes import Fault
from deuz_airflow.core.types.batches import BatchStatus, Counts, State

ENDPOINTS = {
    "openai-responses": "/v1/responses",
    **dict.fromkeys(["openai-chat", "mistral"], "/v1/chat/completions"),
    **dict.fromkeys(["openai-embeddings", "mistral-embeddings"], "/v1/embeddings"),
}

_NAMED_AS_OURS: tuple[State, ...] = ("cancelling", "completed", "cancelled", "expired", "failed")
_STATES: dict[str, State] = {
    **{state: state for state in _NAMED_AS_OURS},
    "validating": "pending",
    "canceling": "cancelling",
    "canceled": "cancelled",
}

# Azure takes no shorter life than this.
_EXPIRY = {"expires_after[anchor]": "created_at", "expires_after[seconds]": str(14 * 24 * 3600)}
_LONGEST_LABEL = 512


def state_of(status: str) -> State:
    return _STATES.get(status.lower(), "running")


def labels(token: str, display_name: str | None) -> base.Json:
    return present(deuz_token=token, display_name=display_name and display_name[:_LONGEST_LABEL])


def with_faults(status: BatchStatus, faults: list[Fault]) -> BatchStatus:
    """Those of the batch as a whole."""
    quota = next((fault for fault in faults if fault.queue_full and not status.counts.succeeded), Fault())
    return replace(
        status,
        # A fault in the request settings is reported once for every line.
        error="; ".join(list(dict.fromkeys(fault.text for fault in faults))[:3]) or None,
        queue_full=quota.queue_full,
        queue_limit=quota.queue_limit,
        out_of_credit=any(fault.out_of_credit for fault in faults),
    )


class RequestCounts(Wire):
    total: int | None = None
    completed: int | None = None
    failed: int | None = None

    def normalized(self) -> Counts:
        return Counts(self.total or 0, self.completed or 0, self.failed or 0)


class _File(Wire):
    id: str


class _Errors(Wire):
    data: list[Fault] | None = None


class Metadata(Wire):
    deuz_token: str | None = None


class _Batch(Wire):
    id: str
    status: str
    created_at: Any = None
    expires_at: Any = None
    output_file_id: str | None = None
    error_file_id: str | None = None
    errors: _Errors | list[Fault] | None = None
    request_counts: RequestCounts | None = None
    metadata: Metadata | None = None

    def normalized(self) -> BatchStatus:
        faults = (self.errors.data if isinstance(self.errors, _Errors) else self.errors) or []
        status = BatchStatus(
            id=self.id,
            state=state_of(self.status),
            provider_state=self.status,
            counts=(self.request_counts or RequestCounts()).normalized(),
            created_at=unix_seconds(self.created_at),
            expires_at=unix_seconds(self.expires_at),
            label=self.metadata.deuz_token if self.metadata else None,
            result_refs=tuple(filter(None, (self.output_file_id, self.error_file_id))),
        )
        return with_faults(status, faults) if faults else status


_FILE = msgspec.json.Decoder(_File)


class OpenAIBatches(base.FileBatchApi):
    batch_decoder = msgspec.json.Decoder(_Batch, strict=False)

    @staticmethod
    def framing(model: ModelRef) -> Framing:
        url = ENDPOINTS[model.host.protocol].encode()
        return Framing(b'{"custom_id":"%b","method":"POST","url":"%b","body":' % (base.ID, url))

    def upload(self, payload: Payload, token: str) -> base.Flow[str]:
        response = yield Call(
            "POST",
            f"{self.url}/files",
            form={"purpose": "batch"} | (_EXPIRY if self.model.host.uploads_expire else {}),
            files={"file": (f"deuz-{token}.jsonl", payload.file, "application/jsonl")},
        )
        return decode(_FILE, response.content).id

    def delete_upload(self, upload_id: str) -> Call:
        return Call("DELETE", f"{self.url}/files/{segment(upload_id)}")

    def create(self, payload: Payload, token: str, upload_id: str | None, display_name: str | None) -> Call:
        batch = {
            "input_file_id": upload_id,
            "endpoint": ENDPOINTS[self.model.host.protocol],
            "completion_window": "24h",
            "metadata": labels(token, display_name),
        }
        return Call("POST", f"{self.url}/batches", content=encode(batch))

    def download(self, ref: str) -> Download:
        return Download(Call("GET", f"{self.url}/files/{segment(ref)}/content"))
