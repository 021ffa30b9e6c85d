"""The footer that marks a Parquet file as an output of ours."""

from base64 import b64decode
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq
from msgspec import Struct

from deuz_airflow.core.errors import BatchError
from deuz_airflow.table.environment import Location
from deuz_airflow.table.state.experience import Experience
from deuz_airflow.table.state.folder import open_uncached
from deuz_airflow.table.state.journal import FORMAT
from deuz_airflow.table.state.records import Definition
from deuz_airflow.table.summary import RunSummary

FOOTER_KEY = b"deuz"


class Footer(Struct, frozen=True, rename={"fingerprints": "shape", "truncated_at": "caps"}):
    format: int
    plan: str
    owner: str
    prefix: str
    shares_answers: bool
    partial: bool
    simulated: bool
    fingerprints: dict[str, str]
    truncated_at: bytes
    """The `max_output_tokens` of each truncated row, in order, packed."""
    enum_fields: list[str]
    answers: int
    """How many rows carry output tokens of their own."""
    summary: dict[str, Any]
    misfits: bytes | None = None
    """For each invalid row, in order, packed: 1 if the model finished and only its text was refused."""
    columns: list[str] | None = None
    staged_as: str | None = None
    filled_cells: dict[str, int] = {}
    nuls_judged: bool = False
    """Whether a succeeded row can hold a NUL only where its prompt does."""
    experience: Experience | None = None
    definitions: list[Definition] = []
    cell_columns: list[str] = []
    field_prefix: str = ""
    grouped_rows: int | None = None
    """With `group_by`, how many rows its groups hold. What stands above for each row is then for each request."""
    vector_column: str | None = None
    """For embeddings, the column that holds each answer in place of the text."""
    local_agreement: float | None = None
    """Where a classifier gave some of its answers, what was promised of those."""

    @property
    def version(self) -> str:
        """One plan can be written out twice, as after it was withheld. Format 1 did not tell the two apart."""
        return self.staged_as or self.plan

    @property
    def run_summary(self) -> RunSummary:
        return RunSummary.model_validate(self.summary)

    def experience_of(self, job: str, fingerprints: dict[str, str]) -> Experience | None:
        """None unless this output shows that job to have succeeded. Format 1 tells only its answers' average."""
        summary = self.run_summary
        if self.format > 1 or self.fingerprints != fingerprints or not summary.succeeded:
            return self.experience if self.experience and self.experience.job == job else None
        return Experience(
            job,
            answers=self.answers,
            output_tokens=summary.output_tokens,
            rows=summary.succeeded + summary.failed,
            failed=summary.failed,
        )


def footer_in(metadata: pq.FileMetaData, location: Location) -> Footer | None:
    entry = (metadata.metadata or {}).get(FOOTER_KEY)
    if entry is None:
        return None
    if msgspec.json.decode(entry)["format"] > FORMAT:
        raise BatchError(f"{location.url} was written by a later deuz-airflow. Upgrade this worker.", "stopped")
    return msgspec.json.decode(entry, type=Footer)


def read_own_footer(output: Location) -> Footer | None:
    """The footer of the output that is to be replaced, or None if there is none yet."""
    try:
        with open_uncached(output) as file:
            metadata = pq.read_metadata(file)
    except FileNotFoundError:
        return None
    except (pa.ArrowInvalid, IsADirectoryError):
        metadata = None
    if metadata is None or (footer := footer_in(metadata, output)) is None:
        raise BatchError(
            f"{output.url} exists and was not written by deuz-airflow, so it is not replaced. "
            "Choose another output_path, or move that file away."
        )
    if not _is_as_written(metadata, footer):
        raise BatchError(
            f"{output.url} has been changed since deuz-airflow wrote it, so it is not replaced. Move it away and give "
            "its new path as reuse_from, which keeps its answers, or restore the file that was written."
        )
    return footer


def _is_as_written(metadata: pq.FileMetaData, footer: Footer) -> bool:
    """Some tools carry the footer over into the file that they save."""
    if (stored := metadata.metadata.get(b"ARROW:schema")) is None:
        return False
    # We add the footer after the schema has been stored. A table that is read and saved has it in its schema as well.
    was_saved_again = FOOTER_KEY in (pa.ipc.read_schema(pa.py_buffer(b64decode(stored))).metadata or {})
    has_other_columns = footer.columns not in (None, metadata.schema.to_arrow_schema().names)
    is_by_arrow = metadata.created_by.startswith("parquet-cpp-arrow")
    return is_by_arrow and not (was_saved_again or has_other_columns) and metadata.num_rows == footer.summary["rows"]
