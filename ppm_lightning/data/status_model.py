"""A mixture cure model of which cases are open: life tables of the wait after each activity, where cured means ended.

A case's last event counts as a wait that is censored at the time of the export.
"""

from dataclasses import dataclass, field, fields

import numpy as np
import pandas as pd

from ppm_lightning.data.timeline import Timeline

EDGES = np.r_[0, 2 ** (np.arange(-20, 29) / 2)]
"""The life tables' bins, in days: from 84 seconds to 45 years, in steps of √2."""
_BIN_COUNT = len(EDGES) - 1
# Each bin's hazard is smoothed by 3 + 0.1 * (censored cases) pseudo-cases at 0.7 times the previous bin's hazard, and
# 0.5 at the prior's. The count grows with the censored cases, so that a few late events cannot make them all open.
_CARRIED_CASES, _CARRIED_FRACTION, _DECAY, _BORROWED_CASES = 3, 0.1, 0.7, 0.5
_MILESTONE_COUNT, _MIN_CORRELATION, _MIN_Z_SCORE = 48, 0.3, 4
_MIN_VISITS, _MAX_STATES = 10, 4096
_RARE_END_FRACTION, _MAX_RARE_ENDS_FRACTION = 0.05, 0.1
# An activity that accounts for under 2% of the ends may be a long wait instead. Unless its survival curve has a plateau
# (3 cases idle for 3 times its median wait), open_probability >= 0.8 * 0.94 ** (ends / (1 + transitions)).
_MAX_DOUBTFUL_END_FRACTION, _PLATEAU_CASES, _PLATEAU_WAIT_RATIO = 0.02, 3, 3
_LONG_WAIT_PRIOR, _LONG_WAIT_DECAY = 0.8, 0.94
_WAIT_LIMIT_QUANTILE = 0.95
_AMBIGUOUS_OPEN_FRACTION, _AMBIGUOUS_WAIT_FRACTION = 0.25, 1 / 3


@dataclass
class Waits:
    """Events in case order.

    Attributes:
        activity: Codes from 1, and 0 for an unknown activity.
        is_last: Whether the event is its case's last so far.
        days: Until the case's next event, or after its last event until now.
    """

    activity: np.ndarray
    is_last: np.ndarray
    days: np.ndarray

    @classmethod
    def from_timeline(cls, timeline: Timeline, skips_outliers: bool = False) -> "Waits":
        rows = timeline.has_real_times if skips_outliers else slice(None)
        return cls(timeline.code[rows].clip(0).astype(np.int64), timeline.is_last[rows], timeline.wait[rows])

    def mark_first_occurrences(self) -> np.ndarray:
        """Return True at each case's first event of each activity."""
        return ~pd.Index(self._get_case_indexes() * (self.activity.max() + 1) + self.activity).duplicated()

    def accumulate(self, values: np.ndarray) -> np.ndarray:
        """Return the cumulative sum within each case. Intermediate integer overflow cancels out."""
        total = np.cumsum(values)
        return total - np.append(0, total[self.is_last])[self._get_case_indexes()]

    def _get_case_indexes(self) -> np.ndarray:
        return np.cumsum(self.is_last) - self.is_last


@dataclass
class StatusModel:
    """A case's probability of being open, from its state and its idle time.

    A state is the last activity with the relevant milestones that the case has passed: "Pay, after Ship" may be an
    end where "Pay, before Ship" is none. Milestones are the most frequent activities, each with a bit.

    Attributes:
        bits: For each activity, its bit if it is a milestone, and else 0.
        relevant: For each activity, the bits of the milestones that tell whether it ends its case.
        states: The ascending keys of the common states.
        continuation_probability: P(another event | idle for each of the `EDGES`), per activity and then per state.
        wait_limit_days: For each activity, the 95th percentile of the wait for the next event.
        is_ambiguous: Whether the log's time span is too short to distinguish ends from long waits.
        max_idle_days: For each activity, the idle time after which a case is scored as finished. Empty for no limit.
    """

    bits: np.ndarray
    relevant: np.ndarray
    states: np.ndarray
    continuation_probability: np.ndarray
    wait_limit_days: np.ndarray
    is_ambiguous: bool = False
    max_idle_days: np.ndarray = field(default_factory=lambda: np.zeros(0))

    def __post_init__(self) -> None:
        for name in (each.name for each in fields(self) if each.type is np.ndarray):
            setattr(self, name, np.asarray(getattr(self, name)))  # A checkpoint stores tensors.

    @classmethod
    def fit(cls, waits: Waits, activity_count: int) -> "StatusModel":
        activity, is_last, count, is_first = (
            waits.activity,
            waits.is_last,
            activity_count + 1,
            waits.mark_first_occurrences(),
        )
        case_counts = np.bincount(activity[is_first], minlength=count)
        bits, milestones = np.zeros(count, np.int64), np.argsort(-case_counts, kind="stable")[:_MILESTONE_COUNT]
        bits[milestones] = 1 << np.arange(len(milestones))
        passed = waits.accumulate(bits[activity] * is_first)
        relevant = _find_relevant_milestones(waits, passed, count)

        keys = activity << _MILESTONE_COUNT | passed & relevant[activity]
        visits = pd.Series(keys[relevant[activity] > 0]).value_counts().head(_MAX_STATES)
        states = np.sort(visits.index[visits >= _MIN_VISITS].to_numpy(np.int64))
        state, activity_of_state = pd.Index(states).get_indexer(keys), states >> _MILESTONE_COUNT

        bin_position, has_state = _to_bin_position(waits.days), state >= 0
        pooled = _estimate_hazards(np.zeros_like(activity), is_last, bin_position, np.zeros((1, _BIN_COUNT)))
        by_activity = _estimate_hazards(activity, is_last, bin_position, pooled.repeat(count, 0))
        by_activity[0] = pooled
        by_state = _estimate_hazards(
            state[has_state], is_last[has_state], bin_position[has_state], by_activity[activity_of_state]
        )
        survival = np.cumprod(1 - np.r_[by_activity, by_state][:, ::-1], 1)[:, ::-1]
        wait_cdf = 1 - np.cumprod(1 - by_activity, 1)
        median_wait, wait_limit_days = (
            EDGES[1 + (wait_cdf < fraction * wait_cdf[:, -1:]).sum(1)] for fraction in (0.5, _WAIT_LIMIT_QUANTILE)
        )
        model = cls(
            bits, relevant, states, np.c_[1 - survival, np.zeros(len(survival))].astype(np.float32), wait_limit_days
        )

        # If rare last activities account for under 10% of the ends, their cases are treated as stalled and stay open.
        last = activity[is_last]
        is_open = model.compute_open_probability(model.find_states(waits), waits.days[is_last])
        ended = np.bincount(last, 1 - is_open, count)
        is_rare = ended < _RARE_END_FRACTION * case_counts
        never_ends = is_rare & ((ended[is_rare].sum() < _MAX_RARE_ENDS_FRACTION * ended.sum()) | (ended < 0.5))
        floor = np.maximum(never_ends[:, None], _compute_long_wait_floor(waits, ended * ~never_ends))
        model.continuation_probability = np.maximum(
            model.continuation_probability, np.r_[floor, floor[activity_of_state]], dtype=np.float32
        )

        span = waits.accumulate(waits.days).max()
        has_long_waits = is_open @ median_wait[last] > _AMBIGUOUS_WAIT_FRACTION * span * is_open.sum()
        model.is_ambiguous = bool(is_open.mean() > _AMBIGUOUS_OPEN_FRACTION and has_long_waits)
        return model

    def find_states(self, waits: Waits) -> np.ndarray:
        """Return each case's row in `continuation_probability`, which depends only on that case's events."""
        last = waits.activity[waits.is_last]
        if not len(self.states):
            return last
        passed = waits.accumulate(self.bits[waits.activity] * waits.mark_first_occurrences())[waits.is_last]
        keys = last << _MILESTONE_COUNT | passed & self.relevant[last]
        state = np.searchsorted(self.states, keys).clip(max=len(self.states) - 1)
        return np.where(self.states[state] == keys, len(self.bits) + state, last)

    def compute_open_probability(self, states: np.ndarray, idle_days: np.ndarray) -> np.ndarray:
        bin_position = _to_bin_position(idle_days)
        edge, fraction = bin_position.astype(int), bin_position % 1
        return (
            self.continuation_probability[states, edge] * (1 - fraction)
            + self.continuation_probability[states, edge + 1] * fraction
        )


def _compute_long_wait_floor(waits: Waits, end_counts: np.ndarray) -> np.ndarray:
    """Return the minimum of `continuation_probability` per activity and edge, for rare ends that may be long waits.

    The life table takes every wait that outlasts the observed ones for an end, however short the follow-up was.
    """
    count, is_last = len(end_counts), waits.is_last
    transitions = pd.Series(waits.days[~is_last]).groupby(waits.activity[~is_last])
    transition_counts = np.bincount(waits.activity[~is_last], minlength=count)
    median_wait = transitions.median().reindex(range(count)).to_numpy()
    last = waits.activity[is_last]
    plateau_counts = np.bincount(last, waits.days[is_last] > _PLATEAU_WAIT_RATIO * median_wait[last], count)
    is_rare = (end_counts > 0) & (end_counts < _MAX_DOUBTFUL_END_FRACTION * end_counts.sum())
    if end_counts[is_rare].sum() >= _MAX_RARE_ENDS_FRACTION * end_counts.sum():  # The process has many different ends.
        return np.zeros((count, len(EDGES)))
    has_plateau = plateau_counts >= np.minimum(_PLATEAU_CASES, np.bincount(last, minlength=count))
    floor = _LONG_WAIT_PRIOR * _LONG_WAIT_DECAY ** (end_counts / (1 + transition_counts)) * (is_rare & ~has_plateau)
    return np.outer(floor, 2 * waits.days[~is_last].max(initial=0) >= EDGES)


def _find_relevant_milestones(waits: Waits, passed: np.ndarray, count: int) -> np.ndarray:
    """Return for each activity the milestones whose passing correlates with its being the case's last so far."""
    rows, keys = pd.factorize(waits.activity << _MILESTONE_COUNT | passed)
    visits, lasts, activity = np.bincount(rows), np.bincount(rows, waits.is_last), keys >> _MILESTONE_COUNT
    events = np.bincount(activity, visits, count).clip(1)
    last_fraction, relevant = np.bincount(activity, lasts, count) / events, np.zeros(count, np.int64)
    for bit in range(min(count, _MILESTONE_COUNT)):
        passed_fraction, joint_fraction = (
            np.bincount(activity, n * (keys >> bit & 1), count) / events for n in (visits, lasts)
        )
        variances = passed_fraction * (1 - passed_fraction) * last_fraction * (1 - last_fraction)
        correlation = np.abs(joint_fraction - passed_fraction * last_fraction) / np.sqrt(variances + 1e-12)
        is_relevant = correlation > np.maximum(_MIN_CORRELATION, _MIN_Z_SCORE / np.sqrt(events))
        relevant |= is_relevant.astype(np.int64) << bit
    return relevant


def _to_bin_position(days: np.ndarray) -> np.ndarray:
    """Return the bin index plus the fraction of that bin that `days` covers."""
    return np.interp(days, EDGES, np.arange(_BIN_COUNT + 1)).clip(max=_BIN_COUNT - 1e-6)


def _estimate_hazards(
    group: np.ndarray, is_last: np.ndarray, bin_position: np.ndarray, prior: np.ndarray
) -> np.ndarray:
    """Return P(next event within the bin | none before it) for each group and bin."""
    cells = group * _BIN_COUNT + bin_position.astype(int)

    def count_cells(weights: np.ndarray | None) -> np.ndarray:
        return np.bincount(cells, weights, prior.size).reshape(prior.shape)

    transition_counts = count_cells(~is_last)
    at_risk = count_cells(None)[:, ::-1].cumsum(1)[:, ::-1] - count_cells(is_last * (1 - bin_position % 1))
    observed_to_expected = (transition_counts.sum(1) + 1) / ((at_risk * prior).sum(1) + 1)
    transition_counts = transition_counts + _BORROWED_CASES * (observed_to_expected[:, None] * prior).clip(max=1)
    hazards, previous = np.zeros(prior.shape), np.zeros(len(prior))
    carried = _CARRIED_CASES + _CARRIED_FRACTION * np.bincount(group, is_last, len(prior))
    for k in range(_BIN_COUNT):
        previous = (transition_counts[:, k] + carried * _DECAY * previous) / (at_risk[:, k] + carried + _BORROWED_CASES)
        hazards[:, k] = previous
    return hazards
