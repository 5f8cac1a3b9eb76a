"""Finds the rank that keeps the others waiting.

Ranks meet in every forward pass, so all but the culprit show a long one. The culprit is the rank that starts last.
"""

from collections import Counter
from statistics import median_low

from spanjoin.processors.legs.context import Context
from spanjoin.processors.legs.replicas import Replica, Replicas
from spanjoin.processors.model.engine import Passes
from spanjoin.processors.model.log import Lag
from spanjoin.processors.model.passes import PERIOD_NS
from spanjoin.processors.ordering.watermarks import Process

_KEPT, _NEARLY_ALL = 8, 6


class Ranks:
    def __init__(self, replicas: Replicas, processes: dict[int, Process], context: Context) -> None:
        self._replicas, self._processes, self._observers = replicas, processes, context.observers
        self._unjudged: list[tuple[Replica, dict[int, tuple[int, int]]]] = []

    def passed(self, process: Process, start_ns: int, end_ns: int) -> None:
        """A rank ran a forward pass. Only its first of each period counts."""
        if not start_ns or (replica := self._replica_of(process)) is None:
            return
        passes, period = replica.passes, end_ns // PERIOD_NS
        if period != passes.period:
            self._unjudged.append((replica, passes.spans_ns))
            passes.period, passes.spans_ns = period, {}
        passes.spans_ns.setdefault(process.pid, (start_ns, end_ns))

    def post(self) -> None:
        """Judge the periods that have ended since the last call."""
        for replica, spans_ns in self._unjudged:
            self._judge(replica, spans_ns)
        self._unjudged.clear()

    def _replica_of(self, rank: Process) -> Replica | None:
        """Its parent's scheduler or, as in SGLang, its siblings'. None where that leaves a choice."""
        found = list(filter(self._replicas.is_followed, self._replicas.held.values()))
        if parent := rank.meta.get("ppid"):
            if len(found) == 1 and str(found[0].place.pid) == parent:
                return found[0]
            parents = [own for own in found if str(own.place.pid) == parent]
            found = parents or [own for own in found if self._processes[own.process].meta.get("ppid") == parent]
            if len(found) > 1:
                found = [own for own in found if rank.rank and own.rank == rank.rank]
        return found[0] if len(found) == 1 else None

    def _judge(self, replica: Replica, spans_ns: dict[int, tuple[int, int]]) -> None:
        if len(spans_ns) < 2:
            return
        passes = replica.passes
        starts = sorted([(start_ns, pid) for pid, (start_ns, _) in spans_ns.items()])
        ends_ns = sorted([end_ns for _, end_ns in spans_ns.values()])
        (first_ns, _), (last_ns, pid), first_end_ns, end_ns = starts[0], starts[-1], ends_ns[0], ends_ns[-1]
        # Otherwise they did not meet: they are in different passes, or are the stages of a pipeline.
        if last_ns < first_end_ns and 4 * (end_ns - first_end_ns) <= end_ns - first_ns:
            lag_ns = last_ns - median_low(starts[:-1])[0]
            passes.last, passes.judged_ns = [*passes.last[1 - _KEPT :], (pid, lag_ns)], end_ns
            for observer in self._observers:
                observer.lag(Lag(self._replicas.identify(replica), first_ns, pid, lag_ns, end_ns - first_ns))


def straggler(passes: Passes) -> tuple[int, int] | None:
    """The pid of the rank that was last in nearly all recent passes, and its median lag."""
    for pid, count in Counter(pid for pid, _ in passes.last).most_common(1):
        if count >= _NEARLY_ALL:
            return pid, median_low(lag_ns for own, lag_ns in passes.last if own == pid)
    return None
