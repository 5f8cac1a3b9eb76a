"""Books every moment that a request waits to be scheduled to what kept it out of the batch.

A request that has just been queued waits for the running step. Once a plan has passed it over, it waits for that plan's
limit until the next. All that are held share one sum, so a step costs the same however many wait. What was not seen is
booked as unknown when the wait ends, so the bookings add up to the queue waits.
"""

from spanjoin.processors.metrics.aggregates import Tally
from spanjoin.processors.metrics.catalog import QUEUE_HELD, ROUTED
from spanjoin.processors.model.engine import Queue
from spanjoin.processors.model.leg import Leg, Place, Role
from spanjoin.processors.model.log import Limit
from spanjoin.processors.model.spans import SECOND

BOOKING_LAG_NS = SECOND
"""Between plans, waiting is booked only this far behind the rows, as a row may tell of a moment before its own."""
_DECODE, _STEP = Role.DECODE, Limit.STEP


class Queues:
    """Those of one host, by the number of their place. Number 0 has the requests that no replica is known to hold."""

    def __init__(self, held: dict[int, Queue], legs: dict[int, Leg], tally: Tally) -> None:
        self.held, self._legs, self._tally = held, legs, tally

    def at(self, place: Place) -> Queue:
        if (queue := self.held.get(place.number)) is None:
            queue = self.held[place.number] = Queue(place.label)
        elif place.label != queue.label and place.label:
            queue.label = place.label
        return queue

    def running(self, queue: Queue) -> list[Leg]:
        """The legs that it has admitted and that are still open, though they may be over."""
        return [self._legs[serial] for serial in queue.running]

    def head(self, queue: Queue, at_ns: int) -> Leg | None:
        """The leg that has waited longest, of those that a plan at this time passed over."""
        for serial in queue.held:
            return self._legs[serial]
        for serial, since_ns in queue.fresh.items():
            if since_ns <= at_ns:
                return self._legs[serial]
        return None

    def enter(self, leg: Leg, at_ns: int) -> None:
        if not (leg.admitted or leg.outcome or leg.closed_ns):
            queue = self.at(leg.origin.place)
            if leg.serial not in queue.held:
                queue.fresh.setdefault(leg.serial, at_ns if at_ns > leg.timers.booked_ns else leg.timers.booked_ns)

    def move(self, leg: Leg, place: Place) -> None:
        """The leg is about to be placed elsewhere."""
        if place.number == leg.origin.place.number:
            return
        if not leg.origin.place.number:
            role = _DECODE if self.at(place).decodes or is_transferred(leg) else leg.origin.role
            self._tally.add(ROUTED, (place.label, role))
        if (old := self.held.get(leg.origin.place.number)) is None:
            return
        if leg.serial in old.running:
            _run(self.at(place), leg)
            del old.running[leg.serial]
        elif since_ns := self._take_out(old, leg)[0]:
            self.at(place).fresh[leg.serial] = since_ns

    def admit(self, leg: Leg, at_ns: int) -> None:
        """`at_ns` is 0 if the moment was not seen."""
        queue = self.at(leg.origin.place)
        self._leave(queue, leg, at_ns)
        _run(queue, leg)

    def leave(self, leg: Leg, at_ns: int) -> None:
        """Its wait ended at `at_ns` or, with 0, at some time before it was last seen."""
        self._leave(self.at(leg.origin.place), leg, at_ns)

    def _leave(self, queue: Queue, leg: Leg, at_ns: int) -> None:
        since_ns, limit = self._take_out(queue, leg)
        if since_ns:
            if (at_ns := at_ns or leg.last_seen_ns) < leg.queued_ns:
                at_ns = leg.queued_ns
        elif not (at_ns and (since_ns := leg.timers.booked_ns or leg.queued_ns)) or at_ns < leg.queued_ns:
            return
        leg.timers.booked_ns, pull = at_ns, leg.transfer
        if since_ns < at_ns and pull.pull_end_ns:
            start_ns = min(max(pull.pull_start_ns, since_ns), at_ns)
            end_ns = min(max(pull.pull_end_ns, since_ns), at_ns)
            limit = Limit.STEP if limit is Limit.KV_TRANSFER else limit
            self._book(queue, limit, start_ns - since_ns)
            self._book(queue, Limit.KV_TRANSFER, end_ns - start_ns)
            since_ns = end_ns
        self._book(queue, limit, at_ns - since_ns)

    def lose_sight(self, leg: Leg, at_ns: int) -> None:
        """From here on it is not known whether the leg waits."""
        queue = self.held.get(leg.origin.place.number)
        if queue and (leg.serial in queue.fresh or leg.serial in queue.held):
            self.leave(leg, max(at_ns, queue.fresh.get(leg.serial, queue.booked_ns)))

    def close(self, leg: Leg) -> None:
        queue = self.held.get(leg.origin.place.number)
        if queue and leg.serial in queue.running:
            del queue.running[leg.serial]
            queue.decodes = is_transferred(leg)
            if (ended_ns := leg.ended_ns or busy_until_ns(leg, leg.closed_ns)) > queue.ended_ns:
                queue.ended_ns = ended_ns
        else:
            self.lose_sight(leg, leg.closed_ns)

    def whole(self, leg: Leg, until_ns: int) -> None:
        """A request that is reported after its end says how long it waited, but not why."""
        if leg.origin.place.label:
            self._tally.add(ROUTED, (leg.origin.place.label, leg.origin.role))
        if 0 < leg.queued_ns < until_ns:
            self._tally.add(QUEUE_HELD, (leg.origin.place.label, Limit.UNKNOWN), until_ns - leg.queued_ns)

    def pass_over(self, queue: Queue, at_ns: int, limit: Limit, transfers: int) -> None:
        """A plan left out all that were queued before it."""
        self._book_held(queue, at_ns)
        if queue.fresh:
            self._book_fresh(queue, at_ns)
            for serial, since_ns in list(queue.fresh.items()):
                if since_ns == at_ns:
                    del queue.fresh[serial]
                    queue.held[serial] = None
                    if queue.booked_ns != at_ns:
                        self._book(queue, limit, queue.booked_ns - at_ns)
        queue.limit, queue.transfers = limit, transfers

    def keep_up(self, until_ns: int) -> None:
        """Book the waiting so far, since no plan does that while a replica hangs."""
        for queue in self.held.values():
            if queue.held:
                self._book_held(queue, until_ns)
            if queue.fresh:
                self._book_fresh(queue, until_ns)

    def keep_only(self, numbers: set[int]) -> None:
        for number in self.held.keys() - numbers:
            if not ((queue := self.held[number]).fresh or queue.held or queue.running):
                del self.held[number]

    def _take_out(self, queue: Queue, leg: Leg) -> tuple[int, Limit]:
        """Until when the leg's wait is booked, or 0 if it is not in the queue, and what it has waited for since."""
        if since_ns := queue.fresh.pop(leg.serial, 0):
            return since_ns, _first_wait(queue, leg)
        if leg.serial not in queue.held:
            return 0, Limit.UNKNOWN
        del queue.held[leg.serial]
        if queue.transfers and (is_transferred(leg) or queue.transfers > len(queue.held)):
            queue.transfers -= 1
            return queue.booked_ns, Limit.KV_TRANSFER
        return queue.booked_ns, queue.limit

    def _book_held(self, queue: Queue, until_ns: int) -> None:
        if (span_ns := until_ns - queue.booked_ns) <= 0 and queue.held:
            return
        queue.booked_ns, transfers = until_ns, queue.transfers and min(queue.transfers, len(queue.held))
        self._book(queue, queue.limit, span_ns * (len(queue.held) - transfers))
        if transfers:
            self._book(queue, Limit.KV_TRANSFER, span_ns * transfers)

    def _book_fresh(self, queue: Queue, until_ns: int) -> None:
        for serial, since_ns in queue.fresh.items():
            if since_ns < until_ns:
                queue.fresh[serial] = until_ns
                self._book(queue, _first_wait(queue, self._legs[serial]), until_ns - since_ns)

    def _book(self, queue: Queue, limit: Limit, amount_ns: int) -> None:
        amount_ns -= queue.excess_ns
        if amount_ns > 0:
            queue.excess_ns = 0
            self._tally.add(QUEUE_HELD, (queue.label, limit), amount_ns)
        else:
            queue.excess_ns = -amount_ns


def _run(queue: Queue, leg: Leg) -> None:
    queue.running[leg.serial] = None
    queue.newcomers += 1


def _first_wait(queue: Queue, leg: Leg) -> Limit:
    if not leg.origin.place.number:
        return Limit.UNKNOWN
    awaits_cache = leg.transfer.has_room or (not queue.running and is_transferred(leg))
    return Limit.KV_TRANSFER if awaits_cache else _STEP


def busy_until_ns(leg: Leg, watched_ns: int) -> int:
    """Until when a leg that ran kept its replica busy. One without any output did so for as long as it was watched."""
    return leg.ended_ns or (leg.last_seen_ns if leg.has_output else max(watched_ns, leg.last_seen_ns))


def is_transferred(leg: Leg) -> bool:
    return leg.origin.role is _DECODE or bool(leg.sizes.is_borrowed)
