"""The canary: a job that has never succeeded sends a few rows first, and the rest only if those don't clearly fail."""

import logging
import math
from collections.abc import Callable

import numpy as np
from msgspec.structs import replace

from deuz_airflow.core.money import to_pico
from deuz_airflow.table.answers.kind import AnswerKind
from deuz_airflow.table.options import StoredOptions
from deuz_airflow.table.output.standing import Standing
from deuz_airflow.table.plan.rounds import Rounds, sending
from deuz_airflow.table.state.backlog import Backlog, spread
from deuz_airflow.table.state.experience import Experience
from deuz_airflow.table.state.index import ASKED, Index
from deuz_airflow.table.state.packing import Indices, unpack
from deuz_airflow.table.state.records import State
from deuz_airflow.table.state.snapshot import Snapshot
from deuz_airflow.table.terms.forecast import Forecast

log = logging.getLogger(__name__)

_ROWS = 100
_WORTH_USD = 1
_WORTH_TOKENS = 1_000_000
"""For a model with no known price."""
_ENOUGH_TO_PASS = 20
"""Where a budget or a queue lets only some of the rows through at a time, it is not worth a wave to hear from all."""
_FALSE_ALARM = 1e-4


def canary_size(options: StoredOptions, earlier: Experience | None, forecast: Forecast) -> int:
    """How many rows go first, or 0."""
    if not options.canary or options.max_failed_fraction == 1 or forecast.rows <= _rows(options):
        return 0
    if earlier and _proves(earlier, forecast.writer.max_output_tokens, options.max_failed_fraction):
        return 0
    if (pico := forecast.pico) is None:
        is_dear = forecast.rows * (forecast.input_tokens + forecast.output_tokens) > _WORTH_TOKENS
    else:
        is_dear = pico > to_pico(_WORTH_USD)
    return _rows(options) if is_dear or options.canary != "auto" else 0


def _proves(earlier: Experience, max_output_tokens: int, fraction: float) -> bool:
    """Not if that success needed more tokens, or more tolerance, than the job has today."""
    fits = earlier.output_tokens <= earlier.answers * max_output_tokens
    return fits and not _is_clearly_above(earlier.failed, earlier.rows, fraction)


def _rows(options: StoredOptions) -> int:
    return _ROWS if options.canary == "auto" else options.canary


class Canary(Rounds):
    def __init__(self, forecast: Callable[[State, Snapshot, Indices], Forecast]) -> None:
        self._forecast = forecast

    def next(self, state: State, snapshot: Snapshot, kind: AnswerKind, backlog: Backlog) -> State:
        run, options, waiting = state.run, state.options, unpack(state.run.waiting)
        if not (run.todo or canary_size(options, run.experience, self._forecast(state, snapshot, waiting))):
            return sending(state, waiting)
        sample = _sample(snapshot.index, _rows(options))
        standing = Standing(state, snapshot, kind, backlog, sample)
        if stopped := _stopped(state, standing, sample):
            return stopped
        tried, failing = (int(mask[sample].sum()) for mask in (standing.tried, standing.failing))
        share = standing.allowed / max(standing.judged, 1)
        enough = min(len(sample), _ENOUGH_TO_PASS) if options.canary == "auto" else len(sample)
        if tried >= enough and not _is_clearly_above(failing, tried, share):
            is_trying_the_cache = backlog.total > len(sample) and not backlog.all_tried
            return state if is_trying_the_cache else sending(state, _the_rest(state, backlog))
        if backlog:
            return state
        if run.todo or not len(first := np.intersect1d(snapshot.index.leader[sample], waiting)):
            return sending(state, waiting)
        log.info("This job has not succeeded before, so %s rows go first, to see whether it works.", len(first))
        return sending(state, first)


def judged_by(sample: Indices, state: State, snapshot: Snapshot, kind: AnswerKind, backlog: Backlog) -> State | None:
    """For a first round that was chosen elsewhere, and serves as the canary. None unless the run has to stop."""
    if not state.options.canary or state.options.max_failed_fraction == 1:
        return None
    return _stopped(state, Standing(state, snapshot, kind, backlog, sample), sample)


def _stopped(state: State, standing: Standing, sample: Indices) -> State | None:
    tried, succeeded, failing, failed = (
        int(mask[sample].sum()) for mask in (standing.tried, standing.succeeded, standing.failing, standing.failed)
    )
    is_hopeless = not succeeded and (failed == len(sample) or _is_paying_in_vain(state, len(sample)))
    if not (is_hopeless or _is_clearly_above(failed, len(sample), standing.allowed / max(standing.judged, 1))):
        return None
    message = (
        f"Of {len(sample):,} rows that were chosen from all over the table to go first, {tried:,} were tried "
        f"and {failing:,} have no usable answer. That is clearly above max_failed_fraction="
        f"{state.options.max_failed_fraction}, so the other rows were not sent. Mend the cause, then clear the task "
        "that submits, or run again; paid answers are kept. To read some answers, run with limit=20 and "
        f"max_failed_fraction=1. To send all rows regardless, set canary=False.{standing.cause()}"
    )
    return state.with_run(replace(state.run, stopped=message))


def _the_rest(state: State, backlog: Backlog) -> Indices:
    """Unless the prompt cache seems to lose. Giving it up wrongly costs many times the bill, so it gets a real try."""
    waiting, is_first_doubt = unpack(state.run.waiting), 0 < backlog.total <= _rows(state.options)
    if (
        is_first_doubt
        and state.options.prompt_caching == "auto"
        and (more := state.lessons.lookups_in_doubt(backlog.planned))
    ):
        return spread(waiting, more + _rows(state.options))
    return waiting


def _sample(index: Index, size: int) -> Indices:
    """It does not depend on what is answered, so a rerun of a job that failed reads the same answers for nothing."""
    asked = index.by_output_row((index.kind == ASKED) & (index.definition == 0))
    return spread(np.flatnonzero(asked).astype(np.int32), size)


def _is_clearly_above(failed: int, rows: int, share: float) -> bool:
    """Whether a table that fails at `share` would hardly ever give such a sample, by the Chernoff bound."""
    if failed <= share * rows:
        return False
    if not share:
        return True
    outcomes = ((failed, share), (rows - failed, 1 - share))
    return sum(count * math.log(count / rows / chance) for count, chance in outcomes if count) > -math.log(_FALSE_ALARM)


def _is_paying_in_vain(state: State, rows: int) -> bool:
    """Failures that are sent again take `max_attempts` to count as final, and each attempt may be billed."""
    billed = [
        batch for batch in state.batches.values() if batch.rows and (batch.bill.tokens or batch.bill.unknown_tokens)
    ]
    return sum(sum(batch.statuses.values()) for batch in billed) >= max(1.5 * rows, _ENOUGH_TO_PASS)
