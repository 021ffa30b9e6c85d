"""Groq: OpenAI's API with fewer fields, and a listing that is paged by a cursor of its own."""

from dataclasses import replace

from ..backend import Backend
from ..host import Host
from ..wire import Call, Response, json_response, refuse_unknown
from . import openai

_CURSOR = "cursor_"


def upload(backend: Backend, host: Host, call: Call) -> Response:
    return json_response(openai.store_upload(backend, host, call))


def list_batches(backend: Backend, host: Host, call: Call) -> Response:
    refuse_unknown(call.query, ["cursor"])
    batches, more = backend.page(backend.listing(call), call.query.get("cursor", "").removeprefix(_CURSOR), 100)
    paging = {"paging": {"next_cursor": _CURSOR + batches[-1].id}} if more else {}
    return json_response({"object": "list", "data": [openai.batch_object(backend, each) for each in batches], **paging})


GROQ = replace(
    openai.OPENAI,
    name="groq",
    base_path="/groq",
    prefix="/groq/openai/v1",
    # The first route that matches is taken.
    routes=[
        ("POST", "/files", "upload", upload),
        ("GET", "/batches", "list", list_batches),
        *(route for route in openai.OPENAI.routes if route[3] is not openai.embed),
    ],
    batches_embeddings=False,
    max_bytes=104_857_600,
)
