"""Times the Python API for paths.py, which runs this script in a directory of logs. The last line of output is JSON."""

import importlib
import json
import resource
import sys
import time

from common import get_peak_gigabytes
from paths import COMMANDS, EPOCHS, RUN


def time_call(call):
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def build_calls():
    """Return the Python equivalent of each command, or a call of `main` for a command that has none."""
    from ppm_lightning import backtest, fit, load
    from ppm_lightning.cli import main
    from ppm_lightning.logs import read_log, write_log

    trainer = {"max_epochs": EPOCHS}
    commands = ("worklist page", "study", "outcome", "report")
    return {
        "inspect": lambda: read_log("log.csv"),
        "convert": lambda: write_log(read_log("log.csv"), "clean.csv"),
        "fit": lambda: fit("log.csv", trainer=trainer),
        "validate": lambda: load(RUN).validate(),
        "test": lambda: load(RUN).test(),
        "test on a newer log": lambda: load(RUN).test("newer.csv"),
        "predict": lambda: load(RUN).predict("log.csv", deadline=7),
        "predict --explain": lambda: load(RUN).predict("log.csv", explain=True),
        "predict --suffix": lambda: load(RUN).predict("log.csv", suffix=True),
        "forecast": lambda: load(RUN).forecast("log.csv"),
        "backtest": lambda: backtest("log.csv", moments=1, trainer=trainer),
    } | {name: lambda name=name: main(COMMANDS[name].split()) for name in commands}


def time_commands():
    seconds = {"start-up": time_call(lambda: importlib.import_module("ppm_lightning.api"))}
    return seconds | {name: time_call(call) for name, call in build_calls().items()}


def time_single_cases():
    import pandas as pd

    from ppm_lightning import load

    build_calls()["fit"]()
    model, log = load(RUN), pd.read_csv("log.csv", parse_dates=["Timestamp"])
    cases = [case for _, case in log.groupby("Case ID")][:200]
    return [time_call(lambda case=case: model.predict(case)) for case in cases]


def measure_cost(name):
    """Return the seconds of one call, and the increase in peak memory of this process or of a forked child."""

    def get_peak_memory():
        usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
        return max(map(get_peak_gigabytes, usages))

    call = build_calls()[name]
    before = get_peak_memory()
    return {"seconds": time_call(call), "megabytes": 1000 * (get_peak_memory() - before)}


if __name__ == "__main__":
    measure = {"paths": time_commands, "one_case": time_single_cases, "cost": measure_cost}[sys.argv[1]]
    print(json.dumps(measure(*sys.argv[2:])))
