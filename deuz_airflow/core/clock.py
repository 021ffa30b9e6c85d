"""Time, passed in so that tests need no sleep."""

import asyncio
import time


class Clock:
    """The wall clock, in Unix seconds. Deadlines cross processes, so a monotonic clock would not do."""

    def now(self) -> float:
        return time.time()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def asleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)


WALL_CLOCK = Clock()
