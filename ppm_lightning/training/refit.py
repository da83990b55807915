"""The refit: a second training on all cases, which gives the model that predicts."""

import gc
import io
import math
import multiprocessing
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from multiprocessing.connection import Connection
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer

from ppm_lightning.console import print_message
from ppm_lightning.data.splits import Partition, make_split
from ppm_lightning.errors import UserError
from ppm_lightning.models import MultiTaskModule
from ppm_lightning.startup import exit_with_parent
from ppm_lightning.tasks import SlaTime
from ppm_lightning.training.job import Job
from ppm_lightning.training.train import TrainingResult, train
from ppm_lightning.training.trainer import is_single_cpu_process

# A refit has no validation cases to stop on. This length gave the best backtest scores with the default options.
_BUDGET_EPOCHS, _BUDGET_MIN_STEPS = 12, 60
_SLA_BUDGET_EPOCHS = 24  # Breaches are rare, and their probabilities are overestimated after fewer epochs.
_MAX_PARALLEL_EVENTS = 2_000_000  # Two concurrent trainings need twice the memory.


@contextmanager
def start_refit(job: Job) -> Iterator[Callable[[TrainingResult], MultiTaskModule]]:
    """Context manager around `train(job)`. Yields a function from its result to the module refitted on all cases."""
    with _fork_refit(job) if _can_refit_in_parallel(job) else nullcontext(lambda: None) as receive_checkpoint:

        def finish_refit(result: TrainingResult) -> MultiTaskModule:
            module = job.load_module(receive_checkpoint() or _train_on_all_cases(job, result))
            for task, calibrated_task in zip(module.tasks, job.module.tasks, strict=True):
                task.adopt_calibration(calibrated_task)  # Calibration needs validation cases.
            return module

        yield finish_refit


def _train_on_all_cases(job: Job, result: TrainingResult | None = None) -> dict[str, Any]:
    if result:  # Free the first training's encoded cases, which its trainer holds in reference cycles.
        job.module.trainer = None
        job.data.free_memory()
        gc.collect()
    data = job.data.with_split(make_split(Partition.from_events(job.data.log.events)))
    assert job.module.preprocessor
    data.preprocessor.labels = job.module.preprocessor.labels  # Keep the outcome's class indices.
    refit_job = job.clone(data)
    if job.config.refit_length == "budget":
        min_epochs = _SLA_BUDGET_EPOCHS if SlaTime.name in job.module.task_names else _BUDGET_EPOCHS
        epochs = refit_job.convert_steps_to_epochs(_BUDGET_MIN_STEPS, min_epochs)
        epochs = epochs if (max_epochs := refit_job.get_max_epochs()) == -1 else min(epochs, max_epochs)
    else:
        assert result
        epochs = result.best_epoch + 1 or max(len(job.module.history.get("train/loss", [])), 1)
        if job.module.make_scheduler:  # A schedule is designed for the first training's step count.
            refit_job.trainer["max_steps"] = result.step_count
    refit_job.trainer |= {"max_epochs": epochs, "min_epochs": None, "callbacks": None}
    return train(refit_job, write_outputs=False, callbacks=[_StopAtScheduleEnd()]).checkpoint


class _StopAtScheduleEnd(Callback):
    """An epoch over all cases has more steps, and `OneCycleLR` raises an error beyond its `total_steps`."""

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        for config in trainer.lr_scheduler_configs:
            trainer.should_stop |= trainer.global_step >= getattr(config.scheduler, "total_steps", math.inf)


def _can_refit_in_parallel(job: Job) -> bool:
    """A spawned process would spend longer on imports than on training, and only Linux forks safely."""
    config = job.config
    return (
        config.refit
        and config.refit_in_parallel
        and config.refit_length == "budget"
        and sys.platform == "linux"
        and min(torch.get_num_threads(), len(os.sched_getaffinity(0))) > 1
        and not multiprocessing.current_process().daemon
        and not torch.cuda.is_initialized()
        and is_single_cpu_process(job.trainer)
        and len(job.data.log.events) <= _MAX_PARALLEL_EVENTS
    )


@contextmanager
def _fork_refit(job: Job) -> Iterator[Callable[[], dict[str, Any] | None]]:
    """Start the refit in a child process with one thread. Yields a function that waits for its checkpoint.

    That function raises the child's error. It returns None if the child was killed, as by the out-of-memory killer.
    """
    job.module.prepare(job.data)  # Read and validate the log once, for both processes.
    context, thread_count = multiprocessing.get_context("fork"), torch.get_num_threads()
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_run_refit_process, args=(job, sender), daemon=True)

    def receive_checkpoint() -> dict[str, Any] | None:
        torch.set_num_threads(thread_count)
        try:
            message = receiver.recv()
        except (EOFError, OSError):
            process.join()
            print_message(f"The refit process ended with exit code {process.exitcode}. Refitting in this process.")
            return None
        if isinstance(message, Exception):
            raise message
        return torch.load(io.BytesIO(message), weights_only=True)

    with receiver:
        with sender:
            process.start()
        torch.set_num_threads(thread_count - 1)
        try:
            yield receive_checkpoint
        finally:
            torch.set_num_threads(thread_count)
            process.kill()
            process.join()


def _run_refit_process(job: Job, sender: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
    threading.Thread(target=exit_with_parent, daemon=True).start()
    torch.set_num_threads(1)  # OpenMP's thread pool does not survive a fork.
    try:
        buffer = io.BytesIO()  # Sent as tensors, each weight would take a shared-memory file descriptor.
        torch.save(_train_on_all_cases(job), buffer)
        sender.send(buffer.getvalue())
    except (UserError, MemoryError) as error:
        sender.send(error)
    except Exception:  # Not every exception can be pickled, and none keeps its traceback.
        sender.send(RuntimeError(f"The refit process failed:\n{traceback.format_exc()}"))
