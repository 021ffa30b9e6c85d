"""Write a rates file from the installed genai-prices.

This imports nothing of deuz-airflow, so that it runs where Airflow's pins don't hold genai-prices back.
"""

import argparse
import json
import re
from collections.abc import Iterator
from datetime import UTC, date, datetime, time
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

from genai_prices import types
from genai_prices.data import providers

LISTS = [
    "anthropic",
    "aws",
    "google",
    "groq",
    "mistral",
    "openai",
    "openrouter",
]
BUNDLED = Path(__file__).parents[1] / "deuz_airflow" / "rates.json"

_BATCH = {"processing": "batch"}
_RATE_NAMES = {
    "input": "input_mtok",
    "output": "output_mtok",
    "cached_input": "cache_read_mtok",
    "cache_write": "cache_write_mtok",
    "cache_write_long": "cache_write_1h_mtok",
}

Json = dict[str, Any]


def price_list(name: str) -> Iterator[Json]:
    """In genai-prices' order, since the first model that matches a name is the one that prices it."""
    by_id = {provider.id: provider for provider in providers}
    for owner in [name, *(by_id[name].fallback_model_providers or [])]:
        for model in by_id[owner].models:
            # A host that resells another's model does not take on its batch rates.
            tiers = ["standard", "batch"] if owner == name else ["standard"]
            clauses = list(_alternatives(model.match))
            yield {
                "names": [each.equals.lower() for each in clauses if isinstance(each, types.ClauseEquals)],
                "patterns": [_pattern(each) for each in clauses if not isinstance(each, types.ClauseEquals)],
                # A model with no token rates is kept, or a looser pattern further down would price it.
                "rates": [row for tier in tiers for row in _history(model, tier)],
            }


def _alternatives(clause: types.MatchLogic) -> Iterator[types.MatchLogic]:
    if isinstance(clause, types.ClauseOr):
        for each in clause.or_:
            yield from _alternatives(each)
    else:
        yield clause


def _pattern(clause: types.MatchLogic) -> str:
    """One expression to search a lower-case name for, so that readers need no rule for each kind of clause."""
    match clause:
        case types.ClauseRegex(regex):
            return regex
        case types.ClauseEquals(text):
            return f"^{_literal(text)}$"
        case types.ClauseStartsWith(text):
            return f"^{_literal(text)}"
        case types.ClauseEndsWith(text):
            return f"{_literal(text)}$"
        case types.ClauseContains(text):
            return _literal(text)
        case types.ClauseOr(clauses):
            return "|".join(map(_pattern, clauses))
        case types.ClauseAnd(clauses):
            return "^" + "".join(f"(?=.*(?:{_pattern(each)}))" for each in clauses)
    raise SystemExit(f"This script does not know how to match names by {clause!r}.")


def _literal(text: str) -> str:
    return re.escape(text.lower()).replace(r"\-", "-")


def _history(model: types.ModelInfo, tier: str) -> Iterator[Json]:
    """A tier's rows for each day on which they change."""
    variants = [each for each in model.price_variants or [] if each.when == _BATCH]
    dated = model.prices if isinstance(model.prices, list) else []
    constraints = [each.constraint for each in dated] + [each.constraint for each in variants]
    before: list[Json] = []
    for day in sorted({date.min, *(_start(model, each) for each in constraints)}):
        # Where it has no batch rate, genai-prices answers with the standard one and does not say so.
        if tier == "batch" and not any(_start(model, each.constraint) <= day for each in variants):
            continue
        steps = list(_steps(model.get_prices(datetime.combine(day, time(), UTC), _BATCH if tier == "batch" else None)))
        if before and not steps:
            raise SystemExit(f"{model.id} loses its token rates on {day}, which a rates file cannot say.")
        if steps != before:
            since = {} if day == date.min else {"since": day.isoformat()}
            yield from ({"tier": tier, **since, **step} for step in steps)
        before = steps


def _start(model: types.ModelInfo, constraint: object) -> date:
    if constraint is None:
        return date.min
    if isinstance(constraint, types.StartDateConstraint):
        return constraint.start_date
    raise SystemExit(f"{model.id} is priced by {constraint!r}, which a rates file cannot say.")


def _steps(price: types.ModelPrice) -> Iterator[Json]:
    """All the rates at each input size above which any of them changes."""
    rates = {ours: rate for ours, theirs in _RATE_NAMES.items() if (rate := getattr(price, theirs)) is not None}
    if "input" not in rates:
        return
    cliffs = {step.start for rate in rates.values() if isinstance(rate, types.TieredPrices) for step in rate.tiers}
    for above in sorted({0, *cliffs}):
        size = {"above": above} if above else {}
        yield {**size, "input": 0, "output": 0} | {name: _at_size(rate, above) for name, rate in rates.items()}


def _at_size(rate: Any, above: int) -> float:
    if isinstance(rate, types.TieredPrices):
        rate = next((step.price for step in reversed(rate.tiers) if step.start <= above), rate.base)
    return float(rate)


def _credit() -> Json:
    package = distribution("genai-prices")
    licence = next(file for file in package.files or [] if file.name == "LICENSE")
    return {
        "name": "genai-prices",
        "version": package.version,
        "url": "https://github.com/pydantic/genai-prices",
        "licence": licence.read_text().strip().splitlines(),
    }


def _laid_out(value: Any, indent: str = "") -> str:
    """JSON with one line for each row of rates, so that a changed price is a changed line."""
    inner = indent + "  "
    if isinstance(value, dict) and "tier" not in value:
        lines = [f"{inner}{json.dumps(key)}: {_laid_out(each, inner)}" for key, each in value.items() if each != []]
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
    if isinstance(value, list) and (isinstance(value[0], dict) or len(json.dumps(value)) > 100):
        return "[\n" + ",\n".join(inner + _laid_out(each, inner) for each in value) + f"\n{indent}]"
    return json.dumps(value)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", nargs="?", type=Path, default=BUNDLED, help="by default, the package's own file")
    output = parser.parse_args().output
    if not hasattr(types, "PriceVariant"):
        raise SystemExit("This genai-prices has no batch rates. Run `pip install --upgrade genai-prices`.")
    content = {
        "format": 1,
        "date": datetime.now(UTC).date().isoformat(),
        "source": _credit(),
        "lists": {name: list(price_list(name)) for name in LISTS},
    }
    # A running task may read the file at any moment, and must not find half of it.
    draft = output.with_name(f".{output.name}.new")
    draft.write_text(_laid_out(content) + "\n", "utf-8")
    draft.replace(output)


if __name__ == "__main__":
    main()
