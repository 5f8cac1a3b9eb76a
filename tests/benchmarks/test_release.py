"""The comparison with a release."""

import shutil
import subprocess

import pytest

from benchmarks.bench import Bench
from benchmarks.captures import Capture
from benchmarks.release.outputs import OPTIONS, differences
from tests.support.captures import capture
from tests.support.processes import run

STARTED = 'llm_requests_started_total{host="node-a",service="default"}'


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    run("replay", capture("mindie-basic") / "prof", "--out", out := tmp_path_factory.mktemp("old"), *OPTIONS)
    return out


@pytest.mark.parametrize(
    ("name", "before", "after", "expected"),
    [
        ("requests.jsonl", '"outcome"', '"new":1,"outcome"', []),
        ("metrics.om", "llm_requests_started_total{", 'llm_requests_started_total{new="1",', []),
        ("requests.jsonl", '"outcome"', '"renamed"', ["1 in requests.jsonl"]),
        ("trace.json", '"httpReq"', '"other"', ["1 in trace.json"]),
        ("batch.csv", ",", ";", ["batch.csv"]),
        ("metrics.om", f"{STARTED} 0.0", f"{STARTED} 1.0", ["on the way, llm_requests_started_total"]),
        ("metrics.om", f"{STARTED} 100.0", f"{STARTED} 99.0", ["at the end, llm_requests_started_total"]),
    ],
)
def test_an_addition_is_no_difference_and_a_change_is_one(old, tmp_path, name, before, after, expected):
    path = shutil.copytree(old, tmp_path / "new") / name
    head, found, tail = path.read_bytes().rpartition(before.encode())
    assert found
    path.write_bytes(head + after.encode() + tail)
    assert list(differences(old, path.parent)) == expected


def test_a_bench_runs_the_release_that_it_is_given(tmp_path):
    (tmp_path / "streams.py").write_text("print('the release')")
    bench = Bench("", tmp_path, Capture(capture("mindie-basic")), runs=1, window_s=0, release=tmp_path)
    assert subprocess.check_output(bench.command("--version"), text=True) == "the release\n"
