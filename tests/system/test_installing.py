"""The installed wheel runs fit, test, predict and a study from the shell."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest
from helpers import ROOT, assert_each_completed_once, run_subprocess, write_file

pytestmark = pytest.mark.slow

PIP = [sys.executable, "-m", "pip", "--quiet"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]


def install_package(source, directory):
    run_subprocess(*PIP, "install", *OFFLINE, "--no-compile", f"--target={directory}", source)


def read_package_files(directory):
    paths = [path for path in Path(directory, "ppm_lightning").rglob("*.*") if path.suffix != ".pyc"]
    return {path.relative_to(directory): path.read_bytes() for path in paths}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    directory = tmp_path_factory.mktemp("source")
    shutil.copytree(ROOT / "ppm_lightning", directory / "ppm_lightning")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, directory)
    return directory


@pytest.fixture(scope="module")
def site(source, tmp_path_factory):
    """The directory in which the wheel is installed."""
    directory = tmp_path_factory.mktemp("wheel")
    run_subprocess(*PIP, "wheel", *OFFLINE, f"--wheel-dir={directory}", source)
    (wheel,) = directory.glob("*.whl")
    install_package(wheel, directory / "site")
    return directory / "site"


@pytest.fixture
def installed_ppm(site, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(site))
    location = run_subprocess(sys.executable, "-c", "import ppm_lightning; print(ppm_lightning.__file__)").stdout
    assert Path(location.strip()).is_relative_to(site)
    return site / "bin" / "ppm"


@pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")
def test_a_wheel_and_a_git_url_give_the_same_package(source, site):
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "All"]):
        run_subprocess(*git, *step)
    install_package(f"git+{source.as_uri()}", "from_git")
    assert read_package_files(site) == read_package_files("from_git")
    assert {path.suffix for path in (site / "ppm_lightning/report/worklist").iterdir()} >= {".html", ".css", ".js"}


def test_a_first_use_is_quiet_and_imports_no_more_than_it_needs(installed_ppm, claims):
    run = Path("lightning_logs/version_0")
    best = run / "checkpoints" / "best.ckpt"
    options = [f"--data.path={claims}", "--data.batch_size=128", "--trainer.max_epochs=5"]
    fitted = run_subprocess(sys.executable, "-X", "importtime", installed_ppm, "fit", *options)
    tested = run_subprocess(installed_ppm, "test", "--ckpt_path", best)
    predicted = run_subprocess(
        installed_ppm, "predict", "--ckpt_path", best, "--data.path", claims, "--output", "out.csv"
    )

    assert "ppm_lightning.training" in fitted.stderr
    assert not re.findall(r"ppm_lightning\.(?:serve|report)|fastapi|uvicorn|psycopg", fitted.stderr)
    assert [re.sub(r"import time:.*\n", "", fitted.stderr), tested.stderr, predicted.stderr] == ["", "", ""]
    assert str(best) in fitted.stdout and "Counting baseline" in tested.stdout and "Open cases: " in predicted.stdout
    files = {path.name.split(".tfevents")[0] for path in run.rglob("*") if path.is_file()}
    assert files >= {"config.yaml", "best.ckpt", "last.ckpt", "events.out", "metrics.json", "test_predictions.csv"}
    assert list(run.parent.iterdir()) == [run]
    assert json.loads((run / "metrics.json").read_text())["test/next_activity/accuracy"] > 0.7


def test_a_study_starts_its_workers(installed_ppm):
    run_subprocess(
        installed_ppm, "study", write_file("study.yaml", "data: [Demo]\ntrainer: {max_epochs: 1}"), "--output=out"
    )
    assert_each_completed_once(4)
