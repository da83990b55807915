import json
import math

import pytest
import torch
import yaml
from helpers import load_run_checkpoint, read_table, write_file
from lightning import Trainer
from manual import read_example, run_example

import ppm_lightning
from ppm_lightning.components import get_builtin_subclasses
from ppm_lightning.data import EventLogDataModule
from ppm_lightning.logs.demo import demo_log
from ppm_lightning.models import CrossStitch, MMoE, MultiTaskModule, Sharing
from ppm_lightning.mto import MTOMethod

DATA = EventLogDataModule(demo_log(40), batch_size=64)
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}


def test_the_units_compute_the_papers_formulas():
    branches = torch.tensor([[[1.0], [10.0], [100.0]]])
    stitch = CrossStitch(diagonal_weight=0.8)
    assert stitch.make_exchange(3, 1)(branches).flatten().tolist() == pytest.approx([11.8, 18.1, 81.1])
    assert stitch.make_mixer(1, 3, 1)(branches).item() == pytest.approx(18.1)
    gate = MMoE().make_mixer(0, 3, 1)
    weight = torch.zeros(3, 3)
    weight[2, 0] = math.log(2)  # The softmax of (0, 0, log 2) is (1/4, 1/4, 1/2).
    gate.load_state_dict({"logits.weight": weight, "logits.bias": torch.zeros(3)})
    assert gate(branches).item() == pytest.approx(52.75)


def test_without_cross_connections_a_task_depends_only_on_its_own_backbone():
    module, dataset = MultiTaskModule(sharing=CrossStitch(diagonal_weight=1)), DATA.dataset("train")
    module.build(dataset)
    module(dataset.collate(range(5)))["next_time"].square().sum().backward()
    backbones = module.network.backbone.branches
    assert [any(weights.grad.any() for weights in each.parameters()) for each in backbones] == [False, True, False]


@pytest.mark.parametrize("sharing", get_builtin_subclasses(Sharing).values())
@pytest.mark.parametrize("method", get_builtin_subclasses(MTOMethod).values())
def test_every_method_trains_the_branches_and_the_mixers(sharing, method):
    torch.manual_seed(0)
    module = MultiTaskModule(sharing=sharing(), weight_decay=0)
    module.prepare(DATA)
    before = {name: weights.clone() for name, weights in module.named_parameters()}
    trainer = Trainer(max_steps=2, limit_val_batches=0, callbacks=[method()], accelerator="cpu", **QUIET)
    trainer.fit(module, datamodule=DATA)
    for name, weights in module.named_parameters():
        assert weights.isfinite().all()
        if name.startswith(("network.backbone.", "network.join.", "network.mixers.")):
            assert not torch.equal(weights, before[name]), name


@pytest.mark.slow
def test_the_manuals_commands_learn_the_demo_log(ppm):
    run_example(ppm, "transfer.md", "sharing.sh", "--trainer.max_epochs=4", "--refit=false")
    for version, branch_count in enumerate([4, 3]):
        model = ppm_lightning.load(f"lightning_logs/version_{version}")
        assert len(model.predictor.network.backbone.branches) == branch_count
        assert model.test()["test/next_activity/accuracy"] > 0.7


@pytest.mark.slow
def test_the_manuals_custom_sharing_is_named_again_to_be_loaded(ppm, few_claims, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    write_file("my_sharing.py", read_example("extending.md", "my_sharing.py"))
    sharing = "--model.sharing=my_sharing.Average"
    run = ppm.fit(".", f"--data.path={few_claims}", sharing, "--model.sharing.branches=3", epochs=1)
    assert load_run_checkpoint(run, "refit")["state_dict"]["network.mixers.next_time.logits"].shape == (3, 1)
    assert "name it again" in ppm.run_and_expect_error("predict", "--ckpt_path", run)
    assert "Wrote" in ppm("predict", "--ckpt_path", run, sharing, "--suffix")
    assert "epoch 2" in ppm("fit", "--ckpt_path", run, sharing, "--trainer.max_epochs=2")
    assert len(ppm_lightning.load(run, sharing="my_sharing.Average").predict(few_claims)) == 70


@pytest.mark.slow
def test_a_study_compares_the_sharings_with_the_same_single_task_models(ppm, claims):
    study = yaml.safe_load(read_example("transfer.md", "sharing.yaml"))
    study |= {"data": [str(claims)], "trainer": {"max_epochs": 1}}
    ppm("study", write_file("study.yaml", json.dumps(study)), "--output=out")
    ppm("report", "out")
    trials = read_table("out/trials.csv")
    assert trials["mto"].value_counts().to_dict() == {"EW": 3 + 1, "EW + MMoE": 2, "EW + CrossStitch": 1}
    assert set(read_table("out/tables/delta_m_by_method.csv")["Method"]) == set(trials["mto"])
    study["grid"]["model.sharing.expert"] = [2]
    assert "has the option" in ppm.run_and_expect_error(
        "study", write_file("study.yaml", json.dumps(study)), "--dry-run"
    )
