"""The half of a dialect that knows no request: which scheduler a row is of, and its steps, queues and KV cache."""

from collections.abc import Container
from functools import lru_cache

from spanjoin.processors.legs import limits
from spanjoin.processors.legs.facts import MAX_TOKENS
from spanjoin.processors.legs.milestones import OpenLegs
from spanjoin.processors.legs.replicas import Replica, Threads
from spanjoin.processors.metrics.catalog import OVERFLOW, QUEUES
from spanjoin.processors.model.engine import Draft
from spanjoin.processors.model.log import PromptChunk
from spanjoin.processors.model.rows import Id, Row
from spanjoin.processors.model.rules import MAX_RANKS
from spanjoin.processors.ordering.watermarks import Process

_OTHER_THREADS = None


class Schedulers:
    """Those of one process."""

    readings: Container[str] = ()
    """The events that only set gauges."""

    def __init__(self, process: Process, milestones: OpenLegs) -> None:
        self.process, self.traits = process, process.traits
        self.milestones, self.replicas = milestones, milestones.replicas
        self._threads: Threads = {}
        """What `scheduler` has answered by thread, and under `_OTHER_THREADS` what `replica` has."""

    def rank(self, row: Row) -> str:
        """The data-parallel rank. A thread that has named one, counted from the process's own, is its scheduler."""
        ranks = self.traits.thread_ranks
        if row.attrs.dp is None or not (row.tid in ranks or len(ranks) < MAX_RANKS):
            return ranks.get(row.tid, self.process.rank)
        rank = rank_label(row.attrs.dp, self.process.rank)
        if ranks.get(row.tid) != rank:
            ranks[row.tid] = rank
            self.replicas.name(self.process, rank, row.end_ns)
        return rank

    def scheduler(self, row: Row) -> Replica:
        """The replica of a row that only a scheduler writes."""
        if row.attrs.dp is not None:
            self.rank(row)
        if (replica := self._threads.get(row.tid)) is None:
            replica = self.replicas.of(self.process, self.traits.thread_ranks.get(row.tid), row.end_ns)
            self.replicas.note_thread(self._threads, row.tid, replica)
        return replica

    def known_scheduler(self, row: Row) -> Replica | None:
        """As `scheduler`, but changing nothing."""
        return self._threads.get(row.tid) or self.replicas.known(self.process, self.traits.thread_ranks.get(row.tid))

    def replica(self, row: Row) -> Replica | None:
        """As `scheduler`, but the thread may be one that takes requests. Its row is then of the only rank, if any."""
        ranks = self.traits.thread_ranks
        if not ranks or row.tid in ranks or row.attrs.dp is not None:
            return self.scheduler(row)
        if (replica := self._threads.get(_OTHER_THREADS)) is None and len(named := set(ranks.values())) == 1:
            replica = self.replicas.of(self.process, named.pop(), row.end_ns)
            self.replicas.note_thread(self._threads, _OTHER_THREADS, replica)
        return replica

    def note_step(self, row: Row, kind: str, size: int, prompts: tuple[PromptChunk, ...], tokens: int | None) -> None:
        """Count a batch and report its step. Call it once the members' own milestones are in."""
        if not size:
            return
        milestones, replica = self.milestones, self._threads.get(row.tid)
        if replica is None or row.attrs.dp is not None:
            replica = self.scheduler(row)
        if milestones.late:
            milestones.steps.count_late(replica, kind, size)
        else:
            milestones.steps.began(replica, kind, Draft(row.start_ns or row.end_ns, size, tokens, None, prompts))

    def note_queue(self, row: Row) -> None:
        attrs = row.attrs
        if attrs.dp is not None:
            self.rank(row)
        if (size := attrs.queue_size) is None or not 0 <= size < MAX_TOKENS or self.milestones.late:
            return
        if (queue := attrs.queue) in QUEUES and (replica := self.replica(row)):
            replica.depths[queue] = size

    def kv_usage(self, row: Row) -> float | None:
        """The share of the KV cache in use that a row states, changing nothing."""
        return row.attrs.usage

    def note_kv_usage(self, row: Row) -> None:
        if (usage := self.kv_usage(row)) is not None:
            self._note_usage(row, usage)

    def _note_usage(self, row: Row, usage: float) -> None:
        if 0 <= usage <= 1 and not self.milestones.late:
            replica = self.scheduler(row)
            replica.kv_usage = usage
            if row.name not in self.readings:  # which of those are played depends on how the rows were cut into records
                limits.note_kv_usage(replica.capacity, usage, int(self.traits.kv_capacity))
            self.replicas.report_kv_usage(replica, row.end_ns, usage)

    def show_reading(self, row: Row) -> None:
        """Tell observers of a superseded reading."""
        replica = self.known_scheduler(row)
        if replica and (usage := self.kv_usage(row)) is not None and 0 <= usage <= 1:
            self.replicas.report_kv_usage(replica, row.end_ns, usage)

    def usage_by_free(self, free: float | None) -> float | None:
        return None if free is None or not self.traits.kv_capacity else 1 - free / self.traits.kv_capacity

    def note_kv_free(self, row: Row, free: float | None) -> None:
        """Where no row gives the cache's size, it is the most that was ever free."""
        if free is not None and 0 <= free < 2**63:
            if free > self.traits.kv_capacity:
                self.traits.kv_capacity = free
            if blocks := self.traits.kv_capacity:
                self._note_usage(row, 1 - free / blocks)


@lru_cache(MAX_RANKS)
def rank_label(rank: Id, first: str = "") -> str:
    """A rank as a label, counted from the label `first`."""
    text = str(rank)
    if not (text.isascii() and text.isdigit()):
        return ""
    if len(text) > 4 or first == OVERFLOW or (number := int(text) + int(first or 0)) >= MAX_RANKS:
        return OVERFLOW
    return str(number)
