"""Loss objects. Each knows the outputs that it needs, and turns them into a `Distribution`."""

from collections.abc import Callable

from torch import Tensor, nn

from ppm_lightning.distributions import Categorical, Distribution

END = 0
"""The activity code for the end of a case."""


class Loss(nn.Module):
    """Applies `function` to the head's output at each event.

    Attributes:
        wait_output_size: The size of a second output that is conditioned on the wait since the event, or 0 for none.
        adds_event_output: Whether that output is learnt as a correction that is added to the output at the event.
    """

    wait_output_size = 0
    adds_event_output = False

    def __init__(self, function: Callable[[Tensor, Tensor], Tensor] | None = None) -> None:
        super().__init__()
        self.function = function

    def forward(self, output: Tensor, target: Tensor) -> Tensor:
        assert self.function
        return self.function(output, target)

    def compute_wait_loss(self, output: Tensor, target: Tensor, wait_days: Tensor) -> Tensor:
        """Return the loss of the wait-conditioned `output`, `wait_days` after the event that has this `target`."""
        raise NotImplementedError

    def to_distribution(self, output: Tensor, origins: Tensor | None = None) -> Distribution:
        """A row of `origins` is the prediction's time as days since Monday 00:00, and the last activity's code."""
        return Distribution(output.cpu())

    def to_wait_distribution(self, output: Tensor, origins: Tensor, wait_days: Tensor) -> Distribution:
        return self.to_distribution(output, origins)


class CategoricalLoss(Loss):
    """A loss over one logit per class."""

    def to_distribution(self, output: Tensor, origins: Tensor | None = None) -> Categorical:
        return Categorical(output.cpu())


class NextActivityLoss(CategoricalLoss):
    """A categorical loss that is also conditioned on the wait."""

    def __init__(self, function: Callable[[Tensor, Tensor], Tensor], class_count: int) -> None:
        super().__init__(function)
        self.wait_output_size = class_count

    def compute_wait_loss(self, output: Tensor, target: Tensor, wait_days: Tensor) -> Tensor:
        return self(output, target) * (target != END)  # The wait is conditioned on the case being open.
