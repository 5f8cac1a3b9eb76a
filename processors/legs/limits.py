"""Which limit made a plan leave requests waiting.

A scheduler admits requests until its batch is full, its tokens are spent, or the next does not fit in the KV cache.
Only the probe states these limits. Elsewhere the most that a replica ever did stands for each, and is taken as its
limit once requests wait at that mark with the other two ruled out.
"""

from msgspec.structs import replace

from spanjoin.processors.legs.queues import is_transferred
from spanjoin.processors.model.engine import Capacity, Draft
from spanjoin.processors.model.leg import Leg
from spanjoin.processors.model.log import Limit
from spanjoin.processors.model.spans import MILLISECOND

_BATCH_SIZE = Limit.BATCH_SIZE
_FULL = 0.9
_TIGHT = 0.5
"""Schedulers keep blocks in reserve and readings lag, so from here on the cache is blamed if nothing else can be."""
_OFTEN = 4
_UNSEEN_NS = MILLISECOND
"""Another thread may have queued a request this shortly before a plan without the plan having seen it."""


def note_kv_usage(capacity: Capacity, usage: float, blocks: int) -> None:
    capacity.kv_usage = usage
    if usage > capacity.most_kv_usage:
        capacity.most_kv_usage = usage
    if blocks != capacity.limits.kv_blocks:
        capacity.limits = replace(capacity.limits, kv_blocks=blocks)


def note_record(capacity: Capacity, size: int, tokens: int) -> None:
    """A step was the largest so far in one respect, so a limit that was learnt below it was none."""
    limits = capacity.limits
    if size > capacity.most_requests:
        capacity.most_requests, capacity.times_full, limits = size, 0, replace(limits, batch_size=0)
    if tokens > capacity.most_tokens:
        capacity.most_tokens, limits = tokens, replace(limits, token_budget=0)
    if not limits.is_stated:
        capacity.limits = limits


def evident_limit(capacity: Capacity, plan: Draft, requests: int) -> Limit | None:
    """The limit that a plan met, if its totals alone show that. `requests` are those that hold a place in the batch."""
    limits = capacity.limits
    if 0 < limits.batch_size <= requests:
        return _BATCH_SIZE
    return Limit.TOKEN_BUDGET if 0 < limits.token_budget <= (plan.tokens or 0) else None


def inferred_limit(capacity: Capacity, plan: Draft, admitted: list[Leg], head: Leg) -> Limit | None:
    """The limit that kept `head` out, by elimination. None if the plan may not have known of it."""
    alive = [leg for leg in admitted if not leg.outcome]
    running = [leg for leg in alive if not leg.preempted_since_ns]
    is_stated, is_prefill = capacity.limits.is_stated, len(plan.prompts) == plan.size
    requests = len(running) if is_prefill and not is_stated else plan.size  # a prefill step may leave decoding out
    if limit := evident_limit(capacity, plan, requests):
        return limit
    if len(running) < len(alive):
        return Limit.KV_CACHE
    need = _kv_need(capacity, running, head)
    if is_stated:
        return Limit.KV_CACHE if need > _TIGHT else Limit.UNKNOWN
    is_most = bool(plan.prompts) and plan.tokens == capacity.most_tokens
    if is_most and _is_cut(plan, running):
        capacity.limits = replace(capacity.limits, token_budget=capacity.most_tokens)
        return Limit.TOKEN_BUDGET
    if need > _FULL and capacity.kv_usage > _TIGHT / 2:
        return Limit.KV_CACHE
    if plan.start_ns - head.queued_ns <= _UNSEEN_NS:
        return None
    if requests >= capacity.most_requests:
        capacity.times_full += not (is_most or is_prefill or is_transferred(head))
        if capacity.times_full >= (1 if need <= _TIGHT else _OFTEN):
            capacity.limits = replace(capacity.limits, batch_size=requests)
        return Limit.BATCH_SIZE
    if is_transferred(head):
        return Limit.KV_TRANSFER
    if need <= _FULL and (is_most or (is_prefill and not _would_fit(plan, head, capacity.most_tokens))):
        return Limit.TOKEN_BUDGET
    return Limit.KV_CACHE if need > _TIGHT else Limit.UNKNOWN


def _kv_need(capacity: Capacity, running: list[Leg], head: Leg) -> float:
    """The share of the cache that would be in use with `head`. The peaks so far give tokens their share."""
    context = sum((leg.sizes.prompt_tokens or 1) + leg.iteration for leg in running)
    capacity.most_context = max(capacity.most_context, context, 1)
    wanted = context + (head.sizes.prompt_tokens or context / max(len(running), 1))
    return wanted / capacity.most_context * capacity.most_kv_usage


def _is_cut(plan: Draft, running: list[Leg]) -> bool:
    """Whether the plan took only a part of some prompt."""
    sizes = {leg.serial: (leg.sizes.prompt_tokens or 0) - (leg.sizes.cached_tokens or 0) for leg in running}
    return any((chunk.tokens or 0) < sizes.get(chunk.leg, 0) for chunk in plan.prompts)


def _would_fit(plan: Draft, head: Leg, budget: int) -> bool:
    prompt_tokens = head.sizes.prompt_tokens
    return plan.tokens is not None and prompt_tokens is not None and plan.tokens + prompt_tokens <= budget
