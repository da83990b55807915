"""The backlog after eight weeks of the simulated service desk: the forecast under each scenario, and the true mean."""

import argparse
import sys

import numpy as np
import pandas as pd
from common import BENCHMARKS, print_header, print_row
from fitted_models import add_models_option, load_or_fit_model, open_model_directory

sys.path.append(str(BENCHMARKS.parent / "tests" / "support"))
from service_desk import CUTOFF, Scenario, export_log, simulate_log

WEEKS, FUTURE_COUNT = 8, 20
# Title: (the scenario file's contents, the same change in the desk).
SCENARIOS = {
    "No change": (None, Scenario()),
    "30% more arrivals": ({"arrival_factor": 1.3}, Scenario(arrival_factor=1.3)),
    "60% more arrivals": ({"arrival_factor": 1.6}, Scenario(arrival_factor=1.6)),
    "Network at half capacity": ({"capacity_factor": {"network": 0.5}}, Scenario(staff={"network": 1})),
    "Accounts at double capacity": ({"capacity_factor": {"accounts": 2}}, Scenario(staff={"accounts": 6})),
}


def count_backlog(log):
    times, end = log.groupby("case_id")["timestamp"], CUTOFF + pd.Timedelta(weeks=WEEKS)
    return ((times.min() <= end) & (times.max() > end)).sum()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    add_models_option(parser)
    args = parser.parse_args()
    print_header("Seed", *SCENARIOS)
    with open_model_directory(args.models) as directory:
        for seed in args.seeds:
            export, cells = export_log(simulate_log(seed)), []
            model = load_or_fit_model(export, directory / f"desk{seed}")
            for scenario, change in SCENARIOS.values():
                backlog = model.forecast(export, weeks=WEEKS, scenario=scenario).query("quantity == 'backlog'")
                actual = np.mean([count_backlog(simulate_log(seed, change, future)) for future in range(FUTURE_COUNT)])
                cells.append(f"{backlog['expected'].iloc[-1]:.0f} ({actual:.0f})")
            print_row(seed, *cells)


if __name__ == "__main__":
    main()
