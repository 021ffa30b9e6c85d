"""The output schema's fields as Arrow columns, whose types are fixed before anything is sent."""

from typing import Any

import pyarrow as pa

from deuz_airflow.core.schemas.output import USER_FAILURES, Misfit, OutputSchema, reason_for
from deuz_airflow.table.field_types import Values, column_for

_ANSWERS_HELD = 200


class FieldColumns:
    """Validates replies and turns them into one column for each field."""

    def __init__(self, schema: OutputSchema) -> None:
        self._schema = schema
        outline = schema.parsed_outline
        shapes = outline.as_object.fields
        self._columns = {name: column_for(shape) for name, shape in shapes.items()}
        self._wrapped = outline.wrapped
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
        try:
            return self._arrays(answers), misfits
        except USER_FAILURES:
            for index, answer in enumerate(answers):
                if why := self._why_unfit(answer):
                    answers[index], misfits[index] = None, why
            return self._arrays(answers), misfits

    def _arrays(self, answers: list[Any]) -> list[pa.Array]:
        values = Values(answers)
        return [self._array(name, values) for name in self._columns]

    def _array(self, name: str, answers: Values) -> pa.Array:
        return self._columns[name].array(answers if self._wrapped else answers.part(name))

    def _why_unfit(self, answer: Any) -> str | None:
        """An answer can be valid and still hold a value that its column cannot, such as a huge integer."""
        for name in self._columns:
            try:
                self._array(name, Values([answer]))
            except USER_FAILURES as error:
                return f"{name}: {reason_for(error)}"
        return None
