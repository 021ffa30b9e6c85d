"""A clock that tests move."""

import asyncio
import threading
import time

from deuz_airflow.core.clock import Clock


class ManualClock(Clock):
    """Stands still until someone sleeps or calls `advance`. `start` is in Unix seconds and defaults to now."""

    def __init__(self, start: float | None = None) -> None:
        self._now = float(int(time.time())) if start is None else start
        self._lock = threading.Lock()

    def now(self) -> float:
        return self._now

    def advance(self, seconds: float) -> None:
        with self._lock:
            self._now += max(seconds, 0)

    def sleep(self, seconds: float) -> None:
        self.advance(seconds)

    async def asleep(self, seconds: float) -> None:
        self.advance(seconds)
        # Without this a polling task would starve the loop and could never be cancelled.
        await asyncio.sleep(0)
