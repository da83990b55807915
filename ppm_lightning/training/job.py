"""`Job`: the objects that a `RunConfig` describes."""

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from lightning import seed_everything

from ppm_lightning.components import build, build_all, build_class_allowlist, serialize_spec
from ppm_lightning.console import print_message
from ppm_lightning.data import EventLogDataModule
from ppm_lightning.data.batching import choose_batch_size
from ppm_lightning.errors import UserError
from ppm_lightning.inference.sla_deadlines import NO_SLA
from ppm_lightning.logs.attributes import find_attribute
from ppm_lightning.models import Backbone, MultiTaskModule
from ppm_lightning.models.backbones.base import copy_backbone
from ppm_lightning.models.checkpoint import read_checkpoint
from ppm_lightning.mto import EW, MTOMethod
from ppm_lightning.sla import Sla
from ppm_lightning.tasks import DEFAULT_TASKS, TASKS, SlaTime
from ppm_lightning.tasks.sla_time import get_trained_sla
from ppm_lightning.training.config import TOP_LEVEL_HYPERPARAMETERS, RunConfig
from ppm_lightning.training.devices import choose_accelerator
from ppm_lightning.training.options import as_list
from ppm_lightning.training.pretrained import adopt_architecture, check_architecture, check_no_future_cases
from ppm_lightning.training.run_directory import BEST, REFIT, find_checkpoint

_MIN_EPOCHS, _MAX_EPOCHS = 2, 200
_BUDGET_LEARNING_RATE = 0.008


@dataclass
class Job:
    """A module, its data, and how to train it.

    Attributes:
        trainer: The trainer's arguments, without an MTO method among the callbacks.
        monitor: The validation loss that selects the best epoch.
        initial_checkpoint: The state before this job of a module that was already trained.
        initial_backbone: The state before this job of a backbone that was given as an object, and may be pretrained.
    """

    config: RunConfig
    module: MultiTaskModule
    data: EventLogDataModule
    mto: MTOMethod
    trainer: dict[str, Any]
    monitor: str = "val/loss"
    initial_checkpoint: dict[str, Any] | None = None
    initial_backbone: Backbone | None = None

    @classmethod
    def from_config(
        cls, config: RunConfig, data: EventLogDataModule | None = None, module: MultiTaskModule | None = None
    ) -> Self:
        """Set the seed and build the job. `data` and `module` replace those of `config`."""
        if (seed := config.seed_everything) is not False:
            seed = seed_everything(None if seed is True else seed, workers=True, verbose=False)
        data = data or build_data_module(config)
        mto, callbacks = _build_mto_method(config)
        is_resumed, pretrained = module is not None, None
        if config.pretrained and (config.refit or not is_resumed):
            config = replace(config, pretrained=str(path := find_checkpoint(config.pretrained, REFIT, BEST)))
            pretrained = read_checkpoint(path)
        sla = None if config.sla in (None, NO_SLA) else Sla.load(config.sla)
        module = module or _build_module(config, data.user_options.outcome is not None, sla, pretrained)
        if sla := get_trained_sla(module.tasks):
            sla.validate_log(data.log)
            data = _add_limit_attribute(data, module, sla.by) if sla.by else data
        if pretrained:
            check_architecture(module, pretrained)
            module.pretrained = pretrained
        job = cls(replace(config, seed_everything=seed), module, data, mto, {**config.trainer, "callbacks": callbacks})
        if module is config.model and module.preprocessor:
            if pretrained:
                raise UserError("`model` is already trained, so `pretrained` cannot be set.")
            job.initial_checkpoint, job.config = module.snapshot(), replace(job.config, pretrained=module.source_path)
        elif not isinstance(config.model, Mapping) or isinstance(config.model["backbone"], Backbone):
            job.initial_backbone = copy_backbone(module.backbone)
        elif config.freeze and not (pretrained or is_resumed):
            raise UserError(f"`freeze={config.freeze}` would keep random weights. Set `pretrained` too.")
        return job

    def clone(self, data: EventLogDataModule) -> Self:
        """Return the same job on other `data`, with the module as it was before this job trained it."""
        if (source := self.initial_checkpoint or self.module.pretrained) and data.log is not self.data.log:
            check_no_future_cases(source, self.data.log, data.log)
        if self.config.seed_everything is not False:
            seed_everything(self.config.seed_everything, workers=True, verbose=False)
        if self.initial_checkpoint:
            module = self.load_module(self.initial_checkpoint)
        else:
            backbone = self.module.backbone
            if self.initial_backbone is None:
                backbone = type(backbone)(**copy.deepcopy(backbone.init_args))
            else:
                backbone = copy_backbone(self.initial_backbone)
            objects = {"backbone": backbone, **self._get_optimization_factories()}
            module = type(self.module)(**self.module.components | objects)
            module.pretrained = self.module.pretrained
        return replace(self, module=module, data=data, mto=copy.copy(self.mto), trainer=dict(self.trainer))

    def load_module(self, checkpoint: dict[str, Any]) -> MultiTaskModule:
        """Load a checkpoint of this job, whose classes need not be importable."""
        classes = build_class_allowlist([self.module.backbone, self.module.sharing, self.module.tasks])
        return type(self.module).from_checkpoint(checkpoint, classes, **self._get_optimization_factories())

    def serialize_config(self) -> RunConfig:
        """Return the config that reproduces this job, with specs in place of objects."""
        model = dict(self.module.hparams)
        specs = {name: model.pop(name) for name in TOP_LEVEL_HYPERPARAMETERS}
        if sla := get_trained_sla(self.module.tasks):  # The option `sla` adds its task again.
            tasks = [
                spec for spec, task in zip(model["tasks"], self.module.tasks, strict=True) if task.name != SlaTime.name
            ]
            model["tasks"], specs["sla"] = tasks or model["tasks"], sla.contents
        specs |= {"data": self.data.describe(), "mto": serialize_spec(self.mto)}
        return replace(self.config, model=model, trainer=serialize_spec(self.trainer), **specs)

    def get_max_epochs(self) -> int:
        """Return the trainer's `max_epochs`, or else the epochs of `step_budget`."""
        if (max_epochs := self.trainer.get("max_epochs")) is not None:
            return max_epochs
        if self.config.step_budget is None or self.trainer.get("max_steps", -1) != -1 or self.trainer.get("max_time"):
            return _MAX_EPOCHS
        return max(self.convert_steps_to_epochs(self.config.step_budget), self.trainer.get("min_epochs") or 0)

    def get_batch_limit(self) -> int | float | None:
        """Return the trainer's `limit_train_batches`, or else one that ends an epoch after `step_budget` steps."""
        options, step_budget = self.config.trainer, self.config.step_budget  # A refit sets limits in `self.trainer`.
        limit_names = "limit_train_batches", "max_epochs", "min_epochs", "max_time"
        if (
            step_budget
            and options.get("max_steps", -1) == -1
            and all(options.get(name) is None for name in limit_names)
        ):
            batch_size = self._get_budget_batch_size()
            if step_budget * batch_size < len(self.data.split["train"].events):
                return step_budget * batch_size // (self.data.options.batch_size or batch_size)
        return self.trainer.get("limit_train_batches")

    def convert_steps_to_epochs(self, step_count: int, min_epochs: int = _MIN_EPOCHS) -> int:
        """Return max(min_epochs, step_count * batch_size / event_count) * max(1, 0.008 / learning_rate), up to 200."""
        event_count, batch_size = len(self.data.split["train"].events), self._get_budget_batch_size()
        rate_factor = max(1, _BUDGET_LEARNING_RATE / self.module.learning_rate)
        return min(math.ceil(rate_factor * max(min_epochs, step_count * batch_size / event_count)), _MAX_EPOCHS)

    def _get_budget_batch_size(self) -> int:
        """Return the events in a step of the budget. A batch size below the default gets more steps instead."""
        device = torch.device("cpu" if choose_accelerator(self.trainer.get("accelerator", "auto")) == "cpu" else "cuda")
        return max(choose_batch_size(len(self.data.split["train"].events), device), self.data.options.batch_size or 0)

    def _get_optimization_factories(self) -> dict[str, Any]:
        return {"optimizer": self.module.make_optimizer, "lr_scheduler": self.module.make_scheduler}


def build_data_module(config: RunConfig) -> EventLogDataModule:
    return build(EventLogDataModule, config.data, "data")


def _build_module(
    config: RunConfig, has_outcome: bool, sla: Sla | None, pretrained: dict[str, Any] | None
) -> MultiTaskModule:
    if not isinstance(config.model, Mapping):
        if config.ensemble_size not in (1, config.model.hparams["ensemble_size"]):
            raise UserError("`model` is given as an object, so `ensemble_size` must be passed to its constructor.")
        if sla and sla != get_trained_sla(config.model.tasks):
            raise UserError("`model` is given as an object, so its `tasks` must include SlaTime(sla).")
        return config.model
    arguments = {**config.model, **{name: getattr(config, name) for name in TOP_LEVEL_HYPERPARAMETERS}}
    if arguments["tasks"] is None:
        arguments["tasks"] = list(TASKS) if has_outcome else DEFAULT_TASKS
    if sla and not isinstance(arguments["tasks"], str):
        arguments["tasks"] = [*(task for task in arguments["tasks"] if task != SlaTime.name), SlaTime(sla.contents)]
    return MultiTaskModule(**adopt_architecture(arguments, pretrained) if pretrained else arguments)


def _add_limit_attribute(data: EventLogDataModule, module: MultiTaskModule, name: str) -> EventLogDataModule:
    """Make the attribute that selects an SLA's limit a feature, unless it is backfilled or the module lacks it."""
    extended = data.with_attribute(name)
    if module.preprocessor:
        return extended if find_attribute(module.preprocessor.encoder.attributes, name) else data
    try:
        _ = extended.preprocessor
    except UserError as error:
        _ = data.preprocessor  # Raises again, unless the attribute was the cause.
        print_message(f"The SLA's {name!r} is not used as a feature: {str(error).splitlines()[-1]}")
        return data
    return extended


def _build_mto_method(config: RunConfig) -> tuple[MTOMethod, list | None]:
    """Return the MTO method and the other callbacks. The method is a callback, so it may be listed among those."""
    methods, other_callbacks = [], []
    for value in as_list(config.trainer.get("callbacks")):
        if isinstance(callback := build_all(value, "trainer.callbacks"), MTOMethod):
            methods.append(callback)
        else:
            other_callbacks.append(value)
    if type(method := build(MTOMethod, config.mto, "mto")) is not EW or not methods:
        methods.append(method)
    if len(methods) > 1:
        names = " and ".join(type(method).__name__ for method in methods)
        raise UserError(f"A run has one MTO method; `mto` and `trainer.callbacks` give {names}.")
    return methods[0], other_callbacks or None
