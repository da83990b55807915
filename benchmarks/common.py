"""Helpers for running and timing `ppm` in a subprocess, and for printing Markdown tables."""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

BENCHMARKS = Path(__file__).absolute().parent
PPM = [sys.executable, "-m", "ppm_lightning"]
NINE_LOGS = ["P2P", "Production", "Helpdesk", "Sepsis", "BPIC20DD", "BPIC20ID", "BPIC15_1", "BPIC12C", "BPIC13I"]
SEVEN_LOGS = ["P2P", "Helpdesk", "Sepsis", "BPIC20DD", "BPIC20ID", "BPIC15_1", "BPIC12C"]


@dataclass
class CommandResult:
    output: str
    seconds: float
    peak_gigabytes: float

    def parse_last_json(self):
        return json.loads(self.output.splitlines()[-1])


def run(*command, threads=None):
    """Run `command`, and return its stdout, wall time and peak memory. Exit if it fails."""
    environment = os.environ | ({"OMP_NUM_THREADS": str(threads)} if threads else {})
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        started = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=errors, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        output.seek(0)
        errors.seek(0)
        if status:
            sys.exit(f"{' '.join(map(str, command))} failed:\n{errors.read()}")
        return CommandResult(output.read(), seconds, get_peak_gigabytes(usage))


def get_peak_gigabytes(usage):
    """Return `usage.ru_maxrss` in GB. macOS reports it in bytes, and Linux in KiB."""
    return usage.ru_maxrss / (1e9 if sys.platform == "darwin" else 1e9 / 1024)


def time_epochs(*options, epochs=6):
    """Return the mean seconds between validations of `ppm fit`, logging and checkpoints included, and its result."""
    # A top-level import would distort the memory and import times that paths.py measures.
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    with tempfile.TemporaryDirectory() as root:
        limits = [f"--trainer.max_epochs={epochs}", f"--patience={epochs}", f"--trainer.default_root_dir={root}"]
        result = run(*PPM, "fit", *options, *limits, "--refit=false")
        events = EventAccumulator(str(Path(root) / "lightning_logs" / "version_0")).Reload()
        times = [event.wall_time for event in events.Scalars("val/loss")]
    return (times[-1] - times[0]) / (len(times) - 1), result


def write_synthetic_log(path, events, *options):
    """Write the log in a subprocess, since later subprocesses would inherit this process's peak memory."""
    run(sys.executable, BENCHMARKS / "synthetic.py", path, events, *options)
    return path


def convert_log(log, directory):
    """Write a public log or a file to `directory` in the CSV format that the baselines read, and return its path."""
    path = directory / f"{Path(log).name.split('.')[0]}.csv"
    run(*PPM, "convert", log, path)
    return path


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells):
    print_row(*cells)
    print("|---" + "|--:" * (len(cells) - 1) + "|")
