"""The neutral milestones of a leg, which every dialect reports in, and the timers that follow from them."""

from collections.abc import Iterable

from spanjoin.processors.legs import facts
from spanjoin.processors.legs.context import Context
from spanjoin.processors.legs.identity import IdScope, ScopeState, excuse, involve
from spanjoin.processors.legs.load import HostLoad
from spanjoin.processors.legs.queues import BOOKING_LAG_NS, Queues
from spanjoin.processors.legs.refusals import Refusals
from spanjoin.processors.legs.replicas import Replica, Replicas
from spanjoin.processors.legs.sight import BY_ABSENCE, Sight
from spanjoin.processors.legs.steps import Steps
from spanjoin.processors.legs.timers import Agenda
from spanjoin.processors.metrics.aggregates import Tally
from spanjoin.processors.metrics.catalog import CACHE_HIT, PREEMPTIONS
from spanjoin.processors.model.leg import Leg, Outcome
from spanjoin.processors.model.spans import MAX_TIME_NS, MILLISECOND, SECOND
from spanjoin.processors.ordering.watermarks import Process

SHORT_WAIT_NS = SECOND
"""How long a verdict waits for a row that the same process writes within a millisecond."""
LONG_WAIT_NS = 2 * SECOND
"""How long it waits for a row of another process."""
_OPEN = Outcome.OPEN
_DOUBT_NS = 300 * MILLISECOND
_REFUSAL_NS = 5 * SECOND  # a front end may tokenise a long prompt while later ones go ahead


class OpenLegs:
    """The open legs of one host. Milestones come in the host's order of time, and the first of each kind stands."""

    def __init__(
        self, host: str, state: HostLoad, processes: dict[int, Process], tally: Tally, context: Context
    ) -> None:
        self.host, self.state, self.processes, self.tally, self.context = host, state, processes, tally, context
        self.legs: dict[int, Leg] = {}
        self.queues = Queues(state.queues, self.legs, tally)
        self.replicas = Replicas(host, state.replicas, processes, self.queues, context)
        self.steps, self.sight = Steps(self.replicas, self.legs, tally, context), Sight(processes)
        self.refusals = Refusals(state.fronts, self.replicas)
        self.scopes = {number: IdScope(scope) for number, scope in state.scopes.items()}
        self.late = False
        """While set, rows may fill in open legs, and start only those that are requests if they end too."""
        self.next_due_ns = 0
        self._touched = context.touched
        self._objectives_ns = context.rules.ttft_bounds_ns(context.service)
        self._verdicts, self._deadlines = Agenda(), Agenda()

    def scope(self, number: int) -> IdScope:
        if number not in self.scopes:
            self.scopes[number] = IdScope(self.state.scopes.setdefault(number, ScopeState()))
        return self.scopes[number]

    def hold(self, leg: Leg) -> None:
        """Take charge of a new leg, or of one restored from a snapshot."""
        self.legs[leg.serial] = leg
        self.scope(leg.filing.scope).add(leg)
        self.replicas.hold(leg)
        self._touched.add(leg.membership.request)
        timers = leg.timers
        self._set_deadline(leg, timers.deadline_ns or self._first_deadline(leg))
        if leg.arrived_ns:
            self.refusals.watch(leg)
        if timers.verdict_due_ns:
            self._await_verdict(leg, timers.verdict_due_ns)
        if timers.confirm_ns:
            self._await_verdict(leg, timers.confirm_ns)

    def arrived(self, leg: Leg, at_ns: int, pid: int) -> None:
        leg.arrived_ns = leg.first_seen_ns = at_ns
        facts.taken_by(leg, pid)
        self.refusals.watch(leg)
        self._bring_forward(leg, at_ns + self._objectives_ns[0])
        self._touched.add(leg.membership.request)

    @staticmethod
    def sent(leg: Leg, at_ns: int) -> None:
        leg.sent_ns = leg.sent_ns or at_ns

    def queued(self, leg: Leg, at_ns: int) -> None:
        if leg.queued_ns:
            return
        if leg.timers.is_doubted:
            leg.timers.doubted_queued_ns = leg.timers.doubted_queued_ns or at_ns
            return
        leg.queued_ns = at_ns
        self.queues.enter(leg, at_ns)
        self._touched.add(leg.membership.request)
        for other in self.refusals.queued(leg) if leg.arrived_ns and not self.late else ():
            other.timers.overtaken_ns = at_ns
            self._bring_forward(other, at_ns + _REFUSAL_NS)

    def scheduled(self, leg: Leg, at_ns: int) -> None:
        """The leg runs, for the first time or again. `at_ns` is 0 if the moment itself was not seen."""
        if leg.timers.is_doubted and not leg.admitted:
            leg.timers.doubted_scheduled_ns = leg.timers.doubted_scheduled_ns or at_ns
            return
        if not leg.admitted:
            self.queues.admit(leg, at_ns)
            self.admit(leg, at_ns)
        if leg.preempted_since_ns:
            self._end_preemption(leg, at_ns)

    def admit(self, leg: Leg, at_ns: int) -> None:
        leg.admitted, leg.scheduled_ns = True, at_ns
        self._touched.add(leg.membership.request)
        if leg.sizes.cache_hit is not None:
            self.tally.observe(CACHE_HIT, round(leg.sizes.cache_hit * CACHE_HIT.scale), leg.origin.labels)

    def vouch(self, leg: Leg, is_first_step: bool) -> None:
        """A step shows that the leg had no token in a gap, and perhaps that it did not run in it at all."""
        timers = leg.timers
        if not timers.is_doubted:
            return
        timers.is_doubted = False
        if is_first_step and not leg.admitted:
            timers.lost_ns, leg.has_holes = 0, False
            if timers.doubted_queued_ns:
                self.queued(leg, timers.doubted_queued_ns)
            if timers.doubted_scheduled_ns:
                self.scheduled(leg, timers.doubted_scheduled_ns)
        else:
            self.scheduled(leg, 0)

    @staticmethod
    def loses_count(leg: Leg) -> None:
        """Its outputs are not those of one reply, so they show no pauses."""
        leg.has_holes = True

    @staticmethod
    def shows_preemptions(leg: Leg) -> None:
        """The rows that would show a preemption are there, so none seen means none."""
        leg.preemptions = leg.preemptions or 0

    def inherit(self, leg: Leg, early: Leg, at_ns: int) -> None:
        """Rows under another id turn out to be this leg's."""
        facts.is_fragment(early)
        facts.ranked(leg, early.origin.rank)
        if replica := self.state.replicas.get(early.origin.place.number):
            self.replicas.assign(leg, replica)
        leg.preemptions = early.preemptions
        if early.queued_ns:
            self.queued(leg, early.queued_ns)
        if early.admitted:
            self.scheduled(leg, early.scheduled_ns)
        self.close(early, at_ns)

    def preempted(self, leg: Leg, at_ns: int) -> None:
        """`at_ns` is 0 where the spans show only that it happened."""
        leg.preemptions = (leg.preemptions or 0) + 1
        self.tally.add(PREEMPTIONS, leg.origin.labels)
        if at_ns:
            leg.preempted_since_ns = leg.preempted_since_ns or at_ns
        else:
            leg.preempted_ns = None

    def token(self, leg: Leg, at_ns: int, is_doubtful: bool) -> None:
        """As `output`, but a doubtful first token waits a moment for the next step to show that it is no later one."""
        if leg.missed_ns:
            self.found_token(leg, at_ns)
        if leg.timers.confirm_ns:
            self.confirm_token(leg)
        elif (is_doubtful or leg.timers.is_doubted) and not leg.has_output:
            leg.timers.confirm_ns = at_ns + _DOUBT_NS
            self.propose_token(leg, at_ns)
            self._await_verdict(leg, leg.timers.confirm_ns)
            return
        self.output(leg, at_ns)

    def output(self, leg: Leg, at_ns: int) -> None:
        """One or more tokens were produced."""
        if leg.outputs:
            pause_ns = at_ns - leg.last_token_ns
            if pause_ns < 0:
                leg.outputs += 1
                return
            if pause_ns > leg.longest_pause_ns:
                leg.longest_pause_ns = pause_ns
        else:
            if leg.timers.is_doubted:
                self.missed_token(leg, at_ns)
            if leg.arrived_ns and not (leg.queued_ns or leg.origin.place.number or leg.has_holes):
                self.refusals.served_unqueued(leg)
            leg.token_ns, leg.timers.candidate_ns, leg.timers.confirm_ns = (0 if leg.missed_ns else at_ns), 0, 0
            if not leg.admitted:
                self.queues.lose_sight(leg, at_ns)
            self.steps.first_token(leg)
            self._touched.add(leg.membership.request)
        leg.outputs += 1
        leg.last_token_ns = self.state.last_output_ns = at_ns

    def outputs(self, leg: Leg, last_ns: int, count: int, longest_pause_ns: int) -> None:
        """Several outputs at once, none of them the first."""
        if not leg.outputs or leg.timers.candidate_ns:
            self.confirm_token(leg)
            self.missed_token(leg, last_ns)
        leg.outputs += count
        if longest_pause_ns > leg.longest_pause_ns:
            leg.longest_pause_ns = longest_pause_ns
        leg.last_token_ns = self.state.last_output_ns = last_ns

    def decoding(self, replica: Replica, at_ns: int) -> None:
        """A replica carries on with requests that have had output, where no row tells of each output."""
        replica.last_output_ns = self.state.last_output_ns = at_ns

    @staticmethod
    def output_is_due(leg: Leg, at_ns: int) -> None:
        """An output follows at once, so the pause before it counts even if its own row is lost."""
        if leg.outputs:
            leg.longest_pause_ns = max(leg.longest_pause_ns, at_ns - leg.last_token_ns)

    def propose_token(self, leg: Leg, at_ns: int) -> None:
        """Note a possible first token or, with 0, withdraw it."""
        leg.timers.candidate_ns = at_ns
        self._touched.add(leg.membership.request)

    def confirm_token(self, leg: Leg) -> None:
        if leg.timers.candidate_ns:
            self.output(leg, leg.timers.candidate_ns)

    def missed_token(self, leg: Leg, at_ns: int) -> None:
        if not leg.has_output:
            leg.missed_ns, leg.timers.candidate_ns, leg.timers.confirm_ns = at_ns, 0, 0
            self.vouch(leg, is_first_step=False)

    @staticmethod
    def found_token(leg: Leg, at_ns: int) -> None:
        """An output from before the step that made it look lost was only read late, its writer having lagged."""
        if at_ns < leg.missed_ns and leg.scheduled_ns and not (leg.outputs or leg.has_holes):
            leg.missed_ns = 0

    def conclude(self, leg: Leg, outcome: Outcome, at_ns: int, wait_ns: int = 0, by_silence: bool = False) -> None:
        """The leg ended at `at_ns`, unless a row within `wait_ns` says otherwise."""
        leg.outcome, leg.ended_ns, leg.timers.rests_on_silence = outcome, at_ns, by_silence
        if not leg.admitted:
            self.queues.leave(leg, at_ns)
        if not leg.arrived_ns:
            wait_ns = max(wait_ns, SHORT_WAIT_NS)  # an arrival that is a span may end after the request does
        if wait_ns:
            leg.timers.verdict_due_ns = (at_ns if at_ns > leg.last_seen_ns else leg.last_seen_ns) + wait_ns
            self._await_verdict(leg, leg.timers.verdict_due_ns)
        else:
            self.close(leg, leg.last_seen_ns)

    @staticmethod
    def if_over(leg: Leg, outcome: Outcome) -> None:
        """How the leg has ended, should its engine on another host turn out to have finished."""
        leg.outcome_if_over = outcome

    def told_end(self, leg: Leg, outcome: Outcome, ended_ns: int) -> None:
        """Another host's leg shows how this one ended, which its own rows do not."""
        if leg.outcome in (None, Outcome.OPEN):
            leg.outcome, leg.ended_ns = outcome, ended_ns

    def revive(self, leg: Leg) -> None:
        leg.outcome, leg.ended_ns, leg.timers.verdict_due_ns = None, 0, 0
        if leg.queued_ns and not (leg.has_holes or leg.has_output):
            self.queues.enter(leg, leg.queued_ns)
        self._touched.add(leg.membership.request)

    def close(self, leg: Leg, at_ns: int, otherwise: Outcome = Outcome.OPEN) -> None:
        """Settle the leg with the outcome that it has, having watched it until `at_ns`."""
        leg.outcome = leg.outcome or otherwise
        if leg.timers.confirm_ns or (leg.sizes.output_tokens == 1 and leg.outcome is Outcome.COMPLETED):
            self.confirm_token(leg)
        if leg.preempted_since_ns:
            self._end_preemption(leg, leg.ended_ns)
        leg.closed_ns, leg.timers.verdict_due_ns = self.sight.seen_until(leg, at_ns), 0
        scope = self.scopes[leg.filing.scope]
        scope.remove(leg)
        scope.ended[leg.filing.key] = at_ns if at_ns > leg.last_seen_ns else leg.last_seen_ns
        if leg.outcome is _OPEN and self.sight.is_unseen(leg):
            scope.lost[leg.filing.key] = at_ns + self.context.rules.request_timeout_ns
        self.refusals.forget(leg)
        self.queues.close(leg)
        del self.legs[leg.serial]
        self.context.closed += 1
        self._touched.add(leg.membership.request)
        self.replicas.release(leg, is_host_idle=not self.legs)

    def legs_of(self, process: Process) -> list[Leg]:
        return [leg for leg in self.legs.values() if process.number in leg.filing.processes]

    # Gaps

    def lose_sight(self, process: Process, kind: str, at_ns: int) -> None:
        process.gap, process.gap_ns = kind, at_ns
        self.steps.flush(process.lineage, at_ns)
        for leg in self.legs_of(process):
            self.queues.lose_sight(leg, at_ns)
            self._bring_forward(leg, self.sight.give_up_ns(leg))

    def regain_sight(self, process: Process, at_ns: int, successor: Process | None = None) -> None:
        """The process's rows come again, in the same source or in that of its `successor`."""
        start_ns, own = process.gap_ns or process.newest_ns, self.legs_of(process)
        # A request that no engine has taken may have been this one's.
        is_engine = any(replica.lineage == process.lineage for replica in self.state.replicas.values())
        untaken = [leg for leg in self.legs.values() if is_engine and not leg.is_taken and leg not in own]
        for leg in own:
            if self.sight.doubts_end(leg):
                self.revive(leg)
            if successor:
                involve(leg, successor.number)
                excuse(leg, process.number)
        (successor or process).resumed_ns = at_ns
        if not successor:
            process.gap, process.gap_ns = "", 0
        self.lost_rows(own + untaken, start_ns, at_ns)

    def lost_rows(self, legs: Iterable[Leg], start_ns: int, end_ns: int) -> None:
        """Rows of these legs may have been lost in this stretch."""
        self.state.last_gap = start_ns, end_ns
        for leg in legs:
            if not leg.outcome or leg.last_seen_ns > start_ns - SHORT_WAIT_NS:
                self.queues.lose_sight(leg, start_ns)
                self.sight.note_gap(leg, start_ns, end_ns)
                if leg.outcome in BY_ABSENCE and not leg.origin.states_end and leg.last_seen_ns >= start_ns:
                    leg.outcome, leg.ended_ns = Outcome.ENDED, 0
                    facts.reply_size(leg, None)
                self._bring_forward(leg, self.sight.give_up_ns(leg) or MAX_TIME_NS)

    def settle(self, at_ns: int, is_final: bool) -> None:
        """All sources have closed. Until that is final, new ones may carry on with the legs that are not over."""
        # Where the rows end while requests run, they were cut off, and an ending at the edge may lack its other half.
        is_cut = any(
            leg.admitted and not leg.outcome and at_ns - leg.last_seen_ns < SHORT_WAIT_NS for leg in self.legs.values()
        )
        for leg in list(self.legs.values()):
            is_in_doubt = self.sight.doubts_end(leg)
            if is_final and is_in_doubt and is_cut:
                self.revive(leg)
            if self.refusals.holds_against(leg) and at_ns - leg.timers.overtaken_ns >= SHORT_WAIT_NS:
                self.close(leg, at_ns, Outcome.REJECTED)
            elif is_final or (leg.outcome and not is_in_doubt):
                self.close(leg, at_ns)

    # Timers

    def fire_timers(self, now_ns: int, proven_ns: int) -> None:
        """Act on all that fell due before `now_ns`. Nothing is breached or expired past `proven_ns`."""
        for due_ns, leg in self._verdicts.due(now_ns, len(self.legs)):
            if leg.timers.confirm_ns == due_ns:
                self.confirm_token(leg)
            if leg.timers.verdict_due_ns == due_ns and not self.sight.doubts_end(leg):
                self.close(leg, due_ns)
        for due_ns, leg in self._deadlines.due(proven_ns, len(self.legs)):
            if leg.timers.deadline_ns == due_ns:
                self._meet_deadline(leg, due_ns)
        self.queues.keep_up(proven_ns - proven_ns % SECOND - BOOKING_LAG_NS)
        next_second_ns = now_ns - now_ns % SECOND + SECOND - 1
        self.next_due_ns = min(self._verdicts.next_ns, self._deadlines.next_ns, next_second_ns)

    def _meet_deadline(self, leg: Leg, now_ns: int) -> None:
        self._touched.add(leg.membership.request)
        give_up_ns, timers = self.sight.give_up_ns(leg), leg.timers
        if timers.verdict_due_ns >= now_ns:
            self._set_deadline(leg, timers.verdict_due_ns + 1)
        elif 0 < give_up_ns <= now_ns:
            if self.sight.doubts_end(leg):
                self.revive(leg)
            self.close(leg, now_ns)
        elif self.refusals.holds_against(leg) and now_ns >= timers.overtaken_ns + _REFUSAL_NS:
            self.close(leg, now_ns, Outcome.REJECTED)
        elif now_ns - leg.last_seen_ns >= self.context.rules.request_timeout_ns:
            self.close(leg, now_ns, Outcome.OPEN if leg.has_holes or self.sight.gaps(leg) else Outcome.EXPIRED)
        else:
            self._set_deadline(leg, self._next_deadline(leg, now_ns))

    def _first_deadline(self, leg: Leg) -> int:
        expiry_ns = leg.last_seen_ns + self.context.rules.request_timeout_ns
        breach_ns = (leg.arrived_ns or leg.first_seen_ns) + self._objectives_ns[0]
        return breach_ns if breach_ns < expiry_ns else expiry_ns

    def _next_deadline(self, leg: Leg, now_ns: int) -> int:
        expiry_ns = leg.last_seen_ns + self.context.rules.request_timeout_ns
        since_ns = leg.arrived_ns or leg.first_seen_ns
        breaches_ns = (since_ns + objective_ns for objective_ns in self._objectives_ns)
        refusal_ns = leg.timers.overtaken_ns and leg.timers.overtaken_ns + _REFUSAL_NS
        return min(
            due_ns for due_ns in (expiry_ns, *breaches_ns, refusal_ns, self.sight.give_up_ns(leg)) if due_ns > now_ns
        )

    def _bring_forward(self, leg: Leg, due_ns: int) -> None:
        if due_ns < leg.timers.deadline_ns:
            self._set_deadline(leg, due_ns)

    def _set_deadline(self, leg: Leg, due_ns: int) -> None:
        leg.timers.deadline_ns = due_ns
        self._deadlines.add(due_ns, leg)
        if due_ns < self.next_due_ns:
            self.next_due_ns = due_ns

    def _await_verdict(self, leg: Leg, due_ns: int) -> None:
        self._verdicts.add(due_ns, leg)
        if due_ns < self.next_due_ns:
            self.next_due_ns = due_ns

    @staticmethod
    def _end_preemption(leg: Leg, at_ns: int) -> None:
        known = leg.preempted_ns is not None and at_ns >= leg.preempted_since_ns
        leg.preempted_ns = (leg.preempted_ns or 0) + at_ns - leg.preempted_since_ns if known else None
        leg.preempted_since_ns = 0
