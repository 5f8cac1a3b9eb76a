"""The figures of a benchmark, and their table."""

import sys
from collections.abc import Iterable
from statistics import median

RATE = "rows per CPU-second"
YARDSTICK = "Yardstick: SQLite scan with `json.loads`"


def _number(value: float) -> str:
    """Three significant digits."""
    return f"{float(f'{value:.3g}'):,.10g}"


class Results:
    """Every run's value, by what was measured and its unit."""

    def __init__(self) -> None:
        self._values: dict[tuple[str, str], list[float]] = {}

    def add(self, what: str, unit: str, values: Iterable[float]) -> None:
        self._values.setdefault((what, unit), []).extend(values)
        print(f"{what}: {_number(self.median(what, unit))} {unit}", file=sys.stderr)

    def has(self, what: str, unit: str) -> bool:
        return (what, unit) in self._values

    def median(self, what: str, unit: str) -> float:
        return median(self._values[what, unit])

    def markdown(self) -> str:
        lines = ["| Measured | Median | Range | Unit | Runs | Y |", "|---|--:|--:|---|--:|--:|"]
        for (what, unit), values in self._values.items():
            spread = f"{_number(min(values))} to {_number(max(values))}" if len(values) > 1 else ""
            yardsticks = _number(median(values) / self.median(YARDSTICK, RATE)) if unit == RATE else ""
            lines.append(f"| {what} | {_number(median(values))} | {spread} | {unit} | {len(values)} | {yardsticks} |")
        return "\n".join(lines)
