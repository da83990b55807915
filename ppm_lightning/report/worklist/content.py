"""The worklist's data, as JSON values for its script.

A table is a list per column. A text column is dictionary-encoded as `{"labels": [...], "codes": [...]}`. A time is the
minutes since 1970 in the log's local time, so the browser's time zone has no effect.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from ppm_lightning.errors import UserError
from ppm_lightning.inference.alarms import find_pending_cases, has_outcome_alarms
from ppm_lightning.inference.reasons import get_explained_tasks
from ppm_lightning.inference.sla_deadlines import NO_SLA
from ppm_lightning.inference.suffixes import ARROW
from ppm_lightning.logs.event_log import add_days
from ppm_lightning.logs.rules import Rule
from ppm_lightning.report.worklist.snapshot import Snapshot, TrainedModel
from ppm_lightning.tasks import NextActivity, Outcome, RemainingTime

_COLUMNS = [
    *("case_id", "case_start", "last_activity", "last_event_time", "stalled", "open_probability", "status_uncertain"),
    *("next_activity", "next_activity_probability", "days_left", "days_left_low", "days_left_high", "expected_end"),
    *("deadline", "overdue", "late_probability", "outcome", "outcome_probability", "alarm"),
    *("sla_status", "sla_hours_left", "sla_hours_needed", "sla_hours_needed_low", "sla_hours_needed_high"),
    *("last_resource", "is_anomaly", "anomaly_reason"),
]
_DETAIL_COLUMN = r"^(case_id|status|status_uncertain|sla_status)$|reason_\d$|^next_activity"
_OVERVIEW_OPTIONS = {"keep_columns": None, "alarm_cost": None, "miss_cost": None, "anomalies": False}
"""These options are disabled for the details, because the overview has their columns."""
_MINUTE = pd.Timedelta(minutes=1)
_FLOAT_SCALE = 10_000


def get_open_cases(snapshot: Snapshot) -> pd.DataFrame:
    """Return the open cases whose SLA clock, if any, has not stopped, by urgency.

    Without deadlines, the order is descending in the risk of the alarms, or else in `stalled` and then `days_left`.
    """
    cases = snapshot.table[find_pending_cases(snapshot.table)]
    if "deadline" in cases:
        return cases
    names = ("alarm", "outcome_probability") if has_outcome_alarms(cases) else ("stalled", "days_left")
    return cases.sort_values([name for name in names if name in cases], ascending=False)


def build_overview(snapshot: Snapshot) -> dict[str, Any]:
    """Return the table of open cases, and the metadata of the predictions."""
    cases, preprocessor = get_open_cases(snapshot), snapshot.model.predictor.preprocessor
    kept_fields = {f"kept_{index}": name for index, name in enumerate(snapshot.kept_columns) if name in cases}
    columns = {field: cases[name].array for field, name in kept_fields.items()}
    if "days_left" in cases:  # The script has only local times, so it cannot add days across a DST transition.
        for bound in ("low", "high"):
            columns[f"end_{bound}"] = add_days(cases["as_of"].array, cases[f"days_left_{bound}"].to_numpy())
    if "outcome_threshold" in cases and not has_outcome_alarms(cases):
        columns["flagged"] = cases["outcome_probability"] > cases["outcome_threshold"]
    labels, timezone = preprocessor.labels if "outcome" in cases else None, preprocessor.options.timezone or "UTC"
    return {
        "cases": _encode_table(cases.filter(_COLUMNS).assign(**columns)),
        "as_of": _encode_numbers(pd.to_datetime(pd.Series([snapshot.as_of]), utc=True).dt.tz_convert(timezone))[0],
        "timezone": timezone,
        "interval": snapshot.interval,
        "kept_columns": kept_fields,
        "alarm_threshold": snapshot.alarm_costs and snapshot.alarm_costs.threshold,
        "stopped_count": int((snapshot.table["status"] == "open").sum()) - len(cases),
        # With two classes, `outcome_probability` is the second class's.
        "risk": _get_risk_name(labels.classes, preprocessor.options.rule)
        if labels and len(labels.classes) == 2
        else None,
    }


def build_details(snapshot: Snapshot, case_ids: Sequence[str], max_explained: int | None = None) -> dict[str, Any]:
    """Return the events of `case_ids`, and the suffixes and reasons of the first `max_explained` (None: all)."""
    events = snapshot.select_events(case_ids)
    tables = {"events": events[["case_id", "activity", "resource", "timestamp"]]}
    case_ids = pd.Index(case_ids).intersection(events["case_id"].unique(), sort=False).tolist()
    if case_ids:
        tasks = snapshot.model.predictor.tasks
        # Reuse the parsed deadlines, because those of a subset may have an ambiguous date order.
        deadlines = snapshot.table.set_index("case_id").get("deadline", pd.Series()).reindex(case_ids[:max_explained])
        predictions = snapshot.predict(
            case_ids[:max_explained],
            explain=bool(snapshot.sla or get_explained_tasks(tasks)),
            suffix=any(isinstance(task, NextActivity) for task in tasks),
            deadline=deadlines if deadlines.notna().any() and not snapshot.sla else None,
            **_OVERVIEW_OPTIONS,
        )
        tables["predictions"] = predictions.filter(regex=_DETAIL_COLUMN)
        if "suffix" in predictions:
            tables["suffixes"] = _build_suffix_steps(predictions, snapshot)
    return {name: _encode_table(table) for name, table in tables.items()}


def build_forecast(get_table: Callable[[], pd.DataFrame]) -> dict[str, Any]:
    try:
        return {"weeks": _encode_table(get_table())}
    except UserError as error:
        return {"error": str(error)}


def describe_model(model: TrainedModel, predict_options: dict[str, Any]) -> dict[str, Any]:
    """`predict_options` are a snapshot's. Alarms on the outcome replace its threshold, which is then not described."""
    has_deadlines = predict_options["sla"] != NO_SLA or predict_options.get("deadline") is not None
    uses_threshold = has_deadlines or predict_options.get("alarm_cost") is None
    scores = {name.removeprefix("test/"): score for name, score in model.scores.items() if np.isfinite(score)}
    outcome = next((task for task in model.predictor.tasks if isinstance(task, Outcome)), None)
    return {
        "name": model.name,
        "trained": model.trained.isoformat(timespec="seconds"),
        "scores": scores,
        "predicts_days_left": any(isinstance(task, RemainingTime) for task in model.predictor.tasks),
        "threshold_note": outcome.describe_threshold() if outcome and uses_threshold else "",
    }


def _build_suffix_steps(predictions: pd.DataFrame, snapshot: Snapshot) -> pd.DataFrame:
    """Return a row per predicted step. A case's first step is at its next event time and its last at `expected_end`.

    The steps between them are spaced in proportion to `snapshot.median_waits`.
    """
    # An activity's name may contain the separator, so match known names, longest first.
    names = sorted(snapshot.model.predictor.preprocessor.encoder.activities, key=len, reverse=True)
    pattern = f"({'|'.join(map(re.escape, names))})(?:{ARROW}|$)"
    steps = predictions.assign(activity=predictions["suffix"].str.findall(pattern))
    steps = steps.explode("activity", ignore_index=True).dropna(subset="activity")
    if "days_left" not in steps:
        return steps[["case_id", "activity"]]
    case_ids = steps["case_id"]
    waits = steps["activity"].map(snapshot.median_waits).astype(float).fillna(0) + 1e-6
    if "next_time_days" in steps:
        first_days = steps["days_left"] - (steps["remaining_time_days"] - steps["next_time_days"])
        waits = waits.where(case_ids.duplicated(), 0)
    else:
        first_days = 0
    fraction = (waits.groupby(case_ids).cumsum() / waits.groupby(case_ids).transform("sum")).fillna(1)
    days = first_days + fraction * (steps["days_left"] - first_days)
    return steps[["case_id", "activity"]].assign(timestamp=add_days(steps["as_of"].array, days.to_numpy()))


def _get_risk_name(classes: list[str], rule: Rule | None) -> str:
    if classes == ["false", "true"] and rule and (values := [*rule.contains, *rule.ends_with, *rule.positive]):
        return " or ".join(map(str, values))
    return f"Outcome: {classes[1]}"


def _encode_table(table: pd.DataFrame) -> dict[str, Any]:
    columns: dict[str, Any] = {}
    for name, cells in table.items():
        if pd.api.types.infer_dtype(cells) == "string":
            codes, labels = cells.factorize()
            columns[str(name)] = {"labels": labels.tolist(), "codes": codes.tolist()}
        else:
            columns[str(name)] = _encode_numbers(cells)
    return columns


def _encode_numbers(cells: pd.Series) -> list:
    """Convert times, floats and integers to JSON numbers, and missing values to None."""
    if cells.dtype.kind == "M":
        numbers = ((cells.dt.tz_localize(None) - pd.Timestamp(0)) // _MINUTE).astype("Int64")
    elif cells.dtype.kind == "f":
        # Truncate, because the script rounds: rounding twice would show 0.13499 as 14%.
        numbers = (np.floor(cells.astype(float) * _FLOAT_SCALE) / _FLOAT_SCALE).where(np.isfinite(cells))
    else:
        numbers = cells.astype("Int64")
    return numbers.to_numpy(object, na_value=None).tolist()
