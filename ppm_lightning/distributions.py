"""Batches of predictive distributions, with one distribution per row. All tensors are on the CPU."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from ppm_lightning.week_clock import WeekClock

# Above this CDF value, `condition_on_wait` uses a Pareto tail whose median residual time equals the wait.
_TAIL_CDF = 0.98
_MIN_SURVIVAL = 1e-5


@dataclass(frozen=True)
class Distribution:
    """A head's raw output, which only its task can interpret. Subclasses give `values` a meaning."""

    values: Tensor

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: Tensor | slice) -> Self:
        return replace(self, **{name: tensor[rows] for name, tensor in self._get_tensors().items()})

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        names = parts[0]._get_tensors()
        return replace(parts[0], **{name: torch.cat([getattr(part, name) for part in parts]) for name in names})

    @classmethod
    def mix(cls, components: Sequence[Self]) -> Self:
        """Return the equally weighted mixture of `components`. Raw outputs and point estimates are averaged."""
        return replace(components[0], values=torch.stack([component.values for component in components]).mean(0))

    def where(self, condition: Tensor, other: Self) -> Self:
        """Return this distribution in the rows where `condition` is true, and `other` elsewhere."""
        tensors = self._get_tensors().items()
        return replace(self, **{name: tensor.T.where(condition, getattr(other, name).T).T for name, tensor in tensors})

    def _get_tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}


class PointEstimate(Distribution):
    """All probability on `values`: a class index, or a duration in days from the prefix's last event."""

    def cdf(self, days: Tensor | float) -> Tensor:
        return (self.values <= days).float()

    def quantile(self, level: Tensor | float) -> Tensor:
        return self.values

    def sample(self, generator: torch.Generator) -> Tensor:
        return self.values


@dataclass(frozen=True)
class Categorical(Distribution):
    """A distribution over classes.

    Attributes:
        values: The logits, as rows x classes.
        thresholds: If given, the predicted class is the one with the highest probability / threshold.
    """

    thresholds: tuple[float, ...] | None = None

    @property
    def probabilities(self) -> Tensor:
        return self.values.softmax(-1)

    def sample(self, generator: torch.Generator) -> Tensor:
        return torch.multinomial(self.probabilities, 1, generator=generator)[:, 0]

    @classmethod
    def mix(cls, components: Sequence[Self]) -> Self:
        log_probabilities = torch.stack([component.values.log_softmax(-1) for component in components])
        return replace(components[0], values=log_probabilities.logsumexp(0).log_softmax(-1))


@dataclass(frozen=True)
class Histogram(Distribution):
    """A distribution of days whose CDF is linear within each bin: in calendar time, or in a `clock`'s working time.

    Attributes:
        values: The bin edges in ascending days, as rows x edges.
        cumulative: The CDF at each edge, from 0 to 1.
        origins: With a `clock`, each row's time of the week and profile index.
    """

    cumulative: Tensor
    clock: WeekClock | None = None
    origins: Tensor | None = None

    @classmethod
    def from_logits(cls, logits: Tensor, edges: Tensor, edge_count: int = 0) -> "Histogram":
        """The last edge is repeated until there are `edge_count`, so that two histograms can share a shape."""
        cumulative = F.pad(logits.float().softmax(1).cumsum(1), (1, 0))
        padding = (0, max(0, edge_count - len(edges)))
        days = F.pad(edges.float().clamp(min=0), padding, value=float(edges[-1])).expand(len(logits), -1)
        return cls(days, F.pad(cumulative / cumulative[:, -1:], padding, value=1))

    @classmethod
    def mix(cls, components: Sequence[Self]) -> Self:
        # Each edge appears twice, with the CDF's left and right limits, which preserves point masses.
        edges = torch.cat([component.values for component in components], 1).sort().values
        limits = [
            torch.stack([part._compute_cdf(edges, right) for part in components]).mean(0) for right in (False, True)
        ]
        cumulative = torch.stack(limits, 2).flatten(1).cummax(1).values
        return replace(components[0], values=edges.repeat_interleave(2, 1), cumulative=cumulative)

    def cdf(self, days: Tensor | float) -> Tensor:
        """Return P(duration <= `days`) for each row."""
        return self._compute_cdf(self._to_column(days), right=True)[:, 0]

    def quantile(self, level: Tensor | float) -> Tensor:
        lower, upper, fraction = _locate(self._to_column(level), self.cumulative, right=False)
        edges = torch.cat([self.values.gather(1, lower), self.values.gather(1, upper)], 1)
        if self.clock is None or self.origins is None:
            return edges[:, 0].lerp(edges[:, 1], fraction[:, 0].to(edges))
        working_days = self.clock.to_working_days(self.origins, edges)
        days = self.clock.to_calendar_days(
            self.origins, working_days[:, :1].lerp(working_days[:, 1:], fraction.double())
        )
        return days.to(edges)[:, 0].clamp(edges[:, 0], edges[:, 1])

    def with_clock(self, clock: WeekClock) -> "Histogram":
        """Return the distribution under another clock: each bin's probability changes as its working time does."""
        assert self.clock and self.origins is not None
        old_widths, widths = (each.to_working_days(self.origins, self.values).diff() for each in (self.clock, clock))
        cumulative = F.pad((self.cumulative.diff() * (widths / old_widths).nan_to_num(1)).cumsum(1), (1, 0))
        return replace(self, cumulative=(cumulative / cumulative[:, -1:]).to(self.cumulative), clock=clock)

    def sample(self, generator: torch.Generator) -> Tensor:
        return self.quantile(torch.rand(len(self), generator=generator))

    def condition_on_wait(self, wait_days: Tensor) -> "Histogram":
        """Return the distribution of duration - `wait_days`, given duration > `wait_days`. It needs no clock."""
        elapsed_cdf, wait_days = self.cdf(wait_days).where(wait_days > 0, 0)[:, None], wait_days[:, None]
        lower, upper, fraction = _locate(
            elapsed_cdf + (1 - elapsed_cdf) * self.cumulative, self.cumulative, right=False
        )
        residual = (self.values.gather(1, lower).lerp(self.values.gather(1, upper), fraction) - wait_days).clamp(min=0)
        pareto_tail = wait_days * self.cumulative / (1 - self.cumulative).clamp(min=0.01)
        return Histogram(pareto_tail.where(elapsed_cdf > _TAIL_CDF, residual), self.cumulative)

    def truncate(self, days: Tensor) -> "Histogram":
        """Return the distribution of duration - `days`, given duration >= `days`, with the same bins.

        A row with hardly any probability beyond `days` gets a Pareto tail, whose median residual time equals them.
        """
        elapsed_cdf, days = (
            self._compute_cdf(self._to_column(days), right=False).where(days[:, None] > 0, 0),
            days[:, None],
        )
        cumulative = ((self.cumulative - elapsed_cdf) / (1 - elapsed_cdf)).clamp(0, 1)
        levels = torch.linspace(0, 1, self.values.shape[1])
        is_exhausted = elapsed_cdf > 1 - _MIN_SURVIVAL
        return replace(
            self,
            values=(days * levels / (1 - levels).clamp(min=0.01)).where(
                is_exhausted, (self.values - days).clamp(min=0)
            ),
            cumulative=levels.where(is_exhausted, cumulative),
            origins=None if self.origins is None else self.origins + F.pad(days, (0, 1)),
        )

    def _compute_cdf(self, days: Tensor, right: bool) -> Tensor:
        lower, upper, fraction = _locate(days, self.values, right)
        if self.clock and self.origins is not None:
            points = torch.cat([self.values.gather(1, lower), self.values.gather(1, upper), days], 1)
            start, end, point = self.clock.to_working_days(self.origins, points).tensor_split(3, 1)
            fraction = ((point - start) / (end - start)).clamp(0, 1).to(fraction).where(end > start, fraction)
        return self.cumulative.gather(1, lower).lerp(self.cumulative.gather(1, upper), fraction.to(self.cumulative))

    def _to_column(self, values: Tensor | float) -> Tensor:
        return torch.as_tensor(values, dtype=self.values.dtype).expand(len(self))[:, None]


def _locate(points: Tensor, knots: Tensor, right: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Return row by row the indexes of the knots around each point, and the point's fraction between them.

    Where `knots` repeats a value, `right` selects its last occurrence.
    """
    upper = torch.searchsorted(knots.contiguous(), points.contiguous(), right=right).clamp_(1, knots.shape[1] - 1)
    start, end = knots.gather(1, upper - 1), knots.gather(1, upper)
    return upper - 1, upper, ((points - start) / (end - start)).nan_to_num_(float(right)).clamp_(0, 1)
