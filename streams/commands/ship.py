"""`spanjoin ship`"""

import logging
from contextlib import ExitStack
from pathlib import Path

import click

from spanjoin.processors.metrics.catalog import Sample
from spanjoin.streams.common.address import Address
from spanjoin.streams.common.allocation import expect_many_rows
from spanjoin.streams.common.errors import UserError
from spanjoin.streams.common.options import group_name, listen_option, moment, option, service_option, size
from spanjoin.streams.common.shutdown import stop_event
from spanjoin.streams.follow.shipper import Shipper
from spanjoin.streams.kafka.connect import Cluster
from spanjoin.streams.kafka.options import kafka_options
from spanjoin.streams.profiler.cursors import default_state_dir
from spanjoin.streams.profiler.rotate import DiskPolicy
from spanjoin.streams.receiver.options import Listener, otlp_options
from spanjoin.streams.serve.exporter import Endpoints, serve

log = logging.getLogger(__name__)

_PATH = click.Path(path_type=Path, readable=False)


@click.command()
@click.argument("directory", metavar="[DIR]", type=_PATH, required=False)
@service_option
@option(
    "--group",
    type=group_name,
    metavar="NAME",
    help="Lets a service use several workers. Hosts that share requests, as prefill and decode do, need one group.",
)
@option("--once", is_flag=True, help="Send what is there, mark the end, and exit.")
@option(
    "--since",
    type=moment,
    metavar="TIME",
    help="With no saved position, skip the rows before this: now, an age such as 15m, or an ISO date.",
)
@option(
    "--keep",
    type=click.Choice(["all", "metrics"], case_sensitive=False),
    default="all",
    help="Which rows to send. 'metrics' is cheaper and gives the same metrics, but some reports need all.",
)
@option("--state-dir", type=_PATH, metavar="DIR", help="Holds the cursors. [default: ~/.local/state/spanjoin]")
@listen_option(None)
@option(
    "--profiler-config",
    type=_PATH,
    metavar="FILE",
    help="The server's SERVICE_PROF_CONFIG_PATH. Lets ship switch profiling off and on, for the next two options.",
)
@option(
    "--rotate-at",
    type=size,
    metavar="SIZE",
    help="Start new files when the current ones reach this size, and delete closed ones that the broker has in full.",
)
@option("--min-free", type=size, metavar="SIZE", help="Leave profiling off below this much free disk. [default: 1GB]")
@otlp_options
@kafka_options()
def ship(
    directory: Path | None,
    otlp: Listener | None,
    cluster: Cluster,
    service: str,
    group: str | None,
    once: bool,
    since: int | None,
    keep: str,
    state_dir: Path | None,
    listen: Address | None,
    profiler_config: Path | None,
    rotate_at: int | None,
    min_free: int | None,
) -> None:
    """Follow the probe's or profiler's files under DIR, or take OTLP traces, and publish their spans to Kafka.

    It runs on the serving host and takes no lock that could disturb the profiler. Prompt text and token ids are
    removed before anything is sent.
    """
    if otlp and once:
        raise UserError("--once does not stay to take exports; leave out --otlp-listen or --once")
    if directory is None and (profiler_config or since is not None):
        raise UserError("--since and --profiler-config are about the profiler's files; give DIR, or leave them out")
    disk = _disk_policy(profiler_config, rotate_at, min_free, once)
    stop, shipper, group = stop_event(), None, group or ""
    parts: list[Endpoints] = []
    with ExitStack() as stack:
        if directory is not None:
            state_dir, keep_all = state_dir or default_state_dir(), keep == "all"
            shipper = Shipper(
                directory,
                cluster,
                service,
                state_dir,
                stop,
                once=once,
                since_ns=since,
                keep_all=keep_all,
                disk=disk,
                group=group,
            )
            parts.append(Endpoints(shipper.samples, unready=shipper.unready))
        if otlp:
            from spanjoin.streams.follow.forwarder import Forwarder

            forwarder = Forwarder(otlp, cluster, service, stop, group)
            parts.append(Endpoints(forwarder.samples, unready=forwarder.unready))
            stack.enter_context(forwarder.running())
        if listen:
            log.info("serving http://%s/metrics", stack.enter_context(serve(listen, _together(parts))))
        if not once:
            log.info("shipping %s to %s as the service '%s'", directory or "OTLP", cluster.spans_topic, service)
        expect_many_rows()
        if shipper:
            shipper.run()
        else:
            stop.wait()
    if once and shipper:
        _report(shipper, cluster)


def _together(parts: list[Endpoints]) -> Endpoints:
    def samples() -> list[Sample]:
        return list(
            {(sample.metric.name, sample.labels): sample for part in parts for sample in part.samples()}.values()
        )

    return Endpoints(samples, unready=lambda: next(filter(None, (part.unready() for part in parts)), None))


def _report(shipper: Shipper, cluster: Cluster) -> None:
    if not shipper.finished:
        raise UserError(f"stopped after {shipper.rows_sent} rows; run the same command again to send the rest")
    if not shipper.rows_sent:
        click.echo(f"No rows to send after the position that is saved in {shipper.cursor_file.path}")
    else:
        refused = shipper.refused
        sound_rows = shipper.rows_sent - refused.total()
        click.echo(f"Sent {sound_rows} rows in {shipper.bytes_sent} bytes to {cluster.spans_topic}")
        if refused:
            reasons = ", ".join(f"{count} {reason}" for reason, count in refused.most_common())
            click.echo(f"Refused rows: {refused.total()} ({reasons})")


def _disk_policy(config: Path | None, rotate_at: int | None, min_free: int | None, once: bool) -> DiskPolicy | None:
    if config is None:
        if rotate_at is not None or min_free is not None:
            raise UserError("--rotate-at and --min-free work through the profiler's config; add --profiler-config FILE")
        return None
    if once:
        raise UserError("--once does not stay to switch profiling on again; leave out --profiler-config or --once")
    if rotate_at is not None and rotate_at < 1000:
        raise UserError(f"--rotate-at {rotate_at} bytes would rotate without end; give a size such as 2GB")
    return DiskPolicy(config, rotate_at, 10**9 if min_free is None else min_free)
