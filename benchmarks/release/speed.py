"""Processes of the same code differ by up to 4%, so each round has new ones, and the rounds are averaged."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from statistics import mean, median

from benchmarks import workers
from benchmarks.bench import WARM_UP_RUNS, Bench
from benchmarks.commands import REPLAYS, replay_once, ship_once


def table(benches: Sequence[Bench], rounds: int) -> str:
    """`benches` are the release's and today's. Each worker gets the records of its own shipper."""
    rows, records = benches[0].capture.rows, [ship_once(bench, bench.capture)[1] for bench in benches]
    pairs: dict[str, list[list[float]]] = defaultdict(list)
    for _ in range(rounds):
        pairs[workers.WORKER].append(_workers(benches, records))
        for what, options in REPLAYS.items():
            pairs[what].append([replay_once(bench, bench.capture, *options).in_y(rows) for bench in benches])
    lines = ["| Y | Release | Today | Today's share | Range of the rounds |", "|---|--:|--:|--:|--:|"]
    for what, own in pairs.items():
        (old, new), shares = map(mean, zip(*own, strict=True)), [new / old for old, new in own]
        lines.append(
            f"| {what} | {old:.2f} | {new:.2f} | {mean(shares):.1%} | {min(shares):.1%} to {max(shares):.1%} |"
        )
    return "\n".join(lines)


def _workers(benches: Sequence[Bench], records: list[list[bytes]]) -> list[float]:
    """The median of each one's runs."""
    answers, runs = benches[0].capture.answers, WARM_UP_RUNS + benches[0].runs
    rates: list[list[float]] = [[] for _ in benches]
    with ExitStack() as stack:
        started = [stack.enter_context(workers.started(bench)) for bench in benches]
        for run in range(runs):
            for bench, (worker, spans, requests), shipped, own in zip(benches, started, records, rates, strict=True):
                feed = partial(spans.append, f"run-{run}", shipped)
                own.append(bench.digest(worker.process, feed, requests, len(answers)).in_y(bench.capture.rows))
        for worker, _, requests in started:
            workers.check_answers([worker], requests, answers * runs)
    return [median(own[WARM_UP_RUNS:]) for own in rates]
