"""How closely simulated cases resemble the last 20% of a log's cases, beside resampling the earlier cases.

The model is trained on the log as it stood when those cases began to arrive. The baseline draws a finished earlier case
for each real one, and moves it by whole weeks to that case's start. All events after the log's end are cut off.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from common import print_header, print_row
from converted_log import COLUMNS, DAY
from fitted_models import add_models_option, load_or_fit_model, open_model_directory, read_core_columns
from scipy.stats import wasserstein_distance

FIVE_LOGS = ["Helpdesk", "Sepsis", "BPIC20DD", "BPIC20ID", "BPIC12C"]
WEEK, MAX_WEEKS, SEEDS = pd.Timedelta(weeks=1), 104, range(3)


def count_trigrams(events):
    """Each case is padded with two start and two end symbols."""
    traces = [("", "", *trace, "", "") for trace in events.groupby("case_id")["activity"].agg(tuple)]
    return pd.Series([trace[index : index + 3] for trace in traces for index in range(len(trace) - 2)]).value_counts()


def count_hours(events):
    return (events["time"].dt.day_of_week * 24 + events["time"].dt.hour).value_counts()


def compute_cycle_days(events):
    times = events.groupby("case_id")["time"]
    return (times.max() - times.min()) / DAY


def compute_distances(real, simulated):
    """Return the total variation distances of 3-grams and of hours of the week, and the cycle times' Wasserstein-1."""
    counts = [(count(real), count(simulated)) for count in (count_trigrams, count_hours)]
    variations = [(a / a.sum()).sub(b / b.sum(), fill_value=0).abs().sum() / 2 for a, b in counts]
    return [*variations, wasserstein_distance(compute_cycle_days(real), compute_cycle_days(simulated))]


def resample_cases(finished, real_starts, seed):
    starts = finished.groupby("case_id")["time"].min().sample(len(real_starts), replace=True, random_state=seed)
    weeks = ((real_starts.array - starts.array) / WEEK).round()
    events = pd.DataFrame({"case_id": starts.index, "shift": weeks * WEEK}).reset_index().merge(finished)
    return events.assign(case_id=events["index"], time=events["time"] + events["shift"])


def score_log(log, directory):
    """Return the mean distances of the model and of the baseline, and the real mean cycle time."""
    starts = log.groupby("case_id")["time"].transform("min")
    cutoff = starts[~log["case_id"].duplicated()].quantile(0.8, interpolation="lower")
    end = min(log["time"].max(), cutoff + MAX_WEEKS * WEEK)
    export, real = log[log["time"] <= cutoff], log[(starts > cutoff) & (log["time"] <= end)]
    real_starts, model = real.groupby("case_id")["time"].min(), load_or_fit_model(export[COLUMNS], directory)
    statuses = model.predict(export[COLUMNS]).set_index("case_id")["status"]
    finished, distances = export[export["case_id"].map(statuses) == "finished"], []
    for seed in SEEDS:
        future = model.simulate(export[COLUMNS], weeks=min(MAX_WEEKS, (end - cutoff) // WEEK + 1), seed=seed)
        future = future[~future["case_id"].isin(statuses.index)].assign(time=future["timestamp"].dt.tz_convert("UTC"))
        future = future[future.groupby("case_id")["time"].transform("min") <= real_starts.max()]
        candidates = future, resample_cases(finished, real_starts, seed)
        distances.append([compute_distances(real, events[events["time"] <= end]) for events in candidates])
    return np.mean(distances, 0), compute_cycle_days(real).mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logs", nargs="+", default=FIVE_LOGS, help="public logs or files")
    add_models_option(parser)
    args = parser.parse_args()
    titles = ["3-grams", "Resampled", "Hour of week", "Resampled", "Cycle time (days)", "Resampled", "Real mean (days)"]
    print_header("Log", *titles)
    with open_model_directory(args.models) as directory:
        for log in args.logs:
            distances, mean_days = score_log(read_core_columns(log), directory / f"{Path(log).stem}_simulation")
            print_row(Path(log).stem, *(f"{value:.2f}" for value in distances.T.ravel()), f"{mean_days:.1f}")


if __name__ == "__main__":
    main()
