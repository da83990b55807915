"""One trial in a worker process: fit, test the best weights, and return a report."""

import json
import math
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from lightning import Callback, Trainer
from optuna import TrialPruned

from ppm_lightning.errors import UserError
from ppm_lightning.evaluation.report_data import summarize_errors
from ppm_lightning.evaluation.scoring import evaluate_module
from ppm_lightning.study.resampling import Totals, compute_group_totals
from ppm_lightning.study.trial_config import format_assignments
from ppm_lightning.study.workers import LogCache
from ppm_lightning.training.job import Job, build_data_module
from ppm_lightning.training.options import Options
from ppm_lightning.training.parser import resolve_config
from ppm_lightning.training.run_directory import BEST
from ppm_lightning.training.train import train

_HISTORY_POINTS = 20


@dataclass
class Trial:
    options: Options
    run_directory: Path
    is_prunable: bool

    def run(self, logs: LogCache, pipe: Connection) -> dict[str, Any]:
        job = build_trial_job(self.options | {"trainer.enable_progress_bar": False}, logs)
        started = time.perf_counter()
        # An interrupted trial restarts from scratch, so only the final checkpoint is written.
        callbacks: list[Callback] = [_PruningCallback(pipe)] if self.is_prunable else []
        result = train(job, run_directory=self.run_directory, write_checkpoints=False, callbacks=callbacks)
        seconds = time.perf_counter() - started
        if result.best_epoch < 0:
            raise UserError("Training ended before its first validation. Allow at least one full epoch.")
        keeps_checkpoint = job.trainer["enable_checkpointing"] is not False
        checkpoint = str(result.save_checkpoint(BEST, result.checkpoint)) if keeps_checkpoint else None

        history = job.module.history
        evaluation = evaluate_module(
            job.module, job.data, "test", job.trainer | {"logger": False, "callbacks": None}, detailed=False
        )
        scores = {name: dict(curve)[result.best_epoch] for name, curve in history.items() if name.startswith("val/")}
        groups: dict[str, Totals] = {}
        for task in evaluation.tasks:
            groups |= compute_group_totals(
                task,
                evaluation.dataset,
                evaluation.predictions.rows.numpy(),
                evaluation.predictions.fields[task.name]["answer"],
            )
        errors = summarize_errors(evaluation.to_frame(), job.data.preprocessor.activity_counts)
        return {
            "value": scores["val/loss"],
            "scores": scores | evaluation.scores,
            "epochs": len(history["train/loss"]),
            "train_seconds": seconds,
            "checkpoint": checkpoint,
            **pack_details({"groups": groups, "history": _subsample_mto_curves(history), **errors}),
        }


def pack_details(details: dict[str, Any]) -> dict[str, str]:
    """Serialize a trial's curves and group totals as the `details` entry of its report.

    Only the selected trials' details are parsed. Parsing those of a large study would take gigabytes.
    """
    return {"details": json.dumps(details, separators=(",", ":"))}


def build_trial_job(trial_options: Options, logs: LogCache) -> Job:
    """Build a trial's job. Trials with the same data options share a cached data module."""
    config = resolve_config(trial_options)
    data_options = {name: value for name, value in config.to_options().items() if name.partition(".")[0] == "data"}
    return Job.from_config(config, logs.get(format_assignments(data_options), lambda: build_data_module(config)))


class _PruningCallback(Callback):
    """Sends each validation loss to the parent process, and stops if that prunes the trial."""

    def __init__(self, pipe: Connection) -> None:
        self.pipe = pipe

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.is_global_zero:
            loss = float(trainer.callback_metrics["val/loss"])
            self.pipe.send(("EPOCH", {"epoch": trainer.current_epoch, "loss": loss}))
        if self.pipe.recv():
            raise TrialPruned


def _subsample_mto_curves(history: dict[str, list[tuple[int, float]]]) -> dict[str, list[tuple[int, float]]]:
    """Return the MTO method's curves, subsampled to keep the database small."""
    return {
        name: [(epoch, float(f"{value:.4g}")) for epoch, value in curve[:: math.ceil(len(curve) / _HISTORY_POINTS)]]
        for name, curve in history.items()
        if name.startswith("mto/")
    }
