"""Length-biased sampling of waits: an export catches a case in a wait with a probability proportional to its length."""

import numpy as np
import pandas as pd

_SAMPLE_COUNT = 20_000
_NEWEST_TO_OLDEST_RATIO = 8
_MIN_OPEN_FRACTION = 0.02


def compute_exposure(timeline: pd.DataFrame, max_wait_days: float) -> np.ndarray:
    """Return the expected days for which each event's case then waits while open, capped at `max_wait_days`."""
    open_probability = np.where(timeline["is_last"], timeline["open_probability"], 1)
    is_usable = (timeline["in_window"] & timeline["has_real_times"]).to_numpy()
    return timeline["wait"].to_numpy().clip(max=max_wait_days) * open_probability * is_usable


def sample_waits(timeline: pd.DataFrame, max_wait_days: float) -> tuple[np.ndarray, np.ndarray]:
    """Return rows drawn in proportion to their exposure, and for each a uniform number of days into its wait."""
    rng, weights = np.random.default_rng(0), compute_exposure(timeline, max_wait_days)
    rows = rng.choice(len(weights), _SAMPLE_COUNT, p=weights / weights.sum() if weights.any() else None)
    return rows, rng.random(_SAMPLE_COUNT) * timeline["wait"].to_numpy()[rows] * weights.any()


def find_truncated_events(timeline: pd.DataFrame, duration_quantile: float) -> np.ndarray:
    """Mark the events of recent cases if the export has only finished ones, which are then short by selection.

    A case is recent if it started within that quantile of the durations before the export. An export has only
    finished cases if under 2% of those are open.
    """
    is_first = (timeline["position"] == 1).to_numpy()
    age = (timeline["until_now"] + timeline["elapsed"]).to_numpy()
    is_recent = age < np.quantile(timeline["duration"].to_numpy()[is_first], duration_quantile)
    is_open = ~timeline["is_finished"].to_numpy()[is_recent & is_first]
    return is_recent & (is_open.sum() < _MIN_OPEN_FRACTION * len(is_open))


def compute_recency(timeline: pd.DataFrame, wait_fraction: float) -> np.ndarray:
    """Return a weight from 1/8 (oldest) to 1 (newest) for the time at `wait_fraction` of each event's wait."""
    return np.exp(-compute_recency_rate(timeline, wait_fraction) * _compute_ages(timeline, wait_fraction))


def compute_recency_rate(timeline: pd.DataFrame, wait_fraction: float) -> float:
    """Return by how much the logarithm of `compute_recency` grows per day."""
    return float(np.log(_NEWEST_TO_OLDEST_RATIO) / max(_compute_ages(timeline, wait_fraction).max(), 1e-9))


def _compute_ages(timeline: pd.DataFrame, wait_fraction: float) -> np.ndarray:
    return (timeline["until_now"] - wait_fraction * timeline["wait"]).to_numpy() * timeline["has_real_times"].to_numpy()
