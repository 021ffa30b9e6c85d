"""The exact bound on disagreement, from a random sample of the rows that the classifier may answer.

Those rows are ranked before the sample's answers are looked at, and the classifier keeps a leading stretch of them. It
breaks its promise only if that stretch holds more than the allowed number of wrong rows that were not in the sample,
and so were not put right. For that, few of the first wrong rows in the ranking must have been drawn, and how few is
hypergeometric. So one sample both picks the stretch and bounds it, with nothing to correct for.
"""

from bisect import bisect_left
from typing import NamedTuple

import numpy as np
from scipy.stats import hypergeom

_RISK = 0.05


class Sample(NamedTuple):
    """Of `size` rows, drawn without replacement from `among`."""

    among: int
    size: int

    def rules_out(self, unseen: int, seen: int) -> bool:
        """Whether more than `unseen` wrong rows would hardly ever show as few as `seen`."""
        wrong = unseen + 1 + seen
        return wrong > self.among or bool(hypergeom.cdf(seen, self.among, wrong, self.size) <= _RISK)

    def most_seen(self, unseen: int) -> int:
        """How many wrong rows the stretch may show. Below 0 if even none would prove too little."""
        seen = np.arange(min(self.size, max(0, self.among - unseen - 1)) + 1)
        fails = ~(hypergeom.cdf(seen, self.among, unseen + 1 + seen, self.size) <= _RISK)
        return int(fails.argmax()) - 1 if fails.any() else self.size

    def most_unseen(self, seen: int) -> int:
        return bisect_left(range(self.among), True, key=lambda unseen: self.rules_out(unseen, seen))
