"""Entering a request's figures in the metrics: each once, and as soon as it is known."""

from spanjoin.processors.assembly.labeller import Admitted, Labeller, stated
from spanjoin.processors.metrics import catalog
from spanjoin.processors.metrics.aggregates import Labels, Tally
from spanjoin.processors.metrics.catalog import Exemplar
from spanjoin.processors.model.finished import FinishedRequest
from spanjoin.processors.model.leg import WITH_REPLY, Leg, Outcome, Place
from spanjoin.processors.model.log import FinishedLeg, end_of
from spanjoin.processors.model.request import Figures, Request
from spanjoin.processors.model.rules import Rules
from spanjoin.processors.model.spans import MILLISECOND

_RESULTS = {True: "good", False: "bad"}
_NOWHERE = Place()
_UNMEASURED = {"partial": "partial", Outcome.OPEN: "lost_sight", Outcome.ENDED: "no_outcome"}
_BAD = (Outcome.EXPIRED, Outcome.FAILED, Outcome.REJECTED)
_REJECTED = Outcome.REJECTED


class Bookkeeper:
    def __init__(self, service: str, rules: Rules, admitted: Admitted) -> None:
        self._service, self._labeller = service, Labeller(service, rules, admitted)
        self._stated_count = len(self._labeller.stated_names)
        self._usual_ns = rules.objectives_of(service).bounds_ns
        self._by_tier_ns = {name: own.bounds_ns for name, own in rules.objectives_by_tier(service).items()}

    def bounds_ns(self, request: Request) -> dict[str, int]:
        """The request's objectives, as far as can be told now."""
        if not self._by_tier_ns:
            return self._usual_ns
        tier = request.labels[-1] if request.labels and not request.is_held else self._labeller.tier(request)[0]
        return self._by_tier_ns.get(tier, self._usual_ns)

    def progress(self, request: Request, figures: Figures, tally: Tally) -> None:
        """Count the request as started, and publish what is newly known of its way to the first token."""
        head = figures.head
        if self._labeller.names and not request.labels:
            request.labels, request.is_held = self._labeller.on_arrival(request), True
        if head.arrived_ns and not request.head:
            request.head = head.serial
            tally.add(catalog.STARTED, request.labels[: self._stated_count])
        if figures.skewed and not request.skewed:
            request.skewed = True
            tally.add(catalog.CLOCK_ANOMALIES)
        if request.is_held:
            _take_over(request, figures, head, None)
            if (labels := self._labeller.in_full(request, figures)) is None:
                return
            request.labels, request.is_held = labels, False
            _take_over(Request(request.serial, [], labels=labels), request, head, tally)
        else:
            _take_over(request, figures, head, tally)
        if request.ttft_met is None and (figures.overdue or request.ttft_ns is not None):
            request.ttft_met = request.ttft_ns is not None and request.ttft_ns <= self.bounds_ns(request)["ttft"]
            tally.add(catalog.JUDGED, ("ttft", _RESULTS[request.ttft_met], *request.labels))
            if not request.ttft_met:
                tally.add(catalog.JUDGED, ("goodput", "bad", *request.labels))

    def finish(self, request: Request, figures: Figures, tally: Tally) -> FinishedRequest:
        outcome = str(figures.outcome) if request.head else "partial"
        if request.head:
            labels = request.labels and self._labeller.at_end(request, figures)
            tally.add(catalog.FINISHED, (outcome, *labels))
            self._enter(figures, labels, tally)
            self._judge(request, figures, labels, tally)
        if reason := _why_unmeasured(request, outcome):
            tally.add(catalog.UNMEASURED, (reason,))
        else:
            tally.add(catalog.MEASURED)
        return _finished(self._service, outcome, request, figures)

    def _enter(self, figures: Figures, labels: Labels, tally: Tally) -> None:
        if figures.e2e_ns is not None and figures.outcome in WITH_REPLY:
            tally.observe(catalog.DURATION, figures.e2e_ns, labels)
        if figures.tpot_ns is not None:
            tally.observe(catalog.TPOT, figures.tpot_ns, labels)
        if figures.longest_pause_ns is not None:
            tally.observe(catalog.LONGEST_PAUSE, figures.longest_pause_ns, labels)
        if figures.preemptions and figures.preempted_ns is not None:
            tally.observe(catalog.PREEMPTED, figures.preempted_ns, labels)
        if figures.abandoned_wait_ns is not None:
            tally.observe(catalog.ABANDONED_WAIT, figures.abandoned_wait_ns, labels)
        if figures.kv_transfer_ns is not None:
            tally.observe(catalog.KV_TRANSFER, figures.kv_transfer_ns, labels)
        if figures.decode_queue_wait_ns is not None:
            tally.observe(catalog.DECODE_QUEUE_WAIT, figures.decode_queue_wait_ns, labels)
        # Tokens are counted where the request arrived, and a label names a replica of that host.
        own = figures.head.origin
        runner = figures.runner.origin if figures.runner and figures.runner.origin.host == own.host else own
        labels = (figures.rank, runner.place.label, *labels[: self._stated_count])
        if figures.prompt_tokens:
            tally.add(catalog.PROMPT_TOKENS, labels, figures.prompt_tokens)
        if figures.output_tokens:
            tally.add(catalog.OUTPUT_TOKENS, labels, figures.output_tokens)

    def _judge(self, request: Request, figures: Figures, labels: Labels, tally: Tally) -> None:
        """Goodput is decided here unless TTFT already failed it. An abort in time, or lost sight, decides nothing.

        A request that merely `ended` may have been cut short, so its TTFT alone counts.
        """
        bounds_ns, outcome = self.bounds_ns(request), figures.outcome
        has_reply, all_met = outcome in WITH_REPLY, True
        if figures.tpot_ns is not None:
            all_met = figures.tpot_ns <= bounds_ns["tpot"]
            tally.add(catalog.JUDGED, ("tpot", _RESULTS[all_met], *labels))
        if "e2e" in bounds_ns and figures.e2e_ns is not None:
            is_in_time = figures.e2e_ns <= bounds_ns["e2e"]
            all_met &= is_in_time
            if has_reply or not is_in_time:
                tally.add(catalog.JUDGED, ("e2e", _RESULTS[is_in_time], *labels))
        if request.ttft_met is False or (outcome is _REJECTED and stated(request).is_clients_fault):
            return
        if outcome in _BAD or not (all_met or outcome is Outcome.ENDED):
            tally.add(catalog.JUDGED, ("goodput", "bad", *labels))
        elif has_reply and request.ttft_met:
            tally.add(catalog.JUDGED, ("goodput", "good", *labels))


def _take_over(request: Request, known: Figures | Request, head: Leg, tally: Tally | None) -> None:
    """Fill in the phases that the request lacks so far, and enter them in the tally."""
    if request.frontend_ns is None and (value_ns := known.frontend_ns) is not None:
        request.frontend_ns = value_ns
        if tally:
            tally.observe(catalog.FRONTEND, value_ns, request.labels)
    if request.queue_wait_ns is None and (value_ns := known.queue_wait_ns) is not None:
        request.queue_wait_ns = value_ns
        if tally:
            tally.observe(catalog.QUEUE_WAIT, value_ns, request.labels, _exemplar(head, value_ns))
    if request.prefill_ns is None and (value_ns := known.prefill_ns) is not None:
        request.prefill_ns = value_ns
        if tally:
            tally.observe(catalog.PREFILL, value_ns, request.labels)
    if request.ttft_ns is None and (value_ns := known.ttft_ns) is not None:
        request.ttft_ns = value_ns
        if tally:
            tally.observe(catalog.TTFT, value_ns, request.labels, _exemplar(head, value_ns))


def _finished(service: str, outcome: str, request: Request, figures: Figures) -> FinishedRequest:
    """Its fields are given in order, since naming so many takes four times as long."""
    head, own = figures.head, stated(request)
    origin, runner = head.origin, (figures.runner or head).origin
    no_token_ns = _no_token_ns(request, figures) if request.ttft_ns is None else None
    return FinishedRequest(
        service,
        origin.host,
        origin.framework,
        origin.request_id,
        head.arrived_ns or None,
        outcome,
        None if request.ttft_ns is None else request.ttft_ns / MILLISECOND,
        None if request.frontend_ns is None else request.frontend_ns / MILLISECOND,
        None if request.queue_wait_ns is None else request.queue_wait_ns / MILLISECOND,
        None if request.prefill_ns is None else request.prefill_ns / MILLISECOND,
        None if figures.e2e_ns is None else figures.e2e_ns / MILLISECOND,
        None if figures.tpot_ns is None else figures.tpot_ns / MILLISECOND,
        figures.preemptions,
        None if figures.preempted_ns is None else figures.preempted_ns / MILLISECOND,
        None if figures.kv_transfer_ns is None else figures.kv_transfer_ns / MILLISECOND,
        None if figures.decode_queue_wait_ns is None else figures.decode_queue_wait_ns / MILLISECOND,
        figures.prompt_tokens,
        figures.output_tokens,
        None if figures.abandoned_wait_ns is None else figures.abandoned_wait_ns / MILLISECOND,
        None if figures.longest_pause_ns is None else figures.longest_pause_ns / MILLISECOND,
        figures.cache_hit,
        origin.pid,
        head.first_seen_ns,
        runner.host if runner.place != _NOWHERE else None,
        runner.place.pid,
        runner.place.label or None,
        own.finish_reason,
        own.model,
        own.lora,
        own.priority,
        own.tenant,
        own.trace_id,
        None if no_token_ns is None else no_token_ns / MILLISECOND,
    )


def _no_token_ns(request: Request, figures: Figures) -> int | None:
    if not request.head or any(leg.has_output for leg in request.legs):
        return None
    if (figures.outcome in WITH_REPLY) or any(leg.timers.is_doubted for leg in request.legs):
        return None
    if figures.e2e_ns is not None:
        return figures.e2e_ns
    return max(0, max(end_of(FinishedLeg.of(leg)) for leg in request.legs) - figures.head.arrived_ns)


def _why_unmeasured(request: Request, outcome: str) -> str | None:
    if outcome in _UNMEASURED:
        return _UNMEASURED[outcome]
    if (request.ttft_ns is not None and request.queue_wait_ns is not None) or outcome != Outcome.COMPLETED:
        return None
    if request.skewed:
        return "clock"
    return "no_first_token" if request.ttft_ns is None else "no_queue_wait"


def _exemplar(head: Leg, value_ns: int) -> Exemplar:
    return Exemplar(head.first_seen_ns + value_ns, head.origin.request_id, value_ns, head.origin.stated.trace_id)
