"""The error on open cases that `fit` estimates, beside the actual error on a simulated service desk."""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd

import ppm_lightning
from ppm_lightning.evaluation.censoring import score_open_cases

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
from service_desk import CUTOFF, export_log, simulate_log


def measure_errors(seed: int, directory: str) -> dict[str, float]:
    complete = simulate_log(seed)
    export = export_log(complete)
    trainer = {"default_root_dir": directory, "enable_progress_bar": False}
    start_time = time.process_time()
    model = ppm_lightning.fit(export, data={"attributes": ["priority", "team"]}, trainer=trainer)
    fit_seconds = time.process_time() - start_time
    held_out = ppm_lightning.load(model.checkpoint.with_name("best.ckpt")).predictor
    log = held_out.preprocessor.read(export)
    start_time = time.process_time()
    stated = score_open_cases(held_out, log)
    score_seconds = time.process_time() - start_time

    days_left = (complete.groupby("case_id")["timestamp"].max() - CUTOFF) / pd.Timedelta(days=1)
    cases = model.predict(export, as_of=CUTOFF).join(days_left.rename("actual"), on="case_id").query("actual > 0")
    return stated | {
        "seed": seed,
        "finished_cases_mae_days": model.test()["test/remaining_time/mae_days"],
        "true_mae_days": (cases["days_left"] - cases["actual"]).abs().mean(),
        "true_coverage": (
            cases["actual"].ge(cases["days_left_low"]) & ~cases["actual"].gt(cases["days_left_high"])
        ).mean(),
        "fraction_of_fit_time": score_seconds / fit_seconds,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    for seed in parser.parse_args().seeds:
        with tempfile.TemporaryDirectory() as directory:
            print(json.dumps({name: round(float(x), 3) for name, x in measure_errors(seed, directory).items()}))
