"""Anthropic's Messages protocol."""

from typing import Any

import msgspec

from deuz_airflow.core.providers.base import (
    Json,
    MarkedText,
    Metered,
    Protocol,
    Recipe,
    Wire,
    base64,
    content_of,
    present,
)
from deuz_airflow.core.providers.outcomes import NORMAL_STOPS, Fault, answered, errored, not_run, unreadable
from deuz_airflow.core.types.replies import Reply, Status, Usage
from deuz_airflow.core.types.requests import ImagePart, Message, Part, TextPart

_STATUSES: dict[str | None, Status] = {
    **dict.fromkeys(NORMAL_STOPS, "succeeded"),
    "max_tokens": "truncated",
    "model_context_window_exceeded": "truncated",
    "refusal": "refused",
}

# A refusal in these categories that comes before any output is not billed, although its usage shows tokens.
_FREE_REFUSALS = (None, "cyber", "general_harms")


def write(recipe: Recipe, instructions: str | None, turns: list[Message]) -> Json:
    settings, output = recipe.settings, recipe.output
    unthinking = settings.effort == "none"
    output_config = present(effort=None if unthinking else settings.effort)
    tool: Json = {}
    if output and output.as_tool:
        named = present(name=output.name, description=output.description, strict=recipe.can.strict_tool or None)
        tool["tools"] = [named | {"input_schema": output.schema}]
        tool["tool_choice"] = {"type": "tool", "name": output.name}
    elif output:
        output_config["format"] = {"type": "json_schema", "schema": output.described}
    return present(
        model=recipe.model,
        max_tokens=settings.max_output_tokens,
        system=_system(recipe, instructions) if instructions else None,
        messages=[{"role": turn.role, "content": content_of(turn, _part)} for turn in turns],
        temperature=settings.temperature,
        top_p=settings.top_p,
        stop_sequences=settings.stop_sequences or None,
        thinking={"type": recipe.can.thinking_off} if unthinking and recipe.can.thinking_off else None,
        output_config=output_config or None,
        **tool,
    )


def write_for_cloud(version: str, recipe: Recipe, instructions: str | None, turns: list[Message]) -> Json:
    """A cloud takes the API's version in the body, and the model elsewhere."""
    body = write(recipe, instructions, turns)
    del body["model"]
    return {"anthropic_version": version, **body}


def _system(recipe: Recipe, instructions: str) -> str | list[Json]:
    return [_part(MarkedText(text=instructions, cache=recipe.cache))] if recipe.cache else instructions


def _part(part: Part) -> Json:
    if isinstance(part, MarkedText):
        mark = present(type="ephemeral", ttl="1h" if part.cache == "long" else None)
        return {"type": "text", "text": part.text, "cache_control": mark}
    if isinstance(part, TextPart):
        return {"type": "text", "text": part.text}
    inline = {"type": "base64", "media_type": part.mime, "data": base64(part)}
    return {
        "type": "image" if isinstance(part, ImagePart) else "document",
        "source": {"type": "url", "url": part.url} if part.url else inline,
    }


class _Block(Wire):
    type: str = ""
    text: str | None = None
    input: msgspec.Raw = msgspec.Raw()


class _CacheCreation(Wire):
    ephemeral_1h_input_tokens: int | None = None


class _OutputDetails(Wire):
    thinking_tokens: int | None = None


class _Usage(Metered):
    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None
    cache_creation: _CacheCreation | None = None
    output_tokens_details: _OutputDetails | None = None

    def normalized(self) -> Usage | None:
        if self.input_tokens is None and self.output_tokens is None:
            return None
        read, written = self.cache_read_input_tokens or 0, self.cache_creation_input_tokens or 0
        long = (
            min(self.cache_creation.ephemeral_1h_input_tokens or 0, written) if written and self.cache_creation else 0
        )
        thinking = (self.output_tokens_details and self.output_tokens_details.thinking_tokens) or 0
        # Anthropic alone leaves cache reads and writes out of its input count.
        return Usage((self.input_tokens or 0) + read + written, self.output_tokens or 0, read, written, long, thinking)


class _StopDetails(Wire):
    category: str | None = None
    explanation: str | None = None


class _Body(Wire):
    content: list[_Block]
    stop_reason: str | None = None
    stop_details: _StopDetails | None = None
    usage: _Usage | None = None


class _Result(Wire):
    type: str
    message: _Body | None = None
    error: Fault | None = None


class _Line(Wire):
    result: _Result
    custom_id: Any = None


def read_body(body: _Body) -> Reply:
    reason = body.stop_reason
    status = _STATUSES.get(reason, "invalid")
    usage = body.usage.normalized() if body.usage else None
    text = ""
    for block in body.content:
        if block.type == "text":
            text += block.text or ""
        elif block.type == "tool_use":
            text = bytes(block.input).decode(errors="replace")
            status = "succeeded" if reason == "tool_use" else status
            break
    if status != "refused":
        return answered(status, text, reason, usage)
    details = body.stop_details or _StopDetails()
    reply = answered(status, text, reason, usage, ": ".join(filter(None, (details.category, details.explanation))))
    if not text and not (usage and usage.reasoning_tokens) and details.category in _FREE_REFUSALS:
        reply.billing = "released"
    return reply


def read_line(line: _Line) -> Reply:
    result = line.result
    if result.message is not None:
        return read_body(result.message)
    if result.type == "errored":
        fault = (result.error or Fault()).inner
        return errored(fault.implied_status, fault, free=True)
    if result.type in ("canceled", "expired"):
        return not_run("expired" if result.type == "expired" else "cancelled")
    return unreadable(f"a result of type {result.type!r} without a message")


PROTOCOL = Protocol(
    dialect="anthropic",
    path="/messages",
    write=write,
    body=msgspec.json.Decoder(_Body),
    read_body=read_body,
    line=msgspec.json.Decoder(_Line),
    read_line=read_line,
    body_in_line=("result", "message"),
    usage=_Usage,
    takes_cache_marks=lambda _: True,
    dearest_cache_write=lambda recipe: "long" if "cache_control" in recipe.options else recipe.cache,
)
