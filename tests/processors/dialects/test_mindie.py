import pytest

from tests.support.engines import Mindie
from tests.support.logs import Run, has, ns


@pytest.fixture
def run():
    return Run()


@pytest.fixture
def server(run):
    return Mindie(run)


def test_the_first_batch_ends_the_queue_wait_as_there_is_no_dequeue(run, server):
    server.serve("r")
    request = run.one()
    has(request, framework="mindie", outcome="completed", arrival_ns=ns(0), e2e_ms=70, tpot_ms=20)
    has(request, ttft_ms=50, frontend_ms=3, queue_wait_ms=7, prefill_ms=40)
    has(request, prompt_tokens=8, output_tokens=2, preemptions=0, kv_transfer_ms=None)


def test_a_reply_that_is_detokenised_at_its_end_has_its_first_token_from_the_engine(run, server):
    server.start("r")
    server.complete("r", 2000, tokens=40)
    server.file("Request/decode", 2000.5, 2001, rid="r")
    has(run.one(), ttft_ms=50, e2e_ms=2000)


def test_a_recompute_that_restarts_iter_is_a_preemption_and_no_new_first_token(run, server):
    server.start("r")
    server.file("KVCache/Free", 400, rid="100", blocks=5, dp=0)
    server.admit("r", 500)
    server.complete("r", 600)
    has(run.one(), ttft_ms=50, queue_wait_ms=7, preemptions=1, preempted_ms=None, longest_pause_ms=550)
    assert run.value("llm_preemptions_total", dp_rank="0") == 1


def test_a_swap_is_a_preemption_whose_length_is_known(run, server):
    server.start("r")
    server.file("KVCache/SwapOut", 100, rid="r")
    server.file("KVCache/SwapIn", 400, rid="r")
    server.complete("r", 600)
    has(run.one(), queue_wait_ms=7, preemptions=1, preempted_ms=300)


def test_an_abort_in_the_queue_is_no_token(run, server):
    server.arrive("r")
    server.respond("r", 300, last=True)
    has(run.one(), outcome="aborted", ttft_ms=None, queue_wait_ms=None, e2e_ms=300, abandoned_wait_ms=297)


def test_an_abort_between_prompt_chunks_keeps_its_queue_wait(run, server):
    server.arrive("r")
    server.admit("r")
    server.step("r", 30, 0, tokens=8)
    server.respond("r", 60, last=True)
    has(run.one(), outcome="aborted", ttft_ms=None, queue_wait_ms=7, abandoned_wait_ms=None)


def test_an_abort_while_decoding_keeps_its_first_token(run, server):
    server.start("r")
    server.respond("r", 60, last=True)
    has(run.one(), outcome="aborted", ttft_ms=50, tpot_ms=None, output_tokens=None)
    assert run.value("llm_request_duration_seconds") == 0


def test_a_reply_of_one_token_has_a_ttft_and_no_tpot(run, server):
    server.arrive("r")
    server.admit("r")
    server.complete("r", 50, tokens=1)
    has(run.one(), outcome="completed", ttft_ms=50, e2e_ms=50, tpot_ms=None)


def test_a_capture_that_stops_after_the_hand_off_leaves_the_request_open(run, server):
    server.arrive("r")
    server.admit("r")
    server.file("Request/httpRes", 3.1, rid="r")
    has(run.one(), outcome="open", ttft_ms=None, e2e_ms=None, queue_wait_ms=7)


def test_a_batch_that_gives_the_request_no_tokens_does_not_start_it(run, server):
    server.arrive("r")
    server.step("r", 10, 0, tokens=0)
    has(run.one(), ttft_ms=None, queue_wait_ms=None)


@pytest.mark.parametrize(("host", "pid", "at"), [("a", 1, 60_000), ("b", 1, 60_000), ("a", 9, 1), ("a", 1, 71)])
def test_a_reused_id_is_another_request(run, server, host, pid, at):
    server.serve("endpoint_common_0")
    (server if (host, pid) == ("a", 1) else Mindie(run, host, pid)).serve("endpoint_common_0", at)
    assert [(request["host"], request["ttft_ms"]) for request in run.all()] == [("a", 50), (host, 50)]


def test_two_containers_with_one_host_name_and_pid_are_two_servers(run, server):
    server.serve("endpoint_common_0")
    Mindie(run).serve("endpoint_common_0", 1, ttft=60)
    assert [request["ttft_ms"] for request in run.all()] == [50, 60]


def test_an_id_that_arrives_again_leaves_the_earlier_request_open(run, server):
    server.arrive("endpoint_common_0")
    server.serve("endpoint_common_0", 60_000)
    assert [(request["outcome"], request["ttft_ms"]) for request in run.all()] == [("open", None), ("completed", 50)]


@pytest.mark.parametrize("status", ["running", "waiting"])
def test_a_health_probe_is_no_request(run, server, status):
    server.file("Schedule/Enqueue", 3, rid="endpoint_common_1", size=1, status=status)
    server.step("endpoint_common_1", 10, 0, tokens=1)
    server.respond("endpoint_common_1", 50, last=True)
    assert run.all() == []
    assert run.value("llm_queue_wait_seconds") == run.value("spanjoin_requests_unmeasured_total") == 0


def test_ids_are_text_and_never_merge(run, server):
    ids = ["t:1", "007", "7", "0_1", "a,b", "a", "{x}", "请求", "<b>&"]
    for number, rid in enumerate(ids):
        server.serve(rid, number, ttft=50 + number)
    assert [(r["request_id"], r["ttft_ms"]) for r in run.all()] == [(rid, 50 + n) for n, rid in enumerate(ids)]


@pytest.mark.parametrize("rid", [[7, "b"], "7,b", [{"rid": 7}, {"rid": "b"}], [{"rid": "7"}, "b"]])
def test_a_batch_may_name_its_requests_in_any_shape(run, server, rid):
    server.arrive("7")
    server.arrive("b", 1)
    server.file("Schedule/BatchSchedule", 10, 11, rid=rid, batchType=0)
    assert [request["queue_wait_ms"] for request in run.all()] == [7, 6]


def test_speculative_decoding_divides_by_tokens_not_by_steps(run, server):
    server.start("r")
    server.step("r", 51, 1)
    server.respond("r", 70)
    server.step("r", 71, 4)
    server.complete("r", 90, tokens=5)
    has(run.one(), output_tokens=5, tpot_ms=10)


def test_several_sequences_are_one_request_whose_tpot_is_that_of_one_sequence(run, server):
    server.start("r")
    server.step("r", 51, 1)
    server.respond("r", 70)
    server.step("r", 71, 2)
    server.complete("r", 90, tokens=9)
    has(run.one(), ttft_ms=50, output_tokens=9, tpot_ms=20)


def test_load_is_reported_by_data_parallel_rank(run, server):
    for rank in (0, 1):
        server.arrive(f"r{rank}")
        server.admit(f"r{rank}", dp=rank, tid=10 + rank)
        server.file("Schedule/Queue", 10.5, size=5 + rank, status="waiting", tid=10 + rank)
    run.until(1000)
    assert [run.value("llm_queue_depth", dp_rank=rank, queue="waiting") for rank in "01"] == [5, 6]
    assert [run.value("llm_batch_size", dp_rank=rank, type="prefill") for rank in "01"] == [1, 1]
    assert run.value("llm_kv_cache_usage_ratio", dp_rank="1") == 0.25
    for rank in (0, 1):
        server.complete(f"r{rank}", 1500, tokens=1)
    run.until(2000)
    assert run.value("llm_prompt_tokens_total", dp_rank="1") == 8
    assert run.value("llm_queue_depth") == 0


@pytest.mark.parametrize(("meta", "rank"), [({}, "0"), ({"dpRankId": "3"}, "3")])
def test_a_queue_has_one_series_whichever_thread_reports_it(run, meta, rank):
    server = Mindie(run, **meta)
    server.arrive("first")
    server.admit("first", tid=10)
    server.file("Schedule/Enqueue", 20, rid="second", size=9, status="waiting", tid=2)
    assert [(s.labels[2:], s.value) for s in run.until(1000).samples("llm_queue_depth")] == [
        ((rank, rank, "waiting"), 9)
    ]


def test_a_thread_that_takes_requests_speaks_for_no_rank_once_there_are_two(run, server):
    for rank, at in ((0, 0), (1, 100)):
        server.arrive(f"r{rank}", at)
        server.admit(f"r{rank}", at + 10, dp=rank, tid=10 + rank)
        server.file("Schedule/Enqueue", at + 20, rid=f"next{rank}", size=5 + rank, status="waiting", tid=2)
    assert [(s.labels[2:], s.value) for s in run.until(1000).samples("llm_queue_depth")] == [(("0", "0", "waiting"), 1)]


def test_one_thread_may_schedule_for_several_ranks_by_turns(run, server):
    for number, rank in enumerate((0, 1, 0, 1, 1)):
        server.arrive(f"r{number}", 100 * number)
        server.admit(f"r{number}", 100 * number + 10, dp=rank)
    run.until(1000)
    assert [run.value("llm_batch_size", dp_rank=rank, type="prefill") for rank in "01"] == [2, 3]


def test_steps_count_for_a_rank_as_soon_as_a_worker_has_named_it(run, server):
    server.arrive("r")
    server.step("r", 10, 0)
    run.until(1000)
    run.file("a", 2, ppid="1", dpRankId="3")
    server.step("r", 1010, 0)
    run.until(2000)
    assert [run.value("llm_batch_size", dp_rank=rank, type="prefill") for rank in ("", "3")] == [1, 1]


def test_an_arrival_that_is_written_after_the_queueing_is_still_the_arrival(run, server):
    server.file("Schedule/Enqueue", 3, rid="r", size=1, status="waiting")
    server.admit("r")
    server.complete("r", 50, tokens=1)
    server.file("Request/httpReq", 0, 60, rid="r")
    has(run.one(), outcome="completed", ttft_ms=50)


def test_a_pass_that_began_just_before_the_request_was_queued_ends_its_wait_at_once(run, server):
    server.arrive("r")
    server.admit("r", 2.9)
    server.complete("r", 50, tokens=1)
    has(run.one(), frontend_ms=3, queue_wait_ms=0, prefill_ms=47)


def test_a_token_after_a_hole_in_the_capture_is_not_taken_for_the_first(run, server):
    server.arrive("r")
    server.step("r", 5000, 200)
    server.respond("r", 5020)
    server.complete("r", 5040, tokens=202)
    has(run.one(), outcome="completed", ttft_ms=None, queue_wait_ms=None, tpot_ms=None, e2e_ms=5040)
    assert run.value("spanjoin_requests_unmeasured_total", reason="no_first_token") == 1


@pytest.mark.parametrize(("next_iter", "ttft_ms"), [(1, 5000), (None, 5000), (200, None)])
def test_a_token_after_a_silence_is_the_first_unless_the_next_step_says_otherwise(run, server, next_iter, ttft_ms):
    server.start("r", ttft=5000)
    if next_iter:
        server.step("r", 5001, next_iter)
    assert run.until(5400).value("llm_time_to_first_token_seconds") == bool(ttft_ms)
    has(run.one(), ttft_ms=ttft_ms, queue_wait_ms=7)


def test_the_only_output_of_a_long_reply_is_not_its_first(run, server):
    server.arrive("r")
    server.admit("r")
    server.complete("r", 5000, tokens=200)
    has(run.one(), outcome="completed", ttft_ms=None, e2e_ms=5000)


def test_an_abort_is_known_without_the_schedulers_rows(run, server):
    server.file("Request/httpReq", 0, 2, rid="r")
    server.respond("r", 300, last=True)
    has(run.one(), outcome="aborted", ttft_ms=None)


def test_an_empty_id_is_refused_and_counted(run, server):
    server.arrive("")
    assert (run.all(), run.value("spanjoin_spans_refused_total", reason="empty_id")) == ([], 3)


def linked(file, http_id, number, at=0, decodes=(50, 70)):
    file("Request/httpReq", at, at + 2, rid=http_id)
    file("BatchSchedule/Enqueue", at + 3, rid=number, size=1, status="waiting")
    file("Request/Link", at + 3.04, **{"from": http_id, "to": number})
    file("BatchSchedule/Dequeue", at + 10.5, rid=number, size=0, status="waiting")
    for iteration in range(2):
        file(
            "BatchSchedule/BatchSchedule",
            at + 10 + 42 * iteration,
            at + 11 + 42 * iteration,
            rid=[{"rid": number, "iter": iteration}],
        )
    for ms in decodes:
        file("Request/decode", at + ms - 1, at + ms, rid=http_id)
    file("Request/DecodeEnd", at + 70.1, rid=http_id, reply=2)


def test_linked_numbers_are_kept_apart_from_client_ids_and_from_other_processes(run):
    first, second = run.file("a", 1), run.file("a", 2)
    linked(first, "2", 0)
    linked(first, "1", 2, at=1)
    linked(first, "0", 1, at=2)
    linked(second, "x", 0, at=3)
    linked(first, "again", 0, at=100)
    requests = run.all()
    assert [request["request_id"] for request in requests] == ["2", "1", "0", "x", "again"]
    for request in requests:
        has(request, framework="mindie", outcome="completed", ttft_ms=50, queue_wait_ms=7.5, e2e_ms=70.1)


def test_a_linked_reply_that_is_detokenised_only_at_its_end_has_no_ttft(run):
    linked(run.file(), "r", 0, decodes=[70])
    has(run.one(), outcome="completed", ttft_ms=None, queue_wait_ms=7.5)


def test_a_first_token_that_is_read_after_later_steps_is_still_the_first(run, server):
    server.arrive("r")
    server.admit("r")
    for step in range(1, 9):
        server.step("r", 40 + 20 * step, step)
    run.until(1000)
    server.respond("r", 55)
    has(run.until(2000).finish()[0], ttft_ms=55)


def test_steps_that_are_missing_after_a_silence_are_no_pause(run, server):
    server.start("r")
    server.respond("r", 2000)
    server.step("r", 2001, 90)
    server.complete("r", 2020)
    has(run.one(), outcome="completed", longest_pause_ms=None, preemptions=None)
