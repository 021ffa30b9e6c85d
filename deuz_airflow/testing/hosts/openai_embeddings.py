"""Embeddings in OpenAI's format, which Azure and Mistral share."""

from base64 import b64encode
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from ..records import ModelRequest, Result, Settings
from ..wire import Rejection, Strict

_Text = Annotated[str, Meta(min_length=1)]


class Order(Strict):
    model: str
    input: _Text | Annotated[list[_Text], Meta(min_length=1)]
    encoding_format: Literal["float", "base64"] | None = None


class OpenAIOrder(Order):
    dimensions: int | None = None
    user: str | None = None


class MistralOrder(Order):
    output_dimension: int | None = None
    output_dtype: Literal["float"] | None = None
    metadata: dict[str, Any] | None = None


def read(host: str, body: bytes) -> list[ModelRequest]:
    order: Order
    if host == "mistral":
        order = msgspec.json.decode(body, type=MistralOrder)
        settings = Settings("embeddings", order.model, dimensions=order.output_dimension)
    else:
        order = msgspec.json.decode(body, type=OpenAIOrder)
        packed = order.encoding_format == "base64"
        settings = Settings("embeddings", order.model, dimensions=order.dimensions, packed=packed)
    texts = [order.input] if isinstance(order.input, str) else order.input
    return [ModelRequest(settings, body, text) for text in texts]


def read_one(host: str, body: bytes) -> ModelRequest:
    first, *others = read(host, body)
    if others:
        raise Rejection(400, "The simulator takes one input on each line of a batch.")
    return first


def reply(settings: Settings, results: list[Result]) -> dict[str, Any]:
    data = [
        {"object": "embedding", "embedding": _written(result, settings.packed), "index": index}
        for index, result in enumerate(results)
    ]
    # No order is promised.
    body: dict[str, Any] = {"id": results[0].id, "object": "list", "data": data[::-1], "model": results[0].model}
    if all(result.answer.report_usage for result in results):
        tokens = sum(result.tokens.input for result in results)
        body["usage"] = {"prompt_tokens": tokens, "total_tokens": tokens}
    if not all(result.answer.readable for result in results):
        body["data"] = {"said": data}
    return body


def _written(result: Result, packed: bool) -> Any:
    return b64encode(result.vector.astype("<f4")).decode() if packed else result.vector.tolist()
