"""Bedrock's Converse protocol, which all of its chat models speak."""

import msgspec

from deuz_airflow.core.providers.base import Json, Metered, Recipe, Wire, base64, present
from deuz_airflow.core.providers.codec import encode
from deuz_airflow.core.providers.outcomes import NORMAL_STOPS, answered
from deuz_airflow.core.types.replies import Reply, Status, Usage
from deuz_airflow.core.types.requests import ImagePart, Message, Part, TextPart

_STATUSES: dict[str | None, Status] = {
    **dict.fromkeys(NORMAL_STOPS, "succeeded"),
    **dict.fromkeys(("max_tokens", "model_context_window_exceeded"), "truncated"),
    **dict.fromkeys(("guardrail_intervened", "content_filtered"), "refused"),
}


def write(recipe: Recipe, instructions: str | None, turns: list[Message]) -> Json:
    settings, output, output_config = recipe.settings, recipe.output, None
    if output:
        schema = present(name=output.name, description=output.description, schema=encode(output.schema).decode())
        output_config = {"textFormat": {"type": "json_schema", "structure": {"jsonSchema": schema}}}
    messages = [
        {"role": turn.role, "content": [_block(part, f"{number}-{place}") for place, part in enumerate(turn.parts)]}
        for number, turn in enumerate(turns)
    ]
    return present(
        system=[{"text": instructions}] if instructions else None,
        messages=messages,
        inferenceConfig=present(
            maxTokens=settings.max_output_tokens,
            temperature=settings.temperature,
            topP=settings.top_p,
            stopSequences=settings.stop_sequences or None,
        ),
        outputConfig=output_config,
    )


def option_names(options: Json) -> list[str]:
    nested = (options.get(name) for name in ("inferenceConfig", "additionalModelRequestFields"))
    return [*options, *(name for each in nested if isinstance(each, dict) for name in each)]


def _block(part: Part, number: str) -> Json:
    if isinstance(part, TextPart):
        return {"text": part.text}
    file = {"format": str(part.mime).partition("/")[2], "source": {"bytes": base64(part)}}
    # Documents need distinct names, in fewer characters than a file's may have.
    return {"image": file} if isinstance(part, ImagePart) else {"document": file | {"name": f"document-{number}"}}


class _Block(Wire):
    text: str | None = None


class _Message(Wire):
    content: list[_Block] = msgspec.field(default_factory=list)


class _Output(Wire):
    message: _Message = msgspec.field(default_factory=_Message)


class Tokens(Metered, rename="camel"):
    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    cache_write_input_tokens: int | None = None

    def normalized(self) -> Usage | None:
        if self.input_tokens is None and self.output_tokens is None:
            return None
        read, written = self.cache_read_input_tokens or 0, self.cache_write_input_tokens or 0
        return Usage((self.input_tokens or 0) + read + written, self.output_tokens or 0, read, written)


class Body(Wire, rename="camel"):
    output: _Output
    stop_reason: str | None = None
    usage: Tokens | None = None


def read_body(body: Body) -> Reply:
    text = "".join([block.text or "" for block in body.output.message.content])
    usage = body.usage.normalized() if body.usage else None
    return answered(_STATUSES.get(body.stop_reason, "invalid"), text, body.stop_reason, usage)
