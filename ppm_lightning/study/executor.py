"""Device selection, and the loop that sends trials to workers and stores their results."""

import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import wait
from typing import Any, Self

import torch
from optuna.exceptions import UpdateFinishedTrialError
from optuna.trial import TrialState
from tqdm import tqdm

from ppm_lightning.console import format_message
from ppm_lightning.study.queue import TrialLease, TrialQueue
from ppm_lightning.study.workers import Worker, WorkerJob
from ppm_lightning.training.options import Options
from ppm_lightning.training.trainer import NO_OUTPUT_OPTIONS, make_trainer

_WORKER_DIED: tuple[str, dict[str, Any]] = "FAIL", {"reason": "Its worker died: it was killed, or ran out of memory."}


@dataclass
class DeviceConfig:
    """The devices that the `trainer` options request.

    Attributes:
        devices: The number of devices per trial.
        gpus: The GPUs to distribute among the workers, as CUDA_VISIBLE_DEVICES entries. Empty on the CPU.
    """

    devices: int
    gpus: list[str]

    @classmethod
    def from_trainer_options(cls, trainer_options: dict[str, Any]) -> Self:
        trainer = make_trainer(trainer_options | NO_OUTPUT_OPTIONS, [])
        if trainer.strategy.root_device.type != "cuda":
            return cls(trainer.num_devices, [])
        visible = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(torch.cuda.device_count())))
        gpus, requested = visible.split(","), trainer_options["devices"]
        has_gpu_indices = isinstance(requested, list) or "," in str(requested)
        return cls(trainer.num_devices, [gpus[index] for index in trainer.device_ids] if has_gpu_indices else gpus)

    @property
    def trial_options(self) -> Options:
        """A worker sees only its own GPUs, indexed from 0, so a trial requests devices by count."""
        return {"trainer.devices": self.devices}


def run_trials(
    queue: TrialQueue, build_job: Callable[[TrialLease], WorkerJob], worker_count: int, device_config: DeviceConfig
) -> None:
    """Run the remaining trials of `queue` on `worker_count` workers."""
    pool = [Worker(index, worker_count, device_config.devices, device_config.gpus) for index in range(worker_count)]
    busy: dict[Worker, TrialLease] = {}
    refresh_seconds = 0.5 if sys.stderr.isatty() else 60
    progress = tqdm(
        total=queue.total, initial=queue.finished_count, unit="trial", mininterval=refresh_seconds, smoothing=0.02
    )
    try:
        while busy or not queue.is_exhausted:
            for worker in pool:
                if worker not in busy and (lease := queue.acquire()):
                    busy[worker] = lease
                    worker.submit(build_job(lease))
            if not busy:
                time.sleep(0.2)  # The remaining trials are locked by other processes.
                continue
            ready = wait([handle for worker in busy for handle in worker.wait_handles], timeout=1)
            for worker in [worker for worker in busy if any(handle in ready for handle in worker.wait_handles)]:
                _handle_worker_message(worker, busy, queue)
            queue.storage.locks.renew()
            progress.update(queue.finished_count - progress.n)
    finally:
        progress.close()
        for worker in pool:
            worker.stop()
        for lease in busy.values():
            queue.finish(lease, TrialState.FAIL, None)


def _handle_worker_message(worker: Worker, busy: dict[Worker, TrialLease], queue: TrialQueue) -> None:
    message = worker.receive()
    state, report = message or _WORKER_DIED
    if state == "EPOCH":
        worker.send(_should_prune(busy[worker], report))
        return
    lease = busy.pop(worker)
    is_recorded = queue.finish(lease, TrialState[state], report)
    if state == "FAIL":
        reason = format_message(report["reason"])
        tqdm.write(f"Trial {lease.trial.number} of {lease.config.study} failed. {reason}", sys.stderr)
    if message is None or "traceback" in report:
        worker.stop()  # The error may have corrupted a device or another rank.
    if message is None and is_recorded:
        queue.retry(lease)


def _should_prune(lease: TrialLease, epoch: dict[str, Any]) -> bool:
    try:
        lease.trial.report(epoch["loss"], epoch["epoch"])
    except UpdateFinishedTrialError:  # Another process found the trial unlocked and marked it FAIL.
        return True
    return lease.trial.should_prune()
