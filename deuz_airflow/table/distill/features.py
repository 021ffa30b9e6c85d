"""Rows as vectors of unit length, from their words or from a column. A row that has neither gets zeros."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse
from sklearn.feature_extraction.text import CountVectorizer, HashingVectorizer, TfidfTransformer
from sklearn.preprocessing import normalize

from deuz_airflow.table.state.backlog import spread
from deuz_airflow.table.state.contents import FEATURES, contents_in
from deuz_airflow.table.state.packing import Indices
from deuz_airflow.table.state.snapshot import Snapshot

Matrix = Any
"""A row for each of the table's. Dense for vectors, and sparse for words."""

_PIECE_ROWS = 2048
_FITTED_ROWS = 4000
_MOST_CHARACTERS = 2000
_HASHED = {"n_features": 1 << 18, "alternate_sign": False, "norm": None, "dtype": np.float32}


class Features(ABC):
    """What is usual in the table is learned from some of `rows`, whose answers play no part."""

    def __init__(self, snapshot: Snapshot, rows: Indices) -> None:
        self._snapshot = snapshot
        self._fit(pa.Table.from_batches(self._requests(spread(rows, _FITTED_ROWS))).combine_chunks())

    def pieces(self, rows: Indices) -> Iterator[Matrix]:
        """For rows that are in order."""
        return map(self._matrix, self._requests(rows))

    def whole(self, rows: Indices) -> Matrix:
        pieces = list(self.pieces(rows))
        return sparse.vstack(pieces, "csr") if sparse.issparse(pieces[0]) else np.vstack(pieces)

    def _requests(self, rows: Indices) -> Iterator[pa.RecordBatch]:
        for chunk, places in self._snapshot.chunks_with(rows):
            yield from (chunk.take(places[start : start + _PIECE_ROWS]) for start in range(0, len(places), _PIECE_ROWS))

    @abstractmethod
    def _fit(self, requests: pa.Table) -> None: ...

    @abstractmethod
    def _matrix(self, requests: pa.RecordBatch) -> Matrix: ...


class Vectors(Features):
    def _fit(self, requests: pa.Table) -> None:
        sizes = pc.mode(pc.list_value_length(requests[FEATURES.name])).to_pylist()
        self._size, self._mean = max(1, sizes[0]["mode"] if sizes else 1), 0
        self._mean = np.vstack(list(map(self._matrix, requests.to_batches()))).mean(axis=0)

    def _matrix(self, requests: pa.RecordBatch) -> Matrix:
        lists, vectors = requests[FEATURES.name], np.zeros((len(requests), self._size), np.float32)
        fits = pc.equal(pc.list_value_length(lists), self._size).fill_null(False).to_numpy(zero_copy_only=False)
        vectors[fits] = lists.filter(fits).flatten().to_numpy(zero_copy_only=False).reshape(-1, self._size)
        vectors[~np.isfinite(vectors).all(axis=1)] = 0
        # What all rows have in common tells none apart.
        return normalize(normalize(vectors) - self._mean) * vectors.any(axis=1, keepdims=True)


class Words(Features):
    """Words, pairs of words, and pieces of words, which get past typos and serve scripts without spaces."""

    def _fit(self, requests: pa.Table) -> None:
        counts = zip(*map(self._counts, requests.to_batches()), strict=True)
        self._weights = [TfidfTransformer(sublinear_tf=True).fit(sparse.vstack(each)) for each in counts]

    def _matrix(self, requests: pa.RecordBatch) -> Matrix:
        parts = [each.transform(counts) for each, counts in zip(self._weights, self._counts(requests), strict=True)]
        return normalize(sparse.hstack(parts, "csr", np.float32))

    def _counts(self, requests: pa.RecordBatch) -> list[Matrix]:
        shared = len(self._snapshot.index.shared.start)
        prompts = (
            each if isinstance(each, str) else " ".join(turn.text for turn in each) for each in contents_in(requests)
        )
        own = requests["instructions"].fill_null("").to_pylist()
        texts = [f"{_ends(prompt[shared:])} {_ends(more)}".lower() for prompt, more in zip(prompts, own, strict=True)]
        # Each distinct word is cut into pieces once, which is ten times as fast as cutting every text.
        words = CountVectorizer(analyzer=lambda text: text.split() or [""], dtype=np.float32)
        by_word = words.fit_transform(texts)
        pieces = HashingVectorizer(analyzer="char_wb", ngram_range=(2, 5), **_HASHED).transform(
            sorted(words.vocabulary_)
        )
        return [HashingVectorizer(ngram_range=(1, 2), **_HASHED).transform(texts), by_word @ pieces]


def _ends(text: str) -> str:
    half = _MOST_CHARACTERS // 2
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:half]} {text[-half:]}"
