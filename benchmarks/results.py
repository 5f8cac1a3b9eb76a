"""The figures of a benchmark, and their table."""

import sys
from collections.abc import Iterable, Sequence
from statistics import median

from benchmarks.usage import Cost

RATE = "rows per CPU-second"
YARDSTICK = "Yardstick: SQLite scan with `json.loads`"


def _number(value: float) -> str:
    """Three significant digits."""
    return f"{float(f'{value:.3g}'):,.10g}"


def _spread(values: Sequence[float]) -> str:
    return f"{_number(min(values))} to {_number(max(values))}" if len(values) > 1 else ""


class Results:
    """Every run's value, by what was measured and its unit."""

    def __init__(self) -> None:
        self._values: dict[tuple[str, str], list[float]] = {}
        self._ratios: dict[str, list[float]] = {}

    def add(self, what: str, unit: str, values: Iterable[float]) -> None:
        self._values.setdefault((what, unit), []).extend(values)
        print(f"{what}: {_number(self.median(what, unit))} {unit}", file=sys.stderr)

    def add_rates(self, what: str, rows: int, costs: Sequence[Cost]) -> None:
        """Runs over that many rows each. Every rate is set against the yardstick of its own run."""
        self._values.setdefault((YARDSTICK, RATE), []).extend(cost.yardstick for cost in costs)
        self._ratios.setdefault(what, []).extend(cost.in_y(rows) for cost in costs)
        self.add(what, RATE, (rows / cost.cpu_s for cost in costs))

    def yardsticks(self, what: str) -> float:
        return median(self._ratios[what])

    def has(self, what: str, unit: str) -> bool:
        return (what, unit) in self._values

    def median(self, what: str, unit: str) -> float:
        return median(self._values[what, unit])

    def markdown(self) -> str:
        lines = ["| Measured | Median | Range | Unit | Runs | Y | Range of Y |", "|---|--:|--:|---|--:|--:|--:|"]
        for (what, unit), values in self._values.items():
            ratios = self._ratios.get(what, []) if unit == RATE else []
            paired = _number(median(ratios)) if ratios else "", _spread(ratios)
            cells = what, _number(median(values)), _spread(values), unit, str(len(values)), *paired
            lines.append(f"| {' | '.join(cells)} |")
        return "\n".join(lines)
