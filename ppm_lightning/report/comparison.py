"""Comparisons within a study: multi-task against single-task, methods against EW, and networks against baselines."""

import json

import numpy as np
import pandas as pd

from ppm_lightning.formatting import format_count
from ppm_lightning.report.console import TOO_CLOSE
from ppm_lightning.report.page import format_name
from ppm_lightning.report.statistics import ALPHA, compute_signed_rank_tests, get_min_setting_count, rank_methods
from ppm_lightning.study.resampling import CONFIDENCE_LEVEL, average_resamples, compute_interval
from ppm_lightning.study.results import Results
from ppm_lightning.study.trial_config import BASELINE, format_assignments

_AGAINST_SINGLE, _AGAINST_EQUAL = "p against single-task", "p against EW"
_LOW, _HIGH = f"{CONFIDENCE_LEVEL:.0%} low", f"{CONFIDENCE_LEVEL:.0%} high"


def get_log_labels(rows: pd.DataFrame) -> pd.Series:
    """Return each row's log name with its variant. Folds share a label, since they repeat one experiment."""

    def format_variant(variant: str) -> str:
        options = {name: value for name, value in json.loads(variant).items() if name != "data.fold"}
        return f" ({format_assignments(options)})" if options else ""

    return rows["log"] + rows["variant"].map(format_variant)


def select_compared(results: Results) -> pd.DataFrame:
    """Return the rows of `results.table` that have a Δm, with the log's `label`."""
    return results.table.assign(label=get_log_labels(results.table)).dropna(subset="delta_m")


class Comparison:
    """Statistics on a study's selected settings.

    Attributes:
        deltas: Δm, with a row per log, backbone and task combination, and a column per method.
        by_method: A row per method, best first. A p value is blank where there are too few settings for the test.
        ranking: Friedman's and Nemenyi's tests, or None with too few methods or settings.
    """

    def __init__(self, results: Results) -> None:
        compared = select_compared(results)
        self.deltas = compared.pivot_table("delta_m", ["label", "backbone", "tasks"], "mto")
        self.ranking = rank_methods(self.deltas)
        bounds = {
            method: compute_interval(average_resamples([results.resample_delta_m(row) for row in rows.itertuples()]))
            for method, rows in compared.groupby("mto")
        }
        table = pd.DataFrame(
            {
                "Settings": self.deltas.count(),
                "Mean Δm": self.deltas.mean(),
                _LOW: {method: low for method, (low, _) in bounds.items()},
                _HIGH: {method: high for method, (_, high) in bounds.items()},
                "Median Δm": self.deltas.median(),
                "Negative transfer (share)": (self.deltas > 0).sum() / self.deltas.count(),
                _AGAINST_SINGLE: _compute_p_values(self.deltas),
            }
        )
        if "EW" in self.deltas:
            gaps = self.deltas.drop(columns="EW").sub(self.deltas["EW"], axis=0)
            table = table.assign(**{"Median gap to EW": gaps.median(), _AGAINST_EQUAL: _compute_p_values(gaps)})
        self.by_method = table.sort_values("Mean Δm").rename_axis("Method").reset_index()

    def format_advice(self) -> str:
        if self.deltas.empty:
            return (
                "Use the model listed under Best models. No multi-task model has single-task baselines here, "
                "so there is no Δm."
            )
        table = self.by_method.set_index("Method")
        if table[_AGAINST_SINGLE].isna().all():
            return (
                f"Too few settings to tell whether multi-task learning helps in general, or which method is best: "
                f"the test needs {get_min_setting_count(len(table))} combinations of log, backbone and tasks, and this "
                f"study has {len(self.deltas)}. On its test cases, {table.index[0]} has the lowest mean Δm, "
                f"{_format_mean_delta(table.iloc[0])}."
            )
        method, reason = self._choose_method(table.dropna(subset=_AGAINST_SINGLE))
        selected = table.loc[method]
        evidence = (
            f"mean Δm {_format_mean_delta(selected)}, p = {selected[_AGAINST_SINGLE]:.2g}, "
            f"{selected['Settings']:.0f} settings"
        )
        if selected[_AGAINST_SINGLE] >= ALPHA:
            return (
                f"Use one multi-task model with {method}: {reason}, and this study shows no significant difference "
                f"from training a model for each task ({evidence})."
            )
        if selected["Median Δm"] < 0:
            return f"Use one multi-task model with {method}: {reason}, and it beats single-task models ({evidence})."
        return (
            f"Use single-task models where accuracy matters most: multi-task learning with {method} is worse "
            f"({evidence}). If you need one model, use {method}: {reason}."
        )

    def _choose_method(self, table: pd.DataFrame) -> tuple[str, str]:
        if "EW" not in table.index:
            return table.index[0], "it has the lowest mean Δm"
        if len(table) == 1:
            return "EW", "no other method was tried on enough settings"
        winners = table[(table[_AGAINST_EQUAL] < ALPHA) & (table["Median gap to EW"] < 0)]
        if winners.empty:
            return "EW", "no method is significantly better than equal weights"
        return winners.index[0], "it is significantly better than equal weights"


def compare_with_baselines(results: Results) -> pd.DataFrame:
    """Per log and task, compare the best network with the most tasks to the best baseline, both by validation."""
    baselines = results.selected[results.selected["mto"] == BASELINE]
    if baselines.empty:
        return pd.DataFrame()
    best_baselines = baselines.sort_values("value", kind="stable").drop_duplicates(["log", "variant", "tasks"])
    networks = results.best.sort_values("tasks", key=lambda tasks: -tasks.str.count(r"\+"), kind="stable")
    rows = []
    for (label, task), folds in best_baselines.groupby([get_log_labels(best_baselines), "tasks"]):
        if (metric := results.metrics.get(task)) is None:
            continue
        pairs = [
            (network, baseline)
            for _, baseline in folds.iterrows()
            for _, network in _select_matching_networks(networks, baseline).head(1).iterrows()
        ]
        if not pairs:
            continue
        resamples = [[results.resample_scores(row, task) for row in pair] for pair in pairs]
        gaps = [None if first is None or second is None else first - second for first, second in resamples]
        low, high = compute_interval(average_resamples(gaps))
        scores = np.mean([[row[metric.column] for row in pair] for pair in pairs], axis=0)
        names = " or ".join(sorted({baseline["backbone"] for _, baseline in pairs}))
        rows.append([label, format_name(task), names, *scores, scores[0] - scores[1], low, high])
        rows[-1].append(_get_winner(metric.sign * low, metric.sign * high))
    return pd.DataFrame(rows, columns=["Log", "Task", "Rival", "Network", "Baseline", "Gap", _LOW, _HIGH, "Better"])


def format_baseline_verdict(table: pd.DataFrame) -> str:
    counts = table["Better"].value_counts()
    wins, losses = counts.get("network", 0), counts.get("baseline", 0)
    undecided = len(table) - wins - losses
    return (
        f"Against the best baseline, the best network is better in {wins} of {format_count(len(table), 'score')} "
        f"and worse in {losses}." + (f" In {undecided}, the test cases cannot tell." if undecided else "")
    )


def _select_matching_networks(networks: pd.DataFrame, baseline: pd.Series) -> pd.DataFrame:
    has_task = networks["tasks"].map(lambda tasks: baseline["tasks"] in tasks.split("+")).astype(bool)
    return networks[has_task & (networks["log"] == baseline["log"]) & (networks["variant"] == baseline["variant"])]


def _get_winner(*bounds: float) -> str:
    """Name the winner from the bounds of the gap's interval, signed so that negative favours the network."""
    if np.isnan(bounds).any():
        return "no interval"
    return "network" if max(bounds) < 0 else "baseline" if min(bounds) > 0 else TOO_CLOSE


def _compute_p_values(differences: pd.DataFrame) -> pd.Series:
    has_enough_settings = differences.count() >= get_min_setting_count(differences.shape[1])
    return compute_signed_rank_tests(differences)["p (Holm)"].where(has_enough_settings)


def _format_mean_delta(method: pd.Series) -> str:
    mean = f"{method['Mean Δm']:+.1f}%"
    if np.isnan(method[_LOW]):
        return mean
    return f"{mean} with a {CONFIDENCE_LEVEL:.0%} interval from {method[_LOW]:+.1f}% to {method[_HIGH]:+.1f}%"
