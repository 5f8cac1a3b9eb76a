"""A host's schedulers: which there are, what they are called, and how loaded each is."""

from collections import defaultdict
from itertools import count

from msgspec import field

from spanjoin.processors.legs import facts
from spanjoin.processors.legs.context import Context
from spanjoin.processors.legs.queues import Queues
from spanjoin.processors.metrics.catalog import OVERFLOW
from spanjoin.processors.model.engine import Capacity, Draft, Pace, Passes
from spanjoin.processors.model.leg import Leg, Place
from spanjoin.processors.model.log import Reading, ReplicaId
from spanjoin.processors.model.rules import MAX_RANKS
from spanjoin.processors.model.spans import SECOND
from spanjoin.processors.model.state import State
from spanjoin.processors.ordering.watermarks import Process

_RESTART_NS = 5 * SECOND  # no server loads a model sooner
_SIBLING_RESTART_NS = 60 * SECOND


class Replica(State, eq=False):
    """One scheduler: a process, or a thread of one that names its own data-parallel rank."""

    place: Place
    lineage: int
    process: int
    """The number of its process's latest source."""
    thread_rank: str | None = None
    rank: str = ""
    depths: dict[str, float] = {}
    kv_usage: float | None = None
    last_output_ns: int = 0
    """Of the legs that have closed. The open ones know their own."""
    drafts: list[Draft] = []
    busy_until_ns: int = 0
    """The end of the last step before the drafts."""
    capacity: Capacity = field(default_factory=Capacity)
    pace: Pace = field(default_factory=Pace)
    passes: Passes = field(default_factory=Passes)


Threads = dict[int | None, Replica]


class Replicas:
    """A replica's label is its rank if no other has that, or else the lowest number that is free.

    A server that is started again finds the label of its former self free, and so continues its series.
    """

    def __init__(
        self, host: str, held: dict[int, Replica], processes: dict[int, Process], queues: Queues, context: Context
    ) -> None:
        self.queues, self._names = queues, dict[int, ReplicaId]()
        self.held, self._host, self._processes, self._context = held, host, processes, context
        self._by_key = {(replica.lineage, replica.thread_rank): replica for replica in held.values()}
        self._loads: defaultdict[int, int] = defaultdict(int)
        self._threads: list[Threads] = []

    def known(self, process: Process, thread_rank: str | None) -> Replica | None:
        return self._by_key.get((process.lineage, thread_rank))

    def of(self, process: Process, thread_rank: str | None, at_ns: int) -> Replica:
        """The process's scheduler, or that of its thread with this rank. It is made if it is new."""
        replica = self._by_key.get((process.lineage, thread_rank)) or self._add(process, thread_rank, at_ns)
        rank = process.rank if thread_rank is None else thread_rank
        if replica.process != process.number or replica.rank != rank:
            replica.process, replica.rank = process.number, rank
            self.forget_threads()
        return replica

    def note_thread(self, threads: Threads, tid: int | None, replica: Replica) -> None:
        """Enter an answer of `of` in a dialect's table. The table is emptied as soon as any answer may change."""
        if not threads:
            self._threads.append(threads)
        if len(threads) < MAX_RANKS:
            threads[tid] = replica

    def forget_threads(self) -> None:
        while self._threads:
            self._threads.pop().clear()

    def name(self, process: Process, thread_rank: str, at_ns: int) -> None:
        """A thread names its rank only after its first batch, so the process's unnamed scheduler was this one."""
        self.forget_threads()
        if self.known(process, thread_rank) or not (replica := self._by_key.pop((process.lineage, None), None)):
            return
        self._by_key[process.lineage, thread_rank] = replica
        if replica.rank != thread_rank:
            replica.depths.clear()  # they were reported before we knew whose they were
        replica.thread_rank = replica.rank = thread_rank
        del self.held[replica.place.number]
        replica.place = Place(replica.place.number, self._label(process, thread_rank, at_ns), process.pid)
        self.held[replica.place.number] = replica

    def hand_over(self, echo: Process, believed: Process) -> None:
        """Two processes are one scheduler, and from now on only the rows of `believed` count."""
        if (replica := self.known(echo, None)) is None:
            return
        self.forget_threads()
        if self.known(believed, None):
            self._drop(replica)
            return
        self._by_key[believed.lineage, None] = self._by_key.pop((echo.lineage, None))
        replica.lineage, replica.process = believed.lineage, believed.number
        replica.place = Place(replica.place.number, replica.place.label, believed.pid)

    def assign(self, leg: Leg, replica: Replica) -> None:
        if leg.origin.place is not replica.place:
            self._loads[leg.origin.place.number] -= 1
            self.queues.move(leg, replica.place)
            facts.placed(leg, replica.place)
            self._loads[replica.place.number] += 1

    def hold(self, leg: Leg) -> None:
        self._loads[leg.origin.place.number] += 1

    def release(self, leg: Leg, is_host_idle: bool) -> None:
        """A leg has closed. An idle engine reports no depths, so they are set to 0 here."""
        number = leg.origin.place.number
        self._loads[number] -= 1
        replica = self.held.get(number)
        if replica and leg.last_token_ns > replica.last_output_ns:
            replica.last_output_ns = leg.last_token_ns
        if is_host_idle:
            for idle in self.held.values():
                idle.depths = dict.fromkeys(idle.depths, 0)
        # Where threads are the schedulers, a request waits before any row says for which.
        elif replica and replica.thread_rank is None and not self._loads[number]:
            replica.depths = dict.fromkeys(replica.depths, 0)

    def report_kv_usage(self, replica: Replica, at_ns: int, usage: float) -> None:
        for observer in self._context.observers:
            observer.reading(Reading(self.identify(replica), at_ns, usage))

    def identify(self, replica: Replica) -> ReplicaId:
        """One value serves for as long as it holds, as a log keeps it with every step."""
        name = self._names.get(replica.place.number)
        if name is None or name.place is not replica.place or name.rank != replica.rank:
            name = ReplicaId(self._context.service, self._host, replica.place, replica.rank)
            self._names[replica.place.number] = name
        return name

    def is_followed(self, replica: Replica) -> bool:
        process = self._processes.get(replica.process)
        return process is not None and not process.gap

    def forget(self, now_ns: int) -> None:
        """Drop those whose process has long been gone, so that their last readings do not stand for ever."""
        for replica in list(self.held.values()):
            process = self._processes.get(replica.process)
            if not self._loads[replica.place.number] and (
                process is None or (process.gap and now_ns - process.gap_ns > self._context.rules.give_up_ns)
            ):
                self._drop(replica)
        self.queues.keep_only(set(self.held))

    def _add(self, process: Process, thread_rank: str | None, at_ns: int) -> Replica:
        label = self._label(process, process.rank if thread_rank is None else thread_rank, at_ns)
        number = process.lineage * (MAX_RANKS + 3)
        place = Place(next(free for free in count(number) if free not in self.held), label, process.pid)
        replica = Replica(place, process.lineage, process.number, thread_rank)
        self.held[place.number] = self._by_key[process.lineage, thread_rank] = replica
        return replica

    def _label(self, process: Process, rank: str, at_ns: int) -> str:
        holders = {replica.place.label: replica for replica in self.held.values()}
        for label in (rank,) * rank.isdecimal() + tuple(map(str, range(MAX_RANKS))):
            if (holder := holders.get(label)) is None:
                return label
            if self._is_succeeded(holder, process, rank, at_ns):
                self._drop(holder)
                return label
        return OVERFLOW

    def _is_succeeded(self, holder: Replica, process: Process, rank: str, at_ns: int) -> bool:
        """Whether a new scheduler is the holder started again, and not a neighbour that had no work so far."""
        former = self._processes.get(holder.process)
        if former is None:
            return True
        if former.lineage == process.lineage:
            return False
        if former.plain is not None:
            return at_ns - former.newest_ns >= self._context.rules.request_timeout_ns
        if not former.gap:
            return False
        if "ppid" in former.meta and former.meta["ppid"] == process.meta.get("ppid"):
            return at_ns - former.newest_ns >= _SIBLING_RESTART_NS
        return at_ns - former.newest_ns >= (0 if rank and rank == holder.rank else _RESTART_NS)

    def _drop(self, replica: Replica) -> None:
        del self.held[replica.place.number], self._by_key[replica.lineage, replica.thread_rank]
        self._names.pop(replica.place.number, None)
        self.forget_threads()
