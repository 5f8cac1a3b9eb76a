"""Cutting a log into steps of event time, as if it had been shipped while it happened.

A record read from a file, or shipped as a backlog, may cover minutes. Its rows are not cut apart: they go first, under
a lowered watermark, and heartbeats then raise the watermark step by step, which is what the join goes by. The source's
newest time is lowered as far, which tells the join to keep every reading of a gauge.
"""

import heapq
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from operator import attrgetter
from typing import NamedTuple

from msgspec.structs import replace

from spanjoin.processors.model.spans import MILLISECOND, OTLP_TABLE, SECOND, Chunk, Record, SourceState, Span
from spanjoin.processors.ordering.clock import ReadProgress
from spanjoin.processors.ordering.frontier import Frontier

MAX_IDLE_NS = 900 * SECOND
"""Steps stop this long after the last row, and begin again at the next."""


class Piece(NamedTuple):
    """With this record, `host` has been joined up to `at_ns`. A host of None stands for those with no watermark."""

    at_ns: int
    host: str | None
    record: Record


class Pacer:
    def __init__(self, step_ns: int) -> None:
        self._step_ns = step_ns
        self._clocks: dict[str, ReadProgress] = defaultdict(ReadProgress)
        self._frontiers: dict[str, Frontier] = defaultdict(Frontier)

    def pieces(self, record: Record) -> Iterator[Piece]:
        """The record's chunks and spans, with a piece at each multiple of the step. A tick gives nothing."""
        by_host: dict[str, list[Chunk]] = defaultdict(list)
        for chunk in record.chunks:
            if chunk.source.table != OTLP_TABLE:
                by_host[chunk.source.host].append(chunk)
        paced = [
            self._of_host(host, Record(record.service, record.stamp_ms, own, group=record.group))
            for host, own in by_host.items()
        ]
        yield from heapq.merge(*paced, self._of_spans(record), self._of_exports(record), key=attrgetter("at_ns"))

    def _of_host(self, host: str, record: Record) -> Iterator[Piece]:
        clock = self._clocks[record.key]
        from_ns = clock.of([host])
        clock.advance(record.chunks)
        to_ns = clock.of([host])
        chunks = [replace(c, state=SourceState.LIVE) if c.state is SourceState.BEHIND else c for c in record.chunks]
        ends_ns = sorted(end for chunk in chunks for group in chunk.groups for end in group.ends_ns)
        steps_ns = list(self._steps(from_ns, to_ns, ends_ns))
        if not steps_ns and ends_ns and ends_ns[-1] > to_ns:
            steps_ns = [to_ns]  # they wait for another source, whose record may bring a step that falls among them
        for at_ns in steps_ns:
            yield Piece(at_ns, host, replace(record, chunks=[_held_at(chunk, at_ns) for chunk in chunks]))
            chunks = [heartbeat(chunk) for chunk in chunks]
        yield Piece(to_ns, host, replace(record, chunks=chunks))

    def _of_spans(self, record: Record) -> Iterator[Piece]:
        """Plain spans have no watermark. The join goes by their records' stamps, so these are set to event time."""
        if not record.spans:
            return
        frontier, spans = self._frontiers[record.key], sorted(record.spans, key=attrgetter("end_ns"))
        from_ns, ends_ns, done = frontier.newest_ns, [span.end_ns for span in spans], 0
        frontier.advance(ends_ns)
        for at_ns in self._steps(from_ns, frontier.newest_ns, ends_ns):
            due = bisect_right(ends_ns, at_ns)
            yield Piece(at_ns, None, _stamped(record, at_ns, [], spans[done:due]))
            done = due
        yield Piece(frontier.newest_ns, None, _stamped(record, frontier.newest_ns, [], spans[done:]))

    def _of_exports(self, record: Record) -> Iterator[Piece]:
        """An OTLP export comes whole, as its newest span ends. Its requests wait by log time, which needs ticks."""
        exports = [chunk for chunk in record.chunks if chunk.source.table == OTLP_TABLE and chunk.source.digest]
        if not exports:
            return
        frontier, ends_ns = self._frontiers[record.key], sorted(chunk.newest_ns for chunk in exports)
        from_ns = frontier.newest_ns
        frontier.advance(ends_ns)
        for at_ns in self._steps(from_ns, frontier.newest_ns, ends_ns, 0 if self._step_ns % SECOND else SECOND):
            yield Piece(at_ns, None, _stamped(record, at_ns, [], []))
        live = [replace(chunk, source=replace(chunk.source, meta={})) for chunk in exports]
        yield Piece(frontier.newest_ns, None, _stamped(record, frontier.newest_ns, live, []))

    def _steps(self, from_ns: int, to_ns: int, ends_ns: list[int], step_ns: int = 0) -> Iterator[int]:
        """The multiples of the step in `from_ns < t <= to_ns`."""
        step_ns = step_ns or self._step_ns
        from_ns = from_ns or min([*ends_ns[:1], to_ns]) - 1
        at_ns = (from_ns // step_ns + 1) * step_ns
        while 0 < at_ns <= to_ns:
            yield at_ns
            passed = bisect_right(ends_ns, at_ns)
            if at_ns - max(from_ns, ends_ns[passed - 1] if passed else 0) > MAX_IDLE_NS:
                next_ns = ends_ns[passed] if passed < len(ends_ns) else to_ns
                at_ns = max(at_ns, (next_ns // step_ns - 1) * step_ns)
            at_ns += step_ns


def heartbeat(chunk: Chunk) -> Chunk:
    """The chunk's news of its source, without its rows."""
    return replace(chunk, after_rowid=chunk.last_rowid, groups=[], bad_rows=[])


def _stamped(record: Record, at_ns: int, chunks: list[Chunk], spans: list[Span]) -> Record:
    return Record(record.service, at_ns // MILLISECOND, chunks, spans, group=record.group)


def _held_at(chunk: Chunk, at_ns: int) -> Chunk:
    state = SourceState.LIVE if chunk.state is SourceState.CLOSED else chunk.state
    return replace(chunk, watermark_ns=at_ns, newest_ns=min(chunk.newest_ns, at_ns), state=state)
