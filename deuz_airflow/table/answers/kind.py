"""All that the stages know about the kind of answer that a run asks for."""

from collections.abc import Iterator, Sequence
from copy import copy
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from deuz_airflow.core.schemas.output import OutputSchema
from deuz_airflow.core.schemas.verdicts import END_OF_THINKING, Misfit, check_text, checked_json
from deuz_airflow.table.answers.nuls import NulPrompts, with_nul
from deuz_airflow.table.answers.records import Mask, has_status, make_records
from deuz_airflow.table.options import StoredOptions
from deuz_airflow.table.state.records import Definition
from deuz_airflow.table.state.snapshot import Snapshot


class Converted(NamedTuple):
    text: pa.Array
    fields: list[pa.Array]
    misfits: dict[int, str]
    """By index, why a finished answer is unusable. Such a row is null in every field."""


class AnswerKind:
    """Free text or JSON of any shape, which need no column beside `text`. Every other kind is a subclass."""

    schema: OutputSchema | None = None
    fields: Sequence[pa.Field] = ()
    enum_fields: Sequence[str] = ()
    vector_column: str | None = None
    """The field that holds each answer in place of `text`."""
    row_bytes = 0
    """What its fields take in a row that has no answer."""
    _wants_json = False
    _nul_prompts: NulPrompts | None = None

    def for_plan(self, options: StoredOptions, snapshot: Snapshot | None = None) -> Self:
        """A copy that names and judges as this plan asks. Without the snapshot's prompts, any NUL passes."""
        kind = copy(self)
        kind.fields = [field.with_name(options.field_prefix + field.name) for field in self.fields]
        kind.enum_fields = [options.field_prefix + name for name in self.enum_fields]
        kind._wants_json = options.response_format == "json"
        kind._nul_prompts = NulPrompts(snapshot) if snapshot else None
        return kind

    def fitted_to(self, texts: Iterator[str]) -> Self:
        """For a kind whose column has a type that only its finished answers tell."""
        return self

    @property
    def warnings(self) -> list[str]:
        return []

    def convert(self, records: pa.RecordBatch) -> Converted:
        text, has_nul = records["text"], with_nul(records["text"])
        judged = has_status(records, ["succeeded"])
        if not self._wants_json:
            judged &= has_nul | _may_be_blank(text)
        places, allowed = np.flatnonzero(judged), self._may_hold_nul(records, has_nul)
        misfits, unwrapped = {}, {}
        replies = text.take(places).fill_null("").to_pylist()
        for place, reply, allow_nul in zip(places.tolist(), replies, allowed[places].tolist(), strict=True):
            try:
                if not self._wants_json:
                    check_text(reply, allow_nul)
                elif (found := checked_json(reply, allow_nul)) is not reply:
                    unwrapped[place] = found
            except Misfit as misfit:
                misfits[place] = str(misfit)
        if unwrapped:
            changed = np.isin(np.arange(len(text)), list(unwrapped))
            text = pc.replace_with_mask(text, pa.array(changed), pa.array(unwrapped.values(), pa.string()))
        return Converted(text, [], misfits)

    def misfits_among(self, texts: pa.Array, definition: Definition) -> dict[int, str]:
        """Which of an earlier job's answers this kind can't hold."""
        records = make_records(len(texts), {"status": "succeeded", "text": texts})
        return self.for_answers_of(definition).convert(records).misfits

    def for_answers_of(self, definition: Definition) -> Self:
        return self

    def error_for(self, misfit: str) -> str:
        return f"The answer {'does not fit the schema' if self.schema else 'is unusable'}: {misfit}"

    def _may_hold_nul(self, records: pa.RecordBatch, has_nul: Mask) -> Mask:
        return self._nul_prompts.has(records["key"]) if self._nul_prompts and has_nul.any() else has_nul


def _may_be_blank(texts: pa.Array) -> Mask:
    ends = pc.utf8_rtrim_whitespace(texts)
    blank = pc.or_(pc.equal(ends, ""), pc.ends_with(ends, END_OF_THINKING)).fill_null(True)
    return np.asarray(blank.to_numpy(zero_copy_only=False))
