"""Taking partitions over after a rebalance, and keeping Faust's consumer at each one's next offset.

Faust drops records around a rebalance. The agent therefore joins only the record that comes next, and whenever that
one fails to come, the consumer is sent back for it.
"""

import asyncio
import logging
import time
from functools import partial

import faust
from aiokafka.errors import IllegalStateError
from faust.types import TP

from spanjoin.processors.model.rules import Rules
from spanjoin.streams.common.errors import ThrottledLog
from spanjoin.streams.kafka.brokers import Brokers
from spanjoin.streams.kafka.cluster import BrokerUnavailableError
from spanjoin.streams.kafka.layout import Layout
from spanjoin.streams.kafka.log import START
from spanjoin.streams.worker.checkpoints import SnapshotStore
from spanjoin.streams.worker.chores import Chores
from spanjoin.streams.worker.driver import Changelog, Steering, install
from spanjoin.streams.worker.offsets import Offsets
from spanjoin.streams.worker.outbox import Outbox
from spanjoin.streams.worker.partition import Partition
from spanjoin.streams.worker.status import Status

log = logging.getLogger(__name__)

_OVERDUE_S = 3
_FIRST_LOOK_S = 1


class Ownership:
    def __init__(
        self, app: faust.App, brokers: Brokers, rules: Rules, status: Status, outbox: Outbox, chores: Chores
    ) -> None:
        self._app, self._brokers, self._rules, self._status = app, brokers, rules, status
        self._outbox, self._chores, self._topic = outbox, chores, brokers.cluster.spans_topic
        self._steering, self._changelog = Steering(brokers, status.fence), Changelog(app, brokers)
        install(app, self._topic, self._steering, self._changelog)
        self._assigned: list[int] | None = None
        self._warnings = ThrottledLog(log, burst=1)

    async def on_revoked(self, *_: object, **__: object) -> None:
        self._assigned, self._status.settled, self._status.excused_at = None, False, time.monotonic()
        self._changelog.forget()

    async def on_assigned(self, *_: object, **__: object) -> None:
        self._assigned = sorted(tp.partition for tp in self._app.consumer.assignment() if tp.topic == self._topic)
        self._status.settled, self._status.excused_at = False, time.monotonic()

    async def take_over(self, checkpoints: SnapshotStore) -> None:
        """Run when the table has recovered, before records flow again, and when it has made up for a partition."""
        if self._assigned is None:  # a further rebalance has begun
            return
        status, held = self._status, self._status.partitions
        partitions = dict(held) if status.settled else {}
        for number in self._assigned:
            if number not in partitions and (number in held or self._changelog.is_read(number)):
                partitions[number] = checkpoints.restore(number, held.get(number))
                partitions[number].take_over()
        status.awaited = [number for number in self._assigned if number not in partitions]
        status.partitions, status.settled = partitions, True
        log.info("this worker has partitions: %s", ", ".join(map(str, sorted(partitions))) or "none")
        await asyncio.wait([self._chores.start("first look", self._first_look)], timeout=_FIRST_LOOK_S)

    def look_after(self, layout: Layout) -> list[asyncio.Task[None]]:
        """Learn where each partition ends, and send the consumer back where it has gone astray."""
        status = self._status
        status.excused_at = max(status.excused_at, self._steering.throttled_until)
        if not status.settled:
            return []
        for number in status.awaited:
            self._chores.start(("snapshot awaited", number), partial(self._changelog.retry, number))
        return [
            self._chores.start(("look", number), partial(self._look, partition, layout))
            for number, partition in status.partitions.items()
        ]

    async def _first_look(self) -> None:
        try:
            await asyncio.gather(*self.look_after(await self._brokers.survey()))
        except BrokerUnavailableError as error:
            log.debug("no broker answers after the take-over: %s", error)

    async def _look(self, partition: Partition, layout: Layout) -> None:
        try:
            offsets = Offsets(self._brokers, layout, partition.number)
            if await self._note_end(partition, offsets, layout) and not self._outbox.is_full:
                await self._steer(partition, offsets)
        except BrokerUnavailableError as error:
            partition.progress_at = time.monotonic()  # no stall of ours
            if not partition.is_in_contact:
                text = "partition %d is not shown while its leader is away: %s"
                self._warnings.warning(f"leader of {partition.number}", text, partition.number, error)

    async def _note_end(self, partition: Partition, offsets: Offsets, layout: Layout) -> bool:
        """Returns whether the log is the one that the state was joined from."""
        joined, asked_at = partition.next_offset, time.monotonic()
        end = await offsets.end()
        discrepancy = await offsets.discrepancy(partition.origin, joined, end)
        if self._status.partitions.get(partition.number) is not partition or layout.at < partition.taken_at:
            return False  # the answer may be older than what a former owner has shown
        if not discrepancy:
            partition.note_end(end, asked_at)
            return True
        # Proof is that all brokers, asked after the joining has stopped, stand behind the leader that says so.
        partition.export_from, partition.progress_at = None, time.monotonic()
        partition.doubted_at = partition.doubted_at or time.monotonic()
        if layout.at > partition.doubted_at and layout.is_certain(self._topic):
            text = "partition %d of %s %s. The state is rebuilt from the records that it has now, and counts anew"
            log.error(text, partition.number, self._topic, discrepancy)
            new = Partition(partition.number, self._rules)
            new.unsaved_since = time.monotonic()
            self._status.partitions = {**self._status.partitions, new.number: new}
        elif not partition.is_in_contact:
            raise BrokerUnavailableError(f"it says that the partition {discrepancy}, but not all brokers confirm that")
        return False

    async def _steer(self, partition: Partition, offsets: Offsets) -> None:
        waiting_since = max(partition.progress_at, partition.sought_at, self._steering.throttled_until)
        if partition.astray or (partition.lag and waiting_since < time.monotonic() - _OVERDUE_S):
            await self._pass_gap(partition, offsets)
            if self._status.settled and self._status.partitions.get(partition.number) is partition:
                await self._seek(partition)

    async def _pass_gap(self, partition: Partition, offsets: Offsets) -> None:
        """Move on if the next record is really not in the log."""
        start = await offsets.log.offset_at(START)
        number, offset, topic = partition.number, partition.next_offset, self._topic
        if start > offset:
            if not partition.is_new:
                partition.lost_records += start - offset
                log.error(
                    "retention deleted offsets %d to %d of partition %d of %s before they were joined. Going on "
                    "without them; raise the topic's retention.ms or retention.bytes, or add workers",
                    *(offset, start - 1, number, topic),
                )
            partition.move_to(start)
        elif partition.sought_offset == offset and partition.lag:
            found = await offsets.first_record(offset)
            if found > partition.next_offset == offset:
                hint = "which slows the worker: keep transactional producers and compaction off this topic"
                self._warnings.warning("hole", "partition %d of %s has no offset %d, %s", number, topic, offset, hint)
                partition.move_to(found)

    async def _seek(self, partition: Partition) -> None:
        consumer, rebalances, offset = self._app.consumer, self._app.rebalancing_count, partition.next_offset
        wanted = {TP(self._topic, partition.number): offset}
        # Records that are still being delivered would make Faust drop the earlier ones as duplicates.
        consumer.pause_partitions(wanted)
        try:
            await consumer.seek_wait(wanted)
            partition.astray, partition.sought_offset, partition.sought_at = False, offset, time.monotonic()
        except IllegalStateError:
            log.debug("a rebalance overtook a seek")
        finally:
            if self._status.settled and rebalances == self._app.rebalancing_count:
                consumer.resume_partitions(wanted)
