"""A run's checkpointing, early stopping and progress bar."""

import io
import math
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, ProgressBar, WeightAveraging
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch import Tensor
from tqdm import tqdm

from ppm_lightning.atomic_io import open_atomically
from ppm_lightning.console import print_message
from ppm_lightning.data import EventLogDataModule
from ppm_lightning.errors import UserError
from ppm_lightning.models.checkpoint import read_checkpoint
from ppm_lightning.training.run_directory import BEST, LAST, remove_stale_outputs
from ppm_lightning.training.summary import describe_training

_MIN_WRITE_INTERVAL_SECONDS = 2


class AtomicCheckpointIO(TorchCheckpointIO):
    """Writes each checkpoint atomically, with `extra_entries` added to it.

    `storage_options` may be a function, which receives the checkpoint instead, or {"stale_directory": path}.
    """

    def __init__(self, extra_entries: dict[str, Any]) -> None:
        self.extra_entries = extra_entries

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if callable(storage_options):
            storage_options(checkpoint)
            return
        buffer = io.BytesIO()  # Writing to a file, torch would report a full disk as an internal error.
        torch.save(checkpoint | self.extra_entries, buffer)
        with open_atomically(Path(path)) as temporary_path:
            temporary_path.write_bytes(buffer.getbuffer())
            if directory := (storage_options or {}).get("stale_directory"):  # Only after the write has succeeded.
                remove_stale_outputs(directory)

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        return read_checkpoint(path)


class ThrottledCheckpoint(ModelCheckpoint):
    """Keeps the best model in memory, and writes `best.ckpt` and `last.ckpt` at most every two seconds and at the end.

    `ModelCheckpoint` builds and writes both files in every epoch, and loses the best loss when a run is moved.

    Args:
        monitor: The validation loss to minimize.
        run_directory: None writes no files.
        take_snapshot: Returns the value to keep as `best_model`.
    """

    def __init__(self, monitor: str, run_directory: Path | None, take_snapshot: Callable[[], dict[str, Any]]) -> None:
        super().__init__(run_directory and run_directory / BEST.parent, monitor=monitor, save_last=True)
        self.run_directory, self.take_snapshot = run_directory, take_snapshot
        self.best_loss, self.best_epoch = math.inf, -1
        self.best_model: dict[str, Any] | None = None
        self._is_validated, self._last_write_time = False, -math.inf
        self._pending: dict[Path, dict[str, Any]] = {}
        if run_directory:
            self.best_model_path, self.last_model_path = str(run_directory / BEST), str(run_directory / LAST)

    @property
    def state_key(self) -> str:
        return "BestAndLast"  # The key in stored checkpoints.

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Skip the parent's resolution of the directory."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        has_best = bool(self.run_directory and (self.run_directory / BEST).exists())
        if not trainer.strategy.broadcast(has_best):  # The run may resume from a copy outside its directory.
            self.best_loss, self.best_epoch = math.inf, -1

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        """Save nothing: resuming is exact only from the end of an epoch."""

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._is_validated = not trainer.sanity_checking

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # `max_steps` or `max_time` may end an epoch before its validation.
        if self._is_validated and (loss := trainer.callback_metrics[str(self.monitor)]) < self.best_loss:
            self.best_loss, self.best_epoch, self.best_model_score = float(loss), trainer.current_epoch, loss
            self.best_model = self._take_averaged_snapshot(trainer, pl_module)
        self._is_validated = False
        self._queue_checkpoint(trainer, is_best=self.best_epoch in (-1, trainer.current_epoch))

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.best_epoch < 0 and self._last_write_time < 0:  # A finished run was resumed in a new directory.
            self._queue_checkpoint(trainer, is_best=True)
        self._write_pending(trainer)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._write_pending(trainer)

    def state_dict(self) -> dict[str, Any]:
        return {"best_loss": self.best_loss, "best_epoch": self.best_epoch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.best_loss, self.best_epoch = state_dict["best_loss"], state_dict["best_epoch"]

    def _take_averaged_snapshot(self, trainer: Any, module: LightningModule) -> dict[str, Any]:
        snapshot = self.take_snapshot()
        for callback in trainer.callbacks:
            if isinstance(callback, WeightAveraging):  # Lightning's puts the average in checkpoints, not in the module.
                callback.on_save_checkpoint(trainer, module, snapshot)
        if snapshot.pop("current_model_state", None):
            snapshot["state_dict"] = _clone_tensors(snapshot["state_dict"])
        return snapshot

    def _queue_checkpoint(self, trainer: Trainer, is_best: bool) -> None:
        if self.run_directory is None:
            return

        def store_pending(checkpoint: dict[str, Any]) -> None:
            clones = {key: _clone_tensors(checkpoint[key]) for key in ("state_dict", "optimizer_states", "callbacks")}
            self._pending |= dict.fromkeys([BEST, LAST] if is_best else [LAST], checkpoint | clones)

        trainer.save_checkpoint(self.run_directory / LAST, weights_only=False, storage_options=store_pending)
        if time.monotonic() - self._last_write_time > _MIN_WRITE_INTERVAL_SECONDS:
            self._write_pending(trainer)

    def _write_pending(self, trainer: Trainer) -> None:
        # best.ckpt is first: a run killed between the writes repeats its epochs, and writes the same best.ckpt again.
        pending, self._pending = self._pending, {}
        for name in sorted(pending):
            assert self.run_directory
            options = {"stale_directory": self.run_directory} if name == BEST else None
            trainer.strategy.checkpoint_io.save_checkpoint(pending[name], self.run_directory / name, options)
        for logger in trainer.loggers if pending else ():
            logger.after_save_checkpoint(self)
        self._last_write_time = time.monotonic()


class RelativeEarlyStopping(EarlyStopping):
    """Early stopping with a relative threshold. A stopped run stays stopped when resumed; divergence is an error."""

    def __init__(self, monitor: str, patience: int, min_improvement: float = 0.0) -> None:
        super().__init__(monitor, patience=patience, check_on_train_epoch_end=False)
        self.min_improvement = min_improvement

    @property
    def state_key(self) -> str:
        return "Patience"  # The key in stored checkpoints.

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trainer.should_stop |= self.wait_count >= self.patience

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.sanity_checking or trainer.state.fn != "fit":
            return
        if not (loss := trainer.callback_metrics[self.monitor]).isfinite():
            raise UserError(f"Training diverged in epoch {trainer.current_epoch + 1}. Lower `model.learning_rate`.")
        self.min_delta = -self.min_improvement * abs(float(loss))
        super().on_validation_end(trainer, pl_module)
        self.best_score = self.best_score.to(loss).minimum(loss)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict | {"patience": self.patience})  # The resumed run may have another.


class RunProgressBar(ProgressBar):
    """One bar for the whole run, since an epoch can be too short for a bar of its own."""

    def __init__(self, data: EventLogDataModule, checkpointer: ThrottledCheckpoint) -> None:
        super().__init__()
        self.data, self.checkpointer = data, checkpointer
        self._bar: tqdm | None = None

    def disable(self) -> None:
        """Lightning calls this on ranks above 0, which `on_train_start` skips itself."""

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        if not trainer.is_global_zero:
            return
        describe_training(pl_module, self.data)
        self._bar = tqdm(
            total=trainer.max_epochs if trainer.max_epochs != -1 else None,
            initial=trainer.current_epoch,
            mininterval=0.2 if sys.stderr.isatty() else 30,
            miniters=0,
            leave=False,
            delay=0 if sys.stderr.isatty() else 30,
            bar_format="Epoch {n:.1f} of at most {total_fmt} |{bar:20}| {elapsed}{postfix}",
        )

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self._bar is not None:
            self._bar.update(trainer.current_epoch + batch_idx / trainer.num_training_batches - self._bar.n)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._bar is not None and (best_epoch := self.checkpointer.best_epoch) >= 0:
            postfix = f"best validation loss {self.checkpointer.best_loss:.4f} (epoch {best_epoch + 1})"
            self._bar.set_postfix_str(postfix, refresh=False)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._bar is not None:
            self._bar.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.on_train_end(trainer, pl_module)
        is_interrupt, path = (
            isinstance(exception, KeyboardInterrupt | SIGTERMException),
            self.checkpointer.last_model_path,
        )
        if is_interrupt and trainer.is_global_zero and Path(path).is_file():
            print_message(f"Stopped. To resume: ppm fit `ckpt_path={path}`")


def _clone_tensors(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _clone_tensors(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_clone_tensors, value))
    return value.clone() if isinstance(value, Tensor) else value
