"""Requests that a server took in and never queued. No framework writes a row when it refuses one."""

from operator import attrgetter

from spanjoin.processors.legs.replicas import Replicas
from spanjoin.processors.model.leg import Leg, Role
from spanjoin.processors.model.state import State

_MAY_REFUSE = (Role.WHOLE, Role.PREFILL)
_serial_of = attrgetter("serial")


class Front(State):
    """A process that takes requests in."""

    queued: dict[int, int] = {}
    """By replica: the latest arrival here that it has queued."""
    has_unseen_engine: bool = False
    """Some request of it was served with no row of a queue on this host, so a missing one proves nothing."""


class Refusals:
    """Finds the arrivals that later ones have overtaken, on every replica that their front end feeds.

    A request that waits for a hung replica is not overtaken there, and so is never taken for refused.
    """

    def __init__(self, fronts: dict[int, Front], replicas: Replicas) -> None:
        self._fronts, self._replicas = fronts, replicas
        self._unqueued: dict[int, dict[int, Leg]] = {}

    def watch(self, leg: Leg) -> None:
        if leg.arrived_ns and leg.origin.role in _MAY_REFUSE and not leg.origin.states_end and not leg.is_taken:
            self._unqueued.setdefault(leg.origin.pid, {})[leg.serial] = leg

    def forget(self, leg: Leg) -> None:
        if (own := self._unqueued.get(leg.origin.pid)) is not None:
            own.pop(leg.serial, None)
            if not own:
                del self._unqueued[leg.origin.pid]

    def queued(self, leg: Leg) -> list[Leg]:
        """Note that a leg was queued, and give those that it was the last to overtake."""
        self.forget(leg)
        front, number = self._front(leg), leg.origin.place.number
        if leg.arrived_ns > front.queued.get(number, 0):
            front.queued[number] = leg.arrived_ns
        waiting = self._unqueued.get(leg.origin.pid)
        return self._overtaken(waiting, front, number) if waiting and not front.has_unseen_engine else []

    def _overtaken(self, waiting: dict[int, Leg], front: Front, number: int) -> list[Leg]:
        held = self._replicas.held
        passed_ns = min([at_ns for own, at_ns in front.queued.items() if own == number or own in held])
        passed = sorted([own for own in waiting.values() if own.arrived_ns < passed_ns], key=_serial_of)
        for other in passed:
            self.forget(other)
        return [own for own in passed if not (own.timers.overtaken_ns or own.timers.lost_ns or own.origin.is_late)]

    def served_unqueued(self, leg: Leg) -> None:
        self.forget(leg)
        self._front(leg).has_unseen_engine = True

    def holds_against(self, leg: Leg) -> bool:
        """Whether nothing has spoken for an overtaken leg since."""
        is_excused = leg.is_taken or leg.outcome or leg.timers.lost_ns or leg.timers.candidate_ns
        return bool(leg.timers.overtaken_ns) and not is_excused and not self._front(leg).has_unseen_engine

    def keep_only(self, pids: set[int]) -> None:
        for pid in self._fronts.keys() - pids:
            del self._fronts[pid]
        for front in self._fronts.values():
            front.queued = {own: at_ns for own, at_ns in front.queued.items() if own in self._replicas.held}

    def _front(self, leg: Leg) -> Front:
        return self._fronts.get(leg.origin.pid) or self._fronts.setdefault(leg.origin.pid, Front())
