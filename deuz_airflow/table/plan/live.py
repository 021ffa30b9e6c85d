"""Fingerprints of the options that the journal cannot store, by which a task notices that they have changed."""

from typing import get_args

from deuz_airflow.core.billing.limits import SharedBudget
from deuz_airflow.core.billing.prices import Prices, Tier, rates_for
from deuz_airflow.core.text import without_secrets
from deuz_airflow.core.types.replies import Usage
from deuz_airflow.table.answers.kind import AnswerKind
from deuz_airflow.table.options import LiveOptions
from deuz_airflow.table.state.keys import fingerprint
from deuz_airflow.table.state.records import Plan

_ANY = "given"
"""All that format 1 stored of `prices` and `shared_budget`."""
_SAMPLES = [Usage(1009, 211), Usage(10_007, 211, 3001, 2003, 503, 101)]


def live_fingerprints(live: LiveOptions, kind: AnswerKind, model: str, at: float) -> dict[str, str]:
    found = {}
    if kind.schema:
        found["output_schema"] = fingerprint(kind.schema.identity)
    if live.embed:
        found["embed"] = _ANY
    if live.prices is not None:
        found["prices"] = fingerprint(_sample_costs(live.prices, model, at))
    if live.shared_budget:
        # Without its limits, which are raised by changing them.
        found["shared_budget"] = _database(live.shared_budget) + fingerprint(list(live.shared_budget.scopes))
    return found


def changed_options(plan: Plan, fingerprints: dict[str, str]) -> list[str]:
    def is_same(then: str | None, now: str | None) -> bool:
        return then == now or (then == _ANY and now is not None)

    return [name for name in LiveOptions.model_fields if not is_same(plan.live.get(name), fingerprints.get(name))]


def keeps_database(plan: Plan, budget: SharedBudget | None) -> bool:
    """Whether holds that were taken under this plan can be settled through this budget."""
    then = plan.live.get("shared_budget")
    return then is None or (budget is not None and then.startswith((_ANY, _database(budget))))


def _sample_costs(prices: Prices, model: str, at: float) -> list[int | None]:
    """Prices are known by what they charge for this model, so a table, a file and a function are judged alike."""
    tiers = [rates_for(model, tier, at, prices, bundled=False) for tier in get_args(Tier)]
    return [rates.cost_pico(usage) if rates else None for rates in tiers for usage in _SAMPLES]


def _database(budget: SharedBudget) -> str:
    return fingerprint(without_secrets(budget.conn_id))
