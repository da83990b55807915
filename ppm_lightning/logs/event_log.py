"""`EventLog`, case boundaries, and arithmetic in days."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.arrays import DatetimeArray

from ppm_lightning.errors import UserError
from ppm_lightning.formatting import format_values
from ppm_lightning.logs.cells import is_varying
from ppm_lightning.logs.conventions import Conventions
from ppm_lightning.logs.timestamps.columns import has_dates

CORE_COLUMNS = ["case_id", "activity", "timestamp", "resource"]
DAY = pd.Timedelta(days=1)


@dataclass
class EventLog:
    """A validated event log, and a record of how it was read.

    Attributes:
        events: `case_id, activity, timestamp, resource`, then the other attributes. Cases are in
            order of first appearance, and a case's events are in time order. A missing resource is the
            empty text. A later export in which nothing has been completed has these columns and no rows.
        columns: The source columns of each role.
        notes: Messages about what was inferred, merged or dropped.
        eventless_cases: Cases that the source names but in which nothing has been completed yet.
        conventions: What reading inferred, for reading a later export in the same way.
        outlier_cases: Cases with an outlier timestamp, such as a placeholder or a mistyped year.
        outlier_times: Those timestamps.
        lists_all_columns: False for XES and OCEL, in which an attribute without values is absent.
    """

    events: pd.DataFrame
    columns: dict[str, list[str]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    eventless_cases: list[str] = field(default_factory=list)
    conventions: Conventions = field(default_factory=Conventions)
    outlier_cases: list[str] = field(default_factory=list)
    outlier_times: list[pd.Timestamp] = field(default_factory=list)
    lists_all_columns: bool = True

    @property
    def attributes(self) -> list[str]:
        return self.events.columns.tolist()[len(CORE_COLUMNS) :]

    @property
    def now(self) -> pd.Timestamp:
        """The time of the export: its latest timestamp that is not an outlier. NaT if it has no events."""
        column = self.events["timestamp"]
        times = (column[~column.isin(self.outlier_times)] if self.outlier_times else column).array
        return times[times.asi8.argmax()] if len(times) else pd.NaT

    def truncate(self, cutoff: pd.Timestamp) -> "EventLog":
        """Return the log without the events after `cutoff`."""
        times = self.events["timestamp"]
        if not (is_later := (times > cutoff).to_numpy()).any():
            return self
        if is_later.all():
            raise UserError(f"The log has no event up to `as_of` {cutoff}; its first is at {times.min()}.")
        notes = [*self.notes, f"Ignored {is_later.sum():,} events after {cutoff}."]
        return replace(self, events=self.events[~is_later].reset_index(drop=True), notes=notes, eventless_cases=[])

    def require_times(self) -> None:
        """Raise `UserError` if every duration in the log is 0."""
        if message := self.describe_constant_times():
            raise UserError(message)

    def describe_constant_times(self) -> str | None:
        """Return a message if cases have several events, but the timestamp is constant within every case."""
        cases = self.events["case_id"]
        if cases.is_unique or is_varying(self.events["timestamp"], cases):
            return None
        dates = [name for name in self.attributes if has_dates(self.events[name])]
        varying = [name for name in dates if is_varying(self.events[name], cases)]
        return (
            f"The time column {format_values(self.columns.get('timestamp', ['timestamp']))} never changes within a "
            "case, so every duration is 0. Set `data.timestamp_column` to the column of each event's time"
            + (f", such as {format_values(varying, 3)}." if varying else ".")
        )


@dataclass
class CaseRows:
    """For each event of an ordered table, the rows of its case's first and last events."""

    first: np.ndarray
    last: np.ndarray

    @classmethod
    def from_events(cls, events: pd.DataFrame | Mapping[str, pd.Series]) -> "CaseRows":
        ids = pa.array(events["case_id"].array)
        starts = np.flatnonzero(np.append(True, pc.not_equal(ids[1:], ids[:-1])))[: len(ids)]
        lengths = np.diff(starts, append=len(ids))
        return cls(np.repeat(starts, lengths), np.repeat(starts + lengths - 1, lengths))

    @property
    def position(self) -> np.ndarray:
        """Each event's position in its case, counted from 1."""
        return np.arange(1, len(self.first) + 1) - self.first

    @property
    def is_last(self) -> np.ndarray:
        return np.arange(len(self.last)) == self.last


def compute_days_between(times: pd.Series, start: np.ndarray | slice, end: np.ndarray | slice) -> np.ndarray:
    """Return the days from `times[start]` to `times[end]`."""
    instants = times.to_numpy("datetime64[us]")
    return (instants[end] - instants[start]) / DAY.to_timedelta64()


def compute_days_until(start: DatetimeArray, end: DatetimeArray | pd.Timestamp) -> np.ndarray:
    instants = end.to_datetime64() if isinstance(end, pd.Timestamp) else end.to_numpy("datetime64[us]")
    return (instants - start.to_numpy("datetime64[us]")) / DAY.to_timedelta64()


def compute_days_since(times: DatetimeArray, now: pd.Timestamp) -> np.ndarray:
    """Return the days from each of `times` to `now`, clipped at 0."""
    return compute_days_until(times, now).clip(0)


def add_days(times: DatetimeArray, days: np.ndarray) -> DatetimeArray:
    """Return `times` + `days`, with the days rounded to seconds; NaT where `days` is NaN."""
    return times + (days.astype(float) * DAY.total_seconds()).round().astype("timedelta64[s]")


def compute_case_spans(events: pd.DataFrame) -> pd.DataFrame:
    """Return a row per case, in the table's order and indexed by id: `start`, `end`, `length` and `days`."""
    spans = events.groupby("case_id", sort=False)["timestamp"].agg(start="first", end="last", length="size")
    return spans.assign(days=(spans["end"] - spans["start"]) / DAY)
