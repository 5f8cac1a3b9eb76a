"""Running the join over a finished log, as the workers did, and keeping the requests of one time range."""

from collections import defaultdict

from processors.analysis.window import ALL_TIME, Window, extent, lifetime
from processors.finished import FinishedRequest, Output
from processors.join import Join
from processors.metrics import Sample
from processors.rules import Rules
from processors.spans import Record

Step = tuple[int, Record]
"""A record and its partition. Whatever is no Kafka log has one partition, 0."""


class Playback:
    """One join for each partition, since a partition's records share a clock."""

    def __init__(self, rules: Rules, window: Window = ALL_TIME) -> None:
        self.joins: dict[int, Join] = defaultdict(lambda: Join(rules))
        self.needed = window
        """The window, stretched to the whole lives of the requests that were kept."""
        self.earliest_partial_ns: int | None = None
        """When the first request in the window that lacks its arrival was first seen. Only a bounded window tells."""
        self._window = window
        self._newest_ns = 0

    def add(self, partition: int, record: Record) -> Output:
        output = self.joins[partition].add(record)
        if self._window != ALL_TIME:
            now_ns = extent(record).until_ns
            self._newest_ns = max(self._newest_ns, now_ns)
            output = Output(self._select(output.finished, now_ns), output.refusals)
        return output

    def finish(self) -> Output:
        outputs = [join.finish() for _, join in sorted(self.joins.items())]
        finished = [request for output in outputs for request in output.finished]
        if self._window != ALL_TIME:
            finished = self._select(finished, self._newest_ns)
        return Output(finished, [refusal for output in outputs for refusal in output.refusals])

    def samples(self) -> list[Sample]:
        return [sample for _, join in sorted(self.joins.items()) for sample in join.samples()]

    def _select(self, requests: list[FinishedRequest], settled_ns: int) -> list[FinishedRequest]:
        kept = []
        for request in requests:
            life = lifetime(request, settled_ns)
            if self._window.overlaps(life):
                kept.append(request)
                self.needed = self.needed.including(life)
                if request.outcome == "partial":
                    self.earliest_partial_ns = min(life.since_ns, self.earliest_partial_ns or life.since_ns)
        return kept
