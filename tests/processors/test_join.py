"""Time, sight, limits and metrics, whatever the framework."""

import itertools

import pytest
from msgspec.structs import replace

from spanjoin.processors import service
from spanjoin.processors.join import Join
from spanjoin.processors.metrics import catalog
from spanjoin.processors.model import rules
from spanjoin.processors.model.objectives import Objectives
from spanjoin.processors.model.spans import SECOND, BadRow, SourceState, Span
from tests.support.engines import Mindie, Vllm
from tests.support.logs import Run, has, ns

TTFT = "llm_time_to_first_token_seconds"


@pytest.fixture
def run():
    return Run()


@pytest.fixture
def server(run):
    return Mindie(run)


def judged(run, objective):
    return [run.value("llm_objective_requests_total", objective=objective, result=r) for r in ("good", "bad")]


def quantile(run, name, share):
    """As Prometheus's histogram_quantile."""
    ((_, _, histogram),) = run.samples(name)
    rank, below = share * sum(histogram.counts), 0
    for lower, upper, count in zip((0, *histogram.bounds), histogram.bounds, histogram.counts, strict=False):
        if below + count >= rank:
            return lower + (upper - lower) * (rank - below) / count
        below += count
    return float("inf")


def test_first_tokens_count_at_once_and_silent_requests_expire(run, server):
    for number in range(5):
        server.start(f"r{number}", ttft=100)
    run.until(200)
    assert (run.value(TTFT), run.value("llm_requests_in_flight", state="decoding")) == (5, 5)
    assert run.until(600_000).requests == []
    assert run.value("llm_output_silence_seconds") == pytest.approx(599.9)
    assert [request["outcome"] for request in run.until(601_000).requests] == ["expired"] * 5
    assert (run.value("llm_request_duration_seconds"), run.value("spanjoin_open_requests")) == (0, 0)
    assert judged(run, "goodput") == [0, 5]
    assert run.join.awaiting_time() == []


def test_a_long_request_does_not_expire_while_tokens_flow():
    run = Run(request_timeout_ns=60 * SECOND)
    server = Mindie(run)
    server.start("r", ttft=45_000)
    for at in range(50_000, 400_000, 10_000):
        server.respond("r", at)
    server.complete("r", 400_000, tokens=37)
    has(*run.until(401_000).requests, outcome="completed", ttft_ms=45_000, e2e_ms=400_000)
    assert quantile(run, TTFT, 0.99) <= 50
    assert quantile(run, "llm_request_duration_seconds", 0.99) <= 640


def test_rows_of_an_expired_request_start_no_other():
    run = Run(request_timeout_ns=5 * SECOND)
    server = Mindie(run)
    server.start("r")
    for at in range(20_000, 200_000, 1000):
        server.respond("r", at)
    assert [request["outcome"] for request in run.until(200_000).finish()] == ["expired"]


def test_short_queue_waits_read_as_short(run, server):
    for number in range(1000):
        server.arrive(str(number), 100 * number)
        server.admit(str(number), 100 * number + 8)
    run.all()
    assert run.value("llm_queue_wait_seconds") == 1000
    assert quantile(run, "llm_queue_wait_seconds", 0.99) <= 0.005


def test_default_buckets_are_fine_enough_and_include_those_of_other_exporters():
    bounds = catalog.LATENCY_BUCKETS
    ttft = (
        0.001,
        0.005,
        0.01,
        0.02,
        0.04,
        0.06,
        0.08,
        0.1,
        0.25,
        0.5,
        0.75,
        1,
        2.5,
        5,
        7.5,
        10,
        20,
        40,
        80,
        160,
        640,
        2560,
    )
    assert {*ttft, 0.025, 0.05, 0.075, 0.15, 0.2, 0.3, 0.4, 1800} <= set(bounds)
    assert all(1 < upper / lower <= 1.25001 for lower, upper in itertools.pairwise(bounds) if 0.01 <= upper <= 60)


def test_a_token_stamped_before_its_arrival_is_an_anomaly_and_no_sample(run, server):
    server.respond("r", 90)
    server.arrive("r", 100)
    server.complete("r", 200)
    has(run.one(), outcome="completed", ttft_ms=None)
    assert (run.value(TTFT), run.sum_ms(TTFT), run.value("spanjoin_clock_anomalies_total")) == (0, 0, 1)


def test_a_request_whose_arrival_was_not_captured_is_partial_and_counted_apart(run, server):
    server.step("tail", 0, 17)
    server.complete("tail", 20, tokens=18)
    server.serve("whole", 5)
    tail, whole = run.all()
    has(tail, outcome="partial", arrival_ns=None, ttft_ms=None, queue_wait_ms=None, e2e_ms=None, prompt_tokens=None)
    has(whole, outcome="completed", ttft_ms=50)
    assert run.value("llm_requests_started_total") == run.value("spanjoin_requests_measured_total") == 1
    assert run.value("spanjoin_requests_unmeasured_total", reason="partial") == 1


def test_rows_are_joined_in_order_of_time_not_of_writing(run, server):
    server.serve("r")
    server.file.lines.reverse()
    run.add([server.file.chunk(0, 4, ns(-1))])
    run.add([server.file.chunk(4, len(server.file.lines), ns(100))])
    has(*run.requests, ttft_ms=50, queue_wait_ms=7, e2e_ms=70)


def test_known_series_exist_before_the_first_request(run, server):
    run.until(1000)
    assert judged(run, "ttft") == judged(run, "tpot") == judged(run, "goodput") == [0, 0]
    assert run.value("llm_requests_finished_total", outcome="expired") == run.value(TTFT) == 0


def test_objectives_are_inclusive_and_set_for_each_service():
    run = Run(objectives=Objectives(ttft_ms=1), service_objectives={"s": Objectives(ttft_ms=50, tpot_ms=20)})
    server = Mindie(run)
    server.serve("good")
    server.serve("slow start", ttft=50.001)
    server.serve("slow tokens", gap=20.001)
    run.all()
    assert (judged(run, "ttft"), judged(run, "tpot"), judged(run, "goodput")) == ([2, 1], [2, 1], [1, 2])


def test_a_request_breaches_when_it_passes_its_objective_and_only_once(run, server):
    server.serve("r", ttft=9000)
    assert judged(run.until(2000), "ttft") == [0, 0]
    assert judged(run.until(2001), "ttft") == judged(run, "goodput") == [0, 1]
    assert run.value("llm_oldest_waiting_seconds") == 2.001
    assert judged(run.until(10_000), "ttft") == judged(run, "goodput") == [0, 1]
    assert run.value("llm_oldest_waiting_seconds") == 0


def test_a_host_that_is_behind_neither_breaches_nor_delays_another(run, server):
    other = Mindie(run, "b")
    server.serve("r", 900, ttft=500)
    other.serve("r", 5000)
    run.until(1000).until(100_000, other.file)
    assert [request["host"] for request in run.requests] == ["b"]
    assert run.value("llm_requests_in_flight", state="unseen") == run.value("spanjoin_sources", state="silent") == 1
    assert run.value("llm_oldest_waiting_seconds") == 0
    has(run.until(101_000).requests[1], outcome="completed", ttft_ms=500)
    assert judged(run, "ttft") == [2, 0]


def test_the_requests_of_a_host_that_never_comes_back_count_against_coverage(run, server):
    server.arrive("r")
    run.until(1000).until(700_000, Mindie(run, "b").file)
    has(*run.requests, outcome="open")
    assert (judged(run, "goodput"), run.value("spanjoin_requests_unmeasured_total", reason="lost_sight")) == ([0, 0], 1)


def test_a_gap_in_the_whole_log_is_not_silence(run, server):
    other = Mindie(run, "b")
    server.serve("r", 900, ttft=500)
    run.until(1000)
    run.now_ms = 5_000_000
    run.read(run.now_ms, other.file)
    run.read(run.now_ms, server.file)
    has(*run.requests, outcome="completed", ttft_ms=500)


def test_a_silent_process_holds_its_host_back_only_for_the_source_timeout(run, server):
    run.file("a", 2)
    server.serve("r", 2000)
    assert run.until(1000).until(30_000, server.file).requests == []
    assert len(run.until(32_000, server.file).requests) == 1


@pytest.mark.parametrize("state", [SourceState.CLOSED, SourceState.STUCK])
@pytest.mark.parametrize("has_neighbour", [True, False])
def test_a_request_that_is_caught_in_a_gap_is_carried_across_and_is_not_slow(run, server, state, has_neighbour):
    neighbours = [run.file("a", 2)] if has_neighbour else []
    server.arrive("caught")
    server.respond("caught", 4000)
    server.complete("caught", 4020)
    server.serve("after", 4100)
    run.until(100).read(100, server.file, state=state)
    if neighbours:
        run.until(3500, *neighbours)
    run.now_ms = 3500
    caught, after = run.until(10_000).finish()
    has(caught, outcome="completed", ttft_ms=None, e2e_ms=4020, longest_pause_ms=None, preemptions=None)
    has(after, outcome="completed", ttft_ms=50)
    assert judged(run, "ttft") == [1, 0]


@pytest.mark.parametrize("has_neighbour", [True, False])
def test_a_request_that_is_caught_in_a_rotation_is_reported_once_and_not_as_slow(run, server, has_neighbour):
    neighbours = [run.file("a", 2)] if has_neighbour else []
    server.arrive("caught")
    run.until(100).read(100, server.file, state=SourceState.CLOSED)
    rotated = Mindie(run)
    rotated.respond("caught", 1500)
    rotated.complete("caught", 1520)
    has(*run.until(10_000, rotated.file, *neighbours).finish(), outcome="completed", ttft_ms=None, e2e_ms=1520)


def test_the_requests_of_a_writer_that_stays_stuck_are_given_up(run, server):
    server.arrive("r")
    run.until(100)
    for _ in range(310):
        run.now_ms += 2000
        run.read(100, state=SourceState.STUCK)
    has(*run.requests, outcome="open")


def test_a_stuck_front_end_does_not_turn_completions_into_aborts(run):
    server = Vllm(run)
    rid = server.schedule("r")
    server.output(51, rid)
    server.free(rid, 500)
    run.until(100).read(100, server.front, state=SourceState.STUCK)
    has(*run.until(100_000, server.core).requests, outcome="open", ttft_ms=51)


def test_rows_that_were_skipped_are_counted_and_hide_the_first_token(run, server):
    server.start("r")
    server.respond("r", 70)
    count = len(server.file.lines)
    run.add([server.file.chunk(0, 3, ns(4))])
    run.add([server.file.chunk(count - 1, count, ns(100))])
    has(*run.finish(), outcome="open", ttft_ms=None)
    assert run.value("spanjoin_spans_total", fate="skipped") == count - 4


def test_a_late_row_fills_an_open_request_and_creates_none(run, server):
    server.file("Request/httpReq", 0, 2, rid="r")
    server.admit("r")
    server.respond("r", 50)
    server.serve("newer", 90_000)
    run.until(100_000)
    server.file("Schedule/Enqueue", 3, rid="r", status="waiting")
    server.file("Request/httpReq", 5, rid="stray")
    assert [(r["request_id"], r["queue_wait_ms"]) for r in run.until(101_000).finish()] == [("newer", 7), ("r", 7)]
    assert run.value("spanjoin_spans_total", fate="late") == 2


def tick(run, count):
    for _ in range(count):
        run.now_ms += 500
        run.add()


def test_plain_spans_may_come_in_any_order_and_are_settled_by_ticks(run, server):
    server.serve("r")
    for span in reversed(server.file.spans()):
        run.now_ms += 10
        run.add(spans=[span])
    assert run.join.awaiting_time() == ["s"]
    tick(run, 3)
    has(*run.requests, outcome="completed", ttft_ms=50, queue_wait_ms=7)
    assert run.join.awaiting_time() == []


def test_only_a_later_span_shows_that_a_plain_producers_request_is_overdue(run, server):
    server.arrive("r")
    run.add(spans=server.file.spans())
    tick(run, 20)
    assert judged(run, "ttft") == [0, 0]
    run.add(spans=[Span("anything", ns(700_000), ns(700_000), host="a", pid=1)])
    tick(run, 3)
    has(*run.requests, outcome="expired")
    assert judged(run, "ttft") == [0, 1]


@pytest.mark.parametrize("pid", [1, 2])
def test_one_span_stamped_years_ahead_expires_nothing(run, server, pid):
    server.start("r")
    run.add(spans=server.file.spans())
    run.add(spans=[Span("sendResponse", ns(10**11), ns(10**11), host="a", pid=pid, attrs={"rid": "r"})])
    tick(run, 10)
    server.file.lines.clear()
    server.complete("r", 5000)
    run.add(spans=server.file.spans())
    tick(run, 3)
    has(*run.finish(), outcome="completed", ttft_ms=50, e2e_ms=5000)
    assert [refusal.reason for refusal in run.refusals] == ["far_future"]


def test_a_bad_row_is_counted_with_its_position_and_spoils_no_other(run, server):
    server.serve("r")
    server.file("Engine/sendResponse", 60, rid=1.5)
    server.file("Request/httpReq", 60, rid="x" * (rules.MAX_ID_LENGTH + 1))
    count = len(server.file.lines)
    run.add([replace(server.file.chunk(0, count + 1, ns(100)), bad_rows=[BadRow(count + 1, "bad_json")])])
    has(*run.requests, ttft_ms=50)
    assert [(refusal.reason, refusal.position.split()[-1]) for refusal in run.refusals] == [
        ("bad_json", str(count + 1)),
        ("bad_attribute", str(count - 1)),
        ("id_too_long", str(ns(60))),
    ]
    assert run.value("spanjoin_spans_refused_total") == 3
    assert run.value("spanjoin_spans_total") == count + 1


def test_requests_past_the_limit_are_refused_and_counted_once():
    run = Run(max_open_requests=3)
    server = Mindie(run)
    for number in range(5):
        server.start(str(number), number)
    run.until(1000)
    assert (run.value("spanjoin_open_requests"), run.value("spanjoin_requests_unmeasured_total", reason="limit")) == (
        3,
        2,
    )


def test_the_limit_is_on_requests_open_at_once_not_on_those_in_a_record():
    run = Run(max_open_requests=3)
    server = Mindie(run)
    for number in range(50):
        server.serve(str(number), 100 * number)
    assert len(run.all()) == 50


def test_hosts_past_the_limit_share_one_series_and_vanished_ones_make_room():
    run = Run(max_hosts=2, host_expiry_ns=60 * SECOND)
    a, b, c, d = (Mindie(run, host) for host in "abcd")
    for server in (a, b, c, d):
        server.serve("r")

    def started():
        return {sample.labels[1]: sample.value for sample in run.samples("llm_requests_started_total")}

    assert [request["host"] for request in run.until(1000).requests] == list("abcd")
    assert started() == {"a": 1, "b": 1, catalog.OVERFLOW: 2}
    run.until(70_000, b.file).until(71_000, b.file, Mindie(run, "e").file)
    assert started() == {"b": 1, "e": 0}
    run.until(72_000, a.file)
    assert started()["a"] == 1


def test_the_oldest_closed_source_makes_room_for_a_new_one(run, monkeypatch):
    monkeypatch.setattr(service, "MAX_SOURCES", 2)
    first, second, third, fourth = (run.file(pid=pid) for pid in range(4))
    run.read(0, first, state=SourceState.CLOSED)
    run.read(0, second, third, fourth)
    assert run.value("spanjoin_sources", state="live") == 2
    assert run.value("spanjoin_records_refused_total", reason="too_many_sources") == 1


def test_buckets_carry_the_latest_request_as_an_exemplar(run, server):
    server.serve("first")
    server.serve("second", 100)
    run.all()
    for name, value_ms in ((TTFT, 50), ("llm_queue_wait_seconds", 7)):
        (exemplar,) = run.samples(name)[0].value.exemplars.values()
        assert (exemplar.request_id, exemplar.value) == ("second", value_ms * 10**6)


def test_changed_buckets_reset_only_their_histogram(run, server):
    server.serve("r")
    run.all()
    run.join = Join(replace(run.rules, buckets={TTFT: (0.1, 1.0)}), run.join.state)
    assert run.samples(TTFT)[0].value.counts == [0, 0, 0]
    assert run.value("llm_queue_wait_seconds") == run.value("llm_requests_started_total") == 1


@pytest.mark.parametrize("is_sent_again", [False, True])
def test_an_older_file_that_is_sent_again_does_not_shorten_how_long_an_open_request_was_watched(is_sent_again):
    run = Run()
    older, newer = Mindie(run, pid=1), Mindie(run, pid=2)
    older.serve("done")
    newer.arrive("waiting", 20_000)
    newer.file("Schedule/Queue", 20_500, size=1, status="waiting")
    run.read(21_000, state=SourceState.CLOSED)
    for state in (SourceState.LIVE, SourceState.CLOSED) * is_sent_again:
        run.add([older.file.chunk(0, len(older.file.lines), ns(1000), state)])
    has(run.finish()[-1], request_id="waiting", outcome="open", no_token_ms=500)
