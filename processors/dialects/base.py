"""What all dialects share: finding the legs that a row names, and what it says of them."""

from collections.abc import Callable, Container, Mapping
from copy import deepcopy
from typing import Any, ClassVar

from spanjoin.processors.dialects.condense import last_readings, superseded_readings
from spanjoin.processors.dialects.schedulers import Schedulers
from spanjoin.processors.legs import facts
from spanjoin.processors.legs.facts import MAX_TOKENS
from spanjoin.processors.legs.identity import HOST_SCOPE, involve
from spanjoin.processors.legs.milestones import SHORT_WAIT_NS, OpenLegs
from spanjoin.processors.metrics.catalog import SPANS_REFUSED, UNMEASURED
from spanjoin.processors.model import rows
from spanjoin.processors.model.finished import Refusal
from spanjoin.processors.model.leg import Filing, Leg, Origin, Pairing
from spanjoin.processors.model.log import PromptChunk
from spanjoin.processors.model.request import total
from spanjoin.processors.model.rows import BatchMember, Id, Row
from spanjoin.processors.model.rules import MAX_ID_LENGTH
from spanjoin.processors.model.spans import MILLISECOND, SECOND, BadRow, Group
from spanjoin.processors.ordering.watermarks import Process

Handler = Callable[[Row], None]

STEPS_IN_FLIGHT = 4
"""How far a scheduler's count of a request's tokens may run ahead of its output, or jump, with no row lost."""
QUIET_NS = 250 * MILLISECOND
"""An engine that has work and writes nothing for this long may have had its profiling off."""
NEEDS_ARRIVAL = {"httpReq": "every request: without its arrival it is partial"}
_CONTEST_NS = 5 * SECOND
_ONLY_MEMBERS = frozenset((BatchMember,))


class Dialect(Schedulers):
    """Turns the rows of one process into milestones. What must outlive a restart goes in traits and notes."""

    name: ClassVar[str]
    framework: ClassVar[str]
    expected: ClassVar[Mapping[str, str]]
    """The events that a server of this kind emits, each with the figures that are lost without it."""
    pairing: ClassVar[Pairing] = Pairing.NONE

    def __init__(self, process: Process, milestones: OpenLegs) -> None:
        super().__init__(process, milestones)
        self.scope_number = process.lineage if self.has_own_ids(process) else HOST_SCOPE
        self.scope = milestones.scope(self.scope_number)
        self.open = self.scope.open
        self.handlers = self.events()

    @classmethod
    def claims(cls, row: Row, process: Process, neighbours: set[str]) -> bool:
        """Whether the row proves the process to be of this dialect. `neighbours` are the host's other dialects."""
        return False

    @staticmethod
    def has_own_ids(process: Process) -> bool:
        """Whether an id is unique only within the process. Otherwise the host's processes share their ids."""
        return False

    def events(self) -> dict[str, Handler]:
        """The handler of each event name. The names must be in `processors.vocabulary`."""
        raise NotImplementedError

    def wanted(self) -> Container[str]:
        """The event names that are worth parsing now."""
        return self.handlers

    def parse(self, group: Group) -> tuple[list[Row], list[BadRow]]:
        """A group's rows, or fewer that mean the same."""
        if group.name in self.readings:
            group = last_readings(group)
        return rows.parse(group, self.process.number)

    def superseded(self, group: Group) -> list[Row]:
        """The readings of the KV cache that `parse` leaves out."""
        if group.name not in self.readings or group.name == "Queue":
            return []
        rest = superseded_readings(group)
        return rows.parse(rest, self.process.number)[0] if rest.rowids else []

    def adopt(self, leg: Leg) -> None:
        """Take over a leg that the process began before its dialect was known."""
        if leg.filing.scope != self.scope_number and leg.filing.key not in self.open:
            self.scope.take_from(self.milestones.scope(leg.filing.scope), self.scope_number, leg)
        facts.speaks(leg, self.framework, self.pairing)

    def lose_rows(self) -> None:
        """From here on, some of the process's rows are missing."""

    def regain_rows(self, earlier: Process, since_ns: int, now_ns: int) -> None:
        """Its rows were missing from `since_ns` on. `earlier` is the process itself, unless it has a new source."""

    # Ids

    def find(self, rid: Id) -> Leg | None:
        """The open leg that an id stands for, changing nothing."""
        return self.open.get(str(rid))

    def resolve(self, rid: Id, row: Row, create: bool) -> Leg | None:
        """As `find`, but with `create` an unknown id begins a leg that has no arrival."""
        leg = self.find(rid)
        if leg is None and not self.scope.has_just_ended(str(rid), row.end_ns) and create:
            return self.begin(str(rid), row)
        return leg

    def entries(self, row: Row) -> list[BatchMember]:
        """The requests that a row names, in whichever shape."""
        rid = row.attrs.rid
        if isinstance(rid, list):
            if _ONLY_MEMBERS.issuperset(map(type, rid)):
                return rid  # type: ignore[return-value]
            return [entry if isinstance(entry, BatchMember) else BatchMember(entry) for entry in rid]
        if isinstance(rid, str) and "," in rid and self.find(rid) is None:
            parts = rid.split(",")
            if any(map(self.find, parts)):
                return [BatchMember(part) for part in parts]
        return [] if rid is None else [rid if isinstance(rid, BatchMember) else BatchMember(rid)]

    def batch(self, row: Row) -> tuple[list[BatchMember], int | None]:
        """The entries of a step, and the tokens that it computes if all of them say."""
        listed: Any = row.attrs.rid
        count = 0
        try:  # the sum also proves that it is a list of members
            if listed[0].mindie_tokens is None:
                for entry in listed:
                    count += entry.num_scheduled_tokens
            else:
                for entry in listed:
                    count += entry.mindie_tokens
        except (AttributeError, LookupError, TypeError):
            entries = self.entries(row)
            return entries, facts.tokens(entries[0].tokens) if len(entries) == 1 else None
        return listed, count if 0 <= count < MAX_TOKENS else None

    def own_ids(self, row: Row) -> list[str]:
        """The ids of a row that introduces them, so that a comma is part of the id."""
        rid = row.attrs.rid
        return [rid] if isinstance(rid, str) else [str(entry.rid) for entry in self.entries(row)]

    def legs(self, row: Row, create: bool = True) -> list[Leg]:
        """The legs that a row names, each marked as seen now."""
        rid = row.attrs.rid
        if isinstance(rid, str) and (leg := self.open.get(rid)) is not None:
            if row.end_ns > leg.last_seen_ns:
                leg.last_seen_ns = row.end_ns
            return [leg]
        return self._listed_legs(row, create)

    def _listed_legs(self, row: Row, create: bool) -> list[Leg]:
        found = [leg for entry in self.entries(row) if (leg := self.resolve(entry.rid, row, create))]
        for leg in found:
            if row.end_ns > leg.last_seen_ns:
                leg.last_seen_ns = row.end_ns
        return found

    def begin(self, key: str, row: Row, request_id: str | None = None, awaits_engine_id: bool = False) -> Leg | None:
        """Open a leg, unless a limit forbids it. Of late rows, only the arrival of an id that is new opens one."""
        is_late = self.milestones.late
        if is_late and (row.name != "httpReq" or key in self.open or key in self.scope.ended):
            return None
        if not 0 < len(key) <= MAX_ID_LENGTH:
            self._refuse(row, "id_too_long" if key else "empty_id")
            return None
        process = self.process
        host, role = self.milestones.host, self.traits.role
        origin = Origin(host, process.pid, request_id or key, self.framework, self.pairing, role, process.rank)
        origin.is_late = is_late
        filing = Filing(self.scope_number, key, [process.number], awaits_engine_id)
        leg = self.milestones.context.admit(origin, filing, row.start_ns or row.end_ns, row.end_ns)
        if leg is None:
            self._refuse_request(key, row)
            return None
        self.milestones.hold(leg)
        return leg

    def arrive(self, rid: str, row: Row) -> Leg | None:
        """A request arrived at the row's start. A leg that still holds its id is an earlier request, and is closed."""
        self.process.traits.takes_requests = True
        leg = self.open.get(rid) or self.scope.unarrived.get(rid)
        if leg is None or not _may_arrive_at(leg, row.start_ns):
            leg = self.replace(rid, row)
        if leg is not None and row.start_ns and not leg.arrived_ns:
            involve(leg, self.process.number)
            self.milestones.arrived(leg, row.start_ns, self.process.pid)
        return leg

    def replace(self, rid: str, row: Row) -> Leg | None:
        if self.milestones.late:
            return self.begin(rid, row)
        is_contested = False
        while earlier := self.open.get(rid):
            is_running = not earlier.outcome and row.end_ns - earlier.last_seen_ns < _CONTEST_NS
            is_contested |= is_running and self.process.number not in earlier.filing.processes
            self.milestones.close(earlier, earlier.last_seen_ns)
        leg = self.begin(rid, row)
        if leg and is_contested:  # another server of this host still writes rows with this id
            self.milestones.scheduled(leg, 0)
            self.milestones.missed_token(leg, row.end_ns)
        return leg

    def involve(self, leg: Leg) -> None:
        involve(leg, self.process.number)

    def runs_here(self, leg: Leg, row: Row) -> None:
        """The row's scheduler holds the leg."""
        involve(leg, self.process.number)
        if replica := self.replica(row):
            self.replicas.assign(leg, replica)

    # Figures

    def note_sizes(self, leg: Leg, row: Row) -> None:
        if row.attrs.prompt_tokens is not None:
            facts.prompt_size(leg, row.attrs.prompt_tokens)
        if row.attrs.reply_tokens is not None:
            facts.reply_size(leg, row.attrs.reply_tokens)

    def note_token(self, leg: Leg, at_ns: int) -> None:
        """A token long after the request's last step follows either a long prefill, or a hole in the capture."""
        is_doubtful = not leg.outputs and at_ns - (leg.notes.listed_ns or leg.first_seen_ns) > QUIET_NS
        self.milestones.token(leg, at_ns, is_doubtful)

    def check_only_output(self, leg: Leg, reply_tokens: int | None, at_ns: int) -> None:
        """A long reply whose only output is its last has lost the others."""
        is_slow = at_ns - (leg.notes.listed_ns or leg.first_seen_ns) > SHORT_WAIT_NS
        if is_slow and not leg.timers.candidate_ns and (reply_tokens or 0) > STEPS_IN_FLIGHT:
            self.milestones.missed_token(leg, at_ns)

    def schedule_in(self, leg: Leg, row: Row) -> None:
        """A scheduling span lists the leg. One that began just before the leg was queued ends the wait at once."""
        involve(leg, self.process.number)
        self.replicas.assign(leg, self.scheduler(row))
        queued_within = row.start_ns < leg.queued_ns <= row.end_ns
        self.milestones.scheduled(leg, leg.queued_ns if row.start_ns and queued_within else row.start_ns)

    # Steps

    def note_batch(self, row: Row, kind: str, entries: list[BatchMember]) -> None:
        """`note_step`, with the prompts and tokens that the entries show. Call it once their own milestones are in."""
        tokens = facts.tokens(total([entry.tokens for entry in entries]))
        self.note_step(row, kind, len(entries), self.prompts_among(kind, entries), tokens)

    def prompts_among(self, kind: str, entries: list[BatchMember]) -> tuple[PromptChunk, ...]:
        if kind == "decode":
            return ()
        prompts = []
        for entry in entries:
            tokens = entry.tokens
            if tokens != 0 and (leg := self.find(entry.rid)) and (kind == "prefill" or _is_prompt(leg, entry)):
                prompts.append(PromptChunk(leg.serial, facts.tokens(tokens)))
        return tuple(prompts)

    def _refuse(self, row: Row, reason: str) -> None:
        context = self.milestones.context
        self.milestones.tally.add(SPANS_REFUSED, (reason,))
        position = f"{row.name} of pid {self.process.pid} at {row.end_ns}"
        context.output.refusals.append(Refusal(context.service, self.milestones.host, position, reason))

    def _refuse_request(self, key: str, row: Row) -> None:
        if self.scope.has_just_ended(key, row.end_ns):
            return
        self.milestones.tally.add(UNMEASURED, ("limit",))
        self._refuse(row, "too_many_requests")
        if len(self.scope.ended) < self.milestones.context.rules.max_open_requests:
            self.scope.ended[key] = row.end_ns  # so that its other rows do not count it again


def carry_traits(earlier: Process, successor: Process) -> None:
    """A process that goes on in a new file is still what its rows have shown it to be."""
    successor.traits = deepcopy(earlier.traits)


def _may_arrive_at(leg: Leg, start_ns: int) -> bool:
    """Whether an arrival is this leg's own: written twice, written after the leg's other rows, or stamped too late."""
    if leg.arrived_ns:
        return leg.arrived_ns == start_ns
    if start_ns <= leg.first_seen_ns:
        return True
    return not leg.missed_ns and start_ns <= min(leg.ended_ns or start_ns, leg.first_seen_ns + SHORT_WAIT_NS)


def _is_prompt(leg: Leg, entry: BatchMember) -> bool:
    """Whether a mixed step works on this member's prompt."""
    if entry.num_prompt_tokens is not None and entry.num_computed_tokens is not None:
        return entry.num_computed_tokens < entry.num_prompt_tokens
    return not leg.iteration and (not leg.has_output or (entry.iter == 0 and (entry.tokens or 0) > 1))


def batch_kind(prefills: bool, decodes: bool) -> str:
    return ("other", "decode", "prefill", "mixed")[2 * prefills + decodes]


def named_batch_kind(row: Row) -> str:
    named = str(row.attrs.batch_type).lower()
    return batch_kind("prefill" in named, "decode" in named)
