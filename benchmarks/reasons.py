"""How often the first reason is the planted cause, and how long it takes to explain 1,000 open cases."""

import argparse
import time

from common import print_header, print_row
from planted import (
    ATTRIBUTES,
    CAUSES,
    PERIOD,
    START,
    compute_detection_rates,
    get_period_reasons,
    make_backlog_log,
    make_planted_log,
    truncate_during_wait,
)

import ppm_lightning
from ppm_lightning.training.trainer import suppress_warnings

NOW = "2025-01-06"
SLOW_PERIOD, NORMAL_PERIOD = 8, 7
TRAINER = {"enable_progress_bar": False, "enable_checkpointing": False, "logger": False}


def measure_case_causes(cases, seed):
    """Return the detection rates for 1,000 new cases, and the seconds that predicting and explaining them took."""
    model = ppm_lightning.fit(make_planted_log(cases, seed), data={"attributes": ATTRIBUTES}, trainer=TRAINER)
    running = truncate_during_wait(make_planted_log(1000, 1000 + seed), NOW)
    started = time.perf_counter()
    predictions = model.predict(running, as_of=NOW, explain=True)
    seconds = time.perf_counter() - started
    return compute_detection_rates(predictions, running), seconds


def measure_backlog_detection(cases, seed):
    """Return how often a backlog is the first reason in a period with one and without. Training ends before both."""
    log = make_backlog_log(cases, seed)
    model = ppm_lightning.fit(log[log["timestamp"] < START + NORMAL_PERIOD * PERIOD], trainer=TRAINER)
    return [
        get_period_reasons(model, log, period).str.match("a backlog").mean() for period in (SLOW_PERIOD, NORMAL_PERIOD)
    ]


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seeds", nargs="+", type=int, default=[11, 12, 13], help="each simulates a log to train on")
parser.add_argument("--cases", type=int, default=2000, help="the number of cases in each training log")
args = parser.parse_args()
suppress_warnings()

print_header("Seed", *CAUSES, "noise", "backlog", "backlog where there is none", "Seconds for 1,000 cases")
for seed in args.seeds:
    results, seconds = measure_case_causes(args.cases, seed)
    fractions = [*results.values(), *measure_backlog_detection(args.cases, seed)]
    print_row(seed, *(f"{fraction:.1%}" for fraction in fractions), f"{seconds:.2f}")
