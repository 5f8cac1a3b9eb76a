"""What the benchmark's parts share: the broker, the input, the sizes, and ways to run a contestant."""

import json
import os
import secrets
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from benchmarks import usage, yardstick
from benchmarks.captures import ROOT, Capture
from benchmarks.results import Results
from benchmarks.topics import Topic
from benchmarks.usage import Cost
from spanjoin.streams.common.address import Address
from spanjoin.streams.common.errors import UserError
from spanjoin.streams.demo.pipeline import clean_environment, fetch, spanjoin_command
from spanjoin.streams.demo.tether import Tethered, free_ports
from spanjoin.streams.kafka.connect import Cluster, connect
from spanjoin.streams.kafka.topics import ensure_topics

WARM_UP_RUNS = 4
_PATIENCE_S = 300


class Worker(NamedTuple):
    process: Tethered
    listen: Address

    def scrape(self) -> str:
        return fetch(self.listen, "/metrics") or ""


def wait_until(condition: Callable[[], object], what: str, processes: Sequence[Tethered]) -> None:
    deadline = time.monotonic() + _PATIENCE_S
    while not condition():
        if time.monotonic() > deadline or any(process.poll() is not None for process in processes):
            raise UserError(f"gave up waiting for {what}\n" + "\n".join(each.output[-2000:] for each in processes))
        time.sleep(0.02)


def digest(processes: Sequence[Tethered], feed: Callable[[], object], output: Topic, answers: int) -> list[Cost]:
    """What it costs each running process to work off a backlog, until `output` has grown by `answers` records.

    The processes are frozen while `feed` makes the backlog, so that a fast one is not charged for waiting on it.
    """
    target = output.size() + answers
    for process in processes:
        process.send_signal(signal.SIGSTOP)
    try:
        feed()
        before_s, began = [usage.cpu_s(process.pid) for process in processes], time.monotonic()
    finally:
        for process in processes:
            process.send_signal(signal.SIGCONT)
    wait_until(lambda: output.size() >= target, f"{answers} more records in {output.name}", processes)
    wall_s = time.monotonic() - began
    return [
        Cost(usage.cpu_s(process.pid) - cpu_s, wall_s, usage.peak_mb(process.pid), cpu_s)
        for process, cpu_s in zip(processes, before_s, strict=True)
    ]


@dataclass
class Bench:
    broker: str
    scratch: Path
    capture: Capture
    runs: int
    window_s: float
    results: Results = field(default_factory=Results)
    release: Path | None = None
    """The source of a release, to be run in place of today's."""

    def command(self, *arguments: object) -> list[object]:
        return self._python("streams", *arguments) if self.release else [*spanjoin_command(*arguments)]

    def _python(self, module: str, *arguments: object) -> list[object]:
        folders = os.pathsep.join(str(folder) for folder in (self.release, ROOT) if folder)
        return ["env", f"PYTHONPATH={folders}", sys.executable, "-P", "-m", module, *arguments]

    def new_path(self) -> Path:
        return self.scratch / secrets.token_hex(6)

    @cached_property
    def tiny_capture(self) -> Capture:
        """What a command warms up on."""
        return Capture.simulated(self.new_path(), requests=2)

    @contextmanager
    def cluster(self, partitions: int = 1) -> Iterator[Cluster]:
        """New topics, which are deleted afterwards with all others that have their prefix."""
        cluster = Cluster(self.broker, prefix=f"benchmark-{secrets.token_hex(6)}", partitions=partitions)
        ensure_topics(cluster, for_worker=True)
        try:
            yield cluster
        finally:
            with connect(cluster) as admin:
                admin.delete_topics([name for name in admin.list_topics() if name.startswith(cluster.prefix)])

    @contextmanager
    def running(self, command: Sequence[object]) -> Iterator[Tethered]:
        process = Tethered(list(map(str, command)), self.new_path(), clean_environment())
        try:
            yield process
        finally:
            process.stop(grace_s=0)

    def run(self, command: Sequence[object]) -> None:
        with self.running(command) as process:
            if process.wait():
                raise UserError(f"{' '.join(map(str, command))} failed\n{process.output[-2000:]}")

    def measure(self, warm_up: Sequence[object], arguments: Sequence[object]) -> Cost:
        """The cost of `spanjoin ARGUMENTS`, in a process that has run `spanjoin WARM_UP` before."""
        with (
            self._warmed_up(warm_up, arguments) as (process, report),
            yardstick.beside(process.pid, self.capture.files) as bursts,
        ):
            began, _, cost = report()
        return cost._replace(yardstick=yardstick.rate(bursts, began, began + cost.wall_s))

    def ask(self, arguments: Sequence[object]) -> tuple[str, Cost]:
        """What `spanjoin ARGUMENTS` prints, and its cost."""
        with self._warmed_up(["--version"], arguments) as (_, report):
            return report()[1:]

    @contextmanager
    def _warmed_up(
        self, warm_up: Sequence[object], arguments: Sequence[object]
    ) -> Iterator[tuple[Tethered, Callable[[], tuple[float, str, Cost]]]]:
        """The process, and a function that waits for when its second command began, its output and its cost."""

        def report() -> tuple[float, str, Cost]:
            if process.wait():
                raise UserError(f"spanjoin {' '.join(map(str, arguments))} failed\n{process.output[-2000:]}")
            began, printed, *figures = json.loads(cost_file.read_text())
            return began, printed, Cost(*figures)

        cost_file, both = self.new_path(), (json.dumps(list(map(str, each))) for each in (warm_up, arguments))
        with self.running(self._python("benchmarks.warmed_up", cost_file, *both)) as process:
            yield process, report

    def digest(self, process: Tethered, feed: Callable[[], object], output: Topic, answers: int) -> Cost:
        """`digest` for one process, with the yardstick beside it. That takes from its wall time."""
        with yardstick.beside(process.pid, self.capture.files) as bursts:
            (cost,), ended = digest([process], feed, output, answers), time.monotonic()
        return cost._replace(yardstick=yardstick.rate(bursts, ended - cost.wall_s, ended))

    def ship_arguments(self, cluster: Cluster, prof_dir: Path, *options: object) -> list[object]:
        return ["ship", prof_dir, *self._options(cluster), *options]

    @contextmanager
    def worker(self, cluster: Cluster) -> Iterator[Worker]:
        """A worker with the default settings, once it is ready."""
        listen = Address("127.0.0.1", *free_ports(1))
        with self.running(self.command("worker", *self._options(cluster), "--listen", listen)) as process:
            wait_until(lambda: fetch(listen, "/readyz"), "the worker to be ready", [process])
            yield Worker(process, listen)

    def _options(self, cluster: Cluster) -> list[object]:
        return ["--broker", cluster.address, "--topic-prefix", cluster.prefix, "--state-dir", self.new_path()]
