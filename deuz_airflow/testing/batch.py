"""A batch's lifecycle, the same on every provider. It advances lazily: to the current time, whenever it is read."""

import math
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, Literal

import msgspec

from .host import Host
from .records import ANSWERED, File, ModelRequest, Result
from .switches import DamageKind, Stall, Switches

State = Literal["validating", "running", "finalizing", "cancelling", "completed", "cancelled", "expired", "failed"]


@dataclass(eq=False)
class Batch:
    id: str
    host: Host = field(repr=False)
    account: str
    model: str
    size: int
    created_at: float
    requests: list[ModelRequest] = field(repr=False)
    """In the order in which they finish."""
    details: dict[str, Any] = field(repr=False)
    """What the create call said, such as `metadata` or `displayName`, for the host to repeat."""
    queued_tokens: int = 0
    foreign: bool = False
    stall: Stall | None = None
    state: State = "validating"
    cancelled_at: float | None = None
    ended_at: float | None = None
    error: dict[str, Any] | None = None
    deleted: bool = False
    done: int = 0
    counts: dict[str, int] = field(default_factory=lambda: dict.fromkeys(("ok", "errored", "expired", "cancelled"), 0))
    input_tokens: int = 0
    output_tokens: int = 0
    cost_usd: Decimal = Decimal(0)
    lines: list[bytes] = field(default_factory=list, repr=False)
    error_lines: list[bytes] = field(default_factory=list, repr=False)
    output: File | None = field(default=None, repr=False)
    errors: File | None = field(default=None, repr=False)

    @property
    def ended(self) -> bool:
        return self.ended_at is not None

    @property
    def expires_at(self) -> float:
        return self.created_at + self.host.window_seconds

    def due(self, now: float, switches: Switches) -> tuple[int, State]:
        """How many rows should have finished by now, and the state that the batch should be in."""
        stops_at = self.expires_at
        if self.cancelled_at is not None:
            stops_at = min(stops_at, self.cancelled_at + switches.cancelling_seconds)
        elapsed = min(now, stops_at) - self.created_at
        rows = math.floor(self.size * _share(elapsed, switches.batch_seconds))
        if self.stall:
            rows = min(rows, round(self.size * self.stall.fraction))

        if self.cancelled_at is not None:
            if self.stall:
                share = _share(now - self.cancelled_at, switches.cancelling_seconds)
                rows = min(self.size, rows + math.floor(switches.rows_while_cancelling * share))
            return rows, "cancelled" if now >= stops_at else "cancelling"
        if self.stall and self.stall.then and elapsed >= switches.batch_seconds:
            return rows, self.stall.then
        if rows == self.size and not self.stall:
            finalized = now >= self.created_at + switches.batch_seconds + switches.finalizing_seconds
            return rows, "completed" if finalized else "finalizing"
        return rows, "expired" if now >= stops_at else "running"

    def set_error(self, code: str, message: str, line: int | None = None) -> None:
        self.state, self.error = "failed", {"code": code, "message": message, "param": None, "line": line}

    def write(self, request: ModelRequest, result: Result, damage: DamageKind | None) -> None:
        ids = [request.custom_id]
        if damage:
            stray = f"stray-{result.id[:8]}"
            spoilt: dict[str, list[str | None]] = {"missing": [], "null-id": [None], "unknown-id": [stray]}
            ids = (spoilt | {"repeated": ids * 2, "extra": [*ids, stray]}).get(damage, ids)
        lines = self.error_lines if self.host.has_error_file and result.outcome not in ANSWERED else self.lines
        for custom_id in ids:
            line = msgspec.json.encode(self.host.line(request, result, custom_id))
            if damage == "corrupt":
                line = line[: len(line) // 2]
                # Inline results sit in one JSON document, which has to stay readable.
                line = msgspec.json.encode(line.decode(errors="ignore")) if self.details.get("inline") else line
            lines.append(line)

    def shown_counts(self, switches: Switches) -> tuple[int, int]:
        """Succeeded and failed rows, as the provider reports them."""
        good = self.counts["ok"]
        bad = sum(self.counts.values()) - good
        return (good + bad, 0) if switches.lying_counts else (good, bad)


def _share(elapsed: float, seconds: float) -> float:
    return min(1, max(0, elapsed / seconds)) if seconds else 1
