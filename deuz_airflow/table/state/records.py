"""What the journal says about one output. These structs are the stored format: see `journal.FORMAT`.

Money is in picodollars, times are Unix seconds, and lists of rows are packed by `packing.pack`.
"""

from enum import StrEnum
from functools import lru_cache
from typing import Any, ClassVar, Literal

from msgspec import Struct, field
from msgspec.structs import replace

from deuz_airflow.core.billing.limits import Limit
from deuz_airflow.core.billing.prices import Tier
from deuz_airflow.core.billing.records import Amount
from deuz_airflow.core.money import to_usd
from deuz_airflow.table.options import StoredOptions
from deuz_airflow.table.state.experience import Experience, Lessons
from deuz_airflow.table.state.packing import unpack

Phase = Literal["intent", "open", "ended", "void"]

_BATCHES_LEARNED_FROM = 32
"""So that sending a batch does not cost more with each that has been sent."""
_parse_options = lru_cache(maxsize=8)(StoredOptions.model_validate_json)


class _Stored(Struct, frozen=True, omit_defaults=True):
    """A field's `name`, where it has one, is what it is stored as."""


class Claim(_Stored, frozen=True):
    """Who is working on an output."""

    UNNAMED: ClassVar[str] = "run_table"
    """The owner of runs that are started outside Airflow."""

    owner: str
    """The task."""
    run_id: str
    generation: str = field(default="", name="attempt")
    """The same over retries, and different after a clear."""

    @property
    def is_unnamed(self) -> bool:
        return self.owner == self.UNNAMED

    def is_same_run(self, other: "Claim") -> bool:
        return (self.owner, self.run_id) == (other.owner, other.run_id)


class Bill(_Stored, frozen=True):
    """What one or more ended batches cost."""

    pico: int = 0
    tokens: int = 0
    unknown_pico: int = 0
    unknown_tokens: int = 0
    input_tokens: int = 0
    unpriced: int = 0
    """Answers whose cost is not known."""
    saved_pico: int = 0
    """How much less than the standard price it came to."""
    stray_pico: int = 0
    """The part of `pico` that was for lines which belong to no row."""
    cache_saved_pico: int = 0
    """How much more the same tokens would have cost with no prompt cache."""
    saved_unknown: int = 0
    cache_saved_unknown: int = 0
    """Answers for which there is no rate to work out the one saving, or the other."""

    @property
    def usd(self) -> float | None:
        return None if self.unpriced else to_usd(self.pico)

    @property
    def saved_usd(self) -> float | None:
        return None if self.saved_unknown or self.unpriced else to_usd(self.saved_pico)

    @property
    def cache_saved_usd(self) -> float | None:
        return None if self.cache_saved_unknown else to_usd(self.cache_saved_pico)

    def __add__(self, other: "Bill") -> "Bill":
        return Bill(*(getattr(self, name) + getattr(other, name) for name in self.__struct_fields__))


class Batch(_Stored, frozen=True):
    """One paid submission: a provider's batch, or a slice of direct calls. `lifecycle.py` says how it changes."""

    token: str
    phase: Phase
    model: str
    tier: Tier
    key_id: str
    count: int
    rows: bytes
    """Each request's row in the current plan, or -1. Empty once a later plan has accounted for the batch."""
    max_output_tokens: int = field(name="cap")
    estimated_tokens: int
    hold_pico: int
    hold_tokens: int
    sent_at: float
    upload_id: str | None = None
    batch_id: str | None = None
    foreign: list[str] = field(default_factory=list)
    """Ids of batches that looked like this one and proved to be someone else's."""
    cancelled: bool = False
    """We cancelled it, so its unfinished rows may be sent again."""
    ended_at: float | None = None
    provider_state: str | None = None
    bill: Bill = Bill()
    statuses: dict[str, int] = field(default_factory=dict)
    resend: bytes = field(default=b"", name="again")
    """The positions of the requests that are worth another attempt."""
    uncounted: bytes = field(default=b"", name="spared")
    """The positions that don't count towards `max_attempts`, because we or an outage cut them short."""
    fatal: str | None = None
    """Why the account can take no more requests."""
    queue_full_streak: int = field(default=0, name="refusals")
    """How many full queues in a row led up to this batch, its own included."""
    queue_full: bool = False
    queue_limit: int | None = None
    retry_after: float = 0
    provider_ahead: float | None = None
    """By how many seconds the provider's clock was ahead of the one that gave `sent_at`, if that was known."""
    first_sought_at: float | None = None
    """Where it was not: when the batch was first looked for, by the provider's clock."""
    failed_reads: int = 0
    """How many times its results came incomplete since the run last stopped for that."""
    read_failed_at: float | None = None
    abandoned: bool = False
    """A person has agreed that the requests whose results still can't be read are sent again."""
    tight: bool = False
    """Its `max_output_tokens` is lower than the user's, so that more rows fit the budget."""
    cut_short: bytes = b""
    """The positions that this may have cost their answer. They are sent again with more room."""
    cuts: int = 0
    """Where it is made of rows that were cut short, how often each has been."""
    failed: int = 0
    """About how many of its requests ended for good with no usable answer."""
    embeds: bool = False
    seen: Experience = Experience()
    """What was sent, and once it has ended, what its replies showed."""

    @property
    def is_wanted(self) -> bool:
        """Whether the current plan has a row for any of its requests."""
        return bool((unpack(self.rows) >= 0).any())

    @property
    def in_flight(self) -> bool:
        return self.phase in ("intent", "open")

    @property
    def received_at(self) -> float:
        """`sent_at` by the provider's clock, where that is known. It decides which day's rates apply."""
        return self.sent_at + (self.provider_ahead or 0)

    def dated(self, at: float | None) -> "Batch":
        """For one that was sent while the provider did not tell the time. `at` is the nearest that it told later."""
        return replace(self, provider_ahead=at - self.sent_at) if self.provider_ahead is None and at else self

    @property
    def name(self) -> str:
        return f"{int(self.sent_at)}-{self.token}"

    @property
    def holds_file(self) -> str:
        return f"sent-{self.name}.arrow"


class Origin(StrEnum):
    """Where the answers in a file came from."""

    SENT = "sent"
    PUBLISHED = "kept"
    BORROWED = "borrowed"
    """From `reuse_from`."""
    UNUSED = "spare"
    """Paid for by an earlier run, whose output had no row for them."""
    LOCAL = "local"
    """The classifier's, under `distill`. They are kept apart, so that they never pass for the model's."""


class AnswerFile(_Stored, frozen=True):
    name: str
    origin: Origin
    rows: int
    size: int
    """Bytes in memory."""
    ignored: bool = False
    """Set while a `fresh` run passes these answers over."""
    batches: tuple[str, ...] = ()
    """The token of the batch that they came from. For an output, those that were in flight when it was read in."""
    agreement: float | None = None
    """For local answers, what was promised of them."""


class Definition(_Stored, frozen=True):
    """A job, as the column `job` names it."""

    id: str
    fields: list[str]
    """Of its schema, without any prefix."""
    columns: list[str] = field(default_factory=list)
    """Those that its prompt names. None are known of a prompt that is given the whole row."""


class Merges(_Stored, frozen=True):
    """A file with the prompts of one level of merges, each in a chunk of its own."""

    name: str
    rows: bytes
    sizes: bytes


class Plan(_Stored, frozen=True):
    """One reading of the source, whose snapshot is in files named after `id`.

    With `group_by`, each of its rows is one request of a group: see `Tree`.
    """

    id: str
    options_json: str = field(name="options")
    live: dict[str, str]
    """Fingerprints of the `LiveOptions` that were given."""
    fingerprints: dict[str, str] = field(name="shape")
    """One for each option that affects the answers, to say what changed."""
    instructions: str | None
    max_output_tokens: int = field(name="cap")
    """As it is sent, which may be lower than the option."""
    rows: int = 0
    chunk_starts: bytes = b""
    partial: bool = False
    """Made with `limit` or `sample`."""
    digest: str = ""
    """A hash of all its requests, in order."""
    unordered_digest: str = ""
    filled_cells: dict[str, int] = field(default_factory=dict)
    """For each column that its templates name, how many cells are not empty."""
    simulated: bool = False
    """Its answers are the simulator's."""
    sources: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    shared_caps: dict[str, Limit] = field(default_factory=dict)
    """Only for the report. Each process goes by the limits that it is given."""
    definitions: list[Definition] = field(default_factory=list)
    """Its own, and then those of the earlier jobs whose answers it keeps."""
    cell_columns: list[str] = field(default_factory=list)
    """By which a later run can tell whether a row has been edited."""
    hashes_cells: bool = False
    """Whether the last of its `rows` columns is a hash of those cells."""
    job: str = ""
    """A fingerprint of the model, its settings, the schema, and the templates as they are written."""

    staging: str | None = None
    """The folder in which its batches' files are staged, for a host that needs one."""

    groups: int | None = None
    grouped_rows: int | None = None
    """How many of the source's rows are in those groups."""
    merges: list[Merges] = field(default_factory=list)
    has_attachments: bool = False
    unread: bytes = b""
    """The rows whose attachments are not in the snapshot, since they had answers."""

    @property
    def output_rows(self) -> int:
        return self.rows if self.groups is None else self.groups

    @property
    def options(self) -> StoredOptions:
        return _parse_options(self.options_json)

    def file(self, part: Literal["rows", "requests", "index", "digests"]) -> str:
        return f"plan-{self.id}-{part}.arrow"

    @property
    def files(self) -> list[str]:
        snapshot = [self.file("rows"), self.file("requests"), self.file("index")]
        return [*snapshot, *(each.name for each in self.merges), *self.lasting_files]

    @property
    def lasting_files(self) -> list[str]:
        """Those that the next plan reads."""
        return [self.file("digests")] * self.has_attachments


class Receipt(_Stored, frozen=True):
    """Says what an output answered, for as long as the state does not hold those answers itself."""

    version: str
    """Of the output: see `Footer.version`."""
    file: str | None
    """Names its succeeded rows. Format 1 kept no such file, so there `digest` and `failed` stand in."""
    since: float | None = None
    """When a later output took its place, by the provider's clock."""
    digest: str = ""
    failed: int = 0


class Distilled(_Stored, frozen=True):
    """How far a run with `distill` has come. The classifier is not stored, but trained anew for each step."""

    key: str
    """A fingerprint of the requests and the option, so that it outlasts a clear unless they change."""
    rows: int
    """That the run has to answer."""
    rounds: int = 0
    sent: bytes = b""
    is_random: bool = False
    """Whether all that were sent are a random sample, and so can serve as the canary."""
    checked: bytes = b""
    """The random sample, once it is drawn. A row is in it as often as it was hit."""
    summary: dict[str, Any] | None = None
    """Once the local answers are settled."""
    file: str | None = None
    """The one that holds them."""


class Run(_Stored, frozen=True):
    claim: Claim
    started_at: float
    plan: Plan
    phase: Literal["open", "publishing", "published"] = "open"
    todo: bytes = b""
    """The rows that this run's rounds have taken, whether sent yet or not."""
    waiting: bytes = b""
    """The unanswered rows that no round has taken yet."""
    blocked: bytes = b""
    """The unanswered merges that have no prompt yet, since it is made of other rows' answers."""
    long_rows: bytes = b""
    """Those whose answer was truncated before this plan was matched."""
    experience: Experience | None = None
    """What earlier runs showed, if this job has succeeded before."""
    fallback_at: float | None = None
    fell_back: bool = False
    """A worker has acted on `fallback_at`, so one whose clock is behind must not send batches again."""
    freshened: bool = False
    """`fresh` has been applied, so a clear does not pay a third time."""
    earlier_bill: Bill = Bill()
    """What this run had spent before another took the output over for a time."""
    collect_generation: str | None = field(default=None, name="collector_attempt")
    notes: list[str] = field(default_factory=list)
    """Warnings that came up when the plan was matched."""
    stopped: str | None = None
    """Why nothing more is sent until a task is cleared."""
    error: str | None = None
    """What ended the last try. Unlike `stopped`, it holds no later try back."""
    timed_out: bool = False
    """That error was only the end of `wait_timeout`, so any open batch goes on at the provider."""
    ended_at: float | None = None
    first_plan: str = ""
    """Tells this run from an earlier turn of the same one, between which another had the output."""
    staged: str | None = None
    """The name of the finished output while it lies in the state folder."""
    unused: AnswerFile | None = field(default=None, name="spare")
    receipts: list[Receipt] = field(default_factory=list)
    """Those of the header, as they will be once the staged output is in place."""
    summary: dict[str, Any] | None = None
    distilled: Distilled | None = None

    def is_past_fallback(self, now: float) -> bool:
        return self.fell_back or (self.fallback_at is not None and now >= self.fallback_at)


class PastRun(_Stored, frozen=True):
    claim: Claim
    bill: Bill
    freshened: bool


class Header(_Stored, frozen=True):
    """The part of the state that changes a few times a run."""

    run: Run
    past_runs: list[PastRun] = field(default_factory=list)
    imported: str | None = None
    """The version of the published output that is among the answer files."""
    receipts: list[Receipt] = field(default_factory=list)
    """Oldest first. There are several only where a consumer takes each output away."""
    sweeps: int = 0
    """How often the files of plans that nobody had adopted were removed."""
    experience: Experience | None = None
    """Of the last job that succeeded. Its output has it too, but may have been taken away."""


class State(_Stored, frozen=True):
    header: Header
    batches: dict[str, Batch] = field(default_factory=dict)
    """This run's, by token, in the order sent."""
    answers: list[AnswerFile] = field(default_factory=list)
    """Oldest first."""

    @property
    def run(self) -> Run:
        return self.header.run

    @property
    def options(self) -> StoredOptions:
        return self.run.plan.options

    def with_run(self, run: Run) -> "State":
        return replace(self, header=replace(self.header, run=run))

    @property
    def in_flight(self) -> list[Batch]:
        return [batch for batch in self.batches.values() if batch.in_flight]

    @property
    def held(self) -> Amount:
        in_flight = self.in_flight
        return Amount(sum(batch.hold_pico for batch in in_flight), sum(batch.hold_tokens for batch in in_flight))

    @property
    def awaited(self) -> list[Batch]:
        """What must end before the output is published. A preview leaves the full run's other batches alone."""
        return [batch for batch in self.in_flight if not self.run.plan.partial or batch.is_wanted]

    @property
    def accepted(self) -> list[Batch]:
        """The batches that the provider took, open or ended."""
        return [batch for batch in self.batches.values() if batch.phase == "open" or batch.statuses]

    @property
    def bill(self) -> Bill:
        return sum((batch.bill for batch in self.batches.values() if batch.phase == "ended"), self.run.earlier_bill)

    @property
    def lessons(self) -> Lessons:
        job = self.run.plan.job
        seen = [batch.seen for batch in self.batches.values() if batch.seen.answers and batch.seen.job == job]
        return Lessons(self.run.experience, sum(seen[-_BATCHES_LEARNED_FROM:], Experience(job)))

    @property
    def files(self) -> set[str]:
        """Every file in the state folder that is still needed, apart from the journal."""
        names = {file.name for file in self.answers} | {batch.holds_file for batch in self.in_flight}
        names.update(self.run.plan.lasting_files if self.run.phase == "published" else self.run.plan.files)
        if self.run.staged:
            names.add(self.run.staged)
        if self.run.unused:
            names.add(self.run.unused.name)
        return names | {receipt.file for receipt in self.header.receipts + self.run.receipts if receipt.file}
