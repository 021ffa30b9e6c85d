"""The simulated models: from a request to its text, outcome, token counts and cost."""

import threading
from collections.abc import Mapping
from decimal import Decimal

from pydantic_core import to_json

from . import billing, vectors
from .caching import PromptCache
from .host import Host
from .invent import invent
from .records import ANSWERED, Answer, ModelRequest, Result, Tokens, count_tokens
from .switches import Switches
from .wire import Rejection

_BILLED_REFUSALS = ("bio", "frontier_llm", "reasoning_extraction")


class Models:
    def __init__(self, switches: Switches) -> None:
        self.switches = switches
        self.answer_error: Exception | None = None
        """The first thing that the user's `answer` function raised."""
        self._cache = PromptCache(switches)
        self._lock = threading.Lock()

    def run(
        self, host: Host, request: ModelRequest, reply_id: str, priced_at: float, answer: Answer | None = None
    ) -> Result:
        """Answer and price one request. A given `answer` bypasses the user's `answer` function and uses no credit."""
        switches = self.switches
        model = self._deployed(host, request)
        result = Result("errored", reply_id, int(priced_at), model)
        result.error = request.rejection or self.missing(host, request.model) or self._unfit(request, model)
        if result.error is None:
            try:
                result.answer = answer or self._ask(request)
                result.outcome = result.answer.outcome
                if request.settings.api == "embeddings" and result.outcome in ANSWERED:
                    vectors.fill(result, request, self._most_embedded(model))
                else:
                    _fill(result, request, switches.seed, self._cache)
            except Exception as error:
                self.answer_error = self.answer_error or error
                result.outcome, result.error = "errored", Rejection(400, f"The answer function failed: {error!r}")
        if result.outcome in ANSWERED and answer is None and not self._take_credit():
            result = Result("errored", result.id, result.at, model, error=Rejection(*host.no_credit))
        request.outcome = result.outcome
        if result.outcome in ANSWERED:
            request.text = result.text
            silent_refusal = host.name == "anthropic" and result.outcome in ("refused", "filtered") and not result.text
            request.billed = not silent_refusal or result.answer.reason in _BILLED_REFUSALS
        if request.billed:
            rates = self._own_rates(host, request) if switches.prices else None
            batch = request.batch_id is not None
            request.cost_usd = billing.cost_usd(host.name, model, result.tokens, batch=batch, at=priced_at, rates=rates)
            request.cost_usd *= 1 if rates else host.price_factor
        return result

    def missing(self, host: Host, model: str) -> Rejection | None:
        if host.name == "azure" and self.switches.deployments and model not in self.switches.deployments:
            return Rejection(404, f"The API deployment '{model}' does not exist.", "DeploymentNotFound")
        if model in self.switches.missing_models:
            return Rejection(404, f"The model '{model}' does not exist.", "model_not_found")
        return None

    def check_inputs(self, host: Host, requests: list[ModelRequest]) -> None:
        """The limits of one direct call for embeddings."""
        if not 1 <= len(requests) <= host.most_inputs:
            raise Rejection(400, f"A call takes 1 to {host.most_inputs} inputs, not {len(requests)}.", "invalid_value")
        most = self._most_embedded(self._deployed(host, requests[0]))
        tokens = sum(min(request.prompt_tokens, most) for request in requests)
        if tokens > host.most_input_tokens:
            message = f"Requested {tokens} tokens, max {host.most_input_tokens} tokens per request."
            raise Rejection(400, message, "max_tokens_per_request")

    def take_back(self, request: ModelRequest) -> None:
        """For an input whose call failed because of another."""
        with self._lock:
            if self.switches.credit_rows is not None:
                self.switches.credit_rows += 1
        request.outcome, request.text, request.billed, request.cost_usd = "errored", None, False, Decimal(0)

    def _deployed(self, host: Host, request: ModelRequest) -> str:
        return self.switches.deployments.get(request.model, request.model) if host.name == "azure" else request.model

    def _most_embedded(self, model: str) -> int:
        return self.switches.context_tokens or vectors.embedder_of(model).most_tokens

    def _unfit(self, request: ModelRequest, model: str) -> Rejection | None:
        most, settings = self.switches.context_tokens, request.settings
        if settings.api == "embeddings":
            if refusal := vectors.size_refusal(model, settings.dimensions):
                return refusal
            most = None if settings.cuts else self._most_embedded(model)
        if most is None or request.prompt_tokens <= most:
            return None
        message = f"prompt is too long: {request.prompt_tokens} tokens > {most} maximum"
        return Rejection(400, message, "context_length_exceeded")

    def _own_rates(self, host: Host, request: ModelRequest) -> Mapping[str, float] | None:
        prefix = "openai-chat" if (host.name, request.settings.api) == ("openai", "chat") else host.name
        prices = self.switches.prices
        return (prices.get(f"{prefix}:{request.model}") or prices.get(request.model, {})).get(request.tier)

    def _ask(self, request: ModelRequest) -> Answer:
        given = self.switches.answer(request) if self.switches.answer else None
        return given if isinstance(given, Answer) else Answer(given)

    def _take_credit(self) -> bool:
        with self._lock:
            left = self.switches.credit_rows
            if left:
                self.switches.credit_rows = left - 1
            return left != 0


def _fill(result: Result, request: ModelRequest, seed: int, cache: PromptCache) -> None:
    """Complete `result` from its `answer`."""
    answer = result.answer
    if answer.outcome == "errored":
        result.error = Rejection(answer.status_code, answer.error, answer.error_code)
    if answer.outcome not in ANSWERED:
        return
    text = _text(answer, request, seed)
    output = answer.output_tokens
    reasoning = answer.reasoning_tokens
    if output is None:
        output = count_tokens(text) + reasoning
        max_tokens = request.settings.max_output_tokens
        if max_tokens is not None and output > max_tokens:
            output, reasoning, result.outcome = max_tokens, min(reasoning, max_tokens), "truncated"
            text = text.encode(errors="replace")[: (max_tokens - reasoning) * 4].decode(errors="ignore")
    cached, written, long = answer.cached_input_tokens, answer.cache_write_tokens, answer.cache_write_long_tokens
    total = answer.input_tokens
    if total is None:
        total = request.prompt_tokens + cached + written
        if not (cached or written):
            cached, written = cache.use(request, total)
            long = written if request.settings.cache_long else 0
    if not (long <= written <= total - cached and reasoning <= output):
        raise ValueError(f"Token counts include their parts, but in {answer} a part is larger than its total.")
    result.text = text
    result.tokens = Tokens(total, output, cached, written, long, reasoning)


def _text(answer: Answer, request: ModelRequest, seed: int) -> str:
    if answer.text is not None:
        return answer.text if isinstance(answer.text, str) else to_json(answer.text).decode()
    if answer.outcome in ("refused", "empty"):
        return ""
    text = invent(request, seed)
    return text if answer.outcome == "succeeded" else text[: len(text) // 2]
