"""The requests of a service's last minutes, in bounded memory."""

from heapq import heappush, heappushpop, nlargest

from processors.analysis.overview import Bins, Percentiles
from processors.finished import FinishedRequest
from processors.spans import MILLISECOND, SECOND

SLOT_NS = 15 * SECOND
SLOTS = 20
SLOWEST = 10
_DIGITS = 3  # within 0.5%, and at most 900 counters for each power of ten


class _Slot:
    def __init__(self) -> None:
        self.percentiles = Percentiles(_DIGITS)
        self.slowest: list[tuple[float, int, FinishedRequest]] = []


class Recent:
    """The minutes count back from the newest request, by the spans' own times, so a backlog passes through."""

    def __init__(self) -> None:
        self.newest_ns = 0
        self._slots: dict[int, _Slot] = {}
        self._added = 0

    def add(self, request: FinishedRequest, now_ns: int) -> None:
        """No request counts as later than `now_ns`, or one wrong clock would hide all the others."""
        ended_ns = request.first_seen_ns + int((request.e2e_ms or 0) * MILLISECOND)
        ended_ns = min(max(ended_ns, self.newest_ns) if request.e2e_ms is None else ended_ns, now_ns)
        self.newest_ns = max(self.newest_ns, ended_ns)
        slot = self._slots.get(ended_ns // SLOT_NS) or self._open(ended_ns // SLOT_NS)
        slot.percentiles.add(request)
        self._added += 1
        if (waited := wait_ms(request)) is not None:
            (heappush if len(slot.slowest) < SLOWEST else heappushpop)(slot.slowest, (waited, self._added, request))

    @property
    def bins(self) -> Bins:
        return Bins((self.newest_ns // SLOT_NS + 1 - SLOTS) * SLOT_NS, SLOT_NS, SLOTS)

    def by_end(self) -> list[Percentiles]:
        """Copies, one for each of `bins`."""
        first = self.bins.start_ns // SLOT_NS
        slots = (self._slots.get(number) for number in range(first, first + SLOTS))
        return [Percentiles.merged([slot.percentiles] if slot else []) for slot in slots]

    def slowest(self) -> list[FinishedRequest]:
        """Each once, though a worker that takes a partition back joins some of its requests again."""
        entries = {entry[2].key: entry for slot in self._slots.values() for entry in slot.slowest}
        return [request for _, _, request in nlargest(SLOWEST, entries.values())]

    def _open(self, number: int) -> _Slot:
        slot = self._slots[number] = _Slot()
        oldest = self.bins.start_ns // SLOT_NS
        self._slots = {own: kept for own, kept in self._slots.items() if own >= oldest}
        return slot


def wait_ms(request: FinishedRequest) -> float | None:
    """The TTFT or, of a request that was aborted in the queue, how long it had waited."""
    return request.ttft_ms if request.abandoned_wait_ms is None else request.e2e_ms
