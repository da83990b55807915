"""A study's overhead outside training: on 50 short trials, and in the storage for the paper's full grid."""

import argparse
import json
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
import yaml
from common import PPM, print_header, print_row, run

STUDY = {"data": ["Helpdesk"], "tasks": [["next_activity"]], "seeds": list(range(50)), "trainer": {"max_epochs": 12}}
PAPER = Path(__file__).parent.parent / "configs" / "studies" / "paper.yaml"
TIMED_TRIALS = 500  # The last ones, when the storage is fullest.


def measure_short_trials(directory):
    print_header("Workers, one thread each", "Whole command (s)", "Training per trial (s)", "Outside training")
    (file := directory / "study.yaml").write_text(json.dumps(STUDY))
    seconds = []
    for workers in (1, 2):
        output = directory / str(workers)
        seconds.append(run(*PPM, "study", file, f"--output={output}", f"--workers={workers}", threads=1).seconds)
        training = pd.read_csv(output / "trials.csv")["train_seconds"]
        overhead = 1 - training.sum() / (workers * seconds[-1])
        print_row(workers, f"{seconds[-1]:.1f}", f"{training.mean():.2f}", f"{overhead:.0%}")
    print(f"\nTwo workers are {seconds[0] / seconds[1]:.2f} times as fast.")


def measure_bookkeeping(directory, log_count):
    """Acquire and finish every trial of the paper's grid with the report of one real trial, without training."""
    from optuna.trial import TrialState
    from sqlalchemy import event

    from ppm_lightning.study.runner import StudyRunner
    from ppm_lightning.study.spec import StudySpec
    from ppm_lightning.study.storage import open_storage

    (file := directory / "one.yaml").write_text(json.dumps({"data": ["Helpdesk"], "trainer": {"max_epochs": 20}}))
    run(*PPM, "study", file, f"--output={directory / 'one'}")
    with open_storage(directory / "one", None, "study") as storage:
        report = storage.load_trials()[-1].user_attrs["report"]
    paper = yaml.safe_load(PAPER.read_text())
    file.write_text(
        json.dumps(paper | {"data": paper["data"][:log_count], "config": str(PAPER.parent / paper["config"])})
    )

    @contextmanager
    def open_grid():
        with open_storage(directory, None, "paper") as storage:
            yield StudyRunner(StudySpec.read(file)).open_queue(storage, directory)

    def finish_trials(grid, trials):
        for _ in range(trials):
            grid.finish(grid.acquire(), TrialState.COMPLETE, report)

    with open_grid() as grid:
        # Filling is not timed, so it need not wait for the disk.
        engine = grid.storage.database.engine
        event.listen(engine, "checkout", lambda sqlite, *_: sqlite.execute("PRAGMA synchronous=0"))
        finish_trials(grid, grid.total - TIMED_TRIALS)
    with open_grid() as grid:
        started = time.perf_counter()
        finish_trials(grid, TIMED_TRIALS)
        per_trial = (time.perf_counter() - started) / TIMED_TRIALS
    started = time.perf_counter()
    with open_grid() as grid:
        resuming = time.perf_counter() - started
    print_header("Trials in the storage", "Bookkeeping per trial (s)", "Resuming, after the imports (s)")
    print_row(f"{grid.finished_count:,}", f"{per_trial:.3f}", f"{resuming:.1f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logs", type=int, default=9, help="the number of the paper's logs in the grid")
    parser.add_argument("--only", choices=["short_trials", "bookkeeping"], help="print only this table")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        if args.only != "bookkeeping":
            measure_short_trials(Path(name))
            print()
        if args.only != "short_trials":
            measure_bookkeeping(Path(name), args.logs)
