"""Context, or inter-case features: what other cases did strictly before the time of a prediction."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ppm_lightning.data.history import (
    MICROSECONDS_PER_DAY,
    MIN_DAYS,
    NO_KEY,
    EventKeys,
    History,
    TransitionIndex,
    Window,
    hash_labels,
    to_microseconds,
)
from ppm_lightning.data.timeline import Timeline
from ppm_lightning.tasks.exposure import sample_waits

FEATURE_NAMES = [
    "age of the history",
    "latest waits after the activity",
    "waits after the activity",
    "waits after the last two activities",
    "waits after the activity and resource",
    "since the activity last moved",
    "since the activity and resource last moved",
    "time between moves",
    "backlog",
    "overtaken by",
]
WAIT_FEATURE_COUNT = 5
"""A wait sample uses only the first features. The others inflate all durations after a pause such as a holiday."""
SUCCESSOR_COUNT = 6
_QUERIES_PER_CHUNK = 4096
_WINDOW_SIZES = {"activity": TransitionIndex.MAX_WINDOW_SIZE, "pair": 12, "resource": 12}
_AVERAGES = [("activity", 0.7), ("activity", 0.95), ("pair", 0.85), ("resource", 0.85)]
"""Each exponential moving average's window, and its decay per transition."""
AVERAGE_COUNT = len(_AVERAGES)
CONTEXT_DROPOUT = 0.1
"""The fraction of training events that get an empty context."""
_LAG_PROBABILITY, _MIN_LAG_DAYS, _MAX_LAG_DAYS = 0.18, 3, 180
_KNOT_COUNT, _SAMPLE_COUNT = 7, 2000
_MIN_FINISHED_CASES, _MIN_FINISHED_RATIO = 5, 0.25


@dataclass
class Context:
    """Inter-case features, with one row per prediction.

    Attributes:
        numbers: The `FEATURE_NAMES`, with NaN where the history has no match.
        successors: The codes of the activities that recently followed in other cases, padded with 0.
        fractions: Each successor's fraction of the transitions, as rows x moving averages x successors.
    """

    numbers: Tensor
    successors: Tensor
    fractions: Tensor

    @classmethod
    def make_empty(cls, row_count: int) -> Self:
        return cls(
            torch.full((row_count, len(FEATURE_NAMES)), torch.nan, dtype=torch.float16),
            torch.zeros(row_count, SUCCESSOR_COUNT, dtype=torch.int16),
            torch.zeros(row_count, AVERAGE_COUNT, SUCCESSOR_COUNT, dtype=torch.float16),
        )

    def __getitem__(self, rows: slice) -> "Context":
        return Context(*(values[rows] for values in vars(self).values()))

    def select(self, rows: Tensor) -> "Context":
        return Context(*(values.index_select(0, rows) for values in vars(self).values()))

    def to(self, device: torch.device) -> "Context":
        return Context(*(values.to(device) for values in vars(self).values()))


@dataclass
class ContextSource:
    """Computes inter-case features from a history.

    Attributes:
        activities: The model's activities, in the order of their codes.
    """

    history: History
    activities: list[str]

    def look_up(
        self,
        keys: EventKeys,
        wait_days: np.ndarray | float,
        lag_days: np.ndarray | float = 0,
        padding_count: int = 0,
        max_times: np.ndarray | None = None,
    ) -> Context:
        """Return the context `wait_days` after each event, from the history up to `lag_days` before that time.

        The history is read at most up to `max_times`. The result ends with `padding_count` empty rows.
        """
        context = Context.make_empty(len(keys.time) + padding_count)
        if not len(self.history.time):
            return context
        query_times = keys.time + to_microseconds(wait_days)
        cutoff_times = np.minimum(query_times - to_microseconds(lag_days), self.history.end + 1)
        if max_times is not None:
            cutoff_times = np.minimum(cutoff_times, max_times)
        order = np.argsort(cutoff_times)  # Searching in time order stays within the processor's cache.
        for start in range(0, len(order), _QUERIES_PER_CHUNK):
            chunk = order[start : start + _QUERIES_PER_CHUNK]
            features = self._compute_features(keys[chunk], query_times[chunk], cutoff_times[chunk])
            for tensor, values in zip(vars(context).values(), features, strict=True):
                tensor[torch.from_numpy(chunk)] = torch.from_numpy(values).to(tensor.dtype)
        return context

    def _compute_features(
        self, keys: EventKeys, query_times: np.ndarray, cutoff_times: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        history = self.history
        cutoff_rows = np.searchsorted(
            history.time, cutoff_times
        )  # Strictly earlier: one instant's events are unordered.
        windows = {
            name: history.transitions[name].select_latest(getattr(keys, name), keys.case, cutoff_rows, size)
            for name, size in _WINDOW_SIZES.items()
        }
        is_valid, next_activities, log_waits = (
            np.concatenate([getattr(window, name) for window in windows.values()], 1)
            for name in ("is_valid", "activity", "log_wait")
        )
        weights = _compute_weighted_sums(is_valid, _WEIGHTS)
        log_waits = torch.from_numpy(log_waits).float().numpy()  # NumPy converts half precision slowly.
        divisors = np.where(weights > 0, weights, np.nan)
        waits = _compute_weighted_sums(log_waits * is_valid, _WEIGHTS) / divisors

        def compute_log_days_since(transitions: np.ndarray) -> np.ndarray:
            return np.where(transitions < 0, np.nan, _to_log_days(cutoff_times - history.time[transitions]))

        window, activity, transitions = windows["activity"], keys.activity, history.transitions["activity"]
        oldest, transition_count = (
            self._find_transition_rows("activity", window, newest=False),
            window.is_valid.sum(1, np.int32),
        )
        arrived = history.arrivals.search(activity, cutoff_rows) - history.arrivals.search(activity, oldest.clip(0))
        departed = transitions.search(activity, cutoff_rows) - transitions.search(activity, oldest.clip(0))
        since_event = np.searchsorted(history.time, keys.time, "right")
        overtaken_by = window.first_index + _WINDOW_SIZES["activity"] - transitions.search(activity, since_event)
        numbers = np.column_stack(
            [
                np.log1p((query_times - cutoff_times) / MICROSECONDS_PER_DAY),
                waits,
                *(
                    compute_log_days_since(self._find_transition_rows(name, windows[name]))
                    for name in ("activity", "resource")
                ),
                compute_log_days_since(oldest) - np.log(transition_count.clip(1)),
                np.arcsinh(arrived - departed),
                np.log1p(overtaken_by.clip(0, _WINDOW_SIZES["activity"])),
            ]
        )
        numbers[transition_count == 0] = np.nan
        return numbers, *self._find_successors(next_activities * is_valid)

    def _find_transition_rows(self, name: str, window: Window, newest: bool = True) -> np.ndarray:
        """Return the history's row of each window's newest or oldest transition, or -1 if it has none."""
        size, has_any = window.is_valid.shape[1], window.is_valid.any(1)
        column = size - 1 - window.is_valid[:, ::-1].argmax(1) if newest else window.is_valid.argmax(1)
        return np.where(has_any, self.history.transitions[name].get_rows((window.first_index + column) * has_any), -1)

    def _find_successors(self, next_activities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the distinct activities of the transitions with the highest weights, and their fractions."""
        next_activities, queries = np.ascontiguousarray(next_activities[:, _BY_WEIGHT]), np.arange(len(next_activities))
        is_unassigned, weights = next_activities != NO_KEY, _WEIGHTS[_BY_WEIGHT]
        keys = np.zeros((len(next_activities), SUCCESSOR_COUNT), np.int32)
        fractions = np.zeros((len(next_activities), AVERAGE_COUNT, SUCCESSOR_COUNT), np.float32)
        for rank in range(SUCCESSOR_COUNT):
            keys[:, rank] = next_activities[queries, is_unassigned.argmax(1)]
            is_same = (next_activities == keys[:, rank, None]) & is_unassigned
            fractions[:, :, rank] = _compute_weighted_sums(is_same, weights)
            is_unassigned ^= is_same
            if not is_unassigned.any():
                break
        codes = self._encode_keys(keys) * (fractions[:, 1:].sum(1) > 0)
        return codes, fractions * (codes > 0)[:, None]

    def _encode_keys(self, keys: np.ndarray) -> np.ndarray:
        """Return the code of each activity hash, or 0."""
        sorted_keys, codes = self._vocabulary_index
        indexes = np.searchsorted(sorted_keys, keys).clip(max=len(sorted_keys) - 1)
        return codes[indexes] * (sorted_keys[indexes] == keys)

    @cached_property
    def _vocabulary_index(self) -> tuple[np.ndarray, np.ndarray]:
        keys = hash_labels(self.activities)
        return np.sort(keys), np.argsort(keys) + 1


@dataclass
class ContextQuantiles:
    """The scale of the context in the training cases.

    Attributes:
        knots: The quantiles of each of the `FEATURE_NAMES`.
        ends_per_event: The number of finished cases divided by the number of events.
    """

    knots: Tensor
    ends_per_event: float

    @classmethod
    def fit(cls, source: ContextSource, timeline: Timeline, max_wait_days: float) -> "ContextQuantiles":
        wait_rows, wait_days = (values[:_SAMPLE_COUNT] for values in sample_waits(timeline.to_frame(), max_wait_days))
        rows = np.r_[wait_rows, np.random.default_rng(0).integers(len(timeline), size=_SAMPLE_COUNT)]
        numbers = source.look_up(timeline.keys[rows], np.pad(wait_days, (0, _SAMPLE_COUNT))).numbers.float()
        knots = numbers.nanquantile(torch.linspace(0, 1, _KNOT_COUNT, dtype=numbers.dtype), 0).T.nan_to_num(0)
        knots[0] = torch.linspace(0, np.log1p(_MAX_LAG_DAYS), _KNOT_COUNT)  # The history's age is 0 in this sample.
        return cls(knots, int(timeline.is_finished[timeline.last_rows].sum()) / len(timeline))

    def has_enough_finished_cases(self, finished_count: int, event_count: int) -> bool:
        """Return True for at least 5 finished cases, and 25% of the training log's finished cases per event.

        An export of running cases alone lacks the transitions that end cases, so it would bias the context.
        """
        return finished_count >= max(_MIN_FINISHED_CASES, _MIN_FINISHED_RATIO * self.ends_per_event * event_count)


def draw_training_lags(uniform: np.ndarray) -> np.ndarray:
    """Map uniform draws to the days by which training withholds the history: 0, or with p = 0.18 log-uniform."""
    level = uniform / _LAG_PROBABILITY
    return np.where(level < 1, _MIN_LAG_DAYS * (_MAX_LAG_DAYS / _MIN_LAG_DAYS) ** level.clip(max=1), 0)


def _build_average_weights() -> np.ndarray:
    """Return each column's weight in each moving average, for the concatenated windows."""
    columns = [(name, age) for name, size in _WINDOW_SIZES.items() for age in reversed(range(size))]
    return np.array(
        [
            [(1 - decay) * decay**age * (name == window_name) for window_name, decay in _AVERAGES]
            for name, age in columns
        ],
        np.float32,
    )


_WEIGHTS = _build_average_weights()
_BY_WEIGHT = np.argsort(-_WEIGHTS.sum(1), kind="stable")


def _compute_weighted_sums(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Uses torch, because NumPy's BLAS threads keep spinning afterwards and slow the next epoch by a quarter."""
    with torch.autocast("cpu", enabled=False):
        return torch.mm(torch.from_numpy(values.astype(np.float32, copy=False)), torch.from_numpy(weights)).numpy()


def _to_log_days(microseconds: np.ndarray) -> np.ndarray:
    return np.log(microseconds.clip(0) / MICROSECONDS_PER_DAY + MIN_DAYS)
