"""The accuracy baselines on the prefixes of finished cases: a counting model, and one LightGBM model per task.

Both are fitted on the first 64% of the cases by start time, and scored on prefixes 1..n-1 of the last 20%.
They are a fixed reference: do not tune them. Prints one JSON object.
"""

import argparse
import json

import lightgbm
import numpy as np
import pandas as pd
from converted_log import TEST, TRAIN, VALIDATION, read_split_events

TARGETS = ("next_activity", "next_time", "remaining_time")
RECENT_ACTIVITIES = ["activity", "back_1", "back_2", "back_3"]


def read_prefixes(path):
    """Return the features and targets of each prefix. Code 0 is a value that is absent from the training cases."""
    events = read_split_events(path)
    case, timestamps, rows = events["case"], events["timestamp"].dt, events[["partition"]]
    for column in ("activity", "resource"):
        vocabulary = pd.Index(events.loc[events["partition"] == TRAIN, column].unique())
        rows[column] = vocabulary.get_indexer(events[column]) + 1
    activities = rows["activity"].groupby(case)
    rows = rows.assign(
        **events[["position", "elapsed", "gap"]],
        weekday=timestamps.day_of_week,
        hour=timestamps.hour + timestamps.minute / 60,
        resource_back_1=rows["resource"].groupby(case).shift(1, fill_value=0),
        **{f"back_{lag}": activities.shift(lag, fill_value=0) for lag in (1, 2, 3)},
        next_activity=activities.shift(-1),
        next_time=events["gap"].groupby(case).shift(-1),
        remaining_time=events["remaining_time"],
    )
    counts = pd.get_dummies(rows["activity"], prefix="count", dtype="int32").groupby(case).cumsum()
    return pd.concat([rows, counts], axis=1).dropna(subset="next_time")


def predict_by_counting(rows, target):
    """Return the mode or median after the last three activities, backing off to fewer below five occurrences."""
    train, test = rows[rows["partition"] == TRAIN], rows[rows["partition"] == TEST]
    aggregate = (lambda values: values.mode().iloc[0]) if target == "next_activity" else pd.Series.median
    predictions = pd.Series(np.nan, index=test.index)
    for depth in (3, 2, 1):
        key = RECENT_ACTIVITIES[:depth]
        groups = train.groupby(key)[target]
        table = groups.agg(aggregate)[groups.size() >= (5 if depth > 1 else 1)]
        predictions = predictions.fillna(test.join(table.rename("prediction"), on=key)["prediction"])
    return predictions.fillna(aggregate(train[target])).to_numpy()


def predict_by_boosting(rows, target):
    features = rows.drop(columns=["partition", *TARGETS])
    parameters = {"objective": "l1", "learning_rate": 0.07, "verbose": -1}
    if target == "next_activity":
        class_count = int(rows[["activity", target]].max().max()) + 1
        parameters |= {"objective": "multiclass", "num_class": class_count}
        parameters |= {"min_sum_hessian_in_leaf": 1, "lambda_l2": 1}
    categorical = [*RECENT_ACTIVITIES, "resource", "resource_back_1"]
    train, validation = (
        lightgbm.Dataset(features[mask], rows.loc[mask, target], categorical_feature=categorical)
        for mask in (rows["partition"] == TRAIN, rows["partition"] == VALIDATION)
    )
    model = lightgbm.train(parameters, train, 500, [validation], callbacks=[lightgbm.early_stopping(20, verbose=False)])
    output = np.asarray(model.predict(features[rows["partition"] == TEST]))
    return output.argmax(1) if target == "next_activity" else output.clip(0)


def compute_score(rows, target, predictions):
    """Return the accuracy of `next_activity`, where an unseen activity is a miss, or the MAE of a time."""
    actual = rows.loc[rows["partition"] == TEST, target].to_numpy()
    if target == "next_activity":
        return float(((predictions == actual) & (actual > 0)).mean())
    return float(np.abs(predictions - actual).mean())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", help="a CSV file from `ppm convert`")
    prefixes = read_prefixes(parser.parse_args().log)
    scores = {
        name: {target: round(compute_score(prefixes, target, predict(prefixes, target)), 4) for target in TARGETS}
        for name, predict in {"counting": predict_by_counting, "boosting": predict_by_boosting}.items()
    }
    print(json.dumps({"test_prefixes": int((prefixes["partition"] == TEST).sum()), **scores}))
