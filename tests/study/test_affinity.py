"""The task affinity section of a study's report, against precomputed values."""

from pathlib import Path

import optuna
import pytest
from helpers import read_table

from ppm_lightning.study.trial_config import TrialConfig

METRICS = {"next_activity": "accuracy", "next_time": "mae_days", "remaining_time": "mae_days"}


def store_trials(trials):
    """Write a study database from (method, {task: (validation loss, test score)}) pairs."""
    optuna.create_study(storage="sqlite:///made.db", study_name="study")
    study = optuna.create_study(storage="sqlite:///made.db", study_name="study/log")
    for method, tasks in trials:
        loss = sum(loss for loss, _ in tasks.values())
        scores = {"val/loss": loss} | {f"val/{task}/loss": loss for task, (loss, _) in tasks.items()}
        scores |= {f"test/{task}/{METRICS[task]}": score for task, (_, score) in tasks.items()}
        groups = {task: [[score] * 10, [1] * 10] for task, (_, score) in tasks.items()}
        report = {"scores": scores, "groups": groups, "epochs": 2, "train_seconds": 1.0, "history": {}}
        report["by_length"] = {"remaining_time": [[1, 0.5, 3]]}
        attributes = {"point": vars(TrialConfig("log", "CNN", "+".join(tasks), method, 0.1, 1)), "report": report}
        study.add_trial(optuna.trial.create_trial(value=loss, user_attrs=attributes))


def test_the_matrix_uses_test_scores_and_the_grouping_only_validation_losses(ppm):
    store_trials(
        [
            ("EW", {"next_activity": (1.0, 0.8)}),
            ("EW", {"next_time": (2.0, 4.0)}),
            ("EW", {"remaining_time": (4.0, 10.0)}),
            # The best pair on the test cases, and the worst on the validation cases.
            ("EW", {"next_activity": (1.1, 0.88), "next_time": (2.2, 3.0)}),
            ("EW", {"next_activity": (1.0, 0.8), "remaining_time": (3.8, 10.5)}),
            ("EW", {"next_time": (2.0, 1.0), "remaining_time": (4.0, 1.0)}),
            ("UW", {"next_time": (1.8, 4.4), "remaining_time": (3.2, 9.5)}),
            ("EW", {"next_activity": (1.2, 0.9), "next_time": (1.8, 2.0), "remaining_time": (3.2, 5.0)}),
        ]
    )
    ppm("report", "out", "--storage=sqlite:///made.db")
    table = read_table("out/tables/task_affinity.csv").set_index(["Task", "Partner"])
    expected = {
        ("next activity", "next time"): -10,
        ("next time", "next activity"): -25,
        ("next activity", "remaining time"): 0,
        ("remaining time", "next activity"): 5,
        ("next time", "remaining time"): 10,
        ("remaining time", "next time"): -5,
    }
    for column in ("Change", "ci_low", "ci_high"):  # All groups have the same score, so the interval is a point.
        assert table[column].to_dict() == pytest.approx(expected, abs=1e-6)
    assert "<td>-25.0 (-25.0 to -25.0)</td>" in Path("out/report.html").read_text(encoding="utf-8")

    (grouping,) = read_table("out/tables/task_grouping.csv").to_dict("records")
    assert grouping["Recommended grouping"] == "next activity; next time + remaining time"
    assert (grouping["Validation change"], grouping["Test Δm"]) == pytest.approx((-30 / 3, 5 / 3))
