"""Everything about the simulator that a test can set, in the constructor or while it runs."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from deuz_airflow.core.clock import Clock

from .records import ModelRequest
from .wire import Call, Operation, Pace

DamageKind = Literal["corrupt", "null-id", "unknown-id", "repeated", "extra", "missing", "status-zero", "two-messages"]
GarbleKind = Literal["html", "empty", "json-error"]


@dataclass(eq=False, repr=False)
class Switches:
    """docs/maintaining.md describes each of these."""

    answer: Callable[[ModelRequest], Any] | None = None
    clock: Clock | None = None
    seed: int = 0
    batch_seconds: float = 0
    port: int = 0
    api_key: str = "simulated-key"
    secret_key: str = "simulated-secret"
    token_seconds: float = 3600
    storage: Any = None
    require_key: bool = True
    keep_requests: bool = True
    prices: Mapping[str, Mapping[str, Mapping[str, float]]] = field(default_factory=dict)
    deployments: Mapping[str, str] = field(default_factory=dict)
    missing_models: Collection[str] = ()
    cache_hit_rate: float = 1
    context_tokens: int | None = None

    max_requests: int | None = None
    max_bytes: int | None = None
    least_records: int = 100
    storage_bytes: int | None = None
    queue_tokens: int | None = None
    queue_requests: int | None = None
    queue_batches: int | None = None
    queue_taken: float = 0
    credit_rows: int | None = None

    finalizing_seconds: float = 0
    cancelling_seconds: float = 0
    rows_while_cancelling: int = 0
    latency: Mapping[Operation, float] = field(default_factory=dict)
    clock_skew: float = 0
    listing_delay: float = 0
    listing_order: Literal["newest", "oldest", "shuffled"] = "newest"
    page_size: int | None = None
    elsewhere: Collection[Literal["results_url", "redirect", "upload"]] = ()
    lying_counts: bool = False
    empty_file_ids: bool = False
    microsoft_samples: bool = False
    edit_batch: Callable[[dict[str, Any]], Any] | None = None
    omit_unfinished: bool = False
    gemini_long_names: bool = True
    gemini_inline_results: bool = False
    gemini_keeps_cancelled: bool = True
    gemini_ignores_batch_schema: bool = False
    bedrock_throttles_full_queue: bool = False
    vertex_echoes_key: bool = True
    on_call: Callable[[Call, Literal["before", "after"]], object] | None = None

    def __post_init__(self) -> None:
        """`Simulator` overrides this. The generated constructor calls it only if it is defined here."""


@dataclass
class Fault:
    times: int | None
    """How many more times it happens. None means without end."""


@dataclass
class Failure(Fault):
    operation: Operation
    status: int
    after_effect: bool
    drop: bool
    retry_after: float | None
    message: str
    code: str | None


@dataclass
class Cut(Fault):
    where: Literal["mid-line", "line-end"]
    content_length: bool


@dataclass
class Garble(Fault):
    operation: Operation
    kind: GarbleKind


@dataclass
class Dribble(Fault):
    operation: Operation
    part: Literal["headers", "body"]
    pace: Pace


@dataclass
class Damage(Fault):
    kind: DamageKind
    prompt: str | None


@dataclass
class Stall(Fault):
    fraction: float
    then: Literal["expired", "failed"] | None


F = TypeVar("F", bound=Fault)


def take(faults: Iterable[Fault], kind: type[F], applies: Callable[[F], bool] = lambda _: True) -> F | None:
    """The oldest fault of a kind that applies and is not used up. Taking it uses up one of its `times`."""
    for fault in faults:
        if isinstance(fault, kind) and fault.times != 0 and applies(fault):
            if fault.times is not None:
                fault.times -= 1
            return fault
    return None
