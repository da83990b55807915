"""The model's futures of open and new cases."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
import torch

from ppm_lightning.data import Timeline
from ppm_lightning.data.timeline import expand_ranges
from ppm_lightning.distributions import Histogram
from ppm_lightning.errors import UserError
from ppm_lightning.inference.planning.arrivals import sample_templates
from ppm_lightning.inference.planning.state import WEEK_DAYS, ProcessState
from ppm_lightning.inference.rollout import roll_out
from ppm_lightning.tasks import RemainingTime
from ppm_lightning.tasks.losses import END


@dataclass(frozen=True)
class Prefixes:
    """Cases to continue: open ones, and then new ones, each of which has only its first event.

    Attributes:
        cases: For each case of `timeline`, the index in the state's timeline of the open case or of the template.
        wait_days: The days that each case has waited since its last event.
        start_days: The day from which each case continues: 0, or its arrival.
    """

    state: ProcessState
    timeline: Timeline
    cases: np.ndarray
    is_new: np.ndarray
    wait_days: np.ndarray
    start_days: np.ndarray

    @classmethod
    def sample(
        cls, state: ProcessState, open_cases: np.ndarray, arrival_days: np.ndarray, rng: np.random.Generator
    ) -> Self:
        """Take `open_cases`, in which an index may repeat, and sample a template for each of `arrival_days`."""
        cases = np.append(open_cases, sample_templates(state, len(arrival_days), rng))
        is_new = np.arange(len(cases)) >= len(open_cases)
        lengths = np.where(is_new, 1, state.timeline.lengths[cases])
        timeline = state.timeline.take_rows(expand_ranges(state.timeline.starts[cases], lengths), lengths)
        timeline.timestamp[timeline.starts[is_new]] = state.to_timestamps(arrival_days).array
        wait_days = np.where(is_new, 0, state.wait_days[cases])
        return cls(state, timeline, cases, is_new, wait_days, np.append(np.zeros(len(open_cases)), arrival_days))

    def compute_closing_probabilities(self, weeks: int) -> np.ndarray:
        """Return as cases x weeks the probability that each case ends in each coming week."""
        estimator = self.state.estimator.select_tasks([RemainingTime.name])
        distributions = estimator.predict_distributions(self.timeline, self.timeline.last_rows, self.wait_days)
        if not isinstance(days_left := distributions[RemainingTime.name], Histogram):
            raise UserError("This model was never validated, so it has no distributions. Fit it with validation cases.")
        ends = [days_left.cdf(torch.from_numpy(WEEK_DAYS * week - self.start_days)) for week in range(1, weeks + 1)]
        return np.diff(torch.stack(ends, 1).numpy(), prepend=0)

    def sample_events(self, rng: np.random.Generator, horizon_days: float = np.inf) -> pd.DataFrame:
        """Roll out each case until it ends, or for at least `horizon_days`.

        Returns:
            A row per future event, in time order within each case. `sample` is the case's index in `timeline`, and
            `case` and `is_new` are its values here. The event has an `activity` and a `day`. `is_arrival` marks a new
            case's first event, and `is_end` a case's last.
        """
        timeline, preprocessor, new_samples = self.timeline, self.state.preprocessor, np.flatnonzero(self.is_new)
        decoded = roll_out(
            self.state.estimator,
            timeline,
            timeline.last_rows,
            preprocessor.max_case_length,
            seed=int(rng.integers(2**32)),
            wait_days=self.wait_days,
            horizon_days=horizon_days,
            may_end=self.is_new,
            include_ends=True,
        )
        activities = pd.array(["", *preprocessor.encoder.activities], timeline.activity.dtype)
        later = {"sample": decoded["prefix"], "activity": activities[decoded["code"]], "day": decoded["day"]}
        first = {"sample": new_samples, "activity": timeline.activity[timeline.starts[new_samples]], "day": 0.0}
        parts = [
            pd.DataFrame(first).assign(is_arrival=True, is_end=False),
            pd.DataFrame(later).assign(is_arrival=False, is_end=decoded["code"] == END),
        ]
        events = pd.concat(parts).sort_values("sample", kind="stable")
        samples, is_end_row = events["sample"].to_numpy(), events["is_end"].to_numpy()
        events = events.assign(
            case=self.cases[samples],
            is_new=self.is_new[samples],
            day=events["day"] + self.start_days[samples],
            is_end=np.roll(is_end_row, -1),  # The rollout has an extra row after each case's last event.
        )
        return events[~is_end_row].reset_index(drop=True)
