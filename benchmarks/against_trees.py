"""The wall time of `ppm fit` with default options, beside that of prefix_baselines.py, which needs lightgbm."""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

from common import BENCHMARKS, NINE_LOGS, PPM, convert_log, print_header, print_row, run, write_synthetic_log

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--logs", nargs="+", default=NINE_LOGS, help="public logs, or event counts of synthetic logs")
args = parser.parse_args()

ratios = []
print_header("Log", "Baselines (s)", "ppm fit (s)", "Ratio")
for log in args.logs:
    with tempfile.TemporaryDirectory() as root:
        source = write_synthetic_log(Path(root, "synthetic.csv"), log) if log.isdigit() else log
        (directory := Path(root, "converted")).mkdir()
        path = convert_log(source, directory)
        baseline_seconds = run(sys.executable, BENCHMARKS / "prefix_baselines.py", path).seconds
        fit_seconds = run(*PPM, "fit", f"--data.path={path}", f"--trainer.default_root_dir={root}").seconds
    ratios.append(fit_seconds / baseline_seconds)
    print_row(log, f"{baseline_seconds:.1f}", f"{fit_seconds:.1f}", f"{ratios[-1]:.2f}")
print(f"\nGeometric mean: {statistics.geometric_mean(ratios):.2f} times the baselines' time.")
