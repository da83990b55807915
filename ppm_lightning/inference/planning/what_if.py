"""The forecast under a scenario, beside that of the unchanged process."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from ppm_lightning.inference.planning.arrivals import to_week_numbers
from ppm_lightning.inference.planning.counts import ARRIVALS, SERIES_KEY, Counter, to_open_case_rows
from ppm_lightning.inference.planning.forecast import Forecast, add_backlog, to_rows
from ppm_lightning.inference.planning.scenario import Scenario
from ppm_lightning.inference.planning.simulation import Simulation
from ppm_lightning.inference.sla_deadlines import summarize_clocks
from ppm_lightning.logs import EventLog
from ppm_lightning.sla import Sla

CYCLE_TIME, LATE_FRACTION, LOAD = "cycle_time_days", "late_fraction", "load"
CAPACITY, CAPACITY_LOWER_BOUND = "capacity", "capacity_lower_bound"
_EVENT_BUDGET = 80_000
_DEFAULT_LIMIT_QUANTILE = 0.8


@dataclass(frozen=True)
class Outlook:
    """A forecast, with the measures that only a simulation gives.

    Attributes:
        measures: In the shape of a table of counts: the cycle time and late fraction of each week's new cases, and each
            resource's load and capacity. The load is the work that reaches a resource, divided by its capacity.
        cycle_time_days: The mean over all new cases, or NaN if there are none.
        late_fraction: Likewise.
    """

    forecast: Forecast
    measures: pd.DataFrame
    cycle_time_days: float
    late_fraction: float


@dataclass(frozen=True)
class Comparison:
    """The result of a scenario. A case is late if it misses `limit`, which is an SLA or a number of days."""

    scenario: Scenario
    limit: Sla | float
    changed: Outlook
    unchanged: Outlook

    def to_table(self) -> pd.DataFrame:
        """Return the rows of forecast.csv. The measures have no intervals."""
        changed, unchanged = self.changed, self.unchanged
        state, key = changed.forecast.counter.state, ["week_start", *SERIES_KEY]
        table = pd.concat([changed.forecast.to_table(), to_rows(state, expected=changed.measures.round(3))])
        before = to_rows(
            state, expected_unchanged=pd.concat([unchanged.forecast.expected, unchanged.measures]).round(3)
        )
        table = table.astype({"low": "Int64", "high": "Int64"}).merge(before, "left", key)
        return table.sort_values("week_start", kind="stable", ignore_index=True)


def compare_scenario(forecast: Forecast, scenario: Scenario, limit: Sla | float | None = None) -> Comparison:
    """Add to `forecast` the difference between simulations of the same cases with the scenario and without it.

    Without a `limit`, a case is late if it lasts longer than 80% of the unchanged process's new cases.
    """
    counter, weeks = forecast.counter, forecast.expected.shape[1]
    simulation = Simulation.sample(counter.state, weeks, scenario, seed=0, event_budget=_EVENT_BUDGET)
    scenario = simulation.scenario
    events, unchanged_events = simulation.run(scenario), simulation.run(Scenario())
    if limit is None:
        limit = float(f"{_summarize_new_cases(unchanged_events)['days'].quantile(_DEFAULT_LIMIT_QUANTILE):.2g}")

    difference = _count_events(counter, events, weeks).sub(
        _count_events(counter, unchanged_events, weeks), fill_value=0
    )
    before, difference = forecast.expected.align(difference / simulation.replication_count, fill_value=0)
    expected = (before + difference).clip(lower=0)
    expected.loc[ARRIVALS] = before.loc[ARRIVALS] * scenario.arrival_factor
    changed = replace(forecast, expected=add_backlog(counter.state, expected))
    return Comparison(
        scenario,
        limit,
        _build_outlook(changed, simulation, scenario, events, limit),
        _build_outlook(replace(forecast, expected=before), simulation, Scenario(), unchanged_events, limit),
    )


def _count_events(counter: Counter, events: pd.DataFrame, weeks: int) -> pd.DataFrame:
    old_cases = to_open_case_rows(counter.count_simulated(events[~events["is_new"]], weeks))
    return pd.concat([old_cases, counter.count_simulated(events, weeks)])


def _summarize_new_cases(events: pd.DataFrame) -> pd.DataFrame:
    days = events[events["is_new"]].groupby("sample")["day"]
    return pd.DataFrame({"days": days.last() - days.first(), "week": to_week_numbers(days.first().to_numpy()).clip(0)})


def _build_outlook(
    forecast: Forecast, simulation: Simulation, scenario: Scenario, events: pd.DataFrame, limit: Sla | float
) -> Outlook:
    state, weeks, cases = simulation.state, forecast.expected.columns, _summarize_new_cases(events)
    if isinstance(limit, Sla) and len(cases):
        log = EventLog(simulation.to_log(events[events["is_new"]].reset_index(drop=True)))
        cases["is_late"] = summarize_clocks(limit, log, state.preprocessor.encoder.timezone, True)[
            "breached"
        ].to_numpy()
    else:
        cases["is_late"] = cases["days"] > (np.inf if isinstance(limit, Sla) else limit)
    by_week = cases.groupby("week").mean().reindex(weeks)

    # An event reaches its resource with the case's previous event. Work that is already waiting is not counted.
    is_later = events["sample"].duplicated().to_numpy()
    entry_weeks = to_week_numbers(np.roll(events["day"], 1)).clip(0)
    entries = events["server"][is_later].groupby(entry_weeks[is_later]).value_counts().unstack(0, fill_value=0)
    per_week = simulation.get_capacities(scenario)
    capacity = pd.DataFrame(np.outer(per_week, state.clock.compute_exposures(0, len(weeks))), per_week.index)
    is_lower_bound = simulation.capacities["is_lower_bound"].to_numpy(bool) & ~per_week.index.isin(
        simulation.scenario.capacity
    )
    measures = {
        CYCLE_TIME: pd.DataFrame([by_week["days"]], [""]),
        LATE_FRACTION: pd.DataFrame([by_week["is_late"]], [""]),
        LOAD: entries.reindex(capacity.index, columns=weeks, fill_value=0) / simulation.replication_count / capacity,
        CAPACITY: capacity[~is_lower_bound],
        CAPACITY_LOWER_BOUND: capacity[is_lower_bound],
    }
    return Outlook(forecast, pd.concat(measures, names=SERIES_KEY), cases["days"].mean(), cases["is_late"].mean())
