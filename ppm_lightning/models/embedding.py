"""The embeddings of an event, of its context and of the wait after it."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ppm_lightning.data.context import Context
from ppm_lightning.models.dropout import Dropout

_MAX_DENSE_TABLE_ROWS = 256
_CONTEXT_KEEP_PROBABILITY = 0.5


class PiecewiseLinear(nn.Module):
    """Each number's progress through each interval between its quantiles, from -0.5 to 0.5."""

    def __init__(self, knots: Tensor) -> None:
        super().__init__()
        knots = knots.float()
        self.lower = nn.Buffer(knots[:, :-1].contiguous(), persistent=False)
        self.slope = nn.Buffer(torch.where(knots.diff() > 0, 1 / knots.diff(), 0), persistent=False)
        self.width = self.lower.numel()

    def forward(self, numbers: Tensor) -> Tensor:
        return (numbers[..., None] - self.lower).mul_(self.slope).clamp_(0, 1).sub_(0.5).flatten(-2)


class EventEmbedding(nn.Module):
    """The sum of a vector for each categorical value and a projection of the numbers.

    Args:
        sizes: The number of codes of each categorical feature. The first is the activity, and code 0 is "unknown".
        knots: For each numeric feature, its quantiles.
        width: The size of the vector.
        rich: Also project each number's piecewise-linear encoding, and how often each activity has occurred so far.
        dropout: The dropout rate on the vector, and on the categorical values other than the activity.
    """

    def __init__(self, sizes: list[int], knots: Tensor, width: int, rich: bool, dropout: float) -> None:
        super().__init__()
        self.sizes, self.rich, self.activity_count = sizes, rich, sizes[0]
        counts = torch.tensor(sizes)
        self.offsets = nn.Buffer((counts.cumsum(0) - counts).int(), persistent=False)
        self.pieces = PiecewiseLinear(knots)
        # Replacing values by "unknown" at random is what trains the vectors for "unknown".
        self.masking_rates = nn.Buffer(torch.tensor([0] + [dropout] * (len(sizes) - 1)), persistent=False)
        # Initialise activities with a larger variance than the other features, and "unknown" with zeros.
        deviation = torch.where(torch.arange(sum(sizes)) < self.activity_count, 2.0, 0.3)
        deviation[self.offsets] = 0
        self.values = nn.Parameter(deviation[:, None] * torch.randn(len(deviation), width))
        self.numbers = nn.Linear(len(knots) + rich * (self.pieces.width + self.activity_count), width)
        self.dropout = Dropout(dropout)

    def forward(self, codes: Tensor, numbers: Tensor, previous_counts: Tensor | None = None) -> Tensor:
        """`previous_counts` are the `count_activities` of each case's earlier events, if it had any."""
        numbers = numbers.to(self.values.dtype)
        if self.rich:
            one_hot = numbers.new_zeros(*codes.shape[:2], self.activity_count).scatter_(2, codes[..., :1].long(), 1)
            if previous_counts is not None:
                one_hot[:, 0] += previous_counts
            numbers = torch.cat([numbers, self.pieces(numbers), one_hot.cumsum_(1).add_(1).log_()], -1)
        if self.training and self.dropout.p:
            codes = codes * (torch.rand(codes.shape, device=codes.device) >= self.masking_rates)
        values = self._sum_embeddings((codes + self.offsets).flatten(0, 1))
        return self.dropout(values + self.numbers(numbers.flatten(0, 1))).unflatten(0, codes.shape[:2])

    def count_activities(self, codes: Tensor) -> Tensor:
        """Return how often each activity's code occurs in each case."""
        activities = codes[..., 0].long()
        return activities.new_zeros(len(codes), self.activity_count).scatter_add_(
            1, activities, torch.ones_like(activities)
        )

    def _sum_embeddings(self, rows: Tensor) -> Tensor:
        if len(self.values) > _MAX_DENSE_TABLE_ROWS:
            return F.embedding_bag(rows, self.values, mode="sum")
        # A lookup's gradient has to sort the rows, which costs more than a product with a small table.
        return self.values.new_zeros(rows.shape[0], len(self.values)).scatter_(1, rows.long(), 1) @ self.values


class ContextEmbedding(PiecewiseLinear):
    """The piecewise-linear encoding of the context's first features, which is 0 where a feature is NaN.

    Args:
        knots: The quantiles of those features.
        has_dropout: Mask features at random in training. Together they identify the date, which invites memorisation.
    """

    def __init__(self, knots: Tensor, has_dropout: bool) -> None:
        super().__init__(knots)
        self.feature_count, self.keep_probability = len(knots), _CONTEXT_KEEP_PROBABILITY if has_dropout else 1

    def embed(self, context: Context | None, like: Tensor) -> Tensor:
        if context is None:
            return like.new_zeros(len(like), self.width)
        pieces = self(context.numbers[:, : self.feature_count]).nan_to_num_(0).to(like.dtype)
        if not self.training:
            return pieces.mul_(self.keep_probability)
        mask = torch.rand(len(like), self.feature_count, 1, device=like.device).lt_(self.keep_probability)
        mask[:, 0] = self.keep_probability  # The history's age is never masked: it says how reliable the others are.
        return pieces.unflatten(1, (self.feature_count, -1)).mul_(mask).flatten(1)


class WaitEmbedding(nn.Module):
    """The piecewise-linear encoding of the days waited and the case's age, the one-hot weekday, and the context."""

    def __init__(self, knots: Tensor, context: ContextEmbedding | None = None) -> None:
        super().__init__()
        self.pieces, self.context = PiecewiseLinear(knots), context
        self.weekdays = nn.Buffer(torch.arange(7), persistent=False)
        self.width = self.pieces.width + len(self.weekdays) + (context.width if context else 0)

    def forward(self, wait_features: Tensor, context: Context | None = None) -> Tensor:
        parts = [self.pieces(wait_features[:, :2]), wait_features[:, 2:].floor() == self.weekdays]
        if self.context:
            parts.append(self.context.embed(context, like=wait_features))
        return torch.cat(parts, 1)
