"""Faust's Kafka driver, kept away from frozen or outdated brokers, telling of heartbeats, and delivering in batches.

Neither Faust nor aiokafka has a setting or a hook for these, so this module alone reaches into them. The versions of
both are held in narrow ranges.
"""

import asyncio
import logging
import math
import time
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import faust
from aiokafka import AIOKafkaConsumer
from aiokafka.client import ConnectionGroup
from aiokafka.protocol.fetch import FetchRequest
from aiokafka.protocol.group import HeartbeatRequest, SyncGroupRequest
from faust.transport.drivers import aiokafka as driver
from faust.types import TP, ConsumerMessage

from spanjoin.streams.common.errors import UserError
from spanjoin.streams.kafka.brokers import Brokers
from spanjoin.streams.kafka.cluster import BrokerUnavailableError
from spanjoin.streams.kafka.link import warn_of_quota
from spanjoin.streams.kafka.log import END, START, THROTTLED_FETCH_BYTES, Log
from spanjoin.streams.worker.batches import Batch, batched
from spanjoin.streams.worker.fence import Fence

log = logging.getLogger(__name__)
_faust_log = logging.getLogger("faust.transport")  # or its subclasses here would log under this module's name

_FETCHING = max(ConnectionGroup) + 1  # a connection that a long poll or a quota may hold up
_CONNECT_WITHIN_S = 6
_CHANGELOG_WITHIN_S = 2
_TEND_EVERY_S = 0.5
_FRUGAL_FOR_S = 60


class Steering:
    """Guides the consumer by what `brokers` has learnt. It runs on the consumer's thread, and only reads from them."""

    def __init__(self, brokers: Brokers, fence: Fence) -> None:
        self._brokers, self._fence = brokers, fence
        self._throttled_until: dict[int, float] = {}
        self._turns: dict[tuple[int, int], asyncio.Lock] = {}

    @property
    def throttled_until(self) -> float:
        return max(list(self._throttled_until.values()), default=-math.inf)

    def attach(self, consumer: AIOKafkaConsumer) -> None:
        client = self._client = consumer._client
        client._bootstrap_servers = self._brokers.layout.informed()
        client._get_conn_lock_value = nullcontext()  # one lock for all would let a frozen broker block the others
        self._plain_connect, client._get_conn = client._get_conn, self._connect
        self._plain_send, client.send = client.send, self._send
        self._all_brokers, client.cluster.brokers = client.cluster.brokers, self._informed_brokers
        self._tending = asyncio.create_task(self._tend())

    def _informed_brokers(self) -> set[Any]:
        layout, known = self._brokers.layout, self._all_brokers()
        informed = layout.informed()
        return {each for each in known if layout.brokers.get(each.nodeId) in informed} or set(known)

    def _is_usable(self, node: int, group: int) -> bool:
        layout = self._brokers.layout
        if group == ConnectionGroup.COORDINATION and layout.coordinator not in (None, node):
            return False
        return node in layout.brokers and layout.brokers[node] not in self._brokers.failures

    async def _connect(self, node: int, *, group: int = ConnectionGroup.DEFAULT) -> Any:
        if not self._is_usable(node, group):
            return None
        try:
            async with asyncio.timeout(_CONNECT_WITHIN_S), self._turns.setdefault((node, group), asyncio.Lock()):
                return await self._plain_connect(node, group=group)
        except (TimeoutError, UserError) as error:
            log.debug("the consumer cannot connect to broker %d: %r", node, error)
            return None

    async def _send(self, node: int, request: Any, *, group: int = ConnectionGroup.DEFAULT) -> Any:
        if isinstance(request, FetchRequest):
            return await self._fetch(node, request)
        sent_at = time.monotonic()
        response = await self._plain_send(node, request, group=group)
        if isinstance(request, HeartbeatRequest | SyncGroupRequest) and not response.error_code:
            self._fence.note_heartbeat(node, sent_at)
        return response

    async def _fetch(self, node: int, request: FetchRequest) -> Any:
        pause_s = self._throttled_until.get(node, -math.inf) - time.monotonic()
        if pause_s > -_FRUGAL_FOR_S:
            request._max_bytes = THROTTLED_FETCH_BYTES
            await asyncio.sleep(max(0, pause_s))
        response = await self._plain_send(node, request, group=_FETCHING)
        if response.throttle_time_ms:
            self._throttled_until[node] = time.monotonic() + response.throttle_time_ms / 1000
            warn_of_quota()
        return response

    async def _tend(self) -> None:
        """End the requests that wait for the wrong broker, and pass on the news of an election."""
        client, leaders = self._client, None
        while True:
            await asyncio.sleep(_TEND_EVERY_S)
            for (node, group), connection in list(client._conns.items()):
                if not self._is_usable(node, group):
                    connection.close()
            if leaders != (leaders := self._brokers.layout.leaders(self._brokers.cluster.spans_topic)):
                client.force_metadata_update()


class Changelog:
    """How much of the table's changelog Faust recovers.

    Faust would recover all partitions or none. It is told that one whose leader is away is empty, and `retry` has it
    try again later.
    """

    def __init__(self, app: faust.App, brokers: Brokers) -> None:
        self._app, self._brokers, self._topic = app, brokers, brokers.cluster.snapshots_topic
        self._extents: dict[int, range] = {}

    def forget(self) -> None:
        self._extents = {}

    def is_read(self, number: int) -> bool:
        recovery = self._app.tables.recovery  # type: ignore[attr-defined]
        recovery.flush_buffers()
        last = recovery.active_offsets.get(TP(self._topic, number))
        return number in self._extents and last is not None and last + 1 >= self._extents[number].stop

    async def retry(self, number: int) -> None:
        if await self._extent(number) is not None and not (self._app.rebalancing or self._app.in_recovery):
            self._app.tables.recovery.signal_recovery_start.set()  # type: ignore[attr-defined]

    async def ends(self, partitions: tuple[TP, ...]) -> dict[TP, int]:
        extents = self._extents = {}
        found = await asyncio.gather(*(self._extent(each.partition) for each in partitions))
        extents.update((each.partition, it) for each, it in zip(partitions, found, strict=True) if it is not None)
        return {each: extents.get(each.partition, range(0)).stop for each in partitions}

    def starts(self, partitions: tuple[TP, ...]) -> dict[TP, int]:
        return {each: self._extents.get(each.partition, range(0)).start for each in partitions}

    async def _extent(self, number: int) -> range | None:
        partition = Log(self._brokers, self._topic, number)
        try:
            async with asyncio.timeout(_CHANGELOG_WITHIN_S):
                return range(await partition.offset_at(START), await partition.offset_at(END))
        except (BrokerUnavailableError, TimeoutError):
            return None


def install(app: faust.App, spans_topic: str, steering: Steering, changelog: Changelog) -> None:
    class Thread(driver.AIOKafkaConsumerThread):
        logger = _faust_log

        def _create_worker_consumer(self, transport: driver.Transport) -> AIOKafkaConsumer:
            steering.attach(consumer := super()._create_worker_consumer(transport))
            return consumer

    class SteeredConsumer(driver.Consumer):
        logger = _faust_log

        def _new_consumer_thread(self) -> Thread:
            return Thread(self, loop=self.loop, beacon=self.beacon)

        async def _getmany(self, active_partitions: set[TP] | None, timeout: float) -> dict[TP, list[Any]]:
            fetched = await super()._getmany(active_partitions, timeout)
            return {tp: batched(records) if tp.topic == spans_topic else records for tp, records in fetched.items()}

        def _to_message(self, tp: TP, record: Any) -> ConsumerMessage:
            if tp.topic == spans_topic:
                return Batch(tp, record, app.consumer_generation_id)
            return super()._to_message(tp, record)

        async def highwaters(self, *partitions: TP) -> Mapping[TP, int]:
            return await changelog.ends(partitions)

        async def earliest_offsets(self, *partitions: TP) -> Mapping[TP, int]:
            return changelog.starts(partitions)

        async def seek_to_committed(self) -> Mapping[TP, int]:
            return {}  # nothing is ever committed

    class IdleProducer(driver.Producer):
        logger = _faust_log

        async def on_start(self) -> None:
            """Faust has nothing to write, so it need not wait for a broker."""

    class Transport(driver.Transport):
        Consumer, Producer = SteeredConsumer, IdleProducer

    app.transport = app.producer_transport = Transport(app.conf.broker_consumer, app, loop=app.loop)
