"""What differs between two output folders of `replay`. New fields, labels and series do not count, nor order."""

import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

OPTIONS = ("--format", "jsonl,csv,trace,openmetrics", "--step", "1s")
_PART = re.compile("_(bucket|count|sum)$")


def differences(old: Path, new: Path) -> Iterator[str]:
    for name, read in (("requests.jsonl", _requests), ("trace.json", _events)):
        if count := _changed(read(old / name), read(new / name)):
            yield f"{count} in {name}"
    for path in sorted(old.glob("*.csv")):
        if not (new / path.name).exists() or path.read_bytes() != (new / path.name).read_bytes():
            yield path.name
    yield from _metrics(_samples(old), _samples(new))


def _requests(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def _events(path: Path) -> list[dict[str, Any]]:
    """With their arguments as fields, and without their lanes, which follow the order of the requests."""
    events = json.loads(path.read_bytes())["traceEvents"]
    return [
        {f"args.{name}": value for name, value in event.pop("args", {}).items()} | event | {"tid": 0}
        for event in events
    ]


def _changed(old: list[dict[str, Any]], new: list[dict[str, Any]]) -> int:
    """How many were changed, or else added or lost."""
    known = set[str]().union(*old)
    before, after = (
        Counter(json.dumps({name: item[name] for name in known & item.keys()}, sort_keys=True) for item in items)
        for items in (old, new)
    )
    return max((before - after).total(), (after - before).total())


def _samples(folder: Path) -> list[Sample]:
    """The library's parser of OpenMetrics refuses a histogram with several points, which Prometheus takes."""
    families = text_string_to_metric_families((folder / "metrics.om").read_text(encoding="utf-8"))
    return [sample for family in families for sample in family.samples]


def _metrics(old: list[Sample], new: list[Sample]) -> Iterator[str]:
    """Today's series are summed over the labels that the release lacked."""
    labels = {sample.name: sorted(sample.labels) for sample in old}
    before, after = (_summed(samples, labels) for samples in (old, new))
    end = max(at for _, _, at in before)
    changed = [key for key, value in before.items() if not math.isclose(value, after.get(key, math.nan))]
    lasting = {_PART.sub("", name) for name, _, at in changed if at == end}
    passing = {_PART.sub("", name) for name, _, _ in changed} - lasting
    for when, names in (("at the end", lasting), ("on the way", passing)):
        if names:
            yield f"{when}, {', '.join(sorted(names))}"


def _summed(samples: list[Sample], labels: dict[str, list[str]]) -> dict[tuple[str, tuple[str, ...], float], float]:
    sums: dict[tuple[str, tuple[str, ...], float], float] = defaultdict(float)
    for sample in samples:
        if sample.name in labels:
            values = tuple(sample.labels.get(name, "") for name in labels[sample.name])
            sums[sample.name, values, float(sample.timestamp or 0)] += sample.value
    return sums
