"""The epoch means of task weights, gradient norms and gradient cosines, for the loggers."""

import itertools
import math

import torch
from torch import Tensor


class Monitor:
    """Accumulates sums and counts in place on `device`, without host synchronization. Skips non-finite values."""

    def __init__(self, task_names: list[str], device: torch.device) -> None:
        self.task_names = task_names
        # Sums and counts. Row 0 has the weights; the other rows have the cosines, with the norms on their diagonal.
        self._totals = torch.zeros(2, 1 + len(task_names), len(task_names), dtype=torch.float64, device=device)

    def add_weights(self, tasks: Tensor, weights: Tensor) -> None:
        self._totals[:, 0].index_add_(1, tasks, self._make_increments(weights))

    def add_gradients(self, tasks: Tensor, gram: Tensor) -> None:
        norms = gram.diagonal().sqrt()
        increments = self._make_increments((gram / norms / norms[:, None]).diagonal_scatter(norms))
        flat_indices = (tasks[:, None] + 1) * len(self.task_names) + tasks
        self._totals.flatten(1).index_add_(1, flat_indices.flatten(), increments.flatten(1))

    def flush_means(self) -> dict[str, float]:
        """Return the means since the last call, by metric name, and reset the sums."""
        weights, *cosines = (self._totals[0] / self._totals[1]).tolist()
        self._totals.zero_()
        means = {f"weight/{name}": weight for name, weight in zip(self.task_names, weights, strict=True)}
        means |= {f"gradient_norm/{name}": cosines[i][i] for i, name in enumerate(self.task_names)}
        for (i, first), (j, second) in itertools.combinations(enumerate(self.task_names), 2):
            means[f"gradient_cosine/{first}-{second}"] = cosines[i][j]
        return {f"mto/{name}": mean for name, mean in means.items() if math.isfinite(mean)}

    def _make_increments(self, values: Tensor) -> Tensor:
        values = values.detach().to(self._totals)
        finite_values = values.nan_to_num(0, 0, 0)
        return torch.stack([finite_values, finite_values == values])
