"""The calibration of `late_probability` and `open_probability` in `ppm backtest`."""

import argparse

import pandas as pd
from common import SEVEN_LOGS, print_header, print_row

import ppm_lightning
from ppm_lightning.data import public

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--logs", nargs="+", default=SEVEN_LOGS)
parser.add_argument("--seeds", nargs="+", type=int, default=[42, 43, 44], help="the table gives their mean")
args = parser.parse_args()

print_header("Log", "ECE", "Open cases", "Sum of `open_probability`", "Finished cases called open")
for name in args.logs:
    events = getattr(public, name)().log.events[["case_id", "activity", "timestamp", "resource"]]
    # `end_activities=all` applies to the complete log. The model at each cutoff infers the end activities itself.
    runs = [ppm_lightning.backtest(events, data={"end_activities": "all"}, seed_everything=s) for s in args.seeds]
    by_seed = pd.DataFrame([run.metrics for run in runs])
    scores, errors = by_seed.mean(), by_seed["late_probability/calibration_error"]
    expected, actual = scores["status/expected_open_cases"], scores["open_cases"]
    print_row(
        name,
        f"{errors.mean():.3f} ({errors.min():.3f} to {errors.max():.3f})",
        f"{actual:.0f}",
        f"{expected:.0f} ({expected / actual - 1:+.0%})",
        f"{scores['status/finished_cases_called_open']:.0f}",
    )
