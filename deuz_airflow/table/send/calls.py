"""A slice's direct calls. Threads start them as far as they are allowed to, and keep each reply as it arrives.

So neither a slow write nor an exception in the thread that saves them holds up a call or drops a reply.
"""

import math
import threading
from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import groupby

from deuz_airflow.core.clock import Clock
from deuz_airflow.core.types.replies import Reply

_OUTAGE_AFTER = 3
_LOOK_SECONDS = 0.1


def is_outage(replies: list[Reply]) -> bool:
    """Whether several calls in a row have failed for a transient reason."""
    runs = groupby(reply.transient and not reply.fatal for reply in replies)
    return any(failed and len(list(run)) >= _OUTAGE_AFTER for failed, run in runs)


class Calls:
    """A call asks for the requests from one of `edges` to the next. Towards the outside, all counts are of requests."""

    def __init__(self, ask: Callable[[int, int], list[Reply]], edges: Sequence[int], width: int, clock: Clock) -> None:
        self._ask, self._edges, self._clock = ask, edges, clock
        self.width = min(width, len(edges) - 1)
        self._begun = self._ended = 0
        self.replies: list[Reply] = []
        """In the order of arrival. It only grows."""
        self.errors: list[BaseException] = []
        self._changed = threading.Condition()
        self._wanted, self._allowed, self._deadline = len(edges) - 1, 0, -math.inf

    @property
    def started(self) -> int:
        return self._edges[self._begun]

    def work(self) -> None:
        """What each of `width` threads runs."""
        while (call := self._take()) is not None:
            try:
                replies = self._ask(self._edges[call], self._edges[call + 1])
            except BaseException as error:
                with self._changed:
                    self.errors.append(error)
                    self._ended += 1
                    self.stop()
            else:
                with self._changed:
                    self.replies += replies
                    self._ended += 1
                    if any(reply.fatal for reply in replies) or is_outage(self.replies[-_OUTAGE_AFTER:]):
                        self.stop()
                    self._changed.notify_all()

    def _take(self) -> int | None:
        with self._changed:
            self._changed.wait_for(lambda: self._begun == self._wanted or self._may_start())
            if self._begun == self._wanted:
                return None
            self._begun += 1
            return self._begun - 1

    def _may_start(self) -> bool:
        return self.started < self._allowed and self._clock.now() <= self._deadline

    @property
    def are_over(self) -> bool:
        return self._ended == self._wanted

    def next_bound(self, more: int) -> int:
        """How many requests to allow next: those of a call for each thread now, of one after that, and `more`.

        A bound that is lower than the last holds at once, since it is true only if no call passes it while it is saved.
        """
        with self._changed:
            least = self._edges[min(self._wanted, self._ended + 2 * self.width)]
            bound = self._edges[min(self._wanted, bisect_left(self._edges, least + more))]
            self._allowed = min(self._allowed, bound)
            return bound

    def allow(self, bound: int, deadline: float) -> None:
        with self._changed:
            self._allowed, self._deadline = bound, deadline
            self._changed.notify_all()

    def stop(self) -> None:
        """Start no more."""
        with self._changed:
            self._wanted = self._begun
            self._changed.notify_all()

    def wait(self, until: Callable[[], bool] = lambda: False) -> None:
        """Also ends when the calls are over, or when a thread is idle for want of being allowed more."""

        def is_held_up() -> bool:
            return self._begun < min(self._wanted, self._ended + self.width) and not self._may_start()

        with self._changed:
            while not (self.are_over or is_held_up() or until()):
                self._changed.wait(_LOOK_SECONDS)
