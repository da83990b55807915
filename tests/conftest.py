import os

os.environ["OMP_NUM_THREADS"] = "1"  # xdist already uses every core, and oversubscribed OpenMP threads are very slow.

import shutil
from pathlib import Path

import pytest
from commands import Command
from filelock import FileLock
from hypothesis import HealthCheck, settings

from ppm_lightning.logs.demo import demo_log
from ppm_lightning.startup import suspend_gc

settings.register_profile(
    "quick", derandomize=True, database=None, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


# The slowest files start first, so that the xdist workers finish at about the same time.
SLOW_FILES = ["study", "outcome_comparison", "ddp", "crash_recovery", "clusters", "installing", "notebooks"]


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    with suspend_gc():
        return (yield)


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.stem.removeprefix("test_") not in SLOW_FILES)


@pytest.fixture(scope="session")
def ppm():
    return Command()


@pytest.fixture(autouse=True)
def _use_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def get_shared_directory(tmp_path_factory):
    """A function that returns a directory shared by all xdist workers. The first call creates it with `fill`."""
    worker_root = tmp_path_factory.getbasetemp()
    root = worker_root.parent if "PYTEST_XDIST_WORKER" in os.environ else worker_root

    def get_directory(name, fill):
        with FileLock(root / f"{name}.lock"):
            if not (root / name).exists():
                (root / name).mkdir()
                try:
                    fill(root / name)
                except BaseException:
                    shutil.rmtree(root / name)  # The next call must not find partial files.
                    raise
        return root / name

    return get_directory


@pytest.fixture(scope="session")
def claims(get_shared_directory):
    """A small demo log, as a CSV file."""
    return (
        get_shared_directory("log", lambda directory: demo_log(cases=250).to_csv(directory / "claims.csv", index=False))
        / "claims.csv"
    )


@pytest.fixture
def few_claims():
    """A smaller demo log, for tests that train once for each method or config."""
    demo_log(cases=70).to_csv("few_claims.csv", index=False)
    return Path("few_claims.csv").absolute()


@pytest.fixture(scope="session")
def _trained_once(ppm, claims, get_shared_directory):
    root = get_shared_directory(
        "run", lambda directory: ppm.fit(directory, f"--data.path={claims}", "--data.batch_size=64", epochs=12)
    )
    return root / "lightning_logs" / "version_0"


@pytest.fixture
def trained(_trained_once, tmp_path):
    """A private copy of a run directory, trained on `claims`."""
    return shutil.copytree(_trained_once, tmp_path / "run")
