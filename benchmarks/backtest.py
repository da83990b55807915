"""Predictions for the cases that were open at past cutoffs, beside a Kaplan-Meier table and LightGBM.

Each log is exported at each cutoff. The package sees only that export, through `ppm fit` and `ppm predict` with default
options. The error is the MAE of the days from the cutoff to the case's end, pooled over the cases that were open.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd
from common import PPM, SEVEN_LOGS, convert_log, print_header, print_row
from converted_log import COLUMNS, read_events
from open_case_baselines import build_event_rows, predict_by_boosting, predict_by_kaplan_meier
from processes import PROCESSES, write_simulated_logs

# `ppm fit` cannot infer the end activities of these simulated processes, and asks for them.
FIT_OPTIONS = {"slow_payers": ["--data.end_activities=Close"], "migration": ["--data.end_activities=Close"]}
HEADER = ["Log", "Open cases", "MAE (days)", "Kaplan-Meier", "LightGBM", "Ratio", "Coverage", "Accuracy (Kaplan-Meier)"]
HEADER += ["Found", "Finished cases called open, per open case", "Exports rejected"]


def fit_and_predict(export, fit_options):
    """Return the predictions by case id, or None if a command rejects `export`. Exit if a command crashes."""
    predict = ["predict", "--ckpt_path=lightning_logs/version_0", "--output=predictions.csv"]
    with tempfile.TemporaryDirectory() as directory:
        export[COLUMNS].to_csv(Path(directory, "export.csv"), index=False)
        for arguments in (["fit", *fit_options], predict):
            command = [*PPM, *arguments, "--data.path=export.csv"]
            result = subprocess.run(command, cwd=directory, capture_output=True, text=True)
            if "Traceback" in result.stderr or result.returncode < 0:
                sys.exit(f"ppm {arguments[0]} ended with status {result.returncode}:\n{result.stderr}")
            if result.returncode:
                print(result.stderr, file=sys.stderr)
                return None
        converters = dict.fromkeys(["case_id", "next_activity"], str)
        return pd.read_csv(Path(directory, "predictions.csv"), converters=converters).set_index("case_id")


def replay_cutoff(events, fraction, fit_options):
    """Return a row per open case and the number of finished cases called open, or None for a rejected export."""
    cutoff = events["time"].quantile(fraction, interpolation="lower")
    export, future = events[events["time"] <= cutoff], events[events["time"] > cutoff].groupby("case_id")
    if (predictions := fit_and_predict(export, fit_options)) is None:
        return None
    idle = cutoff - export.groupby("case_id")["time"].max()
    cases = pd.DataFrame({"actual": future["time"].max() - cutoff, "actual_next": future["activity"].first()})
    cases = cases[cases.index.isin(idle.index)]
    rows = build_event_rows(export.reset_index(drop=True), cutoff, cases.index)
    kaplan_meier, is_called_open = predict_by_kaplan_meier(rows), predictions["status"] == "open"
    cases = cases.assign(
        kaplan_meier=kaplan_meier["days_left"],
        kaplan_meier_next=kaplan_meier["next_activity"],
        boosting=predict_by_boosting(rows),
        model=predictions["remaining_time_days"] - idle,
        low=predictions["remaining_time_days_low"] - idle,
        high=predictions["remaining_time_days_high"] - idle,
        model_next=predictions["next_activity"],
        is_found=is_called_open,
    )
    return cases, int(is_called_open.drop(cases.index).sum())


def score_log(path, fractions, fit_options):
    events = read_events(path)
    replays = [replay for fraction in fractions if (replay := replay_cutoff(events, fraction, fit_options))]
    scores = {"rejected_count": len(fractions) - len(replays)}
    if not replays:
        return scores
    tables, false_open_counts = zip(*replays, strict=True)
    cases = pd.concat(tables)
    errors = {name: (cases[name] - cases["actual"]).abs().mean() for name in ("model", "kaplan_meier", "boosting")}
    return scores | {
        "open_count": len(cases),
        **{f"{name}_mae": error for name, error in errors.items()},
        "mae_ratio": errors["model"] / min(errors["kaplan_meier"], errors["boosting"]),
        "coverage": cases["actual"].between(cases["low"], cases["high"]).mean(),
        "model_accuracy": (cases["model_next"] == cases["actual_next"]).mean(),
        "kaplan_meier_accuracy": (cases["kaplan_meier_next"] == cases["actual_next"]).mean(),
        "open_recall": cases["is_found"].mean(),
        "false_open_ratio": sum(false_open_counts) / len(cases),
        "past_end_fraction": (cases["model"] < -1e-3).mean(),
    }


def format_scores(scores):
    if "mae_ratio" not in scores:
        return [*[""] * (len(HEADER) - 2), scores["rejected_count"]]
    return [
        scores["open_count"],
        *(f"{scores[f'{name}_mae']:.1f}" for name in ("model", "kaplan_meier", "boosting")),
        f"{scores['mae_ratio']:.2f}",
        f"{scores['coverage']:.0%}",
        f"{scores['model_accuracy']:.0%} ({scores['kaplan_meier_accuracy']:.0%})",
        f"{scores['open_recall']:.0%}",
        f"{scores['false_open_ratio']:.2f}",
        scores["rejected_count"],
    ]


def print_summary(scores):
    means, ratios = scores.mean(), scores["mae_ratio"].dropna()
    print(
        f"\nRatio: geometric mean {statistics.geometric_mean(ratios):.3f}, maximum {ratios.max():.3f}. "
        f"Mean coverage: {means['coverage']:.1%}. "
        f"Mean gain in accuracy: {100 * (means['model_accuracy'] - means['kaplan_meier_accuracy']):.1f} points. "
        f"Predicted ends before the cutoff: {means['past_end_fraction']:.1%}."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logs", nargs="+", default=SEVEN_LOGS, help=f"public logs, files, or {', '.join(PROCESSES)}")
    parser.add_argument(
        "--fractions", nargs="+", type=float, default=[0.5, 0.6, 0.7], help="the cutoffs, as fractions of the events"
    )
    args = parser.parse_args()
    results = []
    print_header(*HEADER)
    with tempfile.TemporaryDirectory() as name:
        write_simulated_logs(directory := Path(name))
        for log in args.logs:
            path = directory / f"{log}.csv" if log in PROCESSES else convert_log(log, directory)
            results.append(score_log(path, args.fractions, FIT_OPTIONS.get(log, [])))
            print_row(path.stem, *format_scores(results[-1]))
    if "mae_ratio" in (scores := pd.DataFrame(results)):
        print_summary(scores)


if __name__ == "__main__":
    main()
