"""Several records of a partition as one Faust message. Faust takes longer to deliver a small one than we to join it."""

from collections.abc import Iterable

from aiokafka import ConsumerRecord
from faust.types import TP, ConsumerMessage

_MOST_RECORDS, _MOST_BYTES = 32, 512 * 2**10
"""The worker's other chores wait while a batch is joined."""


class Batch(ConsumerMessage):
    """It has the offset of its last record, so Faust takes it for a duplicate only if all of them are."""

    __slots__ = ("records",)

    def __init__(self, partition: TP, records: list[ConsumerRecord], generation_id: int) -> None:
        last = records[-1]
        stamp = last.timestamp / 1000, last.timestamp_type
        super().__init__(*partition, last.offset, *stamp, None, None, None, None, generation_id=generation_id)
        self.records = records


def batched(records: Iterable[ConsumerRecord]) -> list[list[ConsumerRecord]]:
    batches, room = list[list[ConsumerRecord]](), 0
    for record in records:
        size = len(record.value or b"")
        if not batches or size > room or len(batches[-1]) == _MOST_RECORDS:
            batches.append([])
            room = _MOST_BYTES
        batches[-1].append(record)
        room -= size
    return batches
