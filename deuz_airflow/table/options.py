"""The one model of options, shared by the operators, `run_table` and the command line."""

from collections.abc import Mapping
from datetime import timedelta
from difflib import get_close_matches
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import (
    AwareDatetime,
    BaseModel,
    ConfigDict,
    Field,
    InstanceOf,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from deuz_airflow.core.billing.limits import SharedBudget
from deuz_airflow.core.errors import BatchError
from deuz_airflow.core.providers.hosts import parse_model
from deuz_airflow.core.types.requests import Embedding, RequestSettings, TaskType
from deuz_airflow.table.addresses import paths_of
from deuz_airflow.table.distill_types import Distill

if TYPE_CHECKING:
    from deuz_airflow.core.providers.capabilities import Capabilities

NOT_FOR_EMBEDDINGS = (
    *(name for name in RequestSettings.model_fields if name != "provider_options"),
    *("output_schema", "instructions", "distill", "attachments", "attachments_root"),
    *("group_by", "order_by", "max_group_tokens", "merge_prompt"),
)
_EMBED = "Give each row's text a vector in place of an answer, as `embed_table` does."

Caching = bool | Literal["auto", "short", "long"]
Canary = Literal["auto", False] | Annotated[int, Field(ge=1)]


class _Checked(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    @classmethod
    def check(cls, given: Mapping[str, Any]) -> Self:
        """Validate options. The error never quotes a value, which may be a whole table."""
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            faults = dict.fromkeys(cls._describe(each["loc"], each["msg"]) for each in error.errors())
            raise BatchError(f"Mend these options: {'; '.join(faults)}.") from None

    @classmethod
    def _describe(cls, place: tuple[int | str, ...], fault: str) -> str:
        if (name := str(place[0])) in cls.model_fields:
            # Within other options, pydantic's places name its own branches of a union.
            path = ".".join(map(str, place)) if name == "distill" else name
            return f"`{path}`: {fault.removeprefix('Value error, ')}"
        closest = get_close_matches(name, cls.model_fields, n=1)
        return f"`{name}` is not an option" + (f" (did you mean `{closest[0]}`?)" if closest else "")


class StoredOptions(RequestSettings, _Checked):
    """The options that the journal keeps, so that any worker can carry a run on."""

    model: str = Field(description="The host's prefix and its name for the model, as in anthropic:claude-haiku-5-5.")
    capabilities: dict[str, Any] | None = Field(None, description="Overrides what we assume that the model accepts.")
    # What is not stored reads as its default, and a run that stored neither of these had them off.
    prompt_caching: Caching = False  # type: ignore[assignment]
    canary: Canary = False
    embed: bool = Field(False, description=_EMBED)
    dimensions: int | None = Field(
        None, ge=1, le=65_536, description="The size of an embedding. The model's by default."
    )
    task_type: TaskType | None = Field(None, description="What embeddings are for, where the model asks.")
    limit: int | None = Field(None, ge=1, description="Run only the first N rows, as a preview.")
    sample: int | None = Field(None, ge=1, description="Run only N rows drawn from the whole table, as a preview.")
    keep: list[str] | None = Field(None, description="The input columns to carry over. All of them by default.")
    column_prefix: str = Field("llm_", description="The prefix of the added columns.")
    field_prefix: str = Field("", description="The prefix of the columns that output_schema's fields become.")
    include_prompt: bool = Field(False, description="Add each row's rendered prompt as a column.")
    budget_usd: float | None = Field(None, ge=0, allow_inf_nan=False, description="The most that this run may spend.")
    unknown_price: Literal["reject", "allow"] = Field(
        "reject", description="Whether a model with no known price may run under a dollar cap."
    )
    max_attempts: int = Field(3, ge=1, le=100, description="How often a row is sent before it counts as failed.")
    retry_on: list[Literal["invalid", "refused"]] = Field(
        default_factory=list, description="Paid but unusable answers to send, and pay for, again."
    )
    max_failed_fraction: float = Field(
        0.05, ge=0, le=1, description="The share of rows that may fail before the output is withheld."
    )
    dedupe: bool = Field(True, description="Send equal requests once. Always off at a temperature above 0.")
    fresh: bool = Field(False, description="Pay again for rows that already have an answer.")
    take_over: bool = Field(False, description="Write to an output that belongs to another task.")
    distill: Distill | None = Field(
        None, description="Let a small classifier answer the rows that it is sure of, at a measured agreement."
    )
    batch_size: int | None = Field(None, ge=1, description="The most rows in one batch.")
    max_enqueued_tokens: int | None = Field(
        None, ge=1, description="The most input tokens that this run keeps in the provider's queue."
    )
    tier: Literal["batch", "standard"] = Field("batch", description="`standard` calls the model directly.")
    fallback_at: AwareDatetime | timedelta | None = Field(
        None, description="When to cancel open batches and send the rest directly: a time, or a delay from the start."
    )
    max_concurrency: int = Field(16, ge=1, le=1024, description="The most direct calls in flight.")
    poll_interval: float = Field(60, gt=0, description="Seconds between status calls.")
    wait_timeout: float = Field(3 * 86_400, gt=0, description="Seconds without progress before the run gives up.")

    @field_validator("model")
    @classmethod
    def _has_known_prefix(cls, model: str) -> str:
        parse_model(model)
        return model

    @field_validator("capabilities", mode="before")
    @classmethod
    def _as_fields(cls, value: object) -> object:
        if value is None:
            return None
        # Parsing a DAG that does not use the option should not pay for this import.
        from deuz_airflow.core.providers.capabilities import Capabilities, checked_override

        return checked_override(value) if isinstance(value, Capabilities | Mapping) else value

    @field_validator("sample")
    @classmethod
    def _is_not_beside_limit(cls, sample: int | None, info: ValidationInfo) -> int | None:
        if sample and info.data.get("limit"):
            raise ValueError("give `limit` for the first rows or `sample` for rows from the whole table, not both")
        return sample

    @field_validator("task_type", mode="before")
    @classmethod
    def _in_any_case(cls, value: object) -> object:
        return value.upper() if isinstance(value, str) else value

    @field_validator("canary", mode="before")
    @classmethod
    def _as_switch(cls, value: object) -> object:
        # pydantic would read True as one row, and the command's "false" not at all.
        return {"true": "auto", "false": False}.get(str(value).lower(), value)

    @field_validator("poll_interval", "wait_timeout", mode="before")
    @classmethod
    def _as_seconds(cls, value: object) -> object:
        return value.total_seconds() if isinstance(value, timedelta) else value

    @field_validator("keep", "retry_on", mode="before")
    @classmethod
    def _as_list(cls, value: object) -> object:
        return [value] if isinstance(value, str) else value

    @field_validator("fallback_at", mode="before")
    @classmethod
    def _is_not_a_bare_number(cls, value: object) -> object:
        # pydantic would read 3600 as an hour into 1970, which is past, and so as no fallback at all.
        if isinstance(value, int | float) or (isinstance(value, str) and value.replace(".", "").isdigit()):
            raise ValueError("give a datetime with a time zone, or a timedelta such as PT6H, not a bare number")
        return value

    @property
    def embedding(self) -> Embedding | None:
        return Embedding(self.dimensions, self.task_type) if self.embed else None

    @property
    def can(self) -> "Capabilities":
        from deuz_airflow.core.providers.capabilities import capabilities_of

        return capabilities_of(parse_model(self.model, self.embed), self.capabilities)

    def accepts_local(self, agreement: float | None) -> bool:
        """Whether answers that a classifier gave under that promise still stand."""
        return bool(self.distill and agreement and agreement >= self.distill.agreement)

    @property
    def preview_rows(self) -> int | None:
        return self.limit or self.sample

    @property
    def is_preview(self) -> bool:
        return self.preview_rows is not None

    @property
    def shares_answers(self) -> bool:
        """Above temperature 0, equal rows are meant as samples, so each gets its own answer."""
        return self.dedupe and not self.temperature


class LiveOptions(_Checked):
    """The options that hold code or secrets, or say what an answer is. Each process on a run must be given them."""

    output_schema: type[BaseModel] | dict[str, Any] | None = Field(
        None, description="A pydantic model or a JSON Schema. Its fields become typed columns."
    )
    embed: bool = Field(False, description=_EMBED)
    prices: Any = Field(None, description="Your own rates, or the path of a rates file, ahead of the bundled ones.")
    shared_budget: InstanceOf[SharedBudget] | None = Field(None, description="Caps that several runs share.")


class TableOptions(StoredOptions, LiveOptions):
    """Everything that describes one table job."""

    source: Any = Field(repr=False, description="The table to send.")
    output_path: Any = Field(description="The Parquet file to write.")
    staging_path: Any = Field(
        None,
        description="Your bucket's folder for the files of Bedrock or Vertex AI. By default beside the state.",
    )
    encoding: str | None = Field(None, description="The encoding of a text source. UTF-8 by default.")
    delimiter: str | None = Field(None, description="The character between a CSV file's cells. Detected by default.")
    header_row: int | None = Field(
        None, ge=1, description="The row of a CSV file or sheet that names the columns, from 1. Detected by default."
    )
    quoting: Literal["csv", "none"] | None = Field(
        None, description="Whether quotes enclose cells (`csv`) or are plain text (`none`). Detected by default."
    )
    prompt: Any = Field(None, description="A Jinja template over `row`, or a function from a row to its prompt.")
    prompt_file: Any = Field(None, description="A file that holds the template, in place of `prompt`.")
    instructions: str | None = Field(None, description="The system prompt, also a template.")
    vars: dict[str, Any] = Field(default_factory=dict, description="Values that templates read as `vars.name`.")
    group_by: list[str] | None = Field(
        None, description="Give one answer for each group of rows that agree in these columns. [] is the whole table."
    )
    order_by: list[str] | None = Field(None, description="The columns that order the rows within a group.")
    max_group_tokens: int | None = Field(
        None, ge=100, description="The size above which a group is cut into parts. By default it suits the model."
    )
    merge_prompt: str | None = Field(None, description="The template that merges the answers to a group's parts.")
    attachments: list[str] | None = Field(
        None, description="Columns of images and PDFs: paths, URLs, bytes, or lists of them."
    )
    attachments_root: Any = Field(None, description="The folder outside of which no attachment is read.")
    reuse_from: Any = Field(None, description="Other outputs to take answers from: a file, a folder or a glob.")
    on_change: Literal["redo", "keep", "fail"] = Field(
        "redo", description="What becomes of answered rows when the model, prompt, schema or settings change."
    )
    max_shrink: float = Field(
        0.9, ge=0, le=1, description="The share of the output's succeeded rows that may vanish before the run stops."
    )
    prompt_caching: Caching = Field(  # type: ignore[assignment]
        "auto",
        description="Cache the text that all rows share. `auto` does so where it pays, and True or `short` always. "
        "`long` keeps it for 1 hour on Anthropic, and 12 on OpenAI.",
    )
    canary: Canary = Field(
        "auto",
        description="How many rows a job that has not succeeded before tries first, or False. `auto` is 100 where the "
        "run is likely to cost more than $1.",
    )

    @field_validator("delimiter")
    @classmethod
    def _is_one_character(cls, value: str | None) -> str | None:
        value = "\t" if value == r"\t" else value  # As a shell passes it on.
        if value is not None and (len(value) != 1 or not value.isascii() or value in '"\r\n\0'):
            raise ValueError("give one ASCII character other than a quote or a line end, such as ';' or '\\t'")
        return value

    @field_validator("reuse_from")
    @classmethod
    def _as_paths(cls, value: object) -> object:
        return paths_of(value) or None

    @field_validator("group_by", "order_by", "attachments", mode="before")
    @classmethod
    def _as_columns(cls, value: object) -> object:
        # The second is how the command is given an empty list.
        return [value] if isinstance(value, str) else [] if value == ["[]"] else value

    @field_validator("order_by", "max_group_tokens", "merge_prompt")
    @classmethod
    def _needs_groups(cls, value: object, info: ValidationInfo) -> object:
        if value and info.data.get("group_by", []) is None:
            raise ValueError("it needs `group_by`. For one answer about the whole table, give group_by=[]")
        return value

    @field_validator("attachments", "on_change")
    @classmethod
    def _needs_single_rows(cls, value: object, info: ValidationInfo) -> object:
        if value and value != "redo" and info.data.get("group_by") is not None:
            mend = "Answer each file first, then group that output" if isinstance(value, list) else "Leave it at redo"
            raise ValueError(f"it does not work with `group_by`. {mend}")
        return value

    @field_validator("attachments_root")
    @classmethod
    def _needs_attachments(cls, value: object, info: ValidationInfo) -> object:
        if value is not None and not info.data.get("attachments", True):
            raise ValueError("it needs `attachments`, which names the column of paths")
        return value

    @field_validator("attachments_root", "staging_path")
    @classmethod
    def _is_one_folder(cls, value: object) -> object:
        if value is not None and len(paths_of(value)) != 1:
            raise ValueError("give one folder")
        return None if value is None else paths_of(value)[0]

    @model_validator(mode="after")
    def _suits_its_kind_of_answer(self) -> Self:
        if self.distill and (self.group_by is not None or self.attachments):
            raise BatchError("`distill` learns from single rows of text. Remove `group_by` or `attachments`.")
        if not self.embed:
            if self.dimensions or self.task_type:
                raise BatchError("`dimensions` and `task_type` are for embeddings. Remove them, or give embed=True.")
            return self
        fields = type(self).model_fields
        given = [n for n in NOT_FOR_EMBEDDINGS if getattr(self, n) != fields[n].get_default(call_default_factory=True)]
        if given:
            raise BatchError(f"Embeddings take no {', '.join(f'`{name}`' for name in given)}. Remove that.")
        if self.on_change == "keep":
            raise BatchError("on_change=keep would mix vectors that can't be compared. Choose redo or fail.")
        return self if parse_model(self.model, True).host.has_batches else self.model_copy(update={"tier": "standard"})

    def stored(self) -> str:
        kept = StoredOptions.model_construct(**{name: getattr(self, name) for name in StoredOptions.model_fields})
        return kept.model_dump_json(exclude_defaults=True)
