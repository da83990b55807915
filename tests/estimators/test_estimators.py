"""The baselines behind the `Estimator` interface, against values worked out by hand."""

import numpy as np
import pytest
from helpers import make_log

from ppm_lightning.data import CaseDataset, EventLogDataModule, Preprocessor
from ppm_lightning.estimators import Boosting, Counting, KaplanMeier
from ppm_lightning.models import MultiTaskModule
from ppm_lightning.tasks import DecodeOptions


def fit_baseline(baseline, cases):
    log = make_log(cases)
    preprocessor = Preprocessor(end_activities=["end", "quick", "slow"]).fit(log)
    timeline = preprocessor.transform(log)
    dataset, module = (
        CaseDataset(timeline.update(in_window=np.ones(len(timeline), bool)), preprocessor),
        MultiTaskModule(),
    )
    module.build(dataset)
    return baseline.fit(module.tasks, dataset), dataset.timeline


def test_counting_backs_off_to_shorter_ngrams():
    cases = {f"old{n}": [("a", n), ("b", n + 1), ("c", n + 4)] for n in range(8)}
    cases |= {"done": [("a", 20), ("new", 20.25), ("b", 22), ("c", 23)], "open": [("a", 21), ("b", 22.5)]}
    data, module = EventLogDataModule(make_log(cases)), MultiTaskModule(distributions=False)
    module.prepare(data)
    counting = Counting().fit(module.tasks, data.dataset("train"))
    distributions = counting.predict_distributions(data.dataset("test").timeline, np.arange(3))
    assert distributions["next_activity"].values[[0, 2]].tolist() == [2, 3]
    assert distributions["remaining_time"].values.tolist() == [4, 3.5, 3]


def test_kaplan_meier_uses_only_longer_waits():
    cases = {n: [("a", n), ("quick", n + 1)] if n % 2 else [("a", n), ("slow", n + 10)] for n in range(20)}
    estimator, timeline = fit_baseline(KaplanMeier(), cases | {"waiting": [("a", 27.5)], "other": [("end", 0)]})
    distributions = estimator.predict_distributions(timeline, np.array([40, 40]), np.array([4, 0.5]))
    assert distributions["remaining_time"].quantile(0.75).tolist() == [6, 9.5]
    assert distributions["remaining_time"].cdf(2).tolist() == pytest.approx([0, 0.5], abs=0.01)
    assert estimator.tasks[0].classes[int(distributions["next_activity"].values[0])] == "slow"


@pytest.mark.parametrize("baseline", [Counting, Boosting])
def test_a_baseline_learns_a_deterministic_process(baseline):
    cases = {n: [("a", n), ("quick", n + 1)] if n % 2 else [("b", n), ("slow", n + 3)] for n in range(100)}
    estimator, timeline = fit_baseline(baseline(), cases | {"other": [("end", 0)]})
    distributions = estimator.predict_distributions(timeline, np.array([0, 2]))
    activity, _, remaining = (task.summarize(distributions[task.name], DecodeOptions()) for task in estimator.tasks)
    assert [estimator.tasks[0].classes[int(code)] for code in activity["answer"]] == ["slow", "quick"]
    assert remaining["answer"].tolist() == pytest.approx([3, 1], abs=0.01)
