"""Cumulative counters and histograms, as exact integers."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator

from spanjoin.processors.metrics.catalog import Distribution, Exemplar, Metric, Sample
from spanjoin.processors.model.state import State

Labels = tuple[str, ...]
"""The label values that follow service and host."""
Bounds = dict[str, tuple[float, ...]]


class Count(State, array_like=True):
    labels: Labels
    value: int


class Histogram(State):
    labels: Labels
    counts: list[int]
    total: int = 0
    exemplars: dict[int, Exemplar] = {}

    def keep(self, bucket: int, exemplar: Exemplar) -> None:
        """The latest by event time stays, so that the order in which hosts are read does not matter."""
        held = self.exemplars.get(bucket)
        if (
            held is None
            or held.at_ns < exemplar.at_ns
            or (held.at_ns == exemplar.at_ns and held.request_id < exemplar.request_id)
        ):
            self.exemplars[bucket] = exemplar


class Totals(State):
    """Every series that is counted under one host label, by metric name."""

    counters: dict[str, list[Count]] = {}
    histograms: dict[str, list[Histogram]] = {}


class Buckets:
    """The bounds of every histogram, as configured and as the integers that are compared with."""

    def __init__(self, metrics: tuple[Metric, ...], configured: Bounds) -> None:
        histograms = [metric for metric in metrics if metric.kind == "histogram"]
        self.bounds: Bounds = {metric.name: configured.get(metric.name, metric.buckets) for metric in histograms}
        self.scaled = {m.name: [round(bound * m.scale) for bound in self.bounds[m.name]] for m in histograms}


class Tally:
    """Adds to one `Totals`, which must have no other tally, and reads it out."""

    def __init__(self, totals: Totals, buckets: Buckets) -> None:
        self._totals, self._buckets = totals, buckets
        self._counters = {name: {one.labels: one for one in series} for name, series in totals.counters.items()}
        self._histograms = {name: {one.labels: one for one in series} for name, series in totals.histograms.items()}
        self._bounds = buckets.scaled

    def add(self, metric: Metric, labels: Labels = (), amount: int = 1) -> None:
        """A label may be a member of a `StrEnum`."""
        try:
            self._counters[metric.name][labels].value += amount
        except KeyError:
            labels = tuple(map(str, labels))
            count = self._counters.setdefault(metric.name, {})[labels] = Count(labels, amount)
            self._totals.counters.setdefault(metric.name, []).append(count)

    def observe(self, metric: Metric, value: int, labels: Labels = (), exemplar: Exemplar | None = None) -> None:
        try:
            histogram = self._histograms[metric.name][labels]
        except KeyError:
            histogram = self._histogram(metric, labels)
        bucket = bisect_left(self._bounds[metric.name], value)
        histogram.counts[bucket] += 1
        histogram.total += value
        if exemplar is not None:
            histogram.keep(bucket, exemplar)

    def observe_all(self, metric: Metric, values: list[int], labels: Labels = ()) -> None:
        """Takes a step for each bucket that some value falls in, and not for each value."""
        histogram, bounds = self._histogram(metric, labels), self._bounds[metric.name]
        histogram.total += sum(values)
        ordered, start = sorted(values), 0
        while start < len(ordered):
            bucket = bisect_left(bounds, ordered[start])
            stop = bisect_right(ordered, bounds[bucket], start) if bucket < len(bounds) else len(ordered)
            histogram.counts[bucket] += stop - start
            start = stop

    def labels_of(self, metric: Metric) -> list[Labels]:
        return list(self._counters.get(metric.name, ()))

    def samples(self, metric: Metric, owner: Labels, known: Iterable[Labels]) -> Iterator[Sample]:
        """Copies of the metric's series. Those in `known` exist from the start, at 0."""
        if metric.kind == "histogram":
            bounds = self._buckets.bounds[metric.name]
            held = {labels: self._empty(metric, labels) for labels in known} | self._histograms.get(metric.name, {})
            for labels, one in held.items():
                copy = Distribution(bounds, list(one.counts), one.total / metric.scale, dict(one.exemplars))
                yield Sample(metric, owner + labels, copy)
        else:
            counts = {labels: Count(labels, 0) for labels in known} | self._counters.get(metric.name, {})
            for labels, count in counts.items():
                yield Sample(metric, owner + labels, count.value if metric.scale == 1 else count.value / metric.scale)

    def _histogram(self, metric: Metric, labels: Labels) -> Histogram:
        series = self._histograms.setdefault(metric.name, {})
        if labels not in series:
            series[labels] = self._empty(metric, labels)
            self._totals.histograms.setdefault(metric.name, []).append(series[labels])
        return series[labels]

    def _empty(self, metric: Metric, labels: Labels) -> Histogram:
        return Histogram(labels, [0] * (len(self._buckets.bounds[metric.name]) + 1))
