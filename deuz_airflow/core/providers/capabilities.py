"""Which settings each model family takes, as one row of data for each."""

import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any, Literal, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from deuz_airflow.core.errors import BatchError
from deuz_airflow.core.providers.hosts import ModelRef
from deuz_airflow.core.types.requests import Effort

T = TypeVar("T")

EFFORTS: tuple[Effort, ...] = get_args(Effort)


class Capabilities(BaseModel):
    """What one model takes. The defaults are those of an unknown model, which gets whatever the user set."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    max_output_tokens: int | None = Field(default=None, ge=1)
    context_tokens: int | None = Field(default=None, ge=1)
    """The most that a request and its answer may take together."""
    efforts: tuple[Effort, ...] = EFFORTS
    default_effort: Effort = "medium"
    """What the model does when no effort is sent."""
    sampling: Literal["both", "either", "without-reasoning", "neither"] = "both"
    """Which of `temperature` and `top_p` it takes. `either` is Claude's rule, whose temperature also ends at 1."""
    stop_sequences: bool = True
    forced_tool: bool | Literal["without-reasoning"] = True
    strict_tool: bool = False
    """Anthropic can hold a forced tool's arguments to the schema. The other protocols always do."""
    thinking_off: Literal["disabled", "between_tools"] | None = "disabled"
    """Anthropic's `thinking.type` for the effort `none`. None where the model does not think unasked."""
    thinking_budget: bool = False
    """Gemini takes the effort as a number of tokens rather than as a level."""
    cache_writes: Literal["unknown", "on-request", "unasked", "free"] = "unknown"
    """When OpenAI's protocols write a prompt cache at a surcharge.

    `on-request` takes a mark on the instructions, and `unasked` also takes `prompt_cache_options`.
    """
    least_cached_tokens: int | None = Field(default=None, ge=0)
    """The shortest text that a cache mark has an effect on. None where `prompt_caching="auto"` is to set no mark."""
    least_image_tokens: int = Field(default=5_000, ge=0)
    most_image_tokens: int = Field(default=36_000, ge=0)
    """An image is held by its size within these bounds, and at the upper one where its size is unknown."""
    least_batch_requests: int = Field(default=1, ge=1)
    """The host fails a batch of fewer."""
    dimensions: int | None = Field(default=None, ge=1)
    """Of an embedding, unless another number is asked for."""
    most_dimensions: int | None = Field(default=None, ge=1)
    """None beside `dimensions` means that the model gives no other number."""
    task_type: Literal["field", "in-text"] | None = None
    """How an embedding model is told its task, if at all."""
    cuts_long_text: bool = False
    """An embedding's text may be cut to the context with no error, so one that may not fit is not sent."""


_LOW_TO_HIGH = ("low", "medium", "high")
_LOW_TO_MAX = (*_LOW_TO_HIGH, "xhigh", "max")
_SHRINKS_IMAGES = {"most_image_tokens": 5_000}
_GPT_6 = {
    "max_output_tokens": 128_000,
    "sampling": "without-reasoning",
    "cache_writes": "unasked",
    "least_cached_tokens": 1024,
    "least_image_tokens": 0,
}
_GPT_4 = _SHRINKS_IMAGES | {"efforts": (), "cache_writes": "free"}
_GPT_5 = _GPT_4 | {"max_output_tokens": 128_000, "sampling": "without-reasoning", "efforts": ("none", *_LOW_TO_HIGH)}
_GPT_5_5_IMAGES = {"least_image_tokens": 0, "most_image_tokens": 12_000}
_ALWAYS_REASONS = _GPT_5 | {"sampling": "neither", "efforts": _LOW_TO_HIGH}
_PRO = _ALWAYS_REASONS | {"efforts": ("medium", "high", "xhigh")}
_OLD_CLAUDE = _SHRINKS_IMAGES | {"least_cached_tokens": 1024}
_ANY_CLAUDE = _OLD_CLAUDE | {"strict_tool": True}
_CLAUDE = _ANY_CLAUDE | {"max_output_tokens": 128_000, "sampling": "neither", "efforts": ("none", *_LOW_TO_MAX)}
_CLAUDE_4 = _CLAUDE | {"thinking_off": None, "sampling": "either"}
_CLAUDE_5_5 = _CLAUDE | {"least_cached_tokens": 512}
_CLAUDE_4_5 = _CLAUDE_4 | {"max_output_tokens": 64_000, "efforts": ()}
_GEMINI = _SHRINKS_IMAGES | {"max_output_tokens": 65_536, "efforts": _LOW_TO_HIGH}
_GEMINI_4 = _GEMINI | {"max_output_tokens": 32_768}

# The first pattern that matches the start of the name, up to a dash or the end, gives the row.
_FAMILIES: dict[str, Mapping[str, Any]] = {
    r"gpt-6\.3-astra": _GPT_6 | {"efforts": _LOW_TO_MAX, "stop_sequences": False},
    r"gpt-6(\.[23])?-astra|gpt-6\.[12]-sol": _GPT_6 | {"efforts": _LOW_TO_MAX},
    r"gpt-6-luna": _GPT_6 | {"efforts": ("none", *_LOW_TO_MAX), "stop_sequences": False},
    r"gpt-6-sol|gpt-6\.1-terra|gpt-5\.6": _GPT_6 | {"efforts": ("none", *_LOW_TO_MAX)},
    r"gpt-5\.5-pro": _PRO | _GPT_5_5_IMAGES,
    r"gpt-5\.5": _GPT_5 | _GPT_5_5_IMAGES,
    r"gpt-5\.[24]-pro": _PRO,
    r"gpt-5\.[1-3]-chat": _ALWAYS_REASONS | {"max_output_tokens": 16_384, "efforts": ("medium",)},
    r"gpt-5\.4": _GPT_5 | {"default_effort": "none"},
    r"gpt-5\.[23]": _GPT_5 | {"efforts": ("none", *_LOW_TO_HIGH, "xhigh"), "default_effort": "none"},
    r"gpt-5(\.1)?-codex": _ALWAYS_REASONS,
    r"gpt-5\.1": _GPT_5 | {"default_effort": "none"},
    r"gpt-5-pro": _ALWAYS_REASONS | {"max_output_tokens": 272_000, "efforts": ("high",)},
    r"gpt-5(?!-chat)": _ALWAYS_REASONS | {"efforts": ("minimal", *_LOW_TO_HIGH)},
    r"o[134]": _ALWAYS_REASONS | {"max_output_tokens": 100_000},
    r"gpt-[\d.]+-pro": {"sampling": "neither"},
    # It bills an image at 33 times the tokens that GPT-4o does.
    r"gpt-4o-mini": _GPT_4 | {"max_output_tokens": 16_384, "least_image_tokens": 48_200, "most_image_tokens": 48_200},
    r"gpt-4o|gpt-5-chat": _GPT_4 | {"max_output_tokens": 16_384},
    r"gpt-4\.1": _GPT_4 | {"max_output_tokens": 32_768},
    r"claude-fable-5(?!-\d\b)": _CLAUDE | {"efforts": _LOW_TO_MAX},
    r"claude-fable-5": _CLAUDE | {"efforts": _LOW_TO_MAX, "forced_tool": False},
    r"claude-(opus-5-[56]|sonnet-5-6)": _CLAUDE_5_5 | {"efforts": _LOW_TO_MAX, "forced_tool": False},
    r"claude-sonnet-5-5": _CLAUDE_5_5 | {"thinking_off": "between_tools", "forced_tool": False},
    r"claude-haiku-5-5": _CLAUDE_5_5,
    r"claude-(opus|sonnet)-5(?!-\d\b)": _CLAUDE,
    r"claude-opus-4-[78]": _CLAUDE_4 | {"sampling": "neither"},
    r"claude-(opus|sonnet)-4-6": _CLAUDE_4 | {"efforts": ("none", *_LOW_TO_HIGH, "max")},
    r"claude-opus-4-5": _CLAUDE_4_5 | {"efforts": ("none", *_LOW_TO_HIGH)},
    r"claude-sonnet-4-5": _CLAUDE_4_5,
    r"claude-haiku-4-5": _CLAUDE_4_5 | {"least_cached_tokens": 4096},
    r"claude-(3|(opus|sonnet)-4(-0|-\d{8}|$))": _OLD_CLAUDE,
    r"claude": _ANY_CLAUDE,
    r"gemini-4-(neon|hydrogen)": _GEMINI_4 | {"efforts": (*_LOW_TO_HIGH, "xhigh")},
    r"gemini-4-(argon|carbon)": _GEMINI_4,
    r"gemini-3\.[78]-flash|gemini-3\.1-pro": _GEMINI,
    r"gemini-3\.[56]-flash|gemini-3\.1-flash-lite(?!-image)": _GEMINI | {"efforts": ("minimal", *_LOW_TO_HIGH)},
    r"gemini-2\.5-pro": _GEMINI | {"efforts": ("minimal", *_LOW_TO_HIGH), "thinking_budget": True},
    r"gemini-2\.5-flash": _GEMINI | {"efforts": ("none", "minimal", *_LOW_TO_HIGH), "thinking_budget": True},
    r"gemini-helium": _SHRINKS_IMAGES | {"efforts": ("minimal", *_LOW_TO_HIGH, "xhigh")},
    r"gemini": _SHRINKS_IMAGES,
    r"openai/gpt-oss": {"efforts": _LOW_TO_HIGH},
}
# Matched in the same way. Contexts differ along other lines than settings do.
_CONTEXT_TOKENS = {
    r"gpt-4o|gpt-5(\.\d)?-chat|gpt-5\.3$|o1-(mini|preview)": 128_000,
    r"gpt-5(\.[1-3])?|gpt-5\.4-(mini|nano)": 400_000,
    r"gpt-4\.1|gpt-5\.[4-6]|gpt-6(\.\d)?": 1_050_000,
    r"claude-(3|haiku-4-5|(opus|sonnet)-4(-[015]|-\d{8}|$))|o[134]": 200_000,
    r"claude-((opus|sonnet)-4-[678]|(haiku|sonnet|opus|fable)-5)": 1_000_000,
    r"gemini-((2\.5|3(\.\d)?)-(flash|pro)|4|helium)(?!.*-(image|tts|live))": 1_048_576,
    r"(openai/)?gpt-oss": 131_072,
    r"mistral-(large-2512|medium-3-5|small-2603)|ministral-(8|14)b-2512": 262_144,
    r"mistral-(large-4|5-flash|5-nano)": 1_048_576,
}
_EMBEDDER = {"context_tokens": 8192}
_LARGE_EMBEDDER = _EMBEDDER | {"dimensions": 3072, "most_dimensions": 3072}
_EMBEDDERS: dict[str, Mapping[str, Any]] = {
    r"text-embedding-3-large": _LARGE_EMBEDDER,
    r"text-embedding-3-small": _EMBEDDER | {"dimensions": 1536, "most_dimensions": 1536},
    r"text-embedding-ada-002": _EMBEDDER | {"dimensions": 1536},
    r"codestral-embed": _LARGE_EMBEDDER | {"dimensions": 1536},
    r"mistral-embed": _EMBEDDER | {"dimensions": 1024},
    r"titan-embed-text-v2": _EMBEDDER | {"dimensions": 1024, "most_dimensions": 1024},
    r"titan-embed-text-v1": _EMBEDDER | {"dimensions": 1536},
    r"gemini-embedding-001": _LARGE_EMBEDDER | {"context_tokens": 2048, "task_type": "field"},
    r"gemini-embedding-2": _LARGE_EMBEDDER | {"task_type": "in-text"},
}
_LEAST_GEMINI_EMBEDDING_TOKENS = 2048
_CHAT_TOOLS_WITHOUT_REASONING = re.compile(r"gpt-(5\.[4-6]|6)")


def capabilities_of(model: ModelRef, override: Capabilities | Mapping[str, Any] | None = None) -> Capabilities:
    """The family's row as the host serves it, with the fields that `override` sets replaced."""
    can = _as_served(model)
    return can.model_copy(update=checked_override(override)) if override else can


@lru_cache(maxsize=256)
def _as_served(model: ModelRef) -> Capabilities:
    row = _first_match(_FAMILIES, model) or {}
    if model.embeds:
        can = Capabilities.model_validate(_first_match(_EMBEDDERS, model) or {})
    else:
        can = Capabilities.model_validate({**row, "context_tokens": _first_match(_CONTEXT_TOKENS, model)})
    return can.model_copy(update=dict(_host_rules(model, can, is_listed=bool(row))))


def _first_match(table: Mapping[str, T], model: ModelRef) -> T | None:
    return next((row for family, row in table.items() if re.match(f"({family})(-|$)", _dotted(model))), None)


def _dotted(model: ModelRef) -> str:
    """Deployments are often named with a dash for the version's dot, as `gpt-5-4-mini` is."""
    return re.sub(r"^(gpt-\d)-(\d)\b", r"\1.\2", model.makers_name)


def _host_rules(model: ModelRef, can: Capabilities, *, is_listed: bool) -> Iterator[tuple[str, Any]]:
    provider = model.host.provider
    yield "least_batch_requests", model.host.least_requests
    yield "cuts_long_text", model.host.cuts_long_text
    if model.embeds and provider == "gemini":
        yield "context_tokens", can.context_tokens or _LEAST_GEMINI_EMBEDDING_TOKENS
    if model.host.protocol == "bedrock-converse":
        # It has no field for an effort, and its batches take no tools.
        yield from {"efforts": (), "forced_tool": False}.items()
    elif model.host.efforts:
        yield "efforts", tuple(effort for effort in can.efforts if effort in model.host.efforts)
    elif provider == "openrouter":
        # It translates an effort and a cache mark for the models that spell them otherwise.
        yield "efforts", can.efforts or EFFORTS
        yield "cache_writes", "on-request" if can.cache_writes == "unknown" else can.cache_writes
    # Under `openai-chat:`, a model that we don't list may be on another maker's server.
    elif model.host.protocol == "openai-chat" and (is_listed or provider == "azure"):
        yield "efforts", tuple(effort for effort in can.efforts if effort != "max")
        if _CHAT_TOOLS_WITHOUT_REASONING.match(_dotted(model)):
            yield "forced_tool", "without-reasoning"
    if provider == "azure" and can.cache_writes == "unasked":
        yield "cache_writes", "unknown"


def checked_override(override: Capabilities | Mapping[str, Any]) -> dict[str, Any]:
    """Only the fields that the user set, since one that equals its default still replaces a family's."""
    try:
        given = override if isinstance(override, Capabilities) else Capabilities.model_validate(dict(override))
    except ValidationError as error:
        fault = error.errors()[0]
        raise BatchError(
            f"`capabilities` is not valid at {fault['loc'][0]}: {fault['msg']}. "
            f"Its fields are {', '.join(Capabilities.model_fields)}."
        ) from None
    return given.model_dump(exclude_unset=True)
