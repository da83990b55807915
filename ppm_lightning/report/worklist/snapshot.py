"""`Snapshot`: one model's cached predictions for one state of a log."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ppm_lightning.data.case_status import rewind_log
from ppm_lightning.data.history import History
from ppm_lightning.errors import UserError
from ppm_lightning.inference import Predictor
from ppm_lightning.inference.alarms import AlarmCosts
from ppm_lightning.inference.kept_columns import get_output_names
from ppm_lightning.inference.sla_deadlines import NO_SLA
from ppm_lightning.logs import EventLog
from ppm_lightning.logs.event_log import CaseRows, compute_days_between
from ppm_lightning.logs.timestamps import parse_time_option


@dataclass(frozen=True)
class TrainedModel:
    """A predictor with the metadata that the worklist shows.

    Attributes:
        name: Its run and checkpoint, such as version_0/refit.ckpt.
        trained: The checkpoint's modification time.
        scores: The scores on open cases from `ppm fit`, updated with the metrics of `ppm test`.
    """

    predictor: Predictor
    name: str
    trained: pd.Timestamp
    scores: dict[str, float]


@dataclass
class LogSubset(EventLog):
    """Some cases of a log. Their status is evaluated at `export_time`, which is the full log's `now`."""

    export_time: pd.Timestamp = pd.NaT

    @property
    def now(self) -> pd.Timestamp:
        return self.export_time


class Snapshot:
    """Predicts all cases or a subset, with the same row for a case either way. It is thread-safe.

    Args:
        predict_options: The keywords of `Predictor.predict` that apply to every call, such as `as_of` and `deadline`.

    Attributes:
        sla: The SLA that applies, if any.
        predict_options: The arguments, with `as_of` parsed, and with `sla` loaded or `NO_SLA`.
    """

    def __init__(self, model: TrainedModel, log: EventLog, predict_options: dict[str, Any]) -> None:
        self.sla = model.predictor.resolve_sla(predict_options.get("sla"), predict_options.get("deadline"))
        self.model = model
        self.predict_options: dict[str, Any] = {**predict_options, "sla": self.sla or NO_SLA}
        if (as_of := predict_options["as_of"]) is not None and len(log.events):
            options = model.predictor.preprocessor.options
            as_of = parse_time_option("as_of", as_of, options, log.conventions, log.now)
            log, self.predict_options["as_of"] = rewind_log(log, as_of, options), as_of
        self.log, self.interval = log, predict_options["interval"]

    @property
    def as_of(self) -> pd.Timestamp:
        """The time of the predictions. NaT if the full log has no events."""
        return self.log.now if pd.isna(self.log.now) else self.predict_options["as_of"] or self.log.now

    @property
    def alarm_costs(self) -> AlarmCosts | None:
        return AlarmCosts.from_options(self.predict_options.get("alarm_cost"), self.predict_options.get("miss_cost"))

    @property
    def kept_columns(self) -> list[str]:
        """The names of the table's columns that `keep_columns` has added."""
        return list(get_output_names(self.predict_options.get("keep_columns")).values())

    @cached_property
    def table(self) -> pd.DataFrame:
        """The rows of `predictions.csv`."""
        if self.log.events.empty and not self.log.eventless_cases:
            return pd.DataFrame(columns=["case_id", "status"])
        return self.predict()

    @cached_property
    def forecast(self) -> pd.DataFrame:
        """The rows of `forecast.csv`."""
        if self.log.events.empty:
            raise UserError("There are no events yet.")
        options: dict[str, Any] = {name: self.predict_options.get(name) for name in ("as_of", "interval", "calendar")}
        return self.model.predictor.forecast(self.log, **options, history=self.history, validate=False)

    @cached_property
    def median_waits(self) -> pd.Series:
        """For each activity, the median days between the previous event and that activity."""
        events = self.log.events
        rows = np.flatnonzero(CaseRows.from_events(events).position > 1)
        waits = pd.Series(compute_days_between(events["timestamp"], rows - 1, rows))
        return waits.groupby(events["activity"].array[rows]).median()

    @cached_property
    def history(self) -> History | None:
        """The source of the inter-case features, which every prediction depends on. Building it validates the log."""
        return self.model.predictor.preprocessor.build_history(self.log) if len(self.log.events) else None

    def select_events(self, case_ids: Sequence[str]) -> pd.DataFrame:
        events = self.log.events
        return events[events["case_id"].isin(case_ids)].reset_index(drop=True)

    def predict(self, case_ids: Sequence[str] | None = None, **predict_options: Any) -> pd.DataFrame:
        """Return the rows of all cases, or of `case_ids` in any order. At least one of them must have events."""
        log = self.log
        if case_ids is not None:
            changes = {"events": self.select_events(case_ids), "eventless_cases": [], "export_time": log.now}
            log = LogSubset(**vars(log) | changes)
        # A few atypical cases can fail the schema validation that the full log passes.
        options = self.predict_options | predict_options
        return self.model.predictor.predict(log, **options, history=self.history, validate=False)
