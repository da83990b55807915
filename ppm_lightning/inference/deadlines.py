"""Deadlines: parsing, the probability of missing them, and the sort order by urgency."""

import re
from dataclasses import dataclass, replace
from datetime import datetime

import numpy as np
import pandas as pd
import torch
from pandas.arrays import DatetimeArray

from ppm_lightning.data import Timeline
from ppm_lightning.data.case_status import CONTINUES_COLUMN
from ppm_lightning.distributions import Distribution, Histogram
from ppm_lightning.errors import UserError
from ppm_lightning.formatting import format_values
from ppm_lightning.inference.business_days import add_business_days
from ppm_lightning.logs import EventLog, ReadOptions
from ppm_lightning.logs.attributes import find_attribute
from ppm_lightning.logs.event_log import add_days
from ppm_lightning.logs.numbers import as_numbers
from ppm_lightning.logs.text import MISSING_WORDS, as_text
from ppm_lightning.logs.timestamps import is_date_only, parse_time_option, parse_timestamps
from ppm_lightning.logs.timestamps.columns import has_dates
from ppm_lightning.sla import Clock
from ppm_lightning.tasks import RemainingTime, SlaTime

type Deadline = str | datetime | float | pd.Series
"""The days that a case may last, a timestamp, a column that holds either, or a Series of either by case id."""

# A larger number is a date, such as a spreadsheet's 45418 for 6 May 2024.
MAX_DEADLINE_DAYS = 36_500


@dataclass(frozen=True)
class Allowances:
    """The time that each case has until its deadline.

    Attributes:
        days: From now, on `clock` or else in calendar time. Negative if it is overdue, and NaN without a deadline.
        is_pending: False if the case has reached its SLA's milestone.
        timezone: That of the `clock`'s working hours.
    """

    days: np.ndarray
    is_pending: np.ndarray
    clock: Clock | None = None
    timezone: str = "UTC"

    @classmethod
    def build_unlimited(cls, case_count: int) -> "Allowances":
        return cls(np.full(case_count, np.nan), np.ones(case_count, bool))

    @property
    def task_name(self) -> str:
        """The task that predicts the duration to compare with `days`."""
        return SlaTime.name if self.clock else RemainingTime.name

    def take(self, cases: np.ndarray) -> "Allowances":
        return replace(self, days=self.days[cases], is_pending=self.is_pending[cases])


def compute_deadlines(
    deadline: Deadline,
    log: EventLog,
    options: ReadOptions,
    timeline: Timeline,
    calendar: str | None = None,
) -> DatetimeArray:
    """Return each case's due time, or NaT where a column has no value. With `calendar`, days are business days.

    A date without a time of day allows all of that day.
    """
    case_ids, starts = timeline.case_id[timeline.starts], timeline.timestamp[timeline.starts]
    if isinstance(deadline, str) and (column := find_attribute(log.attributes, deadline)):
        latest = _drop_missing(log.events[column].set_axis(log.events["case_id"])).groupby(level=0).last()
        due = _parse_case_deadlines(latest.reindex(case_ids), log, options)
        may_be_dates = True  # Workbooks and databases store a date as its midnight.
    elif isinstance(deadline, pd.Series):
        due = _parse_case_deadlines(deadline.rename(index=str).reindex(case_ids), log, options)
        may_be_dates = deadline.dtype.kind != "M"
    else:
        due = pd.Series(_parse_common_deadline(deadline, log, options), case_ids)
        may_be_dates = due.dtype.kind == "M" and is_date_only(pd.Series([str(deadline).strip()])).item()
    if due.dtype.kind != "M":
        days = due.to_numpy(float)
        return add_business_days(starts, days, calendar) if calendar else add_days(starts, days)
    timestamps = due.dt.tz_convert(starts.tz).array
    return _extend_midnights_to_day_end(timestamps) if may_be_dates else timestamps


def compute_late_probability(remaining_time: Distribution, allowed_days: np.ndarray) -> np.ndarray:
    """Return P(remaining time > `allowed_days`) for open cases; NaN where `allowed_days` is NaN."""
    probability = np.full(len(allowed_days), np.nan)
    if isinstance(remaining_time, Histogram):  # An uncalibrated point estimate has no probabilities.
        probability = 1 - remaining_time.cdf(torch.from_numpy(np.nan_to_num(allowed_days).clip(0))).numpy()
    return np.select([allowed_days < 0, allowed_days >= 0], [1.0, probability], np.nan)


def sort_by_urgency(table: pd.DataFrame) -> pd.DataFrame:
    """Sort into open cases that are not yet due, open cases without a deadline, overdue cases and finished cases.

    An open case whose SLA clock has stopped comes just before the finished ones. Each group is in descending order of
    `late_probability`, and then in ascending order of `deadline`.
    """
    if len(table) < 2:
        return table
    is_finished, is_overdue = table["status"].array != "open", table["overdue"].to_numpy(bool, na_value=False)
    due, late = table["deadline"].to_numpy("datetime64[us]"), table["late_probability"].to_numpy(float)
    has_stopped = table["sla_status"].array.isin(["met", "missed"]) if "sla_status" in table else is_finished
    order = np.lexsort([due, -late, is_overdue, has_stopped, is_finished])
    return table if (np.diff(order) > 0).all() else table.take(order).reset_index(drop=True)


def _extend_midnights_to_day_end(timestamps: DatetimeArray) -> DatetimeArray:
    """Move each timestamp at 00:00 local time to 23:59:59 of the same day."""
    local = timestamps.tz_localize(None)
    is_midnight = local == local.normalize()
    ends = local[is_midnight] + pd.Timedelta(hours=23, minutes=59, seconds=59)
    moved = timestamps.copy()
    moved[is_midnight] = ends.tz_localize(
        timestamps.tz, ambiguous=np.zeros(len(ends), bool), nonexistent="shift_backward"
    )
    return moved


def _parse_common_deadline(deadline: Deadline, log: EventLog, options: ReadOptions) -> float | pd.Timestamp:
    if 0 <= (days := pd.to_numeric(str(deadline), errors="coerce")) < MAX_DEADLINE_DAYS:
        return days
    try:
        return parse_time_option("deadline", str(deadline), options, log.conventions, log.now)
    except UserError as error:
        if re.fullmatch(r"[\d.]+ *[^\W\d]+", text := str(deadline).strip()):
            raise UserError(f"`deadline` takes days as a number without a unit, such as 14; got {text!r}.") from error
        if text[:1].isdigit():
            raise
        columns = format_values([name for name in log.attributes if name != CONTINUES_COLUMN])
        raise UserError(
            f"`deadline` takes the days that a case may last, a time, or a column; got {str(deadline)!r}. "
            f"The log's other columns are {columns or 'none'}; `data.case_table` adds more."
        ) from error


def _parse_case_deadlines(values: pd.Series, log: EventLog, options: ReadOptions) -> pd.Series:
    """Return `values` as days or as timestamps."""
    present = _drop_missing(values)
    if present.dtype.kind != "M":
        days = pd.Series(as_numbers(present), present.index)
        if (is_days := days.between(0, MAX_DEADLINE_DAYS)).all():
            return days.reindex(values.index)
        if is_days.mean() >= 0.5:
            case = is_days.idxmin()
            raise UserError(
                f"The deadline of case {case!r} is {present[case][:60]!r}, while the others are numbers of days. "
                "Give it a number from 0, or leave it empty."
            )
    try:
        timestamps = parse_timestamps(present.rename_axis("the deadline of case"), options, log.conventions)
    except UserError as error:
        if has_dates(present) or not np.isnan(as_numbers(present)).all():
            raise
        source = "`deadline`" if values.name is None else f"The `deadline` column {values.name!r}"
        raise UserError(
            f"{source} holds neither days nor dates, but {format_values(present.unique(), 3)}. "
            "Name a column with the days that each case may last, or with its due date."
        ) from error
    return timestamps.reindex(values.index)


def _drop_missing(values: pd.Series) -> pd.Series:
    """Return the non-missing `values`, as timestamps or as text."""
    if values.dtype.kind == "M":
        return values.dropna()
    texts = as_text(values.dropna())
    return texts[~texts.str.lower().isin(MISSING_WORDS)]
