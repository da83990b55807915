"""Construction of Lightning's `Trainer`: defaults, cluster environments and unsupported settings."""

import logging
import os
import threading
import warnings
from typing import Any

import torch
from lightning import Callback, Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.callbacks import Checkpoint, ProgressBar
from lightning.pytorch.plugins import CheckpointIO, ClusterEnvironment, Precision
from lightning.pytorch.plugins.environments import LightningEnvironment, SLURMEnvironment, TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from lightning.pytorch.utilities import rank_zero_only

from ppm_lightning.components import build_all
from ppm_lightning.errors import UserError
from ppm_lightning.training import devices
from ppm_lightning.training.options import as_list

TRAINER_DEFAULTS = {
    "devices": 1,
    "num_sanity_val_steps": 0,
    "log_every_n_steps": 100,
    "enable_model_summary": False,
    "use_distributed_sampler": False,
}
NO_OUTPUT_OPTIONS = {"logger": False, "default_root_dir": os.devnull}
"""For a trainer without a run directory. Under SLURM, Lightning loads any `hpc_ckpt_N.ckpt` in its root directory."""

_IGNORED_WARNINGS = (
    "LightningCLI's args parameter is intended",
    "The number of training batches",
    r".*when logging on epoch level in distributed setting",
    r".*`isinstance\(treespec, LeafSpec\)` is deprecated",
    "Be aware that when using `ckpt_path`, callbacks used",
    "The following callbacks returned in `LightningModule.configure_callbacks`",
    "You're using the WeightAveraging callback with a model that overrides",
    "The `srun` command is available",
    "GPU available but not used",  # The user has selected the CPU, or the GPU is Apple's.
)


def make_trainer(
    options: dict[str, Any],
    callbacks: list[Callback],
    checkpoint_io: CheckpointIO | None = None,
    prefers_bfloat16: bool = False,
) -> Trainer:
    """Build a trainer from the user's `options`. It has a progress bar or checkpoints only through `callbacks`."""
    suppress_warnings()
    options = {name: build_all(value, f"trainer.{name}") for name, value in (TRAINER_DEFAULTS | options).items()}
    options = _apply_torchrun_world_size(options)
    callbacks = [*as_list(options.get("callbacks")), *callbacks]
    plugins = [*as_list(options.get("plugins")), *as_list(checkpoint_io)]
    if not has_instance(plugins, ClusterEnvironment):
        plugins += as_list(_choose_slurm_environment(options["devices"], options.get("num_nodes", 1)))
    options |= {
        "callbacks": callbacks,
        "plugins": plugins,
        "accelerator": devices.choose_accelerator(options.get("accelerator", "auto")),
        "enable_progress_bar": has_instance(callbacks, ProgressBar),
        "enable_checkpointing": has_instance(callbacks, Checkpoint),
    }
    if (
        prefers_bfloat16
        and options["accelerator"] == "cpu"
        and not has_instance(plugins, Precision)
        and any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16"))
    ):
        options["precision"] = options.get("precision") or "bf16-mixed"
        # PyTorch would cache a kernel per batch shape in front of oneDNN's cache, which costs time and memory.
        os.environ.setdefault("LRU_CACHE_CAPACITY", "1")
    try:
        trainer = Trainer(**options)
    except (MisconfigurationException, ValueError, TypeError) as error:
        raise UserError(f"The `trainer` options do not work together: {error}") from error
    _check_supported_settings(trainer)
    devices.initialize_device(trainer.strategy.root_device)
    return trainer


def has_instance(objects: list, cls: type) -> bool:
    return any(isinstance(item, cls) for item in objects)


def is_global_zero() -> bool:
    """Return whether this process has rank 0. Before a trainer exists, the launcher's variables decide."""
    return rank_zero_only(lambda: True, default=False)()


def is_single_cpu_process(options: dict[str, Any]) -> bool:
    return (
        _apply_torchrun_world_size(options).get("devices", 1) == options.get("num_nodes", 1) == 1
        and options.get("strategy", "auto") == "auto"
        and devices.choose_accelerator(options.get("accelerator", "auto")) == "cpu"
    )


def suppress_warnings() -> None:
    """Suppress the messages of Lightning and TensorBoard that a user of this package cannot act on."""
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    for message in _IGNORED_WARNINGS:
        warnings.filterwarnings("ignore", message)
    if threading.excepthook is threading.__excepthook__:
        threading.excepthook = _report_thread_error


def _report_thread_error(arguments: threading.ExceptHookArgs) -> None:
    """Skip the errors of TensorBoard's writer thread, which it raises again in the main thread."""
    if not type(arguments.thread).__module__.startswith("tensorboard."):
        threading.__excepthook__(arguments)


def _apply_torchrun_world_size(options: dict[str, Any]) -> dict[str, Any]:
    if not TorchElasticEnvironment.detect() or options.get("devices") != 1:
        return options
    local_size, world_size = (int(os.environ.get(name, 1)) for name in ("LOCAL_WORLD_SIZE", "WORLD_SIZE"))
    return options | {"devices": local_size, "num_nodes": world_size // local_size}


def _choose_slurm_environment(device_option: Any, node_count: int) -> ClusterEnvironment | None:
    """Under SLURM, decide whether its tasks are the run's processes or Lightning must launch them."""
    if TorchElasticEnvironment.detect() or not SLURMEnvironment.detect():
        return None
    task_count = int(os.environ["SLURM_NTASKS"])
    device_count = len(device_option) if isinstance(device_option, list) else device_option
    if task_count == 1 or (device_count == node_count == 1 and os.environ.get("SLURM_PROCID", "0") == "0"):
        return LightningEnvironment()
    is_explicit = isinstance(device_count, int) and device_count > 0
    if "SLURM_NTASKS_PER_NODE" not in os.environ or (is_explicit and device_count * node_count != task_count):
        raise UserError(
            f"SLURM gives this job {task_count} tasks, which do not match `trainer.devices={device_option}` on "
            f"{node_count} node(s). Request --ntasks=1 with --cpus-per-task, or --ntasks-per-node equal to the "
            "number of devices."
        )
    # Requeueing would save and load checkpoints outside the run directory. A run resumes from `last.ckpt`.
    return SLURMEnvironment(auto_requeue=False)


def _check_supported_settings(trainer: Trainer) -> None:
    if trainer.precision in ("16-true", "bf16-true"):
        raise UserError(
            f"Adam's updates underflow in weights of `trainer.precision={trainer.precision}`. "
            f"Use {trainer.precision.replace('true', 'mixed')}."
        )
    # Spawned processes would train copies, and leave this process's module and callbacks unchanged.
    is_spawned = "MultiProcessing" in type(trainer.strategy.launcher).__name__
    if type(trainer.strategy) not in (SingleDeviceStrategy, DDPStrategy) or is_spawned:
        raise UserError("Several devices need `trainer.strategy=ddp`; other strategies are not supported.")
