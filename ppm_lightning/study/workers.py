"""Worker processes that persist across trials, each with its own GPUs or CPU threads.

PyTorch and Optuna are imported lazily, so that the fork server can start before the parent process imports them.
"""

import multiprocessing
import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, Protocol

from ppm_lightning.errors import UserError
from ppm_lightning.startup import exit_with_parent, suspend_gc

_MAX_CACHED_LOGS = 3


class LogCache:
    """A worker's least-recently-used cache of preprocessed logs."""

    def __init__(self) -> None:
        self._entries: dict[str, Any] = {}

    def get[T](self, key: str, build: Callable[[], T]) -> T:
        self._entries[key] = self._entries.pop(key) if key in self._entries else build()
        if len(self._entries) > _MAX_CACHED_LOGS:
            del self._entries[next(iter(self._entries))]
        return self._entries[key]


class WorkerJob(Protocol):
    def run(self, logs: LogCache, pipe: Connection) -> dict[str, Any]:
        """Return the trial's report, whose `value` is the Optuna objective."""


def get_process_context() -> Any:
    """Windows cannot fork, and on macOS forking is unsafe once system libraries have started threads."""
    return multiprocessing.get_context("spawn" if sys.platform in ("darwin", "win32") else "forkserver")


def start_fork_server(module: str) -> None:
    """Start a fork server that preloads `module`, so that workers skip their imports. No-op under spawn."""
    context = get_process_context()
    if context.get_start_method() == "forkserver":
        from multiprocessing import forkserver

        context.set_forkserver_preload(["ppm_lightning.study.fork_server", module])
        forkserver.ensure_running()


def get_thread_count(process_count: int) -> int:
    """Return the threads per process: the outermost level of OMP_NUM_THREADS, or else an equal part of the cores."""
    requested = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if requested.isdecimal() and int(requested) > 0:
        return int(requested)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, cores // process_count)


class Worker:
    """Runs one trial at a time, in one process per device. Rank 0 reports the result."""

    def __init__(self, index: int, worker_count: int, devices: int, gpus: list[str]) -> None:
        self._threads = get_thread_count(worker_count * devices)
        self._devices = devices
        assigned_gpus = [gpus[(index * devices + rank) % len(gpus)] for rank in range(devices)] if gpus else []
        self._environment = {"CUDA_VISIBLE_DEVICES": ",".join(assigned_gpus)} if assigned_gpus else {}
        self._processes: list[Any] = []
        self._pipes: list[Connection] = []

    @property
    def wait_handles(self) -> list[Any]:
        """The handles that become ready when the worker sends a message or dies."""
        return [self._pipes[0], *(process.sentinel for process in self._processes)]

    def submit(self, job: WorkerJob) -> None:
        if not self._processes or not all(process.is_alive() for process in self._processes):
            self.stop()
            self._start()
        self.send(job)

    def send(self, message: Any) -> None:
        for pipe in self._pipes:
            try:
                pipe.send(message)
            except OSError:
                return  # `receive` reports the death.

    def receive(self) -> Any:
        """Return the next message, or None if a process has died. Call it once a wait handle is ready."""
        try:
            return self._pipes[0].recv() if self._pipes[0].poll() else None
        except (EOFError, OSError):
            return None

    def stop(self) -> None:
        for process in self._processes:
            process.kill()
            process.join()
        self._processes, self._pipes = [], []

    def _start(self) -> None:
        context = get_process_context()
        shared = {**os.environ, **self._environment}
        if self._devices > 1:
            with socket.create_server(("127.0.0.1", 0)) as probe:
                shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "NODE_RANK": "0"}
        for rank in range(self._devices):
            # With LOCAL_RANK set, Lightning launches no processes of its own.
            environment = shared | ({"LOCAL_RANK": str(rank)} if self._devices > 1 else {})
            parent_end, child_end = context.Pipe()
            process = context.Process(target=_run_worker, args=(child_end, environment, self._threads), daemon=True)
            process.start()
            child_end.close()
            self._processes.append(process)
            self._pipes.append(parent_end)


def _run_worker(pipe: Connection, environment: dict[str, str], threads: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent process handles Ctrl-C.
    threading.Thread(target=exit_with_parent, daemon=True).start()
    # Without this filter, Lightning would treat a SLURM job's tasks as the ranks of one training.
    os.environ.clear()
    os.environ.update({name: value for name, value in environment.items() if not name.startswith("SLURM_")})
    with suspend_gc():
        import torch

    torch.set_num_threads(threads)
    logs = LogCache()
    with suppress(EOFError, BrokenPipeError):
        while True:
            state, report = _run_job(pipe.recv(), logs, pipe)
            if os.environ.get("LOCAL_RANK", "0") == "0":
                pipe.send((state, report))
            elif "traceback" in report:
                raise SystemExit(report["traceback"])  # Otherwise the other ranks would deadlock.


def _run_job(job: WorkerJob, logs: LogCache, pipe: Connection) -> tuple[str, dict[str, Any]]:
    """Return the name of the trial's final state, and its report. A prunable job also sends "EPOCH" messages."""
    from optuna import TrialPruned

    try:
        return "COMPLETE", job.run(logs, pipe)
    except TrialPruned:
        return "PRUNED", {"reason": "It fell behind the earlier trials."}
    except UserError as error:
        return "FAIL", {"reason": str(error)}
    except Exception as error:  # An error in one trial must not stop the study.
        return "FAIL", {"reason": f"{type(error).__name__}: {error}", "traceback": traceback.format_exc()}
