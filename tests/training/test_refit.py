"""The refit: its initial weights, its length, and its process."""

import json
import os
import signal
import subprocess
import sys
import time
import weakref
from pathlib import Path

import pytest
import torch
from helpers import PPM, load_run_checkpoint, load_weights, run_subprocess, write_file
from torch import nn

import ppm_lightning
from ppm_lightning.data import CaseDataset
from ppm_lightning.logs.demo import demo_log
from ppm_lightning.models import Backbone, MultiTaskModule, SmallLSTM

needs_fork = pytest.mark.skipif(sys.platform != "linux" or os.cpu_count() < 2, reason="needs Linux and two cores")
TWO_THREADS = {"OMP_NUM_THREADS": "2"}
FAULTY_REFIT_SCRIPT = """
import multiprocessing, os, pathlib, sys, time
import ppm_lightning
from ppm_lightning.models import SmallLSTM

class Faulty(SmallLSTM):
    def forward(self, events):
        if multiprocessing.parent_process():
            exec(sys.argv[2])
        return super().forward(events)

print(ppm_lightning.fit(sys.argv[1], model={"backbone": Faulty()}, trainer={"max_epochs": 1}).checkpoint.name)
"""


def count_epochs(run, name):
    return len(json.loads(load_run_checkpoint(run, name)["history"])["train/loss"])


@pytest.mark.slow
@pytest.mark.parametrize("is_in_module", [False, True], ids=["backbone", "module"])
def test_the_refit_starts_from_the_pretrained_backbone(ppm, few_claims, is_in_module):
    backbone = SmallLSTM(8)
    for parameter in backbone.parameters():
        nn.init.constant_(parameter, 0.25)
    options = {"backbone": backbone, "learning_rate": 1e-6}
    model = ppm_lightning.fit(
        few_claims, model=MultiTaskModule(**options) if is_in_module else options, trainer={"max_epochs": 1}
    )
    run = model.checkpoint.parents[1]

    def get_max_change(name):
        state = load_run_checkpoint(run, name)["state_dict"]
        return max((tensor - 0.25).abs().max() for key, tensor in state.items() if ".backbone." in key)

    assert 0 < get_max_change("best") < 1e-4 and 0 < get_max_change("refit") < 1e-4
    ppm("fit", "--ckpt_path", run, "--trainer.max_epochs=2")
    assert count_epochs(run, "refit") == 2 and get_max_change("refit") < 1e-4


class WeightNormBackbone(Backbone):
    def __init__(self, is_parametrized: bool):
        super().__init__(16, 16)
        apply_weight_norm = nn.utils.parametrizations.weight_norm if is_parametrized else nn.utils.weight_norm
        self.linear = apply_weight_norm(nn.Linear(16, 16))

    def forward(self, events):
        return self.linear(events)


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize("is_parametrized", [False, True])
def test_a_backbone_with_weight_norm_is_trained_and_refitted(few_claims, is_parametrized):
    backbone = WeightNormBackbone(is_parametrized)
    initial_bias = backbone.linear.bias.detach().clone()
    model = ppm_lightning.fit(few_claims, model={"backbone": backbone}, trainer={"max_epochs": 1})
    assert model.checkpoint.name == "refit.ckpt" and not torch.equal(backbone.linear.bias, initial_bias)
    assert model.predict(few_claims)["next_activity"].count() == 70


@pytest.mark.slow
def test_refit_length_selects_the_budget_or_the_best_epoch(ppm, few_claims):
    options = [f"--data.path={few_claims}", "--patience=1", "--min_improvement=0.9"]
    budget = ppm.fit(".", *options, epochs=5)
    best_epoch = ppm.fit(".", *options, "--refit_length=best_epoch", epochs=5)
    assert count_epochs(budget, "refit") == 5
    assert count_epochs(best_epoch, "refit") == load_run_checkpoint(best_epoch, "best")["epoch"] + 1 < 5


@pytest.mark.slow
def test_the_refit_stops_at_the_end_of_a_finite_schedule(ppm, few_claims):
    schedule = ["--lr_scheduler=OneCycleLR", "--lr_scheduler.max_lr=0.01", "--lr_scheduler.total_steps=4"]
    run = ppm.fit(".", f"--data.path={few_claims}", "--data.batch_size=64", "--trainer.max_steps=4", *schedule)
    assert count_epochs(run, "refit") == 1
    run = ppm.fit(".", f"--data.path={few_claims}", "--data.batch_size=256", *schedule, epochs=2)
    assert load_run_checkpoint(run)["global_step"] <= 4 and count_epochs(run, "refit") == 2


@needs_fork
@pytest.mark.slow
def test_a_parallel_refit_equals_a_sequential_one(ppm, claims):
    options = [f"--data.path={claims}", "--data.outcome={contains: Reject claim}"]
    run_subprocess(*PPM, "fit", *options, "--trainer.max_epochs=3", env=os.environ | TWO_THREADS)
    sequential = ppm.fit(".", *options, epochs=3)
    for name in ("best", "refit"):
        assert torch.equal(load_weights("lightning_logs/version_0", name), load_weights(sequential, name))
    assert count_epochs("lightning_logs/version_0", "refit") == 3


def start_faulty_refit(log, statement):
    """Start a fit whose forked refit executes `statement` in its first forward pass."""
    command = [sys.executable, write_file("script.py", FAULTY_REFIT_SCRIPT), log, statement]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(command, env=os.environ | TWO_THREADS, text=True, **streams)


@needs_fork
@pytest.mark.slow
@pytest.mark.parametrize(
    ("statement", "status", "fragments"),
    [("1 / 0", 1, ["ZeroDivisionError", "in forward"]), ("os.kill(os.getpid(), 9)", 0, ["exit code -9", "refit.ckpt"])],
    ids=["error", "kill"],
)
def test_a_failure_of_the_refit_process_is_reported(few_claims, statement, status, fragments):
    process = start_faulty_refit(few_claims, statement)
    output, _ = process.communicate(timeout=300)
    assert process.returncode == status and all(fragment in output for fragment in fragments), output


@needs_fork
@pytest.mark.slow
def test_the_refit_process_exits_when_its_parent_is_killed(few_claims):
    with start_faulty_refit(few_claims, "pathlib.Path('started').touch(); time.sleep(120)") as parent:
        while parent.poll() is None and not Path("started").exists():
            time.sleep(0.05)
        parent.send_signal(signal.SIGKILL)
        parent.communicate(timeout=30)  # The output pipe reaches its end only when the child has exited too.
    assert parent.returncode == -signal.SIGKILL


def test_each_training_encodes_its_cases_once(monkeypatch):
    sizes, initialize = [], CaseDataset.__init__

    def record_size(self, timeline, *args, **kwargs):
        sizes.append(len(timeline))
        initialize(self, timeline, *args, **kwargs)

    monkeypatch.setattr(CaseDataset, "__init__", record_size)
    ppm_lightning.fit(log := demo_log(100), model={"backbone": "CNN"}, trainer={"max_epochs": 1})
    train, validation, refit = sizes
    assert validation < train < refit == len(log)


def test_the_first_datasets_are_freed_before_the_refit_encodes(monkeypatch):
    alive, counts, initialize = weakref.WeakSet(), [], CaseDataset.__init__

    def count_and_initialize(self, *arguments, **options):
        counts.append(len(alive))
        alive.add(self)
        initialize(self, *arguments, **options)

    monkeypatch.setattr(CaseDataset, "__init__", count_and_initialize)
    ppm_lightning.fit(demo_log(100), mto="UW", trainer={"max_epochs": 1})
    assert counts == [0, 1, 0]
