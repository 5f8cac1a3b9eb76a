"""Percentiles of any number of values, in bounded memory."""

from array import array
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import accumulate

_FEW = 2048
"""So many values take less memory than their counters would, and no time to round."""


class Quantiles:
    """Counts values at a few significant digits. With four, a percentile is within 0.05% of the exact one."""

    def __init__(self, digits: int = 4) -> None:
        self._format = f"%.{digits}g"
        self._few = array("d")
        self._counts: Counter[float] = Counter()
        """One of these two is empty."""

    def __len__(self) -> int:
        return len(self._few) + self._counts.total()

    def extend(self, values: Iterable[float]) -> None:
        self._few.extend(values)
        if self._counts or len(self._few) > _FEW:
            self._counts.update(map(float, map(self._format.__mod__, self._few)))
            del self._few[:]

    def update(self, other: "Quantiles") -> None:
        self._counts.update(other._counts)
        self.extend(other._few)

    def at(self, share: float) -> float:
        """The value below which `share` of all lie, interpolating linearly between neighbours."""
        values = sorted(self._counts or self._few)
        ranks: Sequence[int] = range(1, len(values) + 1)
        if self._counts:
            ranks = list(accumulate(self._counts[value] for value in values))
        rank, fraction = divmod(share * (ranks[-1] - 1), 1)
        places = (bisect_right(ranks, min(at, ranks[-1] - 1)) for at in (rank, rank + 1))
        low, high = (float(self._format % values[place]) for place in places)
        return low + (high - low) * fraction
