"""Initialising a network from a checkpoint that may have other vocabularies, time bins and tasks."""

import copy
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ppm_lightning.data.encoder import Encoder
from ppm_lightning.data.preprocessor import Preprocessor
from ppm_lightning.models.assembly import configure_tasks
from ppm_lightning.models.checkpoint import report_corruption
from ppm_lightning.models.network import Network
from ppm_lightning.tasks import ClassificationTask, Task, TimeTask


@torch.no_grad()
def transfer_weights(checkpoint: dict[str, Any], network: Network, encoder: Encoder, tasks: Sequence[Task]) -> None:
    """Copy into `network` each weight that has a counterpart in `checkpoint`. The others keep their initial values.

    Features, values, tasks and classes are matched by name, and time bins by quantile. The members of an ensemble take
    the checkpoint's members in turn.
    """
    with report_corruption():
        hyperparameters, stored = checkpoint["hyper_parameters"], checkpoint["state_dict"]
        source_preprocessor = Preprocessor.from_state_dict(checkpoint["preprocessor"])
        task_pairs = [(task, copy.copy(task)) for task in tasks if task.name in checkpoint["tasks"]]
        for _, source_task in task_pairs:
            configure_tasks([source_task], source_preprocessor, hyperparameters)
            source_task.state = checkpoint["tasks"][source_task.name]
        source_size = hyperparameters.get("ensemble_size", 1)
        for index, member in enumerate(network.get_members()):
            prefix = f"network.members.{index % source_size}." if source_size > 1 else "network."
            source = {name.removeprefix(prefix): weights for name, weights in stored.items() if name.startswith(prefix)}
            _transfer_embedding(member, source, encoder, source_preprocessor.encoder)
            for task, source_task in task_pairs:
                _transfer_output_layers(member, source, task, source_task)
            for name, weights in member.state_dict().items():
                if name in source and weights.shape == source[name].shape:
                    weights.copy_(source[name])
                elif name in source and weights.ndim == 2 and len(weights) == len(source[name]):
                    # The context's inputs come last, and only one of the two networks may have them.
                    width = min(weights.shape[1], source[name].shape[1])
                    weights[:, :width] = source[name][:, :width]


def inherit_provenance(checkpoint: dict[str, Any], preprocessor: Preprocessor) -> Preprocessor:
    """Return a preprocessor that excludes the checkpoint's training cases from testing, if the process is the same."""
    source = Preprocessor.from_state_dict(checkpoint["preprocessor"])
    if not is_same_process(source, preprocessor.activity_counts):
        return preprocessor
    preprocessor = copy.copy(preprocessor)
    preprocessor.provenance = preprocessor.provenance.merge(source.provenance)
    return preprocessor


def is_same_process(source: Preprocessor, activity_counts: dict[str, int]) -> bool:
    """Return True if `source` knows the activities of most events. Another process may reuse its case ids."""
    known_count = sum(activity_counts.get(activity, 0) for activity in source.encoder.activities)
    return 2 * known_count > sum(activity_counts.values())


def _transfer_embedding(network: Network, source: dict[str, Tensor], *encoders: Encoder) -> None:
    """Copy the weights that are indexed by feature, and remove them from `source`."""
    embedding = network.embedding
    _copy_rows(embedding.values, source.pop("embedding.values"), _match_labels(*map(_list_value_labels, encoders)))
    pairs = _match_labels(*(_list_number_labels(encoder, embedding.rich) for encoder in encoders))
    _copy_rows(embedding.numbers.weight.T, source.pop("embedding.numbers.weight").T, pairs)


def _transfer_output_layers(network: Network, source: dict[str, Tensor], task: Task, source_task: Task) -> None:
    """Copy the weights that are indexed by class or by bin, and remove them from `source`."""
    for prefix in (f"heads.{task.name}.", f"waiting_heads.{task.name}.output."):
        layers = [
            (name, layer)
            for name, layer in network.named_modules()
            if f"{name}.".startswith(prefix) and isinstance(layer, nn.Linear)
        ]
        if not (layers and isinstance(task, ClassificationTask | TimeTask)):
            continue
        name, layer = layers[-1]
        for key, weights in layer.named_parameters(name):
            if (source_weights := source.pop(key, None)) is None or source_weights.shape[1:] != weights.shape[1:]:
                continue
            if isinstance(task, ClassificationTask):
                pairs = _match_labels(task.classes, source_task.classes)  # type: ignore[attr-defined]
                has_same_layout = len(source_weights) == len(source_task.classes)  # type: ignore[attr-defined]
            else:
                levels = _compute_bin_levels(task, len(weights))
                distances = levels[:, None] - _compute_bin_levels(source_task, len(source_weights))
                pairs = list(enumerate(distances.abs().argmin(1).tolist()))
                has_same_layout = ("edges" in task.state) == ("edges" in source_task.state)
            if has_same_layout:
                _copy_rows(weights, source_weights, pairs)


def _compute_bin_levels(task: Task, bin_count: int) -> Tensor:
    """Return the marginal CDF at the middle of each bin. The edges are quantiles, so without a prior it is linear."""
    log_prior = task.state.get("prior", ())
    probabilities = (log_prior if len(log_prior) == bin_count else torch.zeros(bin_count)).softmax(0)
    return probabilities.cumsum(0) - probabilities / 2


def _list_value_labels(encoder: Encoder) -> list[Hashable]:
    """Return a label for each row of `EventEmbedding.values`."""
    return [
        (name, value)
        for name, size in zip(encoder.code_names, encoder.sizes, strict=True)
        for value in ([None, *encoder.vocabularies[name]] if name in encoder.vocabularies else range(size))
    ]


def _list_number_labels(encoder: Encoder, is_rich: bool) -> list[Hashable]:
    """Return a label for each input of `EventEmbedding.numbers`."""
    pieces = [(name, index) for name in encoder.number_names for index in range(encoder.knots.shape[1] - 1)]
    counts = [("activity", activity) for activity in [None, *encoder.activities]]
    return [*encoder.number_names, *(pieces + counts if is_rich else [])]


def _match_labels(labels: Sequence[Hashable], source_labels: Sequence[Hashable]) -> list[tuple[int, int]]:
    """Return the index in `labels` and in `source_labels` of each label that is in both."""
    source_indexes = {label: index for index, label in enumerate(source_labels)}
    return [(index, source_indexes[label]) for index, label in enumerate(labels) if label in source_indexes]


def _copy_rows(weights: Tensor, source_weights: Tensor, index_pairs: list[tuple[int, int]]) -> None:
    rows, source_rows = torch.tensor(index_pairs, dtype=torch.int64).reshape(-1, 2).T
    weights[rows] = source_weights[source_rows].to(weights)
