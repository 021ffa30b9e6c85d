"""A label that few rows have could be missed altogether within the overall promise.

So a row goes to the model if it scores as high for a rare label as nearly all do that are known to have it.
"""

from collections import Counter

import numpy as np

from deuz_airflow.table.distill_types import Distill

_RARE = 1 / 4
"""Of an even share among its field's labels."""
_MOST_SOUGHT = 10
"""Rows that are sent in search of a rare label, for each that seems to have it."""


class RareLabels:
    """`fields` and `shares` have an entry for each label, and the two matrices a row for each example as well."""

    def __init__(
        self, fields: list[str], shares: np.ndarray, examples: np.ndarray, left_out_scores: np.ndarray, wish: Distill
    ) -> None:
        known = np.flatnonzero(examples.any(axis=0)).tolist()
        in_field = Counter(fields[label] for label in known)
        self._shares = shares
        self._least = {
            label: np.quantile(left_out_scores[examples[:, label] > 0, label], (1 - wish.agreement) / 2, method="lower")
            for label in known
            if shares[label] < _RARE / in_field[fields[label]]
        }
        self._found: dict[int, list[tuple[np.ndarray, np.ndarray]]] = {label: [] for label in self._least}

    def note(self, first: int, scores: np.ndarray, guessed: np.ndarray) -> None:
        """For the rows from the place `first` on."""
        for label, least in self._least.items():
            places = np.flatnonzero((scores[:, label] >= least) & (guessed[:, label] == 0))
            self._found[label].append(((first + places).astype(np.int32), scores[places, label]))

    def sought(self, rows: int) -> np.ndarray:
        sought = [np.empty(0, np.int32)]
        for label, found in self._found.items():
            places, scores = map(np.concatenate, zip(*found, strict=True))
            sought.append(places[np.argsort(-scores, kind="stable")[: int(_MOST_SOUGHT * self._shares[label] * rows)]])
        return np.concatenate(sought)
