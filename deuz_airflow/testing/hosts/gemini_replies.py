"""Reply bodies and result lines in Gemini's format."""

import re
from typing import Any

import msgspec

from ..records import ModelRequest, Result
from ..wire import Rejection, quoted, tool_input
from . import gemini_embeddings

_STATUSES = {
    400: (3, "INVALID_ARGUMENT"),
    401: (16, "UNAUTHENTICATED"),
    402: (9, "FAILED_PRECONDITION"),
    403: (7, "PERMISSION_DENIED"),
    404: (5, "NOT_FOUND"),
    409: (6, "ALREADY_EXISTS"),
    413: (3, "INVALID_ARGUMENT"),
    422: (3, "INVALID_ARGUMENT"),
    429: (8, "RESOURCE_EXHAUSTED"),
    503: (14, "UNAVAILABLE"),
    504: (4, "DEADLINE_EXCEEDED"),
}
_INTERNAL = (13, "INTERNAL")
_FINISH_REASONS = {"truncated": "MAX_TOKENS", "filtered": "SAFETY"}
_UNFINISHED = {
    "expired": {"code": 4, "message": "Deadline expired."},
    "cancelled": {"code": 1, "message": "Cancelled."},
}
_LEADING_KEY = re.compile(rb'^\{("key":(?:null|"(?:[^"\\]|\\.)*"))')


def error_body(error: Rejection) -> dict[str, Any]:
    status = _STATUSES.get(error.status, _INTERNAL)[1]
    return {"error": {"code": error.status, "message": error.message, "status": status}}


def line(request: ModelRequest, result: Result, key: str | None) -> dict[str, Any]:
    if result.outcome in _UNFINISHED:
        return {"key": key, "error": _UNFINISHED[result.outcome]}
    if error := result.error:
        return {"key": key, "error": {"code": _STATUSES.get(error.status, _INTERNAL)[0], "message": error.message}}
    if request.settings.api == "embeddings":
        return {"key": key, "response": gemini_embeddings.reply(result)}
    return {"key": key, "response": reply(request, result)}


def inlined(line: bytes) -> msgspec.Raw:
    """A result line as an inline result, which carries its key in `metadata`."""
    return msgspec.Raw(_LEADING_KEY.sub(rb'{"metadata":{\1}', line))


def reply(request: ModelRequest, result: Result) -> dict[str, Any]:
    tokens, tool = result.tokens, request.settings.tool
    body: dict[str, Any] = {"responseId": result.id[:22], "modelVersion": result.model}
    if result.outcome == "refused":
        body["promptFeedback"] = {"blockReason": result.answer.reason or "PROHIBITED_CONTENT"}
    elif result.outcome != "empty":
        content: dict[str, Any] = {"role": "model"}
        if result.text and tool:
            content["parts"] = [{"functionCall": {"name": tool, "args": tool_input(result.text)}}]
        elif result.text:
            content["parts"] = [{"text": quoted(result.text)}]
        reason = result.answer.reason or _FINISH_REASONS.get(result.outcome, "STOP")
        body["candidates"] = [{"content": content, "finishReason": reason, "index": 0}]
    if not result.answer.readable:
        body["candidates"] = {"said": quoted(result.text)}
    if result.answer.report_usage:
        usage = {
            "promptTokenCount": tokens.input,
            "cachedContentTokenCount": tokens.cached,
            "candidatesTokenCount": tokens.output - tokens.reasoning,
            "thoughtsTokenCount": tokens.reasoning,
            "totalTokenCount": tokens.input + tokens.output,
            "promptTokensDetails": [{"modality": "TEXT", "tokenCount": tokens.input}],
            # Real batch results say this too, although they are billed at the batch rate.
            "serviceTier": "standard",
        }
        body["usageMetadata"] = {name: value for name, value in usage.items() if value}
    return body
