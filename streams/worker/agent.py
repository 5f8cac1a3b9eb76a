"""The Faust agent that joins the spans topic, and the timers around it."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from time import monotonic
from typing import cast

from aiokafka import ConsumerRecord
from faust.types import EventT, StreamT

from spanjoin.processors.model.rules import Rules
from spanjoin.streams.common.errors import ThrottledLog
from spanjoin.streams.formats import records
from spanjoin.streams.kafka.brokers import Brokers
from spanjoin.streams.kafka.cluster import Cluster
from spanjoin.streams.kafka.topics import warn_of_create_time
from spanjoin.streams.worker.app import create_app, raw_topic
from spanjoin.streams.worker.batches import Batch
from spanjoin.streams.worker.checkpoints import SnapshotStore
from spanjoin.streams.worker.chores import Chores
from spanjoin.streams.worker.contact import Contact
from spanjoin.streams.worker.dead_letters import dead_letters
from spanjoin.streams.worker.outbox import Outbox
from spanjoin.streams.worker.ownership import Ownership
from spanjoin.streams.worker.partition import TICK_AFTER_S
from spanjoin.streams.worker.status import STALL_S, Status

log = logging.getLogger(__name__)

_LOOK_INTERVAL_S = 1
_LAST_SNAPSHOT_S = 2
_CREATE_TIME = 0


class FaustError(Exception):
    """Faust has crashed or is stuck, which a new process mends."""


@dataclass(frozen=True)
class Setup:
    cluster: Cluster
    rules: Rules
    state_dir: Path
    snapshot_interval_s: float


class Agent:
    """Make it on the running event loop."""

    def __init__(
        self,
        setup: Setup,
        partitions: int,
        status: Status,
        on_failure: Callable[[BaseException], None],
    ) -> None:
        self._setup, self._status, self._on_failure = setup, status, on_failure
        cluster, rules = setup.cluster, setup.rules
        self._app = app = create_app(cluster, setup.state_dir)
        self._brokers = brokers = Brokers(cluster, *cluster.topics, group=cluster.prefix)
        self._contact, self._chores = Contact(brokers, partitions, status), Chores(self._fail)
        self._outbox = Outbox(brokers, self._chores)
        self._ownership = Ownership(app, brokers, rules, status, self._outbox, self._chores)
        self._checkpoints = SnapshotStore(app, brokers, partitions, rules, self._outbox, self._on_recovery_step)
        self._warnings = ThrottledLog(log)
        app.agent(raw_topic(app, cluster.spans_topic), name="join")(self._consume)
        app.on_partitions_revoked.connect(self._ownership.on_revoked)
        app.on_partitions_assigned.connect(self._ownership.on_assigned)
        self._checkpoints.table.on_recover(lambda: self._guarded(self._ownership.take_over(self._checkpoints)))

    async def run(self, stop: asyncio.Event) -> None:
        """Work until `stop` is set, then save the state and leave the group."""
        faust = asyncio.create_task(self._guarded(self._start_faust()))
        for interval_s, job in (
            (_LOOK_INTERVAL_S, self._look_after),
            (TICK_AFTER_S / 2, self._tick),
            (self._setup.snapshot_interval_s, self._save),
        ):
            self._chores.start(job, partial(_every, interval_s, job))
        await stop.wait()
        with suppress(TimeoutError):
            async with asyncio.timeout(_LAST_SNAPSHOT_S):
                for _ in range(2):  # the first may be a save that began before the last record
                    await asyncio.gather(*self._start_saves())
        self._status.settled = False
        self._chores.cancel()
        await self._app.stop()
        faust.cancel()
        await self._brokers.close()

    async def _guarded(self, job: Awaitable[None]) -> None:
        """Faust would log an error of ours and carry on, with a state that can no longer be trusted."""
        try:
            await job
        except Exception as error:
            self._fail(error)

    def _fail(self, error: BaseException) -> None:
        self._status.settled, self._status.partitions = False, {}
        self._on_failure(error)

    async def _start_faust(self) -> None:
        while not await self._contact.renew():
            await asyncio.sleep(_LOOK_INTERVAL_S)
        try:
            await self._app.start()
        except Exception as error:
            raise FaustError(repr(error)) from error

    async def _consume(self, stream: StreamT[bytes]) -> None:
        await self._guarded(self._join_all(stream))

    async def _join_all(self, stream: StreamT[bytes]) -> None:
        # This never waits for anything but the next record, so Faust's queue, which counts no bytes, stays empty.
        async for event in stream.events():
            for message in cast(Batch, event.message).records:
                self._join(message)

    def _join(self, message: ConsumerRecord) -> None:
        partition = self._status.partitions.get(message.partition)
        if not partition or not self._status.settled or message.offset < partition.next_offset:
            return
        if message.offset > partition.next_offset or partition.export_from is None or self._outbox.is_full:
            partition.astray = True
            return
        if message.timestamp_type == _CREATE_TIME:
            warn_of_create_time(message.topic)
        record = records.decode(message.key, message.value, message.timestamp, whole=False)
        output = partition.add(record)
        if output.finished:
            self._outbox.put(self._setup.cluster.requests_topic, partition.number, output.finished)
        if record.faults or output.refusals:
            letters = dead_letters(message, record, output.refusals)
            self._outbox.put(self._setup.cluster.dead_letters_topic, partition.number, letters)
            for letter in letters:
                place = f"{message.topic}, partition {message.partition}, offset {message.offset}"
                self._warnings.warning(letter.reason, "refused (%s) in %s: %r", letter.reason, place, letter.details[0])

    async def _on_recovery_step(self, _: EventT[bytes]) -> None:
        self._status.excused_at = monotonic()

    async def _look_after(self) -> None:
        if self._app.crashed:
            raise FaustError(repr(self._app.crash_reason)) from self._app.crash_reason
        self._status.pulse_at = monotonic()
        if layout := await self._contact.renew():
            self._ownership.look_after(layout)
        if not self._outbox.is_full and (stall := self._status.unhealthy(2 * STALL_S)):
            raise FaustError(stall)

    async def _tick(self) -> None:
        for number, partition in self._status.partitions.items():
            if self._status.is_owner() and (keys := partition.due_ticks()):
                self._chores.start(("tick", number), partial(self._outbox.tick, number, keys))

    async def _save(self) -> None:
        self._start_saves()

    def _start_saves(self) -> list[asyncio.Task[None]]:
        return [
            self._chores.start(("save", number), partial(self._checkpoints.save, partition))
            for number, partition in self._status.partitions.items()
            if partition.unsaved_since and self._status.is_owner()
        ]


async def _every(interval_s: float, job: Callable[[], Awaitable[None]]) -> None:
    """Unlike Faust's timers, this also runs while the first recovery is still going on."""
    while True:
        await asyncio.sleep(interval_s)
        await job()
