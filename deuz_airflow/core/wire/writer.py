"""Turns prompts into the bytes that a provider takes. Needs no key and makes no call."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from deuz_airflow.core.billing.prices import Rates
from deuz_airflow.core.billing.tokens import LIKELY_BYTES_PER_TOKEN, message_tokens, text_tokens
from deuz_airflow.core.errors import BatchError
from deuz_airflow.core.providers.base import ID, MarkedText, OutputFormat, Recipe
from deuz_airflow.core.providers.capabilities import Capabilities, capabilities_of
from deuz_airflow.core.providers.codec import encode
from deuz_airflow.core.providers.embeddings import task_lead
from deuz_airflow.core.providers.hosts import parse_model
from deuz_airflow.core.providers.registry import BATCH_APIS, PROTOCOLS
from deuz_airflow.core.schemas.output import OutputSchema
from deuz_airflow.core.types.batches import new_token
from deuz_airflow.core.types.requests import Content, Embedding, Message, PdfPart, RequestSettings, TextPart
from deuz_airflow.core.wire.settings import check_options, fit, merged

_TOKEN = re.compile(r"[A-Za-z0-9_-]{1,56}")
_PROMPT_MARK = f"prompt-{new_token()}"
# What providers add around the turns, and to explain a schema or a tool to the model.
_FRAME_TOKENS = 16
_EMBEDDING_FRAME_TOKENS = 2
_SCHEMA_FRAME_TOKENS = 200
_TOOL_FRAME_TOKENS = 600


class SharedText(NamedTuple):
    """What the prompts that one writer is given have in common."""

    start: str = ""
    """Each prompt is text that starts with this and goes on with more than white space, and then any attachments."""
    system: str | None = ""
    """The text of each one's system messages. None where that differs, or where they have instructions of their own."""


NOTHING_SHARED = SharedText()


class RequestWriter:
    """Writes requests that share a model and settings. Bad settings and schemas are refused on construction.

    `direct` is for a writer whose requests never go in a batch. With `embedding`, they ask for vectors.
    """

    def __init__(
        self,
        model: str,
        settings: RequestSettings,
        *,
        schema: OutputSchema | None = None,
        instructions: str | None = None,
        capabilities: Capabilities | Mapping[str, Any] | None = None,
        direct: bool = False,
        shared: SharedText = NOTHING_SHARED,
        embedding: Embedding | None = None,
    ) -> None:
        self.model = parse_model(model, embedding is not None)
        self._protocol, self._api = PROTOCOLS[self.model.host.protocol], BATCH_APIS[self.model.host.batch_api]
        self._framing = self._api.framing(self.model)
        self._instructions = instructions
        options = settings.provider_options or {}
        check_options(self._protocol, options)

        self.can = can = capabilities_of(self.model, capabilities)
        may_cache = direct or self.model.host.caches_in_batch
        settings, self.warnings = fit(self.model, self._protocol, settings, can, may_cache=may_cache)
        self.max_output_tokens = 0 if embedding else settings.max_output_tokens
        self.least_output_tokens = self._protocol.least_output_tokens
        whole = self._output_format(settings, schema)
        output = whole if direct or not whole else self._for_a_batch(whole)
        self._json_request = None if output else _json_request(settings, schema)
        json_object = bool(self._json_request) and (schema is None or schema.json_schema.get("type") == "object")
        if whole and output and not output.as_tool and self.model.host.repeats_batch_schema and not direct:
            self._json_request = _schema_request(whole.described)
        cache = "short" if settings.prompt_caching is True else settings.prompt_caching or None
        self._recipe = Recipe(self.model.name, settings, can, output, json_object, cache, options, direct, embedding)

        # The schema and the request for JSON are part of every row's input.
        self._constant_text = (self._json_request or "") + (encode(output.described).decode() if output else "")
        self._constant_text += task_lead(can, embedding)
        schema_frame = 0 if output is None else _TOOL_FRAME_TOKENS if output.as_tool else _SCHEMA_FRAME_TOKENS
        self._frame_tokens = _EMBEDDING_FRAME_TOKENS if embedding else _FRAME_TOKENS
        self._constant_tokens = self._frame_tokens + schema_frame + text_tokens(self._constant_text)
        self.shared_text = (instructions or "") + self._constant_text + (shared.system or "") + shared.start
        """All that every request's input holds."""
        self.shared_tokens = self._constant_tokens + text_tokens(instructions or "") + text_tokens(shared.start)
        """The part of `input_tokens` that is the same for every request."""
        self.takes_cache_marks = may_cache and self._protocol.takes_cache_marks(can)
        self.marks_cache = self.takes_cache_marks and cache is not None
        self._start = shared.start
        self._marked_start = shared.start if self.marks_cache else ""
        self._template = lru_cache(maxsize=16)(self._split_body)
        self._template(None)

    def body(self, content: Content, instructions: str | None = None) -> bytes:
        """One request's body. Without `instructions`, the shared ones."""
        if not isinstance(content, str):
            return self._encode(self._with_mark(content), instructions)
        head, tail = self._template(instructions)
        return head + encode(content[len(self._marked_start) :])[1:] + tail

    def lines(
        self, token: str, first: int, contents: Sequence[Content], instructions: Sequence[str | None] | None = None
    ) -> list[bytes]:
        """The batch lines of consecutive requests from position `first` on, without separators."""
        if not _TOKEN.fullmatch(token):
            raise BatchError(f"The token {token[:80]!r} can't start an id. Use 1 to 56 letters, digits, `_` or `-`.")
        start, name = self._framing.before_body, self._api.id_start(token).encode() + self._framing.position
        if instructions is None and set(map(type, contents)) == {str}:
            head, tail = self._template(None)
            around_id, tail, cut = (start + head).split(ID), tail + b"}", len(self._marked_start)
            return [
                b"".join(((name % position).join(around_id), encode(prompt[cut:])[1:], tail))
                for position, prompt in enumerate(contents, first)
            ]
        bodies = map(self.body, contents, instructions or [None] * len(contents))
        return [(b"%b%b}" % (start, body)).replace(ID, name % position) for position, body in enumerate(bodies, first)]

    def input_tokens(self, contents: Sequence[Content], instructions: Sequence[str | None] | None = None) -> list[int]:
        """Each request's input, erring high."""
        constant, cut, replaced = self.shared_tokens, len(self._start), text_tokens(self._instructions or "")
        start = text_tokens(self._start)
        tokens = [
            constant + (text_tokens(each[cut:]) if isinstance(each, str) else message_tokens(each, self.can) - start)
            for each in contents
        ]
        for index, own in enumerate(instructions or ()):
            if own is not None:
                tokens[index] += text_tokens(own) - replaced
        return tokens

    def likely_input_tokens(self, text_bytes: int, rows: int) -> int:
        """A middling guess for `rows` requests whose own text comes to `text_bytes` in all."""
        shared_bytes = len(encode((self._instructions or "") + self._constant_text))
        return (text_bytes + rows * shared_bytes) // LIKELY_BYTES_PER_TOKEN + rows * self._frame_tokens // 2

    def hold_pico(self, input_tokens: Sequence[int], rates: Rates, output_tokens: int | None = None) -> list[int]:
        """The most that each request can cost, with answers of `output_tokens` or of `max_output_tokens`."""
        cache_write, longest = self._protocol.dearest_cache_write(self._recipe), output_tokens or self.max_output_tokens
        worst = {tokens: rates.worst_pico(tokens, longest, cache_write) for tokens in set(input_tokens)}
        return list(map(worst.__getitem__, input_tokens))

    def check(self, messages: list[Message]) -> None:
        """Refuse a conversation that the host would."""
        turns = [message for message in messages if message.role != "system"]
        if not turns or not all(turn.content for turn in turns):
            raise BatchError("A request needs a `user` message, and no message may be empty. Add or remove one.")
        if self._recipe.embedding and (len(messages) > 1 or not isinstance(turns[0].content, str)):
            raise BatchError("An embedding is of one text. Return a string, not messages.")
        host = self.model.host
        parts = (part for turn in turns if not isinstance(turn.content, str) for part in turn.content)
        for part in (part for part in parts if not isinstance(part, TextPart)):
            if part.data is not None and not host.inline_attachments:
                raise BatchError(f"{host.title} takes images and PDFs in a batch only by `url`. Give one, not `data`.")
            if part.url and not host.attachment_urls:
                raise BatchError(f"{self.model} fetches no image or PDF by its URL. Give the file's path or bytes.")
            if isinstance(part, PdfPart) and host.pdfs == "none":
                raise BatchError(
                    f"{self.model.prefix}: takes no PDFs. Send the text, or the pages as images, or use another host."
                )
            if isinstance(part, PdfPart) and part.url and host.pdfs == "inline":
                raise BatchError(f"{self.model.prefix}: takes a PDF only as `data`. Give its bytes, or use openai:.")

    def _output_format(self, settings: RequestSettings, schema: OutputSchema | None) -> OutputFormat | None:
        if schema is None or settings.schema_mode == "json":
            return None
        rewritten = schema.for_provider(self._protocol.dialect)
        as_tool = settings.schema_mode == "tool"
        if as_tool and rewritten.get("type") != "object":
            raise BatchError(
                "A tool's arguments must be an object. Wrap the schema in one, or drop schema_mode='tool'."
            )
        return OutputFormat(settings.schema_name or schema.name, settings.schema_description, rewritten, as_tool)

    def _for_a_batch(self, output: OutputFormat) -> OutputFormat | None:
        if fitted := self._protocol.batch_schema(output.schema):
            return replace(output, schema=fitted)
        self.warnings.append(
            f"The batches of {self.model.host.title} take no schema with unions, dicts, tuples, recursion, deep "
            "nesting or odd field names, so this one is only in the instructions. Answers are still checked against it."
        )
        return None

    def _split_body(self, instructions: str | None) -> tuple[bytes, bytes]:
        """The encoded body before and after the prompt, so that a row costs only the encoding of its own text."""
        prompt = self._with_mark([Message(content=self._marked_start + _PROMPT_MARK)])
        # The opening quote stays with the head, since a protocol may put words of its own before the prompt.
        head, _, tail = self._encode(prompt, instructions).partition(encode(_PROMPT_MARK)[1:])
        return head, tail

    def _with_mark(self, messages: list[Message]) -> list[Message]:
        """The shared start as a part of its own, which the provider is asked to cache."""
        if not self._marked_start:
            return messages
        (message,) = messages
        start = MarkedText(text=self._marked_start, cache=self._recipe.cache)
        return [Message(content=[start, TextPart(text=message.text[len(start.text) :]), *message.parts[1:]])]

    def _encode(self, messages: list[Message], instructions: str | None) -> bytes:
        self.check(messages)
        turns = [message for message in messages if message.role != "system"]
        system = [message.text for message in messages if message.role == "system"]
        paragraphs = [self._instructions if instructions is None else instructions, *system, self._json_request]
        # A row's own instructions are no shared prefix: caching them would pay for a write that no row reads.
        recipe = self._recipe if instructions in (None, self._instructions) else replace(self._recipe, cache=None)
        body = self._protocol.write(recipe, "\n\n".join(filter(None, paragraphs)), turns)
        return encode(merged(body, self._recipe.options))


def _schema_request(schema: dict[str, Any]) -> str:
    return f"Answer with JSON that fits this JSON Schema, and with nothing else:\n{encode(schema).decode()}"


def _json_request(settings: RequestSettings, schema: OutputSchema | None) -> str | None:
    """What is added to the instructions where JSON is wanted and the provider enforces no schema."""
    if schema is not None:
        return "\n".join(filter(None, (settings.schema_description, _schema_request(schema.json_schema))))
    return "Answer with one JSON object, and with nothing else." if settings.response_format == "json" else None
