"""What the fuzzer calls, and the inputs that it starts from. A target raises only if it has found a fault."""

import json
import math
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from itertools import islice

import msgspec
from msgspec.structs import replace

from benchmarks.captures import captures_of_the_tests
from spanjoin.processors.join import Join
from spanjoin.processors.metrics.catalog import Distribution
from spanjoin.processors.model.rules import Rules
from spanjoin.processors.model.spans import Chunk, Group, Record, Source, SourceState
from spanjoin.streams.common.errors import FormatError, NewerFormatError
from spanjoin.streams.formats import envelope, records, snapshot
from spanjoin.streams.formats.compression import deflate, inflate
from spanjoin.streams.profiler import reader
from spanjoin.streams.profiler.attributes import PRIVATE_KEYS
from spanjoin.streams.profiler.decode import decode
from spanjoin.streams.profiler.follow import read_to_end

_SEED_ROWS = 40
_TABLES = """
CREATE TABLE slice (timestamp INTEGER, end_time INTEGER, tid INTEGER, name TEXT, cat TEXT, args TEXT);
CREATE TABLE Mstx (timestamp INTEGER, endTimestamp INTEGER, tid INTEGER, message TEXT);
"""
_ENVELOPE_HEADER = envelope.MAGIC + bytes([envelope.VERSION])
_SNAPSHOT_HEADER = snapshot.MAGIC + bytes([snapshot.VERSION])


def rows(data: bytes) -> None:
    """Each line is a row of `slice` (start, end, name and text, between tabs) or, with no name, of `Mstx`."""
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.text_factory = bytes
        connection.executescript(_TABLES)
        text = "CAST(? AS TEXT)"
        for fields in (line.split(b"\t", 3) for line in data.split(b"\n")):
            if len(fields) == 4:
                connection.execute(f"INSERT INTO slice VALUES ({text}, {text}, 1, {text}, '', {text})", fields)
            elif len(fields) == 3:
                connection.execute(f"INSERT INTO Mstx VALUES ({text}, {text}, 1, {text})", fields)
        chunks = [_chunk(connection, table) for table in (reader.SLICE, reader.MSTX)]
    _join(records.decode(None, envelope.encode(chunks), 0))


def _chunk(connection: sqlite3.Connection, table: reader.SpanTable) -> Chunk:
    (count,) = connection.execute(f"SELECT count(*) FROM {table.name}").fetchone()
    decoded = decode(reader.fetch(connection, table, 1, max(count, 1), None, 2**20))
    accounted = [bad.rowid for bad in decoded.bad_rows]
    for group in decoded.groups:
        accounted += group.rowids
        attrs = json.loads(group.attrs, object_hook=_checked_for_prompts)
        assert [type(each) for each in attrs] == [dict] * len(group.rowids)
    assert sorted(accounted) == list(range(1, count + 1))
    newest_ns = max((max(group.ends_ns) for group in decoded.groups), default=0)
    source = Source("host", "file", table.name, "", 1)
    return Chunk(source, 0, count, newest_ns, newest_ns, SourceState.LIVE, decoded.groups, decoded.bad_rows)


def _checked_for_prompts(attrs: dict[str, object]) -> dict[str, object]:
    assert PRIVATE_KEYS.isdisjoint(attrs)
    return attrs


def envelopes(data: bytes) -> None:
    """The input is tried as it is, and as the content of an envelope, which the checksum would otherwise shield."""
    sections = msgspec.msgpack.encode([deflate(data), deflate(msgspec.msgpack.encode([]))])
    for value in (_ENVELOPE_HEADER + sections, envelope.MAGIC + data):
        with suppress(NewerFormatError):
            _join(records.decode(b"service", value, 0))


def json_records(data: bytes) -> None:
    with suppress(NewerFormatError):
        _join(records.decode(data[:1], data, 0))


def snapshots(data: bytes) -> None:
    """The input is tried as it is, and as the content of a snapshot.

    The join trusts a state whose checksum holds, so it is resumed only from its own, in `_join`.
    """
    for value in (_SNAPSHOT_HEADER + deflate(data), snapshot.MAGIC + data):
        try:
            saved = snapshot.decode(value)
        except (FormatError, NewerFormatError):
            continue
        assert snapshot.decode(snapshot.encode(saved)).next_offset == saved.next_offset


def _join(record: Record) -> None:
    """Feed the record twice, as after a crash, with a snapshot between."""
    if not record.chunks and not record.spans:
        return
    join = Join(Rules())
    msgspec.json.encode(join.add(record))
    join = Join(Rules(), snapshot.decode(snapshot.encode(snapshot.Snapshot(1, 1, join.state))).state)
    msgspec.json.encode(join.add(replace(record, stamp_ms=1500)))
    samples = join.samples()
    msgspec.json.encode(join.finish())
    for _, _, value in samples + join.samples():
        assert math.isfinite(value.total if isinstance(value, Distribution) else value)


TARGETS: dict[str, Callable[[bytes], None]] = {
    "rows": rows,
    "envelopes": envelopes,
    "json": json_records,
    "snapshots": snapshots,
}


def seeds() -> Iterator[tuple[str, bytes]]:
    """Valid input for each target, by its name, made of the first rows of each test capture."""
    for _, folder in captures_of_the_tests():
        chunks = [_first_rows(chunk) for chunk in next(read_to_end(folder, keep_all=False))]
        spans = [
            {
                "name": group.name,
                "start_ns": start,
                "end_ns": end,
                "host": chunk.source.host,
                "pid": chunk.source.pid,
                "attrs": attrs,
            }
            for chunk in chunks
            for group in chunk.groups
            for start, end, attrs in zip(group.starts_ns, group.ends_ns, json.loads(group.attrs), strict=True)
        ]
        for host in {span["host"] for span in spans}:
            yield "json", msgspec.json.encode([span for span in spans if span["host"] == host])
        for spelling in range(4):
            yield "rows", "\n".join(islice((_line(span, spelling) for span in spans), _SEED_ROWS)).encode()
        packed = envelope.encode(chunks)
        yield "envelopes", packed.removeprefix(envelope.MAGIC)
        yield "envelopes", inflate(msgspec.msgpack.decode(packed.removeprefix(_ENVELOPE_HEADER))[0], 2**20)
        join = Join(Rules())
        join.add(Record("service", 0, chunks))
        yield "snapshots", msgspec.json.encode(snapshot.Snapshot(1, 1, join.state))
        yield "snapshots", snapshot.encode(snapshot.Snapshot(1, 1, join.state)).removeprefix(snapshot.MAGIC)


def _first_rows(chunk: Chunk) -> Chunk:
    def shortened(group: Group) -> Group:
        attrs = msgspec.json.encode(json.loads(group.attrs)[:2])
        columns = {name: getattr(group, name)[:2] for name in ("rowids", "starts_ns", "ends_ns", "tids")}
        return replace(group, attrs=attrs, **columns)

    return replace(chunk, groups=list(map(shortened, chunk.groups)), state=SourceState.LIVE)


def _line(span: dict[str, object], spelling: int) -> str:
    attrs = json.dumps(span["attrs"])
    named = json.dumps({"name": span["name"]} | json.loads(attrs))
    texts = (
        f"{span['name']}\t{attrs}",
        named,
        named[1:-1].replace('"', "^") + ",",
        json.dumps({"name": span["name"], "msg": attrs}),
    )
    return f"{span['start_ns']}\t{span['end_ns']}\t{texts[spelling]}"
