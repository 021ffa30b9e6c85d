"""Joins an ended batch's results to its requests, and refuses a download that contradicts the provider's counts.

A download can be cut at the end of a line, or swapped for a proxy's page, with no error at all. So a line that is
absent proves nothing, however often. Only a line that is there and spoilt, in every download, is taken for lost.
"""

from collections.abc import Iterator
from contextlib import suppress
from itertools import compress
from typing import Any

import msgspec

from deuz_airflow.core.errors import BatchError, IncompleteResultsError, NotFoundError
from deuz_airflow.core.providers.base import BatchApi, Protocol
from deuz_airflow.core.providers.outcomes import discarded, dropped, missing
from deuz_airflow.core.types.batches import BatchStatus
from deuz_airflow.core.types.replies import Reply
from deuz_airflow.core.wire.http import ATTEMPTS, Http
from deuz_airflow.core.wire.result_files import Block, ResultFiles
from deuz_airflow.core.wire.staging import Staging

_AGREEING_DOWNLOADS = 3
_MISSING_PER_BLOCK = 8192
_FEW_LINES = 3


class ResultReader:
    def __init__(
        self,
        http: Http,
        api: BatchApi,
        protocol: Protocol,
        batch: BatchStatus,
        attempts: int = ATTEMPTS,
        staging: Staging | None = None,
    ) -> None:
        if not batch.ended:
            raise BatchError(f"Batch {batch.id} is still {batch.state}. Wait for it to end first.", "not-ended")
        self._http, self._api, self._protocol, self._batch, self._attempts = http, api, protocol, batch, attempts
        self._staging = staging

    def has_token(self, token: str) -> bool:
        """Whether the ids are ours. It takes other ids to say no, unless the batch has no lines to give."""
        return self._http.retrying(attempts=self._attempts)(self._has_token, token)

    def _has_token(self, token: str) -> bool:
        files, batch, others = self._download(token), self._batch, 0
        for ids, _ in files.blocks():
            if _any_has(token, ids):
                return True
            if (others := others + sum(isinstance(each, str) for each in ids)) > _FEW_LINES:
                return False
        if files.corrupt_with_token or _any_has(token, files.misshapen[0]):
            return True
        others += len(files.misshapen[0])
        if others:
            is_short = others + files.corrupt < batch.counts.succeeded
        else:
            is_short = batch.counts.done > 0 and not self._may_return_nothing
        if files.fault or is_short:
            raise self._incomplete(files.fault or "lines are missing")
        return False

    def replies(self, token: str, count: int, *, partial: bool = False) -> Iterator[list[Reply]]:
        """One reply for each position below `count`, and the strays, none of them twice.

        With `partial`, a request whose line can't be had is given as failed, whatever the counts say.
        """
        join, batch = _Join(self._api.id_start(token), count), self._batch
        accepted = (IncompleteResultsError, NotFoundError) if partial else ()
        with suppress(*accepted):
            for _ in range(_AGREEING_DOWNLOADS):
                for attempt in self._http.retrying(attempts=self._attempts):
                    with attempt:
                        yield from self._read(join, self._download(token))
                if join.complete:
                    break
        yield from filter(None, [join.leftovers()])
        thrown_away = batch.state != "completed" and batch.counts.succeeded and join.is_empty
        model = discarded(batch) if thrown_away else missing(batch)
        if partial or join.corrupt or (self._api.bills_unreturned and batch.state != "failed"):
            model.billing = "unknown"
        absent = join.absent()
        for start in range(0, len(absent), _MISSING_PER_BLOCK):
            block = absent[start : start + _MISSING_PER_BLOCK]
            yield [msgspec.structs.replace(model, position=position) for position in block]

    def _read(self, join: "_Join", files: ResultFiles) -> Iterator[list[Reply]]:
        join.strays = []
        for replies in filter(None, (join.new(*self._what_counts(block)) for block in files.blocks())):
            if self._api.drops_requests and self._batch.state != "cancelled":
                yield [dropped(reply) if reply.status == "cancelled" else reply for reply in replies]
            else:
                yield replies
        join.set_aside(*files.misshapen)
        join.corrupt = files.corrupt
        if join.complete:
            return
        if files.fault:
            raise self._incomplete(files.fault)
        # Providers spoil the odd line. More than that is likelier to be the work of something in between.
        odd_lines = min(max(_FEW_LINES, join.count // 100), max(1, join.count // 2))
        if (lacking := self._lacking(join)) > min(files.corrupt + len(join.strays), odd_lines):
            raise self._incomplete(f"{lacking:,} of its {join.count:,} requests have no readable line")

    def _what_counts(self, block: Block) -> Block:
        """A line may say that a request never ran, and one in a later file give its answer."""
        if not self._api.repeats_lines or self._batch.state == "completed":
            return block
        ran = [reply.status != "cancelled" for reply in block[1]]
        return list(compress(block[0], ran)), list(compress(block[1], ran))

    def _lacking(self, join: "_Join") -> int:
        """A completed batch owes a line for each request, and one that stopped early for each answer it counts."""
        if self._batch.state == "completed" and (self._api.lists_failures or not self._batch.counts.failed):
            return len(join.absent())
        if self._may_return_nothing and join.is_empty:
            return 0
        return self._batch.counts.succeeded - join.answers

    @property
    def _may_return_nothing(self) -> bool:
        batch = self._batch
        withheld = batch.state == "cancelled" and self._api.bills_unreturned
        return withheld or (batch.state != "completed" and not batch.result_refs)

    def _download(self, token: str) -> ResultFiles:
        batch, staging = self._batch, self._staging
        refs = [file for ref in batch.result_refs for file in (staging.result_files(batch, ref) if staging else [ref])]
        if batch.archived or (batch.state == "completed" and batch.counts.succeeded and not refs):
            raise NotFoundError(
                f"The provider no longer has the results of batch {batch.id}. Its requests have to be sent again."
            )
        sources = [staging.read(ref) if staging else self._api.download(ref) for ref in refs]
        return ResultFiles(self._http, self._protocol, sources, self._api.id_start(token))

    def _incomplete(self, fault: str) -> IncompleteResultsError:
        return IncompleteResultsError(
            f"The results of batch {self._batch.id} arrive incomplete: {fault}. They are paid for, and the provider "
            "may still have them. Check any proxy on the way, and read them again later."
        )


def _any_has(token: str, ids: list[Any]) -> bool:
    return any(isinstance(each, str) and each.rpartition("-")[0] == token for each in ids)


class _Join:
    """Gives replies their positions by id, and lets each through once however often the download restarts."""

    def __init__(self, id_start: str, count: int) -> None:
        self._prefix = id_start
        self._met = bytearray(count)
        self._misshapen: dict[int, Reply] = {}
        self._answers = 0
        self.count = count
        self.strays: list[Reply] = []
        """Of the last download alone, as is `corrupt`, since an earlier one may have spoilt an id."""
        self.corrupt = 0

    @property
    def complete(self) -> bool:
        return 0 not in self._met

    @property
    def is_empty(self) -> bool:
        return not (1 in self._met or self._misshapen or self.strays)

    @property
    def answers(self) -> int:
        return self._answers + len(self._still_misshapen())

    def absent(self) -> list[int]:
        if self.complete:
            return []
        return [position for position, met in enumerate(self._met) if not met and position not in self._misshapen]

    def new(self, ids: list[Any], replies: list[Reply]) -> list[Reply]:
        met, fresh = self._met, []
        for position, reply in zip(self._positions(ids), replies, strict=True):
            if position >= self.count:
                self.strays.append(reply)
            elif not met[position]:
                met[position] = True
                reply.position = position
                fresh.append(reply)
        self._answers += sum([reply.text is not None or reply.usage is not None for reply in fresh])
        return fresh

    def set_aside(self, ids: list[Any], replies: list[Reply]) -> None:
        """Lines in an unknown form wait until the end, since another download may have them whole."""
        for position, reply in zip(self._positions(ids), replies, strict=True):
            if position < self.count:
                reply.position = position
                self._misshapen[position] = reply

    def leftovers(self) -> list[Reply]:
        return self.strays + self._still_misshapen()

    def _still_misshapen(self) -> list[Reply]:
        return [reply for position, reply in self._misshapen.items() if not self._met[position]]

    def _positions(self, ids: list[Any]) -> list[int]:
        """`count` or more for an id that is not ours."""
        prefix, skip, count = self._prefix, len(self._prefix), self.count
        numbers = [each[skip:] if type(each) is str and each.startswith(prefix) else "" for each in ids]
        return [int(digits) if digits.isdecimal() and len(digits) < 10 else count for digits in numbers]
