"""`Preprocessor`: everything that is fitted on the data before the network sees it."""

import copy
from dataclasses import fields, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import torch

from ppm_lightning.data import case_status, schema
from ppm_lightning.data.backfill import check_backfilled_attributes
from ppm_lightning.data.context import FEATURE_NAMES, ContextQuantiles, ContextSource
from ppm_lightning.data.encoder import Encoder
from ppm_lightning.data.history import History
from ppm_lightning.data.options import DataOptions
from ppm_lightning.data.provenance import Provenance
from ppm_lightning.data.splits import Partition, Split, make_split
from ppm_lightning.data.status_model import StatusModel, Waits
from ppm_lightning.data.timeline import Timeline
from ppm_lightning.data.wait_sampling import WaitQuantiles
from ppm_lightning.logs import EventLog, read_log
from ppm_lightning.logs.attributes import convert_numbers, find_attribute, require_attributes
from ppm_lightning.logs.conventions import Conventions
from ppm_lightning.logs.event_log import CORE_COLUMNS
from ppm_lightning.logs.labels import Labels
from ppm_lightning.tasks import NextActivity
from ppm_lightning.tasks.classification import compute_group_mode
from ppm_lightning.tasks.losses import END

_COMPONENTS = {
    "conventions": Conventions,
    "encoder": Encoder,
    "status": StatusModel,
    "wait_quantiles": WaitQuantiles,
    "history": History,
    "context_quantiles": ContextQuantiles,
    "labels": Labels,
    "provenance": Provenance,
}
_STATISTICS = ("activity_counts", "max_case_length", "successors", "unknown_fractions")
_SOURCE_OPTIONS = {"case_table": None, "query": None}
"""These options belong to one export, so a checkpoint does not store them."""


class Preprocessor:
    """Fits on a log in `fit`, and applies exactly that to any log in `transform`, as in scikit-learn.

    Args:
        options: The data options, such as `attributes` and `timezone`.

    Attributes:
        conventions: How the log's cells were parsed: date order, decimal marks, lifecycle and so on.
        encoder: The vocabularies and scalers.
        status: The model of which cases are open.
        wait_quantiles: The scale of the waits.
        history: The latest training events, if the model uses context.
        context_quantiles: The scale of that context.
        labels: The outcome's classes, if one is declared.
        provenance: Checksums of the log and the cases that were fitted on.
        activity_counts: How often each activity occurs.
        max_case_length: The number of events in the longest case.
        successors: For each activity's code, the most frequent next code. 0 is the end of the case.
        unknown_fractions: For each categorical feature, the fraction of its values that are not in its vocabulary.
    """

    conventions: Conventions
    encoder: Encoder
    status: StatusModel
    wait_quantiles: WaitQuantiles
    history: History | None
    context_quantiles: ContextQuantiles | None
    labels: Labels | None
    provenance: Provenance
    activity_counts: dict[str, int]
    max_case_length: int
    successors: list[int]
    unknown_fractions: dict[str, float]

    def __init__(self, **options: Any) -> None:
        self.options = DataOptions().with_changes(options)
        self.conventions = Conventions()
        self._declared_ends: list = self.options.end_activities if isinstance(self.options.end_activities, list) else []

    @property
    def feature_names(self) -> dict[str, list[str]]:
        """The column names of a batch's `codes`, its `numbers` and the numbers of its `context`."""
        context = FEATURE_NAMES if self.context_quantiles else []
        return {"codes": self.encoder.code_names, "numbers": self.encoder.number_names, "context": context}

    def with_options(self, options: DataOptions) -> Self:
        """Return a copy that reads and splits by other options."""
        other = copy.copy(self)
        other.options = options
        return other

    def read(self, source: Any) -> EventLog:
        """Read a path, a DataFrame or a pm4py log. After `fit`, ambiguous cells are parsed as in the training log."""
        if isinstance(source, EventLog):
            return source
        return read_log(source, self.options, schema.strip_number_formats(self.conventions))

    def fit(self, log: Any, split: Split | None = None) -> Self:
        """Fit on the training cases of `split`, or else on all cases."""
        return self._fit(self.read(log), split, previous=None)

    def extend(self, previous: Self, log: EventLog, split: Split) -> Self:
        """Return a copy for a warm start on its own `log`, which also has the values and the cases of `previous`."""
        return copy.copy(self)._fit(log, split, previous)

    def transform(self, log: Any, history: History | None = None, validate: bool = True) -> Timeline:
        """Return the timeline of a log's cases, to be predicted at their last events.

        Args:
            log: A path, a DataFrame, a pm4py log or an `EventLog`.
            history: The source of inter-case features. By default `build_history(log)`.
            validate: Call `validate_schema` first.
        """
        log = self.read(log)
        if validate:
            self.validate_schema(log)
        timeline = self.build_timeline(log)
        return timeline.update(history=history or self._choose_history(timeline))

    def build_timeline(
        self, log: EventLog, partition: Partition | None = None, now: pd.Timestamp | None = None
    ) -> Timeline:
        """Return a timeline without a history: of `partition` as of `now`, or else of the whole log for predicting."""
        events = schema.normalize_values(partition.events if partition else log.events, self.conventions, self.encoder)
        timeline = self._encode_activities(log, events, now or log.now, self.encoder.attributes)
        timeline, is_final = self._add_status(timeline, events, partition)
        return self._add_outcomes(timeline, events, is_final)

    def build_history(self, log: Any) -> History | None:
        """Return the stored history, extended by `log` if that shows the whole process. None without context."""
        return self.transform(log).history

    def extend_history(self, log: EventLog, events: pd.DataFrame, now: pd.Timestamp) -> History | None:
        """Return the stored history with these `events` of `log`. None without context."""
        if not (self.history and self.options.context):
            return None
        events = schema.normalize_values(events[CORE_COLUMNS], Conventions(), self.encoder)
        return Timeline.from_events(events, now, outlier_cases=log.outlier_cases).build_history().merge(self.history)

    def validate_schema(self, log: EventLog) -> None:
        """Raise if `log` lacks a feature, or if its values or end activities do not match the training log's."""
        schema.validate_features(log, self.encoder, self.unknown_fractions)
        case_status.check_end_activities(self.options, log.events, [*self.encoder.activities, *self._declared_ends])

    def has_same_encoding(self, other: "Preprocessor") -> bool:
        return self.encoder is other.encoder or self.encoder.signature == other.encoder.signature

    def state_dict(self) -> dict[str, Any]:
        """Return plain values and tensors, which load without running code."""
        return {
            "options": self.options.describe() | _SOURCE_OPTIONS,
            **{
                name: _serialize_fields(component) if (component := getattr(self, name)) else None
                for name in _COMPONENTS
            },
            **{name: getattr(self, name) for name in _STATISTICS},
        }

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> Self:
        preprocessor = cls(**state["options"])
        vars(preprocessor).update({name: state[name] and build(**state[name]) for name, build in _COMPONENTS.items()})
        vars(preprocessor).update({name: state[name] for name in _STATISTICS})
        return preprocessor

    def _choose_history(self, timeline: Timeline) -> History | None:
        if not (self.history and self.context_quantiles and self.options.context):
            return None
        finished_count = int(timeline.is_finished[timeline.last_rows].sum())
        if not self.context_quantiles.has_enough_finished_cases(finished_count, len(timeline)):
            return self.history
        return timeline.build_history().merge(self.history)

    def _encode_activities(
        self, log: EventLog, events: pd.DataFrame, now: pd.Timestamp, attributes: list[str]
    ) -> Timeline:
        timeline = Timeline.from_events(events, now, attributes, log.outlier_cases)
        return timeline.update(code=self.encoder.encode_activities(timeline.activity))

    def _add_status(
        self, timeline: Timeline, events: pd.DataFrame, partition: Partition | None
    ) -> tuple[Timeline, np.ndarray]:
        """Also return whether each case's outcome is final."""
        is_predicting = partition is None
        declared = case_status.find_declared_finished(events, timeline.last_rows, self.options, is_predicting)
        if declared is None:
            open_probability, is_final = case_status.estimate_status(timeline, self.status, is_predicting)
        else:
            open_probability, is_final = 1.0 - declared, declared
        timeline = timeline.update(
            open_probability=timeline.repeat(open_probability.astype(np.float32)),
            is_finished=timeline.repeat(open_probability < 0.5),
            in_window=partition.mask if partition else timeline.is_last,
            scores_end=self.options.scores_end,
        )
        return timeline, is_final

    def _add_outcomes(self, timeline: Timeline, events: pd.DataFrame, is_case_final: np.ndarray) -> Timeline:
        if self.labels is None:
            return timeline
        classes, is_final = self.labels.encode(events, self.options.outcome if callable(self.options.outcome) else None)
        is_decided = is_final | (timeline.is_last & timeline.repeat(is_case_final))
        is_target = timeline.is_finished & (self.options.keep_decided | ~is_decided)
        return timeline.update(
            outcome=np.where(is_target, timeline.repeat(classes[timeline.last_rows]), np.nan),
            decided_outcome=np.where(is_decided, classes, np.nan),
        )

    def _fit(self, log: EventLog, split: Split | None, previous: Self | None) -> Self:
        options, split = self.options, split or make_split(Partition.from_events(log.events))
        log.require_times()
        case_status.check_declared_ends(options, log.events)
        require_attributes(log, options.attributes or [])
        train, now = split["train"], get_training_cutoff(log, split)
        features = (
            previous.encoder.attributes if previous and options.attributes is None else self._select_features(log)
        )
        summed_columns = [rule.reads for rule in options.rules if rule.aggregate]
        converted = convert_numbers(replace(log, events=train.events), features + summed_columns)
        self.conventions, events = converted.conventions, converted.events
        events = schema.normalize_values(events, Conventions(), previous.encoder) if previous else events
        timeline = Timeline.from_events(events, now, features, log.outlier_cases)
        self.encoder = Encoder.fit(timeline)
        if previous:
            vocabularies = {name: previous.encoder.vocabularies.get(name, []) for name in self.encoder.vocabularies}
            self.encoder = replace(self.encoder, vocabularies=vocabularies).extend(timeline)
        timeline = observed = timeline.update(code=self.encoder.encode_activities(timeline.activity))
        if len(validation_events := split["validation"].events):  # The newest cases best show the current process.
            observed_events = pd.concat([events[CORE_COLUMNS], validation_events[CORE_COLUMNS]], ignore_index=True)
            observed = self._encode_activities(log, observed_events, now, attributes=[])
        self.status = StatusModel.fit(Waits.from_timeline(observed, skips_outliers=True), len(self.encoder.activities))
        timeline, _ = self._add_status(timeline, events, train)
        self._check_attributes(log)

        self.provenance = Provenance.from_split(log, split, options)
        self.wait_quantiles = WaitQuantiles.fit(timeline.to_frame())
        if previous:
            self.provenance, self.labels = self.provenance.merge(previous.provenance), self.labels or previous.labels
        else:
            self.labels = self._fit_labels(log, events[timeline.is_finished])
        self.history = self.context_quantiles = None
        if options.context:
            self._fit_context(observed.build_history(), timeline)
        self.activity_counts = timeline.to_frame()["activity"].value_counts().to_dict()
        self.max_case_length, self.successors = int(timeline.lengths.max()), _find_successors(timeline.to_frame())
        self.unknown_fractions = schema.compute_unknown_fractions(timeline.to_frame(), self.encoder)
        return self

    def _check_attributes(self, log: EventLog) -> None:
        """Raise if a feature is backfilled. This reads all cases, since the open ones are mostly in the test split."""
        if self.encoder.attributes:
            timeline = self._encode_activities(log, log.events, log.now, self.encoder.attributes)
            timeline, _ = self._add_status(timeline, log.events, Partition.from_events(log.events))
            check_backfilled_attributes(timeline, self.encoder.numeric)

    def _fit_context(self, history: History, timeline: Timeline) -> None:
        source = ContextSource(history, self.encoder.activities)
        self.context_quantiles = ContextQuantiles.fit(source, timeline, self.wait_quantiles.max_wait_days)
        self.history = history.anonymize_latest()

    def _select_features(self, log: EventLog) -> list[str]:
        """Return the `attributes` option without the column that is the outcome."""
        rule = self.options.rule
        label_column = rule.find_column(log.events) if rule and rule.column else None
        return [name for name in self.options.attributes or [] if find_attribute(log.attributes, name) != label_column]

    def _fit_labels(self, log: EventLog, finished_events: pd.DataFrame) -> Labels | None:
        if self.options.rule:
            self.options.rule.check(log.events)
        return Labels.fit(self.options.outcome, finished_events) if self.options.outcome else None


def get_training_cutoff(log: EventLog, split: Split) -> pd.Timestamp:
    """Return the time at which training cases are judged open. The log's end would depend on the test cases."""
    times = pd.concat([split[name].events[["timestamp"]] for name in ("train", "validation")])
    return replace(log, events=times).now


def _find_successors(timeline: pd.DataFrame) -> list[int]:
    task = NextActivity()
    modes = compute_group_mode(pd.Series(task.encode(timeline)).where(task.mask(timeline)), timeline["code"])
    return modes.reindex(range(timeline["code"].max() + 1), fill_value=END).astype(int).tolist()


def _serialize_fields(instance: Any) -> dict[str, Any]:
    values = {field.name: getattr(instance, field.name) for field in fields(instance)}
    return {name: torch.from_numpy(value) if isinstance(value, np.ndarray) else value for name, value in values.items()}
