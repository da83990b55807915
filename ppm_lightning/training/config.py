"""`RunConfig`, its YAML form, and the migration of stored configs."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

import yaml

from ppm_lightning.components import Spec
from ppm_lightning.errors import UserError
from ppm_lightning.models.backbones.lstm import migrate_backbone_spec
from ppm_lightning.models.migrations import FORMAT_1_RECIPE
from ppm_lightning.training.options import Options, flatten_config, get_group, get_spec, nest_options

if TYPE_CHECKING:
    from ppm_lightning.data import EventLogDataModule
    from ppm_lightning.models import MultiTaskModule
    from ppm_lightning.mto import MTOMethod
    from ppm_lightning.sla import SlaSource

VERSION_KEY, CONFIG_VERSION = "config_version", 3
LAST_UNVERSIONED_FORMAT = 2
PATH_OPTIONS = ("data.path", "data.case_table", "data.query", "trainer.default_root_dir", "pretrained")
"""The options that locate the user's data. Checkpoints get shared, so they omit these."""
TOP_LEVEL_HYPERPARAMETERS = ("optimizer", "lr_scheduler", "ensemble_size")
"""The arguments of `MultiTaskModule` whose options are not below `model`."""

_FORMAT_2_DEFAULT_RECIPE = {
    "step_budget": 320,
    "refit_length": "budget",
    "refit_in_parallel": True,
    "model.rate_multipliers": True,
}
_FORMAT_2_OTHER_RECIPE = {
    "step_budget": None,
    "refit_length": "best_epoch",
    "refit_in_parallel": False,
    "model.rate_multipliers": False,
}
RECIPE_OPTIONS = tuple(_FORMAT_2_DEFAULT_RECIPE)
"""The options that format 2 derived from the backbone, the losses, the optimizer and the scheduler."""


@dataclass(frozen=True, kw_only=True)
class ScheduleOptions:
    """Training length and refit

    Args:
        patience: Stop after this many epochs without a lower validation loss.
        min_improvement: The fraction by which the validation loss must fall to reset the patience.
        step_budget: Unless the trainer has a limit, train for the epochs that make this many steps at a learning rate
            of 0.008, and proportionally more at a lower one. An epoch also ends after this many steps. With null,
            train for up to 200 whole epochs.
        refit: Then train the model that predicts, on all cases.
        refit_length: "budget" for about 12 epochs (24 with `sla`) within the first training's limit, or "best_epoch"
            for as many as the first training needed.
        refit_in_parallel: Run a refit of length "budget" in a second process, during the first training.
    """

    patience: int = 4
    min_improvement: float = 0.002
    step_budget: int | None = 320
    refit: bool = True
    refit_length: Literal["budget", "best_epoch"] = "budget"
    refit_in_parallel: bool = True

    def __post_init__(self) -> None:
        if self.patience < 1:
            raise UserError(f"`patience` must be >= 1; got {self.patience}.")
        if not 0 <= self.min_improvement < 1:
            raise UserError(f"`min_improvement` must be in [0, 1); got {self.min_improvement}.")
        if self.step_budget is not None and self.step_budget < 1:
            raise UserError(f"`step_budget` must be >= 1 or null; got {self.step_budget}.")


@dataclass(frozen=True, kw_only=True)
class InitializationOptions:
    """Transfer learning and ensembles

    Args:
        pretrained: Start from the weights of this run or checkpoint. Vocabularies, time bins and tasks are new.
        freeze: Do not train the "backbone", or any of the "shared" layers.
        ensemble_size: Train this many networks side by side, and mix their distributions.
    """

    pretrained: str | None = None
    freeze: Literal["backbone", "shared"] | None = None
    ensemble_size: int = 1


@dataclass(frozen=True, kw_only=True)
class RunConfig(ScheduleOptions, InitializationOptions):
    """All options of one run, in the current version. The field names are the top-level keys of config.yaml.

    Attributes:
        seed_everything: The random seed. True draws one, and False leaves the random state unchanged.
        sla: An SLA, which adds the task of predicting the time to its milestone. A stored config has its contents.
        model: The arguments of `MultiTaskModule`, or a module.
        trainer: The arguments of Lightning's `Trainer`. Callbacks, loggers and plugins may be specs.
    """

    seed_everything: bool | int = 42
    sla: "SlaSource | None" = None
    data: "Spec | EventLogDataModule"
    model: "Mapping[str, Any] | MultiTaskModule"
    mto: "Spec | MTOMethod"
    optimizer: Any
    lr_scheduler: Any
    trainer: Mapping[str, Any]

    @classmethod
    def from_options(cls, options: Options) -> Self:
        """Build the config from complete, validated options. Those of a command, such as `output`, are ignored."""
        if options["data"] is None:
            raise UserError("`data` cannot be null.")
        values = {field.name: options.get(field.name) for field in fields(cls)}
        values |= {name: get_spec(options, name) for name in ("data", "mto", "optimizer", "lr_scheduler")}
        values["trainer"] = get_group(options, "trainer.")
        if values["model"] is None:
            specs = {name: get_spec(options, f"model.{name}") for name in ("backbone", "sharing")}
            values["model"] = get_group(options, "model.") | specs
        return cls(**values)  # type: ignore[arg-type]

    def to_options(self) -> Options:
        return flatten_config({VERSION_KEY: CONFIG_VERSION} | vars(self))


def format_config(options: Options) -> str:
    return yaml.safe_dump(nest_options(options), sort_keys=False, allow_unicode=True)


def read_config_text(path: str | Path) -> str:
    try:
        return Path(path).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"Cannot read the config {path}: {error}") from error


def parse_config_text(text: str) -> Options:
    """Return the options that a YAML config sets, without validating or migrating them."""
    try:
        config = yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise UserError(f"The config is not valid YAML: {' '.join(str(error).split())}") from error
    return flatten_config(config) if isinstance(config, dict) else {}


def migrate_config_text(text: str) -> str:
    """Return a YAML config in the current version, and in ASCII: jsonargparse reads files in the locale's encoding."""
    options = parse_config_text(text)
    if (version := get_config_version(options)) != CONFIG_VERSION:
        return yaml.safe_dump(nest_options(migrate_options(options, version)))
    return text if text.isascii() else yaml.safe_dump(yaml.safe_load(text))


def get_config_version(options: Options) -> int:
    """Return the version of a config file. A hand-written one needs none, and gets the current defaults.

    Formats 1 and 2 stored no version. Their generated files list every option, and `refit` came with format 2.
    """
    if VERSION_KEY in options:
        return options[VERSION_KEY]
    if not options.keys() >= {"trainer.max_steps", "model.skip_path", "data.path", "patience"}:
        return CONFIG_VERSION
    return 2 if "refit" in options else 1


def migrate_options(options: Options, version: int) -> Options:
    """Convert the options of a config, checkpoint or study from `version` to the current one, keeping their recipe."""
    if version not in range(1, CONFIG_VERSION + 1):
        raise UserError(f"{VERSION_KEY} must be 1 to {CONFIG_VERSION}; got {version!r}. Upgrade ppm_lightning.")
    if version < 2:
        options = FORMAT_1_RECIPE | options
    if version < 3:
        is_small_lstm = options.get("model.backbone", "SmallLSTM") == "SmallLSTM"
        has_custom_optimization = options.get("optimizer") or options.get("lr_scheduler")
        is_default = is_small_lstm and options.get("model.distributions", True) and not has_custom_optimization
        options = (_FORMAT_2_DEFAULT_RECIPE if is_default else _FORMAT_2_OTHER_RECIPE) | options
        if is_small_lstm:
            spec = {"class_path": "ppm_lightning.models.SmallLSTM", "init_args": get_group(options, "model.backbone.")}
            options = {name: value for name, value in options.items() if not name.startswith("model.backbone.")}
            options |= flatten_config({"model.backbone": migrate_backbone_spec(spec)})
    return options | {VERSION_KEY: CONFIG_VERSION}
