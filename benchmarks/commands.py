"""The commands that run to an end: `ship --once` and `replay`."""

import json
import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from benchmarks.bench import Bench
from benchmarks.captures import Capture, answer_of, check
from benchmarks.topics import Topic
from benchmarks.usage import Cost
from spanjoin.streams.common.errors import UserError
from spanjoin.streams.demo.pipeline import spanjoin_command

JSONL = ("--format", "jsonl")
REPLAYS = {"`replay --format jsonl`": JSONL, "`replay`, every report": ()}


@contextmanager
def _shipping(bench: Bench, capture: Capture, *options: str) -> Iterator[tuple[Cost, Topic]]:
    with bench.cluster() as cluster, closing(Topic(cluster, cluster.spans_topic)) as spans, bench.cluster() as other:
        warm_up = bench.ship_arguments(other, bench.tiny_capture.prof, "--once", *options)
        yield bench.measure(warm_up, bench.ship_arguments(cluster, capture.prof, "--once", *options)), spans


def ship_once(bench: Bench, capture: Capture) -> tuple[Cost, list[bytes]]:
    """The cost, and the records, which the caller checks by joining them."""
    with _shipping(bench, capture) as (cost, spans):
        return cost, spans.values()


def replay_once(bench: Bench, capture: Capture, *options: str) -> Cost:
    out = bench.new_path()
    warm_up = ["replay", bench.tiny_capture.prof, "--out", bench.new_path(), *options]
    cost = bench.measure(warm_up, ["replay", capture.prof, "--out", out, *options])
    if options != JSONL and len((out / "request.csv").read_bytes().splitlines()) != 1 + len(capture.answers):
        raise UserError("replay's request.csv does not have one line for each request")
    _check_requests("replay", out, capture)
    shutil.rmtree(out)
    return cost


def _check_requests(contestant: str, out: Path, capture: Capture) -> None:
    with (out / "requests.jsonl").open("rb") as lines:
        check(contestant, map(answer_of, map(json.loads, lines)), capture.answers)


def _report(bench: Bench, what: str, costs: list[Cost]) -> None:
    bench.results.add_rates(what, bench.capture.rows, costs)
    bench.results.add(f"{what}: start-up, left out above", "CPU-seconds", (cost.earlier_cpu_s for cost in costs))
    bench.results.add(f"{what}: peak memory", "MB", (cost.peak_mb for cost in costs))


def ship(bench: Bench) -> None:
    for what, options in (("`ship`", ()), ("`ship --keep metrics`", ("--keep", "metrics"))):
        costs, sizes = [], []
        for _ in range(bench.runs):
            with _shipping(bench, bench.capture, *options) as (cost, spans):
                costs.append(cost)
                sizes.append(sum(map(len, spans.values())) / bench.capture.rows)
                out = bench.new_path()
                bench.run(spanjoin_command("replay", f"kafka://{bench.broker}/{spans.name}", "--out", out, *JSONL))
                _check_requests(what, out, bench.capture)
        _report(bench, what, costs)
        bench.results.add(f"{what}: on the wire", "bytes a row", sizes)


def replay(bench: Bench) -> None:
    for what, options in REPLAYS.items():
        _report(bench, what, [replay_once(bench, bench.capture, *options) for _ in range(bench.runs)])
