"""The backtest: export the log at past cutoffs, train on each export, and score its open cases."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ppm_lightning.atomic_io import write_text
from ppm_lightning.data import EventLogDataModule, Timeline
from ppm_lightning.data.case_status import rewind_log
from ppm_lightning.errors import UserError
from ppm_lightning.estimators import KaplanMeier
from ppm_lightning.evaluation.forecast_backtest import FORECASTS, compute_forecast_metrics, replay_forecast
from ppm_lightning.evaluation.intervals import MIN_CASE_COUNT, compute_calibration_error, compute_mean_margin
from ppm_lightning.evaluation.worklist import WorklistBacktest, WorklistOptions, merge_small_groups, replay_worklist
from ppm_lightning.inference import Predictor
from ppm_lightning.logs import EventLog
from ppm_lightning.logs.event_log import DAY
from ppm_lightning.logs.write import write_table
from ppm_lightning.tasks import DecodeOptions, NextActivity, RemainingTime
from ppm_lightning.training.job import Job
from ppm_lightning.training.refit import start_refit
from ppm_lightning.training.run_directory import METRICS
from ppm_lightning.training.train import train

CASES, WORKLISTS = "backtest.csv", "worklists.csv"
_FIRST_CUTOFF_QUANTILE, _LAST_CUTOFF_QUANTILE = 0.5, 0.7
_COVERAGE_TOLERANCE = 0.05
_STATUS_COLUMN = "finished at the cutoff"
_PREDICTION_COLUMNS = ["status", "open_probability", "last_activity", "days_left", "days_left_low", "days_left_high"]


@dataclass
class Backtest:
    """The result of a backtest. The column `moment` holds the cutoff time.

    Attributes:
        cases: A row per cutoff and case that was open then.
        moments: A row per cutoff, with its numbers of cases.
        interval: The nominal coverage of the prediction intervals.
        notes: A message for each cutoff that was skipped, or that needed other data options.
        worklist: With deadlines or alarm costs, the cases that could still be saved.
        group_by: The column from which `cases` has its `group`, if any.
        forecasts: The weekly forecasts from the cutoffs, with the actual counts.
    """

    cases: pd.DataFrame
    moments: pd.DataFrame
    interval: float
    notes: tuple[str, ...] = ()
    worklist: WorklistBacktest | None = None
    group_by: str | None = None
    forecasts: pd.DataFrame = field(default_factory=pd.DataFrame)

    @property
    def metrics(self) -> dict[str, float]:
        """The scores, pooled over the cutoffs. Those of a group have the prefix `group/VALUE/`."""
        scores = compute_case_scores(self.cases) | {
            "status/finished_cases_called_open": int(self.moments["finished_called_open"].sum()),
            "status/expected_open_cases": float(self.moments["expected_open"].sum()),
        }
        scores |= compute_forecast_metrics(self.forecasts)
        prefixed = {"worklist": self.worklist.metrics} if self.worklist else {}
        if self.group_by:
            prefixed |= {f"group/{value}": compute_case_scores(cases) for value, cases in self.cases.groupby("group")}
            groups = self.worklist.split("group") if self.worklist else {}
            prefixed |= {f"group/{value}/worklist": group.metrics for value, group in groups.items()}
        return scores | {
            f"{prefix}/{name}": score
            for prefix, group_scores in prefixed.items()
            for name, score in group_scores.items()
            if np.isfinite(score)
        }

    @property
    def coverage_verdict(self) -> str | None:
        """Whether the intervals are "too narrow", "too wide" or "calibrated". None for fewer than 30 cases."""
        if self.cases["case_id"].nunique() < MIN_CASE_COUNT:
            return None
        metrics = compute_case_scores(self.cases)
        excess = metrics["days_left/interval_coverage"] - self.interval
        if abs(excess) <= max(metrics["days_left/interval_coverage/margin"], _COVERAGE_TOLERANCE):
            return "calibrated"
        return "too wide" if excess > 0 else "too narrow"

    def write(self, directory: Path) -> None:
        write_table(self.cases, directory / CASES)
        if self.worklist:
            write_table(
                self.worklist.rows.join(self.worklist.cases[["rank", "baseline_rank"]].astype("Int64")),
                directory / WORKLISTS,
            )
        if len(self.forecasts):
            write_table(self.forecasts, directory / FORECASTS)
        write_text(directory / METRICS, json.dumps(self.metrics, indent=2) + "\n")


@dataclass
class _Replay:
    """The rows that one cutoff adds to a `Backtest`. `counts` is its row of `moments`."""

    cases: pd.DataFrame
    counts: dict[str, Any]
    worklist: pd.DataFrame
    forecasts: pd.DataFrame


def run_backtest(
    job: Job, moments: int = 3, interval: float = 0.8, report_progress: Callable[[str], Any] = str, **options: Any
) -> Backtest:
    """Replay `moments` cutoffs, which are evenly spaced between the 50% and 70% quantiles of the event times.

    `options` are the fields of `WorklistOptions`.
    """
    if moments < 1:
        raise UserError(f"`moments` must be at least 1; got {moments}.")
    DecodeOptions(interval=interval)  # Validates `interval`.
    if RemainingTime.name not in job.module.task_names:
        raise UserError("A backtest scores the days that are left, so `model.tasks` needs remaining_time.")
    worklist_options = WorklistOptions(**options)
    worklist_options.validate(job.module.tasks, job.data.log, job.data.options)
    is_finished, bounds = job.data.statuses["is_finished"], (_FIRST_CUTOFF_QUANTILE, _LAST_CUTOFF_QUANTILE)
    quantiles = np.linspace(*bounds, moments) if moments > 1 else [sum(bounds) / 2]
    replays, notes = [], list[str]()
    for cutoff in job.data.log.events["timestamp"].quantile(quantiles, interpolation="lower").drop_duplicates():
        report_progress(f"Training on the log as it stood at {cutoff:%Y-%m-%d %H:%M}.")
        try:
            replays.append(_replay_export(job, is_finished, cutoff, interval, worklist_options, notes))
        except UserError as error:
            notes.append(f"The log as it stood at {cutoff:%Y-%m-%d %H:%M} cannot be replayed: {error}")
    if not replays:
        raise UserError(notes[-1])
    cases, worklist = pd.concat([replay.cases for replay in replays], ignore_index=True), None
    if worklist_options.has_worklist(job.module.tasks):
        rows = pd.concat([replay.worklist for replay in replays], ignore_index=True)
        worklist = WorklistBacktest(rows, worklist_options.top, worklist_options.costs)
    if worklist_options.group_by:
        merge_small_groups([cases, worklist.rows] if worklist else [cases])
    counts = pd.DataFrame([replay.counts for replay in replays])
    forecasts = pd.concat([replay.forecasts for replay in replays], ignore_index=True)
    return Backtest(cases, counts, interval, tuple(notes), worklist, worklist_options.group_by, forecasts)


def compute_case_scores(cases: pd.DataFrame) -> dict[str, float]:
    """Score rows of `Backtest.cases`. True and predicted days are clipped at the log's end, against censoring bias.

    `METRIC/margin` is the margin of the score, and `margin/METRIC` that of its difference from the baseline's.
    """
    actual, horizon = cases["true_days_left"], cases["horizon_days"]
    low, high = cases["days_left_low"].clip(upper=horizon), cases["days_left_high"].fillna(np.inf).clip(upper=horizon)
    case_scores = {"days_left/interval_coverage": actual.between(low, high)}
    continued = cases.dropna(subset="true_next_activity")
    for column_prefix, key_prefix in (("", ""), ("baseline_", "baseline/")):
        predicted = cases[f"{column_prefix}days_left"].clip(upper=horizon)
        case_scores[f"{key_prefix}days_left/mae_days"] = (predicted - actual).abs()
        if "next_activity" in cases and len(continued):
            is_correct = continued[f"{column_prefix}next_activity"] == continued["true_next_activity"]
            case_scores[f"{key_prefix}next_activity/accuracy"] = is_correct.astype(float)
    scores = {"open_cases": len(cases), "ends_beyond_the_log": int((~cases["end_is_known"]).sum())}
    margins = {}
    for name, values in case_scores.items():
        scores[name] = values.mean()
        margins[f"{name}/margin"] = compute_mean_margin(values, cases["case_id"])
        if (baseline_values := case_scores.get(f"baseline/{name}")) is not None:
            margins[f"margin/{name}"] = compute_mean_margin(values - baseline_values, cases["case_id"])
    listed = cases[cases["status"] == "open"]
    return {
        **scores,
        "late_probability/calibration_error": compute_calibration_error(listed["late_probability"], listed["was_late"]),
        "status/open_cases_found": (cases["status"] == "open").mean(),
        **{name: margin for name, margin in margins.items() if np.isfinite(margin)},
    }


def _replay_export(
    job: Job, is_finished: pd.Series, cutoff: pd.Timestamp, interval: float, options: WorklistOptions, notes: list[str]
) -> _Replay:
    log = job.data.log
    export, horizon = rewind_log(log, cutoff, job.data.options), (log.now - cutoff) / DAY
    future = log.events[log.events["timestamp"] > cutoff].groupby("case_id")
    case_ids = pd.Index(export.events["case_id"].unique(), name="case_id")
    open_ids = case_ids[case_ids.isin(future.size().index) | ~is_finished[case_ids].to_numpy()]
    if (scored_ids := open_ids.difference(log.outlier_cases, sort=False)).empty or horizon <= 0:
        raise UserError("No case was open then and continued later.")
    baseline = _predict_baseline(export.events, open_ids, cutoff).loc[scored_ids].add_prefix("baseline_")
    # The deadlines are independent of the model, and precede the log's end so that `was_late` is observed.
    quartiles = baseline["baseline_days_left"].quantile([0.25, 0.5, 0.75]).clip(0, 0.99 * horizon)
    allowed_days = np.resize(quartiles, len(scored_ids))
    deadlines = cutoff + pd.to_timedelta(pd.Series(allowed_days, scored_ids), "D").dt.round("s")

    data, changes = _build_export_data(job.data, export, open_ids)
    notes += [f"At {cutoff:%Y-%m-%d %H:%M}, {change}." for change in changes]
    export_job = job.clone(data)
    with start_refit(export_job) as finish_refit:
        result = train(export_job, write_outputs=False)
        module = finish_refit(result) if job.config.refit else export_job.module
    predictor, worklist, forecasts = Predictor.from_module(module), pd.DataFrame(), pd.DataFrame()
    try:
        forecasts = replay_forecast(predictor, data.log, log, is_finished, interval, options.calendar)
    except UserError as error:
        notes.append(f"At {cutoff:%Y-%m-%d %H:%M}, the weekly forecast was not scored: {error}")
    if options.has_worklist(predictor.tasks):
        worklist = replay_worklist(predictor, data.log, log, is_finished, open_ids, options)
        worklist.insert(0, "moment", cutoff)
    table = predictor.predict(data.log, deadline=deadlines, interval=interval).set_index("case_id")
    # A case that is taken as surely finished has 0 days left. `status/open_cases_found` scores that error, so use the
    # prediction given that the case is open, as the baseline does.
    has_ended = (table["status"] != "open") & ~table["status_uncertain"]
    idle_days = (table["as_of"] - table["last_event_time"]) / DAY
    for suffix in ("", "_low", "_high"):
        conditional_days = table[f"remaining_time_days{suffix}"] - idle_days
        table[f"days_left{suffix}"] = table[f"days_left{suffix}"].astype(float).mask(has_ended, conditional_days)

    days_left = ((future["timestamp"].max() - cutoff) / DAY).reindex(scored_ids).where(is_finished[scored_ids], horizon)
    columns = [*_PREDICTION_COLUMNS, *table.columns.intersection(["next_activity"]), "deadline", "late_probability"]
    cases = table.loc[scored_ids, columns].join(baseline)
    cases = cases.assign(true_days_left=days_left, end_is_known=is_finished[scored_ids], horizon_days=horizon)
    cases = cases.assign(true_next_activity=future["activity"].first(), was_late=days_left > allowed_days).reset_index()
    cases.insert(0, "moment", cutoff)
    counts = {
        "moment": cutoff,
        "cases": len(case_ids),
        "open": len(open_ids),
        "expected_open": table["open_probability"][case_ids].sum(),
        "finished_called_open": (table["status"][case_ids.difference(open_ids)] == "open").sum(),
    }
    return _Replay(cases.assign(**options.find_groups(export, scored_ids)), counts, worklist, forecasts)


def _predict_baseline(events: pd.DataFrame, open_ids: pd.Index, cutoff: pd.Timestamp) -> pd.DataFrame:
    """Return the Kaplan-Meier `days_left` and `next_activity` of each open case."""
    codes, activities = pd.factorize(events["activity"], sort=True)
    is_finished = ~events["case_id"].isin(open_ids).to_numpy()
    timeline = Timeline.from_events(events, cutoff).update(code=codes + 1, is_finished=is_finished)
    rows = np.flatnonzero(timeline.is_last & ~is_finished)
    distributions: dict = (
        KaplanMeier().fit_timeline(timeline).predict_distributions(timeline, rows, timeline.wait[rows])
    )
    columns = {
        "days_left": distributions[RemainingTime.name].quantile(0.5).numpy(),
        "next_activity": pd.Series(activities).reindex(distributions[NextActivity.name].values.numpy() - 1).array,
    }
    return pd.DataFrame(columns, pd.Index(timeline.case_id[rows]))


def _build_export_data(
    data: EventLogDataModule, export: EventLog, open_ids: pd.Index
) -> tuple[EventLogDataModule, list[str]]:
    """Return the data module of an earlier export, and a description of each option that had to be replaced."""
    changes = []
    # end_activities="all" describes the log's end, and not the cutoff.
    export_data = data.with_log(export, **{"end_activities": "auto"} if data.options.end_activities == "all" else {})
    if not _is_computable(lambda: export_data.statuses):
        changes.append("the export alone does not show which cases were finished, so the model was given that")
        events = export.events.assign(**{_STATUS_COLUMN: ~export.events["case_id"].isin(open_ids)})
        rule = {"column": _STATUS_COLUMN, "positive": True}
        export_data = data.with_log(replace(export, events=events), end_activities="auto", finished=rule)
    if not _is_computable(lambda: export_data.split) and _is_computable(lambda: data.split):
        changes.append("the export has too few cases for the chosen split, so the temporal split was used")
        export_data = export_data.with_log(export_data.log, split="temporal", split_column=None)
    return export_data, changes


def _is_computable(compute: Callable[[], Any]) -> bool:
    try:
        compute()
    except UserError:
        return False
    return True
