"""The benchmark's inputs: profiler files, with the answers that every contestant must give."""

import csv
import shutil
import sqlite3
import tarfile
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from spanjoin.processors.model.spans import MILLISECOND, SECOND
from spanjoin.streams.common.errors import UserError
from spanjoin.streams.simulator.scenario import Scenario
from spanjoin.streams.simulator.server import write_capture
from spanjoin.streams.simulator.truth import write_truths

ROOT = Path(__file__).parents[1]


def captures_of_the_tests() -> Iterator[tuple[str, Path]]:
    """The name and folder of each. A folder lasts until the next is taken."""
    for path in sorted((ROOT / "tests" / "data" / "captures").glob("*.tar.xz")):
        with tempfile.TemporaryDirectory() as folder, tarfile.open(path) as archive:
            archive.extractall(folder, filter="data")
            yield path.name.removesuffix(".tar.xz"), Path(folder)


class Answer(NamedTuple):
    request_id: str
    ttft_ns: int
    queue_wait_ns: int


def answer_of(request: Mapping[str, Any]) -> Answer:
    """From a line of truth.csv or of requests.jsonl. A figure that is missing becomes one that is wrong."""
    figures_ms = (request["ttft_ms"], request["queue_wait_ms"])
    return Answer(request["request_id"], *(-1 if ms in (None, "") else round(float(ms) * 1e6) for ms in figures_ms))


def check(contestant: str, given: Iterable[Answer], expected: Iterable[Answer]) -> None:
    """Every answer must come as often as it is expected, right to the nanosecond."""
    found, wanted = Counter(given), Counter(expected)
    if found != wanted:
        missing, wrong = wanted - found, found - wanted
        raise UserError(
            f"{contestant} lacks {missing.total()} answers, such as {next(iter(missing), None)}, and gave "
            f"{wrong.total()} wrong ones, such as {next(iter(wrong), None)}"
        )


class Capture:
    """A folder with `prof/` and `truth.csv`, in which every request completes."""

    def __init__(self, folder: Path) -> None:
        self.prof, self._truth_csv = folder / "prof", folder / "truth.csv"
        self.files = sorted(self.prof.rglob("ms_service_*.db"))
        if not self.files or not self._truth_csv.is_file():
            raise UserError(f"{folder} is no capture; it needs profiler files under prof/, and truth.csv")
        with self._truth_csv.open(encoding="utf-8-sig", newline="") as file:
            self.truths = list(csv.DictReader(file))
        if any(truth["outcome"] != "completed" for truth in self.truths):
            raise UserError(f"the peers' join knows no aborts, so every request in {self._truth_csv} must complete")
        self.answers = list(map(answer_of, self.truths))
        self.output_tokens = sum(int(truth["output_tokens"]) for truth in self.truths)

    @classmethod
    def simulated(cls, folder: Path, **scenario: Any) -> "Capture":
        """Streaming replies with no aborts."""
        truths = write_capture(folder / "prof", Scenario(streaming_share=1, impatient_share=0, **scenario))
        write_truths(folder / "truth.csv", truths)
        return cls(folder)

    def select(self, query: str) -> Iterator[Any]:
        for file in self.files:
            with closing(sqlite3.connect(f"{file.resolve().as_uri()}?immutable=1", uri=True)) as connection:
                yield from connection.execute(query)

    @cached_property
    def rows(self) -> int:
        return sum(count for (count,) in self.select("SELECT count(*) FROM slice"))

    @cached_property
    def period_ns(self) -> int:
        """How much later a copy must begin, to follow this capture without overlap."""
        firsts, lasts = zip(*self.select("SELECT min(end_time), max(end_time) FROM slice"), strict=True)
        return int(max(lasts) - min(firsts)) + 2 * SECOND

    def first_tokens_ns(self) -> list[int]:
        """When each request had its first token, in the order of `answers`."""
        return [int(truth["arrival_ns"]) + round(float(truth["ttft_ms"]) * MILLISECOND) for truth in self.truths]

    def repeated(self, folder: Path, times: int) -> "Capture":
        """The same processes serving the same traffic again and again, under new request ids of the same length."""
        (folder / "prof").mkdir(parents=True)
        copies = [(copy * self.period_ns, "endpoint_common_", f"endpoint_{copy:06}_") for copy in range(1, times)]
        for file in self.files:
            with closing(sqlite3.connect(shutil.copyfile(file, folder / "prof" / file.name))) as connection, connection:
                (last,) = connection.execute("SELECT max(id) FROM slice").fetchone()
                connection.executemany(
                    "INSERT INTO slice SELECT NULL, timestamp + ?1, duration, name, depth, track_id, cat, "
                    f"replace(args, ?2, ?3), cname, end_time + ?1, flag_id, pid, tid FROM slice WHERE id <= {last}",
                    copies,
                )
        later = [
            {**own, "request_id": own["request_id"].replace(old, new), "arrival_ns": int(own["arrival_ns"]) + shift_ns}
            for shift_ns, old, new in copies
            for own in self.truths
        ]
        self._write_truths(folder, self.truths + later)
        return Capture(folder)

    def on_hosts(self, folder: Path, hosts: int) -> "Capture":
        """One host after another serving the same traffic, under the same ids."""
        for number in range(hosts):
            (own := folder / "prof" / f"pod-{number}").mkdir(parents=True)
            for file in self.files:
                with closing(sqlite3.connect(shutil.copyfile(file, own / file.name))) as connection:
                    shift_ns = number * self.period_ns
                    connection.executescript(
                        f"PRAGMA synchronous = OFF; UPDATE Meta SET value = '{own.name}' WHERE name = 'hostname'; "
                        f"UPDATE slice SET timestamp = timestamp + {shift_ns}, end_time = end_time + {shift_ns}"
                    )
        self._write_truths(folder, self.truths * hosts)
        return Capture(folder)

    def _write_truths(self, folder: Path, truths: list[dict[str, Any]]) -> None:
        with (folder / "truth.csv").open("w", encoding="utf-8", newline="") as out:
            writer = csv.DictWriter(out, list(self.truths[0]))
            writer.writeheader()
            writer.writerows(truths)
