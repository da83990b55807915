"""The one function that trains."""

import os
import shutil
import signal
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning import Callback, Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.loggers import Logger
from lightning.pytorch.strategies import Strategy
from lightning.pytorch.utilities.exceptions import SIGTERMException

from ppm_lightning.components import build_all
from ppm_lightning.errors import UserError
from ppm_lightning.models.checkpoint import read_checkpoint
from ppm_lightning.training.callbacks import (
    AtomicCheckpointIO,
    RelativeEarlyStopping,
    RunProgressBar,
    ThrottledCheckpoint,
)
from ppm_lightning.training.config import PATH_OPTIONS, TOP_LEVEL_HYPERPARAMETERS
from ppm_lightning.training.job import Job
from ppm_lightning.training.loggers import ConfigRecorder, open_loggers
from ppm_lightning.training.options import Options, as_list
from ppm_lightning.training.pretrained import freeze_layers
from ppm_lightning.training.run_directory import BEST, CONFIG, LAST
from ppm_lightning.training.trainer import NO_OUTPUT_OPTIONS, has_instance, is_global_zero, make_trainer


@dataclass
class TrainingResult:
    """The result of `train`. It omits the trainer, which would keep the encoded cases in memory.

    Attributes:
        checkpoint: The best epoch's model; without validation, the last epoch's.
        best_loss: The best epoch's monitored loss.
        best_epoch: Counted from 0; -1 if no epoch was validated.
    """

    checkpoint: dict[str, Any]
    best_loss: float
    best_epoch: int
    run_directory: Path | None
    epoch_count: int
    step_count: int
    strategy: Strategy
    loggers: list[Logger]

    @property
    def best_path(self) -> Path | None:
        """The path of `best.ckpt`, if it was written."""
        return path if self.run_directory and (path := self.run_directory / BEST).exists() else None

    def save_checkpoint(self, name: Path, checkpoint: dict[str, Any]) -> Path:
        """Write `checkpoint` in the run directory. Every process returns once the file exists."""
        assert self.run_directory
        self.strategy.save_checkpoint(checkpoint, self.run_directory / name)
        self.strategy.barrier()
        return self.run_directory / name


def train(
    job: Job,
    *,
    run_directory: Path | None = None,
    resume_from: Path | None = None,
    write_outputs: bool = True,
    write_checkpoints: bool = True,
    callbacks: list[Callback] | None = None,
) -> TrainingResult:
    """Train `job.module` until early stopping or `job.get_max_epochs()`, restore its best epoch, and calibrate it.

    Args:
        job: What to train.
        run_directory: By default the logger's directory, or a new lightning_logs/version_N.
        resume_from: A checkpoint of this job.
        write_outputs: Whether to have a run directory.
        write_checkpoints: Whether to write checkpoints during training.
        callbacks: Additional callbacks, which are not recorded in the config.
    """
    job.module.prepare(job.data)  # Reject an invalid log before creating a directory.
    if job.config.freeze:
        freeze_layers(job.module, job.config.freeze)
    options = job.trainer | {"max_epochs": job.get_max_epochs(), "limit_train_batches": job.get_batch_limit()}
    is_new_directory = run_directory is None
    if not write_outputs or options.get("fast_dev_run"):
        options, run_directory = options | NO_OUTPUT_OPTIONS, None
    else:
        # Only rank 0 writes. It launches the other ranks, which must not create directories of their own.
        run_directory = run_directory if is_global_zero() else Path(os.devnull)
        loggers, run_directory = open_loggers(options.get("logger"), options.get("default_root_dir"), run_directory)
        is_new_directory &= is_global_zero() and not (run_directory.exists() and any(run_directory.iterdir()))
        options |= {"logger": loggers or False, "default_root_dir": run_directory, "enable_autolog_hparams": False}
    write_checkpoints &= options.get("enable_checkpointing") is not False
    best = ThrottledCheckpoint(job.monitor, run_directory if write_checkpoints else None, job.module.snapshot)
    try:
        trainer = _build_trainer(job, options, run_directory, callbacks or [], best)
        # Calibration follows training, except for the files of a user's own checkpoint callback.
        job.module.calibrates_checkpoints = len(trainer.checkpoint_callbacks) > 1
        trainer.fit(job.module, datamodule=job.data, ckpt_path=resume_from)
    except MisconfigurationException as error:
        raise UserError(f"The `trainer` options do not work for this run: {error}") from error
    except SIGTERMException:  # Lightning would exit with status 0.
        print("Training was terminated before it had finished.", file=sys.stderr)
        raise SystemExit(128 + signal.SIGTERM) from None
    finally:
        job.module.calibrates_checkpoints = True
        if run_directory and is_new_directory and not (run_directory / CONFIG).exists():  # Training never started.
            shutil.rmtree(run_directory, ignore_errors=True)
            with suppress(OSError):
                run_directory.parent.rmdir()

    trainer.strategy.barrier()
    run_directory = run_directory and Path(trainer.strategy.broadcast(str(run_directory)))
    checkpoint = _restore_and_calibrate(job, trainer, best)
    counts = trainer.current_epoch, trainer.global_step
    return TrainingResult(
        checkpoint, best.best_loss, best.best_epoch, run_directory, *counts, trainer.strategy, trainer.loggers
    )


def _restore_and_calibrate(job: Job, trainer: Trainer, best: ThrottledCheckpoint) -> dict[str, Any]:
    """Load the best epoch into the module and return its checkpoint. Add their calibration to both stored files."""
    module, directory = job.module, best.run_directory and Path(trainer.strategy.broadcast(str(best.run_directory)))

    def calibrate_tasks() -> dict[str, Any]:
        if not job.data.split["validation"].events.empty:
            validation = job.data.dataset("validation", module.preprocessor).sample_cases()
            module.to(trainer.strategy.root_device).calibrate(validation)
            module.cpu()
        return {"tasks": {task.name: dict(task.state) for task in module.tasks}}

    checkpoint = best.best_model
    if checkpoint is None and directory and best.best_epoch >= 0:  # The best epoch preceded the resume.
        checkpoint = read_checkpoint(directory / BEST)
    is_last_best = best.best_epoch in (-1, trainer.current_epoch - 1)
    last_calibration = calibrate_tasks() if directory and not is_last_best else None
    module.restore_checkpoint(checkpoint := checkpoint or module.snapshot())
    calibration = calibrate_tasks()
    trainer.strategy.barrier()
    if directory and trainer.is_global_zero:
        for path, update in {directory / BEST: calibration, directory / LAST: last_calibration or calibration}.items():
            stored = read_checkpoint(path) if path.exists() else None
            # A run that is resumed from another checkpoint and trains no further leaves last.ckpt unchanged.
            if stored and (path.name == BEST.name or stored.get("global_step") == trainer.global_step):
                trainer.strategy.save_checkpoint(stored | update, path)
    trainer.strategy.barrier()
    return checkpoint | calibration


def _build_trainer(
    job: Job, options: Options, run_directory: Path | None, extra_callbacks: list[Callback], best: ThrottledCheckpoint
) -> Trainer:
    options["callbacks"] = build_all(as_list(options.get("callbacks")), "trainer.callbacks")
    callbacks: list[Callback] = [job.mto]
    if has_validation := not job.data.split["validation"].events.empty:
        callbacks.append(RelativeEarlyStopping(job.monitor, job.config.patience, job.config.min_improvement))
    else:
        options |= {"limit_val_batches": 0, "num_sanity_val_steps": 0}
    run_options = job.serialize_config().to_options()
    if run_directory:
        callbacks.append(ConfigRecorder(run_options, run_directory))
        if options.get("enable_progress_bar") is not False and not has_instance(options["callbacks"], ProgressBar):
            callbacks.append(RunProgressBar(job.data, best))
    entries: dict[str, Any] = {"options": _select_checkpoint_options(run_options)}
    if job.initial_backbone is not None and job.config.refit:  # The refit of a resumed run starts from these.
        entries["initial_backbone"] = job.initial_backbone.state_dict()
    if job.config.pretrained:  # The checkpoint omits that path.
        entries["is_pretrained"] = True
    callbacks += [*extra_callbacks, best]
    trainer = make_trainer(options, callbacks, AtomicCheckpointIO(entries), job.module.backbone.trains_in_bfloat16)
    is_at_epoch_end = isinstance(trainer.val_check_interval, float) and trainer.val_check_interval == 1
    if has_validation and not (trainer.limit_val_batches and is_at_epoch_end and trainer.check_val_every_n_epoch):
        raise UserError(
            "Early stopping and checkpoints need validation at the end of an epoch. "
            "Remove `trainer.limit_val_batches=0` and `trainer.val_check_interval`."
        )
    return trainer


def _select_checkpoint_options(options: Options) -> Options:
    """Omit the module's hyperparameters, which Lightning stores, and paths and logger arguments, which are private."""
    omitted = ("model.", *TOP_LEVEL_HYPERPARAMETERS)
    selected = {
        name: value for name, value in options.items() if not (name.startswith(omitted) or name in PATH_OPTIONS)
    }
    return selected | {"trainer.logger": _remove_arguments(options.get("trainer.logger"))}


def _remove_arguments(spec: Any) -> Any:
    if isinstance(spec, list):
        return list(map(_remove_arguments, spec))
    return {"class_path": spec["class_path"]} if isinstance(spec, dict) else spec
