"""Monitoring: a model's accuracy and coverage on a newer log, by week, beside their reference values."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from ppm_lightning.data import Timeline
from ppm_lightning.evaluation.censoring import build_labeled_timeline
from ppm_lightning.evaluation.intervals import MIN_CASE_COUNT, compute_mean_margin
from ppm_lightning.inference import Predictor
from ppm_lightning.logs import EventLog
from ppm_lightning.logs.event_log import DAY, compute_case_spans
from ppm_lightning.tasks import DecodeOptions, NextActivity
from ppm_lightning.tasks.duration import EventTime

if TYPE_CHECKING:
    from ppm_lightning.models import MultiTaskModule

_WEEK = pd.Timedelta(weeks=1)
_MIN_RECENT_WEEKS, _MIN_RECENT_CASES = 4, 100
_MAX_TOLERATED_DROP = 0.1
"""A smaller drop in accuracy or coverage does not call for retraining, even if it is significant."""
_EVENTS_PER_CHUNK = 100_000
_WEEKLY_COLUMNS = ["week_start", "measure", "cases", "promised", "achieved", "slower", "faster"]


@dataclass
class Monitoring:
    """A model's performance after its export.

    Attributes:
        weeks: A row per week and measure: `week_start, measure, cases, promised, achieved, slower, faster`.
        scores: Each measure's reference value (`promised`), its `recent` value, the `margin` of their difference and
            whether it `has_fallen`. Also whether to `retrain`, unless there are too few cases.
    """

    weeks: pd.DataFrame
    scores: dict[str, float]


def compute_monitoring(
    held_out: Predictor,
    deployed: Predictor,
    log: EventLog,
    case_ids: pd.Index,
    export_time: pd.Timestamp,
    interval: float,
) -> Monitoring | None:
    """Compare predictions after `export_time` with those before. Return None if no later one can be decided.

    Args:
        held_out: The model whose predictions up to `export_time` give the reference values.
        deployed: The model that predicts after `export_time`: the refit of `held_out`, or that model itself.
        log: The newer log.
        case_ids: Its cases that `held_out` was not trained on.
        export_time: The end of the training log.
        interval: The nominal coverage of the prediction intervals.
    """
    checks = _check_predictions(deployed, log, case_ids, interval)
    if (checks := checks[checks["timestamp"] > export_time]).empty:
        return None
    checks = checks.assign(week=(checks["timestamp"] - export_time) // _WEEK)
    reference_case_ids = case_ids.intersection(log.events["case_id"][log.events["timestamp"] <= export_time].unique())
    reference_checks = (
        _check_predictions(held_out, log, reference_case_ids, interval) if len(reference_case_ids) else checks
    )
    reference_checks = reference_checks[reference_checks["timestamp"] <= export_time]
    weeks, scores = [], dict[str, float]()
    for measure, measure_checks in checks.groupby("measure", sort=False):
        recent = _select_recent(measure_checks)
        reference, reference_margin = _compute_reference(
            reference_checks[reference_checks["measure"] == measure], recent
        )
        weeks.append(_summarize_by_week(measure_checks, export_time).assign(measure=measure, promised=reference))
        if recent["case_id"].nunique() >= MIN_CASE_COUNT:
            actual = recent["is_correct"].mean()
            margin = np.hypot(reference_margin, compute_mean_margin(recent["is_correct"], recent["case_id"]))
            has_fallen = reference - actual > max(margin, _MAX_TOLERATED_DROP)
            values = {"promised": reference, "recent": actual, "margin": margin, "has_fallen": has_fallen}
            values["weeks"] = np.ptp(recent["week"]) + 1
            scores |= {f"{measure}/{name}": float(value) for name, value in values.items()}
            scores["retrain"] = max(scores.get("retrain", 0.0), float(has_fallen))
    scores["days_since_export"] = (log.now - export_time) / DAY
    table = pd.concat(weeks).sort_values("week_start", kind="stable", ignore_index=True)
    return Monitoring(table[_WEEKLY_COLUMNS], scores)


def estimate_export_time(module: "MultiTaskModule", log: EventLog) -> pd.Timestamp:
    """Return the later of the last event that `module` was trained on, and the start of its log's newest case.

    A checkpoint stores nothing of its test cases, so their number is derived from `test_share`.
    """
    assert module.preprocessor
    provenance, options = module.preprocessor.provenance, module.preprocessor.options
    starts = compute_case_spans(log.events)["start"].drop(log.outlier_cases, errors="ignore").sort_values(kind="stable")
    training_indexes = np.flatnonzero(~starts.index.isin(provenance.filter_new_cases(starts.index)))
    newest_start, test_case_count = starts.iloc[0] - pd.Timedelta(seconds=1), 0
    if "val/loss" in module.history and options.split != "kfold" and options.split_column is None:
        test_case_count = round(len(provenance.case_hashes) * options.test_share / (1 - options.test_share))
    if len(training_indexes):
        newest_start = starts.iloc[min(training_indexes[-1] + test_case_count, len(starts) - 1)]
    history = module.preprocessor.history
    return max(newest_start, pd.Timestamp(history.end, unit="us", tz=newest_start.tz)) if history else newest_start


def _check_predictions(predictor: Predictor, log: EventLog, case_ids: pd.Index, interval: float) -> pd.DataFrame:
    """Return a row per decidable prediction: its `measure`, whether it `is_correct`, and its `confidence`."""
    timeline = build_labeled_timeline(predictor, log)
    cases = np.flatnonzero(timeline.case_id[timeline.starts].isin(case_ids))
    chunks = np.array_split(cases, min(len(cases), 1 + timeline.lengths[cases].sum() // _EVENTS_PER_CHUNK))
    return pd.concat(
        [_check_timeline(predictor, timeline.take(chunk), interval) for chunk in chunks], ignore_index=True
    )


def _check_timeline(predictor: Predictor, timeline: Timeline, interval: float) -> pd.DataFrame:
    frame, options = timeline.to_frame(), DecodeOptions(timeline.scores_end, interval=interval)
    distributions = predictor.estimator.predict_distributions(timeline, np.arange(len(timeline)))
    events = frame[["case_id", "timestamp"]].assign(measure="", is_correct=False, slower=np.nan, faster=np.nan)
    tables = [events.head(0)]
    for task in predictor.tasks:
        if not isinstance(task, NextActivity | EventTime):
            continue
        fields = {name: values.numpy() for name, values in task.summarize(distributions[task.name], options).items()}
        actual = np.where(task.mask(frame), task.encode(frame), np.nan).astype(np.float32)
        if isinstance(task, NextActivity):
            checks = events.assign(measure=f"{task.name}/accuracy", is_correct=fields["answer"] == actual)
            tables.append(checks.assign(confidence=fields["probabilities"][:, 0])[~timeline.is_last])
            continue
        # Scoring only the observed durations would favour short ones. An interval is decidable, whatever its case
        # does, once its last finite bound has passed. A NaN upper bound is infinite.
        is_bounded = np.isfinite(fields["high"])
        is_decidable = task.compute_follow_up_days(frame) >= np.where(is_bounded, fields["high"], fields["low"])
        is_slower, is_faster = is_bounded & ~(actual <= fields["high"]), actual < fields["low"]
        checks = events.assign(measure=f"{task.name}/interval_coverage", is_correct=~is_slower & ~is_faster)
        checks = checks.assign(confidence=interval, slower=is_slower * 1.0, faster=is_faster * 1.0)
        tables.append(checks[is_decidable & ~(timeline.is_last & timeline.is_finished) & timeline.has_real_times])
    return pd.concat(tables)


def _compute_reference(reference_checks: pd.DataFrame, recent: pd.DataFrame) -> tuple[float, float]:
    """Return the value that `recent` should reach, and its margin. An interval need not exceed its nominal coverage."""
    confidence, observed = recent["confidence"].mean(), reference_checks["is_correct"].mean()
    is_coverage = recent["measure"].iloc[0].endswith("/interval_coverage")
    if reference_checks["case_id"].nunique() < MIN_CASE_COUNT or (is_coverage and observed >= confidence):
        return confidence, 0.0
    return observed, compute_mean_margin(reference_checks["is_correct"], reference_checks["case_id"])


def _select_recent(checks: pd.DataFrame) -> pd.DataFrame:
    """Return the latest 4 weeks, or as many more as 100 cases require."""
    latest_weeks = checks.groupby("case_id")["week"].max().nlargest(_MIN_RECENT_CASES)
    return checks[checks["week"] >= min(latest_weeks.min(), latest_weeks.max() + 1 - _MIN_RECENT_WEEKS)]


def _summarize_by_week(checks: pd.DataFrame, export_time: pd.Timestamp) -> pd.DataFrame:
    weeks = checks.groupby((export_time + checks["week"] * _WEEK).rename("week_start"))
    fractions = weeks[["is_correct", "slower", "faster"]].mean().rename(columns={"is_correct": "achieved"})
    return fractions.assign(cases=weeks["case_id"].nunique()).reset_index()
