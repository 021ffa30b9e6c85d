"""Kernel ridge regression on the labels.

It fits in one solve, follows small clusters that a linear model blurs, and gives each training row's score as if that
row had been left out. From those it learns how often a lead of a given size is wrong.
"""

from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse
from sklearn.linear_model import LogisticRegression

from deuz_airflow.table.distill.features import Matrix

_RIDGE = 0.1
_COMMON_FEATURES = 1024


class Guesses(NamedTuple):
    answer: np.ndarray
    doubt: np.ndarray
    """The chance that the model would answer otherwise."""
    scores: np.ndarray
    """Near 1 for each label that a row has, and near 0 for the others."""


class Classifier:
    """`labels` says which labels each possible answer has, one for each field. `given` is each example's answer."""

    def __init__(self, examples: Matrix, given: np.ndarray, labels: np.ndarray) -> None:
        self._labels, self._cosines = labels, _Cosines(examples)
        kernel = self._kernel(examples)
        kernel[np.diag_indices(len(given))] += _RIDGE
        inverse = linalg.inv(kernel, overwrite_a=True, check_finite=False)
        self._weights = inverse @ labels[given]
        self.left_out_scores = labels[given] - self._weights / inverse.diagonal()[:, None]

        answer, lead = self._best(self.left_out_scores)
        # Two made-up rows, so that there is something to fit even if every example is right, or none.
        leads, wrong = np.append(lead, [0, 1]), np.append(answer != given, [True, False])
        self._calibration = LogisticRegression(C=100).fit(leads[:, None], wrong)

    def guess(self, rows: Matrix) -> Guesses:
        scores = self._kernel(rows) @ self._weights
        answer, lead = self._best(scores)
        doubt = self._calibration.predict_proba(lead[:, None].astype(float))[:, 1]
        return Guesses(answer, np.where(has_features(rows), doubt, 1), scores)

    def _kernel(self, rows: Matrix) -> np.ndarray:
        kernel = self._cosines.to(rows)
        kernel -= 1
        return np.asarray(np.exp(kernel, out=kernel))

    def _best(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Only answers that the model has given, so that fields which exclude each other still do."""
        totals = scores @ self._labels.T
        second, first = np.partition(totals, -2, axis=1)[:, -2:].T
        return totals.argmax(axis=1), first - second


def has_features(rows: Matrix) -> np.ndarray:
    return np.asarray(abs(rows).sum(axis=1)).ravel() > 0


class _Cosines:
    """A sparse product spends nearly all its time on the few features that most rows have, so those go as dense."""

    def __init__(self, examples: Matrix) -> None:
        self._common, self._dense, self._sparse = None, examples, None
        if sparse.issparse(examples):
            counts = np.bincount(examples.indices, minlength=examples.shape[1])
            self._common = np.sort(np.argsort(counts, kind="stable")[-_COMMON_FEATURES:])
            self._dense, rest = examples[:, self._common].toarray(), examples.copy()
            rest.data[np.isin(rest.indices, self._common)] = 0
            rest.eliminate_zeros()
            self._sparse = rest.T.tocsr()

    def to(self, rows: Matrix) -> np.ndarray:
        if self._common is None:
            return np.asarray(rows @ self._dense.T)
        cosines: np.ndarray = rows[:, self._common].toarray() @ self._dense.T
        cosines += (rows @ self._sparse).toarray()
        return cosines
