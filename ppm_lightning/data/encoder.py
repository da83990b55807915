"""`Encoder`: from events to codes and numbers. It is fitted on training cases, and no feature looks ahead."""

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
import torch
from pandas.api.extensions import ExtensionArray
from torch import Tensor

from ppm_lightning.data.timeline import PREFIX, Timeline
from ppm_lightning.errors import UserError
from ppm_lightning.logs.numbers import as_numbers, is_numeric_column
from ppm_lightning.logs.text import as_list
from ppm_lightning.week_clock import to_local_days

MAX_ACTIVITIES = 10_000
_KNOT_COUNT = 17
_TIME_FEATURE_COUNT = 3
"""The numeric features start with the elapsed time, the gap and the hour."""
# An attribute's value must occur in this many cases, or the model could memorise cases by it.
_MIN_CASES_PER_VALUE = 10
# An attribute's quantiles exclude its extremes and are rounded, so that a checkpoint contains no case's value.
_TRIMMED_TAIL, _KNOT_STEP = 0.01, 1 / 32


@dataclass
class EventAnchors:
    """The events from which some predictions count.

    Attributes:
        elapsed: The case's age in days.
        week_time: The days since Monday 00:00, local time.
        code: The activity's code, which is 0 if it is unseen.
    """

    elapsed: np.ndarray
    week_time: np.ndarray
    code: np.ndarray

    def get_origins(self, wait_days: np.ndarray | float = 0) -> Tensor:
        """Return the `origins` of `Loss.to_distribution`, `wait_days` after each event."""
        return torch.from_numpy(np.stack([(self.week_time + wait_days) % 7, self.code], 1, dtype=np.float32))

    def get_wait_features(self, wait_days: np.ndarray) -> Tensor:
        """Return the days waited, the case's age and the time of the week, `wait_days` after each event."""
        columns = [wait_days, self.elapsed + wait_days, (self.week_time + wait_days) % 7]
        return torch.from_numpy(np.stack(columns, 1, dtype=np.float32))

    def advance(self, kept: np.ndarray, codes: np.ndarray, gaps: np.ndarray) -> "EventAnchors":
        """Return the anchors of the events with these `codes`, `gaps` days after those at the indexes `kept`."""
        return EventAnchors(self.elapsed[kept] + gaps, (self.week_time[kept] + gaps) % 7, codes)


@dataclass
class Encoder:
    """Vocabularies and scalers. In every vocabulary, code 0 is "unknown".

    Attributes:
        vocabularies: The values of each categorical column, in the order of their codes.
        numeric: The attribute columns that contain numbers.
        timezone: The time zone of the weekday and hour features.
        mean: The mean of each numeric feature.
        deviation: The standard deviation of each numeric feature.
        knots: The quantiles of each numeric feature, after scaling.
    """

    vocabularies: dict[str, list[str]]
    numeric: list[str]
    timezone: str
    mean: Tensor
    deviation: Tensor
    knots: Tensor

    @classmethod
    def fit(cls, timeline: Timeline) -> "Encoder":
        timezone = str(timeline.timestamp.tz)
        numeric = [name for name, cells in timeline.attributes.items() if is_numeric_column(*_factorize(cells))]
        categorical = ["activity", "resource", *(name for name in timeline.attributes if name not in numeric)]
        numbers = _compute_numbers(timeline, to_local_days(timeline.timestamp, timezone), numeric)
        mean, deviation = np.nanmean(numbers, 0), np.nanstd(numbers, 0)
        deviation[deviation < 1e-9] = 1
        scalers = map(torch.from_numpy, (mean, deviation, _fit_knots(numbers, mean, deviation)))
        return cls({name: [] for name in categorical}, numeric, timezone, *scalers).extend(timeline)

    def extend(self, timeline: Timeline) -> "Encoder":
        """Return a copy with the timeline's new values appended to each vocabulary, so that existing codes stay."""
        vocabularies = {
            name: vocabulary + sorted(set(_find_frequent_values(timeline, name)).difference(vocabulary))
            for name, vocabulary in self.vocabularies.items()
        }
        if len(vocabularies["activity"]) > MAX_ACTIVITIES:
            raise UserError(
                f"The log has {len(vocabularies['activity']):,} different activities, past the limit of "
                f"{MAX_ACTIVITIES:,}. Check `data.activity_column`."
            )
        return replace(self, vocabularies=vocabularies)

    @property
    def code_names(self) -> list[str]:
        """The column names of `encode`'s codes."""
        return [*self.vocabularies, "weekday", *(f"{name} is missing" for name in self.numeric)]

    @property
    def number_names(self) -> list[str]:
        """The column names of `encode`'s numbers."""
        return ["elapsed", "gap", "hour", *self.numeric]

    @property
    def activities(self) -> list[str]:
        return self.vocabularies["activity"]

    @property
    def attributes(self) -> list[str]:
        return [name.removeprefix(PREFIX) for name in [*self.vocabularies, *self.numeric] if name.startswith(PREFIX)]

    @property
    def sizes(self) -> list[int]:
        """The cardinality of each column of `encode`'s codes."""
        return [len(values) + 1 for values in self.vocabularies.values()] + [8] + [2] * len(self.numeric)

    @cached_property
    def signature(self) -> str:
        """A hash that is equal for two encoders that return the same codes and numbers."""
        scalers = self.mean.tolist(), self.deviation.tolist()
        return hashlib.sha256(repr((self.vocabularies, self.numeric, self.timezone, scalers)).encode()).hexdigest()

    def has_values(self, name: str, values: list[str]) -> bool:
        return all(value in self._code_maps[name] for value in values)

    def get_anchors(self, timeline: Timeline, rows: np.ndarray) -> EventAnchors:
        local_days = to_local_days(timeline.timestamp[rows], self.timezone)
        return EventAnchors(timeline.elapsed[rows], local_days % 7, timeline.code[rows].clip(0))

    def compute_raw_features(self, timeline: Timeline) -> tuple[np.ndarray, np.ndarray]:
        """Return each event's weekday from 1, and its unscaled `number_names` with NaN for a missing value."""
        local_days = to_local_days(timeline.timestamp, self.timezone)
        return local_days // 1 % 7 + 1, _compute_numbers(timeline, local_days, self.numeric)

    def encode(self, timeline: Timeline) -> tuple[Tensor, Tensor]:
        """Return the categorical codes and the scaled numbers of each event."""
        weekdays, numbers = self.compute_raw_features(timeline)
        codes = [*(self._encode_column(name, timeline.get_feature(name)) for name in self.vocabularies), weekdays]
        codes.extend(np.isnan(numbers[:, _TIME_FEATURE_COUNT:]).T)
        scaled = ((torch.from_numpy(numbers) - self.mean) / self.deviation).nan_to_num_(0)
        return torch.from_numpy(np.stack(codes, 1, dtype=np.int32, casting="unsafe")), scaled.float()

    def encode_activities(self, activities: ExtensionArray) -> np.ndarray:
        """As in `encode`, but each unseen activity gets a distinct negative code."""
        codes = self._encode_column("activity", activities).astype(np.int32)
        if (is_unseen := codes == 0).any():
            codes[is_unseen] = -1 - pd.factorize(activities[is_unseen])[0]
        return codes

    def encode_next_event(
        self, codes: Tensor, numbers: Tensor, activity: Tensor, gaps: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Encode an `activity` by an unknown resource, `gaps` days after each encoded event, with its attributes."""
        codes, numbers, weekday = codes.clone(), numbers.clone(), len(self.vocabularies)
        mean, deviation = (scaler[:_TIME_FEATURE_COUNT].to(numbers) for scaler in (self.mean, self.deviation))
        elapsed, _, hour = (numbers[:, :_TIME_FEATURE_COUNT] * deviation + mean).T
        hour = hour.clamp(min=0) + 24 * gaps
        times = torch.stack([(elapsed.expm1() + gaps).log1p(), gaps.log1p(), hour % 24], 1)
        numbers[:, :_TIME_FEATURE_COUNT] = (times - mean) / deviation
        codes[:, 0], codes[:, 1], codes[:, weekday] = activity, 0, (codes[:, weekday] - 1 + hour // 24) % 7 + 1
        return codes, numbers

    @cached_property
    def _code_maps(self) -> dict[str, dict[str, int]]:
        return {name: {value: n for n, value in enumerate(values, 1)} for name, values in self.vocabularies.items()}

    def _encode_column(self, name: str, cells: ExtensionArray) -> np.ndarray:
        indexes, values = _factorize(cells)
        return np.array([self._code_maps[name].get(value, 0) for value in values], int)[indexes]


def _find_frequent_values(timeline: Timeline, name: str) -> list[str]:
    if not name.startswith(PREFIX):
        return timeline.get_feature(name).unique().tolist()
    case_counts = pd.Series(timeline.repeat(timeline.starts)).groupby(timeline.attributes[name]).nunique()
    return case_counts.index[case_counts >= _MIN_CASES_PER_VALUE].tolist()


def _fit_knots(numbers: np.ndarray, mean: np.ndarray, deviation: np.ndarray) -> np.ndarray:
    levels = np.linspace(0, 1, _KNOT_COUNT)
    trimmed_levels = levels.clip(_TRIMMED_TAIL, 1 - _TRIMMED_TAIL)
    quantiles = [
        np.nanquantile(column, levels if index < _TIME_FEATURE_COUNT else trimmed_levels)
        for index, column in enumerate(numbers.T)
    ]
    centered = np.stack(quantiles) - mean[:, None]
    knots = centered / deviation[:, None]
    knots[_TIME_FEATURE_COUNT:] = (knots[_TIME_FEATURE_COUNT:] / _KNOT_STEP).round() * _KNOT_STEP
    return knots


def _factorize(cells: ExtensionArray) -> tuple[np.ndarray, list[str]]:
    if isinstance(cells, pd.Categorical):
        return cells.codes, cells.categories.tolist()
    indexes, values = cells.factorize()
    return indexes, as_list(values)


def _compute_numbers(timeline: Timeline, local_days: np.ndarray, numeric: list[str]) -> np.ndarray:
    # arcsinh compresses like a logarithm, and is defined for any sign.
    factorized = (_factorize(timeline.attributes[name]) for name in numeric)
    attributes = [np.arcsinh(as_numbers(texts))[indexes] for indexes, texts in factorized]
    return np.stack(
        [np.log1p(timeline.elapsed), np.log1p(timeline.gap), (local_days % 1 * 24).round(5), *attributes], 1
    )
