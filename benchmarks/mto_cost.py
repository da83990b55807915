"""The cost of training under each MTO method, against equal weights.

A shared machine's speed varies by more than most methods cost. Each method therefore trains on the same steps in
several short rounds, each paired with a round of equal weights, and the table has the median ratio.
"""

import argparse
import statistics
import time

from common import print_header, print_row
from lightning import Callback, Trainer, seed_everything

from ppm_lightning.components import get_builtin_subclasses
from ppm_lightning.data import public
from ppm_lightning.models import LSTM, MultiTaskModule
from ppm_lightning.mto import EW, MTOMethod
from ppm_lightning.training.trainer import suppress_warnings

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--log", default="BPIC12C")
parser.add_argument("--rounds", type=int, default=9)
parser.add_argument("--steps", type=int, default=12)
args = parser.parse_args()


class Timer(Callback):
    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        if batch_idx == 1:  # The first step also sets up the optimiser.
            self.start_time = time.perf_counter()

    def on_train_epoch_end(self, trainer, pl_module):
        self.seconds = time.perf_counter() - self.start_time


def time_steps(method, seed):
    seed_everything(seed, verbose=False)
    timer = Timer()
    no_output = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer = Trainer(
        accelerator="cpu", max_steps=args.steps, limit_val_batches=0, callbacks=[method(), timer], **no_output
    )
    trainer.fit(MultiTaskModule(LSTM()), datamodule=data)
    return timer.seconds


suppress_warnings()
data = getattr(public, args.log)()
time_steps(EW, 0)
print_header("Method", "Against EW")
for name, method in get_builtin_subclasses(MTOMethod).items():
    ratios = [time_steps(method, seed) / time_steps(EW, seed) for seed in range(args.rounds)]
    print_row(name, f"{statistics.median(ratios):.2f}")
