"""`fit`, `load` and `Model`."""

import sys

import pandas as pd
import pytest
from helpers import run_subprocess
from lightning.pytorch.loggers import CSVLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import ppm_lightning
from ppm_lightning.errors import UserError
from ppm_lightning.models import MultiTaskModule


def test_test_scores_go_to_the_logger_that_fit_was_given(few_claims):
    logger = CSVLogger("logs")
    scores = ppm_lightning.fit(few_claims, trainer={"max_epochs": 2, "logger": logger}, refit=False).test()
    logged = pd.read_csv(f"{logger.log_dir}/metrics.csv")
    assert logged["test/loss"].dropna().tolist() == pytest.approx([scores["test/loss"]])
    assert logged["val/loss"].count() == 2


def test_test_scores_of_a_loaded_run_go_to_its_tensorboard(trained):
    scores = ppm_lightning.load(trained).test()
    events = EventAccumulator(str(trained)).Reload()
    assert [event.value for event in events.Scalars("test/loss")] == pytest.approx([scores["test/loss"]])
    assert len(events.Scalars("val/loss")) == 12


def test_loading_accepts_the_names_of_the_trained_tasks_and_rejects_others(trained):
    tasks = ["next_activity", "next_time", "remaining_time"]
    assert MultiTaskModule.load_from_checkpoint(trained / "checkpoints/best.ckpt", tasks=tasks).task_names == tasks
    with pytest.raises(UserError, match="`tasks` has 'outcome', but the checkpoint was trained on 'next_activity', "):
        ppm_lightning.load(trained, tasks=["next_activity", "outcome"])


@pytest.mark.slow
def test_loading_and_predicting_import_neither_lightning_nor_torchmetrics(trained, claims):
    script = (
        "import sys, ppm_lightning; table = ppm_lightning.load(sys.argv[1]).predict(sys.argv[2], deadline=7)\n"
        "print(len(table), sorted({'lightning', 'torchmetrics'} & sys.modules.keys()))"
    )
    assert run_subprocess(sys.executable, "-c", script, trained, claims).stdout == "250 []\n"
