"""The CPU time of this package's dropout, weight averaging and checkpointing, and of PyTorch's and Lightning's.

Each is a fraction of the training time. Whole runs vary by more than the differences, so only the calls are timed.
Usage: python benchmarks/library_parts.py [LOG] [REPEATS]
"""

import functools
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import ExitStack
from statistics import median
from unittest import mock

import torch
from lightning import Callback
from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging
from torch.optim.swa_utils import get_ema_multi_avg_fn

import ppm_lightning
from ppm_lightning import data
from ppm_lightning.models.dropout import Dropout

EPOCHS = {"SmallLSTM": 8, "CNN": 2, "Transformer": 1}
PARTS = ("dropout", "averaging", "checkpointing")


def add_timing(function, seconds, part):
    @functools.wraps(function)
    def run_timed(*args, **kwargs):
        start_time = time.process_time()
        try:
            return function(*args, **kwargs)
        finally:
            seconds[part] += time.process_time() - start_time

    return run_timed


class HookTimer(Callback):
    """Times the whole training, and the loop hooks of the averaging and checkpointing callbacks."""

    def __init__(self, seconds):
        self.seconds = seconds

    def on_train_start(self, trainer, pl_module):
        self.seconds.clear()
        self.start_time = time.process_time()
        for callback in trainer.callbacks:
            if isinstance(callback, WeightAveraging | ModelCheckpoint):
                part = "averaging" if isinstance(callback, WeightAveraging) else "checkpointing"
                for name in vars(Callback):
                    if name.startswith(("on_train_", "on_validation_")):
                        setattr(callback, name, add_timing(getattr(callback, name), self.seconds, part))

    def teardown(self, trainer, pl_module, stage):
        self.seconds["total"] = time.process_time() - self.start_time


def measure_fractions(data_module, backbone, epochs, use_library):
    """Return each part's CPU time as a fraction of the time outside the three parts."""
    seconds = Counter()
    trainer = {"max_epochs": epochs, "callbacks": [HookTimer(seconds)], "accelerator": "cpu"}
    if use_library:
        trainer["callbacks"].append(WeightAveraging(use_buffers=False, multi_avg_fn=get_ema_multi_avg_fn(0.98)))
        trainer["callbacks"].append(ModelCheckpoint(monitor="val/loss", save_last=True))
        trainer["enable_checkpointing"] = False
    forward = torch.nn.Dropout.forward if use_library else Dropout.forward
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(Dropout, "forward", add_timing(forward, seconds, "dropout")))
        trainer |= {
            "default_root_dir": stack.enter_context(tempfile.TemporaryDirectory()),
            "enable_progress_bar": False,
        }
        ppm_lightning.fit(data=data_module, model={"backbone": backbone}, trainer=trainer, refit=False, patience=epochs)
    remainder = seconds["total"] - sum(seconds[part] for part in PARTS)
    return {part: seconds[part] / remainder for part in PARTS}


def main(log="Helpdesk", repeats="3"):
    data_module = getattr(data, log)()
    for backbone, epochs in EPOCHS.items():
        fractions = defaultdict(list)
        for use_library in [False, True] * int(repeats):
            for part, fraction in measure_fractions(data_module, backbone, epochs, use_library).items():
                fractions[part, use_library].append(fraction)
        for part in PARTS:
            package, library = median(fractions[part, False]), median(fractions[part, True])
            print(
                f"{backbone}, {epochs} epochs, {part}: package {package:.1%}, library {library:.1%}",
                flush=True,
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
