import pytest
import torch
from lightning import Trainer
from torch import nn

from ppm_lightning.components import get_builtin_subclasses
from ppm_lightning.data import CaseDataset, EventLogDataModule
from ppm_lightning.errors import UserError
from ppm_lightning.logs.demo import demo_log
from ppm_lightning.models import Backbone, MultiTaskModule
from ppm_lightning.models.dropout import Dropout

LOG = demo_log(60).assign(cost=lambda log: (log.index % 7).where(log.index % 3 == 0))


def compute_outputs(model, log):
    """Each task's output at every event, with all cases in one batch."""
    cases = CaseDataset(model.preprocessor.transform(log), model.preprocessor)
    batch = cases.collate(range(len(cases)))
    flat = torch.cat([output.reshape(len(output), -1) for output in model(batch).values()], 1)
    return flat.unflatten(0, batch.codes.shape[:2])


@pytest.mark.parametrize("name", get_builtin_subclasses(Backbone))
@torch.no_grad()
def test_a_prefix_is_predicted_as_if_it_were_alone(name):
    torch.manual_seed(0)
    model = MultiTaskModule(get_builtin_subclasses(Backbone)[name]())
    model.build(EventLogDataModule(LOG, attributes=["cost"]).dataset("train"))
    model.double().eval()
    # The first case is longer than any in training, and longer than the CNN's reach.
    log = LOG.assign(case_id=LOG["case_id"].mask(LOG.index < 40, "long")).head(70)
    together = compute_outputs(model, log)
    for number, (_, events) in enumerate(log.groupby("case_id", sort=False)):
        for length in {1, 2, 3, 5, 9, 30, len(events)}.intersection(range(len(events) + 1)):
            alone = compute_outputs(model, events.sort_values("timestamp", kind="stable").head(length))
            torch.testing.assert_close(together[number, length - 1], alone[0, -1], rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("name", get_builtin_subclasses(Backbone))
def test_a_backbone_sees_the_whole_prefix(name):
    backbone = get_builtin_subclasses(Backbone)[name]().double().eval()
    events = torch.randn(1, 40, backbone.input_width, dtype=torch.float64, requires_grad=True)
    backbone(events)[0, -1].square().mul(torch.rand(backbone.output_width)).sum().backward()
    assert (events.grad.abs().sum(-1) > 0).all()


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (nn.Conv1d(8, 8, 3, padding=1), "not causal"),
        (nn.BatchNorm1d(8), "not causal"),
        (nn.Conv1d(8, 4, 1), r"shape \(2, 8, 4\)"),
    ],
)
def test_a_non_causal_custom_backbone_is_rejected(layer, reason):
    class CustomBackbone(Backbone):
        def __init__(self):
            super().__init__(8, 8)
            self.layer = layer

        def forward(self, events):
            return self.layer(events.mT).mT

    with pytest.raises(UserError, match=reason):
        Trainer(max_epochs=1, logger=False).fit(MultiTaskModule(CustomBackbone()), datamodule=EventLogDataModule(LOG))


def test_small_and_large_vocabularies_embed_alike(monkeypatch):
    model = MultiTaskModule()
    model.build(EventLogDataModule(LOG, attributes=["cost"]).dataset("train"))
    as_small = compute_outputs(model.eval(), LOG)
    monkeypatch.setattr("ppm_lightning.models.embedding._MAX_DENSE_TABLE_ROWS", 0)
    torch.testing.assert_close(compute_outputs(model, LOG), as_small, rtol=1e-4, atol=1e-4)


def test_dropout_drops_its_fraction_and_keeps_the_mean():
    torch.manual_seed(0)
    dropped = Dropout(0.3)(torch.ones(999, 333))
    assert (dropped == 0).double().mean((0, 1)).item() == pytest.approx(0.3, abs=0.005)
    assert dropped.mean().item() == pytest.approx(1, abs=0.005)
    assert (dropped[:, 3::4] == 0).double().mean().item() == pytest.approx(0.3, abs=0.01)


@pytest.mark.slow
def test_the_classes_work_with_a_plain_trainer():
    torch.manual_seed(0)
    model, data = MultiTaskModule(), EventLogDataModule(demo_log(300), batch_size=64)
    trainer = Trainer(max_epochs=8, logger=False, enable_progress_bar=False, enable_model_summary=False)
    trainer.fit(model, datamodule=data)
    (scores,) = trainer.test(model, datamodule=data, verbose=False)
    assert scores["test/next_activity/accuracy"] > 0.75
    (loaded,) = trainer.test(MultiTaskModule(), datamodule=data, ckpt_path="best", verbose=False)
    assert loaded == scores
