"""Lets thousands of waiting tasks share one event loop without holding it up.

The longest pause is a full garbage collection, which takes about 1 ms for every 2,000 live objects. So whatever a
waiting task holds, here or in its callers, is kept to few objects.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar
from weakref import WeakValueDictionary

from asgiref.sync import sync_to_async

T = TypeVar("T")

_SECONDS_BETWEEN_STARTS = 0.003
_MOST_OPEN_CALLS = 64
"""Each is a socket and some 125 objects."""

# Weak in their values: these live while calls use them, and so never keep a finished loop alive.
_PLACES: WeakValueDictionary[tuple[asyncio.AbstractEventLoop, str], asyncio.Semaphore] = WeakValueDictionary()
_TURNS: WeakValueDictionary[asyncio.AbstractEventLoop, asyncio.Lock] = WeakValueDictionary()
_SIGNERS = ThreadPoolExecutor(4, "deuz-sign-in")


def places_at(base_url: str) -> asyncio.Semaphore:
    """Bounds the running loop's open calls. Each host has places of its own, so that a slow one delays no other."""
    return _PLACES.setdefault((asyncio.get_running_loop(), base_url), asyncio.Semaphore(_MOST_OPEN_CALLS))


async def start_in_turn(set_up: Callable[[], T]) -> T:
    """Wait for a turn, then run a blocking set-up in a thread. Tasks that start together would stall the loop."""
    async with _TURNS.setdefault(asyncio.get_running_loop(), asyncio.Lock()):
        await asyncio.sleep(_SECONDS_BETWEEN_STARTS)
        return await asyncio.to_thread(set_up)


async def signing_in(work: Callable[[], T]) -> T:
    """In threads of our own, since a slow token service must not hold up those that every trigger shares.

    Unlike a plain thread, asgiref lets the work read a connection through the triggerer's event loop.
    """
    return await sync_to_async(work, thread_sensitive=False, executor=_SIGNERS)()
