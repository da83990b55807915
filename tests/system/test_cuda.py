"""The GPU path. Without a GPU, these are skipped."""

import json

import pandas as pd
import pytest
import torch
from helpers import ROOT, load_run_checkpoint, read_table, write_file
from lightning import Callback

import ppm_lightning
from ppm_lightning.components import get_builtin_subclasses
from ppm_lightning.data import Demo
from ppm_lightning.models import Backbone
from ppm_lightning.mto import MTOMethod

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
REJECTED = "--data.outcome={contains: Reject claim}"


class SynchronizationGuard(Callback):
    """Makes it an error to wait for the GPU, from an epoch's second step to its last."""

    steps = 0

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        self.steps += 1
        assert batch.codes.is_cuda
        torch.cuda.set_sync_debug_mode("default" if trainer.is_last_batch else "error")


@pytest.mark.parametrize("backbone", get_builtin_subclasses(Backbone))
def test_a_step_never_waits_for_the_device(backbone):
    guard = SynchronizationGuard()
    trainer = {"max_epochs": 2, "log_every_n_steps": 3, "callbacks": [guard]}
    try:
        ppm_lightning.fit(
            data=Demo(outcome={"contains": "Reject claim"}), model={"backbone": backbone}, trainer=trainer
        )
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert guard.steps > 10


@pytest.mark.parametrize("backbone", get_builtin_subclasses(Backbone))
def test_a_checkpoint_from_the_gpu_predicts_alike_on_the_cpu(ppm, claims, backbone):
    run = ppm.fit(".", f"--data.path={claims}", REJECTED, f"--model.backbone={backbone}", "--refit", epochs=20)
    results = []
    for device in ("--trainer.accelerator=cuda", "--trainer.accelerator=cpu"):
        ppm("test", "--ckpt_path", run, device, "--suffix")
        ppm("predict", "--ckpt_path", run, device, "--suffix", "--as_of=2024-02-20", "--deadline=9")
        rows = read_table(run / "predictions.csv").set_index("case_id").sort_index()
        results.append((json.loads((run / "metrics.json").read_text()), rows))
    (gpu_scores, gpu_rows), (cpu_scores, cpu_rows) = results
    assert gpu_scores == pytest.approx(cpu_scores, rel=0.02) and gpu_scores["test/next_activity/accuracy"] > 0.75
    columns = ["next_activity_probability", "remaining_time_days", "outcome_probability"]
    pd.testing.assert_frame_equal(gpu_rows[columns], cpu_rows[columns], atol=0.02)


@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-mixed"])
@pytest.mark.parametrize("method", get_builtin_subclasses(MTOMethod))
def test_every_method_learns_and_resumes(ppm, claims, method, precision):
    options = [f"--data.path={claims}", f"--mto={method}", f"--trainer.precision={precision}", "--data.batch_size=128"]
    run = ppm.fit(".", *options)
    ppm("fit", "--ckpt_path", run, "--trainer.max_epochs=3")
    losses = [loss for _, loss in json.loads(load_run_checkpoint(run)["history"])["val/loss"]]
    assert len(losses) == 3 and losses[2] < losses[0]


def test_workers_share_a_gpu(ppm):
    ppm("study", write_file("study.yaml", "data: [Demo]\ntrainer: {max_epochs: 2}"), "--output=study", "--workers=2")
    assert pd.read_csv("study/trials.csv")["state"].tolist() == ["COMPLETE"] * 4
    ppm("outcome", ROOT / "configs" / "outcome" / "demo.yaml", "--output=outcome", "--workers=2")
    assert (pd.read_csv("outcome/results.csv").query("prediction_point == 4")["roc_auc"] > 0.6).all()
