"""The view model. `deuz status --json` prints these structs, so their field names are public.

Times are Unix seconds. An amount is None where some of it has no known price.
"""

from collections import Counter
from collections.abc import Iterable
from typing import Any, Literal

from msgspec import Struct, field

from deuz_airflow.core.billing.limits import Limit
from deuz_airflow.table.output.causes import by_cause

RunState = Literal["running", "stopped", "finished", "unreadable"]
URGENCY: list[RunState] = ["unreadable", "stopped", "running", "finished"]
BatchState = Literal["unconfirmed", "open", "cancelling", "ended", "not run"]
"""`unconfirmed`: the provider may have taken it, and has not said so. `not run`: it was refused, or never made."""


class BatchView(Struct, kw_only=True):
    token: str
    batch_id: str | None
    model: str
    tier: str
    state: BatchState
    provider_state: str | None
    rows: int
    rows_by_status: dict[str, int]
    sent_at: float
    ended_at: float | None
    spent_usd: float | None
    held_usd: float
    misfits: int | None = None
    """How many of its `succeeded` rows turned out `invalid`. None until the answers have been judged and read."""

    @property
    def name(self) -> str:
        return self.batch_id or self.token

    @property
    def is_unsettled(self) -> bool:
        return self.state in ("unconfirmed", "open", "cancelling")


class Spend(Struct, frozen=True):
    day: str
    """The UTC day on which the answers were collected, such as `2027-01-04`. Empty if not known."""
    model: str
    usd: float | None


class OutputView(Struct, kw_only=True):
    """One run on one output. In `Report.outputs`, it is the latest."""

    output_path: str
    state: RunState
    """`running` means not finished. A journal can't tell whether any process is still working on it."""
    message: str | None = None
    """Why the run stopped, or can't be read."""
    owner: str = ""
    run_id: str = ""
    model: str = ""
    started_at: float | None = None
    ended_at: float | None = None
    simulated: bool = False
    is_preview: bool = False
    rows_path: str | None = None
    """The file that holds this run's rows: the output, or the staged file when the output was not replaced."""
    rows: int = 0
    rows_by_status: dict[str, int] = field(default_factory=dict)
    """Until the rows are written, the keys are stages such as `still to send`, not statuses."""
    rows_reused: int = 0
    rows_failed: int = 0
    rows_to_resend: dict[str, int] = field(default_factory=dict)
    """By status, the failed rows that running the job again would send again. Known only where rows were read."""
    spent_usd: float | None = 0
    """What this run alone spent, without rows kept from earlier ones."""
    spend: list[Spend] = field(default_factory=list)
    total_spent_usd: float | None = 0
    """What all the runs on this output spent."""
    held_usd: float = 0
    unknown_usd: float = 0
    budget_usd: float | None = None
    shared_caps: dict[str, Limit] = field(default_factory=dict)
    """The scopes of `shared_budget`. What other work has spent of them is only in their database."""
    cost_usd: float | None = 0
    """The sum of the file's cost column, kept rows included."""
    saved_by_batching_usd: float | None = 0
    saved_by_caching_usd: float | None = 0
    """Below 0 where the misses cost more than the hits saved."""
    saved_by_reuse_usd: float = 0
    distill: dict[str, Any] | None = None
    """As in the run's summary."""
    errors: dict[str, int] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    batches: list[BatchView] = field(default_factory=list)


class Spread(Struct):
    """Distributions of spend, tokens and enum answers. Its size does not grow with the number of rows."""

    usd_by_day_and_model: Counter[tuple[str, str]] = field(default_factory=Counter)
    input_tokens: Counter[int] = field(default_factory=Counter)
    """The number of rows with each token count."""
    output_tokens: Counter[int] = field(default_factory=Counter)
    enums: dict[str, Counter[str | None]] = field(default_factory=dict)
    """Over the succeeded rows. None counts a null or an empty list."""
    enum_rows: Counter[str] = field(default_factory=Counter)
    """The number of those rows. For a list of enums, the counts can add up to more."""

    def add(self, other: "Spread") -> None:
        self.input_tokens.update(other.input_tokens)
        self.output_tokens.update(other.output_tokens)
        self.enum_rows.update(other.enum_rows)
        for name, values in other.enums.items():
            self.enums.setdefault(name, Counter()).update(values)


class Report(Struct):
    """Any number of outputs, and their totals."""

    outputs: list[OutputView] = field(default_factory=list)
    spread: Spread = field(default_factory=Spread)
    runs: list[OutputView] = field(default_factory=list)
    """Every run that is known, each once, oldest first, and without batches. All totals of money are over these."""

    def add(self, output: OutputView, spread: Spread) -> None:
        self.outputs.append(output)
        self.spread.add(spread)

    def add_runs(self, runs: list[OutputView]) -> None:
        self.runs = sorted([*self.runs, *runs], key=lambda run: run.started_at or 0)
        for spend in (spend for run in runs for spend in run.spend if spend.day and spend.usd):
            self.spread.usd_by_day_and_model.update({(spend.day, spend.model): spend.usd})

    def total(self, figure: str) -> float | None:
        """The sum of one figure over all outputs, or None if any of them lacks it."""
        return sum_or_unknown(getattr(output, figure) for output in self.outputs)

    def paid(self, figure: str = "spent_usd") -> float | None:
        """The same over all runs."""
        return sum_or_unknown(getattr(run, figure) for run in self.runs)

    @property
    def state(self) -> RunState:
        """The most urgent of the outputs' states."""
        return min((output.state for output in self.outputs), key=URGENCY.index, default="finished")

    @property
    def rows_by_status(self) -> dict[str, int]:
        return dict(_merged(output.rows_by_status for output in self.outputs))

    @property
    def errors(self) -> dict[str, int]:
        return dict(by_cause(each for output in self.outputs for each in output.errors.items()).most_common())

    @property
    def batches(self) -> list[BatchView]:
        return sorted((batch for output in self.outputs for batch in output.batches), key=lambda batch: batch.sent_at)


def sum_or_unknown(amounts: Iterable[float | None]) -> float | None:
    values = list(amounts)
    return None if None in values else round(sum(filter(None, values)), 12)


def _merged(tallies: Iterable[dict[str, int]]) -> Counter[str]:
    total: Counter[str] = Counter()
    for tally in tallies:
        total.update(tally)
    return total
