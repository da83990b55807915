"""Training, testing and predicting on two DDP ranks match one process."""

import json
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from helpers import PPM, ROOT, load_weights, read_table, run_subprocess, write_file
from train_all_methods import make_uneven_log, train_all_methods

from ppm_lightning.data import EventLogDataModule
from ppm_lightning.data.batching import CaseLoader
from ppm_lightning.tasks import RemainingTime

pytestmark = pytest.mark.slow
TWO = ["--trainer.accelerator=cpu", "--trainer.devices=2", "--trainer.strategy=ddp"]
# Several commands in one pair of processes, since starting those takes longer than the commands do.
RUN_COMMANDS = """
import json, sys
from ppm_lightning.cli import main
for arguments in json.loads(sys.argv[1]):
    main(arguments)
"""


def test_every_method_gives_the_same_update():
    cases = EventLogDataModule(make_uneven_log(), end_activities=["Close claim"]).dataset("train")
    has_loss = torch.tensor([*RemainingTime().mask(cases.timeline.to_frame()), False])
    target_counts = [
        [has_loss[batch.rows].sum() for batch in CaseLoader(cases, 24, None, 0, rank, 2)] for rank in (0, 1)
    ]
    patterns = {
        (bool(first), bool(second), bool(first == second)) for first, second in zip(*target_counts, strict=True)
    }
    assert patterns >= {(False, False, True), (True, False, False), (True, True, False)}

    train_all_methods(1, "1.pt")
    run_subprocess(sys.executable, ROOT / "tests" / "support" / "train_all_methods.py", 2, "2.pt")
    one, two = torch.load("1.pt"), torch.load("2.pt")
    assert len(one) == 17
    torch.testing.assert_close(two, one, rtol=0, atol=1e-8)


def test_the_commands_from_the_shell(ppm, claims):
    options = [f"--data.path={claims}", "--mto=PCGrad", *TWO]
    fitted = run_subprocess(*PPM, "fit", *options, "--trainer.max_epochs=1")
    assert fitted.stdout.count("Best validation loss") == 1 and "Warning" not in fitted.stderr
    (run,) = Path("lightning_logs").iterdir()
    commands = [
        ["fit", f"--ckpt_path={run}", "--trainer.max_epochs=2"],
        ["fit", *options, "--trainer.max_epochs=2", "--refit=false"],
        ["test", f"--ckpt_path={run}", *TWO],
        ["predict", f"--ckpt_path={run}", "--trainer.accelerator=cpu"],  # It runs without a trainer.
    ]
    run_subprocess(sys.executable, write_file("run_commands.py", RUN_COMMANDS), json.dumps(commands))
    assert torch.equal(load_weights(run), load_weights("lightning_logs/version_1"))

    def pop_outputs():
        tables = [read_table(run / name).drop(columns="expected_end", errors="ignore") for name in files]
        scores = json.loads((run / "metrics.json").read_text())
        for name in [*files, "metrics.json"]:
            (run / name).unlink()
        return scores, tables

    files = ["test_predictions.csv", "predictions.csv"]
    two = pop_outputs()
    ppm("test", "--ckpt_path", run)
    ppm("predict", "--ckpt_path", run)
    one = pop_outputs()
    assert two[0] == pytest.approx(one[0], rel=1e-6)
    for actual, expected in zip(two[1], one[1], strict=True):
        pd.testing.assert_frame_equal(actual, expected, rtol=1e-4, atol=1e-5)
