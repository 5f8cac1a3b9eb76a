"""Keeping a worker quiet when its partitions may have gone to another.

Nothing in Kafka or Faust tells a worker that wakes from a long pause, or that was cut off, that it has been replaced,
until its next heartbeat is refused. Meanwhile it would export old values beside the new owner's.
"""

import math

SESSION_TIMEOUT_S = 6.0
HEARTBEAT_S = 1.0
LAPSE_S = SESSION_TIMEOUT_S - 2 * HEARTBEAT_S
QUARANTINE_S = 2 * HEARTBEAT_S


class Fence:
    """Open while the broker has answered so lately that the session cannot have run out. Times are monotonic."""

    def __init__(self) -> None:
        self._contact_at = -math.inf
        self._closed_until = -math.inf

    def note_contact(self, now: float) -> None:
        if self._contact_at > -math.inf and not self.in_contact(now):
            self._closed_until = now + QUARANTINE_S  # long enough for a heartbeat to be refused
        self._contact_at = now

    def in_contact(self, now: float) -> bool:
        return now - self._contact_at <= LAPSE_S

    def is_open(self, now: float) -> bool:
        return self.in_contact(now) and now >= self._closed_until
