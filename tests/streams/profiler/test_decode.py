import json
import os
import random
import sqlite3
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spanjoin.processors.model.passes import PERIOD_NS
from spanjoin.processors.model.vocabulary import needed_names
from spanjoin.streams.common.errors import FormatError
from spanjoin.streams.formats import envelope
from spanjoin.streams.profiler import attributes
from spanjoin.streams.profiler.follow import Follower, read_to_end
from tests.support.captures import BASICS, capture, unpacked
from tests.support.profiler import T0, Writer, read_all, row, rows_of, series


def outcomes(path):
    """By rowid: the name, domain and attributes, or the reason for refusal."""
    chunks = read_all(path)
    found = {
        rowid: (name, domain, {key: value for key, value in attrs.items() if key not in ("name", "domain")})
        for _, rowid, name, domain, _, _, attrs in rows_of(chunks)
    }
    return found | {bad.rowid: bad.reason for chunk in chunks for bad in chunk.bad_rows}


def real_file(pid):
    (path,) = unpacked("encodings").rglob(f"ms_service_vm-{pid}.db")
    return path


def test_rows_of_the_real_python_writer():
    found = outcomes(real_file(8476))
    batch = [{"rid": "req-1", "iter": 0}, {"rid": 7, "iter": 3}]
    assert [found.pop(rowid) for rowid in range(1, 8)] == [
        ("httpReq", "Request", {"rid": "req-1", "type": 0}),
        ("ev_int", "Request", {"rid": 7, "recvTokenSize=": 12, "type": 0}),
        ("Link", "Request", {"type": 3, "from": "req-1", "to": 7}),
        ("ev_list", "Schedule", {"rid": [1, 2], "WAITING+": -1, "scope#dp": 0, "type": 0}),
        ("outer", "Schedule", {"type": 2, "rid": batch, "nested": {"a": [1, None, True]}}),
        ("ev_odd", "", {"rid": "a,b", "txt": 'q"x^y\\ 中\n', "f": None, "scope#": "req", "type": 0}),
        ("Launch", "KVCache", {"free=": 3, "type": 0}),
    ]
    with closing(sqlite3.connect(f"{real_file(8476).as_uri()}?immutable=1", uri=True)) as connection:
        plain = connection.execute("SELECT id, name, cat, args FROM slice WHERE id > 7").fetchall()
    assert found == {rowid: (name, domain, json.loads(args)) for rowid, name, domain, args in plain}


@pytest.mark.parametrize(("pid", "event"), [(9482, 3), (9506, 0)], ids=["slice", "caret"])
def test_rows_of_the_real_cpp_writer(pid, event):
    batch = [{"rid": rid, "iter": 0, "num_scheduled_tokens=": 5} for rid in ("r1", "r2")]
    assert outcomes(real_file(pid)) == {
        1: ("warm", "Request", {"rid": "warm", "type": event}),
        2: ("httpReq", "Request", {"rid": "r1", "recvTokenSize=": 12, "type": event}),
        3: ("Link", "Request", {"type": 3, "from": "r1", "to": 7}),
        4: ("BatchSchedule", "Schedule", {"type": 2, "rid": batch, "arr": [1, 2]}),
        5: ("ReqState", "Schedule", {"rid": 7, "WAITING+": -1, "scope#dp": 0, "b": 1, "d": 0.5, "k": 2, "type": event}),
        6: ("", "KVCache", {"free=": 3}),
        7: "bad_json",
        8: "bad_utf8",
        9: ("twice", "Request", {"type": 2}),
        10: ("twice", "Request", {"type": 2}),
        11: ("", "Request", {"rid": "nostart"}),
    }
    assert rows_of(read_all(real_file(pid)))[-1][4] == 0


def in_every_encoding(directory, attrs):
    writer = Writer(directory / "slice", [row(name="httpReq", args=json.dumps(attrs))])
    named = {"name": "httpReq", "domain": "Request"}
    messages = [
        json.dumps(named | attrs, separators=(",", ":"))[1:-1].replace('"', "^") + ",",
        json.dumps(attrs | named),
        json.dumps(named | {"msg": json.dumps(attrs)}),
    ]
    old = Writer(directory / "mstx")
    old.add_messages(messages)
    return [*outcomes(writer.path).values(), *outcomes(old.path).values()]


def test_the_four_encodings_give_the_same_row(tmp_path):
    attrs = {"rid": [{"rid": "a", "iter": 0}], "size=": 3}
    assert in_every_encoding(tmp_path, attrs) == [("httpReq", "Request", attrs)] * 4


def test_nan_becomes_null_in_every_encoding(tmp_path):
    attrs = {"a": float("nan"), "b": [float("-inf")], "c": "NaN"}
    assert in_every_encoding(tmp_path, attrs) == [("httpReq", "Request", {"a": None, "b": [None], "c": "NaN"})] * 4


@pytest.mark.parametrize("key", [*sorted(attributes.PRIVATE_KEYS), "tokens="])
def test_prompts_and_token_ids_are_removed_at_any_depth(tmp_path, key):
    attrs = {"rid": [{"rid": "a", key: [1, 2]}], key: "a secret", "num_prompt_tokens": 2}
    public = {"rid": [{"rid": "a"}], "num_prompt_tokens": 2}
    assert in_every_encoding(tmp_path, attrs) == [("httpReq", "Request", public)] * 4


def test_a_caret_in_json_stays_and_a_link_in_an_envelope_is_named(tmp_path):
    writer = Writer(tmp_path)
    writer.add_messages(['{"name": "e", "rid": "a^b"}', json.dumps({"msg": '{"from": "a", "to": 1}'}), '{"name": 5}'])
    assert outcomes(tmp_path) == {1: ("e", "", {"rid": "a^b"}), 2: ("Link", "", {"from": "a", "to": 1}), 3: "bad_name"}


@pytest.mark.parametrize(
    ("odd", "outcome"),
    [
        (row(args=None), {}),
        (row(args=""), {}),
        (row(tid="main"), {}),
        (row(start_ns=T0 + 5), {}),
        (row(args='{"t\\u006fkens":[1],"a":"line\nbreak"}'), {"a": "line\nbreak"}),
        (row(args='{"a":"' + "]" * 40 + '"}'), {"a": "]" * 40}),
        (row(args='{"a":"\x1e"}'), {"a": "\x1e"}),
        (row(args=json.dumps({"rid": "a", "textinput": "x" * 3_000_000})), {"rid": "a"}),
        (row(args='{"a":1},{"b":2}'), "bad_json"),
        (row(args="[1]"), "bad_json"),
        (row(args='{"a":1}\0'), "bad_json"),
        (row(args='{"a":"\\ud800"}'), "bad_utf8"),
        (row(name=b"\xff"), "bad_utf8"),
        (row(name="n" * 256), "bad_name"),
        (row(args='{"a":' + "[" * 32 + "]" * 32 + "}"), "too_deep"),
        (row(args='{"a":' + '["]",' * 5000 + "1" + "]" * 5000 + "}"), "too_deep"),
        (row(args=json.dumps({"a": "x" * 800_000})), "too_large"),
        (row(args=json.dumps({"a": "x" * 9_000_000})), "too_large"),
        (row(end_ns=None), "bad_time"),
        (row(end_ns=0), "bad_time"),
        (row(end_ns=1.5), "bad_time"),
        (row(end_ns="1,2"), "bad_time"),
        (row(start_ns=-1), "bad_time"),
    ],
    ids=lambda value: repr(value)[:70],
)
def test_an_odd_row_spoils_no_other(tmp_path, caplog, odd, outcome):
    writer = Writer(tmp_path, [*series(2), odd, *series(2)])
    plain = {rowid: ("event", "Request", {"n": n}) for rowid, n in {1: 0, 2: 1, 4: 0, 5: 1}.items()}
    refused = isinstance(outcome, str)
    assert outcomes(tmp_path) == plain | {3: outcome if refused else ("event", "Request", outcome)}
    assert (f"row 3 of {writer.path}: {outcome}" in caplog.text) == refused


def test_rows_that_are_valid_only_together_are_refused(tmp_path):
    Writer(tmp_path, [row(args='{"a":[{}'), row(args="{}]}"), row(args="{},{}")])
    assert outcomes(tmp_path) == dict.fromkeys((1, 2, 3), "bad_json")


def test_a_name_in_two_domains_makes_two_groups(tmp_path):
    Writer(tmp_path, [row(domain="A"), row(domain="B"), row(domain="A")])
    (chunk,) = read_all(tmp_path)
    assert [(group.domain, group.rowids) for group in chunk.groups] == [("A", [1, 3]), ("B", [2])]


def test_bad_rows_are_logged_at_a_limited_rate(tmp_path, caplog):
    Writer(tmp_path, [row(args="{")] * 1000)
    assert len(outcomes(tmp_path)) == 1000
    assert len(caplog.records) == 6
    assert "995 more" in caplog.text


_PIECES = ["{", "}", "[", "]", '"', ",", ":", '"a":', '"tokens":', "1", "NaN", "\\", "{}", '{"a":', "é", " "]


@settings(derandomize=True, max_examples=500, deadline=None, database=None)
@given(st.lists(st.sampled_from(_PIECES), max_size=6).map(lambda pieces: b'{"k":%b}' % "".join(pieces).encode()))
def test_the_fast_check_passes_only_what_cleaning_would_not_change(text):
    try:
        cleaned = [json.loads(attributes.clean(text))]
    except FormatError:
        cleaned = None
    assert attributes.joined_if_clean([text]) is None or cleaned == [json.loads(text)]


@pytest.mark.parametrize("odd", [b'{"prompt":"secret"}', b'{"rid":', b'{"rid":\n"r"}'])
def test_the_fast_check_finds_one_odd_row_among_many_that_repeat(odd):
    usual = [b'{"rid":"a"}', b'{"rid":"b"}'] * 100
    assert attributes.joined_if_clean(usual) == b"[%b]" % b",".join(usual)
    assert attributes.joined_if_clean([*usual, odd, *usual]) is None


def test_a_record_stays_under_a_megabyte_when_its_rows_do_not_compress(tmp_path):
    for pid, size in enumerate((20, 3000, 300_000)):
        rows = [row(T0 + n, args=json.dumps({"a": os.urandom(size).hex()})) for n in range(1_500_000 // (size + 50))]
        Writer(tmp_path, series(100) + rows, pid=pid)
    lists = list(read_to_end(tmp_path))
    assert max(len(envelope.encode(chunks)) for chunks in lists) < 800_000
    assert sum(len(rows_of(chunks)) for chunks in lists) == 300 + 21_428 + 491 + 4


def test_so_does_a_shippers_record_of_many_small_rows(tmp_path):
    draw = random.Random(1)
    texts = (json.dumps({"a": draw.randbytes(18).hex()}) for _ in range(40_000))
    Writer(tmp_path, [row(T0 + n * 10**7 + draw.randrange(10**7), args=text) for n, text in enumerate(texts)])
    assert 200_000 < max(map(len, shipped(tmp_path))) < 800_000


def shipped(path):
    follower, records = Follower(path, to_end=True, for_envelopes=True), []
    while not follower.finished:
        records.append(envelope.encode(chunks := follower.poll()))
        follower.note_compression(chunks, len(records[-1]))
    return records


def test_lists_that_ranks_repeat_are_checked_once_and_come_back_whole(tmp_path, monkeypatch):
    steps = [{"rid": [f"request-{step + n}" for n in range(900)]} for step in range(150)]
    texts = [json.dumps(attrs | ({"input_ids": [4242]} if step % 9 else {})) for step, attrs in enumerate(steps)]
    for pid in range(4):
        Writer(tmp_path, [row(T0 + step, "forward", text) for step, text in enumerate(texts)], pid=pid)
    checks, check = [], attributes.joined_if_clean
    monkeypatch.setattr(attributes, "joined_if_clean", lambda texts: checks.append(texts) or check(texts))
    records = shipped(tmp_path)
    assert len(checks) == len(steps)
    assert len(records) > 2
    found = rows_of([chunk for record in records for chunk in envelope.decode(record)])
    assert found == rows_of(read_all(tmp_path))
    assert [each[-1] for each in found] == steps * 4


def test_a_long_row_is_not_taken_for_one_that_differs_in_a_letter(tmp_path):
    def listing(key, pad):
        return f'{{"pad":"{"x" * pad}","{key}":"secret","rid":"{"r" * 2000}"}}'

    keys = ("tokenz", "tokens", 'token"')
    Writer(tmp_path, [row(args=listing(key, pad)) for pad in range(30) for key in keys * 2])
    chunks = [chunk for record in shipped(tmp_path) for chunk in envelope.decode(record)]
    assert [set(each[-1]) for each in rows_of(chunks)] == [{"pad", "tokenz", "rid"}, {"pad", "rid"}] * 60
    assert [bad.rowid for chunk in chunks for bad in chunk.bad_rows] == list(range(3, 181, 3))


@pytest.mark.parametrize("name", BASICS)
def test_keeping_metrics_keeps_every_needed_row_and_little_else(name):
    everything, chunks = rows_of(read_all(capture(name) / "prof")), read_all(capture(name) / "prof", keep_all=False)
    files = {found[0] for found in everything}
    needed = {file: needed_names({found[2] for found in everything if found[0] == file}) for file in files}
    kept = [found for found in rows_of(chunks) if found[2] != "forward.sampled"]
    assert kept == [found for found in everything if found[2] in needed[found[0]]]

    def periods(rows, name):
        return {(found[0], found[5] // PERIOD_NS) for found in rows if found[2] == name}

    assert periods(rows_of(chunks), "forward.sampled") == periods(everything, "forward")
    assert all(chunk.filtered for chunk in chunks)
