"""A column that is stored as differences, and added up only if someone reads it."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any


class RunningSums(Sequence[int]):
    """It equals the list of its values."""

    def __init__(self, steps: list[int]) -> None:
        self._steps = steps

    @cached_property
    def _values(self) -> list[int]:
        return list(accumulate(self._steps))

    def __len__(self) -> int:
        return len(self._steps)

    def __getitem__(self, place: Any) -> Any:
        return self._values[place]

    def __iter__(self) -> Iterator[int]:
        return accumulate(self._steps)

    def __eq__(self, other: object) -> bool:
        return other == self._values
