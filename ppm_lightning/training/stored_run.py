"""`StoredRun`: a checkpoint, and the run directory that it may be in."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from ppm_lightning.components import Classes, build, check_class_allowlist
from ppm_lightning.data import Preprocessor
from ppm_lightning.data.options import DataOptions
from ppm_lightning.data.splits import SplitOptions
from ppm_lightning.errors import UserError
from ppm_lightning.inference import Predictor
from ppm_lightning.logs import EventLog
from ppm_lightning.logs.catalog import NAMED_LOGS
from ppm_lightning.logs.database import is_database_url
from ppm_lightning.models.backbones.base import copy_backbone
from ppm_lightning.models.checkpoint import CORRUPTION_ERRORS, read_checkpoint
from ppm_lightning.sla import Sla
from ppm_lightning.training.config import (
    CONFIG_VERSION,
    LAST_UNVERSIONED_FORMAT,
    PATH_OPTIONS,
    TOP_LEVEL_HYPERPARAMETERS,
    VERSION_KEY,
    RunConfig,
    migrate_options,
)
from ppm_lightning.training.options import (
    CLASS_OPTIONS,
    Options,
    as_list,
    flatten_config,
    get_group,
    get_spec,
    merge_options,
)
from ppm_lightning.training.run_directory import BEST, read_run_config

if TYPE_CHECKING:
    from ppm_lightning.data import EventLogDataModule
    from ppm_lightning.models import MultiTaskModule
    from ppm_lightning.training.job import Job

_BASE_DATA_MODULE = "EventLogDataModule"
_IMMUTABLE_PREFIXES = (
    "model.",
    "freeze",
    *TOP_LEVEL_HYPERPARAMETERS,
    *(f"data.{name}" for name in ["attributes", "outcome", *vars(SplitOptions())]),
)


@dataclass
class LogSource:
    """A log to predict from, read on first use as the training log was. `name` is the value of the option `data`."""

    name: str
    path: Any
    options: DataOptions
    preprocessor: Preprocessor

    @cached_property
    def log(self) -> EventLog:
        if self.path is None and self.name not in NAMED_LOGS:
            raise UserError("Name an event log with `data.path=FILE`, or try the built-in one with `data=Demo`.")
        source = NAMED_LOGS[self.name].source() if self.path is None else self.path
        return self.preprocessor.with_options(self.options).read(source)


class StoredRun:
    """The run that wrote a checkpoint. It imports a user's class only if that is in the `classes` of a method.

    Attributes:
        checkpoint: The loaded checkpoint.
        path: Its file, if it has one.
        run_directory: None if the checkpoint was moved out of it, or written by a plain Trainer.
        options: The run's options in the current version. The `PATH_OPTIONS` come from the run directory.
    """

    def __init__(self, checkpoint: dict[str, Any], path: Path | None = None) -> None:
        self.checkpoint, self.path = checkpoint, path
        try:
            model = dict(checkpoint["hyper_parameters"])
            model.setdefault("ensemble_size", 1)
            config = {name: model.pop(name, None) for name in TOP_LEVEL_HYPERPARAMETERS} | {"model": model}
            data = {"class_path": _BASE_DATA_MODULE, **checkpoint["preprocessor"]["options"]}
            options = checkpoint.get("options") or flatten_config({VERSION_KEY: CONFIG_VERSION, "data": data})
            options = options | flatten_config(config)
            if not isinstance(options["data"], str):
                raise TypeError
        except (*CORRUPTION_ERRORS, ValueError) as error:
            raise UserError("The checkpoint's options are damaged. Use another checkpoint, or fit again.") from error
        self.options = migrate_options(options, options.get(VERSION_KEY, LAST_UNVERSIONED_FORMAT))
        self.run_directory: Path | None = None
        is_in_run = path and path.parent.name == BEST.parent.name and "options" in checkpoint
        if path and is_in_run and (run_options := read_run_config(path.parents[1])):
            self.run_directory = path.parents[1]
            self.options |= {name: run_options[name] for name in PATH_OPTIONS if name in run_options}

    @classmethod
    def open(cls, path: Path) -> Self:
        return cls(read_checkpoint(path), path)

    def load_predictor(self, classes: Classes, device: Any) -> Predictor:
        return Predictor.from_checkpoint(self.checkpoint, classes).to(device)

    def open_log(self, overrides: Options, classes: Classes) -> "LogSource | EventLogDataModule":
        """Return the log to predict from. Only a data module of the user's own needs Lightning."""
        options = self._get_data_options(overrides)
        if (name := options["data"]) not in (_BASE_DATA_MODULE, *NAMED_LOGS):
            return self.build_data_module(overrides, classes)
        arguments = get_group(options, "data.")
        path, data_options = arguments.pop("path", None), DataOptions().with_changes(arguments)
        defaults = NAMED_LOGS[name].defaults if name in NAMED_LOGS else {}
        unset = {key: value for key, value in defaults.items() if getattr(data_options, key) is None}
        return LogSource(name, path, replace(data_options, **unset), self._load_preprocessor())

    def load_module(self, classes: Classes) -> "MultiTaskModule":
        from ppm_lightning.models import MultiTaskModule

        return MultiTaskModule.from_checkpoint(self.checkpoint, classes)

    def build_data_module(self, overrides: Options, classes: Classes) -> "EventLogDataModule":
        from ppm_lightning.data import EventLogDataModule

        options = self._get_data_options(overrides)
        spec = get_spec(options, "data")
        check_class_allowlist({"data": spec}, classes)
        data = build(EventLogDataModule, spec, "data", classes)
        data.conventions = self._load_preprocessor().conventions
        return data

    def build_resumed_job(self, defaults: Options, overrides: Options, classes: Classes) -> "Job":
        """Build the job that continues this run. `defaults` supply the options that the run did not store."""
        from ppm_lightning.training.job import Job
        from ppm_lightning.training.loggers import is_file_logger

        if "optimizer_states" not in self.checkpoint:
            raise UserError(f"{self.path} holds only a model, so its training cannot be resumed.")
        self.check_sla(overrides)
        options = merge_options(defaults, self._apply_overrides(overrides))
        inherited = {name: value for name, value in options.items() if name not in overrides}
        inherited |= {name: get_spec(inherited, name) for name in CLASS_OPTIONS}
        loggers = as_list(inherited.get("trainer.logger"))
        inherited["trainer.logger"] = [logger for logger in loggers if not is_file_logger(logger)]
        for name in ("trainer.logger", "trainer.callbacks", "trainer.plugins"):
            values = as_list(inherited.get(name))
            inherited[name] = [{"class_path": value} if isinstance(value, str) else value for value in values]
        check_class_allowlist(inherited, classes)
        if self.run_directory is None and any(map(is_file_logger, loggers)):  # Their directory was not stored.
            options["trainer.logger"] = None

        if self.checkpoint.get("is_pretrained") and options["refit"] and not options["pretrained"]:
            raise UserError("The refit starts from this run's pretrained weights. Set `pretrained` again.")

        data, module = self.build_data_module(overrides, classes), self.load_module(classes)
        data.require_training_split(module.preprocessor)
        job = Job.from_config(RunConfig.from_options(options), data, module)
        if "initial_backbone" in self.checkpoint:
            job.initial_backbone = copy_backbone(module.backbone)
            job.initial_backbone.load_state_dict(self.checkpoint["initial_backbone"])
        return job

    def _load_preprocessor(self) -> Preprocessor:
        try:
            return Preprocessor.from_state_dict(self.checkpoint["preprocessor"])
        except CORRUPTION_ERRORS as error:
            raise UserError(
                "The checkpoint's preprocessor is damaged. Use another checkpoint, or fit again."
            ) from error

    def _get_data_options(self, overrides: Options) -> Options:
        options = self._apply_overrides({k: value for k, value in overrides.items() if k.startswith(("data", "model"))})
        if "data.path" in overrides:  # The run's query and case table belong to the run's log.
            options |= {name: overrides.get(name) for name in ("data.case_table", "data.query")}
        elif options["data"] != self.options["data"]:
            options["data.path"] = None
        elif is_database_url(options.get("data.path")):
            raise UserError("A checkpoint never connects to a database. Give `data.path=URL` and `data.query` again.")
        if overrides.get("data.end_activities") is not None and "data.finished" not in overrides:
            options["data.finished"] = None
        return options

    def check_sla(self, overrides: Options) -> None:
        """Raise unless an `sla` among the `overrides` is the run's."""
        stored, source = self.options.get("sla"), overrides.get("sla")
        if source is not None and Sla.load(source).contents != stored:
            raise UserError("`sla` differs from the checkpoint's. Only `ppm predict` and `ppm serve` can change it.")

    def _apply_overrides(self, overrides: Options) -> Options:
        for name, value in overrides.items():
            if (
                name.startswith(_IMMUTABLE_PREFIXES)
                and name in self.options
                and _is_changed(name, self.options[name], value)
            ):
                raise UserError(
                    f"The checkpoint was trained with `{name}={self.options[name]}`, which cannot change now. "
                    "Start a new run instead."
                )
        return merge_options(self.options, {k: value for k, value in overrides.items() if not k.startswith("model.")})


def _is_changed(option: str, stored: Any, value: Any) -> bool:
    if callable(value) or (value is None and option.startswith("model.")):
        return False
    if option == "model.tasks":  # A task's arguments come from the checkpoint, so only its name is compared.
        return _normalize_task_names(stored) != _normalize_task_names(value)
    return as_list(stored) != as_list(value)


def _normalize_task_names(tasks: Any) -> set[str]:
    paths = (task.get("class_path") if isinstance(task, dict) else task for task in as_list(tasks))
    return {str(path).rpartition(".")[2].replace("_", "").casefold() for path in paths} - {"slatime"}  # From `sla`.
