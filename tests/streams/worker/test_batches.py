from types import SimpleNamespace

import pytest

from spanjoin.streams.worker.batches import batched

KIB = 2**10


@pytest.mark.parametrize(
    ("sizes", "lengths"),
    [
        ([], []),
        ([None] * 70, [32, 32, 6]),
        ([200 * KIB] * 5, [2, 2, 1]),
        ([1, 8000 * KIB, 1, 1], [1, 1, 2]),
    ],
)
def test_a_batch_is_bounded_in_records_and_bytes_and_all_keep_their_order(sizes, lengths):
    records = [SimpleNamespace(offset=offset, value=size and bytes(size)) for offset, size in enumerate(sizes)]
    batches = batched(records)
    assert list(map(len, batches)) == lengths
    assert [record.offset for batch in batches for record in batch] == list(range(len(sizes)))
