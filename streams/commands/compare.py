"""`spanjoin compare`."""

from contextlib import suppress
from pathlib import Path

import click
import msgspec

from spanjoin.processors.analysis.compare import comparison
from spanjoin.processors.analysis.compare.comparison import MOST_TOLERANCE, TOLERANCE, Verdict
from spanjoin.processors.analysis.compare.side import Side
from spanjoin.processors.model.rules import Rules
from spanjoin.processors.model.window import Window
from spanjoin.streams.common.allocation import expect_many_rows
from spanjoin.streams.common.errors import UserError
from spanjoin.streams.common.options import Decorator, moment, option, rules_options, together
from spanjoin.streams.common.timezones import Zone, timezone_option
from spanjoin.streams.kafka.connect import Cluster
from spanjoin.streams.kafka.options import kafka_options
from spanjoin.streams.replay.sinks import LogKeeper, SpanCheck, run
from spanjoin.streams.replay.sources import Input, is_pipe, open_source, service_filter, window_between, window_options
from spanjoin.streams.report.answers import comparison_page, out_option, write
from spanjoin.streams.report.comparison import side, text_of


def percentage(text: str) -> float:
    with suppress(ValueError):
        if 0 <= (share := float(text.strip().removesuffix("%")) / 100) <= MOST_TOLERANCE:
            return share
    raise ValueError(f"{text!r} is no percentage; write a number from 0 to {MOST_TOLERANCE:.0%}, such as 5 or 2.5%")


def _range_options(letter: str) -> Decorator:
    return together(
        *(
            option(f"--{letter.lower()}-{end}", type=moment, metavar="TIME", help=f"--{end} for {letter} alone.")
            for end in ("since", "until")
        )
    )


@click.command()
@click.argument("a")
@click.argument("b", required=False)
@option("--split", type=moment, metavar="TIME", help="A is what arrived before then, and B what arrived after.")
@window_options
@_range_options("A")
@_range_options("B")
@option("--fail-on-regression", is_flag=True, help="Exit with 1 if B is a regression, or there is too little to tell.")
@option("--tolerance", type=percentage, default=f"{TOLERANCE:.0%}", metavar="PERCENT", help="Of a change in a time.")
@option("--json", "as_json", is_flag=True, help="Print JSON.")
@out_option
@timezone_option
@service_filter("Only this service of a topic or capture file. For other files, their service's name.")
@kafka_options(broker="absent", creates_topics=False)
@rules_options
def compare(
    a: str,
    b: str | None,
    split: int | None,
    window: Window,
    a_since: int | None,
    a_until: int | None,
    b_since: int | None,
    b_until: int | None,
    fail_on_regression: bool,
    tolerance: float,
    as_json: bool,
    out: Path | None,
    timezone: Zone,
    service: str | None,
    cluster: Cluster,
    rules: Rules,
) -> None:
    """Show what differs between A, before a change, and B, after it.

    Each is a SOURCE, as for `replay`. For two time ranges of one, leave out B and give --split, or the ranges.
    """
    windows = _window("A", window, a_since, a_until or split), _window("B", window, b_since or split, b_until)
    if b is None and windows[0] == windows[1]:
        raise UserError("give a second source, or two ranges of this one: --split TIME, or --a-until and --b-since")
    names = a, a if b is None else b
    if names[0] == names[1] and is_pipe(a):
        raise UserError("a pipe can be read only once; save it to a file first")
    expect_many_rows()
    sources = [open_source(name, own, service, cluster) for name, own in zip(names, windows, strict=True)]
    before, after = (_side(letter, source, rules) for letter, source in zip("AB", sources, strict=True))
    found = comparison.compare(before, after, rules, tolerance)
    click.echo(msgspec.json.encode(found) if as_json else text_of(found, names, timezone))
    if out:
        write(comparison_page(found, before.latencies, after.latencies, names, timezone), out, "compare.html")
    if fail_on_regression and found.verdict in (Verdict.REGRESSION, Verdict.TOO_FEW):
        raise click.exceptions.Exit(1)


def _window(letter: str, shared: Window, since_ns: int | None, until_ns: int | None) -> Window:
    since_ns, until_ns = since_ns or shared.since_ns, until_ns or shared.until_ns
    if since_ns > until_ns:
        raise UserError(f"the range of {letter} ends before it begins (an age such as 15m counts back from now)")
    return window_between(since_ns, until_ns)


def _side(letter: str, source: Input, rules: Rules) -> Side:
    log = LogKeeper()
    run(source, rules, [SpanCheck(source), log])
    return side(f"{letter} ({source.name})", log, rules, source.window)
