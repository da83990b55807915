"""Reads the CSV files that `ppm convert` writes, for baselines that must not depend on the package."""

import numpy as np
import pandas as pd

COLUMNS = ["case_id", "activity", "timestamp", "resource"]
EPOCH, DAY = pd.Timestamp("1970-01-01", tz="UTC"), pd.Timedelta(days=1)
TRAIN, VALIDATION, TEST = range(3)


def read_events(path):
    """Return the events in file order. `time` is the timestamp in days since `EPOCH`."""
    events = pd.read_csv(path, dtype=str, keep_default_na=False, usecols=COLUMNS)
    return events.assign(time=(pd.to_datetime(events["timestamp"], utc=True, format="ISO8601") - EPOCH) / DAY)


def read_split_events(path):
    """Return the events ordered by case start and time, with a 64/16/20 temporal split of the cases in `partition`.

    `case` is the case's index. `elapsed`, `gap` and `remaining_time` are in days.
    """
    events = pd.read_csv(path, dtype=str, keep_default_na=False)
    events["timestamp"] = pd.to_datetime(events["timestamp"], utc=True, format="ISO8601")
    events["start"] = events.groupby("case_id")["timestamp"].transform("min")
    events["file_order"] = pd.factorize(events["case_id"])[0]
    events = events.sort_values(["start", "file_order", "timestamp"], kind="stable", ignore_index=True)
    case, case_ids = pd.factorize(events["case_id"])
    timestamps = events["timestamp"].groupby(case)
    return events.assign(
        case=case,
        partition=np.digitize(case, [int(0.64 * len(case_ids)), int(0.8 * len(case_ids))]),
        position=timestamps.cumcount(),
        elapsed=(events["timestamp"] - events["start"]) / DAY,
        gap=(timestamps.diff() / DAY).fillna(0),
        remaining_time=(timestamps.transform("max") - events["timestamp"]) / DAY,
    )
