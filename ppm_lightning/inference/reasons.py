"""Explanations: by how much a prediction would differ if one property of the case had its typical value."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from ppm_lightning.data import Preprocessor, Timeline
from ppm_lightning.data.history import MICROSECONDS_PER_DAY, to_microseconds
from ppm_lightning.data.timeline import expand_ranges
from ppm_lightning.distributions import Distribution
from ppm_lightning.estimators import Estimator
from ppm_lightning.formatting import format_count
from ppm_lightning.inference.counterfactuals import CounterfactualBuilder, Counterfactuals, format_duration
from ppm_lightning.inference.deadlines import Allowances, compute_late_probability
from ppm_lightning.sla import Clock
from ppm_lightning.tasks import DecodeOptions, Outcome, RemainingTime, Task

type _Fields = dict[str, np.ndarray]

REASON_COUNT = 3
NO_REASON = "nothing unusual"
IMPORTANCE_COLUMNS = ["task", "factor", "share", "size", "raises", "example", "cases"]
_SIZE_COLUMNS = ["late_effect", "effect", "lost"]
_EVENTS_PER_CHUNK = 100_000
# Smaller effects are mostly the network's noise.
_MIN_RELATIVE_EFFECT, _MIN_EFFECT_DAYS, _MIN_EFFECT_PROBABILITY = 0.1, 1 / 1440, 0.02
_MIN_LATE_EFFECT = 0.05
_MIN_AT_RISK_PROBABILITY = 0.5
"""From this late probability, a case without an unusual property has its deadline as its reason."""
_MIN_LOST_FRACTION = 0.25
"""Time that a case has already lost is reported from this fraction of its expected duration."""
# The sample bounds the cost of `compute_importance` on any log.
_MAX_SAMPLE_CASES, _MAX_SAMPLE_EVENTS = 200, 1500


def get_explained_tasks(tasks: list[Task], time_task_name: str = RemainingTime.name) -> list[Task]:
    return [task for name in (time_task_name, Outcome.name) for task in tasks if task.name == name]


def build_reason_columns(
    estimator: Estimator,
    preprocessor: Preprocessor,
    timeline: Timeline,
    wait_days: np.ndarray,
    allowances: Allowances,
    cases: np.ndarray,
) -> dict[str, np.ndarray]:
    """Return `reason_1` and so on, with a row per case of `timeline`. Only `cases` get reasons."""
    chunks = np.split(cases, 1 + np.flatnonzero(np.diff(timeline.lengths[cases].cumsum() // _EVENTS_PER_CHUNK)))
    tasks = get_explained_tasks(estimator.tasks, allowances.task_name)
    texts = {task.name: np.full((timeline.case_count, REASON_COUNT), "", object) for task in tasks}
    for chunk in filter(len, chunks):
        excerpt, chunk_allowances = timeline.take(chunk), allowances.take(chunk)
        effects = compute_effects(estimator, preprocessor, excerpt, wait_days[chunk], chunk_allowances)
        for task in tasks:
            default_texts = np.full(len(chunk), NO_REASON, object)
            if task.name == allowances.task_name and not np.isnan(chunk_allowances.days).all():
                default_texts[:] = _describe_deadlines(estimator, task, excerpt, wait_days[chunk], chunk_allowances)
            texts[task.name][chunk, 0] = np.where(_is_undecided(task, excerpt, chunk_allowances), default_texts, "")
            top = effects[effects["task"] == task.name].groupby("case").head(REASON_COUNT)
            texts[task.name][chunk[top["case"]], top.groupby("case").cumcount()] = [
                f"{row.text}: {_format_sizes(task.name, row.effect, row.lost, row.late_effect, allowances.clock)}"
                for row in top.itertuples()
            ]
    return {
        f"{prefix}reason_{rank + 1}": texts[task.name][:, rank]
        for prefix, task in zip(("", "outcome_"), tasks, strict=False)
        for rank in range(REASON_COUNT)
    }


def compute_effects(
    estimator: Estimator,
    preprocessor: Preprocessor,
    timeline: Timeline,
    wait_days: np.ndarray,
    allowances: Allowances,
) -> pd.DataFrame:
    """Return the notable effects in descending size, each with its `task`, `case`, `factor` and `text`.

    An `effect` is the actual minus the counterfactual prediction, in days left or in the outcome's probability. Rows
    with an effect of 0 come last, and are notable for the days that the case has already `lost`.

    In a case with a deadline, `effect` is the whole delay, including the days already lost, and is always positive.
    Its rows are sorted first by `late_effect`, the increase in the probability of being late.
    """
    tables = list(_iterate_effects(estimator, preprocessor, timeline, wait_days, allowances))
    if not tables:
        sizes = dict.fromkeys(_SIZE_COLUMNS, 0.0)
        return pd.DataFrame({"task": "", "case": 0, "factor": "", "text": "", **sizes}, index=[])
    return pd.concat(tables).sort_values(_SIZE_COLUMNS, key=np.abs, ascending=False, kind="stable", ignore_index=True)


def compute_importance(estimator: Estimator, preprocessor: Preprocessor, timeline: Timeline) -> pd.DataFrame:
    """Aggregate the effects of a sample of cases, each cut at a random time, by task and factor.

    A factor is a reason for a `share` of the sampled `cases`. Among those it has a mean `size`, `raises` the prediction
    of a fraction, and has its largest effect in the `example`. Rows are in descending order of `share` * `size`.
    """
    sample = _sample_open_cases(timeline) if get_explained_tasks(estimator.tasks) else None
    if sample is None:
        return pd.DataFrame(columns=IMPORTANCE_COLUMNS)
    no_deadlines = Allowances.build_unlimited(sample[0].case_count)
    case_counts = {task.name: int(_is_undecided(task, sample[0], no_deadlines).sum()) for task in estimator.tasks}
    effects = compute_effects(estimator, preprocessor, *sample, no_deadlines).query("effect != 0")
    if effects.empty:
        return pd.DataFrame(columns=IMPORTANCE_COLUMNS)
    effects = effects.drop_duplicates(["task", "case", "factor"])
    effects = effects.assign(size=effects["effect"].abs(), raises=effects["effect"] > 0)
    table = effects.groupby(["task", "factor"], as_index=False).agg(
        count=("case", "size"), size=("size", "mean"), raises=("raises", "mean"), example=("text", "first")
    )
    table["cases"] = table["task"].map(case_counts)
    table["share"] = table["count"] / table["cases"]
    order = (table["share"] * table["size"]).sort_values(ascending=False, kind="stable").index
    return table.loc[order, IMPORTANCE_COLUMNS]


def format_effect(task_name: str, effect: float, clock: Clock | None = None) -> str:
    size = f"{abs(100 * effect):.0f} points" if task_name == Outcome.name else _format_clock_time(abs(effect), clock)
    return ("+" if effect > 0 else "-") + size


def _iterate_effects(
    estimator: Estimator,
    preprocessor: Preprocessor,
    timeline: Timeline,
    wait_days: np.ndarray,
    allowances: Allowances,
) -> Iterator[pd.DataFrame]:
    tasks = get_explained_tasks(estimator.tasks, allowances.task_name)
    distributions = estimator.predict_distributions(timeline, timeline.last_rows, wait_days)
    actual = {task.name: _summarize(task, distributions[task.name], allowances.days) for task in tasks}
    clock, calendar_ages = allowances.clock, timeline.elapsed[timeline.last_rows] + wait_days
    ages = _ClockAges(allowances, timeline, wait_days) if clock else None
    actual_ages = ages.actual if ages else calendar_ages
    for edit in CounterfactualBuilder(
        estimator, preprocessor, timeline, wait_days, clock.until if clock else ()
    ).iterate():
        cases, copies, allowed_days = edit.cases, edit.timeline, allowances.days[edit.cases]
        # The copy is younger by `lost_days`, so it has that much longer until its deadline.
        lost_days = actual_ages[cases] - (
            ages.compute_edited(edit) if ages else copies.elapsed[copies.last_rows] + edit.wait_days
        )
        distributions = estimator.predict_distributions(copies, copies.last_rows, edit.wait_days)
        for task in tasks:
            before = {name: values[cases] for name, values in actual[task.name].items()}
            after = _summarize(task, distributions[task.name], allowed_days + lost_days)
            if task.name == Outcome.name:
                effect = _compare_outcomes(before, after)
                table = pd.DataFrame({"text": edit.texts, "late_effect": 0.0, "effect": effect, "lost": 0.0})
            else:
                table = _compare_durations(before, after, lost_days, actual_ages[cases], ~np.isnan(allowed_days))
                table["text"] = edit.choose_texts(before["answer"] - after["answer"])
            is_notable = table[_SIZE_COLUMNS].any(axis=1) & _is_undecided(task, timeline, allowances)[cases]
            yield table.assign(task=task.name, case=cases, factor=edit.factor)[is_notable]


class _ClockAges:
    """The days that cases and their counterfactuals have used on an SLA's clock.

    A counterfactual shifts events in time, possibly into a weekend. So each of its gaps is measured where it began in
    the actual case, and only the edited gaps change the result.
    """

    def __init__(self, allowances: Allowances, timeline: Timeline, wait_days: np.ndarray) -> None:
        assert allowances.clock
        self._working_time, self._timezone, self._timeline = (
            allowances.clock.working_time,
            allowances.timezone,
            timeline,
        )
        self._readings = allowances.clock.compute_readings(timeline, allowances.timezone)
        last_rows = timeline.last_rows
        self.actual = self._readings.used[last_rows] / MICROSECONDS_PER_DAY + self._measure_waits(last_rows, wait_days)

    def compute_edited(self, edit: Counterfactuals) -> np.ndarray:
        timeline, copies, rows = self._timeline, edit.timeline, edit.source_rows
        if rows is None:
            rows = expand_ranges(timeline.starts[edit.cases], copies.lengths)
        gaps = self._measure_waits(rows - (timeline.position[rows] > 1), copies.gap)
        return np.add.reduceat(gaps, copies.starts) + self._measure_waits(
            timeline.last_rows[edit.cases], edit.wait_days
        )

    def _measure_waits(self, rows: np.ndarray, days: np.ndarray) -> np.ndarray:
        starts = self._readings.times[rows]
        durations = self._working_time.measure_durations(starts, starts + to_microseconds(days), self._timezone)
        return durations * self._readings.is_running[rows] / MICROSECONDS_PER_DAY


def _summarize(task: Task, distribution: Distribution, allowed_days: np.ndarray) -> _Fields:
    fields = {name: values.numpy() for name, values in task.summarize(distribution, DecodeOptions()).items()}
    if task.name != Outcome.name:
        fields["late"] = compute_late_probability(distribution, allowed_days)
    return fields


def _compare_outcomes(before: _Fields, after: _Fields) -> np.ndarray:
    """Return the change in the probability of the positive class, or else of the predicted class; 0 if it is small."""
    classes = 1 if before["probabilities"].shape[1] == 2 else before["answer"]
    effect = (before["probabilities"] - after["probabilities"])[np.arange(len(before["answer"])), classes]
    return effect * (np.abs(effect) >= _MIN_EFFECT_PROBABILITY)


def _compare_durations(
    before: _Fields, after: _Fields, lost_days: np.ndarray, ages: np.ndarray, has_deadline: np.ndarray
) -> pd.DataFrame:
    """Return the `_SIZE_COLUMNS`, with 0 for each size that is too small to report."""
    days_left, effect = before["answer"], before["answer"] - after["answer"]
    min_effect = np.maximum(_MIN_RELATIVE_EFFECT * days_left, _MIN_EFFECT_DAYS)
    min_lost = np.maximum(_MIN_LOST_FRACTION * (ages + days_left), _MIN_EFFECT_DAYS)
    # The late probability saturates at 0 and 1, so a delay is also reported by its size relative to the whole case.
    delay, late_effect = effect + lost_days, np.nan_to_num(before["late"] - after["late"])
    late_effect *= (late_effect >= _MIN_LATE_EFFECT) & (delay >= min_effect)
    is_delay = (late_effect > 0) | (delay >= min_effect + _MIN_RELATIVE_EFFECT * ages)
    return pd.DataFrame(
        {
            "late_effect": late_effect,
            "effect": np.where(has_deadline, delay * is_delay, effect * (np.abs(effect) >= min_effect)),
            "lost": lost_days * ((lost_days > min_lost) & ~has_deadline),
        }
    )


def _describe_deadlines(
    estimator: Estimator, task: Task, timeline: Timeline, wait_days: np.ndarray, allowances: Allowances
) -> list[str]:
    """Return each case's reason for when no property of it is unusual."""
    distribution = estimator.predict_distributions(timeline, timeline.last_rows, wait_days)[task.name]
    allowed_days, clock = allowances.days, allowances.clock
    fields, texts = _summarize(task, distribution, allowed_days), []
    for days_left, late_probability, allowed in zip(fields["answer"], fields["late"], allowed_days, strict=True):
        if late_probability >= _MIN_AT_RISK_PROBABILITY:
            due = f"{'due in' if allowed >= 0 else 'overdue by'} {_format_clock_time(abs(allowed), clock)}"
            texts.append(f"tight deadline: {due}, with about {_format_clock_time(float(days_left), clock)} to go")
        else:
            texts.append(NO_REASON)
    return texts


def _is_undecided(task: Task, timeline: Timeline, allowances: Allowances) -> np.ndarray:
    if task.name != Outcome.name:
        return allowances.is_pending
    if timeline.decided_outcome is None:
        return np.ones(timeline.case_count, bool)
    return ~(timeline.decided_outcome[timeline.last_rows] >= 0)


def _format_sizes(task_name: str, effect: float, lost_days: float, late_effect: float, clock: Clock | None) -> str:
    parts = [
        format_effect(task_name, effect, clock) if effect else "",
        f"{_format_clock_time(lost_days, clock)} lost" if lost_days else "",
        f"late risk +{100 * late_effect:.0f} points" if late_effect else "",
    ]
    return ", ".join(filter(None, parts))


def _format_clock_time(days: float, clock: Clock | None) -> str:
    """With working hours, a day of 24 hours on the clock would be mistaken for a working day."""
    if clock is None or clock.working_time.is_continuous or 24 * days < 1:
        return format_duration(days)
    if clock.working_time.hours is None and days >= 1:
        return format_duration(days).replace("day", "working day")
    return format_count(round(24 * days), "working hour")


def _sample_open_cases(timeline: Timeline) -> tuple[Timeline, np.ndarray] | None:
    """Return some cases as of a random time between their first and last events, and the days waited at that time."""
    rng, can_wait = np.random.default_rng(0), (timeline.lengths > 1) & timeline.has_real_times[timeline.starts]
    if not can_wait.any():
        return None
    sample = timeline.take(rng.permutation(np.flatnonzero(can_wait))[:_MAX_SAMPLE_CASES])
    ages = rng.random(sample.case_count) * sample.duration[sample.starts]
    lengths = np.add.reduceat((sample.elapsed <= sample.repeat(ages)) & ~sample.is_last, sample.starts, dtype=int)
    kept = np.flatnonzero(lengths.cumsum() - lengths < _MAX_SAMPLE_EVENTS)
    prefixes = sample.truncate(lengths).take(kept)
    return prefixes, ages[kept] - prefixes.elapsed[prefixes.last_rows]
