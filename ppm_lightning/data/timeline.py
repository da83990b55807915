"""`Timeline`: the events of some cases as typed arrays. Features and targets are both read from it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from pandas.api.extensions import ExtensionArray
from pandas.arrays import DatetimeArray

from ppm_lightning.data.history import EventKeys, History
from ppm_lightning.logs.attributes import find_attribute, get_latest_values
from ppm_lightning.logs.event_log import CORE_COLUMNS, CaseRows, add_days, compute_days_since, compute_days_until

PREFIX = "attribute:"
"""Distinguishes an attribute named `duration` from the timeline's column of that name."""
UNKNOWN = "\0unknown"
"""A categorical value that no log contains. It is encoded as "unknown", which training learns by masking values."""
_DERIVED_COLUMNS = ("position", "is_last", "elapsed", "gap", "duration", "until_now", "wait")


@dataclass(frozen=True, eq=False)
class Timeline:
    """Events, case by case and in time order. Durations are in days. Derived columns are computed on first use.

    Attributes:
        offsets: The row at which each case starts, followed by the number of rows.
        now: The time of the export.
        attributes: For each `attribute:NAME`, its latest value in the case so far, as text.
        code: The activity's code from 1. Each unseen activity has a distinct negative code.
        has_real_times: False in a case with an outlier timestamp.
        in_window: Whether the event is trained on or scored. Other events are only part of later prefixes.
        open_probability: The probability that the event's case will have another event after `now`.
        is_finished: Whether that probability is below 0.5.
        outcome: The outcome's class index where it is a target, and NaN elsewhere. None if no outcome is declared.
        decided_outcome: The class index where the prefix has already decided it, and NaN elsewhere.
        scores_end: Whether a finished case's last event is scored.
        history: The events of all cases, from which inter-case features are computed. None disables them.
    """

    offsets: np.ndarray
    now: pd.Timestamp
    case_id: ExtensionArray
    activity: ExtensionArray
    timestamp: DatetimeArray
    resource: ExtensionArray
    attributes: dict[str, ExtensionArray]
    code: np.ndarray
    has_real_times: np.ndarray
    in_window: np.ndarray
    open_probability: np.ndarray
    is_finished: np.ndarray
    outcome: np.ndarray | None = None
    decided_outcome: np.ndarray | None = None
    scores_end: bool = False
    history: History | None = None

    @classmethod
    def from_events(
        cls, events: pd.DataFrame, now: pd.Timestamp, attributes: Iterable[str] = (), outlier_cases: Sequence[str] = ()
    ) -> Self:
        """Build a timeline in which every case is open and no activity has a code yet."""
        core, count = {name: events[name] for name in CORE_COLUMNS}, len(events)
        rows, other_columns = CaseRows.from_events(core), events.columns.tolist()[len(CORE_COLUMNS) :]
        return cls(
            offsets=np.append(0, np.flatnonzero(rows.is_last) + 1),
            now=now,
            **{name: column.array for name, column in core.items()},
            attributes={
                PREFIX + name: _fill_forward(events, find_attribute(other_columns, name), rows) for name in attributes
            },
            code=np.zeros(count, np.int32),
            has_real_times=~core["case_id"].array.isin(outlier_cases) if outlier_cases else np.ones(count, bool),
            in_window=np.ones(count, bool),
            open_probability=np.ones(count, np.float32),
            is_finished=np.zeros(count, bool),
        )

    def __len__(self) -> int:
        return len(self.code)

    @property
    def case_count(self) -> int:
        return len(self.offsets) - 1

    @property
    def starts(self) -> np.ndarray:
        """The row of each case's first event."""
        return self.offsets[:-1]

    @property
    def last_rows(self) -> np.ndarray:
        """The row of each case's last event."""
        return self.offsets[1:] - 1

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    @cached_property
    def position(self) -> np.ndarray:
        return (np.arange(1, len(self) + 1) - self.repeat(self.starts)).astype(np.int32)

    @cached_property
    def is_last(self) -> np.ndarray:
        return self.position == self.repeat(self.lengths)

    @cached_property
    def elapsed(self) -> np.ndarray:
        return compute_days_until(self.timestamp[self.repeat(self.starts)], self.timestamp)

    @cached_property
    def gap(self) -> np.ndarray:
        return compute_days_until(self.timestamp[np.arange(len(self)) - (self.position > 1)], self.timestamp)

    @cached_property
    def duration(self) -> np.ndarray:
        return self.repeat(self.elapsed[self.last_rows])

    @cached_property
    def until_now(self) -> np.ndarray:
        return compute_days_since(self.timestamp, self.now)

    @cached_property
    def wait(self) -> np.ndarray:
        """The days until the case's next event, or until `now` after its last event."""
        return np.where(self.is_last, self.until_now, np.roll(self.gap, -1))

    @cached_property
    def is_prefix(self) -> np.ndarray:
        """Whether a prediction at the event is scored."""
        return self.in_window & (~self.is_last | (self.is_finished & self.scores_end))

    @cached_property
    def keys(self) -> EventKeys:
        return EventKeys.from_columns(self.case_id, self.activity, self.timestamp, self.resource, self.position == 1)

    def repeat(self, case_values: np.ndarray) -> np.ndarray:
        """Expand one value per case to one value per event."""
        return np.repeat(case_values, self.lengths)

    def find_cases(self, rows: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.offsets, rows, side="right") - 1

    def get_feature(self, name: str) -> ExtensionArray:
        """Return "activity", "resource" or an `attribute:NAME`."""
        return self.attributes[name] if name.startswith(PREFIX) else getattr(self, name)

    def get_columns(self) -> dict[str, Any]:
        """Return the columns of `to_frame` as arrays."""
        derived = {name: getattr(self, name) for name in (*_DERIVED_COLUMNS, "is_prefix")}
        return self._get_event_arrays() | self.attributes | derived

    def to_frame(self) -> pd.DataFrame:
        """Return a DataFrame with a row per event, which shares this timeline's arrays."""
        return self._frame

    def build_history(self) -> History:
        """Return this timeline's events up to `now` as a history, without the cases that have an outlier timestamp."""
        return History.from_keys(self.keys, self.position == 1, self.gap, self.has_real_times, self.now)

    def update(self, **changes: Any) -> Self:
        """Return a copy with other field values."""
        updated = replace(self, **changes)
        if changes.keys().isdisjoint(("offsets", "timestamp", "now")):  # The derived columns remain valid.
            vars(updated).update({name: vars(self)[name] for name in _DERIVED_COLUMNS if name in vars(self)})
        return updated

    def take(self, cases: np.ndarray) -> Self:
        """Return the cases with these indexes. An index may repeat."""
        return self.take_rows(expand_ranges(self.starts[cases], self.lengths[cases]), self.lengths[cases])

    def take_rows(self, rows: np.ndarray, lengths: np.ndarray) -> Self:
        """Return these rows, divided into cases of these lengths."""
        arrays = {name: values.take(rows) for name, values in self._get_event_arrays().items()}
        attributes = {name: values.take(rows) for name, values in self.attributes.items()}
        return replace(self, offsets=np.append(0, lengths.cumsum()), attributes=attributes, **arrays)

    def truncate(self, lengths: np.ndarray) -> Self:
        """Return the first `lengths` events of each case. A case that loses events is open."""
        prefixes = self.take_rows(expand_ranges(self.starts, lengths), lengths)
        is_cut = prefixes.repeat(lengths < self.lengths)
        open_probability = np.where(is_cut, 1, prefixes.open_probability)
        return prefixes.update(open_probability=open_probability, is_finished=prefixes.is_finished & ~is_cut)

    def append(self, activities: np.ndarray, codes: np.ndarray, gaps: np.ndarray) -> Self:
        """Return each case with one more event, `gaps` days after its last, by an unknown resource."""
        rows = np.insert(np.arange(len(self)), self.offsets[1:], self.last_rows)
        longer = self.take_rows(rows, self.lengths + 1)  # The new event starts as a copy, with the same attributes.
        new_rows = longer.last_rows
        longer.activity[new_rows], longer.code[new_rows] = activities, codes
        longer.resource[new_rows] = np.where(self.resource[self.last_rows] == "", "", UNKNOWN)
        longer.timestamp[new_rows] = add_days(self.timestamp[self.last_rows], gaps)
        return longer

    def with_gaps(self, gaps: np.ndarray) -> Self:
        """Return a copy with these `gap` values. Each case's last event keeps its timestamp."""
        total, last_rows = gaps.cumsum(), self.repeat(self.last_rows)
        return self.update(timestamp=add_days(self.timestamp[last_rows], total - total[last_rows]))

    @cached_property
    def _frame(self) -> pd.DataFrame:
        return pd.DataFrame(self.get_columns(), pd.RangeIndex(len(self)), copy=False)

    def _get_event_arrays(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in fields(self) if field.name != "offsets"}
        return {name: value for name, value in values.items() if isinstance(value, np.ndarray | ExtensionArray)}


def expand_ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Concatenate range(start, start + length) for each pair."""
    return np.arange(lengths.sum()) + np.repeat(starts - (lengths.cumsum() - lengths), lengths)


def _fill_forward(events: pd.DataFrame, column: str | None, rows: CaseRows) -> pd.Categorical:
    codes, texts = get_latest_values(events[column], rows.first) if column else (np.zeros(len(events), int), [""])
    indexes, categories = pd.factorize(np.array(texts, object))
    return pd.Categorical.from_codes(indexes[codes], pd.Index(categories, object), validate=False)
