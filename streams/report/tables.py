"""The CSV reports."""

import logging
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd

from processors.analysis.playback import Playback
from processors.analysis.tables import INCOMPLETE_IF_FILTERED, Tables
from processors.finished import FinishedRequest
from processors.spans import Record
from streams.replay import Job, Sink
from streams.report.cells import as_text

log = logging.getLogger(__name__)


class CsvReports(Sink):
    whole = True

    def __init__(self, job: Job) -> None:
        self._job, self._tables = job, Tables(job.source.window)

    def record(self, record: Record) -> None:
        self._tables.add_record(record)

    def request(self, request: FinishedRequest) -> None:
        self._tables.add_request(request)

    def close(self, playback: Playback) -> None:
        if self._tables.filtered:
            lacking = ", ".join(f"{name}.csv" for name in INCOMPLETE_IF_FILTERED)
            log.warning("spans were shipped with --keep metrics, so these reports lack rows or are absent: %s", lacking)
        for name, table in self._tables.build():
            if not table.empty:
                shown = pd.DataFrame({column: _shown(table[column], self._job.timezone) for column in table})
                shown.to_csv(self._job.folder / f"{name}.csv", index=False, lineterminator="\n")


def _shown(column: "pd.Series[Any]", zone: ZoneInfo) -> "pd.Series[Any]":
    if column.dtype.kind == "M":
        # NumPy writes as many digits as the unit has, and is ten times as fast as `strftime`.
        local = column.dt.tz_localize("UTC").dt.tz_convert(zone).dt.tz_localize(None)
        texts = [f"{iso[:10]} {iso[11:19]}:{iso[20:]}" for iso in np.datetime_as_string(local.to_numpy()).tolist()]
        return pd.Series(texts, index=column.index).where(column.notna())
    if column.dtype.kind == "O":
        return pd.Series([as_text(value) for value in column.tolist()], index=column.index, dtype=object)
    return column
