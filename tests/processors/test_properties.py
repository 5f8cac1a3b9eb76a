"""What must hold however the log is delivered. Each case is a capture, delivered in a seeded random way."""

import functools
import itertools
import json
import random

import pytest

from processors.metrics import Distribution
from processors.spans import MAX_TIME_NS, MILLISECOND, SECOND, SourceState
from streams.profiler.follow import read_to_end
from tests.support.captures import NAMES, assert_matches_truth, capture
from tests.support.logs import EPOCH_NS, File, Line, Run

MAX_LAG_NS = 3 * SECOND


@functools.cache
def files_of(name):
    found = {}
    for chunk in itertools.chain.from_iterable(read_to_end(capture(name) / "prof", keep_all=False)):
        rows = found.setdefault((chunk.source.host, chunk.source.key), (chunk.source, {}))[1]
        for group in chunk.groups:
            columns = zip(
                group.rowids, group.starts_ns, group.ends_ns, group.tids, json.loads(group.attrs), strict=True
            )
            rows |= {rowid: Line(group.name, group.domain, *rest) for rowid, *rest in columns}
    return [File(source, lines=[rows[rowid] for rowid in sorted(rows)]) for source, rows in found.values() if rows]


def deliver(files, seed, repeat=0.0, restart=0.0):
    """Each record has a random stretch of one file, which is never far ahead of the others."""
    rng, run = random.Random(seed), Run()
    # No unread row ends before floors[file][rows read].
    ends = {file: [*(line.end_ns for line in file.lines), max(f.lines[-1].end_ns for f in files) + 1] for file in files}
    floors = {file: list(itertools.accumulate(reversed(ends[file]), min))[::-1] for file in files}

    def chunk(file, after, last):
        return file.chunk(after, last, floors[file][last] - 1, SourceState.BEHIND)

    run.add([chunk(file, 0, 0) for file in files])
    while unread := [file for file in files if run.sent[file] < len(file.lines)]:
        slowest_ns = min(floors[file][run.sent[file]] for file in unread)
        file = rng.choice([file for file in unread if floors[file][run.sent[file]] <= slowest_ns + MAX_LAG_NS])
        after = run.sent[file]
        last = run.sent[file] = min(len(file.lines), after + rng.choice((1, 3, 20, 150)))
        run.now_ms = (slowest_ns - EPOCH_NS) // MILLISECOND
        heartbeats = [chunk(other, run.sent[other], run.sent[other]) for other in files if other is not file]
        if rng.random() < repeat:
            start = rng.randint(max(0, after - 300), after)
            run.add([chunk(file, start, rng.randint(start, last))])
        run.add([chunk(file, after, last), *heartbeats])
        if rng.random() < restart:
            run.restart()
    run.finish()
    return run


def results(run):
    """The requests, and every counter and histogram about the traffic."""
    totals = {
        (metric.name, labels): value
        for metric, labels, value in run.join.samples()
        if metric.kind != "gauge" and metric.name.startswith(("llm_", "spanjoin_requests", "spanjoin_clock"))
    }
    return sorted(run.requests, key=lambda request: (request["first_seen_ns"], request["host"])), totals


@functools.cache
def undisturbed(name):
    run = Run()
    run.add([file.chunk(0, len(file.lines), MAX_TIME_NS, SourceState.CLOSED) for file in files_of(name)])
    return results(run)


@pytest.mark.parametrize("name", NAMES)
def test_every_request_of_a_capture_is_right_and_its_phases_add_up(name):
    requests, _ = undisturbed(name)
    assert_matches_truth(requests, capture(name) / "truth.csv")
    for request in (request for request in requests if request["ttft_ms"] is not None):
        phases = request["frontend_ms"] + request["queue_wait_ms"] + request["prefill_ms"]
        assert phases == pytest.approx(request["ttft_ms"], abs=1e-9)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("seed", "faults"), [(1, {}), (2, {"repeat": 0.3}), (3, {"restart": 0.3})])
def test_interleaving_cuts_repeats_and_restarts_change_nothing(name, seed, faults):
    """`Run` also checks after every record that started = finished + in flight."""
    assert results(deliver(files_of(name), seed, **faults)) == undisturbed(name)


@pytest.mark.parametrize("name", NAMES)
def test_the_same_rows_as_plain_spans_give_the_same_requests(name):
    run = Run()
    spans = sorted((span for file in files_of(name) for span in file.spans()), key=lambda span: span.end_ns)
    for start in range(0, len(spans), 100):
        run.now_ms += 5
        run.add(spans=random.Random(start).sample(spans[start : start + 100], len(spans[start : start + 100])))
    run.finish()
    assert results(run)[0] == undisturbed(name)[0]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("seed", range(3))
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


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("share", [0.3, 0.6])
def test_a_capture_that_begins_mid_request_has_no_wrong_figure(name, share):
    whole = {(r["host"], r["request_id"], r["arrival_ns"]): r for r in undisturbed(name)[0]}
    arrivals = sorted(arrival_ns for _, _, arrival_ns in whole)
    start_ns = arrivals[int(share * len(arrivals))] + 20 * MILLISECOND
    files = [File(f.source, lines=[line for line in f.lines if line.end_ns > start_ns]) for f in files_of(name)]
    requests = deliver([file for file in files if file.lines], 0).requests
    later = [request for request in requests if request["outcome"] != "partial" and request["arrival_ns"] > start_ns]
    assert len(later) == sum(arrival_ns > start_ns for arrival_ns in arrivals) < len(requests)
    assert all(request == whole[request["host"], request["request_id"], request["arrival_ns"]] for request in later)
