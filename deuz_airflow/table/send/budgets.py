"""A run's money: its rates, its own budget, the shared one, and the checks that come before spending."""

from functools import cached_property
from typing import Any

from deuz_airflow.core.billing.budget import Budget
from deuz_airflow.core.billing.prices import Rates, Tier, rates_for
from deuz_airflow.core.billing.records import Amount
from deuz_airflow.core.billing.store import BudgetStore
from deuz_airflow.core.errors import BudgetError
from deuz_airflow.core.money import dollars, to_usd
from deuz_airflow.core.providers.hosts import parse_model
from deuz_airflow.table.environment import Connect, Environment
from deuz_airflow.table.options import LiveOptions, StoredOptions
from deuz_airflow.table.state.records import State
from deuz_airflow.table.terms.forecast import Forecast


class Budgets:
    def __init__(self, output_url: str, live: LiveOptions, environment: Environment, connect: Connect) -> None:
        self._connect = connect
        self._scope_id = output_url
        self._prices, self.shared = live.prices, live.shared_budget
        self._database_url, self._clock = environment.database_url, environment.clock

    @cached_property
    def _store(self) -> BudgetStore:
        # SQLAlchemy is slow to import, and only a shared budget needs it.
        from deuz_airflow.core.billing.sql_store import SqlBudgetStore

        assert self.shared
        return SqlBudgetStore(self._database_url(self.shared.conn_id), clock=self._clock)

    def rates(self, model: str, tier: Tier, at: float | None = None) -> Rates | None:
        at = self._clock.now() if at is None else at
        if parse_model(model).host.regional_percent != 100:
            return self._connect(model).rates(tier, at)
        return rates_for(model, tier, at, self._prices)

    def unspent(self, options: StoredOptions) -> Budget:
        """The run's budget before any of its own spending."""
        shared: dict[str, Any] = {"store": self._store, "scopes": self.shared.scopes} if self.shared else {}
        usd, unknown_price = options.budget_usd, options.unknown_price
        return Budget(self._scope_id, usd=usd, **shared, unknown_price=unknown_price, clock=self._clock)

    def current(self, state: State) -> Budget:
        """The run's budget with what the journal says is held and spent."""
        budget, bill = self.unspent(state.options), state.bill
        budget.carry(
            held=state.held,
            unknown=Amount(bill.unknown_pico, bill.unknown_tokens),
            spent=Amount(bill.pico, bill.tokens),
        )
        return budget

    def reconcile(self, state: State) -> None:
        """Close shared holds whose batch the journal has closed, in case a worker died between the two."""
        if self.shared:
            budget = self.current(state)
            for token in budget.live_tokens() & state.batches.keys():
                if state.batches[token].phase == "void":
                    budget.release(token)
                elif state.batches[token].phase == "ended":
                    budget.finish(token)

    def require_prices(self, options: StoredOptions) -> list[str]:
        """Refuse now, not at the fallback hour, a tier that the budget could not price. Gives any warnings."""
        budget = self.unspent(options)
        may_go_directly = options.fallback_at is not None or options.can.least_batch_requests > 1
        tiers: set[Tier] = {options.tier, "standard"} if may_go_directly else {options.tier}
        warnings = (budget.require_price(options.model, self.rates(options.model, tier)) for tier in tiers)
        return sorted(set(filter(None, warnings)))

    def require_input_fits(self, options: StoredOptions, forecast: Forecast) -> None:
        rows, tokens, pico = forecast.rows, round(forecast.rows * forecast.input_tokens), forecast.least_input_pico or 0
        room = self.unspent(options).room()
        if pico > room.later.pico or tokens > room.later.tokens:
            raise BudgetError(
                f"The input alone of {rows:,} rows, about {tokens:,} tokens or {dollars(to_usd(pico))}, does not fit "
                f"{room.figures}. Nothing was sent. Raise the cap, or send fewer rows with `limit`."
            )
