"""New cases: how many will arrive in each week, at which times, and with which attributes."""

import warnings

import numpy as np
import pandas as pd

from ppm_lightning.inference.planning.state import WEEK_DAYS, ProcessState

YEAR_WEEKS = 52
_SMOOTHING_WEEKS, _SMOOTHING_ALPHA = 13, 0.3
_MIN_FIT_WEEKS, _MIN_TREND_WEEKS = 4, 10
# Last year's pattern: a pseudo-count that damps small counts, the bounds of its ratios, and their exponent.
_SEASON_PSEUDO_COUNT, _SEASON_RATIO_RANGE, _SEASON_EXPONENT = 3, (0.2, 2), 0.5
_MIN_SEASON_REFERENCE_WEEKS = 6
_MIN_EXPOSURE = 0.5
_TEMPLATE_HALF_LIFE_DAYS = 28


def forecast_arrivals(state: ProcessState, weeks: int) -> np.ndarray:
    """Return the expected number of new cases in each of the next `weeks`, as if they had no holidays."""
    starts = state.timeline.starts
    week_numbers = to_week_numbers(state.event_days[starts])
    counts = pd.Series(week_numbers).value_counts().reindex(range(-state.history_weeks, 0), fill_value=0).to_numpy()
    history = remove_holidays(state, counts)
    return _forecast_level(history[-YEAR_WEEKS:], weeks) * _compute_seasonal_factors(history, weeks)


def to_week_numbers(days: np.ndarray) -> np.ndarray:
    """Week 0 is the seven days after now, and week -1 ends now."""
    return np.ceil(days / WEEK_DAYS).astype(int) - 1


def remove_holidays(state: ProcessState, counts: np.ndarray) -> np.ndarray:
    """Scale the weekly `counts` that end now to full working weeks, and to a week if the log is younger than one."""
    exposures = state.clock.compute_exposures(-counts.shape[-1], 0) if state.calendar else np.ones(counts.shape[-1])
    age_weeks = -state.event_days.min() / WEEK_DAYS
    return counts / exposures.clip(min=_MIN_EXPOSURE) / np.clip(age_weeks, 1 / WEEK_DAYS, 1)


def smooth_counts(counts: np.ndarray) -> np.ndarray:
    """Return the exponentially weighted mean of the last weeks, along the last axis."""
    recent = counts[..., -_SMOOTHING_WEEKS:]
    return np.average(recent, -1, (1 - _SMOOTHING_ALPHA) ** np.arange(recent.shape[-1])[::-1])


def sample_arrival_days(state: ProcessState, weekly_rates: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Sample a Poisson process that has the hour-of-week pattern of the recent arrivals."""
    clock = state.fit_clock(state.select_recent(state.timeline.starts))
    boundaries = clock.to_working_days(WEEK_DAYS * np.arange(len(weekly_rates) + 1))
    weeks = np.arange(len(weekly_rates)).repeat(rng.poisson(weekly_rates * np.diff(boundaries) / WEEK_DAYS))
    return clock.to_days(np.sort(rng.uniform(boundaries[weeks], boundaries[weeks + 1])))


def sample_templates(state: ProcessState, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return the indexes of recent cases. A new case copies the first event and the attributes of one."""
    rows = state.select_recent(state.timeline.starts)
    weights = state.compute_recency_weights(rows, _TEMPLATE_HALF_LIFE_DAYS)
    return state.timeline.find_cases(rng.choice(rows, count, p=weights))


def _forecast_level(history: np.ndarray, weeks: int) -> np.ndarray:
    """Fit exponential smoothing with and without a damped trend, and choose by BIC.

    The level without a trend is averaged with `smooth_counts`, since its fitted smoothing parameter is noisy.
    """
    from statsmodels.tools.sm_exceptions import ConvergenceWarning  # Slow to import, and `ppm predict` needs none.
    from statsmodels.tsa.holtwinters import ExponentialSmoothing

    if len(history) < _MIN_FIT_WEEKS or not np.ptp(history):
        return np.full(weeks, smooth_counts(history))
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning), np.errstate(divide="ignore"):
        level = ExponentialSmoothing(history).fit(use_brute=False)
        if len(history) >= _MIN_TREND_WEEKS:
            trend = ExponentialSmoothing(history, "add", damped_trend=True).fit(use_brute=False)
            if trend.bic < level.bic:
                return trend.forecast(weeks).clip(min=0)
    return (level.forecast(weeks).clip(min=0) + smooth_counts(history)) / 2


def _compute_seasonal_factors(history: np.ndarray, weeks: int) -> np.ndarray:
    """Return the damped ratio of the same weeks a year ago to the level before them, or 1 for a shorter log."""
    before, since = history[:-YEAR_WEEKS], history[-YEAR_WEEKS:]
    if len(before) < _MIN_SEASON_REFERENCE_WEEKS:
        return np.ones(weeks)
    ratios = (since + _SEASON_PSEUDO_COUNT) / (smooth_counts(before) + _SEASON_PSEUDO_COUNT)
    return np.resize(ratios.clip(*_SEASON_RATIO_RANGE) ** _SEASON_EXPONENT, weeks)
