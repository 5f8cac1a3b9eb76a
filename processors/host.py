"""One serving host: takes in its chunks and spans, and plays their rows to the dialects in order of time."""

import re
from collections import defaultdict

from msgspec import field

from spanjoin.processors.dialects.base import Dialect, Handler, carry_traits
from spanjoin.processors.dialects.detect import BY_NAME, detect
from spanjoin.processors.dialects.generic import Generic
from spanjoin.processors.dialects.schedulers import rank_label
from spanjoin.processors.legs.context import Context
from spanjoin.processors.legs.identity import AFTERLIFE_NS
from spanjoin.processors.legs.load import HostLoad
from spanjoin.processors.legs.milestones import OpenLegs
from spanjoin.processors.legs.ranks import Ranks
from spanjoin.processors.metrics.aggregates import Tally
from spanjoin.processors.metrics.catalog import SPANS, SPANS_REFUSED
from spanjoin.processors.model import rows
from spanjoin.processors.model.finished import Refusal
from spanjoin.processors.model.leg import Role
from spanjoin.processors.model.passes import sampled
from spanjoin.processors.model.rows import Row
from spanjoin.processors.model.spans import MILLISECOND, BadRow, Chunk, Group, Span
from spanjoin.processors.model.state import State
from spanjoin.processors.model.vocabulary import ALL_NEEDED, FORWARD, SAMPLED_FORWARD, name_of
from spanjoin.processors.ordering.watermarks import LOST, RESUMED, Process, Timeline
from spanjoin.processors.traces.assembler import Assembler
from spanjoin.processors.traces.presence import Presence

_REASON = re.compile(r"[a-z0-9_]{1,32}")
_MAX_REASONS = 32
_GRACE_MS = 10_000  # after a rotation, the new files may be found later than the old ones close
_GUESS_EVERY_MS = 100
_PASSES = (FORWARD, SAMPLED_FORWARD)


class Habits(State):
    """What a host's requests have turned out to be, which says whether the next is worth waiting for another leg."""

    prefills: bool = False
    decodes: bool = False
    """These two: one of its legs had that role in a split request."""
    answers_alone: bool = False
    borrows_alone: bool = False
    """These two: the last leg that looked like a prefill leg, or like a decode leg, found no partner."""


class HostState(State):
    label: str
    """The host label of its series: its own name, unless there were too many hosts when it appeared."""
    timeline: Timeline = field(default_factory=Timeline)
    load: HostLoad = field(default_factory=HostLoad)
    stamp_ms: int = 0
    """The timestamp of its newest record."""
    has_begun: bool = False
    habits: Habits = field(default_factory=Habits)
    tidied_ns: int = 0
    traces: Presence | None = None


def plain_key(pid: int) -> str:
    return f"json/{pid}"


class Host:
    def __init__(self, name: str, state: HostState, tally: Tally, context: Context) -> None:
        self.name, self.state, self.timeline, self.tally, self._context = name, state, state.timeline, tally, context
        self.processes = {process.number: process for process in state.timeline.processes.values()}
        self.following = [process for process in self.processes.values() if not process.retired]
        self.milestones = OpenLegs(name, state.load, self.processes, tally, context)
        self._ranks = Ranks(self.milestones.replicas, self.processes, context)
        self.dialect_names = {process.dialect for process in self.processes.values()}
        self._dialects: dict[int, Dialect] = {}
        self._routes: dict[int, dict[str, Handler]] = {}
        self._late: list[Row] = []
        """Those of the current record."""
        self._superseded: list[Row] = []
        """Readings that no gauge needs. They are kept for observers, apart from all that decides a result."""
        self._timeout_ms = context.rules.source_timeout_ns // MILLISECOND

    # What comes in

    def receive_chunk(self, chunk: Chunk, now_ms: int) -> None:
        process = self._process(chunk.source.key, chunk.source.pid)
        if chunk.source.meta != process.meta:
            self._note_meta(process, chunk.source.meta)
        seen, promised_ns, was_retired = process.rowid, process.watermark_ns, process.retired
        if chunk.after_rowid < seen:
            self.tally.add(SPANS, ("duplicate",), min(seen, chunk.last_rowid) - chunk.after_rowid)
            chunk = rows.past(chunk, seen)
        elif chunk.after_rowid > seen > 0:
            self.tally.add(SPANS, ("skipped",), chunk.after_rowid - seen)
        self.timeline.note_chunk(process, chunk, now_ms)
        if was_retired and (not process.retired or chunk.groups):
            self._follow(process)
        if chunk.last_rowid > seen:
            count = chunk.last_rowid - max(seen, chunk.after_rowid)
            self._hold(process, chunk.groups, chunk.bad_rows, count, promised_ns, f"{chunk.source.file} row")

    def receive_spans(self, pid: int, spans: list[Span], now_ms: int) -> None:
        process = self._process(plain_key(pid), pid)
        promised_ns = process.watermark_ns
        if process.retired:
            self._follow(process)
        self.timeline.note_spans(process, sorted(span.end_ns for span in spans), now_ms, self.state.stamp_ms)
        self._hold(process, _grouped(spans), [], len(spans), promised_ns, f"pid {pid} span")

    def receive_export(self, chunk: Chunk, assembler: Assembler, now_ms: int) -> None:
        """OTLP promises no order, so its spans pass the timeline by."""
        presence = self.state.traces = self.state.traces or Presence()
        presence.note(chunk, now_ms, self.state.stamp_ms)
        if chunk.last_rowid > chunk.after_rowid:
            fates, refused = assembler.add(chunk, now_ms)
            for fate, count in fates.items():
                self.tally.add(SPANS, (fate,), count)
            for bad in refused:
                self._refuse(f"OTLP export {chunk.source.digest} span {bad.rowid}", bad.reason)

    def _process(self, key: str, pid: int) -> Process:
        process = self.timeline.processes.get(key)
        if process is None:
            process = self.timeline.add_process(key, pid)
            self.processes[process.number] = process
            self._follow(process)
        return process

    def _follow(self, process: Process) -> None:
        process.retired = False
        self.following.append(process)

    def _note_meta(self, process: Process, meta: dict[str, str]) -> None:
        """vLLM records an engine's rank in the metadata of its workers."""
        process.meta = meta
        process.rank = rank_label(meta.get("dpRankId", "")) or process.rank
        self._drop_dialect(process)
        ranks = {other.meta.get("ppid"): other.rank for other in self.following if "dpRankId" in other.meta}
        for parent in self.following:
            parent.rank = parent.rank or ranks.get(str(parent.pid), "")
        self.milestones.replicas.forget_threads()

    def _hold(
        self, process: Process, groups: list[Group], bad: list[BadRow], count: int, promised_ns: int, where: str
    ) -> None:
        """Parse what the process's dialect reads of `count` new rows, of which its reader refused `bad`."""
        for bad_row in bad:
            self._refuse(f"{where} {bad_row.rowid}", bad_row.reason, by_reader=True)
        dialect = None if process.dialect == Generic.name else self._dialect(process)
        wanted = dialect.wanted() if dialect else ALL_NEEDED
        late_ns = min(promised_ns, process.watermark_ns) - self._context.rules.source_timeout_ns
        unused, used, earlier_late = count - len(bad), 0, len(self._late)
        for group in groups:
            if group.name in _PASSES:  # they count as unused, as nearly all of them are
                passes, _ = rows.parse(sampled(group) if group.name == FORWARD else group, process.number)
                self.timeline.held += (row for row in passes if row.end_ns >= late_ns)
                continue
            if group.name not in wanted:
                continue
            has_late = min(group.ends_ns) < late_ns
            # Only a `Pacer` sends rows ahead like this, and the metrics will then be read between them.
            is_paced = process.newest_ns <= process.watermark_ns < group.ends_ns[-1]
            # Condensing relies on each thread's rows being in order, which only the profiler promises.
            if dialect and process.plain is None and not (has_late or is_paced):
                parsed, refused = dialect.parse(group)
                if self._context.observers:
                    self._superseded += dialect.superseded(group)
            else:
                parsed, refused = rows.parse(group, process.number)
            for bad_row in refused:
                self._refuse(f"{where} {bad_row.rowid}", bad_row.reason)
            if has_late:
                self._late += (row for row in parsed if row.end_ns < late_ns)
                parsed = [row for row in parsed if row.end_ns >= late_ns]
            self.timeline.held += parsed
            unused, used = unused - len(group.rowids), used + len(group.rowids) - len(refused)
        if unused > 0:
            self.tally.add(SPANS, ("unused",), unused)
        if used:
            self.tally.add(SPANS, ("used",), used - (len(self._late) - earlier_late))

    def _refuse(self, position: str, reason: str, by_reader: bool = False) -> None:
        known = self.tally.labels_of(SPANS_REFUSED)
        if (reason,) not in known and (len(known) >= _MAX_REASONS or not _REASON.fullmatch(reason)):
            reason = "other"
        self.tally.add(SPANS, ("refused",))
        self.tally.add(SPANS_REFUSED, (reason,))
        self._context.output.refusals.append(Refusal(self._context.service, self.name, position, reason, by_reader))

    # Playing rows

    def advance(self, now_ms: int) -> None:
        """Play what the watermarks allow. If every source stays closed, or none is heard of for long, settle all."""
        self._play_late()
        silent_ms = now_ms - self.timeline.heard_ms
        if silent_ms * MILLISECOND > self._context.rules.give_up_ns or (not self.following and silent_ms > _GRACE_MS):
            self.end()
        elif self.following:
            self._play_released(self.timeline.release(self.following, now_ms, self._timeout_ms))

    def due_ms(self, now_ms: int) -> int | None:
        """When it may next change without a record of its own: by being given up, or if its watermark is our guess."""
        if not self.may_go_on:
            return None
        if self.following and self.timeline.has_plain and not self.is_silent(now_ms):
            return (now_ms // _GUESS_EVERY_MS + 1) * _GUESS_EVERY_MS
        patience_ms = self._context.rules.give_up_ns // MILLISECOND
        return self.timeline.heard_ms + (patience_ms if self.following else min(patience_ms, _GRACE_MS)) + 1

    def end(self) -> None:
        self._play_released(self.timeline.end(self.following))
        self.milestones.settle(self._end_ns(), is_final=True)
        self.milestones.steps.flush()
        self.milestones.steps.post()

    def _end_ns(self) -> int:
        """Where the rows end. The clock is short of that if an older source was the last to close, as when resent."""
        in_use = {number for leg in self.milestones.legs.values() for number in leg.filing.processes}
        if all(self.processes[number].newest_ns <= self.timeline.clock_ns for number in in_use):
            return self.timeline.clock_ns
        return max(process.newest_ns for process in self.processes.values())

    def _play_released(self, released: list[Row]) -> None:
        timeline, milestones = self.timeline, self.milestones
        self.following = [process for process in self.following if not process.retired]
        self._play(released)
        self._show_superseded()
        milestones.fire_timers(timeline.clock_ns, timeline.proven_ns)
        if timeline.ended:
            milestones.settle(self._end_ns(), is_final=False)
            for row in timeline.held:
                if row.tie_break >= 0:
                    self._refuse(f"{row.name} at {row.end_ns}", "far_future")
            timeline.held.clear()
        if abs(timeline.clock_ns - self.state.tidied_ns) > AFTERLIFE_NS:
            self.state.tidied_ns = timeline.clock_ns
            for scope in milestones.scopes.values():
                scope.forget(timeline.clock_ns)
            milestones.replicas.forget(timeline.clock_ns)
            milestones.refusals.keep_only({process.pid for process in self.processes.values()})

    def _show_superseded(self) -> None:
        held, self._superseded = self._superseded, []
        for row in held:
            if row.end_ns > self.timeline.clock_ns:
                self._superseded.append(row)
            elif process := self.processes.get(row.process):
                self._dialect(process).show_reading(row)

    def _play_late(self) -> None:
        late, self._late = self._late, []
        if not late:
            return
        self.tally.add(SPANS, ("late",), len(late))
        self.milestones.late = True
        rows.put_in_order(late)
        self._play(late)
        self.milestones.late = False

    def _play(self, ordered: list[Row]) -> None:
        milestones, routes, route, proven_ns = self.milestones, self._routes, self._route, self.timeline.proven_ns
        self.state.has_begun |= bool(ordered)
        for row in ordered:
            if row.end_ns > milestones.next_due_ns:
                milestones.fire_timers(row.end_ns, min(row.end_ns, proven_ns))
            try:
                handler = routes[row.process][row.name]
            except KeyError:
                handler = route
            handler(row)
        milestones.steps.post()
        self._ranks.post()

    def _route(self, row: Row) -> None:
        """The way of a mark, of a rank's pass, and of every row of a process whose dialect is not yet proven."""
        process = self.processes[row.process]
        if row.name == SAMPLED_FORWARD:
            self._ranks.passed(process, row.start_ns, row.end_ns)
        elif row.name == RESUMED:
            self._resume(process, process, row.end_ns)
        elif row.tie_break < 0:
            self.milestones.lose_sight(process, row.name, row.end_ns)
            if row.name == LOST:
                self._dialect(process).lose_rows()
        else:
            if not process.lineage:
                self._succeed(process, row.end_ns)
            dialect = self._dialect(process)
            if type(dialect) is Generic and (proven := detect(row, process, self.dialect_names)):
                dialect = self._switch(process, proven)
            if handler := dialect.handlers.get(row.name):
                handler(row)

    def _dialect(self, process: Process) -> Dialect:
        if process.number not in self._dialects:
            dialect = self._dialects[process.number] = BY_NAME[process.dialect](process, self.milestones)
            if type(dialect) is not Generic:
                self._routes[process.number] = dialect.handlers
        return self._dialects[process.number]

    def _succeed(self, process: Process, at_ns: int) -> None:
        """Give a new source its lineage. If its process had an earlier one, it takes over that one's legs."""
        for earlier in reversed(self.processes.values()):
            if earlier.pid == process.pid and earlier.lineage and earlier.retired and earlier.newest_ns < at_ns:
                process.lineage, process.dialect = earlier.lineage, earlier.dialect
                process.rank = process.rank or earlier.rank
                carry_traits(earlier, process)
                self._drop_dialect(process)
                self._resume(earlier, process, at_ns)
                return
        process.lineage = process.number

    def _resume(self, earlier: Process, process: Process, at_ns: int) -> None:
        since_ns = earlier.gap_ns or earlier.newest_ns
        self.milestones.regain_sight(earlier, at_ns, None if process is earlier else process)
        self._dialect(process).regain_rows(earlier, since_ns, at_ns)

    def _drop_dialect(self, process: Process) -> None:
        self._dialects.pop(process.number, None)
        self._routes.pop(process.number, None)

    def _switch(self, process: Process, proven: type[Dialect]) -> Dialect:
        process.dialect = proven.name
        self.dialect_names.add(proven.name)
        self._drop_dialect(process)
        dialect = self._dialect(process)
        for leg in self.milestones.legs_of(process):
            if leg.origin.framework == Generic.framework:
                dialect.adopt(leg)
        return dialect

    # What other hosts' requests ask of this one

    @property
    def has_only_traces(self) -> bool:
        """Then nothing is known of the requests that have not ended."""
        return self.state.traces is not None and not self.processes

    def is_silent(self, now_ms: int) -> bool:
        return now_ms - self.timeline.heard_ms > self._timeout_ms

    def speaks(self, framework: str) -> bool:
        return any(BY_NAME[name].framework == framework for name in self.dialect_names)

    @property
    def may_go_on(self) -> bool:
        return bool(self.following or self.milestones.legs)

    def plays(self, role: Role) -> bool:
        return any(process.traits.role is role for process in self.following)

    @property
    def takes_requests(self) -> bool:
        return any(process.traits.takes_requests for process in self.processes.values())

    def forget_a_source(self) -> bool:
        """Make room by dropping the cursor of the retired source that was first seen, if nothing refers to it."""
        in_use = {row.process for row in self.timeline.held}
        in_use.update(number for leg in self.milestones.legs.values() for number in leg.filing.processes)
        for key, process in self.timeline.processes.items():
            if process.retired and process.number not in in_use:
                del self.timeline.processes[key], self.processes[process.number]
                self._drop_dialect(process)
                return True
        return False


def _grouped(spans: list[Span]) -> list[Group]:
    members: dict[tuple[str, str], list[int]] = defaultdict(list)
    for index, span in enumerate(spans):
        if (name := name_of(span)) in ALL_NEEDED or name == FORWARD:
            members[name, span.domain].append(index)
    return [rows.group_of(*label, [spans[index] for index in own], own) for label, own in members.items()]
