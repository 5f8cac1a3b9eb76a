"""vLLM v1: the front end and the engine cores. The workers' rows add nothing."""

import re
from collections.abc import Iterator
from typing import ClassVar

from spanjoin.processors.dialects.base import (
    NEEDS_ARRIVAL,
    QUIET_NS,
    STEPS_IN_FLIGHT,
    Dialect,
    Handler,
    named_batch_kind,
)
from spanjoin.processors.dialects.vllm_endings import judge
from spanjoin.processors.dialects.vllm_tokens import count_tokens, has_no_token_due, take_decoding, take_middle_tokens
from spanjoin.processors.legs import facts
from spanjoin.processors.legs.facts import tokens
from spanjoin.processors.legs.identity import parent_of, without_suffix
from spanjoin.processors.model.leg import Leg, Pairing, Sequence
from spanjoin.processors.model.rows import BatchMember, Id, Row
from spanjoin.processors.model.rules import MAX_SEQUENCES
from spanjoin.processors.model.spans import MILLISECOND, SECOND
from spanjoin.processors.model.traits import Traits
from spanjoin.processors.ordering.watermarks import Process

_FRONT_EVENTS = ("httpReq", "httpRes", "detokenize")
_TWIN_WINDOW_NS = 5 * SECOND  # the engine takes arrivals in after each step
_BEAM = re.compile(r"(.+)-[0-9a-f]{16,32}-beam-[0-9]+(?:-[0-9a-f]{8})?", re.DOTALL)
_DELIVERY_NS = 10 * MILLISECOND  # from the end of a step to its output
_TOKENS_NEVER_SEEN = 64


class Vllm(Dialect):
    name = "vllm"
    framework = "vllm"
    pairing = Pairing.BY_ID
    readings = ("KVCacheStatus",)
    expected: ClassVar[dict[str, str]] = {
        **NEEDS_ARRIVAL,
        "Enqueue": "queue wait, the phases of TTFT, queue depth and preemptions",
        "KVCacheStatus": "KV cache usage between requests",
        "CacheHitRate": "the prefix-cache hit rate",
        "Free": "aborts and stop strings, which then expire",
        "detokenize": "TTFT and TPOT",
        "httpRes": "completions, which are then only `ended`",
    }

    @classmethod
    def claims(cls, row: Row, process: Process, neighbours: set[str]) -> bool:
        if row.domain == "Schedule.KVCache" or (row.name, row.domain) == ("modelExec", "Execute"):
            return True
        if row.domain == "Engine":
            return row.name in _FRONT_EVENTS
        attrs = row.attrs
        if not row.domain and row.name in ("httpRes", "detokenize"):
            return cls.name in neighbours
        if row.domain not in ("Schedule", "") or process.traits.takes_requests:
            return False
        if row.name == "batchFrameworkProcessing" and isinstance(attrs.rid, list):
            return any(isinstance(entry, BatchMember) and entry.num_prompt_tokens is not None for entry in attrs.rid)
        is_sized = attrs.queue_size is not None or cls.name in neighbours
        return row.name in ("Enqueue", "Dequeue") and attrs.queue_name in ("WAITING", "RUNNING") and is_sized

    def events(self) -> dict[str, Handler]:
        return {
            "httpReq": self.on_request,
            "Enqueue": self.on_enqueue,
            "CacheHitRate": self.on_cache_hit,
            "Dequeue": self.on_dequeue,
            "KVCacheStatus": self.note_kv_usage,
            "batchFrameworkProcessing": self.on_batch,
            "modelExec": self.on_execute,
            "Free": self.on_free,
            "httpRes": self.on_answer,
            "detokenize": self.on_detokenize,
        }

    # A leg is filed under its external id until the engine's first row names it, and then under its internal id.

    def find(self, rid: Id) -> Leg | None:
        for _, leg in self._candidates(str(rid)):
            return leg
        return None

    def _candidates(self, rid: str) -> Iterator[tuple[str, Leg]]:
        """The legs that `rid` may name, likeliest first, each with the internal id that it would then have."""
        if (search := _search_of(rid)) and (leg := self.open.get(search)):
            yield search, leg
        for internal in filter(None, (rid, parent_of(rid))):
            leg = self.open.get(internal) or self.open.get(without_suffix(internal))
            if leg and (leg.filing.key == internal or not leg.notes.sequences):
                yield internal, leg

    def resolve(self, rid: Id, row: Row, create: bool) -> Leg | None:
        rid = str(rid)
        for internal, leg in self._candidates(rid):
            self.scope.rekey(leg, internal)
            return leg
        internal = _search_of(rid) or parent_of(rid) or rid
        if any(self.scope.has_just_ended(key, row.end_ns) for key in (rid, internal, without_suffix(internal))):
            return None
        return self.begin(internal, row, without_suffix(internal)) if create else None

    def _named(
        self, row: Row, create: bool = True, entries: list[BatchMember] | None = None
    ) -> Iterator[tuple[Leg, Sequence, BatchMember]]:
        for entry in self.entries(row) if entries is None else entries:
            rid = str(entry.rid)
            leg = self.open.get(rid) or self.resolve(rid, row, create)
            if leg and (sequence := leg.notes.sequences.get(rid) or self._add_sequence(leg, rid)):
                if row.end_ns > leg.last_seen_ns:
                    leg.last_seen_ns = row.end_ns
                yield leg, sequence, entry

    def _add_sequence(self, leg: Leg, rid: str) -> Sequence | None:
        notes = leg.notes
        if _search_of(rid):
            notes.is_beam_search = True
            notes.sequences = {
                beam: own for beam, own in notes.sequences.items() if not (own.delivered and own.freed_ns)
            }
            self.milestones.loses_count(leg)
        if len(notes.sequences) >= MAX_SEQUENCES:
            notes.is_incomplete = True
            return None
        sequence = notes.sequences[rid] = Sequence()
        if len(leg.sizes.sequence_ids) < MAX_SEQUENCES:
            facts.has_sequence(leg, rid)
        if rid != leg.filing.key:
            facts.forked(leg)
            notes.is_incomplete |= bool(leg.timers.lost_ns)
        if leg.outcome:
            self.milestones.revive(leg)
        return sequence

    def _process_of(self, leg: Leg) -> Process | None:
        """The engine core that queued the leg, if that is on this host."""
        replica = self.replicas.held.get(leg.origin.place.number)
        return self.milestones.processes.get(replica.process) if replica else None

    def _engine(self, leg: Leg) -> Traits | None:
        process = self._process_of(leg)
        return process.traits if process else None

    def _review(self, leg: Leg) -> None:
        judge(leg, self._engine(leg), self.milestones)

    # The front end

    def on_request(self, row: Row) -> None:
        for rid in self.own_ids(row):
            search = _search_of(rid)
            earlier = self.open.get(search or rid)
            if earlier and search:
                earlier.last_seen_ns = max(earlier.last_seen_ns, row.end_ns)
                self.milestones.revive(earlier)
            elif earlier and not earlier.notes.sequences and 0 < row.start_ns - earlier.arrived_ns < _TWIN_WINDOW_NS:
                if twin := self.begin(rid, row, awaits_engine_id=True):
                    self.milestones.arrived(twin, row.start_ns, self.process.pid)
            else:
                self.arrive(search or rid, row)

    def on_answer(self, row: Row) -> None:
        """An output with a finish reason, which may as well be an error or an abort. Its `detokenize` follows."""
        self.traits.takes_requests = True
        for leg, sequence, _ in self._named(row):
            engine, reply = self._engine(leg), tokens(row.attrs.reply_tokens)
            sequence.is_tokenless = engine is not None and has_no_token_due(leg, sequence, reply, engine)
            # The size is read before the last output is counted.
            sequence.answered_ns = row.end_ns
            sequence.tokens = None if reply is None else reply + (not sequence.is_tokenless)
            if not (leg.notes.is_beam_search and leg.sizes.prompt_tokens):
                facts.prompt_size(leg, tokens(row.attrs.prompt_tokens) or leg.sizes.prompt_tokens)
            if engine and engine.reports_blocks and not sequence.freed_ns and not leg.has_holes:
                facts.lends(leg)
            if leg.timers.is_doubted and reply == 0 and not leg.sizes.forked:
                self.milestones.vouch(leg, is_first_step=False)
            if (
                (reply or 0) > sequence.outputs + bool(leg.timers.candidate_ns)
                and engine
                and engine.reports_steps
                and not sequence.surplus
            ):
                self.milestones.loses_count(leg)
            if not sequence.is_tokenless:
                self.milestones.output_is_due(leg, row.end_ns)
            self.check_only_output(leg, reply, row.end_ns)
            self._review(leg)

    def on_detokenize(self, row: Row) -> None:
        self.traits.takes_requests = True
        end_ns, output = row.end_ns, self.milestones.output
        for leg, sequence, _ in self._named(row, entries=take_middle_tokens(row, self.open, self.milestones)):
            if not sequence.is_tokenless:
                if leg.outputs:
                    output(leg, end_ns)
                else:
                    self._first_output(leg, sequence, end_ns)
                sequence.outputs += 1
                sequence.first_token_ns = sequence.first_token_ns or end_ns
            sequence.last_token_ns = end_ns
            if sequence.answered_ns or sequence.freed_ns:
                sequence.delivered = bool(sequence.answered_ns)
                self._review(leg)

    def _first_output(self, leg: Leg, sequence: Sequence, at_ns: int) -> None:
        """The front end's rows may come back later than the engine's, and this may be their first."""
        engine = self._process_of(leg) if leg.timers.is_doubted and not leg.sizes.forked else None
        if engine and not engine.gap and leg.notes.listed_ns >= engine.resumed_ns:
            is_next_step_new = sequence.made == 2 and at_ns - leg.notes.listed_ns < _DELIVERY_NS
            if sequence.made == 1 or is_next_step_new:
                self.milestones.vouch(leg, is_first_step=False)
        self.note_token(leg, at_ns)

    # An engine core

    def on_enqueue(self, row: Row) -> None:
        self.note_queue(row)
        if row.attrs.queue != "waiting":
            return
        for leg, sequence, _ in self._named(row):
            self.runs_here(leg, row)
            facts.ranked(leg, self.rank(row))
            self.milestones.shows_preemptions(leg)
            if not sequence.admitted or row.end_ns <= leg.scheduled_ns:
                if not leg.had_output_by(row.end_ns) and not (leg.has_holes and sequence.freed_ns):
                    self.milestones.queued(leg, row.end_ns)
                self._waits_again(leg, sequence)
            elif sequence.freed_ns or not self.traits.reports_blocks:
                self._preempt(leg, sequence, row.end_ns)
            else:  # it has kept its blocks, so this is another piece of its input
                self._review(leg)

    def _preempt(self, leg: Leg, sequence: Sequence, at_ns: int) -> None:
        if not sequence.preempted:
            self.milestones.preempted(leg, at_ns)
        sequence.preempted, sequence.freed_ns = True, 0
        self._review(leg)

    def _waits_again(self, leg: Leg, sequence: Sequence) -> None:
        """The engine names a sequence whose blocks it has freed, so that was not its end."""
        if sequence.freed_ns and (sequence.admitted or sequence.outputs):
            self._preempt(leg, sequence, sequence.freed_ns)
        elif sequence.freed_ns:
            sequence.freed_ns = 0
            self._review(leg)

    def on_cache_hit(self, row: Row) -> None:
        """An attempt to admit the request."""
        self.traits.reports_blocks = True
        for leg, sequence, _ in self._named(row, create=False):
            facts.cache_hit(leg, row.attrs.hit_cache)
            leg.notes.admissions += 1
            was_freed = sequence.freed_ns
            self._waits_again(leg, sequence)
            if was_freed and sequence.preempted and not self.traits.reports_steps:
                self._admit(leg, sequence)
                self.milestones.scheduled(leg, 0)  # no row will say when it runs again

    def on_dequeue(self, row: Row) -> None:
        self.note_queue(row)
        if row.attrs.queue == "waiting":
            for leg, sequence, _ in self._named(row, create=False):
                self._waits_again(leg, sequence)
                if self._admit(leg, sequence):
                    self.milestones.scheduled(leg, row.end_ns)

    @staticmethod
    def _admit(leg: Leg, sequence: Sequence) -> bool:
        """Whether the request runs with this: it waits again for as long as any of its sequences does."""
        sequence.admitted, sequence.preempted = True, False
        return not any(other.preempted for other in leg.notes.sequences.values())

    def on_batch(self, row: Row) -> None:
        self.traits.reports_batches = True
        self._step(row)

    def on_execute(self, row: Row) -> None:
        if not self.traits.reports_batches:
            self._step(row)

    def _step(self, row: Row) -> None:
        # Where the worker shares the engine's thread, `modelExec` counts its rows too.
        self.traits.reports_steps, max_jump = True, 1 if self.traits.reports_batches else STEPS_IN_FLIGHT
        (entries, tokens), kind = self.batch(row), named_batch_kind(row)
        others = entries if kind == "prefill" else take_decoding(entries, row.end_ns, self.open)
        for leg, sequence, entry in self._named(row, entries=others):
            previous, sequence.iteration = sequence.iteration, entry.iter
            if entry.iter and (previous is None or entry.iter - previous > max_jump):
                self._lost_steps(leg, row)
            if sequence.freed_ns or sequence.answered_ns:
                self._runs_on(leg, sequence, row)
            if not leg.outputs and not leg.missed_ns:
                self._before_first_token(leg, sequence, entry, previous, row)
            elif previous is None and leg.sizes.prompt_tokens is None:
                facts.prompt_size(leg, entry.num_prompt_tokens)
            if (sequence.preempted or not sequence.admitted) and self._admit(leg, sequence):
                self.schedule_in(leg, row)
            count_tokens(sequence, entry)
        self.traits.last_step_ns = row.end_ns
        self.note_step(row, kind, len(entries), self.prompts_among(kind, others), tokens)

    def _lost_steps(self, leg: Leg, row: Row) -> None:
        """`iter` counts the steps that listed the id, whether or not profiling was on. Others lost rows too."""
        if max(leg.timers.resumed_ns, self.process.resumed_ns) > self.traits.last_step_ns:
            return  # the gap is known
        start_ns = self.traits.last_step_ns or row.start_ns
        others = self.milestones.legs.values() if row.start_ns - start_ns > QUIET_NS else ()
        self.milestones.lost_rows({leg, *others}, start_ns, row.start_ns or row.end_ns)

    def _runs_on(self, leg: Leg, sequence: Sequence, row: Row) -> None:
        if sequence.freed_ns:
            if row.start_ns > sequence.freed_ns:
                self._waits_again(leg, sequence)
        elif row.start_ns > sequence.answered_ns:  # on another piece of its input, which it has waited for
            sequence.answered_ns, sequence.delivered, sequence.is_tokenless, sequence.made = (
                0,
                False,
                False,
                sequence.outputs,
            )
            leg.notes.is_streaming = True
            self.milestones.loses_count(leg)
            self._review(leg)

    def _before_first_token(
        self, leg: Leg, sequence: Sequence, entry: BatchMember, previous: int | None, row: Row
    ) -> None:
        prompt, computed = tokens(entry.num_prompt_tokens), tokens(entry.num_computed_tokens)
        facts.prompt_size(leg, prompt or leg.sizes.prompt_tokens)
        decoded = None if prompt is None or computed is None else computed - prompt
        is_next = (entry.iter or 0) == (0 if previous is None else previous + 1)
        if prompt and computed is not None and not entry.iter and leg.sizes.is_borrowed is None:
            facts.borrows(leg, _is_borrowed(prompt, computed, leg.sizes.cache_hit))
        if leg.timers.is_doubted and not leg.sizes.forked:
            ends_prompt = decoded is not None and decoded < 0 and decoded + (entry.tokens or 0) == 0
            if ends_prompt or (is_next and (not sequence.made or (decoded == 0 and leg.timers.candidate_ns))):
                self.milestones.vouch(leg, is_first_step=entry.iter == 0)
        if not is_next and not leg.admitted and previous is None:
            self.milestones.scheduled(leg, 0)
        leg.notes.listed_ns = row.end_ns
        if decoded is not None:
            has_passed = decoded >= 0 and (leg.timers.is_doubted or (previous is None and not is_next))
            if has_passed or (decoded > _TOKENS_NEVER_SEEN and not self.milestones.state.last_output_ns):
                self.milestones.missed_token(leg, row.end_ns)
        self.milestones.confirm_token(leg)

    def on_free(self, row: Row) -> None:
        """The sequence has finished, been preempted or been aborted. Other rows, or their absence, say which."""
        self.traits.reports_blocks = was_running = True
        self.note_kv_usage(row)
        for leg, sequence, _ in self._named(row, create=False):
            sequence.freed_ns = row.end_ns
            self.traits.speculates |= bool(sequence.surplus and leg.queued_ns) and not leg.has_holes
            was_running = (sequence.admitted or bool(sequence.outputs)) and not sequence.preempted
            self._review(leg)
        # Leaving a queue for good is not reported.
        queue, replica = "running" if was_running else "waiting", self.replica(row)
        if replica and replica.depths.get(queue) and not self.milestones.late:
            replica.depths[queue] = max(replica.depths[queue] - 1, 0)


def _search_of(rid: str) -> str | None:
    """Beam search sends each beam of each step as a one-token request, `<the search's id>-<random>-beam-<k>`."""
    match = "-beam-" in rid and _BEAM.fullmatch(rid)
    return match[1] if match else None


def _is_borrowed(prompt: int, computed: int, cache_hit: float | None) -> bool:
    """Whether more was computed beforehand than the engine's own prefix cache held. The hit is given to 4 digits."""
    if cache_hit is None:
        return 0 < prompt - 1 <= computed
    return computed > (cache_hit + 1e-4) * prompt + 1
