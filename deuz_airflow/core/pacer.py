"""Lets thousands of waiting tasks share one event loop without holding it up."""

import asyncio
from collections.abc import Callable
from typing import TypeVar
from weakref import WeakValueDictionary

T = TypeVar("T")

_SECONDS_BETWEEN_STARTS = 0.003
# An open call is a socket and some 125 objects. Thousands of them run out of file descriptors, and make each full
# garbage collection stop the loop for 100 ms.
_MOST_OPEN_CALLS = 400


class Pacer:
    """Starts one loop's calls one at a time, and bounds how many are open at one host."""

    def __init__(self) -> None:
        self._turn = asyncio.Lock()
        self._next_start = 0.0
        self._places: dict[str, asyncio.Semaphore] = {}

    @staticmethod
    def of_running_loop() -> "Pacer":
        loop = asyncio.get_running_loop()
        return _PACERS.get(loop) or _PACERS.setdefault(loop, Pacer())

    def places(self, base_url: str) -> asyncio.Semaphore:
        """One set for each host, so that a slow one delays no other."""
        if base_url not in self._places:
            self._places[base_url] = asyncio.Semaphore(_MOST_OPEN_CALLS)
        return self._places[base_url]

    async def start(self, set_up: Callable[[], T]) -> T:
        """Wait for a turn, and run the call's blocking set-up in a thread."""
        async with self._turn:
            loop = asyncio.get_running_loop()
            await asyncio.sleep(self._next_start - loop.time())
            self._next_start = loop.time() + _SECONDS_BETWEEN_STARTS
            return await asyncio.to_thread(set_up)


# Weak in its values: a pacer lives while calls use it, and so never keeps a finished loop alive.
_PACERS: WeakValueDictionary[asyncio.AbstractEventLoop, Pacer] = WeakValueDictionary()
