"""The one pass over a source that turns its rows into requests. Planning stores the result; estimating counts it."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from deuz_airflow.core.errors import BatchError
from deuz_airflow.core.types.requests import Content
from deuz_airflow.table.answers.kind import AnswerKind
from deuz_airflow.table.columns import CELLS_HASH, GROUP_ROWS, output_schema
from deuz_airflow.table.distill.checks import check_distill, features_column
from deuz_airflow.table.environment import Environment, Location
from deuz_airflow.table.groups.grouping import Grouping
from deuz_airflow.table.groups.prompt import GroupPrompt
from deuz_airflow.table.options import TableOptions
from deuz_airflow.table.plan.attached import FILES_COLUMN, Attached, Loaded
from deuz_airflow.table.plan.earlier_rows import Today
from deuz_airflow.table.plan.hashing import hash_requests, hashed_settings
from deuz_airflow.table.plan.kept_rows import KeptRows
from deuz_airflow.table.plan.last_output import last_output
from deuz_airflow.table.plan.shared_text import SharedTextFinder
from deuz_airflow.table.plan.sizing import Sizing
from deuz_airflow.table.prompts.prompt import Prompt, Rendered
from deuz_airflow.table.sources.column_names import find_column
from deuz_airflow.table.sources.files.file_options import FileOptions
from deuz_airflow.table.sources.source import Source, open_source
from deuz_airflow.table.state.contents import FEATURES, FILES, REQUESTS, pack_contents, with_files
from deuz_airflow.table.state.index import ASKED, BAD_FILE, SKIPPED, TOO_LARGE, Index
from deuz_airflow.table.state.keys import KEY, as_keys, fingerprint
from deuz_airflow.table.state.records import Definition
from deuz_airflow.table.terms.writers import Writers

_SHAPING = ("group_by", "order_by", "max_group_tokens", "merge_prompt", "attachments")


class Chunk(NamedTuple):
    kept: pa.RecordBatch
    requests: pa.RecordBatch
    hashes: pa.Array
    contents: list[Content | None]
    instructions: list[str | None] | None
    keeps_answer: np.ndarray
    """The rows that `on_change` keeps from being sent, and whose prompts are not those that were answered."""


class RequestStream:
    """Constructing one checks everything that can be checked without reading a row."""

    def __init__(
        self,
        options: TableOptions,
        source: Source,
        kind: AnswerKind,
        environment: Environment,
        output: Location | None,
        *,
        simulated: bool,
    ) -> None:
        self.options, self.source = options, source
        # An empty list has no columns to check a prompt against, and no rows to render.
        self._prompt = prompt = self._checked_prompt(environment) if source.schema.names else None
        self.instructions: str | None = prompt.shared_instructions if prompt else None
        as_written = prompt.as_written if prompt else None
        self.writer = Writers(options, kind.schema, self.instructions).plain()
        self._settings = hashed_settings(options, kind.schema.identity if kind.schema else None)
        self.job = fingerprint([self._settings, as_written])
        self.grouping = self.attached = None
        if isinstance(prompt, GroupPrompt):
            self.grouping = Grouping(options, prompt, source.schema, kind, self.writer, environment.clock.now())
        elif prompt and prompt.attached:
            self.attached = Attached(options, source, prompt, kind, self.writer, environment, output, simulated)

        read = {name: str(value) for name, value in options.vars.items() if name in str(as_written)}
        job_id, files = fingerprint([self.job, read]) if read else self.job, [FILES_COLUMN] * bool(self.attached)
        used, named = (prompt.columns, prompt.named_columns) if prompt and not self.grouping else (set(), [])
        definition = Definition(job_id, [each.name for each in kind.fields], [*named, *files])
        today = Today(options, kind, definition, self.fingerprints, [*source.schema.names, *files], {*used, *files})
        names = self._carried_over()
        self.kept_rows = KeptRows(today, last_output(options, output, environment.locate, simulated=simulated), names)

        self._inputs, prefix = pa.schema(map(source.schema.field, names)), options.column_prefix
        hashed, grouped = self.kept_rows.hashes_cells, bool(self.grouping)
        fields = kind.for_plan(options).fields
        output_schema(
            self._inputs, fields, prefix, include_prompt=options.include_prompt, hashes_cells=hashed, grouped=grouped
        )
        self._inputs = self._inputs.append(pa.field(prefix + GROUP_ROWS, pa.int64())) if grouped else self._inputs
        self.kept = self._inputs.append(pa.field(prefix + CELLS_HASH, KEY)) if hashed else self._inputs
        self.requests = REQUESTS.append(FILES) if self.attached else REQUESTS
        if options.distill:
            check_distill(kind)
        self._features = features_column(options.distill, source.schema)
        self.requests = self.requests.append(FEATURES) if self._features else self.requests
        self._shared = SharedTextFinder()
        self._sizing = Sizing(self.writer, prompt.whole if prompt and not grouped else None)
        self._hashes, self._kinds, self._sizes = bytearray(), bytearray(), bytearray()
        self._faults: dict[int, str] = {}
        self.chunk_starts: list[int] = []
        self.filled_cells: dict[str, int] = {}

    def _checked_prompt(self, environment: Environment) -> Prompt:
        options, source = self.options, self.source
        with source.explaining_doubts():
            compile_prompt = Prompt if options.group_by is None else GroupPrompt
            prompt = compile_prompt(options, source.schema, environment.context, environment.search_path)
            self._named_to_keep = list(
                dict.fromkeys(find_column(name, source.schema.names) for name in options.keep or ())
            )
        if source.stream.doubts:
            source.settle_doubts([*prompt.spelled_columns, *prompt.attached, *self._named_to_keep])
        return prompt

    def _carried_over(self) -> list[str]:
        if not isinstance(self._prompt, GroupPrompt):
            return self._named_to_keep if self._prompt and self.options.keep is not None else self.source.schema.names
        if others := [name for name in self._named_to_keep if name not in self._prompt.keys]:
            raise BatchError(
                f"`keep` names {others[0]!r}, which may differ within a group. Add it to `group_by`, whose columns "
                "are always kept."
            )
        return self._prompt.keys

    @property
    def rows(self) -> int:
        return len(self._kinds)

    @property
    def fingerprints(self) -> dict[str, str]:
        """Fingerprints of what the user wrote, by option."""
        prompt = getattr(self.options.prompt, "__qualname__", self.options.prompt) or self.options.prompt_file
        written = {"prompt": str(prompt), "instructions": self.instructions or self.options.instructions}
        written |= {name: value for name in _SHAPING if (value := getattr(self.options, name)) is not None}
        return {name: fingerprint(value) for name, value in (self._settings | written).items()}

    @property
    def warnings(self) -> list[str]:
        """Once every row has been read."""
        stages = (self.kept_rows, self._sizing, self.grouping, self.attached)
        return [warning for stage in stages if stage for warning in stage.warnings]

    def chunks(self) -> Iterator[Chunk]:
        if (prompt := self._prompt) is None:
            return
        if self.grouping:
            with closing(self.grouping.pieces(self._batches(prompt, set(self.grouping.read.names)))) as pieces:
                yield from (self._chunk(prompt, *piece) for piece in pieces)
            return
        for batch in self._batches(
            prompt, {*self._inputs.names, *self.kept_rows.needed_columns, *filter(None, [self._features])}
        ):
            first = self.rows
            for rendered in prompt.render(batch, first):
                rows = batch.slice(self.rows - first, len(rendered.contents))
                for piece in self.attached.pieces(rows, rendered) if self.attached else [(rows, rendered)]:
                    yield self._chunk(prompt, *piece)

    def _batches(self, prompt: Prompt, names: set[str]) -> Iterator[pa.RecordBatch]:
        used = {*prompt.columns, *prompt.attached, *self._named_to_keep}
        for batch in self.source.batches(names | used, used):
            for name in dict.fromkeys([*prompt.known_columns, *prompt.attached]):
                self.filled_cells[name] = self.filled_cells.get(name, 0) + _count_filled(batch[name])
            yield batch

    def _chunk(self, prompt: Prompt, rows: pa.RecordBatch, rendered: Rendered) -> Chunk:
        cells, found = self.kept_rows.look_up(rows)
        kept = rows.select(self._inputs.names)
        kept = kept if cells is None else pa.record_batch([*kept.columns, cells], schema=self.kept)
        contents, instructions = self.kept_rows.still_needed(rendered.contents, found), rendered.instructions
        if callable(self.options.prompt):
            self._check_messages(contents, prompt.whole)
        self._shared.add(self.grouping.starts(rendered) if self.grouping else contents, instructions is not None)
        packed = pack_contents(contents)
        hashed = _hashed(packed, rendered.identities) if rendered.identities else packed
        hashes = as_keys(hash_requests(self._settings, hashed, instructions or self.instructions))
        hashes, keeps_answer = self.kept_rows.apply(hashes, found)

        own = pa.array(instructions, pa.large_string()) if instructions else pa.nulls(len(packed), pa.large_string())
        columns = [pa.array(packed, pa.large_binary()), own]
        skipped, loaded = columns[0].is_null().to_numpy(zero_copy_only=False), Loaded.nothing(hashes)
        if self.attached:
            loaded = self.attached.load(hashes, ~skipped & ~keeps_answer, self.rows)
            columns.append(pa.array(loaded.files, FILES.type))
            contents = [each and with_files(each, files) for each, files in zip(contents, loaded.files, strict=True)]
        if self._features:
            columns.append(pa.concat_arrays([rows[self._features]]).cast(FEATURES.type, safe=False))
        requests = pa.record_batch(columns, schema=self.requests)
        size, too_large, faults = self._sizing.measure(requests, contents, instructions)
        kinds = np.select([keeps_answer, skipped, too_large], [ASKED, SKIPPED, TOO_LARGE], ASKED).astype("i1")
        kinds[list(loaded.faults)] = BAD_FILE
        if self.attached:
            self.attached.answered.note(loaded.hashes.filter(kinds == ASKED))

        self._faults |= {self.rows + place: fault for place, fault in (faults | loaded.faults).items()}
        self.chunk_starts.append(self.rows)
        self._hashes += loaded.hashes.buffers()[1]
        self._kinds += kinds.data
        self._sizes += np.minimum(size, 2**31 - 1).astype(np.int32).data
        return Chunk(kept, requests, loaded.hashes, contents, instructions, keeps_answer)

    def _check_messages(self, contents: Sequence[Content | None], whole: str) -> None:
        for row, content in enumerate(contents, self.rows + 1):
            if isinstance(content, list):
                try:
                    self.writer.check(content)
                except BatchError as error:
                    which = "a group" if self.grouping else f"row {row} of {whole}"
                    raise BatchError(f"The prompt of {which} can't be sent: {error}") from None

    def index(self) -> Index:
        """The index of the rows read so far."""
        faults = None
        if self._faults:
            places = np.full(self.rows, -1, np.int32)
            places[list(self._faults)] = np.arange(len(self._faults))
            faults = pa.array(self._faults.values(), pa.string()).take(pa.array(places, mask=places < 0))
        return Index.build(
            self._hashes,
            shares_answers=self.options.shares_answers,
            kind=np.frombuffer(self._kinds, np.int8),
            size=np.frombuffer(self._sizes, np.int32),
            definition=self.kept_rows.row_definitions,
            shared=self._shared.found(),
            faults=faults,
            tree=self.grouping and self.grouping.tree,
            merge_terms=self.grouping and self.grouping.merge_terms,
        )


def _hashed(packed: list[bytes | None], identities: dict[int, bytes]) -> list[bytes | None]:
    return [each and identities.get(place, each) for place, each in enumerate(packed)]


def _count_filled(cells: pa.Array) -> int:
    is_text = pa.types.is_string(cells.type) or pa.types.is_large_string(cells.type)
    filled: int = pc.not_equal(cells, "").true_count if is_text else len(cells) - cells.null_count
    return filled


@contextmanager
def open_requests(
    options: TableOptions,
    kind: AnswerKind,
    environment: Environment,
    output: Location | None,
    *,
    simulated: bool = True,
) -> Iterator[RequestStream]:
    files = FileOptions(options.encoding, options.delimiter, options.header_row, options.quoting)
    # A preview is of whole groups, unless the table is all one.
    limit, sample = (None, None) if options.group_by else (options.limit, options.sample)
    with open_source(options.source, environment=environment, options=files, limit=limit, sample=sample) as source:
        if output and source.covers(output):
            raise BatchError(
                f"output_path {output.url} is the source, or lies where the source would read it next time. "
                "Write the output somewhere else."
            )
        yield RequestStream(options, source, kind, environment, output, simulated=simulated)
