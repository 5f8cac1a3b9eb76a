import random

import pytest

from spanjoin.processors.metrics.aggregates import Buckets, Tally, Totals
from spanjoin.processors.metrics.catalog import BATCH_SIZE, JOIN_METRICS, QUEUE_HELD, STEP_DURATION
from spanjoin.processors.model.log import Limit


@pytest.mark.parametrize("metric", [BATCH_SIZE, STEP_DURATION], ids=lambda metric: metric.name)
def test_many_values_at_once_fall_in_the_buckets_that_each_would(metric):
    buckets, singly, at_once = Buckets(JOIN_METRICS, {}), Totals(), Totals()
    edges = [0, *(bound + offset for bound in buckets.scaled[metric.name] for offset in (-1, 0, 1))]
    values = random.Random(1).choices(edges, k=500)
    tally = Tally(singly, buckets)
    for value in values:
        tally.observe(metric, value, ("0",))
    tally = Tally(at_once, buckets)
    for some in (values[:1], values[1:9], values[9:]):
        tally.observe_all(metric, some, ("0",))
    assert at_once == singly
    assert all(singly.histograms[metric.name][0].counts)


def test_a_label_from_an_enum_is_its_plain_text():
    tally = Tally(totals := Totals(), Buckets(JOIN_METRICS, {}))
    for limit in (Limit.STEP, Limit.STEP.value, Limit.STEP):
        tally.add(QUEUE_HELD, ("0", limit), 2)
    [count] = totals.counters[QUEUE_HELD.name]
    assert (count.value, [type(label) for label in count.labels]) == (6, [str, str])
