"""Turns a caller's requests into the lines and holds of one batch, refusing what a provider would refuse."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby, islice
from operator import attrgetter
from typing import Any

from deuz_airflow.core.billing.prices import Rates
from deuz_airflow.core.errors import BatchError
from deuz_airflow.core.money import to_pico
from deuz_airflow.core.providers.capabilities import Capabilities, capabilities_of
from deuz_airflow.core.providers.hosts import ModelRef
from deuz_airflow.core.schemas.output import OutputSchema
from deuz_airflow.core.schemas.verdicts import mentions_nul
from deuz_airflow.core.types.requests import BatchRequest, Content, RequestSettings
from deuz_airflow.core.wire.spool import Spool
from deuz_airflow.core.wire.writer import RequestWriter

# Few, since each may carry megabytes of attachments and a chunk is encoded in memory.
_CHUNK_REQUESTS = 64
_SETTING_NAMES = tuple(RequestSettings.model_fields)
_settings_of = attrgetter(*_SETTING_NAMES)


class SchemaCache:
    """Reads each distinct schema once, however many requests name it."""

    def __init__(self) -> None:
        self._schemas: dict[object, OutputSchema] = {}

    def get(self, given: Any) -> OutputSchema:
        try:
            key = given if isinstance(given, type) else repr(given)
        except RecursionError:
            raise BatchError("The output schema is nested too deeply. Flatten it.") from None
        if key not in self._schemas:
            self._schemas[key] = OutputSchema(given)
        return self._schemas[key]


class Draft:
    """One batch before it is sent. Every list is by position."""

    def __init__(
        self, model: ModelRef, requests: Iterable[BatchRequest], capabilities: Capabilities | Mapping[str, Any] | None
    ) -> None:
        self._model = model
        self._capabilities = capabilities
        self._requests = _counted(model, requests)
        self._writers: dict[object, RequestWriter] = {}
        self._schema_cache = SchemaCache()
        self._check_shape()
        self.contents: list[Content] = [request.checked_content() for request in self._requests]
        self.ids = _distinct_ids(self._requests)
        self.schemas: list[OutputSchema | None] = []
        self.hold_pico: list[int] = []
        self.hold_tokens: list[int] = []

    def _check_shape(self) -> None:
        host, least = self._model.host, capabilities_of(self._model, self._capabilities).least_batch_requests
        if len(self._requests) < least:
            raise BatchError(
                f"{host.title} fails a batch of fewer than {least:,} requests, and this has {len(self._requests):,}. "
                "Submit more at once, or use run_table, which sends a few directly."
            )
        if host.one_schema_a_batch and len({repr(request.output_schema) for request in self._requests}) > 1:
            raise BatchError(f"{host.title} mixes up different schemas in one batch. Submit a batch for each schema.")

    @property
    def warnings(self) -> list[str]:
        return list(dict.fromkeys(warning for writer in self._writers.values() for warning in writer.warnings))

    @property
    def structured(self) -> list[int]:
        asks = (each.output_schema is not None or each.response_format == "json" for each in self._requests)
        return [position for position, asks_for_json in enumerate(asks) if asks_for_json]

    @property
    def with_nul(self) -> list[int]:
        return [position for position, request in enumerate(self._requests) if _has_nul(request)]

    def write(self, token: str, spool: Spool, *, with_holds: bool, rates: Rates | None) -> None:
        for writer, schema, requests, instructions in self._chunks():
            first = len(self.schemas)
            contents = self.contents[first : first + len(requests)]
            spool.add(writer.lines(token, first, contents, instructions))
            self.schemas += [schema] * len(requests)
            if with_holds:
                self._add_holds(writer, requests, writer.input_tokens(contents, instructions), rates)

    def _chunks(
        self,
    ) -> Iterator[tuple[RequestWriter, OutputSchema | None, list[BatchRequest], list[str | None] | None]]:
        """Runs of neighbours that one writer can encode, with their instructions where each has its own."""
        uses = Counter(request.instructions for request in self._requests)

        def constant_part(request: BatchRequest) -> tuple[Any, Any, str | None]:
            shared = request.instructions if uses[request.instructions] > 1 else None
            return _settings_of(request), request.output_schema, shared

        for (settings, given_schema, shared), run in groupby(self._requests, constant_part):
            schema = None if given_schema is None else self._schema_cache.get(given_schema)
            writer = self._writer(settings, schema, shared)
            while requests := list(islice(run, _CHUNK_REQUESTS)):
                own = [request.instructions for request in requests]
                yield writer, schema, requests, own if shared is None and any(own) else None

    def _writer(self, settings: tuple[Any, ...], schema: OutputSchema | None, shared: str | None) -> RequestWriter:
        key = (repr(settings), schema, shared)
        if key not in self._writers:
            model, checked = str(self._model), RequestSettings(**dict(zip(_SETTING_NAMES, settings, strict=True)))
            writer = RequestWriter(model, checked, schema=schema, instructions=shared, capabilities=self._capabilities)
            self._writers[key] = writer
        return self._writers[key]

    def _add_holds(
        self, writer: RequestWriter, requests: list[BatchRequest], input_tokens: list[int], rates: Rates | None
    ) -> None:
        pico = writer.hold_pico(input_tokens, rates) if rates else [0] * len(requests)
        tokens = [count + writer.max_output_tokens for count in input_tokens]
        for index, request in enumerate(requests):
            if request.estimate and request.estimate.usd is not None:
                pico[index] = to_pico(request.estimate.usd)
            if request.estimate and request.estimate.tokens is not None:
                tokens[index] = request.estimate.tokens
        self.hold_pico += pico
        self.hold_tokens += tokens


def _has_nul(request: BatchRequest) -> bool:
    prompt = request.prompt or "".join(message.text for message in request.messages or ())
    return mentions_nul(prompt) or mentions_nul(request.instructions or "")


def _counted(model: ModelRef, given: Iterable[BatchRequest]) -> list[BatchRequest]:
    example = "[BatchRequest(id='q1', prompt='Name a prime.')]"
    if isinstance(given, BatchRequest | str) or not isinstance(given, Iterable):
        raise BatchError(f"A batch is a list of requests, not a {type(given).__name__}. Pass one such as {example}.")
    most = model.host.max_requests
    requests = list(islice(given, most + 1))
    if not requests:
        raise BatchError(f"There are no requests to submit. Pass at least one, as in {example}.")
    if len(requests) > most:
        raise BatchError(
            f"{model.host.title} takes at most {most:,} requests in one batch. Submit them in parts, or use "
            "run_table, which splits them for you."
        )
    for kind in set(map(type, requests)):
        if not issubclass(kind, BatchRequest):
            raise BatchError(f"Each request must be a BatchRequest, not a {kind.__name__}, as in {example}.")
    return requests


def _distinct_ids(requests: list[BatchRequest]) -> list[str]:
    ids = [request.id for request in requests]
    if len(set(ids)) < len(ids):
        [(repeated, times)] = Counter(ids).most_common(1)
        raise BatchError(f"The request id {repeated!r} is used {times} times. Give each request its own.")
    return ids
