"""The worker as a process: its server, its wait for the broker, and how it ends.

Faust runs on a thread of its own, since neither its start nor its stop can be relied on to return while the broker is
away. The main thread only waits, and so can always end the process.
"""

import asyncio
import gc
import logging
import os
import sys
import tempfile
import threading

from aiokafka import errors as kafka_errors

from spanjoin.streams.common.address import Address
from spanjoin.streams.common.allocation import expect_many_rows
from spanjoin.streams.common.errors import UserError
from spanjoin.streams.common.shutdown import stop_event
from spanjoin.streams.kafka.connect import wait_for_broker
from spanjoin.streams.kafka.topics import ensure_topics
from spanjoin.streams.replay.sources import topic_source
from spanjoin.streams.report.invocation import Invocation
from spanjoin.streams.report.live import LivePage
from spanjoin.streams.serve.exporter import Endpoints, serve
from spanjoin.streams.worker.agent import Agent, FaustError, Setup
from spanjoin.streams.worker.situation import situation
from spanjoin.streams.worker.status import Status

log = logging.getLogger(__name__)

_GRACE_S = 4


def run(setup: Setup, listen: Address) -> None:
    """Work until SIGTERM or Ctrl-C."""
    _prepare(setup)
    status = Status()
    invocation = Invocation(topic_source(setup.cluster, setup.cluster.spans_topic), setup.rules)
    pages = {"/": LivePage("worker", invocation, lambda: situation(status, setup.cluster)).render}
    work = _AgentThread(setup, status)
    with serve(listen, Endpoints(status.samples, status.unhealthy, status.unready, pages)) as address:
        log.info("serving http://%s/ and http://%s/metrics", address, address)
        failure = work.run()
    if failure and isinstance(failure.__cause__, kafka_errors.TopicAuthorizationFailedError):
        failure = UserError(f"the broker denies access ({failure.__cause__}); check this user's ACLs")
    if isinstance(failure, FaustError | kafka_errors.KafkaError):
        if not work.was_told_to_stop:
            log.warning("starting afresh after a failure of the Kafka client: %s", failure)
            os.execv(sys.executable, sys.orig_argv)
        failure = None
    # Python's exit waits for Faust's consumer thread, which may never end.
    last_resort = threading.Timer(1, os._exit, [1 if failure else 0])
    last_resort.daemon = True
    last_resort.start()
    if failure:
        raise failure


def _prepare(setup: Setup) -> None:
    try:
        setup.state_dir.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=setup.state_dir).close()
    except OSError as error:
        raise UserError(f"cannot write to {setup.state_dir}: {error.strerror}; choose another --state-dir") from error
    # These log tracebacks for every passing failure. What matters of them is reported in one line.
    for name in ("faust", "mode", "aiokafka", "asyncio"):
        logging.getLogger(name).setLevel(logging.INFO if log.isEnabledFor(logging.DEBUG) else logging.CRITICAL)
    gc.freeze()
    expect_many_rows()


class _AgentThread:
    def __init__(self, setup: Setup, status: Status) -> None:
        self._setup, self._status = setup, status
        self._stop = stop_event()
        self._failure: BaseException | None = None
        self._loop, self._stop_agent = asyncio.new_event_loop(), asyncio.Event()

    def run(self) -> BaseException | None:
        """Return when asked to stop, or with the first failure."""
        thread = threading.Thread(target=self._work, name="faust", daemon=True)
        thread.start()
        self._stop.wait()
        if self._failure:
            self._stop.clear()  # so that a signal which comes from now on is noticed
        # Faust's consumer thread ends with a traceback if it is stopped during an outage.
        threading.excepthook = lambda failed: log.debug("Faust did not stop cleanly: %r", failed.exc_value)
        self._loop.call_soon_threadsafe(self._stop_agent.set)
        thread.join(_GRACE_S)
        return self._failure

    @property
    def was_told_to_stop(self) -> bool:
        return self._stop.is_set()

    def _fail(self, error: BaseException) -> None:
        if not (self._stop.is_set() or self._failure):
            self._failure = error
            self._stop.set()

    def _work(self) -> None:
        try:
            cluster = self._setup.cluster
            if partitions := wait_for_broker(lambda: ensure_topics(cluster, for_worker=True, patience_s=0), self._stop):
                asyncio.set_event_loop(self._loop)
                self._loop.run_until_complete(self._run_agent(partitions))
        except BaseException as error:
            self._fail(error)

    async def _run_agent(self, partitions: int) -> None:
        self._status.partition_count = partitions
        await Agent(self._setup, partitions, self._status, self._fail).run(self._stop_agent)
