"""Requests and replies of Bedrock's Converse API."""

import re
from functools import lru_cache
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from ..records import ModelRequest, Result, Settings
from ..wire import NULL, Rejection, Strict, decode_fields, quoted, tool_input
from . import anthropic_requests
from .transcript import Transcript

_STOP_REASONS = {"truncated": "max_tokens", "refused": "content_filtered", "filtered": "content_filtered"}
_DOCUMENT_NAME = re.compile(r"( ?[a-zA-Z0-9()\[\]-])+ ?")
_Share = Annotated[float, Meta(ge=0, le=1)]


class Source(Strict):
    content: bytes = msgspec.field(name="bytes")


class Image(Strict):
    format: Literal["png", "jpeg", "gif", "webp"]
    source: Source


class Document(Strict):
    format: Literal["pdf", "csv", "doc", "docx", "xls", "xlsx", "html", "txt", "md"]
    name: Annotated[str, Meta(max_length=200)]
    source: Source
    citations: dict[Literal["enabled"], bool] | None = None

    def __post_init__(self) -> None:
        if not _DOCUMENT_NAME.fullmatch(self.name):
            raise ValueError("a document's name may hold only letters, digits, single spaces, hyphens and brackets")


class Block(Strict, rename="camel"):
    text: Annotated[str, Meta(pattern=r"\S")] | None = None
    image: Image | None = None
    document: Document | None = None
    cache_point: dict[Literal["type", "ttl"], Literal["default", "5m", "1h"]] | None = None

    def __post_init__(self) -> None:
        if (self.text, self.image, self.document, self.cache_point).count(None) != 3:
            raise ValueError("a content block sets exactly one of text, image, document and cachePoint")


class Message(Strict):
    role: Literal["user", "assistant"]
    content: Annotated[list[Block], Meta(min_length=1)]


class Inference(Strict, rename="camel"):
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    temperature: _Share | None = None
    top_p: _Share | None = None
    stop_sequences: list[str] | None = None


class JsonSchema(Strict):
    schema: str
    name: str | None = None
    description: str | None = None


class TextFormat(Strict):
    type: Literal["json_schema"]
    structure: Annotated[dict[Literal["jsonSchema"], JsonSchema], Meta(min_length=1)]


class Output(Strict, rename="camel"):
    text_format: TextFormat | None = None
    effort: str | None = None


class Tool(Strict, rename="camel"):
    name: str
    input_schema: Annotated[dict[Literal["json"], dict[str, Any]], Meta(min_length=1)]
    description: str | None = None
    strict: bool = False


class Tools(Strict, rename="camel"):
    tools: Annotated[list[Annotated[dict[Literal["toolSpec"], Tool], Meta(min_length=1)]], Meta(min_length=1)]
    tool_choice: dict[Literal["auto", "any", "tool"], Any] = msgspec.field(default_factory=dict)


class Options(Strict, rename="camel"):
    inference_config: Inference = msgspec.field(default_factory=Inference)
    output_config: Output = msgspec.field(default_factory=Output)
    tool_config: Tools | None = None
    additional_model_request_fields: dict[str, Any] = msgspec.field(default_factory=dict)
    request_metadata: dict[str, str] | None = None
    guardrail_config: dict[str, str] | None = None
    performance_config: dict[str, str] | None = None
    service_tier: dict[str, str] | None = None


_decode_messages = msgspec.json.Decoder(Annotated[list[Message], Meta(min_length=1)]).decode
_decode_system = msgspec.json.Decoder(list[Block]).decode


def read(model: str, body: bytes, *, in_batch: bool) -> ModelRequest:
    fields = decode_fields(body)
    if in_batch and "toolConfig" in fields:
        raise Rejection(400, "toolConfig is not supported in batch inference.")
    messages = _decode_messages(fields.pop("messages", NULL))
    system = _decode_system(fields.pop("system", b"[]"))
    request, transcript = ModelRequest(_settings(model, msgspec.json.encode(fields)), body), Transcript()
    transcript.add(_parts(request, system), system=True)
    for message in messages:
        transcript.add(_parts(request, message.content), system=False)
    if in_batch and transcript.marks:
        raise anthropic_requests.no_caching()
    request.prompt, request.instructions = "\n".join(transcript.said), "\n".join(transcript.system) or None
    request.cache_prefix = transcript.cache_prefix
    return request


def _parts(request: ModelRequest, blocks: list[Block]) -> list[tuple[str | None, bool]]:
    """A cache point marks the block before it. Also notes the attachments and the cache's lifetime in `request`."""
    parts: list[tuple[str | None, bool]] = []
    for block in blocks:
        if block.cache_point is None:
            request.attachments += block.text is None
            parts.append((block.text, False))
            continue
        parts.append((parts.pop()[0] if parts else None, True))
        if block.cache_point.get("ttl") == "1h":
            request.settings = msgspec.structs.replace(request.settings, cache_long=True)
    return parts


@lru_cache(maxsize=256)
def _settings(model: str, shared: bytes) -> Settings:
    if "embed" in model:
        raise Rejection(400, "This action doesn't support the model that you provided.")
    options = msgspec.json.decode(shared, type=Options)
    schema = tool = None
    if text_format := options.output_config.text_format:
        schema = msgspec.json.decode(text_format.structure["jsonSchema"].schema, type=dict[str, Any])
    if options.tool_config and options.tool_config.tool_choice.keys() & {"any", "tool"}:
        tool = options.tool_config.tools[0]["toolSpec"]
    if "claude" in model:
        anthropic_requests.check_options(_as_native(model, options, schema, tool))
    max_tokens = options.inference_config.max_tokens
    if tool:
        return Settings("converse", model, max_tokens, tool.input_schema["json"], tool.name)
    return Settings("converse", model, max_tokens, schema)


def _as_native(model: str, options: Options, schema: dict[str, Any] | None, tool: Tool | None) -> dict[str, Any]:
    """The options as Bedrock passes them on to Claude."""
    inference, extra = options.inference_config, options.additional_model_request_fields
    output = {"effort": options.output_config.effort, "format": schema and {"type": "json_schema", "schema": schema}}
    native = {**msgspec.structs.asdict(inference), "max_tokens": inference.max_tokens or 64_000, **extra}
    native |= {"model": model, "output_config": output | extra.get("output_config", {})}
    if tool:
        native["tools"] = [{"name": tool.name, "input_schema": tool.input_schema["json"], "strict": tool.strict}]
        native["tool_choice"] = {"type": "any"}
    native.pop("anthropic_beta", None)
    return native


def reply(request: ModelRequest, result: Result) -> dict[str, Any]:
    tokens, tool = result.tokens, request.settings.tool
    content: list[dict[str, Any]] = []
    if tokens.reasoning:
        content.append({"reasoningContent": {"reasoningText": {"text": "Let me think.", "signature": result.id}}})
    if result.text and tool:
        content.append({"toolUse": {"toolUseId": result.id, "name": tool, "input": tool_input(result.text)}})
    elif result.text:
        content.append({"text": quoted(result.text)})
    message = {"role": "assistant", "content": content if result.answer.readable else {"said": quoted(result.text)}}
    body: dict[str, Any] = {
        "output": {"message": message},
        "stopReason": result.answer.reason or _STOP_REASONS.get(result.outcome, "tool_use" if tool else "end_turn"),
        "metrics": {"latencyMs": 1},
    }
    if result.answer.report_usage:
        body["usage"] = {
            "inputTokens": tokens.input - tokens.cached - tokens.written,
            "outputTokens": tokens.output,
            "totalTokens": tokens.input + tokens.output,
        }
        if tokens.cached or tokens.written:
            lifetimes = {"1h": tokens.written_long, "5m": tokens.written - tokens.written_long}
            body["usage"] |= {
                "cacheReadInputTokens": tokens.cached,
                "cacheWriteInputTokens": tokens.written,
                "cacheDetails": [{"ttl": ttl, "inputTokens": count} for ttl, count in lifetimes.items() if count],
            }
    return body
