"""A plan's prompts and attachments as they are stored."""

from typing import Any, NamedTuple

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from deuz_airflow.core.types.requests import Content, ImagePart, Message, Part, PdfPart
from deuz_airflow.table.state.keys import canonical

PDF = "application/pdf"
REQUESTS = pa.schema([("content", pa.large_binary()), ("instructions", pa.large_string())])
FILES = pa.field(
    "files", pa.list_(pa.struct([("media_type", pa.string()), ("url", pa.string()), ("data", pa.large_binary())]))
)
"""A further column of the requests, in a plan with attachments."""
FEATURES = pa.field("features", pa.list_(pa.float32()))
"""The same in one that distils from vectors."""
_MESSAGES_MARK = b"\xff"
"""No UTF-8 text starts with this byte."""


class File(NamedTuple):
    media_type: str | None
    url: str | None
    data: bytes | None

    def as_part(self) -> Part:
        if self.media_type == PDF:
            return PdfPart(data=self.data, url=self.url)
        return ImagePart(data=self.data, url=self.url, media_type=self.media_type)


def with_files(content: Content, files: list[File] | None) -> Content:
    """They follow the text of the last turn, so that what all rows start with can be cached."""
    if not files:
        return content
    messages = [Message(content=content)] if isinstance(content, str) else content
    parts = [file.as_part() for file in files]
    for place, message in reversed(list(enumerate(messages))):
        if message.role == "user":
            return [*messages[:place], Message(content=[*message.parts, *parts]), *messages[place + 1 :]]
    return [*messages, Message(content=parts)]


def contents_in(requests: pa.RecordBatch) -> list[Any]:
    contents = _unpack_contents(requests["content"])
    if FILES.name not in requests.schema.names:
        return contents
    attached = ([File(**each) for each in files or ()] for files in requests[FILES.name].to_pylist())
    return list(map(with_files, contents, attached))


def pack_contents(contents: list[Content | None]) -> list[bytes | None]:
    """The bytes of each prompt that are both hashed and stored."""
    return [each.encode() if isinstance(each, str) else _pack_messages(each) if each else None for each in contents]


def _pack_messages(content: list[Message]) -> bytes:
    def part_as_json(part: Part) -> dict[str, Any]:
        return {"type": part.type, **part.model_dump(mode="json", exclude_defaults=True)}

    messages = [{"role": message.role, "content": list(map(part_as_json, message.parts))} for message in content]
    return _MESSAGES_MARK + canonical(messages)


def _unpack_contents(column: pa.Array) -> list[Any]:
    try:
        return list(column.cast(pa.large_string()).to_pylist())
    except pa.ArrowInvalid:
        return [_unpack_content(packed) for packed in column.to_pylist()]


def _unpack_content(packed: bytes | None) -> Content | None:
    if packed is None or not packed.startswith(_MESSAGES_MARK):
        return None if packed is None else packed.decode()
    messages = msgspec.json.decode(packed[1:], type=list[msgspec.Raw])
    return [Message.model_validate_json(bytes(message)) for message in messages]


def readable_prompts(column: pa.Array) -> pa.Array:
    """Prompts as text, and messages as JSON."""
    return pc.replace_substring(column, _MESSAGES_MARK, b"").cast(pa.string())
