"""Forecasts of the whole process for four weeks from past exports, beside four extrapolations of each series.

A cell is the model's absolute error over that of the best extrapolation, which is chosen in hindsight for each log and
quantity, and then the coverage of the 80% intervals.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from common import SEVEN_LOGS, print_header, print_row
from converted_log import COLUMNS
from fitted_models import add_models_option, load_or_fit_model, open_model_directory, read_core_columns

QUANTITIES = ["arrivals", "total_closed", "total_events", "resource_events"]
KEY = ["quantity", "group", "week"]
WEEK, HORIZON_WEEKS, HISTORY_WEEKS = pd.Timedelta(weeks=1), 4, 13
TRAINING_FRACTIONS, CUTOFF_OFFSETS_WEEKS = (0.5, 0.65), (0, 2, 4, 6)


def count_weekly(log, cutoff):
    """True counts, with a row per (quantity, group) and a column per week. Week 0 starts at `cutoff`."""
    weeks = range(-HISTORY_WEEKS, HORIZON_WEEKS)
    week = np.ceil((log["time"] - cutoff) / WEEK).astype(int) - 1
    first, last = week.groupby(log["case_id"]).min(), week.groupby(log["case_id"]).max()
    totals = {
        "arrivals": [(first == number).sum() for number in weeks],
        "total_closed": [(last == number).sum() for number in weeks],
    }
    tables = {name: pd.DataFrame([counts], [""], weeks) for name, counts in totals.items()}
    for name, column in (("total_events", "activity"), ("resource_events", "resource")):
        tables[name] = pd.crosstab(log[column], week).reindex(columns=weeks, fill_value=0)
    return pd.concat(tables, names=KEY[:2]).rename_axis(columns="week")


def compute_baselines(counts, age_weeks):
    history = counts.loc[:, -min(HISTORY_WEEKS, max(age_weeks, 1)) : -1]
    return {
        "last_week": history[-1],
        "mean_4": history.loc[:, -4:].mean(axis=1),
        "mean_13": history.mean(axis=1),
        "smoothing": history.T.ewm(alpha=0.3).mean().iloc[-1],
    }


def replay_log(log, name, directory):
    """Yield a table per cutoff: the true count and every forecast, by quantity, group and week."""
    for fraction in TRAINING_FRACTIONS:
        training_cutoff = log["time"].quantile(fraction, interpolation="lower")
        model = load_or_fit_model(log.loc[log["time"] <= training_cutoff, COLUMNS], directory / f"{name}_{fraction}")
        for offset in CUTOFF_OFFSETS_WEEKS:
            export = log[log["time"] <= training_cutoff + offset * WEEK]
            cutoff = export["time"].max()
            if cutoff + HORIZON_WEEKS * WEEK > log["time"].quantile(
                0.97
            ):  # Logs of finished cases thin out at the end.
                break
            counts, predicted = count_weekly(log, cutoff), model.forecast(export[COLUMNS])
            predicted["week"] = predicted["week_start"].rank(method="dense").astype(int) - 1
            rows = counts.loc[:, 0:].stack().to_frame("actual")
            rows = rows.join(predicted.set_index(KEY)[["expected", "low", "high"]], how="outer").fillna(0)
            baselines = compute_baselines(counts, (cutoff - log["time"].min()) // WEEK)
            yield rows.join(pd.DataFrame(baselines)).fillna(0).reset_index()


def score_quantity(rows):
    """Return the error ratio, and the coverage of the series that had at least 5 a week."""
    errors = rows.drop(columns=[*KEY, "actual", "low", "high"]).sub(rows["actual"], axis=0).abs().sum()
    frequent = rows[rows["mean_13"] >= 5] if (rows["mean_13"] >= 5).any() else rows
    coverage = frequent["actual"].between(frequent["low"], frequent["high"]).mean()
    return errors["expected"] / errors.drop("expected").min(), coverage


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logs", nargs="+", default=SEVEN_LOGS, help="public logs or files")
    add_models_option(parser)
    args, scores = parser.parse_args(), []
    print_header("Log", "Arrivals", "Closures", "Events by activity", "By resource")
    with open_model_directory(args.models) as directory:
        for log in args.logs:
            rows = pd.concat(replay_log(read_core_columns(log), name := Path(log).stem, directory))
            scores.append([score_quantity(rows[rows["quantity"] == quantity]) for quantity in QUANTITIES])
            print_row(name, *(f"{ratio:.2f} ({coverage:.0%})" for ratio, coverage in scores[-1]))
    ratios, coverages = np.moveaxis(scores, -1, 0)
    means = zip(np.exp(np.log(ratios).mean(0)), coverages.mean(0), strict=True)
    print_row("**Geometric mean (mean)**", *(f"{ratio:.3f} ({coverage:.0%})" for ratio, coverage in means))


if __name__ == "__main__":
    main()
