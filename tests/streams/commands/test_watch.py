import csv
import shutil
import signal

import pytest

from tests.support.captures import capture
from tests.support.processes import free_address, run, scrape, spawn, wait_until_ready
from tests.support.waiting import wait_for


def test_it_waits_for_files_then_serves_their_true_figures_and_ends_on_sigterm(tmp_path):
    source, address = capture("mindie-basic"), free_address()
    with (source / "truth.csv").open() as file:
        truths = list(csv.DictReader(file))
    (tmp_path / "prof").mkdir()
    with spawn("watch", tmp_path / "prof", env={"SPANJOIN_LISTEN": address, "SPANJOIN_SERVICE": "chat"}) as watch:
        wait_until_ready(address, watch)
        assert "waiting for profiler files" in watch.output
        assert "SERVICE_PROF_CONFIG_PATH" in watch.output
        shutil.copytree(source / "prof", tmp_path / "staged")
        (tmp_path / "staged").rename(tmp_path / "prof" / "new")
        wait_for(lambda: scrape(address).total("llm_requests_finished_total") == len(truths), "every request")
        metrics = scrape(address)
        watch.send_signal(signal.SIGTERM)
        assert watch.wait(60) == 0
    for name, column in (("llm_time_to_first_token_seconds", "ttft_ms"), ("llm_queue_wait_seconds", "queue_wait_ms")):
        assert metrics.total(f"{name}_count", service="chat", host="node-a") == len(truths)
        assert metrics.total(f"{name}_sum") == pytest.approx(sum(float(truth[column]) for truth in truths) / 1000)


def test_a_missing_directory_gets_one_line(tmp_path):
    result = run("watch", tmp_path / "absent", check=False)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert str(tmp_path / "absent") in line
