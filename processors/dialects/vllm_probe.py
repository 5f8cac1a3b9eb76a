"""vLLM as spanjoin's own probe reports it. A front end states how a request went, and an engine how it waited."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import ClassVar

from spanjoin.processors.dialects.base import Dialect, Handler, batch_kind
from spanjoin.processors.legs import facts, limits
from spanjoin.processors.legs.identity import parent_of, without_suffix
from spanjoin.processors.legs.milestones import LONG_WAIT_NS
from spanjoin.processors.metrics.catalog import UNMEASURED
from spanjoin.processors.model.engine import Draft
from spanjoin.processors.model.leg import Leg, Outcome, Pairing, Sequence, Stated, Stream
from spanjoin.processors.model.log import Limits, PromptChunk
from spanjoin.processors.model.probe import ProbeAttrs
from spanjoin.processors.model.rows import Id, Row
from spanjoin.processors.model.rules import MAX_ID_LENGTH, MAX_SEQUENCES
from spanjoin.processors.model.spans import SECOND
from spanjoin.processors.ordering.watermarks import Process

_OUTCOMES: dict[str | None, Outcome] = {
    **dict.fromkeys(("stop", "length", "repetition"), Outcome.COMPLETED),
    "abort": Outcome.ABORTED,
    "error": Outcome.FAILED,
}
_INTAKE_WAIT_NS = 60 * SECOND  # an engine takes arrivals in only between steps, and a first step may compile kernels
_SPARE_NUMBERS = 1024


class VllmProbe(Dialect):
    """A leg is filed under vLLM's internal id. What a row tells of happened at its start."""

    name = "vllm_probe"
    framework = "vllm"
    pairing = Pairing.BY_ID
    expected: ClassVar[dict[str, str]] = {
        "probe.arrived": "TTFT and outcomes, unless the API server is on another host",
        "probe.step": "queue wait and the engine's load, unless the engines are on other hosts",
    }

    @classmethod
    def claims(cls, row: Row, process: Process, neighbours: set[str]) -> bool:
        return row.attrs.probe is not None and row.name.startswith("probe.")

    def events(self) -> dict[str, Handler]:
        handlers = {
            "probe.started": self.on_started,
            "probe.dropped": self.on_dropped,
            "probe.arrived": self.on_arrived,
            "probe.refused": self.on_refused,
            "probe.token": self.on_token,
            "probe.progress": self.on_progress,
            "probe.finished": self.on_finished,
            "probe.queued": self.on_queued,
            "probe.step": self.on_step,
            "probe.idle": self.on_idle,
            "probe.stepped": self.on_stepped,
            "probe.freed": self.on_freed,
        }
        return {name: partial(_if_sound, handler) for name, handler in handlers.items()}

    def find(self, rid: Id) -> Leg | None:
        return self.open.get(rid) or self.open.get(parent_of(str(rid)) or rid)

    def _leg(self, key: str, row: Row) -> Leg | None:
        """The leg, which is begun if its arrival was not seen."""
        leg = self.open.get(key)
        if leg is None and not self.scope.has_just_ended(key, row.end_ns):
            leg = self.begin(key, row, without_suffix(key))
            if leg and any(process.traits.counts_lost_arrivals for process in self.milestones.processes.values()):
                facts.is_fragment(leg)
        if leg:
            leg.last_seen_ns = max(leg.last_seen_ns, row.end_ns)
        return leg

    def _sequence(self, leg: Leg, sequence_id: str) -> Sequence | None:
        sequences = leg.notes.sequences
        if sequence_id not in sequences and len(sequences) < MAX_SEQUENCES:
            sequences[sequence_id] = Sequence()
            facts.has_sequence(leg, sequence_id)
            if sequence_id != leg.filing.key:
                facts.forked(leg)
        return sequences.get(sequence_id)

    # A front end

    def on_started(self, row: Row, said: ProbeAttrs) -> None:
        if self.process.meta.get("role") == "front":
            self.traits.takes_requests, self.traits.arrivals = True, 0
        else:
            self.scheduler(row)

    def lose_rows(self) -> None:
        self.traits.counts_lost_arrivals = self.traits.arrivals is not None

    def on_dropped(self, row: Row, said: ProbeAttrs) -> None:
        if self.traits.arrivals is not None and said.dropped:
            self._count_arrivals(self.traits.arrivals + said.dropped.get("probe.arrived", 0))
            self._count_lost(said.dropped.get("probe.refused", 0))

    def _count_arrivals(self, number: int) -> None:
        """Arrivals are numbered, so those that were lost count against coverage even if no row of theirs is left."""
        if self.traits.arrivals is not None:
            self._count_lost(min(number - self.traits.arrivals, facts.MAX_TOKENS))
        self.traits.arrivals = max(number, self.traits.arrivals or 0)

    def _count_lost(self, requests: int) -> None:
        if requests > 0:
            self.milestones.tally.add(UNMEASURED, ("partial",), requests)

    def on_arrived(self, row: Row, said: ProbeAttrs) -> None:
        self._count_arrivals(said.number - 1)
        self.traits.arrivals = max(said.number, self.traits.arrivals or 0)
        if leg := self._arrive(said.key, row, said):
            self.milestones.sent(leg, row.end_ns)
            facts.prompt_size(leg, said.input)
            facts.borrows(leg, said.part == "decode")
            if said.part == "prefill":
                facts.lends(leg)
            for index in range(min(said.n, MAX_SEQUENCES)):
                self._sequence(leg, f"{index}_{said.key}" if said.n > 1 else said.key)

    def on_refused(self, row: Row, said: ProbeAttrs) -> None:
        if leg := self._arrive(f"rejected-{self.process.pid}-{row.end_ns}", row, said):
            self.milestones.conclude(leg, Outcome.REJECTED, row.end_ns)

    def _arrive(self, key: str, row: Row, said: ProbeAttrs) -> Leg | None:
        self.traits.takes_requests = True
        leg = self.open.get(key)
        if leg and leg.arrived_ns:  # vLLM can be told to add no random suffix, and the client may reuse an id
            self.milestones.close(leg, leg.last_seen_ns)
            leg = None
        if leg := leg or self.begin(key, row, said.id[:MAX_ID_LENGTH]):
            self.involve(leg)
            facts.states_end(leg)
            self.milestones.arrived(leg, _moment(row), self.process.pid)
            model = self.process.meta.get("model")
            facts.stated(leg, Stated(None, model, said.lora, said.priority, said.tenant, said.trace))
        return leg

    def on_token(self, row: Row, said: ProbeAttrs) -> None:
        self.traits.takes_requests = True
        if (leg := self._leg(said.key, row)) and not leg.outputs:
            self._first_token(leg, _moment(row))

    def _first_token(self, leg: Leg, at_ns: int) -> None:
        self.milestones.vouch(leg, is_first_step=False)  # it is stated, whatever rows were lost
        self.milestones.output(leg, at_ns)

    def on_progress(self, row: Row, said: ProbeAttrs) -> None:
        for key, last_ns, pause_ns in said.progress:
            if (leg := self._leg(key, row)) and leg.last_token_ns < last_ns <= row.end_ns:
                self.milestones.outputs(leg, last_ns, 1, pause_ns)

    def on_finished(self, row: Row, said: ProbeAttrs) -> None:
        self.traits.takes_requests = True
        if (leg := self._leg(said.key, row)) is None:
            return
        streams = [Stream(first, last, size) for size, first, last in said.sequences if 0 < first <= last <= row.end_ns]
        if streams and not leg.outputs:
            self._first_token(leg, min(stream.first_token_ns for stream in streams))
        if any(stream.first_token_ns < stream.last_token_ns for stream in streams):
            self.milestones.outputs(leg, max(stream.last_token_ns for stream in streams), 1, said.pause)
        longest = max(streams, key=lambda stream: stream.tokens, default=None)
        facts.reply_size(leg, sum(size for size, _, _ in said.sequences), longest)
        facts.stated(leg, Stated(finish_reason=said.reason))
        leg.notes.guessed_end = False
        self._conclude(leg, _OUTCOMES.get(said.reason, Outcome.ENDED), _moment(row))

    def _conclude(self, leg: Leg, outcome: Outcome, at_ns: int) -> None:
        """The engine learns of an abort or a stop string after the front end, and may queue or run the leg first."""
        sequences = leg.notes.sequences.values()
        queued_ns = min((sequence.queued_ns for sequence in sequences if sequence.queued_ns), default=0)
        is_freed = all(sequence.freed_ns for sequence in sequences)
        if is_freed and 0 < queued_ns <= at_ns:
            self.milestones.queued(leg, queued_ns)
        if is_freed:
            wait_ns = 0
        elif outcome is Outcome.ABORTED and not leg.outputs and self.replicas.held:
            wait_ns = _INTAKE_WAIT_NS
        else:
            wait_ns = LONG_WAIT_NS if queued_ns else 0
        self.milestones.conclude(leg, outcome, at_ns, wait_ns)

    # An engine

    def on_queued(self, row: Row, said: ProbeAttrs) -> None:
        self._note_load(row, said)
        leg = self._leg(said.key if said.key in self.open else parent_of(said.key) or said.key, row)
        if leg is None or (sequence := self._sequence(leg, said.key)) is None:
            return
        self._remember(said)
        sequence.queued_ns, sequence.freed_ns = _moment(row), 0
        if not leg.admitted:
            self._place(leg, row)
        self.involve(leg)
        self.milestones.shows_preemptions(leg)
        if leg.sizes.prompt_tokens is None:
            facts.prompt_size(leg, said.input)
        # With n>1, the wait is that of whichever sequence runs first.
        if leg.sizes.forked:
            self.milestones.queues.enter(leg, sequence.queued_ns)
        elif not leg.outcome:
            self.milestones.queued(leg, sequence.queued_ns)

    def _place(self, leg: Leg, row: Row) -> None:
        self.runs_here(leg, row)
        facts.ranked(leg, self.process.rank)

    def _remember(self, said: ProbeAttrs) -> None:
        numbered = self.traits.numbered
        numbered[said.number] = said.key
        if said.number % _SPARE_NUMBERS == 0:  # the rows that free some may have been lost
            self.traits.numbered = {number: key for number, key in numbered.items() if self.find(key)}

    def _named(self, number: int, row: Row) -> Iterator[tuple[Leg, Sequence]]:
        """The sequence with this number, if its leg is open."""
        sequence_id = self.traits.numbered.get(number)
        if sequence_id and (leg := self.find(sequence_id)) and (sequence := leg.notes.sequences.get(sequence_id)):
            leg.last_seen_ns = max(leg.last_seen_ns, row.end_ns)
            yield leg, sequence

    def on_plan(self, row: Row, said: ProbeAttrs) -> None:
        self._note_load(row, said)
        for number in said.preempted:
            for leg, sequence in self._named(number, row):
                sequence.preempted = True
                self.milestones.preempted(leg, _moment(row))
        for number, cached in said.admitted:
            for leg, sequence in self._named(number, row):
                if not leg.admitted:
                    self._place(leg, row)
                    self.milestones.queued(leg, sequence.queued_ns)
                    if leg.sizes.prompt_tokens and not leg.sizes.is_borrowed:
                        facts.cache_hit(leg, cached / leg.sizes.prompt_tokens)
                sequence.admitted, sequence.preempted = True, False
                self._resume(leg, _moment(row))

    def _resume(self, leg: Leg, at_ns: int) -> None:
        """A request waits for as long as any of its sequences does."""
        if not any(sequence.preempted for sequence in leg.notes.sequences.values()):
            self.milestones.scheduled(leg, at_ns)

    def on_step(self, row: Row, said: ProbeAttrs) -> None:
        self.traits.kv_capacity = said.limits[2]
        self.on_plan(row, said)
        replica, size, prompts = self.scheduler(row), said.work[0], len(said.prefill)
        kind = batch_kind(prompts > 0, size > prompts)
        if self.milestones.late:
            self.milestones.steps.count_late(replica, kind, size)
            return
        if size > prompts:
            self.milestones.decoding(replica, _moment(row))
        for number in (*said.prefill, *(number for number, _ in said.members or ())):
            next(self._named(number, row), None)  # no other row shows that a long prefill goes on
        limits = replica.capacity.limits
        if not limits.is_stated or said.limits != (limits.batch_size, limits.token_budget, limits.kv_blocks):
            block = self.process.meta.get("block_size", "")
            block_tokens = int(block) if block.isdecimal() and len(block) < 10 else 0
            replica.capacity.limits = Limits(*said.limits, is_stated=True, block_tokens=block_tokens)
        step = Draft(_moment(row), size, said.work[1], said.work[2], self._prompts(said) if prompts else ())
        self.milestones.steps.began(replica, kind, step, said.load[0] if said.load else size, said.deferred)

    def _prompts(self, said: ProbeAttrs) -> tuple[PromptChunk, ...]:
        """A step always lists the tokens of its prompts, whether they have changed or not."""
        tokens, numbered = dict(said.members or said.changes), self.traits.numbered
        found = ((number, self.find(numbered.get(number, ""))) for number in sorted(said.prefill))
        return tuple(PromptChunk(leg.serial, tokens.get(number)) for number, leg in found if leg)

    def on_idle(self, row: Row, said: ProbeAttrs) -> None:
        self.on_plan(row, said)
        if said.load and not self.milestones.late:
            plan = Draft(_moment(row), 0, 0, 0, ())
            self.milestones.steps.planned(self.scheduler(row), plan, said.load[0], said.deferred)

    def on_stepped(self, row: Row, said: ProbeAttrs) -> None:
        self._note_load(row, said)
        self.milestones.steps.ended(self.scheduler(row), row.start_ns, row.end_ns)

    def on_freed(self, row: Row, said: ProbeAttrs) -> None:
        self._note_load(row, said)
        for leg, sequence in self._named(said.number, row):
            was_preempted, sequence.preempted, sequence.freed_ns = sequence.preempted, False, row.end_ns
            if was_preempted and not leg.outcome:
                self._resume(leg, row.end_ns)
            if leg.outcome and not leg.notes.guessed_end:
                self._conclude(leg, leg.outcome, leg.ended_ns)
            elif not leg.arrived_ns and all(each.freed_ns for each in leg.notes.sequences.values()):
                if not leg.admitted and any(each.traits.takes_requests for each in self.milestones.processes.values()):
                    facts.is_fragment(leg)  # its client left during a stall, and it was reported long ago
                leg.notes.guessed_end = True  # only its front end knows an abort from a stop string
                self.milestones.conclude(leg, Outcome.ENDED, row.end_ns, LONG_WAIT_NS)
        self.traits.numbered.pop(said.number, None)

    def _note_load(self, row: Row, said: ProbeAttrs) -> None:
        if said.load is None or self.milestones.late:
            return
        replica, capacity = self.scheduler(row), self.traits.kv_capacity
        replica.depths["running"], replica.depths["waiting"], blocks = said.load
        if capacity and (usage := min(1.0, blocks / capacity)) != replica.kv_usage:
            replica.kv_usage = usage
            limits.note_kv_usage(replica.capacity, usage, int(capacity))
            self.replicas.report_kv_usage(replica, row.end_ns, usage)


def _if_sound(handler: Callable[[Row, ProbeAttrs], None], row: Row) -> None:
    if row.attrs.probe is not None:
        handler(row, row.attrs.probe)


def _moment(row: Row) -> int:
    return row.start_ns or row.end_ns
