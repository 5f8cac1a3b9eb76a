"""Following all that the profiler and the probe write under a directory, merged in event time."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from spanjoin.processors.model.spans import Chunk, SourceState
from spanjoin.streams.common.errors import ThrottledLog, UserError
from spanjoin.streams.formats.probe import is_segment
from spanjoin.streams.profiler.attributes import MAX_ROW_BYTES
from spanjoin.streams.profiler.database import STUCK_AFTER_S
from spanjoin.streams.profiler.decode import Decoded
from spanjoin.streams.profiler.discovery import HOW_TO_ENABLE, Finder, Rota
from spanjoin.streams.profiler.files import ProfilerFile, printable
from spanjoin.streams.profiler.followed import Allowance, Followed, Selection
from spanjoin.streams.profiler.idle import IDLE, IdleHosts
from spanjoin.streams.profiler.probe_log import ProbeLog
from spanjoin.streams.profiler.states import OpenSource, SourceStates

log = logging.getLogger(__name__)

POLL_INTERVAL_S = 0.15
"""A poll costs much the same whatever it finds. A row waits for the lateness, and then for at most this long."""
_PAUSE_PER_FILE_S = 0.0075  # a file that has grown costs over a millisecond, however few its rows
_LONGEST_INTERVAL_S = 0.5

HEARTBEAT_INTERVAL_S = 1.0
_RECORD_ROWS = 6000  # more at once no longer fit in the processor's cache
_ENVELOPE_ROWS = 16_000  # but a worker pays for each record as for a thousand rows
_MAX_RECORD_TEXT_BYTES = 24 * 2**20  # when spelt out; a shipper holds each long text once
_MAX_READ_BYTES = 6 * 2**20
_TEXT_SHARE_BYTES = 3 * 2**19  # of one file among many, so that a record has the same steps of several ranks
_ROWS_AHEAD = 100_000  # of all files together; the join holds what lies beyond the slowest file
_FILTERED_STRIDE = 5  # about one row in so many is needed


class Follower:
    """Reads a directory, or one file, a record's worth at a time.

    With `to_end`, it reads the rows that are there at first, closes every source, and is then `finished`. As the
    end is final, a file or directory that cannot be read is then a `UserError`. Chunks `for_envelopes` are good
    for nothing else, as their groups may have `texts`.
    """

    def __init__(
        self,
        path: Path,
        *,
        since_ns: int | None = None,
        cursors: Mapping[str, int] | None = None,
        keep_all: bool = True,
        to_end: bool = False,
        for_envelopes: bool = False,
    ) -> None:
        self.path = path
        self.behind = False
        """Whether to poll again at once."""
        self.finished = False
        self.files: dict[Path, Followed[Any]] = {}
        self.rows_read = 0
        self.refused: Counter[str] = Counter()
        self._finder = Finder(path, strict=to_end)
        self._selection = Selection(since_ns, dict(cursors or {}), keep_all)
        self._to_end, self._apart = to_end, for_envelopes
        self._ledger = SourceStates(to_end)
        self._idle = IdleHosts(self._selection.cursors)
        self._active: list[Followed[Any]] = []
        self._resting: Rota[Followed[Any]] = Rota()
        self._reported: set[Path] = set()
        self._bad_rows = ThrottledLog(log)
        self._refreshed_at = 0.0
        self._sent_at = -HEARTBEAT_INTERVAL_S
        self._record_rows = _ENVELOPE_ROWS if for_envelopes else _RECORD_ROWS
        self._record_text_bytes = MAX_ROW_BYTES
        self._discover()
        if not self.files:
            if to_end:
                lack = f"there are no profiler files (ms_service_*.db) under {path}, and none of the probe"
                raise UserError(f"{lack}; {HOW_TO_ENABLE}")
            log.info("waiting for profiler files under %s, or the probe's; %s", path, HOW_TO_ENABLE)

    @property
    def due_at(self) -> float:
        """The `time.monotonic` of the next look at the files. It comes later where there are many."""
        interval_s = min(max(POLL_INTERVAL_S, _PAUSE_PER_FILE_S * len(self._active)), _LONGEST_INTERVAL_S)
        return self._refreshed_at + interval_s

    @property
    def rows_unread(self) -> int:
        return self._ledger.rows_queued + sum(entry.tail.unread for entry in self._ledger.backlog())

    @property
    def caught_up(self) -> bool:
        """Whether every row that is known of has been read. A busy file is not, although `behind` may be false."""
        return not self._ledger.backlog() and not any(map(self._is_awaited, self._active))

    @property
    def lag_s(self) -> float:
        """How long ago, at most, the oldest unread row was written."""
        return self._ledger.lag_s()

    @property
    def stuck_writers(self) -> int:
        return self._ledger.stuck_writers()

    def skipped(self) -> set[str]:
        """The keys, as in `cursors`, of the sources whose first rows were passed over for `since_ns`."""
        return {key for file in self.files.values() for key, tail in file.tails.items() if tail.skipped_rows}

    def cursors(self) -> dict[str, int]:
        """The position after the last poll, for a later `Follower` to go on from."""
        unsurveyed = {file.relative_name for file in self.files.values() if file.commit is None}
        kept = {key: rowid for key, rowid in self._selection.cursors.items() if key.rsplit("/", 2)[0] in unsurveyed}
        read = {key: tail.rowid for file in self.files.values() for key, tail in file.tails.items()}
        return kept | read | self._idle.cursors()

    def losses(self) -> list[Chunk]:
        """For each damaged source, a last chunk that jumps over its lost rows, so that the join counts them."""
        return [
            Chunk(tail.source, last, last, tail.frontier.newest_ns, tail.frontier.newest_ns, SourceState.CLOSED)
            for file in self.files.values()
            for tail in file.tails.values()
            if (last := tail.rowid + (file.lost_rows(tail) or 0)) > tail.rowid
        ]

    def closures(self, first: list[Chunk]) -> list[Chunk]:
        """Given the first poll's chunks, one that closes each source where the cursors left it."""
        cursors = self._selection.cursors
        places = [
            (tail.source, cursors[key], tail.began_ns)
            for file in self.files.values()
            for key, tail in file.tails.items()
            if key in cursors
        ]
        places += [(chunk.source, 0, chunk.newest_ns) for chunk in first if chunk.source.file == IDLE]
        return [Chunk(source, rowid, rowid, at_ns, at_ns, SourceState.CLOSED) for source, rowid, at_ns in places]

    def poll(self) -> list[Chunk]:
        """The next record's chunks: one for every source that is not closed, or none if nothing is due."""
        if not self.behind or self._to_end or time.monotonic() >= self.due_at:
            self.refresh()
        self.behind = False
        if self.finished or any(map(self._is_awaited, self._active)):
            return []
        read = self._read()
        awaited = self._ledger.has_rows_beyond_watermark()
        chunks = self._ledger.account(read, filtered=not self._selection.keep_all)
        databases = [] if self._to_end else [file for file in self.files.values() if isinstance(file, ProfilerFile)]
        chunks += self._idle.account(databases, self._ledger)
        closes = any(chunk.state is SourceState.CLOSED for chunk in chunks)
        self.behind = bool(closes or (read and self._ledger.backlog()))
        if self._to_end and self._ledger.is_empty:
            self._finish()
        now = time.monotonic()
        if not (read or closes or awaited or now - self._sent_at >= HEARTBEAT_INTERVAL_S - POLL_INTERVAL_S / 2):
            return []
        self._sent_at = now
        return chunks

    def note_compression(self, chunks: list[Chunk], record_bytes: int) -> None:
        """Let records hold more text while it compresses well, as lists that every rank repeats do.

        A worker pays for each record, so this keeps its cost from growing with the ranks. A record stays under 1 MB
        unless the text suddenly compresses four times worse.
        """
        if text_bytes := sum(group.text_bytes for chunk in chunks for group in chunk.groups):
            fitting = MAX_ROW_BYTES * text_bytes // (4 * record_bytes)
            self._record_text_bytes = min(max(fitting, MAX_ROW_BYTES), _MAX_RECORD_TEXT_BYTES)

    def refresh(self) -> None:
        """Look for new files and rows without reading them, which keeps `rows_unread` and `lag_s` true."""
        self._refreshed_at = time.monotonic()
        if self._to_end:
            due = [file for file in self._active if file.commit is None and not file.problem]
        else:
            self._discover()
            due = self._active + self._resting.take()
        self._active = []
        for file in due:
            file.refresh()
            self._ledger.enter(file)
            self._report(file)
            if file.gone:
                del self.files[file.path]
                self._reported.discard(file.path)
            elif self._to_end or self._ledger.is_watching(file) or self._is_awaited(file):
                self._active.append(file)
            else:
                self._resting.add(file)

    def _discover(self) -> None:
        for path in self._finder.scan():
            if path not in self.files:
                name = printable(path.name if path == self.path else str(path.relative_to(self.path)))
                kind = ProbeLog if is_segment(path.name) or path.is_dir() else ProfilerFile
                self.files[path] = kind(path, name, self._selection)
                self._active.append(self.files[path])

    def _is_awaited(self, file: Followed[Any]) -> bool:
        """A file that could not be surveyed yet may hold the oldest rows of all."""
        patient = self._to_end or time.monotonic() < file.found_at + STUCK_AFTER_S + 1
        return file.commit is None and not file.problem and not file.gone and patient

    def _report(self, file: Followed[Any]) -> None:
        if file.path in self._reported or not (complaint := file.complaint()):
            return
        is_void = file.is_damaged and not file.readable_rows
        is_all = file.path == self.path and (is_void or not file.is_damaged)
        if is_all or (self._to_end and (file.unreadable or is_void)):
            raise UserError(complaint)
        if not self._to_end:
            self._reported.add(file.path)
            log.warning("%s", complaint)

    def _finish(self) -> None:
        self.finished, self.behind = True, False
        self._bad_rows.flush()
        problems = list(filter(None, (file.complaint() for file in self.files.values())))
        if problems and not any(file.tails for file in self.files.values()):
            raise UserError(problems[0])
        for problem in problems:
            log.warning("%s", problem)

    def _read(self) -> dict[OpenSource, Decoded]:
        """Read the sources that are furthest back, until the record is full."""
        backlog = sorted(self._ledger.backlog(), key=lambda entry: entry.tail.watermark_ns)
        stride = 1 if self._selection.keep_all else _FILTERED_STRIDE
        share = max(250, _ROWS_AHEAD // max(1, len(backlog)))
        text_share = max(_TEXT_SHARE_BYTES, _MAX_READ_BYTES // max(1, len(backlog)))
        rows, text_bytes = self._record_rows, self._record_text_bytes
        slowest_ns: float = float("inf")
        read: dict[OpenSource, Decoded] = {}
        for entry in backlog[: self._ledger.MAX_OPEN]:
            tail, before = entry.tail, entry.tail.rowid
            if (
                tail.watermark_ns > slowest_ns
                or rows < self._record_rows / 8
                or 8 * text_bytes < self._record_text_bytes
            ):
                break
            if not entry.is_interrupted:
                allowance = Allowance(min(rows, share) * stride, min(text_bytes, text_share), not read, self._apart)
                decoded = entry.file.read(tail, allowance)
                if self._to_end:
                    self._report(entry.file)
                if tail.rowid > before:
                    read[entry] = decoded
                    self.rows_read += tail.rowid - max(before, tail.missing_to)
                    self._refuse(entry.file, decoded)
                    rows -= len(decoded.bad_rows) + sum(len(group.rowids) for group in decoded.groups)
                    text_bytes -= sum(group.text_bytes + len(group.name) for group in decoded.groups)
            if tail.unread or entry.file.switched_off:  # what follows a gap must follow the closure too
                slowest_ns = min(slowest_ns, tail.watermark_ns)
        return read

    def _refuse(self, file: Followed[Any], decoded: Decoded) -> None:
        for row in decoded.bad_rows:
            self.refused[row.reason] += 1
            self._bad_rows.warning(row.reason, "passed over row %d of %s: %s", row.rowid, file.path, row.reason)


def read_to_end(
    path: Path,
    *,
    since_ns: int | None = None,
    keep_all: bool = True,
    on_progress: Callable[[int, int], None] | None = None,
) -> Iterator[list[Chunk]]:
    """The chunks of a finished capture. The last list closes the sources. `on_progress` gets rows done and in all."""
    follower = Follower(path, since_ns=since_ns, keep_all=keep_all, to_end=True)
    while not follower.finished:
        if chunks := follower.poll():
            yield chunks
            if on_progress:
                on_progress(follower.rows_read, follower.rows_read + follower.rows_unread)
        if not follower.behind and not follower.finished:
            time.sleep(POLL_INTERVAL_S)
    if losses := follower.losses():
        yield losses
