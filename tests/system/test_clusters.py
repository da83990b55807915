"""Runs under SLURM, whose variables are faked, under torchrun, and from a script with two processes."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
from helpers import PPM, ROOT, load_run_checkpoint, load_weights, run_subprocess, write_file

import ppm_lightning

JOB = {"SLURM_JOB_NAME": "job", "SLURM_JOB_ID": "7", "SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_NODEID": "0"}
CALLBACK = """
import lightning, pathlib

class Size(lightning.Callback):
    def on_train_start(self, trainer, module):
        pathlib.Path(f"{trainer.global_rank}_of_{trainer.world_size}").touch()
"""
SCRIPT = """
import json, os, sys, ppm_lightning
model = ppm_lightning.fit(sys.argv[1], refit=True, trainer={"devices": 2, "accelerator": "cpu", "max_epochs": 1})
json.dump(model.test(), open(f"scores_{os.environ['LOCAL_RANK']}.json", "w"))
"""


@pytest.fixture
def set_slurm_environment(monkeypatch):
    def set_environment(task_count, **variables):
        for name, value in (JOB | {"SLURM_NTASKS": str(task_count)} | variables).items():
            monkeypatch.setenv(name, value)

    return set_environment


@pytest.mark.slow
def test_a_leftover_requeue_checkpoint_is_never_loaded(ppm, claims, trained, set_slurm_environment):
    undertrained = ppm.fit(".", f"--data.path={claims}", epochs=1)
    expected = ppm_lightning.load(undertrained).test()
    for directory in (".", undertrained):
        shutil.copy(trained / "checkpoints" / "last.ckpt", Path(directory, "hpc_ckpt_1.ckpt"))
    set_slurm_environment(1)
    ppm("test", "--ckpt_path", undertrained)
    assert json.loads((undertrained / "metrics.json").read_text()) == expected
    assert torch.equal(load_weights(ppm.fit(".", f"--data.path={claims}", epochs=1)), load_weights(undertrained))


@pytest.mark.slow
def test_eight_tasks_run_one_process_or_get_a_message(ppm, claims, set_slurm_environment):
    set_slurm_environment(8)
    assert load_run_checkpoint(ppm.fit(".", f"--data.path={claims}"))["epoch"] == 1
    assert "--ntasks-per-node" in ppm.run_and_expect_error("fit", f"--data.path={claims}", "--trainer.devices=2")


@pytest.mark.parametrize("launcher", ["one SLURM task", "torchrun"])
@pytest.mark.slow
def test_two_processes_train_one_run(claims, launcher):
    write_file("size.py", CALLBACK)
    fit = ["fit", f"--data.path={claims}", "--trainer.max_epochs=1", "--trainer.callbacks+=size.Size"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([".", str(ROOT)])}
    if launcher == "torchrun":
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local_addr=127.0.0.1"]
        run_subprocess(*torchrun, "--nproc_per_node=2", "-m", "ppm_lightning", *fit, env=environment)
    else:
        run_subprocess(*PPM, *fit, "--trainer.devices=2", env=environment | JOB | {"SLURM_NTASKS": "1"})
    assert sorted(path.name for path in Path().glob("*_of_*")) == ["0_of_2", "1_of_2"]
    assert [run.name for run in Path("lightning_logs").iterdir()] == ["version_0"]


@pytest.mark.slow
def test_a_script_fits_on_two_processes_and_counts_each_prefix_once(claims):
    run_subprocess(sys.executable, write_file("script.py", SCRIPT), claims)
    single_process_scores = ppm_lightning.load("lightning_logs/version_0").test()
    assert json.loads(Path("scores_0.json").read_text()) == pytest.approx(single_process_scores)
