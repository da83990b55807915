"""Assigning resources to simulated events, by copying them from similar recent events."""

import numpy as np
import pandas as pd

from ppm_lightning.data.case_status import CONTINUES_COLUMN
from ppm_lightning.inference.planning.state import ProcessState
from ppm_lightning.logs.attributes import get_latest_values
from ppm_lightning.logs.cells import is_varying

HALF_LIFE_DAYS = 21
"""The age at which an event counts half as evidence of who performs its activity."""
_PRIOR_COUNT = 2
"""A group of n similar events is used with probability n / (n + this), and else all events of the activity."""
_MAX_SCORED_EVENTS = 50_000
_MAX_EMPTY_FRACTION = 0.25


def list_case_attributes(state: ProcessState) -> list[str]:
    """Return the attributes that have one value per case."""
    events = state.log.events
    names = [name for name in state.log.attributes if name != CONTINUES_COLUMN]
    return [name for name in names if not is_varying(events[name], events["case_id"])]


def assign_resources(state: ProcessState, events: pd.DataFrame, rng: np.random.Generator) -> pd.Series:
    """Return the resource of each of `events`, which come from `Prefixes.sample_events`.

    Events are similar if they share the activity and one predictor: the previous event's resource, or else the case
    attribute, such as a team, that predicts resources best.
    """
    timeline, rows = state.timeline, state.recent_rows
    resource_codes, resources = timeline.resource.factorize()
    activity_codes, activities = timeline.activity.factorize()
    case_values = _choose_predictor(state, activity_codes, resource_codes)
    predictors = np.roll(resource_codes, 1) if case_values is None else timeline.repeat(case_values)
    group_count = predictors.max() + 1
    weights = state.compute_recency_weights(rows, HALF_LIFE_DAYS)
    by_activity = _GroupSampler(rows, activity_codes[rows], weights)
    is_later = timeline.position[rows] > 1
    by_group = _GroupSampler(
        rows[is_later], (activity_codes * group_count + predictors)[rows[is_later]], weights[is_later]
    )

    cases, is_arrival = events["case"].to_numpy(), events["is_arrival"].to_numpy()
    event_activities = pd.Index(activities).get_indexer(events["activity"])
    # The fallbacks: the template's resource for an arrival, and any recent one for an activity that is not recent.
    sources = np.where(is_arrival, timeline.starts[cases], rng.choice(rows, len(events), p=weights))
    sources = np.where(is_arrival, sources, by_activity.sample(event_activities, sources, 0, rng))
    for step, step_indexes in events.groupby(events.groupby("sample").cumcount()).indices.items():
        indexes = step_indexes[~is_arrival[step_indexes]]
        if case_values is not None:
            values = case_values[cases[indexes]]
        else:
            values = resource_codes[sources[indexes - 1] if step else timeline.last_rows[cases[indexes]]]
        keys = event_activities[indexes] * group_count + values
        sources[indexes] = by_group.sample(keys, sources[indexes], _PRIOR_COUNT, rng)
    return pd.Series(resources[resource_codes[sources]], events.index)


class _GroupSampler:
    """Samples, by weight, one of the rows that have a given key."""

    def __init__(self, rows: np.ndarray, keys: np.ndarray, weights: np.ndarray) -> None:
        order = np.argsort(keys, kind="stable")
        self._rows, self._keys, self._totals = rows[order], keys[order], np.append(0, weights[order].cumsum())

    def sample(self, keys: np.ndarray, defaults: np.ndarray, prior_count: int, rng: np.random.Generator) -> np.ndarray:
        """Return a row for each key with probability n / (n + `prior_count`) for n such rows, and else its default."""
        starts, ends = np.searchsorted(self._keys, keys), np.searchsorted(self._keys, keys, side="right")
        is_sampled = rng.random(len(keys)) * (ends - starts + prior_count) < ends - starts
        starts, ends, rows = starts[is_sampled], ends[is_sampled], defaults.copy()
        indexes = np.searchsorted(self._totals, rng.uniform(self._totals[starts], self._totals[ends]), side="right") - 1
        rows[is_sampled] = self._rows[indexes.clip(starts, ends - 1)]
        return rows


def _choose_predictor(state: ProcessState, activities: np.ndarray, resources: np.ndarray) -> np.ndarray | None:
    """Return the best attribute's code for each case, or None if the previous resource has a higher likelihood."""
    timeline = state.timeline
    rows = state.recent_rows[timeline.position[state.recent_rows] > 1][-_MAX_SCORED_EVENTS:]
    table = pd.DataFrame({"activity": activities[rows], "resource": resources[rows]})
    best_values, best_score = None, _score_predictor(table.assign(value=resources[rows - 1]))
    for name in list_case_attributes(state):
        codes, _ = get_latest_values(state.log.events[name], timeline.repeat(timeline.starts))
        case_values = codes[timeline.last_rows] + 1  # 0 is an empty value.
        # An attribute such as resolved_by is filled in afterwards, so open cases lack it.
        if state.open_probability @ (case_values == 0) > _MAX_EMPTY_FRACTION * state.open_probability.sum():
            continue
        if (score := _score_predictor(table.assign(value=case_values[timeline.find_cases(rows)]))) > best_score:
            best_values, best_score = case_values, score
    return best_values


def _score_predictor(table: pd.DataFrame) -> float:
    """Return the leave-one-out log-likelihood of `resource`, given `activity` and `value`."""

    def count_rows(*columns: str) -> pd.Series:
        return table.groupby(list(columns))["resource"].transform("size")

    prior = count_rows("activity", "resource") / count_rows("activity")
    matches, total = count_rows("activity", "value", "resource") - 1, count_rows("activity", "value") - 1
    return float(np.log((matches + _PRIOR_COUNT * prior) / (total + _PRIOR_COUNT)).sum())
