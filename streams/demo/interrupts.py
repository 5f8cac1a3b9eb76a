"""Ctrl-C that ends a wait at once, and never cuts a clean-up short."""

import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager


class Interrupts:
    """Turns Ctrl-C, SIGTERM and a closed terminal into one `KeyboardInterrupt`, raised only within `allowed`."""

    def __init__(self) -> None:
        self._pending = self._allowed = False
        signal.signal(signal.SIGINT, self._receive)
        signal.signal(signal.SIGTERM, self._receive)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
            signal.signal(signal.SIGHUP, self._receive)

    @contextmanager
    def allowed(self) -> Iterator[None]:
        self._allowed = True
        try:
            if self._pending:
                self._receive()
            yield
        finally:
            self._allowed = False

    def sleep(self, seconds: float) -> None:
        with self.allowed():
            time.sleep(max(0.0, seconds))

    def _receive(self, *_: object) -> None:
        self._pending = True
        if self._allowed:
            self._allowed = False
            raise KeyboardInterrupt
