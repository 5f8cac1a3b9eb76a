"""A sample of the ranks' forward passes. Each writes a row for every step, which is too many to join."""

from bisect import bisect_left

from spanjoin.processors.model.rows import pick
from spanjoin.processors.model.spans import MILLISECOND, Group
from spanjoin.processors.model.vocabulary import SAMPLED_FORWARD

PERIOD_NS = 500 * MILLISECOND


def sampled(group: Group) -> Group:
    """The times of the first pass to end in each period. Ranks end together, so each picks the same pass by itself."""
    ends, places = group.ends_ns, []
    order, first = sorted(range(len(ends)), key=ends.__getitem__), 0
    while first < len(order):
        places.append(order[first])
        first = bisect_left(order, (ends[order[first]] // PERIOD_NS + 1) * PERIOD_NS, first, key=ends.__getitem__)
    sample = pick(group, sorted(places), [b"{}"] * len(places))
    sample.name = SAMPLED_FORWARD
    return sample
