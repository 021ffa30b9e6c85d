"""The rounds of a run with `distill`, and the local answers that end them."""

import logging
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from deuz_airflow.core.clock import Clock
from deuz_airflow.table.answers.kind import AnswerKind
from deuz_airflow.table.answers.records import MAX_OUTPUT_TOKENS, make_records, write_answers
from deuz_airflow.table.columns import TOKENS
from deuz_airflow.table.distill_types import LOCAL, Distill
from deuz_airflow.table.plan.canary import judged_by
from deuz_airflow.table.plan.local_answers import distilling_key
from deuz_airflow.table.plan.rounds import Rounds, sending
from deuz_airflow.table.state.backlog import Backlog
from deuz_airflow.table.state.index import ASKED
from deuz_airflow.table.state.packing import Indices, pack, unpack
from deuz_airflow.table.state.records import Distilled, Origin, State
from deuz_airflow.table.state.snapshot import Snapshot

log = logging.getLogger(__name__)

_WRITTEN_TOGETHER = 20_000


class Distilling(Rounds):
    """`plain` has the rounds of a run without `distill`, and of one that is too small for it."""

    def __init__(self, plain: Rounds, clock: Clock) -> None:
        self._plain, self._clock = plain, clock

    def next(self, state: State, snapshot: Snapshot, kind: AnswerKind, backlog: Backlog) -> State:
        if (wish := state.options.distill) is None:
            return self._plain.next(state, snapshot, kind, backlog)
        index, waiting = snapshot.index, unpack(state.run.waiting)
        weights = np.bincount(index.leader[index.kind == ASKED], minlength=len(index))
        if (progress := state.run.distilled) is None:
            progress = Distilled(distilling_key(state), int(weights[waiting].sum()))
            state = state.with_run(replace(state.run, distilled=progress))
        if progress.summary:
            return self._plain.next(state, snapshot, kind, backlog)
        # After a clear, the rows that were under way are waiting again.
        under_way = [unpack(progress.sent), *(unpack(batch.rows) for batch in state.batches.values())]
        if len(resumed := np.intersect1d(waiting, np.concatenate(under_way))):
            return sending(state, resumed)
        if backlog:
            return state
        if progress.is_random and (judged := judged_by(unpack(progress.sent), state, snapshot, kind, backlog)):
            return judged
        return self._step(state, snapshot, kind, weights, wish, progress)

    def _step(
        self,
        state: State,
        snapshot: Snapshot,
        kind: AnswerKind,
        weights: np.ndarray,
        wish: Distill,
        progress: Distilled,
    ) -> State:
        # scikit-learn is an extra, and slow to import.
        from deuz_airflow.table.distill.answers import ModelAnswers
        from deuz_airflow.table.distill.steps import Steps

        answers, waiting = ModelAnswers(state, snapshot, kind), unpack(state.run.waiting)
        # A row that the model has failed on goes back to it.
        step = Steps(progress, waiting[~answers.tried[waiting]], weights, answers, snapshot, wish).next()
        run = replace(state.run, distilled=step.progress)
        if step.send is not None:
            purpose = "check the classifier" if step.progress.checked else "learn from"
            log.info("Round %s sends %s rows to %s.", step.progress.rounds, f"{len(set(step.send)):,}", purpose)
            return sending(state.with_run(run), step.send)
        if step.why_none:
            run = replace(
                run,
                notes=[
                    *run.notes,
                    f"`distill` sent every row that needed an answer to the model, because {step.why_none}.",
                ],
            )
        records = self._records(state, snapshot, step.local, step.local_answers, answers.texts)
        if file := write_answers(snapshot.folder, Origin.LOCAL, records, self._clock.now()):
            state = replace(state, answers=[*state.answers, replace(file, agreement=wish.agreement)])
            run = replace(run, distilled=replace(step.progress, file=file.name))
        state = state.with_run(replace(run, waiting=pack(rest := np.setdiff1d(waiting, step.local))))
        return sending(state, rest) if progress.rounds else self._plain.next(state, snapshot, kind, Backlog(state.run))

    def _records(
        self, state: State, snapshot: Snapshot, rows: Indices, answers: np.ndarray, texts: pa.Array
    ) -> Iterator[pa.RecordBatch]:
        common = dict.fromkeys([*TOKENS, "cost_usd", "worth_usd", "attempts", MAX_OUTPUT_TOKENS], 0) | {
            "status": "succeeded",
            "model": state.options.model,
            "tier": LOCAL,
            "run_id": state.run.claim.run_id,
            "answered_at": int(self._clock.now() * 1e6),
            "reused": False,
        }
        for start in range(0, len(rows), _WRITTEN_TOGETHER):
            some = slice(start, start + _WRITTEN_TOGETHER)
            own = {"key": snapshot.index.key.take(rows[some]), "text": texts.take(answers[some])}
            yield make_records(len(rows[some]), common | own)
