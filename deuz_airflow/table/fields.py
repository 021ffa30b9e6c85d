"""The output schema's fields as Arrow columns, whose types are fixed before anything is sent."""

import json
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Context, Decimal, DecimalException, Inexact, InvalidOperation
from enum import Enum
from functools import partial
from operator import attrgetter, methodcaller
from typing import Any

import pyarrow as pa
from pydantic import RootModel, TypeAdapter
from pydantic_core import to_jsonable_python

from deuz_airflow.core.schemas.output import USER_FAILURES, Misfit, OutputSchema, reason_for
from deuz_airflow.core.schemas.shapes import Shape

_ANSWERS_HELD = 200
_DECIMAL_DIGITS = 38
"""The most that pandas, Polars and DuckDB all read as a decimal."""
_DEFAULT_DECIMAL_PLACES = 18


@dataclass(frozen=True)
class _Column:
    """An Arrow type, and the function that makes a value fit it or raises."""

    type: pa.DataType
    fit: Callable[[Any], Any]
    native: type | None = None
    """Values of just this Python type can go to Arrow without `fit`."""

    def cell(self, value: Any) -> Any:
        if type(value) is not self.native:
            value = _bare(value)
        return None if value is None else self.fit(value)


class FieldColumns:
    """Validates replies and turns them into one column for each field."""

    def __init__(self, schema: OutputSchema) -> None:
        self._schema = schema
        outline = schema.parsed_outline
        shapes = outline.as_object.fields
        self._columns = {name: _column_for(shape) for name, shape in shapes.items()}
        self._wrapped = outline.wrapped
        self._has_attributes = schema.model is not None and not issubclass(schema.model, RootModel)
        self.arrow_fields = [pa.field(name, column.type) for name, column in self._columns.items()]
        self.enum_fields = [name for name, shape in shapes.items() if shape.enum]

    def convert(self, texts: list[str | None]) -> tuple[list[pa.Array], dict[int, str]]:
        """The columns, and by index the reason why a reply doesn't fit. Such a row is null in every column."""
        # Parsed answers that outlive a few young collections make Python's collector walk the whole heap.
        starts = range(0, len(texts) or 1, _ANSWERS_HELD)
        pieces = [self._convert(texts[start : start + _ANSWERS_HELD]) for start in starts]
        columns = zip(*(arrays for arrays, _ in pieces), strict=True)
        misfits = {
            start + index: why for start, (_, found) in zip(starts, pieces, strict=True) for index, why in found.items()
        }
        return [pa.concat_arrays(arrays) for arrays in columns], misfits

    def _convert(self, texts: list[str | None]) -> tuple[list[pa.Array], dict[int, str]]:
        misfits: dict[int, str] = {}
        answers: list[Any] = [None] * len(texts)
        parse = self._schema.parse
        for index, text in enumerate(texts):
            if text is not None:
                try:
                    answers[index] = parse(text)
                except Misfit as misfit:
                    misfits[index] = str(misfit)
        unparsed = len(misfits)
        arrays = [self._array(name, answers, misfits) for name in self._columns]
        if len(misfits) > unparsed:
            kept = pa.array([None if index in misfits else index for index in range(len(texts))], pa.int64())
            arrays = [array.take(kept) for array in arrays]
        return arrays, misfits

    def _array(self, name: str, answers: list[Any], misfits: dict[int, str]) -> pa.Array:
        column, read = self._columns[name], self._reader(name)
        if column.native is not None and (array := _native_array(column, read, answers)) is not None:
            return array
        cells: list[Any] = [None] * len(answers)
        for index, answer in enumerate(answers):
            if answer is not None:
                try:
                    cells[index] = column.cell(read(answer))
                except USER_FAILURES as error:
                    misfits.setdefault(index, f"{name}: {reason_for(error)}")
        return pa.array(cells, column.type)

    def _reader(self, name: str) -> Callable[[Any], Any]:
        if self._wrapped:
            return lambda answer: answer
        if self._has_attributes:
            return attrgetter(name)
        return methodcaller("get", name) if self._schema.model is None else lambda answer: _part(answer.root, name)


def _native_array(column: _Column, read: Callable[[Any], Any], answers: list[Any]) -> pa.Array | None:
    """The whole column in one go, or None if some value needs a closer look."""
    try:
        values = [None if answer is None else read(answer) for answer in answers]
        kinds = set(map(type, values)) - {type(None)}
        if kinds and all(issubclass(kind, Enum) for kind in kinds):
            values = [None if member is None else member._value_ for member in values]
            kinds = set(map(type, values)) - {type(None)}
        if not kinds <= {column.native}:
            return None
        if column.native is float and not math.isfinite(sum(filter(None, values))):
            return None
        return pa.array(values, column.type)
    except USER_FAILURES:
        return None


def _column_for(shape: Shape) -> _Column:
    match shape.kind:
        case "string":
            return _FORMATS.get(shape.format, _Column(pa.string(), _formatted, str)) if shape.format else _TEXT
        case "number" if shape.format == "decimal":
            return _decimal_column(shape)
        case "integer" | "number" | "boolean":
            return _SCALARS[shape.kind]
        case "array" if (item := _column_for(shape.members[0])) is not _JSON:
            return _Column(pa.list_(pa.field("element", item.type)), partial(_list, item))
        case "object" if shape.fields:
            parts = {name: _column_for(child) for name, child in shape.fields.items()}
            return _Column(pa.struct({name: part.type for name, part in parts.items()}), partial(_struct, parts))
        case "union":
            return _union_column([_column_for(member) for member in shape.members])
        case _:
            return _JSON


def _union_column(members: list[_Column]) -> _Column:
    kinds = {member.native for member in members}
    if kinds == {str}:
        return _Column(pa.string(), _formatted, str)
    if kinds == {int, float}:
        return _SCALARS["number"]
    return members[0] if all(member is members[0] for member in members) else _JSON


def _decimal_column(shape: Shape) -> _Column:
    digits, places = shape.rules.get("maxDigits"), shape.rules.get("decimalPlaces")
    if places is None:
        # With only a count of digits, all of them may be on either side of the point.
        digits, places = (2 * digits, digits) if digits else (_DECIMAL_DIGITS, _DEFAULT_DECIMAL_PLACES)
    digits = max(digits or _DECIMAL_DIGITS, places)
    if digits > _DECIMAL_DIGITS:
        return _Column(pa.string(), lambda value: str(_exact(value)))
    step, context = Decimal(1).scaleb(-places), Context(prec=digits, traps=[Inexact, InvalidOperation])

    def fit(value: Any) -> Decimal:
        try:
            return _exact(value).quantize(step, context=context)
        except DecimalException:
            raise ValueError(f"too many digits for a decimal({digits}, {places}) column") from None

    return _Column(pa.decimal128(digits, places), fit)


def _bare(value: Any) -> Any:
    """The value inside an enum member or a `RootModel`."""
    if isinstance(value, Enum):
        return value.value
    # Looking at the bases is many times faster than `isinstance` on a pydantic class.
    return _bare(value.root) if RootModel in type(value).__mro__ else value


def _expect(value: Any, *types: type) -> Any:
    if not isinstance(value, types) or (isinstance(value, bool) and bool not in types):
        raise ValueError(f"expected {types[0].__name__}, got {type(value).__name__}")
    return value


def _text(value: Any) -> bytes:
    try:
        return str.encode(_expect(value, str))
    except UnicodeEncodeError:
        raise ValueError("the text holds half a character (a lone surrogate)") from None


def _formatted(value: Any) -> bytes:
    """UUIDs, URLs, addresses and the like, as they are written in JSON."""
    return _text(value if isinstance(value, str) else to_jsonable_python(value))


def _integer(value: Any) -> int:
    whole = int(value) if isinstance(value, float) and value.is_integer() else int(_expect(value, int))
    if not -(2**63) <= whole < 2**63:
        raise ValueError("the integer does not fit in 64 bits")
    return whole


def _number(value: Any) -> float:
    number = float(_expect(value, float, int))
    if not math.isfinite(number):
        raise ValueError(f"{number} is not a finite number")
    return number


def _exact(value: Any) -> Decimal:
    number = Decimal(str(_expect(value, Decimal, int, float)))
    if not number.is_finite():
        raise ValueError(f"{number} is not a finite number")
    return number


def _temporal(kind: type, arrow_type: pa.DataType, settle: Callable[[Any], Any] = lambda value: value) -> _Column:
    adapter: TypeAdapter[Any] = TypeAdapter(kind)  # a plain JSON Schema leaves these as text
    return _Column(arrow_type, lambda value: settle(adapter.validate_python(_expect(value, kind, str))))


def _in_utc(moment: datetime) -> datetime:
    return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)


def _countable(length: timedelta) -> timedelta:
    _integer(length // timedelta(microseconds=1))
    return length


def _list(item: _Column, value: Any) -> list[Any]:
    return [item.cell(each) for each in _expect(value, list, tuple, set, frozenset, deque)]


def _struct(parts: dict[str, _Column], value: Any) -> dict[str, Any]:
    return {name: part.cell(_part(value, name)) for name, part in parts.items()}


def _part(value: Any, name: str) -> Any:
    return value.get(name) if isinstance(value, dict) else getattr(value, name)


def _json(value: Any) -> bytes:
    return _text(json.dumps(to_jsonable_python(value, by_alias=False), ensure_ascii=False, allow_nan=False))


_TEXT = _Column(pa.string(), _text, str)
_JSON = _Column(pa.string(), _json)
_SCALARS = {
    "integer": _Column(pa.int64(), _integer, int),
    "number": _Column(pa.float64(), _number, float),
    "boolean": _Column(pa.bool_(), lambda value: _expect(value, bool), bool),
}
_FORMATS = {
    "date": _temporal(date, pa.date32()),
    "date-time": _temporal(datetime, pa.timestamp("us", "UTC"), _in_utc),
    "date-time-local": _temporal(datetime, pa.timestamp("us"), methodcaller("replace", tzinfo=None)),
    "time": _temporal(time, pa.time64("us"), methodcaller("replace", tzinfo=None)),
    "duration": _temporal(timedelta, pa.duration("us"), _countable),
}
