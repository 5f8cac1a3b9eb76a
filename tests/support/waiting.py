"""Waiting on conditions. The deadlines are generous because a busy machine is not a failure."""

import time


def wait_for(condition, what, timeout_s=120):
    """Poll until `condition()` is truthy, and return that value."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what() if callable(what) else what}"
        time.sleep(0.1)
    return value
