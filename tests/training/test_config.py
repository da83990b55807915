"""`RunConfig`, the shipped configs, and the migration of stored ones."""

import dataclasses
import json

import pytest
import yaml
from helpers import ROOT, read_table, write_file

import ppm_lightning
from ppm_lightning.errors import UserError
from ppm_lightning.logs.demo import demo_log
from ppm_lightning.training.config import format_config
from ppm_lightning.training.parser import read_config_options, resolve_config

CONFIGS = sorted(path for path in (ROOT / "configs").rglob("*.yaml") if path.parent.name not in ("studies", "outcome"))
BUDGET_RECIPE, EARLY_STOPPING_RECIPE = (320, "budget", True), (None, "best_epoch", False)


def load_config(path):
    return resolve_config(read_config_options(path))


def get_recipe(config):
    return config.step_budget, config.refit_length, config.model["rate_multipliers"]


def read_stored_config(version):
    return yaml.safe_load((ROOT / f"tests/fixtures/format_{version}/run/config.yaml").read_text())


def test_a_config_is_frozen_and_survives_a_round_trip():
    config = resolve_config({"model.backbone": "CNN", "model.backbone.layers": 1, "mto": "CAGrad", "step_budget": 9})
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.patience = 1
    text = format_config(config.to_options())
    assert yaml.safe_load(text)["config_version"] == 3
    assert load_config(write_file("config.yaml", text)) == config


@pytest.mark.parametrize(
    "options",
    [{}, {"model.backbone": "CNN"}, {"model.distributions": False}, {"optimizer": "SGD"}, {"lr_scheduler": "LinearLR"}],
    ids=str,
)
def test_the_default_recipe_does_not_depend_on_other_options(options):
    config = resolve_config(options)
    assert get_recipe(config) == BUDGET_RECIPE and config.refit_in_parallel


@pytest.mark.parametrize("name", ["paper/paper.yaml", "plain.yaml"])
def test_the_comparison_configs_stop_early_and_have_one_learning_rate(name):
    assert get_recipe(load_config(ROOT / "configs" / name)) == EARLY_STOPPING_RECIPE


@pytest.mark.parametrize(
    ("changes", "model_changes", "expected"),
    [
        ({}, {}, BUDGET_RECIPE),
        ({}, {"backbone": {"class_path": "ppm_lightning.models.CNN"}}, EARLY_STOPPING_RECIPE),
        ({}, {"distributions": False}, EARLY_STOPPING_RECIPE),
        ({"optimizer": {"class_path": "torch.optim.SGD"}}, {}, EARLY_STOPPING_RECIPE),
        ({"lr_scheduler": {"class_path": "torch.optim.lr_scheduler.LinearLR"}}, {}, EARLY_STOPPING_RECIPE),
    ],
)
def test_a_config_of_format_2_keeps_its_recipe(ppm, changes, model_changes, expected):
    stored = read_stored_config(2) | changes
    stored["model"] |= model_changes
    path = write_file("config.yaml", yaml.safe_dump(stored))
    assert get_recipe(load_config(path)) == expected
    printed = write_file("printed.yaml", ppm("fit", "--config", path, "--print_config"))
    assert load_config(printed) == load_config(path)


def test_a_config_of_format_1_keeps_its_recipe():
    config = load_config(write_file("config.yaml", yaml.safe_dump(read_stored_config(1))))
    assert get_recipe(config) == EARLY_STOPPING_RECIPE
    assert (config.refit, config.min_improvement, config.model["distributions"]) == (False, 0, False)


@pytest.mark.parametrize(
    ("arguments", "width"), [({"units": 8}, 8), ({"units": 8, "width": None}, 8), ({"units": 64, "width": 5}, 5)]
)
def test_the_stored_size_of_small_lstm_becomes_its_width(arguments, width):
    stored = read_stored_config(2)
    stored["model"]["backbone"]["init_args"] = arguments
    assert load_config(write_file("config.yaml", yaml.safe_dump(stored))).model["backbone"]["init_args"] == {
        "width": width
    }


def test_a_config_of_a_newer_version_is_rejected(ppm):
    path = write_file("config.yaml", "config_version: 4\nnew_option: 1")
    assert "got 4. Upgrade" in ppm.run_and_expect_error("fit", "--config", path)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"data": {"spilt": "strict"}}, "Did you mean `data.split`?"),
        ({"patience": "long"}, "`patience` takes int; got long"),
        ({"mto": "Best"}, "`mto` cannot be Best"),
    ],
)
def test_an_error_in_python_names_the_parameter_and_no_flag(options, expected):
    with pytest.raises(UserError) as caught:
        ppm_lightning.fit("log.csv", **options)
    assert expected in str(caught.value) and "--" not in str(caught.value)


@pytest.mark.slow
@pytest.mark.parametrize("config", CONFIGS, ids=lambda path: path.stem)
def test_every_shipped_config(ppm, config):
    demo_log(60).to_csv("log.csv", index=False)
    on_one_cpu = ["--trainer.accelerator=cpu", "--trainer.devices=1", "--trainer.strategy=auto"]
    run = ppm.fit(".", f"--config={config}", "--data.path=log.csv", *on_one_cpu, "--refit=false", epochs=1)
    ppm("test", "--ckpt_path", run)
    ppm("predict", "--ckpt_path", run, "--config", run / "config.yaml")
    prefix_count = json.loads((run / "metrics.json").read_text())["test/prefixes"]
    assert prefix_count == len(read_table(run / "test_predictions.csv"))
    assert read_table(run / "predictions.csv")["next_activity"].count() == 60


@pytest.mark.parametrize(
    ("name", "sizes"),
    {
        "LSTM": {"width": 128, "layers": 2},
        "CNN": {"filters": 64, "layers": 3, "kernel": 3},
        "Transformer": {"width": 128, "layers": 2, "heads": 8, "feed_forward": 512},
    }.items(),
)
def test_a_backbone_has_the_papers_sizes_however_it_is_chosen(ppm, name, sizes):
    write_file("chosen.yaml", f"model: {{backbone: {name}}}")
    other = "CNN" if name == "LSTM" else "LSTM"
    write_file("other.yaml", f"model: {{backbone: {{class_path: {other}, init_args: {{layers: 7, dropout: 0.5}}}}}}")
    for arguments in (
        ["--model.backbone", name],
        ["--config=chosen.yaml"],
        ["--config=other.yaml", f"--model.backbone={name}"],
    ):
        printed = yaml.safe_load(ppm("fit", *arguments, "--print_config"))
        assert printed["model"]["backbone"]["init_args"] == sizes | {"dropout": 0.1}
    assert resolve_config({"model.backbone": name}).model["backbone"]["init_args"] == sizes | {"dropout": 0.1}
