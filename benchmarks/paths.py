"""The time of every command in the CLI and in Python, on a small and a large log, and how time and memory scale."""

import argparse
import contextlib
import csv
import http.client
import json
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import PPM, print_header, print_row, run, write_synthetic_log

SIZES = {"small": 10_000, "large": 100_000}
STUDY = {"data": ["log.csv"], "trainer": {"max_epochs": 1}}
OUTCOME = {
    "data": [{"path": "log.csv", "outcome": {"longer_than_days": 4}}],
    "prediction_points": 1,
    "settings": 1,
    "folds": 2,
    "trainer": {"max_epochs": 1},
}
RUN = "lightning_logs/version_0"
EPOCHS = 1
TRAINING, TRAINED = f"--data.path=log.csv --trainer.max_epochs={EPOCHS}", f"--ckpt_path={RUN}"
COMMANDS = {
    "start-up": "--help",
    "inspect": "inspect log.csv",
    "convert": "convert log.csv clean.csv",
    "fit": f"fit {TRAINING}",
    "validate": f"validate {TRAINED}",
    "test": f"test {TRAINED}",
    "test on a newer log": f"test {TRAINED} --data.path=newer.csv",
    "predict": f"predict {TRAINED} --deadline=7",
    "predict --explain": f"predict {TRAINED} --explain",
    "predict --suffix": f"predict {TRAINED} --suffix",
    "worklist page": f"predict {TRAINED} --deadline=7 --output=worklist.html",
    "forecast": f"forecast {TRAINED}",
    "backtest": f"backtest {TRAINING} --moments=1",
    "study": "study study.yaml --output=study",
    "outcome": "outcome outcome.yaml --output=outcome",
    "report": f"report {RUN}",
}
SERVE = "serve, to its first list"


def run_in_python(*arguments):
    return run(sys.executable, Path(__file__).with_name("in_python.py"), *arguments).parse_last_json()


def run_command(command, *options):
    return run(*PPM, *COMMANDS[command].split(), *options)


def write_export(events, path="log.csv", growth=1.0, long_case=0):
    """Write an export with open cases. A `growth` above 1 gives a later export of the same process."""
    write_synthetic_log(path, int(1.5 * events), f"--export={int(growth * events)}", f"--long_case={long_case}")


@contextlib.contextmanager
def use_empty_directory():
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        yield


def time_server_start():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    started = time.perf_counter()
    command = [*PPM, "serve", TRAINED, "--data.path=log.csv", f"--port={port}"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with contextlib.suppress(ConnectionError):
                    connection = http.client.HTTPConnection("127.0.0.1", port)
                    connection.request("GET", "/cases?only_open=true")
                    if not isinstance(response := json.load(connection.getresponse()), list):
                        sys.exit(f"ppm serve returned {response}")
                    return time.perf_counter() - started
                time.sleep(0.02)
            sys.exit("ppm serve exited before it responded.")
        finally:
            server.terminate()


def print_command_table(shrink):
    columns = {}
    for size, events in SIZES.items():
        for interface in ("CLI", "Python"):
            with use_empty_directory():
                write_export(events // shrink)
                write_export(events // shrink, "newer.csv", growth=1.2)
                Path("study.yaml").write_text(json.dumps(STUDY))
                Path("outcome.yaml").write_text(json.dumps(OUTCOME))
                if interface == "CLI":
                    seconds = {name: run_command(name).seconds for name in COMMANDS} | {SERVE: time_server_start()}
                else:
                    seconds = run_in_python("paths")
            columns[f"{interface}, {size}"] = seconds
    print_header("Seconds", *columns)
    for name in [*COMMANDS, SERVE]:
        print_row(name, *(f"{seconds[name]:.2f}" if name in seconds else "" for seconds in columns.values()))


def print_latency_table(shrink):
    write_export(SIZES["small"] // shrink)
    milliseconds = [1000 * seconds for seconds in run_in_python("one_case")]
    print_header("A loaded model", "Median (ms)", "90th percentile (ms)", "Limit (ms)")
    deciles = statistics.quantiles(milliseconds, n=10)
    print_row("One case", f"{deciles[4]:.1f}", f"{deciles[8]:.1f}", 10)


def print_scaling_table(shrink):
    """Exclude the imports' time and memory, which would lower the ratios."""
    sizes, costs = (50_000 // shrink, 500_000 // shrink), {"inspect": [], "fit": [], "predict": []}
    for events in sizes:
        with use_empty_directory():
            write_export(events)
            for name, results in costs.items():
                results.append(run_in_python("cost", name))
    titles = [title for unit in ("Seconds", "MB") for title in (*(f"{unit}, {size:,}" for size in sizes), "Ratio")]
    print_header("Ten times the events (limit: 12)", *titles)
    for name, (small, large) in costs.items():
        cells = []
        for unit, digits in (("seconds", 2), ("megabytes", 0)):
            ratio = f"{large[unit] / small[unit]:.1f}" if small[unit] else ""
            cells += [f"{small[unit]:.{digits}f}", f"{large[unit]:.{digits}f}", ratio]
        print_row(name, *cells)


def print_suffix_table(shrink):
    cases, long_case = 30_000 // shrink, 20_000 // shrink
    running = write_synthetic_log(Path("running.csv").absolute(), 10 * cases, "--running")
    print_header(f"`--suffix` for {cases:,} running cases", "Seconds", "Peak memory (GB)", "Mean steps predicted")
    for title, events in (("Ordinary training cases", 0), (f"One more of {long_case:,} events", long_case)):
        with use_empty_directory():
            write_export(SIZES["large"] // 2 // shrink, long_case=events)
            run_command("fit", "--refit=false", "--trainer.max_epochs=3")
            result = run_command("predict --suffix", f"--data.path={running}", "--data.end_activities=none")
            with Path(RUN, "predictions.csv").open(encoding="utf-8") as file:
                steps = statistics.mean(row["suffix"].count(" > ") + 1 for row in csv.DictReader(file))
        print_row(title, f"{result.seconds:.1f}", f"{result.peak_gigabytes:.2f}", f"{steps:.1f}")


def print_largest_table(shrink):
    """It takes minutes and needs the public log BPIC11, so it is not among the default tables."""
    print_header("`ppm fit`", "Seconds", "Peak memory (GB)")
    write_export(events := 10_000_000 // shrink)
    result = run(*PPM, "fit", "--data.path=log.csv")
    print_row(f"{events:,} events, default options", f"{result.seconds:.1f}", f"{result.peak_gigabytes:.2f}")
    for backbone in ("SmallLSTM", "LSTM", "CNN", "Transformer"):
        result = run(*PPM, "fit", "--data=BPIC11", f"--model.backbone={backbone}", f"--trainer.max_epochs={EPOCHS}")
        print_row(f"BPIC11, {backbone}, one epoch", f"{result.seconds:.1f}", f"{result.peak_gigabytes:.2f}")


def print_startup_table(shrink):
    """The two commands alternate, so that a change in the machine's load affects both."""
    run(*PPM, "fit", "--data=Demo", f"--trainer.max_epochs={EPOCHS}")
    imports = "import gc, os; gc.disable(); import torch, pandas; os._exit(0)"
    pairs = [(run(sys.executable, "-c", imports).seconds, run(*PPM, "predict", TRAINED).seconds) for _ in range(7)]
    import_seconds, predict_seconds = map(statistics.median, zip(*pairs, strict=True))
    print_header("Median of 7", "Importing torch and pandas (s)", "`ppm predict` (s)", "Ratio")
    print_row("Demo", f"{import_seconds:.2f}", f"{predict_seconds:.2f}", f"{predict_seconds / import_seconds:.2f}")


TABLES = {
    "startup": print_startup_table,
    "paths": print_command_table,
    "one_case": print_latency_table,
    "scale": print_scaling_table,
    "suffix": print_suffix_table,
    "largest": print_largest_table,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES)[:-1])
    parser.add_argument("--shrink", type=int, default=1, help="Divide all sizes by this, to try the script.")
    args = parser.parse_args()
    for table in args.tables:
        with use_empty_directory():
            TABLES[table](args.shrink)
        print()
