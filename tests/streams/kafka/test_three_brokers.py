"""One cluster of three brokers, of which one at a time is frozen, deposed or cut off."""

import itertools
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import pytest
from kafka.protocol.admin import ElectionType

from benchmarks import chaos
from benchmarks.cluster import three_brokers
from benchmarks.fleet import Fleet
from spanjoin.streams.kafka.connect import Cluster, connect
from spanjoin.streams.kafka.publish import partition_of
from spanjoin.streams.kafka.topics import ensure_topics
from tests.support import captures
from tests.support.kafka import produce, require_local_kafka
from tests.support.processes import get, run, scrape
from tests.support.waiting import wait_for
from tests.support.worker import TTFT_COUNT, request_spans, running_worker, send


@pytest.fixture(scope="module")
def started():
    require_local_kafka()
    with three_brokers() as trio:
        yield trio


@pytest.fixture
def trio(started):
    wait_for(started.is_whole, "three brokers in sync")
    return started


def leaders(trio, prefix):
    topic = f"{prefix}.spans"
    return {number: leader.node for number, leader in trio.layout(topic).leaders(topic).items()}


def coordinator(trio):
    return wait_for(lambda: trio.layout().coordinator, "a coordinator")


def service_in(partition, partitions=3):
    names = (f"service-{number}" for number in itertools.count())
    return next(name for name in names if partition_of(name.encode(), partitions) == partition)


def services(worker):
    return {sample.labels["service"] for sample in scrape(worker.address).select(TTFT_COUNT)}


@contextmanager
def sampling(look):
    """Yields a list, which gets what `look` returns several times a second."""
    seen, stop = [], threading.Event()

    def sample():
        while not stop.wait(0.2):
            seen.append(look())

    with ThreadPoolExecutor(1) as thread:
        sampled = thread.submit(sample)
        try:
            yield seen
        finally:
            stop.set()
            sampled.result()


def ship(address, prefix, service, state_dir):
    options = ("--broker", address, "--topic-prefix", prefix, "--service", service, "--state-dir", state_dir)
    return run("ship", captures.capture("mindie-linked") / "prof", "--once", *options)


def test_a_frozen_broker_hides_only_its_partitions_and_fails_no_command(trio, prefix, tmp_path):
    with running_worker(trio.address, prefix, "--partitions", "3") as worker:
        names = {leader: service_in(number) for number, leader in leaders(trio, prefix).items()}
        for name in names.values():
            worker.send(name, request_spans("before"))
        worker.wait_for_total(TTFT_COUNT, 3)
        victim = min(names.keys() - {coordinator(trio)})
        address = f"{trio.addresses[victim]},{trio.address}"
        record = ("record", "--broker", address, "--topic-prefix", prefix, "--out", tmp_path / "saved")

        with (
            trio.frozen(trio.brokers[victim]),
            sampling(lambda: services(worker)) as seen,
            ThreadPoolExecutor() as pool,
        ):
            commands = [pool.submit(ship, address, prefix, names[victim], tmp_path), pool.submit(run, *record)]
            wait_for(lambda: worker.total(TTFT_COUNT, service=names[victim]) > 1, "what was shipped meanwhile")
            for command in commands:
                command.result()
        others = set(names.values()) - {names[victim]}
        assert any(shown == others for shown in seen)
        assert sum(shown >= others for shown in seen) > 0.9 * len(seen)  # a starved machine may miss a heartbeat


def test_a_worker_that_is_cut_from_the_coordinator_alone_gives_way(trio, prefix):
    cluster, boss = Cluster(trio.address, prefix), coordinator(trio)
    with connect(cluster) as admin:
        elsewhere = {"assignments": {0: list(trio.brokers.keys() - {boss})}}
        admin.create_topics(dict.fromkeys(cluster.topics, elsewhere), wait_for_metadata=True)

    with running_worker(trio.address, prefix) as first:
        first.send("chat", request_spans("r"))
        first.wait_for_total(TTFT_COUNT, 1)
        with trio.network.cut(first, trio.brokers[boss]), running_worker(trio.address, prefix) as second:
            second.wait_for_total(TTFT_COUNT, 1)
            assert not services(first)
            assert get(first.address, "/readyz")[0] == 503
        first.wait_for_total(TTFT_COUNT, 1)


def test_a_deposed_leader_and_coordinator_costs_no_state_and_hides_no_new_topic(trio, prefix):
    with running_worker(trio.address, prefix, "--partitions", "3") as worker:
        victim = coordinator(trio)
        number = next(number for number, leader in leaders(trio, prefix).items() if leader == victim)
        name, others = service_in(number), ",".join(a for node, a in trio.addresses.items() if node != victim)
        worker.send(name, request_spans("before"))
        worker.wait_for_total(TTFT_COUNT, 1)

        with trio.deposed(trio.brokers[victim]), sampling(lambda: worker.total(TTFT_COUNT)) as seen:
            wait_for(lambda: leaders(trio, prefix)[number] != victim, "a new leader")
            for count in (2, 3):
                send(others, prefix, name, request_spans(f"r{count}", at_s=5 * count))
                worker.wait_for_total(TTFT_COUNT, count)
            fresh = [Cluster(trio.addresses[victim], f"{prefix}-{n}", partitions=4) for n in range(2)]
            assert [ensure_topics(each, for_worker=True) for each in fresh] == [4, 4]
            with connect(Cluster(others)) as admin:
                [group] = admin.describe_groups([prefix]).values()
            assert len(group["members"]) == 1  # it has moved to the new coordinator
        shown = [count for count in seen if count]
        assert shown == sorted(shown)
        assert "rebuilt" not in worker.process.output


def active_controller(trio):
    with connect(Cluster(trio.address)) as admin:
        return admin.describe_metadata_quorum()["topics"][0]["partitions"][0]["leader_id"]


@contextmanager
def dropped(trio, victim):
    """Depose it, and wait until the other two have gone on without it."""
    others = {node: address for node, address in trio.addresses.items() if node != victim}

    def is_dropped():
        reports = trio.layout().reports
        return all(address in reports and reports[address].brokers == others for address in others.values())

    with trio.deposed(trio.brokers[victim]):
        wait_for(is_dropped, f"the other two to go on without broker {victim}")
        yield
    wait_for(trio.is_whole, "its return")


def test_topics_are_made_while_brokers_still_turn_to_a_lost_controller(trio, prefix):
    """The cut must part it from a voter that has reconnected too, or it would keep its quorum and fence the others."""
    with dropped(trio, min(trio.brokers.keys() - {active_controller(trio)})):
        pass
    for number in range(3):  # after which the brokers have a connection to the controller
        ensure_topics(Cluster(trio.address, f"{prefix}-{number}", partitions=1), for_worker=True)

    with dropped(trio, active_controller(trio)):
        assert ensure_topics(Cluster(trio.address, prefix, partitions=2), for_worker=True) == 2


def test_a_partition_with_no_leader_holds_up_no_other_and_only_its_truncation_costs_state(trio, prefix):
    cluster = Cluster(trio.address, prefix)
    boss = coordinator(trio)
    ahead, behind = trio.brokers.keys() - {boss}
    with connect(cluster) as admin:
        settings = {"min.insync.replicas": "1", "message.timestamp.type": "LogAppendTime"}
        placed = {"assignments": {0: [ahead, behind], 1: [boss, behind]}, "configs": settings}
        admin.create_topics({cluster.spans_topic: placed}, wait_for_metadata=True)
        saved = {"assignments": {0: [ahead], 1: [boss]}, "configs": settings}
        admin.create_topics({cluster.snapshots_topic: saved}, wait_for_metadata=True)

    def append(service, partition, numbers):
        records = [(service.encode(), json.dumps(request_spans(f"r{n}", at_s=n)).encode()) for n in numbers]
        produce(trio.addresses[boss], cluster.spans_topic, records, partition)

    append("steady", 1, range(2))
    with ExitStack() as outage:
        with trio.killed(trio.brokers[behind], gently=True):
            with running_worker(trio.address, prefix) as worker:
                append("lost", 0, range(3))
                worker.wait_for_total(TTFT_COUNT, 5)
            outage.enter_context(trio.killed(trio.brokers[ahead]))  # before the other can catch up
        with running_worker(trio.address, prefix, ready=False) as worker:
            worker.wait_for_total(TTFT_COUNT, 2, service="steady")
            assert get(worker.address, "/readyz") == (503, "waiting for the leader of partition 0\n")
            with connect(cluster) as admin:
                admin.elect_leaders(ElectionType.UNCLEAN, {cluster.spans_topic: [0]})
            append("regrown", 0, range(20))
            outage.close()  # which brings the snapshot back

            worker.wait_for_total(TTFT_COUNT, 20, service="regrown")
            assert services(worker) == {"steady", "regrown"}
            assert "lost its records from offset 0 on in an unclean election" in worker.process.output


def test_new_topics_have_three_replicas(trio, prefix):
    ensure_topics(cluster := Cluster(trio.address, prefix, partitions=1), for_worker=True)
    with connect(cluster) as admin:
        admin.wait_for_topics(cluster.topics)
        topics = admin.describe_topics(cluster.topics)
    assert [len(topic["partitions"][0]["replica_nodes"]) for topic in topics] == [3] * 4


def test_the_pipeline_stays_exact_through_one_fault_of_every_kind(trio, tmp_path):
    with closing(Fleet(trio.address, chaos.PARTITIONS, tmp_path)) as fleet:
        run = chaos.Chaos(fleet, trio, seed=1, services=2, longest_pause_s=12)
        report, problems = chaos.exercise(run, faults=16, interval_s=1.5, requests=300, requests_per_s=8)
    assert not problems, report
    assert set(run.done.values()) == {1}
    assert len(run.done) == 16
