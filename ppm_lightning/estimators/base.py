"""The `Estimator` interface, and the `Decoder` that steps an estimator through a case's future."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from ppm_lightning.components import Component
from ppm_lightning.data.dataset import CaseDataset
from ppm_lightning.data.timeline import UNKNOWN, Timeline
from ppm_lightning.distributions import Distribution
from ppm_lightning.tasks import Task

Distributions = dict[str, Distribution]
"""A distribution for each task's name."""


class Estimator(ABC):
    """Predicts a distribution for each of its `tasks` from a prefix of a case."""

    tasks: list[Task]

    @abstractmethod
    def predict_distributions(
        self, timeline: Timeline, rows: np.ndarray, wait_days: np.ndarray | None = None
    ) -> Distributions:
        """Predict from the prefixes that end at `rows`.

        Args:
            timeline: The cases. A prediction must not depend on later events of its case.
            rows: The last event of each prefix.
            wait_days: The days that each case has since waited without an event. A `Histogram` is then that of the
                residual duration. None predicts at the time of the event.
        """

    def start_decoding(self, timeline: Timeline, rows: np.ndarray) -> "Decoder":
        """Return a decoder for the prefixes that end at `rows`. The default re-encodes the prefix at each step."""
        return _TimelineDecoder(self, timeline.take(timeline.find_cases(rows)).truncate(timeline.position[rows]))

    def get_task(self, name: str) -> Task | None:
        return next((task for task in self.tasks if task.name == name), None)

    def select_tasks(self, names: Collection[str]) -> Self:
        """Return an estimator that need only predict the tasks with these `names`, which can be faster."""
        return self


class Baseline(Component, Estimator):
    """An estimator that is fitted in one call, without a trainer."""

    @abstractmethod
    def fit(self, tasks: Sequence[Task], train: CaseDataset, validation: CaseDataset | None = None) -> Self:
        """Set `tasks`, which are already fitted to `train`, and fit the estimator."""


class Decoder(ABC):
    """The state of some prefixes to which events are appended one at a time."""

    @abstractmethod
    def predict_distributions(self, wait_days: np.ndarray) -> Distributions:
        """Predict `wait_days` after each prefix's last event."""

    @abstractmethod
    def append(self, kept: np.ndarray, codes: np.ndarray, gaps: np.ndarray) -> "Decoder":
        """Return the prefixes at the indexes `kept`, each with an activity in `codes` that comes `gaps` days later."""


@dataclass
class _TimelineDecoder(Decoder):
    estimator: Estimator
    timeline: Timeline

    def predict_distributions(self, wait_days: np.ndarray) -> Distributions:
        return self.estimator.predict_distributions(self.timeline, self.timeline.last_rows, wait_days)

    def append(self, kept: np.ndarray, codes: np.ndarray, gaps: np.ndarray) -> Decoder:
        activities = np.array([UNKNOWN, *self.estimator.tasks[0].config.activities], object)[codes]
        return _TimelineDecoder(self.estimator, self.timeline.take(kept).append(activities, codes, gaps))
