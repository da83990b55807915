"""The time of `Model.forecast` for four weeks of a log, and of that log with ten copies of each case."""

import argparse
import time
from pathlib import Path

import pandas as pd
from common import print_header, print_row
from converted_log import COLUMNS
from fitted_models import add_models_option, load_or_fit_model, open_model_directory, read_core_columns


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--log", default="BPIC12C", help="a public log or a file")
    add_models_option(parser)
    args = parser.parse_args()
    log = read_core_columns(args.log)
    with open_model_directory(args.models) as directory:
        export = log.loc[log["time"] <= log["time"].quantile(0.65, interpolation="lower"), COLUMNS]
        model = load_or_fit_model(export, directory / f"{Path(args.log).stem}_0.65")
    print_header("Cases", "Forecast (s)", "With a scenario (s)", "Simulation (s)")
    for copy_count in (1, 10):
        copies = pd.concat([log[COLUMNS].assign(case_id=log["case_id"] + f"-{index}") for index in range(copy_count)])
        cells = []
        for method, options in [
            ("forecast", {}),
            ("forecast", {"scenario": {"arrival_factor": 1.3}}),
            ("simulate", {}),
        ]:
            started = time.perf_counter()
            getattr(model, method)(copies, **options)
            cells.append(f"{time.perf_counter() - started:.1f}")
        print_row(f"{copies['case_id'].nunique():,}", *cells)


if __name__ == "__main__":
    main()
