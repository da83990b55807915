"""Exports that hold a biased selection of the cases."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import make_log

from ppm_lightning.data import EventLogDataModule
from ppm_lightning.distributions import PointEstimate
from ppm_lightning.errors import UserError
from ppm_lightning.models import MultiTaskModule

RNG = np.random.default_rng(0)
STARTS, DURATIONS = RNG.uniform(0, 100, 3000), RNG.exponential(20, 3000)
LOG = make_log(
    {n: [("a", start), ("z", start + days)] for n, (start, days) in enumerate(zip(STARTS, DURATIONS, strict=True))}
)
ENDS = (STARTS + DURATIONS)[LOG["case_id"]]
EXPORT = LOG[LOG["timestamp"] <= pd.Timestamp("2024-01-01", tz="UTC") + pd.Timedelta(days=100)]


@pytest.mark.parametrize("only_finished", [False, True])
def test_an_unchanged_process_gets_no_drift(only_finished):
    log = LOG[ENDS <= 100] if only_finished else EXPORT
    data, module = EventLogDataModule(log, end_activities=["z"]), MultiTaskModule(distributions=False)
    module.prepare(data)
    frame, task = data.dataset("validation").timeline.to_frame(), module.tasks[2]
    true_median = torch.full([len(frame)], 20 * np.log(2))
    task.fit_calibration(PointEstimate(true_median), frame)
    assert task.state.get("drift", 1) == pytest.approx(1, abs=0.15)


def test_the_recent_cases_of_a_finished_only_export_get_no_extra_weight():
    for log, is_biased in ((EXPORT, False), (LOG[ENDS <= 100], True)):
        data, module = EventLogDataModule(log, end_activities=["z"]), MultiTaskModule()
        module.prepare(data)
        frame = data.dataset("predict").timeline.to_frame()
        weights = module.tasks[2].compute_recency_weights(frame)
        assert (weights[frame["until_now"] + frame["elapsed"] < 10].max() == 0) == is_biased


def test_an_export_of_the_cases_that_ended_lately_or_are_open_is_refused():
    rng = np.random.default_rng(1)
    durations = np.where(rng.random(3000) < 0.9, rng.exponential(0.2, 3000), rng.exponential(30, 3000))
    cases = {
        n: [("a", start), ("z", start + days)] for n, (start, days) in enumerate(zip(STARTS, durations, strict=True))
    }
    export = make_log({n: [event for event in events if event[1] <= 100] for n, events in cases.items()})
    assert EventLogDataModule(export, end_activities=["z"]).preprocessor
    with pytest.raises(UserError, match="selected by end date"):
        _ = EventLogDataModule(export[(STARTS + durations)[export["case_id"]] > 97], end_activities=["z"]).preprocessor
