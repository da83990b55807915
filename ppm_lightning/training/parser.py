"""Validation of a run's options, and their defaults."""

import re
from functools import cache
from pathlib import Path
from typing import Any

from jsonargparse import Namespace
from lightning import Trainer
from lightning.pytorch.cli import LightningArgumentParser

from ppm_lightning.components import serialize_spec
from ppm_lightning.data import EventLogDataModule
from ppm_lightning.errors import UserError
from ppm_lightning.models import MultiTaskModule
from ppm_lightning.mto import MTOMethod
from ppm_lightning.parser import Parser
from ppm_lightning.training.config import (
    CONFIG_VERSION,
    TOP_LEVEL_HYPERPARAMETERS,
    VERSION_KEY,
    InitializationOptions,
    RunConfig,
    ScheduleOptions,
    migrate_config_text,
    migrate_options,
    parse_config_text,
    read_config_text,
)
from ppm_lightning.training.options import (
    BASE_CLASS_PATHS,
    Options,
    flatten_config,
    get_builtin_choices,
    merge_options,
    nest_options,
    select_options,
)
from ppm_lightning.training.trainer import TRAINER_DEFAULTS

# 1 means one batch and 1.0 all batches. `typing` caches unions, so the Trainer's own hints may list float first.
_BATCH_LIMIT_DEFAULTS = {
    **{f"limit_{stage}_batches": None for stage in ("train", "val", "test", "predict")},
    "overfit_batches": 0.0,
}


class RunParser(Parser, LightningArgumentParser):
    def get_defaults(self, *args: Any, **kwargs: Any) -> Namespace:
        """Omit the default backbone's arguments: jsonargparse would pass its `width` to any other backbone."""
        defaults = super().get_defaults(*args, **kwargs)
        defaults.pop("model.backbone.init_args", None)
        return defaults

    def format_value_error(self, option: str, reason: str) -> str:
        if option not in BASE_CLASS_PATHS:
            return super().format_value_error(option, reason)
        values = re.findall(r"Given value: (.*)", reason) or ["that"]
        name = re.sub(r"^{'class_path': '(.*?)'.*", r"\1", values[-1])
        cause = re.search(r"Problem with given class_path.*\n\s*(.*)", reason)
        return (
            f"`{option}` cannot be {name}{f' ({cause[1]})' if cause else ''}. It takes one of "
            f"{', '.join(sorted(get_builtin_choices(option)))}, or the import path of a class in PYTHONPATH."
            + (" For a file, set `data.path`." if option == "data" else "")
        )

    def add_run_options(self) -> None:
        """Add an option for each field of `RunConfig` but the seed, which LightningCLI adds itself."""
        skipped = set(_BATCH_LIMIT_DEFAULTS)
        self.add_class_arguments(Trainer, "trainer", skip=skipped, fail_untyped=False, sub_configs=True)
        for name, default in _BATCH_LIMIT_DEFAULTS.items():
            self.add_argument(f"--trainer.{name}", type=int | float | None, default=default)
        self.add_class_arguments(MultiTaskModule, "model", skip=set(TOP_LEVEL_HYPERPARAMETERS), sub_configs=True)
        self.add_subclass_arguments(EventLogDataModule, "data", fail_untyped=False)
        self.add_subclass_arguments(MTOMethod, "mto", fail_untyped=False)
        self.add_optimizer_args()
        self.add_lr_scheduler_args()
        self.add_argument(
            "--sla", type=str | dict | None, help="A YAML file with an SLA's milestone, limits and hours."
        )
        self.add_class_arguments(InitializationOptions)
        self.add_class_arguments(ScheduleOptions, skip={"refit"})
        self.add_argument("--refit", type=bool, nargs="?", const=True, default=True, help="Then train on all cases.")
        self.add_argument(f"--{VERSION_KEY}", type=int, default=CONFIG_VERSION, help="A config file's format.")
        self.set_defaults({f"trainer.{name}": value for name, value in TRAINER_DEFAULTS.items()})
        classes = {"data": "EventLogDataModule", "model.backbone": "SmallLSTM", "mto": "EW"}
        self.set_defaults({option: {"class_path": name} for option, name in classes.items()})

    def add_seed_option(self) -> None:
        self.add_argument("--seed_everything", type=bool | int, default=RunConfig.seed_everything, help="The seed.")


def resolve_config(*layers: Options) -> RunConfig:
    """Merge `layers` over the defaults, later ones last, and validate the result. Objects are not validated."""
    options: Options = {}
    for layer in layers:
        options = merge_options(options, layer)
    options = migrate_options(options, options.get(VERSION_KEY, CONFIG_VERSION))
    options = {name: str(value) if isinstance(value, Path) else value for name, value in options.items()}
    objects = {name: value for name, value in options.items() if not _is_plain_value(value)}
    plain_options = {name: serialize_spec(value) for name, value in options.items() if name not in objects}
    for name in plain_options:
        if (parent := name.rpartition(".")[0]) in objects:
            raise UserError(f"`{parent}` is given as an object, so `{name}` cannot be set.")
    parsed = flatten_config(_get_parser().parse_object(nest_options(plain_options)))
    return RunConfig.from_options(parsed | objects)


def read_config_options(path: str | Path) -> Options:
    """Return the options that a config file sets, migrated and validated."""
    text, parser = read_config_text(path), _get_parser()
    migrated = migrate_config_text(text)
    # Given a path, jsonargparse resolves the files of sub-configs relative to it.
    parsed = parser.parse_path(Path(path).expanduser()) if migrated == text else parser.parse_string(migrated)
    return select_options(flatten_config(parsed), set(parse_config_text(migrated)))


@cache
def _get_parser() -> RunParser:
    parser = RunParser()
    parser.add_seed_option()
    parser.add_run_options()
    parser.add_argument("--ckpt_path", type=str | None)
    return parser


def _is_plain_value(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return all(map(_is_plain_value, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str | int | float | None) or type(value).__module__ == "numpy"
