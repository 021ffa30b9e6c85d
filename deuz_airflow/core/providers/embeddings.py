"""Embeddings on each host. A reply's text is its vector, as little-endian float32 in base64, as OpenAI sends it."""

import re
import struct
from binascii import b2a_base64
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import msgspec

from deuz_airflow.core.errors import BatchError
from deuz_airflow.core.providers import gemini_content, openai_chat, openai_common
from deuz_airflow.core.providers.base import Json, Metered, Packing, Protocol, Recipe, Wire, present
from deuz_airflow.core.providers.capabilities import Capabilities
from deuz_airflow.core.providers.codec import encode, plain
from deuz_airflow.core.providers.gemini_content import Camel
from deuz_airflow.core.providers.outcomes import Fault, answered, errored, unreadable
from deuz_airflow.core.types.replies import Reply, Usage
from deuz_airflow.core.types.requests import Embedding, Message, TaskType

Values = str | list[float | None] | None

_OUR_OPTIONS = re.compile(r"dimension|encoding_?format|embed_?content_?config", re.IGNORECASE)
_TASKS_IN_WORDS = {
    "RETRIEVAL_QUERY": "search result",
    "QUESTION_ANSWERING": "question answering",
    "FACT_VERIFICATION": "fact checking",
    "CODE_RETRIEVAL_QUERY": "code retrieval",
    "CLASSIFICATION": "classification",
    "CLUSTERING": "clustering",
    "SEMANTIC_SIMILARITY": "sentence similarity",
}


def _as_text(values: Values) -> str:
    """Empty for what is no vector, which then fails only its own row."""
    if values is None or isinstance(values, str):
        return values or ""
    try:
        return b2a_base64(struct.pack(f"<{len(values)}f", *values), newline=False).decode()
    except (OverflowError, struct.error):
        return ""


def _reply(vectors: Sequence[Values], usage: Usage | None) -> Reply:
    return answered("succeeded", _as_text(vectors[0]), None, usage) if vectors else unreadable("no vector", usage)


def _asked(recipe: Recipe, turns: list[Message]) -> tuple[str, Embedding]:
    assert recipe.embedding
    if recipe.embedding.task_type and recipe.can.task_type is None:
        raise BatchError(f"{recipe.model} has no task types. Remove `task_type`.")
    if name := next(filter(_OUR_OPTIONS.search, recipe.options), None):
        raise BatchError(f"Remove {name!r} from provider_options. Give `dimensions` and `task_type` as options.")
    return task_lead(recipe.can, recipe.embedding) + turns[0].text, _fitted(recipe, *recipe.embedding)


def task_lead(can: Capabilities, embedding: Embedding | None) -> str:
    """What goes before the text, and is billed with it, for a model that is told its task in words."""
    if not (embedding and embedding.task_type and can.task_type == "in-text"):
        return ""
    task = _TASKS_IN_WORDS.get(embedding.task_type)
    return f"task: {task} | query: " if task else "title: none | text: "


def _fitted(recipe: Recipe, dimensions: int | None, task: TaskType | None) -> Embedding:
    usual, most = recipe.can.dimensions, recipe.can.most_dimensions
    if dimensions and most and dimensions > most:
        raise BatchError(f"{recipe.model} gives at most {most:,} dimensions. Lower `dimensions`.")
    if usual and not most and dimensions not in (None, usual):
        raise BatchError(f"{recipe.model} always gives {usual:,} dimensions. Remove `dimensions`.")
    return Embedding(None if usual and not most else dimensions, task if recipe.can.task_type == "field" else None)


class _Item(Wire):
    embedding: Values = None
    index: int | None = None


class _OpenAIBody(openai_chat.Envelope):
    data: list[_Item] | None = None


def _write_openai(recipe: Recipe, _: str | None, turns: list[Message], size_name: str, encoding: str | None) -> Json:
    text, wanted = _asked(recipe, turns)
    return present(model=recipe.model, input=text, **{size_name: wanted.dimensions}, encoding_format=encoding)


def _read_openai(body: _OpenAIBody) -> Reply:
    usage = body.usage.normalized() if body.usage else None
    if body.error and not body.data:
        return errored(body.error.inner.implied_status, body.error.inner, usage=usage)
    return _reply([item.embedding for item in body.data or ()], usage)


def _join_inputs(bodies: Sequence[bytes]) -> bytes:
    requests = list(map(plain, bodies))
    return encode(requests[0] | {"input": [request["input"] for request in requests]})


def _openai_vectors(body: _OpenAIBody) -> list[str]:
    by_place = {place if item.index is None else item.index: item for place, item in enumerate(body.data or ())}
    return [_as_text(by_place[place].embedding) for place in range(len(by_place)) if place in by_place]


def _openai_protocol(size_name: str, encoding: str | None) -> Protocol:
    write = partial(_write_openai, size_name=size_name, encoding=encoding)
    protocol = openai_common.protocol("/embeddings", write, _OpenAIBody, openai_chat.Tokens, _read_openai)
    return replace(protocol, packing=Packing(_join_inputs, _openai_vectors), dearest_cache_write=lambda _: None)


OPENAI = _openai_protocol("dimensions", "base64")
# How Mistral lays out its base64 is not documented.
MISTRAL = _openai_protocol("output_dimension", None)


class _Values(Wire):
    values: Values = None


class _GoogleBody(Camel):
    embedding: _Values | None = None
    embeddings: list[_Values] | None = None
    usage_metadata: gemini_content.Tokens | None = None
    token_count: int | str | None = None
    truncated: bool | None = None


def _google_request(recipe: Recipe, turns: list[Message]) -> tuple[Json, Json]:
    """The content, and the settings under the names that a batch has for them, which direct calls take too."""
    text, (dimensions, task) = _asked(recipe, turns)
    return {"content": {"parts": [{"text": text}]}}, present(output_dimensionality=dimensions, task_type=task)


def _write_gemini(recipe: Recipe, _: str | None, turns: list[Message]) -> Json:
    content, settings = _google_request(recipe, turns)
    return (
        present(model=f"models/{recipe.model.removeprefix('models/')}" if recipe.direct else None) | content | settings
    )


def _write_vertex(recipe: Recipe, _: str | None, turns: list[Message]) -> Json:
    content, settings = _google_request(recipe, turns)
    return content | {"embed_content_config": settings | {"auto_truncate": False}}


def _read_google(body: _GoogleBody) -> Reply:
    usage = body.usage_metadata.normalized() if body.usage_metadata else None
    if usage is None and str(body.token_count).isdecimal():
        usage = Usage(int(str(body.token_count)))
    if body.truncated:
        return errored(400, Fault("The text is too long, and the model read only its start."), usage=usage)
    return _reply([each.values for each in body.embeddings or filter(None, [body.embedding])], usage)


_GOOGLE_PACKING = Packing(
    lambda bodies: b'{"requests":[%b]}' % b",".join(bodies),
    lambda body: [_as_text(each.values) for each in body.embeddings or ()],
)
GEMINI = replace(
    gemini_content.protocol(":batchEmbedContents", _write_gemini, _GoogleBody, _read_google), packing=_GOOGLE_PACKING
)
VERTEX = replace(GEMINI, write=_write_vertex)
VERTEX_SINGLE = replace(VERTEX, path=":embedContent", packing=None)


class TitanBody(Metered):
    embedding: Values
    tokens: int | None = msgspec.field(default=None, name="inputTextTokenCount")

    def normalized(self) -> Usage | None:
        return None if self.tokens is None else Usage(self.tokens)


def write_titan(recipe: Recipe, _: str | None, turns: list[Message]) -> Json:
    text, wanted = _asked(recipe, turns)
    return present(inputText=text, dimensions=wanted.dimensions)


def read_titan(body: TitanBody) -> Reply:
    return _reply([body.embedding], body.normalized())
