"""`max_failed_fraction`: whether so many rows have failed that the output must not be replaced."""

import math

from deuz_airflow.table.answers.records import Mask
from deuz_airflow.table.output.footer import Footer
from deuz_airflow.table.output.row_answers import RowAnswers
from deuz_airflow.table.state.index import ASKED, Index
from deuz_airflow.table.state.records import Origin
from deuz_airflow.table.summary import RunSummary


def allowed_failures(fraction: float, rows: int) -> int:
    return math.ceil(round(fraction * rows, 9))


def judged_rows(index: Index, answers: RowAnswers, pending: Mask | bool = False) -> Mask:
    """The output's rows whose answer is new, or will be once the `pending` leaders have theirs."""
    # A request that had failed in the published output too must not fail a quiet night.
    had_failed = answers.rows_published_as_failed()[index.leader]
    # Nor must a few old answers that stricter rules now refuse, so those count only against the whole table.
    answered = answers.rows_with_answers(Origin.SENT, Origin.UNUSED, Origin.LOCAL)
    is_new = (index.kind == ASKED) & (answered | pending)[index.leader]
    return index.by_output_row(is_new) & ~index.by_output_row(had_failed)


class Failures:
    """Counts rows, so a request that many rows share counts for each of them."""

    def __init__(self, index: Index, answers: RowAnswers) -> None:
        self._index, self._new = index, judged_rows(index, answers)
        self._failed = 0
        self._judged = int(self._new.sum())

    def add(self, failed: Mask, span: slice) -> None:
        """`failed` has an entry for each of the output's rows in that span of the plan's."""
        tree = self._index.tree
        self._failed += int(((tree.within(span).any(self._new[span]) if tree else self._new[span]) & failed).sum())

    def excess(self, fraction: float, summary: RunSummary, earlier: Footer | None) -> str | None:
        """How many rows failed, in words, if that is too many. The new rows are judged first, and then the table."""
        if self._failed > allowed_failures(fraction, self._judged):
            return f"{self._failed:,} of the {self._judged:,} rows sent"
        rows, failed_before = summary.failed + summary.succeeded, earlier.run_summary.failed if earlier else 0
        if summary.failed > failed_before + allowed_failures(fraction, rows) or (
            rows and not summary.succeeded and fraction < 1
        ):
            return f"{summary.failed:,} of the {rows:,} rows"
        return None


def withheld_message(excess: str, fraction: float, url: str, summary: RunSummary) -> str:
    commonest = "".join(f" The commonest error ({each.rows:,} rows): {each.message}" for each in summary.errors[:1])
    return (
        f"{excess} have no usable answer, which is above max_failed_fraction={fraction}, so {url} was not replaced. "
        f"All rows can be read as Parquet at {summary.output_path}. Mend the cause or raise the fraction, then clear "
        f"the task or run again; paid answers are kept.{commonest}"
    )
