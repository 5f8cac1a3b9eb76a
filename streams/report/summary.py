"""The few lines that `replay` prints: what became of the requests and the spans, and the percentiles."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from spanjoin.processors.analysis.explain.lookup import printable
from spanjoin.processors.analysis.log.playback import Playback
from spanjoin.processors.analysis.summary.overview import FIGURES, Percentiles, grouped, replica_of, slowest
from spanjoin.processors.metrics.catalog import RECORDS_REFUSED, SPANS, SPANS_REFUSED
from spanjoin.processors.model.finished import FinishedRequest
from spanjoin.streams.replay.sinks import Sink
from spanjoin.streams.report.wording import ENDED_NOTE, duration, no_token

_SHARES = {"p50": 0.5, "p90": 0.9, "p99": 0.99}
_REPLICAS = 10
_BATCH = 1000


def tally(title: str, counts: Counter[str]) -> str:
    parts = ", ".join(f"{count:,} {name}" for name, count in counts.most_common())
    return f"{title}: {counts.total():,}" + (f" ({parts})" if parts else "")


def fates(playback: Playback) -> Iterator[str]:
    yield tally("Spans", playback.totals(SPANS))
    for title, metric in (("Refused spans", SPANS_REFUSED), ("Refused lines or records", RECORDS_REFUSED)):
        if counts := playback.totals(metric):
            yield tally(title, counts)


class Summary(Sink):
    def __init__(self) -> None:
        self._by_replica: dict[tuple[str, ...], Percentiles] = defaultdict(Percentiles)
        self._fates: list[str] = []
        self._pending: list[FinishedRequest] = []

    def request(self, request: FinishedRequest) -> None:
        self._pending.append(request)
        if len(self._pending) >= _BATCH:
            self._count()

    def close(self, playback: Playback) -> None:
        self._count()
        self._fates = list(fates(playback))

    def _count(self) -> None:
        for replica, own in grouped(self._pending, replica_of).items():
            self._by_replica[replica].extend(own)
        self._pending = []

    def lines(self) -> Iterator[str]:
        totals = Percentiles.merged(self._by_replica.values())
        yield tally("Requests", totals.outcomes)
        yield from self._fates
        if not totals.outcomes:
            yield "No request was found; check --since, --until and --service, or ask `spanjoin inspect SOURCE` why."
            return
        yield f"{'ms':<12}{'count':>10}" + "".join(f"{name:>12}" for name in _SHARES)
        for field, quantiles in totals.figures.items():
            cells = [f"{quantiles.at(share):,.1f}" if quantiles else "-" for share in _SHARES.values()]
            yield f"{FIGURES[field]:<12}{len(quantiles):>10,}" + "".join(f"{cell:>12}" for cell in cells)
        if totals.no_token:
            p99 = totals.ttft(0.99)
            yield no_token(totals) + f" With them, p99 TTFT is at least {duration(p99.value_ms)}." * p99.is_floor
        yield from self._replicas()
        if totals.outcomes["ended"]:
            yield ENDED_NOTE

    def _replicas(self) -> Iterator[str]:
        replicas = {replica: own for replica, own in self._by_replica.items() if replica}
        for (service, host, label), own in slowest(replicas, _REPLICAS) if len(replicas) > 1 else ():
            title = printable(f"Replica {label} of {host} in {service}")
            p99, count = own.ttft(0.99), len(own.no_token)
            ttft = f"p99 TTFT {'at least ' * p99.is_floor}{duration(p99.value_ms)}"
            yield f"{tally(title, own.outcomes)}, {ttft}" + f", {count:,} without a token" * bool(count)
        if len(replicas) > _REPLICAS:
            yield f"and {len(replicas) - _REPLICAS:,} more, none slower"
