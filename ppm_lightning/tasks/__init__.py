"""One class per task, with its target, mask, head, loss, metrics and output columns."""

from types import MappingProxyType

from ppm_lightning.tasks.base import DecodeOptions, Task, TaskConfig
from ppm_lightning.tasks.classification import ClassificationTask, NextActivity
from ppm_lightning.tasks.duration import NextTime, RemainingTime, TimeTask
from ppm_lightning.tasks.heads import Head, LinearHead, MLPHead
from ppm_lightning.tasks.outcome import Outcome
from ppm_lightning.tasks.sla_time import SlaTime

TASKS = MappingProxyType({task.name: task for task in (NextActivity, NextTime, RemainingTime, Outcome)})
"""The built-in tasks that can be selected by name. `SlaTime` comes with the option `sla`."""

DEFAULT_TASKS = [NextActivity.name, NextTime.name, RemainingTime.name]
"""The tasks for which every log has targets."""

__all__ = [
    "DEFAULT_TASKS",
    "TASKS",
    "ClassificationTask",
    "DecodeOptions",
    "Head",
    "LinearHead",
    "MLPHead",
    "NextActivity",
    "NextTime",
    "Outcome",
    "RemainingTime",
    "SlaTime",
    "Task",
    "TaskConfig",
    "TimeTask",
]
