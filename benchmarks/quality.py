"""The default model's scores on the prefixes of finished cases, beside untuned baselines and published figures."""

import argparse
import functools
import json
import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path

import pandas as pd
from common import BENCHMARKS, NINE_LOGS, convert_log, print_header, print_row, run

SCORES = ["next_activity/accuracy", "next_time/mae_days", "remaining_time/mae_days"]
SIGNS = pd.Series([1, -1, -1], SCORES)
NO_ATTRIBUTES, NO_CONTEXT = "--data.attributes=[]", "--data.context=false"
HISTORIES = ["Stored in the checkpoint", "30 days old", "Empty"]
# The best remaining-time MAE in the hold-out results of PGTNet's repository, and the model that achieved it.
PUBLISHED_ERRORS = {
    "Helpdesk": (4.80, "GGNN"),
    "BPIC12C": (5.41, "PGTNet"),
    "BPIC15_1": (20.36, "PGTNet"),
    "BPIC20DD": (3.43, "PGTNet"),
    "BPIC20ID": (12.24, "PGTNet"),
    "Sepsis": (15.71, "DALSTM"),
    "BPIC13I": (2.39, "PGTNet"),
}
# The best five-fold accuracy in the benchmark of Rama-Maneiro et al., which is always TACO's.
PUBLISHED_ACCURACIES = {"Helpdesk": 0.852, "BPIC12C": 0.809, "BPIC13I": 0.777, "Sepsis": 0.656}
SMALL_LOGS = ["P2P", "Production", "Helpdesk", "Sepsis"]


def fit_and_test(options, suffix):
    from ppm_lightning.cli import main

    with tempfile.TemporaryDirectory() as root, redirect_stdout(None):
        quiet = "--trainer.enable_progress_bar=false"
        main(["fit", *options, f"--trainer.default_root_dir={root}", "--refit=false", quiet])
        directory = Path(root) / "lightning_logs" / "version_0"
        main(["test", f"--ckpt_path={directory}", *["--suffix"] * suffix])
        rows = pd.read_csv(
            directory / "test_predictions.csv", usecols=lambda name: "remaining" in name or "length" in name
        )
        errors = (rows["remaining_time_days"] - rows["true_remaining_time_days"]).abs()
        scores = {
            name.removeprefix("test/"): x for name, x in json.loads((directory / "metrics.json").read_text()).items()
        }
        if NO_ATTRIBUTES in options and NO_CONTEXT not in options:
            scores |= score_with_other_histories(directory)
        return scores | {"mae_from_the_second_event": errors[rows["prefix_length"] > 1].mean()}


def score_with_other_histories(directory):
    """Score with each of `HISTORIES`. A file of open cases, or a single case, gets only the stored history."""
    from ppm_lightning.evaluation.scoring import evaluate_module
    from ppm_lightning.training.run_directory import BEST
    from ppm_lightning.training.stored_run import StoredRun

    stored, scores = StoredRun.open(directory / BEST), {}
    module, data = stored.load_module({}), stored.build_data_module({}, {})
    dataset = data.dataset("test", module.preprocessor)
    source, keys = dataset.context_source, dataset.timeline.keys
    contexts = (
        replace(source, history=module.preprocessor.history).look_up(keys, 0, padding_count=1),
        source.look_up(keys, 0, lag_days=30, padding_count=1),
        source.look_up(keys[:0], 0, padding_count=len(keys.time) + 1),
    )
    for history, dataset.context in zip(HISTORIES, contexts, strict=True):
        results = evaluate_module(module, data, "test", detailed=False).scores
        scores |= {f"{history}/{name}": results[f"test/{name}"] for name in SCORES}
    return scores


def score_baselines(log):
    """Return the better of the counting and LightGBM baselines' values for each of `SCORES`."""
    with tempfile.TemporaryDirectory() as directory:
        scores = run(
            sys.executable, BENCHMARKS / "prefix_baselines.py", convert_log(log, Path(directory))
        ).parse_last_json()
    results = [[scores[baseline][name.split("/")[0]] for name in SCORES] for baseline in ("counting", "boosting")]
    return SIGNS * (SIGNS * pd.DataFrame(results, columns=SCORES)).max()


class Runs:
    """Submits each run to `pool` once, however many tables use it."""

    def __init__(self, pool, logs, seeds, options):
        self.logs, self.seeds = logs, seeds
        self.start_baselines = functools.cache(lambda log: pool.submit(score_baselines, log))
        self._start = functools.cache(lambda *flags, suffix: pool.submit(fit_and_test, [*flags, *options], suffix))

    def start_temporal(self, log, *options):
        return [
            self._start(f"--data={log}", f"--seed_everything={seed}", *options, suffix=not (options or number))
            for number, seed in enumerate(self.seeds)
        ]

    def start_kfold(self, log, folds, *options):
        split = [f"--data={log}", "--data.split=kfold", *options]
        return [self._start(*split, f"--data.fold={fold}", suffix=False) for fold in range(folds)]


def compute_mean_scores(futures):
    return pd.DataFrame([future.result() for future in futures]).mean()


def compute_gains(model_result, baseline_result):
    return SIGNS * (model_result[SCORES] / baseline_result[SCORES] - 1)


def print_baseline_table(runs, *options):
    started = {log: (runs.start_temporal(log, *options), runs.start_baselines(log)) for log in runs.logs}
    yield
    results = []
    print_header("Log", "Accuracy (baseline)", "Next time MAE (baseline)", "Remaining time MAE (baseline)")
    for log, (futures, baselines) in started.items():
        model_result, baseline_result = compute_mean_scores(futures), baselines.result()
        results.append(compute_gains(model_result, baseline_result))
        print_row(
            log,
            *(
                f"{model_result[n]:.3f} ({baseline_result[n]:.3f}){'' if results[-1][n] >= -0.01 else ' ✗'}"
                for n in SCORES
            ),
        )
    results = pd.concat(results)
    print(
        f"\nBetter or within 1% in {(results >= -0.01).sum()} of {len(results)}. Median gain: {results.median():.1%}."
    )


def print_history_table(runs):
    started = [
        (runs.start_temporal(log, NO_ATTRIBUTES), runs.start_temporal(log, NO_ATTRIBUTES, NO_CONTEXT))
        for log in runs.logs
    ]
    yield
    print_header("Gain over no context, by history", "Mean", "Median", "Worst")
    for history in ["The whole log", *HISTORIES]:
        prefix = f"{history}/" * (history in HISTORIES)
        names = {prefix + name: name for name in SCORES}
        results = pd.concat(
            [
                compute_gains(compute_mean_scores(futures)[list(names)].rename(names), compute_mean_scores(other))
                for futures, other in started
            ]
        )
        print_row(history, *(f"{gain:+.1%}" for gain in (results.mean(), results.median(), results.min())))


def print_published_tables(runs):
    errors = {log: runs.start_temporal(log) for log in PUBLISHED_ERRORS if log in runs.logs}
    accuracies = {
        log: runs.start_kfold(log, 5, "--data.score_end=true") for log in PUBLISHED_ACCURACIES if log in runs.logs
    }
    yield
    print_header("Hold-out remaining time MAE", "Model", "Best published")
    for log, futures in errors.items():
        model_result, (baseline_result, source) = (
            compute_mean_scores(futures)["mae_from_the_second_event"],
            PUBLISHED_ERRORS[log],
        )
        print_row(
            log,
            f"{model_result:.2f}{'' if model_result < baseline_result else ' ✗'}",
            f"{baseline_result:.2f} ({source})",
        )
    print()
    print_header("Five-fold accuracy", "Model", "Best published")
    for log, futures in accuracies.items():
        model_result, baseline_result = compute_mean_scores(futures)[SCORES[0]], PUBLISHED_ACCURACIES[log]
        print_row(log, f"{model_result:.4f}{'' if model_result > baseline_result else ' ✗'}", baseline_result)


def print_interval_table(runs):
    started = {
        log: (runs.start_kfold(log, 5 if log in SMALL_LOGS else 1), runs.start_temporal(log)) for log in runs.logs
    }
    yield
    print_header("80% intervals cover", *(f"{s}, {t}" for s in ("kfold", "temporal") for t in ("next", "remaining")))
    names = ["next_time/interval_coverage", "remaining_time/interval_coverage"]
    for log, splits in started.items():
        print_row(log, *(f"{coverage:.1%}" for futures in splits for coverage in compute_mean_scores(futures)[names]))


def print_suffix_table(runs):
    started = {log: runs.start_temporal(log)[:1] for log in runs.logs}
    yield
    print_header("Suffix similarity", "Model", "Counting baseline")
    for log, futures in started.items():
        print_row(
            log,
            *(
                f"{compute_mean_scores(futures)[name]:.3f}"
                for name in ("suffix/similarity", "baseline/suffix/similarity")
            ),
        )


if __name__ == "__main__":
    tables = {
        "like_for_like": lambda runs: print_baseline_table(runs, NO_ATTRIBUTES),
        "without_context": lambda runs: print_baseline_table(runs, NO_ATTRIBUTES, NO_CONTEXT),
        "histories": print_history_table,
        "with_attributes": print_baseline_table,
        "suffixes": print_suffix_table,
        "published": print_published_tables,
        "intervals": print_interval_table,
    }
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to `ppm fit`.", allow_abbrev=False)
    parser.add_argument("--tables", nargs="+", choices=tables, default=list(tables))
    parser.add_argument("--logs", nargs="+", default=NINE_LOGS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[42, 123, 2025])
    args, fit_options = parser.parse_known_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        runs = Runs(pool, args.logs, args.seeds, fit_options)
        # Each generator submits its runs, yields, and then prints, so the pool stays busy between tables.
        pending = [tables[name](runs) for name in args.tables]
        for table in pending:
            next(table)
        for table in pending:
            next(table, None)
            print(flush=True)
