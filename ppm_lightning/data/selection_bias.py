"""Detecting an export whose cases were selected by their end date."""

import pandas as pd

from ppm_lightning.errors import UserError
from ppm_lightning.logs import EventLog
from ppm_lightning.logs.event_log import DAY, compute_case_spans

_OLD_AGE_FACTOR = 4
_MIN_OLD_COUNT, _MIN_OLD_FRACTION, _MIN_OPEN_FRACTION = 50, 0.1, 0.75


def check_not_selected_by_end(log: EventLog, is_finished: pd.Series) -> None:
    """Raise if the export seems to lack the old cases that have finished.

    With steady arrivals, no case is much older than twice the median age. Selection by end date keeps all recent cases
    and only the slowest old ones, so it leaves a long tail of old cases, of which most are open.
    """
    ages = (log.now - compute_case_spans(log.events)["start"].drop(log.outlier_cases, errors="ignore")) / DAY
    min_age = _OLD_AGE_FACTOR * ages.median()
    is_open = ~is_finished[ages.index[ages > min_age]]
    if len(is_open) >= max(_MIN_OLD_COUNT, _MIN_OLD_FRACTION * len(ages)) and is_open.mean() >= _MIN_OPEN_FRACTION:
        raise UserError(
            f"This export seems to be selected by end date: half of its cases started in the last {ages.median():.1f} "
            f"days, and {is_open.mean():.0%} of the {len(is_open):,} cases older than {min_age:.1f} days are open. "
            "Without the old cases that ended quickly, predicted times would be far too long.\n"
            "Export all cases that started after some date, finished or not. If these old cases have finished, name "
            "their last activities with `data.end_activities`."
        )
