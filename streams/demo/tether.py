"""Child processes that cannot outlive their parent, even when it is killed."""

import socket
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

# The pipe on standard input closes when the parent ends in any way. A subshell waits for that, and kills the group.
_WATCHDOG = 'exec 3<&0; (read -r _ <&3; kill -9 0) & exec "$@" </dev/null 3<&-'


class Tethered(subprocess.Popen[bytes]):
    """A process in a group of its own, whose output is appended to `log`."""

    def __init__(self, command: Sequence[str], log: Path, env: Mapping[str, str] | None = None) -> None:
        self._log = log
        with log.open("ab") as output:
            super().__init__(
                ["sh", "-c", _WATCHDOG, "sh", *command],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env=env,
                start_new_session=True,
            )

    @property
    def output(self) -> str:
        return self._log.read_text(encoding="utf-8", errors="replace")

    def stop(self, grace_s: float = 30) -> int:
        """Ask the process to end, kill it if it has not after `grace_s`, and return its exit status."""
        self.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.wait(grace_s)
        self.kill()
        if self.stdin:
            self.stdin.close()  # ends the watchdog
        return self.wait()


def free_ports(count: int) -> list[int]:
    """Distinct loopback ports that nobody listens on just now."""
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]
