"""What sets one provider apart from the others."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import msgspec

from .records import ModelRequest, Result, Settings
from .wire import Operation, Rejection, Response

DAY = 86_400

Refusal = tuple[int, str, str | None]
"""The status, message and code of a `Rejection`."""

Route = tuple[str, str, Operation, Callable[..., Response]]
"""Method, path pattern, operation and handler. A handler takes the backend, the host, the call and the regex groups."""


@dataclass(frozen=True)
class Host:
    name: str
    prefix: str
    """A pattern for the start of its paths."""
    routes: Sequence[Route]
    key_headers: Sequence[str]
    line: Callable[[ModelRequest, Result, str | None], dict[str, Any]]
    """A result line for a request, under the given id."""
    error_body: Callable[[Rejection], dict[str, Any]]
    no_credit: Refusal
    max_requests: int
    max_bytes: int
    base_path: str = ""
    """What its vendor's SDK wants after the origin in a base URL."""
    window_seconds: float = DAY
    keep_seconds: float = 30 * DAY
    batch_id: str = "batch_{}"
    """The form of its batch ids, from 32 hexadecimal digits or a `number`."""
    price_factor: Decimal = Decimal(1)
    """On its listed rates, where they depend on the region that a call names."""
    has_error_file: bool = False
    lists_unfinished: bool = True
    """Whether a row that never ran gets a line, and counts as failed."""
    result_files: Callable[..., dict[str, bytes]] | None = None
    """An ended batch's files by URI, on a host that leaves its results in the user's bucket."""
    batches_embeddings: bool = False
    """On a host with OpenAI's endpoints."""
    most_inputs: int = 1
    """Of one direct call for embeddings, as is `most_input_tokens`."""
    most_input_tokens: float = math.inf
    error_headers: Callable[[Rejection], dict[str, str]] | None = None
    bad_key: Refusal = (401, "Incorrect API key provided.", None)
    no_key: Refusal | None = None
    """Where it differs from `bad_key`."""
    expired_key: Refusal = (401, "The access token is missing, invalid or has expired.", None)
    takes_tokens: bool = False
    """Whether a bearer token that expires can stand for a key."""
    signing_service: str | None = None
    """Its name in an AWS signature, if it takes those."""


def read_row(
    read: Callable[[bytes], ModelRequest], body: msgspec.Raw, blank: Settings, key: str | None
) -> ModelRequest:
    """One row of a batch. A bad body does not fail the batch, but comes back as an error among the results."""
    try:
        request = read(bytes(body))
    except Rejection as rejection:
        request = ModelRequest(blank, bytes(body), rejection=rejection.with_traceback(None))
    except msgspec.DecodeError as error:
        request = ModelRequest(blank, bytes(body), rejection=Rejection(400, str(error)))
    request.custom_id = key
    return request
