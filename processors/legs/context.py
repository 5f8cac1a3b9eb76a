"""What the hosts of one service share."""

from collections.abc import Callable
from dataclasses import dataclass, field

from spanjoin.processors.legs.observer import Observer
from spanjoin.processors.metrics.aggregates import Buckets
from spanjoin.processors.model.finished import Output
from spanjoin.processors.model.leg import Filing, Leg, Origin
from spanjoin.processors.model.rules import Rules


@dataclass(slots=True)
class Context:
    service: str
    rules: Rules
    buckets: Buckets
    observers: tuple[Observer, ...]
    admit: Callable[[Origin, Filing, int, int], Leg | None] = field(init=False)
    """Makes a leg, first and last seen at these times, and its request, unless the service holds too many."""
    touched: set[int] = field(default_factory=set)
    """The requests to look at again when the current record has been applied."""
    closed: int = 0
    """The legs that the current record has closed, whose requests are about to make room."""
    output: Output = field(default_factory=Output)
