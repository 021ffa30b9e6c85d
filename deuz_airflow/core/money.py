"""Money is counted in whole picodollars, which hold every published per-token rate, so that sums are exact."""

from decimal import Decimal

PICO_PER_USD = 10**12


def to_pico(usd: float | Decimal | str) -> int:
    return round(Decimal(str(usd)) * PICO_PER_USD)


def to_usd(pico: int) -> float:
    return pico / PICO_PER_USD


def dollars(usd: float | None) -> str:
    """Format an amount for a message. One row often costs less than a cent, which must not read as $0.00."""
    if usd is None:
        return "an unknown amount"
    if usd == 0 or abs(usd) >= 1:
        return f"${usd:,.2f}"
    whole, fraction = f"{Decimal(f'{usd:.4g}'):f}".split(".") if abs(usd) < 0.99995 else ("1", "")
    return f"${whole}.{fraction.ljust(2, '0')}"
