"""A prediction table's summary on the terminal."""

from collections.abc import Callable
from typing import Any

import pandas as pd

from ppm_lightning.console import print_message, print_table
from ppm_lightning.inference.alarms import AlarmCosts, find_pending_cases, has_outcome_alarms
from ppm_lightning.inference.kept_columns import get_output_names
from ppm_lightning.tasks import Outcome, Task

type _Formats = dict[str, tuple[str, Callable[[Any], str]]]
"""The title and the cell formatter of each printed column."""

_MAX_PRINTED_CASES = 10
_MAX_PRINTED_REASONS = 5
_MAX_PRINTED_KEPT_COLUMNS = 2
_CASE_COLUMNS: _Formats = {
    "next_activity": ("Next activity", str),
    "next_activity_probability": ("Chance", "{:.0%}".format),
    "days_left": ("Days left", "{:.1f}".format),
    "expected_end": ("Expected end", "{:%Y-%m-%d %H:%M}".format),
}
_SLA_COLUMNS: _Formats = {
    "last_activity": ("Last activity", str),
    "deadline": ("Due", "{:%Y-%m-%d %H:%M}".format),
    "sla_hours_left": ("Hours left", "{:.1f}".format),
    "sla_hours_needed": ("Needed", "{:.1f}".format),
}
_RISK_COLUMNS: _Formats = {
    "outcome_probability": ("Outcome", "{:.0%}".format),
    "late_probability": ("Late", "{:.0%}".format),
}


def print_open_cases(table: pd.DataFrame, tasks: list[Task], predict_options: dict[str, Any]) -> None:
    """Print the first open cases of a prediction table, and the counts of those that need attention."""
    open_cases, open_count = table[find_pending_cases(table)], (table["status"] == "open").sum()
    printed = open_cases[open_cases["prefix_length"] > 0].head(_MAX_PRINTED_CASES)
    summary = f"Open cases: {open_count:,}" + (f" of {len(table):,}." if open_count < len(table) else ".")
    if "sla_status" in table:
        paused_count = (open_cases["sla_status"] == "paused").sum()
        summary += (
            f" The SLA's clock runs for {len(open_cases) - paused_count:,}, is paused for {paused_count:,} and has "
            f"stopped for {open_count - len(open_cases):,}."
        )
    print_message(summary + (" The first:" if 0 < len(printed) < len(open_cases) else ""))
    if len(printed):
        _print_cases(printed, tasks, [*get_output_names(predict_options["keep_columns"]).values()])
        _print_counts(open_cases, tasks)
    if costs := AlarmCosts.from_options(predict_options["alarm_cost"], predict_options["miss_cost"]):
        print_message(f"Alarms: {table['alarm'].sum():,}. {costs.describe_threshold()}")
    if "is_anomaly" in table:
        _print_anomalies(table)
    if "reason_1" in printed and len(explained := printed.head(_MAX_PRINTED_REASONS)):
        print_table(
            ["Case", "Main reason, and its effect"], zip(explained["case_id"], explained["reason_1"], strict=True)
        )
        print_message("Reasons are associations in the log, not proven causes.")


def _print_cases(printed: pd.DataFrame, tasks: list[Task], kept_names: list[str]) -> None:
    outcome = _find_outcome(tasks)
    formats = _SLA_COLUMNS if "sla_hours_needed" in printed else _CASE_COLUMNS
    columns = {
        title: printed[name].map(format_cell, na_action="ignore").fillna("")
        for name, (title, format_cell) in (formats | _RISK_COLUMNS).items()
        if name in printed and printed[name].notna().any()
    }
    if outcome and len(outcome.classes) > 2:
        columns["Outcome"] = printed["outcome"] + " " + columns["Outcome"]
    if printed["status_uncertain"].any():
        columns["Open"] = printed["open_probability"].map("{:.0%}".format).where(printed["status_uncertain"], "")
    kept_names = kept_names[:_MAX_PRINTED_KEPT_COLUMNS]
    cells = [printed["case_id"], *(printed[name].fillna("") for name in kept_names), *columns.values()]
    print_table(["Case", *kept_names, *columns], zip(*cells, strict=True))


def _print_counts(open_cases: pd.DataFrame, tasks: list[Task]) -> None:
    stalled_count, as_of = open_cases["stalled"].eq(True).sum(), open_cases["as_of"].max()
    print_message(f"As of {as_of:%Y-%m-%d %H:%M}. Idle for longer than is usual: {stalled_count:,}.")
    if uncertain_count := open_cases["status_uncertain"].sum():
        print_message(f"Uncertain, since they may have ended already: {uncertain_count:,}. See open_probability.")
    if "days_left" in open_cases and (
        unbounded_count := (open_cases["days_left_high"].isna() & open_cases["days_left_low"].notna()).sum()
    ):
        print_message(f"May end later than this log can tell, so days_left_high is empty: {unbounded_count:,}.")
    if (outcome := _find_outcome(tasks)) and len(outcome.classes) == 2:
        threshold_note = "" if has_outcome_alarms(open_cases) else f" {outcome.describe_threshold()}"
        print_message(f"Outcome is the chance of {outcome.classes[1]!r}.{threshold_note}")
    if "overdue" in open_cases and (overdue_count := open_cases["overdue"].eq(True).sum()):
        print_message(f"Overdue already: {overdue_count:,}. They come after the cases that can still be saved.")
    if "deadline" in open_cases and (undated_count := open_cases["deadline"].isna().sum()):
        print_message(f"Without a deadline: {undated_count:,}.")


def _print_anomalies(table: pd.DataFrame) -> None:
    anomalies = table[table["is_anomaly"]].sort_values(["status", "anomaly_score"], ascending=False)
    print_message(f"Anomalies: {len(anomalies):,}, of which open: {(anomalies['status'] == 'open').sum():,}.")
    if len(anomalies):
        rows = anomalies[["case_id", "status", "anomaly_reason"]].head(_MAX_PRINTED_REASONS)
        print_table(["Case", "Status", "Anomaly"], rows.itertuples(index=False))


def _find_outcome(tasks: list[Task]) -> Outcome | None:
    return next((task for task in tasks if isinstance(task, Outcome)), None)
