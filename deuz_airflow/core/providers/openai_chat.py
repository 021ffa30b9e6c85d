"""OpenAI's Chat Completions protocol, which Azure, Groq, OpenRouter and local servers speak too."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import msgspec

from deuz_airflow.core.providers import openai_common as openai
from deuz_airflow.core.providers.base import Json, Recipe, Wire, content_of, data_url, present
from deuz_airflow.core.providers.codec import encode
from deuz_airflow.core.providers.outcomes import NORMAL_STOPS, Fault, answered, errored
from deuz_airflow.core.types.replies import Reply, Status
from deuz_airflow.core.types.requests import ImagePart, Message, Part, TextPart

_STATUSES: dict[str | None, Status] = {
    **dict.fromkeys(NORMAL_STOPS, "succeeded"),
    **dict.fromkeys(("length", "model_length", "max_tokens"), "truncated"),
    "content_filter": "refused",
}


def spell_part(part: Part) -> Json:
    if isinstance(part, TextPart):
        return openai.text_part("text", part)
    if isinstance(part, ImagePart):
        return {"type": "image_url", "image_url": {"url": data_url(part)}}
    return {"type": "file", "file": {"filename": part.filename, "file_data": data_url(part)}}


def write(
    recipe: Recipe,
    instructions: str | None,
    turns: list[Message],
    spell: Callable[[Part], Json] = spell_part,
    cap_name: str = "max_completion_tokens",
) -> Json:
    settings = recipe.settings
    messages = [{"role": turn.role, "content": content_of(turn, spell)} for turn in turns]
    if instructions:
        marked = [openai.instructions_part(recipe, "text", instructions)]
        messages.insert(0, {"role": "system", "content": marked if openai.marks_cache(recipe) else instructions})
    return present(
        model=recipe.model,
        messages=messages,
        **{cap_name: settings.max_output_tokens},
        temperature=settings.temperature,
        top_p=settings.top_p,
        stop=settings.stop_sequences or None,
        reasoning_effort=settings.effort,
        prompt_cache_options=openai.cache_options(recipe),
        **_output_format(recipe),
    )


def _output_format(recipe: Recipe) -> Json:
    output = recipe.output
    if output is None:
        return {"response_format": {"type": "json_object"}} if recipe.json_object else {}
    named = present(name=output.name, description=output.description, strict=True)
    if output.as_tool:
        return {
            "tools": [{"type": "function", "function": named | {"parameters": output.schema}}],
            "tool_choice": {"type": "function", "function": {"name": output.name}},
        }
    return {"response_format": {"type": "json_schema", "json_schema": named | {"schema": output.schema}}}


class _Function(Wire):
    arguments: str | Json = ""


class _ToolCall(Wire):
    function: _Function | None = None


class _Chunk(Wire):
    type: str = "text"
    text: str | None = None
    refusal: str | None = None


class _Message(Wire):
    content: str | list[_Chunk | str] | None = None
    refusal: str | None = None
    tool_calls: list[_ToolCall] | None = None


class _Choice(Wire):
    message: _Message = msgspec.field(default_factory=_Message)
    finish_reason: str | None = None
    error: Fault | None = None


class Tokens(openai.Tokens):
    input_tokens: int | None = msgspec.field(default=None, name="prompt_tokens")
    output_tokens: int | None = msgspec.field(default=None, name="completion_tokens")
    input_tokens_details: openai.InputDetails | None = msgspec.field(default=None, name="prompt_tokens_details")
    output_tokens_details: openai.OutputDetails | None = msgspec.field(default=None, name="completion_tokens_details")


class Envelope(Wire):
    """What a reply has beside its answer."""

    usage: Tokens | None = None
    error: Fault | None = None
    message: Any = None
    detail: Any = None
    type: Any = None

    def __post_init__(self) -> None:
        # Mistral and vLLM give an error's fields at the top.
        if not self.error and (said := self.message or self.detail):
            self.error = Fault(said if isinstance(said, str) else encode(said).decode(), self.type and str(self.type))


class _Body(Envelope):
    choices: list[_Choice] | None = None
    provider: str | None = None


def read_body(body: _Body) -> Reply:
    counts = body.usage or Tokens()
    usage = counts.normalized()
    choice = body.choices[0] if body.choices else _Choice(error=body.error or Fault("The reply holds no choices."))
    message, reason = choice.message, choice.finish_reason
    text, refusal = message.content, message.refusal
    if text is not None and not isinstance(text, str):
        text, refusal = _joined(text, refusal)
    if refusal:
        reply = openai.refused(text, usage, refusal)
    elif choice.error and not text:
        reply = errored(choice.error.implied_status, choice.error, usage=usage)
    else:
        status = _STATUSES.get(reason, "invalid")
        if message.tool_calls and (function := message.tool_calls[0].function):
            status = "succeeded" if reason == "tool_calls" else status
            text = function.arguments if isinstance(function.arguments, str) else encode(function.arguments).decode()
        reply = answered(status, text, reason, usage)
    reply.served_by = body.provider
    if counts.cost is not None:
        reply.reported_cost_pico = counts.cost_pico()
    return reply


def _joined(content: list[_Chunk | str], refusal: str | None) -> tuple[str, str | None]:
    """The text and the refusal in a list of chunks. Thinking is no part of either."""
    chunks = [_Chunk(text=chunk) if isinstance(chunk, str) else chunk for chunk in content]
    text = "".join(chunk.text or "" for chunk in chunks if chunk.type in ("text", "output_text"))
    return text, refusal or "".join(chunk.refusal or "" for chunk in chunks)


PROTOCOL = replace(openai.protocol("/chat/completions", write, _Body, Tokens, read_body), long_cache=False)
