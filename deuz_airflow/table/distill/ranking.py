"""Trains on what the model has said, and ranks other rows from the safest to answer locally to the least safe."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from deuz_airflow.table.distill.answers import NONE, ModelAnswers
from deuz_airflow.table.distill.classifier import Classifier, has_features
from deuz_airflow.table.distill.features import Vectors, Words
from deuz_airflow.table.distill.rare_labels import RareLabels
from deuz_airflow.table.distill_types import Distill
from deuz_airflow.table.state.backlog import spread
from deuz_airflow.table.state.packing import Indices
from deuz_airflow.table.state.snapshot import Snapshot

MOST_EXAMPLES = 5000
"""Memory grows with the square of this."""
_MOST_DOUBT = 0.5
_SAMPLED = 2000


@dataclass(frozen=True)
class Ranking:
    """Each array has an entry for each row, the safest first. Only the first `eligible` may be answered locally."""

    rows: Indices
    answer: np.ndarray
    risk: np.ndarray
    """The wrong rows to expect, counting each as often as it occurs."""
    eligible: int

    @classmethod
    def of(
        cls, rows: Indices, weights: np.ndarray, answers: ModelAnswers, snapshot: Snapshot, wish: Distill
    ) -> Self | None:
        """None while there are not two answers to tell apart. What the model has said of `rows` is not looked at."""
        known = np.setdiff1d(np.flatnonzero(answers.given != NONE), rows).astype(np.int32)
        features = (Vectors if wish.features else Words)(snapshot, np.union1d(rows, known))
        if not len(chosen := _evenly(known, answers.given[known])):
            return None
        usable = has_features(examples := features.whole(chosen))
        possible, given = np.unique(answers.given[chosen][usable], return_inverse=True)
        if len(possible) < 2:
            return None
        names, labels = answers.labels()
        classifier = Classifier(examples[usable], given, labels := labels[possible])

        sampled = np.concatenate([classifier.guess(each).answer for each in features.pieces(spread(rows, _SAMPLED))])
        shares = (labels[sampled].mean(axis=0) * len(rows) + labels[given].sum(axis=0)) / (len(rows) + len(given))
        rare = RareLabels([name for name, _ in names], shares, labels[given], classifier.left_out_scores, wish)
        answer, doubt, start = np.empty(len(rows), np.int32), np.empty(len(rows)), 0
        for guesses in map(classifier.guess, features.pieces(rows)):
            span = slice(start, start := start + len(guesses.answer))
            answer[span], doubt[span] = guesses.answer, guesses.doubt
            rare.note(span.start, guesses.scores, labels[guesses.answer])

        barred = doubt > _MOST_DOUBT
        barred[rare.sought(len(rows) + len(given))] = True
        risk = doubt * weights[rows]
        order = np.lexsort((risk, barred))
        return cls(rows[order], possible[answer[order]], risk[order], int((~barred).sum()))


def _evenly(rows: Indices, given: np.ndarray) -> Indices:
    """At most `MOST_EXAMPLES`, for which the commonest answers give up theirs."""
    counts = np.bincount(given)
    most = max(
        (cap for cap in range(1, MOST_EXAMPLES + 1) if np.minimum(counts, cap).sum() <= MOST_EXAMPLES), default=1
    )
    chosen = [spread(rows[given == number], most) for number in np.flatnonzero(counts)[:MOST_EXAMPLES]]
    return np.sort(np.concatenate([np.empty(0, np.int32), *chosen]))
