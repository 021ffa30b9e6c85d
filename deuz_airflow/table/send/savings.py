"""Adds up what a batch's replies were billed for, and what they would have cost without batching or without a cache."""

from collections.abc import Iterable
from functools import cache, partial

from deuz_airflow.core.billing.prices import Rates
from deuz_airflow.core.types.replies import Reply, Usage
from deuz_airflow.table.send.budgets import Budgets
from deuz_airflow.table.state.records import Batch, Bill


class Savings:
    def __init__(self, batch: Batch, budgets: Budgets) -> None:
        self._tier, self._rates = batch.tier, cache(partial(budgets.rates, batch.model, at=batch.received_at))
        self.bill = Bill()
        """Without the amounts that the books keep."""

    def add(self, replies: list[Reply]) -> None:
        billed = [(reply.usage, reply.cost_pico) for reply in replies if reply.usage is not None]
        if not billed:  # A batch is given up with no key at hand, and a region's rates need one.
            return
        cached = [each for each in billed if each[0].cached_input_tokens or each[0].cache_write_tokens]
        uncached = ((Usage(usage.input_tokens, usage.output_tokens), pico) for usage, pico in cached)
        saved, saved_unknown = _saved(self._rates("standard"), billed if self._tier == "batch" else ())
        cache_saved, cache_saved_unknown = _saved(self._rates(self._tier), uncached)
        self.bill += Bill(
            input_tokens=sum(usage.input_tokens for usage, _ in billed),
            unpriced=sum(pico is None for _, pico in billed),
            saved_pico=saved,
            saved_unknown=saved_unknown,
            cache_saved_pico=cache_saved,
            cache_saved_unknown=cache_saved_unknown,
        )


def _saved(rates: Rates | None, billed: Iterable[tuple[Usage, int | None]]) -> tuple[int, int]:
    """How much more the usages come to at these rates than was paid, and for how many that can't be told."""
    saved = unknown = 0
    for usage, paid in billed:
        if paid == 0:
            continue
        if paid is None or rates is None or (otherwise := rates.cost_pico(usage)) is None:
            unknown += 1
        else:
            saved += otherwise - paid
    return saved, unknown
