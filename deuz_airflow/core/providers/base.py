"""What a provider module supplies: a `Protocol` for request and reply bodies, and a `BatchApi` for the calls."""

import math
from abc import ABC, abstractmethod
from base64 import b64encode
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import IO, Any, ClassVar, Literal, NamedTuple, TypeVar
from urllib.parse import quote

import msgspec

from deuz_airflow.core.providers.capabilities import Capabilities
from deuz_airflow.core.providers.codec import decode
from deuz_airflow.core.providers.hosts import ModelRef
from deuz_airflow.core.providers.listing import Listing, read_entries
from deuz_airflow.core.types.batches import BatchStatus
from deuz_airflow.core.types.replies import Reply, Usage
from deuz_airflow.core.types.requests import (
    CacheWrite,
    Embedding,
    ImagePart,
    Message,
    Part,
    PdfPart,
    RequestSettings,
    TextPart,
)

T = TypeVar("T")
Json = dict[str, Any]

BLOCK_BYTES = 1 << 20
ID = b"\0"
"""Stands for a request's id in its line. No text can pass for it, since JSON escapes that byte."""


class Wire(msgspec.Struct, gc=False):
    """A provider's JSON object. Subclasses name only the fields that we read, and the decoder skips the rest."""


class Metered(Wire):
    """A reply's usage object."""

    def normalized(self) -> Usage | None:
        raise NotImplementedError

    def cost_pico(self) -> int | None:
        """The host's own figure, where it gives one."""
        return None


@dataclass(frozen=True)
class OutputFormat:
    """An output schema in the provider's subset."""

    name: str
    description: str | None
    schema: Json
    as_tool: bool

    @property
    def described(self) -> Json:
        """For a provider that has no field for the description beside the schema."""
        return self.schema | present(description=self.description)


@dataclass(frozen=True)
class Recipe:
    """All that the requests of one writer share, already fitted to the model."""

    model: str
    settings: RequestSettings
    can: Capabilities
    output: OutputFormat | None
    json_object: bool
    """Ask for a JSON object without giving the provider a schema to enforce."""
    cache: CacheWrite
    options: Json
    direct: bool
    """The requests never go in a batch."""
    embedding: Embedding | None


class MarkedText(TextPart):
    """Text that ends what a provider is asked to cache."""

    cache: CacheWrite


Write = Callable[[Recipe, str | None, list[Message]], Json]
"""Builds a request's body from the recipe, the instructions and the turns."""


class Packing(NamedTuple):
    """How one direct call asks for the embeddings of several texts."""

    join: Callable[[Sequence[bytes]], bytes]
    """From the requests' bodies to the call's."""
    vectors: Callable[[Any], list[str]]
    """From its decoded reply, in the order of the requests."""


@dataclass(frozen=True, kw_only=True)
class Protocol:
    """How one API spells a request and its reply, in a batch and in a direct call alike."""

    dialect: Literal["openai", "anthropic", "gemini"]
    path: str
    """Of a direct call, under the base URL."""
    write: Write
    body: msgspec.json.Decoder[Any]
    read_body: Callable[[Any], Reply]
    line: msgspec.json.Decoder[Any]
    """Decodes a result line to a struct that has `custom_id`."""
    read_line: Callable[[Any], Reply]
    body_in_line: tuple[str, ...]
    """The keys that lead from a result line to its body."""
    ids_in_line: tuple[tuple[str, ...], ...] = (("custom_id",),)
    """The same for each place where its id may be."""
    usage: type[Metered]
    usage_key: str = "usage"
    takes_cache_marks: Callable[[Capabilities], bool] = lambda _: False
    dearest_cache_write: Callable[[Recipe], CacheWrite] = lambda _: None
    """The worst that a request can be charged for writing a prompt cache, which its hold has to cover."""
    option_names: Callable[[Json], Iterable[str]] = list
    """The settings that `provider_options` names, at any depth. It may refuse those that the API lacks."""
    batch_schema: Callable[[Json], Json | None] = lambda schema: schema
    """The dialect's schema as a batch takes it, or None where it takes none like that."""
    packing: Packing | None = None
    stop_sequences: bool = True
    long_cache: bool = True
    least_output_tokens: int = 1
    """The lowest `max_output_tokens` that every model takes."""


@dataclass(frozen=True)
class Payload:
    """A spooled batch, sent in large pieces. It can be iterated again, so that a call can be repeated."""

    file: IO[bytes]
    size: int
    closing: bytes
    """What follows the file's bytes. `size` includes it."""

    def __iter__(self) -> Iterator[bytes]:
        self.file.seek(0)
        while block := self.file.read(BLOCK_BYTES):
            yield block
        if self.closing:
            yield self.closing


@dataclass(frozen=True)
class Call:
    """One HTTP request, without credentials."""

    method: Literal["GET", "POST", "DELETE"]
    url: str
    params: Mapping[str, str | int] | None = None
    headers: Mapping[str, str] = field(default_factory=dict)
    content: bytes | Payload | None = field(default=None, repr=False)
    form: Mapping[str, str] | None = None
    files: Mapping[str, tuple[str, IO[bytes], str]] | None = None
    patience: float = math.inf
    """Seconds to wait for it at most, where that is less than usual."""
    starts_by: float = math.inf
    """The time after which it must not be sent."""


class Response(NamedTuple):
    """The successful answer to a `Call`."""

    content: bytes
    headers: Mapping[str, str]


Flow = Generator[Call, Response, T]
"""Several calls in a row, where each depends on the answer to the last."""


class Download(NamedTuple):
    """Where some of a batch's results are: a JSONL file, or with `read_page` the first of several JSON pages."""

    call: Call
    read_page: Callable[[bytes], tuple[list[msgspec.Raw], Call | None]] | None = None


class Framing(NamedTuple):
    """How lines are wrapped and joined. Without an `opening` they are JSONL; with one, items of a JSON array."""

    before_body: bytes
    """It has `ID` in it."""
    opening: bytes = b""
    closing: bytes = b""
    position: bytes = b"%d"
    """How an id ends."""


@dataclass(frozen=True)
class Place:
    """Where a host's API is, and in a cloud, under what."""

    url: str
    direct_url: str
    project: str = ""
    location: str = ""
    batch_role_arn: str = ""


class _Paging(Wire):
    next_cursor: str | None = None


class _Listing(Wire):
    data: list[msgspec.Raw]
    has_more: bool = False
    paging: _Paging | None = None


_LISTING = msgspec.json.Decoder(_Listing)


class BatchApi(ABC):
    """The calls of one batch API, for one model at one base URL. The defaults are the routes that most have."""

    batch_decoder: ClassVar[msgspec.json.Decoder[Any]]
    """Gives a batch object that has `normalized()`."""
    path: ClassVar[str] = "batches"
    labelled: ClassVar[bool] = True
    """False where a batch has no field for our token, so that only its result ids prove whose it is."""
    drops_requests: ClassVar[bool] = False
    """It may report a request as cancelled in a batch that nobody cancelled."""
    lists_failures: ClassVar[bool] = True
    """False where it is not known that a request which failed gets a line."""
    bills_unreturned: ClassVar[bool] = False
    """A batch that stops early may charge for requests whose results it does not return."""
    repeats_lines: ClassVar[bool] = False
    """A batch that stops early may give a request a line in more than one file."""
    idempotent: ClassVar[bool] = False
    """A create call that is repeated soon makes no second batch."""

    def __init__(self, model: ModelRef, place: Place) -> None:
        self.model = model
        self.place = place
        self.url = place.url

    @staticmethod
    def id_start(token: str) -> str:
        """What comes before the position in each request's id."""
        return f"{token}-"

    @staticmethod
    @abstractmethod
    def framing(model: ModelRef) -> Framing: ...

    @abstractmethod
    def create(self, payload: Payload, token: str, upload_id: str | None, display_name: str | None) -> Call: ...

    def status(self, batch_id: str) -> Call:
        return Call("GET", f"{self.url}/{self.path}/{segment(batch_id)}")

    def read_status(self, content: bytes) -> BatchStatus:
        """Read the answer to `create` or `status`."""
        status: BatchStatus = decode(self.batch_decoder, content).normalized()
        return status

    def listing(self, size: int, cursor: str | None) -> Call:
        size_name, cursor_name = self.model.host.paging
        sized = {size_name: size} if size_name else {}
        return Call("GET", f"{self.url}/{self.path}", present(**sized, **{cursor_name: cursor}))

    def read_listing(self, cursor: str | None, content: bytes) -> Listing:
        """`cursor` is the one that this page was asked for with."""
        page = decode(_LISTING, content)
        batches, odd, last_id = read_entries(page.data, self.read_status)
        if page.paging:
            return Listing(batches, odd, page.paging.next_cursor or None)
        if page.has_more and page.data and last_id is None:
            raise msgspec.ValidationError("no batch on the page has an id to go on from")
        return Listing(batches, odd, last_id if page.has_more else None)

    def cancel(self, batch_id: str) -> Call:
        return Call("POST", f"{self.url}/{self.path}/{segment(batch_id)}/cancel")

    def download(self, ref: str) -> Download:
        """How to fetch one of a status's `result_refs` from the host."""
        raise NotImplementedError

    def models(self) -> Call:
        return Call("GET", f"{self.url}/models")

    def ask(self, path: str, body: bytes) -> Call:
        return Call("POST", self.url + path, content=body)


class FileBatchApi(BatchApi):
    """A batch API that takes its requests as an uploaded file."""

    @abstractmethod
    def upload(self, payload: Payload, token: str) -> Flow[str]: ...

    @abstractmethod
    def delete_upload(self, upload_id: str) -> Call: ...


class StagingBatchApi(BatchApi):
    """A batch API that reads and writes files in the user's bucket, in one folder for each batch.

    `create` is given that folder's URI as its `upload_id`, and an ended batch has it as its one `result_refs`.
    """

    INPUT, RESULTS = "/requests.jsonl", "/results/"
    name_pattern: ClassVar[str] = r"[^][*?#]+"
    """What it takes between two slashes of a path."""

    @abstractmethod
    def check(self) -> None:
        """Refuse settings under which no batch can be made."""

    @classmethod
    def refs(cls, results_uri: str) -> tuple[str, ...]:
        return (results_uri.rstrip("/").removesuffix(cls.RESULTS.rstrip("/")),) if results_uri else ()

    @abstractmethod
    def result_files(self, batch: BatchStatus, paths: list[str]) -> list[str]:
        """Which of the files in the results folder to read, and in what order."""

    def models(self) -> Call:
        """A free call that needs no further permission."""
        return self.listing(1, None)


def present(**fields: Any) -> Json:
    """The fields that are set. Providers treat a null differently from an absent key."""
    return {name: value for name, value in fields.items() if value is not None}


def segment(name: str) -> str:
    """An id as one segment of a URL's path."""
    return quote(name, safe="")


def content_of(turn: Message, spell: Callable[[Part], Json]) -> str | list[Json]:
    return turn.content if isinstance(turn.content, str) else list(map(spell, turn.content))


def base64(part: ImagePart | PdfPart) -> str:
    return b64encode(part.data or b"").decode()


def data_url(part: ImagePart | PdfPart) -> str:
    return part.url or f"data:{part.mime};base64,{base64(part)}"
