"""Snapshots from the middle of each capture. `python -m tests.support.snapshots` stores them and their schema."""

import itertools
from bisect import bisect_right

from spanjoin.processors.model.spans import MILLISECOND, SourceState
from spanjoin.streams.formats import snapshot
from tests.support.captures import DATA, NAMES
from tests.support.deliveries import files_of, undisturbed
from tests.support.logs import EPOCH_NS, Run
from tests.support.schema import describe

FOLDER = DATA / "formats" / "snapshots"
SCHEMA = FOLDER / f"v{snapshot.VERSION}.schema"
SHARES = (25, 50, 75)
_READ_AHEAD_NS = 300 * MILLISECOND


def stop_at(files, at_ns):
    """A join that has been told of all up to `at_ns`, and holds some later rows."""
    run, chunks = Run(), []
    for file in files:
        ends = [line.end_ns for line in file.lines]
        floors = list(itertools.accumulate(reversed(ends), min))[::-1]
        own = [other for other in files if (other.source.host, other.source.pid) == (file.source.host, file.source.pid)]
        is_rotated = any(ends[-1] < other.lines[0].end_ns < at_ns for other in own)
        news = (0, SourceState.CLOSED) if is_rotated else (at_ns, SourceState.BEHIND)
        chunks.append(file.chunk(0, bisect_right(floors, at_ns + _READ_AHEAD_NS), *news))
    run.now_ms = (at_ns - EPOCH_NS) // MILLISECOND
    run.add(chunks)
    return run


def store():
    FOLDER.mkdir(exist_ok=True)
    SCHEMA.write_text(describe())
    for name, share in itertools.product(NAMES, SHARES):
        arrivals = [request["first_seen_ns"] for request in undisturbed(name)[0]]
        run = stop_at(files_of(name), arrivals[len(arrivals) * share // 100] + 30 * MILLISECOND)
        # The offset stands for the number of requests that were published before the snapshot.
        saved = snapshot.Snapshot(1, len(run.requests), run.join.state)
        (FOLDER / f"v{snapshot.VERSION}.{name}.{share}.bin").write_bytes(snapshot.encode(saved))


if __name__ == "__main__":
    store()
