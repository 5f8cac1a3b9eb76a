"""The few lines that `replay` prints: what became of the requests and the spans, and the percentiles."""

from collections import Counter
from collections.abc import Iterator

from processors.analysis.playback import Playback
from processors.analysis.quantiles import Quantiles
from processors.finished import FinishedRequest
from processors.metrics import RECORDS_REFUSED, SPANS, SPANS_REFUSED
from streams.replay import Sink

_FIGURES = {"ttft_ms": "TTFT", "queue_wait_ms": "Queue wait", "tpot_ms": "TPOT", "e2e_ms": "End to end"}
_OF_COMPLETED = ("tpot_ms", "e2e_ms")  # as in the histograms
_SHARES = {"p50": 0.5, "p90": 0.9, "p99": 0.99}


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
        self._outcomes: Counter[str] = Counter()
        self._figures = {field: Quantiles() for field in _FIGURES}
        self._fates: list[str] = []

    def request(self, request: FinishedRequest) -> None:
        self._outcomes[request.outcome] += 1
        for field, quantiles in self._figures.items():
            value = getattr(request, field)
            if value is not None and (request.outcome == "completed" or field not in _OF_COMPLETED):
                quantiles.add(value)

    def close(self, playback: Playback) -> None:
        self._fates = list(fates(playback))

    def lines(self) -> Iterator[str]:
        yield tally("Requests", self._outcomes)
        yield from self._fates
        if not self._outcomes:
            yield "No request was found; check --since, --until and --service, or ask `spanjoin inspect SOURCE` why."
            return
        yield f"{'ms':<12}{'count':>10}" + "".join(f"{name:>12}" for name in _SHARES)
        for field, quantiles in self._figures.items():
            cells = [f"{quantiles.at(share):,.1f}" if quantiles else "-" for share in _SHARES.values()]
            yield f"{_FIGURES[field]:<12}{len(quantiles):>10,}" + "".join(f"{cell:>12}" for cell in cells)
