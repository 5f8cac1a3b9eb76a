"""The requests of a service's last minutes, in bounded memory."""

from collections import defaultdict
from collections.abc import Iterable
from operator import attrgetter

from spanjoin.processors.analysis.summary.overview import Bins, Percentiles, grouped, values
from spanjoin.processors.analysis.summary.quantiles import Quantiles
from spanjoin.processors.model.finished import FinishedRequest
from spanjoin.processors.model.spans import MILLISECOND, SECOND

SLOT_NS = 10 * SECOND
SLOTS = 30
SLOWEST = 10
_LONGEST_PROMPTS = 5
_DIGITS = 3  # within 0.5%, and at most 900 counters for each power of ten
_REPLICA_DIGITS = 2
_Replica = tuple[str, ...]


class Waits:
    """One replica's waits for the first token, also of the requests that got none."""

    def __init__(self) -> None:
        self.quantiles, self.no_token = Quantiles(_REPLICA_DIGITS), 0

    def extend(self, requests: list[FinishedRequest]) -> None:
        self.quantiles.extend(filter(None, map(wait_ms, requests)))
        self.no_token += len(values(requests, "no_token_ms"))

    def update(self, other: "Waits") -> None:
        self.quantiles.update(other.quantiles)
        self.no_token += other.no_token


class _Slot:
    def __init__(self) -> None:
        self.percentiles = Percentiles(digits=_DIGITS)
        self.replicas: dict[_Replica, Waits] = defaultdict(Waits)
        self.slowest: list[FinishedRequest] = []
        self.longest: list[FinishedRequest] = []
        self.is_shared = False

    def extend(self, requests: list[FinishedRequest]) -> None:
        self.percentiles.extend(requests)
        for replica, own in grouped(requests, attrgetter("engine_host", "replica")).items():
            self.replicas[replica].extend(own)
        self.slowest = _slowest(self.slowest + requests)
        by_prompt = sorted(self.longest + requests, key=lambda own: own.prompt_tokens or 0, reverse=True)
        self.longest = by_prompt[:_LONGEST_PROMPTS]

    def own_copy(self) -> "_Slot":
        if not self.is_shared:
            return self
        copy = _Slot()
        copy.slowest, copy.longest = self.slowest, self.longest
        copy.percentiles.update(self.percentiles)
        for replica, waits in self.replicas.items():
            copy.replicas[replica].update(waits)
        return copy


class Recent:
    """The minutes count back from the newest request, by the spans' own times, so a backlog passes through."""

    def __init__(self) -> None:
        self.newest_ns = 0
        self._slots: dict[int, _Slot] = {}

    def extend(self, requests: list[FinishedRequest], now_ns: int) -> None:
        """No request counts as later than `now_ns`, or one wrong clock would hide all the others."""

        def slot_of(request: FinishedRequest) -> int:
            length_ms = request.no_token_ms if request.e2e_ms is None else request.e2e_ms
            ended_ns = request.first_seen_ns + int((length_ms or 0) * MILLISECOND)
            if ended_ns > self.newest_ns:
                self.newest_ns = ended_ns = min(ended_ns, now_ns)
            return (self.newest_ns if length_ms is None else ended_ns) // SLOT_NS

        for number, own in grouped(requests, slot_of).items():
            slot = self._slots[number] = self._slots[number].own_copy() if number in self._slots else _Slot()
            slot.extend(own)
        self._slots = {number: self._slots[number] for number in _numbers(self.bins) if number in self._slots}

    def copy(self) -> "Recent":
        """For another thread to read. It is quick: a slot is copied only when it next changes."""
        copy = Recent()
        copy.newest_ns, copy._slots = self.newest_ns, dict(self._slots)
        for slot in self._slots.values():
            slot.is_shared = True
        return copy

    @property
    def bins(self) -> Bins:
        return bins_until(self.newest_ns)

    def by_end(self, bins: Bins | None = None) -> list[Percentiles]:
        slots = map(self._slots.get, _numbers(bins or self.bins))
        return [slot.percentiles if slot else Percentiles() for slot in slots]

    def by_replica(self, since_ns: int) -> dict[_Replica, Waits]:
        """By host and label."""
        found: dict[_Replica, Waits] = defaultdict(Waits)
        for slot in (slot for number, slot in self._slots.items() if number * SLOT_NS >= since_ns):
            for replica, waits in slot.replicas.items():
                found[replica].update(waits)
        return found

    def slowest(self, bins: Bins | None = None) -> list[FinishedRequest]:
        slots = filter(None, map(self._slots.get, _numbers(bins or self.bins)))
        return _slowest({request.key: request for slot in slots for request in slot.slowest}.values())

    def longest_prompts(self) -> list[FinishedRequest]:
        return [request for slot in self._slots.values() for request in slot.longest]


def bins_until(end_ns: int) -> Bins:
    return Bins((end_ns // SLOT_NS + 1 - SLOTS) * SLOT_NS, SLOT_NS, SLOTS)


def wait_ms(request: FinishedRequest) -> float:
    """It is 0 if unknown."""
    return request.ttft_ms or request.no_token_ms or 0


def _numbers(bins: Bins) -> range:
    return range(bins.start_ns // SLOT_NS, bins.end_ns // SLOT_NS)


def _slowest(requests: Iterable[FinishedRequest]) -> list[FinishedRequest]:
    return [request for request in sorted(requests, key=wait_ms, reverse=True)[:SLOWEST] if wait_ms(request)]
