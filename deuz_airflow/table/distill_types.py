"""What users give to distil a model, and what they are told of the outcome."""

from pydantic import BaseModel, ConfigDict, Field

LOCAL = "local"
"""The tier of an answer that the classifier gave."""


class Distill(BaseModel):
    """Lets a small classifier, trained on the model's answers, answer the rows that it is sure of."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    agreement: float = Field(0.95, ge=0.5, lt=1)
    """With 95% confidence, at least this share of the rows that a run answers equal what the model would have said."""
    features: str | None = None
    """A column of vectors to learn from, in place of the prompts' words."""
    max_rounds: int = Field(6, ge=3, le=20)
    seed: int = Field(0, ge=0)


class LabelAgreement(BaseModel):
    """Of the checked rows to which the model gave a label, how many a run like this one answers alike."""

    model_config = ConfigDict(defer_build=True)

    field: str
    label: str
    checked: int
    agreed: int


class DistillSummary(BaseModel):
    """Of the rows that one run had to answer. Rows that repeat count as often as they occur."""

    model_config = ConfigDict(defer_build=True)

    agreement: float
    rows: int = 0
    rounds: int = 0
    rows_local: int = 0
    share_local: float = 0
    bound: float = 1
    """The share that equals the model's answers is at least this, with 95% confidence."""
    rows_checked: int = 0
    by_label: list[LabelAgreement] = []
    """The lowest agreement first."""
    saved_usd: float | None = 0
    """The requests that were not sent, at the average cost of the model's answers."""
    rows_local_in_output: int = 0
    """With those that earlier runs answered."""

    def __str__(self) -> str:
        kept = self.rows_local_in_output - self.rows_local
        earlier = f" The output keeps {kept:,} local answers of earlier runs." if kept > 0 else ""
        if not self.rows_local:
            return f"This run answered no row locally.{earlier}"
        return (
            f"{self.rows_local:,} of {self.rows:,} rows ({self.share_local:.1%}) were answered locally, and at least "
            f"{int(self.bound * 1000) / 1000:.1%} of all agree with the model.{earlier}"
        )
