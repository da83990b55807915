"""Dividing a log's cases into training, validation and test parts."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ppm_lightning.errors import UserError
from ppm_lightning.formatting import format_values
from ppm_lightning.logs.attributes import find_attribute
from ppm_lightning.logs.event_log import CORE_COLUMNS, DAY, compute_case_spans

PARTITION_NAMES = ("train", "validation", "test")
_STRICT_MIN_CASES = 30
_FOLD_SEED = 42


@dataclass
class Partition:
    """Whole cases, and a mask of the events at which they are trained on or scored. The others are only history."""

    events: pd.DataFrame
    mask: np.ndarray

    @classmethod
    def from_events(
        cls, events: pd.DataFrame, case_ids: pd.Index | None = None, window: tuple | None = None
    ) -> "Partition":
        """Select `case_ids`, by default all. The mask marks the events within `window`, by default all."""
        mask = events["timestamp"].between(*window).to_numpy() if window else np.ones(len(events), bool)
        return cls(events, mask) if case_ids is None else cls(events, mask).select(case_ids)

    @property
    def case_ids(self) -> pd.Index:
        return pd.Index(self.events["case_id"].unique())

    @property
    def has_prefixes(self) -> bool:
        return bool(self.events["case_id"].duplicated().any())

    def select(self, case_ids: pd.Index) -> "Partition":
        is_selected = pc.is_in(pa.array(self.events["case_id"]), pa.array(case_ids, pa.large_string())).to_numpy(False)
        first, count = int(is_selected.argmax()) if len(is_selected) else 0, int(is_selected.sum())
        # Where the cases are in time order, a part is one run of rows, and a slice copies nothing.
        rows = slice(first, first + count) if is_selected[first : first + count].all() else is_selected
        return Partition(self.events.iloc[rows].reset_index(drop=True), self.mask[rows])


Split = dict[str, Partition]
"""The parts by their names in `PARTITION_NAMES`."""


def make_split(train: Partition, validation: Partition | None = None, test: Partition | None = None) -> Split:
    """A split of the given parts. Those that are left out are empty."""
    empty = Partition.from_events(train.events.head(0))
    return dict(zip(PARTITION_NAMES, (train, validation or empty, test or empty), strict=True))


@dataclass
class SplitOptions:
    """How to divide the cases.

    Args:
        split: "temporal" cuts 64/16/20 by case start; "strict" is the unbiased split of Weytjens and
            De Weerdt; "kfold" shuffles the cases into folds.
        folds: The number of folds of the kfold split.
        fold: The fold that is tested, counted from 0.
        max_duration_days: The strict split drops longer cases. By default, the longest 5%.
        start_month: The strict split drops cases that start before this month, such as 2018-01.
        end_month: The strict split drops cases that end after this month.
        score_end: Also score the prediction at a finished case's last event. By default, only under strict.
        split_column: A column that gives each case its part: train, validation or test. It replaces the split.
        test_share: The share of the cases that the temporal and strict splits test on.
        validation_share: The share of the remaining cases that is validated on.
    """

    split: Literal["temporal", "strict", "kfold"] = "temporal"
    folds: int = 5
    fold: int = 0
    max_duration_days: float | None = None
    start_month: str | None = None
    end_month: str | None = None
    score_end: bool | None = None
    split_column: str | None = None
    test_share: float = 0.2
    validation_share: float = 0.2

    def __post_init__(self) -> None:
        if self.folds < 2 or not 0 <= self.fold < self.folds:
            raise UserError("`data.folds` must be at least 2, and `data.fold` between 0 and one less than that.")
        if self.max_duration_days is not None and not 0 < self.max_duration_days < 1e5:
            raise UserError("`data.max_duration_days` must be above 0 and below 100,000.")
        if not (0 < self.test_share < 1 and 0 < self.validation_share < 1):
            raise UserError("`data.test_share` and `data.validation_share` must be above 0 and below 1, such as 0.2.")
        if self.split_column is not None and self.split != "temporal":
            raise UserError(f"`data.split_column` replaces the split, so leave out `data.split={self.split}`.")

    @property
    def scores_end(self) -> bool:
        return self.split == "strict" if self.score_end is None else self.score_end


def split_cases(events: pd.DataFrame, options: SplitOptions) -> Split:
    if options.split_column is not None:
        return _split_by_column(events, options.split_column)
    method = {"temporal": _split_temporal, "strict": _split_strict, "kfold": _split_kfold}[options.split]
    partitions = dict(zip(PARTITION_NAMES, method(events, options), strict=True))
    for name, partition in partitions.items():
        if not partition.has_prefixes:
            raise UserError(
                f"The log is too small to split: of its {events['case_id'].nunique():,} cases, the {name} part gets "
                "none with two or more events. Use a log with more cases, or check `data.case_column`."
            )
    return partitions


def _split_by_column(events: pd.DataFrame, name: str) -> Split:
    """A case may give its part on one of its events, or on all."""
    attributes = events.columns[len(CORE_COLUMNS) :]
    if (column := find_attribute(attributes, name)) is None:
        raise UserError(
            f"The log has no column {name!r}. `data.split_column` can name: {format_values(attributes) or 'none'}."
        )
    assignments = events[["case_id", column]].dropna().drop_duplicates()
    labels = assignments[column].astype(str).str.strip().str.lower().set_axis(assignments["case_id"])
    rule = f"`data.split_column` {name} must give each case one of train, validation and test"
    if len(unknown := labels[~labels.isin(PARTITION_NAMES)]):
        raise UserError(f"{rule}; case {unknown.index[0]!r} has {unknown.iloc[0]!r}.")
    counts = labels.groupby(level=0).nunique().reindex(events["case_id"].unique(), fill_value=0)
    if len(ambiguous := counts[counts != 1]):
        raise UserError(f"{rule}; case {ambiguous.index[0]!r} has {'several' if ambiguous.iloc[0] else 'none'}.")
    partitions = {
        partition: Partition.from_events(events, labels.index[labels == partition].unique())
        for partition in PARTITION_NAMES
    }
    if empty := [partition for partition in PARTITION_NAMES if not partitions[partition].has_prefixes]:
        raise UserError(f"In `data.split_column` {name}, no case of two or more events is marked {empty[0]!r}.")
    return partitions


def _find_cut_index(count: int, *held_out: float) -> int:
    """How many of `count` cases remain once each share has been held out of the rest."""
    return int(round(math.prod(1 - fraction for fraction in held_out), 12) * count)  # 0.8 * 0.8 is not quite 0.64.


def _split_temporal(events: pd.DataFrame, options: SplitOptions) -> list[Partition]:
    ids = compute_case_spans(events).sort_values("start", kind="stable").index
    first, second = (
        _find_cut_index(len(ids), options.test_share, options.validation_share),
        _find_cut_index(len(ids), options.test_share),
    )
    return [Partition.from_events(events, partition) for partition in (ids[:first], ids[first:second], ids[second:])]


def _split_kfold(events: pd.DataFrame, options: SplitOptions) -> list[Partition]:
    """The test folds are those of scikit-learn's shuffled `KFold` over the sorted case ids."""
    ids = pd.Index(events["case_id"].unique()).sort_values()
    folds = np.array_split(np.random.RandomState(_FOLD_SEED).permutation(len(ids)), options.folds)
    test = folds.pop(options.fold)
    rest = np.concatenate(folds)
    train, validation = np.split(rest, [_find_cut_index(len(rest), options.validation_share)])
    return [Partition.from_events(events, ids[partition]) for partition in (train, validation, test)]


def _split_strict(events: pd.DataFrame, options: SplitOptions) -> list[Partition]:
    events = events.drop_duplicates()
    spans = _filter_months(compute_case_spans(events), options)
    _require_cases(spans, "within `data.start_month` and `data.end_month`")
    max_days = options.max_duration_days or spans["days"].quantile(0.95, interpolation="higher")
    spans = spans[spans["days"] <= max_days]
    # A case that starts later could only be in the log if it is short.
    latest = spans["end"].max() - max_days * DAY
    spans = spans[spans["start"] <= latest]
    _require_cases(spans, f"that start at least the maximum duration ({max_days:,.1f} days) before the log ends")

    remaining, test, test_from = _cut_by_time(spans, options.test_share)
    _require_cases(remaining, f"that end before the test period begins on {test_from:%Y-%m-%d}")
    train, validation, validation_from = _cut_by_time(remaining, options.validation_share)
    _require_cases(train, f"that end before the validation period begins on {validation_from:%Y-%m-%d}")
    return [
        Partition.from_events(events, train.index),
        Partition.from_events(events, validation.index, (validation_from, latest)),
        Partition.from_events(events, test.index, (test_from, latest)),
    ]


def _filter_months(spans: pd.DataFrame, options: SplitOptions) -> pd.DataFrame:
    start, end = (spans[name].dt.tz_convert(None).dt.to_period("M") for name in ("start", "end"))
    try:
        first, last = pd.Period(options.start_month or start.min(), "M"), pd.Period(options.end_month or end.max(), "M")
    except ValueError as error:
        raise UserError(f"`data.start_month` and `data.end_month` take a month such as 2018-01: {error}") from error
    return spans[(start >= first) & (end <= last)]


def _cut_by_time(spans: pd.DataFrame, fraction: float) -> tuple[pd.DataFrame, pd.DataFrame, pd.Timestamp]:
    """The cases that end before the last `fraction` of them starts, the other cases, and that time."""
    boundary = spans["start"].sort_values().iloc[min(_find_cut_index(len(spans), fraction), len(spans) - 1)]
    return spans[spans["end"] < boundary], spans[spans["end"] >= boundary], boundary


def _require_cases(spans: pd.DataFrame, description: str) -> None:
    if len(spans) < _STRICT_MIN_CASES:
        raise UserError(
            f"The strict split leaves too few cases: it needs {_STRICT_MIN_CASES} {description}, "
            f"and finds {len(spans)}.\n"
            "Use a log that covers a longer period, a lower `data.max_duration_days`, or `data.split=temporal`."
        )
