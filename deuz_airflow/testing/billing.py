"""The bill, from the package's rates file. Where that lists no batch rate, a batch costs half the standard one."""

import json
import re
from collections.abc import Mapping
from datetime import UTC, datetime
from decimal import Decimal
from functools import cache, lru_cache
from importlib.resources import files
from typing import Any, NamedTuple

from .records import Tokens

OwnRates = tuple[tuple[str, float], ...]

_PRICE_LISTS = {"azure": "openai", "gemini": "google", "vertex": "google", "bedrock": "aws"}
_BATCH_SHARES = {("vertex", "gemini-embedding-001"): Decimal("0.8")}
_DAY = 86_400


class _Rates(NamedTuple):
    """Dollars per million tokens."""

    input: Decimal = Decimal(0)
    output: Decimal = Decimal(0)
    cached_input: Decimal | None = None
    cache_write: Decimal | None = None
    cache_write_long: Decimal | None = None

    def charge(self, tokens: Tokens) -> Decimal:
        """Tokens that have no rate of their own stay in the count that they are part of."""
        usd, counted = tokens.output * self.output, 0
        if self.cache_write_long is not None:
            usd, counted = usd + tokens.written_long * self.cache_write_long, tokens.written_long
        if self.cache_write is not None:
            usd, counted = usd + (tokens.written - counted) * self.cache_write, tokens.written
        if self.cached_input is not None:
            usd, counted = usd + tokens.cached * self.cached_input, counted + tokens.cached
        return (usd + (tokens.input - counted) * self.input) / 10**6


def cost_usd(
    host: str, model: str, tokens: Tokens, *, batch: bool, at: float, rates: Mapping[str, float] | None
) -> Decimal:
    """What one request costs. `rates` are the user's own for this tier. A model with no known price is free."""
    return _cost(host, model, tokens, batch, int(at // _DAY), tuple(rates.items()) if rates else None)


@lru_cache(maxsize=65_536)
def _cost(host: str, model: str, tokens: Tokens, batch: bool, day: int, own: OwnRates | None) -> Decimal:
    if own:
        return _Rates(**{name: Decimal(str(rate)) for name, rate in own}).charge(tokens)
    if batch and (rates := _listed(host, model, "batch", day, tokens.input)):
        return rates.charge(tokens)
    rates = _listed(host, model, "standard", day, tokens.input) or _Rates()
    if batch and host == "groq":
        rates = rates._replace(cached_input=None)
    usd = rates.charge(tokens)
    return usd * _BATCH_SHARES.get((host, model), Decimal("0.5")) if batch else usd


def _listed(host: str, model: str, tier: str, day: int, input_tokens: int) -> _Rates | None:
    today = datetime.fromtimestamp(day * _DAY, UTC).date().isoformat()
    # The file has a tier's rows by date and then by size, so the last that applies is the one in force.
    for row in reversed(_rows(_PRICE_LISTS.get(host, host), model.lower())):
        if row["tier"] == tier and row.get("since", "") <= today and row.get("above", -1) < input_tokens:
            rates = _Rates(**{name: row[name] for name in _Rates._fields if name in row})
            # The file has no rate for OpenAI's 12-hour cache writes, which cost twice the plain input.
            return rates._replace(cache_write_long=2 * rates.input) if host in ("openai", "azure") else rates
    return None


@lru_cache(maxsize=256)
def _rows(price_list: str, model: str) -> list[dict[str, Any]]:
    for name in (model, re.sub(r"-(20\d\d)(\d\d)(\d\d)\b", r"-\1-\2-\3", model)):
        for listed in _price_lists().get(price_list, []):
            if name in listed.get("names", []) or any(re.search(each, name) for each in listed.get("patterns", [])):
                return list(listed.get("rates", []))
    return []


@cache
def _price_lists() -> Any:
    content = files("deuz_airflow").joinpath("rates.json").read_bytes()
    return json.loads(content, parse_float=Decimal, parse_int=Decimal)["lists"]
