"""Current MindIE: a single node, or the coordinator, prefill and decode processes of a split deployment."""

from typing import Any, ClassVar

from spanjoin.processors.dialects.base import NEEDS_ARRIVAL, QUIET_NS, Dialect, Handler
from spanjoin.processors.dialects.condense import fold_responses
from spanjoin.processors.dialects.generic import DECODE_CODE, Generic, has_mindie_meta
from spanjoin.processors.legs import facts
from spanjoin.processors.legs.facts import MAX_TOKENS
from spanjoin.processors.legs.milestones import SHORT_WAIT_NS, OpenLegs
from spanjoin.processors.model.leg import Leg, Outcome, Pairing, Role
from spanjoin.processors.model.rows import BatchMember, Id, Row
from spanjoin.processors.model.spans import SECOND, BadRow, Group
from spanjoin.processors.ordering.watermarks import Process

_ROLES = {"1": Role.PREFILL, "2": Role.DECODE}
_WHOLE, _PREFILL, _DECODE = Role.WHOLE, Role.PREFILL, Role.DECODE
_MAX_FOLD_NS = 10 * SECOND
_SIGNS = (("Enqueue", "Schedule"), ("sendResponse", "Engine"))
_SPLIT_EVENTS = frozenset(
    (
        "RequestDispatch",
        "GenerateToken",
        "receiveReq",
        "sendReqToD",
        "prefillRes",
        "decodeReq",
        "PullKVCache",
        "decodeRes",
    )
)


def stated_blocks(process: Process) -> int:
    """The size of the KV cache by the process's metadata, or 0."""
    blocks = process.meta.get("allocatableBlockNum") or process.meta.get("npuBlockNum", "")
    return int(blocks) if blocks.isdecimal() and len(blocks) < 18 else 0


class Mindie(Generic):
    name = "mindie"
    framework = "mindie"
    expected: ClassVar[dict[str, str]] = {
        **NEEDS_ARRIVAL,
        "encode": "prompt tokens",
        "Enqueue": "queue wait and the phases of TTFT",
        "BatchSchedule": "queue wait, the phases of TTFT and batch sizes",
        "Queue": "queue depth",
        "Allocate": "preemptions and KV cache usage",
        "sendResponse": "TTFT, TPOT and aborts",
    }

    def __init__(self, process: Process, milestones: OpenLegs) -> None:
        super().__init__(process, milestones)
        if process.traits.role is Role.WHOLE:
            process.traits.role = _ROLES.get(process.meta.get("Role", ""), Role.WHOLE)
        blocks = stated_blocks(process)
        process.traits.kv_capacity = max(process.traits.kv_capacity, blocks)
        self.readings = ("Queue", "Free") if blocks else ("Queue",)  # without the size, any `Free` may show it

    @classmethod
    def claims(cls, row: Row, process: Process, neighbours: set[str]) -> bool:
        if row.name in _SPLIT_EVENTS:
            return row.domain != "PDSplit"  # which is older MindIE's
        rid = row.attrs.rid
        if row.name == "BatchSchedule" and row.attrs.batch_code is not None and isinstance(rid, list):
            return any(isinstance(entry, BatchMember) and isinstance(entry.rid, str) for entry in rid)
        return has_mindie_meta(process) and (row.name, row.domain) in _SIGNS and isinstance(rid, str)

    @staticmethod
    def has_own_ids(process: Process) -> bool:
        return True

    def events(self) -> dict[str, Handler]:
        return {
            "httpReq": self.on_request,
            "encode": self.on_encode,
            "Enqueue": self.on_enqueue,
            "Dequeue": self.on_dequeue,
            "Queue": self.note_queue,
            "Allocate": self.on_allocate,
            "Free": self.on_free,
            "SwapOut": self.on_swap_out,
            "SwapIn": self.on_swap_in,
            "BatchSchedule": self.on_batch,
            "sendResponse": self.on_response,
            "DecodeEnd": self.on_decode_end,
            "httpRes": self.on_http_response,
            "RequestDispatch": self.on_dispatch,
            "GenerateToken": self.on_generate_token,
            "receiveReq": self.on_receive,
            "sendReqToD": self.on_handover,
            "sendReqToDSucc": self.on_handover_done,
            "prefillRes": self.on_prefill_result,
            "timeoutRes": self.on_timeout,
            "decodeReq": self.on_decode_request,
            "PullKVCache": self.on_pull,
            "decodeReCompute": self.on_recompute,
            "decodeRes": self.on_decode_result,
        }

    def parse(self, group: Group) -> tuple[list[Row], list[BadRow]]:
        if group.name == "sendResponse":
            max_span_ns = min(self.milestones.context.rules.request_timeout_ns // 2, _MAX_FOLD_NS)
            if folded := fold_responses(group, self.process.number, max_span_ns):
                return folded, []
        elif group.name == "httpRes" and b"replyTokenSize" not in group.attrs:
            return [], []
        return super().parse(group)

    def find(self, rid: Id) -> Leg | None:
        return self.open.get(str(rid))

    def resolve(self, rid: Id, row: Row, create: bool) -> Leg | None:
        return Dialect.resolve(self, rid, row, create)  # an id is only ever itself

    def adopt(self, leg: Leg) -> None:
        super().adopt(leg)
        self._cast(leg, self.traits.role)

    def begin(self, key: str, row: Row, request_id: str | None = None, awaits_engine_id: bool = False) -> Leg | None:
        leg = Generic.begin(self, key, row)
        if leg and self.traits.role is not _WHOLE:
            self._cast(leg, self.traits.role)
        return leg

    def _cast(self, leg: Leg, role: Role) -> None:
        if role is not Role.WHOLE:
            self.traits.role = role
            facts.cast(leg, role, Pairing.BY_ROLE)

    # Every node

    def on_enqueue(self, row: Row) -> None:
        Generic.on_enqueue(self, row)
        if self.traits.role is _DECODE and row.attrs.queue == "waiting":
            for leg in self.legs(row, create=False):
                if not leg.arrived_ns:
                    self.milestones.arrived(leg, row.end_ns, self.process.pid)

    def on_allocate(self, row: Row) -> None:
        Generic.on_allocate(self, row)
        if self.traits.role is _DECODE:
            for leg in self.legs(row, create=False):
                facts.has_room(leg)
        self.note_kv_free(row, row.attrs.device_blocks)

    def on_free(self, row: Row) -> None:
        self.note_kv_free(row, row.attrs.device_blocks)

    def on_swap_out(self, row: Row) -> None:
        for leg in self.legs(row, create=False):
            if not leg.preempted_since_ns:
                leg.notes.admissions += 1
                self.milestones.preempted(leg, row.end_ns)

    def on_swap_in(self, row: Row) -> None:
        for leg in self.legs(row, create=False):
            if leg.preempted_since_ns:
                self.milestones.scheduled(leg, row.end_ns)

    def on_batch(self, row: Row) -> None:
        if row.attrs.batch_code == DECODE_CODE and self._only_decodes(row):
            return
        (entries, tokens), open_legs, new = self.batch(row), self.open, []
        self.check_for_hole(row, entries)
        for entry in entries:
            leg = open_legs.get(entry.rid)
            if leg is not None and leg.token_ns and entry.iter and leg.admitted and not leg.preempted_since_ns:
                leg.iteration = entry.iter  # all that a decode step adds
            elif leg := leg or self.resolve(entry.rid, row, create=True):
                self.listed(leg, entry, row)
                new.append(entry)
        kind = self.batch_kind(row, entries)
        self.note_step(row, kind, len(entries), self.prompts_among(kind, new) if new else (), tokens)

    def _only_decodes(self, row: Row) -> bool:
        """All that `on_batch` does, if every member is in the middle of its reply. Most steps are like that."""
        if row.end_ns - self.traits.last_step_ns > QUIET_NS:
            return False
        entries: Any = row.attrs.rid
        open_legs, tokens = self.open, 0
        try:
            for entry in entries:
                leg = open_legs[entry.rid]
                if not (leg.token_ns and entry.iter and leg.admitted) or leg.preempted_since_ns:
                    return False
                leg.iteration = entry.iter
                tokens += entry.mindie_tokens
        except (AttributeError, KeyError, TypeError):
            return False
        if not 0 < tokens < MAX_TOKENS:
            return False
        self.traits.last_step_ns = row.end_ns
        self.note_step(row, "decode", len(entries), (), tokens)
        return True

    def on_response(self, row: Row) -> None:
        for leg in self.legs(row):
            if row.attrs.end_flag:
                self.on_last_response(leg, row)
            elif row.folded:
                self.milestones.outputs(leg, row.end_ns, row.folded + 1, row.folded_pause_ns)
            elif leg.origin.role is not _PREFILL:
                self.note_token(leg, row.end_ns)
            elif leg.outputs:
                self._hand_over(leg, row, SHORT_WAIT_NS)  # the second response announces the KV cache
            else:
                self.milestones.output(leg, row.end_ns)

    def on_http_response(self, row: Row) -> None:
        """Only on a decode host, where it has the reply's size, does it mark the end."""
        if row.attrs.reply_tokens is not None:
            for leg in self.legs(row, create=False):
                self.note_sizes(leg, row)
                self.complete(leg, leg.ended_ns or row.end_ns, SHORT_WAIT_NS)

    # The coordinator

    def on_dispatch(self, row: Row) -> None:
        """Each is a leg of its own. Only the other hosts can tell a retry from an id that is used again."""
        self.traits.role = Role.COORDINATOR
        for rid in self.own_ids(row):
            self.arrive(rid, row)

    def on_generate_token(self, row: Row) -> None:
        for leg in self.legs(row, create=False):
            if row.attrs.phase == "decode":
                self.milestones.missed_token(leg, row.end_ns)
            self.milestones.output(leg, row.end_ns)
            if str(row.attrs.is_last).lower() in ("true", "1"):
                self.milestones.conclude(leg, Outcome.COMPLETED, row.end_ns)

    # A prefill host

    def on_receive(self, row: Row) -> None:
        for leg in self.legs(row):
            self._cast(leg, Role.PREFILL)

    def on_handover(self, row: Row) -> None:
        for leg in self.legs(row, create=False):
            self._cast(leg, Role.PREFILL)
            facts.handing_over(leg, row.end_ns)

    def on_handover_done(self, row: Row) -> None:
        for leg in self.legs(row, create=False):
            facts.handed_over(leg, row.end_ns)
            self._hand_over(leg, row, 0)

    def on_prefill_result(self, row: Row) -> None:
        for leg in self.legs(row, create=False):
            self._cast(leg, Role.PREFILL)
            self._hand_over(leg, row, SHORT_WAIT_NS)

    def _hand_over(self, leg: Leg, row: Row, wait_ns: int) -> None:
        if leg.outcome in (None, Outcome.HANDED_OVER):
            self.milestones.conclude(leg, Outcome.HANDED_OVER, leg.ended_ns or row.end_ns, wait_ns)

    def on_timeout(self, row: Row) -> None:
        for leg in self.legs(row, create=False):
            self._cast(leg, Role.PREFILL)
            outcome = Outcome.ABORTED if leg.is_taken or leg.has_holes else Outcome.REJECTED
            self.milestones.conclude(leg, outcome, leg.ended_ns or row.end_ns)

    # A decode host

    def on_decode_request(self, row: Row) -> None:
        for rid in self.own_ids(row):
            if leg := self.arrive(rid, row):
                self._cast(leg, Role.DECODE)

    def on_pull(self, row: Row) -> None:
        """Written by each rank's worker, about a request of the server process."""
        for entry in self.entries(row):
            for scope in self.milestones.scopes.values():
                leg = scope.open.get(str(entry.rid))
                if leg and leg.origin.role is Role.DECODE and row.start_ns:
                    facts.pulled(leg, row.start_ns, row.end_ns)

    def on_recompute(self, row: Row) -> None:
        for leg in self.legs(row, create=False):
            self._cast(leg, Role.DECODE)
            self.milestones.preempted(leg, 0)
            self.milestones.conclude(leg, Outcome.RETRIED, row.end_ns, SHORT_WAIT_NS)

    def on_decode_result(self, row: Row) -> None:
        for leg in self.legs(row, create=False):
            self._cast(leg, Role.DECODE)
            if leg.outcome is not Outcome.RETRIED:
                self.complete(leg, row.end_ns, 0)
