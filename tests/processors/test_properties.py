"""What must hold however the log is delivered. Each case is a capture, delivered in a seeded random way."""

import os
import random

import pytest

from spanjoin.processors.analysis.log.history import History
from spanjoin.processors.dialects.mindie import Mindie
from spanjoin.processors.metrics.catalog import Distribution
from spanjoin.processors.model.spans import MILLISECOND
from tests.support.captures import BASICS, NAMES, assert_matches_truth, capture
from tests.support.deliveries import deliver, deliver_live, files_of, results, undisturbed
from tests.support.logs import File, Run


@pytest.mark.parametrize("name", NAMES)
def test_every_request_of_a_capture_is_right_and_its_phases_add_up(name):
    requests, _ = undisturbed(name)
    assert_matches_truth(requests, capture(name) / "truth.csv")
    for request in requests:
        phases = [request["frontend_ms"], request["queue_wait_ms"], request["prefill_ms"]]
        assert None in phases or sum(phases) == pytest.approx(request["ttft_ms"], abs=1e-9)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("seed", "faults"), [(1, {}), (2, {"repeat": 0.3}), (3, {"restart": 1})])
def test_interleaving_cuts_repeats_and_restarts_change_nothing(name, seed, faults):
    """`Run` also checks after every record that started = finished + in flight."""
    assert results(deliver(files_of(name), seed, **faults)) == undisturbed(name)


@pytest.mark.parametrize("name", [name for name in NAMES if name not in ("sglang", "vllm-gap")])
def test_a_writer_that_lags_behind_the_watermark_changes_no_ttft_or_outcome(name):
    def main_figures(requests):
        return [
            [request[field] for field in ("request_id", "outcome", "ttft_ms", "output_tokens")] for request in requests
        ]

    for seed in range(int(os.environ.get("SPANJOIN_TEST_LAGS", "1"))):
        assert main_figures(results(deliver_live(files_of(name), seed, 1000))[0]) == main_figures(undisturbed(name)[0])


@pytest.mark.parametrize("name", NAMES)
def test_an_observer_changes_nothing_at_any_scrape(name):
    plain, observed = (deliver(files_of(name), 4, observer=observer) for observer in (None, [History(), History()]))
    assert (plain.requests, plain.scrapes) == (observed.requests, observed.scrapes)


@pytest.mark.parametrize("name", [name for name in NAMES if name != "vllm-gap"])  # plain spans cannot mark a gap
def test_the_same_rows_as_plain_spans_give_the_same_requests(name):
    run = Run()
    spans = sorted((span for file in files_of(name) for span in file.spans()), key=lambda span: span.end_ns)
    for start in range(0, len(spans), 100):
        run.now_ms += 5
        run.add(spans=random.Random(start).sample(spans[start : start + 100], len(spans[start : start + 100])))
    run.finish()
    assert results(run)[0] == undisturbed(name)[0]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("seed", range(2))
def test_no_loss_of_rows_gives_a_crash_or_a_negative_duration(name, seed):
    rng = random.Random(seed)
    loss = {line.name: rng.choice((0, 0, 0.05, 0.5, 1)) for file in files_of(name) for line in file.lines}
    files = [
        File(f.source, lines=[line for line in f.lines if rng.random() >= loss[line.name]]) for f in files_of(name)
    ]
    run = deliver([file for file in files if file.lines], seed, restart=0.05)
    durations = [value for request in run.requests for field, value in request.items() if field.endswith("_ms")]
    sums = [sample.value.total for sample in run.join.samples() if isinstance(sample.value, Distribution)]
    assert min(filter(None, durations + sums), default=0) >= 0
    assert run.value("spanjoin_open_requests") == 0


@pytest.mark.parametrize("name", ["mindie-basic", "mindie-pd"])
@pytest.mark.parametrize("loss", [0, 0.05])
def test_the_short_way_of_a_decode_step_changes_nothing_at_any_scrape(name, loss, monkeypatch):
    rng, short_way, taken = random.Random(1), Mindie._only_decodes, []
    files = [File(f.source, lines=[line for line in f.lines if rng.random() >= loss]) for f in files_of(name)]
    monkeypatch.setattr(Mindie, "_only_decodes", lambda *given: taken.append(short_way(*given)) or taken[-1])
    short = deliver(files, 5)
    monkeypatch.setattr(Mindie, "_only_decodes", lambda *_: False)
    long = deliver(files, 5)
    assert any(taken)
    assert (short.requests, short.scrapes) == (long.requests, long.scrapes)


@pytest.mark.parametrize("name", BASICS)
@pytest.mark.parametrize("share", [0.3, 0.6])
def test_a_capture_that_begins_mid_request_has_no_wrong_figure(name, share):
    whole = {(r["host"], r["request_id"], r["arrival_ns"]): r for r in undisturbed(name)[0]}
    arrivals = sorted(arrival_ns for _, _, arrival_ns in whole)
    start_ns = arrivals[int(share * len(arrivals))] + 20 * MILLISECOND
    files = [File(f.source, lines=[line for line in f.lines if line.end_ns > start_ns]) for f in files_of(name)]
    requests = deliver([file for file in files if file.lines], 0).requests
    later = [request for request in requests if request["outcome"] != "partial" and request["arrival_ns"] > start_ns]
    assert len(later) == sum(arrival_ns > start_ns for arrival_ns in arrivals) < len(requests)
    for request in later:
        # Servers that state no rank are numbered in the order in which they are first seen.
        expected = whole[request["host"], request["request_id"], request["arrival_ns"]]
        assert request | {"replica": ""} == expected | {"replica": ""}
