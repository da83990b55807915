"""Backtesting a worklist: whether its first cases are the ones that went on to miss, and what its alarms would cost.

A miss is a breached deadline or, without deadlines, the outcome's positive class.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from ppm_lightning.calendars import parse_country
from ppm_lightning.data import Timeline
from ppm_lightning.errors import UserError
from ppm_lightning.evaluation.censoring import build_labeled_timeline
from ppm_lightning.evaluation.intervals import compute_calibration_error, compute_mean_margin
from ppm_lightning.inference import Predictor
from ppm_lightning.inference.alarms import AlarmCosts, check_alarm_target, find_preventable_cases, get_risk_column
from ppm_lightning.inference.deadlines import Deadline, compute_deadlines
from ppm_lightning.inference.kept_columns import add_kept_columns
from ppm_lightning.inference.sla_deadlines import summarize_clocks
from ppm_lightning.logs import EventLog, ReadOptions
from ppm_lightning.logs.text import as_text
from ppm_lightning.tasks import Outcome, Task
from ppm_lightning.tasks.sla_time import get_trained_sla

DEFAULT_TOP = 50
_MAX_GROUP_COUNT = 20
_RESAMPLE_COUNT, _NORMAL_QUANTILE = 1000, 1.96
_THRESHOLDS = (-np.inf, 0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.5, 0.7, 0.9, np.inf)


@dataclass(frozen=True, eq=False)
class WorklistOptions:
    """What a backtest scores besides the days left. `deadline`, `calendar` and the costs are as in `Predictor.predict`.

    Attributes:
        group_by: A column by whose values the scores are also broken down.
        top: The number of cases that are taken from each cutoff's list. By default 50, or half of a shorter list.
    """

    deadline: Deadline | None = None
    calendar: str | None = None
    group_by: str | None = None
    top: int | None = None
    alarm_cost: float | None = None
    miss_cost: float | None = None

    @property
    def costs(self) -> AlarmCosts | None:
        return AlarmCosts.from_options(self.alarm_cost, self.miss_cost)

    def has_worklist(self, tasks: list[Task]) -> bool:
        return self.deadline is not None or get_trained_sla(tasks) is not None or self.costs is not None

    def validate(self, tasks: list[Task], log: EventLog, read_options: ReadOptions) -> None:
        """Raise `UserError` for options that would otherwise fail only after a training."""
        has_sla = get_trained_sla(tasks) is not None
        if self.top is not None and self.top < 1:
            raise UserError(f"`top` must be at least 1; got {self.top}.")
        if self.top and not self.has_worklist(tasks):
            raise UserError("`top` needs `sla`, `deadline`, or `alarm_cost` with an outcome.")
        if self.costs and not any(isinstance(task, Outcome) for task in tasks):
            check_alarm_target(tasks, has_deadlines=has_sla or self.deadline is not None)
        if self.calendar:
            parse_country(self.calendar)
        if self.deadline is not None:
            if has_sla:
                raise UserError("Set either `sla` or `deadline`, not both.")
            timeline = Timeline.from_events(log.events, log.now)
            compute_deadlines(self.deadline, log, read_options, timeline, self.calendar)
        self.find_groups(log, pd.Index([]))

    def find_groups(self, log: EventLog, case_ids: pd.Index) -> dict[str, np.ndarray]:
        """Return the column `group`, with each case's latest value of `group_by` in `log`, if that is set."""
        if self.group_by is None:
            return {}
        try:
            values = add_kept_columns(pd.DataFrame({"case_id": case_ids}), log, self.group_by).iloc[:, 1]
        except UserError as error:
            raise UserError(str(error).replace("`keep_columns`", "`group_by`")) from None
        return {"group": as_text(values).replace("", "(empty)").to_numpy()}


@dataclass
class WorklistBacktest:
    """The worklists of all cutoffs, with what happened afterwards.

    Attributes:
        rows: A row per cutoff (`moment`) and case that could still be saved, with its `probability` of a miss, and
            `missed` as 1 or 0, or NaN if the log does not show that. `deadline` is absent if the miss is an outcome.
            `is_listed` is false for an open case that the worklist omitted as finished. Those are only counted:
            selecting cases by their true status would bias the scores.
        top: As in `WorklistOptions`.
    """

    rows: pd.DataFrame
    top: int | None = None
    costs: AlarmCosts | None = None

    @property
    def has_deadlines(self) -> bool:
        return "deadline" in self.rows

    @cached_property
    def cases(self) -> pd.DataFrame:
        """The scored `rows`, with their `rank` in the model's order and `baseline_rank`, from 1 at each cutoff."""
        cases = self.rows[self.rows["is_listed"]].dropna(subset=["probability", "missed"])
        by_baseline = cases.sort_values("deadline" if self.has_deadlines else "case_start", kind="stable")
        by_model = by_baseline.sort_values("probability", ascending=False, kind="stable")
        return cases.assign(
            rank=by_model.groupby("moment").cumcount() + 1, baseline_rank=by_baseline.groupby("moment").cumcount() + 1
        )

    @cached_property
    def top_counts(self) -> pd.Series:
        """The number of cases taken at each cutoff. Any order finds the same in a whole list, hence the half."""
        sizes = self.cases.groupby("moment").size()
        return sizes.clip(upper=self.top) if self.top else ((sizes + 1) // 2).clip(upper=DEFAULT_TOP)

    @cached_property
    def metrics(self) -> dict[str, float]:
        """`METRIC/margin` is the margin of a score, and `margin/METRIC` that of its difference from the baseline's."""
        cases, omitted = self.cases, self.rows[~self.rows["is_listed"]]
        counts: dict[str, float] = {
            "cases": len(cases),
            "misses": int(cases["missed"].sum()),
            "unknown_cases": len(self.rows) - len(omitted) - len(cases),
            "omitted_cases": len(omitted),
            "omitted_misses": int(omitted["missed"].sum()),
        }
        if cases.empty:
            return counts
        probability, missed = cases["probability"], cases["missed"]
        hits, baseline_hits = self._resample_hits()
        scores = {
            "expected_misses": float(probability.sum()),
            "top_cases": int(self.top_counts.sum()),
            "top_misses": int(hits[0]),
            "baseline/top_misses": int(baseline_hits[0]),
            "top_misses/margin": _NORMAL_QUANTILE * hits[1:].std(),
            "baseline/top_misses/margin": _NORMAL_QUANTILE * baseline_hits[1:].std(),
            "margin/top_misses": _NORMAL_QUANTILE * (hits - baseline_hits)[1:].std(),
            "brier_score": ((probability - missed) ** 2).mean(),
            "baseline/brier_score": missed.var(ddof=0),
            "calibration_error": compute_calibration_error(probability, missed),
        }
        if self.costs:
            costs = {"cost": self._compute_costs(self.costs.threshold)}
            costs |= {"cost_of_all": self._compute_costs(-np.inf), "cost_of_none": self._compute_costs(np.inf)}
            scores["alarms"] = int((probability > self.costs.threshold).sum())
            scores |= {name: values.sum() for name, values in costs.items()}
            saving = min(costs["cost_of_all"], costs["cost_of_none"], key=np.sum) - costs["cost"]
            scores["margin/cost"] = len(cases) * compute_mean_margin(saving, cases["case_id"])
        return counts | {name: score for name, score in scores.items() if np.isfinite(score)}

    def split(self, column: str) -> dict[object, "WorklistBacktest"]:
        """Return a backtest for each value of `column`, in which the cases are ranked among themselves."""
        return {value: WorklistBacktest(rows, self.top, self.costs) for value, rows in self.rows.groupby(column)}

    def compute_gain_curves(self) -> pd.DataFrame:
        """Return the misses among the first k cases of all cutoffs, by k: in both orders, and in a random one."""
        cases = self.cases
        gains = {
            "model": cases["missed"].groupby(cases["rank"]).sum(),
            "baseline": cases["missed"].groupby(cases["baseline_rank"]).sum(),
            "random": cases.groupby("moment")["missed"].transform("mean").groupby(cases["rank"]).sum(),
        }
        return pd.DataFrame(gains).reindex(range(cases["rank"].max() + 1), fill_value=0).cumsum()

    def compute_cost_curve(self, thresholds: np.ndarray | None = None) -> pd.DataFrame:
        """Return the alarms, the misses without an alarm and the total cost for each threshold."""
        assert self.costs
        cases, rows = self.cases, []
        for threshold in sorted({*_THRESHOLDS, self.costs.threshold}) if thresholds is None else thresholds:
            has_alarm = cases["probability"] > threshold
            unprevented_count = int(cases["missed"][~has_alarm].sum())
            rows.append((threshold, has_alarm.sum(), unprevented_count, self._compute_costs(threshold).sum()))
        return pd.DataFrame(rows, columns=["threshold", "alarms", "unprevented_misses", "cost"])

    def _compute_costs(self, threshold: float) -> pd.Series:
        assert self.costs
        miss_costs = self.cases["missed"] * float(self.costs.miss_cost)
        return miss_costs.mask(self.cases["probability"] > threshold, self.costs.alarm_cost)

    def _resample_hits(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the misses in the top of both orders: as observed, and then in Poisson bootstrap samples of cases."""
        cases, rank_names = self.cases, ["rank", "baseline_rank"]
        # No sample reaches further down a list than this.
        cases = cases[cases[rank_names].min(axis=1) <= 2 * self.top_counts.max() + 30]
        cases = cases.assign(index=pd.factorize(cases["case_id"])[0])
        weights = np.random.default_rng(0).poisson(1, (cases["index"].max() + 1, 1 + _RESAMPLE_COUNT)).astype(np.int32)
        weights[:, 0] = 1
        hits = np.zeros((2, 1 + _RESAMPLE_COUNT))
        for cutoff, listed in cases.groupby("moment"):
            for order_hits, rank_name in zip(hits, rank_names, strict=True):
                ranked = listed.sort_values(rank_name)
                taken = weights[ranked["index"]].cumsum(0).clip(max=self.top_counts[cutoff])
                order_hits += ranked["missed"].to_numpy() @ np.diff(taken, axis=0, prepend=0)
        return hits[0], hits[1]


def replay_worklist(
    predictor: Predictor,
    export: EventLog,
    log: EventLog,
    is_finished: pd.Series,
    open_ids: pd.Index,
    options: WorklistOptions,
) -> pd.DataFrame:
    """Return the `rows` of a `WorklistBacktest` for one `export` of `log`, in which `open_ids` were really open.

    They are the cases that the worklist shows as savable, and the open cases that it wrongly omits as finished.
    """
    sla, cutoff = predictor.resolve_sla(deadline=options.deadline), export.now
    table = predictor.predict(
        export,
        deadline=options.deadline,
        calendar=options.calendar,
        alarm_cost=options.alarm_cost,
        miss_cost=options.miss_cost,
    )
    table = table[(table["prefix_length"] > 0) & ~table["case_id"].isin(log.outlier_cases)].set_index("case_id")
    is_savable = table.index.isin(open_ids)
    if sla:
        timezone = predictor.preprocessor.encoder.timezone
        clocks = summarize_clocks(sla, log, timezone, is_finished.to_numpy()).loc[table.index]
        missed, is_savable = clocks["breached"], is_savable & ~(clocks["stop_time"] <= cutoff)
    elif options.deadline is not None:
        ends = log.events.groupby("case_id")["timestamp"].max().where(is_finished, log.now)
        missed = (ends[table.index] > table["deadline"]).astype(float)
    else:
        timeline = build_labeled_timeline(predictor, log)
        assert timeline.decided_outcome is not None
        outcomes = pd.Series(timeline.decided_outcome[timeline.last_rows], timeline.case_id[timeline.starts])
        missed, is_savable = outcomes[table.index], is_savable & ~table["outcome_decided"].astype(bool)
    if "deadline" in table:
        # Beyond the log's end only the cases that were in time are known, which would bias the scores.
        missed, is_savable = missed.where(table["deadline"] < log.now), is_savable & (table["deadline"] >= cutoff)
    rows = table.filter(["case_start", "last_activity", "deadline"])
    rows = rows.assign(probability=table[get_risk_column(table)].astype(float), missed=missed)
    rows["is_listed"] = find_preventable_cases(table)
    rows = rows[is_savable | rows["is_listed"]]
    return rows.assign(**options.find_groups(export, rows.index)).reset_index()


def merge_small_groups(tables: list[pd.DataFrame]) -> None:
    """Replace in place each `group` but the most frequent ones of the first table by "(other)"."""
    largest = tables[0]["group"].value_counts().index[:_MAX_GROUP_COUNT]
    if len(largest) == _MAX_GROUP_COUNT:
        for table in tables:
            table["group"] = table["group"].where(table["group"].isin(largest), "(other)")
