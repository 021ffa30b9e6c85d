"""HTTP as the simulator's handlers see it, whichever way a call came in."""

import json
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple

import msgspec

Operation = Literal["upload", "create", "status", "list", "download", "cancel", "delete", "direct", "models", "token"]

_encode_text = json.JSONEncoder(ensure_ascii=False).encode


@dataclass
class Call:
    """One HTTP call. Header names are in lower case. `status` is None until it is answered, and if it never is."""

    method: str
    origin: str
    path: str
    query: dict[str, str]
    headers: dict[str, str] = field(repr=False)
    body: bytes = field(repr=False)
    raw_path: str = field(default="", repr=False)
    """With its percent signs, as it was sent."""
    operation: Operation | None = None
    host: str = ""
    account: str = ""
    at: float = 0
    status: int | None = None

    def number(self, name: str, default: int, most: int) -> int:
        """A page size from the query string."""
        value = self.query.get(name, str(default))
        if not value.isdecimal() or not 1 <= int(value) <= most:
            raise Rejection(400, f"{name}: must be between 1 and {most}.")
        return int(value)


class Pace(NamedTuple):
    """So many bytes at a time, each lot after so many seconds."""

    size: int
    seconds: float

    def pieces(self, content: bytes) -> Iterator[bytes]:
        return (content[start : start + self.size] for start in range(0, len(content), self.size))


@dataclass
class Response:
    body: bytes = b""
    status: int = 200
    headers: dict[str, str] = field(default_factory=dict)
    drop: bool = False
    """Close the connection without sending a response."""
    break_at: int | None = None
    """Announce the whole body, but close the connection after this many bytes of it."""
    announce_length: bool = True
    pace: Pace | None = None
    slow_headers: bool = False
    """`pace` holds from the first byte of the headers on."""

    @property
    def wire_headers(self) -> dict[str, str]:
        return self.headers | ({"content-length": str(len(self.body))} if self.announce_length else {})


class Rejection(Exception):  # noqa: N818
    """A provider's refusal of a call or of one request. Each host writes it in its own error format."""

    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.code = code


def json_response(body: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(body), status, {"content-type": "application/json", **(headers or {})})


def quoted(text: str) -> msgspec.Raw:
    """A JSON string as providers write it: U+2028 stays raw, and a lone surrogate becomes an escape."""
    return msgspec.Raw(_encode_text(text).encode(errors="backslashreplace"))


def tool_input(text: str) -> Any:
    """A tool's input, where the provider gives it as an object. One that was cut short comes back empty."""
    try:
        json.loads(text)
    except ValueError:
        return {}
    return msgspec.Raw(text.replace("\n", " ").encode(errors="backslashreplace"))


def rfc3339(seconds: float | None) -> str | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def refuse_unknown(fields: Mapping[str, Any], known: Collection[str]) -> None:
    for name in fields:
        if name not in known:
            raise Rejection(400, f"Unknown parameter: '{name}'.", "unknown_parameter")


class Strict(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    """A part of a request in which an unknown field is an error."""


decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
"""Splits a JSON object without parsing its values, so that what all rows share is checked only once."""

NULL = msgspec.Raw(b"null")
