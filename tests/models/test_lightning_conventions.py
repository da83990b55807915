"""What a user of Lightning expects to work."""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pandas as pd
import pytest
import torch
import yaml
from helpers import PPM, load_run_checkpoint, load_weights, read_table, run_subprocess, write_file
from lightning import Trainer, seed_everything
from lightning.pytorch.callbacks import EMAWeightAveraging
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader

import ppm_lightning
from ppm_lightning.components import get_builtin_subclasses
from ppm_lightning.data import CaseDataset, EventLogDataModule, Preprocessor
from ppm_lightning.errors import UserError
from ppm_lightning.inference import Predictor
from ppm_lightning.logs.demo import demo_log
from ppm_lightning.models import CNN, Backbone, MultiTaskModule
from ppm_lightning.mto import PCGrad
from ppm_lightning.tasks import MLPHead, NextTime

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}


def select_trainer_scores(scores):
    """Keep the scores that `Trainer.test` also logs."""
    added_prefixes = ("test/margin/", "test/days_left/", "test/interval")
    return {name: score for name, score in scores.items() if not name.startswith(added_prefixes)}


@pytest.mark.slow
@pytest.mark.parametrize("backbone", get_builtin_subclasses(Backbone))
def test_load_from_checkpoint_gives_the_model_whatever_its_backbone_and_task_order(ppm, claims, backbone):
    tasks = "--model.tasks=[remaining_time,next_time,next_activity]"
    run = ppm.fit(".", f"--data.path={claims}", f"--model.backbone={backbone}", tasks, "--refit=false")
    best = run / "checkpoints" / "best.ckpt"
    ppm("predict", "--ckpt_path", best, "--output=out.parquet")
    module = MultiTaskModule.load_from_checkpoint(best, learning_rate=0.5)
    pd.testing.assert_frame_equal(Predictor.from_module(module).predict(claims), pd.read_parquet("out.parquet"))
    assert module.learning_rate == 0.5

    in_default_order = MultiTaskModule(get_builtin_subclasses(Backbone)[backbone]())
    (scores,) = Trainer(**QUIET).test(in_default_order, EventLogDataModule(claims), ckpt_path=best, verbose=False)
    assert scores == pytest.approx(select_trainer_scores(ppm_lightning.load(best).test()), rel=1e-5)


@pytest.mark.slow
def test_a_method_among_the_callbacks_is_the_runs_method(ppm, claims):
    as_callback = ppm.fit(".", f"--data.path={claims}", "--trainer.callbacks+=ppm_lightning.mto.PCGrad")
    assert torch.equal(load_weights(as_callback), load_weights(ppm.fit(".", f"--data.path={claims}", "--mto=PCGrad")))
    assert not torch.equal(load_weights(as_callback), load_weights(ppm.fit(".", f"--data.path={claims}")))
    assert "one MTO method" in ppm.run_and_expect_error(
        "fit", f"--data.path={claims}", "--mto=UW", "--trainer.callbacks+=PCGrad"
    )


@pytest.mark.slow
def test_fitting_on_a_second_log_is_a_warm_start():
    seed_everything(0)
    first, model = demo_log(300), MultiTaskModule()
    second = demo_log(300, seed=1).replace({"Pay claim": "Transfer"}).assign(case_id=lambda log: "b" + log["case_id"])
    Trainer(max_epochs=8, **QUIET).fit(model, EventLogDataModule(first, batch_size=64))
    (_, cold_loss), *_, (_, learnt_loss) = model.history["train/loss"]
    data, trainer = EventLogDataModule(second, batch_size=64), Trainer(max_epochs=4, **QUIET)
    trainer.fit(model, data)

    cases = [set(data.dataset(part, model.preprocessor).timeline.case_id) for part in data.split]
    assert list(map(len, cases)) == [192, 48, 60] and len(set.union(*cases)) == 300
    assert model.history["train/loss"][0][1] < (cold_loss + learnt_loss) / 2
    assert "Transfer" in set(Predictor.from_module(model).predict(second.groupby("case_id").head(4))["next_activity"])
    assert len(EventLogDataModule(first).dataset("test", model.preprocessor)) == 60  # It still knows what it learnt.


@pytest.mark.slow
def test_threads_share_a_model(trained, claims):
    model, log, intervals = ppm_lightning.load(trained), pd.read_csv(claims).tail(200), [0.5, 0.9]
    alone = [model.predict(log, interval=interval) for interval in intervals]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda n: model.predict(log, interval=intervals[n % 2]), range(60)))
    assert not alone[0].equals(alone[1]) and all(table.equals(alone[n % 2]) for n, table in enumerate(together))


@pytest.mark.slow
def test_an_optimiser_and_a_schedule_are_used_and_resumed(ppm, claims):
    options = [f"--data.path={claims}", "--optimizer=SGD", "--optimizer.lr=0.04", "--optimizer.momentum=0.5"]
    options += ["--lr_scheduler=ExponentialLR", "--lr_scheduler.gamma=0.5"]
    stopped, uninterrupted = ppm.fit(".", *options, epochs=1), ppm.fit(".", *options, epochs=3)
    (group,) = load_run_checkpoint(uninterrupted)["optimizer_states"][0]["param_groups"]
    assert (group["lr"], group["momentum"]) == (0.005, 0.5)
    ppm("fit", "--ckpt_path", stopped, "--trainer.max_epochs=3")
    assert torch.equal(load_weights(stopped), load_weights(uninterrupted))
    assert torch.equal(
        load_weights(ppm.fit(".", f"--config={uninterrupted / 'config.yaml'}", epochs=3)), load_weights(uninterrupted)
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "rate"),
    [
        (["--optimizer=Adam"], 0.001),
        (["--optimizer=Adam", "--model.learning_rate=0.02"], 0.02),
        (["--lr_scheduler=ReduceLROnPlateau", "--lr_scheduler.monitor=val/loss"], 0.008),
    ],
)
def test_the_learning_rate_that_is_named_applies(ppm, claims, options, rate):
    run = ppm.fit(".", f"--data.path={claims}", *options)
    assert load_run_checkpoint(run)["optimizer_states"][0]["param_groups"][0]["lr"] == rate


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        ["--lr_scheduler=OneCycleLR", "--lr_scheduler.max_lr=0.01", "--lr_scheduler.total_steps=6"],
        ["--trainer.check_val_every_n_epoch=2"],
        ["--trainer.callbacks=[{class_path: EarlyStopping, init_args: {monitor: val/loss}}]"],
    ],
)
def test_options_for_the_first_training_do_not_break_the_refit(ppm, claims, options):
    run = ppm.fit(".", f"--data.path={claims}", *options)
    assert "from refit.ckpt" in ppm("predict", "--ckpt_path", run)


@pytest.mark.slow
def test_clipping_keeps_a_multi_tensor_optimiser(ppm, claims):
    run = ppm.fit(".", f"--data.path={claims}", "--trainer.gradient_clip_val=1", epochs=1)
    assert load_run_checkpoint(run)["optimizer_states"][0]["param_groups"][0]["foreach"]


@pytest.mark.slow
def test_another_logger_and_more_callbacks_share_the_run_directory(ppm, claims):
    loggers = [{"class_path": name, "init_args": {"save_dir": "out"}} for name in ("CSVLogger", "TensorBoardLogger")]
    callbacks = ["LearningRateMonitor", {"class_path": "ModelCheckpoint", "init_args": {"filename": "mine"}}]
    config = write_file(
        "run.yaml", json.dumps({"trainer": {"logger": loggers, "callbacks": callbacks, "max_epochs": 2}})
    )
    ppm("fit", f"--data.path={claims}", f"--config={config}")
    (run,) = Path("out/lightning_logs").iterdir()
    assert {"metrics.csv", "config.yaml", "mine.ckpt", "best.ckpt"} <= {path.name for path in run.rglob("*")}
    ppm("predict", "--ckpt_path", run / "checkpoints" / "mine.ckpt")

    ppm("fit", "--ckpt_path", run, f"--config={config}", "--trainer.max_epochs=3")
    assert list(Path("out/lightning_logs").iterdir()) == [run] and not Path("lightning_logs").exists()
    assert sum(pd.read_csv(path)["val/loss"].count() for path in run.glob("metrics*.csv")) == 3


@pytest.mark.slow
def test_lightnings_weight_averaging_replaces_the_default(claims):
    model = ppm_lightning.fit(claims, trainer={"max_epochs": 2, "callbacks": [EMAWeightAveraging(decay=0.5)]})
    saved = torch.load(model.checkpoint.with_name("best.ckpt"))
    assert "averaging_state" in saved and "RunningAverage" not in saved["callbacks"]
    assert model.validate()["val/loss"] == pytest.approx(json.loads(saved["history"])["val/loss"][-1][1])


@pytest.mark.slow
def test_ckpt_path_in_a_config_and_print_config_on_every_command(ppm, trained):
    config = write_file("test.yaml", f"ckpt_path: {trained}")
    assert "Scored" in ppm("test", "--config", config)
    for command in ("fit", "validate", "test", "predict"):
        assert yaml.safe_load(ppm(command, "--print_config"))["trainer"]["accelerator"] == "auto"
        stored = yaml.safe_load(ppm(command, "--config", config, "--print_config"))
        assert stored["data"]["init_args"]["batch_size"] == 64
    for command in (
        ["inspect", "Demo"],
        ["convert", "Demo", "a.csv"],
        ["report", "."],
        ["study", "a"],
        ["outcome", "a"],
    ):
        assert yaml.safe_load(ppm(*command, "--print_config"))


def test_tensorboard_shows_the_hyperparameters(trained):
    events = EventAccumulator(str(trained)).Reload()
    shown = events.PluginTagToContent("hparams")["_hparams_/session_start_info"]
    assert all(name in shown for name in (b"model.learning_rate", b"model.backbone.width", b"mto", b"data.batch_size"))
    assert events.Scalars("hp/best_val_loss")[-1].value == min(event.value for event in events.Scalars("val/loss"))


@pytest.mark.slow
def test_plain_dataloaders_and_a_plain_trainers_checkpoint(ppm, claims):
    seed_everything(0)
    data, model = EventLogDataModule(claims), MultiTaskModule(CNN())
    train, validation, test = (
        DataLoader(dataset, batch_size=8, shuffle=part == "train", collate_fn=dataset.collate)
        for part in ("train", "validation", "test")
        for dataset in [data.dataset(part)]
    )
    trainer = Trainer(max_epochs=6, **QUIET)
    trainer.fit(model, train, validation)
    (scores,) = trainer.test(model, test, verbose=False)
    assert scores["test/next_activity/accuracy"] > 0.75

    saved = trainer.checkpoint_callback.best_model_path
    assert select_trainer_scores(ppm_lightning.load(saved).test(claims)) == pytest.approx(scores, rel=1e-4)
    ppm("predict", "--ckpt_path", saved, f"--data.path={claims}", "--output=out.csv")
    assert read_table("out.csv")["remaining_time_days_high"].count() == 250
    with pytest.raises(UserError, match="not encoded for this model"):
        trainer.test(model, EventLogDataModule(demo_log(90)).test_dataloader())


@pytest.mark.slow
def test_fit_takes_objects_wherever_it_takes_names(ppm, claims):
    tasks = ["next_activity", NextTime(head=MLPHead(8), loss=torch.nn.HuberLoss(delta=0.5))]
    model = ppm_lightning.fit(
        data=EventLogDataModule(claims, batch_size=99),
        model={"backbone": CNN(16), "tasks": tasks},
        mto=PCGrad(),
        optimizer=partial(torch.optim.SGD, lr=0.1),
        trainer={"max_epochs": 2},
    )
    run = model.checkpoint.parents[1]
    again = ppm.fit(".", f"--config={run / 'config.yaml'}")
    first, second = (load_run_checkpoint(each)["hyper_parameters"] for each in (run, again))
    assert first | {"optimizer": "SGD"} == second | {"optimizer": second["optimizer"]["class_path"][-3:]}
    assert (
        load_run_checkpoint(again)["options"]["mto"] == "PCGrad"
        and load_run_checkpoint(again)["options"]["data.batch_size"] == 99
    )
    assert load_run_checkpoint(run)["state_dict"]["network.heads.next_time.layers.0.weight"].shape == (8, 128)
    assert ppm_lightning.load(run).validate() == model.validate()
    assert model.validate()["val/loss"] == pytest.approx(
        min(x for _, x in json.loads(load_run_checkpoint(run)["history"])["val/loss"])
    )


def test_a_replaced_loss_is_the_one_that_is_reported(claims):
    task = NextTime(loss=torch.nn.MSELoss())
    model = ppm_lightning.fit(claims, model={"tasks": [task], "scale_time_losses": False}, trainer={"max_epochs": 3})
    scores = model.validate()
    assert scores["val/loss"] > scores["val/next_time/mae_days"] ** 2 > 0
    assert scores["val/loss"] != pytest.approx(scores["val/next_time/mae_days"], rel=0.05)


def test_a_preprocessor_works_alone_and_names_its_features():
    log = demo_log(60).assign(cost=1.5)
    preprocessor = Preprocessor(attributes=["cost"]).fit(log)
    dataset, names = CaseDataset(preprocessor.transform(log.head(5)), preprocessor), preprocessor.feature_names
    assert names["numbers"] == ["elapsed", "gap", "hour", "attribute:cost"]
    assert (dataset.codes.shape[1], dataset.numbers.shape[1]) == (len(names["codes"]), 4)


@pytest.mark.slow
def test_one_batch_is_one_batch_whatever_was_imported_first(claims):
    code = "from typing import Optional, Union; Optional[Union[float, int]]; from ppm_lightning.cli import main; main()"
    limits = ["--trainer.limit_train_batches=1", "--trainer.max_epochs=2", "--trainer.log_every_n_steps=0"]
    run_subprocess(sys.executable, "-c", code, "fit", f"--data.path={claims}", "--data.batch_size=64", *limits)
    assert load_run_checkpoint("lightning_logs/version_0")["global_step"] == 2


@pytest.mark.slow
def test_a_limited_evaluation_samples_cases_of_all_lengths(ppm):
    run = ppm.fit(".", "--data=Demo", epochs=1)
    demo_log(4000, seed=1).assign(case_id=lambda log: "b" + log["case_id"]).to_csv("new.csv", index=False)
    lengths = []
    for limit in ("1.0", "2"):
        ppm("test", "--ckpt_path", run, "--data.path=new.csv", "--output=out", f"--trainer.limit_test_batches={limit}")
        lengths.append(read_table("out/test_predictions.csv").groupby("case_id").size())
    assert len(lengths[1]) < len(lengths[0]) / 5 and lengths[1].mean() == pytest.approx(lengths[0].mean(), rel=0.1)


@pytest.mark.slow
def test_a_config_is_utf_8_in_any_locale(claims):
    pd.read_csv(claims).replace({"Close claim": "Schließen"}).to_csv("log.csv", index=False)
    write_file("run.yaml", "data: {path: log.csv, end_activities: [Schließen]}\ntrainer: {max_epochs: 1}")
    legacy = os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    run_subprocess(*PPM, "fit", "--config", "run.yaml", env=legacy)
    assert load_run_checkpoint("lightning_logs/version_0")["options"]["data.end_activities"] == ["Schließen"]


@pytest.mark.slow
def test_a_compiled_module_trains_as_the_eager_one_does(few_claims):
    losses = []
    for backend in (None, "eager"):
        seed_everything(0)
        module, data = MultiTaskModule(input_dropout=0), EventLogDataModule(few_claims)
        trainer = Trainer(max_epochs=2, num_sanity_val_steps=0, enable_checkpointing=False, **QUIET)
        trainer.fit(torch.compile(module, backend=backend) if backend else module, datamodule=data)
        losses.append(dict(module.history["val/loss"]))
    assert len(losses[0]) == 2 and losses[1] == pytest.approx(losses[0], rel=1e-4)
