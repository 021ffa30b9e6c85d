"""Anthropic's Message Batches API: one JSON body, and no label."""

from typing import Any
from urllib.parse import urlsplit

import msgspec

from deuz_airflow.core.providers.base import ID, BatchApi, Call, Download, Framing, Payload, Wire, segment
from deuz_airflow.core.providers.codec import unix_seconds
from deuz_airflow.core.providers.hosts import ModelRef
from deuz_airflow.core.types.batches import BatchStatus, Counts, State


class _Counts(Wire):
    processing: int | None = None
    succeeded: int | None = None
    errored: int | None = None
    canceled: int | None = None
    expired: int | None = None

    def normalized(self) -> Counts:
        done = [count or 0 for count in (self.succeeded, self.errored, self.canceled, self.expired)]
        return Counts((self.processing or 0) + sum(done), *done)


class _Batch(Wire):
    id: str
    processing_status: str
    request_counts: _Counts | None = None
    created_at: Any = None
    expires_at: Any = None
    archived_at: Any = None
    results_url: str | None = None

    def _state(self, counts: Counts) -> State:
        if (status := self.processing_status.lower()) != "ended":
            return "cancelling" if status == "canceling" else "running"
        # Anthropic has one final state, so how the batch ended shows only in its requests.
        if counts.cancelled:
            return "cancelled"
        return "expired" if counts.expired else "completed"

    def normalized(self) -> BatchStatus:
        counts = (self.request_counts or _Counts()).normalized()
        return BatchStatus(
            id=self.id,
            state=self._state(counts),
            provider_state=self.processing_status,
            counts=counts,
            created_at=unix_seconds(self.created_at),
            expires_at=unix_seconds(self.expires_at),
            result_refs=(self.results_url or f"/v1/messages/batches/{segment(self.id)}/results",),
            archived=self.archived_at is not None,
        )


class AnthropicBatches(BatchApi):
    batch_decoder = msgspec.json.Decoder(_Batch, strict=False)
    path = "messages/batches"
    labelled = False

    @staticmethod
    def framing(model: ModelRef) -> Framing:
        return Framing(b'{"custom_id":"%b","params":' % ID, b'{"requests":[', b"]}")

    def create(self, payload: Payload, token: str, upload_id: str | None, display_name: str | None) -> Call:
        return Call("POST", f"{self.url}/{self.path}", content=payload)

    def download(self, ref: str) -> Download:
        # Behind a gateway `results_url` still names Anthropic, so only its path is used, under our base URL.
        root, results = self.url.removesuffix("/v1"), urlsplit(ref)
        path = results.path.removeprefix(f"{urlsplit(root).path}/").lstrip("/")
        url = f"{root}/{path}?{results.query}".removesuffix("?")
        return Download(Call("GET", url, headers={"accept": "application/binary"}))
