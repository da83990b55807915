"""Scores on the terminal."""

from itertools import product

import pandas as pd

from ppm_lightning.console import print_message, print_table
from ppm_lightning.evaluation.intervals import MIN_CASE_COUNT
from ppm_lightning.formatting import format_count

METRIC_NAMES = {
    "accuracy": "accuracy",
    "macro_f1": "macro F1",
    "mae_days": "MAE in days",
    "precision": "precision",
    "recall": "recall",
    "f1": "F1",
    "roc_auc": "ROC AUC",
    "similarity": "similarity",
}
TOO_CLOSE = "too close to tell"
_MONITORED_METRICS = {"accuracy": "accuracy", "interval_coverage": "coverage"}


def build_score_table(scores: dict[str, float], prefix: str, tasks: list[str]) -> pd.DataFrame:
    """Return a row per task and metric. `prefix` is "test" or "val", as in the keys of `scores`."""
    rows = []
    for task, (metric, name) in product([*tasks, "suffix"], METRIC_NAMES.items()):
        if (score := scores.get(f"{prefix}/{task}/{metric}")) is not None:
            baseline = scores[f"{prefix}/baseline/{task}/{metric}"]
            winner = "model" if (score > baseline) != metric.startswith("mae") else "baseline"
            if abs(score - baseline) <= scores.get(f"{prefix}/margin/{task}/{metric}", 0):
                winner = "tie" if score == baseline else TOO_CLOSE
            rows.append([task.replace("_", " "), name, score, baseline, winner])
    return pd.DataFrame(rows, columns=["Task", "Metric", "Model", "Counting baseline", "Better"])


def print_scores(scores: dict[str, float], prefix: str, tasks: list[str], interval: float) -> None:
    table = build_score_table(scores, prefix, tasks)
    print_table(list(table), table.to_numpy())
    for sentence in [*format_intervals(scores, prefix, tasks, interval), *format_open_case_scores(scores, prefix)]:
        print_message(sentence)
    if f"{prefix}/monitoring/days_since_export" in scores:
        _print_monitoring(scores, f"{prefix}/monitoring", tasks, interval)


def format_coverage(coverage: float, interval: float) -> str:
    return f"{coverage:.0%} (aim: {interval:.0%})"


def format_intervals(scores: dict[str, float], prefix: str, tasks: list[str], interval: float) -> list[str]:
    """Return a sentence on the coverage and the width of each task's prediction intervals."""
    return [
        f"The {interval:.0%} intervals of {task.replace('_', ' ')} cover {format_coverage(coverage, interval)}, "
        f"and span {scores[f'{prefix}/{task}/interval_width_days']:.3g} days on average."
        for task in tasks
        if (coverage := scores.get(f"{prefix}/{task}/interval_coverage")) is not None
    ]


def format_open_case_scores(scores: dict[str, float], prefix: str) -> list[str]:
    """Return the sentences that say what the remaining-time scores omit, and what the error on open cases is."""
    sentences = []
    if (count := scores.get(f"{prefix}/open_cases")) and f"{prefix}/remaining_time/mae_days" in scores:
        sentences.append(
            f"The remaining time's figures leave out the {format_count(int(count), 'case')} still open. Those tend to "
            "be the long ones, so that error is likely too low."
        )
    if (error := scores.get(f"{prefix}/days_left/mae_days")) is None:
        return sentences
    sentence = f"On open cases, the days left are off by about {error:.3g} days"
    if censored_fraction := scores[f"{prefix}/days_left/censored_fraction"]:
        sentence += f" (at least {scores[f'{prefix}/days_left/min_mae_days']:.3g})"
    if (coverage := scores.get(f"{prefix}/days_left/interval_coverage")) is not None:
        sentence += f", and the intervals cover {format_coverage(coverage, scores[f'{prefix}/interval'])}"
    if censored_fraction:
        sentence += f". For {censored_fraction:.0%} of them the end is not yet known, and was estimated"
    return [*sentences, f"{sentence}."]


def _print_monitoring(scores: dict[str, float], prefix: str, tasks: list[str], interval: float) -> None:
    days = format_count(round(scores[f"{prefix}/days_since_export"]), "day")
    print_message(f"\nThis log goes on for {days} after the model's export. monitoring.csv has each week.")
    if f"{prefix}/retrain" not in scores:
        print_message(
            f"It is too early to tell whether to retrain: that takes results for {MIN_CASE_COUNT} newer cases."
        )
        return
    rows = []
    for task, (metric, name) in product(tasks, _MONITORED_METRICS.items()):
        key = f"{prefix}/{task}/{metric}"
        if (recent := scores.get(f"{key}/recent")) is not None:
            rows.append(
                [
                    f"{task.replace('_', ' ')} {name}",
                    f"{scores[f'{key}/promised']:.0%}",
                    format_coverage(recent, interval) if metric == "interval_coverage" else f"{recent:.0%}",
                    f"{scores[f'{key}/weeks']:.0f}",
                    "has fallen" if scores[f"{key}/has_fallen"] else "holds",
                ]
            )
    print_table(["Measure", "Promised", "Lately", "Weeks", "Verdict"], rows)
    if scores[f"{prefix}/retrain"]:
        print_message("Retrain: the model does clearly worse than it promised. Run `ppm fit` on this log.")
    else:
        print_message("No need to retrain: the model does about as well as it promised.")
