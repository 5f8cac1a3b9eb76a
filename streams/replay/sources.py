"""Any SOURCE as input for the join: profiler files, OTLP exports, a capture, JSON spans, an archive, or a topic."""

import functools
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import click

from spanjoin.processors.analysis.log.playback import Playback
from spanjoin.processors.model.keys import split_key
from spanjoin.processors.model.rules import Rules
from spanjoin.processors.model.spans import MAX_TIME_NS, MILLISECOND, SECOND, Fault, Record
from spanjoin.processors.model.window import ALL_TIME, Window, extent
from spanjoin.processors.ordering.clock import ReadProgress
from spanjoin.streams.common.allocation import expect_many_rows
from spanjoin.streams.common.errors import UserError, closest
from spanjoin.streams.common.options import Command, Decorator, moment, option, service_name, together
from spanjoin.streams.common.progress import OnProgress, progress_bar
from spanjoin.streams.formats import capture, envelope, jsonl
from spanjoin.streams.formats.archive import Unpacked, is_archive
from spanjoin.streams.formats.capture import StoredRecord
from spanjoin.streams.formats.probe import is_segment
from spanjoin.streams.formats.records import DEFAULT_SERVICE, decode
from spanjoin.streams.kafka import read
from spanjoin.streams.kafka.connect import Cluster
from spanjoin.streams.kafka.options import brokers, kafka_options
from spanjoin.streams.profiler.discovery import is_profiler_file
from spanjoin.streams.profiler.follow import read_to_end

KAFKA_SCHEME = "kafka://"
MARGIN_NS = 60 * SECOND
"""Read around the requests of a range: their last rows, other hosts' clocks, and the queue they arrived in."""
_SQLITE_MAGIC = b"SQLite format 3\0"
_SOURCE_ENDINGS = (".jsonl", ".ndjson", ".jsonl.gz", ".json.gz", ".capture", ".db", ".zip", ".tgz", ".tar.gz")
_MAX_ARCHIVES = 2
"""One within another, as a download may wrap it."""
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Input(ABC):
    """A SOURCE with its filters. `name` is as the user wrote it."""

    name: str
    window: Window
    service: str | None
    member: Path | None = field(default=None, kw_only=True)
    """If `name` is an archive, what is read of it. It lasts as long as `archives` does."""
    archives: tuple[Unpacked, ...] = field(default=(), kw_only=True)
    is_seekable: ClassVar[bool] = True
    """Whether it is cheap to read from a given time on."""

    @property
    def path(self) -> Path:
        return self.member or Path(self.name)

    def records(self, rules: Rules, *, whole: bool = True) -> Iterator[Record]:
        """Yield the records, with enough before and after `window` that the requests running in it are whole.

        Unless `whole`, the rows that no metric needs may be left out.
        """
        reach = self._reach(rules)
        with progress_bar("Reading") as on_progress, _reading(self.name):
            for record in self._read(reach.since_ns, whole, on_progress):
                if reach == ALL_TIME or reach.overlaps(extent(record)):
                    yield record

    def no_spans_error(self) -> UserError:
        if self.window != ALL_TIME:
            return UserError(f"{self.name} has no span in this range; check --since, --until and their time zone")
        return UserError(f"{self.name} has no span that can be read; check that profiling was on, and had traffic")

    @abstractmethod
    def _read(self, since_ns: int, whole: bool, on_progress: OnProgress) -> Iterator[Record]:
        """Yield every record to the end of the source, but for any of those before `since_ns` that are easy to skip."""

    def records_from(self, since_ns: int, *, whole: bool) -> Generator[Record, None, None]:
        """Yield the records that tell of that time or a later one. `window` plays no part."""
        with progress_bar("Searching") as on_progress, _reading(self.name):
            for record in self._read(since_ns, whole, on_progress):
                if extent(record).until_ns >= since_ns:
                    yield record

    def try_out(self, rules: Rules, attempt: Callable[[Iterable[Record]], tuple[Playback, _Result]]) -> _Result:
        """Have `attempt` join the records from early enough that the requests of `window` are whole.

        A request is silent for at most the request timeout. So one whose first row comes later than that after the
        start of the trial really has no arrival, and for any other the trial is repeated from further back.
        """
        lead_ns = rules.request_timeout_ns + MARGIN_NS
        while True:
            since_ns = max(0, self.window.since_ns - lead_ns)
            with closing(self.records_from(since_ns, whole=False)) as records:
                trial, result = attempt(records)
            partial_ns = trial.earliest_partial_ns
            if not since_ns or partial_ns is None or partial_ns - since_ns > rules.request_timeout_ns:
                return result
            lead_ns *= 4

    def _reach(self, rules: Rules) -> Window:
        """Find, by a trial run of the join, the event times that the requests of `window` need."""

        def attempt(records: Iterable[Record]) -> tuple[Playback, Window]:
            trial = Playback(rules, self.window)
            for record in records:
                trial.add(record)
            trial.finish()
            return trial, trial.needed.widened(MARGIN_NS)

        return self.try_out(rules, attempt) if self.is_seekable and self.window != ALL_TIME else ALL_TIME


class ProfilerFiles(Input):
    def _read(self, since_ns: int, whole: bool, on_progress: OnProgress) -> Iterator[Record]:
        clock, stamp_ms = ReadProgress(), 0
        for chunks in read_to_end(self.path, since_ns=since_ns or None, keep_all=whole, on_progress=on_progress):
            clock.advance(chunks)
            stamp_ms = max(stamp_ms, clock.of(chunk.source.host for chunk in chunks) // MILLISECOND)
            yield Record(self.service or DEFAULT_SERVICE, stamp_ms, chunks)


@dataclass(frozen=True)
class OtlpFiles(Input):
    files: list[Path]
    is_seekable = False  # every file has to be read to know its time

    def no_spans_error(self) -> UserError:
        hint = "vLLM sends a span when a request has finished, and SGLang must be 1.0 or later"
        return UserError(f"{self.name} has no span of a request to vLLM or SGLang; {hint}")

    def _read(self, since_ns: int, whole: bool, on_progress: OnProgress) -> Iterator[Record]:
        from spanjoin.streams.replay import exports

        return exports.read(self.files, self.service or DEFAULT_SERVICE, on_progress)


class JsonLines(Input):
    is_seekable = False  # a pipe can be read only once

    def _read(self, since_ns: int, whole: bool, on_progress: OnProgress) -> Iterator[Record]:
        piped = self.name == "-"
        with open(sys.stdin.fileno() if piped else self.path, "rb", closefd=not piped) as stream:
            yield from jsonl.read(stream, "standard input" if piped else self.name, self.service, on_progress)


class Log(Input):
    """Kafka records, which are decoded just as the worker decodes them."""

    def entries(self, rules: Rules) -> Iterator[StoredRecord]:
        """The records of `records`, undecoded."""
        reach = self._reach(rules)
        with progress_bar("Reading") as on_progress, _reading(self.name):
            for entry in self._of_service(self._entries(reach.since_ns, on_progress)):
                if reach == ALL_TIME or reach.overlaps(extent(_decode(entry, whole=False))):
                    yield entry

    @abstractmethod
    def _entries(self, since_ns: int, on_progress: OnProgress) -> Iterator[StoredRecord]: ...

    def _read(self, since_ns: int, whole: bool, on_progress: OnProgress) -> Iterator[Record]:
        for entry in self._of_service(self._entries(since_ns, on_progress)):
            if not (since_ns and envelope.ends_before(entry.value or b"", since_ns)):
                yield _decode(entry, whole)

    def _of_service(self, entries: Iterable[StoredRecord]) -> Iterator[StoredRecord]:
        found: set[str] = set()
        for entry in entries:
            found.add(service := split_key((entry.key or b"").decode(errors="replace"))[0] or DEFAULT_SERVICE)
            if self.service in (None, service):
                yield entry
        if self.service and found and self.service not in found:
            hint = f"the services found are {closest(self.service, found)}"
            raise UserError(f"no record of {self.name} matches --service {self.service}; {hint}")


class CaptureFile(Log):
    def _reach(self, rules: Rules) -> Window:
        return ALL_TIME  # `record` has trimmed it, and a trial run would cost as much as it saves

    def _entries(self, since_ns: int, on_progress: OnProgress) -> Iterator[StoredRecord]:
        return capture.read(self.path, on_progress)


@dataclass(frozen=True)
class Topic(Log):
    cluster: Cluster
    topic: str
    named_by_prefix: bool = True

    def _entries(self, since_ns: int, on_progress: OnProgress) -> Iterator[StoredRecord]:
        # A record is stamped after the spans in it have ended, so none that is stamped earlier can be of use.
        setting = "--topic-prefix" if self.named_by_prefix else "the topic in SOURCE"
        return read.entries(self.cluster, self.topic, setting, since_ns // MILLISECOND, on_progress)


def topic_source(cluster: Cluster, topic: str) -> str:
    """The SOURCE that names a topic, whatever --topic-prefix is."""
    return f"{KAFKA_SCHEME}{cluster.address}/{topic}"


def is_pipe(name: str) -> bool:
    return name == "-" or Path(name).is_fifo() or Path(name).is_char_device()


def open_source(name: str, window: Window, service: str | None, cluster: Cluster) -> Input:
    """Tell what kind of SOURCE `name` is. Files are told by their content."""
    if name.lower().startswith(KAFKA_SCHEME):
        broker, _, topic = name[len(KAFKA_SCHEME) :].partition("/")
        try:
            cluster = cluster.at(brokers(broker))
        except ValueError as error:
            raise UserError(f"{name} names no broker; write {KAFKA_SCHEME}HOST:PORT[/TOPIC]") from error
        topic = topic.strip("/")
        return Topic(name, window, service, cluster, topic or cluster.spans_topic, named_by_prefix=not topic)
    path, archives = Path(name), list[Unpacked]()
    with _reading(name):
        while not is_pipe(name) and path.is_file() and is_archive(path):
            if len(archives) == _MAX_ARCHIVES:
                raise UserError(f"{name} holds archives within archives; unpack it, and give what is inside")
            archives.append(Unpacked(path, name))
            path = _source_within(archives[-1], name)
    source = _open_path(name, path, window, service)
    return replace(source, member=path, archives=tuple(archives)) if archives else source


def _source_within(archive: Unpacked, name: str) -> Path:
    """The folder of a server's files, or else the one file that may hold spans, whatever notes lie beside it."""
    kinds = (is_profiler_file, is_segment, lambda name: name.endswith(".pb"))
    if folders := [file.parent for file in archive.files if any(is_kind(file.name) for is_kind in kinds)]:
        return Path(os.path.commonpath(folders))
    if not archive.files:
        raise UserError(f"the archive {name} holds no file")
    named = [file for file in archive.files if file.name.lower().endswith(_SOURCE_ENDINGS)]
    files = named or [file for file in archive.files if file.suffix.lower() == ".json"] or archive.files
    if len(files) > 1:
        listed = closest("spans.jsonl", [str(file.relative_to(archive.folder)) for file in files])
        raise UserError(f"{name} holds no profiler files, but several others ({listed}); unpack it, and give one")
    return files[0]


def _open_path(name: str, path: Path, window: Window, service: str | None) -> Input:
    with _reading(name):
        if is_pipe(name):
            return JsonLines(name, window, service)
        if exports := _export_files(path):
            return OtlpFiles(name, window, service, exports)
        if path.is_dir():
            return ProfilerFiles(name, window, service)
        with path.open("rb") as file:
            head = file.read(len(_SQLITE_MAGIC))
        if head and capture.MAGIC.startswith(head[: len(capture.MAGIC)]):
            recorded = capture.read_header(path).window
            # A range that is given reaches into the lead-in too, where the first requests may be partial.
            return CaptureFile(name, recorded if window == ALL_TIME else window, service)
    is_database = head == _SQLITE_MAGIC or path.suffix == ".db" or is_segment(path.name)
    return (ProfilerFiles if is_database else JsonLines)(name, window, service)


def _export_files(path: Path) -> list[Path]:
    """A protobuf body has no magic word, so these alone are told by their names."""
    files = sorted(path.rglob("*")) if path.is_dir() else [path]
    if any(file.suffix == ".db" for file in files):
        return []
    return [file for file in files if file.suffix.lower() == ".pb" and file.name[0] != "." and file.is_file()]


def window_between(since_ns: int | None, until_ns: int | None) -> Window:
    bounds = (since_ns or 0, MAX_TIME_NS if until_ns is None else until_ns)
    window = Window(*(min(max(0, time), MAX_TIME_NS) for time in bounds))
    if window.since_ns > window.until_ns:
        raise UserError("--since is later than --until; swap them (an age such as 15m counts back from now)")
    return window


def service_filter(text: str) -> Decorator:
    return option("--service", type=service_name, metavar="NAME", help=text)


def window_options(command: Command) -> Command:
    """Add --since and --until, and hand them to the command as `window`."""

    @together(
        option("--since", type=moment, metavar="TIME", help="Only requests running from then on: a date, or 15m ago."),
        option("--until", type=moment, metavar="TIME", help="Only requests running up to then."),
    )
    @functools.wraps(command)
    def with_window(since: int | None, until: int | None, **given: Any) -> Any:
        return command(window=window_between(since, until), **given)

    return with_window


def source_options(*, creates_topics: bool = False) -> Decorator:
    """Add the argument SOURCE, its filters and Kafka's options, and hand the command `source` and `cluster`."""

    def decorate(command: Command) -> Command:
        @click.argument("source")
        @window_options
        @service_filter("Only this service of a topic or capture file. For other files, their service's name.")
        @kafka_options(broker="absent", creates_topics=creates_topics)
        @functools.wraps(command)
        def with_source(source: str, window: Window, service: str | None, cluster: Cluster, **given: Any) -> Any:
            expect_many_rows()
            return command(source=open_source(source, window, service, cluster), cluster=cluster, **given)

        return with_source

    return decorate


def _decode(entry: StoredRecord, whole: bool) -> Record:
    record = decode(entry.key, entry.value, entry.stamp_ms, whole=whole)
    if record.faults:
        place = f"partition {entry.partition}, offset {entry.offset}"
        record.faults = [Fault(fault.reason, f"{place}: {fault.detail}") for fault in record.faults]
    return record


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        files = "the probe's or the profiler's files, a directory of OTLP exports, a capture file, JSON spans"
        kinds = f"{files}, an archive of one, or {KAFKA_SCHEME}HOST:PORT"
        remedy = "check its permissions" if isinstance(error, PermissionError) else f"SOURCE is {kinds}"
        raise UserError(f"cannot read {name}: {error.strerror}; {remedy}") from error
