"""The Brier score of `late_probability` over that of a LightGBM classifier, for deadlines 1 to 28 days ahead.

Both are trained at two past cutoffs of each log with default options, and both are told which cases are open. Each
model then predicts at six later cutoffs, which fall on different weekdays and hours. The classifier is a fixed
reference: do not tune it.
"""

import argparse
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import pandas as pd
from common import SEVEN_LOGS, convert_log, print_header, print_row
from converted_log import COLUMNS, DAY, EPOCH, read_events
from open_case_baselines import (
    EVENT_FEATURES,
    build_event_rows,
    compute_time_in_week,
    find_open_rows,
    fit_lightgbm,
    sample_snapshots,
)

import ppm_lightning

HORIZONS, TRAINING_FRACTIONS, SNAPSHOT_COUNT = (1, 2, 4, 7, 28), (0.5, 0.65), 100_000
CUTOFF_OFFSETS = 1.37 * np.arange(1, 7)
FINISHED_RULE = {"attribute": "case_status", "equals": "closed"}


def build_features(rows, indexes, now, horizon):
    events = rows.iloc[indexes]
    idle = now - events["time"].to_numpy()
    return events[EVENT_FEATURES].assign(
        idle=idle,
        age=events["elapsed"].to_numpy() + idle,
        horizon=horizon,
        now_in_week=compute_time_in_week(now),
        deadline_in_week=compute_time_in_week(now + horizon),
    )


def fit_classifier(rows, cutoff):
    """Fit on snapshots whose deadline is before `cutoff`, so that no label is censored."""
    rng = np.random.default_rng(0)
    indexes, idle = sample_snapshots(rng, rows["wait"].fillna(0).to_numpy(), SNAPSHOT_COUNT)
    horizon, now = rng.choice(HORIZONS, SNAPSHOT_COUNT), rows["time"].to_numpy()[indexes] + idle
    features, is_late = (
        build_features(rows, indexes, now, horizon),
        rows["remaining"].to_numpy()[indexes] - idle > horizon,
    )
    is_observed, case_indexes = now + horizon < cutoff, pd.factorize(rows["case_id"])[0][indexes]
    return fit_lightgbm("binary", features[is_observed], is_late[is_observed], case_indexes[is_observed])


def score_log(path):
    """Return the ratio of the Brier scores for each of `HORIZONS`."""
    # In time order, the classifier's category codes are the same at every cutoff.
    events = read_events(path).sort_values("time", kind="stable", ignore_index=True)
    ends, squared_errors = events.groupby("case_id")["time"].max(), defaultdict(lambda: np.zeros(2))

    def export_log(cutoff):
        export, open_ids = events[events["time"] <= cutoff], ends.index[ends > cutoff]
        status = np.where(export["case_id"].isin(open_ids), "open", "closed")
        return export[COLUMNS].assign(case_status=status), build_event_rows(export, cutoff, open_ids)

    for fraction in TRAINING_FRACTIONS:
        training_cutoff = events["time"].quantile(fraction, interpolation="lower")
        export, rows = export_log(training_cutoff)
        classifier = fit_classifier(rows, training_cutoff)
        trainer = {"enable_progress_bar": False, "default_root_dir": path.parent}
        model = ppm_lightning.fit(export, data={"finished": FINISHED_RULE}, trainer=trainer)
        for cutoff in training_cutoff + CUTOFF_OFFSETS:
            export, rows = export_log(cutoff)
            indexes = find_open_rows(rows)
            case_ids = rows["case_id"].to_numpy()[indexes]
            for horizon in HORIZONS:
                as_of, deadline = ((EPOCH + time * DAY).round("us").isoformat() for time in (cutoff, cutoff + horizon))
                predictions = model.predict(export, as_of=as_of, deadline=deadline).set_index("case_id")
                baseline = classifier.predict(build_features(rows, indexes, np.full(len(indexes), cutoff), horizon))
                probabilities = np.stack([predictions["late_probability"][case_ids], baseline])
                is_late = ends[case_ids].to_numpy() > cutoff + horizon
                squared_errors[horizon] += ((probabilities - is_late) ** 2).sum(1)
    return [model_error / baseline_error for model_error, baseline_error in squared_errors.values()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logs", nargs="+", default=SEVEN_LOGS, help="public logs or files")
    logs, ratios = parser.parse_args().logs, []
    print_header("Days to the deadline", *HORIZONS)
    for log in logs:
        with tempfile.TemporaryDirectory() as directory:
            ratios.append(score_log(path := convert_log(log, Path(directory))))
        print_row(path.stem, *(f"{ratio:.2f}" for ratio in ratios[-1]))
    log_ratios = np.log(ratios)
    print_row("**Geometric mean**", *(f"{ratio:.2f}" for ratio in np.exp(log_ratios.mean(0))))
    print(f"\nGeometric mean over all horizons: {np.exp(log_ratios.mean()):.3f}.")


if __name__ == "__main__":
    main()
