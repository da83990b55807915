"""The entry points, and how they report errors."""

import sys

import numpy as np
import pyarrow as pa
import pytest
import torch
from helpers import make_log, run_subprocess

from ppm_lightning.cli import logs as log_commands

EMBEDDING_SCRIPT = """
import atexit, gc, sys
atexit.register(print, "exit handler", file=sys.stderr)
errors, freeze_count = sys.stdout.errors, gc.get_freeze_count()
gc.disable()
from ppm_lightning.cli import main
main(["convert", "Demo", "log.csv"])
assert (sys.stdout.errors, gc.get_freeze_count(), gc.isenabled()) == (errors, freeze_count, False)
"""
IMPOSSIBLE_SIZE = 2**55


def test_a_model_that_is_too_large_for_the_memory(ppm, claims):
    backbone = ["--model.backbone=LSTM", f"--model.backbone.width={2**45}"]
    assert "not enough memory" in ppm.run_and_expect_error("fit", f"--data.path={claims}", *backbone)


@pytest.mark.parametrize("allocate", [np.empty, pa.allocate_buffer, torch.empty], ids=["numpy", "arrow", "torch"])
def test_a_log_that_is_too_large_for_the_memory_is_not_called_damaged(ppm, monkeypatch, allocate):
    make_log({"a": [("Open", 0), ("Close", 1)]}).to_parquet("log.parquet")
    monkeypatch.setattr("pyarrow.parquet.ParquetFile.read", lambda _: allocate(IMPOSSIBLE_SIZE))
    assert "not enough memory" in ppm.run_and_expect_error("inspect", "log.parquet")


def test_a_bug_keeps_its_traceback(ppm, monkeypatch):
    monkeypatch.setattr(log_commands, "run", lambda *_: torch.ones(2) @ torch.ones(3))
    with pytest.raises(RuntimeError, match="size"):
        ppm("inspect", "Demo")


@pytest.mark.slow
def test_main_leaves_the_callers_streams_and_collector_unchanged():
    assert run_subprocess(sys.executable, "-c", EMBEDDING_SCRIPT).stderr == "exit handler\n"


@pytest.mark.parametrize("command", ["fit", "test", "backtest"])
def test_help_lists_the_classes_and_few_trainer_options(ppm, command):
    text = " ".join(ppm(command, "--help").split())
    assert "One of CNN, LSTM, SmallLSTM, Transformer" in text and "--step_budget" in text
    assert "--trainer.max_epochs" in text and "--trainer.barebones" not in text
