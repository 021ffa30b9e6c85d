"""Fits the user's settings to a model, and checks the raw `provider_options` that are laid over each request."""

from collections.abc import Iterator
from typing import Any

from deuz_airflow.core.errors import BatchError
from deuz_airflow.core.providers.base import Protocol
from deuz_airflow.core.providers.capabilities import EFFORTS, Capabilities
from deuz_airflow.core.providers.hosts import ModelRef
from deuz_airflow.core.types.requests import Effort, RequestSettings

# Keyed without case or underscores, since Gemini takes both spellings.
_REFUSED = {
    name: reason
    for names, reason in {
        "tools toolchoice toolconfig functions functioncall mcpservers websearchoptions plugins compoundcustom": (
            "tools and MCP servers need a conversation, and each request here stands alone"
        ),
        "stream streamoptions background": "replies are read whole",
        "model models fallbacks speed servicetier n candidatecount": "it changes the price in a way we can't hold for",
        "messages input inputtext content contents documents system instructions systeminstruction": (
            "the prompt and the instructions set it"
        ),
        "maxtokens maxcompletiontokens maxoutputtokens": "the budget relies on `max_output_tokens`, so set that",
        "betas anthropicbeta": "it is a header, so give it as headers={'anthropic-beta': ...}",
    }.items()
    for name in names.split()
}

Change = tuple[str, Any]
"""A setting's name and the value to send in place of the user's."""


def fit(
    model: ModelRef, protocol: Protocol, settings: RequestSettings, can: Capabilities, *, may_cache: bool
) -> tuple[RequestSettings, list[str]]:
    """The settings as they will be sent, and one warning for each that differs from the user's."""
    effort = _nearest_effort(settings.effort, can.efforts)
    reasons = (effort or can.default_effort) != "none"
    wanted = dict([("effort", effort), *_sampling(settings, can, reasons), *_limits(protocol, settings, can, reasons)])
    if settings.prompt_caching and not may_cache:
        wanted["prompt_caching"] = None
    changes = {name: value for name, value in wanted.items() if value != getattr(settings, name)}
    warnings = [
        f"{model} does not take {name}={getattr(settings, name)!r}, so "
        + ("it was left out." if value is None else f"{value!r} was sent instead.")
        for name, value in changes.items()
    ]
    return settings.model_copy(update=changes), warnings


def _nearest_effort(wanted: Effort | None, offered: tuple[Effort, ...]) -> Effort | None:
    """The highest level that is not above the wanted one, or else the model's lowest."""
    if wanted is None or not offered:
        return None
    not_above = [level for level in EFFORTS[: EFFORTS.index(wanted) + 1] if level in offered]
    return not_above[-1] if not_above else min(offered, key=EFFORTS.index)


def _sampling(settings: RequestSettings, can: Capabilities, reasons: bool) -> Iterator[Change]:
    if can.sampling == "neither" or (can.sampling == "without-reasoning" and reasons):
        yield "temperature", None
        yield "top_p", None
    elif can.sampling == "either" and settings.temperature is not None:
        yield "temperature", min(settings.temperature, 1.0)
        yield "top_p", None


def _limits(protocol: Protocol, settings: RequestSettings, can: Capabilities, reasons: bool) -> Iterator[Change]:
    if can.max_output_tokens is not None:
        yield "max_output_tokens", min(settings.max_output_tokens, can.max_output_tokens)
    if settings.stop_sequences and not (can.stop_sequences and protocol.stop_sequences):
        yield "stop_sequences", None
    if settings.schema_mode == "tool" and (not can.forced_tool or (can.forced_tool == "without-reasoning" and reasons)):
        yield "schema_mode", "native"
    if settings.prompt_caching and protocol.dialect == "openai" and can.cache_writes == "unknown":
        yield "prompt_caching", None
    elif settings.prompt_caching == "long" and not protocol.long_cache:
        yield "prompt_caching", "short"


def check_options(protocol: Protocol, options: dict[str, Any]) -> None:
    for name in protocol.option_names(options):
        if reason := _REFUSED.get(name.replace("_", "").lower()):
            raise BatchError(f"Remove {name!r} from provider_options: {reason}.")


def merged(body: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    """`options` laid over `body`, object by object, so that an addition to an object keeps what we put there."""
    result = dict(body)
    for name, value in options.items():
        if isinstance(body.get(name), dict):
            if not isinstance(value, dict):
                raise BatchError(f"provider_options must give {name!r} as an object, since other settings go in it.")
            value = merged(body[name], value)
        result[name] = value
    return result
