"""Two forecasts of the weekly counts: the model's projection, and an extrapolation of the past counts."""

from dataclasses import replace

import numpy as np
import pandas as pd

from ppm_lightning.inference.planning.arrivals import remove_holidays, sample_arrival_days, smooth_counts
from ppm_lightning.inference.planning.counts import (
    ARRIVALS,
    BACKLOG,
    SERIES_KEY,
    TOTAL_CLOSED,
    Counter,
    to_open_case_rows,
)
from ppm_lightning.inference.planning.futures import Prefixes
from ppm_lightning.inference.planning.state import WEEK_DAYS

_NEGLIGIBLE_PROBABILITY = 1e-5
_PERSISTENCE = 0.85
"""The fraction of a difference between the arrivals and the other counts that remains after a week."""


def project_counts(counter: Counter, arrivals: np.ndarray | None, weeks: int, sample_count: int) -> pd.DataFrame:
    """Return the model's expected counts for the open cases and, given the weekly `arrivals`, the totals.

    Closures come from the distributions of the remaining time. Events come from `sample_count` rollouts of the open
    cases, and as many of one week's new cases, whose mean counts are then convolved with `arrivals`.
    """
    state, rng = replace(counter.state, calendar=None), np.random.default_rng(0)
    probabilities, new_count = state.open_probability, 0 if arrivals is None else sample_count
    arrival_days = sample_arrival_days(state, np.array([new_count]), rng)
    sample_weight, new_weight = probabilities.sum() / sample_count, 1 / max(len(arrival_days), 1)
    is_possible = probabilities > _NEGLIGIBLE_PROBABILITY
    old = new = pd.DataFrame(0.0, pd.MultiIndex.from_tuples([TOTAL_CLOSED], names=SERIES_KEY), range(weeks))
    if is_possible.any() or len(arrival_days):
        closures = Prefixes.sample(state, np.flatnonzero(is_possible), arrival_days, rng)
        closing = closures.compute_closing_probabilities(weeks)
        if state.can_roll_out:
            levels = (np.arange(sample_count * is_possible.any()) + 0.5) * sample_weight  # Systematic sampling.
            prefixes = Prefixes.sample(state, np.searchsorted(probabilities.cumsum(), levels), arrival_days, rng)
            events = prefixes.sample_events(rng, WEEK_DAYS * weeks)
            old = counter.count_simulated(events[~events["is_new"]], weeks) * sample_weight
            new = counter.count_simulated(events[events["is_new"]], weeks) * new_weight
        old, new = old.copy(), new.copy()
        old.loc[TOTAL_CLOSED, :] = probabilities[is_possible] @ closing[~closures.is_new]
        new.loc[TOTAL_CLOSED, :] = closing[closures.is_new].sum(0) * new_weight
    if arrivals is None:
        return to_open_case_rows(old)
    lags = np.arange(weeks) - np.arange(weeks)[:, None]
    totals = old.add(new @ np.triu(arrivals[lags]), fill_value=0)
    totals.loc[ARRIVALS, :] = arrivals
    return pd.concat([to_open_case_rows(old), totals])


def extrapolate_counts(counter: Counter, history: pd.DataFrame, arrivals: np.ndarray) -> pd.DataFrame:
    """Continue each series of `history` from its smoothed level, towards the level that `arrivals` imply."""
    history = history.drop([BACKLOG])
    levels = pd.Series(smooth_counts(remove_holidays(counter.state, history.to_numpy())), history.index)
    persistence = _PERSISTENCE ** np.arange(1, len(arrivals) + 1)
    growth = (arrivals + 1) / (levels[ARRIVALS] + 1)
    table = pd.DataFrame(np.outer(levels, persistence + (1 - persistence) * growth), history.index)
    table.loc[ARRIVALS, :] = arrivals
    table.loc[TOTAL_CLOSED, :] = persistence * levels[TOTAL_CLOSED] + (1 - persistence) * arrivals
    return table
