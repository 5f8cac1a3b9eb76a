import subprocess

import pytest
from prometheus_client.openmetrics.parser import text_string_to_metric_families

from tests.support.captures import capture
from tests.support.processes import require_tool
from tests.support.prometheus import prometheus
from tests.support.replays import EPOCH_NS, date, replayed, request_spans, write_lines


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
