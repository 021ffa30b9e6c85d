"""What tokens cost: the user's own rates first, then those in the package's rates file."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import date, timedelta
from decimal import Decimal
from functools import lru_cache
from os import PathLike
from typing import Annotated, Any, Literal, NamedTuple, Self, get_args

from msgspec import structs
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from deuz_airflow.core.billing.rates_file import RatesFile, Row, bundled_rates_file, read_rates_file
from deuz_airflow.core.clock import WALL_CLOCK
from deuz_airflow.core.errors import BatchError, running_users_code
from deuz_airflow.core.money import to_pico, to_usd
from deuz_airflow.core.providers.hosts import parse_model
from deuz_airflow.core.types.replies import Usage
from deuz_airflow.core.types.requests import CacheWrite

Tier = Literal["batch", "standard"]
UsdPerMillion = Annotated[float, Field(ge=0, allow_inf_nan=False)]

_DAY_SECONDS = 86_400


class TierPrice(BaseModel):
    """Dollars per million tokens. Cache rates default to `input`, and the long write rate to the short one."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    input: UsdPerMillion
    output: UsdPerMillion
    cached_input: UsdPerMillion | None = None
    cache_write: UsdPerMillion | None = None
    cache_write_long: UsdPerMillion | None = None


class Price(BaseModel):
    """One model's rates by tier. Neither tier is ever derived from the other."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    batch: TierPrice | None = None
    standard: TierPrice | None = None

    @model_validator(mode="after")
    def _names_a_tier(self) -> Self:
        if self.batch is None and self.standard is None:
            raise ValueError("give batch rates, standard rates or both")
        return self


PriceFunction = Callable[[str, Usage, Tier], float | Decimal | None]
"""From the model, one request's usage and the tier to dollars, or to None for a model that it does not know."""
Prices = Mapping[str, Price | Mapping[str, Any]] | PriceFunction | str | PathLike[str]
"""A table, a function, or the path of a rates file."""


class Rates(ABC):
    """The prices of one model at one tier."""

    dearer_above: int | None = None
    """The input tokens above which a request's rates first rise, where that is known."""

    @abstractmethod
    def cost_pico(self, usage: Usage) -> int | None:
        """Price one request. Summed usage won't do, since a long request takes dearer rates for all its tokens."""

    @abstractmethod
    def worst_pico(self, input_tokens: int, output_tokens: int, cache_write: CacheWrite = None) -> int:
        """The most that a request of this size can cost."""


class _Step(NamedTuple):
    """Picodollars a token, for requests with more than `above` input tokens."""

    above: int
    input: int
    output: int
    read: int
    write: int
    write_long: int


class _TokenRates(Rates):
    def __init__(self, steps: list[_Step]) -> None:
        self._base, *self._long_context = steps
        self.dearer_above = min((step.above for step in self._long_context), default=None)

    def _step(self, input_tokens: int) -> _Step:
        step = self._base
        for candidate in self._long_context:
            if input_tokens > candidate.above:
                step = candidate
        return step

    def cost_pico(self, usage: Usage) -> int:
        total = usage.input_tokens
        step = self._step(total)
        output = usage.output_tokens * step.output
        if not (usage.cached_input_tokens or usage.cache_write_tokens):
            return total * step.input + output
        # OpenAI's chat counts can overlap, and no token is billed twice.
        read = min(usage.cached_input_tokens, total)
        written = min(usage.cache_write_tokens, total - read)
        long = min(usage.cache_write_long_tokens, written)
        cached = read * step.read + (written - long) * step.write + long * step.write_long
        return (total - read - written) * step.input + cached + output

    def worst_pico(self, input_tokens: int, output_tokens: int, cache_write: CacheWrite = None) -> int:
        step = self._step(input_tokens)
        rate = step.input
        if cache_write:
            rate = max(rate, step.write_long if cache_write == "long" else step.write)
        return input_tokens * rate + output_tokens * step.output


@dataclass
class _FunctionRates(Rates):
    function: PriceFunction
    model: str
    tier: Tier

    def cost_pico(self, usage: Usage) -> int | None:
        with running_users_code("The prices function"):
            usd = self.function(self.model, usage, self.tier)
        if usd is None:
            return None
        if not isinstance(usd, int | float | Decimal) or not math.isfinite(usd) or usd < 0:
            raise BatchError(f"The prices function gave {usd!r} for {self.model}. Return dollars, 0 or more, or None.")
        return to_pico(usd)

    def worst_pico(self, input_tokens: int, output_tokens: int, cache_write: CacheWrite = None) -> int:
        written, long = input_tokens if cache_write else 0, input_tokens if cache_write == "long" else 0
        usage = Usage(input_tokens, output_tokens, cache_write_tokens=written, cache_write_long_tokens=long)
        pico = self.cost_pico(usage)
        if pico is None:
            raise BatchError(
                f"The prices function gave None for {self.model} at {input_tokens:,} input tokens, so the request's "
                "worst case is unknown. Make it price requests of every size."
            )
        return pico


def rates_for(
    model: str, tier: Tier, at: float, prices: Prices | None = None, *, bundled: bool = True, regional: bool = False
) -> Rates | None:
    """The rates in force at Unix time `at`, or None where neither `prices` nor the bundled data has that tier."""
    if tier not in get_args(Tier):
        raise BatchError(f"There is no tier {tier!r}. Use 'batch' or 'standard'.")
    day = int(at // _DAY_SECONDS)
    if isinstance(prices, str | PathLike):
        if listed := _listed_rates(read_rates_file(prices), model, tier, day, regional):
            return listed
    elif callable(prices):
        rates = _FunctionRates(prices, model, tier)
        if rates.cost_pico(Usage(input_tokens=1000, output_tokens=1000)) is not None:
            return rates
    elif prices is not None and (own := getattr(price_table(prices).get(model), tier, None)):
        return _TokenRates([_step(Row(tier, **own.model_dump()))])
    return _listed_rates(bundled_rates_file(), model, tier, day, regional) if bundled else None


def price_usage(
    model: str, usage: Usage, tier: Tier = "standard", *, at: float | None = None, prices: Prices | None = None
) -> float | None:
    """Dollars for one request, or None where no rate is known. `at` is a Unix time and defaults to now."""
    rates = rates_for(model, tier, WALL_CLOCK.now() if at is None else at, prices)
    pico = rates.cost_pico(usage) if rates else None
    return None if pico is None else to_usd(pico)


def price_table(prices: Mapping[str, Price | Mapping[str, Any]]) -> dict[str, Price]:
    """Check a user's table, whose entries may be plain JSON."""
    example = '{"azure:my-deployment": {"batch": {"input": 0.05, "output": 0.25}}}, in dollars per million tokens'
    if not isinstance(prices, Mapping):
        raise BatchError(f"prices must be the path of a rates file, a function or a table such as {example}.")
    table = {}
    for model, price in prices.items():
        if ":" not in str(model):
            raise BatchError(f"prices names {model!r} without its prefix. Write it as {example}.")
        try:
            table[model] = Price.model_validate(price)
        except ValidationError as error:
            problem = error.errors()[0]
            place = "".join(f"[{part!r}]" for part in (model, *problem["loc"]))
            raise BatchError(f"prices{place}: {problem['msg']}. Name the tier, as in {example}.") from None
    return table


def _step(row: Row, share: Decimal = Decimal(1), long_write_factor: int | None = None) -> _Step:
    """Build a step from a share of a row's rates, filling in the cache rates that are None."""
    plain = Decimal(str(row.input))
    read = plain if row.cached_input is None else row.cached_input
    write = plain if row.cache_write is None else row.cache_write
    unlisted_long = long_write_factor * plain if long_write_factor and row.cache_write is not None else write
    write_long = unlisted_long if row.cache_write_long is None else row.cache_write_long
    rates = (plain, row.output, read, write, write_long)
    return _Step(row.above, *(to_pico(Decimal(str(usd)) * share / 10**6) for usd in rates))


@lru_cache(maxsize=256)
def _listed_rates(file: RatesFile, model: str, tier: Tier, day: int, regional: bool) -> Rates | None:
    ref = parse_model(model)
    host, when = ref.host, date(1970, 1, 1) + timedelta(day)
    listed = file.find(host.price_list, ref.listed_name) if host.price_list else None
    if listed is None:
        return None
    rows, share = listed.rows(tier, when), Decimal(1)
    if not rows and tier == "batch" and host.batch_discount_percent is not None:
        rows, share = listed.rows("standard", when), Decimal(100 - host.batch_discount_percent) / 100
        rows = rows if host.batch_cache_discount else [structs.replace(row, cached_input=None) for row in rows]
    share *= Decimal(host.regional_percent) / 100 if regional else 1
    return _TokenRates([_step(row, share, host.long_cache_write_factor) for row in rows]) if rows else None
