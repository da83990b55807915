"""Trains briefly under every method, on the given number of processes, and saves the weights."""

import sys

from ppm_lightning.startup import suspend_gc

with suspend_gc():
    import torch
    from lightning import Trainer, seed_everything

    from ppm_lightning import models, mto
    from ppm_lightning.components import get_builtin_subclasses
    from ppm_lightning.data import EventLogDataModule
    from ppm_lightning.logs.demo import demo_log


def make_uneven_log():
    """With open and one-event cases, ranks get unequal numbers of targets, and some tasks none."""
    log = demo_log(40)
    case_number, position = log["case_id"].str[-2:].astype(int), log.groupby("case_id").cumcount()
    return log[(case_number % 3 > 0) | (position <= case_number % 4)]


def train_all_methods(processes, output):
    backbones = [
        lambda: models.LSTM(8, dropout=0),
        lambda: models.CNN(8, dropout=0),
        lambda: models.Transformer(8, 1, 2, 8, 0),
    ]
    data, results = EventLogDataModule(make_uneven_log(), batch_size=24, end_activities=["Close claim"]), {}
    for index, (name, method) in enumerate(get_builtin_subclasses(mto.MTOMethod).items()):
        seed_everything(0)
        model = models.MultiTaskModule(backbones[index % 3](), input_dropout=0)
        trainer = Trainer(
            accelerator="cpu",
            devices=processes,
            strategy="ddp" if processes > 1 else "auto",
            precision="64-true",
            max_epochs=3 if name == "DWA" else 1,  # DWA weighs by the two epochs before.
            callbacks=[method()],
            log_every_n_steps=5,
            enable_checkpointing=False,
            enable_progress_bar=False,
        )
        trainer.fit(model, datamodule=data)
        results[name] = torch.cat([parameter.detach().flatten() for parameter in model.parameters()])
    if trainer.is_global_zero:
        torch.save(results, output)


if __name__ == "__main__":
    train_all_methods(int(sys.argv[1]), sys.argv[2])
