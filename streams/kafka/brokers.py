"""A cluster's brokers, any one of which may be frozen, cut off or behind the times.

The libraries' clients ask one broker at random, wait for it and believe it, and they spin or time out under a quota.
Here all brokers are asked at once, and a request waits only while its broker answers and is still the right one.
"""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from kafka import errors
from kafka.protocol.metadata import FindCoordinatorRequest, MetadataRequest

from spanjoin.streams.common.address import Address
from spanjoin.streams.common.errors import UserError
from spanjoin.streams.kafka.cluster import BrokerUnavailableError, Cluster
from spanjoin.streams.kafka.layout import Layout, Leader, Report
from spanjoin.streams.kafka.link import Link

T = TypeVar("T")

PATIENCE_S = 8
ELECTION_PATIENCE_S = 45
_ANSWER_WITHIN_S = 6
_TRANSFER_WITHIN_S = 40
_STRAGGLER_S = 0.5
_RETRY_S = 0.25


class Brokers:
    """Keeps track of `topics` and the coordinator of `group`. Use it on one event loop."""

    def __init__(self, cluster: Cluster, *topics: str, group: str | None = None) -> None:
        self.cluster, self._topics, self._group = cluster, topics, group
        self.layout = Layout({})
        """The last in which any broker answered."""
        self.failures: dict[str, UserError] = {}
        """By address, for each broker that did not answer the last time."""
        self.is_reachable = False
        self._seeds = cluster.address.split(",")
        self._links: dict[tuple[str, str], Link] = {}
        self._questions: dict[str, asyncio.Task[Report | None]] = {}
        self._survey: asyncio.Task[Layout | UserError] | None = None
        self._surveyed_at = 0.0

    @property
    def is_old(self) -> bool:
        return any(link.is_old for link in self._links.values())

    async def survey(self, max_age_s: float = 0) -> Layout:
        """Ask all brokers, unless that is under way or was done lately. Raises `UserError` if none answers."""
        if not self._survey or (self._survey.done() and time.monotonic() - self._surveyed_at >= max_age_s):
            self._survey, self._surveyed_at = asyncio.create_task(self._ask_all()), time.monotonic()
        if isinstance(outcome := await asyncio.shield(self._survey), UserError):
            raise type(outcome)(*outcome.args)
        return outcome

    async def ask(self, address: str, request: Any) -> Any:
        return await self._link(address, "requests").ask(request, _ANSWER_WITHIN_S)

    async def ask_controller(self, request: Any) -> list[Any]:
        """One answer or more to a `request` that is safe to repeat.

        A broker that passes it on to a lost controller is stuck for 30 s from then, although another was elected. So
        after one has failed all are asked at once: in turn, their waits would add up to more than `persist` allows.
        """
        layout = self.layout
        informed = layout.informed()
        named = layout.brokers.get(layout.reports[random.choice(informed)].controller, "")
        try:
            return [await self.ask(named if named in layout.reports else informed[0], request)]
        except BrokerUnavailableError:
            outcomes = await asyncio.gather(*(self.ask(each, request) for each in informed), return_exceptions=True)
            if answers := [outcome for outcome in outcomes if not isinstance(outcome, BaseException)]:
                return answers
            raise

    async def ask_leader(self, topic: str, partition: int, leader: Leader, request: Any, lane: str) -> Any:
        """Each `lane` is a connection. A quota that mutes one, or a long transfer, holds up no other."""
        address = self.layout.brokers.get(leader.node)

        def check() -> str:
            latest = self.layout.leaders(topic).get(partition)
            if address is None or latest is None or latest.node != leader.node:
                raise BrokerUnavailableError(f"partition {partition} of {topic} has no leader; check the brokers")
            if failure := self.failures.get(address):
                raise BrokerUnavailableError(str(failure))
            return address

        answer = asyncio.create_task(self._link(check(), lane).ask(request, _TRANSFER_WITHIN_S))
        try:
            while not (await asyncio.wait([answer], timeout=1))[0]:
                await self.survey(max_age_s=1)
                if not answer.done():
                    check()
            return answer.result()
        finally:
            _abandon(answer)

    async def persist(self, attempt: Callable[[], Awaitable[T]], patience_s: float = PATIENCE_S) -> T:
        """Repeat `attempt` for `patience_s` if no broker answers, and otherwise for as long as an election can take."""
        failed_at = None
        while True:
            try:
                if failed_at or not self.is_reachable:
                    await self.survey()
                return await attempt()
            except BrokerUnavailableError:
                failed_at = failed_at or time.monotonic()
                if time.monotonic() - failed_at >= (ELECTION_PATIENCE_S if self.is_reachable else patience_s):
                    raise
            await asyncio.sleep(_RETRY_S)

    async def close(self) -> None:
        tasks = [*self._questions.values(), *([self._survey] if self._survey else [])]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        for link in self._links.values():
            link.close()
        await asyncio.sleep(0.01)  # lets the sockets close

    def _link(self, address: str, lane: str) -> Link:
        if (address, lane) not in self._links:
            self._links[address, lane] = Link(self.cluster, address)
        return self._links[address, lane]

    async def _ask_all(self) -> Layout | UserError:
        """Wait for most brokers, and a little for the rest. One that still owes an answer is not asked again."""
        asked: dict[str, asyncio.Task[Report | None]] = {}
        layout, deadline = Layout({}), None
        while True:
            for address in (*self._seeds, *(layout.brokers or self.layout.brokers).values()):
                if address not in asked and (address not in self._questions or self._questions[address].done()):
                    asked[address] = self._questions[address] = asyncio.create_task(self._question(address))
            pending = [task for task in asked.values() if not task.done()]
            if pending:
                timeout_s = deadline and max(0, deadline - time.monotonic())
                if not (await asyncio.wait(pending, timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED))[0]:
                    break
            reports = {address: report for address, task in asked.items() if task.done() and (report := task.result())}
            layout = Layout(reports, self._surveyed_at)
            if not pending:
                break
            if not deadline and layout.is_majority(len(layout.reports)):
                deadline = time.monotonic() + _STRAGGLER_S
        self.is_reachable = bool(layout.reports)
        if not self.is_reachable:
            return self._cause(layout)
        self.layout = layout
        return layout

    def _cause(self, layout: Layout) -> UserError:
        failures = [self.failures[each] for each in layout.brokers.values() or self._seeds if each in self.failures]
        nobody = BrokerUnavailableError(f"no broker at {self.cluster.address} is ready; check the brokers")
        cause = min(failures, key=lambda failure: isinstance(failure, BrokerUnavailableError), default=nobody)
        text = str(cause)
        if layout.brokers:
            text += f". {self.cluster.address} answers, and gives that address as an advertised listener"
        # A login that has worked may work again, once its token or certificate has been renewed.
        return BrokerUnavailableError(text) if self.layout.reports else type(cause)(text)

    async def _question(self, address: str) -> Report | None:
        link = self._link(address, "survey")
        topics = [MetadataRequest.MetadataRequestTopic(name=name) for name in self._topics]
        try:
            answer = await link.ask(MetadataRequest(topics=topics, allow_auto_topic_creation=False), _ANSWER_WITHIN_S)
            report = _report(answer)
            if self._group:
                found = await link.ask(FindCoordinatorRequest(key=self._group, key_type=0), _ANSWER_WITHIN_S)
                if found.error_code == errors.GroupAuthorizationFailedError.errno:
                    report = report._replace(denied=report.denied | {f"join the consumer group {self._group}"})
                report = report._replace(coordinator=-1 if found.error_code else found.node_id)
        except UserError as error:
            self.failures[address] = error
            return None
        self.failures.pop(address, None)
        return report


def _report(metadata: Any) -> Report:
    topics, denied = {}, set()
    for topic in metadata.topics:
        topic_id = topic.topic_id.hex if topic.topic_id and topic.topic_id.int else ""
        topics[topic.name] = {
            each.partition_index: Leader(each.leader_epoch, each.leader_id, topic_id) for each in topic.partitions
        }
        if topic.error_code == errors.TopicAuthorizationFailedError.errno:
            denied.add(f"use the topic {topic.name}")
    brokers = {broker.node_id: str(Address(broker.host, broker.port)) for broker in metadata.brokers}
    return Report(brokers, topics, metadata.controller_id, denied=frozenset(denied))


def _abandon(task: asyncio.Task[Any]) -> None:
    if not task.cancel() and not task.cancelled():
        task.exception()  # or asyncio would log it
