"""`CaseDataset`: an encoded timeline, from which a batch is one gather."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import Dataset

from ppm_lightning.data.batch import Batch, WaitSamples, move_to_device
from ppm_lightning.data.context import CONTEXT_DROPOUT, Context, ContextSource, draw_training_lags
from ppm_lightning.data.preprocessor import Preprocessor
from ppm_lightning.data.timeline import Timeline
from ppm_lightning.data.wait_sampling import compute_sampling_rates, draw_wait_fractions, hash_uniform
from ppm_lightning.tasks import Task

_MAX_CACHED_CONTEXTS = 1_000_000
"""An event's context takes 80 bytes, so a larger dataset recomputes it in each epoch."""
_MAX_CACHED_GPU_CONTEXTS = 10_000_000
_SAMPLE_EVENT_COUNT, _MIN_SAMPLE_CASE_COUNT = 100_000, 1000


@dataclass(frozen=True)
class BatchShape:
    """The sizes to which a batch is padded."""

    case_count: int
    length: int
    wait_count: int


@dataclass(frozen=True)
class Chunk:
    """The host's part of some consecutive batches: their indexes and wait samples, concatenated.

    Attributes:
        case_groups: The case indexes of each global batch.
        shapes: The shape of this process's part of each batch.
        rows: The timeline's row at each position.
        context: The table of event contexts, unless it is the dataset's cached one.
        context_rows: The row of that table at each position.
    """

    case_groups: Sequence[np.ndarray]
    shapes: list[BatchShape]
    rows: Tensor
    context: Context | None
    context_rows: Tensor | None
    waits: WaitSamples | None


class CaseDataset(Dataset):
    """A timeline as tensors with one row per event, plus a padding row. An item is a case's index.

    Args:
        timeline: The events.
        preprocessor: The fitted preprocessor that encodes them.
        max_length: Batches contain at most this many events of each case. Targets still come from the whole case.
        is_held_out: Whether the model was neither trained nor calibrated on these cases.
        is_training: Whether to weight recent events more, and to mask and lag the context at random.

    Attributes:
        lengths: The number of events that each case has in a batch.
        in_window: The events at which a loss or a score counts.
    """

    def __init__(
        self,
        timeline: Timeline,
        preprocessor: Preprocessor,
        max_length: int | None = None,
        is_held_out: bool = True,
        is_training: bool = False,
    ) -> None:
        self.timeline, self.preprocessor = timeline, preprocessor
        self.max_length, self.is_held_out, self.is_training = max_length, is_held_out, is_training
        self.lengths, self.in_window = timeline.lengths, timeline.in_window
        if max_length:
            self.lengths = self.lengths.clip(max=max_length)
            self.in_window = self.in_window & (timeline.position <= max_length)
        self.event_count = int(self.lengths.sum())
        self.codes, self.numbers = (F.pad(tensor, (0, 0, 0, 1)) for tensor in preprocessor.encoder.encode(timeline))
        self.origins = F.pad(
            preprocessor.encoder.get_anchors(timeline, np.arange(len(timeline))).get_origins(), (0, 0, 0, 1)
        )
        self.context_source = timeline.history and ContextSource(timeline.history, preprocessor.encoder.activities)
        self.has_time_order = preprocessor.options.split != "kfold"
        if is_training:
            _ = self.wait_sampling_rates  # Computed later, its temporary arrays would add to the peak memory.

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, case_index: int) -> int:
        return range(len(self))[case_index]

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @cached_property
    def wait_sampling_rates(self) -> np.ndarray:
        max_wait_days = self.preprocessor.wait_quantiles.max_wait_days
        return compute_sampling_rates(self.timeline.to_frame(), max_wait_days, self.has_time_order)

    @cached_property
    def context(self) -> Context | None:
        """The inter-case features at every event, and a padding row."""
        return move_to_device(self._compute_event_context(np.arange(len(self.timeline))), self.device)

    def to(self, device: torch.device) -> Self:
        """Return the dataset with its tensors on `device`."""
        if device == self.device:
            return self
        moved = copy.copy(self)
        moved.codes, moved.numbers, moved.origins = (x.to(device) for x in (self.codes, self.numbers, self.origins))
        vars(moved).pop("context", None)
        return moved

    def sample_cases(self) -> Self:
        """Return a fixed random sample of about 100,000 events and at least 1,000 cases. A smaller dataset is kept."""
        case_count = max(len(self) * _SAMPLE_EVENT_COUNT // self.event_count, _MIN_SAMPLE_CASE_COUNT)
        if case_count >= len(self):
            return self
        timeline = self.timeline.take(np.sort(np.random.default_rng(0).choice(len(self), case_count, replace=False)))
        return type(self)(timeline, self.preprocessor, self.max_length, self.is_held_out, self.is_training)

    def get_labels(self, task: Task) -> Tensor:
        """Return the task's encoded target at each event, and NaN where it has none."""
        frame = self.timeline.to_frame()
        has_target = task.mask(frame).to_numpy(bool) & self.in_window
        return torch.from_numpy(np.where(has_target, task.encode(frame), np.nan).astype(np.float32))

    def get_scored_examples(self, task: Task) -> tuple[np.ndarray, Tensor]:
        """Return the rows at which the task is scored, and their labels."""
        labels = self.get_labels(task)
        rows = np.flatnonzero(self.timeline.is_prefix & ~labels.isnan().numpy())
        return rows, labels[torch.from_numpy(rows)]

    def collate(self, case_indexes: Sequence[int]) -> Batch:
        """The `collate_fn` for a plain `DataLoader`. `MultiTaskModule` adds the targets of its tasks."""
        seed = int(torch.randint(2**31, ())) if self.is_training else 0
        return next(self.iterate_batches(self.prepare_chunk([np.asarray(case_indexes)], seed=seed)))

    def prepare_chunk(
        self,
        groups: Sequence[np.ndarray],
        rank: int = 0,
        world_size: int = 1,
        seed: int | None = None,
        shapes: Sequence[BatchShape] | None = None,
    ) -> Chunk:
        """Prepare a batch for each group of cases, with every `world_size`-th case from `rank`. It uses no GPU.

        Args:
            groups: The case indexes of each global batch.
            rank: This process's index.
            world_size: The number of processes.
            seed: The seed of the wait samples. None draws none.
            shapes: The shape of each batch. By default the smallest that fits.
        """
        matrices = [
            self._build_row_matrix(cases[rank::world_size], shapes[index] if shapes else None)
            for index, cases in enumerate(groups)
        ]
        rows, sizes = np.concatenate([matrix.ravel() for matrix in matrices]), [matrix.size for matrix in matrices]
        waits, wait_counts = (None, [0] * len(sizes)) if seed is None else self._sample_waits(rows, sizes, shapes, seed)
        shapes = [BatchShape(len(m), m.shape[1], count) for m, count in zip(matrices, wait_counts, strict=True)]
        return Chunk(groups, shapes, torch.from_numpy(rows), *self._index_event_context(rows, seed or 0), waits)

    def iterate_batches(self, chunk: Chunk) -> Iterator[Batch]:
        """Copy `chunk` to the device without synchronizing, and yield its batches, which have no targets yet."""
        chunk = move_to_device(chunk, self.device)
        context, positions, samples = chunk.context or self.context, slice(0, 0), slice(0, 0)
        for cases, shape in zip(chunk.case_groups, chunk.shapes, strict=True):
            positions = slice(positions.stop, positions.stop + shape.case_count * shape.length)
            samples, rows = slice(samples.stop, samples.stop + shape.wait_count), chunk.rows[positions]
            yield Batch(
                torch.from_numpy(cases),
                rows,
                self.codes.index_select(0, rows).unflatten(0, (shape.case_count, shape.length)),
                self.numbers.index_select(0, rows).unflatten(0, (shape.case_count, shape.length)),
                self.origins.index_select(0, rows),
                context and context.select(chunk.context_rows[positions]),  # type: ignore[index]
                chunk.waits and chunk.waits[samples],
            )

    def _build_row_matrix(self, cases: np.ndarray, shape: BatchShape | None) -> np.ndarray:
        """Return the row at each of cases x positions. A process without a case gets one position of padding."""
        lengths = self.lengths[cases]
        case_count, length = (shape.case_count, shape.length) if shape else (max(len(cases), 1), lengths.max(initial=1))
        matrix, positions = np.full((case_count, length), len(self.timeline), np.int32), np.arange(length)
        rows = self.timeline.starts[cases, None] + positions
        matrix[: len(cases)] = np.where(positions < lengths[:, None], rows, len(self.timeline))
        return matrix

    def _compute_event_context(self, rows: np.ndarray) -> Context | None:
        if not self.context_source:
            return None
        lag_days = draw_training_lags(hash_uniform(rows, 0, stream=5)) if self.is_training else 0
        return self.context_source.look_up(self.timeline.keys[rows], 0, lag_days, padding_count=1)

    def _index_event_context(self, rows: np.ndarray, seed: int) -> tuple[Context | None, Tensor | None]:
        """Return a `Chunk`'s `context` and `context_rows`. A masked event gets the padding row."""
        if not self.context_source:
            return None, None
        padding_row = len(self.timeline)
        if self.is_training:
            rows = np.where(hash_uniform(rows, seed, stream=2) < CONTEXT_DROPOUT, padding_row, rows)
        if padding_row <= (_MAX_CACHED_CONTEXTS if self.codes.is_cpu else _MAX_CACHED_GPU_CONTEXTS):
            return None, torch.from_numpy(rows)
        unique_rows = np.unique(rows[rows != padding_row])
        return self._compute_event_context(unique_rows), torch.from_numpy(np.searchsorted(unique_rows, rows))

    def _sample_waits(
        self, rows: np.ndarray, sizes: list[int], shapes: Sequence[BatchShape] | None, seed: int
    ) -> tuple[WaitSamples, list[int]]:
        """Draw the wait samples of consecutive batches, whose `rows` have these `sizes`, and count them."""
        indexes, fractions = draw_wait_fractions(rows, self.wait_sampling_rates, seed)
        batch_starts = np.cumsum(sizes) - sizes
        first_samples = np.searchsorted(indexes, batch_starts)
        counts = np.diff(first_samples, append=len(indexes))
        slot_counts = np.array([shape.wait_count for shape in shapes]) if shapes else counts
        # A slot past its batch's count is padding: it repeats row 0 at position 0 with weight 0.
        slots = np.arange(slot_counts.sum()) - np.repeat(slot_counts.cumsum() - slot_counts, slot_counts)
        is_sample = slots < np.repeat(counts, slot_counts)
        samples = np.where(is_sample, np.repeat(first_samples, slot_counts) + slots, len(indexes))
        indexes, fractions = np.append(indexes, 0)[samples], np.append(fractions, 0)[samples]
        event_rows = rows[indexes] * is_sample
        wait_days = self.timeline.wait[event_rows] * fractions
        waits = WaitSamples(
            torch.from_numpy((indexes - np.repeat(batch_starts, slot_counts)) * is_sample),
            torch.from_numpy(is_sample.astype(np.float32)),
            self.preprocessor.encoder.get_anchors(self.timeline, event_rows).get_wait_features(wait_days),
            self._compute_wait_context(event_rows, wait_days, seed),
        )
        return waits, slot_counts.tolist()

    def _compute_wait_context(self, rows: np.ndarray, wait_days: np.ndarray, seed: int) -> Context | None:
        if not self.context_source:
            return None
        keys = self.timeline.keys[rows]
        if not self.is_training:
            return self.context_source.look_up(keys, wait_days)
        lag_days = draw_training_lags(hash_uniform(rows, seed, stream=3))
        context = self.context_source.look_up(keys, wait_days, lag_days, padding_count=1)
        is_masked = hash_uniform(rows, seed, stream=4) < CONTEXT_DROPOUT / 2
        return context.select(torch.from_numpy(np.where(is_masked, len(rows), np.arange(len(rows)))))
