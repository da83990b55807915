"""The tables and sentences that compare a scenario with the unchanged process."""

import pandas as pd

from ppm_lightning.formatting import format_values
from ppm_lightning.inference.planning.counts import BACKLOG, select_quantity
from ppm_lightning.inference.planning.what_if import CAPACITY, CAPACITY_LOWER_BOUND, LOAD, Comparison, Outlook
from ppm_lightning.sla import Sla


def build_summary_table(comparison: Comparison) -> pd.DataFrame:
    weeks, limit = comparison.changed.measures.shape[1], comparison.limit
    names = [
        f"Backlog after week {weeks}",
        "Mean cycle time of new cases, in days",
        "New cases that miss the SLA" if isinstance(limit, Sla) else f"New cases that take over {limit:g} days",
    ]

    def format_outlook(outlook: Outlook) -> list[str]:
        values = outlook.forecast.expected.loc[BACKLOG].iloc[-1], outlook.cycle_time_days, outlook.late_fraction
        specs = ",.0f", ",.1f", ".0%"
        return ["" if pd.isna(value) else format(value, spec) for value, spec in zip(values, specs, strict=True)]

    columns = {"Unchanged": format_outlook(comparison.unchanged), "Scenario": format_outlook(comparison.changed)}
    return pd.DataFrame({"": names} | columns)


def build_resource_table(comparison: Comparison) -> pd.DataFrame:
    """Return a row of text per resource, in the order in which they fill up and then by load."""
    resources = _summarize_resources(comparison)
    prefixes = resources["is_lower_bound"].map({True: "at least ", False: ""})
    columns = {
        "Resource": resources.index,
        "Capacity per week": prefixes + resources["capacity"].map("{:,.0f}".format),
        "Load unchanged": resources["unchanged_load"].map("{:.0%}".format),
        "Load in scenario": resources["load"].map("{:.0%}".format),
        "Full in week": resources["full_week"].map("{:.0f}".format, "ignore").fillna(""),
    }
    return pd.DataFrame(columns)


def format_scenario_findings(comparison: Comparison) -> list[str]:
    resources = _summarize_resources(comparison)
    if resources.empty:
        return ["No resource has recent work, so the scenario has no queues."]
    name, first = resources.index[0], resources.iloc[0]
    if pd.isna(first["full_week"]):
        findings = [f"No resource fills up. {name!r} comes closest, with a load of {first['load']:.0%}."]
    else:
        findings = [
            f"{name!r} fills up first, in week {first['full_week']:.0f}, with a mean load of {first['load']:.0%}."
        ]
    if len(unobserved := resources.index[resources["is_lower_bound"]]):
        findings.append(
            f"The log never shows {format_values(unobserved, 5)} at the limit, so the capacity there is a lower bound: "
            "the rate of the busiest day. Set it under 'capacity' in the scenario if you know it."
        )
    return findings


def _summarize_resources(comparison: Comparison) -> pd.DataFrame:
    measures = comparison.changed.measures
    loads, unchanged_loads, capacities, lower_bounds = (
        select_quantity(table, *quantities).droplevel("quantity")
        for table, *quantities in (
            (measures, LOAD),
            (comparison.unchanged.measures, LOAD),
            (measures, CAPACITY, CAPACITY_LOWER_BOUND),
            (measures, CAPACITY_LOWER_BOUND),
        )
    )
    is_full = (loads >= 1).to_numpy()
    resources = pd.DataFrame({"load": loads.mean(axis=1)}).assign(
        unchanged_load=unchanged_loads.mean(axis=1),
        capacity=capacities.max(axis=1),
        is_lower_bound=loads.index.isin(lower_bounds.index),
        full_week=pd.Series(is_full.argmax(1) + 1, loads.index).where(is_full.any(1)),
    )
    return resources.sort_values(["full_week", "load"], ascending=[True, False])
