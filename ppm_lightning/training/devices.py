"""Selection of the compute device."""

from typing import Any

import torch

from ppm_lightning.errors import UserError


def choose_accelerator(accelerator: Any) -> Any:
    """Resolve "auto" to CUDA or the CPU. Apple's GPUs lack float64, which the MTO methods use."""
    if accelerator == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    if accelerator == "mps" or (accelerator in ("gpu", "cuda") and not torch.cuda.is_available()):
        raise UserError(
            f"`trainer.accelerator={accelerator}` needs a CUDA GPU that PyTorch {torch.__version__} can use, and there "
            "is none. Check the driver, or set `trainer.accelerator=cpu`."
        )
    return accelerator


def choose_device(accelerator: Any = "auto", devices: Any = 1) -> torch.device:
    """Return the first device that a trainer with these arguments would use."""
    if choose_accelerator(accelerator) == "cpu":
        return torch.device("cpu")
    return initialize_device(torch.device("cuda", devices[0] if isinstance(devices, list) else 0))


def initialize_device(device: torch.device) -> torch.device:
    """Check that a CUDA `device` can run a kernel, and disable TF32."""
    if device.type == "cuda":
        try:
            torch.ones(1, device=device).add_(1).item()
        except RuntimeError as error:
            raise UserError(
                f"PyTorch {torch.__version__} cannot use this GPU ({str(error).splitlines()[0]}). "
                "Install a build that supports the card and its driver, or set `trainer.accelerator=cpu`."
            ) from error
        torch.backends.cudnn.allow_tf32 = False  # Under TF32, cuDNN's LSTM keeps 10 of float32's 23 mantissa bits.
    return device
