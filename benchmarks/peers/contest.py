"""Running the peers on the benchmark's capture."""

import importlib.util
import json
import shutil
import sys
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

from benchmarks.bench import WARM_UP_RUNS, Bench
from benchmarks.captures import Answer, Capture, check
from benchmarks.topics import Topic
from spanjoin.streams.common.errors import UserError
from spanjoin.streams.demo.local_kafka import KAFKA_VERSION

KAFKA_STREAMS = "Kafka Streams, logged store"
_JAVA_WARM_UP_RUNS = 14  # after four, its compiler still has a third to gain
_FAUST_SHARE = 1 / 40  # of the requests: the whole capture would take it minutes a run
_SPANS = """
SELECT end_time, json_object(
    'name', name, 'start_ns', timestamp, 'end_ns', end_time, 'domain', cat,
    'host', (SELECT value FROM Meta WHERE name = 'hostname'), 'pid', pid, 'tid', tid, 'attrs', json(args)
) FROM slice
"""


def require_extra() -> None:
    if not (importlib.util.find_spec("bytewax") and importlib.util.find_spec("confluent_kafka")):
        raise UserError("the peers need the `bench` extra; run: pip install -e '.[bench]'")


def peer_input(capture: Capture, share: float) -> tuple[list[bytes], list[Answer]]:
    """The spans up to the first token of that share of the requests, so that the last span brings the last answer."""
    by_first_token = sorted(zip(capture.first_tokens_ns(), capture.answers, strict=True))
    taken = by_first_token[: max(1, round(share * len(by_first_token)))]
    spans = sorted(capture.select(f"{_SPANS} WHERE end_time <= {taken[-1][0]}"))
    return [span.encode() for _, span in spans], [answer for _, answer in taken]


def _append(topic: Topic, key: str, values: list[bytes]) -> None:
    from confluent_kafka import Producer  # kafka-python would take longer to write these than the peers to read them

    producer = Producer({"bootstrap.servers": topic.cluster.address, "queue.buffering.max.messages": 0})
    for value in values:
        producer.produce(topic.name, value, key)
    producer.flush()


def _contest(
    bench: Bench, what: str, command: Sequence[object], share: float = 1, warm_ups: int = WARM_UP_RUNS
) -> None:
    values, answers = peer_input(bench.capture, share)
    rounds, state_dir = warm_ups + bench.runs, bench.new_path()
    state_dir.mkdir()
    with (
        bench.cluster() as cluster,
        closing(Topic(cluster, cluster.spans_topic)) as source,
        closing(Topic(cluster, cluster.requests_topic)) as sink,
        bench.running([*command, cluster.address, source.name, sink.name, state_dir]) as process,
    ):
        feeds = [partial(_append, source, f"run-{run}", values) for run in range(rounds)]
        costs = [bench.digest(process, feed, sink, len(answers)) for feed in feeds][warm_ups:]
        check(what, (Answer(*json.loads(value)) for value in sink.values()), answers * rounds)
    bench.results.add_rates(what, len(values), costs)
    bench.results.add(f"{what}: peak memory", "MB", [costs[-1].peak_mb])


def faust(bench: Bench) -> None:
    _contest(bench, "Plain Faust, table", [sys.executable, "-m", "benchmarks.peers.faust_join"], _FAUST_SHARE)


def bytewax(bench: Bench) -> None:
    _contest(bench, "Bytewax, recovery on", [sys.executable, "-m", "benchmarks.peers.bytewax_join"])


def kafka_streams(bench: Bench) -> None:
    project = shutil.copytree(Path(__file__).with_name("kafka_streams"), bench.new_path())
    goals = ["compile", "dependency:copy-dependencies"]
    bench.run(["mvn", "-q", "-B", "-f", project / "pom.xml", f"-Dkafka.version={KAFKA_VERSION}", *goals])
    # Of the collectors, the serial one takes the least CPU time, which is what is measured.
    java = ["java", "-XX:+UseSerialGC", "-XX:-UsePerfData", "-Xmx512m", "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn"]
    command = [*java, "-cp", f"{project}/target/classes:{project}/target/dependency/*", "Join"]
    _contest(bench, KAFKA_STREAMS, command, warm_ups=_JAVA_WARM_UP_RUNS)
