import subprocess

import pytest
from prometheus_client.openmetrics.parser import text_string_to_metric_families

from spanjoin.processors.dialects.detect import DIALECTS
from spanjoin.processors.model import rows
from spanjoin.processors.model.spans import Record
from spanjoin.processors.ordering.pacing import Pacer
from tests.support.captures import capture
from tests.support.deliveries import files_of
from tests.support.logs import Run
from tests.support.processes import require_tool
from tests.support.prometheus import prometheus
from tests.support.replays import EPOCH_NS, date, replayed, request_spans, write_lines

KV = "llm_kv_cache_usage_ratio"


def test_prometheus_loads_the_backfill_and_finds_the_incident_in_its_minute(tmp_path):
    ttfts_ms = {second: 4500 if 130 <= second < 160 else 45 for second in range(300)}
    spans = [s for at, ms in ttfts_ms.items() for s in request_spans(f"r{at}", at * 1000, ms, [ms + 20])]
    replayed(write_lines(tmp_path / "spans.jsonl", spans), tmp_path, formats="openmetrics")
    load = ["tsdb", "create-blocks-from", "openmetrics", tmp_path / "metrics.om", tmp_path / "data"]
    subprocess.run([require_tool("promtool"), *load], check=True, capture_output=True)
    p99 = "histogram_quantile(0.99, sum by (le) (increase(llm_time_to_first_token_seconds_bucket[1m])))"
    with prometheus(data=tmp_path / "data", flags=["--storage.tsdb.retention.time=100y"]) as server:
        minutes = [server.query(p99, time=date(end_s))[0][1] for end_s in (60, 120, 180, 240, 300)]
        total = server.query("sum(llm_requests_finished_total)", time=date(330))
    # A percentile reads as the upper end of its bucket, less the 1% or 2% of the bucket's requests that lie above.
    assert minutes == pytest.approx([0.05, 0.05, 5, 0.05, 0.05], rel=0.01)
    assert total == [({}, 300)]


@pytest.mark.parametrize("name", ["mindie-hard", "vllm-steady"])
def test_each_point_counts_what_had_happened_by_then_however_records_are_cut(name, tmp_path):
    requests = replayed(capture(name) / "prof", tmp_path, "--step", "5s", formats="openmetrics")
    lines = [line for line in (tmp_path / "metrics.om").read_text().splitlines() if "llm_requests_started" in line]
    (family,) = text_string_to_metric_families("\n".join([*lines, "# EOF"]))  # it is strict about the order
    points = family.samples
    assert len(points) > 8
    for point in points:
        arrivals_ns = [r["arrival_ns"] for r in requests if r["host"] == point.labels["host"]]
        at_ns = point.timestamp.sec * 10**9
        assert sum(ns <= at_ns - 10**7 for ns in arrivals_ns) <= point.value <= sum(ns <= at_ns for ns in arrivals_ns)
    assert (points[0].value, points[-1].value) == (0, len(arrivals_ns))


def last_kv_reading(at_ns):
    lines = (line for file in files_of("vllm-steady") for line in file.lines if "UsagePercent=" in line.attrs)
    return max((line.end_ns, line.attrs["UsagePercent="]) for line in lines if line.end_ns <= at_ns)[1]


def test_a_gauge_has_the_last_reading_before_each_point(tmp_path):
    replayed(capture("vllm-steady") / "prof", tmp_path, "--step", "5s", formats="openmetrics")
    points = [line.split()[1:] for line in (tmp_path / "metrics.om").read_text().splitlines() if line.startswith(KV)]
    assert len(points) > 20
    assert [float(value) for value, _ in points] == [last_kv_reading(int(at_s) * 10**9) for _, at_s in points]


@pytest.mark.parametrize("name", ["mindie-hard", "mindie-pd", "vllm-dp2"])
def test_no_point_differs_from_that_of_a_join_which_plays_every_row(name, tmp_path, monkeypatch):
    def points():
        replayed(capture(name) / "prof", tmp_path, "--step", "1s", formats="openmetrics")
        return [line for line in (tmp_path / "metrics.om").read_text().splitlines() if "_bucket" not in line]

    condensed = points()
    for dialect in DIALECTS:
        monkeypatch.setattr(dialect, "parse", lambda own, group: rows.parse(group, own.process.number))
    assert condensed == points()


def test_a_step_that_another_sources_record_brings_sees_the_reading_of_its_time():
    (engine,) = [file for file in files_of("vllm-steady") if any(own.name == "KVCacheStatus" for own in file.lines)]
    run = Run()
    first_ns, last_ns, idle = engine.lines[0].end_ns, engine.lines[-1].end_ns, run.file(engine.source.host)
    records = [
        [engine.chunk(0, 100, first_ns), idle.chunk(0, 0, first_ns)],
        [engine.chunk(100, 100, engine.lines[100].end_ns - 1), idle.chunk(0, 0, engine.lines[100].end_ns - 1)],
        [engine.chunk(100, len(engine.lines), last_ns)],
        [idle.chunk(0, 0, last_ns)],
    ]
    pacer, seen = Pacer(5 * 10**9), {}
    for at_ns, _, piece in (piece for chunks in records for piece in pacer.pieces(Record("s", 0, chunks))):
        run.add(piece.chunks)
        seen[at_ns] = run.samples(KV)
    steps_ns = [at_ns for at_ns in seen if at_ns % 10**9 == 0 and at_ns > engine.lines[100].end_ns]
    assert len(steps_ns) > 15
    assert [seen[at_ns][0].value for at_ns in steps_ns] == list(map(last_kv_reading, steps_ns))


def test_a_range_limits_the_points_and_an_idle_day_adds_few(tmp_path):
    spans = [span for at_s in (0, 1, 86_400, 86_401) for span in request_spans(f"r{at_s}", at_s * 1000)]
    source = write_lines(tmp_path / "spans.jsonl", spans)

    def times_s(*arguments):
        replayed(source, tmp_path, "--step", "1m", *arguments, formats="openmetrics")
        lines = (tmp_path / "metrics.om").read_text().splitlines()
        return [int(line.split()[-1]) - EPOCH_NS // 10**9 for line in lines if line.startswith("llm_requests_started")]

    assert times_s("--until", date(120)) == [0, 60, 120, 180]
    assert times_s()[-3:] == [900, 960, 86_460]
    assert len(times_s()) < 25
