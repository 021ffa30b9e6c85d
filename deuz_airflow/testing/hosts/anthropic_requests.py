"""Reads and checks the request bodies of Anthropic's Messages API."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from .. import model_rules, schema_rules
from ..records import ModelRequest, Settings
from ..wire import NULL, Rejection, Strict, decode_fields
from .transcript import Transcript

OLD_VERSION, NEW_VERSION = "2023-06-01", "2026-10-21"
_MOST_CACHE_MARKS = 4
_Share = Annotated[float, Meta(ge=0, le=1)]


class CacheControl(Strict):
    type: Literal["ephemeral"]
    ttl: Literal["5m", "1h"] = "5m"


class Block(Strict, kw_only=True):
    cache_control: CacheControl | None = None


class Text(Block, tag="text"):
    text: Annotated[str, Meta(pattern=r"\S")]


class Base64(Strict, tag="base64"):
    media_type: Literal["image/jpeg", "image/png", "image/gif", "image/webp", "application/pdf"]
    data: bytes


class Url(Strict, tag="url"):
    url: str


class Image(Block, tag="image"):
    source: Base64 | Url


class Document(Image, tag="document"):
    title: str | None = None


class Message(Strict):
    role: Literal["user", "assistant"]
    content: Annotated[str, Meta(pattern=r"\S")] | list[Text | Image | Document]


class Format(Strict):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class OutputConfig(Strict):
    effort: str | None = None
    format: Format | None = None


class Thinking(Strict):
    type: Literal["adaptive", "enabled", "disabled", "between_tools"]
    budget_tokens: Annotated[int, Meta(ge=1024)] | None = None
    display: str | None = None


class Tool(Block):
    name: Annotated[str, Meta(pattern=r"^[a-zA-Z0-9_-]{1,128}$")]
    input_schema: dict[str, Any]
    description: str | None = None
    strict: bool = False


class Options(Block):
    model: str
    max_tokens: int
    temperature: _Share | None = None
    top_p: _Share | None = None
    top_k: int | None = None
    stop_sequences: list[str] | None = None
    output_config: OutputConfig | None = None
    thinking: Thinking | None = None
    tools: list[Tool] | None = None
    tool_choice: dict[Literal["type", "name", "disable_parallel_tool_use"], Any] | None = None
    metadata: dict[Literal["user_id"], str | None] | None = None
    service_tier: str | None = None
    inference_geo: str | None = None
    stream: bool = False

    def __post_init__(self) -> None:
        if self.stream:
            raise ValueError("stream: the simulator does not stream")


_decode_messages = msgspec.json.Decoder(Annotated[list[Message], Meta(min_length=1)]).decode
_decode_text = msgspec.json.Decoder(str | None).decode
_decode_system = msgspec.json.Decoder(str | list[Text] | None).decode


def read(version: str, long_output: bool, body: bytes) -> ModelRequest:
    return _read(version, long_output, decode_fields(body), body)[0]


def read_on_cloud(cloud_version: str, model: str, body: bytes, *, caches: bool = True) -> ModelRequest:
    """As Bedrock and Vertex take it: the version is in the body, the model is not, and nothing is fetched."""
    fields = decode_fields(body)
    # Anthropic's SDK 2 sends its own new version to both clouds.
    versions = {cloud_version: OLD_VERSION, NEW_VERSION: NEW_VERSION}
    version = versions.get(_decode_text(fields.pop("anthropic_version", NULL)) or "")
    if version is None:
        raise Rejection(400, f"anthropic_version: must be {' or '.join(versions)}.")
    if "model" in fields:
        raise Rejection(400, "model: Extra inputs are not permitted.")
    fields.pop("anthropic_beta", None)
    fields["model"] = msgspec.Raw(msgspec.json.encode(model))
    request, messages, marks = _read(version, False, fields, body)
    if marks and not caches:
        raise no_caching()
    blocks = (block for message in messages if not isinstance(message.content, str) for block in message.content)
    if any(isinstance(block, Image) and isinstance(block.source, Url) for block in blocks):
        raise Rejection(400, "URL sources are not supported.")
    return request


def check_options(options: dict[str, Any]) -> None:
    """For a request that reaches Claude through another API."""
    _settings(OLD_VERSION, False, msgspec.json.encode(options))


def no_caching() -> Rejection:
    return Rejection(400, "Prompt caching is not supported in batch inference.")


def _read(
    version: str, long_output: bool, fields: dict[str, msgspec.Raw], body: bytes
) -> tuple[ModelRequest, list[Message], int]:
    """With its messages and the number of its cache marks."""
    messages = _decode_messages(fields.pop("messages", NULL))
    system = _decode_system(fields.pop("system", NULL))
    settings, other_marks = _settings(version, long_output, msgspec.json.encode(fields))
    request, transcript = ModelRequest(settings, body), Transcript()
    if system:
        transcript.add(_parts(request, system), system=True)
        request.instructions = "\n".join(transcript.system)
    for message in messages:
        transcript.add(_parts(request, message.content), system=False)
    if (marks := transcript.marks + other_marks) > _MOST_CACHE_MARKS:
        complaint = f"A maximum of {_MOST_CACHE_MARKS} blocks with cache_control may be provided. Found {marks}."
        raise Rejection(400, complaint)
    request.prompt, request.cache_prefix = "\n".join(transcript.said), transcript.cache_prefix
    return request, messages, marks


def _parts(request: ModelRequest, content: str | Sequence[Block]) -> list[tuple[str | None, bool]]:
    """Also notes the attachments and the cache's lifetime in `request`."""
    if isinstance(content, str):
        return [(content, False)]
    for block in content:
        request.attachments += not isinstance(block, Text)
        if block.cache_control and block.cache_control.ttl == "1h":
            request.settings = msgspec.structs.replace(request.settings, cache_long=True)
    return [(block.text if isinstance(block, Text) else None, bool(block.cache_control)) for block in content]


@lru_cache(maxsize=256)
def _settings(version: str, long_output: bool, shared: bytes) -> tuple[Settings, int]:
    """With the number of cache marks outside the messages and the system prompt."""
    options = msgspec.json.decode(shared, type=Options)
    config = options.output_config or OutputConfig()
    family = model_rules.family_of(options.model)
    if long_output:
        family = family._replace(max_output_tokens=300_000)
    model_rules.check_max_output_tokens(family, options.max_tokens)
    model_rules.check_effort(family, config.effort)
    sampling = [name for name in ("temperature", "top_p", "top_k") if getattr(options, name) is not None]
    model_rules.check_sampling(family if version == OLD_VERSION else family._replace(sampling="no"), sampling, None)
    if thinking := options.thinking:
        if family.thinking is not None and thinking.type not in family.thinking.split():
            raise model_rules.unsupported(f"thinking.type.{thinking.type}")
        if (thinking.budget_tokens or 0) >= options.max_tokens:
            raise Rejection(400, "max_tokens must be greater than thinking.budget_tokens.")

    schema, tool, strict = config.format.schema if config.format else None, None, True
    if options.tools and (options.tool_choice or {}).get("type") in ("tool", "any"):
        if not family.forced_tool:
            raise model_rules.unsupported("tool_choice")
        schema, tool, strict = options.tools[0].input_schema, options.tools[0].name, options.tools[0].strict
        if strict and not family.strict_tool:
            raise model_rules.unsupported("tools.0.strict")
    if schema is not None and strict:
        schema_rules.check_anthropic(schema, model_rules.vendor_name(options.model))
    cache = options.cache_control
    mode, long = ("implicit", cache.ttl == "1h") if cache else (None, False)
    marks = sum(bool(block.cache_control) for block in (options, *(options.tools or ())))
    return Settings("messages", options.model, options.max_tokens, schema, tool, mode, long), marks
