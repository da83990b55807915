"""An epoch of `ppm fit`, with its validation and checkpoints, beside a training epoch of padded_baseline.py."""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

from common import BENCHMARKS, convert_log, print_header, print_row, run, time_epochs

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--logs", nargs="+", default=["Helpdesk", "P2P", "Sepsis", "BPIC12C", "BPIC15_1"])
parser.add_argument("--backbones", nargs="+", default=["LSTM", "CNN", "Transformer"])
args = parser.parse_args()

speedups = []
print_header("Log, backbone", "Padded baseline (s)", "ppm fit (s)", "Speed-up", "Peak memory (GB)")
with tempfile.TemporaryDirectory() as directory:
    for log in args.logs:
        path = convert_log(log, Path(directory))
        for backbone in args.backbones:
            baseline = run(sys.executable, BENCHMARKS / "padded_baseline.py", path, "--backbone", backbone)
            baseline_seconds = baseline.parse_last_json()["epoch_seconds"]
            seconds, result = time_epochs(f"--data={log}", f"--model.backbone={backbone}")
            speedups.append(baseline_seconds / seconds)
            cells = f"{baseline_seconds:.2f}", f"{seconds:.3f}", f"{speedups[-1]:.1f}", f"{result.peak_gigabytes:.2f}"
            print_row(f"{log}, {backbone}", *cells)
print(f"\nGeometric mean: {statistics.geometric_mean(speedups):.1f} times as fast. Minimum: {min(speedups):.1f}.")
