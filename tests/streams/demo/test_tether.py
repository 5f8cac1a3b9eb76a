import sys

import psutil

from tests.support.processes import background
from tests.support.waiting import wait_for

PARENT = """
import pathlib, sys, time
from streams.demo.tether import Tethered
print(Tethered(["sleep", "600"], pathlib.Path(sys.argv[1])).pid, flush=True)
time.sleep(600)
"""


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_child_ends_when_its_parent_is_killed(tmp_path):
    with background([sys.executable, "-c", PARENT, tmp_path / "log"]) as parent:
        child = int(wait_for(lambda: parent.output, "the child's pid"))
        assert not has_ended(child)
        parent.kill()
        wait_for(lambda: has_ended(child), "the child to end")
