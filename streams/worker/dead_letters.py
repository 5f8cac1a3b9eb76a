"""The records of `spanjoin.dead-letters`: what was refused, why, and where it is in the spans topic."""

from collections import defaultdict

from aiokafka import ConsumerRecord
from msgspec import Struct

from spanjoin.processors.model.finished import Refusal
from spanjoin.processors.model.spans import Record

MAX_DETAILS = 20
MAX_DETAIL_LENGTH = 500
MAX_COPIED_BYTES = 256 * 2**10


class DeadLetter(Struct):
    """All that one record had refused for one reason."""

    topic: str
    partition: int
    offset: int
    service: str
    reason: str
    count: int
    details: list[str]
    record_bytes: int
    record_base64: bytes | None
    """The beginning of a record that could not be decoded. A span that the join refused is named in `details`."""

    @property
    def key(self) -> bytes:
        return f"{self.partition}/{self.offset}/{self.reason}".encode()


def dead_letters(message: ConsumerRecord, record: Record, refusals: list[Refusal]) -> list[DeadLetter]:
    details: defaultdict[str, list[str]] = defaultdict(list)
    for fault in record.faults:
        details[fault.reason].append(fault.detail)
    undecoded, value = set(details), message.value or b""
    for refusal in refusals:
        details[refusal.reason].append(f"host {refusal.host}, {refusal.position}")
    return [
        DeadLetter(
            message.topic,
            message.partition,
            message.offset,
            record.service,
            reason,
            len(found),
            [detail[:MAX_DETAIL_LENGTH] for detail in found[:MAX_DETAILS]],
            len(value),
            value[:MAX_COPIED_BYTES] if reason in undecoded else None,
        )
        for reason, found in details.items()
    ]
