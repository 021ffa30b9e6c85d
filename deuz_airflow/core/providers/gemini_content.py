"""Gemini's generateContent protocol, in the REST spelling."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, Generic, TypeVar

import msgspec

from deuz_airflow.core.errors import BatchError
from deuz_airflow.core.providers.base import Json, Metered, Protocol, Recipe, Wire, Write, base64, present
from deuz_airflow.core.providers.outcomes import Fault, answered, errored, not_run
from deuz_airflow.core.types.replies import Reply, Status, Usage
from deuz_airflow.core.types.requests import Message, Part, TextPart

Body = TypeVar("Body")

_BLOCKS = ("SAFETY", "RECITATION", "BLOCKLIST", "PROHIBITED_CONTENT", "SPII")
_IMAGE_BLOCKS = ("IMAGE_SAFETY", "IMAGE_PROHIBITED_CONTENT", "IMAGE_RECITATION")
_STATUSES: dict[str | None, Status] = {
    "STOP": "succeeded",
    "MAX_TOKENS": "truncated",
    "CONTINUATION": "truncated",
    **dict.fromkeys(_BLOCKS + _IMAGE_BLOCKS, "refused"),
}
_THINKING_BUDGETS = {"none": 0, "minimal": 512, "low": 1024, "medium": 8192}
_HIGHEST_THINKING_BUDGET = 24_576
_OPTION_FIELDS = ("generationConfig", "safetySettings", "cachedContent", "labels", "store")
_GRPC_CANCELLED = 1
_HTTP_BY_GRPC = {3: 400, 5: 404, 7: 403, 8: 429, 9: 400, 11: 400, 16: 401}


def write(
    recipe: Recipe,
    instructions: str | None,
    turns: list[Message],
    schema_keys: tuple[str, str] = ("responseJsonSchema", "parametersJsonSchema"),
) -> Json:
    settings, output, (for_answer, for_tool) = recipe.settings, recipe.output, schema_keys
    config = present(
        maxOutputTokens=settings.max_output_tokens,
        temperature=settings.temperature,
        topP=settings.top_p,
        stopSequences=settings.stop_sequences or None,
        thinkingConfig=_thinking(recipe),
    )
    tool: Json = {}
    if output and output.as_tool:
        function = present(name=output.name, description=output.description, **{for_tool: output.schema})
        tool["tools"] = [{"functionDeclarations": [function]}]
        tool["toolConfig"] = {"functionCallingConfig": {"mode": "ANY", "allowedFunctionNames": [output.name]}}
    elif output or recipe.json_object:
        config |= present(responseMimeType="application/json", **{for_answer: output and output.described})
    return present(
        systemInstruction={"parts": [{"text": instructions}]} if instructions else None,
        contents=[
            {"role": "model" if turn.role == "assistant" else "user", "parts": list(map(_part, turn.parts))}
            for turn in turns
        ],
        generationConfig=config,
        **tool,
    )


def _option_names(options: Json) -> Iterator[str]:
    nested = options.get("generationConfig")
    yield from [*options, *(nested if isinstance(nested, dict) else ())]
    if unknown := [name for name in options if name not in _OPTION_FIELDS]:
        raise BatchError(
            f"A Gemini request has no field {unknown[0]!r}. In provider_options use the REST names "
            f"{', '.join(_OPTION_FIELDS)}; settings such as thinkingConfig go inside generationConfig."
        )


def _thinking(recipe: Recipe) -> Json | None:
    effort = recipe.settings.effort
    if effort is None:
        return None
    if recipe.can.thinking_budget or effort == "none":
        return {"thinkingBudget": _THINKING_BUDGETS.get(effort, _HIGHEST_THINKING_BUDGET)}
    return {"thinkingLevel": effort.upper()}


def _part(part: Part) -> Json:
    if isinstance(part, TextPart):
        return {"text": part.text}
    if part.url:
        return {"fileData": present(mimeType=part.mime, fileUri=part.url)}
    return {"inlineData": {"mimeType": part.mime, "data": base64(part)}}


class Camel(Wire, rename="camel"):
    """An object whose keys are in camelCase."""


class _FunctionCall(Wire):
    args: msgspec.Raw = msgspec.Raw(b"{}")


class _Part(Camel):
    text: str | None = None
    thought: bool | None = None
    function_call: _FunctionCall | None = None


class _Content(Wire):
    parts: list[_Part] | None = None


class _Candidate(Camel):
    content: _Content | None = None
    finish_reason: str | None = None
    finish_message: str | None = None


class _Feedback(Camel):
    block_reason: str | None = None
    block_reason_message: str | None = None


class Tokens(Metered, rename="camel"):
    prompt_token_count: int = 0
    tool_use_prompt_token_count: int = 0
    cached_content_token_count: int = 0
    candidates_token_count: int = 0
    thoughts_token_count: int = 0

    def normalized(self) -> Usage | None:
        inputs = self.prompt_token_count + self.tool_use_prompt_token_count
        # Gemini alone leaves thinking out of its output count.
        outputs = self.candidates_token_count + self.thoughts_token_count
        if not inputs and not outputs:
            return None
        return Usage(inputs, outputs, self.cached_content_token_count, 0, 0, self.thoughts_token_count)


class _Body(Camel):
    candidates: list[_Candidate] | None = None
    prompt_feedback: _Feedback | None = None
    usage_metadata: Tokens | None = None


class _Metadata(Wire):
    key: Any = None


class _Line(Wire, Generic[Body]):
    custom_id: Any = msgspec.field(default=None, name="key")
    metadata: _Metadata | None = None
    response: Body | None = None
    error: Fault | None = None

    def __post_init__(self) -> None:
        if self.custom_id is None and self.metadata:  # an inline result
            self.custom_id = self.metadata.key


def read_body(body: _Body) -> Reply:
    usage = body.usage_metadata.normalized() if body.usage_metadata else None
    if not body.candidates:
        feedback = body.prompt_feedback or _Feedback()
        if feedback.block_reason:
            return answered("refused", None, feedback.block_reason, usage, feedback.block_reason_message)
        return errored(0, Fault("The reply holds no candidates."), usage=usage)
    candidate = body.candidates[0]
    text = None
    for part in (candidate.content and candidate.content.parts) or ():
        if part.function_call:
            text = bytes(part.function_call.args).decode(errors="replace")
            break
        if part.text is not None and not part.thought:
            text = part.text if text is None else text + part.text
    reason = candidate.finish_reason
    return answered(_STATUSES.get(reason, "invalid"), text, reason, usage, candidate.finish_message)


def failure(fault: Fault) -> Reply:
    """Google gives gRPC's code in some places, and HTTP's in others."""
    code = fault.implied_status
    if code == _GRPC_CANCELLED:
        return not_run("cancelled")
    return errored(_HTTP_BY_GRPC.get(code, code), fault)


def protocol(path: str, write: Write, body: type[Body], read_body: Callable[[Body], Reply]) -> Protocol:
    def read_line(line: _Line[Body]) -> Reply:
        return failure(line.error or Fault()) if line.response is None else read_body(line.response)

    return Protocol(
        dialect="gemini",
        path=path,
        write=write,
        body=msgspec.json.Decoder(body),
        read_body=read_body,
        line=msgspec.json.Decoder(_Line[body]),  # type: ignore[valid-type]
        read_line=read_line,
        body_in_line=("response",),
        ids_in_line=(("key",), ("metadata", "key")),
        usage=Tokens,
        usage_key="usageMetadata",
    )


PROTOCOL = replace(protocol(":generateContent", write, _Body, read_body), option_names=_option_names)
