"""Multi-task predictive process monitoring on PyTorch Lightning."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ppm_lightning.api import Model, backtest, fit, load

__all__ = ["Model", "backtest", "fit", "load"]


def __getattr__(name: str) -> Any:
    """These need torch, which reading a log should not wait for."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("ppm_lightning.api"), name)
