"""`LogIndex`: the state of the whole log that a prediction depends on, updated one changed case at a time.

A prediction depends on its case's events, on now, on which cases have outlier timestamps, and on the history of all
cases. The index keeps those without the events: 34 bytes per event and 45 per case.
"""

import time
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ppm_lightning.data import Preprocessor
from ppm_lightning.data.case_status import CONTINUES_COLUMN, MIN_OPEN_PROBABILITY, find_declared_finished
from ppm_lightning.data.history import MICROSECONDS_PER_DAY, EventKeys, History, hash_labels
from ppm_lightning.data.status_model import Waits
from ppm_lightning.data.timeline import Timeline
from ppm_lightning.inference.planning.state import HISTORY_WEEKS, WEEK_DAYS
from ppm_lightning.logs.timestamps import parse_time_option
from ppm_lightning.logs.timestamps.outliers import find_outliers
from ppm_lightning.serve.history import Chunk, ChunkedHistory
from ppm_lightning.serve.outliers import MIN_ALLOWED_GAP, TAIL_LENGTH, find_now
from ppm_lightning.serve.schemas import drop_missing, is_day_count
from ppm_lightning.serve.store import StoreReader
from ppm_lightning.serve.stored_log import LogBuilder

MAX_ALWAYS_SCANNED_EVENTS = 20_000
"""Up to this size, every update searches the whole log for outliers."""
_RESCAN_GROWTH, _RESCAN_WAIT_DAYS = 0.1, 300
_MIN_TIME, _MAX_TIME = -(2**62), 2**62
_OPEN_THRESHOLD = MIN_OPEN_PROBABILITY - 0.01
"""The margin ensures that rounding never excludes a case that `Predictor` calls open."""
_MAX_OMITTED_CASES = 0.01
"""Of the older cases, a forecast omits the least likely ones whose probabilities of being open add up to this."""
_FORECAST_MICROSECONDS = int((HISTORY_WEEKS + 5) * WEEK_DAYS * MICROSECONDS_PER_DAY)
"""A forecast reads `HISTORY_WEEKS` of events, and also replays itself from some weeks earlier."""
_MEDIAN_WAIT_EVENTS = 10_000
_CLOCK_INTERVAL_SECONDS = 60
_NO_DEADLINE, _DAYS_DEADLINE, _TIME_DEADLINE = range(3)

# For each column of the case table, the value for a case without events. Events after `as_of` are hidden.
_EMPTY_CASE: dict[str, Any] = {
    "first_time": np.int64(_MAX_TIME),
    "last_time": np.int64(_MIN_TIME),
    "deadline_type": np.int8(_NO_DEADLINE),
    "first_hidden_time": np.int64(_MAX_TIME),
    "last_visible_time": np.int64(_MIN_TIME),
    "visible_count": np.int32(0),
    "status_state": np.int32(0),
    "open_probability": np.float32(0),  # An upper bound. `_update_status` makes it exact.
}


@dataclass(frozen=True)
class Outliers:
    """The timestamps that `read_log` would report as outliers, with the numbers of their cases."""

    times: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    case_numbers: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int32))
    case_event_count: int = 0


@dataclass(frozen=True, eq=False)
class LogState:
    """The index at one revision of the store. It is immutable. Times are in microseconds since 1970.

    Attributes:
        now: The latest timestamp up to `cutoff` that is not an outlier. None if there is none.
        cutoff: The time of `as_of`, if that option is set. Later events are hidden.
        expires: The Unix time at which `as_of=now` has to be evaluated again.
        misdated: The events that do not set now: `outliers`, and those that `find_now` has skipped.
        uses_history: Whether the log has enough finished cases to extend the checkpoint's history.
        deadlines_are_days: Whether the stored deadlines are day counts. None if none is stored.
    """

    preprocessor: Preprocessor
    revision: int = -1
    now: int | None = None
    cutoff: int | None = None
    expires: float = np.inf
    history: ChunkedHistory = field(default_factory=ChunkedHistory)
    outliers: Outliers = field(default_factory=Outliers)
    misdated: Outliers = field(default_factory=Outliers)
    uses_history: bool = False
    deadlines_are_days: bool | None = None

    def is_current(self, revision: int) -> bool:
        return revision == self.revision and time.time() < self.expires

    def to_timestamp(self, microseconds: int | None) -> pd.Timestamp:
        if microseconds is None:
            return pd.NaT
        return pd.Timestamp(microseconds, unit="us", tz="UTC").tz_convert(self.preprocessor.options.timezone or "UTC")

    def build_history(self, queries: EventKeys | None) -> History | None:
        """Return `Preprocessor.build_history` of the whole log, or the subset of it that `queries` need."""
        stored = self.preprocessor.history if self.preprocessor.options.context else None
        if stored is None or self.now is None or not self.uses_history:
            return stored
        outliers = self.outliers
        return self.history.build_history(stored, self.now, outliers.case_numbers, outliers.case_event_count, queries)

    @cached_property
    def full_history(self) -> History | None:
        return self.build_history(queries=None)

    @cached_property
    def median_waits(self) -> pd.Series:
        """For each of the model's activities, the median days before it among the latest events."""
        latest = self.history.get_latest(_MEDIAN_WAIT_EVENTS, self.now or 0)
        is_transition, activities = latest.from_activity != 0, self.preprocessor.encoder.activities
        waits = pd.Series(np.exp(latest.log_wait[is_transition].astype(float)))
        medians = waits.groupby(latest.activity[is_transition]).median()
        return medians.reindex(hash_labels(activities)).set_axis(activities)


class LogIndex:
    """One model's index of a store. It is not thread-safe, but its `state` can be shared."""

    def __init__(self, preprocessor: Preprocessor, log_builder: LogBuilder, as_of: Any) -> None:
        self._preprocessor, self._log_builder, self._as_of = preprocessor, log_builder, as_of
        example = log_builder.build_example_log().events
        self._is_status_declared = (
            find_declared_finished(example, np.zeros(1, int), preprocessor.options, is_predicting=True) is not None
        )
        self.state = LogState(preprocessor)
        self._clear()

    def update(self, reader: StoreReader) -> LogState:
        """Apply the changes up to the reader's revision. After an error, the next call applies them again."""
        revision, previous = reader.get_revision(), self.state
        if previous.is_current(revision):
            return previous
        if revision < previous.revision:  # The database was restored from a backup.
            self._clear()
            previous = self.state = LogState(self._preprocessor)
        self._load_cases(reader, reader.list_changed_cases(previous.revision), previous.cutoff)
        outliers = self._update_outliers()
        now, cutoff, misdated = self._find_now(outliers)
        cases, limit = self._cases, _MAX_TIME - 1 if cutoff is None else cutoff
        crossed = np.flatnonzero((cases["last_visible_time"] > limit) | (cases["first_hidden_time"] <= limit))
        self._load_cases(reader, crossed.tolist(), cutoff)

        has_advanced = now is not None and previous.now is not None and now >= previous.now
        if not (has_advanced and np.array_equal(outliers.case_numbers, previous.outliers.case_numbers)):
            self._update_status(0, now, outliers)
        elif not self._has_enough_finished_cases():  # Otherwise, more finished cases would change nothing.
            self._update_status(_OPEN_THRESHOLD, now, outliers)
        deadline_type = cases["deadline_type"].max(initial=_NO_DEADLINE)
        next_tick = (time.time() // _CLOCK_INTERVAL_SECONDS + 1) * _CLOCK_INTERVAL_SECONDS
        self.state = LogState(
            self._preprocessor,
            revision,
            now,
            cutoff,
            expires=next_tick if str(self._as_of).strip().lower() == "now" else np.inf,
            history=self._history,
            outliers=outliers,
            misdated=misdated,
            uses_history=self._has_enough_finished_cases(),
            deadlines_are_days=None if deadline_type == _NO_DEADLINE else bool(deadline_type == _DAYS_DEADLINE),
        )
        return self.state

    def select_all_cases(self) -> np.ndarray:
        return np.flatnonzero(self._cases["visible_count"])

    def select_open_cases(self) -> np.ndarray:
        self._update_status(_OPEN_THRESHOLD, self.state.now, self.state.outliers)
        return np.flatnonzero(self._cases["open_probability"] >= _OPEN_THRESHOLD)

    def select_forecast_cases(self) -> np.ndarray:
        """Return the cases that may be open, the recent ones, and the oldest, which gives the log's age."""
        self._update_status(0, self.state.now, self.state.outliers)
        probabilities = self._cases["open_probability"]
        order = np.argsort(probabilities, kind="stable")
        possibly_open, visible = (
            order[probabilities[order].cumsum(dtype=float) > _MAX_OMITTED_CASES],
            self.select_all_cases(),
        )
        recent = visible[self._cases["last_visible_time"][visible] >= (self.state.now or 0) - _FORECAST_MICROSECONDS]
        valid = np.setdiff1d(visible, self.state.outliers.case_numbers)
        oldest = valid[np.argsort(self._cases["first_time"][valid])[:1]]
        return np.unique(np.concatenate([possibly_open, recent, oldest]))

    def _clear(self) -> None:
        self._cases = {name: np.zeros(0, value.dtype) for name, value in _EMPTY_CASE.items()}
        self._history, self._outliers = ChunkedHistory(), Outliers()
        self._needs_scan, self._scanned_count, self._scanned_range = True, 0, (_MIN_TIME, _MAX_TIME)

    def _load_cases(self, reader: StoreReader, case_numbers: list[int], cutoff: int | None) -> None:
        """Replace the cases' rows in the case table and their events in the history. Nothing changes on an error."""
        if not case_numbers:
            return
        parts = [
            self._summarize(self._log_builder.build_events(rows), cutoff) for rows in reader.read_cases(case_numbers)
        ]
        added = Chunk.concatenate([Chunk.build_empty(), *(chunk for chunk, _ in parts)]).sort()
        cases, changed = self._cases, np.array(case_numbers)
        if changed[-1] >= (capacity := len(cases["first_time"])):
            for name, value in _EMPTY_CASE.items():
                cases[name] = np.append(cases[name], np.full(changed[-1] + 1 + capacity // 8 - capacity, value))
        old_first, old_last = cases["first_time"][changed], cases["last_time"][changed]
        for name, value in _EMPTY_CASE.items():
            cases[name][changed] = value
        for _, columns in parts:
            for name, (numbers, values) in columns.items():
                cases[name][numbers] = values
        new_first, new_last = cases["first_time"][changed], cases["last_time"][changed]
        time_range = int(min(old_first.min(), new_first.min())), int(max(old_last.max(), new_last.max()))
        if time_range[0] <= time_range[1]:
            is_changed = np.zeros(len(cases["first_time"]), bool)
            is_changed[changed] = True
            self._history = self._history.replace_cases(is_changed, time_range, added)
        self._needs_scan |= bool(
            (new_first > old_first).any()
            or (new_last < old_last).any()
            or time_range[0] < self._scanned_range[0]
            or time_range[1] > self._scanned_range[1]
            or (added.log_wait > np.log(_RESCAN_WAIT_DAYS - 1)).any()
            or np.isin(changed, self._outliers.case_numbers).any()
        )

    def _summarize(self, events: pd.DataFrame, cutoff: int | None) -> tuple[Chunk, dict[str, tuple[np.ndarray, Any]]]:
        """Return the history of some cases, and for each column of the case table, case numbers and their values."""
        numbers, timeline = events.index.to_numpy(), self._build_timeline(events)
        times, case_numbers = timeline.keys.time, numbers[timeline.starts]
        chunk = Chunk.from_timeline(timeline, numbers)
        columns: dict[str, tuple[np.ndarray, Any]] = {
            "first_time": (case_numbers, times[timeline.starts]),
            "last_time": (case_numbers, times[timeline.last_rows]),
        }
        if (column := self._log_builder.deadline_column) in events and len(deadlines := drop_missing(events[column])):
            deadline_type = _DAYS_DEADLINE if is_day_count(deadlines[:1]).item() else _TIME_DEADLINE
            columns["deadline_type"] = (deadlines.index.to_numpy(), deadline_type)
        if cutoff is not None and (is_hidden := times > cutoff).any():
            hidden_cases, first_rows = np.unique(numbers[is_hidden], return_index=True)
            columns["first_hidden_time"] = (hidden_cases, times[is_hidden][first_rows])
            if is_hidden.all():
                return chunk, columns
            events = events.assign(**{CONTINUES_COLUMN: np.isin(numbers, hidden_cases)})  # As in `rewind_log`.
            timeline = self._build_timeline(events[~is_hidden])
            case_numbers = numbers[~is_hidden][timeline.starts]
        columns["last_visible_time"] = (case_numbers, timeline.keys.time[timeline.last_rows])
        columns["visible_count"] = (case_numbers, timeline.lengths)
        if self._is_status_declared:
            columns["open_probability"] = (case_numbers, timeline.open_probability[timeline.last_rows])
        else:
            columns["open_probability"] = (case_numbers, 1)
            columns["status_state"] = (
                case_numbers,
                self._preprocessor.status.find_states(Waits.from_timeline(timeline)),
            )
        return chunk, columns

    def _build_timeline(self, events: pd.DataFrame) -> Timeline:
        return self._preprocessor.build_timeline(self._log_builder.build_log(events, events["timestamp"].max()))

    def _update_outliers(self) -> Outliers:
        """Search the whole log for outliers if it is small, or if a change since the last search can have made one.

        Such changes are a removed first or last event, a time outside the searched range, a wait of 300 days, a change
        to a case with an outlier, and a size that differs by 10%.
        """
        count = self._history.event_count
        has_grown = abs(count - self._scanned_count) > _RESCAN_GROWTH * count
        if not count:
            self._outliers = Outliers()
        elif self._needs_scan or has_grown or count <= MAX_ALWAYS_SCANNED_EVENTS:
            times, case_numbers = self._history.sort_by_case()
            is_outlier = find_outliers(case_numbers, times, self._preprocessor.conventions.longest_wait_days)[0]
            event_count = int(np.isin(case_numbers, case_numbers[is_outlier]).sum())
            self._outliers = Outliers(times[is_outlier], case_numbers[is_outlier], event_count)
            valid_times = times[~is_outlier]
            self._scanned_range = valid_times.min() - MIN_ALLOWED_GAP, valid_times.max() + MIN_ALLOWED_GAP
            self._needs_scan, self._scanned_count = False, count
        return self._outliers

    def _find_now(self, outliers: Outliers) -> tuple[int | None, int | None, Outliers]:
        """Return `now`, `cutoff` and `misdated` as `LogState` defines them."""

        def get_valid_tail(max_time: int) -> Chunk:
            tail = self._history.get_latest(TAIL_LENGTH + len(outliers.times), max_time)
            return tail.take(~np.isin(tail.time, outliers.times)) if len(outliers.times) else tail

        tail = get_valid_tail(_MAX_TIME)
        if not len(tail.time):
            return None, None, outliers
        now, cutoff = find_now(tail.time, tail.case_number), None
        is_ahead = tail.time > now
        if self._as_of is not None:
            options, conventions = self._preprocessor.options, self._preprocessor.conventions
            as_of = parse_time_option("as_of", self._as_of, options, conventions, self.state.to_timestamp(now))
            cutoff = int(as_of.to_datetime64().astype("datetime64[us]").view(np.int64))
            is_ahead &= tail.time > cutoff
        misdated = Outliers(
            np.r_[tail.time[is_ahead], outliers.times], np.r_[tail.case_number[is_ahead], outliers.case_numbers]
        )
        if cutoff is None:
            return now, None, misdated
        visible_times = get_valid_tail(cutoff).time
        return (int(visible_times[-1]) if len(visible_times) else None), cutoff, misdated

    def _has_enough_finished_cases(self) -> bool:
        """Return True if the finished cases suffice for the live history, or if the model uses none."""
        counts, quantiles = self._cases["visible_count"], self._preprocessor.context_quantiles
        finished_count = int(np.count_nonzero((self._cases["open_probability"] < 0.5) & (counts > 0)))
        return quantiles is None or quantiles.has_enough_finished_cases(finished_count, int(counts.sum()))

    def _update_status(self, min_probability: float, now: int | None, outliers: Outliers) -> None:
        """Evaluate the status model where the bound is >= `min_probability`. It stays a bound while now advances."""
        if self._is_status_declared or now is None:
            return
        cases = self._cases
        numbers = np.flatnonzero((cases["open_probability"] >= min_probability) & (cases["visible_count"] > 0))
        idle_days = (now - cases["last_visible_time"][numbers]).clip(0) / MICROSECONDS_PER_DAY
        idle_days[np.isin(numbers, outliers.case_numbers)] = 0
        status, states = self._preprocessor.status, cases["status_state"][numbers]
        cases["open_probability"][numbers] = status.compute_open_probability(states, idle_days)
