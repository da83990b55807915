"""Anomaly detection on public logs with injected control-flow anomalies, through `fit` and `predict`.

    python benchmarks/anomalies.py BPIC12C BPIC20DD Sepsis
    python benchmarks/anomalies.py Helpdesk --fraction 0 --seeds 1

The model is fitted with default options on the changed log, without labels, and scores that same log. The
last column is out of sample: best.ckpt scores the newest fifth of the cases, which are its test cases.
"""

import argparse
import tempfile
import warnings

import numpy as np
import pandas as pd
from common import print_header, print_row
from sklearn.metrics import precision_recall_curve

import ppm_lightning
from ppm_lightning.training.job import build_data_module
from ppm_lightning.training.parser import resolve_config

KINDS = ("skip", "insert", "repeat", "move")
MAX_DISTANCE = 5


def load_events(name):
    return build_data_module(resolve_config({"data": name})).log.events[
        ["case_id", "activity", "timestamp", "resource"]
    ]


def change_case(rows, times, kind, rows_by_activity, rng):
    """Return a case's source rows and timestamps after one change. A move permutes the steps and keeps the times."""
    count = len(rows)

    def insert_rows(index, new_rows):
        before, after = times[max(index - 1, 0)], times[min(index, len(times) - 1)]
        new_times = before + (after - before) * np.sort(rng.random(len(new_rows)))
        return np.insert(rows, index, new_rows), np.insert(times, index, new_times)

    if kind == "insert":  # 1 or 2 of the log's own activities, each with a resource that performs it.
        for _ in range(rng.integers(1, 3)):
            new_row = rng.choice(rows_by_activity[rng.integers(len(rows_by_activity))])
            rows, times = insert_rows(rng.integers(len(rows) + 1), [new_row])
        return rows, times
    size = rng.integers(2, 4) if kind == "repeat" else rng.integers(1, 3)
    start = rng.integers(count - size + 1)
    block = np.arange(start, start + size)
    if kind == "skip":
        return np.delete(rows, block), np.delete(times, block)
    if kind == "repeat":
        return insert_rows(rng.integers(start + size, min(start + size + MAX_DISTANCE, count) + 1), rows[block])
    index = rng.integers(max(start - MAX_DISTANCE, 0), min(start + MAX_DISTANCE, count - size) + 1)
    return np.insert(np.delete(rows, block), index, rows[block]), times


def inject_anomalies(events, fraction, seed):
    """Return the changed log, and each case's kind of anomaly or "". Only cases of 3 or more events are changed."""
    rng, cases = np.random.default_rng(seed), events.groupby("case_id", sort=False).indices
    times, activities = events["timestamp"].dt.tz_convert(None).to_numpy(), events["activity"].to_numpy()
    rows_by_activity = list(events.groupby("activity").indices.values())
    parts, kinds = {case: (rows, times[rows]) for case, rows in cases.items()}, pd.Series("", list(cases))
    eligible = [case for case, rows in cases.items() if len(rows) >= 3]
    for case in rng.choice(eligible, round(fraction * len(cases)), replace=False):
        rows = cases[case]
        while np.array_equal(activities[parts[case][0]], activities[rows]):
            kinds[case] = kind = KINDS[rng.integers(len(KINDS))]
            parts[case] = change_case(rows, times[rows], kind, rows_by_activity, rng)
    all_rows, all_times = map(np.concatenate, zip(*parts.values(), strict=True))
    case_ids = np.repeat(list(parts), [len(rows) for rows, _ in parts.values()])
    timestamps = pd.to_datetime(all_times, utc=True).tz_convert(events["timestamp"].dt.tz)
    return events.iloc[all_rows].reset_index(drop=True).assign(case_id=case_ids, timestamp=timestamps), kinds


def compute_best_f1(is_changed, scores):
    precision, recall, _ = precision_recall_curve(is_changed, scores)
    return np.max(2 * precision * recall / (precision + recall).clip(1e-12))


def score_log(events, fraction, seed):
    log, kinds = inject_anomalies(events, fraction, seed)
    with tempfile.TemporaryDirectory() as directory:
        trainer = {"default_root_dir": directory, "enable_progress_bar": False, "accelerator": "cpu"}
        model = ppm_lightning.fit(log, seed_everything=seed, trainer=trainer)
        table, held_out_table = (
            each.predict(log, anomalies=True).set_index("case_id").loc[kinds.index]
            for each in (model, ppm_lightning.load(model.checkpoint.with_name("best.ckpt")))
        )
    is_test_case = table["case_start"].rank(pct=True) > 0.8
    is_changed = kinds != ""
    return {
        "Best F1": compute_best_f1(is_changed, table["anomaly_score"]) if fraction else np.nan,
        "Untouched cases flagged": table["is_anomaly"][~is_changed].mean(),
        "Changed cases flagged": table["is_anomaly"][is_changed].mean(),
        "Untouched test cases flagged": held_out_table["is_anomaly"][is_test_case & ~is_changed].mean(),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("logs", nargs="+")
    parser.add_argument("--fraction", type=float, default=0.1, help="the fraction of cases to change")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    for index, name in enumerate(arguments.logs):
        events = load_events(name)
        scores = pd.DataFrame([score_log(events, arguments.fraction, seed) for seed in arguments.seeds])
        if not index:
            print_header("Log", *scores)
        print_row(name, *(f"{x.mean():.3f} ({x.min():.3f} to {x.max():.3f})" for _, x in scores.items()))
