"""Business-day arithmetic."""

import numpy as np
import pandas as pd
from pandas.arrays import DatetimeArray

from ppm_lightning.calendars import find_working_days
from ppm_lightning.logs.event_log import DAY, add_days

_MIN_BUSINESS_DAYS_PER_YEAR = 200


def add_business_days(starts: DatetimeArray, days: np.ndarray, country: str) -> DatetimeArray:
    """Return `starts` + `days` business days, in local time; NaT where `days` is NaN.

    Non-working days do not count: one business day after Friday 15:00 is Monday 15:00.
    """
    local = starts.tz_localize(None).to_numpy()
    dates, filled_days = local.astype("datetime64[D]"), np.nan_to_num(days)
    year_count = 1 + int(filled_days.max()) // _MIN_BUSINESS_DAYS_PER_YEAR
    span = np.arange(dates.min(), dates.max() + np.timedelta64(366 * year_count, "D"))
    # Weekends vary by year and can be swapped with weekdays, so every non-working day is listed as a holiday.
    calendar = np.busdaycalendar("1111111", span[~find_working_days(country, span)])
    time_of_day = (local - dates) / DAY.to_timedelta64() * np.is_busday(dates, busdaycal=calendar)
    day_counts, day_fractions = np.divmod(time_of_day + filled_days, 1)
    due_dates = np.busday_offset(dates, day_counts.astype(int), roll="forward", busdaycal=calendar)
    due = add_days(pd.array(due_dates.astype(local.dtype)), np.where(np.isnan(days), np.nan, day_fractions))
    return due.tz_localize(starts.tz, ambiguous=np.zeros(len(due), bool), nonexistent="shift_forward")
