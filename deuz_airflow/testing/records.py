"""What the simulator is asked, what it is told to answer, and what it keeps."""

import zlib
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, Literal

import msgspec
from msgspec import Struct

from .wire import Rejection

Outcome = Literal["succeeded", "truncated", "refused", "filtered", "empty", "errored", "expired", "cancelled"]
ANSWERED = frozenset({"succeeded", "truncated", "refused", "filtered", "empty"})
ATTACHMENT_TOKENS = 250


class Answer(Struct, frozen=True):
    """What an `answer` function returns to control more than the text. Whatever is left out is made up."""

    text: Any = None
    """A string, or a dict, list or pydantic model to be written as JSON. For an embedding, a list is its vector."""
    input_tokens: int | None = None
    """Includes cache reads and writes, on every provider."""
    output_tokens: int | None = None
    """Includes reasoning, on every provider. A count given here is reported as it is, even above max_output_tokens."""
    cached_input_tokens: int = 0
    cache_write_tokens: int = 0
    cache_write_long_tokens: int = 0
    """The part of `cache_write_tokens` with the longer lifetime."""
    reasoning_tokens: int = 0
    outcome: Outcome = "succeeded"
    status_code: int = 500
    """The HTTP status of an `errored` request."""
    error: str = "The server had an error while processing your request."
    error_code: str | None = None
    """The provider's own code for that error, such as Azure's `content_filter`."""
    reason: str | None = None
    """The provider's own word: Anthropic's refusal category, Gemini's block reason, or else the finish reason."""
    draft: str | None = None
    """An earlier message in the same reply, on OpenAI Responses."""
    report_usage: bool = True
    chunks: bool = False
    """On Chat, the content is a list: a thinking chunk, and then the text in two."""
    reasoning_apart: bool = False
    """In OpenAI's formats, the output count leaves reasoning out, and only the total has it."""
    readable: bool = True
    """False puts the text in a shape that no client knows. The usage stays as it is."""


class Settings(Struct, frozen=True):
    """The part of a request body that rows usually share."""

    api: Literal["responses", "chat", "messages", "generateContent", "converse", "embeddings"]
    model: str
    max_output_tokens: int | None = None
    schema: dict[str, Any] | None = None
    tool: str | None = None
    """The name of a forced tool, whose input `schema` then describes."""
    cache_mode: str | None = None
    """With no mark in the request, `implicit` caches the whole prompt, and `free` the instructions at no charge."""
    cache_long: bool = False
    dimensions: int | None = None
    """Of an embedding, where the request names them."""
    cuts: bool = False
    """An input that is too long is cut, and not refused."""
    packed: bool = False
    """The vector is wanted in base64."""


class ModelRequest(Struct, gc=False):
    """One request to a model, in a batch or direct."""

    settings: Settings
    raw_body: bytes = b"{}"
    prompt: str = ""
    """The text of all messages but the instructions, joined by line ends."""
    instructions: str | None = None
    attachments: int = 0
    attachment_tokens: int | None = None
    """For all attachments, where the model bills them by their size."""
    cache_prefix: str | None = None
    rejection: Rejection | None = None
    custom_id: str | None = None
    keyed: bool = False
    """On Vertex, whether its line had a `key`. Otherwise `custom_id` comes from a label."""
    batch_id: str | None = None
    outcome: Outcome | Literal["pending"] = "pending"
    text: str | None = None
    """The answer, once there is one."""
    billed: bool = False
    cost_usd: Decimal = Decimal(0)

    @property
    def model(self) -> str:
        return self.settings.model

    @property
    def schema(self) -> dict[str, Any] | None:
        return self.settings.schema

    @property
    def tier(self) -> Literal["batch", "standard"]:
        return "standard" if self.batch_id is None else "batch"

    @property
    def body(self) -> Any:
        return msgspec.json.decode(self.raw_body)

    @property
    def prompt_tokens(self) -> int:
        text = count_tokens(self.prompt) + count_tokens(self.instructions or "")
        return max(1, text + (self.attachment_tokens or self.attachments * ATTACHMENT_TOKENS))


class Tokens(Struct, frozen=True, gc=False):
    """As in `Answer`, `input` includes cache reads and writes, and `output` includes reasoning."""

    input: int = 0
    output: int = 0
    cached: int = 0
    written: int = 0
    written_long: int = 0
    reasoning: int = 0


class Result(Struct, gc=False):
    """An `Answer` with its text and token counts filled in, ready for a host to write in its own format."""

    outcome: Outcome
    id: str
    at: int
    model: str
    answer: Answer = Answer()
    text: str = ""
    tokens: Tokens = Tokens()
    error: Rejection | None = None
    vector: Any = None
    """An embedding, as a numpy array."""

    @property
    def failure(self) -> Rejection | None:
        """The error, also of an outcome that a direct call or a host has no word for."""
        return None if self.outcome in ANSWERED else self.error or Rejection(504, "The request timed out.")


@dataclass
class File:
    """An upload or a result file."""

    id: str
    host: str
    account: str
    name: str
    purpose: str
    size: int
    created_at: float
    expires_at: float
    packed: bytes = field(repr=False)
    """Compressed, so that the files of millions of rows fit in memory."""

    @property
    def content(self) -> bytes:
        return zlib.decompress(self.packed)


def count_tokens(text: str) -> int:
    return (len(text.encode(errors="replace")) + 3) // 4
