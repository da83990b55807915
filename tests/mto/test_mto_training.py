"""The methods on real models."""

import itertools
import json
import math

import pytest
import torch
from helpers import load_run_checkpoint, load_weights
from lightning import Callback, Trainer
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision

from ppm_lightning import models, mto
from ppm_lightning.components import get_builtin_subclasses
from ppm_lightning.data import EventLogDataModule
from ppm_lightning.logs.demo import demo_log

METHODS = get_builtin_subclasses(mto.MTOMethod)
BACKBONES = {
    "LSTM": lambda: models.LSTM(width=16),
    "CNN": lambda: models.CNN(filters=16),
    "Transformer": lambda: models.Transformer(width=16, heads=2, feed_forward=16),
}
DATA = EventLogDataModule(demo_log(70), batch_size=64)


def train(method, backbone="CNN", callbacks=(), tasks=None, **options):
    torch.manual_seed(0)
    model = models.MultiTaskModule(BACKBONES[backbone](), **({"tasks": tasks} if tasks else {}))
    no_output = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    options = {"max_epochs": 3, "logger": False, "num_sanity_val_steps": 0, "accelerator": "cpu"} | options
    Trainer(callbacks=[method, *callbacks], **no_output, **options).fit(model, datamodule=DATA)
    return model


def assert_learns(model):
    losses = [loss for _, loss in model.history["train/loss"]]
    assert all(map(math.isfinite, losses)) and losses[-1] < losses[0]


class GradientRecorder(Callback):
    def __init__(self):
        self.gradients = []

    def on_train_batch_end(self, trainer, pl_module, *_):
        self.gradients.append(torch.cat([parameter.grad.flatten() for parameter in pl_module.parameters()]))


def parametrize_backbones(offset):
    """Rotate the backbones by `offset`, so that the three tests below cover each method with each backbone."""
    backbones = itertools.islice(itertools.cycle(BACKBONES), offset, None)
    return pytest.mark.parametrize(("name", "backbone"), list(zip(METHODS, backbones, strict=False)))


@parametrize_backbones(1)
def test_every_method_trains_three_tasks(name, backbone):
    assert_learns(train(METHODS[name](), backbone))


@parametrize_backbones(2)
def test_every_method_trains_two_tasks(name, backbone):
    assert_learns(train(METHODS[name](), backbone, tasks=["next_activity", "remaining_time"]))


@pytest.mark.slow
@parametrize_backbones(0)
def test_every_method_works_with_bfloat16_and_clipping(name, backbone):
    recorder = GradientRecorder()
    assert_learns(train(METHODS[name](), backbone, [recorder], precision="bf16-mixed", gradient_clip_val=0.01))
    assert recorder.gradients[-1].norm().item() == pytest.approx(0.01, rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", METHODS)
def test_float16_skips_overflows_and_then_follows_float32(name):
    """The initial loss scale overflows the first steps, which must not change the method's state."""
    method, scaler = METHODS[name](), torch.amp.GradScaler("cpu", init_scale=2.0**40, backoff_factor=2.0**-16)
    half, full = GradientRecorder(), GradientRecorder()
    assert_learns(
        train(method, callbacks=[half], plugins=MixedPrecision("16-mixed", "cpu", scaler), gradient_clip_val=9)
    )
    assert not half.gradients[0].isfinite().all() and half.gradients[-1].isfinite().all()
    assert not hasattr(method, "learned") or method.learned.values.isfinite().all()

    half, scaler = GradientRecorder(), torch.amp.GradScaler("cpu", init_scale=256)
    train(METHODS[name](), callbacks=[half], plugins=MixedPrecision("16-mixed", "cpu", scaler), max_steps=1)
    train(METHODS[name](), callbacks=[full], max_steps=1)
    assert (half.gradients[0] - full.gradients[0]).norm() < 0.05 * full.gradients[0].norm()


class Sum(mto.GramMethod):
    def weights(self, geometry):
        return torch.ones_like(geometry.norms)


@pytest.mark.parametrize("backbone", BACKBONES)
@pytest.mark.parametrize("method", [Sum, lambda: mto.GradDrop(leak=1)])
def test_unit_weights_match_a_plain_backward_pass(backbone, method):
    actual, expected = GradientRecorder(), GradientRecorder()
    train(method(), backbone, [actual], max_steps=1)
    train(mto.EW(), backbone, [expected], max_steps=1)
    torch.testing.assert_close(actual.gradients, expected.gradients)


@pytest.mark.parametrize(("method", "passes"), [(mto.EW, 1), (mto.FAMO, 1), (mto.GradDrop, 1), (mto.CAGrad, 3)])
def test_the_number_of_backward_passes_through_the_backbone(method, passes):
    calls = []

    class Counter(Callback):
        def on_train_start(self, trainer, pl_module):
            pl_module.backbone.register_full_backward_hook(lambda *_: calls.append(1))

    train(method(), "LSTM", [Counter()], max_steps=2)
    assert len(calls) == 2 * passes


class Freezer(Callback):
    """Freezes the first `count` shared parameters, or all if it is None, and records every parameter."""

    def __init__(self, count):
        self.count = count

    def on_fit_start(self, trainer, pl_module):
        for parameter in pl_module.network.get_shared_parameters()[: self.count]:
            parameter.requires_grad_(False)
        self.initial_values = [parameter.detach().clone() for parameter in pl_module.parameters()]


@pytest.mark.parametrize("frozen_count", [2, None])
@pytest.mark.parametrize("method", [mto.EW, mto.GradDrop, mto.GradNorm, mto.CAGrad, mto.IMTL, mto.NashMTL])
def test_frozen_shared_parameters_stay_constant_and_the_others_train(method, frozen_count):
    freezer = Freezer(frozen_count)
    model = train(method(), callbacks=[freezer], logger=CSVLogger("."), log_every_n_steps=1, max_steps=2)
    for parameter, initial_value in zip(model.parameters(), freezer.initial_values, strict=True):
        assert parameter.isfinite().all() and torch.equal(parameter, initial_value) != parameter.requires_grad
    assert (model.history["mto/gradient_norm/next_time"][0][1] > 0) == (frozen_count is not None)


def test_a_run_shorter_than_the_logging_interval_logs_cosines_of_trained_networks():
    name = "mto/gradient_cosine/next_time-remaining_time"
    history = train(mto.EW(), logger=CSVLogger("."), log_every_n_steps=100, max_epochs=4).history[name]
    ((_, untrained_cosine),) = train(mto.EW(), logger=CSVLogger("."), max_steps=1).history[name]
    assert [epoch for epoch, _ in history] == [0, 1, 3]
    assert untrained_cosine not in [cosine for _, cosine in history]


def test_gradnorm_loads_the_state_of_a_first_epoch_without_first_losses():
    method = mto.GradNorm()
    train(method, max_steps=1)
    state_dict = method.state_dict() | {"state": {}}

    class Loader(Callback):
        def on_train_start(self, trainer, pl_module):
            method.load_state_dict(state_dict)

    history = train(method, callbacks=[Loader()], max_epochs=2).history["mto/weight/next_time"]
    assert history[0][1] == 1 and history[1][1] != 1


def test_sampling_gradients_changes_no_update_and_reports_what_a_gram_method_sees(ppm, claims):
    options = [f"--data.path={claims}", "--trainer.max_steps=1", "--refit=false"]
    sampled, unsampled = ppm.fit(".", *options), ppm.fit(".", *options, "--trainer.logger=false")
    assert torch.equal(load_weights(sampled), load_weights(unsampled))
    actual, gram = (
        json.loads(load_run_checkpoint(run)["history"]) for run in (sampled, ppm.fit(".", *options, "--mto=MGDA"))
    )
    names = [name for name in gram if name.startswith("mto/gradient_")]
    assert len(names) == 6 and [actual[name] for name in names] == [gram[name] for name in names]


@pytest.mark.slow
@pytest.mark.parametrize("name", METHODS)
def test_a_resumed_run_matches_an_uninterrupted_run(ppm, few_claims, name):
    options = [f"--data.path={few_claims}", f"--mto={name}", "--data.batch_size=192", "--refit=false"]
    resumed, uninterrupted = ppm.fit(".", *options, epochs=2), ppm.fit(".", *options, epochs=3)
    ppm("fit", "--ckpt_path", resumed / "checkpoints" / "last.ckpt", "--trainer.max_epochs=3")
    assert torch.equal(load_weights(resumed), load_weights(uninterrupted))
