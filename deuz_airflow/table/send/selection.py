"""Choosing how many rows go into the next batch: as many as fit its size, the provider's queue and the budget."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from deuz_airflow.core.billing.prices import Tier
from deuz_airflow.core.billing.records import ZERO, Amount
from deuz_airflow.core.types.requests import Content
from deuz_airflow.core.wire.writer import RequestWriter
from deuz_airflow.table.chunks import rows_in_a_chunk
from deuz_airflow.table.state.packing import Indices
from deuz_airflow.table.state.snapshot import Snapshot
from deuz_airflow.table.terms.holds import Holds

Encode = Callable[[int, Sequence[Content], Sequence[str | None] | None], list[bytes]]
"""From the first position, the contents and any per-row instructions to each request's bytes."""
Shortage = Literal["budget", "queue"]


@dataclass(frozen=True)
class Selection:
    """The requests chosen for one batch, by position. It is false when nothing fitted."""

    rows: list[int] = field(default_factory=list)
    input_tokens: list[int] = field(default_factory=list)
    hold_pico: list[int] = field(default_factory=list)
    hold_tokens: list[int] = field(default_factory=list)
    short_of: Shortage | None = None
    next_hold: Amount = ZERO
    """The worst case of the first request that was left out."""
    too_few: list[int] = field(default_factory=list)
    """The rows that fitted, where the host takes no batch so small."""

    def __len__(self) -> int:
        return len(self.rows)

    def __add__(self, later: "Selection") -> "Selection":
        return Selection(
            self.rows + later.rows,
            self.input_tokens + later.input_tokens,
            self.hold_pico + later.hold_pico,
            self.hold_tokens + later.hold_tokens,
            later.short_of,
            later.next_hold,
        )


@dataclass(frozen=True)
class Selector:
    """Reads and prices a plan's requests, against the `money` that is free just now."""

    snapshot: Snapshot
    holds: Holds
    tier: Tier
    money: Amount
    provider_ahead: float | None
    """By how many seconds the provider's clock, whose day decides the rates, is ahead of ours."""
    cuts: int = 0
    """See `Batch.cuts`."""

    @property
    def writer(self) -> RequestWriter:
        return self.holds.writer

    def average_input(self, rows: Indices) -> float:
        """As the writer would estimate it. Only the first rows are read, and the others count by their size."""
        contents, instructions = next(self.snapshot.requests(rows))
        index, shared = self.snapshot.index, self.writer.shared_tokens
        own_bytes = index.size[rows] - len(index.shared.start.encode())
        own_tokens = np.mean(self.writer.input_tokens(contents, instructions)) - shared
        return float(shared + own_tokens * own_bytes.mean() / own_bytes[: len(contents)].mean())

    def select(
        self, rows: Indices, encode: Encode, max_bytes: int, queue_tokens: float = math.inf, *, alone: bool = False
    ) -> Iterator[tuple[list[bytes], Selection]]:
        """The front of `rows` that fits, encoded. It comes in pieces, since a batch may be too large for memory.

        `alone` lets the smallest batch pass the queue's bound, since with none open the run could otherwise never end.
        """
        if self.tier == "standard":
            # Direct calls wait in memory, where a batch goes to disk.
            max_bytes = min(max_bytes, 2 * self.writer.model.host.max_request_bytes)
        taken, output_tokens = 0, self.writer.max_output_tokens
        left = {"bytes": max_bytes, "queue": queue_tokens, "pico": self.money.pico, "tokens": self.money.tokens}
        # Each encoded request has its own copy of the instructions and the schema.
        for contents, instructions in self.snapshot.requests(rows, rows_in_a_chunk(len(self.writer.body(" ")))):
            lines, tokens = encode(taken, contents, instructions), self.writer.input_tokens(contents, instructions)
            held = self.holds.input_tokens(tokens)
            pico, all_tokens = self.holds.pico(held), np.add(held, output_tokens)
            if alone and (lacking := self.writer.can.least_batch_requests - taken) > 0:
                left["queue"] = max(left["queue"], sum(tokens[:lacking]))
            needs = {
                "bytes": np.add(list(map(len, lines)), 1),  # One more for the separator.
                "queue": np.array(tokens),
                "pico": np.array(pico, float),
                "tokens": all_tokens,
            }
            fitting = {name: int((need.cumsum() <= left[name]).sum()) for name, need in needs.items()}
            count = min(fitting.values())
            piece = Selection(
                rows[taken : taken + count].tolist(), tokens[:count], pico[:count], all_tokens[:count].tolist()
            )
            if count < len(lines):
                short_of: Shortage | None = "queue" if fitting["queue"] == count else None
                if count in (fitting["pico"], fitting["tokens"]):
                    short_of = "budget"
                next_hold = Amount(pico[count], int(all_tokens[count]))
                yield lines[:count], replace(piece, short_of=short_of, next_hold=next_hold)
                return
            yield lines, piece
            taken += count
            left = {name: left[name] - float(need.sum()) for name, need in needs.items()}
