import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch

ROOT = Path(__file__).parents[2]
PPM = [sys.executable, "-m", "ppm_lightning"]
TRIAL_KEY_COLUMNS = ["log", "backbone", "tasks", "mto", "mto_options", "learning_rate", "seed"]


def get_public_log(name):
    """Return the path of a public log, or skip the test: the project does not ship them."""
    path = Path(os.environ.get("PPM_DATA_DIR", "unset")) / name
    if not path.exists():
        pytest.skip(f"{name} is not in PPM_DATA_DIR")
    return path


def run_subprocess(*command, **options):
    """Run `command`, assert that it succeeds, and return the `CompletedProcess`."""
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=400, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def load_run_checkpoint(run, name="last"):
    return torch.load(Path(run) / "checkpoints" / f"{name}.ckpt", weights_only=True)


def load_weights(run, name="last"):
    return torch.cat([tensor.flatten() for tensor in load_run_checkpoint(run, name)["state_dict"].values()])


def read_table(path):
    return pd.read_csv(path, dtype={"case_id": str}, keep_default_na=False, na_values=[""])


def assert_each_completed_once(trial_count, output_directory="out"):
    trials = read_table(f"{output_directory}/trials.csv")
    complete = trials[trials["state"] == "COMPLETE"]
    assert len(complete) == len(complete.drop_duplicates(TRIAL_KEY_COLUMNS)) == trial_count
    assert set(trials["state"]) <= {"COMPLETE", "FAIL"}
    return trials


def write_file(name, text):
    path = Path(name).absolute()
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def make_log(cases, start="2024-01-01"):
    """Build a log from {case: [(activity, days since `start`), ...]}."""
    rows = [
        (case, activity, pd.Timestamp(start, tz="UTC") + pd.Timedelta(days=days))
        for case, events in cases.items()
        for activity, days in events
    ]
    return pd.DataFrame(rows, columns=["case_id", "activity", "timestamp"])


def get_traces(events):
    return events.groupby("case_id", sort=False)["activity"].agg(list).to_dict()
