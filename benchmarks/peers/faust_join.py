"""Plain Faust, with a table and its changelog. Arguments: broker, input topic, output topic, state directory."""

import sys

import faust

from benchmarks.peers.join import milestones, step


def main(broker: str, source: str, sink: str, state_dir: str) -> None:
    app = faust.App(
        source,
        broker=f"kafka://{broker}",
        datadir=state_dir,
        store="memory://",
        topic_partitions=1,
        producer_linger=0.02,
        web_enabled=False,
    )
    spans, answers = (app.topic(name, key_serializer="raw", value_serializer="raw") for name in (source, sink))
    open_requests = app.Table("open-requests")

    @app.agent(spans)
    async def join(stream: faust.StreamT[bytes]) -> None:
        async for service, value in stream.items():
            for milestone in milestones(value):
                key = f"{service!r}/{milestone.request_id}"
                before = open_requests.get(key)
                after, answer = step(before, milestone)
                if answer:
                    del open_requests[key]
                    await answers.send(value=answer)
                elif after is not before:
                    open_requests[key] = after

    faust.Worker(app, loglevel="warning", quiet=True).execute_from_commandline()


if __name__ == "__main__":
    main(*sys.argv[1:])
