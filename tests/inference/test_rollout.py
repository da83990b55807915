"""The incremental decoder, against predicting from the whole prefix at every step."""

import numpy as np
import pandas as pd
import pytest
import torch

import ppm_lightning
from ppm_lightning.components import get_builtin_subclasses
from ppm_lightning.data import EventLogDataModule
from ppm_lightning.estimators import Estimator
from ppm_lightning.inference.rollout import roll_out
from ppm_lightning.logs.demo import demo_log
from ppm_lightning.models import Backbone, MultiTaskModule


@pytest.mark.parametrize("name", get_builtin_subclasses(Backbone))
def test_appending_events_equals_reading_the_longer_prefix(name):
    torch.manual_seed(0)
    log = demo_log(60).assign(cost=lambda log: log.index % 7)
    data, module = (
        EventLogDataModule(log, attributes=["cost"]),
        MultiTaskModule(get_builtin_subclasses(Backbone)[name]()),
    )
    module.prepare(data)
    estimator, timeline, rng = module.estimator, data.preprocessor.transform(log), np.random.default_rng(0)
    rows = timeline.last_rows[::-3]
    decoders = estimator.start_decoding(timeline, rows), Estimator.start_decoding(estimator, timeline, rows)
    for count in (20, 15, 10, 5):
        wait_days = rng.integers(3, size=count) * 0.7
        actual, expected = (decoder.predict_distributions(wait_days) for decoder in decoders)
        for task_name in expected:
            torch.testing.assert_close(vars(actual[task_name]), vars(expected[task_name]), atol=1e-3, rtol=0)
        kept = np.sort(rng.permutation(count)[5:])
        codes, gaps = rng.integers(1, 5, len(kept)), rng.integers(1, 5000, len(kept)) / 1440
        decoders = [decoder.append(kept, codes, gaps) for decoder in decoders] if len(kept) else []


def test_sampling_follows_the_seed_and_the_predicted_distribution(trained, claims):
    predictor = ppm_lightning.load(trained).predictor
    timeline, estimator = (
        predictor.preprocessor.transform(claims).take(np.array([0])).truncate(np.array([2])),
        predictor.estimator,
    )
    rows, wait_days = np.full(3000, 1), np.full(3000, 0.1)
    first, repeated, other = (
        roll_out(estimator, timeline, rows, 3, seed=seed, wait_days=wait_days) for seed in (1, 1, 2)
    )
    pd.testing.assert_frame_equal(first, repeated)
    assert not first.equals(other)

    steps, expected = (
        first.groupby("prefix").first(),
        estimator.predict_distributions(timeline, rows[:1], wait_days[:1]),
    )
    probabilities = expected["next_activity"].values[0, 1:].softmax(0)
    frequencies = np.bincount(steps["code"], minlength=len(probabilities) + 1)[1:] / len(rows)
    assert frequencies == pytest.approx(probabilities.numpy(), abs=0.03)
    assert (steps["day"] <= expected["next_time"].quantile(0.7).item()).mean() == pytest.approx(0.7, abs=0.03)
    assert roll_out(estimator, timeline, rows, 50, seed=0, horizon_days=2)["day"].max() < 2
