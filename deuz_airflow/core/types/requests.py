"""What a caller asks of a model, in the same terms for every provider."""

import mimetypes
import re
from typing import Annotated, Any, Literal, NamedTuple, Self
from urllib.parse import urlsplit

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    JsonValue,
    ModelWrapValidatorHandler,
    ValidationError,
    model_validator,
)

from deuz_airflow.core.errors import BatchError

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
CacheWrite = Literal["short", "long"] | None
TaskType = Literal[
    "RETRIEVAL_DOCUMENT",
    "RETRIEVAL_QUERY",
    "SEMANTIC_SIMILARITY",
    "CLASSIFICATION",
    "CLUSTERING",
    "QUESTION_ANSWERING",
    "FACT_VERIFICATION",
    "CODE_RETRIEVAL_QUERY",
]

_REQUEST_ID = re.compile(r"[A-Za-z0-9_-]{1,64}")
_IMAGE_SIGNATURES = {
    b"\x89PNG": "image/png",
    b"\xff\xd8\xff": "image/jpeg",
    b"GIF8": "image/gif",
    b"RIFF": "image/webp",
}


class _Model(BaseModel):
    # Validators are built on first use, so that parsing a DAG does not pay for them.
    model_config = ConfigDict(
        frozen=True, extra="forbid", defer_build=True, ser_json_bytes="base64", val_json_bytes="base64"
    )


class TextPart(_Model):
    """Text within a message that also holds attachments."""

    type: Literal["text"] = "text"
    text: str


class _Attachment(_Model):
    data: bytes | None = Field(default=None, min_length=1, repr=False)
    """The file's bytes. A string is read as base64."""
    url: str | None = Field(default=None, pattern=r"^(https?|gs)://")
    """Where the provider can fetch the file. We never fetch it ourselves."""

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if (self.data is None) == (self.url is None):
            raise ValueError("give exactly one of `data` and `url`")
        return self


class ImagePart(_Attachment):
    """An image, as bytes or as a URL."""

    type: Literal["image"] = "image"
    media_type: str | None = None
    """Needed only for bytes that are not PNG, JPEG, GIF or WebP."""

    @property
    def mime(self) -> str | None:
        """The media type as given, or else as the first bytes or the URL's ending show it."""
        if self.media_type:
            return self.media_type
        if self.data is None:
            return mimetypes.guess_type(urlsplit(self.url or "").path)[0]
        return next((mime for start, mime in _IMAGE_SIGNATURES.items() if self.data.startswith(start)), None)

    @model_validator(mode="after")
    def _has_media_type(self) -> Self:
        if self.data is not None and self.mime is None:
            raise ValueError("the bytes are not PNG, JPEG, GIF or WebP; set `media_type`")
        return self


class PdfPart(_Attachment):
    """A PDF document, as bytes or as a URL."""

    type: Literal["pdf"] = "pdf"
    filename: str = "document.pdf"

    @property
    def mime(self) -> str:
        return "application/pdf"


Part = TextPart | ImagePart | PdfPart


class Message(_Model):
    """One turn of a conversation. `system` messages are added to the instructions."""

    role: Literal["system", "user", "assistant"] = "user"
    content: str | list[Annotated[Part, Field(discriminator="type")]]

    @property
    def parts(self) -> list[Part]:
        return [TextPart(text=self.content)] if isinstance(self.content, str) else self.content

    @property
    def text(self) -> str:
        """The text parts, one paragraph each."""
        return "\n\n".join(part.text for part in self.parts if isinstance(part, TextPart))

    @model_validator(mode="after")
    def _only_users_attach(self) -> Self:
        if self.role != "user" and not all(isinstance(part, TextPart) for part in self.parts):
            raise ValueError("only `user` messages can hold images and PDFs")
        return self


Content = str | list[Message]


class RequestSettings(_Model):
    """How the model is to answer. What is left unset is not sent, except `max_output_tokens`."""

    temperature: float | None = Field(default=None, ge=0, le=2, description="The sampling temperature.")
    top_p: float | None = Field(default=None, ge=0, le=1, description="The nucleus sampling cut-off.")
    max_output_tokens: int = Field(
        default=4096, ge=1, description="The most tokens in an answer, reasoning included on every provider."
    )
    stop_sequences: list[Annotated[str, Field(min_length=1)]] | None = Field(
        default=None, description="Text at which the model stops."
    )
    effort: Effort | None = Field(default=None, description="How much the model reasons.")
    response_format: Literal["text", "json"] | None = Field(
        default=None, description="`json` asks for a JSON object of any shape. An output schema overrides it."
    )
    prompt_caching: bool | Literal["short", "long"] = Field(
        default=False,
        description="Cache the shared instructions. True means `short`; `long` is 1 hour on Anthropic, 12 on OpenAI.",
    )
    provider_options: dict[str, JsonValue] | None = Field(
        default=None, description="Fields in the provider's own REST spelling, merged into each request body."
    )
    schema_name: str | None = Field(
        default=None, pattern=r"^[A-Za-z0-9_-]{1,64}$", description="The output schema's name, as the model sees it."
    )
    schema_description: str | None = Field(default=None, description="What the model is told the output schema is for.")
    schema_mode: Literal["native", "tool", "json"] = Field(
        default="native",
        description="The provider's structured output, a forced tool call, or the schema put in the instructions.",
    )


class Embedding(NamedTuple):
    """Asks for a text's vector in place of an answer."""

    dimensions: int | None = None
    task_type: TaskType | None = None


class Estimate(_Model):
    """A caller's own worst case for one request. Each figure given replaces ours in the budget's hold."""

    usd: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    tokens: int | None = Field(default=None, ge=0)


class BatchRequest(RequestSettings):
    """One independent request in a batch."""

    id: str
    prompt: str | None = None
    messages: list[Message] | None = None
    instructions: str | None = None
    estimate: Estimate | None = None
    output_schema: type[BaseModel] | dict[str, Any] | None = None

    @model_validator(mode="wrap")
    @classmethod
    def _raise_our_own_error(cls, fields: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        try:
            return validate(fields)
        except ValidationError as error:
            faults = "; ".join(f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
            raise BatchError(f"This is not a valid BatchRequest. Mend these fields: {faults}.") from None

    def checked_content(self) -> Content:
        """The prompt or the messages, once the request has been checked for sending."""
        if not _REQUEST_ID.fullmatch(self.id):
            raise BatchError(f"The request id {self.id[:80]!r} is not valid. Use 1 to 64 letters, digits, `_` or `-`.")
        content = self.prompt or self.messages
        if not content or (self.prompt is not None and self.messages is not None):
            raise BatchError(f"Request {self.id!r} needs exactly one of `prompt` and `messages`, and not empty.")
        return content
