"""What another process costs: its CPU time over all threads, and its memory. Linux only."""

import ctypes
import math
import os
import re
import time
from pathlib import Path
from typing import NamedTuple


class Cost(NamedTuple):
    """Of one run. The process had taken `earlier_cpu_s` before it, and `peak_mb` covers its whole life."""

    cpu_s: float
    wall_s: float
    peak_mb: float
    earlier_cpu_s: float
    yardstick: float = math.nan
    """The yardstick's rate during the run, if it was taken."""

    def in_y(self, rows: int) -> float:
        """The rate of a run over that many rows, as a multiple of the yardstick's."""
        return rows / self.cpu_s / self.yardstick


def cpu_s(pid: int) -> float:
    """CPU time so far, from the process's own clock: /proc counts in steps of 10 ms, too coarse for an idle share."""
    clock = ctypes.c_int()
    if failure := ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)):
        raise OSError(failure, os.strerror(failure))
    return time.clock_gettime(clock.value)


def peak_mb(pid: int) -> float:
    """The most memory that the process has had resident."""
    found = re.search(r"^VmHWM:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text(), re.MULTILINE)
    if not found:
        raise ProcessLookupError(f"process {pid} has ended")
    return int(found[1]) * 1024 / 1e6
