"""The autoregressive decoder of a case's future, greedy or sampled. Suffixes, forecasts and simulations use it."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ppm_lightning.data import Timeline
from ppm_lightning.estimators.base import Decoder, Estimator
from ppm_lightning.tasks import NextActivity, NextTime
from ppm_lightning.tasks.losses import END

_PREFIX_EVENTS_PER_CHUNK = 131_072


def roll_out(
    estimator: Estimator,
    timeline: Timeline,
    rows: np.ndarray,
    max_steps: int,
    *,
    seed: int | None = None,
    wait_days: np.ndarray | None = None,
    horizon_days: float = np.inf,
    may_end: np.ndarray | bool = False,
    include_ends: bool = False,
) -> pd.DataFrame:
    """Decode the events that follow the prefixes ending at `rows`, until each case ends.

    Args:
        estimator: Must predict `next_activity`. Without `next_time`, no time passes between events.
        timeline: The cases.
        rows: The last event of each prefix. A row may repeat, to sample several futures.
        max_steps: The maximum number of events per prefix.
        seed: The seed for sampling. None decodes greedily, with median times.
        wait_days: The days that each prefix has already waited. By default 0.
        horizon_days: Events later than this are not decoded.
        may_end: Whether a prefix may end without another event, for all prefixes or for each.
        include_ends: Add a row with the code `END` after the last event of each case that ends within `horizon_days`.
            A case that reaches `max_steps` counts as ended.

    Returns:
        A row per event, in time order within each prefix: the `prefix` as an index into `rows`, the activity's `code`,
        and the `day`, counted from the end of the wait.
    """
    estimator = estimator.select_tasks([NextActivity.name, NextTime.name])
    wait_days = np.zeros(len(rows)) if wait_days is None else wait_days
    may_end = np.broadcast_to(may_end, len(rows))
    generator = None if seed is None else torch.Generator().manual_seed(seed)
    chunk_numbers = timeline.position[rows].cumsum(dtype=np.int64) // _PREFIX_EVENTS_PER_CHUNK
    steps = [(np.zeros(0, int), np.zeros(0, int), np.zeros(0))]
    for chunk in filter(len, np.split(np.arange(len(rows)), 1 + np.flatnonzero(np.diff(chunk_numbers)))):
        cases, case_indexes = np.unique(timeline.find_cases(rows[chunk]), return_inverse=True)
        excerpt = timeline.take(cases)
        decoder = estimator.start_decoding(excerpt, excerpt.starts[case_indexes] + timeline.position[rows[chunk]] - 1)
        policy = _Sampler(generator) if generator else _GreedySearch(timeline.code[rows[chunk]])
        steps += _decode(decoder, policy, chunk, wait_days[chunk], max_steps, horizon_days, may_end[chunk])
    columns = dict(zip(("prefix", "code", "day"), map(np.concatenate, zip(*steps, strict=True)), strict=True))
    events = pd.DataFrame(columns)[include_ends | (columns["code"] != END)]
    return events.sort_values("prefix", kind="stable", ignore_index=True)


class _Sampler:
    def __init__(self, generator: torch.Generator) -> None:
        self.generator = generator

    def choose_codes(self, logits: Tensor) -> Tensor:
        return torch.multinomial(logits.softmax(-1), 1, generator=self.generator)[:, 0]

    def choose_levels(self, count: int) -> Tensor:
        return torch.rand(count, generator=self.generator)

    def select_prefixes(self, indexes: np.ndarray) -> None:
        """Sampling has no state per prefix."""


class _GreedySearch:
    """Takes the most probable activity, with a penalty on repeats, since plain argmax would never leave a loop.

    A transition's log probability is added to those of its earlier occurrences in the decoded path.
    """

    def __init__(self, last_codes: np.ndarray) -> None:
        self.path = torch.from_numpy(last_codes.clip(0)).long()[:, None]
        self.log_probabilities = torch.zeros(len(last_codes), 0)

    def choose_codes(self, logits: Tensor) -> Tensor:
        log_probabilities = logits.float().log_softmax(-1)
        penalties = self.log_probabilities * (self.path[:, :-1] == self.path[:, -1:])
        codes = log_probabilities.scatter_add(1, self.path[:, 1:], penalties).argmax(-1, keepdim=True)
        self.path = torch.cat([self.path, codes], 1)
        self.log_probabilities = torch.cat([self.log_probabilities, log_probabilities.gather(1, codes)], 1)
        return codes[:, 0]

    def choose_levels(self, count: int) -> Tensor:
        return torch.full((count,), 0.5)

    def select_prefixes(self, indexes: np.ndarray) -> None:
        self.path, self.log_probabilities = self.path[indexes], self.log_probabilities[indexes]


def _decode(
    decoder: Decoder,
    policy: _Sampler | _GreedySearch,
    prefixes: np.ndarray,
    wait_days: np.ndarray,
    max_steps: int,
    horizon_days: float,
    may_end: np.ndarray,
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield for each step the prefixes that end and those that continue, with their activity codes and their days."""
    days = np.zeros(len(prefixes))
    for step in range(max_steps):
        distributions: dict = decoder.predict_distributions(wait_days)
        logits = distributions[NextActivity.name].values.clone()
        if step == 0:
            logits[torch.from_numpy(~may_end), END] = -torch.inf
        codes, residual_days = policy.choose_codes(logits).numpy(), np.zeros(len(prefixes))
        if NextTime.name in distributions:
            residual_days += distributions[NextTime.name].quantile(policy.choose_levels(len(prefixes))).numpy()
        yield prefixes[codes == END], codes[codes == END], days[codes == END]
        if not len(kept := np.flatnonzero((codes != END) & (days + residual_days < horizon_days))):
            return
        prefixes, days = prefixes[kept], (days + residual_days)[kept]
        yield prefixes, codes[kept], days
        policy.select_prefixes(kept)
        decoder, wait_days = decoder.append(kept, codes[kept], (wait_days + residual_days)[kept]), np.zeros(len(kept))
    yield prefixes, np.full(len(prefixes), END), days
