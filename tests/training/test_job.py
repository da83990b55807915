"""The number of epochs and the learning rates of a job."""

import pytest
from helpers import load_run_checkpoint
from lightning import Callback

import ppm_lightning
from ppm_lightning.logs.demo import demo_log


class TrainingStarted(Exception):
    pass


class StopAtStart(Callback):
    def on_train_start(self, trainer, pl_module):
        raise TrainingStarted(trainer.max_epochs)


def get_max_epochs(log, trainer=(), **options):
    with pytest.raises(TrainingStarted) as caught:
        ppm_lightning.fit(log, trainer={"callbacks": [StopAtStart()], **dict(trainer)}, **options)
    return caught.value.args[0]


@pytest.mark.slow
def test_the_step_budget_sets_max_epochs_unless_the_trainer_has_a_limit():
    small, large = demo_log(600), demo_log(1800)
    assert get_max_epochs(small) == pytest.approx(3 * (default_epochs := get_max_epochs(large)), rel=0.1)
    assert get_max_epochs(large, model={"learning_rate": 0.004}) == pytest.approx(2 * default_epochs, abs=1)
    assert get_max_epochs(large, step_budget=640) == pytest.approx(2 * default_epochs, abs=1)
    assert get_max_epochs(large, step_budget=None) == 200
    assert get_max_epochs(large, model={"backbone": "CNN", "learning_rate": 0.008}) == default_epochs
    assert get_max_epochs(large, lr_scheduler="LinearLR") == default_epochs
    assert get_max_epochs(large, {"max_epochs": 3}) == 3
    assert get_max_epochs(large, {"min_epochs": default_epochs + 1}) == default_epochs + 1


def test_the_step_budget_gives_at_least_two_epochs():
    assert get_max_epochs(demo_log(600), step_budget=1) == 2


@pytest.mark.slow
def test_rate_multipliers_alone_decide_whether_each_layer_has_its_own_rate(ppm, claims):
    def get_rates_by_shape(*options):
        run = ppm.fit(".", f"--data.path={claims}", "--model.learning_rate=0.01", "--refit=false", *options, epochs=1)
        optimizer = load_run_checkpoint(run)["optimizer_states"][0]
        return {
            tuple(optimizer["state"][index]["exp_avg"].shape): group["lr"]
            for group in optimizer["param_groups"]
            for index in group["params"]
        }

    rates = get_rates_by_shape()
    lstm, gates, gates_bias = (256, 64), (8, 128), (8,)
    assert (rates[lstm], rates[gates], rates[gates_bias], max(rates.values())) == (0.02, 0.005, 0.01, 0.04)
    assert set(get_rates_by_shape("--model.backbone=CNN").values()) >= {0.01, 0.02, 0.04}
    assert set(get_rates_by_shape("--model.rate_multipliers=false").values()) == {0.01}
