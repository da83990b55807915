"""`ppm study`, with real worker processes."""

import gc
import json
import multiprocessing
import os
import re
import runpy
import signal
import sqlite3
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from unittest import mock
from wsgiref.util import setup_testing_defaults

import numpy as np
import optuna
import optuna_dashboard
import psutil
import pytest
import sqlalchemy
import yaml
from commands import BackgroundCommand
from helpers import ROOT, assert_each_completed_once, load_weights, read_table, write_file
from mock_gpu import simulate_gpu
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import ppm_lightning
from ppm_lightning.components import get_builtin_subclasses
from ppm_lightning.logs.demo import demo_log
from ppm_lightning.models.backbones import CNN, SmallLSTM
from ppm_lightning.mto import MTOMethod
from ppm_lightning.study.workers import Worker, start_fork_server

STUDIES = ROOT / "configs" / "studies"

# User classes. Blocking creates `began-PID` after an epoch, then blocks while the file `hold` exists.
PLUGIN_SOURCE = """
import os, pathlib, time
from ppm_lightning.mto import EW
from ppm_lightning.tasks import RemainingTime

class EventsLeft(RemainingTime):
    name = "events_left"

    def target(self, timeline):
        return (timeline.groupby("case_id")["position"].transform("max") - timeline["position"]).astype(float)

class Blocking(EW):
    def on_train_epoch_end(self, *arguments):
        pathlib.Path(f"began-{os.getpid()}").touch()
        deadline = time.monotonic() + 120
        while pathlib.Path("hold").exists() and time.monotonic() < deadline:
            time.sleep(0.02)
        super().on_train_epoch_end(*arguments)

class Broken(EW):
    def weights(self, losses, tasks):
        raise RuntimeError("a bug")
"""


@pytest.fixture
def claims():
    """A smaller log than other tests use, since a study trains many models."""
    demo_log(cases=80).to_csv("claims.csv", index=False)
    return Path("claims.csv").absolute()


@pytest.fixture
def study(claims, tmp_path, monkeypatch):
    """A function that writes a small study file with overrides."""
    write_file("plugins.py", PLUGIN_SOURCE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.syspath_prepend(tmp_path)

    def write_study(**overrides):
        small = {
            "data": [{"path": str(claims)}],
            "tasks": [["next_activity", "remaining_time"]],
            "trainer": {"max_epochs": 2},
        }
        return write_file("study.yaml", yaml.safe_dump(small | overrides, sort_keys=False))

    return write_study


@pytest.fixture
def start_in_process():
    """A function that starts `ppm study` in a child process."""
    started = []

    def start_study(*options):
        started.append(BackgroundCommand("study", "study.yaml", *options))
        return started[-1]

    yield start_study
    for command in started:
        command.process.kill()


@pytest.fixture
def start_in_thread(ppm):
    """A function that starts `ppm study` in a thread, which is faster but cannot receive signals."""

    def run_and_get_output(*options):
        outcome = ppm.attempt("study", "study.yaml", *options)
        assert outcome.code == 0, outcome.err
        return outcome.output

    with ThreadPoolExecutor() as threads:
        yield lambda *options: threads.submit(run_and_get_output, *options)
        Path("hold").unlink(missing_ok=True)


def wait_for_blocked_workers(count=1):
    wait_until(lambda: len(list(Path().glob("began-*"))) >= count)
    return [psutil.Process(int(path.name.split("-")[1])) for path in Path().glob("began-*")]


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def get_postgres_url():
    if not (url := os.environ.get("PPM_TEST_POSTGRES")):
        pytest.skip("PPM_TEST_POSTGRES does not name a PostgreSQL database")
    return url


def drop_connections(url, application):
    engine = sqlalchemy.create_engine(sqlalchemy.make_url(url).set(drivername="postgresql+psycopg"))
    query = "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE application_name = :name"
    with engine.connect() as connection:
        assert len(connection.execute(sqlalchemy.text(query), {"name": application}).all()) >= 2
    engine.dispose()


def query_dashboard(name, page=""):
    """Return optuna-dashboard's API response for a study in out/study.db."""
    application = optuna_dashboard.wsgi("sqlite:///out/study.db")

    def get(path):
        request = {"PATH_INFO": path}
        setup_testing_defaults(request)
        return json.loads(b"".join(application(request, lambda *_: None)))

    (summary,) = (entry for entry in get("/api/studies")["study_summaries"] if entry["study_name"] == name)
    return get(f"/api/studies/{summary['study_id']}{page}")


def load_trials(name):
    return optuna.load_study(study_name=name, storage="sqlite:///out/study.db").trials


@pytest.mark.slow
def test_a_study_from_its_file_to_its_report(ppm, study, claims):
    path = study(mto=["EW", {"CAGrad": {"c": [0.3, 0.5]}}], learning_rates=[0.01])
    assert "5 trials" in ppm("study", path, "--output=out", "--dry-run") and not Path("out").exists()
    output = ppm("study", path, "--output=out", "--workers=2")
    trials = assert_each_completed_once(5)
    assert sorted(read_table("out/results.csv")["delta_m"].notna()) == [False, False, True, True]

    # A trial equals `ppm fit` followed by `ppm test`, and writes an ordinary checkpoint.
    best = trials.loc[trials[trials["tasks"].str.contains(r"\+")]["val/loss"].idxmin()]
    assert best["checkpoint"] in output
    directory = Path(best["checkpoint"]).parents[1]
    assert load_weights(directory, "best").equal(
        load_weights(ppm.fit(".", f"--config={directory / 'config.yaml'}"), "best")
    )
    ppm("test", "--ckpt_path", best["checkpoint"])
    scores = json.loads((directory / "metrics.json").read_text())
    assert scores["test/remaining_time/mae_days"] == pytest.approx(best["test/remaining_time/mae_days"])
    assert "cannot be resumed" in ppm.run_and_expect_error("fit", "--ckpt_path", best["checkpoint"])

    events = EventAccumulator(str(directory)).Reload()
    assert "val/loss" in events.Tags()["scalars"]
    assert b"learning_rate" in events.PluginTagToContent("hparams")["_hparams_/session_start_info"]
    response = query_dashboard("study/claims/next_activity+remaining_time")
    assert len(response["trials"]) == 3 and response["best_trials"][0]["values"] == [pytest.approx(best["val/loss"])]
    assert {"name": "mto", "value": best["mto"]} in [
        {"name": param["name"], "value": param["param_external_value"]}
        for param in response["best_trials"][0]["params"]
    ]
    assert "seed" not in str(response["union_search_space"])

    # An extended grid runs only new configs. CAGrad's default equals a config that has already run.
    study(mto=["EW", "CAGrad", "UW"], mto_grids=False, learning_rates=[0.01], seeds=[42])
    assert "4 are done already, and 1 will run" in ppm("study", path, "--output=out")
    assert len(assert_each_completed_once(6)) == 6
    assert load_trials("study/claims/next_activity+remaining_time")[-1].params["mto"] == "UW"
    ppm("report", "out")
    assert "Task weights" in Path("out/report.html").read_text(encoding="utf-8")


@pytest.mark.slow
def test_one_width_axis_sizes_the_default_backbone_and_the_paper_s(ppm, study):
    axes = {"backbones": ["SmallLSTM", "LSTM"], "grid": {"model.backbone.width": [6]}}
    ppm("study", study(**axes, tasks=[["next_time"]], trainer={"max_epochs": 1}), "--output=out")
    trained = [ppm_lightning.load(path).predictor.network for path in read_table("out/trials.csv")["checkpoint"]]
    assert [network.backbone.layers[0].hidden_size for network in trained] == [6, 6]


@pytest.mark.slow
def test_any_option_is_an_axis_and_each_fold_selects_for_itself(ppm, study, claims):
    base = {"data": [{"path": str(claims), "split": "kfold"}], "tasks": [["next_time"]], "trainer": {"max_epochs": 1}}
    ppm("study", study(**base), "--output=out")
    grid = {"model.backbone": ["SmallLSTM", "CNN"], "model.backbone.width": [4, 64], "data.fold": [0, 1]}
    assert "  model.backbone.width: 4, 64\n" in ppm("study", study(**base, grid=grid), "--dry-run")
    # The first trial had 64 units and fold 0 already, and a CNN has no width.
    assert "1 are done already, and 5 will run" in ppm("study", study(**base, grid=grid), "--output=out")

    trials = read_table("out/trials.csv").fillna({"data.fold": 0})
    for trial in trials.to_dict("records"):
        config = yaml.safe_load((Path(trial["checkpoint"]).parents[1] / "config.yaml").read_text())
        assert config["data"]["init_args"]["fold"] == trial["data.fold"]
        units = config["model"]["backbone"]["init_args"].get("width")
        assert units == (None if trial["backbone"] == "CNN" else 4 if trial["model.backbone.width"] == 4 else 64)
    lowest = trials.groupby(["data.fold", "backbone"])["val/loss"].min()
    assert sorted(read_table("out/results.csv")["val/loss"]) == pytest.approx(sorted(lowest))
    second_fold = load_trials("study/claims/next_time/data.fold=1")
    assert [trial.params.get("model.backbone.width") for trial in second_fold] == [4, 64, None]

    ppm("fit", "--config=out/best/claims-next_time-data.fold=1.yaml")
    best = trials.loc[trials[trials["data.fold"] == 1]["val/loss"].idxmin(), "checkpoint"]
    assert load_weights("lightning_logs/version_0", "best").equal(load_weights(Path(best).parents[1], "best"))
    ppm("report", "out")
    by_fold = read_table("out/results.csv").groupby("backbone")["test/next_time/mae_days"]
    table = read_table("out/tables/paper_next_time.csv")
    assert table["Single-task"].tolist() == pytest.approx(by_fold.mean().tolist())
    assert table["Single-task/std"].tolist() == pytest.approx(by_fold.std().tolist())


@pytest.mark.slow
def test_user_classes_are_accepted_by_import_path(ppm, study):
    base = {"tasks": [["plugins.EventsLeft", "next_activity"]], "trainer": {"max_epochs": 1}}
    ppm("study", study(**base), "--output=out")
    assert "3 are done already" in ppm("study", study(**base, mto=["EW", "plugins.Blocking"]), "--output=out")
    added = load_trials("study/claims/next_activity+events_left")[-1]
    assert (added.params["mto"], added.user_attrs["point"]["mto"]) == ("(other)", "plugins.Blocking")
    Path("plugins.py").unlink()
    BackgroundCommand("report", "out").finish()
    results = read_table("out/results.csv").set_index(["tasks", "mto"])
    single, multi = (results.loc[tasks, "EW"] for tasks in ("events_left", "next_activity+events_left"))
    score = "test/events_left/mae_days"
    assert multi["delta/events_left"] == pytest.approx(100 * (multi[score] / single[score] - 1))


@pytest.mark.slow
def test_a_log_may_come_from_a_database(ppm, study, claims):
    with closing(sqlite3.connect("events.db")) as connection:
        read_table(claims).to_sql("events", connection, index=False)
    entry = {"path": f"sqlite:///{Path('events.db').absolute()}", "query": "SELECT * FROM events"}
    ppm("study", study(data=[entry], tasks=[["next_time"]], trainer={"max_epochs": 1}), "--output=out")
    assert assert_each_completed_once(1)["log"].tolist() == ["events"]


@pytest.mark.slow
def test_a_study_pins_its_initial_options(ppm, study):
    """Simulates a release that changes a default which the file does not set."""
    write_file("base.yaml", "model: {input_dropout: 0.3, learning_rate: 0.02}")
    ppm("study", study(tasks=[["next_time"]], config="base.yaml"), "--output=out")
    output = ppm("study", study(tasks=[["next_time"]], seeds=[42, 1]), "--output=out")
    assert "1 are done already" in output and "began with: model.input_dropout=0.3, model.learning_rate=0.02." in output
    added = Path(assert_each_completed_once(2)["checkpoint"][1]).parents[1]
    model = yaml.safe_load((added / "config.yaml").read_text())["model"]
    assert (model["input_dropout"], model["learning_rate"]) == (0.3, 0.02)


@pytest.mark.slow
def test_each_backbone_has_its_default_rate_and_keeps_it(ppm, study, monkeypatch):
    path = study(backbones=["SmallLSTM", "CNN"], tasks=[["next_time"]], trainer={"max_epochs": 1})
    ppm("study", path, "--output=out")
    assert read_table("out/trials.csv")["learning_rate"].tolist() == [SmallLSTM.learning_rate, CNN.learning_rate]
    monkeypatch.setattr(CNN, "learning_rate", 0.05)
    assert "2 are done already, and 0 will run" in ppm("study", path, "--output=out")


def test_a_list_of_configs_is_reported_as_merged(ppm, study):
    configs = [str(write_file(f"{name}.yaml", "patience: 3")) for name in "ab"]
    assert "no axis: every trial gets a.yaml and then b.yaml" in ppm("study", study(config=configs), "--dry-run")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("devices", "expected_gpus"), [([2], ["6", "6"]), ([1, 3], ["5,7", "5,7"]), (1, ["4", "5"]), (2, ["4,5", "6,7"])]
)
def test_workers_get_the_gpus_that_the_file_names(ppm, study, monkeypatch, devices, expected_gpus):
    """The GPUs are fake, so the test stops before the workers start."""
    started = []

    def submit(worker, trial):
        started.append((worker._environment["CUDA_VISIBLE_DEVICES"], trial.options["trainer.devices"]))
        if len(started) == 2:
            raise KeyboardInterrupt

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    monkeypatch.setattr(Worker, "submit", submit)
    monkeypatch.setattr("ppm_lightning.training.devices.initialize_device", lambda device: device)
    with simulate_gpu(), mock.patch("torch.cuda.device_count", lambda: 4):
        ppm.attempt("study", study(trainer={"devices": devices}), "--output=out", "--workers=2")
    assert started == [(gpus, len(gpus.split(","))) for gpus in expected_gpus]


@pytest.mark.slow
def test_resuming_with_changed_data_or_options_fails(ppm, study):
    demo_log(60).to_csv("log.csv", index=False)
    base = {"data": ["log.csv"], "tasks": [["next_time"]]}
    ppm("study", study(**base), "--output=out")
    assert "trainer.max_epochs was 2, is 3" in ppm.run_and_expect_error(
        "study", study(**base, trainer={"max_epochs": 3}), "--output=out"
    )
    write_file("base.yaml", "data: {split: kfold}")
    assert "data.split was temporal" in ppm.run_and_expect_error(
        "study", study(**base, config="base.yaml"), "--output=out"
    )
    demo_log(61).to_csv("log.csv", index=False)
    assert "data checksum" in ppm.run_and_expect_error("study", study(**base), "--output=out")
    assert len(assert_each_completed_once(1)) == 1


@pytest.mark.slow
def test_failures_are_recorded_and_stop_nothing_else(ppm, study):
    study(mto=["plugins.Broken", "EW"], learning_rates=[1e30, 0.01])
    ppm("study", "study.yaml", "--output=out")
    reasons = assert_each_completed_once(3)["reason"].dropna()
    assert sorted(reasons.str[:17]) == ["RuntimeError: a b"] * 2 + ["Training diverged"] * 3


@pytest.mark.skipif("forkserver" not in multiprocessing.get_all_start_methods(), reason="there is no fork server")
@pytest.mark.slow
def test_processes_from_the_fork_server_have_garbage_collection_enabled():
    start_fork_server("ppm_lightning.study.trial")
    with multiprocessing.get_context("forkserver").Pool(1) as pool:
        assert pool.apply(gc.isenabled)


@pytest.mark.slow
def test_a_killed_worker_is_replaced(study, start_in_thread):
    study(mto=["plugins.Blocking", "EW"])
    Path("hold").touch()
    command = start_in_thread("--output=out")
    wait_for_blocked_workers()[0].kill()
    Path("hold").unlink()
    command.result(300)
    assert assert_each_completed_once(4)["reason"].dropna().str[:15].tolist() == ["Its worker died"]


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT], ids=lambda signal_number: signal_number.name)
@pytest.mark.slow
def test_a_stopped_study_resumes(ppm, study, start_in_process, signal_number):
    study(mto=["plugins.Blocking", "EW"], seeds=[1, 2])
    Path("hold").touch()
    process = start_in_process("--output=out", "--workers=2")
    workers = wait_for_blocked_workers(2)
    process.send_signal(signal_number)
    process.finish(130 if signal_number == signal.SIGINT else -signal_number)
    wait_until(lambda: not any(worker.is_running() and worker.status() != "zombie" for worker in workers))
    Path("hold").unlink()
    ppm("study", "study.yaml", "--output=out")
    assert assert_each_completed_once(8)["reason"].count() == 2


@pytest.mark.parametrize("kind", ["sqlite", "postgresql"])
@pytest.mark.slow
def test_two_commands_share_a_study_and_one_takes_over_from_the_other(
    ppm, study, start_in_process, start_in_thread, kind
):
    url = get_postgres_url() if kind == "postgresql" else f"sqlite:///{Path('shared.db').absolute()}"
    name = uuid.uuid4().hex
    study(name=name, mto=["plugins.Blocking", "EW"], seeds=[1, 2])
    Path("hold").touch()
    first, second = (
        start_in_process("--output=first", f"--storage={url}"),
        start_in_thread("--output=second", f"--storage={url}"),
    )
    wait_for_blocked_workers(2)
    output = first.kill().output
    Path("hold").unlink()
    output += second.result(300)
    assert assert_each_completed_once(8, "second")["reason"].count() == 1

    output += ppm("report", "elsewhere", f"--storage={url}", f"--name={name}")
    assert read_table("elsewhere/results.csv").equals(read_table("second/results.csv"))
    if password := sqlalchemy.make_url(url).password:
        wrong = url.replace(password, password + "x")
        output += ppm.run_and_expect_error("study", study(), "--output=third", f"--storage={wrong}")
        assert "authentication failed" in output and password not in output
        assert not [path for path in Path().rglob("*") if path.is_file() and password.encode() in path.read_bytes()]


@pytest.mark.slow
def test_a_dropped_connection_loses_no_trial(study, start_in_thread, monkeypatch):
    url, name = get_postgres_url(), uuid.uuid4().hex
    study(name=name, mto=["plugins.Blocking", "EW"])
    Path("hold").touch()
    with monkeypatch.context() as patch:
        patch.setenv("PGAPPNAME", name)
        command = start_in_thread("--output=out", f"--storage={url}")
        wait_for_blocked_workers()
    drop_connections(url, name)
    Path("hold").unlink()
    command.result(300)
    assert len(assert_each_completed_once(4)) == 4


@pytest.mark.slow
def test_a_trial_that_was_taken_over_while_its_connection_was_down_counts_once(
    study, start_in_process, start_in_thread, monkeypatch
):
    url, name = get_postgres_url(), uuid.uuid4().hex
    study(name=name, mto=["plugins.Blocking"])
    Path("hold").touch()
    with monkeypatch.context() as patch:
        patch.setenv("PGAPPNAME", name)
        first = start_in_process("--output=first", f"--storage={url}")
    wait_for_blocked_workers()
    first.send_signal(signal.SIGSTOP)
    drop_connections(url, name)
    second = start_in_thread("--output=second", f"--storage={url}")
    wait_for_blocked_workers(2)
    Path("hold").unlink()
    first.send_signal(signal.SIGCONT)
    first.finish()
    second.result(300)
    for directory in ("first", "second"):
        assert len(assert_each_completed_once(3, directory)) == 4


@pytest.mark.slow
def test_a_trial_can_use_two_processes(ppm, study):
    write_file("base.yaml", "model: {input_dropout: 0}")
    trainer = {"max_epochs": 2, "accelerator": "cpu", "precision": "64-true"}
    ppm("study", study(mto=["UPGrad"], config="base.yaml", trainer=trainer), "--output=one")
    ppm(
        "study",
        study(mto=["UPGrad"], config="base.yaml", trainer=trainer | {"devices": 2, "strategy": "ddp"}),
        "--output=two",
    )
    one, two = (assert_each_completed_once(3, directory) for directory in ("one", "two"))
    assert two["test/loss"].tolist() == pytest.approx(one["test/loss"].tolist(), rel=1e-8)
    assert "devices: 2" in (Path(two["checkpoint"][0]).parents[1] / "config.yaml").read_text()


@pytest.mark.slow
def test_a_search_keeps_to_its_budget_and_prunes(ppm, study):
    space = {"mto": ["EW", "UWSO"], "learning_rates": [1e-6, 0.03], "trainer": {"max_epochs": 8}}
    ppm("study", study(**space, search={"trials": 4}), "--output=out")
    output = ppm("study", study(**space, search={"trials": 12}), "--output=out")
    trials = read_table("out/trials.csv")
    assert len(trials) == trials["learning_rate"].nunique() == 12
    assert set(trials["state"]) == {"COMPLETE", "PRUNED"}
    assert trials.loc[trials["val/loss"].idxmin(), "checkpoint"] in output
    importances = query_dashboard("study/claims/next_activity+remaining_time", "/param_importances")[
        "param_importances"
    ][0]
    assert {"mto", "model.learning_rate", "model.input_dropout"} <= {entry["name"] for entry in importances}
    ppm("report", "out")
    assert "another kind" in ppm.run_and_expect_error("study", study(**space), "--output=out")


@pytest.mark.slow
def test_a_search_takes_a_space_a_sampler_and_a_pruner(ppm, study):
    space = {
        "mto.c": {"low": 0.61, "high": 0.62},
        "model.backbone.width": {"low": 4, "high": 12, "step": 4},
        "data.batch_size": [64, 256],
    }
    search = {"trials": 4, "space": space, "sampler": {"RandomSampler": {"seed": 3}}, "pruner": "NopPruner"}
    ppm(
        "study", study(mto=["CAGrad"], search=search, baselines=["counting"], trainer={"max_epochs": 1}), "--output=out"
    )

    # The same sampler proposes the same settings to a plain Optuna study.
    plain = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed=3))
    for trial in load_trials("study/claims/next_activity+remaining_time"):
        expected = plain.ask()
        batch_size = expected.suggest_categorical("data.batch_size", [64, 256])
        c = expected.suggest_float("mto.c", 0.61, 0.62)
        units = expected.suggest_int("model.backbone.width", 4, 12, step=4)
        assert trial.params == expected.params
        config = yaml.safe_load((Path(trial.user_attrs["report"]["checkpoint"]).parents[1] / "config.yaml").read_text())
        assert config["model"]["backbone"]["init_args"] == {"width": units}
        assert (config["mto"]["init_args"]["c"], config["data"]["init_args"]["batch_size"]) == (c, batch_size)
    assert len(plain.trials) == 4
    assert read_table("out/results.csv")["backbone"].tolist() == ["SmallLSTM", "counting", "counting"]


@pytest.mark.slow
def test_the_manuals_plain_optuna_objective(claims):
    manual = (ROOT / "docs" / "studies.md").read_text(encoding="utf-8")
    (source,) = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    write_file("my_log.csv", claims.read_bytes())
    short_source = source.replace("n_trials=20", "n_trials=2").replace('"max_epochs": 50', '"max_epochs": 1')
    first, second = runpy.run_path(write_file("example.py", short_source))["study"].trials
    assert 0 < first.value != second.value > 0


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"backbone": ["CNN"]}, "There is no key 'backbone'. Did you mean 'backbones'?"),
        ({"data": []}, "'data' is empty"),
        ({"seeds": ["x"]}, "'seeds' takes list[int]; got ['x']."),
        ({"search": {"trails": 2}}, "There is no key 'search.trails'. Did you mean 'trials'?"),
        ({"backbones": ["RNN"]}, "CNN, LSTM"),
        ({"mto": ["Best"]}, "'mto' takes one of 'CAGrad'"),
        ({"mto": [{"CAGrad": {"d": 1}}]}, "--mto.c"),
        ({"mto": [{"CAGrad": {"c": [0.5, -1]}}]}, "at least 0"),
        ({"tasks": [["next"]]}, "'next_time'"),
        ({"data": ["Sepsi"]}, "'Sepsis'"),
        ({"data": ["missing.csv"]}, "no such file"),
        ({"seeds": []}, "empty"),
        ({"trainer": {"epochs": 2}}, "max_epochs"),
        ({"grid": {"model.input_dropuot": [0]}}, "model.input_dropout"),
        ({"grid": {"model.input_dropout": [0, 2]}}, "below 1"),
        ({"grid": {"model.backbone.filters": [8]}}, "No model.backbone of this study has"),
        ({"grid": {"data.fold": [0, 1]}}, "split: kfold"),
        ({"grid": {"trainer.devices": [1, 2]}}, "cannot be an axis"),
        ({"grid": {"seed_everything": [1]}, "seeds": [2]}, "Keep one"),
        ({"baselines": ["forest"]}, "boosting"),
        ({"search": {"space": {}}}, "budget"),
        ({"search": {"trials": 2, "sampler": "Best"}}, "'TPESampler'"),
        ({"search": {"trials": 2, "pruner": {"MedianPruner": {"steps": 1}}}}, "'steps'"),
        ({"search": {"trials": 2, "space": {"patience": {"low": 3, "high": 1}}}}, "range such as"),
        ({"search": {"trials": 2, "space": {"model.input_dropout": {"low": 0, "high": 1}}}}, "below 1"),
        ({"search": {"trials": 2, "space": {"data.fold": {"low": 0, "high": 4}}}}, "List its values"),
    ],
)
def test_an_invalid_study_file_fails_before_any_trial(ppm, study, overrides, expected):
    assert expected in ppm.run_and_expect_error("study", study(**overrides), "--output=out")
    assert not Path("out/trials").exists()


@pytest.mark.parametrize(
    ("text", "expected"),
    [("", "a mapping"), ("- Demo", "a mapping"), ("data: [", "Invalid YAML"), ("name: a", "the key 'data'")],
)
def test_a_malformed_study_file_fails_without_naming_a_flag(ppm, text, expected):
    message = ppm.run_and_expect_error("study", write_file("study.yaml", text), "--dry-run")
    assert expected in message and " --" not in message


# The paper's grid has 26 settings beside Scalarization's 9 for two tasks, or 36 for three.
PER_LOG = 3 * 3 * 3 * (3 + 3 * (26 + 9) + (26 + 36))
SIZES = {
    "demo": 42,
    "coverage": 213,
    "evidence": 4 * 3 * 3 * (3 + 5),
    "methods": 9 * 2 * (3 + 17),
    "paper": 9 * PER_LOG,
    "paper_strict": 7 * PER_LOG,
}


@pytest.mark.parametrize("path", sorted(STUDIES.glob("*.yaml")), ids=lambda path: path.stem)
@pytest.mark.slow
def test_the_shipped_studies(ppm, claims, path):
    counted = ppm("study", path, "--dry-run")
    assert "budget" in counted if path.stem == "search" else f" {SIZES[path.stem]:,} trials" in counted
    spec = yaml.safe_load(path.read_text())
    if spec["mto"] == "all" and path.stem != "paper":  # One run of all methods is enough.
        spec["mto"] = ["EW", "CAGrad"]
    methods = sorted(get_builtin_subclasses(MTOMethod)) if spec["mto"] == "all" else spec["mto"]
    spec |= {"data": [{"path": str(claims)}], "tasks": [["next_activity", "next_time"]], "seeds": [1]}
    spec["trainer"] = {"max_epochs": 1, "limit_train_batches": 2, "enable_checkpointing": False}
    spec["config"] = [str(path.parent / name) for name in np.atleast_1d(spec.get("config", []))]
    if "search" in spec:
        spec["search"] |= {"trials": 3, "sampler": {"RandomSampler": {"seed": 0}}}
    else:
        spec |= {"backbones": ["CNN"], "learning_rates": [0.01], "mto_grids": False}
    ppm("study", write_file("cut.yaml", yaml.safe_dump(spec)), "--output=out")
    trials = read_table("out/trials.csv")
    multi = trials[trials["tasks"] == "next_activity+next_time"]
    assert set(trials["state"]) == {"COMPLETE"} and set(multi["mto"]) == set(methods)
    assert multi["test/next_time/mae_days"].gt(0).all()


@pytest.mark.slow
def test_a_study_runs_with_spawned_workers_and_nested_omp_num_threads(ppm, study, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1,1")
    monkeypatch.setattr("ppm_lightning.study.workers.get_process_context", lambda: multiprocessing.get_context("spawn"))
    ppm("study", study(tasks=[["next_time"]], trainer={"max_epochs": 1}), "--output=out")
    assert len(assert_each_completed_once(1)) == 1
