"""The limits that bound the training time of a large log, scaled down to the demo log."""

from collections import defaultdict

import pytest
from lightning import Callback

import ppm_lightning
from ppm_lightning.logs.demo import demo_log
from ppm_lightning.models import MultiTaskModule


@pytest.fixture
def cases_by_epoch(monkeypatch):
    """The case indexes of each training batch, keyed by (the number of training cases, epoch)."""
    batches, training_step = defaultdict(list), MultiTaskModule.training_step

    def record_step(module, batch):
        batches[len(module.trainer.train_dataloader.dataset), module.current_epoch].append(batch.case_indexes.tolist())
        return training_step(module, batch)

    monkeypatch.setattr(MultiTaskModule, "training_step", record_step)
    return batches


@pytest.mark.parametrize(("batch_size", "expected_step_count"), [(None, 2), (384, 4)])
def test_an_epoch_ends_after_the_step_budget_in_both_trainings(cases_by_epoch, batch_size, expected_step_count):
    ppm_lightning.fit(demo_log(800), data={"batch_size": batch_size}, step_budget=2, refit_in_parallel=False)
    assert {key: len(batches) for key, batches in cases_by_epoch.items()} == dict.fromkeys(
        [(512, 0), (512, 1), (800, 0), (800, 1)], expected_step_count
    )
    assert cases_by_epoch[800, 0] != cases_by_epoch[800, 1]


def test_an_explicit_epoch_count_gives_epochs_over_all_cases(cases_by_epoch):
    ppm_lightning.fit(demo_log(800), step_budget=2, trainer={"max_epochs": 1}, refit=False)
    assert sorted(case for batch in cases_by_epoch[512, 0] for case in batch) == list(range(512))


@pytest.mark.parametrize(("min_case_count", "expected_case_count"), [(1, pytest.approx(32, rel=0.25)), (50, 50)])
def test_training_validates_on_one_sample_and_scoring_uses_all_cases(monkeypatch, min_case_count, expected_case_count):
    log, samples = demo_log(800), []

    class SampleRecorder(Callback):
        def on_validation_start(self, trainer, pl_module):
            samples.append(set(trainer.val_dataloaders.dataset.timeline.case_id))

    with monkeypatch.context() as patch:
        patch.setattr("ppm_lightning.data.dataset._SAMPLE_EVENT_COUNT", 32 * len(log) // 800)
        patch.setattr("ppm_lightning.data.dataset._MIN_SAMPLE_CASE_COUNT", min_case_count)
        model = ppm_lightning.fit(log, step_budget=2, trainer={"callbacks": [SampleRecorder()]}, refit=False)
        prefix_count = model.validate()["val/prefixes"]
    assert samples[0] == samples[1] and len(samples[0]) == expected_case_count
    assert prefix_count == model.validate()["val/prefixes"]
