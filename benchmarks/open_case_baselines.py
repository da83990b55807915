"""The baselines for cases that are open at a cutoff. Both are told which cases those are.

They are a fixed reference: do not tune them. Times are in days, as in `converted_log.read_events`.
"""

import lightgbm
import numpy as np
import pandas as pd

CATEGORICAL_FEATURES = ["activity_code", "back_1", "back_2", "back_3", "resource_code", "resource_back_1"]
EVENT_FEATURES = [*CATEGORICAL_FEATURES, "position", "elapsed", "gap", "weekday", "hour"]
SNAPSHOT_COUNT, RECENT_TRANSITION_COUNT = 30_000, 50


def compute_time_in_week(time):
    """Return the days since Monday 00:00. The epoch was a Thursday."""
    return (time + 3) % 7


def build_event_rows(export, cutoff, open_ids):
    """Return each event's features and targets. In an open case, `wait` and `remaining` are censored at `cutoff`."""
    rows = export.assign(
        activity_code=pd.factorize(export["activity"])[0] + 1, resource_code=pd.factorize(export["resource"])[0] + 1
    )
    cases, time = rows.groupby("case_id", sort=False), rows["time"]
    is_open, next_time = rows["case_id"].isin(open_ids), cases["time"].shift(-1)
    return rows.assign(
        is_open=is_open,
        is_last=next_time.isna(),
        next_activity=cases["activity"].shift(-1),
        wait=next_time.mask(next_time.isna() & is_open, cutoff) - time,
        remaining=cases["time"].transform("max").mask(is_open, cutoff) - time,
        position=cases.cumcount(),
        elapsed=time - cases["time"].transform("min"),
        gap=cases["time"].diff().fillna(0),
        weekday=compute_time_in_week(time) // 1,
        hour=time % 1 * 24,
        resource_back_1=cases["resource_code"].shift(1, fill_value=0),
        **{f"back_{lag}": cases["activity_code"].shift(lag, fill_value=0) for lag in (1, 2, 3)},
    )


def find_open_rows(rows):
    """Return the index of each open case's last event."""
    return np.flatnonzero(rows["is_last"] & rows["is_open"])


def predict_by_kaplan_meier(rows):
    """Return each open case's `days_left` and `next_activity`, from longer waits after the same activity."""
    rows = rows.assign(wait_end=rows["time"] + rows["wait"]).sort_values("remaining", kind="stable")
    rows_by_activity, predictions = dict(list(rows.groupby("activity"))), {}
    for last in rows.iloc[find_open_rows(rows)].itertuples():
        same_activity = rows_by_activity[last.activity]
        longer = same_activity[same_activity["wait"] > last.wait]
        transitions = (longer if longer["next_activity"].count() >= 5 else same_activity).dropna(subset="next_activity")
        next_activity = transitions.nlargest(RECENT_TRANSITION_COUNT, "wait_end")["next_activity"].mode().min()
        if (~longer["is_open"]).sum() < 5:
            longer = rows[rows["wait"] > last.wait]
        survival = np.cumprod(1 - ~longer["is_open"].to_numpy() / np.arange(len(longer), 0, -1))
        median_index = min((survival > 0.5).sum(), len(longer) - 1)
        median = longer["remaining"].iloc[median_index] if len(longer) else 2 * last.wait
        predictions[last.case_id] = {"days_left": median - last.wait, "next_activity": next_activity}
    return pd.DataFrame.from_dict(predictions, "index")


def sample_snapshots(rng, waits, count):
    """Return event indexes, and idle times after those events.

    An event's probability is proportional to its wait, like the probability that an export falls within that wait.
    """
    indexes = rng.choice(len(waits), count, p=waits / waits.sum())
    return indexes, rng.random(count) * waits[indexes]


def fit_lightgbm(objective, features, targets, case_indexes):
    """Fit on snapshots, with every fifth case held out for early stopping."""
    is_validation = case_indexes % 5 == 0
    train, validation = (
        lightgbm.Dataset(features[mask], targets[mask], categorical_feature=CATEGORICAL_FEATURES)
        for mask in (~is_validation, is_validation)
    )
    parameters = {"objective": objective, "learning_rate": 0.1, "verbose": -1, "deterministic": True}
    return lightgbm.train(parameters, train, 300, [validation], callbacks=[lightgbm.early_stopping(15, verbose=False)])


def predict_by_boosting(rows):
    """Return each open case's days left, from LightGBM on snapshots of the finished cases."""
    counts = pd.get_dummies(rows["activity_code"], prefix="count", dtype="int32").groupby(rows["case_id"]).cumsum()
    features = pd.concat([rows[EVENT_FEATURES], counts[counts.gt(0).sum().nlargest(40).index]], axis=1)

    def build_snapshots(indexes, idle):
        age, now = (rows[column].to_numpy()[indexes] + idle for column in ("elapsed", "time"))
        return features.iloc[indexes].assign(idle=idle, age=age, now_in_week=compute_time_in_week(now))

    waits = rows["wait"].mask(rows["is_open"]).fillna(0).to_numpy()
    indexes, idle = sample_snapshots(np.random.default_rng(0), waits, SNAPSHOT_COUNT)
    days_left = rows["remaining"].to_numpy()[indexes] - idle
    model = fit_lightgbm("l1", build_snapshots(indexes, idle), days_left, pd.factorize(rows["case_id"])[0][indexes])
    indexes = find_open_rows(rows)
    predictions = model.predict(build_snapshots(indexes, rows["wait"].to_numpy()[indexes]))
    return pd.Series(np.clip(predictions, 0, None), rows["case_id"].to_numpy()[indexes])
