"""The packed record of `spanjoin.spans`: the chunks of one poll, in two compressed sections.

The first section has the chunks and the groups that the join reads. The second has all other groups, such as the
per-rank lists, and a worker never decompresses it. An envelope with no chunks is a tick: it only carries the time.
"""

from collections.abc import Sequence
from itertools import accumulate
from operator import sub

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from spanjoin.processors.model.passes import sampled
from spanjoin.processors.model.spans import MAX_TIME_NS, OTLP_TABLE, Chunk, Group
from spanjoin.processors.model.vocabulary import ALL_NEEDED, FORWARD, needed_names
from spanjoin.streams.common.errors import FormatError
from spanjoin.streams.formats.compression import deflate, inflate, strip_header
from spanjoin.streams.formats.repeats import Folded, Folder, Unfolder
from spanjoin.streams.formats.running_sums import RunningSums

MAGIC = b"\xc1SPJ"  # 0xC1 begins no UTF-8 text, so an envelope is never taken for JSON
VERSION = 2
MAX_RECORD_BYTES = 8 * 2**20
MAX_INFLATED_BYTES = 64 * 2**20


class _PackedGroup(Struct, array_like=True):
    """A `Group` with small numbers: rowids and ends as differences, and durations in place of starts.

    `durations` and `tids` have a single value where it is the same for all rows.
    """

    chunk: int
    name: str
    domain: str
    rowid_steps: list[int]
    end_steps: list[int]
    durations: list[int]
    tids: list[int]
    attrs: bytes | Folded
    """Since version 2, long ones are folded."""


class _Front(Struct):
    chunks: list[Chunk]
    groups: list[_PackedGroup]
    foreign_names: list[str]
    """Names in the second section that the shipper's release has no use for, and a later worker's may."""
    samples: list[_PackedGroup] = []
    """What the join reads of the ranks' passes, for a reader that leaves the second section closed."""


class _Heads(Struct):
    """A `_Front` whose groups are passed over."""

    chunks: list[Chunk]


_heads = msgspec.msgpack.Decoder(_Heads)
_sections = msgspec.msgpack.Decoder(tuple[memoryview, memoryview])
_front = msgspec.msgpack.Decoder(_Front)
_back = msgspec.msgpack.Decoder(list[_PackedGroup])


def is_envelope(data: bytes) -> bool:
    return data.startswith(MAGIC)


def encode(chunks: Sequence[Chunk]) -> bytes:
    front: list[_PackedGroup] = []
    back: list[_PackedGroup] = []
    front_folder, back_folder = Folder(), Folder()
    for index, chunk in enumerate(chunks):
        needed = needed_names({group.name for group in chunk.groups})
        for group in chunk.groups:
            if group.name in needed or chunk.source.table == OTLP_TABLE:
                front.append(_pack(index, group, front_folder))
            else:
                back.append(_pack(index, group, back_folder))
    samples = [
        _pack(index, sampled(group), Folder())
        for index, chunk in enumerate(chunks)
        for group in chunk.groups
        if group.name == FORWARD
    ]
    bare = [replace(chunk, groups=[]) for chunk in chunks]
    foreign = sorted({group.name for group in back} - ALL_NEEDED)
    sections = [deflate(msgspec.msgpack.encode(section)) for section in (_Front(bare, front, foreign, samples), back)]
    return MAGIC + bytes([VERSION]) + msgspec.msgpack.encode(sections)


def decode(data: bytes, *, whole: bool = True) -> list[Chunk]:
    """Return the chunks, or raise `FormatError`. Unless `whole`, they may lack the groups that no metric needs."""
    if len(data) > MAX_RECORD_BYTES:
        raise FormatError("too_large", f"it is over {MAX_RECORD_BYTES} bytes")
    return unpack(data, whole=whole)


def unpack(data: bytes, *, whole: bool = True) -> list[Chunk]:
    """`decode`, for an envelope of any size."""
    try:
        first, second = _sections.decode(strip_header(data, MAGIC, VERSION, "an envelope"))
        front = _front.decode(inflate(first, MAX_INFLATED_BYTES))
        is_wanted = whole or not ALL_NEEDED.isdisjoint(front.foreign_names)
        rest = _back.decode(inflate(second, MAX_INFLATED_BYTES)) if is_wanted else front.samples
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise FormatError("corrupt", f"it is no valid envelope: {error}") from error
    for chunk in front.chunks:
        times_are_valid = 0 <= chunk.watermark_ns <= MAX_TIME_NS and 0 <= chunk.newest_ns <= MAX_TIME_NS
        if chunk.groups or not times_are_valid or not 0 <= chunk.after_rowid <= chunk.last_rowid:
            raise FormatError("corrupt", "a chunk's range or times are impossible")
    for section in (front.groups, rest):
        unfolder = Unfolder(MAX_INFLATED_BYTES)
        for packed in section:
            if not 0 <= packed.chunk < len(front.chunks):
                raise FormatError("corrupt", "a group belongs to no chunk")
            front.chunks[packed.chunk].groups.append(_unpack(packed, unfolder))
    return front.chunks


def ends_before(data: bytes, at_ns: int) -> bool:
    """Whether it is an envelope whose chunks all tell of an earlier time. Their rows are not decoded."""
    try:
        first, _ = _sections.decode(strip_header(data, MAGIC, VERSION, "an envelope"))
        chunks = _heads.decode(inflate(first, MAX_INFLATED_BYTES)).chunks
    except (FormatError, msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return False
    return 0 < max((max(chunk.watermark_ns, chunk.newest_ns) for chunk in chunks), default=0) < at_ns


def _steps(values: Sequence[int]) -> list[int]:
    return [values[0], *map(sub, values[1:], values)]


def _once(values: list[int]) -> list[int]:
    return values[:1] if values[0] == values[-1] and values.count(values[0]) == len(values) else values


def _pack(chunk: int, group: Group, folder: Folder) -> _PackedGroup:
    durations = [0] if group.starts_ns == group.ends_ns else list(map(sub, group.ends_ns, group.starts_ns))
    rowids, ends = _steps(group.rowids), _steps(group.ends_ns)
    attrs = folder.fold(group.texts) if group.texts else group.attrs
    return _PackedGroup(chunk, group.name, group.domain, rowids, ends, _once(durations), _once(group.tids), attrs)


def _unpack(packed: _PackedGroup, unfolder: Unfolder) -> Group:
    count = len(packed.rowid_steps)
    durations, tids = (column * count if len(column) == 1 else column for column in (packed.durations, packed.tids))
    if not 0 < count == len(packed.end_steps) == len(durations) == len(tids):
        raise FormatError("corrupt", f"the columns of {packed.name!r} differ in length")
    ends = list(accumulate(packed.end_steps))
    starts = ends if packed.durations == [0] else list(map(sub, ends, durations))
    attrs = packed.attrs if isinstance(packed.attrs, bytes) else unfolder.unfold(packed.attrs)
    rowids = RunningSums(packed.rowid_steps)  # the join needs them only for rows that are bad or were sent before
    return Group(packed.name, packed.domain, rowids, starts, ends, tids, attrs)
