import random

import numpy as np
import pytest

from spanjoin.processors.analysis.summary.quantiles import Quantiles


@pytest.mark.parametrize("count", [1, 2, 7, 20_000])
def test_percentiles_are_within_a_twentieth_of_a_percent(count):
    draw, quantiles = random.Random(count), Quantiles()
    values = [draw.lognormvariate(5, 2) for _ in range(count)]
    quantiles.extend(values)
    for share in (0, 0.5, 0.9, 0.99, 1):
        assert quantiles.at(share) == pytest.approx(np.quantile(values, share), rel=0.0005)


@pytest.mark.parametrize("counts", [(5, 5), (2000, 2000), (5, 3000), (3000, 5)])
def test_parts_of_any_size_add_up_to_the_whole(counts):
    draw, whole, merged = random.Random(1), Quantiles(), Quantiles()
    for count in counts:
        values, part = [draw.lognormvariate(5, 2) for _ in range(count)], Quantiles()
        whole.extend(values)
        part.extend(values)
        merged.update(part)
    assert len(merged) == sum(counts)
    assert [merged.at(share) for share in (0, 0.5, 0.99, 1)] == [whole.at(share) for share in (0, 0.5, 0.99, 1)]
