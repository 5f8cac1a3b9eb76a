"""Legs in the order in which something falls due for them."""

from collections.abc import Iterator
from heapq import heapify, heappop, heappush

from spanjoin.processors.model.leg import Leg
from spanjoin.processors.model.spans import MAX_TIME_NS


class Agenda:
    """An entry is never withdrawn: whoever takes it checks that the leg still names that time."""

    def __init__(self) -> None:
        self._heap: list[tuple[int, int, Leg]] = []
        self._new: list[tuple[int, int, Leg]] = []
        """Many entries are void before anyone looks, and so never enter the heap."""

    def add(self, due_ns: int, leg: Leg) -> None:
        self._new.append((due_ns, leg.serial, leg))

    def due(self, now_ns: int, open_legs: int) -> Iterator[tuple[int, Leg]]:
        """Take the entries of open legs from before `now_ns`, also those that are added meanwhile."""
        heap = self._merged()
        while heap and (heap[0][0] < now_ns or heap[0][2].closed_ns):
            due_ns, _, leg = heappop(heap)
            if not leg.closed_ns:
                yield due_ns, leg
                self._merged()
        if len(heap) > 2 * open_legs + 1024:
            heap[:] = [entry for entry in heap if not entry[2].closed_ns]
            heapify(heap)

    @property
    def next_ns(self) -> int:
        return heap[0][0] if (heap := self._merged()) else MAX_TIME_NS

    def _merged(self) -> list[tuple[int, int, Leg]]:
        for entry in self._new:
            due_ns, _, leg = entry
            timers = leg.timers
            if not leg.closed_ns and due_ns in (timers.deadline_ns, timers.verdict_due_ns, timers.confirm_ns):
                heappush(self._heap, entry)
        self._new.clear()
        return self._heap
