"""The base class of all methods: training hooks, state and checkpointing."""

import itertools
import math
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from lightning import Callback, Trainer
from torch import Tensor

from ppm_lightning.components import Component
from ppm_lightning.errors import UserError
from ppm_lightning.models.step import LossCombiner, Step
from ppm_lightning.mto.jacobian import Jacobian
from ppm_lightning.mto.monitor import Monitor

EPSILON = 1e-8
"""Added to a loss wherever a loss of 0 would give an infinite weight."""


class Learned:
    """One float64 parameter per task, trained by a separate Adam optimizer with the arguments `adam`."""

    def __init__(self, initial: float, tasks: int, **adam: Any) -> None:
        self.values = torch.full((tasks,), initial, dtype=torch.float64)
        self.optimizer = torch.optim.Adam([self.values], fused=True, **adam)

    def step(self, tasks: Tensor, gradient: Tensor) -> None:
        """Take an Adam step, unless `gradient` is not finite. It covers the indices `tasks`, and is 0 elsewhere."""
        self.values.grad = torch.zeros_like(self.values).index_copy_(0, tasks, gradient)
        # A fused optimizer skips its step on the device if `found_inf` is 1; GradScaler uses the same protocol.
        self.optimizer.found_inf = (~gradient.isfinite().all()).float()  # type: ignore[attr-defined]
        self.optimizer.step()

    def _move_to(self, device: torch.device) -> None:
        self.values = self.optimizer.param_groups[0]["params"][0] = self.values.to(device)


class MTOMethod(Component, Callback, LossCombiner):
    """Combines the tasks' losses or gradients into one update.

    A method computes in float64, on the CPU unless its class is `capturable`, and receives only the tasks that have
    a target in the batch. The attributes `state`, `learned` and `generator` are saved in the checkpoint.
    """

    grid: ClassVar[dict[str, list[float]]] = {}
    """The values of each hyperparameter that a study tries."""

    needs_whole_batch: ClassVar[bool] = False
    """Whether the formula is invalid under gradient accumulation."""

    capturable: ClassVar[bool] = False
    """Whether the method computes on the training device, under the rules of CUDA graph capture.

    It must not read tensor values on the host, must update `state` in place, and must draw random numbers through
    `draw_random`. A subclass does not inherit this flag.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.capturable = vars(cls).get("capturable", False)

    @classmethod
    def search_grid(cls, tasks: int) -> list[dict[str, Any]]:
        return [dict(zip(cls.grid, values, strict=True)) for values in itertools.product(*cls.grid.values())]

    def start(self, tasks: int, learning_rate: float) -> None:
        """Initialize `state` or `learned` for a new run with `tasks` tasks."""

    def end_epoch(self, mean_losses: Tensor) -> None:
        """Receive each task's mean training loss in the epoch, which is NaN for a task that had no target."""

    @abstractmethod
    def combine(self, step: Step) -> Tensor:
        """Return the scalar whose gradient is the update."""

    def draw_random(self, sample: Callable[[], Tensor]) -> Tensor:
        """Return `sample()` on the method's device, without synchronizing. Call it at most once per step.

        `sample` draws from `generator` on the CPU, so the sequence is the same on every device and rank.
        """
        return sample().to(self.device, non_blocking=True)

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        if stage != "fit":
            return
        if len(methods := [each for each in trainer.callbacks if isinstance(each, MTOMethod)]) > 1:  # type: ignore[attr-defined]
            raise UserError(f"A run has one MTO method; got {' and '.join(type(each).__name__ for each in methods)}.")
        self.trainer: Any = trainer
        self.device = trainer.strategy.root_device if self.capturable else torch.device("cpu")
        self.state: dict[str, Tensor] = {}
        self.generator = torch.Generator().manual_seed(trainer.strategy.broadcast(torch.initial_seed()))
        self.monitor = Monitor(pl_module.task_names, self.device)
        self._active: tuple[int, ...] = ()
        self._task_indices: dict[tuple[int, ...], Tensor] = {}
        self.start(len(pl_module.task_names), pl_module.learning_rate)
        if self.capturable:
            self.state = {name: values.to(self.device) for name, values in self.state.items()}
            if hasattr(self, "learned"):
                self.learned._move_to(self.device)
        if trainer.accumulate_grad_batches > 1 and (self.needs_whole_batch or hasattr(self, "learned")):
            raise UserError(
                f"{type(self).__name__} needs the whole batch in each step, so it cannot accumulate gradients; got "
                f"`trainer.accumulate_grad_batches={trainer.accumulate_grad_batches}`. Raise `data.batch_size` instead."
            )

    def teardown(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        self.trainer = None

    def combine_losses(self, step: Step) -> Tensor:
        self._active = tuple(step.active)
        if not step.active:
            return step.losses().sum()
        if self._should_sample_gradients():
            self.sample_gradients(step)
        return self.combine(step)

    def sample_gradients(self, step: Step) -> None:
        """Record the norms and cosines of the tasks' gradients, at the cost of one backward pass per task."""
        self.monitor.add_gradients(self._get_task_indices(), Jacobian(step, self.trainer).gram)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        self.end_epoch(pl_module.compute_epoch_losses().to(self.device, non_blocking=self.device.type != "cpu"))
        pl_module.log_scores(self.monitor.flush_means())

    def state_dict(self) -> dict[str, Any]:
        state_dict = {"state": self.state, "generator": self.generator.get_state()}
        if hasattr(self, "learned"):
            state_dict |= {"learned": self.learned.values, "optimizer": self.learned.optimizer.state_dict()}
        return state_dict

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if not hasattr(self, "state"):  # `setup` ran for another stage than fit.
            return
        if self.capturable:
            self.state |= {name: values.to(self.device, copy=True) for name, values in state_dict["state"].items()}
        else:
            self.state = state_dict["state"]
        self.generator.set_state(state_dict["generator"])
        if hasattr(self, "learned"):
            self.learned.values.copy_(state_dict["learned"])
            self.learned.optimizer.load_state_dict(state_dict["optimizer"])

    def _get_task_indices(self) -> Tensor:
        """Return the indices of the current step's active tasks, on the method's device."""
        if self._active not in self._task_indices:
            self._task_indices[self._active] = torch.tensor(self._active).to(self.device, non_blocking=True)
        return self._task_indices[self._active]

    def _should_sample_gradients(self) -> bool:
        """Return True every `log_every_n_steps` steps, and before the first of those, after epochs 1, 2, 4, 8, ..."""
        trainer = self.trainer
        interval, step_count = trainer.log_every_n_steps, trainer.global_step + 1
        if not (trainer.loggers and interval):
            return False
        if step_count >= interval:
            return step_count % interval == 0
        return step_count == trainer.max_steps or (
            trainer.is_last_batch and (trainer.current_epoch + 1).bit_count() == 1
        )


def check_hyperparameter(name: str, value: float, *, positive: bool = False, maximum: float = math.inf) -> float:
    """Return `value` if it is finite, at most `maximum` and >= 0 (> 0 if `positive`). Raise UserError otherwise."""
    if math.isfinite(value) and 0 <= value <= maximum and (value > 0 or not positive):
        return value
    bounds = ("above 0" if positive else "at least 0") + (f" and at most {maximum:g}" if maximum < math.inf else "")
    raise UserError(f"`mto.{name}` must be {bounds}; got {value}.")
