"""The time of an epoch, the validation loss and a study's throughput on a GPU, beside the same machine's CPU.

It uses only the documented interface, so PYTHONPATH can point at another version to compare with.
"""

import argparse
import itertools
import statistics
import tempfile
import time
from pathlib import Path

import torch
from common import PPM, print_header, print_row, run, write_synthetic_log
from lightning import Callback

import ppm_lightning

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "--measure", nargs="+", choices=["epochs", "losses", "study"], default=["epochs", "losses", "study"]
)
parser.add_argument("--logs", nargs="+", default=["Helpdesk", "BPIC12C", "2000000"], help="names, or event counts")
parser.add_argument("--backbones", nargs="+", default=["SmallLSTM", "Transformer"])
parser.add_argument("--accelerators", nargs="+", default=["cpu", "cuda"])
parser.add_argument("--epochs", type=int, default=10, help="the number to time, after two of warm-up")
parser.add_argument("--seeds", type=int, default=3)
parser.add_argument("--workers", nargs="+", type=int, default=[1, 4, 8])
parser.add_argument("--study_seeds", type=int, default=6)
args = parser.parse_args()


class EpochRecorder(Callback):
    def __init__(self):
        self.end_times, self.losses = [], []

    def on_validation_end(self, trainer, pl_module):
        self.losses.append(float(trainer.callback_metrics["val/loss"]))
        self.end_times.append(time.perf_counter())
        self.step_count = trainer.num_training_batches


def record_fit(log, trainer, **options):
    if log.isdigit():
        path = directory / f"{log}.csv"
        options["data"] = {"path": path if path.exists() else write_synthetic_log(path, log), "end_activities": "all"}
    else:
        options["data"] = log
    recorder = EpochRecorder()
    trainer = trainer | {"callbacks": [recorder], "enable_progress_bar": False, "default_root_dir": str(directory)}
    ppm_lightning.fit(trainer=trainer, refit=False, **options)
    return recorder


def measure_epochs():
    """An epoch includes validation, logging and checkpoints. The first two capture the CUDA graphs."""
    print_header("Log, backbone", "Device", "Steps", "Median epoch (s)")
    for log, backbone, accelerator in itertools.product(args.logs, args.backbones, args.accelerators):
        trainer = {"accelerator": accelerator, "max_epochs": 2 + args.epochs}
        recorder = record_fit(log, trainer, model={"backbone": backbone}, patience=2 + args.epochs)
        seconds = statistics.median(end - start for start, end in itertools.pairwise(recorder.end_times[1:]))
        print_row(f"{log}, {backbone}", accelerator, recorder.step_count, f"{seconds:.3f}")


def measure_losses():
    print_header("Log", "Device", "Steps in an epoch", "Best validation loss by seed", "Mean")
    for log, accelerator in itertools.product(args.logs, args.accelerators):
        recorders = [record_fit(log, {"accelerator": accelerator}, seed_everything=seed) for seed in range(args.seeds)]
        losses = [min(recorder.losses) for recorder in recorders]
        by_seed = ", ".join(f"{loss:.3f}" for loss in losses)
        print_row(log, accelerator, recorders[0].step_count, by_seed, f"{statistics.fmean(losses):.3f}")


def measure_study():
    """Time the whole command on the first log and one GPU. Each seed has a multi-task and three single-task trials."""
    spec = directory / "study.yaml"
    spec.write_text(f"data: [{args.logs[0]}]\nseeds: {list(range(args.study_seeds))}\ntrainer: {{accelerator: cuda}}\n")
    print_header("Workers", "Trials", "Seconds", "Trials per minute")
    for worker_count in args.workers:
        output = directory / f"study_{worker_count}"
        seconds = run(*PPM, "study", spec, f"--output={output}", f"--workers={worker_count}").seconds
        trial_count = (output / "trials.csv").read_text().count("COMPLETE")
        print_row(worker_count, trial_count, f"{seconds:.1f}", f"{60 * trial_count / seconds:.1f}")


print(f"{torch.cuda.get_device_name()}, {torch.get_num_threads()} CPU threads, PyTorch {torch.__version__}")
with tempfile.TemporaryDirectory() as name:
    directory = Path(name)
    for measure in args.measure:
        print()
        {"epochs": measure_epochs, "losses": measure_losses, "study": measure_study}[measure]()
