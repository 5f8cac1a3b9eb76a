"""The commands that run to an end: `ship --once` and `replay`."""

import json
import shutil
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

from benchmarks.bench import Bench, Cost
from benchmarks.captures import Capture, answer_of, check
from benchmarks.results import RATE
from benchmarks.topics import Topic
from streams.demo.pipeline import spanjoin_command
from streams.errors import UserError

Contestant = Callable[[Capture], Cost]


def ship_once(bench: Bench, capture: Capture, *options: str, checked: bool = True) -> tuple[Cost, int]:
    """The cost, and the bytes sent. To be `checked`, the records are replayed from the topic."""
    with bench.cluster() as cluster, closing(Topic(cluster, cluster.spans_topic)) as spans:
        cost = bench.run(bench.ship_command(cluster, capture.prof, "--once", *options))
        if checked:
            replay_once(bench, capture, "--format", "jsonl", source=f"kafka://{cluster.address}/{spans.name}")
        return cost, sum(map(len, spans.values()))


def replay_once(bench: Bench, capture: Capture, *options: str, source: str | None = None) -> Cost:
    out = bench.new_path()
    cost = bench.run(spanjoin_command("replay", source or capture.prof, "--out", out, *options))
    with (out / "requests.jsonl").open("rb") as lines:
        check(f"replay of {source or capture.prof}", map(answer_of, map(json.loads, lines)), capture.answers)
    if not options:
        _check_request_report(out / "request.csv", capture)
    shutil.rmtree(out)
    return cost


def _check_request_report(report: Path, capture: Capture) -> None:
    if len(report.read_bytes().splitlines()) != 1 + len(capture.answers):
        raise UserError("replay's request.csv does not have one line for each request")


def start_up_s(bench: Bench, contestant: Contestant) -> float:
    """The least that a command costs on next to no input. Taking the least never flatters what is left."""
    return min(contestant(bench.tiny_capture).cpu_s for _ in range(min(bench.runs, 3)))


def _report(bench: Bench, what: str, costs: list[Cost], fixed_s: float) -> None:
    bench.results.add(what, RATE, (bench.capture.rows / (cost.cpu_s - fixed_s) for cost in costs))
    bench.results.add(f"{what}: start-up, left out above", "CPU-seconds", [fixed_s])
    bench.results.add(f"{what}: peak memory", "MB", (cost.peak_mb for cost in costs))


def ship_start_up_s(bench: Bench) -> float:
    return start_up_s(bench, lambda capture: ship_once(bench, capture, checked=False)[0])


def ship(bench: Bench) -> None:
    fixed_s = ship_start_up_s(bench)
    for what, options in (("`ship`", ()), ("`ship --keep metrics`", ("--keep", "metrics"))):
        runs = [ship_once(bench, bench.capture, *options) for _ in range(bench.runs)]
        _report(bench, what, [cost for cost, _ in runs], fixed_s)
        bench.results.add(f"{what}: on the wire", "bytes a row", (sent / bench.capture.rows for _, sent in runs))


def replay(bench: Bench) -> None:
    for what, options in (("`replay --format jsonl`", ("--format", "jsonl")), ("`replay`, every report", ())):
        contestant = partial(_replay_with, bench, options)
        _report(bench, what, [contestant(bench.capture) for _ in range(bench.runs)], start_up_s(bench, contestant))


def _replay_with(bench: Bench, options: tuple[str, ...], capture: Capture) -> Cost:
    return replay_once(bench, capture, *options)
