"""OpenRouter's batch API: OpenAI's states and result lines, but requests inline, results in pages, and no label."""

from functools import partial
from typing import Any

import msgspec

from deuz_airflow.core.providers.base import ID, BatchApi, Call, Download, Framing, Payload, Wire, present, segment
from deuz_airflow.core.providers.codec import decode, encode, unix_seconds
from deuz_airflow.core.providers.hosts import ModelRef
from deuz_airflow.core.providers.openai_batches import ENDPOINTS, RequestCounts, state_of
from deuz_airflow.core.providers.openai_common import Costed
from deuz_airflow.core.providers.outcomes import Fault
from deuz_airflow.core.types.batches import BatchStatus

_PAGE_ROWS = 500


class _Batch(Wire):
    id: str
    status: str
    created_at: Any = None
    expires_at: Any = None
    provider: str | None = None
    error: Fault | None = None
    request_counts: RequestCounts | None = None
    usage: Costed | None = None

    def normalized(self) -> BatchStatus:
        counts = (self.request_counts or RequestCounts()).normalized()
        state, fault = state_of(self.status), self.error or Fault()
        return BatchStatus(
            id=self.id,
            state=state,
            provider_state=self.status,
            counts=counts,
            created_at=unix_seconds(self.created_at),
            expires_at=unix_seconds(self.expires_at),
            error=fault.text or None,
            out_of_credit=fault.out_of_credit,
            reported_cost_pico=self.usage.cost_pico() if self.usage else None,
            served_by=self.provider,
            result_refs=() if state == "failed" and not counts.succeeded else (self.id,),
        )


class _Page(Wire):
    data: list[msgspec.Raw]
    next_cursor: str | None = None


_PAGE = msgspec.json.Decoder(_Page)


class OpenRouterBatches(BatchApi):
    batch_decoder = msgspec.json.Decoder(_Batch, strict=False)
    labelled = False
    bills_unreturned = True

    @staticmethod
    def framing(model: ModelRef) -> Framing:
        # The server reads the body as a stream, so `requests` has to come last.
        opening = b'{"endpoint":%b,"model":%b,"requests":[' % (encode(ENDPOINTS["openai-chat"]), encode(model.name))
        return Framing(b'{"custom_id":"%b","body":' % ID, opening, b"]}")

    def create(self, payload: Payload, token: str, upload_id: str | None, display_name: str | None) -> Call:
        return Call("POST", f"{self.url}/batches", content=payload)

    def download(self, ref: str) -> Download:
        return Download(self._page(ref, None), partial(self._read_page, ref))

    def _page(self, batch_id: str, cursor: str | None) -> Call:
        return Call("GET", f"{self.url}/batches/{segment(batch_id)}/results", present(limit=_PAGE_ROWS, cursor=cursor))

    def _read_page(self, batch_id: str, content: bytes) -> tuple[list[msgspec.Raw], Call | None]:
        page = decode(_PAGE, content)
        return page.data, self._page(batch_id, page.next_cursor) if page.next_cursor and page.data else None
