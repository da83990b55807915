"""Default models for the benchmarks of forecasts and simulations, which can be kept between runs."""

import tempfile
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
from common import convert_log
from converted_log import COLUMNS

import ppm_lightning
from ppm_lightning.training.trainer import suppress_warnings


def add_models_option(parser):
    parser.add_argument("--models", type=Path, help="a directory that keeps the trained models for the next run")


@contextmanager
def open_model_directory(directory):
    """Yield `directory`, or a temporary one if it is None."""
    suppress_warnings()
    with tempfile.TemporaryDirectory() as temporary_directory:
        yield directory or Path(temporary_directory)


def load_or_fit_model(export, directory):
    """Return the model in `directory`, or train one there on `export` with the default options."""
    if finished_runs := sorted(directory.glob("lightning_logs/*/checkpoints/refit.ckpt")):
        return ppm_lightning.load(finished_runs[-1])
    return ppm_lightning.fit(export, trainer={"default_root_dir": directory, "enable_progress_bar": False})


def read_core_columns(log):
    """Return the four core columns of a public log or a file as text, and the timestamp in UTC as `time`."""
    with tempfile.TemporaryDirectory() as directory:
        events = pd.read_csv(convert_log(log, Path(directory)), dtype=str, keep_default_na=False, usecols=COLUMNS)
    return events.assign(time=pd.to_datetime(events["timestamp"], utc=True, format="ISO8601"))
