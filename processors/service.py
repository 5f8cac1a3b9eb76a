"""The share of the log that one service has, or one group of its hosts: its clock, its hosts and its requests."""

from collections import defaultdict

from msgspec import field

from spanjoin.processors.assembly.peers import Peers
from spanjoin.processors.assembly.requests import Assembly, AssemblyState
from spanjoin.processors.host import Host, HostState, plain_key
from spanjoin.processors.legs import whole
from spanjoin.processors.legs.context import Context
from spanjoin.processors.legs.observer import Observer
from spanjoin.processors.metrics.aggregates import Buckets, Tally, Totals
from spanjoin.processors.metrics.catalog import OVERFLOW, RECORDS_REFUSED
from spanjoin.processors.model.finished import Output, Refusal
from spanjoin.processors.model.keys import MOVED_TO, split_key
from spanjoin.processors.model.rules import MAX_NAME_LENGTH, MAX_SOURCES, Rules
from spanjoin.processors.model.spans import MILLISECOND, OTLP_TABLE, Chunk, Record, Span
from spanjoin.processors.model.state import State
from spanjoin.processors.roster import Roster
from spanjoin.processors.traces.assembler import Assembler, TraceState

_MAX_STEP_MS = 2000
_MAX_STEP_BACK_MS = 3_600_000
_DORMANT_HOSTS_PER_HOST = 4


class ServiceState(State):
    stamp_ms: int = 0
    clock_ms: int = 0
    """Log time. It follows the records' timestamps, but a gap in them, as in a broker outage, hardly moves it."""
    newest_host_ms: int = 0
    hosts: dict[str, HostState] = {}
    totals: dict[str, Totals] = {}
    """By host label."""
    own_totals: Totals = field(default_factory=Totals)
    assembly: AssemblyState = field(default_factory=AssemblyState)
    traces: TraceState = field(default_factory=TraceState)
    numbered_from: int = 0
    """Its legs and sources count on from here, so that an observer can tell them from those of other groups."""


class Service:
    def __init__(
        self, key: str, state: ServiceState, rules: Rules, buckets: Buckets, observers: tuple[Observer, ...]
    ) -> None:
        self.name, self.group = split_key(key)
        self.state, self.rules = state, rules
        self._context = Context(self.name, rules, buckets, observers)
        self.tally = Tally(state.own_totals, buckets)
        self._tallies: dict[str, Tally] = {}
        self.assembly = Assembly(state.assembly, self._context)
        self._context.admit = self.assembly.admit
        self._traces = Assembler(state.traces, rules)
        hosts = {host: self._host_from(host, host_state) for host, host_state in state.hosts.items()}
        legs = [leg for request in self.assembly.requests.values() for leg in request.legs if not leg.closed_ns]
        for leg in sorted(legs, key=lambda leg: leg.serial):
            hosts[leg.origin.host].milestones.hold(leg)
        self._roster = Roster(hosts.values(), state.clock_ms)
        self.hosts = self._roster.hosts
        self._context.touched.clear()

    def add(self, record: Record) -> Output:
        output = self._context.output = Output()
        now_ms = self._keep_time(record.stamp_ms)
        for fault in record.faults:
            self.tally.add(RECORDS_REFUSED, (fault.reason,))
        heard = self._receive(record, now_ms)
        self._roster.advance(heard, now_ms)
        self._report_traces(final=False)
        # One shipper that ends several hosts at once has read a gathered capture: no other host is to come.
        self._settle(final=len(heard) > 1 and not any(host.may_go_on for host in self._roster.present))
        return output

    def _receive(self, record: Record, now_ms: int) -> set[Host]:
        heard = set()
        for chunk in record.chunks:
            if chunk.source.table == OTLP_TABLE:
                self._receive_export(chunk, record.stamp_ms)
            elif host := self._host_for(chunk.source.host, chunk.source.key, record):
                host.receive_chunk(chunk, now_ms)
                heard.add(host)
        producers: dict[tuple[str, int], list[Span]] = defaultdict(list)
        for span in record.spans:
            producers[span.host, span.pid].append(span)
        for (name, pid), spans in producers.items():
            if host := self._host_for(name, plain_key(pid), record):
                host.receive_spans(pid, spans, now_ms)
                heard.add(host)
        return heard

    def _receive_export(self, chunk: Chunk, stamp_ms: int) -> None:
        name = chunk.source.host
        if len(name) > MAX_NAME_LENGTH or len(chunk.source.key) > 2 * MAX_NAME_LENGTH:
            self._refuse(name, chunk.source.key, "name_too_long")
        elif name not in self.hosts and len(self.hosts) >= MAX_SOURCES:
            self._refuse(name, chunk.source.key, "too_many_sources")
        else:
            host = self.hosts.get(name) or self._add_host(name, stamp_ms)
            self._roster.stamp(host, stamp_ms)
            host.receive_export(chunk, self._traces, self.state.clock_ms)

    def _report_traces(self, final: bool) -> None:
        for name, request in self._traces.settle(self.state.clock_ms, final):
            whole.report(request, self.hosts[name].milestones)

    def finish(self) -> Output:
        output = self._context.output = Output()
        self._report_traces(final=True)
        for host in self.hosts.values():
            host.end()
        self._settle(final=True)
        return output

    @property
    def awaits_time(self) -> bool:
        return bool(self.open_requests) or any(host.timeline.held for host in self._roster.present)

    def awaits_expiry(self, stamp_ms: int) -> bool:
        """Whether it exports a host while the rest of its service may go on in another partition."""
        return any(
            self.group or any(MOVED_TO in process.meta for process in host.processes.values())
            for host in self.hosts.values()
            if not self.is_dormant(host, stamp_ms)
        )

    @property
    def open_requests(self) -> int:
        return len(self.assembly.requests) + len(self.state.traces.calls)

    def has_settled(self, at_ns: int) -> bool:
        heard = (host for host in self._roster.present if host.following and not host.is_silent(self.state.clock_ms))
        legs = (leg for request in self.assembly.requests.values() for leg in request.legs)
        return all(host.timeline.proven_ns > at_ns for host in heard) and all(leg.first_seen_ns > at_ns for leg in legs)

    def is_dormant(self, host: Host, stamp_ms: int) -> bool:
        """A dormant host has no series, but keeps its totals, so that they do not fall should it come back."""
        return (stamp_ms - host.state.stamp_ms) * MILLISECOND > self.rules.host_expiry_ns and not host.milestones.legs

    def _settle(self, final: bool) -> None:
        if final or self._context.touched or self.assembly.state.waiting:
            self.assembly.settle(
                Peers(self._roster, self._context, self.state.clock_ms, self.state.newest_host_ms, final)
            )

    def _keep_time(self, stamp_ms: int) -> int:
        state = self.state
        step_ms = stamp_ms - state.stamp_ms
        if step_ms > 0 or step_ms < -_MAX_STEP_BACK_MS:
            state.stamp_ms, state.clock_ms = stamp_ms, state.clock_ms + min(max(step_ms, 0), _MAX_STEP_MS)
        return state.clock_ms

    def _host_for(self, name: str, source_key: str, record: Record) -> Host | None:
        """The host of a source, unless the source is new and a limit forbids it."""
        host = self.hosts.get(name)
        if host is None or source_key not in host.timeline.processes:
            if len(name) > MAX_NAME_LENGTH or len(source_key) > 2 * MAX_NAME_LENGTH:
                return self._refuse(name, source_key, "name_too_long")
            if self._roster.sources >= MAX_SOURCES and not self._roster.forget_a_source():
                return self._refuse(name, source_key, "too_many_sources")
            host = host or self._add_host(name, record.stamp_ms)
            self._roster.note_source(host)
        self._roster.stamp(host, record.stamp_ms)
        return host

    def _refuse(self, host: str, source_key: str, reason: str) -> Host | None:
        self.tally.add(RECORDS_REFUSED, (reason,))
        refusal = Refusal(self.name, host[:MAX_NAME_LENGTH], source_key[:MAX_NAME_LENGTH], reason)
        self._context.output.refusals.append(refusal)
        return None

    def _add_host(self, name: str, stamp_ms: int) -> Host:
        since_ms = stamp_ms - self.rules.host_expiry_ns // MILLISECOND
        labelled, surplus = self._roster.census(since_ms, _DORMANT_HOSTS_PER_HOST * self.rules.max_hosts)
        if surplus:
            self._forget(surplus)
        self.state.newest_host_ms = self.state.clock_ms
        state = self.state.hosts[name] = HostState(name if labelled < self.rules.max_hosts else OVERFLOW)
        state.timeline.numbered = self.state.numbered_from
        self._roster.add(host := self._host_from(name, state))
        return host

    def _forget(self, host: Host) -> None:
        if any(call.host == host.name for call in self.state.traces.calls.values()):
            return
        if not any(leg.origin.host == host.name for request in self.assembly.requests.values() for leg in request.legs):
            self._roster.remove(host)
            del self.state.hosts[host.name]
            if host.state.label != OVERFLOW:
                del self.state.totals[host.state.label], self._tallies[host.state.label]

    def _host_from(self, name: str, state: HostState) -> Host:
        if state.label not in self._tallies:
            self._tallies[state.label] = Tally(
                self.state.totals.setdefault(state.label, Totals()), self._context.buckets
            )
        return Host(name, state, self._tallies[state.label], self._context)
