"""Adds up an output's rows as they are written, for the summary, the footer and `max_failed_fraction`."""

from collections import Counter
from collections.abc import Iterator
from typing import get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from deuz_airflow.core.money import dollars, to_usd
from deuz_airflow.core.text import counted
from deuz_airflow.core.types.replies import Status
from deuz_airflow.table.answers.kind import AnswerKind
from deuz_airflow.table.answers.records import MAX_OUTPUT_TOKENS, Mask, has_status, is_billed, is_local, is_paid
from deuz_airflow.table.columns import TIME, TOKENS, value_counts
from deuz_airflow.table.distill_types import DistillSummary
from deuz_airflow.table.output.error_counts import ErrorCounts
from deuz_airflow.table.output.row_order import RowOrder
from deuz_airflow.table.output.withholding import Failures
from deuz_airflow.table.state.index import TOO_LARGE
from deuz_airflow.table.state.packing import Indices
from deuz_airflow.table.state.records import State
from deuz_airflow.table.state.snapshot import Snapshot
from deuz_airflow.table.summary import RunSummary
from deuz_airflow.table.terms.balance import too_few_for_a_batch

_BLANK_PROMPTS = "its prompt came out blank, as when an {% if %} is false or a function returns None"


class Figures:
    def __init__(self, state: State, snapshot: Snapshot, order: RowOrder, kind: AnswerKind) -> None:
        self._state, self._kind = state, kind
        self._index = snapshot.index
        self.failures = Failures(snapshot.index, order)
        self.succeeded = np.zeros(len(snapshot.index), bool)
        """By the model, for the receipt."""
        self.answers = 0
        promised = [file.agreement for file in order.leaders if file.agreement]
        self.local_agreement = min(promised, default=None)
        self.truncated_at: list[int] = []
        self.misfits = bytearray()
        self._statuses: Counter[str] = Counter(dict.fromkeys(get_args(Status), 0))
        self._errors = ErrorCounts(snapshot, kind)
        self._sums: Counter[str] = Counter()

    def add_rows(self, requests: pa.RecordBatch, statuses: pa.Array, span: slice, deciding: Indices | None) -> None:
        """`statuses` are those of the output's rows. Where these are groups, each has a `deciding` request."""
        self._statuses.update(value_counts(statuses))
        self.failures.add(pc.not_equal(statuses, "succeeded").to_numpy(zero_copy_only=False), span)
        numbers, errors = np.arange(span.start, span.stop, dtype=np.int32), requests.select(["error", "text"])
        self._errors.add(*((errors, numbers) if deciding is None else (errors.take(deciding), numbers[deciding])))

    def add_requests(self, rows: pa.RecordBatch, span: slice, finished: Mask) -> None:
        """`finished` marks those whose answer the model finished, whatever the schema made of it."""
        local = is_local(rows)
        self.succeeded[span] = has_status(rows, ["succeeded"]) & ~local
        self.answers += pc.greater(rows["output_tokens"], 0).true_count
        self.truncated_at += rows[MAX_OUTPUT_TOKENS].filter(has_status(rows, ["truncated"])).to_pylist()
        self.misfits += finished[has_status(rows, ["invalid"])].data
        # Tasks of one DAG run share its id, so the id alone does not tell this run's answers from another task's.
        run = self._state.run
        since = pc.greater_equal(rows["answered_at"], pa.scalar(int(run.started_at * 1e6), TIME))
        ours = pc.and_not(pc.and_(pc.equal(rows["run_id"], run.claim.run_id), since), rows["reused"])
        sent = ours.fill_null(False).to_numpy(zero_copy_only=False)
        sent, reused = sent & ~local, is_paid(rows) & ~sent
        self._sums.update(local=int(local.sum()))
        self._sums.update({name: pc.sum(rows[name]).as_py() or 0 for name in [*TOKENS, "cost_usd"]})
        self._sums.update(unpriced=rows["cost_usd"].filter(is_billed(rows)).null_count)
        self._sums.update(saved=pc.sum(rows["worth_usd"].filter(reused)).as_py() or 0)
        if self._index.tree:
            tree = self._index.tree.within(span)
            sent, reused = tree.any(sent), tree.any(reused) & ~tree.any(sent)
        self._sums.update(sent=int(sent.sum()), reused=int(reused.sum()))

    def summary(self, url: str) -> RunSummary:
        """The figures, once every row has been through."""
        state, bill, sums = self._state, self._state.bill, self._sums
        ids = [batch.batch_id for batch in state.accepted if batch.batch_id]
        return RunSummary(
            output_path=url,
            run_id=state.run.claim.run_id,
            model=state.options.model,
            rows=state.run.plan.output_rows,
            rows_by_status=self._statuses,
            rows_sent=sums["sent"],
            rows_reused=sums["reused"],
            **{name: sums[name] for name in TOKENS},
            cost_usd=None if sums["unpriced"] else round(sums["cost_usd"], 12),
            spent_usd=bill.usd,
            unknown_usd=to_usd(bill.unknown_pico),
            budget_usd=state.options.budget_usd,
            saved_by_batching_usd=bill.saved_usd,
            saved_by_caching_usd=bill.cache_saved_usd,
            saved_by_reuse_usd=round(sums["saved"], 12),
            batch_count=len(ids),
            batch_ids=ids[:20],
            warnings=[*state.run.plan.warnings, *state.run.notes, *self._kind.warnings, *self._warnings()],
            distill=self._distill_summary(),
            errors=self._errors.commonest(),
        )

    def _distill_summary(self) -> DistillSummary | None:
        if (wish := self._state.options.distill) is None:
            return None
        distilled = self._state.run.distilled
        figures = (distilled and distilled.summary) or {"agreement": wish.agreement}
        return DistillSummary.model_validate(figures | {"rows_local_in_output": self._sums["local"]})

    def _warnings(self) -> Iterator[str]:
        if unpriced := self._sums["unpriced"]:
            yield (
                f"{unpriced:,} answers have no known cost. If the model has no bundled rate, give one in `prices`. "
                "Otherwise the host reported no tokens."
            )
        if stray := self._state.bill.stray_pico:
            yield f"{dollars(to_usd(stray))} of the spend is for result lines that belong to no row."
        options, run = self._state.options, self._state.run
        direct = sum(sum(batch.statuses.values()) for batch in self._state.accepted if batch.tier != options.tier)
        if direct and not run.fell_back and options.can.least_batch_requests > 1:
            yield f"{counted(direct, 'request was', 'requests were')} sent {too_few_for_a_batch(options)}."
        if too_large := int((self._index.kind == TOO_LARGE).sum()):
            yield f"{counted(too_large, 'row was', 'rows were')} too large for the provider to be sent."
        if 0 < self._statuses["skipped"] == len(self._index):
            filled = self._state.run.plan.filled_cells
            are_empty = filled and not any(filled.values())
            cause = "the cells that the prompt uses are all empty" if are_empty else _BLANK_PROMPTS
            yield f"Every row was skipped, because {cause}."
