"""A request: its legs, and the figures that follow from them."""

from msgspec import Struct

from spanjoin.processors.model.leg import WITH_REPLY, Leg, Outcome
from spanjoin.processors.model.spans import MILLISECOND
from spanjoin.processors.model.state import PlainlyAssigned, State

TIMED = (Outcome.COMPLETED, Outcome.ABORTED, Outcome.FAILED, Outcome.REJECTED, Outcome.ENDED)
"""The outcomes that have an end-to-end time, if their moment was seen."""


class Request(State, eq=False):
    serial: int
    legs: list[Leg]
    head: int = 0
    """The serial of the leg that it arrived with, from the moment that it is counted as started."""
    is_indexed: bool = False
    """Other legs can find it by its id."""
    begun_ms: int = 0
    touched_ms: int = 0
    """These two are in log time."""
    frontend_ns: int | None = None
    """This figure and the next three are published as soon as they are known, and then never change."""
    queue_wait_ns: int | None = None
    prefill_ns: int | None = None
    ttft_ns: int | None = None
    ttft_met: bool | None = None
    skewed: bool = False
    labels: tuple[str, ...] = ()
    """The values of the labels that the settings ask for."""
    is_held: bool = False
    """Some of them are not known yet, and its figures are kept out of the metrics until they are."""


class Figures(Struct, metaclass=PlainlyAssigned, gc=False):
    """What can be said of a request now. A duration is None while unknown, and never negative."""

    head: Leg
    outcome: Outcome | None = None
    """Set once nothing more is to come."""
    frontend_ns: int | None = None
    queue_wait_ns: int | None = None
    prefill_ns: int | None = None
    ttft_ns: int | None = None
    e2e_ns: int | None = None
    tpot_ns: int | None = None
    longest_pause_ns: int | None = None
    abandoned_wait_ns: int | None = None
    preemptions: int | None = None
    preempted_ns: int | None = None
    kv_transfer_ns: int | None = None
    decode_queue_wait_ns: int | None = None
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    cache_hit: float | None = None
    runner: Leg | None = None
    """The leg whose scheduler ran the request, if not the head: the decode side's, if it is split."""
    rank: str = ""
    overdue: bool = False
    """It has been seen to pass its TTFT objective with no token."""
    skewed: bool = False

    def between(self, start_ns: int, end_ns: int) -> int | None:
        if end_ns >= start_ns > 0:
            return end_ns - start_ns
        if start_ns and end_ns:
            self.skewed = True
        return None


def measure(leg: Leg) -> Figures:
    """The figures of one leg, all by one clock. Those of its end are given once it has closed."""
    arrived_ns, queued_ns, scheduled_ns, token_ns = leg.arrived_ns, leg.queued_ns, leg.scheduled_ns, leg.token_ns
    # Without its beginning, the first admission and output that were seen may have had others before them.
    is_from_start = arrived_ns or queued_ns
    if token_ns >= scheduled_ns >= queued_ns >= arrived_ns > 0:
        phases_ns = queued_ns - arrived_ns, scheduled_ns - queued_ns, token_ns - scheduled_ns
        figures = Figures(leg, None, *phases_ns, token_ns - arrived_ns)
    else:
        figures = Figures(leg)
        figures.frontend_ns = figures.between(arrived_ns, queued_ns)
        figures.queue_wait_ns = figures.between(queued_ns, scheduled_ns)
        figures.prefill_ns = figures.between(scheduled_ns, token_ns) if is_from_start else None
        figures.ttft_ns = figures.between(arrived_ns, token_ns)
    figures.rank, figures.cache_hit = leg.origin.rank, leg.sizes.cache_hit
    if not leg.closed_ns:
        return figures
    outcome = figures.outcome = leg.outcome
    figures.prompt_tokens = leg.sizes.prompt_tokens
    if outcome in TIMED:
        figures.e2e_ns = figures.between(arrived_ns, leg.ended_ns)
    if outcome in WITH_REPLY:
        figures.output_tokens, figures.tpot_ns = leg.sizes.output_tokens, _tpot_ns(leg) if is_from_start else None
    elif outcome is Outcome.ABORTED and not (leg.admitted or leg.timers.is_doubted):
        figures.abandoned_wait_ns = figures.between(queued_ns, leg.ended_ns)
    if token_ns and leg.outputs > 1 and is_from_start and not leg.has_holes:
        figures.longest_pause_ns = leg.longest_pause_ns
    if leg.preemptions is not None and is_from_start and not leg.timers.lost_ns:
        figures.preemptions, figures.preempted_ns = leg.preemptions, leg.preempted_ns
    return figures


def _tpot_ns(leg: Leg) -> int | None:
    if not leg.token_ns or leg.sizes.output_tokens is None or leg.outputs < 2:
        return None
    if longest := leg.sizes.longest:
        return per_token_ns(longest.last_token_ns - longest.first_token_ns, longest.tokens)
    return per_token_ns(leg.last_token_ns - leg.token_ns, tokens_in_sequence(leg, leg.sizes.output_tokens))


def tokens_in_sequence(leg: Leg, total: int, earlier: int = 0) -> int:
    """The length of one sequence of a reply of `total` tokens, of which a sequence had `earlier` before this leg.

    If the scheduler counted one token a step, any surplus belongs to other sequences (n>1, beam search). If it counted
    more, a step yielded several (speculative decoding). It is 0 if lost rows hide that, or the last token.
    """
    if leg.timers.lost_ns:
        return total if leg.ended_ns - leg.last_token_ns < MILLISECOND and total <= leg.iteration + 1 + earlier else 0
    has_surplus = total > leg.outputs + earlier and leg.iteration and leg.outputs - leg.iteration in (0, 1)
    return leg.outputs + earlier if has_surplus else total


def per_token_ns(duration_ns: int, tokens: int) -> int | None:
    return duration_ns // (tokens - 1) if tokens > 1 and duration_ns >= 0 else None


def total(values: list[int | None]) -> int | None:
    """The sum, which is unknown if any part is."""
    return None if None in values or not values else sum(filter(None, values))
