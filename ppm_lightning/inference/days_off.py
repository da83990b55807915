"""Moving an estimator's probability away from public holidays."""

from dataclasses import replace

import numpy as np
import pandas as pd
import torch

from ppm_lightning.calendars import find_holidays
from ppm_lightning.data import Timeline
from ppm_lightning.distributions import Histogram
from ppm_lightning.estimators.base import Distributions, Estimator

_WEEK_COUNT = 104


class DaysOffEstimator(Estimator):
    """Gives each holiday of `country` the rate of the quietest weekday, in predictions after a wait that ends `now`.

    `now` must be in the time zone of the model's weekly profiles.
    """

    def __init__(self, estimator: Estimator, country: str, now: pd.Timestamp) -> None:
        self.estimator, self.tasks = estimator, estimator.tasks
        local_now = now.tz_localize(None)
        monday = local_now.normalize() - pd.Timedelta(days=local_now.weekday())
        self._is_holiday = find_holidays(country, monday, _WEEK_COUNT)  # Weekends keep their learnt rates.
        self._week_time = (local_now - monday) / pd.Timedelta(days=1)

    def predict_distributions(
        self, timeline: Timeline, rows: np.ndarray, wait_days: np.ndarray | None = None
    ) -> Distributions:
        distributions = self.estimator.predict_distributions(timeline, rows, wait_days)
        for name, each in distributions.items() if wait_days is not None else ():
            if isinstance(each, Histogram) and each.clock and each.origins is not None:
                origins = torch.stack([torch.full([len(each)], self._week_time), each.origins[:, 1]], 1)
                distributions[name] = replace(each, origins=origins).with_clock(
                    each.clock.with_days_off(self._is_holiday)
                )
        return distributions
