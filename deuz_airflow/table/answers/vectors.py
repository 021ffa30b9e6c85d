"""Embeddings. As replies and stored answers they are float32 in base64, and in the output lists of a fixed size."""

from binascii import a2b_base64, b2a_base64
from collections import Counter
from collections.abc import Iterator
from copy import copy
from itertools import islice, pairwise
from typing import Self

import numpy as np
import pyarrow as pa

from deuz_airflow.table.answers.kind import AnswerKind, Converted
from deuz_airflow.table.answers.records import has_status
from deuz_airflow.table.chunks import only_where
from deuz_airflow.table.options import StoredOptions
from deuz_airflow.table.state.snapshot import Snapshot

_COLUMN = "embedding"
_WRONG_SIZE = "Some servers ignore `dimensions`. If the model behind this name has changed, set fresh=True."
_FLOAT = np.dtype("<f4")
_TOLERANCE = 1e-5
"""A vector this near to unit length is left alone, so that one which is reused stays the same to the bit."""
_SAMPLED = 20
_SIZE_UNKNOWN = (
    "No row has a vector, so the column's size is unknown and is written as 1. For outputs that are read together, "
    'give it as capabilities={"dimensions": ...}.'
)


class VectorAnswers(AnswerKind):
    _size: int | None = None

    def __init__(self) -> None:
        self._set_column(_COLUMN, None)

    def _set_column(self, name: str, size: int | None) -> None:
        self.vector_column, self._size, self.row_bytes = name, size, (size or 1) * _FLOAT.itemsize
        self.fields = [pa.field(name, pa.list_(pa.float32(), size or 1))]

    def for_plan(self, options: StoredOptions, snapshot: Snapshot | None = None) -> Self:
        kind = copy(self)
        kind._set_column(options.field_prefix + _COLUMN, options.dimensions or options.can.dimensions)
        return kind

    def fitted_to(self, texts: Iterator[str]) -> Self:
        kind = copy(self)
        kind._set_column(
            self.fields[0].name, self._size or _commonest_size(list(map(_decoded, islice(texts, _SAMPLED))))
        )
        return kind

    @property
    def warnings(self) -> list[str]:
        return [] if self._size else [_SIZE_UNKNOWN]

    def convert(self, records: pa.RecordBatch) -> Converted:
        finished = has_status(records, ["succeeded"])
        packed = list(map(_decoded, records["text"].cast(pa.binary()).to_pylist()))
        size = self._size or _commonest_size(packed) or 1
        sizes = np.fromiter(map(len, packed), np.int64, len(packed)) / _FLOAT.itemsize
        blank = bytes(size * _FLOAT.itemsize)
        data = bytearray().join([each if len(each) == len(blank) else blank for each in packed])
        vectors = np.frombuffer(data, _FLOAT).reshape(-1, size)

        lengths = np.sqrt(np.einsum("ij,ij->i", vectors, vectors))
        usable = finished & np.isfinite(lengths) & (lengths > 0)
        rough = usable & (abs(lengths - 1) > _TOLERANCE)
        np.divide(vectors, lengths[:, None], out=vectors, where=rough[:, None])
        misfits = {
            place: "it holds no vector with a direction."
            if sizes[place] in (0, size)
            else f"it has {sizes[place]:g} dimensions, not {size}. {_WRONG_SIZE}"
            for place in np.flatnonzero(finished & ~usable).tolist()
        }
        # A failed row has a list of nulls, since pyarrow 25 and earlier can't read a null in place of such a list.
        values = pa.array(vectors.ravel(), mask=None if usable.all() else np.repeat(~usable, size))
        column = pa.FixedSizeListArray.from_arrays(values, size)
        # One that was paid for and has no place in the column stays as text.
        return Converted(only_where(~usable, records["text"]), [column], misfits)


def _decoded(text: str | bytes | None) -> bytes:
    try:
        return a2b_base64(text or b"")
    except ValueError:
        return b""


def _commonest_size(packed: list[bytes]) -> int | None:
    sizes = Counter(filter(None, (len(each) // _FLOAT.itemsize for each in packed)))
    return max(sizes, key=sizes.__getitem__, default=None)


def vector_texts(column: pa.ChunkedArray) -> pa.Array:
    """An output's vectors as they are stored."""
    lists = column.combine_chunks().cast(pa.list_(pa.float32()))
    values = lists.values.to_numpy(zero_copy_only=False)
    texts = [
        b2a_base64(values[start:stop].data, newline=False) if start < stop and not np.isnan(values[start]) else None
        for start, stop in pairwise(lists.offsets.to_pylist())
    ]
    return pa.array(texts, pa.binary()).view(pa.string())
