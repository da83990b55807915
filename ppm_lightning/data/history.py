"""`History`: the events of all cases in time order, indexed for finding the latest transitions with a given key."""

import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view
from pandas.api.extensions import ExtensionArray
from pandas.arrays import DatetimeArray

from ppm_lightning.logs.text import as_list, factorize_text

NO_KEY = 0
MIN_DAYS = 1e-4
"""Added to a duration before taking its logarithm."""
MICROSECONDS_PER_DAY = 86_400e6
_STORED_EVENT_COUNT = 10_000
KEY_NAMES = ("activity", "pair", "resource")
_HASH_MULTIPLIER = np.int32(0x2545F491)


@dataclass
class EventKeys:
    """The time of each event, and the hashes by which similar events are found.

    They hash labels instead of codes, so they also work for activities and resources outside the vocabularies.

    Attributes:
        time: In microseconds since 1970.
        pair: The activity together with the one before it.
        resource: The activity together with the resource.
    """

    time: np.ndarray
    case: np.ndarray
    activity: np.ndarray
    pair: np.ndarray
    resource: np.ndarray

    @classmethod
    def from_columns(
        cls,
        case_ids: ExtensionArray,
        activities: ExtensionArray,
        timestamps: DatetimeArray,
        resources: ExtensionArray,
        is_first: np.ndarray,
    ) -> Self:
        activity, case = _hash_column(activities), hash_labels(as_list(case_ids[is_first]))[is_first.cumsum() - 1]
        pair = combine_hashes(_shift_within_cases(activity, is_first), activity)
        time = timestamps.to_numpy("datetime64[us]").view(np.int64)
        return cls(time, case, activity, pair, combine_hashes(_hash_column(resources), activity))

    def __getitem__(self, rows: np.ndarray) -> "EventKeys":
        return EventKeys(*(values[rows] for values in vars(self).values()))

    def advance(self, activity: np.ndarray, resource: np.ndarray, gaps: np.ndarray) -> "EventKeys":
        """Return the keys of each case's next event, which has these label hashes and comes `gaps` days later."""
        pair, resource = combine_hashes(self.activity, activity), combine_hashes(resource, activity)
        return EventKeys(self.time + to_microseconds(gaps), self.case, activity, pair, resource)


@dataclass
class History:
    """Events in time order. Each event but a case's first is a transition, which ends the wait after the previous one.

    Attributes:
        end: The time up to which the events are complete, in microseconds since 1970.
        from_activity: With `from_pair` and `from_resource`, the `EventKeys` of the case's previous event, if any.
        log_wait: The logarithm of the days since that event.
    """

    end: int
    time: np.ndarray
    case: np.ndarray
    activity: np.ndarray
    from_activity: np.ndarray
    from_pair: np.ndarray
    from_resource: np.ndarray
    log_wait: np.ndarray

    def __post_init__(self) -> None:
        vars(self).update({name: np.asarray(values) for name, values in self.get_columns().items()})  # From tensors.

    @classmethod
    def from_keys(
        cls,
        keys: EventKeys,
        is_first: np.ndarray,
        gaps: np.ndarray,
        is_valid: np.ndarray,
        end: pd.Timestamp,
        **subclass_columns: np.ndarray,
    ) -> Self:
        """Build the history of the events in case order for which `is_valid` is true."""
        origins = {f"from_{name}": _shift_within_cases(getattr(keys, name), is_first) for name in KEY_NAMES}
        log_wait = np.log(gaps + MIN_DAYS).astype(np.float16)
        end_time = int(end.to_datetime64().astype("datetime64[us]").view(np.int64))
        events = cls(end_time, keys.time, keys.case, keys.activity, **origins, log_wait=log_wait, **subclass_columns)
        return events.sort(np.flatnonzero(is_valid))

    @classmethod
    def concatenate(cls, parts: Sequence["History"]) -> Self:
        """Join the `parts` without sorting. The result has the first one's `end`."""
        names = [field.name for field in fields(cls)[1:]]
        return cls(parts[0].end, *(np.concatenate([getattr(part, name) for part in parts]) for name in names))

    def anonymize_latest(self) -> "History":
        """Return what a checkpoint stores: the latest events, without their case hashes."""
        latest = self.take(np.arange(max(0, len(self.time) - _STORED_EVENT_COUNT), len(self.time)))
        latest.case = np.full_like(latest.case, NO_KEY)
        return latest

    def merge(self, previous: "History") -> "History":
        """Return this history plus the events of `previous` that it lacks."""
        if not len(previous.time):
            return self
        start, stop = np.searchsorted(self.time, [previous.time[0], previous.time[-1] + 1])
        overlap = self.take(slice(start, stop))
        is_new = ~np.isin(previous.time + previous._hash_contents(), overlap.time + overlap._hash_contents())
        if not is_new.any():
            return self
        merged = History.concatenate([overlap, previous.take(is_new)]).sort()
        return History.concatenate([self.take(slice(start)), merged, self.take(slice(stop, None))])

    @cached_property
    def transitions(self) -> dict[str, "TransitionIndex"]:
        """The transitions, indexed by each of the `EventKeys` of their source event."""
        return {name: TransitionIndex(self, getattr(self, f"from_{name}")) for name in KEY_NAMES}

    @cached_property
    def arrivals(self) -> "KeyIndex":
        return KeyIndex(self.activity)

    def get_columns(self) -> dict[str, np.ndarray]:
        return {field.name: getattr(self, field.name) for field in fields(self)[1:]}

    def take(self, rows: np.ndarray | slice) -> Self:
        return type(self)(self.end, **{name: values[rows] for name, values in self.get_columns().items()})

    def _hash_contents(self) -> np.ndarray:
        """Return a hash of each event without its time and case, in the upper 32 of 64 bits."""
        return combine_hashes(combine_hashes(self.activity, self.from_pair), self.from_resource).astype(np.int64) << 32

    def sort(self, rows: np.ndarray | None = None) -> Self:
        """Sort by time, and ties by hash, so that the result does not depend on the order of a file's rows."""
        rows = np.arange(len(self.time)) if rows is None else rows
        rows = rows[np.argsort(self.time[rows], kind="stable")]
        equals_previous = np.zeros(len(rows) + 1, bool)
        equals_previous[1:-1] = np.diff(self.time[rows]) == 0
        positions = np.flatnonzero(equals_previous[:-1] | equals_previous[1:])
        tied = self.take(rows[positions])
        # The sort is stable because two events of one case can have the same hash.
        rows[positions] = rows[positions][np.lexsort((tied._hash_contents() + tied.case, tied.time))]
        return self.take(rows)


class KeyIndex:
    """A history's rows, sorted by a key and then by time. Those without a key are left out."""

    def __init__(self, keys: np.ndarray) -> None:
        is_kept = keys != NO_KEY
        is_kept[:1] = True  # A query without a match still reads index 0.
        self._packed = (keys[is_kept].astype(np.int64) << 32) + np.flatnonzero(is_kept)
        self._packed.sort()

    def search(self, keys: np.ndarray, rows: np.ndarray | int) -> np.ndarray:
        """Return the index just after each key's events that precede a row of the history."""
        return np.searchsorted(self._packed, (keys.astype(np.int64) << 32) + rows)

    def get_rows(self, indexes: np.ndarray | slice) -> np.ndarray:
        return self._packed[indexes] & 0xFFFFFFFF


@dataclass
class Window:
    """For each query, the latest transitions with its key. The newest is in the last column.

    Attributes:
        is_valid: False where there is no transition, or where it belongs to the query's own case.
        first_index: The first column's index in the `TransitionIndex`.
    """

    is_valid: np.ndarray
    activity: np.ndarray
    log_wait: np.ndarray
    first_index: np.ndarray


class TransitionIndex(KeyIndex):
    """A history's transitions, indexed by a key of their source event."""

    MAX_WINDOW_SIZE = 32

    def __init__(self, history: History, keys: np.ndarray) -> None:
        super().__init__(keys)
        rows, columns = self.get_rows(slice(None)).astype(np.int32), (history.case, history.activity, history.log_wait)
        self._columns = [np.pad(values[rows], (self.MAX_WINDOW_SIZE, 0)) for values in columns]

    def select_latest(self, keys: np.ndarray, cases: np.ndarray, rows: np.ndarray, size: int) -> Window:
        """Return for each key the last `size` transitions before a row of the history."""
        indexes = self.search(keys, rows)
        case, activity, log_wait = (
            sliding_window_view(values, size)[indexes + self.MAX_WINDOW_SIZE - size] for values in self._columns
        )
        available = (indexes - self.search(keys, 0)).astype(np.int32)
        is_valid = (np.arange(size, 0, -1, dtype=np.int32) <= available[:, None]) & (case != cases[:, None])
        return Window(is_valid, activity, log_wait, indexes - size)


def hash_labels(labels: Iterable[str]) -> np.ndarray:
    """CRC-32 is stable across library versions, which checkpoints need."""
    return np.array([zlib.crc32(label.encode()) or 1 for label in labels], np.uint32).view(np.int32)


def to_microseconds(days: np.ndarray | float) -> np.ndarray:
    return np.round(np.asarray(days, float) * MICROSECONDS_PER_DAY).astype(np.int64)


def _hash_column(cells: ExtensionArray) -> np.ndarray:
    codes, labels = factorize_text(cells)
    return hash_labels(labels)[codes]


def combine_hashes(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return first * _HASH_MULTIPLIER + second  # Overflow wraps around.


def _shift_within_cases(keys: np.ndarray, is_first: np.ndarray) -> np.ndarray:
    return np.where(is_first, NO_KEY, np.roll(keys, 1))
