"""The simulator as a test sees it."""

from decimal import Decimal
from typing import Literal, Self, get_args

from .backend import Backend
from .batch import Batch
from .credentials import MAIN_ACCOUNT
from .records import File, ModelRequest, Settings
from .router import HOSTS, Router
from .server import Server
from .switches import Cut, Damage, DamageKind, Dribble, Failure, Garble, GarbleKind, Stall, Switches
from .transport import Transport
from .wire import Call, Operation, Pace


class Simulator(Switches):
    """Every supported provider in one process, with a bill and fault switches.

    As a context manager it serves real HTTP on 127.0.0.1. `transport` reaches it without that. Every argument is
    also an attribute, which can be set while it runs.
    """

    def __post_init__(self) -> None:
        self._backend = Backend(self)
        self._router = Router(self._backend)
        self._server: Server | None = None
        self.transport = Transport(self._router)
        # Nothing can listen on port 0, so until the server starts, a client that misses the transport fails at once.
        self.url = "http://127.0.0.1:0"

    def __setattr__(self, name: str, value: object) -> None:
        # A misspelt switch would otherwise leave a test passing without its fault.
        if not name.startswith("_") and name not in {*Switches.__annotations__, "url", "transport"}:
            raise AttributeError(f"The simulator has no switch named {name!r}.")
        super().__setattr__(name, value)

    def __enter__(self) -> Self:
        self._server = Server(self._router, self.port)
        self.url, self._backend.other_url = self._server.url, self._server.other_url
        return self

    def __exit__(self, *_: object) -> None:
        if self._server:
            self._server.stop()
            self._server = None
        error, self._backend.models.answer_error = self._backend.models.answer_error, None
        if error:
            raise error

    def base_url(self, model: str) -> str:
        """The base URL for a model such as `azure:my-deployment`, as that vendor's SDK takes it."""
        return self.url + HOSTS[_host_name(model)].base_path

    @property
    def other_url(self) -> str:
        """The second origin, to which `elsewhere` points."""
        return self._backend.other_url

    # What happened

    @property
    def requests(self) -> list[ModelRequest]:
        """Every model request that was accepted, in the order of arrival."""
        return list(self._caught_up().requests)

    @property
    def batches(self) -> list[Batch]:
        """Every batch that a client created, also those that then failed validation."""
        return [batch for batch in list(self._caught_up().batches.values()) if not batch.foreign]

    @property
    def bill(self) -> float:
        """The dollars owed so far."""
        return float(sum((batch.cost_usd for batch in self.batches), Decimal(0)) + self._backend.direct_usd)

    @property
    def calls(self) -> list[Call]:
        return self._router.calls

    @property
    def files(self) -> dict[str, File]:
        """The uploads that are still stored, by id."""
        with self._backend.lock:
            return {file.id: file for file in self._backend.uploads()}

    @property
    def tokens(self) -> list[str]:
        """Every token and temporary secret that was given out."""
        return list(self._backend.credentials.given_out)

    def _caught_up(self) -> Backend:
        with self._backend.lock:
            self._backend.catch_up()
        return self._backend

    # Faults. `times=None` means until `heal`.

    def fail(
        self,
        operation: Operation,
        *,
        times: int | None = 1,
        status: int = 500,
        after_effect: bool = False,
        drop: bool = False,
        retry_after: float | None = None,
        message: str = "The simulator was told to fail this call.",
        code: str | None = None,
    ) -> None:
        """Answer the next calls of a kind with an error, or `drop` them. With `after_effect` they still happen."""
        _check_choice(operation, Operation)
        self._backend.faults.append(Failure(times, operation, status, after_effect, drop, retry_after, message, code))

    def cut_download(
        self, where: Literal["mid-line", "line-end"] = "mid-line", *, times: int | None = 1, content_length: bool = True
    ) -> None:
        """End the next downloads halfway. Without `content_length` nothing in HTTP shows that they are short."""
        _check_choice(where, Literal["mid-line", "line-end"])
        self._backend.faults.append(Cut(times, where, content_length))

    def garble(self, operation: Operation, kind: GarbleKind, *, times: int | None = 1) -> None:
        """Let the next calls of a kind happen, and answer 200 with a web page, nothing, or an error in JSON."""
        _check_choice(operation, Operation)
        _check_choice(kind, GarbleKind)
        self._backend.faults.append(Garble(times, operation, kind))

    def garble_download(self, kind: GarbleKind, *, times: int | None = 1) -> None:
        self.garble("download", kind, times=times)

    def dribble(
        self,
        operation: Operation,
        part: Literal["headers", "body"] = "body",
        *,
        times: int | None = 1,
        size: int = 1,
        seconds: float = 1,
    ) -> None:
        """Send the replies to the next calls of a kind `size` bytes every `seconds`, from their `part` on."""
        _check_choice(operation, Operation)
        _check_choice(part, Literal["headers", "body"])
        self._backend.faults.append(Dribble(times, operation, part, Pace(size, seconds)))

    def damage(self, kind: DamageKind, *, times: int | None = 1, prompt: str | None = None) -> None:
        """Spoil the result lines of the next rows to finish, or of the next whose prompt contains `prompt`."""
        _check_choice(kind, DamageKind)
        self._backend.faults.append(Damage(times, kind, prompt))

    def stick(
        self, fraction: float = 0, *, times: int | None = 1, then: Literal["expired", "failed"] | None = None
    ) -> None:
        """Stop the next batches at a share of their rows, until they expire. With `then`, they end in that state."""
        if then is not None:
            _check_choice(then, Literal["expired", "failed"])
        self._backend.faults.append(Stall(times, fraction, then))

    def release(self) -> None:
        """Let stuck batches go on, and stick no more."""
        with self._backend.lock:
            for batch in self._caught_up().batches.values():
                batch.stall = None
            self._backend.faults = [fault for fault in self._backend.faults if not isinstance(fault, Stall)]

    def expire(self) -> None:
        """End every open batch now, as if its window had closed."""
        with self._backend.lock:
            for batch in self.batches:
                if not batch.ended:
                    self._backend.end(batch, "expired")

    def archive(self) -> None:
        """Drop the results of every ended batch, as providers do after some weeks."""
        with self._backend.lock:
            for file in self._caught_up().files.values():
                if file.purpose == "batch_output":
                    file.expires_at = self._backend.now()
            self._backend.buckets.remove_results()

    def heal(self) -> None:
        """Forget the faults that have not happened yet."""
        self._backend.faults = []

    def add_key(self, *, same_account: bool = False) -> str:
        """Another valid key. Unless it is for the same account, it sees none of the others' batches and files."""
        return self._backend.credentials.new_key(same_account)

    def new_token(self) -> str:
        """A bearer token for Vertex and Azure, which expires after `token_seconds`."""
        return self._backend.credentials.new_token()

    def add_foreign_batch(self, model: str, count: int, *, stuck: bool = False) -> Batch:
        """Someone else's batch under the same key. It is listed and fills the queue, but is not on the bill."""
        host = HOSTS[_host_name(model)]
        settings = Settings("chat", model.partition(":")[2])
        requests = [ModelRequest(settings, prompt=f"Question {n}", custom_id=f"theirs-{n}") for n in range(count)]
        with self._backend.lock:
            batch = self._backend.new_batch(host, MAIN_ACCOUNT, requests, {})
            batch.foreign, batch.stall = True, Stall(None, 0, None) if stuck else None
            self._backend.start(batch)
        return batch


def _host_name(model: str) -> str:
    name = model.partition(":")[0].removesuffix("-chat")
    if name not in HOSTS:
        raise ValueError(f"The model {model!r} must start with one of {', '.join(HOSTS)} or openai-chat, and a colon.")
    return name


def _check_choice(value: str, choices: object) -> None:
    if value not in get_args(choices):
        raise ValueError(f"{value!r} is not one of {', '.join(get_args(choices))}.")
