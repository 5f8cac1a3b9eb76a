import pytest

from tests.support.engines import Sglang
from tests.support.logs import Run, has


@pytest.fixture
def run():
    return Run()


@pytest.fixture
def server(run):
    return Sglang(run)


@pytest.mark.parametrize("rank_hosts", [("a",), ("a", "a", "a"), ("a", "b")])
def test_events_that_each_rank_repeats_count_once(run, rank_hosts):
    Sglang(run, rank_hosts).serve("r")
    request = run.one()
    has(request, framework="sglang", outcome="completed", ttft_ms=50.5, queue_wait_ms=7.5, e2e_ms=70.4, tpot_ms=20)
    has(request, preemptions=0, prompt_tokens=8, output_tokens=2)
    assert run.value("llm_batch_size", host="a") == 2


def test_the_first_chunk_ends_the_wait_and_the_last_yields_the_token(run, server):
    server.arrive("r")
    for at in (10, 50, 90):
        server.step("prefill", at, at + 35, "r")
    server.complete("r", 130, 150)
    has(run.one(), queue_wait_ms=7.5, ttft_ms=125)


def test_a_shared_detokenize_proves_the_first_token_of_each(run, server):
    server.arrive("a")
    server.arrive("b")
    server.step("prefill", 10, 50.5, "a", "b")
    server.back("Request/detokenize", 50.8, 51, rid=["a", "b"])
    assert [request["ttft_ms"] for request in run.all()] == [50.5, 50.5]


def test_a_late_detokenize_is_not_the_first_token(run, server):
    server.serve("r")
    server.back("Request/detokenize", 71, 72, rid=["r"])
    has(run.one(), ttft_ms=50.5)


def test_a_chunk_that_nothing_proves_to_be_the_last_is_no_token(run, server):
    server.arrive("r")
    server.step("prefill", 10, 50.5, "r")
    has(run.one(), outcome="open", ttft_ms=None)


def test_overlapped_steps_do_not_take_an_earlier_chunk_for_the_last(run, server):
    server.arrive("r")
    server.step("prefill", 10, 60, "r")
    server.step("prefill", 50, 100, "r")
    server.complete("r", 90, 120)
    has(run.one(), ttft_ms=100, tpot_ms=20)


def test_a_retraction_is_a_preemption(run, server):
    server.arrive("r")
    server.step("prefill", 10, 50, "r")
    server.step("decode", 51, 70, "r")
    server.enqueue("r", 100)
    server.step("prefill", 399.5, 450, "r")
    server.complete("r", 451, 470, tokens=4)
    has(run.one(), queue_wait_ms=7.5, ttft_ms=50, preemptions=1, preempted_ms=300)


def test_a_request_that_leaves_the_batch_without_an_event_has_ended(run, server):
    for rid in ("one token", "aborted", "stays"):
        server.arrive(rid)
    server.step("prefill", 10, 50, "one token", "aborted", "stays")
    server.back("Request/detokenize", 50.2, 50.4, rid=["one token"])
    server.step("decode", 51, 70, "aborted", "stays")
    server.step("decode", 71, 90, "stays")
    outcomes = {request["request_id"]: request["outcome"] for request in run.until(5000).requests}
    assert outcomes == {"one token": "completed", "aborted": "aborted"}


def test_a_request_that_ended_in_a_hole_in_the_capture_is_not_taken_for_aborted(run, server):
    server.arrive("r")
    server.step("prefill", 10, 50, "r")
    server.step("decode", 51, 70, "r")
    server.serve("later", 3000)
    assert [request["outcome"] for request in run.all()] == ["open", "completed"]


def test_a_scheduler_that_once_repeated_another_is_heard_again(run, server):
    server.serve("both")
    del server.ranks[0]
    server.arrive("own", 1990)
    server.step("prefill", 2010, 2050, "own")
    server.complete("own", 2051, 2070)
    has(run.until(2000).all()[1], outcome="completed", ttft_ms=60.04)


def test_a_reply_of_one_token_that_is_not_streamed_ends_with_its_response(run, server):
    server.arrive("r")
    server.step("prefill", 10, 50, "r")
    server.front("Request/httpRes", 52, rid="r", stream=False)
    has(*run.until(3000).requests, outcome="completed", ttft_ms=50, e2e_ms=50)


def test_each_member_of_a_batched_call_is_a_request(run, server):
    for at, rid in enumerate("ab"):
        server.front("Request/httpReq", at / 10, rid="['a', 'b']", bootstrap_room=None)
        server.enqueue(rid, 3)
    assert [(r["request_id"], r["frontend_ms"]) for r in run.all()] == [("a", 3), ("b", 3)]


def test_a_health_probe_is_no_request(run, server):
    server.serve("HEALTH_CHECK_1768442400.5")
    assert run.all() == []


def test_a_parent_whose_children_get_fresh_ids_is_unmeasured_not_slow(run, server):
    server.front("Request/httpReq", 0, rid="parent", bootstrap_room=None)
    server.front("Request/send_to_scheduler.dispatch", 1, 2, rid="child")
    has(*run.until(10_000).requests, request_id="parent", outcome="open")
    assert run.value("llm_objective_requests_total", result="bad") == 0


def test_load(run, server):
    server.arrive("r")
    server.scheduler("HitCache/HitCache", 10.1, rid="r", **{"hitRate=": "0.5"})
    server.step("prefill", 10, 50, "r")
    for at, free in ((5, 1000), (10.7, 700)):
        server.scheduler("KVCache/allocate", at, **{"FreeBlocks=": free, "fullEvictableSize=": 200 * (at > 5)})
    run.until(1000)
    assert run.value("llm_kv_cache_usage_ratio") == pytest.approx(0.1)
    assert (run.value("llm_prefix_cache_hit_ratio"), run.sum_ms("llm_prefix_cache_hit_ratio")) == (1, 500)
