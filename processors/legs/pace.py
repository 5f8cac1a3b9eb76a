"""What the same work usually takes on a replica, and how much longer it takes now.

Steps are alike if their requests, tokens and context are of the same magnitude, so no formula of a device's speed is
assumed. A slow replica soon runs batches larger than any before. Those are taken to be as slow as the familiar ones
are, and while it is slow the familiar ones hardly move, so a slowdown does not become the norm within hours.
"""

from functools import lru_cache
from math import sqrt
from statistics import median

from spanjoin.processors.model.engine import Draft, Pace
from spanjoin.processors.model.spans import SECOND

_FAMILIAR = 7
"""After so many steps of a kind, its steps are judged."""
_SLOW, _FAST = 1.25, 0.8
_WEIGHT = 1 / 16
"""Of a step in the slowdown."""
_STREAK = 3
"""So many in a row show a change, which must be followed before the batches have grown beyond the familiar."""
_OUTLIER = 3
"""No step counts for more than this many times what is expected now, as one may have compiled a kernel or hung."""
_MEMORY_NS, _SLOW_MEMORY_NS, _FAST_WEIGHT = 3600.0 * SECOND, 12 * 3600.0 * SECOND, 1 / 64
_MAX_KINDS = 512


def usual_ns(pace: Pace, step: Draft, duration_ns: int) -> int:
    """Learn from a step, and return what its work took before."""
    if step.tokens is None and step.prompts:
        return round(duration_ns / _drag(pace))  # a prompt of unknown size may take any time
    tokens = step.tokens or step.size
    kind = (tokens * tokens).bit_length() << 8 | step.size.bit_length()
    if step.context_tokens:
        kind |= step.context_tokens.bit_length() << 16
    if (count := pace.steps.get(kind)) is None:
        _suspect(pace, step, duration_ns)
        return _meet(pace, kind, round(duration_ns / _drag(pace)))
    usual, slowdown = pace.usual_ns[kind], pace.slowdown
    ratio = duration_ns / usual
    if _FAST * slowdown <= ratio <= _SLOW * slowdown and not pace.streak:  # `_follow`, for nearly every step
        pace.slowdown = slowdown = slowdown + (ratio - slowdown) * _WEIGHT
    else:
        ratio, slowdown = _follow(pace, ratio), pace.slowdown
    if slowdown > _SLOW or pace.streak > 1:
        weight = usual / _SLOW_MEMORY_NS
    else:
        pace.steps[kind] = count + 1
        weight = 1 / count + (usual / _MEMORY_NS if slowdown > _FAST else _FAST_WEIGHT)
    pace.usual_ns[kind] = usual + usual * (ratio - 1.0) * (weight if weight < 0.5 else 0.5)
    return round(usual)


def _follow(pace: Pace, ratio: float) -> float:
    """Move the slowdown towards a step's ratio, and return as much of that as is believed."""
    slowdown = pace.slowdown or 1
    if ratio > _SLOW * slowdown:
        ratio, pace.streak = min(ratio, _OUTLIER * slowdown), max(pace.streak, 0) + 1
    else:
        pace.streak = min(pace.streak, 0) - 1 if ratio < _FAST * slowdown else 0
    pace.slowdown = slowdown + (ratio - slowdown) * (_WEIGHT if -_STREAK < pace.streak < _STREAK else 0.5)
    return ratio


def _suspect(pace: Pace, step: Draft, duration_ns: int) -> None:
    """Twice the work takes at most twice as long. So a step of a new kind can prove that the replica is slow."""
    tokens, context = step.tokens or step.size, step.context_tokens or 0
    most_ns, likely_ns = float(duration_ns), 0.0
    for kind, usual in pace.usual_ns.items():
        if usual >= most_ns:
            continue
        least = _least_work(kind)
        scale = max(1, tokens / least[0], step.size / least[1], context / least[2] if kind >> 16 else 1)
        if usual * scale < most_ns:
            most_ns, likely_ns = usual * scale, usual * sqrt(scale)
    if duration_ns > _SLOW * most_ns and (ratio := duration_ns / likely_ns) > pace.slowdown:
        _follow(pace, ratio)


@lru_cache(_MAX_KINDS)
def _least_work(kind: int) -> tuple[float, float, float]:
    """The fewest tokens, requests and tokens of context that a step of this kind has."""
    return 2 ** (((kind >> 8 & 255) - 1) / 2), 2 ** ((kind & 255) - 1), 2 ** ((kind >> 16) - 1)


def _drag(pace: Pace) -> float:
    return pace.slowdown if pace.slowdown > _SLOW else 1


def _meet(pace: Pace, kind: int, duration_ns: int) -> int:
    """A kind starts from the median of its first steps, which leaves out warm-up."""
    if kind not in pace.first_ns and len(pace.first_ns) + len(pace.steps) >= _MAX_KINDS:
        _forget_one(pace)
    first_ns = pace.first_ns.setdefault(kind, [])
    first_ns.append(duration_ns)
    if len(first_ns) == _FAMILIAR:
        pace.steps[kind], pace.usual_ns[kind] = _FAMILIAR, max(median(pace.first_ns.pop(kind)), 1.0)
    return duration_ns


def _forget_one(pace: Pace) -> None:
    if len(pace.first_ns) > _MAX_KINDS // 4:
        del pace.first_ns[next(iter(pace.first_ns))]
    else:
        rarest = min(pace.steps, key=pace.steps.__getitem__)
        del pace.steps[rarest], pace.usual_ns[rarest]
