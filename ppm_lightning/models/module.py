"""`MultiTaskModule`: the network, its losses, its metrics and its optimiser in Lightning's hooks."""

import copy
import json
import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Self

import lightning
import torch
from lightning import Callback, LightningModule
from lightning.pytorch.callbacks import WeightAveraging
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ppm_lightning.components import Classes, build, build_class_allowlist, find_untrusted_classes, serialize_spec
from ppm_lightning.data import Batch, CaseDataset, Preprocessor
from ppm_lightning.data.batching import CaseLoader
from ppm_lightning.data.targets import Targets
from ppm_lightning.errors import UserError
from ppm_lightning.estimators import Counting
from ppm_lightning.estimators.calibration import fit_calibration
from ppm_lightning.formatting import format_values
from ppm_lightning.models import assembly, optimization
from ppm_lightning.models.averaging import ExponentialMovingAverage
from ppm_lightning.models.backbones import Backbone, SmallLSTM
from ppm_lightning.models.backbones.base import check_causal
from ppm_lightning.models.checkpoint import FORMAT, FORMAT_KEY, migrate_checkpoint, read_checkpoint, report_corruption
from ppm_lightning.models.estimator import NetworkEstimator
from ppm_lightning.models.network import Network
from ppm_lightning.models.objective import compute_head_losses, embed_waits
from ppm_lightning.models.predictions import PrefixPredictions
from ppm_lightning.models.sharing import Sharing
from ppm_lightning.models.step import LossCombiner, Step
from ppm_lightning.models.transfer import inherit_provenance, transfer_weights
from ppm_lightning.tasks import DEFAULT_TASKS, DecodeOptions, Task


class MultiTaskModule(LightningModule):
    """Predicts every task at every event of a case, in one pass over the case.

    The network's sizes depend on the log, so it is built when training starts, or from a checkpoint. Fitting a
    trained module on another log is a warm start.

    Args:
        backbone: SmallLSTM, LSTM, CNN, Transformer, or the import path of a Backbone.
        tasks: Any of next_activity, next_time, remaining_time and outcome, or import paths of Tasks. By default the
            first three, and in `ppm fit` the outcome too if `data.outcome` declares one.
        learning_rate: By default 0.008 for SmallLSTM and 0.003 for other backbones, or that of --optimizer.
        weight_decay: The default optimiser's decoupled weight decay.
        input_dropout: The dropout rate on an event's vector, and on its values other than the activity.
        scale_time_losses: Scale each loss to about the magnitude of the others. Otherwise an L1 loss is in days.
        rich_features: Add piecewise-linear time features and running activity counts to the paper's.
        skip_path: Give the heads the current event as well as the backbone's state.
        average_weights: Validate and keep a running average of the weights.
        follow_drift: Weight recent cases more, and correct predictions by their bias on the validation cases,
            which are newer still.
        distributions: Learn distributions conditioned on the wait so far, with open cases as censored. Otherwise
            learn a point estimate of each time under the L1 loss, as the paper does.
        rate_multipliers: Scale the default optimiser's learning rate by layer: 4 for the embedding, 2 for the
            backbone, and min(1, 64 / fan_in) for other weight matrices.
        sharing: Soft parameter sharing: MMoE, CrossStitch, or the import path of a Sharing. By default all tasks share
            one backbone.
        ensemble_size: Train this many networks side by side, and mix their distributions.
        optimizer: Makes the optimiser from the parameters, instead of AdamW.
        lr_scheduler: Makes a learning-rate scheduler from the optimiser.
    """

    network: Network

    def __init__(
        self,
        backbone: Backbone | None = None,
        tasks: Sequence[str | Task] | None = None,
        learning_rate: float | None = None,
        weight_decay: float = 0.1,
        input_dropout: float = 0.15,
        scale_time_losses: bool = True,
        rich_features: bool = True,
        skip_path: bool = True,
        average_weights: bool = True,
        follow_drift: bool = True,
        distributions: bool = True,
        optimizer: Callable[[Iterable], Optimizer] | None = None,
        lr_scheduler: Callable[[Optimizer], LRScheduler] | None = None,
        rate_multipliers: bool = True,
        sharing: Sharing | None = None,
        ensemble_size: int = 1,
    ) -> None:
        super().__init__()
        # A list keeps the backbone's weights from being registered twice, here and in the network.
        self._backbone = [build(Backbone, backbone or SmallLSTM, "model.backbone")]
        make_optimizer = optimization.to_factory(Optimizer, optimizer, "optimizer")
        self.make_optimizer, self.learning_rate = optimization.resolve_learning_rate(
            make_optimizer, learning_rate, self.backbone.learning_rate
        )
        self.make_scheduler = optimization.to_factory(LRScheduler, lr_scheduler, "lr_scheduler")
        if not 0 < self.learning_rate < math.inf:
            raise UserError(f"`model.learning_rate` must be above 0; got {self.learning_rate}.")
        if not 0 <= weight_decay < math.inf:
            raise UserError(f"`model.weight_decay` must be at least 0; got {weight_decay}.")
        if not 0 <= input_dropout < 1:
            raise UserError(f"`model.input_dropout` must be at least 0 and below 1; got {input_dropout}.")
        if ensemble_size < 1:
            raise UserError(f"`ensemble_size` must be >= 1; got {ensemble_size}.")
        self.sharing = sharing and build(Sharing, sharing, "model.sharing")
        self.tasks = assembly.build_tasks(DEFAULT_TASKS if tasks is None else tasks)
        self.save_hyperparameters(
            {
                "backbone": serialize_spec(self.backbone),
                "tasks": [assembly.serialize_task(task) for task in self.tasks],
                "learning_rate": self.learning_rate,
                "weight_decay": weight_decay,
                "input_dropout": input_dropout,
                "scale_time_losses": scale_time_losses,
                "rich_features": rich_features,
                "skip_path": skip_path,
                "average_weights": average_weights,
                "follow_drift": follow_drift,
                "distributions": distributions,
                "rate_multipliers": rate_multipliers,
                "sharing": serialize_spec(self.sharing),
                "ensemble_size": ensemble_size,
                "optimizer": serialize_spec(self.make_optimizer),
                "lr_scheduler": serialize_spec(self.make_scheduler),
            }
        )
        self.preprocessor: Preprocessor | None = None
        self.baseline = Counting()
        self.history: dict[str, list[tuple[int, float]]] = {}
        self.interval = 0.8
        self.pretrained: dict[str, Any] | None = None
        """A checkpoint whose weights initialise the network when it is first built."""
        self.source_path: str | None = None
        """The checkpoint that the weights were loaded from, until they are trained further."""
        self.calibrates_checkpoints = True
        """Whether saving a checkpoint calibrates first. `train` turns this off, and calibrates once at its end."""
        self._uncalibrated_on: CaseDataset | None = None
        self._loader_targets: dict[Any, Targets] = {}
        self._epoch_losses: list[Tensor] = []
        self._epoch_counts: list[Tensor] = []
        self._predictions: list[PrefixPredictions] = []
        self._evaluation: tuple[PrefixPredictions, dict[str, float]] | None = None

    @property
    def backbone(self) -> Backbone:
        return self._backbone[0]

    @property
    def components(self) -> dict[str, Any]:
        """The hyperparameters, with objects as the backbone, the sharing and the tasks."""
        return {**self.hparams, "backbone": self.backbone, "sharing": self.sharing, "tasks": self.tasks}

    @property
    def task_names(self) -> list[str]:
        return [task.name for task in self.tasks]

    @property
    def estimator(self) -> NetworkEstimator:
        """The uncalibrated estimator. It shares the network, and puts it in evaluation mode."""
        if self.preprocessor is None:
            raise UserError("The model has not been trained. Fit it, or load a checkpoint.")
        return NetworkEstimator(self.network.eval(), self.preprocessor.encoder, self.tasks)

    # Building

    def build(self, dataset: CaseDataset) -> None:
        """Fit the tasks to the training cases, and build the network. An existing network is its warm start."""
        frame = dataset.timeline.to_frame()
        if missing := [task.name for task in self.tasks if not task.mask(frame).any()]:
            hint = ", and declare a `data.outcome` that is not decided from the start" * ("outcome" in missing)
            raise UserError(
                f"No training case gives a target for {format_values(missing)}. Check `data.end_activities`{hint}."
            )
        previous = self.snapshot() if self.preprocessor else self.pretrained
        if self.preprocessor is None:
            check_causal(self.backbone)
        self.preprocessor = dataset.preprocessor
        self.tasks = [copy.copy(task) for task in self.tasks]  # An existing `Predictor` keeps the previous objects.
        assembly.configure_tasks(self.tasks, self.preprocessor, self.hparams)
        for task in self.tasks:
            task.state = {}
            task.fit(frame)
        self.baseline = Counting().fit(self.tasks, dataset)
        with torch.random.fork_rng([]):  # The initial weights depend only on the seed, in every process.
            torch.manual_seed(torch.initial_seed() + 1)
            self.network = assembly.build_network(self.preprocessor, self.components)
        if previous:
            transfer_weights(previous, self.network, self.preprocessor.encoder, self.tasks)
            self.preprocessor, self.history = inherit_provenance(previous, self.preprocessor), {}

    def prepare(self, data: Any) -> None:
        """Build the network for a data module, or extend it if it was trained on other cases."""
        if self.preprocessor is None:
            self.build(data.dataset("train"))
        elif not data.is_training_split(self.preprocessor):
            extended = data.preprocessor.extend(self.preprocessor, data.log, data.split)
            self.build(data.dataset("train", extended))

    def configure_model(self) -> None:
        trainer: Any = self.trainer
        self._loader_targets = {}
        if trainer.state.fn != "fit":
            return
        with torch.device("cpu"):  # Lightning makes the training device the default one in this hook.
            if trainer.datamodule is not None:
                self.prepare(trainer.datamodule)
            elif self.preprocessor is None:
                trainer.fit_loop.setup_data()
                self.build(_get_dataset(trainer.train_dataloader))

    def configure_callbacks(self) -> list[Callback]:
        trainer: Any = self.trainer
        has_averaging = any(isinstance(callback, WeightAveraging) for callback in trainer.callbacks)
        return [ExponentialMovingAverage()] if self.hparams["average_weights"] and not has_averaging else []

    def configure_optimizers(self) -> Any:
        if self.make_optimizer:
            optimizer = self.make_optimizer(self.parameters())
        else:
            rate, decay = self.learning_rate, self.hparams["weight_decay"]
            parameters = (
                optimization.build_parameter_groups(self, rate)
                if self.hparams["rate_multipliers"]
                else self.parameters()
            )
            optimizer = optimization.build_default_optimizer(parameters, rate, decay, self.trainer)
        return optimization.attach_scheduler(optimizer, self.make_scheduler, self.trainer.limit_val_batches != 0)

    def teardown(self, stage: str) -> None:
        self._loader_targets = {}

    # Batches

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Return each task's output, with a row per position of the batch."""
        return self.network(batch.codes, batch.numbers, batch.context)

    def _add_targets(self, batch: Batch) -> Batch:
        """A plain `DataLoader`'s batches come without targets."""
        targets = self._get_targets()
        return batch if batch.targets else targets.add_to(batch)

    def _get_targets(self) -> Targets:
        loader = self._get_loader()
        if isinstance(loader, CaseLoader) and loader.targets:
            return loader.targets
        if (dataset := _get_dataset(loader)) not in self._loader_targets:
            self._loader_targets[dataset] = Targets(dataset.to(self.device), self.tasks)
        return self._loader_targets[dataset]

    def _get_loader(self) -> Any:
        """Return the running loop's loader, after checking that it encodes for this model."""
        trainer: Any = self.trainer
        stage = "val" if trainer.sanity_checking or trainer.validating else trainer.state.stage.value
        loader = trainer.train_dataloader if stage == "train" else getattr(trainer, f"{stage}_dataloaders")
        loader = loader[0] if isinstance(loader, list) else loader
        if not (self.preprocessor and self.preprocessor.has_same_encoding(_get_dataset(loader).preprocessor)):
            raise UserError(
                "This batch was not encoded for this model. Give the trainer `datamodule=data`, "
                "or make the loader from `data.dataset(PART, model.preprocessor)`."
            )
        return loader

    # Training

    def on_train_start(self) -> None:
        trainer: Any = self.trainer
        self._seed = trainer.strategy.broadcast(torch.initial_seed())
        self._shared_parameters, self.source_path = self.network.get_shared_parameters(), None
        self._combiner = next((callback for callback in trainer.callbacks if isinstance(callback, LossCombiner)), None)
        self._epoch_losses, self._epoch_counts = [], []

    def on_train_epoch_start(self) -> None:
        # Lightning does not checkpoint the random state, so exact resuming needs a seed for each epoch.
        torch.manual_seed(hash((self._seed, self.current_epoch, self.global_rank)))

    def on_train_end(self) -> None:
        torch.manual_seed(self._seed)
        if self.calibrates_checkpoints:
            self.calibrate()
        self._uncalibrated_on = None

    def training_step(self, batch: Batch) -> Tensor:
        batch = self._add_targets(batch)
        evaluated_losses: list[Tensor] = []
        step = self.make_step(batch, evaluated_losses.append)
        objective = self._combiner.combine_losses(step) if self._combiner else step.losses().sum()
        self._epoch_losses.append(evaluated_losses[0].detach())
        self._epoch_counts.append(batch.target_counts)
        return objective

    def make_step(self, batch: Batch, on_losses: Callable[[Tensor], Any] | None = None) -> Step:
        """Run the shared layers. `on_losses` receives the task losses whenever the step evaluates them."""
        features = self.network.compute_features(batch.codes, batch.numbers, batch.context)
        embedded_waits = embed_waits(self.network, batch)  # Once, so that every evaluation has the same dropout.

        def compute_losses(task_features: Sequence[Tensor]) -> Tensor:
            losses = compute_head_losses(self.network, batch, embedded_waits, task_features)
            if on_losses:
                on_losses(losses)
            return losses

        return Step(features, compute_losses, self._shared_parameters, batch.active_tasks, len(self.tasks))

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        if not any(counts.any() for counts in self._epoch_counts[-self.trainer.accumulate_grad_batches :]):
            optimizer.zero_grad()  # Without gradients, the optimiser skips the step.

    def compute_epoch_losses(self) -> Tensor:
        """Return each task's mean loss over this epoch's targets so far, and NaN for a task that had none."""
        counts = torch.stack(self._epoch_counts)
        losses = self.trainer.strategy.reduce(torch.stack(self._epoch_losses), reduce_op="mean").cpu()
        return (losses * counts).sum(0) / counts.sum(0)

    def on_train_epoch_end(self) -> None:
        losses = self.compute_epoch_losses()
        scores = {f"train/{name}/loss": loss for name, loss in zip(self.task_names, losses.tolist(), strict=True)}
        self.log_scores({**scores, "train/loss": float(losses.nansum())})
        self._epoch_losses, self._epoch_counts = [], []

    def log_scores(self, scores: dict[str, float]) -> None:
        """Log values that are equal in all processes. In training they are logged by epoch and kept in `history`."""
        if self.trainer.state.fn == "fit" and not self.trainer.sanity_checking:
            for name, score in scores.items():
                self.history.setdefault(name, []).append((self.current_epoch, score))
            scores = {**scores, "step": self.current_epoch}
        self.log_dict(dict(zip(scores, torch.tensor(list(scores.values())).float(), strict=True)))

    def calibrate(self, validation: CaseDataset | None = None) -> None:
        """Fit the tasks' calibration on `validation`. By default on the last validation cases, if that is pending."""
        validation, self._uncalibrated_on = validation or self._uncalibrated_on, None
        if validation:
            was_training = self.network.training
            fit_calibration(self.estimator, validation)
            self.network.train(was_training)

    # Evaluation

    def validation_step(self, batch: Batch) -> Any:
        batch, targets = self._add_targets(batch), self._get_targets()
        # The calibration is fitted on the validation cases, so applying it would bias their scores.
        is_calibrated = targets.dataset.is_held_out and self.trainer.state.fn != "fit"
        options = DecodeOptions(targets.dataset.timeline.scores_end, interval=self.interval if is_calibrated else None)
        padding_row = len(targets.dataset.timeline)
        self._predictions.append(
            PrefixPredictions.from_batch(self.network, self.tasks, batch, options, is_calibrated, padding_row)
        )
        return self._predictions[-1]

    test_step = validation_step

    def predict_step(self, batch: Batch) -> PrefixPredictions:
        self._get_loader()
        options = DecodeOptions(interval=self.interval)
        return PrefixPredictions.from_batch(self.network, self.tasks, batch, options, is_calibrated=True)

    def on_validation_epoch_start(self) -> None:
        self._predictions = []

    on_test_epoch_start = on_validation_epoch_start

    def on_validation_epoch_end(self) -> None:
        self._log_evaluation("val")

    def on_test_epoch_end(self) -> None:
        self._log_evaluation("test")

    def pop_evaluation(self) -> tuple[PrefixPredictions, dict[str, float]]:
        """Return and clear the predictions and scores of the latest `Trainer.validate` or `Trainer.test`."""
        evaluation, self._evaluation = self._evaluation, None
        if evaluation is None:
            raise UserError("No case was scored. Check the `trainer` options that limit batches.")
        return evaluation

    def _log_evaluation(self, prefix: str) -> None:
        targets, is_fitting = self._get_targets(), self.trainer.state.fn == "fit"
        predictions = PrefixPredictions.gather(self._predictions, targets.dataset.in_window, self.trainer.world_size)
        self._predictions = []
        scores = predictions.compute_scores(targets, None if is_fitting else self.baseline)
        if "loss" not in scores and not self.trainer.sanity_checking:
            partition = {"val": "validation"}.get(prefix, prefix)
            raise UserError(f"No {partition} case has a target for the model's tasks. Check `data.end_activities`.")
        self.log_scores({f"{prefix}/{name}": score for name, score in scores.items()})
        if not is_fitting:
            self._evaluation = predictions, scores
        elif not self.trainer.sanity_checking:
            self._uncalibrated_on = targets.dataset

    # Checkpoints

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        assert self.preprocessor
        if self.calibrates_checkpoints:
            self.calibrate()
        checkpoint |= {
            FORMAT_KEY: FORMAT,
            "preprocessor": self.preprocessor.state_dict(),
            "tasks": {task.name: dict(task.state) for task in self.tasks},
            "baselines": self.baseline.tables,
            "history": json.dumps(self.history),  # One string serialises faster than thousands of numbers.
        }

    def snapshot(self) -> dict[str, Any]:
        """Return a checkpoint of the model, without a trainer's state."""
        checkpoint = {
            "pytorch-lightning_version": lightning.__version__,
            "hyper_parameters": dict(self.hparams),
            "state_dict": {name: weights.to("cpu", copy=True) for name, weights in self.state_dict().items()},
        }
        self.on_save_checkpoint(checkpoint)
        return checkpoint

    def restore_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Load the weights and the tasks' state from an earlier epoch of this training."""
        self.load_state_dict(checkpoint["state_dict"])
        for task in self.tasks:
            task.state = dict(checkpoint["tasks"][task.name])

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._restore_structure(migrate_checkpoint(checkpoint, "The checkpoint"))
        trainer: Any = self.trainer
        if trainer.state.fn == "fit":
            # The stored optimiser state has the parameter groups that this option gave it.
            self.hparams["rate_multipliers"] = checkpoint["hyper_parameters"]["rate_multipliers"]
            if trainer.datamodule is not None:
                trainer.datamodule.require_training_split(self.preprocessor)

    def _restore_structure(self, checkpoint: dict[str, Any]) -> None:
        self.preprocessor, self.network = assembly.restore_network(checkpoint, self.components)
        self.baseline.tasks, self.baseline.tables = self.tasks, checkpoint["baselines"]
        self.history = json.loads(checkpoint["history"])

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: Any, map_location: Any = None, strict: bool | None = None, **options: Any
    ) -> Self:
        """Load a checkpoint without running code from it. Give classes of yours as `backbone`, `sharing` or `tasks`."""
        options.pop("weights_only", None)
        classes = build_class_allowlist([options.pop(name, None) for name in ("backbone", "sharing", "tasks")])
        module = cls.from_checkpoint(read_checkpoint(checkpoint_path), classes, strict, **options)
        module.source_path = str(Path(checkpoint_path).absolute()) if isinstance(checkpoint_path, str | Path) else None
        return module.to(map_location or "cpu")

    @classmethod
    def from_checkpoint(
        cls, checkpoint: dict[str, Any], classes: Classes | None = None, strict: bool | None = None, **options: Any
    ) -> Self:
        """As `load_from_checkpoint`, from a loaded checkpoint. `classes` are the user's classes that may be built."""
        with report_corruption():
            arguments = assembly.build_stored_components(dict(checkpoint["hyper_parameters"]), classes or {})
            for name in ("optimizer", "lr_scheduler"):  # Predicting needs neither, so an untrusted one is omitted.
                is_trusted = isinstance(spec := arguments.get(name), dict) and not any(find_untrusted_classes(spec))
                arguments[name] = spec if is_trusted else None
            module = cls(**arguments | options)
            module._restore_structure(checkpoint)
            module.load_state_dict(checkpoint["state_dict"], strict is not False)
        return module


def _get_dataset(loader: Any) -> CaseDataset:
    """A plain `DataLoader` may wrap the dataset, as `Subset` does, so its `collate_fn` is asked first."""
    return getattr(getattr(loader, "collate_fn", None), "__self__", loader.dataset)
