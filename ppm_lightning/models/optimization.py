"""The optimizer and the learning-rate schedule."""

import inspect
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from lightning import Trainer
from torch import nn
from torch.optim import Optimizer, lr_scheduler

from ppm_lightning.components import build_factory

_STEPPED_EVERY_BATCH = (lr_scheduler.OneCycleLR, lr_scheduler.CyclicLR)
_EMBEDDING_FACTOR, _BACKBONE_FACTOR, _REFERENCE_FAN_IN = 4.0, 2.0, 64


def to_factory(base: type, value: Any, option: str) -> Callable[..., Any] | None:
    """Convert a callable, an import path or a spec to the factory of an optimizer or a scheduler."""
    return value if value is None or callable(value) else build_factory(base, value, option)


def resolve_learning_rate(
    optimizer: Callable[..., Any] | None, model_rate: float | None, default: float
) -> tuple[Any, float]:
    """Return the optimizer's factory and learning rate. `model_rate` applies if the optimizer's `lr` is its default."""
    cls = optimizer.func if isinstance(optimizer, partial) else optimizer
    if not (optimizer and inspect.isclass(cls) and (parameter := inspect.signature(cls).parameters.get("lr"))):
        return optimizer, default if model_rate is None else model_rate
    rate = getattr(optimizer, "keywords", {}).get("lr", parameter.default)
    if model_rate is not None and rate == parameter.default:
        rate = model_rate
    return partial(optimizer, lr=rate), rate


def build_parameter_groups(module: nn.Module, rate: float) -> list[dict[str, Any]]:
    """Return parameter groups with per-layer learning rates. The first group has `rate` itself.

    Adam's step per weight is about the learning rate. With a single rate, the output of a layer with a large fan-in
    would change too fast, and that of an embedding too slowly.
    """
    groups: dict[float, list[nn.Parameter]] = {1: []}
    for name, weights in module.named_parameters():
        if name.endswith(".embedding.values") and ".backbone." not in name:
            factor = _EMBEDDING_FACTOR
        elif ".backbone." in name:
            factor = _BACKBONE_FACTOR
        else:
            factor = min(1, _REFERENCE_FAN_IN / weights.shape[1]) if weights.ndim == 2 else 1
        groups.setdefault(factor, []).append(weights)
    return [{"params": weights, "lr": rate * factor} for factor, weights in groups.items()]


def build_default_optimizer(parameters: Iterable[Any], rate: float, decay: float, trainer: Trainer) -> Optimizer:
    # A fused step unscales gradients itself, so Lightning cannot clip them under mixed precision.
    can_fuse = trainer.precision != "16-mixed" and not trainer.gradient_clip_val
    return torch.optim.AdamW(parameters, rate, weight_decay=decay, fused=can_fuse, foreach=not can_fuse)


def attach_scheduler(optimizer: Optimizer, make_scheduler: Callable[..., Any] | None, validates: bool) -> Any:
    """Return the value of `configure_optimizers`."""
    if make_scheduler is None:
        return optimizer
    scheduler = make_scheduler(optimizer)
    if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau) and not validates:  # As when refitting on all cases.
        return optimizer
    schedule = {
        "scheduler": scheduler,
        "interval": "step" if isinstance(scheduler, _STEPPED_EVERY_BATCH) else "epoch",
        "monitor": getattr(scheduler, "monitor", "val/loss"),
    }
    return {"optimizer": optimizer, "lr_scheduler": schedule}
