"""The metrics that the join exports: their names, labels, meanings and default buckets."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from msgspec import Struct

from spanjoin.processors.model.leg import Outcome
from spanjoin.processors.model.log import Limit
from spanjoin.processors.model.spans import SECOND

OVERFLOW = "(overflow)"
"""The label value that stands for every host, rank or other value past the limit."""
NONE = "(none)"
"""The value of a chosen label that a request lacks. Were it empty, switching the label off would make a series jump."""
EXEMPLAR_ID_LENGTH = 128 - len("request_id")
"""An exemplar's id is cut here: OpenMetrics allows 128 characters, and counts the label's name too."""
TRACE_ID_LENGTH = 32
TRACED_ID_LENGTH = EXEMPLAR_ID_LENGTH - len("trace_id") - TRACE_ID_LENGTH
"""Where it is cut if a trace id stands beside it."""

# From 10 ms to 80 s no bound is over 1.25 times the one before it, so a quantile read there is within 25%.
_STEPS = (1, 1.25, 1.5, 1.75, 2, 2.5, 3, 3.5, 4, 5, 6, 7.5, 8)
_FINE = tuple(round(step * decade, 6) for decade in (0.01, 0.1, 1, 10) for step in _STEPS)
LATENCY_BUCKETS = (0.001, 0.0025, 0.005, 0.008, *_FINE, 120, 160, 300, 640, 1200, 1800, 2560)


class Metric(Struct, frozen=True):
    """A metric family. Counters and histograms sum integers, of which `scale` make one of the exported unit."""

    name: str
    kind: Literal["counter", "gauge", "histogram"]
    help: str
    labels: tuple[str, ...] = ()
    buckets: tuple[float, ...] = ()
    scale: int = 1
    merge: Literal["sum", "min", "max"] = "sum"
    """How two values of one series make one, as when hosts share a label or a service is in two partitions."""

    def combine(self, values: Iterable[float]) -> float:
        return sum(values) if self.merge == "sum" else min(values) if self.merge == "min" else max(values)


class Exemplar(Struct, frozen=True, array_like=True, gc=False):
    at_ns: int
    request_id: str
    value: int
    trace_id: str | None = None


class Distribution(NamedTuple):
    """A copy of one histogram. `counts` is not cumulative, and has one more entry than `bounds`."""

    bounds: tuple[float, ...]
    counts: list[int]
    total: float
    exemplars: dict[int, Exemplar]


class Sample(NamedTuple):
    metric: Metric
    labels: tuple[str, ...]
    value: float | Distribution


_HOST = ("service", "host")
_ENGINE = (*_HOST, "dp_rank", "replica")
_REPLICA = (*_HOST, "replica")


def _latency(name: str, text: str) -> Metric:
    return Metric(name, "histogram", text, _HOST, LATENCY_BUCKETS, SECOND)


TTFT = _latency("llm_time_to_first_token_seconds", "Arrival to first token, counted when the token appears.")
FRONTEND = _latency("llm_frontend_seconds", "Arrival to entering the queue: the first phase of TTFT.")
QUEUE_WAIT = _latency(
    "llm_queue_wait_seconds", "Entering the queue to first being scheduled: the second phase of TTFT."
)
PREFILL = _latency("llm_prefill_seconds", "First being scheduled to first token: the third phase of TTFT.")
DURATION = _latency("llm_request_duration_seconds", "Arrival to end, of completed and `ended` requests.")
TPOT = _latency(
    "llm_time_per_output_token_seconds", "Mean time per token after the first, of completed and `ended` requests."
)
PREEMPTED = _latency("llm_preempted_seconds", "Time spent waiting again, of requests that were preempted.")
ABANDONED_WAIT = _latency("llm_abandoned_wait_seconds", "Time in the queue of requests aborted before being scheduled.")
KV_TRANSFER = _latency("llm_kv_transfer_seconds", "Time taken to pull a request's KV cache to its decode host.")
DECODE_QUEUE_WAIT = _latency("llm_decode_queue_wait_seconds", "Queue wait on the decode host, KV transfer included.")
LONGEST_PAUSE = _latency("llm_longest_output_pause_seconds", "The longest pause between two outputs of a request.")
BATCH_SIZE = Metric(
    "llm_batch_size",
    "histogram",
    "Requests in each scheduled batch.",
    (*_ENGINE, "type"),
    (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024),
)
CACHE_HIT = Metric(
    "llm_prefix_cache_hit_ratio",
    "histogram",
    "Share of each request's prompt that was found in the prefix cache.",
    _ENGINE,
    (0, 0.1, 0.25, 0.5, 0.75, 0.9, 1),
    1_000_000,
)

STARTED = Metric("llm_requests_started_total", "counter", "Requests whose arrival was seen.", _HOST)
FINISHED = Metric("llm_requests_finished_total", "counter", "Started requests that have ended.", (*_HOST, "outcome"))
IN_FLIGHT = Metric("llm_requests_in_flight", "gauge", "Started requests that have not ended.", (*_HOST, "state"))
OLDEST_WAITING = Metric(
    "llm_oldest_waiting_seconds", "gauge", "Age of the oldest request without a first token.", _HOST, merge="max"
)
OUTPUT_SILENCE = Metric(
    "llm_output_silence_seconds",
    "gauge",
    "How long the replica has held requests without producing a token.",
    _REPLICA,
    merge="max",
)
JUDGED = Metric(
    "llm_objective_requests_total",
    "counter",
    "Requests that met or missed an objective.",
    (*_HOST, "objective", "result"),
)
PROMPT_TOKENS = Metric("llm_prompt_tokens_total", "counter", "Prompt tokens of requests that have ended.", _ENGINE)
OUTPUT_TOKENS = Metric(
    "llm_output_tokens_total", "counter", "Output tokens of completed and `ended` requests.", _ENGINE
)
PREEMPTIONS = Metric("llm_preemptions_total", "counter", "Times that a running request had to wait again.", _ENGINE)
QUEUE_DEPTH = Metric("llm_queue_depth", "gauge", "Length of each queue, as the engine reports it.", (*_ENGINE, "queue"))
KV_USAGE = Metric("llm_kv_cache_usage_ratio", "gauge", "Share of the KV cache that is in use.", _ENGINE, merge="max")
ROUTED = Metric(
    "llm_replica_requests_total", "counter", "Requests that reached the replica's scheduler.", (*_REPLICA, "role")
)
QUEUE_HELD = Metric(
    "llm_queue_held_seconds_total",
    "counter",
    "Time that requests have waited to be scheduled, by what kept them out of the batch.",
    (*_REPLICA, "limit"),
    scale=SECOND,
)
STEP_DURATION = Metric(
    "llm_step_duration_seconds",
    "histogram",
    "Time for which each batch kept its replica busy.",
    _REPLICA,
    (0.005, 0.01, 0.02, 0.035, 0.05, 0.1, 0.2, 0.5, 1, 2.5, 10),
    SECOND,
)
STEP_USUAL = Metric(
    "llm_step_usual_seconds_total",
    "counter",
    "Time that the same batches usually take on this replica.",
    _REPLICA,
    scale=SECOND,
)
SLOWDOWN = Metric(
    "llm_step_slowdown_ratio",
    "gauge",
    "Time of the latest steps over what the same work usually takes on this replica.",
    _REPLICA,
    merge="max",
)
STRAGGLER_DELAY = Metric(
    "llm_straggler_delay_seconds",
    "gauge",
    "How long after the others a rank starts its forward pass, while it is nearly always the last.",
    (*_REPLICA, "pid"),
    merge="max",
)

MEASURED = Metric("spanjoin_requests_measured_total", "counter", "Ended requests that lack no main figure.", _HOST)
UNMEASURED = Metric(
    "spanjoin_requests_unmeasured_total", "counter", "Requests that could not be measured in full.", (*_HOST, "reason")
)
CLOCK_ANOMALIES = Metric(
    "spanjoin_clock_anomalies_total", "counter", "Requests whose stamps contradict cause and effect.", _HOST
)
SPANS = Metric("spanjoin_spans_total", "counter", "Spans, by what became of them.", (*_HOST, "fate"))
SPANS_REFUSED = Metric("spanjoin_spans_refused_total", "counter", "Spans that were refused.", (*_HOST, "reason"))
RECORDS_REFUSED = Metric(
    "spanjoin_records_refused_total", "counter", "Records that were refused, whole or in part.", ("service", "reason")
)
SOURCES = Metric("spanjoin_sources", "gauge", "Profiler tables and other producers being followed.", (*_HOST, "state"))
NEWEST_SPAN = Metric(
    "spanjoin_newest_span_timestamp_seconds", "gauge", "End of the host's newest span.", _HOST, merge="max"
)
WATERMARK = Metric(
    "spanjoin_watermark_timestamp_seconds",
    "gauge",
    "The time, by the host's clock, up to which it is joined.",
    _HOST,
    merge="min",
)
LAST_HEARD = Metric(
    "spanjoin_last_heard_timestamp_seconds",
    "gauge",
    "Timestamp of the host's newest record or heartbeat.",
    _HOST,
    merge="min",
)
OPEN_REQUESTS = Metric("spanjoin_open_requests", "gauge", "Requests held in memory, partial ones too.", ("service",))
OBJECTIVE = Metric(
    "spanjoin_objective_seconds", "gauge", "The bound of each objective.", ("service", "objective"), merge="max"
)

JOIN_METRICS = tuple(value for value in list(globals().values()) if isinstance(value, Metric))
LATENCIES = tuple(metric for metric in JOIN_METRICS if metric.buckets == LATENCY_BUCKETS)

OUTCOMES = tuple(outcome.value for outcome in Outcome if outcome.is_final)
STATES = ("waiting", "prefill", "decoding", "preempted", "ending", "unseen")
QUEUES = ("waiting", "running", "swapped")
LIMITS = tuple(limit.value for limit in Limit)
OBJECTIVES = ("ttft", "tpot", "goodput")
RESULTS = ("good", "bad")
UNMEASURED_REASONS = ("partial", "lost_sight", "no_first_token", "no_queue_wait", "clock", "limit", "no_outcome")
FATES = ("used", "unused", "duplicate", "skipped", "late", "refused")
SOURCE_STATES = ("live", "behind", "stuck", "closed", "silent")
