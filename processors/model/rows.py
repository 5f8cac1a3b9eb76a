"""Rows with their attributes parsed, ready to be put in order and handed to a dialect."""

from collections.abc import Sequence
from itertools import repeat
from operator import attrgetter, gt

import msgspec
from msgspec import UNSET, Raw, Struct, UnsetType, field

from spanjoin.processors.model.probe import ProbeAttrs
from spanjoin.processors.model.spans import MAX_TIME_NS, BadRow, Chunk, Group, Span
from spanjoin.processors.model.vocabulary import EVENT_NAMES

Id = str | int
TIE_BREAK = {name: place for place, name in enumerate(EVENT_NAMES)}


class BatchMember(Struct, gc=False, omit_defaults=True):
    """One request in a batch's list."""

    rid: Id
    iter: int | None = None
    iter_size: int | None = None
    dp: Id | None = None
    mindie_tokens: int | None = field(name="num_scheduled_tokens=", default=None)
    num_scheduled_tokens: int | None = None
    num_prompt_tokens: int | None = None
    num_computed_tokens: int | None = None

    @property
    def tokens(self) -> int | None:
        return self.num_scheduled_tokens if self.mindie_tokens is None else self.mindie_tokens


class Attrs(Struct, gc=False, omit_defaults=True):
    """The attributes that some dialect reads. The parser skips all others."""

    rid: Id | BatchMember | list[Id | BatchMember] | None = None
    status: str | None = None
    queue_name: str | None = field(name="scope#QueueName", default=None)
    queue_size: float | None = field(name="QueueSize=", default=None)
    end_flag: bool | int | None = field(name="endFlag", default=None)
    prompt_tokens: int | None = field(name="recvTokenSize=", default=None)
    reply_tokens: int | None = field(name="replyTokenSize=", default=None)
    batch_code: Id | None = field(name="batchType", default=None)
    batch_type: Id | None = None
    dp: Id | None = field(name="scope#dp", default=None)
    device_blocks: float | None = field(name="deviceBlock=", default=None)
    free_blocks: float | None = field(name="FreeBlocks=", default=None)
    evictable_blocks: float | None = field(name="fullEvictableSize=", default=None)
    usage: float | None = field(name="UsagePercent=", default=None)
    hit_cache: float | None = field(name="hitCache", default=None)
    hit_rate: float | None = field(name="hitRate=", default=None)
    link_from: Id | None = field(name="from", default=None)
    link_to: Id | None = field(name="to", default=None)
    aborted: int | None = field(name="FINISHED_ABORTED+", default=None)
    is_last: str | bool | int | None = field(name="IsLast", default=None)
    phase: str | None = field(name="Phase", default=None)
    stream: bool | None = None
    bootstrap_room: Id | UnsetType | None = UNSET
    probe: ProbeAttrs | None = None

    @property
    def queue(self) -> str:
        return (self.status or self.queue_name or "").lower()


class Row(Struct, gc=False, array_like=True):
    """`start_ns` is 0 where the profiler lost it. `process` is the number that the host gave the row's source."""

    end_ns: int
    tie_break: int
    process: int
    name: str
    domain: str
    start_ns: int
    tid: int
    attrs: Attrs
    folded: int = 0
    """How many earlier outputs it stands for, besides its own."""
    folded_pause_ns: int = 0
    """The longest pause before any of them, or before its own."""


# A span is written when it ends, so only its end can be promised by a watermark.
end_of = attrgetter("end_ns")
_place_of = attrgetter("end_ns", "tie_break", "process")

# Not strict, because emitters write numbers as text ("0.5") and booleans as numbers.
_all_attrs = msgspec.json.Decoder(list[Attrs], strict=False)
_one_attrs = msgspec.json.Decoder(Attrs, strict=False)
_items = msgspec.json.Decoder(list[Raw])
_fields = msgspec.json.Decoder(dict[str, Raw])
UNPARSABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


def put_in_order(rows: list[Row]) -> None:
    rows.sort(key=_place_of)


def break_ties(rows: list[Row]) -> None:
    """Of rows that are in the order of their ends. Ties are rare, and that order takes under half the time."""
    if len({row.end_ns for row in rows}) < len(rows):
        put_in_order(rows)


def parse(group: Group, process: int) -> tuple[list[Row], list[BadRow]]:
    """Parse a group in one call or, if any row of it is bad, row by row."""
    starts, ends = group.starts_ns, group.ends_ns
    try:
        attrs = _all_attrs.decode(group.attrs)
    except UNPARSABLE:
        return _parse_each(group, process)
    if len(attrs) != len(ends) or min(starts) <= 0 or max(ends) > MAX_TIME_NS or not _none_ends_early(starts, ends):
        return _parse_each(group, process)
    same = (repeat(TIE_BREAK[group.name]), repeat(process), repeat(group.name), repeat(group.domain))
    return list(map(Row, ends, *same, starts, group.tids, attrs)), []


def _none_ends_early(starts: list[int], ends: list[int]) -> bool:
    return starts is ends or not any(map(gt, starts, ends))


def _parse_each(group: Group, process: int) -> tuple[list[Row], list[BadRow]]:
    rows, bad = [], []
    columns = zip(group.rowids, group.starts_ns, group.ends_ns, group.tids, _split(group), strict=True)
    for rowid, start_ns, end_ns, tid, text in columns:
        try:
            attrs = _usable_attrs(text)
        except UNPARSABLE:
            bad.append(BadRow(rowid, "bad_attribute"))
            continue
        if 0 < end_ns <= MAX_TIME_NS:
            start_ns = start_ns if 0 < start_ns <= end_ns else 0
            rows.append(Row(end_ns, TIE_BREAK[group.name], process, group.name, group.domain, start_ns, tid, attrs))
        else:
            bad.append(BadRow(rowid, "bad_time"))
    return rows, bad


def _usable_attrs(text: Raw | bytes) -> Attrs:
    """Another producer may use one of our names for something else. Only an unreadable `rid` spoils the row."""
    try:
        return _one_attrs.decode(text)
    except msgspec.ValidationError:
        kept = {name: value for name, value in _fields.decode(text).items() if name == "rid" or _fits(name, value)}
        return _one_attrs.decode(msgspec.json.encode(kept))


def _fits(name: str, value: Raw) -> bool:
    try:
        _one_attrs.decode(msgspec.json.encode({name: value}))
    except msgspec.ValidationError:
        return False
    return True


def _split(group: Group) -> Sequence[Raw | bytes]:
    """Each row's own JSON or, where the rows cannot be told apart, text that no parser accepts."""
    try:
        items = _items.decode(group.attrs)
    except UNPARSABLE:
        items = []
    return items if len(items) == len(group.rowids) else [b""] * len(group.rowids)


def bodies(group: Group) -> list[bytes]:
    """Each row's JSON without its braces, for rows with no objects nested. Only parsing them shows that they are."""
    found = group.attrs[2:-2].split(b"},{")
    if len(found) == len(group.rowids) and group.attrs.startswith(b"[{") and group.attrs.endswith(b"}]"):
        return found
    return [text[1:-1] if (text := bytes(item)).startswith(b"{") else b"?" for item in _split(group)]


def select(group: Group, places: Sequence[int]) -> Group:
    """The group with only the rows at these places."""
    items = _split(group)
    return pick(group, places, [items[place] for place in places])


def pick(group: Group, places: Sequence[int], attrs: Sequence[Raw | bytes]) -> Group:
    """As `select`, with these attributes."""
    columns = (group.rowids, group.starts_ns, group.ends_ns, group.tids)
    rowids, starts, ends, tids = ([column[place] for place in places] for column in columns)
    return Group(group.name, group.domain, rowids, starts, ends, tids, b"[%b]" % b",".join(attrs))


def past(chunk: Chunk, rowid: int) -> Chunk:
    """The chunk without the rows up to `rowid`, which were sent before."""
    fresh = ((group, [place for place, own in enumerate(group.rowids) if own > rowid]) for group in chunk.groups)
    groups = [select(group, places) for group, places in fresh if places]
    bad_rows = [bad for bad in chunk.bad_rows if bad.rowid > rowid]
    return msgspec.structs.replace(chunk, groups=groups, bad_rows=bad_rows)


def group_of(name: str, domain: str, spans: Sequence[Span], rowids: list[int] | None = None) -> Group:
    """Plain spans of one name and domain, as columns."""
    starts, ends, tids = (list(map(attrgetter(column), spans)) for column in ("start_ns", "end_ns", "tid"))
    attrs = msgspec.json.encode([span.attrs for span in spans])
    return Group(name, domain, rowids or [0] * len(spans), starts, ends, tids, attrs)
