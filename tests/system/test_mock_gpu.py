"""Device placement under CUDA's rules, on a CPU. This is no test of CUDA's kernels; test_cuda.py is."""

import itertools
import json

import pandas as pd
import pytest
import torch
from helpers import load_run_checkpoint, load_weights, read_table
from lightning import Callback, Trainer
from mock_gpu import simulate_gpu

import ppm_lightning
from ppm_lightning.components import get_builtin_subclasses
from ppm_lightning.data import EventLogDataModule
from ppm_lightning.errors import UserError
from ppm_lightning.models import Backbone, MultiTaskModule, SmallLSTM
from ppm_lightning.mto import GLS, GramMethod, MTOMethod
from ppm_lightning.training.devices import choose_device

METHODS_AND_BACKBONES = list(zip(get_builtin_subclasses(MTOMethod), itertools.cycle(get_builtin_subclasses(Backbone))))
REJECTED = "--data.outcome={contains: Reject claim}"


@pytest.mark.slow
@pytest.mark.parametrize(("method", "backbone"), METHODS_AND_BACKBONES)
def test_training_and_resuming(ppm, few_claims, method, backbone):
    options = [f"--data.path={few_claims}", REJECTED, f"--model.backbone={backbone}"]
    with simulate_gpu() as mode:
        run = ppm.fit(".", *options, f"--mto={method}", "--refit=false", epochs=1)
        ppm("fit", "--ckpt_path", run, "--trainer.max_epochs=2")
    assert mode.waits > 0 and load_run_checkpoint(run)["epoch"] == 1 and load_weights(run).isfinite().all()


@pytest.mark.slow
@pytest.mark.parametrize("backbone", get_builtin_subclasses(Backbone))
def test_refitting_testing_and_predicting(ppm, claims, backbone):
    with simulate_gpu() as mode:
        run = ppm.fit(".", f"--data.path={claims}", REJECTED, f"--model.backbone={backbone}", epochs=1)
        ppm("test", "--ckpt_path", run, "--suffix")
        ppm("predict", "--ckpt_path", run, "--suffix", "--deadline=9", "--as_of=2024-02-20")
    on_gpu = json.loads((run / "metrics.json").read_text())
    assert mode.waits > 0 and read_table(run / "predictions.csv")["late_probability"].between(0, 1).all()
    ppm("test", "--ckpt_path", run, "--suffix")
    assert json.loads((run / "metrics.json").read_text()) == pytest.approx(on_gpu, rel=1e-3)


@pytest.mark.slow
def test_an_sla_model_explains_and_forecasts_as_on_the_cpu(ppm, claims):
    sla = "--sla={until: Reject claim, within: 3d, working_hours: Mon-Fri 09:00-17:00}"

    def run_commands():
        options = ["--ckpt_path", run, "--as_of=2024-02-20"]
        ppm("predict", *options, "--explain", "--anomalies", "--output=predictions.csv")
        ppm("forecast", *options, "--output=forecast.csv")
        return read_table("predictions.csv"), read_table("forecast.csv")

    with simulate_gpu():
        run = ppm.fit(".", f"--data.path={claims}", sla, "--refit=false", epochs=1)
        gpu_tables = run_commands()
    for actual, expected in zip(gpu_tables, run_commands(), strict=True):
        pd.testing.assert_frame_equal(actual, expected, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("method", "backbone"), METHODS_AND_BACKBONES)
def test_only_nash_mtl_synchronizes_in_an_epoch(few_claims, monkeypatch, method, backbone):
    monkeypatch.setattr("ppm_lightning.data.batching._MAX_CHUNK_BATCHES", 3)
    wait_counts, shapes = [], set()

    class Recorder(Callback):
        def on_train_epoch_start(self, trainer, pl_module):
            wait_counts.append([mode.waits])

        def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
            assert batch.codes.is_cuda
            wait_counts[-1].append(mode.waits)
            shapes.add((batch.codes.shape, batch.waits.positions.shape))

    trainer = {"max_epochs": 2, "callbacks": [Recorder()], "enable_checkpointing": False}
    with simulate_gpu() as mode:
        options = {"model": {"backbone": backbone}, "data": {"batch_size": 96}, "trainer": trainer}
        ppm_lightning.fit(few_claims, mto=method, refit=False, **options)
    assert len(wait_counts[0]) > 4 and len(shapes) <= 8
    assert [counts[-1] == counts[0] for counts in wait_counts] == [method != "NashMTL"] * 2


@pytest.mark.slow
def test_custom_methods_get_float64_cpu_tensors(few_claims):
    inputs = []

    class CustomGLS(GLS):
        def weights(self, losses, tasks):
            inputs.append(losses)
            return super().weights(losses, tasks) * torch.ones(3)[tasks]

    class CustomGram(GramMethod):
        def weights(self, geometry):
            inputs.append(geometry.gram)
            return torch.ones(len(geometry), dtype=torch.float64)

    with simulate_gpu():
        for method in (CustomGLS(), CustomGram()):
            ppm_lightning.fit(few_claims, mto=method, trainer={"max_steps": 1}, refit=False)
        assert [(values.device.type, values.dtype) for values in inputs] == [("cpu", torch.float64)] * 2


def test_a_plain_trainer_fits_the_preprocessor_on_the_cpu(few_claims):
    model = MultiTaskModule()
    with simulate_gpu():
        trainer = Trainer(accelerator="cuda", max_steps=1, logger=False, enable_checkpointing=False)
        trainer.fit(model, datamodule=EventLogDataModule(few_claims))
        assert trainer.global_step == 1 and model.preprocessor.context_quantiles.knots.is_cpu


def test_a_device_mismatch_raises(claims):
    class CpuConstantLSTM(SmallLSTM):
        def forward(self, events):
            return super().forward(events) + torch.zeros(self.output_width)

    with simulate_gpu(), pytest.raises(RuntimeError, match="same device"):
        ppm_lightning.fit(claims, model={"backbone": CpuConstantLSTM()}, trainer={"max_epochs": 1})


def test_a_gpu_computes_in_full_precision_and_an_unusable_one_is_named(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    with simulate_gpu():
        assert choose_device().type == "cuda" and not torch.backends.cudnn.allow_tf32

    def raise_cuda_error(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available\nand ten more lines")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", raise_cuda_error)
    with pytest.raises(UserError, match=r"^[^\n]*no kernel image[^\n]*`trainer.accelerator=cpu`.$"):
        choose_device()


def test_the_lstm_stays_out_of_cudas_bfloat16_autocast():
    backbone, inputs = SmallLSTM(), []
    backbone.layers[0].register_forward_pre_hook(
        lambda _, x: inputs.append((torch.is_autocast_enabled("cuda"), x[0].dtype))
    )
    with simulate_gpu(), torch.autocast("cuda", torch.bfloat16):
        backbone.to("cuda")(torch.zeros(2, 3, 64, device="cuda", dtype=torch.bfloat16))
    assert inputs == [(False, torch.float32)]
