import json

import pytest
from msgspec.structs import replace

from spanjoin.processors.dialects.condense import fold_responses, last_readings
from spanjoin.processors.model.spans import SECOND
from tests.support.engines import Mindie
from tests.support.logs import Run, has, ns


@pytest.fixture(params=[{"separators": (",", ":")}, {}, {"indent": 1}], ids=["compact", "spaced", "indented"])
def group_of(request):
    def spelt(file):
        (group,) = file.chunk(0, len(file.lines), 0).groups
        return replace(group, attrs=json.dumps(json.loads(group.attrs), **request.param).encode())

    return spelt


def test_each_queue_of_each_thread_keeps_its_first_and_last_reading(group_of):
    file = Run().file()
    rows = [(1, "running"), (1, "waiting"), (2, "waiting"), (1, "running"), *[(1, "waiting")] * 5]
    for at, (tid, queue) in enumerate(rows):
        file("Schedule/Queue", at, tid=tid, queue=queue, size=at)
    assert last_readings(group_of(file)).rowids == [1, 2, 3, 4, 9]


@pytest.mark.parametrize(
    ("times", "rows"),
    [
        ((0, 10, 40, 45), [(0, 0, 0), (45, 2, 30)]),
        ((0, 10), [(0, 0, 0), (10, 0, 0)]),
        ((0, 20, 10), [(0, 0, 0), (20, 0, 0), (10, 0, 0)]),
        ((0, 10, 1001), [(0, 0, 0), (10, 0, 0), (1001, 0, 0)]),
    ],
)
def test_only_a_short_run_in_order_is_folded(group_of, times, rows):
    server = Mindie(Run())
    for at in times:
        server.respond("r", at)
    found = fold_responses(group_of(server.file), 1, SECOND)
    assert [(row.end_ns, row.folded, row.folded_pause_ns) for row in found] == [
        (ns(a), n, p * 10**6) for a, n, p in rows
    ]


@pytest.mark.parametrize(("rid", "more"), [("a},{b", {}), ("r", {"parts": [{"a": 1}, {"b": 2}]})])
def test_what_looks_like_the_end_of_a_row_is_not_taken_for_one(group_of, rid, more):
    file = Run().file()
    for at in (0, 10, 30):
        file("Engine/sendResponse", at, rid=rid, endFlag=0, **more)
    assert [(row.attrs.rid, row.folded) for row in fold_responses(group_of(file), 1, SECOND)] == [(rid, 0), (rid, 1)]


@pytest.mark.parametrize(
    ("parts", "rows"), [((1, 1, 2, 3), [(0, 0), (30, 2)]), ((1, 2, 1, 2), [(0, 0), (10, 0), (20, 0), (30, 0)])]
)
def test_rows_of_one_request_that_differ_in_another_attribute_make_at_most_one_fold(group_of, parts, rows):
    file = Run().file()
    for at, part in zip((0, 10, 20, 30), parts, strict=True):
        file("Engine/sendResponse", at, rid="r", endFlag=0, part=part)
    found = fold_responses(group_of(file), 1, SECOND)
    assert sorted((row.end_ns, row.folded) for row in found) == [(ns(at), folded) for at, folded in rows]


@pytest.mark.parametrize(
    "damage",
    [
        {"attrs": b'[{"rid":"r","endFlag":0,"a":[{},{}]}]'},
        {"attrs": b'[{"rid":"r","endFlag":0}{"rid":"r","endFlag":0},{"rid":"r","endFlag":1}]'},
        {"attrs": b'[{"rid":"r","endFlag":0},7]'},
        {"ends_ns": [0, ns(1)]},
        {"ends_ns": [ns(0), 2**63]},
    ],
)
def test_a_group_with_a_bad_row_is_not_folded(group_of, damage):
    server = Mindie(Run())
    for at in (0, 1):
        server.respond("r", at)
    assert fold_responses(replace(group_of(server.file), **damage), 1, SECOND) is None


def test_an_id_that_is_used_again_within_a_record_is_folded_apart():
    run = Run()
    server = Mindie(run)
    server.serve("warm")
    for at in (2000, 3000):
        server.start("r", at)
        for ms in (60, 90, 100):
            server.respond("r", at + ms)
        server.complete("r", at + 110, tokens=5)
    requests = run.until(1000).all()
    assert len(requests) == 3
    for request in requests[1:]:
        has(request, ttft_ms=50, longest_pause_ms=30, tpot_ms=15)


@pytest.mark.parametrize(("newest_ms", "held"), [(2009, 2), (2008, 2), (1000, 10)], ids=["shipped", "roughly", "paced"])
def test_readings_are_condensed_unless_they_are_sent_ahead_of_their_time(newest_ms, held):
    server = Mindie(run := Run())
    server.serve("r", 0)
    run.read(1000)
    for at in range(2000, 2010):
        server.file("Schedule/Queue", at, status="waiting", size=at)
    chunk = server.file.chunk(run.sent[server.file], len(server.file.lines), ns(1000))
    run.add([replace(chunk, newest_ns=ns(newest_ms))])
    assert len(run.join.services["s"].hosts["a"].timeline.held) == held
