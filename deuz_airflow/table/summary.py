"""What a finished run reports. It stays a few KB whatever the table's size, so that it fits in XCom."""

from typing import Any

from pydantic import BaseModel, ConfigDict

from deuz_airflow.core.money import dollars
from deuz_airflow.core.text import counted
from deuz_airflow.table.distill_types import DistillSummary


class ErrorCount(BaseModel):
    model_config = ConfigDict(defer_build=True)

    message: str
    rows: int


class RunSummary(BaseModel):
    """The figures of one run. Fields can also be looked up by key, as they are in XCom."""

    model_config = ConfigDict(defer_build=True)

    output_path: str
    run_id: str
    model: str
    rows: int
    rows_by_status: dict[str, int]
    """Every status, with 0 where no row has it."""
    rows_sent: int
    """Rows that this run sent, each counted once however many attempts it took."""
    rows_reused: int
    """Rows answered by an equal row, an earlier run or another output."""
    input_tokens: int
    cached_input_tokens: int
    cache_write_tokens: int
    output_tokens: int
    reasoning_tokens: int
    cost_usd: float | None
    """The sum of the file's cost column, kept rows included. None if an answer in it has no known price."""
    spent_usd: float | None
    """What this run was billed. None if some of it has no known price."""
    unknown_usd: float
    """The worst case of this run's attempts that may have been billed without our seeing the usage."""
    budget_usd: float | None
    saved_by_batching_usd: float | None
    saved_by_caching_usd: float | None = 0
    """Below 0 where the misses cost more than the hits saved."""
    saved_by_reuse_usd: float
    batch_count: int
    batch_ids: list[str]
    """The first 20."""
    warnings: list[str]
    errors: list[ErrorCount]
    """The five commonest."""
    distill: DistillSummary | None = None

    def __getitem__(self, name: str) -> Any:
        if name not in type(self).model_fields:
            raise KeyError(name)
        return getattr(self, name)

    @property
    def succeeded(self) -> int:
        return self.rows_by_status["succeeded"]

    @property
    def failed(self) -> int:
        return self.rows - self.succeeded - self.rows_by_status["skipped"]

    def __str__(self) -> str:
        return (
            f"{counted(self.rows, 'row')} in {self.output_path}: {self.succeeded:,} succeeded, {self.failed:,} failed, "
            f"{self.rows_reused:,} reused. This run spent {dollars(self.spent_usd)}."
        ) + (f" {self.distill}" if self.distill else "")
