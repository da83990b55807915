"""A checkpoint is data: whatever is in it, opening it runs no code."""

import os
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import load_run_checkpoint, load_weights, write_file

from ppm_lightning.errors import UserError
from ppm_lightning.models import MultiTaskModule

CUSTOM_METHOD = """
import pathlib
from ppm_lightning.mto import LossWeightMethod

pathlib.Path("imported").touch()

class Power(LossWeightMethod):
    def __init__(self, power: float = 1.0):
        self.power = power

    def weights(self, losses, tasks):
        return losses**self.power
"""


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("imported",)


def test_damaged_foreign_and_newer_checkpoints_are_refused(ppm, trained):
    content = (trained / "checkpoints" / "best.ckpt").read_bytes()
    middle = len(content) // 2
    write_file("cut.ckpt", content[:middle])
    write_file("flipped.ckpt", content[:middle] + bytes(200) + content[middle + 200 :])
    torch.save({"state_dict": {}}, "foreign.ckpt")
    torch.save(load_run_checkpoint(trained) | {"extra": MakesAFolder()}, "crafted.ckpt")
    torch.save(load_run_checkpoint(trained) | {"ppm_lightning_format": 4}, "newer.ckpt")
    reasons = {
        "cut": "damaged",
        "flipped": "damaged",
        "foreign": "not a ppm",
        "crafted": "not a ppm",
        "newer": "Upgrade",
    }
    for name, reason in reasons.items():
        assert reason in ppm.run_and_expect_error("predict", f"--ckpt_path={name}.ckpt")
    assert not Path("imported").exists()


STRANGER = {"class_path": "stranger.Power", "init_args": {}}


@pytest.mark.parametrize(
    ("part", "stored"),
    [
        ("options", {"mto": "stranger.Power"}),
        ("options", {"data": "stranger.Power"}),
        ("options", {"trainer.callbacks": [STRANGER]}),
        ("options", {"trainer.callbacks": "stranger.Power"}),
        ("options", {"trainer.logger": "stranger.Power"}),
        ("options", {"trainer.strategy": "stranger.Power"}),
        ("options", {"trainer.plugins": "stranger.Power"}),
        ("options", {"trainer.profiler": STRANGER}),
        ("options", {"mto.c": STRANGER}),
        ("options", {"data.sheet": STRANGER}),
        ("options", {"data.dict_kwargs": {"x": STRANGER}}),
        ("options", {"model": STRANGER}),
        ("options", {"config": "{mto: stranger.Power}"}),
        ("hyper_parameters", {"backbone": STRANGER}),
        ("hyper_parameters", {"backbone": "stranger.Power"}),
        ("hyper_parameters", {"tasks": ["stranger.Power"]}),
        (
            "hyper_parameters",
            {"tasks": [{"class_path": "ppm_lightning.tasks.NextTime", "init_args": {"head": STRANGER}}]},
        ),
        ("hyper_parameters", {"optimizer": STRANGER}),
        ("hyper_parameters", {"optimizer": "stranger.Power"}),
        ("hyper_parameters", {"_instantiator": "stranger.Power"}),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else value,
)
def test_a_class_named_in_a_checkpoint_is_not_imported(ppm, trained, claims, tmp_path, monkeypatch, part, stored):
    write_file("stranger.py", CUSTOM_METHOD)
    monkeypatch.syspath_prepend(tmp_path)
    saved = load_run_checkpoint(trained)
    torch.save(saved | {part: saved[part] | stored}, "crafted.ckpt")
    for command in ("fit", "predict"):
        ppm.attempt(command, "--ckpt_path=crafted.ckpt", f"--data.path={claims}")
    with suppress(UserError):
        MultiTaskModule.load_from_checkpoint("crafted.ckpt")
    assert not Path("imported").exists()


@pytest.mark.slow
def test_a_checkpoint_names_no_case_path_or_extreme_value(ppm, claims, tmp_path):
    log = pd.read_csv(claims)
    amounts = np.random.default_rng(0).lognormal(7, 1, 250).round(2)
    log.assign(amount=amounts[pd.factorize(log["case_id"])[0]]).to_csv("secret_name.csv", index=False)
    logger = f"--trainer.logger={{class_path: CSVLogger, init_args: {{save_dir: {tmp_path}}}}}"
    run = ppm.fit(tmp_path, "--data.path=secret_name.csv", "--data.attributes=amount", logger, "--refit")
    for name in ("best", "last", "refit"):
        content = (run / "checkpoints" / f"{name}.ckpt").read_bytes()
        assert not [word for word in ("claim-0", "secret_name", tmp_path.name) if word.encode() in content]
        encoder = load_run_checkpoint(run, name)["preprocessor"]["encoder"]
        recovered = (encoder["knots"][-1] * encoder["deviation"][-1] + encoder["mean"][-1]).sinh().numpy()
        assert np.abs(recovered[:, None] - amounts).min() > 0.005
        learnt = amounts if name == "refit" else amounts[:160]
        assert learnt.min() < recovered.min() and recovered.max() < learnt.max()


@pytest.mark.slow
def test_an_own_class_comes_back_with_its_options_once_it_is_named_again(ppm, claims, tmp_path, monkeypatch):
    write_file("custom_method.py", CUSTOM_METHOD)
    monkeypatch.syspath_prepend(tmp_path)
    options = [f"--data.path={claims}", "--mto=custom_method.Power", "--mto.power=3"]
    stopped, complete = ppm.fit(".", *options, epochs=1), ppm.fit(".", *options)
    assert "--mto 'custom_method.Power'" in ppm.run_and_expect_error("fit", "--ckpt_path", stopped)
    ppm("fit", "--ckpt_path", stopped, "--mto=custom_method.Power", "--trainer.max_epochs=2")
    assert torch.equal(load_weights(stopped), load_weights(complete))
    assert "Scored" in ppm("test", "--ckpt_path", stopped)
