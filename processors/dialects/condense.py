"""Fewer rows that mean the same. Most of a streaming server's rows are middle tokens and superseded gauge readings.

Such rows repeat a few texts, so they are told apart by their bytes, and each text is parsed once.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator
from operator import sub
from typing import TypeVar

import msgspec
from msgspec import Struct, field

from spanjoin.processors.model.rows import TIE_BREAK, UNPARSABLE, Attrs, Id, Row, bodies, pick
from spanjoin.processors.model.spans import MAX_TIME_NS, Group

_Parsed = TypeVar("_Parsed")


class _Response(Struct, gc=False):
    rid: str
    end_flag: int = field(name="endFlag")


class _Gauge(Struct, frozen=True, gc=False):
    status: str | None = None
    queue: str | None = field(name="scope#QueueName", default=None)
    dp: Id | None = field(name="scope#dp", default=None)


_gauges = msgspec.json.Decoder(_Gauge)
_responses = msgspec.json.Decoder(_Response)


def last_readings(group: Group) -> Group:
    """The group without the readings that later ones supersede."""
    texts = bodies(group)
    return _only(group, texts, _telling_readings(group.tids, texts))


def superseded_readings(group: Group) -> Group:
    """The rest of the group."""
    texts = bodies(group)
    return _only(group, texts, sorted(set(range(len(texts))).difference(_telling_readings(group.tids, texts))))


def _only(group: Group, texts: list[bytes], places: list[int]) -> Group:
    return pick(group, places, [b"{%b}" % texts[place] for place in places])


def _parsed(decoder: msgspec.json.Decoder[_Parsed], texts: Collection[bytes]) -> Iterator[tuple[bytes, _Parsed]]:
    """Raises `ValueError` unless each is the body of one object. No JSON value holds what is put between them."""
    return zip(texts, decoder.decode_lines(b"{%b}" % b"}\n{".join(texts)), strict=True)


def _telling_readings(tids: list[int], texts: list[bytes]) -> list[int]:
    """The places of each gauge's first and last row, for an event that only sets gauges: no scrape sees the others.

    The first is kept because it may name its thread's rank.
    """
    try:
        gauge_of = dict(_parsed(_gauges, set(texts)))
    except (*UNPARSABLE, ValueError):
        return list(range(len(texts)))
    is_one_thread = tids.count(tids[0]) == len(tids)
    count = len(set(gauge_of.values() if is_one_thread else zip(tids, map(gauge_of.get, texts), strict=True)))

    def first_of_each(places: Iterable[int]) -> Iterable[int]:
        found: dict[Hashable, int] = {}
        for place in places:
            found.setdefault((tids[place], gauge_of[texts[place]]), place)
            if len(found) == count:
                break
        return found.values()

    return sorted({*first_of_each(range(len(texts))), *first_of_each(reversed(range(len(texts))))})


def fold_responses(group: Group, process: int, max_span_ns: int) -> list[Row] | None:
    """A group of `sendResponse`, with each request's middle tokens folded into the last of them.

    A fold spans at most `max_span_ns`, as the request looks silent meanwhile. Returns None if any row is out of the
    ordinary.
    """
    in_order = sorted(group.ends_ns)
    if in_order[0] <= 0 or in_order[-1] > MAX_TIME_NS:
        return None
    is_sorted = in_order == group.ends_ns
    by_text: defaultdict[bytes, list[int]] = defaultdict(list)
    for text, end_ns in zip(bodies(group), group.ends_ns, strict=True):
        by_text[text].append(end_ns)
    middle: dict[str, list[int]] = {}
    final: dict[str, list[int]] = {}
    try:
        for text, response in _parsed(_responses, by_text):
            kind = final if response.end_flag else middle
            if response.rid in kind:
                kind[response.rid] += by_text[text]
                is_sorted = False
            else:
                kind[response.rid] = by_text[text]
    except (*UNPARSABLE, ValueError):
        return None
    tie_break, name, domain = TIE_BREAK[group.name], group.name, group.domain
    rows: list[Row] = []
    for rid, ends in middle.items():
        attrs, first_ns, last_ns = Attrs(rid), ends[0], ends[-1]
        is_run = len(ends) > 2 and last_ns - first_ns <= max_span_ns and (is_sorted or ends == sorted(ends))
        if is_run and (rid not in final or last_ns <= min(final[rid])):  # or else the id was used again
            pause_ns = max(map(sub, ends[1:], ends))
            rows.append(Row(first_ns, tie_break, process, name, domain, first_ns, 0, attrs))
            rows.append(Row(last_ns, tie_break, process, name, domain, last_ns, 0, attrs, len(ends) - 2, pause_ns))
        else:
            for end_ns in ends:
                rows.append(Row(end_ns, tie_break, process, name, domain, end_ns, 0, attrs))
    for rid, ends in final.items():
        for end_ns in ends:
            rows.append(Row(end_ns, tie_break, process, name, domain, end_ns, 0, Attrs(rid, end_flag=1)))
    return rows
