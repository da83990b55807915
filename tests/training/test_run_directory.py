"""Which files a command may overwrite."""

import json
import shutil
import signal
import time
from pathlib import Path

import pytest
from commands import BackgroundCommand
from helpers import load_run_checkpoint, write_file

import ppm_lightning
from ppm_lightning.logs.demo import demo_log


@pytest.mark.slow
def test_resuming_leaves_nothing_stale(ppm, claims):
    run = ppm.fit(".", f"--data.path={claims}", "--refit", epochs=1)
    ppm("test", "--ckpt_path", run)
    assert ppm_lightning.load(run).test() == json.loads((run / "metrics.json").read_text())
    ppm("fit", "--ckpt_path", run, "--trainer.max_epochs=4", "--refit=false")
    assert "from best.ckpt" in ppm("predict", "--ckpt_path", run)
    ppm("report", run)
    assert "has not been tested" in (run / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("directory", ["mine", "mine/checkpoints"])
@pytest.mark.slow
def test_a_copied_checkpoint_overwrites_no_user_file(ppm, trained, claims, directory):
    Path(directory).mkdir(parents=True)
    copied = shutil.copy(trained / "checkpoints" / "last.ckpt", directory)
    user_files = {write_file("mine/config.yaml", ppm("fit", "--print_config")), write_file("mine/metrics.json", "{}")}
    before = {path: path.read_bytes() for path in [*user_files, Path(copied)]}
    assert "--data.path" in ppm.run_and_expect_error("test", "--ckpt_path", copied)
    ppm("test", "--ckpt_path", copied, f"--data.path={claims}")
    ppm(
        "fit",
        "--ckpt_path",
        copied,
        f"--data.path={claims}",
        "--trainer.max_epochs=13",
        "--trainer.limit_train_batches=2",
    )
    assert {path: path.read_bytes() for path in before} == before
    assert Path(directory, "test_last_on_claims", "metrics.json").exists()
    assert load_run_checkpoint("lightning_logs/version_0", "best")["epoch"] == 12


def test_a_newer_log_leaves_the_runs_scores(ppm, trained):
    ppm("test", "--ckpt_path", trained)
    scores = (trained / "metrics.json").read_text()
    demo_log(400).to_csv("newer.csv", index=False)
    assert "test_best_on_newer" in ppm("test", "--ckpt_path", trained, "--data.path=newer.csv")
    assert (trained / "metrics.json").read_text() == scores != (trained / "test_best_on_newer/metrics.json").read_text()


def test_a_private_output_stays_private(ppm, trained):
    output = write_file("out.csv", "earlier")
    output.chmod(0o600)
    ppm("predict", "--ckpt_path", trained, "--output", output)
    assert output.stat().st_mode & 0o777 == 0o600 and output.read_text().startswith("case_id")


@pytest.mark.slow
def test_a_terminated_run_exits_with_143_and_resumes(ppm, claims):
    options = [f"--data.path={claims}", "--trainer.max_epochs=99999", "--patience=99999"]
    command = BackgroundCommand("fit", *options)
    run = Path("lightning_logs/version_0")
    while command.process.is_alive() and not (run / "checkpoints" / "last.ckpt").exists():
        time.sleep(0.05)
    command.send_signal(signal.SIGTERM)
    assert "To resume: ppm fit --ckpt_path /" in command.finish(128 + signal.SIGTERM).output
    ppm("fit", "--ckpt_path", run, f"--trainer.max_epochs={load_run_checkpoint(run)['epoch'] + 2}")


@pytest.mark.parametrize(
    ("option", "message"),
    [("--trainer.default_root_dir=s3://bucket/runs", "not a URL"), ("--trainer.accelerator=mps", "CUDA GPU")],
)
def test_an_unusable_directory_or_device_is_rejected(ppm, claims, option, message):
    assert message in ppm.run_and_expect_error("fit", f"--data.path={claims}", option) and list(Path().iterdir()) == []
