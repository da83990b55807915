"""Writes a synthetic log with a given number of events.

Cases have about ten events. Each activity has three possible successors and its own mean wait. The rows are
sorted by timestamp, so the cases are interleaved, as in a database export.
"""

import argparse

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("path")
parser.add_argument("events", type=int)
parser.add_argument("--export", type=int, help="End each case with Close, and keep only the first EXPORT events.")
parser.add_argument("--running", action="store_true", help="Keep only the first three events of each case.")
parser.add_argument("--long_case", type=int, default=0, help="Add an early case of LONG_CASE events.")
args = parser.parse_args()
events = args.events
# In a shorter period, about an eighth of an export's cases are still open.
period_seconds = 5e6 if args.export else 3e7
rng = np.random.default_rng(0)
case = np.sort(rng.integers(events // 10, size=events))
step = pd.Series(rng.choice([1, 2, 5], events, p=[0.7, 0.2, 0.1])).groupby(case).cumsum() % 30
seconds = case * (period_seconds / case.max()) + (rng.exponential(1e4, events) * (1 + step % 7)).groupby(case).cumsum()
log = pd.DataFrame(
    {
        "Case ID": "order-" + pd.Series(case).astype("str"),
        "Activity": "Step " + step.astype("str"),
        "Timestamp": np.datetime64("2023-01-01") + seconds.to_numpy().astype("timedelta64[s]"),
        "Resource": "user-" + pd.Series(rng.integers(200, size=events)).astype("str"),
    }
)
if args.running:
    log = log.groupby(case).head(3)
if args.export:
    log["Activity"] = log["Activity"].where(log["Case ID"].duplicated(keep="last"), "Close")
    log = log.nsmallest(args.export, "Timestamp")
if args.long_case:
    steps = [f"Step {number % 30}" for number in range(args.long_case - 1)]
    times = np.datetime64("2023-01-01") + np.arange(args.long_case).astype("timedelta64[s]")
    long_case = {"Case ID": "long", "Activity": [*steps, "Close"], "Timestamp": times, "Resource": "user-0"}
    log = pd.concat([log, pd.DataFrame(long_case)])
csv.write_csv(pa.Table.from_pandas(log.sort_values("Timestamp"), preserve_index=False), args.path)
