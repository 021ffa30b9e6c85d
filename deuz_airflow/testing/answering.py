"""From what the `answer` function returned to a complete result: text, outcome and token counts."""

from typing import Any

from pydantic_core import to_json

from .invent import invent
from .records import ANSWERED, Answer, ModelRequest, Result, Tokens, count_tokens
from .wire import Rejection


def fill(result: Result, request: ModelRequest, seed: int, cache: set[int]) -> None:
    """Complete `result` from its `answer`. `cache` holds the hashes of the prompt prefixes written so far."""
    answer = result.answer
    if answer.outcome == "errored":
        result.error = Rejection(answer.status_code, answer.error)
    if answer.outcome not in ANSWERED:
        return
    text = _text(answer, request, seed)
    output = answer.output_tokens
    reasoning = answer.reasoning_tokens
    if output is None:
        output = count_tokens(text) + reasoning
        cap = request.settings.max_output_tokens
        if cap is not None and output > cap:
            output, reasoning, result.outcome = cap, min(reasoning, cap), "truncated"
            text = text.encode(errors="replace")[: (cap - reasoning) * 4].decode(errors="ignore")
    cached, written, long = answer.cached_input_tokens, answer.cache_write_tokens, answer.cache_write_long_tokens
    total = answer.input_tokens
    if total is None:
        total = request.prompt_tokens + cached + written
        if not (cached or written):
            cached, written = _use_cache(request, total, cache)
            long = written if request.settings.cache_long else 0
    if not (long <= written <= total - cached and reasoning <= output):
        raise ValueError(f"Token counts include their parts, but in {answer} a part is larger than its total.")
    result.text = text
    result.tokens = Tokens(total, output, cached, written, long, reasoning)


def _text(answer: Answer, request: ModelRequest, seed: int) -> str:
    given: Any = answer.text
    if isinstance(given, str):
        return given
    if given is not None:
        return to_json(given).decode()
    if answer.outcome == "refused":
        return ""
    text = invent(request, seed)
    return text if answer.outcome == "succeeded" else text[: len(text) // 2]


def _use_cache(request: ModelRequest, total: int, cache: set[int]) -> tuple[int, int]:
    """Tokens read and written. The first request with a prefix writes it, and all later ones read it."""
    if request.settings.cache_mode == "implicit":
        key, size = hash((request.model, request.instructions, request.prompt)), total
    elif request.cache_prefix is not None:
        key, size = hash((request.model, request.cache_prefix)), min(total, count_tokens(request.cache_prefix))
    else:
        return 0, 0
    if size < request.settings.smallest_cached_tokens:
        return 0, 0
    if key in cache:
        return size, 0
    cache.add(key)
    return 0, size
