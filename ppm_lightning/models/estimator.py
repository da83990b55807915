"""`NetworkEstimator`: a trained network behind the `Estimator` interface."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ppm_lightning.data.batching import find_batch_boundaries, get_evaluation_batch_size
from ppm_lightning.data.context import Context, ContextSource
from ppm_lightning.data.encoder import Encoder, EventAnchors
from ppm_lightning.data.history import EventKeys, History, hash_labels
from ppm_lightning.data.timeline import UNKNOWN, Timeline
from ppm_lightning.estimators.base import Decoder, Distributions, Estimator
from ppm_lightning.models.network import Network
from ppm_lightning.tasks import Task


class NetworkEstimator(Estimator):
    """Predicts with `network`, which must be in evaluation mode. It keeps no state, so threads can share it."""

    def __init__(self, network: Network, encoder: Encoder, tasks: list[Task]) -> None:
        self.network, self.encoder, self.tasks = network, encoder, tasks

    @torch.inference_mode()
    def predict_distributions(
        self, timeline: Timeline, rows: np.ndarray, wait_days: np.ndarray | None = None
    ) -> Distributions:
        keys = None if timeline.history is None else timeline.keys[rows]
        contexts = self.look_up_contexts(timeline.history, keys, wait_days)
        features = self.compute_features(timeline, rows, contexts[0])
        return self.apply_heads(features, self.encoder.get_anchors(timeline, rows), wait_days, *contexts)

    @torch.inference_mode()
    def start_decoding(self, timeline: Timeline, rows: np.ndarray) -> Decoder:
        return _NetworkDecoder.from_prefixes(self, timeline, rows)

    def select_tasks(self, names: Collection[str]) -> Self:
        return type(self)(self.network, self.encoder, [task for task in self.tasks if task.name in names])

    def compute_features(self, timeline: Timeline, rows: np.ndarray, context: Context | None) -> Tensor:
        """Return the shared features at `rows`, in one pass over each case that has any of them."""
        device = self.network.device
        codes, numbers = (tensor.to(device) for tensor in self.encoder.encode(timeline))
        row_cases = timeline.find_cases(rows)
        order = np.lexsort([row_cases, timeline.lengths[row_cases]])
        is_new_case = np.diff(row_cases[order], prepend=-1) != 0
        cases, case_ranks = row_cases[order][is_new_case], is_new_case.cumsum() - 1
        boundaries = find_batch_boundaries(timeline.lengths[cases], get_evaluation_batch_size(device))
        query_positions: np.ndarray = timeline.position[rows] - 1
        parts = []
        for start, end in zip([0, *boundaries], [*boundaries, len(cases)], strict=True):
            length, queries = timeline.lengths[cases[end - 1]], slice(*np.searchsorted(case_ranks, [start, end]))
            # The backbone is causal, so any rows can serve as padding.
            matrix = (timeline.starts[cases[start:end], None] + np.arange(length)).clip(max=len(timeline) - 1)
            indices: np.ndarray = order[queries]
            positions = (case_ranks[queries] - start) * length + query_positions[indices]
            index, selected, flat = (torch.from_numpy(x).to(device) for x in (matrix, indices, positions))
            parts.append(
                self.network.compute_features(codes[index], numbers[index], context and context.select(selected), flat)
            )
        return torch.cat(parts)[torch.from_numpy(order.argsort()).to(device)]

    def look_up_contexts(
        self,
        history: History | None,
        keys: EventKeys | None,
        wait_days: np.ndarray | None,
        cutoff_times: np.ndarray | None = None,
    ) -> tuple[Context | None, Context | None]:
        """Return the context at each event and after its wait, from the history up to at most `cutoff_times`."""
        if history is None or keys is None:
            return None, None
        source, device, count = ContextSource(history, self.encoder.activities), self.network.device, len(keys.time)
        if wait_days is None or not wait_days.any():
            return source.look_up(keys, 0, max_times=cutoff_times).to(device), None
        twice = np.tile(np.arange(count), 2)
        max_times = None if cutoff_times is None else cutoff_times[twice]
        contexts = source.look_up(keys[twice], np.pad(wait_days, (count, 0)), max_times=max_times).to(device)
        return contexts[:count], contexts[count:]

    def apply_heads(
        self,
        features: Tensor,
        anchors: EventAnchors,
        wait_days: np.ndarray | None,
        context: Context | None,
        wait_context: Context | None,
    ) -> Distributions:
        network, distributions = self.network, {}
        waits = np.zeros(len(features)) if wait_days is None else wait_days
        is_waiting = waits > 0
        waiting_names = list(network.waiting_heads) if is_waiting.any() else []
        if waiting_names:
            embedded = network.wait_embedding(anchors.get_wait_features(waits).to(network.device), wait_context)
        for name in (task.name for task in self.tasks):
            loss = network.losses[name]
            if name not in waiting_names or not is_waiting.all():
                output = network.apply_head(name, features, context)[0]
                distributions[name] = loss.to_distribution(output, anchors.get_origins())
            if name in waiting_names:
                output = network.apply_wait_head(name, features, embedded, wait_context)
                after_wait = loss.to_wait_distribution(output, anchors.get_origins(waits), torch.tensor(waits).float())
                distributions[name] = after_wait.where(
                    torch.from_numpy(is_waiting), distributions.get(name, after_wait)
                )
        return distributions


@dataclass
class _NetworkDecoder(Decoder):
    """Keeps the backbone's memory, so that appending an event costs one backbone step.

    Attributes:
        codes: With `numbers`, the encoding of each prefix's last event.
        activity_counts: How often each activity has occurred in each prefix.
        memories: Groups of prefix indexes, each with the backbone's memory. Memories of one shape form one group.
        states: With `events`, the backbone's output and the embedding at each prefix's last event.
        resource_keys: The hash of the resource that appended events get.
        cutoff_times: Context comes only from before these times, at which the real prefixes were last observed.
    """

    estimator: NetworkEstimator
    codes: Tensor
    numbers: Tensor
    activity_counts: Tensor
    memories: list[tuple[np.ndarray, Tensor]]
    states: Tensor
    events: Tensor
    anchors: EventAnchors
    history: History | None
    keys: EventKeys
    resource_keys: np.ndarray
    cutoff_times: np.ndarray

    @classmethod
    def from_prefixes(cls, estimator: NetworkEstimator, timeline: Timeline, rows: np.ndarray) -> "_NetworkDecoder":
        network, lengths = estimator.network, timeline.position[rows]
        codes, numbers = (tensor.to(network.device) for tensor in estimator.encoder.encode(timeline))
        groups = [np.flatnonzero(lengths == length) for length in np.unique(lengths)]  # These need no padding.
        outputs, memories = [], defaultdict(list)
        for group in groups:
            index = torch.from_numpy(rows[group, None] + np.arange(1 - lengths[group[0]], 1)).to(network.device)
            events = network.embedding(codes[index], numbers[index])
            states, memory = network.backbone.extend(events, None)
            counts = network.embedding.count_activities(codes[index])
            outputs.append((counts, states, events[:, -1]))
            memories[memory.shape[1:]].append((group, memory))
        order = torch.from_numpy(np.concatenate(groups).argsort()).to(network.device)
        counts, states, events = (torch.cat(tensors)[order] for tensors in zip(*outputs, strict=True))
        merged = [
            (np.concatenate([group for group, _ in parts]), torch.cat([memory for _, memory in parts]))
            for parts in memories.values()
        ]
        keys, has_no_resource = timeline.keys[rows], np.asarray(timeline.resource[rows] == "", int)
        observed_until = np.where(timeline.is_last[rows], np.iinfo(np.int64).max, keys.time)
        anchors, resource_keys = (
            estimator.encoder.get_anchors(timeline, rows),
            hash_labels([UNKNOWN, ""])[has_no_resource],
        )
        index = torch.from_numpy(rows.copy())
        encoded = codes[index], numbers[index], counts, merged, states, events
        return cls(estimator, *encoded, anchors, timeline.history, keys, resource_keys, observed_until)

    @torch.inference_mode()
    def predict_distributions(self, wait_days: np.ndarray) -> Distributions:
        contexts = self.estimator.look_up_contexts(self.history, self.keys, wait_days, self.cutoff_times)
        features = self.estimator.network.join_features(self.states, self.events, contexts[0])
        return self.estimator.apply_heads(features, self.anchors, wait_days, *contexts)

    @torch.inference_mode()
    def append(self, kept: np.ndarray, codes: np.ndarray, gaps: np.ndarray) -> Decoder:
        network, encoder = self.estimator.network, self.estimator.encoder
        activities = torch.from_numpy(codes).to(network.device)
        event_codes, numbers = encoder.encode_next_event(
            self.codes[kept], self.numbers[kept], activities, torch.from_numpy(gaps).to(self.numbers)
        )
        events = network.embedding(event_codes[:, None], numbers[:, None], self.activity_counts[kept])
        new_indexes = np.full(len(self.codes), -1)
        new_indexes[kept] = np.arange(len(kept))
        states, memories = self.states[kept], []
        for group, memory in self.memories:
            if (is_kept := new_indexes[group] >= 0).any():
                indexes = new_indexes[group[is_kept]]
                states[indexes], new_memory = network.backbone.extend(events[indexes], memory[is_kept])
                memories.append((indexes, new_memory))
        counts = self.activity_counts[kept] + F.one_hot(activities.long(), self.activity_counts.shape[1])
        resource_keys = self.resource_keys[kept]
        keys = self.keys[kept].advance(hash_labels(encoder.activities)[codes - 1], resource_keys, gaps)
        encoded = event_codes, numbers, counts, memories, states, events[:, 0]
        anchors = self.anchors.advance(kept, codes, gaps)
        return _NetworkDecoder(
            self.estimator, *encoded, anchors, self.history, keys, resource_keys, self.cutoff_times[kept]
        )
