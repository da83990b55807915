"""Training through `ppm fit`."""

import itertools
import json
from pathlib import Path

import pandas as pd
import pytest
import torch
from helpers import ROOT, load_run_checkpoint, load_weights, make_log, read_table
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from ppm_lightning.data import EventLogDataModule
from ppm_lightning.inference import Predictor
from ppm_lightning.logs.catalog import NAMED_LOGS
from ppm_lightning.logs.demo import demo_log
from ppm_lightning.models import MultiTaskModule

TASKS = ["next_activity", "next_time", "remaining_time"]


@pytest.mark.parametrize(
    "tasks", [subset for size in (1, 2, 3) for subset in itertools.combinations(TASKS, size)], ids="+".join
)
@pytest.mark.slow
def test_every_task_combination(ppm, claims, tasks):
    run = ppm.fit(".", f"--data.path={claims}", f"--model.tasks=[{','.join(tasks)}]")
    ppm("test", "--ckpt_path", run)
    ppm("predict", "--ckpt_path", run)
    scores = json.loads((run / "metrics.json").read_text())
    expected = {*tasks, "prefixes", "open_cases", "loss", "baseline", "margin", "interval"}
    assert {name.split("/")[1] for name in scores} == expected | ({"days_left"} if "remaining_time" in tasks else set())
    columns = " ".join(read_table(run / "predictions.csv"))
    assert [task for task in TASKS if task in columns] == list(tasks)


def test_the_papers_time_losses_are_in_days(ppm, claims):
    run = ppm.fit(".", f"--config={ROOT / 'configs/paper/paper.yaml'}", f"--data.path={claims}", epochs=1)
    ppm("test", "--ckpt_path", run)
    scores = json.loads((run / "metrics.json").read_text())
    assert scores["test/remaining_time/loss"] == pytest.approx(scores["test/remaining_time/mae_days"], rel=1e-4)


@pytest.mark.slow
def test_a_seed_or_a_saved_config_gives_the_same_run(ppm, claims):
    first = ppm.fit(".", f"--data.path={claims}", "--model.backbone=CNN", "--mto=RLW", "--refit=false")
    assert torch.equal(load_weights(first), load_weights(ppm.fit(".", f"--config={first / 'config.yaml'}")))
    assert not torch.equal(
        load_weights(first), load_weights(ppm.fit(".", f"--config={first / 'config.yaml'}", "--seed_everything=1"))
    )


def test_test_cases_do_not_affect_training(ppm):
    log = demo_log(100)
    # Some training cases stop early, so that whether they are open could depend on when the log ends.
    log = log[
        ~(log["case_id"].between("claim-0058", "claim-0064") & log["activity"].isin(["Pay claim", "Close claim"]))
    ]
    log = log.assign(cost=log.index % 5)
    log.to_csv("a.csv", index=False)
    is_test = log["case_id"] > "claim-0080"
    log.loc[is_test, ["activity", "resource", "cost"]] = "other", "stranger", 10**6
    log.loc[is_test, "timestamp"] += pd.to_timedelta(log.index[is_test], unit="D")
    log.to_csv("b.csv", index=False)
    a, b = (ppm.fit(".", f"--data.path={name}.csv", "--data.attributes=[cost]") for name in "ab")
    assert torch.equal(load_weights(a), load_weights(b))
    assert load_run_checkpoint(a)["history"] == load_run_checkpoint(b)["history"]


@pytest.mark.slow
def test_early_stopping_keeps_the_best_epoch_and_a_finished_run_stays_finished(ppm, claims):
    options = ["--patience=2", "--min_improvement=0", "--model.learning_rate=0.05", "--refit=false"]
    run = ppm.fit(".", f"--data.path={claims}", *options, epochs=80)
    losses = [loss for _, loss in json.loads(load_run_checkpoint(run)["history"])["val/loss"]]
    best = losses.index(min(losses))
    assert (load_run_checkpoint(run, "best")["epoch"], len(losses)) == (best, best + 3)
    before = load_weights(run)
    ppm("fit", "--ckpt_path", run / "checkpoints" / "last.ckpt")
    assert torch.equal(load_weights(run), before)


@pytest.mark.slow
def test_resuming_keeps_the_options_and_the_run_directory(ppm, claims, monkeypatch):
    options = [
        f"--data.path={claims}",
        "--data.batch_size=99",
        "--model.backbone=Transformer",
        "--model.backbone.layers=1",
        "--refit=false",
    ]
    options += ["--mto=CAGrad", "--mto.c=0.2", "--trainer.gradient_clip_val=0.1", "--seed_everything=true"]
    stopped = ppm.fit(".", *options, epochs=1).absolute()
    uninterrupted = ppm.fit(".", f"--config={stopped / 'config.yaml'}", epochs=3).absolute()
    monkeypatch.chdir(uninterrupted)
    ppm("fit", "--ckpt_path", stopped / "checkpoints" / "last.ckpt", "--trainer.max_epochs=3")
    assert torch.equal(load_weights(stopped), load_weights(uninterrupted))
    assert torch.equal(load_weights(stopped, "best"), load_weights(uninterrupted, "best"))
    assert not Path("lightning_logs").exists()


@pytest.mark.slow
def test_a_run_stopped_by_max_steps_has_checkpoints_and_resumes(ppm, claims):
    run = ppm.fit(".", f"--data.path={claims}", "--data.batch_size=64", "--trainer.max_steps=3")
    assert load_run_checkpoint(run, "best")["global_step"] == 3
    ppm("fit", "--ckpt_path", run, "--trainer.max_steps=-1")
    assert load_run_checkpoint(run)["epoch"] == 1


def test_a_batch_without_targets_is_skipped(ppm):
    cases = {n: [("a", n)] if n % 2 else [("a", n), ("b", n + 0.5)] for n in range(50)}
    make_log(cases).to_csv("log.csv", index=False)
    options = ["--model.tasks=[next_time]", "--data.batch_size=2", "--data.end_activities=all"]
    saved = load_run_checkpoint(ppm.fit(".", "--data.path=log.csv", *options, epochs=1))
    assert (saved["global_step"], saved["optimizer_states"][0]["state"][0]["step"]) == (8 + 16, 16)


@pytest.mark.parametrize("gap", [1 / 86_400, 1, 400])
@pytest.mark.slow
def test_a_deterministic_process_is_learnt_at_any_time_scale(ppm, gap):
    make_log({n: [(step, n + gap * i) for i, step in enumerate("abcd")] for n in range(60)}).to_csv(
        "log.csv", index=False
    )
    options = ["--data.batch_size=16", "--data.end_activities=d", "--refit=false"]
    run = ppm.fit(".", "--data.path=log.csv", *options, epochs=15)
    ppm("test", "--ckpt_path", run)
    scores = json.loads((run / "metrics.json").read_text())
    assert scores["test/next_activity/accuracy"] == 1
    assert max(scores[f"test/{task}/mae_days"] for task in TASKS[1:]) < 0.2 * gap + 1e-6


def test_tensorboard_has_each_tasks_curves_and_a_layout(trained):
    events = EventAccumulator(str(trained)).Reload()
    per_task = ["train/{}/loss", "val/{}/loss", "mto/weight/{}", "mto/gradient_norm/{}"]
    expected = {tag.format(task) for tag in per_task for task in TASKS}
    expected |= {"val/next_activity/accuracy", "val/next_time/mae_days", "mto/gradient_cosine/next_time-remaining_time"}
    assert expected <= set(events.Tags()["scalars"])
    assert [event.step for event in events.Scalars("val/loss")] == list(range(12))
    assert [event.value for event in events.Scalars("mto/weight/next_time")] == [1] * 12
    assert events.Tags()["tensors"] == ["custom_scalars__config__"]


@pytest.mark.parametrize(
    ("arguments", "fragments"),
    [
        (["--data.path=missing.csv"], ["missing.csv", "no such file"]),
        (["--mto=Best"], ["Best", "CAGrad", "UWSO"]),
        (["--mto=CAGrad", "--mto.alpha=1"], ["--mto.alpha", "--mto.c"]),
        (["--mto=CAGrad", "--mto.c=-1"], ["--mto.c must be at least 0"]),
        (["--mto=Scalarization", "--mto.weights=[1,2]"], ["each of the 3 tasks"]),
        (["--model.backbone=RNN"], ["CNN, LSTM"]),
        (["--model.tasks=[outcom]"], ["'next_activity'"]),
        (["--data=Sepsi"], ["Sepsis"]),
        (["--data.spilt=strict"], ["Did you mean --data.split?"]),
        (["--data.split=random"], ["'temporal', 'strict', 'kfold'"]),
        (["--data.timezone=Mars"], ["Europe/Berlin"]),
        (["--data.end_activities=Done"], ["'Done'", "'Close claim'"]),
        (["--trainer.epochs=3"], ["--trainer.max_epochs"]),
        (["--trainer.precision=bf16-true"], ["bf16-mixed"]),
        (["--trainer.limit_val_batches=0"], ["validation"]),
        (["--mto=PCGrad", "--trainer.accumulate_grad_batches=2"], ["PCGrad", "--data.batch_size"]),
        (["--ckpt_path=missing.ckpt"], ["no checkpoint"]),
        (["--patiense=3"], ["no option --patiense", "Did you mean --patience?"]),
        (["--step_budget=0"], ["step_budget", "must be >= 1 or null; got 0"]),
        (["--refit_length=long"], ["--refit_length", "'budget', 'best_epoch'"]),
    ],
)
def test_an_invalid_option_gives_a_short_error_and_no_run_directory(ppm, claims, arguments, fragments):
    message = ppm.run_and_expect_error("fit", f"--data.path={claims}", *arguments)
    assert all(fragment in message for fragment in fragments), message
    assert list(Path().iterdir()) == []


def test_divergence_is_reported(ppm, claims):
    assert "Lower --model.learning_rate" in ppm.run_and_expect_error(
        "fit", f"--data.path={claims}", "--model.learning_rate=1e30"
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(NAMED_LOGS))
def test_every_named_log(ppm, name):
    """Each runs on a substitute file, which has the columns that the log's defaults name."""
    defaults = NAMED_LOGS[name].defaults
    extra = [*defaults.get("attributes", []), *filter(None, [defaults.get("resource_column")]), "lifecycle:transition"]
    demo_log(60).assign(**dict.fromkeys(extra, "x")).to_csv("log.csv", index=False)
    run = ppm.fit(".", f"--data={name}", "--data.path=log.csv", "--refit=false", epochs=1)
    ppm("test", "--ckpt_path", run)
    ppm("predict", "--ckpt_path", run)
    prefix_count = json.loads((run / "metrics.json").read_text())["test/prefixes"]
    assert prefix_count == len(read_table(run / "test_predictions.csv"))
    assert read_table(run / "predictions.csv")["next_activity"].count() == 60


def test_each_checkpoint_has_the_calibration_of_its_own_weights(ppm, claims):
    options = ["--patience=1", "--min_improvement=0", "--model.learning_rate=0.1", "--model.average_weights=false"]
    run = ppm.fit(".", f"--data.path={claims}", *options, "--refit=false", epochs=30)
    assert load_run_checkpoint(run, "best")["epoch"] < load_run_checkpoint(run)["epoch"]
    for name in ("best", "last"):
        module = MultiTaskModule.load_from_checkpoint(run / "checkpoints" / f"{name}.ckpt")
        stored = Predictor.from_module(module).predict(claims)
        module.calibrate(EventLogDataModule(claims).dataset("validation", module.preprocessor))
        pd.testing.assert_frame_equal(Predictor.from_module(module).predict(claims), stored)
