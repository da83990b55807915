"""Splits, the preprocessor, batches, and a data module for each public log."""

from typing import TYPE_CHECKING

from ppm_lightning.data.batch import Batch
from ppm_lightning.data.dataset import CaseDataset
from ppm_lightning.data.preprocessor import Preprocessor
from ppm_lightning.data.timeline import Timeline
from ppm_lightning.lazy_import import make_lazy_getattr
from ppm_lightning.logs.catalog import NAMED_LOGS

if TYPE_CHECKING:
    from ppm_lightning.data.datamodule import EventLogDataModule

__all__ = ["Batch", "CaseDataset", "EventLogDataModule", "Preprocessor", "Timeline"]
__all__ += list(NAMED_LOGS)
# Importing `public` also registers the named logs as subclasses of EventLogDataModule.
__getattr__ = make_lazy_getattr(__name__, dict.fromkeys(["EventLogDataModule", *NAMED_LOGS], "public"))
