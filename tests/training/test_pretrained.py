"""`pretrained`, `freeze` and warm starts."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
import yaml
from helpers import load_run_checkpoint, load_weights, write_file
from manual import read_example, run_example

import ppm_lightning
from ppm_lightning.errors import UserError
from ppm_lightning.logs.demo import demo_log
from ppm_lightning.models import MultiTaskModule

ONE_EPOCH = {"trainer": {"max_epochs": 1}, "refit": False}
NO_TRAINING = {"learning_rate": 1e-12}


def make_other_log(case_count=250, slowdown=1):
    log = demo_log(case_count, seed=1)
    start = log["timestamp"].min()
    return log.assign(case_id="b" + log["case_id"], timestamp=start + (log["timestamp"] - start) * slowdown)


def select_weights(run, name, prefix):
    state = load_run_checkpoint(run, name)["state_dict"]
    return torch.cat([tensor.flatten() for key, tensor in state.items() if key.startswith(f"network.{prefix}")])


@pytest.mark.slow
def test_the_manuals_example_keeps_the_backbone_in_both_models(ppm):
    make_other_log(70).replace({"Pay claim": "Transfer"}).to_csv("orders.csv", index=False)
    run_example(ppm, "transfer.md", "transfer.sh", "--trainer.max_epochs=1")
    source, run = Path("lightning_logs/version_0"), Path("lightning_logs/version_1")
    for name in ("best", "refit"):
        assert torch.equal(select_weights(run, name, "backbone"), select_weights(source, "refit", "backbone"))
        assert not torch.equal(select_weights(run, name, "join"), select_weights(source, "refit", "join"))
        assert str(source) not in str(load_run_checkpoint(run, name)["options"])
    assert yaml.safe_load((run / "config.yaml").read_text())["pretrained"].endswith("refit.ckpt")
    activities = ppm_lightning.load(run).predictor.preprocessor.encoder.activities
    assert "Transfer" in activities and "Pay claim" not in activities


@pytest.mark.slow
def test_weights_follow_their_names_when_the_codes_change(claims):
    log = pd.read_csv(claims)
    first_case = log["case_id"] == log["case_id"][0]
    changed = log.assign(activity=log["activity"].mask(log.index == 1, "A new activity, which sorts first"))
    changed["resource"] = log["resource"].mask(log.index == 1, "A new resource")
    options = {"data": {"context": False}, "model": {"follow_drift": False}}
    source = ppm_lightning.fit(log, **options, trainer={"max_epochs": 6}, refit=False)
    options["model"] |= NO_TRAINING
    model = ppm_lightning.fit(changed, pretrained=source.checkpoint, **options, **ONE_EPOCH)
    prefixes = log[~first_case].groupby("case_id").head(3)
    actual, expected = (each.predict(prefixes).set_index("case_id") for each in (model, source))
    assert (actual["next_activity"] == expected["next_activity"]).mean() > 0.97
    assert actual["days_left"].corr(expected["days_left"]) > 0.95


@pytest.mark.slow
@pytest.mark.parametrize("is_warm_start", [False, True])
def test_a_slower_log_gets_its_own_time_bins_and_date_order(trained, is_warm_start):
    log, start = make_other_log(slowdown=20), trained / "checkpoints" / "best.ckpt"
    log.assign(timestamp=log["timestamp"].dt.strftime("%d/%m/%Y %H:%M")).to_csv("slow.csv", index=False)
    options = {"model": MultiTaskModule.load_from_checkpoint(start)} if is_warm_start else {"pretrained": start}
    model = ppm_lightning.fit("slow.csv", **options, trainer={"max_epochs": 2}, refit=False)
    assert 0.65 < model.test()["test/remaining_time/interval_coverage"] < 0.97
    assert yaml.safe_load((model.checkpoint.parents[1] / "config.yaml").read_text())["pretrained"] == str(start)
    ambiguous = log.head(1).assign(timestamp="03/04/2090 10:00")
    assert model.predict(ambiguous)["last_event_time"][0].month == 4


@pytest.mark.slow
def test_a_warm_start_does_not_impose_the_first_logs_date_order():
    first, second = (
        log.assign(timestamp=log["timestamp"].dt.strftime(f"{order}/%Y %H:%M"))
        for log, order in ((demo_log(150), "%m/%d"), (make_other_log(150), "%d/%m"))
    )
    module = MultiTaskModule.load_from_checkpoint(ppm_lightning.fit(first, **ONE_EPOCH).checkpoint)
    model = ppm_lightning.fit(second, model=module, **ONE_EPOCH)
    assert model.predict(second.head(1).assign(timestamp="03/04/2090 10:00"))["last_event_time"][0].month == 4


def test_other_tasks_attributes_and_an_ensemble_start_from_the_weights(trained):
    model = ppm_lightning.fit(
        make_other_log().assign(cost=1.5),
        pretrained=trained,
        freeze="shared",
        ensemble_size=2,
        data={"attributes": ["cost"], "outcome": {"contains": "Pay claim"}},
        model={"tasks": ["next_activity", "outcome"], **NO_TRAINING},
        mto="PCGrad",
        **ONE_EPOCH,
    )
    assert model.test()["test/next_activity/accuracy"] > 0.7
    run = model.checkpoint.parents[1]
    assert torch.equal(select_weights(run, "best", "members.1.join"), select_weights(trained, "refit", "join"))


@pytest.mark.slow
def test_cases_that_the_pretrained_model_learnt_are_not_scored(ppm, trained, claims):
    run = ppm.fit(".", f"--data.path={claims}", f"--pretrained={trained}", "--refit=false", epochs=1)
    ppm.run_and_expect_error("test", "--ckpt_path", run)
    other_process = pd.read_csv(claims).assign(activity=lambda log: "other " + log["activity"])
    scores = ppm_lightning.fit(other_process, pretrained=trained, **ONE_EPOCH).test()
    assert scores["test/prefixes"] == ppm_lightning.load(trained).test()["test/prefixes"]


def test_a_backtest_rejects_a_model_that_was_pretrained_on_its_future(claims):
    source = ppm_lightning.fit(claims, **ONE_EPOCH).checkpoint
    with pytest.raises(UserError, match="would leak their future"):
        ppm_lightning.backtest(claims, pretrained=source, moments=1, **ONE_EPOCH)
    assert len(ppm_lightning.backtest(make_other_log(), pretrained=source, moments=1, **ONE_EPOCH).cases)


@pytest.mark.slow
def test_a_resumed_run_keeps_its_frozen_weights_and_its_refits_start(ppm, trained, few_claims):
    options = [f"--data.path={few_claims}", f"--pretrained={trained}", "--freeze=backbone"]
    stopped, uninterrupted = ppm.fit(".", *options, epochs=1), ppm.fit(".", *options, epochs=2)
    moved = shutil.copy(stopped / "checkpoints" / "last.ckpt", "moved.ckpt")
    ppm("fit", "--ckpt_path", stopped, "--trainer.max_epochs=2")
    for name in ("last", "refit"):
        assert torch.equal(load_weights(stopped, name), load_weights(uninterrupted, name))
    assert "Set --pretrained again" in ppm.run_and_expect_error("fit", "--ckpt_path", moved, options[0])


def test_the_architecture_is_the_pretrained_runs(ppm, few_claims, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    write_file("my_backbone.py", read_example("extending.md", "my_backbone.py"))
    options, backbone = [f"--data.path={few_claims}", "--refit=false"], "--model.backbone=my_backbone.GRU"
    source = ppm.fit(".", *options, backbone, "--model.backbone.width=8", "--model.skip_path=false", epochs=1)
    options.append(f"--pretrained={source}")
    stored = load_run_checkpoint(ppm.fit(".", *options, backbone, epochs=1))["hyper_parameters"]
    assert (stored["backbone"]["init_args"], stored["skip_path"]) == ({"width": 8}, False)
    assert "name it again" in ppm.run_and_expect_error("fit", *options)
    assert "GRU(width=8); got GRU(width=9)" in ppm.run_and_expect_error(
        "fit", *options, backbone, "--model.backbone.width=9"
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [({"freeze": "backbone"}, "random weights"), ({"pretrained": "missing"}, "no checkpoint")],
)
def test_invalid_options_are_rejected(claims, options, message):
    with pytest.raises(UserError, match=message):
        ppm_lightning.fit(claims, **options)
