"""The weekly forecast: the model's projection and an extrapolation, combined by their past errors."""

import warnings
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from ppm_lightning.errors import UserError
from ppm_lightning.inference.planning import intervals
from ppm_lightning.inference.planning.arrivals import forecast_arrivals
from ppm_lightning.inference.planning.counts import (
    ARRIVALS,
    BACKLOG,
    CLOSED,
    EVENTS,
    TOTAL_CLOSED,
    TOTAL_EVENTS,
    Counter,
    select_quantity,
)
from ppm_lightning.inference.planning.projection import extrapolate_counts, project_counts
from ppm_lightning.inference.planning.state import INCOMPLETE_LOG, WEEK_DAYS, ProcessState, check_weeks
from ppm_lightning.tasks import DecodeOptions, RemainingTime

_SAMPLE_COUNT, _REPLAY_SAMPLE_COUNT = 1500, 250
_REPLAY_WEEKS = (2, 5)
"""The forecast is replayed from this many weeks ago."""
_EXTRAPOLATION_WEIGHTS = np.array([0.25, 0.4, 0.5])
"""By week, if the two forecasts had equal past errors. The last one applies to all later weeks."""
_TOTAL_QUANTITIES = {CLOSED[0]: TOTAL_CLOSED[0], EVENTS: TOTAL_EVENTS}
_QUANTITY_ORDER = [CLOSED[0], EVENTS, ARRIVALS[0], TOTAL_CLOSED[0], BACKLOG[0], TOTAL_EVENTS]


@dataclass(frozen=True)
class Forecast:
    """Expected weekly counts with their uncertainty. `history` and `expected` are tables of counts.

    Attributes:
        history: The totals of the past weeks. It has no rows if the log does not show the whole process.
        dispersions: By quantity, for `compute_count_intervals`.
    """

    counter: Counter
    history: pd.DataFrame
    expected: pd.DataFrame
    dispersions: dict[str, float]
    interval: float

    def to_table(self) -> pd.DataFrame:
        """Return the rows of forecast.csv."""
        expected = sort_series(self.expected.clip(lower=0).round(3))
        quantities, counts = expected.index.get_level_values("quantity"), expected.to_numpy()
        dispersions = np.array([self.dispersions.get(name, intervals.DEFAULT_DISPERSION) for name in quantities])
        bounds = intervals.compute_count_intervals(counts, dispersions, self.interval)
        closed_row = expected.index.get_loc(CLOSED)
        bounds[:, closed_row] = bounds[:, closed_row].clip(max=np.count_nonzero(self.counter.state.open_probability))
        if BACKLOG in expected.index:
            backlog = counts[row := expected.index.get_loc(BACKLOG)]
            margins = intervals.compute_backlog_margins(self.history.loc[BACKLOG].to_numpy(), backlog, self.interval)
            bounds[:, row] = np.floor(backlog - margins).clip(0), np.ceil(backlog + margins)
        low, high = (pd.DataFrame(bound.astype(int), expected.index) for bound in bounds)
        return to_rows(self.counter.state, expected=expected, low=low, high=high)


def compute_forecast(state: ProcessState, weeks: int, interval: float, group_by: str | None = None) -> Forecast:
    check_weeks(weeks)
    DecodeOptions(interval=interval)  # Validates `interval`.
    if not state.estimator.get_task(RemainingTime.name):
        raise UserError("A forecast needs a model that was trained on remaining_time.")
    counter = Counter.from_option(state, group_by)
    if not state.is_complete:
        warnings.warn(f"{INCOMPLETE_LOG} This forecast counts only the open cases.", stacklevel=4)
        expected = _delay_by_holidays(state, project_counts(counter, None, weeks, _SAMPLE_COUNT))
        return Forecast(counter, expected.iloc[:0], expected, {}, interval)

    history, projection, extrapolation = _forecast_separately(counter, weeks, _SAMPLE_COUNT)
    replays = _replay_forecasts(counter)
    open_cases = select_quantity(projection, *_TOTAL_QUANTITIES)
    totals = _combine(projection.drop(open_cases.index), extrapolation, replays)
    totals = np.fmax(totals, open_cases.rename(_TOTAL_QUANTITIES, level="quantity").reindex(totals.index))
    expected = add_backlog(state, _delay_by_holidays(state, pd.concat([open_cases, totals])))
    return Forecast(counter, history, expected, _fit_dispersions(history, replays), interval)


def add_backlog(state: ProcessState, counts: pd.DataFrame) -> pd.DataFrame:
    """Return `counts` with the backlog that its arrivals and closures give. No more cases close than are open."""
    counts, entered = counts.copy(), state.open_probability.sum() + counts.loc[ARRIVALS].cumsum()
    closed = np.minimum(counts.loc[TOTAL_CLOSED].cumsum(), entered)
    counts.loc[TOTAL_CLOSED, :] = np.diff(closed, prepend=0)
    counts.loc[BACKLOG, :] = entered - closed
    return counts


def sort_series(counts: pd.DataFrame) -> pd.DataFrame:
    """Sort by quantity and by descending total, and omit the groups that are 0 in every week."""
    keys = counts.index.to_frame(index=False).assign(total=-counts.sum(axis=1).to_numpy())
    keys["rank"] = pd.Index(_QUANTITY_ORDER).get_indexer(keys["quantity"]) % (len(_QUANTITY_ORDER) + 1)
    is_kept = (keys["total"] < 0) | counts.index.isin([CLOSED, ARRIVALS, TOTAL_CLOSED, BACKLOG])
    return counts.iloc[keys[is_kept].sort_values(["rank", "quantity", "total", "group"]).index]


def to_rows(state: ProcessState, **tables: pd.DataFrame) -> pd.DataFrame:
    """Return a row per week and series, with a column for each of `tables`, which have the same index."""
    first_table = next(iter(tables.values()))
    weeks, series = np.divmod(np.arange(first_table.size), len(first_table))
    rows = first_table.index[series].to_frame(index=False)
    rows.insert(0, "week_start", state.to_timestamps(WEEK_DAYS * weeks))
    return rows.assign(**{name: table.to_numpy().T.ravel() for name, table in tables.items()})


def _forecast_separately(counter: Counter, weeks: int, sample_count: int) -> tuple[pd.DataFrame, ...]:
    """Return the history, the projection and the extrapolation."""
    history = counter.count_observed(range(-counter.state.history_weeks, 0))
    arrivals = forecast_arrivals(counter.state, weeks)
    projection = project_counts(counter, arrivals, weeks, sample_count)
    return history, projection, extrapolate_counts(counter, history, arrivals)


def _replay_forecasts(counter: Counter) -> pd.DataFrame:
    """Return the `projection`, `extrapolation` and `actual` count by quantity and week, for some past times."""
    state, parts = counter.state, [pd.DataFrame(columns=["quantity", "week", "projection", "extrapolation", "actual"])]
    for age in (age for age in _REPLAY_WEEKS if age < state.history_weeks):
        weeks = min(age, intervals.ERROR_WEEKS)
        past_state = state.rewind(age)
        _, *forecasts = _forecast_separately(replace(counter, state=past_state), weeks, _REPLAY_SAMPLE_COUNT)
        tables = [
            *(_delay_by_holidays(past_state, each) for each in forecasts),
            counter.count_observed_since(-age, weeks),
        ]
        columns = [table.rename_axis(columns="week").stack() for table in tables]
        parts.append(pd.concat(columns, axis=1, keys=parts[0].columns[2:]).fillna(0).reset_index())
    return pd.concat(parts[1:] or parts)


def _combine(projection: pd.DataFrame, extrapolation: pd.DataFrame, replays: pd.DataFrame) -> pd.DataFrame:
    """Average the forecasts. The extrapolation's odds are multiplied by the squared ratio of their past errors."""
    if TOTAL_EVENTS not in projection.index:  # The model cannot roll out events.
        projection = projection.combine_first(extrapolation)
    projection, extrapolation = projection.align(extrapolation, fill_value=0)
    prior = _EXTRAPOLATION_WEIGHTS[np.arange(projection.shape[1]).clip(max=len(_EXTRAPOLATION_WEIGHTS) - 1)]
    weights = []
    for quantity in (TOTAL_CLOSED[0], TOTAL_EVENTS):  # All events have the same weights, so that their sums agree.
        rows = replays[replays["quantity"] == quantity]
        errors = [1 + (rows[name] - rows["actual"]).abs().sum() for name in ("projection", "extrapolation")]
        odds = prior / (1 - prior) * (errors[0] / errors[1]) ** 2
        weights.append(odds / (1 + odds))
    return projection + (extrapolation - projection) * np.where(
        projection.index.isin([TOTAL_CLOSED])[:, None], *weights
    )


def _fit_dispersions(history: pd.DataFrame, replays: pd.DataFrame) -> dict[str, float]:
    """Average two estimates: that from the few replays, and that from extrapolating the totals from every week."""
    rolling = {
        quantity: intervals.fit_dispersion(intervals.list_rolling_errors(counts))
        for quantity, counts in history.drop([BACKLOG]).groupby("quantity")
    }
    dispersions = {}
    for quantity in [*rolling, *_TOTAL_QUANTITIES]:
        errors = replays[replays["quantity"] == quantity]
        forecasts = errors[["projection", "extrapolation"] if quantity in rolling else ["projection"]]
        replayed = intervals.fit_dispersion(errors.assign(expected=forecasts.mean(axis=1)))
        if values := list(filter(None, [replayed, rolling.get(_TOTAL_QUANTITIES.get(quantity, quantity))])):
            dispersions[quantity] = float(np.mean(values))
    return dispersions


def _delay_by_holidays(state: ProcessState, counts: pd.DataFrame) -> pd.DataFrame:
    """Convert counts by working week to counts by calendar week."""
    if not state.calendar:
        return counts
    weeks = counts.shape[1]
    working_weeks = state.clock.compute_exposures(0, weeks).cumsum()
    # overlaps[i, j] is the fraction of working week i that has passed by the end of calendar week j.
    overlaps = (working_weeks - np.arange(weeks)[:, None]).clip(0, 1)
    return counts @ np.diff(overlaps, prepend=0)
