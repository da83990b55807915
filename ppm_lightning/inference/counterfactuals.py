"""Edits of a timeline that each give one property of a case its typical value.

Typical values come from the model, so they do not depend on which other cases are explained at the same time.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import pandas as pd

from ppm_lightning.data import Preprocessor, Timeline
from ppm_lightning.data.context import FEATURE_NAMES, ContextSource
from ppm_lightning.data.timeline import PREFIX, UNKNOWN
from ppm_lightning.estimators import Estimator
from ppm_lightning.formatting import format_count
from ppm_lightning.inference.detours import find_detours
from ppm_lightning.logs.event_log import add_days
from ppm_lightning.sla.clock import find_activities
from ppm_lightning.tasks import DecodeOptions, NextTime
from ppm_lightning.tasks.losses import END

_MAX_RESOURCES = 4
"""Each edit costs a pass over its case."""
_LONG_WAIT_RATIO = 1.5
"""An earlier wait, or the other cases' wait, is reported from this multiple of the typical wait."""
_MIN_BACKLOG_DAYS = 1 / 1440
_ROUTINE_RESOURCE_FRACTION = 0.9
_RECENT_WAITS_FEATURE = FEATURE_NAMES.index("latest waits after the activity")


@dataclass
class Counterfactuals:
    """Edited copies of some cases. Each array has one entry per copy.

    Attributes:
        cases: The index of the original case.
        timeline: The copies.
        wait_days: The days since the copy's last event.
        factor: What was edited, such as "amount".
        texts: What the original case has, such as "amount 9,400".
        directions: 1 where the text suggests a longer duration, -1 where it suggests a shorter one, and else 0.
        source_rows: For each event of the copies, the original event whose gap it has, unless it was shortened. By
            default the event at the same position.
        neutral_texts: The texts for effects that contradict `directions`.
    """

    cases: np.ndarray
    timeline: Timeline
    wait_days: np.ndarray
    factor: str | list[str]
    texts: list[str]
    directions: np.ndarray | None = None
    neutral_texts: list[str] | None = None
    source_rows: np.ndarray | None = None

    def choose_texts(self, effect_days: np.ndarray) -> list[str]:
        if self.directions is None or self.neutral_texts is None:
            return self.texts
        return np.where(self.directions * effect_days > 0, self.texts, self.neutral_texts).tolist()


@dataclass
class CounterfactualBuilder:
    """Builds the counterfactuals of the cases in `timeline`, which have waited `wait_days` since their last events.

    Attributes:
        milestones: The activities that count as the end of a case, so that no counterfactual adds one.
    """

    estimator: Estimator
    preprocessor: Preprocessor
    timeline: Timeline
    wait_days: np.ndarray
    milestones: tuple[str, ...] = ()

    def iterate(self) -> Iterator[Counterfactuals]:
        yield from self._shorten_current_wait()
        yield from self._shorten_longest_gap()
        yield from self._remove_detours()
        yield from self._mask_resources()
        yield from self._mask_context()
        yield from map(self._reset_attribute, self.preprocessor.encoder.attributes)

    def _predict_typical_waits(self, rows: np.ndarray) -> np.ndarray:
        """Return the median wait that the model predicts at each event, or else the median of all waiting cases."""
        if (task := self.estimator.get_task(NextTime.name)) is None:
            return np.full(len(rows), float(self.preprocessor.wait_quantiles.knots[0].median()))
        distribution = self.estimator.predict_distributions(self.timeline, rows)[task.name]
        return task.summarize(distribution, DecodeOptions())["answer"].numpy()

    def _shorten_current_wait(self) -> Iterator[Counterfactuals]:
        """The whole case shifts forward in time, so that now stays the same."""
        typical_days = self._predict_typical_waits(self.timeline.last_rows)
        if not len(cases := np.flatnonzero(self.wait_days > typical_days)):
            return
        copies, wait_days = self.timeline.take(cases), self.wait_days[cases]
        copies = copies.update(timestamp=add_days(copies.timestamp, copies.repeat(wait_days - typical_days[cases])))
        pairs = zip(wait_days, copies.activity[copies.last_rows], strict=True)
        texts = [f"waiting {format_duration(days)} after {activity}" for days, activity in pairs]
        yield Counterfactuals(cases, copies, typical_days[cases], "a long wait", texts)

    def _shorten_longest_gap(self) -> Iterator[Counterfactuals]:
        timeline = self.timeline
        rows = pd.Series(timeline.gap).groupby(timeline.repeat(timeline.starts)).idxmax().to_numpy()
        if not len(rows := rows[timeline.gap[rows] > 0]):
            return
        typical_days = self._predict_typical_waits(rows - 1)
        if not (is_long := timeline.gap[rows] > _LONG_WAIT_RATIO * typical_days).any():
            return
        rows, cases = rows[is_long], timeline.find_cases(rows[is_long])
        copies = timeline.take(cases)
        gaps = copies.gap.copy()
        gaps[copies.starts + timeline.position[rows] - 1] = typical_days[is_long]
        pairs = zip(timeline.gap[rows], timeline.activity[rows], strict=True)
        texts = [f"waited {format_duration(days)} for {activity}" for days, activity in pairs]
        yield Counterfactuals(cases, copies.with_gaps(gaps), self.wait_days[cases], "a long wait earlier", texts)

    def _remove_detours(self) -> Iterator[Counterfactuals]:
        preprocessor, timeline = self.preprocessor, self.timeline
        names = np.array([UNKNOWN, *preprocessor.encoder.activities], object)
        frequencies = [preprocessor.activity_counts.get(name, 0) for name in names]
        is_milestone = find_activities(pd.array(names, "str"), self.milestones)
        successors = [END if is_milestone[code] else code for code in preprocessor.successors]
        find = cache(partial(find_detours, successors=successors, frequencies=frequencies))
        paths = np.split(timeline.code.clip(0), timeline.starts[1:])
        detours = [(case, detour) for case, path in enumerate(paths) for detour in find(tuple(path.tolist()))]
        if not detours:
            return
        cases, lengths = np.array([(case, len(detour.codes)) for case, detour in detours]).T
        rows = np.concatenate([timeline.starts[case] + np.array(detour.sources) for case, detour in detours])
        codes, copies = np.concatenate([detour.codes for _, detour in detours]), timeline.take_rows(rows, lengths)
        resources = np.where(codes == copies.code.clip(0), copies.resource, UNKNOWN)
        copies = copies.update(code=codes, activity=pd.array(names[codes], "str"), resource=pd.array(resources, "str"))
        factors = [
            f"{names[detour.activity]} {'skipped' if detour.is_skipped else 'happened'}" for _, detour in detours
        ]
        counts = [f" {detour.count} times" if detour.count > 1 else "" for _, detour in detours]
        texts = [factor + count for factor, count in zip(factors, counts, strict=True)]
        copies = copies.with_gaps(timeline.gap[rows])
        yield Counterfactuals(cases, copies, self.wait_days[cases], factors, texts, source_rows=rows)

    def _mask_resources(self) -> Iterator[Counterfactuals]:
        timeline, vocabulary = self.timeline, self.preprocessor.encoder.vocabularies["resource"]
        is_candidate = timeline.resource.isin(list(filter(None, vocabulary))) & ~self._has_routine_resource()
        events = timeline.to_frame()[["resource", "activity"]].assign(
            case=timeline.repeat(np.arange(timeline.case_count))
        )
        latest = (
            events[is_candidate].drop_duplicates(["case", "resource"], keep="last").groupby("case").tail(_MAX_RESOURCES)
        )
        if latest.empty:
            return
        cases = latest["case"].to_numpy()
        copies = timeline.take(cases)
        is_masked = np.asarray(copies.resource == copies.repeat(latest["resource"].to_numpy()))
        is_masked = is_masked & is_candidate[copies.repeat(timeline.starts[cases]) + copies.position - 1]
        copies = copies.update(resource=pd.array(np.where(is_masked, UNKNOWN, copies.resource), "str"))
        texts = (latest["activity"] + " done by " + latest["resource"]).tolist()
        yield Counterfactuals(cases, copies, self.wait_days[cases], "who worked on it", texts)

    def _has_routine_resource(self) -> np.ndarray:
        """Return True where the resource nearly always performs the activity, and so distinguishes no case."""
        if not (history := self.preprocessor.history):
            return np.zeros(len(self.timeline), bool)
        by_resource = pd.Series(history.from_resource).value_counts().reindex(self.timeline.keys.resource).to_numpy()
        by_activity = pd.Series(history.from_activity).value_counts().reindex(self.timeline.keys.activity).to_numpy()
        return by_resource >= _ROUTINE_RESOURCE_FRACTION * by_activity

    def _mask_context(self) -> Iterator[Counterfactuals]:
        """Training masks the context at random, so without it the network predicts for the process at any time."""
        timeline, training_history = self.timeline, self.preprocessor.history
        if timeline.history is None or training_history is None:
            return
        source, keys = (
            ContextSource(timeline.history, self.preprocessor.encoder.activities),
            timeline.keys[timeline.last_rows],
        )
        recent = np.exp(source.look_up(keys, self.wait_days).numbers[:, _RECENT_WAITS_FEATURE].double().numpy())
        if not len(cases := np.flatnonzero(~np.isnan(recent))):
            return
        mean_log_waits = (
            pd.Series(training_history.log_wait, dtype=float).groupby(training_history.from_activity).mean()
        )
        recent, typical = recent[cases], np.exp(mean_log_waits.reindex(keys.activity[cases]).to_numpy())
        directions = np.select([recent > _LONG_WAIT_RATIO * typical, typical > _LONG_WAIT_RATIO * recent], [1, -1])
        directions *= np.abs(recent - typical) > _MIN_BACKLOG_DAYS
        activities = timeline.activity[timeline.last_rows[cases]].tolist()
        texts = [_format_backlog(*each) for each in zip(activities, directions, recent, typical, strict=True)]
        copies, neutral_texts = timeline.take(cases).update(history=None), list(map(_format_backlog, activities))
        yield Counterfactuals(cases, copies, self.wait_days[cases], "the backlog", texts, directions, neutral_texts)

    def _reset_attribute(self, name: str) -> Counterfactuals:
        """A number becomes the training median wherever it is present, and a category becomes unknown."""
        encoder, timeline, column = self.preprocessor.encoder, self.timeline, PREFIX + name
        values, label = timeline.attributes[column][timeline.last_rows].tolist(), name.removeprefix("case:")
        if column in encoder.numeric:
            index = encoder.number_names.index(column)
            median = (encoder.knots[index].median() * encoder.deviation[index] + encoder.mean[index]).sinh()
            cells = np.where(timeline.attributes[column] == "", "", f"{float(median):.6e}")
            values = list(map(_format_number, values))
        else:
            cells = np.full(len(timeline), UNKNOWN)
        copies = timeline.update(attributes=timeline.attributes | {column: pd.Categorical(cells)})
        texts = [f"{label} {value}" if value else f"no {label}" for value in values]
        return Counterfactuals(np.arange(timeline.case_count), copies, self.wait_days, label, texts)


def format_duration(days: float) -> str:
    """Return for example "12 days", "1.5 days", "5 hours" or "20 minutes"."""
    if 0.95 <= days < 9.95 and round(days, 1) % 1:
        return f"{days:.1f} days"
    if days >= 0.95:
        return format_count(round(days), "day")
    if 24 * days >= 1:
        return format_count(round(24 * days), "hour")
    return format_count(minutes, "minute") if (minutes := round(1440 * days)) else "under a minute"


def _format_backlog(activity: str, direction: int = 0, recent_days: float = 0, typical_days: float = 0) -> str:
    if not direction:
        return f"how other cases have lately moved on from {activity}"
    waits = f"others lately waited {format_duration(recent_days)}, usually {format_duration(typical_days)}"
    return f"{'a' if direction > 0 else 'little'} backlog after {activity} ({waits})"


def _format_number(text: str) -> str:
    try:
        number = float(text)
    except ValueError:
        return text
    return f"{number:,.0f}" if abs(number) >= 1000 else f"{number:.4g}"
