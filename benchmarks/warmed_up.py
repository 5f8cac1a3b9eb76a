"""Runs two `spanjoin` commands in one process, so that the second is measured without imports and other start-up.

Arguments: a file for the second command's start, output and `Cost`, then each command's arguments as a JSON list.
"""

import io
import json
import os
import sys
import time
from contextlib import redirect_stdout
from importlib import import_module
from pathlib import Path

from benchmarks import usage


def main(cost_file: str, warm_up: str, measured: str) -> None:
    spanjoin = import_module("streams.cli").main  # every release has it by this name
    spanjoin(json.loads(warm_up), standalone_mode=False)
    before_s, began = time.process_time(), time.monotonic()
    with redirect_stdout(io.StringIO()) as printed:
        spanjoin(json.loads(measured), standalone_mode=False)
    cost = usage.Cost(time.process_time() - before_s, time.monotonic() - began, usage.peak_mb(os.getpid()), before_s)
    Path(cost_file).write_text(json.dumps([began, printed.getvalue(), *cost[:4]]))


if __name__ == "__main__":
    main(*sys.argv[1:])
