"""`CaseLoader`: which cases make each batch, and in which shape."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import batched
from typing import Self

import numpy as np
import torch

from ppm_lightning.data.batch import Batch
from ppm_lightning.data.dataset import BatchShape, CaseDataset, Chunk
from ppm_lightning.data.targets import Targets

_MIN_BATCH_SIZE, _STEPS_PER_EPOCH = 768, 32
_MAX_SHAPE_COUNT = 8
_WAIT_COUNT_DEVIATIONS = 6
_MAX_CACHED_EVENTS = 500_000
_MAX_CHUNK_BATCHES, _MAX_CHUNK_POSITIONS = 64, 131_072
"""A whole epoch's wait samples would take gigabytes on a large log."""


def get_evaluation_batch_size(device: torch.device) -> int:
    """A larger batch overflows a CPU's caches, and no longer amortises a GPU's launch overhead further."""
    return 2048 if device.type == "cpu" else 32_768


def choose_batch_size(event_count: int, device: torch.device, min_size: int = _MIN_BATCH_SIZE) -> int:
    """Return the largest size that the device gains from while an epoch keeps 32 steps."""
    return min(max(event_count // _STEPS_PER_EPOCH, min_size), get_evaluation_batch_size(device))


@dataclass
class CaseLoader:
    """Batches of about `batch_size` events. All processes take the same steps, each with a part of the cases.

    Attributes:
        targets: The targets to add to each batch. Without them, no waits are sampled either.
        seed: With a seed, the cases are reshuffled and the waits resampled in each epoch.
        by_length: Batch cases of similar length, which saves padding. Otherwise each batch is a random sample.
        fixed_shapes: Pad each batch to one of at most eight shapes, so that a device can replay its step.
    """

    dataset: CaseDataset
    batch_size: int
    targets: Targets | None = None
    seed: int | None = None
    rank: int = 0
    world_size: int = 1
    epoch: int = 0
    by_length: bool = True
    fixed_shapes: bool = False

    batch_sampler = None  # Lightning expects this attribute beside `sampler`.

    def __post_init__(self) -> None:
        cases = np.arange(len(self.dataset))
        self._cases = cases if self.by_length else np.random.default_rng(0).permutation(cases)
        self._shapes: list[BatchShape] | None = None
        self._cached_batches: list[Batch] | None = None
        ordered = self._order_cases(self._cases)
        if self.fixed_shapes and self.by_length:
            self._boundaries, self._shapes = self._plan_fixed_shapes(ordered)
        else:
            self._boundaries = find_batch_boundaries(self.dataset.lengths[ordered], self.batch_size)

    @property
    def sampler(self) -> Self:
        """Lightning calls `sampler.set_epoch`."""
        return self

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return len(self._boundaries) + 1

    def __iter__(self) -> Iterator[Batch]:
        # This must be a generator: on resuming, Lightning creates the iterator before it sets the epoch.
        if self.seed is not None or self.dataset.event_count > _MAX_CACHED_EVENTS:
            yield from self._iterate_epoch()
            return
        self._cached_batches = self._cached_batches or list(self._iterate_epoch())
        yield from self._cached_batches

    def _iterate_epoch(self) -> Iterator[Batch]:
        for prepare in self._plan_chunks(self.epoch):
            for batch in self.dataset.iterate_batches(prepare()):
                yield self.targets.add_to(batch, self.world_size) if self.targets else batch

    def _plan_chunks(self, epoch: int) -> Iterator[Callable[[], Chunk]]:
        """Yield for each chunk of `epoch` the function that prepares it."""
        cases, steps, wait_seed = self._cases, np.arange(len(self)), 0
        if self.seed is not None:
            rng = np.random.default_rng([self.seed, epoch])
            cases, steps, wait_seed = rng.permutation(cases), rng.permutation(steps), int(rng.integers(2**31))
        groups = np.split(self._order_cases(cases), self._boundaries)
        for chunk_steps in batched(steps, min(_MAX_CHUNK_BATCHES, math.ceil(_MAX_CHUNK_POSITIONS / self.batch_size))):
            yield partial(
                self.dataset.prepare_chunk,
                [groups[step] for step in chunk_steps],
                self.rank,
                self.world_size,
                seed=wait_seed if self.targets and self.targets.uses_waits.any() else None,
                shapes=self._shapes and [self._shapes[step] for step in chunk_steps],
            )

    def _order_cases(self, cases: np.ndarray) -> np.ndarray:
        return cases[np.argsort(self.dataset.lengths[cases], kind="stable")] if self.by_length else cases

    def _plan_fixed_shapes(self, cases: np.ndarray) -> tuple[list[int], list[BatchShape]]:
        """Divide `cases`, which are sorted by length, into buckets, and each bucket into equal batches."""
        lengths, timeline = self.dataset.lengths[cases], self.dataset.timeline
        wait_rates = np.add.reduceat(self.dataset.wait_sampling_rates[:-1], timeline.starts)[cases]
        boundaries: list[int] = []
        shapes, start = [], 0
        for length in _choose_bucket_lengths(lengths, self.batch_size):
            end = int(np.searchsorted(lengths, length, side="right"))
            batch_count = math.ceil((end - start) / max(1, self.batch_size // length))
            case_count = math.ceil((end - start) / batch_count / self.world_size)
            # The capacity for wait samples is exceeded too rarely to matter, and the excess is then dropped.
            mean, variance = wait_rates[start:end].mean(), wait_rates[start:end].var()
            capacity = case_count * mean + _WAIT_COUNT_DEVIATIONS * math.sqrt(case_count * (variance + mean))
            boundaries += np.linspace(start, end, batch_count + 1).astype(int)[1:].tolist()
            shapes += [BatchShape(case_count, length, math.ceil(capacity) + 1)] * batch_count
            start = end
        return boundaries[:-1], shapes


def find_batch_boundaries(lengths: np.ndarray, batch_size: int) -> list[int]:
    """Return where to split `lengths` so that a padded batch has at most `batch_size` positions, or one case."""
    boundaries = [0]
    while (start := boundaries[-1]) < len(lengths):
        max_lengths = np.maximum.accumulate(lengths[start : start + batch_size])
        boundaries.append(start + max(1, int((max_lengths * np.arange(1, len(max_lengths) + 1) <= batch_size).sum())))
    return boundaries[1:-1]


def _choose_bucket_lengths(lengths: np.ndarray, batch_size: int) -> list[int]:
    """Merge the bucket whose cases need the least padding into the next longer one, until few enough remain.

    Merging then continues wherever it saves a batch, since a nearly empty batch overweights its cases.
    """
    bucket_lengths, counts = np.unique(lengths, return_counts=True)
    while True:
        capacities = np.maximum(1, batch_size // bucket_lengths)
        batch_counts = np.ceil(counts / capacities)
        saves_batch = np.ceil((counts[:-1] + counts[1:]) / capacities[1:]) < batch_counts[:-1] + batch_counts[1:]
        if not (is_candidate := saves_batch | (len(counts) > _MAX_SHAPE_COUNT)).any():
            return bucket_lengths.tolist()
        index = int(np.where(is_candidate, counts[:-1] * np.diff(bucket_lengths), np.inf).argmin())
        counts[index + 1] += counts[index]
        bucket_lengths, counts = np.delete(bucket_lengths, index), np.delete(counts, index)
