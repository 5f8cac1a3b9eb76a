"""A host's rows in order of time, and how far that order can be relied on."""

from bisect import bisect_right

from msgspec import field

from spanjoin.processors.model.rows import Attrs, Row, break_ties, end_of
from spanjoin.processors.model.rules import MAX_HELD_ROWS
from spanjoin.processors.model.spans import MILLISECOND, Chunk, SourceState
from spanjoin.processors.model.state import State
from spanjoin.processors.model.traits import Traits
from spanjoin.processors.ordering.frontier import MAX_LEAP_NS, Frontier

PLAIN_HOLD_MS = 1000
"""How long spans from another producer, which promises nothing about order, wait for older ones."""

# Rows of our own, so that a change in what can be seen of a process takes effect at its place in the order.
CLOSED, LOST, RESUMED = "(closed)", "(lost)", "(resumed)"


class Process(State, eq=False):
    """One source: how far it has been read, and which process writes it."""

    number: int
    pid: int
    plain: Frontier | None = None
    """For another producer, whose watermark is ours to work out."""
    meta: dict[str, str] = {}
    rowid: int = 0
    watermark_ns: int = 0
    newest_ns: int = 0
    state: SourceState = SourceState.LIVE
    heard_ms: int = 0
    retired: bool = False
    """Closed, or silent while others went on: it holds nothing back."""
    interrupted: bool = False
    """Rows may have been lost since the last one read."""

    lineage: int = 0
    """The number of this process's first source: rotation gives it a new file, and containers share pids."""
    gap: str = ""
    """`CLOSED` or `LOST`, from the moment `gap_ns` in the order of rows until the process resumes."""
    gap_ns: int = 0
    resumed_ns: int = 0
    """When its rows came back after its last gap, in this source or since an earlier one."""
    dialect: str = "generic"
    rank: str = ""
    """Its data-parallel rank, by its own or its workers' metadata."""
    traits: Traits = field(default_factory=Traits)


class Timeline(State):
    """Holds rows until every process of the host has been read past them. Times in `_ms` are log time."""

    processes: dict[str, Process] = {}
    numbered: int = 0
    held: list[Row] = []
    clock_ns: int = 0
    """Rows up to here have been released. It steps back when a process with older rows appears."""
    proven_ns: int = 0
    """As `clock_ns`, but never ahead of what a span or a shipper vouches for."""
    newest_ns: int = 0
    heard_ms: int = 0
    has_plain: bool = False
    ended: bool = False

    def add_process(self, key: str, pid: int) -> Process:
        self.numbered += 1
        process = self.processes[key] = Process(self.numbered, pid)
        return process

    def note_chunk(self, process: Process, chunk: Chunk, now_ms: int) -> None:
        """Take over a chunk's position and state. Call it before the chunk's rows are held."""
        if chunk.state is not SourceState.STUCK:
            process.heard_ms = self.heard_ms = now_ms
        if chunk.last_rowid < process.rowid:
            return  # a second shipper, or one that lost its cursors, knows less than we do
        if chunk.last_rowid > process.rowid:
            if chunk.after_rowid > process.rowid > 0:
                self._interrupt(process, LOST)
            if process.interrupted and chunk.groups:
                self._resume(process, min(min(group.ends_ns) for group in chunk.groups))
            process.rowid, process.watermark_ns = chunk.last_rowid, chunk.watermark_ns
        elif chunk.state is not SourceState.CLOSED:
            process.watermark_ns = max(process.watermark_ns, chunk.watermark_ns)
        process.newest_ns, process.state = chunk.newest_ns, chunk.state
        if chunk.state in (SourceState.LIVE, SourceState.BEHIND):
            process.retired = False

    def note_spans(self, process: Process, ends_ns: list[int], now_ms: int, stamp_ms: int) -> None:
        if process.plain is None:
            # Even a producer's first span may be the wild one.
            plausible_ns = self.newest_ns or stamp_ms * MILLISECOND
            process.plain = Frontier(plausible_ns if ends_ns[0] > plausible_ns + MAX_LEAP_NS else 0)
        process.plain.advance(ends_ns)
        process.newest_ns = process.watermark_ns = process.plain.newest_ns
        process.heard_ms = self.heard_ms = now_ms
        self.has_plain = True

    def release(self, following: list[Process], now_ms: int, source_timeout_ms: int) -> list[Row]:
        """Move the clock as far as the processes allow, and return the rows that it passed."""
        unclosed = [process for process in following if process.state is not SourceState.CLOSED]
        if not unclosed:
            return self.end(following)
        heard = [process for process in unclosed if now_ms - process.heard_ms <= source_timeout_ms]
        if not heard:
            return []
        self.ended = False
        for process in following:
            if process.state is SourceState.CLOSED or now_ms - process.heard_ms > source_timeout_ms:
                process.retired = True
                self._interrupt(process, CLOSED if process.state is SourceState.CLOSED else LOST)
            elif process.state is SourceState.STUCK:
                self._interrupt(process, LOST)
        self.newest_ns = max(process.newest_ns for process in following)
        self._set_clock(heard, now_ms)
        self.held.sort(key=end_of)
        return self._take(max(bisect_right(self.held, self.clock_ns, key=end_of), len(self.held) - MAX_HELD_ROWS))

    def end(self, following: list[Process]) -> list[Row]:
        """Release every believable row, as no more are expected. What stays in `held` is stamped far ahead."""
        if following:
            self.newest_ns = max(process.newest_ns for process in following)
        for process in following:
            process.retired = True
            self._interrupt(process, CLOSED)
        self.held.sort(key=end_of)
        rows = self._take(bisect_right(self.held, self.newest_ns + MAX_LEAP_NS, key=end_of))
        last_ns = next((row.end_ns for row in reversed(rows) if row.tie_break >= 0), 0)
        self.clock_ns = self.proven_ns = max(self.newest_ns, last_ns)
        self.ended = True
        return rows

    def _set_clock(self, heard: list[Process], now_ms: int) -> None:
        marks = [process.watermark_ns for process in heard if process.plain is None]
        if plain := [process for process in heard if process.plain is not None]:
            # A producer that has gone quiet holds nothing back, and its time is taken to run on.
            guesses = {p: p.newest_ns + (now_ms - p.heard_ms - PLAIN_HOLD_MS) * MILLISECOND for p in plain}
            busy = [guess for process, guess in guesses.items() if now_ms - process.heard_ms < PLAIN_HOLD_MS]
            if not marks:
                self.clock_ns = min(busy) if busy else max(guesses.values())
                self.proven_ns = min(self.clock_ns, self.newest_ns)
                return
            marks += busy
        self.clock_ns = self.proven_ns = min(marks)

    def _take(self, count: int) -> list[Row]:
        rows, self.held = self.held[:count], self.held[count:]
        break_ties(rows)
        return rows

    def _interrupt(self, process: Process, kind: str) -> None:
        if not process.interrupted and process.plain is None:
            process.interrupted = True
            self._mark(process, kind, max(process.newest_ns, process.watermark_ns) + 1)

    def _resume(self, process: Process, first_end_ns: int) -> None:
        process.interrupted = False
        # A gap whose start has not been reached must still come before its end.
        for row in self.held:
            if row.process == process.number and row.name in (CLOSED, LOST):
                row.end_ns = min(row.end_ns, first_end_ns - 1)
        self._mark(process, RESUMED, first_end_ns)

    def _mark(self, process: Process, name: str, at_ns: int) -> None:
        self.held.append(Row(at_ns, -1, process.number, name, "", at_ns, 0, Attrs()))
