"""The metrics as they stood at each step of event time, for `promtool tsdb create-blocks-from openmetrics`."""

import sqlite3
from collections import defaultdict
from collections.abc import Iterable
from contextlib import closing

from prometheus_client.metrics_core import Metric as Family
from prometheus_client.openmetrics.exposition import generate_latest
from prometheus_client.registry import Collector

from processors.analysis.pacing import Pacer
from processors.analysis.playback import Playback
from processors.join import Join
from processors.metrics import Distribution, Sample
from processors.spans import SECOND, Record
from streams.exporter import families
from streams.replay import Job, Sink

FILE_NAME = "metrics.om"
_END = b"# EOF\n"


class _Fixed(Collector):
    def __init__(self, content: list[Family]) -> None:
        self._content = content

    def collect(self) -> Iterable[Family]:
        return self._content


class Backfill(Sink):
    """Runs a join of its own for each service, since it has to stop it at every step.

    Each host is sampled by its own clock, so a backlog lands at the time when it happened.
    """

    def __init__(self, job: Job, step_s: float) -> None:
        self._job, self._step_ns = job, max(1, round(step_s)) * SECOND
        self._pacer = Pacer(self._step_ns)
        self._joins: dict[str, Join] = defaultdict(lambda: Join(job.rules))
        self._reached_ns: dict[tuple[str, str | None], int] = {}
        self._headers: dict[str, bytes] = {}
        # The format wants each series in one run. A temporary table sorts them in bounded memory.
        self._store = sqlite3.connect("")
        self._store.execute("CREATE TABLE points (metric, labels, at_ns, text, PRIMARY KEY (metric, labels, at_ns))")

    def record(self, record: Record) -> None:
        for at_ns, host, piece in self._pacer.pieces(record):
            join, key = self._joins[record.service], (record.service, host)
            join.add(piece)
            if at_ns > self._reached_ns.get(key, 0):
                self._reached_ns[key] = at_ns
                if at_ns % self._step_ns == 0:
                    self._sample(record.service, host, at_ns)

    def close(self, playback: Playback) -> None:
        for join in self._joins.values():
            join.finish()
        for (service, host), at_ns in self._reached_ns.items():
            self._sample(service, host, (at_ns // self._step_ns + 1) * self._step_ns)
        with closing(self._store), (self._job.folder / FILE_NAME).open("wb") as file:
            for metric, text in self._store.execute("SELECT metric, text FROM points ORDER BY metric, labels, at_ns"):
                file.write(self._headers.pop(metric, b"") + text)
            file.write(_END)

    def _sample(self, service: str, host: str | None, at_ns: int) -> None:
        window = self._job.source.window.widened(self._step_ns)
        if not window.since_ns <= at_ns <= window.until_ns:
            return
        for sample in self._joins[service].samples():
            owner = sample.labels[1] if sample.metric.labels[1:2] == ("host",) else None
            if owner in (host, None) or (service, owner) not in self._reached_ns:
                row = (sample.metric.name, repr(sample.labels), at_ns, self._render(sample, at_ns))
                self._store.execute("INSERT OR IGNORE INTO points VALUES (?, ?, ?, ?)", row)

    def _render(self, sample: Sample, at_ns: int) -> bytes:
        if isinstance(sample.value, Distribution):  # a backfill stores no exemplars
            sample = sample._replace(value=sample.value._replace(exemplars={}))
        text: bytes = generate_latest(_Fixed(families([sample], at_ns // SECOND)))  # type: ignore[no-untyped-call]
        help_line, type_line, points = text.removesuffix(_END).split(b"\n", 2)
        self._headers[sample.metric.name] = b"%s\n%s\n" % (help_line, type_line)
        return points
