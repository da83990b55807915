"""`PrefixPredictions`: the predictions at a dataset's events, gathered from all batches and scored once."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ppm_lightning.data.batch import Batch
from ppm_lightning.data.targets import Targets
from ppm_lightning.estimators import Estimator
from ppm_lightning.models.network import Network
from ppm_lightning.models.objective import compute_position_losses, embed_waits
from ppm_lightning.tasks import DecodeOptions, Task
from ppm_lightning.tasks.base import Fields


@dataclass
class PrefixPredictions:
    """Predictions at some events, on the CPU.

    Attributes:
        rows: The events' rows in the timeline.
        fields: Each task's decoded fields. If the batches had targets, also its `loss` and `has_loss`.
    """

    rows: Tensor
    fields: dict[str, Fields]

    @classmethod
    def from_batch(
        cls,
        network: Network,
        tasks: list[Task],
        batch: Batch,
        options: DecodeOptions,
        is_calibrated: bool,
        padding_row: int = -1,
    ) -> "PrefixPredictions":
        """Predict at the positions of `batch` in full precision, skipping those of `padding_row` after the first.

        Most of a GPU's large batch can be padding, and the distributions are summarized on the CPU.
        """
        is_kept = batch.rows != padding_row
        is_kept[0] = True  # A process without a case has only padding.
        select = partial(torch.index_select, dim=0, index=is_kept.nonzero()[:, 0])
        predictions, origins = cls(select(batch.rows).cpu().long(), {}), select(batch.origins)
        with torch.autocast(network.device.type, enabled=False):
            features = network.compute_features(batch.codes, batch.numbers, batch.context)
            embedded_waits = embed_waits(network, batch)
            for task in tasks:
                fields = {}
                if batch.targets:
                    output, losses = compute_position_losses(network, batch, task.name, features, embedded_waits)
                    fields = {"loss": select(losses).cpu(), "has_loss": select(batch.weights[task.name]).cpu() > 0}
                else:
                    output, _ = network.apply_head(task.name, features, batch.context)
                distribution = network.losses[task.name].to_distribution(select(output), origins)
                if is_calibrated:
                    distribution = task.apply_calibration(distribution, None)
                predictions.fields[task.name] = task.summarize(distribution, options) | fields
        return predictions

    @classmethod
    def gather(
        cls, parts: list["PrefixPredictions"], in_window: np.ndarray, world_size: int = 1
    ) -> "PrefixPredictions":
        """Concatenate the parts of all processes in the timeline's order, keeping only the rows `in_window`."""
        if world_size > 1:
            parts = [cls.gather(parts, in_window)] * world_size
            dist.all_gather_object(parts, parts[0])
        rows = torch.cat([part.rows for part in parts])
        kept = torch.from_numpy(np.append(in_window, False))[rows].nonzero()[:, 0]
        order = kept[rows[kept].argsort()]
        fields = {
            name: {key: torch.cat([part.fields[name][key] for part in parts]).index_select(0, order) for key in keys}
            for name, keys in parts[0].fields.items()
        }
        return cls(rows[order], fields)

    def to_numpy(self, task: Task) -> dict[str, np.ndarray]:
        return {name: values.numpy() for name, values in self.fields[task.name].items()}

    def compute_scores(self, targets: Targets, baseline: Estimator | None) -> dict[str, float]:
        """Return the losses and metrics pooled over all prefixes, and the metrics of `baseline` if there is one."""
        timeline, scores = targets.dataset.timeline, dict[str, float]()
        is_prefix = torch.from_numpy(timeline.is_prefix)[self.rows]
        if baseline:
            open_count = int((~timeline.is_finished[timeline.last_rows]).sum())
            scores |= {"prefixes": int(is_prefix.sum()), "open_cases": open_count}
        baseline_predictions = baseline.predict_distributions(timeline, self.rows.numpy()) if baseline else {}
        for task in targets.tasks:
            fields, labels = self.fields[task.name], targets.labels[task.name][self.rows]
            if len(losses := fields["loss"][fields["has_loss"]]):
                scores[f"{task.name}/loss"] = float(losses.double().mean())
                scores["loss"] = scores.get("loss", 0) + scores[f"{task.name}/loss"]
            if not (is_scored := is_prefix & ~labels.isnan()).any():
                continue
            candidates = {task.name: fields}
            if baseline:
                candidates[f"baseline/{task.name}"] = task.summarize(baseline_predictions[task.name], DecodeOptions())
            for prefix, candidate in candidates.items():
                metrics = task.metrics({key: values[is_scored] for key, values in candidate.items()}, labels[is_scored])
                scores |= {f"{prefix}/{name}": float(score) for name, score in metrics.items()}
        return scores
