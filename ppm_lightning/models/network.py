"""`Network`: from encoded events to each task's output."""

from collections.abc import Sequence
from itertools import cycle
from typing import Any

import torch
from torch import Tensor, nn

from ppm_lightning.data.context import AVERAGE_COUNT, WAIT_FEATURE_COUNT, Context
from ppm_lightning.data.preprocessor import Preprocessor
from ppm_lightning.models.backbones import Backbone
from ppm_lightning.models.backbones.base import copy_backbone
from ppm_lightning.models.embedding import ContextEmbedding, EventEmbedding, WaitEmbedding
from ppm_lightning.models.sharing import Sharing
from ppm_lightning.tasks import Task

_JOINED_WIDTH, _WAIT_HIDDEN_WIDTH = 128, 64
_TASK_SPECIFIC_PREFIXES = ("heads.", "gates.", "waiting_heads.", "losses.", "mixers.")
_RARE_SUCCESSOR_FRACTION, _INITIAL_GATE = 0.03, 0.3


class SuccessorGate(nn.Module):
    """Raises the logits of the activities that recently followed in other cases, by gates computed from the state."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gates = nn.Linear(width, 2 * AVERAGE_COUNT)
        nn.init.zeros_(self.gates.weight)
        with torch.no_grad():
            self.gates.bias.copy_(torch.tensor([_INITIAL_GATE, 0.0]).repeat_interleave(AVERAGE_COUNT))

    def forward(self, logits: Tensor, state: Tensor, context: Context) -> Tensor:
        fractions = context.fractions.to(logits.dtype)
        evidence = torch.cat([(fractions / _RARE_SUCCESSOR_FRACTION).add_(1).log_(), fractions], 1)
        return logits.scatter_add(1, context.successors.long(), (self.gates(state)[..., None] * evidence).sum(1))


class WaitHead(nn.Module):
    """One hidden layer over the last event's shared features and the embedded wait."""

    def __init__(self, feature_width: int, wait_width: int, output_size: int, is_gated: bool) -> None:
        super().__init__()
        self.hidden = nn.Linear(feature_width + wait_width, _WAIT_HIDDEN_WIDTH)
        self.output = nn.Linear(_WAIT_HIDDEN_WIDTH, output_size)
        # The wait's inputs are outnumbered by the features, so their weights start larger.
        nn.init.uniform_(self.hidden.weight[:, feature_width:], -2 * wait_width**-0.5, 2 * wait_width**-0.5)
        self.gate = SuccessorGate(_WAIT_HIDDEN_WIDTH) if is_gated else None

    def forward(self, features: Tensor, embedded_wait: Tensor, context: Context | None) -> Tensor:
        hidden = self.hidden(torch.cat([features, embedded_wait], 1)).relu_()
        output = self.output(hidden)
        return self.gate(output, hidden, context) if self.gate and context else output


class ParallelBackbones(nn.Module):
    """Backbones of one shape, with concatenated outputs. They share the input, or divide one that is wider."""

    def __init__(self, backbones: Sequence[Any]) -> None:
        super().__init__()
        self.branches, self.input_width = nn.ModuleList(backbones), backbones[0].input_width

    def forward(self, events: Tensor) -> Tensor:
        return torch.cat([backbone(branch_events) for backbone, branch_events in self._pair_inputs(events)], -1)

    def extend(self, events: Tensor, memory: Tensor | None) -> tuple[Tensor, Tensor]:
        """See `Backbone.extend`. The memory's second axis runs over the backbones."""
        results = [
            backbone.extend(branch_events, None if memory is None else memory[:, index])
            for index, (backbone, branch_events) in enumerate(self._pair_inputs(events))
        ]
        states, memories = zip(*results, strict=True)
        return torch.cat(states, -1), torch.stack(memories, 1)

    def _pair_inputs(self, events: Tensor) -> list[tuple[Any, Tensor]]:
        return list(zip(self.branches, cycle(events.split(self.input_width, -1)), strict=False))


class _BranchJoin(nn.Module):
    """A dense layer per branch, over the branch's state after the `exchange` and the inputs that all branches share."""

    def __init__(self, exchange: nn.Module, branch_count: int, state_width: int, extra_width: int) -> None:
        super().__init__()
        self.exchange, self.widths = exchange, [branch_count * state_width, extra_width]
        self.layers = nn.ModuleList(nn.Linear(state_width + extra_width, _JOINED_WIDTH) for _ in range(branch_count))

    def forward(self, inputs: Tensor) -> Tensor:
        states, extras = inputs.split(self.widths, 1)
        branches = self.exchange(states.unflatten(1, (len(self.layers), -1))).unbind(1)
        pairs = zip(self.layers, branches, strict=True)
        return torch.cat([layer(torch.cat([branch, extras], 1)) for layer, branch in pairs], 1)


class Network(nn.Module):
    """An embedding, a backbone, and a head and a loss per task. It predicts at every event in one pass over a case.

    Args:
        backbone: The sequence model.
        preprocessor: A fitted preprocessor, which determines the input sizes.
        tasks: Fitted tasks, which determine the output sizes.
        rich_features: See `EventEmbedding`.
        skip_path: Add a layer that sees the current event beside the backbone's state.
        input_dropout: See `EventEmbedding`.
        sharing: Soft parameter sharing, in place of one shared backbone.
    """

    def __init__(
        self,
        backbone: Backbone,
        preprocessor: Preprocessor,
        tasks: Sequence[Task],
        rich_features: bool = True,
        skip_path: bool = True,
        input_dropout: float = 0.0,
        sharing: Sharing | None = None,
    ) -> None:
        super().__init__()
        encoder, quantiles, has_dropout = preprocessor.encoder, preprocessor.context_quantiles, input_dropout > 0
        self.backbone: Backbone | ParallelBackbones = backbone
        self.skip_path, self.mixers = skip_path, nn.ModuleDict()
        self.embedding = EventEmbedding(
            encoder.sizes, encoder.knots, backbone.input_width, rich_features, input_dropout
        )
        self.context = ContextEmbedding(quantiles.knots, has_dropout) if quantiles else None
        extra_width = skip_path * backbone.input_width + (self.context.width if self.context else 0)
        self.join: nn.Module | None
        if sharing is None:
            self.join = nn.Linear(backbone.output_width + extra_width, _JOINED_WIDTH) if extra_width else None
        else:
            # The copies keep a pretrained backbone's weights. Their dense layers differ, which breaks the symmetry.
            count = sharing.count_branches(len(tasks))
            self.backbone = ParallelBackbones([backbone, *(copy_backbone(backbone) for _ in range(count - 1))])
            exchange = sharing.make_exchange(count, backbone.output_width)
            self.join = _BranchJoin(exchange, count, backbone.output_width, extra_width)
            for index, task in enumerate(tasks):
                self.mixers[task.name] = sharing.make_mixer(index, count, _JOINED_WIDTH)
        width = _JOINED_WIDTH if self.join else backbone.output_width
        self.heads = nn.ModuleDict({task.name: task.make_head(width) for task in tasks})
        gated_names = [task.name for task in tasks if task.predicts_activity_codes and self.context]
        self.gates = nn.ModuleDict({name: SuccessorGate(width) for name in gated_names})
        self.losses: dict = nn.ModuleDict({task.name: task.make_loss() for task in tasks})  # type: ignore[assignment]
        wait_context = ContextEmbedding(quantiles.knots[:WAIT_FEATURE_COUNT], has_dropout) if quantiles else None
        self.wait_embedding = WaitEmbedding(preprocessor.wait_quantiles.knots, wait_context)
        self.waiting_heads = nn.ModuleDict()
        for name, loss in self.losses.items():
            if size := loss.wait_output_size:
                self.waiting_heads[name] = WaitHead(width, self.wait_embedding.width, size, name in gated_names)

    @property
    def device(self) -> torch.device:
        return self.embedding.values.device

    def forward(self, codes: Tensor, numbers: Tensor, context: Context | None = None) -> dict[str, Tensor]:
        """Map cases x positions x features to each task's output. The context and outputs have a row per position."""
        features = self.compute_features(codes, numbers, context)
        return {name: self.apply_head(name, features, context)[0] for name in self.heads}

    def compute_features(
        self, codes: Tensor, numbers: Tensor, context: Context | None = None, positions: Tensor | None = None
    ) -> Tensor:
        """Return the shared features, with a row per position, or only at the flat `positions`."""
        events = self.embedding(codes, numbers)
        states, events = self.backbone(events).flatten(0, 1), events.flatten(0, 1)
        if positions is not None:
            states, events = states[positions], events[positions]
        return self.join_features(states, events, context)

    def join_features(self, states: Tensor, events: Tensor, context: Context | None) -> Tensor:
        """Return the shared features from the backbone's output and the embedded events."""
        if self.join is None:
            return states
        parts = [states, events] if self.skip_path else [states]
        if self.context:
            parts.append(self.context.embed(context, like=states))
        return self.join(torch.cat(parts, 1)).relu_()

    def apply_head(self, name: str, features: Tensor, context: Context | None) -> tuple[Tensor, Tensor | None]:
        """Return a task's output and, if a gate has changed it, the ungated output."""
        with torch.autocast(features.device.type, enabled=False):  # Days need more precision than 16 bits.
            features = self._mix_branches(name, features)
            output = self.heads[name](features)
            if context and name in self.gates:
                return self.gates[name](output, features, context), output
            return output, None

    def apply_wait_head(self, name: str, features: Tensor, embedded_wait: Tensor, context: Context | None) -> Tensor:
        """Return a task's wait-conditioned output, from the features of the event before each wait."""
        with torch.autocast(features.device.type, enabled=False):
            features = self._mix_branches(name, features)
            output = self.waiting_heads[name](features, embedded_wait, context)
            return output + self.heads[name](features) if self.losses[name].adds_event_output else output

    def get_shared_parameters(self) -> list[nn.Parameter]:
        return [weights for name, weights in self.named_parameters() if not name.startswith(_TASK_SPECIFIC_PREFIXES)]

    def get_members(self) -> list["Network"]:
        """Return the networks that are trained independently: this one, or those of an ensemble."""
        return [self]

    def _mix_branches(self, name: str, features: Tensor) -> Tensor:
        """Return a task's features, in the precision of the weights."""
        features = features.to(self.embedding.values.dtype)
        return self.mixers[name](features.unflatten(1, (-1, _JOINED_WIDTH))) if self.mixers else features
