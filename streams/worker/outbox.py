"""What a worker appends to Kafka besides snapshots: finished requests, dead letters and ticks.

Faust's `send` costs more for each request than joining all of its spans does, so they go out in whole batches.
"""

import asyncio
import logging
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain

import msgspec

from spanjoin.processors.model.finished import FinishedRequest
from spanjoin.streams.common.errors import ThrottledLog
from spanjoin.streams.formats import envelope
from spanjoin.streams.kafka.brokers import Brokers
from spanjoin.streams.kafka.cluster import BrokerUnavailableError
from spanjoin.streams.kafka.log import Log, TooLargeError
from spanjoin.streams.worker.chores import Chores
from spanjoin.streams.worker.dead_letters import DeadLetter

MAX_WAITING_BYTES = 16 * 2**20
_LINGER_S = 0.25
_HEADERS = [("version", b"1")]
_TICK = envelope.encode([])


@dataclass
class _Queue:
    records: deque[tuple[bytes, bytes]] = field(default_factory=deque)
    confirmed: int = 0
    batch_bytes: int = 512 * 2**10


class Outbox:
    """Holds each record until the broker has confirmed it, through an outage of any length."""

    def __init__(self, brokers: Brokers, chores: Chores) -> None:
        self._brokers, self._cluster, self._chores = brokers, brokers.cluster, chores
        self._queues: defaultdict[tuple[str, int], _Queue] = defaultdict(_Queue)
        self._waiting_bytes = 0
        self._confirmation = asyncio.Condition()
        self._warnings = ThrottledLog(logging.getLogger(__name__), burst=1)

    @property
    def is_full(self) -> bool:
        return self._waiting_bytes > MAX_WAITING_BYTES

    def put(self, topic: str, partition: int, items: Sequence[FinishedRequest | DeadLetter]) -> None:
        """Queue what a record of the spans topic's `partition` has brought about."""
        records = [(item.key, msgspec.json.encode(item)) for item in items]
        self._queues[topic, partition].records += records
        self._waiting_bytes += _size(records)
        self._chores.start(("publish", topic, partition), partial(self._publish, topic, partition))

    async def flush(self, partition: int) -> None:
        """Wait until the broker has confirmed all that was put for the partition so far."""
        queues = [queue for (_, number), queue in self._queues.items() if number == partition]
        goals = [(queue, queue.confirmed + len(queue.records)) for queue in queues]
        async with self._confirmation:
            await self._confirmation.wait_for(lambda: all(queue.confirmed >= goal for queue, goal in goals))

    async def tick(self, partition: int, keys: list[str]) -> None:
        """Let time pass for the keys. Going through the log keeps the state a function of the log alone."""
        topic = self._cluster.spans_topic
        try:
            for key in keys:
                await Log(self._brokers, topic, partition).append([(key.encode(), _TICK)])
        except BrokerUnavailableError as error:
            self._complain(topic, error)

    async def _publish(self, topic: str, partition: int) -> None:
        queue = self._queues[topic, partition]
        while queue.records:
            if len(batch := _next_batch(queue)) == len(queue.records):
                await asyncio.sleep(_LINGER_S)
                batch = _next_batch(queue)
            size = _size(batch)
            try:
                count = len(self._brokers.layout.leaders(topic)) or 1
                await Log(self._brokers, topic, partition % count).append(batch, _HEADERS)
            except BrokerUnavailableError as error:
                self._complain(topic, error)
                await asyncio.sleep(1)
                continue
            except TooLargeError as error:
                if len(batch) > 1:
                    queue.batch_bytes = size // 2
                    continue
                if topic != self._cluster.dead_letters_topic:
                    raise
                self._warnings.warning("large", "left out a dead letter of %d bytes: %s", size, error)
            for _ in batch:
                queue.records.popleft()
            queue.confirmed += len(batch)
            self._waiting_bytes -= size
            async with self._confirmation:
                self._confirmation.notify_all()

    def _complain(self, topic: str, error: BrokerUnavailableError) -> None:
        self._warnings.warning(topic, "cannot write to %s just now, and will try again: %s", topic, error)


def _size(records: Iterable[tuple[bytes, bytes]]) -> int:
    return sum(map(len, chain.from_iterable(records)))


def _next_batch(queue: _Queue) -> list[tuple[bytes, bytes]]:
    batch, room = list[tuple[bytes, bytes]](), queue.batch_bytes
    for record in queue.records:
        room -= len(record[0]) + len(record[1])
        if room < 0 and batch:
            break
        batch.append(record)
    return batch
