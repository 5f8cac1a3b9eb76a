"""Any process that no other dialect claims, such as vLLM v0. What its rows do not prove stays unknown."""

from typing import ClassVar

from spanjoin.processors.dialects.base import (
    NEEDS_ARRIVAL,
    QUIET_NS,
    STEPS_IN_FLIGHT,
    Dialect,
    Handler,
    batch_kind,
    named_batch_kind,
)
from spanjoin.processors.dialects.schedulers import rank_label
from spanjoin.processors.legs import facts
from spanjoin.processors.legs.identity import without_suffix
from spanjoin.processors.legs.milestones import LONG_WAIT_NS, SHORT_WAIT_NS
from spanjoin.processors.model.leg import Leg, Outcome
from spanjoin.processors.model.rows import BatchMember, Id, Row
from spanjoin.processors.ordering.watermarks import Process

_COMPLETED, _ABORTED, _RETRIED = Outcome.COMPLETED, Outcome.ABORTED, Outcome.RETRIED
_CHILD_MARK = "_parallel_sample_"
DECODE_CODE = 1
_BATCH_CODES: dict[Id, str] = {0: "prefill", DECODE_CODE: "decode", 3: "mixed"}


def has_mindie_meta(process: Process) -> bool:
    return "Role" in process.meta or "npuBlockNum" in process.meta


class Generic(Dialect):
    name = "generic"
    framework = "generic"
    expected: ClassVar[dict[str, str]] = {
        **NEEDS_ARRIVAL,
        "Enqueue": "queue wait and the phases of TTFT",
        "BatchSchedule": "batch sizes, and queue wait unless Dequeue is there",
        "sendResponse": "TTFT and TPOT, unless replies are detokenised as they stream",
    }

    @staticmethod
    def has_own_ids(process: Process) -> bool:
        return has_mindie_meta(process)

    def events(self) -> dict[str, Handler]:
        return {
            "httpReq": self.on_request,
            "encode": self.on_encode,
            "Enqueue": self.on_enqueue,
            "Dequeue": self.on_dequeue,
            "Queue": self.note_queue,
            "Allocate": self.on_allocate,
            "BatchSchedule": self.on_batch,
            "batchFrameworkProcessing": self.on_batch,
            "sendResponse": self.on_response,
            "decode": self.on_detokenize,
            "detokenize": self.on_detokenize,
            "DecodeEnd": self.on_decode_end,
            "httpRes": self.on_http_response,
            "ReqState": self.on_state,
        }

    def kv_usage(self, row: Row) -> float | None:
        return self.usage_by_free(row.attrs.device_blocks)

    def find(self, rid: Id) -> Leg | None:
        return self.open.get(self._key(str(rid)))

    def _key(self, rid: str) -> str:
        return rid if rid in self.open else self.scope.links.get(rid) or rid.rpartition(_CHILD_MARK)[0] or rid

    def resolve(self, rid: Id, row: Row, create: bool) -> Leg | None:
        """An id may be that of a vLLM v0 child, or have the random suffix of a vLLM whose events we do not know."""
        text = str(rid)
        if self.find(text) is None:
            arrived = self.open.get(without_suffix(text))
            if arrived and not (arrived.queued_ns or arrived.admitted or arrived.has_output):
                self.scope.links[text] = arrived.filing.key
        leg = super().resolve(self._key(text), row, create)
        if leg and leg.filing.key != text and _CHILD_MARK in text:
            facts.forked(leg)
        return leg

    def on_request(self, row: Row) -> None:
        for rid in self.own_ids(row):
            if leg := self.arrive(rid, row):
                self.note_sizes(leg, row)

    def on_encode(self, row: Row) -> None:
        """Tokenising lies inside `httpReq`, so its row comes first, and may be the first of a reused id."""
        for rid in self.own_ids(row):
            leg = self.open.get(rid)
            if leg is None or leg.outcome or (leg.queued_ns and leg.queued_ns < row.start_ns):
                leg = self.replace(rid, row)
            if leg:
                self.note_sizes(leg, row)

    def on_enqueue(self, row: Row) -> None:
        self.note_queue(row)
        queue = row.attrs.queue
        for leg in self.legs(row):
            self.runs_here(leg, row)
            if queue == "running":
                if not (leg.arrived_ns or leg.queued_ns):
                    facts.may_be_probe(leg)
            elif not leg.queued_ns and not leg.had_output_by(row.end_ns) and queue in ("waiting", ""):
                self.milestones.queued(leg, row.end_ns)
            elif leg.admitted and queue in ("waiting", "swapped") and not leg.preempted_since_ns:
                self.milestones.preempted(leg, row.end_ns)

    def on_dequeue(self, row: Row) -> None:
        self.note_queue(row)
        if row.attrs.queue in ("waiting", "swapped", ""):
            for leg in self.legs(row, create=False):
                self.milestones.shows_preemptions(leg)
                self.milestones.scheduled(leg, row.end_ns)

    def on_allocate(self, row: Row) -> None:
        """Each admission after the first follows a preemption, which no other row may have shown."""
        rank = self.rank(row)
        for leg in self.legs(row, create=False):
            leg.notes.believed_process = leg.notes.believed_process or self.process.number
            if leg.notes.believed_process != self.process.number:
                continue  # another rank repeats the row
            facts.ranked(leg, rank)
            self.milestones.shows_preemptions(leg)
            if replica := self.known_scheduler(row):
                self.replicas.assign(leg, replica)
            if leg.notes.admissions > (leg.preemptions or 0) and not leg.sizes.forked:
                self.milestones.preempted(leg, 0)
            leg.notes.admissions += 1

    def on_batch(self, row: Row) -> None:
        entries = self.entries(row)
        self.check_for_hole(row, entries)
        for entry in entries:
            if leg := self.open.get(entry.rid) or self.resolve(entry.rid, row, create=True):
                self.listed(leg, entry, row)
        self.note_batch(row, self.batch_kind(row, entries), entries)

    def check_for_hole(self, row: Row, entries: list[BatchMember]) -> None:
        """After a silence, a count of tokens that has run on shows that rows were lost, not that the engine stood."""
        last_ns, self.traits.last_step_ns = self.traits.last_step_ns, row.end_ns
        if row.end_ns - last_ns <= QUIET_NS or not last_ns or self.process.resumed_ns > last_ns:
            return
        for entry in entries:
            leg = self.find(entry.rid)
            if (entry.iter or 0) - (leg.iteration if leg else 0) > (
                2 * entry.tokens if entry.tokens else STEPS_IN_FLIGHT
            ):
                self.milestones.lost_rows(self.milestones.legs_of(self.process), last_ns, row.start_ns or row.end_ns)
                return

    def batch_kind(self, row: Row, entries: list[BatchMember]) -> str:
        if row.attrs.batch_code is not None:
            return _BATCH_CODES.get(row.attrs.batch_code, "other")
        if row.attrs.batch_type is not None:
            return named_batch_kind(row)
        return batch_kind(any(entry.iter == 0 for entry in entries), any(entry.iter for entry in entries))

    def listed(self, leg: Leg, entry: BatchMember, row: Row) -> None:
        """`iter` counts output tokens, so it is 0 for every chunk of the prompt."""
        if entry.tokens == 0:
            return
        if row.end_ns > leg.last_seen_ns:
            leg.last_seen_ns = row.end_ns
        leg.notes.listed_ns = leg.last_seen_ns
        iteration = _iteration(leg, entry, row) if entry.iter is None else entry.iter
        leg.iteration = min(iteration, 2**32) if iteration and iteration > 0 else 0
        if entry.dp is not None:
            facts.ranked(leg, rank_label(entry.dp))
        if not leg.origin.place.number:
            self.replicas.assign(leg, self.scheduler(row))
        if leg.timers.is_doubted:
            self._look_back(leg, entry, row)
        if iteration and not leg.admitted:
            self.milestones.scheduled(leg, 0)
        elif not leg.admitted or leg.preempted_since_ns:
            if not (leg.arrived_ns or leg.admitted) and entry.tokens == 1:
                facts.may_be_probe(leg)
            self.schedule_in(leg, row)
        if leg.notes.guessed_end and leg.outcome:
            self._was_not_the_end(leg)
        if leg.iteration > STEPS_IN_FLIGHT or (iteration and not leg.scheduled_ns and not leg.arrived_ns):
            self.milestones.missed_token(leg, row.end_ns)
        elif iteration or leg.timers.confirm_ns:
            self.milestones.confirm_token(leg)
        elif leg.timers.candidate_ns and iteration == 0:
            self.milestones.propose_token(leg, 0)

    def _look_back(self, leg: Leg, entry: BatchMember, row: Row) -> None:
        """What the first step after a gap says of it. A chunk may as well be of a recompute, which counts from 0."""
        if entry.iter == 0 and entry.tokens in (None, leg.sizes.prompt_tokens):
            self.milestones.vouch(leg, is_first_step=True)
        else:
            self.milestones.missed_token(leg, row.end_ns)

    def on_response(self, row: Row) -> None:
        self.traits.sends_responses = True
        for leg in self.legs(row):
            if not row.attrs.end_flag:
                self._output(leg, row)
            elif self.traits.ends_replies or (
                leg.queued_ns and not (leg.admitted or leg.outputs or leg.timers.confirm_ns)
            ):
                self.on_last_response(leg, row)
            else:
                if leg.timers.confirm_ns:
                    self.milestones.confirm_token(leg)
                if leg.iteration:
                    self.milestones.missed_token(leg, row.end_ns)  # the only response to many steps
                self.milestones.output(leg, row.end_ns)
                if leg.sizes.output_tokens is None and leg.outputs == leg.iteration + 1 > 1 and not leg.sizes.forked:
                    facts.reply_size(leg, leg.outputs)
                self._conclude(leg, Outcome.COMPLETED, row)

    def on_detokenize(self, row: Row) -> None:
        """It may list unfinished prompts, or come only when the reply is whole: more output must prove it."""
        if self.traits.sends_responses:
            return
        for leg in self.legs(row, create=False):
            self.milestones.confirm_token(leg)
            self.milestones.found_token(leg, row.end_ns)
            if leg.iteration > 1 and row.end_ns >= leg.notes.listed_ns:
                self.milestones.missed_token(leg, row.end_ns)
            if leg.has_output:
                self._output(leg, row)
            else:
                self.milestones.propose_token(leg, row.end_ns)

    def on_last_response(self, leg: Leg, row: Row) -> None:
        """A last token and an abort look alike. It is an abort unless the end of a reply comes with it."""
        if leg.outcome is _COMPLETED and not leg.notes.guessed_end:
            self._last_token(leg, row.end_ns)
            self.milestones.conclude(leg, _COMPLETED, row.end_ns)
        elif leg.outcome is not _RETRIED:
            leg.notes.guessed_end = False
            self.milestones.conclude(leg, _ABORTED, row.end_ns, LONG_WAIT_NS)

    def on_decode_end(self, row: Row) -> None:
        self.traits.ends_replies = True
        for leg in self.legs(row):
            self.note_sizes(leg, row)
            was_told = leg.outcome is not None and not leg.notes.guessed_end
            leg.notes.guessed_end = False
            self.complete(leg, leg.ended_ns if was_told else row.end_ns, 0 if was_told else SHORT_WAIT_NS)

    def complete(self, leg: Leg, at_ns: int, wait_ns: int) -> None:
        """The reply is whole, so what looked like an abort was its last token."""
        if leg.outcome is _ABORTED:
            self._last_token(leg, leg.ended_ns)
        self.milestones.conclude(leg, _COMPLETED, at_ns, wait_ns)

    def _last_token(self, leg: Leg, at_ns: int) -> None:
        if not leg.outputs:
            self.check_only_output(leg, leg.sizes.output_tokens, at_ns)
        self.milestones.token(leg, at_ns, is_doubtful=False)

    def on_http_response(self, row: Row) -> None:
        """With the reply's size it is the end. Without, it may as well be the headers, or one piece of a stream."""
        for leg in self.legs(row, create=False):
            self.note_sizes(leg, row)
            sized = row.attrs.reply_tokens is not None
            if leg.sizes.forked:
                facts.reply_size(leg, None)  # it may be the size of one child
            leg.notes.is_streaming |= bool(row.attrs.stream)
            if leg.outcome and leg.notes.guessed_end and not sized and not leg.sizes.forked:
                self._was_not_the_end(leg)
            elif sized or (not leg.notes.is_streaming and (leg.has_output or leg.timers.candidate_ns)):
                self._conclude(leg, Outcome.COMPLETED, row, guessed=leg.sizes.forked or not sized)

    def on_state(self, row: Row) -> None:
        if (row.attrs.aborted or 0) > 0:
            for leg in self.legs(row, create=False):
                self._conclude(leg, Outcome.ABORTED, row)

    def _output(self, leg: Leg, row: Row) -> None:
        if leg.notes.guessed_end and leg.outcome:
            self._was_not_the_end(leg)
        self.note_token(leg, row.end_ns)

    def _conclude(self, leg: Leg, outcome: Outcome, row: Row, guessed: bool = False) -> None:
        if leg.outcome is None or leg.notes.guessed_end:
            leg.notes.guessed_end = guessed
            self.milestones.conclude(leg, outcome, row.end_ns, SHORT_WAIT_NS)

    def _was_not_the_end(self, leg: Leg) -> None:
        leg.notes.is_streaming = True
        self.milestones.revive(leg)


def _iteration(leg: Leg, entry: BatchMember, row: Row) -> int | None:
    """The request's output tokens before this step, where `iter` does not tell."""
    if entry.iter_size is not None:
        leg.notes.prompt_steps += 1
        return leg.iteration + entry.iter_size if leg.notes.prompt_steps > 1 else 0
    return {"prefill": 0, "decode": leg.iteration + 1}.get(named_batch_kind(row))
