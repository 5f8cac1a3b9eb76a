import pytest

from spanjoin.processors.analysis.health.trend import Trend
from spanjoin.processors.analysis.summary.recent import SLOT_NS
from tests.support.engines import Mindie
from tests.support.logs import Run, ns


@pytest.mark.parametrize(("max_hosts", "readings"), [(3, 6), (2, 2)])
def test_a_backlog_of_more_hosts_than_have_labels_is_read_once_a_second(max_hosts, readings):
    run, trend = Run(max_hosts=max_hosts), Trend()
    for host in "abc":
        Mindie(run, host).serve("r")
    for second in (1, 2):
        run.until(1000 * second)
        for slot in range(3):
            trend.move_to(ns(0) + (3 * second + slot) * SLOT_NS, run.join.services["s"])
    assert len(trend.readings) == readings
