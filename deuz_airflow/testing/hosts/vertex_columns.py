"""Vertex loads Gemini's input as BigQuery columns, so a request that is valid by itself can fail a whole job."""

import re
from typing import Any

import msgspec

from ..wire import Rejection, decode_fields

_DEEPEST = 15
_LABEL_NAME = re.compile(r"[a-z][a-z0-9_-]{0,62}")
_LABEL_VALUE = re.compile(r"[a-z0-9_-]{0,63}")
_decode_labels = msgspec.json.Decoder(dict[str, str]).decode

_Record = dict[str, tuple[str, "_Record"]]
"""Each column's spelling and inner columns, by its name in lower case."""


class Columns:
    """The columns of one job's requests."""

    def __init__(self) -> None:
        self._request: _Record = {}
        self._last: dict[str, msgspec.Raw] = {}

    def load(self, request: msgspec.Raw) -> dict[str, str]:
        """Gives the request's labels."""
        fields = decode_fields(request)
        # Most of a request, such as its schema, repeats the row before.
        new = {name: msgspec.json.decode(value) for name, value in fields.items() if self._last.get(name) != value}
        if new or not fields:
            _add(self._request, "request", new, 1)
        self._last = fields
        return labels_in(fields)


def labels_in(fields: dict[str, msgspec.Raw]) -> dict[str, str]:
    labels = _decode_labels(fields.get("labels", b"{}"))
    for name, value in labels.items():
        if not (_LABEL_NAME.fullmatch(name) and _LABEL_VALUE.fullmatch(value)):
            raise Rejection(400, f"The label '{name}' may hold only 63 lower-case letters, digits, '_' and '-'.")
    return labels


def _add(record: _Record, column: str, value: Any, depth: int) -> None:
    if isinstance(value, list):
        for item in value:
            _add(record, column, item, depth)
    elif isinstance(value, dict):
        if not value:
            raise Rejection(400, f"Unsupported empty struct type for field '{column}'.")
        if depth > _DEEPEST:
            raise Rejection(400, f"The field '{column}' is nested more than {_DEEPEST} levels deep.")
        for name, item in value.items():
            if "$" in name:
                raise Rejection(400, f"Invalid field name '{name}'.")
            spelling, inner = record.setdefault(name.lower(), (name, {}))
            if spelling != name:
                raise Rejection(400, f"Duplicate field names '{spelling}' and '{name}', which differ only by case.")
            _add(inner, name, item, depth + 1)
