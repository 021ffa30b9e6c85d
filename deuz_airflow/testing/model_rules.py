"""What each model family refuses, by the vendors' published pages. An unknown model takes anything."""

import math
import re
from typing import Literal, NamedTuple

from .wire import Rejection


class Family(NamedTuple):
    pattern: str
    max_output_tokens: int | None = None
    efforts: str | None = None
    sampling: Literal["yes", "no", "effort none", "unless reasoning", "one of them"] = "yes"
    thinking: str | None = None
    """Anthropic's accepted `thinking.type` values."""
    forced_tool: bool = True
    stop: bool = True
    strict_tool: bool = True


_FIVE = "low medium high xhigh max"
_FAMILIES = [
    Family(r"gpt-5-pro", 272_000, "high", "no"),
    Family(r"gpt-5\.[245]-pro", 128_000, "medium high xhigh", "no"),
    Family(r"gpt-6\.3-astra", 128_000, _FIVE, "no", stop=False),
    Family(r"gpt-6(\.2)?-astra|gpt-6\.[12]-sol", 128_000, _FIVE, "no"),
    Family(r"gpt-6-luna", 128_000, f"none {_FIVE}", "effort none", stop=False),
    Family(r"gpt-6-sol|gpt-6\.1-terra|gpt-5\.[56]", 128_000, f"none {_FIVE}", "effort none"),
    Family(r"gpt-5\.[1-4]", 128_000, f"none {_FIVE}", "unless reasoning"),
    Family(r"gpt-5(-mini|-nano)?($|-\d{4})", 128_000, "minimal low medium high", "no"),
    Family(r"o[134]($|-)", 100_000, "low medium high", "no"),
    Family(r"claude-(opus-5-[56]|sonnet-5-6)", 128_000, _FIVE, "no", "adaptive", False),
    Family(r"claude-sonnet-5-5", 128_000, _FIVE, "no", "adaptive between_tools", False),
    Family(r"claude-fable-5", 128_000, _FIVE, "no", "adaptive"),
    Family(r"claude-haiku-5-5", 128_000, _FIVE, "no", "adaptive disabled"),
    Family(r"claude-((opus|sonnet)-5($|-\d{8})|opus-4-[78])", 128_000, _FIVE, "no", "adaptive disabled"),
    Family(r"claude-(opus|sonnet)-4-6", 128_000, "low medium high max", "one of them"),
    Family(r"claude-haiku-4-5", 64_000, "", "one of them", "enabled disabled"),
    Family(r"claude-opus-4-5", 64_000, "low medium high", "one of them"),
    Family(r"claude-(3|(opus|sonnet)-4-(0|\d{8}))", strict_tool=False),
    Family(r"gemini-4-(neon|hydrogen)", 32_768, "low medium high xhigh"),
    Family(r"gemini-4", 32_768, "low medium high"),
    Family(r"gemini-3\.[78]-flash|gemini-3\.1-pro", 65_536, "low medium high"),
    Family(r"gemini-3\.[56]-flash", 65_536, "minimal low medium high"),
    Family(r"gemini-2\.5", 65_536, ""),
]


def vendor_name(model: str) -> str:
    """Claude's own name, from one such as `us.anthropic.claude-haiku-5-5-v1:0` or `claude-haiku-4-5@20251001`."""
    return re.sub(r"^.*anthropic\.|-v\d+(:\d+)?$|@default$", "", model).replace("@", "-")


def family_of(model: str) -> Family:
    name = vendor_name(model)
    return next((family for family in _FAMILIES if re.match(family.pattern, name)), Family(""))


def check_max_output_tokens(family: Family, max_tokens: int | None, least: int = 1) -> None:
    if max_tokens is not None and not least <= max_tokens <= (family.max_output_tokens or max_tokens):
        most = family.max_output_tokens or "the model's limit"
        message = f"The output token limit must be between {least} and {most}, not {max_tokens}."
        raise Rejection(400, message, "invalid_value")


def check_effort(family: Family, effort: str | None) -> None:
    if effort is not None and family.efforts is not None and effort.lower() not in family.efforts.split():
        raise Rejection(400, f"Unsupported value: this model does not support effort '{effort}'.", "unsupported_value")


def check_sampling(family: Family, sent: list[str], effort: str | None) -> None:
    allowed = {
        "yes": True,
        "no": False,
        "effort none": effort == "none",
        "unless reasoning": effort in (None, "none"),
        "one of them": not {"temperature", "top_p"} <= set(sent),
    }[family.sampling]
    if sent and not allowed:
        raise unsupported(sent[0])


def check_chat(model: str, effort: str | None, has_tools: bool) -> None:
    """What OpenAI's models take only through the Responses API."""
    if effort == "max":
        raise Rejection(400, "Unsupported value: 'reasoning_effort' does not support 'max'.", "unsupported_value")
    unasked = "medium" if re.match(r"gpt-(5\.6|6)", model) else "none"
    if has_tools and re.match(r"gpt-(5\.[456]|6)", model) and (effort or unasked) != "none":
        raise Rejection(
            400,
            f"Function tools with reasoning_effort are not supported for {model} in /v1/chat/completions. "
            "To use function tools, use /v1/responses or set reasoning_effort to 'none'.",
        )


def tokens_of_image(model: str, width: int, height: int) -> int | None:
    """None unless the model keeps an image's size. GPT-5.5 shrinks a large one, and later models refuse it."""
    patches = math.ceil(width / 32) * math.ceil(height / 32)
    if re.match(r"gpt-5\.5", model):
        patches = min(patches, 10_000)
    elif not re.match(r"gpt-(5\.6|6)", model):
        return None
    if patches > 30_000:
        raise Rejection(400, f"The image you provided requires {patches} patches, exceeding the limit of 30000.")
    return math.ceil(patches * 6 / 5)


def unsupported(parameter: str) -> Rejection:
    message = f"Unsupported parameter: '{parameter}' is not supported with this model."
    return Rejection(400, message, "unsupported_parameter")
