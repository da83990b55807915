"""Test scores and CPU time of transfer learning, ensembles and soft parameter sharing, over three seeds.

    python benchmarks/transfer.py transfer
    python benchmarks/transfer.py BPIC20ID:BPIC20DD
    python benchmarks/transfer.py Production Helpdesk

"transfer" goes from BPIC20DD to BPIC20ID and back. SOURCE:TARGET measures one direction, with all training cases.
A log's name compares the architectures on that log.
"""

import sys
import tempfile
import time
from functools import cache
from pathlib import Path

import pandas as pd
import torch
from common import print_header, print_row

from ppm_lightning.data.splits import Partition, make_split
from ppm_lightning.evaluation.scoring import evaluate_module
from ppm_lightning.training.job import Job, build_data_module
from ppm_lightning.training.parser import resolve_config
from ppm_lightning.training.train import train
from ppm_lightning.training.trainer import suppress_warnings

SEEDS = (1, 2, 3)
METRICS = {
    "Accuracy": "test/next_activity/accuracy",
    "Next time, MAE": "test/next_time/mae_days",
    "Remaining time, MAE": "test/remaining_time/mae_days",
    "Test loss": "test/loss",
}
COLUMNS = [*METRICS, "Training CPU seconds", "Scoring CPU seconds"]
ARCHITECTURES = {
    "Default": {},
    "MMoE": {"model.sharing": "MMoE"},
    "CrossStitch": {"model.sharing": "CrossStitch"},
    "Ensemble of 5": {"ensemble_size": 5},
}


@cache
def load_data(log, case_count=None):
    """Keep the test cases. With `case_count`, train and validate (4:1) on only the newest cases before them."""
    if case_count is None:
        return build_data_module(resolve_config({"data": log}))
    data = load_data(log)
    events = pd.concat([data.split[name].events for name in ("train", "validation")])
    case_ids = events.groupby("case_id")["timestamp"].min().sort_values(kind="stable").index[-case_count * 5 // 4 :]
    partitions = (Partition.from_events(data.log.events, ids) for ids in (case_ids[:case_count], case_ids[case_count:]))
    return data.with_split(make_split(*partitions, data.split["test"]))


def fit_and_score(data, seed, options):
    """Return the values of `COLUMNS`, and the checkpoint."""
    config = resolve_config({"seed_everything": seed, "refit": False, "trainer.accelerator": "cpu"} | options)
    job = Job.from_config(config, data)
    for partition in data.split:  # Reading and encoding the log are not timed.
        data.dataset(partition)
    start = time.process_time()
    checkpoint = train(job, write_outputs=False).checkpoint
    training_end = time.process_time()
    scores = evaluate_module(job.module, data, "test", {"accelerator": "cpu"}, detailed=False).scores
    assert scores["test/prefixes"] == data.dataset("test").timeline.is_prefix.sum()
    return [*map(scores.get, METRICS.values()), training_end - start, time.process_time() - training_end], checkpoint


def print_summary(labels, rows):
    table = pd.DataFrame(rows, columns=COLUMNS)
    cells = [f"{table[name].mean():.3f} ± {table[name].std():.3f}" for name in METRICS]
    print_row(*labels, *cells, *(f"{table[name].mean():.1f}" for name in COLUMNS[len(METRICS) :]))


def compare_architectures(log):
    print_header("Log", "Model", *COLUMNS)
    for name, options in ARCHITECTURES.items():
        print_summary([log, name], [fit_and_score(load_data(log), seed, options)[0] for seed in SEEDS])


def compare_transfer(directions, case_counts, directory):
    print_header("Target", "Training cases", "Start", *COLUMNS)
    for log, _ in directions:  # Each seed's model of one log is that seed's pretrained model for the other.
        results = [fit_and_score(load_data(log), seed, {}) for seed in SEEDS]
        print_summary([log, "all", "scratch"], [row for row, _ in results])
        for seed, (_, checkpoint) in zip(SEEDS, results, strict=True):
            torch.save(checkpoint, directory / f"{log}-{seed}.ckpt")
    for case_count in case_counts:
        for source, target in directions:
            for start in ("scratch", "pretrained", "pretrained, frozen backbone") if case_count else ("pretrained",):
                rows = []
                for seed in SEEDS:
                    options = {} if start == "scratch" else {"pretrained": directory / f"{source}-{seed}.ckpt"}
                    options["freeze"] = "backbone" if "frozen" in start else None
                    rows.append(fit_and_score(load_data(target, case_count), seed, options)[0])
                print_summary([target, case_count or "all", start], rows)


if __name__ == "__main__":
    suppress_warnings()
    for argument in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as temporary_directory:
            if argument == "transfer":
                logs = ["BPIC20DD", "BPIC20ID"]
                compare_transfer([logs, logs[::-1]], (50, 200, None), Path(temporary_directory))
            elif ":" in argument:
                compare_transfer([argument.split(":")], (None,), Path(temporary_directory))
            else:
                compare_architectures(argument)
