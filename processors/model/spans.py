"""What goes into the join: chunks of a profiler file's rows, or single spans from another producer."""

from collections.abc import Sequence
from enum import StrEnum
from typing import Any

from msgspec import Struct

from spanjoin.processors.model.keys import key_of

MILLISECOND = 1_000_000
SECOND = 1_000_000_000
MAX_TIME_NS = 2**63 - 1
OTLP_TABLE = "otlp"
"""The table of a source that is a piece of one OTLP export. With no digest, the source is a receiver itself."""
FROM_FILE = {"from": "file"}
"""The metadata of an OTLP export that was read from a file, so that waiting for the next delays nobody."""


class Source(Struct, frozen=True):
    """One table of one process's profiler file, whichever shipper reads it.

    Host names, pids and so file names come back after a restart; `digest`, a hash of the first row, does not.
    `meta` holds the last value of each entry of the file's `Meta` table.
    """

    host: str
    file: str
    table: str
    digest: str
    pid: int
    meta: dict[str, str] = {}

    @property
    def key(self) -> str:
        """The identity of the source within its host."""
        return f"{self.file}/{self.table}/{self.digest}"


class SourceState(StrEnum):
    LIVE = "live"
    """Read to its end; the watermark follows the host's clock."""
    BEHIND = "behind"
    """More rows are waiting to be read."""
    STUCK = "stuck"
    """The writer has stopped committing, so rows are being lost."""
    CLOSED = "closed"
    """No more rows are expected. Any that still come follow a gap."""


class Group(Struct):
    """The rows of one event name and domain, as columns of equal length in rowid order.

    `attrs` is a JSON array with one object for each row. It stays text so that unused groups are never parsed.
    """

    name: str
    domain: str
    rowids: Sequence[int]
    starts_ns: list[int]
    ends_ns: list[int]
    tids: list[int]
    attrs: bytes
    texts: list[bytes] = []
    """Only on the way from a shipper's reader to its envelope: each row's long attributes, in place of `attrs`."""

    @property
    def text_bytes(self) -> int:
        return len(self.attrs) + sum(map(len, self.texts))


class BadRow(Struct, frozen=True):
    """A row that its reader refused. Its content is not kept, as it may hold a prompt."""

    rowid: int
    reason: str


class Chunk(Struct):
    """The rows of a source in `after_rowid < rowid <= last_rowid`, and how far the source has been read.

    A chunk with an empty range is a heartbeat. `watermark_ns` promises that no unread row ends before it, and
    `newest_ns` is the end of the newest believable row so far. `filtered` says that the rows which no metric needs
    were left out for good.
    """

    source: Source
    after_rowid: int
    last_rowid: int
    watermark_ns: int
    newest_ns: int
    state: SourceState
    groups: list[Group] = []
    bad_rows: list[BadRow] = []
    filtered: bool = False


class Span(Struct):
    """A span from another producer, or one decoded row."""

    name: str
    start_ns: int
    end_ns: int
    domain: str = ""
    host: str = "unknown"
    pid: int = 0
    tid: int = 0
    attrs: dict[str, Any] = {}


class Fault(Struct, frozen=True):
    """Why a record, or a part of it, could not be decoded. `reason` is one of a few fixed words."""

    reason: str
    detail: str


class Record(Struct):
    """One step of the join's input. With no content it is a tick, which only lets time pass.

    `stamp_ms` is the Kafka record's timestamp or, where there is no broker, the time at which it was read.
    """

    service: str
    stamp_ms: int
    chunks: list[Chunk] = []
    spans: list[Span] = []
    faults: list[Fault] = []
    group: str = ""

    @property
    def key(self) -> str:
        return key_of(self.service, self.group)


def earliest(one_ns: int, other_ns: int) -> int:
    """Of two times, of which 0 is unknown."""
    return other_ns if other_ns and (other_ns < one_ns or not one_ns) else one_ns
