"""The import paths of release 0.1.0, whose packages were `processors` and `streams`. The product never uses them.

A released module `M` is `spanjoin.M`, unless `MOVED` says otherwise. Add a line whenever a released name changes.
"""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import CodeType, ModuleType

MOVED = {
    "processors.aggregates": "processors.metrics.aggregates",
    "processors.analysis.batches": "processors.analysis.tables.batches",
    "processors.analysis.clock": "processors.ordering.clock",
    "processors.analysis.engine": "processors.analysis.log.engine",
    "processors.analysis.explanation": "processors.analysis.explain.explanation",
    "processors.analysis.frames": "processors.analysis.tables.frames",
    "processors.analysis.history": "processors.analysis.log.history",
    "processors.analysis.inspection": "processors.analysis.inspect.inspection",
    "processors.analysis.kvcache": "processors.analysis.tables.kvcache",
    "processors.analysis.lookup": "processors.analysis.explain.lookup",
    "processors.analysis.mentions": "processors.analysis.inspect.mentions",
    "processors.analysis.naming": "processors.analysis.raw.naming",
    "processors.analysis.overview": "processors.analysis.summary.overview",
    "processors.analysis.pacing": "processors.ordering.pacing",
    "processors.analysis.playback": "processors.analysis.log.playback",
    "processors.analysis.quantiles": "processors.analysis.summary.quantiles",
    "processors.analysis.recent": "processors.analysis.summary.recent",
    "processors.analysis.rows": "processors.analysis.raw.spans",
    "processors.analysis.sampling": "processors.analysis.inspect.sampling",
    "processors.analysis.skew": "processors.analysis.inspect.skew",
    "processors.analysis.tables": "processors.analysis.tables.build",
    "processors.analysis.window": "processors.model.window",
    "processors.assembly": "processors.assembly.requests",
    "processors.condense": "processors.dialects.condense",
    "processors.context": "processors.legs.context",
    "processors.export": "processors.samples",
    "processors.finished": "processors.model.finished",
    "processors.frontier": "processors.ordering.frontier",
    "processors.identity": "processors.legs.identity",
    "processors.ledger": "processors.assembly.bookkeeper",
    "processors.leg": "processors.model.leg",
    "processors.metrics": "processors.metrics.catalog",
    "processors.milestones": "processors.legs.milestones",
    "processors.objectives": "processors.model.objectives",
    "processors.observer": "processors.legs.observer",
    "processors.peers": "processors.assembly.peers",
    "processors.request": "processors.model.request",
    "processors.rows": "processors.model.rows",
    "processors.rules": "processors.model.rules",
    "processors.shared": "processors.assembly.by_id",
    "processors.spans": "processors.model.spans",
    "processors.split": "processors.assembly.by_role",
    "processors.vocabulary": "processors.model.vocabulary",
    "processors.watermarks": "processors.ordering.watermarks",
    "streams.demo.engine": "streams.simulator.engine",
    "streams.demo.profiler": "streams.simulator.profiler",
    "streams.demo.scenario": "streams.simulator.scenario",
    "streams.demo.server": "streams.simulator.server",
    "streams.demo.threads": "streams.simulator.threads",
    "streams.demo.truth": "streams.simulator.truth",
    "streams.errors": "streams.common.errors",
    "streams.exporter": "streams.serve.exporter",
    "streams.options": "streams.common.options",
    "streams.process_metrics": "streams.serve.process_metrics",
    "streams.profiler.ledger": "streams.profiler.states",
    "streams.progress": "streams.common.progress",
    "streams.rehearsal": "streams.replay.rehearsal",
    "streams.replay": "streams.replay.sinks",
    "streams.settings": "streams.common.settings",
    "streams.shipper": "streams.follow.shipper",
    "streams.shutdown": "streams.common.shutdown",
    "streams.sources": "streams.replay.sources",
    "streams.staging": "streams.common.staging",
    "streams.timezones": "streams.common.timezones",
    "streams.watching": "streams.follow.watcher",
}
RENAMED = {
    "processors.analysis.clock.EventClock": "processors.ordering.clock.ReadProgress",
    "processors.analysis.engine.Engine": "processors.analysis.log.engine.Replica",
    "processors.analysis.history.end_of": "processors.model.log.end_of",
    "processors.analysis.explanation.Work": "processors.analysis.explain.explanation.Cause",
    "processors.analysis.rows.Process": "processors.analysis.raw.spans.Emitter",
    "processors.analysis.rows.Row": "processors.analysis.raw.spans.RawSpan",
    "processors.analysis.rows.Rows": "processors.analysis.raw.spans.RawSpans",
    "processors.dialects.base.rank_label": "processors.dialects.schedulers.rank_label",
    "processors.dialects.base.tokens": "processors.legs.facts.tokens",
    "processors.identity.Scope": "processors.legs.identity.IdScope",
    "processors.ledger.Ledger": "processors.assembly.bookkeeper.Bookkeeper",
    "processors.leg.Bond": "processors.model.leg.Pairing",
    "processors.milestones.EngineState": "processors.legs.load.HostLoad",
    "processors.milestones.Milestones": "processors.legs.milestones.OpenLegs",
    "processors.rows.Entry": "processors.model.rows.BatchMember",
    "processors.shared.front_of": "processors.assembly.remote.front_of",
    "processors.shared.is_remote_engine": "processors.assembly.remote.is_remote_engine",
    "processors.shared.prefill_of": "processors.assembly.by_id.owner",
    "processors.split.Legs": "processors.assembly.by_role.LegsByRole",
    "streams.commands.explain.arrival_time": "streams.common.options.instant",
    "streams.demo.engine.Engine": "streams.simulator.engine.SimulatedEngine",
    "streams.demo.figures.Figures": "streams.demo.figures.Ticker",
    "streams.demo.profiler.ProfilerFile": "streams.simulator.profiler.FileWriter",
    "streams.demo.threads.Row": "streams.simulator.threads.SliceRow",
    "streams.formats.capture.Entry": "streams.formats.capture.StoredRecord",
    "streams.monitoring.queries.Scope": "streams.monitoring.queries.Selector",
    "streams.monitoring.recording.Record": "streams.monitoring.recording.RecordingRule",
    "streams.profiler.ledger.Entry": "streams.profiler.states.OpenSource",
    "streams.profiler.ledger.EventClock": "streams.profiler.states.HostTime",
    "streams.profiler.ledger.Ledger": "streams.profiler.states.SourceStates",
    "streams.profiler.reader.Table": "streams.profiler.reader.SpanTable",
    "streams.report.charts.Dot": "streams.report.charts.Point",
    "streams.report.wording.Table": "streams.report.wording.TextTable",
    "streams.worker.checkpoints.Checkpoints": "streams.worker.checkpoints.SnapshotStore",
}
"""Classes and functions that have another name now, or another module than their old one's."""


class _Finder(MetaPathFinder, Loader):
    def __init__(self, root: str) -> None:
        self._prefix = f"{root}."

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not name.startswith(self._prefix) or (real := find_spec(_real_name(name))) is None:
            return None
        return ModuleSpec(name, self, origin=real.origin, is_package=real.submodule_search_locations is not None)

    def exec_module(self, module: ModuleType) -> None:
        """A package stays an empty stand-in: `processors.metrics` was a module, and the real one is a package."""
        name = module.__name__
        if hasattr(module, "__path__"):
            return
        real = sys.modules[name] = import_module(_real_name(name))
        for old, new in RENAMED.items():
            if old.rpartition(".")[0] == name:
                home, _, attribute = new.rpartition(".")
                vars(real).setdefault(old.rpartition(".")[2], getattr(import_module(f"spanjoin.{home}"), attribute))

    def get_code(self, name: str) -> CodeType:
        """For `python -m`."""
        return compile(f"import runpy; runpy.run_module({_real_name(name)!r}, run_name='__main__')", name, "exec")


def _real_name(name: str) -> str:
    return f"spanjoin.{MOVED.get(name, name)}"


def install(root: str) -> None:
    """Serve the released modules below `root`, which is being imported."""
    sys.modules[root].__path__ = []
    sys.meta_path.insert(0, _Finder(root))
