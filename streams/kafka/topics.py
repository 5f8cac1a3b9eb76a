"""Creating the topics. Those that exist are only looked at, so they need no admin rights."""

import asyncio
import functools
import logging
import random
from contextlib import closing

from kafka import errors
from kafka.admin import ConfigResourceType
from kafka.protocol.admin import CreateTopicsRequest, DescribeConfigsRequest

from spanjoin.streams.common.errors import UserError
from spanjoin.streams.formats.envelope import MAX_RECORD_BYTES
from spanjoin.streams.kafka.brokers import PATIENCE_S, Brokers
from spanjoin.streams.kafka.connect import BrokerUnavailableError, Cluster, Session
from spanjoin.streams.kafka.layout import Layout

log = logging.getLogger(__name__)

_Settings = dict[str, object]

_BATCH_OVERHEAD_BYTES = 2**16
_MAX_REPLICAS = 3
_SECOND_LOOK_S = 0.2
_MISMATCH_LOOKS = 15
# The join's timeouts run on record timestamps, which must come from one clock.
_BROKER_TIME: _Settings = {"message.timestamp.type": "LogAppendTime"}
_COMPACTED: _Settings = {"cleanup.policy": "compact"}
# Managed services refuse some settings. Each list goes from what is best to what is needed.
_SPANS = [
    _BROKER_TIME | {"max.message.bytes": MAX_RECORD_BYTES + _BATCH_OVERHEAD_BYTES},
    _BROKER_TIME | {"max.message.bytes": MAX_RECORD_BYTES},
    _BROKER_TIME,
]
# Only closed segments are compacted, and a recovery reads all that is left.
_SNAPSHOTS = [_COMPACTED | {"segment.bytes": 16 * 2**20, "segment.ms": 600_000}, _COMPACTED]


def ensure_topics(cluster: Cluster, *, for_worker: bool = False, patience_s: float = PATIENCE_S) -> int:
    """Create the spans topic and, `for_worker`, those that a worker writes. Returns the spans' partition count."""
    topics = cluster.topics if for_worker else (cluster.spans_topic,)
    with closing(Session(cluster, *topics, group=cluster.prefix if for_worker else None)) as session:
        ensure = _ensure_all if for_worker else ensure_spans
        return session.run(session.brokers.persist(functools.partial(ensure, session.brokers), patience_s))


async def ensure_spans(brokers: Brokers) -> int:
    cluster = brokers.cluster
    check_rights(brokers.layout)
    choices = [settings | _retention(cluster) for settings in _SPANS]
    partitions = await _ensure(brokers, cluster.spans_topic, cluster.partitions, choices)
    if await _setting(brokers, cluster.spans_topic, "message.timestamp.type") == "CreateTime":
        warn_of_create_time(cluster.spans_topic)
    if brokers.is_old:
        _warn_once(f"the broker at {cluster.address} is older than Kafka 2.4, which is not supported; upgrade it")
    return partitions


def check_rights(layout: Layout) -> None:
    """Faust would wait in silence for a group that it may not join."""
    for report in layout.reports.values():
        if report.denied:
            raise UserError(f"this user may not {max(report.denied)}; check this user's ACLs, and --topic-prefix")


def warn_of_create_time(topic: str) -> None:
    _warn_once(
        f"{topic} has message.timestamp.type=CreateTime, so a sender whose clock is wrong can make requests expire "
        "early or late; set it to LogAppendTime"
    )


def partitions_changed(cluster: Cluster, spans: int, snapshots: int) -> UserError:
    return UserError(
        f"{cluster.spans_topic} has {spans} partitions, but the state was kept for {snapshots}. A changed partition "
        "count moves services away from their state; go on under a new --topic-prefix, or stop the workers and delete "
        f"both {cluster.spans_topic} and {cluster.snapshots_topic}"
    )


async def confirm_partitions(brokers: Brokers) -> int:
    """The partition count of the spans and the snapshots. They differ only if all brokers keep saying so."""
    topics = brokers.cluster.spans_topic, brokers.cluster.snapshots_topic
    for _ in range(_MISMATCH_LOOKS):
        spans, snapshots = (len(brokers.layout.leaders(topic)) for topic in topics)
        if spans == snapshots > 0:
            return spans
        if not (spans and snapshots and all(map(brokers.layout.is_certain, topics))):
            raise BrokerUnavailableError(f"the brokers do not agree on the partitions of {' and '.join(topics)} yet")
        await asyncio.sleep(_SECOND_LOOK_S)
        await brokers.survey()
    raise partitions_changed(brokers.cluster, spans, snapshots)


async def _ensure_all(brokers: Brokers) -> int:
    cluster = brokers.cluster
    partitions = await ensure_spans(brokers)
    await _ensure(brokers, cluster.requests_topic, partitions, [_retention(cluster)])
    await _ensure(brokers, cluster.dead_letters_topic, 1, [_retention(cluster)])
    await _ensure(brokers, cluster.snapshots_topic, partitions, _SNAPSHOTS)
    if (policy := await _setting(brokers, cluster.snapshots_topic, "cleanup.policy")) not in (None, "compact"):
        _warn_once(
            f"{cluster.snapshots_topic} has cleanup.policy={policy}, so retention can delete the only snapshot of a "
            "quiet partition, and without compaction a recovery reads every old one; set it to compact"
        )
    return await confirm_partitions(brokers)


@functools.cache
def _warn_once(text: str) -> None:
    log.warning("%s", text)


def _retention(cluster: Cluster) -> _Settings:
    return {"retention.ms": round(cluster.retention_s * 1000)} if cluster.retention_s else {}


async def _ensure(brokers: Brokers, topic: str, partitions: int, choices: list[_Settings]) -> int:
    """Brokers learn of a new topic one by one, and even bit by bit, so an unexpected count is read again."""
    if not (found := len(brokers.layout.leaders(topic))):
        await _create(brokers, topic, partitions, choices)
        found = len((await brokers.survey()).leaders(topic))
    for _ in range(_MISMATCH_LOOKS):
        if found == partitions:
            return found
        await asyncio.sleep(_SECOND_LOOK_S)
        earlier, found = found, len((await brokers.survey()).leaders(topic))
        if found == earlier > 0:
            return found
    raise BrokerUnavailableError(f"the brokers do not know the new topic {topic} yet; check that they are well")


async def _create(brokers: Brokers, topic: str, partitions: int, choices: list[_Settings]) -> None:
    cluster, layout = brokers.cluster, brokers.layout
    if brokers.is_old and not cluster.replication_factor:
        hint = "upgrade it; to go on with it unsupported, give --replication-factor"
        raise UserError(f"cannot create {topic}: the broker at {cluster.address} is older than Kafka 2.4; {hint}")
    replicas = cluster.replication_factor or min(_MAX_REPLICAS, len(layout.brokers))
    kind = CreateTopicsRequest.CreatableTopic
    for settings in choices:
        configs = [kind.CreatableTopicConfig(name=name, value=str(value)) for name, value in settings.items()]
        wanted = kind(name=topic, num_partitions=partitions, replication_factor=replicas, configs=configs)
        request = CreateTopicsRequest(topics=[wanted], timeout_ms=5000)
        results = [answer.topics[0] for answer in await brokers.ask_controller(request)]
        result = min(results, key=lambda each: (errors.for_code(each.error_code).retriable, each.error_code != 0))
        problem = errors.for_code(result.error_code)
        if problem not in (errors.PolicyViolationError, errors.InvalidConfigurationError, errors.InvalidRequestError):
            break
    text = f"cannot create the topic {topic}: {result.error_message or problem.message}"
    if problem is errors.NoError:
        said = "".join(f", {name}={value}" for name, value in settings.items() if settings is not choices[0])
        log.info("created the topic %s (partitions=%d, replicas=%d%s)", topic, partitions, replicas, said)
    elif problem.retriable:
        raise BrokerUnavailableError(f"{text}; check that the brokers are well")
    elif problem is not errors.TopicAlreadyExistsError:  # another command was quicker
        too_few_brokers = problem is errors.InvalidReplicationFactorError
        raise UserError(f"{text}; {'lower --replication-factor' if too_few_brokers else 'have it made beforehand'}")


async def _setting(brokers: Brokers, topic: str, name: str) -> str | None:
    """None if this user may not know it."""
    resource = DescribeConfigsRequest.DescribeConfigsResource(
        resource_type=ConfigResourceType.TOPIC, resource_name=topic, configuration_keys=[name]
    )
    response = await brokers.ask(random.choice(brokers.layout.informed()), DescribeConfigsRequest(resources=[resource]))
    return next((each.value for each in response.results[0].configs if each.name == name), None)
