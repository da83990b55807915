"""A run's loggers, and the recording of its config. The first file logger determines the run directory."""

import time
from pathlib import Path
from typing import Any

from lightning import Callback, Trainer
from lightning.pytorch.loggers import CSVLogger, Logger, TensorBoardLogger

from ppm_lightning.components import build, get_class_path, serialize_spec
from ppm_lightning.training.config import PATH_OPTIONS
from ppm_lightning.training.options import Options, as_list
from ppm_lightning.training.run_directory import create_run_directory, resolve_local_path, write_run_config
from ppm_lightning.training.trainer import is_global_zero

_FILE_LOGGERS = {get_class_path(cls): cls for cls in (TensorBoardLogger, CSVLogger)}
_HYPERPARAMETER_PREFIXES = ("model", "data", "mto", "optimizer", "lr_scheduler", "patience", "step_budget", "seed")


def open_loggers(option: Any, root: Any, run_directory: Path | None) -> tuple[list[Logger], Path]:
    """Return the loggers and their directory: `run_directory`, else the first logger's, else a new one in `root`."""
    if option is None or isinstance(option, bool):
        run_directory = run_directory or create_run_directory(root)
        return open_file_loggers(option, run_directory), run_directory
    if run_directory:
        others = [build(Logger, value, "trainer.logger") for value in as_list(option) if not is_file_logger(value)]
        return open_file_loggers(option, run_directory) + others, run_directory
    loggers = [build(Logger, value, "trainer.logger") for value in as_list(option)]
    # A logger chooses its version on the first access, so access all of them before any creates its directory.
    directories = [logger.log_dir for logger in loggers if isinstance(logger, TensorBoardLogger | CSVLogger)]
    return loggers, resolve_local_path(directories[0], "trainer.logger") if directories else create_run_directory(root)


def open_file_loggers(option: Any, run_directory: Path) -> list[Logger]:
    """Open the TensorBoard and CSV loggers of `trainer.logger` in `run_directory`, ignoring their arguments."""
    classes = [TensorBoardLogger] if option is None or option is True else map(_get_file_logger_class, as_list(option))
    return [_open_file_logger(cls, run_directory) for cls in classes if cls]


def is_file_logger(value: Any) -> bool:
    return _get_file_logger_class(value) is not None


class ConfigRecorder(Callback):
    """Writes config.yaml, logs the hyperparameters, and lays out TensorBoard's "Custom Scalars" tab."""

    def __init__(self, options: Options, run_directory: Path) -> None:
        self.options, self.run_directory = options, run_directory

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.is_global_zero:  # Not in `setup`: a resumed run may still be rejected then.
            write_run_config(self.run_directory, self.options)
        hyperparameters = {
            name: value
            for name, value in self.options.items()
            if name.startswith(_HYPERPARAMETER_PREFIXES) and name not in PATH_OPTIONS and value is not None
        }
        for logger in trainer.loggers:
            if isinstance(logger, TensorBoardLogger):
                logger.experiment.add_custom_scalars(_build_chart_layout(pl_module.task_names))
                logger.log_hyperparams(hyperparameters, {"hp/best_val_loss": float("nan")})
            else:
                logger.log_hyperparams(hyperparameters)

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        best_loss = min((loss for _, loss in pl_module.history.get("val/loss", [])), default=float("nan"))
        for logger in trainer.loggers:
            if isinstance(logger, TensorBoardLogger):
                logger.log_metrics({"hp/best_val_loss": best_loss}, trainer.current_epoch)


def _get_file_logger_class(value: Any) -> type | None:
    spec = serialize_spec(value)
    return _FILE_LOGGERS.get(str(spec.get("class_path"))) if isinstance(spec, dict) else None


def _open_file_logger(cls: type, run_directory: Path) -> Logger:
    if cls is TensorBoardLogger:
        return TensorBoardLogger(run_directory, name="", version="", default_hp_metric=False, max_queue=1000)
    if is_global_zero() and (previous := run_directory / "metrics.csv").exists():  # CSVLogger would delete it.
        timestamp = time.strftime("%Y%m%d_%H%M%S", time.localtime(previous.stat().st_mtime))
        name = f"metrics_until_{timestamp}"
        while (run_directory / f"{name}.csv").exists():
            name += "_"
        previous.rename(run_directory / f"{name}.csv")
    return CSVLogger(run_directory, name="", version="")


def _build_chart_layout(tasks: list[str]) -> dict[str, dict[str, list]]:
    """Each chart overlays the tags that match its pattern."""
    sections = {
        "Losses": {"All tasks": "(train|val)/loss", **{task: f"(train|val)/{task}/loss" for task in tasks}},
        "Validation scores": {task: f"val/{task}/(?!loss)" for task in tasks},
        "Task balance": {
            "Weights": "mto/weight/",
            "Gradient norms": "mto/gradient_norm/",
            "Gradient cosines": "mto/gradient_cosine/",
        },
    }
    return {
        section: {title: ["Multiline", [pattern]] for title, pattern in charts.items()}
        for section, charts in sections.items()
    }
