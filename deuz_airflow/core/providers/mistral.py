"""Mistral: OpenAI's files and chat bodies under a few other names, and jobs of its own."""

from dataclasses import replace
from functools import partial
from typing import Any

import msgspec

from deuz_airflow.core.providers import openai_chat
from deuz_airflow.core.providers.base import ID, Call, Framing, Json, Payload, Wire, data_url
from deuz_airflow.core.providers.codec import decode, encode, unix_seconds
from deuz_airflow.core.providers.hosts import ModelRef
from deuz_airflow.core.providers.listing import Listing, read_entries
from deuz_airflow.core.providers.openai_batches import ENDPOINTS, Metadata, OpenAIBatches, labels, with_faults
from deuz_airflow.core.providers.outcomes import Fault
from deuz_airflow.core.types.batches import BatchStatus, Counts, State
from deuz_airflow.core.types.requests import Part, PdfPart

_STATES: dict[str, State] = {
    "QUEUED": "pending",
    "CANCELLATION_REQUESTED": "cancelling",
    "SUCCESS": "completed",
    "FAILED": "failed",
    "TIMEOUT_EXCEEDED": "expired",
    "CANCELLED": "cancelled",
}


def _spell_part(part: Part) -> Json:
    if isinstance(part, PdfPart):
        return {"type": "document_url", "document_url": data_url(part)}
    return openai_chat.spell_part(part)


PROTOCOL = replace(openai_chat.PROTOCOL, write=partial(openai_chat.write, spell=_spell_part, cap_name="max_tokens"))


class _Job(Wire):
    id: str
    status: str
    created_at: Any = None
    total_requests: int | None = None
    succeeded_requests: int | None = None
    failed_requests: int | None = None
    output_file: str | None = None
    error_file: str | None = None
    errors: list[Fault] | None = None
    metadata: Metadata | None = None

    def normalized(self) -> BatchStatus:
        status = BatchStatus(
            id=self.id,
            state=_STATES.get(self.status.upper(), "running"),
            provider_state=self.status,
            counts=Counts(self.total_requests or 0, self.succeeded_requests or 0, self.failed_requests or 0),
            created_at=unix_seconds(self.created_at),
            label=self.metadata.deuz_token if self.metadata else None,
            result_refs=tuple(filter(None, (self.output_file, self.error_file))),
        )
        # In any other state, `errors` only sums up the rows that failed.
        return with_faults(status, self.errors or []) if status.state == "failed" else status


class _Page(Wire):
    total: int
    data: list[msgspec.Raw] | None = None


_PAGE = msgspec.json.Decoder(_Page)


class MistralBatches(OpenAIBatches):
    batch_decoder = msgspec.json.Decoder(_Job, strict=False)
    path = "batch/jobs"
    lists_failures = False

    @staticmethod
    def framing(model: ModelRef) -> Framing:
        return Framing(b'{"custom_id":"%b","body":' % ID)

    def create(self, payload: Payload, token: str, upload_id: str | None, display_name: str | None) -> Call:
        job = {
            "input_files": [upload_id],
            "endpoint": ENDPOINTS[self.model.host.protocol],
            "model": self.model.name,
            "metadata": labels(token, display_name),
        }
        return Call("POST", f"{self.url}/{self.path}", content=encode(job))

    def read_listing(self, cursor: str | None, content: bytes) -> Listing:
        page, pages_read = decode(_PAGE, content), int(cursor or 0) + 1
        batches, odd, _ = read_entries(page.data or [], self.read_status)
        # No earlier page was shorter than this one, so the product is never above the number seen.
        has_more = 0 < pages_read * len(page.data or []) < page.total
        return Listing(batches, odd, str(pages_read) if has_more else None)
