"""A command that is killed or runs out of disk space leaves previous outputs intact, and can be rerun."""

import multiprocessing
import random
import shutil
import time
from pathlib import Path

import pytest
import torch
from commands import BackgroundCommand
from helpers import assert_each_completed_once, load_weights, read_table, write_file

from ppm_lightning.cli import main
from ppm_lightning.logs.demo import demo_log

pytestmark = pytest.mark.slow

STUDY = "data: [Demo]\ntasks: [[next_activity]]\nseeds: [1, 2, 3, 4, 5, 6]\ntrainer: {max_epochs: 2}"


def fork_command(*arguments):
    """A forked process has its imports already, so a random delay falls within the command's work."""
    process = multiprocessing.get_context("fork").Process(target=main, args=[list(map(str, arguments))])
    process.start()
    return process


def kill_when(process, condition):
    while process.is_alive() and not condition():
        time.sleep(0.0002)
    process.kill()
    process.join()
    return process.exitcode != 0


def make_timeout_condition(seconds):
    deadline = time.monotonic() + seconds
    return lambda: time.monotonic() > deadline


def make_write_condition(directory):
    previous = set(Path(directory).glob(".*.part"))
    return lambda: set(Path(directory).glob(".*.part")) - previous


def measure_seconds(command, *arguments):
    start_time = time.monotonic()
    command(*arguments)
    return time.monotonic() - start_time


def run_with_file_size_limit(size, *arguments):
    """Run a command that can write no file larger than `size` bytes, and return its error message."""
    return BackgroundCommand(*arguments, max_file_bytes=size).finish(1).err


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


@pytest.fixture(params=["convert", "predict"])
def output_command(request):
    """A command that writes out/table.csv."""
    demo_log(cases=3000).to_csv("log.csv", index=False)
    if request.param == "convert":
        return ["convert", "log.csv", "out/table.csv"]
    return [
        "predict",
        "--ckpt_path",
        request.getfixturevalue("trained"),
        "--data.path=log.csv",
        "--output=out/table.csv",
    ]


def test_a_killed_command_leaves_the_previous_output_or_the_complete_new_one(ppm, output_command):
    seconds, rng, output = measure_seconds(ppm, *output_command), random.Random(0), Path("out/table.csv")
    expected, kill_count = output.read_bytes(), 0
    for attempt in range(10):
        output.write_bytes(b"earlier")
        condition = make_write_condition("out") if attempt % 2 else make_timeout_condition(rng.uniform(0, seconds))
        kill_count += kill_when(fork_command(*output_command), condition)
        assert output.read_bytes() in (b"earlier", expected)
    ppm(*output_command)
    assert kill_count >= 3 and output.read_bytes() == expected


def test_a_full_disk_leaves_the_previous_output(ppm, output_command):
    ppm(*output_command)
    before = read_files("out")
    assert "Cannot write out/table.csv" in run_with_file_size_limit(10_000, *output_command)
    assert read_files("out") == before


def test_a_run_killed_repeatedly_ends_with_the_weights_of_an_uninterrupted_one(ppm, claims, monkeypatch):
    monkeypatch.setattr("ppm_lightning.training.callbacks._MIN_WRITE_INTERVAL_SECONDS", 0)
    options = [f"--data.path={claims}", "--mto=UW", "--patience=30", "--refit=false"]
    start_time = time.monotonic()
    expected = ppm.fit(".", *options, epochs=30)
    seconds, rng, kill_count = time.monotonic() - start_time, random.Random(0), 0
    run = ppm.fit(".", *options, epochs=1)
    resume = ["fit", "--ckpt_path", run, "--trainer.max_epochs=30"]
    for attempt in range(8):
        condition = (
            make_write_condition(run / "checkpoints")
            if attempt % 2
            else make_timeout_condition(rng.uniform(0, seconds / 2))
        )
        kill_count += kill_when(fork_command(*resume), condition)
        ppm("predict", "--ckpt_path", run)
    ppm(*resume)
    assert kill_count >= 3
    assert all(torch.equal(load_weights(run, name), load_weights(expected, name)) for name in ("best", "last"))


@pytest.mark.parametrize("size", [10, 100_000], ids=["event file fails", "checkpoint fails"])
def test_a_run_resumes_after_a_full_disk(ppm, claims, size):
    run, expected = (ppm.fit(".", f"--data.path={claims}", "--refit=false", epochs=epochs) for epochs in (2, 4))
    before, resume = read_files(run / "checkpoints"), ["fit", "--ckpt_path", run, "--trainer.max_epochs=4"]
    assert "File too large" in run_with_file_size_limit(size, *resume)
    assert read_files(run / "checkpoints") == before
    ppm(*resume)
    assert torch.equal(load_weights(run), load_weights(expected))


def test_a_study_killed_repeatedly_completes_each_trial_once(ppm):
    command, rng = ["study", write_file("study.yaml", STUDY), "--output=out"], random.Random(0)
    # Kill it during the creation of its database, and then during its trials.
    for marker_path, max_delay in [("study.db", 0.2), ("trials", 1)]:
        shutil.rmtree("out/trials", ignore_errors=True)
        running = BackgroundCommand(*command)
        process = running.process
        while process.is_alive() and not Path("out", marker_path).exists():
            time.sleep(0.002)
        time.sleep(rng.uniform(0, max_delay))
        process.kill()
        process.join()
        assert process.exitcode in (0, -9)
    ppm(*command)
    assert_each_completed_once(6)


def test_a_study_resumes_after_a_full_disk(ppm):
    file = write_file("study.yaml", STUDY.replace(", 3, 4, 5, 6", ""))
    ppm("study", file, "--output=out")
    previous = read_table("out/trials.csv")
    write_file("study.yaml", STUDY)
    assert "the same command resumes" in run_with_file_size_limit(
        Path("out/study.db").stat().st_size, "study", file, "--output=out"
    )
    ppm("study", file, "--output=out")
    assert assert_each_completed_once(6)["val/loss"].head(2).tolist() == previous["val/loss"].tolist()
