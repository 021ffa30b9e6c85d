"""The lines of a Vertex job's input and results, for each kind of model."""

from collections.abc import Callable
from functools import partial
from http import HTTPStatus
from typing import Any

import msgspec

from ..host import read_row
from ..records import ModelRequest, Result, Settings
from ..wire import Rejection, Strict, rfc3339
from . import anthropic, anthropic_requests, gemini_embeddings, gemini_replies, gemini_requests
from .vertex_columns import Columns

_ID_LABEL = "deuz_id"
_PHRASES = {status.value: status.phrase for status in HTTPStatus}

read_claude = partial(anthropic_requests.read_on_cloud, "vertex-2023-10-16")


class ClaudeLine(Strict):
    custom_id: str
    request: msgspec.Raw


class GeminiLine(Strict):
    request: msgspec.Raw
    key: str | None = None


_decode_claude = msgspec.json.Decoder(ClaudeLine).decode
_decode_gemini = msgspec.json.Decoder(GeminiLine).decode


def read_lines(publisher: str, model: str, texts: list[bytes]) -> list[ModelRequest]:
    """Raises where the whole job fails."""
    read, requests = _line_reader(publisher, model), []
    for number, text in enumerate(texts, 1):
        try:
            requests.append(read(text))
        except (Rejection, msgspec.DecodeError) as error:
            raise Rejection(400, f"Failed to import data. Line {number}: {error}") from error
    if not requests:
        raise Rejection(400, "The input has no rows.")
    return requests


def _line_reader(publisher: str, model: str) -> Callable[[bytes], ModelRequest]:
    if publisher == "anthropic":
        return partial(_claude_row, partial(read_claude, model), Settings("messages", model))
    if "embed" in model:
        read = partial(gemini_embeddings.read, model, vertex=True)
        return partial(_gemini_row, read, Settings("embeddings", model), Columns())
    read = partial(gemini_requests.read, model, labelled=True)
    return partial(_gemini_row, read, Settings("generateContent", model), Columns())


def _claude_row(read: Callable[[bytes], ModelRequest], blank: Settings, text: bytes) -> ModelRequest:
    row = _decode_claude(text)
    return read_row(read, row.request, blank, row.custom_id)


def _gemini_row(read: Callable[[bytes], ModelRequest], blank: Settings, columns: Columns, text: bytes) -> ModelRequest:
    row = _decode_gemini(text)
    labels = columns.load(row.request)
    request = read_row(read, row.request, blank, row.key or labels.get(_ID_LABEL))
    request.keyed = row.key is not None
    return request


def gemini_reply(request: ModelRequest, result: Result) -> dict[str, Any]:
    body = gemini_replies.reply(request, result)
    if usage := body.get("usageMetadata"):
        del usage["serviceTier"]
        # Real batch results say this too.
        usage["trafficType"] = "ON_DEMAND"
    return body


def line(request: ModelRequest, result: Result, row_id: str | None, *, echoes_key: bool = True) -> dict[str, Any]:
    claude, embeds = request.settings.api == "messages", request.settings.api == "embeddings"
    found: dict[str, Any] = {"status": "", "processed_time": rfc3339(result.at), "request": _echo(request, row_id)}
    if error := result.failure:
        body = msgspec.json.encode((anthropic.error_body if claude else gemini_replies.error_body)(error)).decode()
        found["status"] = f"{_PHRASES.get(error.status, 'Internal Server Error')}: {body}"
        if not claude:
            found["response"] = {}
    elif embeds:
        found["response"] = gemini_embeddings.reply(result, vertex=True)
    else:
        found["response"] = (anthropic.message if claude else gemini_reply)(request, result)
    if claude:
        found["custom_id"] = row_id
    elif request.keyed and (echoes_key or embeds):
        found["key"] = row_id
    return found


def _echo(request: ModelRequest, row_id: str | None) -> Any:
    """A line whose id is damaged has the same damage in its label."""
    if row_id == request.custom_id:
        return msgspec.Raw(request.raw_body)
    body = request.body
    if isinstance(body, dict) and _ID_LABEL in body.get("labels", ()):
        body["labels"][_ID_LABEL] = row_id
    return body
