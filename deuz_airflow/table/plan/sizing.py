"""Measures requests, and finds those that a provider or a model can't take."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from deuz_airflow.core.billing.tokens import LIKELY_BYTES_PER_TOKEN, bytes_as_text, fewest_tokens
from deuz_airflow.core.text import counted
from deuz_airflow.core.types.batches import new_token
from deuz_airflow.core.types.requests import Content
from deuz_airflow.core.wire.writer import RequestWriter
from deuz_airflow.table.answers.records import Mask
from deuz_airflow.table.prompts.prompt import length_of

_ROWS_NAMED = 10
_HOW_TO_CUT = "With `group_by` on a column that tells rows apart, a long row is cut into parts."
_HOW_TO_SHORTEN = "Shorten such texts in the prompt, or split them into rows."
_LEAST_EMBEDDING_CONTEXT = 256


class Sized(NamedTuple):
    size: np.ndarray
    """See `Index.size`."""
    too_large: Mask
    faults: dict[int, str]
    """By place, of the rows that are too long for the model."""


class Sizing:
    """Is given a plan's requests in order. `whole` is what they are numbered within, unless they are of groups."""

    def __init__(self, writer: RequestWriter, whole: str | None) -> None:
        self._writer, self._whole, self._context = writer, whole, writer.can.context_tokens
        self._largest, self._frame = writer.model.host.max_request_bytes, self._line_size(" ", None)
        self._too_long: list[int] = []
        self._maybe_too_long: list[int] = []
        self._may_be_cut: list[int] = []
        self._rows = 0

    def measure(
        self, requests: pa.RecordBatch, contents: Sequence[Content | None], instructions: list[str | None] | None
    ) -> Sized:
        """`contents` are those of the stored `requests`, with their attachments."""
        stored, own = (pc.binary_length(column).fill_null(0).to_numpy() for column in requests.columns[:2])
        size, bound = stored + own, stored + own
        if list in set(map(type, contents)):
            for row, content in enumerate(contents):
                if isinstance(content, list):
                    size[row] = own[row] + bytes_as_text(content, self._writer.can)
                    bound[row] = own[row] + max(stored[row], length_of(content))
        is_strict = self._writer.can.cuts_long_text
        faults = dict(
            self._check_strictly(size, contents) if is_strict else self._check_context(size, contents, instructions)
        )
        # JSON can make text six times as long, so only rows that come near the limit need to be encoded here.
        too_large = (stored > 0) & (6 * bound + self._frame > self._largest)
        for row in np.flatnonzero(too_large).tolist():
            line = self._line_size(contents[row] or " ", instructions[row] if instructions else None)
            too_large[row] = line > self._largest
            if too_large[row]:
                size[row] = line
                faults.pop(row, None)
        too_large[list(faults)] = True
        self._rows += len(contents)
        return Sized(size, too_large, faults)

    def _check_context(
        self, size: np.ndarray, contents: Sequence[Content | None], instructions: list[str | None] | None
    ) -> Iterator[tuple[int, str]]:
        """We have no tokenizer. A row that may fit is sent, since a refusal costs nothing."""
        if self._context is None:
            return
        shared = self._writer.shared_text
        for row in np.flatnonzero(size + len(shared) > self._context * LIKELY_BYTES_PER_TOKEN).tolist():
            if (content := contents[row]) is None:
                continue
            texts = [content] if isinstance(content, str) else [message.text for message in content]
            texts += [shared, (instructions[row] if instructions else None) or ""]
            tokens = sum(map(fewest_tokens, texts))
            (self._too_long if tokens > self._context else self._maybe_too_long).append(self._rows + row)
            if tokens > self._context:
                yield (
                    row,
                    f"The prompt is too long: {tokens:,} tokens or more, and the model's context is {self._context:,}.",
                )

    def _check_strictly(self, size: np.ndarray, contents: Sequence[Content | None]) -> Iterator[tuple[int, str]]:
        """For a host that would cut a text short and say nothing. A row is sent only if it is sure to fit."""
        most = self._context or _LEAST_EMBEDDING_CONTEXT
        for row in np.flatnonzero(size + self._writer.shared_tokens > most).tolist():
            if (tokens := self._writer.input_tokens([contents[row] or ""])[0]) > most:
                self._may_be_cut.append(self._rows + row)
                if self._context:
                    yield row, f"The text may be too long: up to {tokens:,} tokens, and the model reads only {most:,}."

    def _line_size(self, content: Content, instructions: str | None) -> int:
        last_possible = 999_999
        return len(self._writer.lines(new_token(), last_possible, [content], [instructions])[0])

    @property
    def warnings(self) -> Iterator[str]:
        for rows, verdict, outcome in (
            (self._too_long, "can't", "Such a row fails at no cost."),
            (self._maybe_too_long, "may not", "It is sent all the same, and a refusal costs nothing."),
        ):
            if rows:
                mend = _HOW_TO_CUT if self._whole else "Only text cells can be cut into parts."
                mend = _HOW_TO_SHORTEN if self._writer.model.embeds else mend
                context = f"the model's context of {self._context:,} tokens"
                yield f"{named_rows(rows, self._whole)} {verdict} fit {context}. {outcome} {mend}"
        if self._may_be_cut:
            outcome = (
                f"Such a row fails at no cost. {_HOW_TO_SHORTEN}"
                if self._context
                else 'To have such rows fail, give the model\'s limit as capabilities={"context_tokens": ...}.'
            )
            rows_named = named_rows(self._may_be_cut, self._whole)
            yield f"{rows_named} may be too long for the model, whose host may cut a text short unasked. {outcome}"


def named_rows(rows: Sequence[int], whole: str | None) -> str:
    """By number, since no cell may reach the journal."""
    if whole is None:
        return counted(len(rows), "request")
    numbers = ", ".join(str(row + 1) for row in rows[:_ROWS_NAMED])
    more = f" and {len(rows) - _ROWS_NAMED:,} more" if len(rows) > _ROWS_NAMED else ""
    return f"{'Row' if len(rows) == 1 else 'Rows'} {numbers}{more} of {whole}"
