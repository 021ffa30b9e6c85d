"""Embeddings in Google's format. The Gemini API has a request's options beside its content, and Vertex under a key."""

from typing import Any

import msgspec

from ..records import ModelRequest, Result, Settings
from ..wire import Rejection, decode_fields
from .gemini_requests import fields_of, text_of

_OPTIONS = "taskType title outputDimensionality"
_TASKS = """TASK_TYPE_UNSPECIFIED RETRIEVAL_QUERY RETRIEVAL_DOCUMENT SEMANTIC_SIMILARITY CLASSIFICATION CLUSTERING
    QUESTION_ANSWERING FACT_VERIFICATION CODE_RETRIEVAL_QUERY"""


def read(model: str, body: bytes, *, vertex: bool = False) -> ModelRequest:
    fields = fields_of(msgspec.json.decode(body), f"model content {'embedContentConfig' if vertex else _OPTIONS}")
    options = fields_of(fields.get("embedContentConfig", {}), f"{_OPTIONS} autoTruncate") if vertex else fields
    if "taskType" in options and options["taskType"] not in _TASKS.split():
        raise Rejection(400, f"Invalid value at 'task_type': {options['taskType']}.")
    dimensions = msgspec.convert(options.get("outputDimensionality"), int | None)
    settings = Settings("embeddings", model, dimensions=dimensions, cuts=options.get("autoTruncate") is not False)
    request = ModelRequest(settings, body)
    request.prompt = text_of(request, [fields.get("content")])
    if not (request.prompt or request.attachments):
        request.rejection = Rejection(400, "EmbedContentRequest.content contains an empty Part.")
    return request


def read_many(model: str, body: bytes, *, vertex: bool = False) -> list[ModelRequest]:
    given = fields_of(decode_fields(body), "model requests").get("requests", b"[]")
    requests = [read(model, bytes(each), vertex=vertex) for each in msgspec.json.decode(given, type=list[msgspec.Raw])]
    if not vertex and any(fields.get("model") != f"models/{model}" for fields in msgspec.json.decode(given)):
        raise Rejection(400, f"Each request must name the model of the call, models/{model}.")
    return requests


def reply(result: Result, *, vertex: bool = False) -> dict[str, Any]:
    return {"embedding": _embedding(result), **_usage([result], vertex)}


def reply_to_many(results: list[Result], *, vertex: bool = False) -> dict[str, Any]:
    return {"embeddings": [_embedding(result) for result in results], **_usage(results, vertex)}


def _embedding(result: Result) -> dict[str, Any]:
    return {"values" if result.answer.readable else "said": result.vector.tolist()}


def _usage(results: list[Result], vertex: bool) -> dict[str, Any]:
    counted = vertex or results[0].model != "gemini-embedding-001"
    if not (counted and all(result.answer.report_usage for result in results)):
        return {}
    return {"usageMetadata": {"promptTokenCount": sum(result.tokens.input for result in results)}}
