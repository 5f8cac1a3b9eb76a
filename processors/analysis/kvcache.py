"""kvcache.csv: the state of the KV cache at each event that tells of it."""

from collections import defaultdict
from typing import NamedTuple

import pandas as pd

from processors.analysis.frames import dates, number, timed, times, within
from processors.analysis.naming import Names, ids
from processors.analysis.rows import Process, Row, Rows
from processors.analysis.window import Window

DOMAINS = ("KVCache", "Schedule.KVCache")
_V0_NAMES = ("blocks", "GetCacheHitRate")


class Blocks(NamedTuple):
    total_blocks: float | None = None
    used_blocks: float | None = None
    free_blocks: float | None = None
    blocks_allocated: float | None = None
    blocks_freed: float | None = None
    kvcache_usage_rate: float | None = None


def blocks(row: Row, capacity: float | None = None) -> Blocks:
    """What one event says, given the size of the cache where the event leaves it out."""
    attrs = row.attrs
    total = number(attrs.get("TotalBlocks=")) or capacity
    free = number(attrs.get("FreeBlocksAfter=", attrs.get("FreeBlocks=", attrs.get("deviceBlock="))))
    used = total - free if total and free is not None else None
    change, before = number(attrs.get("AllocatedBlocks=")), number(attrs.get("FreeBlocksBefore="))
    if change is None and before is not None and free is not None:
        change = before - free
    allocated, freed = (None, None) if change is None else (max(change, 0), max(-change, 0))
    rate = number(attrs.get("UsagePercent="))
    if rate is None:
        rate = used / total if total and used is not None else None
    elif rate > 1:
        rate /= 100
    return Blocks(total, used, free, allocated, freed, rate)


def kvcache(rows: Rows, names: Names, window: Window) -> pd.DataFrame:
    capacities, by_request = _survey(rows)
    found = []
    for row in rows.select(domains=DOMAINS):
        if row.name != "CacheHitRate":
            counts_blocks = rows.names[row.process].isdisjoint(_V0_NAMES)  # vLLM v0's `deviceBlock=` counts sequences
            state = blocks(row, capacities.get(row.process)) if counts_blocks else Blocks()
            found.append((*times(row), ",".join(ids(names.entries(row))) if by_request else None, row.name, *state))
    table = within(timed(found, ["rid", "name", *Blocks._fields]), window)
    table = table.assign(start_time=dates(table["at_ns"]), device_kvcache_left=table["free_blocks"])
    if by_request:
        return table[["rid", "name", "start_time", "device_kvcache_left", "kvcache_usage_rate"]]
    return table[["name", "start_time", *Blocks._fields]]


def _survey(rows: Rows) -> tuple[dict[Process, float], bool]:
    """The size of each process's cache, and whether the capture calls for the layout with a row for each request.

    Where no size is stated, it is the most blocks that were ever free.
    """
    stated: dict[Process, float] = {}
    most_free: dict[Process, float] = defaultdict(int)
    for row in rows.select(domains=DOMAINS):
        if total := number(row.attrs.get("TotalBlocks=")):
            stated[row.process] = total
        elif (free := number(row.attrs.get("deviceBlock="))) is not None:
            most_free[row.process] = max(most_free[row.process], free)
    allocating = [process for process in most_free if not rows.names[process].isdisjoint(("Allocate", "AppendSlot"))]
    for process in allocating:
        configured = process.meta.get("npuBlockNum", "")
        stated.setdefault(process, max(most_free[process], int(configured[:18]) if configured.isdecimal() else 0))
    return stated, bool(allocating)
