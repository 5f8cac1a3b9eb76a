"""Bytewax, with recovery on. Arguments: broker, input topic, output topic, state directory."""

import sys
from datetime import timedelta
from pathlib import Path
from typing import Any

from bytewax import operators as op
from bytewax.connectors.kafka import KafkaSink, KafkaSinkMessage, KafkaSource
from bytewax.dataflow import Dataflow
from bytewax.recovery import RecoveryConfig, init_db_dir
from bytewax.run import cli_main

from benchmarks.peers.join import Milestone, milestones, step


def _keyed(records: list[Any]) -> list[tuple[str, Milestone]]:
    return [(f"{record.key!r}/{each.request_id}", each) for record in records for each in milestones(record.value)]


def _messages(joined: list[tuple[str, bytes | None]]) -> list[Any]:
    return [KafkaSinkMessage(None, answer) for _, answer in joined if answer]


def main(broker: str, source: str, sink: str, state_dir: str) -> None:
    flow = Dataflow("join")
    # By default the client pauses for a second whenever its queue has filled up.
    spans = KafkaSource([broker], [source], batch_size=5000, add_config={"fetch.queue.backoff.ms": "10"})
    keyed = op.flat_map_batch("milestones", op.input("spans", flow, spans), _keyed)
    answers = op.flat_map_batch("messages", op.stateful_map("join", keyed, step), _messages)
    op.output("answers", answers, KafkaSink([broker], sink))
    init_db_dir(Path(state_dir), 1)
    recovery = RecoveryConfig(Path(state_dir), backup_interval=timedelta(0))
    cli_main(flow, epoch_interval=timedelta(seconds=10), recovery_config=recovery)


if __name__ == "__main__":
    main(*sys.argv[1:])
