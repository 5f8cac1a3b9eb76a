"""What each dashboard shows. Rows are three panels wide."""

from grafana_foundation_sdk.models.dashboard import Dashboard

from processors import metrics
from processors.metrics import Metric
from streams import process_metrics as process
from streams.monitoring import links
from streams.monitoring.alerts import ALERTS, STALL_S
from streams.monitoring.panels import Panel, Query, board, buckets, graph, page, tiles
from streams.monitoring.queries import Scope, named, with_exemplars
from streams.monitoring.recording import ERROR_BUDGET, LIVE_S, select

_ONE = Scope('service="$service"')
_CHOSEN = Scope('service=~"$service"')
_WORKERS = Scope("")
_EXEMPLARS = "Each dot is a request, whose id `spanjoin explain` takes."


def dashboards(datasource_uid: str) -> list[Dashboard]:
    runbook = [page(alert.name, f"What to do about {alert.name}.", links.runbook_entry(alert)) for alert in ALERTS]
    return [
        board(uid, title, description, items, datasource_uid=datasource_uid, one_service=uid == links.SERVICE_UID)
        for uid, title, description, items in (
            (links.FLEET_UID, "fleet", "Which service needs attention.", _fleet()),
            (links.SERVICE_UID, "service", "Where the time of one service goes.", _service()),
            (links.PIPELINE_UID, "pipeline", "Whether the figures are fresh and complete.", _pipeline()),
            (links.RUNBOOK_UID, "runbook", "What to do about each alert.", runbook),
        )
    ]


def _rate(scope: Scope, title: str, metric: Metric, unit: str, *by: str) -> Panel:
    return graph(title, metric.help, unit, scope.rate(metric, *by))


def _gauge(scope: Scope, title: str, metric: Metric, unit: str, *by: str, aggregate: str = "max") -> Panel:
    return graph(title, metric.help, unit, scope.gauge(metric, aggregate, *by))


def _percentiles(title: str, metric: Metric) -> Panel:
    return graph(title, metric.help, "s", *_ONE.percentiles(metric))


def _fleet() -> list[str | Panel]:
    def link(uid: str) -> str:
        service = "var-service=${__field.labels.service:percentencode}"
        return f"/d/{uid}?{service}&${{datasource:queryparam}}&${{__url_time_range}}"

    def p99(title: str, metric: Metric) -> Panel:
        return graph(f"{title}, p99", metric.help, "s", _CHOSEN.percentile(metric, 99, "service"))

    def met(title: str, objective: str, description: str) -> Panel:
        return graph(title, description, "percentunit", _CHOSEN.met("service", where=f'objective="{objective}"'))

    burn = _CHOSEN.burn_rate("1h", "service", where='objective="goodput"')
    silence = _CHOSEN.gauge(metrics.OUTPUT_SILENCE, "max", "service")
    delay = _CHOSEN.gauge(process.WATERMARK_DELAY, "min", "service")
    return [
        "Now",
        tiles(
            "Goodput burn rate", "Over an hour; at 1 the budget just lasts.", "none", burn, link(links.SERVICE_UID), 1
        ),
        tiles("Time without a token", metrics.OUTPUT_SILENCE.help, "s", silence, link(links.SERVICE_UID), STALL_S),
        tiles("Age of the figures", "Delay of the freshest host.", "s", delay, link(links.PIPELINE_UID), LIVE_S),
        "Latency",
        p99("TTFT", metrics.TTFT),
        p99("Queue wait", metrics.QUEUE_WAIT),
        p99("Time per output token", metrics.TPOT),
        "Objectives",
        met("TTFT objective met", "ttft", "Share of requests whose first token came in time."),
        met("Goodput", "goodput", "Share of requests that met every objective."),
        graph("Coverage", "Share of ended requests that were measured in full.", "percentunit", _CHOSEN.coverage()),
        "Load",
        _rate(_CHOSEN, "Arrivals", metrics.STARTED, "reqps", "service"),
        _rate(_CHOSEN, "Output tokens", metrics.OUTPUT_TOKENS, "suffix: tokens/s", "service"),
        _gauge(_CHOSEN, "Fullest KV cache", metrics.KV_USAGE, "percentunit", "service"),
    ]


def _service() -> list[str | Panel]:
    def with_dots(title: str, metric: Metric, *more: Query) -> Panel:
        *lower, p99 = _ONE.percentiles(metric)
        return graph(title, f"{metric.help} {_EXEMPLARS}", "s", *lower, with_exemplars(p99), *more)

    phases = {"front end": metrics.FRONTEND, "queue": metrics.QUEUE_WAIT, "prefill": metrics.PREFILL}
    tokens = {"prompt": metrics.PROMPT_TOKENS, "output": metrics.OUTPUT_TOKENS}
    bound = select(metrics.OBJECTIVE.name, _ONE.matcher, 'objective="ttft"')
    target = Query(f"1 - {select(ERROR_BUDGET, _ONE.matcher)}", "target")
    return [
        "Time to first token",
        with_dots("TTFT", metrics.TTFT, Query(f"max({bound})", "objective")),
        buckets(
            "TTFT heatmap", f"Requests by TTFT. {_EXEMPLARS}", "s", with_exemplars(_ONE.distribution(metrics.TTFT))
        ),
        graph(
            "TTFT by phase",
            "The mean of each phase. Means add up; percentiles would not.",
            "s",
            *(named(name, _ONE.mean(metric)) for name, metric in phases.items()),
            stacked=True,
        ),
        "Objectives",
        graph("Objectives met", "Share of requests within each bound.", "percentunit", _ONE.met("objective"), target),
        graph(
            "Burn rate",
            "Misses as a multiple of the error budget. A backlog does not count.",
            "none",
            *(named(f"{{{{objective}}}} {window}", _ONE.burn_rate(window)) for window in ("5m", "1h")),
        ),
        graph("TTFT by host, p99", "By the host of arrival.", "s", _ONE.percentile(metrics.TTFT, 99, "host")),
        "Queue",
        with_dots("Queue wait", metrics.QUEUE_WAIT),
        _gauge(_ONE, "Queue depth", metrics.QUEUE_DEPTH, "short", "host", "queue", aggregate="sum"),
        _gauge(_ONE, "Oldest waiting request", metrics.OLDEST_WAITING, "s", "host"),
        "Requests",
        _rate(_ONE, "Outcomes", metrics.FINISHED, "reqps", "outcome"),
        _gauge(_ONE, "In flight", metrics.IN_FLIGHT, "short", "state", aggregate="sum"),
        _percentiles("Duration", metrics.DURATION),
        "Output",
        _percentiles("Time per output token", metrics.TPOT),
        _percentiles("Longest pause", metrics.LONGEST_PAUSE),
        _gauge(_ONE, "Time without a token", metrics.OUTPUT_SILENCE, "s", "host"),
        "Batches",
        graph("Mean batch size", metrics.BATCH_SIZE.help, "short", _ONE.mean(metrics.BATCH_SIZE, "host", "type")),
        graph("Batch size, p90", metrics.BATCH_SIZE.help, "short", _ONE.percentile(metrics.BATCH_SIZE, 90, "type")),
        graph(
            "Tokens",
            "Counted when their request ends.",
            "suffix: tokens/s",
            *(named(name, _ONE.rate(metric)) for name, metric in tokens.items()),
        ),
        "KV cache",
        _gauge(_ONE, "KV cache usage", metrics.KV_USAGE, "percentunit", "host", "dp_rank"),
        _rate(_ONE, "Preemptions", metrics.PREEMPTIONS, "ops", "host"),
        graph("Prefix cache hits", metrics.CACHE_HIT.help, "percentunit", _ONE.mean(metrics.CACHE_HIT, "host")),
        "Prefill/decode split",
        _percentiles("Prefill", metrics.PREFILL),
        _percentiles("KV transfer", metrics.KV_TRANSFER),
        _percentiles("Decode queue wait", metrics.DECODE_QUEUE_WAIT),
    ]


def _pipeline() -> list[str | Panel]:
    shipper = ("service", "instance")
    heard = _CHOSEN.gauge(metrics.LAST_HEARD, "max", "service", "host")
    return [
        "Freshness",
        _gauge(_CHOSEN, "Watermark delay", process.WATERMARK_DELAY, "s", "service", "host"),
        graph(
            "Last heard", "Age of the newest record or heartbeat.", "s", Query(f"time() - {heard.expr}", heard.legend)
        ),
        _gauge(_CHOSEN, "Sources", metrics.SOURCES, "short", "state", aggregate="sum"),
        "Coverage",
        graph("Coverage", "Share of ended requests that were measured in full.", "percentunit", _CHOSEN.coverage()),
        _rate(_CHOSEN, "Unmeasured requests", metrics.UNMEASURED, "reqps", "reason"),
        _rate(_CHOSEN, "Clock anomalies", metrics.CLOCK_ANOMALIES, "reqps", "service"),
        _rate(_CHOSEN, "Spans", metrics.SPANS, "rowsps", "fate"),
        _rate(_CHOSEN, "Refused spans", metrics.SPANS_REFUSED, "rowsps", "service", "reason"),
        _rate(_CHOSEN, "Refused records", metrics.RECORDS_REFUSED, "recps", "service", "reason"),
        "Workers",
        _gauge(_WORKERS, "Ready", process.READY, "bool", "instance"),
        _gauge(_WORKERS, "Consumer lag", process.CONSUMER_LAG, "short", "partition"),
        _gauge(_CHOSEN, "Open requests", metrics.OPEN_REQUESTS, "short", "service"),
        _gauge(_WORKERS, "Snapshot age", process.SNAPSHOT_AGE, "s", "partition"),
        _gauge(_WORKERS, "Snapshot size", process.SNAPSHOT_SIZE, "bytes", "partition"),
        graph(
            "CPU",
            "Share of a core, of each worker and shipper.",
            "percentunit",
            Query(f"rate(process_cpu_seconds_total[$__rate_interval]) and {process.READY.name}", "{{instance}}"),
        ),
        _gauge(_WORKERS, "Lost records", process.LOST_RECORDS, "short", "partition"),
        "Shippers",
        _rate(_CHOSEN, "Rows sent", process.SHIP_ROWS, "rowsps", *shipper),
        _gauge(_CHOSEN, "Shipping lag", process.SHIP_LAG, "s", *shipper),
        _gauge(_CHOSEN, "Broker reachable", process.SHIP_CONNECTED, "bool", *shipper),
        _gauge(_CHOSEN, "Profiler files", process.PROFILER_SIZE, "bytes", *shipper),
        _gauge(_CHOSEN, "Free disk", process.DISK_FREE, "bytes", *shipper),
        _gauge(_CHOSEN, "Stuck writers", process.STUCK_WRITERS, "short", *shipper),
    ]
