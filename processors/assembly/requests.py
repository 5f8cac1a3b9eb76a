"""Putting a service's legs together into requests, in whichever order its hosts are read."""

from itertools import islice

from msgspec import field

from spanjoin.processors.assembly import by_id, by_role, remote
from spanjoin.processors.assembly.bookkeeper import Bookkeeper
from spanjoin.processors.assembly.labeller import Admitted
from spanjoin.processors.assembly.peers import Peers
from spanjoin.processors.legs.context import Context
from spanjoin.processors.model.leg import Filing, Leg, Origin, Pairing
from spanjoin.processors.model.log import FinishedLeg
from spanjoin.processors.model.request import Figures, Request, measure
from spanjoin.processors.model.spans import MILLISECOND
from spanjoin.processors.model.state import State

_INTRODUCTION_NS = 100 * MILLISECOND  # the row after an arrival may show that it is only one leg of a request
_MAX_GIVEN_UP = 20_000
_MAX_NAMESAKES = 16
_ALWAYS_REVIEWED = 256
_UNPAIRED, _BY_ROLE = Pairing.NONE, Pairing.BY_ROLE


class AssemblyState(State):
    requests: dict[int, Request] = {}
    serial: int = 0
    waiting: set[int] = field(default_factory=set)
    """Requests that wait for another host, or for time, and so are looked at again without being touched."""
    reviewed_ms: int = 0
    given_up: dict[str, int] = {}
    """Ids of split requests that were reported with a leg missing, with their last time. That leg is no new request."""
    admitted: Admitted = field(default_factory=Admitted)


class Assembly:
    def __init__(self, state: AssemblyState, context: Context) -> None:
        self.state, self.requests, self._context = state, state.requests, context
        self._bookkeeper = Bookkeeper(context.service, context.rules, state.admitted)
        self._by_id: dict[tuple[Pairing, str], dict[int, Request]] = {}
        for request in self.requests.values():
            if request.is_indexed:
                self._index(request)

    def admit(self, origin: Origin, filing: Filing, first_seen_ns: int, last_seen_ns: int) -> Leg | None:
        if len(self.requests) - self._context.closed >= self._context.rules.max_open_requests:
            return None
        serial = self.state.serial = self.state.serial + 1
        leg = Leg(serial, origin, filing, first_seen_ns, last_seen_ns)
        leg.membership.request = serial
        self.requests[serial] = Request(serial, [leg])
        return leg

    def settle(self, peers: Peers) -> None:
        """Look at every request that the last record touched, and at those that wait."""
        state, touched, now_ms = self.state, self._context.touched, peers.now_ms
        for request in filter(None, map(self.requests.get, touched)):
            request.begun_ms, request.touched_ms = request.begun_ms or now_ms, now_ms
        # Thousands may wait while one host's backlog is read before another's: they then take turns less often.
        is_due = len(state.waiting) <= _ALWAYS_REVIEWED or now_ms - state.reviewed_ms > len(state.waiting) / 10
        if peers.final or is_due:
            state.reviewed_ms = now_ms
            touched.update(self.requests if peers.final else state.waiting)
        due = self._touched_requests()
        if new := [own for own in due if not own.is_indexed and own.legs[0].origin.pairing is not _UNPAIRED]:
            for request in new:
                self._introduce(request, peers)
            due = self._touched_requests()
        if self._by_id:  # every leg finds its request before any request can end
            for request in due:
                if request.is_indexed and request.legs[0].origin.pairing is Pairing.BY_ID and not request.head:
                    self._pair(request, peers)
            due = self._touched_requests()
        while touched:
            touched.clear()
            for request in due:
                if request.serial in self.requests:
                    self._review(request, peers)
            due = self._touched_requests()
        self._context.closed = 0

    def _touched_requests(self) -> list[Request]:
        found = filter(None, map(self.requests.get, sorted(self._context.touched)))
        return sorted(found, key=lambda request: request.legs[0].first_seen_ns)

    def _introduce(self, request: Request, peers: Peers) -> None:
        """Make a new leg findable by its id or, if it is part of a split request that is known, add it to that."""
        leg = request.legs[0]
        if not leg.arrived_ns and not leg.closed_ns and leg.origin.pairing is Pairing.BY_ROLE:
            return
        if leg.origin.pairing is Pairing.BY_ROLE and not leg.is_no_request and not request.head:
            if leg.first_seen_ns <= self.state.given_up.get(leg.origin.request_id, 0):
                peers.close(leg)
                self._dismiss(request)
                return
            if owner := by_role.owner(leg, self._namesakes(request)):
                self._merge(request, owner, peers)
                return
        if not leg.is_no_request:
            request.is_indexed = True
            # A restart rebuilds the index in the order of `requests`, which must therefore be that of indexing.
            self.requests[request.serial] = self.requests.pop(request.serial)
            self._index(request)
            self._context.touched.update(other.serial for other in self._namesakes(request))

    def _review(self, request: Request, peers: Peers) -> None:
        peers.awaited, peers.objective_ns = False, self._bookkeeper.bounds_ns(request)["ttft"]
        figures = self._read(request, peers)
        if peers.awaited and request.serial in self.requests:
            self.state.waiting.add(request.serial)
        elif self.state.waiting:
            self.state.waiting.discard(request.serial)
        if figures is None or not ((head := figures.head).arrived_ns or figures.outcome):
            return
        if head.is_no_request:
            if figures.outcome:
                self._dismiss(request)
            return
        # It stays with the host that counted it as started, should an earlier leg turn up later.
        counted = head
        if request.head and request.head != head.serial:
            counted = _leg_of(request, request.head) or head
        tally = peers.hosts[counted.origin.host].tally
        self._bookkeeper.progress(request, figures, tally)
        if figures.outcome:
            finished = self._bookkeeper.finish(request, figures, tally)
            self._context.output.finished.append(finished)
            for observer in self._context.observers:
                observer.finished(finished, self._finished_legs(request))
            if head.origin.pairing is _BY_ROLE and by_role.lacks_a_leg(request, peers):
                self._give_up(request)
            self._drop(request)

    def _read(self, request: Request, peers: Peers) -> Figures | None:
        leg = request.legs[0]
        if request.is_indexed and leg.origin.pairing is Pairing.BY_ROLE:
            return by_role.read(request, peers)
        if request.is_indexed:
            is_undecided = not request.head and (self._pair(request, peers) or peers.awaited)
            return None if is_undecided else by_id.read(request, self._namesakes(request), peers)
        is_bare = leg.arrived_ns and not (request.head or leg.queued_ns or leg.outputs or leg.closed_ns)
        if is_bare and peers.wait_until([peers.of(leg)], leg.last_seen_ns + _INTRODUCTION_NS):
            return None
        figures = measure(leg)
        if not leg.token_ns:
            figures.overdue = peers.is_overdue(leg)
        return figures

    def _pair(self, request: Request, peers: Peers) -> bool:
        """Add a leg to the request that it turns out to be a part of, if any."""
        leg, others, owner = request.legs[0], self._namesakes(request), None
        if remote.is_remote_engine(leg, peers) and (found := remote.front_of(leg, others)):
            owner, leg.membership.front = found[0], found[1].serial
            peers.of(found[1]).milestones.refusals.served_unqueued(found[1])
        else:
            owner = by_id.owner(request, others, peers)
        if owner:
            self._merge(request, owner, peers)
        return owner is not None

    def _namesakes(self, request: Request) -> list[Request]:
        """The latest other requests with this id. A client that sends one id for all must not make it quadratic."""
        leg = request.legs[0]
        namesakes = self._by_id.get((leg.origin.pairing, leg.origin.request_id), {})
        if len(namesakes) == 1 and request.serial in namesakes:
            return []
        return [other for other in islice(reversed(namesakes.values()), _MAX_NAMESAKES) if other is not request]

    def _index(self, request: Request) -> None:
        leg = request.legs[0]
        self._by_id.setdefault((leg.origin.pairing, leg.origin.request_id), {})[request.serial] = request

    def _merge(self, request: Request, into: Request, peers: Peers) -> None:
        self._drop(request)
        for leg in request.legs:
            leg.membership.request = into.serial
        into.legs += request.legs
        into.begun_ms = into.touched_ms = peers.now_ms
        self._context.touched.add(into.serial)

    def _dismiss(self, request: Request) -> None:
        for observer in self._context.observers:
            observer.dismissed(self._context.service, self._finished_legs(request))
        self._drop(request)

    def _finished_legs(self, request: Request) -> list[FinishedLeg]:
        return [FinishedLeg.of(leg, self._context.service) for leg in request.legs]

    def _drop(self, request: Request) -> None:
        del self.requests[request.serial]
        self.state.waiting.discard(request.serial)
        if request.is_indexed:
            key = request.legs[0].origin.pairing, request.legs[0].origin.request_id
            del self._by_id[key][request.serial]
            if not self._by_id[key]:
                del self._by_id[key]

    def _give_up(self, request: Request) -> None:
        given_up = self.state.given_up
        given_up[request.legs[0].origin.request_id] = (
            max(leg.last_seen_ns for leg in request.legs) + by_role.MAX_SKEW_NS
        )
        if len(given_up) > _MAX_GIVEN_UP:
            del given_up[next(iter(given_up))]


def _leg_of(request: Request, serial: int) -> Leg | None:
    return next((leg for leg in request.legs if leg.serial == serial), None)
