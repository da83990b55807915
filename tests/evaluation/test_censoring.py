"""The scores of open cases, whose ends are censored."""

import json
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import make_log
from service_desk import CUTOFF, export_log, simulate_log

import ppm_lightning
from ppm_lightning.data import EventLogDataModule, Preprocessor
from ppm_lightning.distributions import Histogram
from ppm_lightning.estimators import Estimator
from ppm_lightning.evaluation.censoring import score_open_cases
from ppm_lightning.logs.demo import demo_log
from ppm_lightning.tasks import RemainingTime

DAY = pd.Timedelta(days=1)
MEAN_DAYS = 30


class ExponentialEstimator(Estimator):
    """The true distribution of a memoryless process, whatever the prefix and the wait."""

    def __init__(self):
        self.tasks = [RemainingTime()]

    def predict_distributions(self, timeline, rows, wait_days=None):
        levels = torch.linspace(0, 1, 1001).expand(len(rows), -1)
        return {"remaining_time": Histogram(-MEAN_DAYS * (1 - levels).clamp(min=1e-4).log(), levels)}


@dataclass
class ExponentialPredictor:
    preprocessor: Preprocessor
    estimator: Estimator


def test_censored_scores_match_the_closed_form_for_exponential_durations():
    rng = np.random.default_rng(0)
    starts = np.sort(rng.uniform(0, 100, 4000))
    ends = starts + rng.exponential(MEAN_DAYS, len(starts))
    cases = {
        f"case-{index}": [("Open", start), *([("Close", end)] if end < 100 else [])]
        for index, (start, end) in enumerate(zip(starts, ends, strict=True))
    }
    data = EventLogDataModule(make_log(cases), end_activities=["Close"])
    scores = score_open_cases(ExponentialPredictor(data.preprocessor, ExponentialEstimator()), data.log)
    expected_mae = MEAN_DAYS * np.log(2)  # The mean absolute deviation of an exponential from its median.
    assert scores["days_left/censored_fraction"] > 0.6 and scores["days_left/min_mae_days"] < expected_mae / 2
    assert scores["days_left/mae_days"] == pytest.approx(expected_mae, rel=0.05)
    assert scores["days_left/interval_coverage"] == pytest.approx(0.8, abs=0.025)


def test_without_censoring_the_scores_are_those_of_predict_at_the_cutoffs(trained):
    log = demo_log(250)
    log = log[log.groupby("case_id")["activity"].transform("last") == "Close claim"]
    predictor = ppm_lightning.load(trained / "checkpoints" / "best.ckpt").predictor
    scores = score_open_cases(predictor, predictor.preprocessor.read(log), interval=0.6)

    ends, tables = log.groupby("case_id")["timestamp"].max(), []
    test_times = log.query("case_id > 'claim-0200'")["timestamp"]
    for cutoff in test_times.quantile(np.linspace(0.1, 0.8, 8), interpolation="lower"):
        cases = predictor.predict(log, as_of=cutoff, interval=0.6).set_index("case_id")
        tables.append(cases.assign(actual=(ends - cutoff) / DAY).query("actual > 0"))
    cases = pd.concat(tables)
    expected_mae = (cases["days_left"] - cases["actual"]).abs().mean()
    is_covered = cases["actual"].ge(cases["days_left_low"]) & ~cases["actual"].gt(cases["days_left_high"])
    expected = {"cases": cases.index.nunique(), "censored_fraction": 0, "interval_coverage": is_covered.mean()}
    expected |= {"mae_days": expected_mae, "min_mae_days": expected_mae}
    assert {name: scores[f"days_left/{name}"] for name in expected} == pytest.approx(expected, rel=1e-3)


def test_fit_stores_the_scores_that_test_prints(ppm, trained):
    stored = json.loads((trained / "open_case_scores.json").read_text())
    stdout = ppm("test", "--ckpt_path", trained)
    scores = json.loads((trained / "metrics.json").read_text())
    assert {name: scores[name] for name in stored} == pytest.approx(stored, rel=1e-4)
    assert f"off by about {scores['test/days_left/mae_days']:.3g} days (at least " in stdout
    assert f"intervals cover {scores['test/days_left/interval_coverage']:.0%} (aim: 80%)" in stdout
    assert "On open cases" not in ppm("validate", "--ckpt_path", trained)  # It must not use test cases.


@pytest.mark.slow
def test_the_stated_error_is_near_the_true_error_of_the_desks_open_cases():
    complete = simulate_log(seed=1)
    export = export_log(complete)
    model = ppm_lightning.fit(export, data={"attributes": ["priority", "team"]})
    stated = json.loads((model.checkpoint.parents[1] / "open_case_scores.json").read_text())
    days_left = (complete.groupby("case_id")["timestamp"].max() - CUTOFF) / DAY
    cases = model.predict(export, as_of=CUTOFF).join(days_left.rename("actual"), on="case_id").query("actual > 0")
    actual_mae = (cases["days_left"] - cases["actual"]).abs().mean()
    assert actual_mae / 1.5 < stated["test/days_left/mae_days"] < actual_mae * 1.5
