"""Reading a checkpoint without running any code from it. `docs/architecture.md` describes the format."""

import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import torch

from ppm_lightning.errors import UserError
from ppm_lightning.models.migrations import MIGRATIONS

FORMAT_KEY, FORMAT = "ppm_lightning_format", 3
CORRUPTION_ERRORS = (KeyError, TypeError, AttributeError, IndexError, RuntimeError)
"""What building a model from a checkpoint with missing or wrong parts raises."""


def read_checkpoint(path: str | Path | IO) -> dict[str, Any]:
    """Return the checkpoint in the current format."""
    try:
        with zipfile.ZipFile(path) as archive:  # torch does not check these checksums.
            if damaged := archive.testzip():
                raise zipfile.BadZipFile(damaged)
        if not isinstance(path, str | Path):
            path.seek(0)
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # What a damaged archive or pickle raises depends on the damage.
        raise UserError(
            f"{path} is damaged, or is not a ppm_lightning checkpoint. Use another, or fit again."
        ) from error
    return migrate_checkpoint(checkpoint, str(path))


def migrate_checkpoint(checkpoint: Any, name: str) -> dict[str, Any]:
    """Migrate a loaded checkpoint to the current format, in place."""
    if not isinstance(checkpoint, dict) or not isinstance(checkpoint.get(FORMAT_KEY), int):
        raise UserError(f"{name} is not a ppm_lightning checkpoint. Use one that `ppm fit` wrote.")
    if checkpoint[FORMAT_KEY] > FORMAT:
        raise UserError(f"{name} has the newer format {checkpoint[FORMAT_KEY]}. Upgrade ppm_lightning to open it.")
    with report_corruption(name):
        for version in range(checkpoint[FORMAT_KEY], FORMAT):
            MIGRATIONS[version](checkpoint)
    checkpoint[FORMAT_KEY] = FORMAT
    return checkpoint


@contextmanager
def report_corruption(name: str = "The checkpoint") -> Iterator[None]:
    try:
        yield
    except CORRUPTION_ERRORS as error:
        raise UserError(f"{name} is damaged: it does not hold the model that it describes.") from error
