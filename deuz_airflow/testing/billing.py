"""The bill, straight from genai-prices. Where that lists no batch rate, a batch costs half the standard one."""

from collections.abc import Mapping
from datetime import UTC, datetime
from decimal import Decimal
from functools import lru_cache

from genai_prices import Usage, calc_price
from genai_prices.types import ModelPrice

from .records import Tokens

Rates = tuple[tuple[str, float], ...]

_PRICE_LISTS = {"azure": "openai", "gemini": "google"}
_RATE_NAMES = {
    "input": "input_mtok",
    "output": "output_mtok",
    "cached_input": "cache_read_mtok",
    "cache_write": "cache_write_mtok",
    "cache_write_long": "cache_write_1h_mtok",
}
_DAY = 86_400


def cost_usd(
    host: str, model: str, tokens: Tokens, *, batch: bool, at: float, rates: Mapping[str, float] | None
) -> Decimal:
    """What one request costs. `rates` are the user's own for this tier. A model with no known price is free."""
    return _cost(host, model, tokens, batch, int(at // _DAY), tuple(rates.items()) if rates else None)


@lru_cache(maxsize=65_536)
def _cost(host: str, model: str, tokens: Tokens, batch: bool, day: int, rates: Rates | None) -> Decimal:
    price, share = _price(host, model, batch, day, rates)
    # genai-prices has no rate for OpenAI's 12-hour cache writes, which cost twice the plain input.
    doubled = tokens.written_long if host in ("openai", "azure") and not rates else 0
    usage = Usage(
        input_tokens=tokens.input,
        output_tokens=tokens.output,
        cache_read_tokens=tokens.cached,
        cache_write_tokens=tokens.written - doubled,
        cache_write_1h_tokens=tokens.written_long - doubled,
    )
    total = price.calc_price(usage)["total_price"]
    if doubled:
        plain = ModelPrice(input_mtok=price.input_mtok).calc_price(Usage(input_tokens=tokens.input))
        total += plain["total_price"] * doubled / tokens.input
    return total * share


@lru_cache(maxsize=256)
def _price(host: str, model: str, batch: bool, day: int, rates: Rates | None) -> tuple[ModelPrice, Decimal]:
    """The price list, and the share of it that is charged."""
    share = Decimal("0.5") if batch else Decimal(1)
    if rates:
        return ModelPrice(**{_RATE_NAMES[name]: Decimal(str(rate)) for name, rate in rates}), Decimal(1)

    def listed(processing: str) -> ModelPrice:
        return calc_price(
            Usage(),
            model,
            provider_id=_PRICE_LISTS.get(host, host),
            genai_request_timestamp=datetime.fromtimestamp(day * _DAY, UTC),
            price_context={"processing": processing},
        ).model_price

    try:
        standard = listed("standard")
    except LookupError:
        return ModelPrice(), share
    if batch and listed("batch") != standard:
        return listed("batch"), Decimal(1)
    return standard, share
