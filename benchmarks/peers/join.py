"""The parsing and the join step that the two Python peers share."""

from typing import NamedTuple

import msgspec
from msgspec import Raw, Struct

Times = list[int]
"""A request's arrival, then when it was queued, then when it was scheduled, as far as it has come."""


class Milestone(NamedTuple):
    request_id: str
    number: int
    at_ns: int


class _Span(Struct):
    name: str
    start_ns: int
    attrs: Raw


class _Entry(Struct):
    rid: str
    iter: int


class _Attrs(Struct):
    rid: str | list[_Entry]


_MILESTONES = {"httpReq": 0, "Enqueue": 1, "BatchSchedule": 2, "sendResponse": 3}
_span, _attrs = msgspec.json.Decoder(_Span), msgspec.json.Decoder(_Attrs)


def milestones(value: bytes) -> list[Milestone]:
    span = _span.decode(value)
    if (number := _MILESTONES.get(span.name)) is None:
        return []
    rid = _attrs.decode(span.attrs).rid
    ids = [rid] if isinstance(rid, str) else [entry.rid for entry in rid if entry.iter == 0]
    return [Milestone(request_id, number, span.start_ns) for request_id in ids]


def step(times: Times | None, milestone: Milestone) -> tuple[Times | None, bytes | None]:
    """The request's new state, and its answer once it has one."""
    known = times or []
    if milestone.number != len(known):
        return times, None
    if milestone.number < _MILESTONES["sendResponse"]:
        return [*known, milestone.at_ns], None
    arrived, queued, scheduled = known
    return None, msgspec.json.encode((milestone.request_id, milestone.at_ns - arrived, scheduled - queued))
