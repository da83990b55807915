"""`Predictor`: from a log of running cases to a table of predictions."""

import warnings
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch

from ppm_lightning.components import Classes
from ppm_lightning.data import Preprocessor
from ppm_lightning.data.case_status import rewind_log
from ppm_lightning.data.history import History
from ppm_lightning.errors import StaleExportWarning, UserError
from ppm_lightning.estimators.base import Estimator
from ppm_lightning.estimators.calibration import CalibratedEstimator
from ppm_lightning.inference.alarms import AlarmCosts, check_alarm_target
from ppm_lightning.inference.anomalies import NO_ANOMALY, build_anomaly_columns, check_anomalies
from ppm_lightning.inference.case_table import LONG_WEEKEND_DAYS, CaseTable
from ppm_lightning.inference.days_off import DaysOffEstimator
from ppm_lightning.inference.deadlines import Allowances, Deadline, compute_deadlines, sort_by_urgency
from ppm_lightning.inference.kept_columns import ColumnNames, add_kept_columns
from ppm_lightning.inference.planning.forecast import compute_forecast
from ppm_lightning.inference.planning.state import ProcessState
from ppm_lightning.inference.reasons import build_reason_columns, get_explained_tasks
from ppm_lightning.inference.sla_deadlines import SlaState, choose_timezone, resolve_sla
from ppm_lightning.inference.suffixes import format_suffixes, predict_suffixes
from ppm_lightning.logs import EventLog
from ppm_lightning.logs.event_log import DAY
from ppm_lightning.logs.timestamps import parse_time_option
from ppm_lightning.models import Network, assembly
from ppm_lightning.models.checkpoint import report_corruption
from ppm_lightning.models.estimator import NetworkEstimator
from ppm_lightning.sla import Sla, SlaSource
from ppm_lightning.tasks import DecodeOptions, RemainingTime, Task

_RUNNER_UP_COUNT = 2


@dataclass(frozen=True)
class Predictor:
    """A preprocessor, a network, and the tasks with their calibration. Threads can share it."""

    preprocessor: Preprocessor
    network: Network
    tasks: list[Task]

    @classmethod
    def from_module(cls, module: Any) -> "Predictor":
        """Build it from a trained `MultiTaskModule`. It shares the weights, and puts them in evaluation mode."""
        estimator = module.estimator
        return cls(module.preprocessor, estimator.network, estimator.tasks)

    @classmethod
    def from_checkpoint(cls, checkpoint: dict[str, Any], classes: Classes | None = None) -> "Predictor":
        """Build it from a loaded checkpoint, without Lightning. `classes` are the user's classes that may be built."""
        with report_corruption():
            components = assembly.build_stored_components(checkpoint["hyper_parameters"], classes or {})
            preprocessor, network = assembly.restore_network(checkpoint, components)
            network.load_state_dict({name.removeprefix("network."): x for name, x in checkpoint["state_dict"].items()})
        return cls(preprocessor, network.eval(), components["tasks"])

    @cached_property
    def estimator(self) -> Estimator:
        """The network with its calibration."""
        return CalibratedEstimator(NetworkEstimator(self.network, self.preprocessor.encoder, self.tasks))

    def to(self, device: torch.device | str) -> "Predictor":
        """Move the network to `device`, in place."""
        self.network.to(device)
        return self

    def with_options(self, **options: Any) -> "Predictor":
        """Return a predictor that reads logs by other data options, such as `timezone`."""
        return replace(
            self, preprocessor=self.preprocessor.with_options(self.preprocessor.options.with_changes(options))
        )

    def resolve_sla(self, sla: SlaSource | None = None, deadline: Deadline | None = None) -> Sla | None:
        """Return the SLA that `predict` applies under these arguments. Raise if it needs another training."""
        return resolve_sla(self.tasks, sla, has_deadline=deadline is not None)

    def predict(
        self,
        log: Any,
        *,
        as_of: str | datetime | None = None,
        deadline: Deadline | None = None,
        sla: SlaSource | None = None,
        only_open: bool = False,
        suffix: bool = False,
        interval: float = 0.8,
        calendar: str | None = None,
        explain: bool = False,
        keep_columns: ColumnNames = None,
        alarm_cost: float | None = None,
        miss_cost: float | None = None,
        anomalies: bool = False,
        history: History | None = None,
        validate: bool = True,
    ) -> pd.DataFrame:
        """Return a row per case as of now, given that the case is open and has had no event since its last one.

        Args:
            log: A path, a DataFrame, a pm4py log or an `EventLog`.
            as_of: Now: a time, or "now". Later events are ignored. By default, the log's latest timestamp.
            deadline: The days that a case may last, a time, or a column that holds either. It adds each case's
                probability of being late, and sorts by urgency.
            sla: An SLA, which takes the place of `deadline`. By default the run's, unless `deadline` is given or this
                is "none". Its limits may differ from the run's.
            only_open: Omit the finished cases. A case is open from an `open_probability` of 0.2.
            suffix: Add the most probable rest of each open case.
            interval: The coverage of the prediction intervals.
            calendar: A country, such as "NL". The predicted times then allow for its holidays, and a deadline in
                days counts its business days.
            explain: Add each open case's three main reasons. With deadlines, they are its reasons for being late.
            keep_columns: Columns of the log to copy, with each case's latest non-empty value.
            alarm_cost: The cost of acting on a case. With `miss_cost`, it adds the column `alarm`.
            miss_cost: The cost of a missed deadline or, without deadlines, of the outcome's positive class.
            anomalies: Add `anomaly_score`, `is_anomaly` and `anomaly_reason`.
            history: From `preprocessor.build_history(whole_log)`, to predict a few cases as part of that log.
            validate: Raise if the columns or values of the log do not match those of the training log.
        """
        options = DecodeOptions(alternatives=_RUNNER_UP_COUNT, interval=interval)
        if deadline is not None and not self.estimator.get_task(RemainingTime.name):
            raise UserError("`deadline` needs a model that was trained on remaining_time.")
        sla = self.resolve_sla(sla, deadline)
        if explain and not (sla or get_explained_tasks(self.tasks)):
            raise UserError("`explain` needs a model that was trained on remaining_time or on an outcome.")
        if anomalies:
            check_anomalies(self.estimator)
        if costs := AlarmCosts.from_options(alarm_cost, miss_cost):
            check_alarm_target(self.tasks, has_deadlines=deadline is not None or sla is not None)
        log, now = self._read_as_of(log, as_of)
        tables, estimator = [], self.estimator
        if calendar and len(log.events):
            estimator = DaysOffEstimator(estimator, calendar, now.tz_convert(self.preprocessor.encoder.timezone))
        if len(log.events):
            timeline = self.preprocessor.transform(log, history, validate)
            cases = CaseTable(estimator, self.preprocessor, timeline, now, options)
            tables.append(self._build_table(cases, log, deadline, sla, calendar, suffix, explain))
            if anomalies:
                tables[0] = tables[0].assign(**build_anomaly_columns(self.estimator, timeline, now))
        if log.eventless_cases:
            columns = {"case_id": log.eventless_cases, "prefix_length": 0, "status": "open", "open_probability": 1.0}
            tables.append(pd.DataFrame(columns).assign(status_uncertain=False, **NO_ANOMALY if anomalies else {}))
        table = pd.concat(tables, ignore_index=True) if len(tables) > 1 else tables[0]
        if costs:
            table["alarm"] = costs.compute_alarms(table)
        table = add_kept_columns(table, log, keep_columns)
        if only_open:
            table = table[table["status"] == "open"].reset_index(drop=True)
        return sort_by_urgency(table) if "deadline" in table else table

    def forecast(
        self,
        log: Any,
        *,
        weeks: int = 4,
        as_of: str | datetime | None = None,
        interval: float = 0.8,
        calendar: str | None = None,
        history: History | None = None,
        validate: bool = True,
    ) -> pd.DataFrame:
        """Return the weekly forecast that `ppm forecast` writes. The first week starts now.

        The columns are `week_start, quantity, group, expected, low, high`. The other arguments are as for `predict`.
        """
        state = self.read_state(log, as_of=as_of, calendar=calendar, history=history, validate=validate)
        return compute_forecast(state, weeks, interval).to_table()

    def read_state(
        self,
        log: Any,
        *,
        as_of: str | datetime | None = None,
        calendar: str | None = None,
        history: History | None = None,
        validate: bool = True,
    ) -> ProcessState:
        """Return what forecasts and simulations start from. The arguments are as for `predict`."""
        log, now = self._read_as_of(log, as_of)
        if not len(log.events):
            raise UserError("Nothing has been completed in this log yet, so there is no case to continue from.")
        timeline = self.preprocessor.transform(log, history, validate)
        now = now.tz_convert(timeline.timestamp.tz)
        return ProcessState(self.estimator, self.preprocessor, log, timeline, now, calendar)

    @torch.inference_mode()
    def embed(self, log: Any, *, as_of: str | datetime | None = None) -> pd.DataFrame:
        """Return the shared features at each case's last event up to `as_of`, indexed by case id."""
        log, _ = self._read_as_of(log, as_of)
        if not len(log.events):
            raise UserError("The log has no completed event, so there is no case to embed.")
        timeline = self.preprocessor.transform(log)
        rows, estimator = timeline.last_rows, NetworkEstimator(self.network, self.preprocessor.encoder, self.tasks)
        context, _ = estimator.look_up_contexts(timeline.history, timeline.keys[rows], None)
        features = estimator.compute_features(timeline, rows, context)
        return pd.DataFrame(features.cpu().numpy(), pd.Index(timeline.case_id.take(rows), name="case_id"))

    def _read_as_of(self, source: Any, as_of: str | datetime | None) -> tuple[EventLog, pd.Timestamp]:
        """Return the log as it stood at `as_of`, and that time."""
        log = self.preprocessor.read(source)
        if as_of is None:
            return log, log.now
        now = parse_time_option("as_of", as_of, self.preprocessor.options, log.conventions, log.now)
        log = rewind_log(log, now, self.preprocessor.options)
        _warn_if_stale(log, now)
        return log, now

    def _build_table(
        self,
        cases: CaseTable,
        log: EventLog,
        deadline: Deadline | None,
        sla: Sla | None,
        calendar: str | None,
        suffix: bool,
        explain: bool,
    ) -> pd.DataFrame:
        timeline, preprocessor = cases.timeline, self.preprocessor
        lateness, allowances = dict[str, Any](), Allowances.build_unlimited(timeline.case_count)
        if sla:
            timezone = choose_timezone(sla, preprocessor.encoder.timezone, timeline)
            state = SlaState.compute(sla, log, timeline.update(now=cases.now), timezone)
            state.warn_about_missing_limits(state.is_pending & cases.is_open)
            lateness, allowances = cases.build_sla_columns(state)
        elif deadline is not None:
            due = compute_deadlines(deadline, log, preprocessor.options, timeline, calendar)
            lateness, allowances = cases.build_deadline_columns(due)
        columns = cases.build_columns() | lateness
        if suffix:
            suffixes = predict_suffixes(self.estimator, preprocessor, timeline, timeline.last_rows[cases.is_open])
            columns["suffix"] = np.full(timeline.case_count, "", object)
            columns["suffix"][cases.is_open] = format_suffixes(suffixes, preprocessor)
        if explain:
            columns |= build_reason_columns(
                cases.estimator, preprocessor, timeline, cases.wait_days, allowances, np.flatnonzero(cases.is_open)
            )
        return pd.DataFrame(columns, pd.RangeIndex(timeline.case_count), copy=False)


def _warn_if_stale(log: EventLog, now: pd.Timestamp) -> None:
    """Warn if the gap between the last event and `now` exceeds 4 days and every gap among the last 1,000 events."""
    if not len(log.events) or (gap_days := (now - log.now) / DAY) <= LONG_WEEKEND_DAYS:
        return
    max_recent_gap_days = log.events["timestamp"].nlargest(1000).diff(-1).max() / DAY
    if not gap_days <= max_recent_gap_days:
        message = (
            f"The export looks stale: its last event is {gap_days:,.0f} days before `as_of`. The predictions assume "
            "that nothing has happened in any case since. Export the log again, or omit `as_of`."
        )
        warnings.warn(message, StaleExportWarning, stacklevel=4)
