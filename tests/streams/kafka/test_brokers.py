import asyncio

import pytest

from spanjoin.streams.kafka.brokers import Brokers
from spanjoin.streams.kafka.cluster import BrokerUnavailableError, Cluster
from spanjoin.streams.kafka.layout import Layout, Report

ADDRESSES = dict(enumerate("abc"))


class Forwarders(Brokers):
    """Three brokers that name "b" as the controller. Those that are `stuck` do not answer."""

    def __init__(self, stuck):
        super().__init__(Cluster("a"))
        self.layout = Layout(dict.fromkeys(ADDRESSES.values(), Report(ADDRESSES, {}, controller=1)))
        self.stuck, self.turns, self._waiting = stuck, [], 0

    async def ask(self, address, request):
        if not self._waiting:
            self.turns.append("")
        self.turns[-1] += address
        self._waiting += 1
        await asyncio.sleep(0)
        self._waiting -= 1
        if address in self.stuck:
            raise BrokerUnavailableError(f"{address} does not answer")
        return f"{address} did {request}"


def test_a_controller_that_answers_is_the_only_one_asked():
    brokers = Forwarders(stuck="ac")
    assert asyncio.run(brokers.ask_controller("it")) == ["b did it"]
    assert brokers.turns == ["b"]


def test_another_broker_answers_for_one_that_is_stuck():
    assert asyncio.run(Forwarders(stuck="ab").ask_controller("it")) == ["c did it"]


def test_the_waits_of_stuck_brokers_run_side_by_side():
    brokers = Forwarders(stuck="abc")
    with pytest.raises(BrokerUnavailableError, match="b does not answer"):
        asyncio.run(brokers.ask_controller("it"))
    assert brokers.turns == ["b", "abc"]
