"""`ChunkedHistory`: a `History` in which replacing or looking up a few cases touches only a few chunks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np

from ppm_lightning.data.history import KEY_NAMES, EventKeys, History, TransitionIndex
from ppm_lightning.data.timeline import Timeline

CHUNK_SIZE = 4096
_KEY_COLUMNS = {"activity": "activity"} | {f"from_{name}": name for name in KEY_NAMES}
"""For each column in which a query searches, the field of `EventKeys` that it searches for."""
_ROUNDING_MICROSECONDS = 1000
"""A query's time is computed from days as floats, so it can be slightly earlier than intended."""


@dataclass
class Chunk(History):
    """Consecutive events, with the store's number for each one's case. `History.case` is a hash, and can collide."""

    case_number: np.ndarray

    @classmethod
    def build_empty(cls) -> "Chunk":
        keys = np.zeros(0, np.int32)
        return cls(0, np.zeros(0, np.int64), keys, keys, keys, keys, keys, np.zeros(0, np.float16), keys)

    @classmethod
    def from_timeline(cls, timeline: Timeline, case_numbers: np.ndarray) -> "Chunk":
        """Return the timeline's events in time order. `case_numbers` has a value per event."""
        keys, is_first, is_valid = timeline.keys, timeline.position == 1, timeline.has_real_times
        return cls.from_keys(
            keys, is_first, timeline.gap, is_valid, timeline.now, case_number=case_numbers.astype(np.int32)
        )

    @cached_property
    def key_counts(self) -> dict[str, dict[int, int]]:
        """For each column that queries search, how often each key occurs. For few keys, a dict is faster than NumPy."""
        counts = {column: np.unique(getattr(self, column), return_counts=True) for column in _KEY_COLUMNS}
        return {column: dict(zip(keys.tolist(), n.tolist(), strict=True)) for column, (keys, n) in counts.items()}


@dataclass(frozen=True)
class ChunkedHistory:
    """An immutable sequence of non-empty chunks in time order. Events with equal times are in the same chunk."""

    chunks: Sequence[Chunk] = ()

    @cached_property
    def event_count(self) -> int:
        return sum(len(chunk.time) for chunk in self.chunks)

    def replace_cases(self, is_replaced: np.ndarray, time_range: tuple[int, int], added: Chunk) -> "ChunkedHistory":
        """Return a history that shares the unchanged chunks with this one.

        Args:
            is_replaced: A mask over case numbers. These cases' events are removed.
            time_range: Bounds on the times of the removed and the added events.
            added: The cases' new events, sorted.
        """
        if not self.chunks:
            return ChunkedHistory(_split_chunk(added))
        first, last = self._find_chunks(np.array(time_range))
        bounds = np.r_[0, np.searchsorted(added.time, self._start_times[first + 1 : last + 1]), len(added.time)]
        rebuilt = []
        for chunk, (start, stop) in zip(self.chunks[first : last + 1], pairwise(bounds), strict=True):
            is_removed = is_replaced.take(chunk.case_number)
            old_rows, new_rows = np.flatnonzero(is_removed), slice(start, stop)
            is_untouched = start == stop and not len(old_rows)
            if is_untouched or _has_same_events(chunk.take(old_rows), added.take(new_rows)):
                rebuilt.append(chunk)
            else:
                rebuilt += _split_chunk(Chunk.concatenate([chunk.take(~is_removed), added.take(new_rows)]).sort())
        return ChunkedHistory([*self.chunks[:first], *rebuilt, *self.chunks[last + 1 :]])

    def get_latest(self, count: int, max_time: int) -> Chunk:
        """Return the last `count` events up to `max_time`."""
        parts, missing_count = [], count
        for chunk in reversed(self.chunks[: self._find_chunks(np.array(max_time)) + 1]):
            stop = int(np.searchsorted(chunk.time, max_time, "right"))
            parts.append(chunk.take(slice(max(0, stop - missing_count), stop)))
            if (missing_count := missing_count - stop) <= 0:
                break
        return Chunk.concatenate([Chunk.build_empty(), *reversed(parts)])

    def sort_by_case(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the time and the case number of every event, ordered by case and then by time."""
        case_numbers = np.concatenate([chunk.case_number for chunk in self.chunks])
        # Sorting packed integers is several times as fast as a stable argsort.
        rows = np.sort((case_numbers.astype(np.int64) << 32) + np.arange(len(case_numbers))) & 0xFFFFFFFF
        return np.concatenate([chunk.time for chunk in self.chunks])[rows], case_numbers[rows]

    def build_history(
        self, previous: History, end: int, excluded_cases: np.ndarray, excluded_count: int, queries: EventKeys | None
    ) -> History:
        """Return a history up to `end`: `previous`, plus all but the `excluded_count` events of `excluded_cases`.

        With `queries`, return only a subset that gives the same inter-case features for those events, at their own
        times and from `end` on.
        """
        window_size = TransitionIndex.MAX_WINDOW_SIZE + excluded_count
        chunks = self.chunks if queries is None else self._select_chunks(queries, end, window_size, previous)
        history = Chunk.concatenate(chunks)
        is_kept = ~np.isin(history.case_number, excluded_cases)
        if queries is not None:
            is_kept &= _match_queries(history, queries)
            previous = previous.take(_match_queries(previous, queries))
        return replace(History.concatenate([history.take(is_kept)]), end=end).merge(previous)

    @cached_property
    def _start_times(self) -> np.ndarray:
        return np.array([chunk.time[0] for chunk in self.chunks], np.int64)

    def _find_chunks(self, times: np.ndarray) -> np.ndarray:
        return (np.searchsorted(self._start_times, times, "right") - 1).clip(0)

    def _select_chunks(self, queries: EventKeys, end: int, window_size: int, previous: History) -> list[Chunk]:
        """Select the chunk of each query time, and the chunks with its keys' previous `window_size` transitions."""
        times = np.append(queries.time.clip(max=end), np.full(len(queries.time), end))
        query_chunks = self._find_chunks(times - _ROUNDING_MICROSECONDS)
        selected = {*np.unique(query_chunks).tolist(), *np.unique(self._find_chunks(times)).tolist()}
        for name in KEY_NAMES:
            keys = np.tile(getattr(queries, name), 2)
            selected.update(self._find_windows(name, keys, query_chunks, window_size, previous))
        return [self.chunks[index] for index in sorted(selected)]

    def _find_windows(
        self, name: str, keys: np.ndarray, query_chunks: np.ndarray, window_size: int, previous: History
    ) -> Iterator[int]:
        """Scan backwards from each query's chunk, and yield the chunks that fill the window of its key.

        The backlog feature counts an activity's arrivals since the oldest transition of its window. So chunks with
        arrivals are needed too, if an older chunk or `previous` has a transition.
        """
        start_chunks = set(np.unique(query_chunks).tolist())
        missing_counts: dict[int, int] = {}  # The transitions that each unfilled window still needs.
        arrival_chunks: list[int] = []
        for index in range(max(start_chunks), -1, -1):
            if missing_counts:
                counts = self.chunks[index].key_counts
                if found_keys := missing_counts.keys() & counts[f"from_{name}"].keys():
                    yield from (index, *arrival_chunks)
                    arrival_chunks = []
                    for key in found_keys:
                        if (count := missing_counts.pop(key) - counts[f"from_{name}"][key]) > 0:
                            missing_counts[key] = count
                elif name == "activity" and missing_counts.keys() & counts[name].keys():
                    arrival_chunks.append(index)
            if index in start_chunks:
                missing_counts |= dict.fromkeys(keys[query_chunks == index].tolist(), window_size)
        if arrival_chunks and np.isin(list(missing_counts), previous.from_activity).any():
            yield from arrival_chunks


def _match_queries(history: History, queries: EventKeys) -> np.ndarray:
    masks = [np.isin(getattr(history, column), np.unique(getattr(queries, x))) for column, x in _KEY_COLUMNS.items()]
    return np.logical_or.reduce(masks)


def _has_same_events(first: Chunk, second: Chunk) -> bool:
    return all(map(np.array_equal, first.get_columns().values(), second.get_columns().values()))


def _split_chunk(chunk: Chunk) -> list[Chunk]:
    """Split into copies of at most about `CHUNK_SIZE` events. An empty chunk gives none."""
    count = len(chunk.time)
    targets = np.linspace(0, count, -(-count // CHUNK_SIZE), endpoint=False).astype(int)
    bounds = np.unique(np.append(np.searchsorted(chunk.time, chunk.time[targets]), count))
    return [chunk.take(np.arange(start, stop)) for start, stop in pairwise(bounds)]
