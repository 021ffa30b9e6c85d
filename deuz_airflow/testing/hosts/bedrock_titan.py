"""The native requests and replies of Titan's text embeddings, version 2."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from ..records import ModelRequest, Result, Settings
from ..wire import Strict


class Order(Strict, rename="camel"):
    input_text: Annotated[str, Meta(min_length=1)]
    dimensions: int | None = None
    normalize: bool = True
    embedding_types: list[Literal["float"]] | None = None


def read(model: str, body: bytes) -> ModelRequest:
    order = msgspec.json.decode(body, type=Order)
    return ModelRequest(Settings("embeddings", model, dimensions=order.dimensions), body, order.input_text)


def reply(request: ModelRequest, result: Result) -> dict[str, Any]:
    values = msgspec.Raw(msgspec.json.encode(result.vector.tolist()))
    body: dict[str, Any] = {"embedding": values, "embeddingsByType": {"float": values}}
    if not result.answer.readable:
        body = {"said": values}
    if result.answer.report_usage:
        body["inputTextTokenCount"] = result.tokens.input
    return body
