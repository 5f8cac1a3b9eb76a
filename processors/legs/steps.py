"""The one account of an engine's time: dialects say when steps begin, and this works out when they end.

No span times a step in every framework: MindIE's only hands the batch off. So a step lasts until the next begins,
unless its outputs tell better. They come earlier if the engine then idles or hangs, and later if it schedules one step
ahead. The metrics and the observers get the same steps.
"""

from collections import defaultdict

from spanjoin.processors.legs import limits, pace
from spanjoin.processors.legs.context import Context
from spanjoin.processors.legs.queues import busy_until_ns
from spanjoin.processors.legs.replicas import Replica, Replicas
from spanjoin.processors.metrics.aggregates import Tally
from spanjoin.processors.metrics.catalog import BATCH_SIZE, STEP_DURATION, STEP_USUAL
from spanjoin.processors.model.engine import Draft, Queue
from spanjoin.processors.model.leg import Leg
from spanjoin.processors.model.log import Limit, Step
from spanjoin.processors.model.spans import MAX_TIME_NS, earliest

_UNKNOWN = Limit.UNKNOWN
_MAX_DRAFTS = 16
"""A step waits for its prompts' first tokens until so many have followed it."""
_SLIVER = 10
"""A step that ran beside the one before for so many times its own duration says nothing of the pace."""


class _Sheet:
    """The steps of one replica that are yet to be posted, with its place, rank and queue at the time."""

    def __init__(self, replica: Replica, queue: Queue) -> None:
        self.replica, self.place, self.rank, self.queue = replica, replica.place, replica.rank, queue
        self.sizes_by_kind: defaultdict[str, list[int]] = defaultdict(list)
        self.over: list[Draft] = []
        """Those that have left the replica's drafts, and are yet to be timed."""
        self.durations_ns: list[int] = []
        self.usual_ns = 0


class Steps:
    def __init__(self, replicas: Replicas, legs: dict[int, Leg], tally: Tally, context: Context) -> None:
        self._replicas, self._queues, self._legs = replicas, replicas.queues, legs
        self._tally, self._observers = tally, context.observers
        self._sheets: dict[Replica, _Sheet] = {}

    def began(
        self, replica: Replica, kind: str, step: Draft, requests: int = 0, deferred: tuple[int, int] = (0, 0)
    ) -> None:
        """Call it once the members' own milestones are in. The last two arguments are those of `planned`."""
        sheet = self._sheets.get(replica)
        if sheet is None or sheet.place is not replica.place or sheet.rank != replica.rank:
            sheet = self._new_sheet(replica)
        queue, drafts, size = sheet.queue, replica.drafts, step.size
        capacity, queue.label = replica.capacity, sheet.place.label  # as in `Queues.at`: a leg may bring an older label
        sheet.sizes_by_kind[kind].append(size)
        if queue.newcomers:
            if drafts and queue.newcomers >= size:
                self._end_if_idle(drafts[-1], queue)
            queue.newcomers = 0
        if size > capacity.most_requests or (step.tokens or 0) > capacity.most_tokens:
            limits.note_record(capacity, size, step.tokens or 0)
        if queue.fresh:
            self._planned(replica, queue, step, requests or size, deferred)
        elif queue.held:
            if drafts and not (queue.decodes or queue.transfers or deferred[0]) and _repeats(drafts[-1], step):
                step.waiting, step.limit = len(queue.held), queue.limit  # as nothing has changed, the booking can wait
            else:
                self._planned(replica, queue, step, requests or size, deferred)
        drafts.append(step)
        while len(drafts) > 2 and not (drafts[0].prompts and self._awaits_tokens(drafts)):
            sheet.over.append(drafts.pop(0))
        if self._observers:  # they are told of a step with the limits of its own time
            self._time(sheet)

    def count_late(self, replica: Replica, kind: str, size: int) -> None:
        """Of a step that is told of too late for its place among the others."""
        self._tally.observe(BATCH_SIZE, size, (replica.rank, replica.place.label, kind))

    def post(self) -> None:
        """Enter the steps since the last call in the metrics. Many at once cost little more than one."""
        for sheet in self._sheets.values():
            self._post(sheet)
        self._sheets.clear()

    def _post(self, sheet: _Sheet) -> None:
        self._time(sheet)
        label = sheet.place.label
        for kind, sizes in sheet.sizes_by_kind.items():
            self._tally.observe_all(BATCH_SIZE, sizes, (sheet.rank, label, kind))
        if sheet.durations_ns:
            self._tally.observe_all(STEP_DURATION, sheet.durations_ns, (label,))
            self._tally.add(STEP_USUAL, (label,), sheet.usual_ns)

    def _new_sheet(self, replica: Replica) -> _Sheet:
        if earlier := self._sheets.get(replica):
            self._post(earlier)
        sheet = self._sheets[replica] = _Sheet(replica, self._queues.at(replica.place))
        return sheet

    def planned(self, replica: Replica, plan: Draft, requests: int, deferred: tuple[int, int]) -> None:
        """A plan, which may be empty, left the others waiting while `requests` held a place in the batch.

        `deferred` says how many it skipped for reasons of their own, and how many of those await their KV cache.
        """
        self._planned(replica, self._queues.at(replica.place), plan, requests, deferred)

    def _planned(self, replica: Replica, queue: Queue, plan: Draft, requests: int, deferred: tuple[int, int]) -> None:
        drafts = replica.drafts
        if (head := self._queues.head(queue, plan.start_ns)) is None:
            return
        limit = Limit.KV_TRANSFER if head.transfer.has_room else limits.evident_limit(replica.capacity, plan, requests)
        if deferred[0] >= len(queue.held) + len(queue.fresh):
            limit = Limit.UNKNOWN
        elif limit is None and queue.held and drafts and _repeats(drafts[-1], plan):
            limit = queue.limit
        if limit := limit or limits.inferred_limit(replica.capacity, plan, self._queues.running(queue), head):
            if limit is _UNKNOWN and _was_full(replica):
                limit = Limit.BATCH_SIZE
            self._queues.pass_over(queue, plan.start_ns, limit, deferred[1])
            if waiting := len(queue.held):
                plan.waiting, plan.limit = waiting, Limit.KV_TRANSFER if 2 * deferred[1] > waiting else limit

    @staticmethod
    def ended(replica: Replica, start_ns: int, end_ns: int) -> None:
        """For a source that states a step's end in a row of its own."""
        for draft in replica.drafts:
            if draft.start_ns == start_ns:
                draft.end_ns, draft.is_stated = end_ns, True

    def first_token(self, leg: Leg) -> None:
        """It came out of the last step before it with the leg's prompt. With n>1, that may be another sequence's."""
        replica = self._replicas.held.get(leg.origin.place.number)
        for draft in reversed(replica.drafts) if replica and not leg.sizes.forked else ():
            if draft.prompts and draft.start_ns < leg.token_ns:
                for chunk in draft.prompts:
                    if chunk.leg == leg.serial:
                        draft.token_ns = earliest(draft.token_ns, leg.token_ns)
                        return

    def flush(self, lineage: int | None = None, until_ns: int = MAX_TIME_NS) -> None:
        """No step follows on any replica or, having lost sight of a process at `until_ns`, on those of its lineage."""
        for replica in self._replicas.held.values():
            if replica.drafts and lineage in (None, replica.lineage):
                sheet = self._new_sheet(replica)
                _end_with(replica.drafts[-1], sheet.queue, self._queues.running(sheet.queue), until_ns)
                sheet.over, replica.drafts = replica.drafts, []
                self._time(sheet)

    def _end_if_idle(self, last: Draft, queue: Queue) -> None:
        """The next step has only new requests. Unless others are still running, the last ended with its outputs."""
        over, others = [], 0
        for serial in queue.running:
            if (leg := self._legs[serial]).outcome or leg.last_seen_ns < leg.timers.resumed_ns:
                over.append(leg)
            elif (others := others + 1) > queue.newcomers:
                return
        _end_with(last, queue, over, 0)

    def _awaits_tokens(self, drafts: list[Draft]) -> bool:
        for chunk in drafts[0].prompts:
            if (leg := self._legs.get(chunk.leg)) and not (leg.outputs or leg.missed_ns):
                return len(drafts) <= _MAX_DRAFTS
        return False

    def _time(self, sheet: _Sheet) -> None:
        replica, over, sheet.over = sheet.replica, sheet.over, []
        busy_until_ns, durations_ns, usuals_ns = replica.busy_until_ns, sheet.durations_ns, 0
        starts_ns = [draft.start_ns for draft in over + replica.drafts] + [0, 0]
        for draft, next_ns, second_ns in zip(over, starts_ns[1:], starts_ns[2:], strict=False):
            if draft.is_stated:
                end_ns = draft.end_ns
            elif draft.token_ns:
                end_ns = earliest(draft.token_ns, second_ns)
            else:
                end_ns = earliest(draft.end_ns, next_ns) if draft.end_ns else next_ns
            start_ns = draft.start_ns if draft.start_ns > busy_until_ns else busy_until_ns
            if end_ns > start_ns:
                usual_ns = duration_ns = end_ns - start_ns
                if start_ns == draft.start_ns or _SLIVER * duration_ns > start_ns - draft.start_ns:
                    usual_ns = pace.usual_ns(replica.pace, draft, duration_ns)
                durations_ns.append(duration_ns)
                usuals_ns += usual_ns
            else:
                end_ns, usual_ns = start_ns, 0
            busy_until_ns = end_ns
            if self._observers:
                work = draft.size, draft.prompts, draft.tokens, draft.context_tokens
                held = draft.waiting, draft.limit, replica.capacity.limits
                step = Step(self._replicas.identify(replica), start_ns, end_ns, *work, *held, usual_ns)
                for observer in self._observers:
                    observer.step(step)
        replica.busy_until_ns, sheet.usual_ns = busy_until_ns, sheet.usual_ns + usuals_ns


def _was_full(replica: Replica) -> bool:
    """SGLang admits before it drops the finished from its batch, so their places come free a step late."""
    known = replica.capacity.limits
    return bool(replica.drafts) and not known.is_stated and 0 < known.batch_size <= replica.drafts[-1].size


def _repeats(last: Draft, plan: Draft) -> bool:
    return last.size == plan.size and last.limit is not None and not (last.prompts or plan.prompts)


def _end_with(draft: Draft, queue: Queue, legs: list[Leg], watched_ns: int) -> None:
    if not draft.is_stated:
        draft.end_ns = max(draft.start_ns, queue.ended_ns, *(busy_until_ns(leg, watched_ns) for leg in legs))
