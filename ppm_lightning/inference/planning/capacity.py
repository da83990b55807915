"""Estimating from a log how many events each resource can complete.

An event is a work item of its resource from the case's previous event until its own timestamp. A resource with c
parallel servers and n items completes them at a rate proportional to min(n, c). Without a limit, it is proportional
to n.
"""

from dataclasses import asdict, dataclass

import numpy as np
import pandas as pd
from pandas.api.extensions import ExtensionArray

from ppm_lightning.inference.planning.arrivals import to_week_numbers
from ppm_lightning.inference.planning.state import WEEK_DAYS, ProcessState

_MIN_ITEM_COUNT = 30
_MAX_CANDIDATE_COUNT = 200
# A limit is observed if it has this log-likelihood ratio, and if waits have this rank correlation and z-score with n.
_MIN_LOG_LIKELIHOOD_RATIO, _MIN_CORRELATION, _MIN_Z_SCORE = 3, 0.15, 3
_TYPICAL_WAIT_QUANTILE = 0.9
_MAX_PEAK_RATIO = 1.5
"""The busiest day can be a batch, so a lower bound is at most this multiple of the busiest week."""


@dataclass
class Capacity:
    """What the log shows of one resource.

    Attributes:
        per_week: The events that it can complete in a week without holidays.
        is_lower_bound: True if it was never at its limit. `per_week` is then the rate of its busiest day.
        burst_days: The working days' worth of capacity that it can use at once.
        queue_fraction: The fraction of its items' waits that they spent queueing.
        typical_wait: The 90th percentile of those waits, in working days.
    """

    per_week: float
    is_lower_bound: bool
    burst_days: float
    queue_fraction: float = 0
    typical_wait: float = 0


def get_server_names(resources: ExtensionArray, activities: ExtensionArray) -> pd.Series:
    """Return each event's resource. An event without one is served by a resource that is named after its activity."""
    return pd.Series(resources).where(resources != "", pd.Series(activities))


def estimate_capacities(state: ProcessState) -> pd.DataFrame:
    """Return the fields of `Capacity` for each recent resource, indexed by its name. Arrivals use no capacity."""
    timeline, clock = state.timeline, state.clock
    rows = state.recent_rows[timeline.position[state.recent_rows] > 1]
    days = state.event_days[rows]
    items = pd.DataFrame(
        {
            "start": clock.to_working_days(state.event_days[rows - 1]),
            "end": clock.to_working_days(days),
            "date": np.floor(days + clock.origin + 1e-9),
            "week": to_week_numbers(days),
        }
    )
    first_time = clock.to_working_days(state.event_days[state.recent_rows]).min(initial=0)
    groups = items.groupby(get_server_names(timeline.resource[rows], timeline.activity[rows]))
    capacities = {
        name: asdict(_fit_limit(group, first_time) or _compute_lower_bound(group, clock.longest_day))
        for name, group in groups
    }
    return pd.DataFrame.from_dict(capacities, "index", columns=list(Capacity.__annotations__))


def _compute_lower_bound(items: pd.DataFrame, day_length: float) -> Capacity:
    peak_day, peak_week = (items[period].value_counts().max() for period in ("date", "week"))
    per_week = np.clip(peak_day / day_length * WEEK_DAYS, peak_week, _MAX_PEAK_RATIO * peak_week)
    return Capacity(per_week, is_lower_bound=True, burst_days=peak_day / per_week * WEEK_DAYS)


def _fit_limit(items: pd.DataFrame, first_time: float) -> Capacity | None:
    """Fit the number of servers by maximum likelihood. Return None if the log does not show a limit."""
    starts, ends = items["start"].to_numpy(), items["end"].to_numpy()
    typical_wait = float(np.quantile(ends - starts, _TYPICAL_WAIT_QUANTILE))
    # Items that are still pending have no resource yet, so the latest starts are biased towards short waits.
    if not _has_load_dependent_waits(starts, ends, (starts > first_time) & (starts < -typical_wait)):
        return None
    times, steps = np.append(starts.clip(min=first_time), ends), np.repeat([1, -1], len(items))
    order = np.argsort(times, kind="stable")
    loads = steps[order].cumsum()
    durations = np.bincount(loads[:-1], np.diff(times[order]))[1:]  # By load, from 1.
    completions = np.bincount(loads[steps[order] < 0], minlength=len(durations))

    server_counts = np.unique(np.geomspace(1, len(durations), _MAX_CANDIDATE_COUNT).round())
    busy_servers = np.minimum(np.arange(1, len(durations) + 1), server_counts[:, None])
    service_days = busy_servers @ durations
    log_likelihoods = np.log(busy_servers) @ completions - len(items) * np.log(service_days)
    best = log_likelihoods.argmax()
    if log_likelihoods[best] - log_likelihoods[-1] < _MIN_LOG_LIKELIHOOD_RATIO:
        return None
    per_week = server_counts[best] * len(items) / service_days[best] * WEEK_DAYS
    return Capacity(per_week, False, 0, 1 - service_days[best] / service_days[-1], typical_wait)


def _has_load_dependent_waits(starts: np.ndarray, ends: np.ndarray, is_included: np.ndarray) -> bool:
    """Return whether an item waits longer when it finds more items ahead of it, as in a queue and unlike a timer."""
    loads = np.searchsorted(np.sort(starts), starts) - np.searchsorted(np.sort(ends), starts)
    sample = pd.DataFrame({"load": loads, "wait": (ends - starts).round(6)})[is_included]
    if len(sample) < _MIN_ITEM_COUNT:
        return False
    return sample.corr("spearman").iloc[0, 1] > max(_MIN_CORRELATION, _MIN_Z_SCORE / np.sqrt(len(sample)))
