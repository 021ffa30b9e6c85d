"""Direct calls. One is repeated only where it can't have been billed, and a failure is a reply too."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Literal

from msgspec import structs

from deuz_airflow.core import errors
from deuz_airflow.core.errors import BatchError
from deuz_airflow.core.providers.base import BatchApi, Protocol
from deuz_airflow.core.providers.codec import UNREADABLE, decode, plain
from deuz_airflow.core.providers.outcomes import NEVER_FITS, FilteredError, filtered, unreadable
from deuz_airflow.core.providers.salvage import salvage
from deuz_airflow.core.types.replies import STRAY, Reply, Usage
from deuz_airflow.core.wire.http import Http, may_have_arrived


@dataclass(frozen=True)
class Asker:
    http: Http
    api: BatchApi
    protocol: Protocol
    patience: float

    def ask(self, bodies: Sequence[bytes], sizes: Sequence[int]) -> list[Reply]:
        """A reply for each body. Several need the protocol's `packing`, and share the call's tokens by `sizes`."""
        packing = self.protocol.packing
        whole, vectors = self._call(packing.join(bodies) if packing else bodies[0])
        if len(bodies) == 1:
            return [whole]
        if whole.billing == "released" and not whole.transient:
            # One text that is refused fails all the others with it. That costs nothing, so it is found by halving.
            half = len(bodies) // 2
            return self.ask(bodies[:half], sizes[:half]) + self.ask(bodies[half:], sizes[half:])
        if whole.status == "succeeded" and len(vectors) != len(bodies):
            whole = unreadable(f"it has {len(vectors)} vectors for {len(bodies)} texts", whole.usage)
        texts = vectors if whole.status == "succeeded" else [None] * len(bodies)
        usages = _shares(whole.usage, sizes) if whole.usage else [None] * len(bodies)
        return [structs.replace(whole, text=text, usage=usage) for text, usage in zip(texts, usages, strict=True)]

    def _call(self, content: bytes) -> tuple[Reply, list[str]]:
        protocol = self.protocol
        call = replace(self.api.ask(protocol.path, content), patience=self.patience)
        retrying = self.http.retrying(lambda error: error.retryable and not _may_have_run(error))
        try:
            response = retrying(self.http.send, call)
            body = decode(protocol.body, response.content)
            return protocol.read_body(body), protocol.packing.vectors(body) if protocol.packing else []
        except FilteredError as error:
            return filtered(error.provider_message), []
        except BatchError as error:
            return _failed(error), []
        except UNREADABLE as error:
            return salvage(protocol, plain(response.content), error), []


def _shares(usage: Usage, sizes: Sequence[int]) -> list[Usage]:
    """Whole tokens that add up to the call's."""
    total = sum(sizes)
    ends = [usage.input_tokens * end // total for end in accumulate(sizes, initial=0)]
    return [Usage(end - start) for start, end in pairwise(ends)]


def _failed(error: BatchError) -> Reply:
    fatal = isinstance(error, errors.AuthenticationError | errors.OutOfCreditError | errors.NotFoundError)
    never_fits = isinstance(error, errors.ProviderError) and bool(NEVER_FITS.search(error.provider_message))
    billing: Literal["unknown", "released"] = "unknown" if _may_have_run(error) and not never_fits else "released"
    transient = (error.retryable and not never_fits) or fatal
    reply = Reply(STRAY, "errored", error=str(error), billing=billing, transient=transient, fatal=fatal)
    reply.throttled = isinstance(error, errors.RateLimitError) or _is_overload(error)
    return reply


def _is_overload(error: BatchError) -> bool:
    return isinstance(error, errors.ServerError) and error.status_code in (503, 529)


def _may_have_run(error: BatchError) -> bool:
    """An overloaded host has turned the request away before the model saw it."""
    return may_have_arrived(error) and not _is_overload(error)
