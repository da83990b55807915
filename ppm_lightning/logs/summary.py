"""The output of `ppm inspect`: statistics, attributes and log properties."""

from typing import Any

import pandas as pd
from rich.table import Table

from ppm_lightning.console import console, format_message, print_message, print_table, sanitize_text
from ppm_lightning.logs.event_log import CaseRows, EventLog, compute_case_spans
from ppm_lightning.logs.labels import count_classes
from ppm_lightning.logs.leakage import check_attribute, compute_case_targets
from ppm_lightning.logs.numbers import is_numeric_column
from ppm_lightning.logs.rules import Declaration, Rule
from ppm_lightning.logs.text import factorize_text

_MAX_LISTED_ACTIVITIES = 5
_RATIO_LABELS = {
    "variant_to_instance": "variants per case",
    "event_to_activity": "events per activity in a case",
    "activity_to_instance_payload": "event attributes per case attribute",
    "numeric_to_categorical": "numeric attributes per categorical one",
}
# Kratsch et al. (2020) say "high" without a number. These thresholds classify their five logs as their text does.
_HIGH_VARIANT_RATIO, _HIGH_LOOP_RATIO, _BALANCED_FRACTION, _RARE_FRACTION = 0.5, 2, 0.3, 0.01


def summarize_log(log: EventLog, outcome: Declaration | None = None) -> dict[str, Any]:
    events, spans, rows = log.events, compute_case_spans(log.events), CaseRows.from_events(log.events)
    activities = events.groupby("case_id", sort=False)["activity"]
    targets = compute_case_targets(events, rows, log.now).assign(duration=spans["days"].to_numpy())
    if outcome:
        rule = Rule.parse(outcome)
        rule.check(events)
        targets.insert(2, "outcome", rule.classify_prefixes(events, rows)[0][rows.is_last])
    attributes = {name: _summarize_attribute(events[name], rows, targets) for name in log.attributes}
    classes = count_classes(outcome, events) if outcome else None
    statistics = ["min", "median", "mean", "max"]
    return {
        "cases": len(spans),
        "events": len(events),
        "activities": events["activity"].nunique(),
        "resources": events["resource"].mask(events["resource"] == "").nunique(),
        "columns": log.columns,
        "first_event": spans["start"].min().isoformat(),
        "last_event": spans["end"].max().isoformat(),
        "timezone": str(events["timestamp"].dt.tz),
        "case_length": spans["length"].agg(statistics).astype(float).to_dict(),
        "case_duration_days": spans["days"].agg(statistics).astype(float).to_dict(),
        "start_activities": activities.first().value_counts().to_dict(),
        "end_activities": activities.last().value_counts().to_dict(),
        "attributes": attributes,
        "properties": _compute_properties(events, targets["variant"], attributes, classes),
        "notes": [format_message(note) for note in log.notes],
    }


def _summarize_attribute(column: pd.Series, rows: CaseRows, targets: pd.DataFrame) -> dict[str, Any]:
    codes, texts = factorize_text(column)
    return {
        "level": "event" if (codes != codes[rows.first]).any() else "case",
        "kind": "numeric" if is_numeric_column(codes, texts) else "categorical",
        "filled": float((codes >= 0).mean()),
        "distinct": len(texts) - 1,
        "example": texts[0],
        "warning": check_attribute(str(column.name), codes, texts, rows, targets),
    }


def _compute_properties(
    events: pd.DataFrame, variants: pd.Series, attributes: dict[str, dict[str, Any]], classes: dict[str, int] | None
) -> dict[str, Any]:
    """Return the log properties of Kratsch et al. (2020) and their three propositions. x / 0 is None."""
    levels, dtypes = ([attribute[key] for attribute in attributes.values()] for key in ("level", "kind"))
    event_count, case_count = levels.count("event") + int((events["resource"] != "").any()), levels.count("case")
    categorical_count = dtypes.count("categorical")
    variant_ratio = variants.nunique() / len(variants)
    loop_ratio = len(events) / int((~events.duplicated(["case_id", "activity"])).sum())
    min_fraction = None if not classes else min(classes.values()) / sum(classes.values()) if len(classes) > 1 else 0
    return {
        "variant_to_instance": variant_ratio,
        "event_to_activity": loop_ratio,
        "activity_to_instance_payload": event_count / case_count if case_count else None,
        "numeric_to_categorical": dtypes.count("numeric") / categorical_count if categorical_count else None,
        "classes": classes,
        "rarest_class_share": min_fraction,
        "propositions": {
            "P1": "Most cases take a path of their own, which favours deep models."
            if variant_ratio >= _HIGH_VARIANT_RATIO
            else "Many cases share their path, so deep models have no special edge.",
            "P2": _describe_imbalance(min_fraction, loop_ratio >= _HIGH_LOOP_RATIO),
            "P3": "Most data arrives while a case runs, which favours an LSTM over a feed-forward network."
            if event_count > case_count
            else "Little data arrives while a case runs, so an LSTM has no special edge.",
        },
    }


def _describe_imbalance(min_fraction: float | None, has_loops: bool) -> str:
    loops = "many" if has_loops else "few"
    if min_fraction is None:
        return format_message(
            f"Cases have {loops} loops. Declare `data.outcome` to see whether its classes are balanced."
        )
    if min_fraction >= _BALANCED_FRACTION:
        return "The classes are balanced, so deep models have no special edge."
    if min_fraction < _RARE_FRACTION:
        return "One class is very rare. On such a log the paper's classical models did better."
    verdict = "favours" if has_loops else "mildly favours"
    return f"The classes are imbalanced and cases have {loops} loops, which {verdict} deep models."


def print_summary(summary: dict[str, Any]) -> None:
    grid, properties = Table.grid(padding=(0, 2)), summary["properties"]
    grid.add_column(style="bold", no_wrap=True)
    first, last = (summary[name][:16].replace("T", " ") for name in ("first_event", "last_event"))
    for label, text in {
        "Log": ", ".join(f"{summary[name]:,} {name}" for name in ("cases", "events", "activities", "resources")),
        **{f"{role.capitalize()} column": " + ".join(names) for role, names in summary["columns"].items()},
        "Period": f"{first} to {last} ({summary['timezone']})",
        "Events per case": _format_statistics(summary["case_length"]),
        "Days per case": _format_statistics(summary["case_duration_days"]),
        "Cases start with": _format_counts(summary["start_activities"]),
        "Cases end with": _format_counts(summary["end_activities"]),
        **(_format_outcome_rows(properties) if properties["classes"] else {}),
    }.items():
        grid.add_row(label, sanitize_text(text))
    console.print(grid)
    if summary["attributes"]:
        rows = [
            [name, a["level"], f"{a['filled']:.0%}", f"{a['distinct']:,}", a["example"][:20], a["warning"] or ""]
            for name, a in summary["attributes"].items()
        ]
        print_table(["Attribute", "Level", "Filled", "Values", "Example", "Beware"], rows)
        print_message(
            "`data.attributes` makes features of these. Name only those that are known when their event happens."
        )
    for note in summary["notes"]:
        print_message(note)


def _format_outcome_rows(properties: dict[str, Any]) -> dict[str, str]:
    """Return the classes, and the properties that matter only for the choice of an outcome classifier."""
    ratios = (f"{properties[key]:.2g} {label}" for key, label in _RATIO_LABELS.items() if properties[key] is not None)
    return {
        "Outcome": _format_counts(properties["classes"]),
        "Ratios": ", ".join(ratios),
        **{f"Proposition {name}": text for name, text in properties["propositions"].items()},
    }


def _format_statistics(statistics: dict[str, float]) -> str:
    return ", ".join(f"{name} {round(value, 1):,g}" for name, value in statistics.items())


def _format_counts(counts: dict[str, int]) -> str:
    items = [f"{name} ({count:,})" for name, count in list(counts.items())[:_MAX_LISTED_ACTIVITIES]]
    return ", ".join(items) + (f" and {len(counts) - len(items)} more" if len(counts) > len(items) else "")
