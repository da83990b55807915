"""Likelihood ratios against a Markov chain's exact ones, and their calibration against ranks."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import make_log
from hypothesis import given
from hypothesis import strategies as st

from ppm_lightning.data import Timeline
from ppm_lightning.distributions import Categorical
from ppm_lightning.estimators import Estimator
from ppm_lightning.estimators.anomalies import Evidence, compute_anomaly_scores
from ppm_lightning.tasks import NextActivity
from ppm_lightning.tasks.event_counts import EventCounts

CODES = {"A": 1, "B": 2, "C": 3}
CHAIN = np.random.default_rng(0).dirichlet(np.ones(4), 4)
"""P(next code | code), where 0 is the end."""
TRAINING_TRACES = ["ABC"] * 5 + ["ABBC"] * 3 + ["BC"]


def make_timeline(traces, is_finished=True):
    events = make_log({index: list(zip(trace, range(99), strict=False)) for index, trace in enumerate(traces)})
    events["resource"] = np.where(events["activity"] == "A", "Ann", "Ben")
    timeline = Timeline.from_events(events, events["timestamp"].max())
    return timeline.update(
        code=events["activity"].map(CODES).to_numpy(),
        is_finished=np.full(len(events), is_finished),
        open_probability=np.full(len(events), 1.0 - is_finished),
    )


class MarkovChain(Estimator):
    def __init__(self):
        self.tasks = [NextActivity()]
        self.tasks[0].fit(make_timeline(TRAINING_TRACES).to_frame())

    def predict_distributions(self, timeline, rows, wait_days=None):
        return {"next_activity": Categorical(torch.tensor(CHAIN[timeline.code[rows]]).log())}


def compute_probability(trace, is_finished):
    codes = [CODES[activity] for activity in trace] + [0] * is_finished
    return CHAIN[codes[:-1], codes[1:]].prod()


@given(st.lists(st.text("ABC", min_size=2, max_size=7), min_size=1, max_size=3), st.booleans())
def test_ratios_are_those_of_the_edited_cases(traces, is_finished):
    evidence = Evidence(MarkovChain(), make_timeline(traces, is_finished))
    for trace, first_step in zip(traces, evidence.first_steps, strict=True):
        for index in range(1, len(trace)):
            deletion_ratios = {
                length: compute_probability(trace[:index] + trace[index + length :], is_finished)
                / compute_probability(trace, is_finished)
                for length in (1, 2, 3)
            }
            surprise = 1 / CHAIN[CODES[trace[index - 1]], CODES[trace[index]]]
            expected = {"unexpected": (deletion_ratios[1] + surprise) / 4}
            for length, ratio in deletion_ratios.items():
                starts = range(max(index - length - 5, 0), index - length + 1)
                copy_count = sum(trace[start : start + length] == trace[index : index + length] for start in starts)
                expected[f"repeat {length}"] = 0.08 * copy_count * max(ratio - 1, 0)
            assert {kind: evidence.ratios[kind][first_step + index] for kind in expected} == pytest.approx(expected)


def test_counts_give_the_probabilities_worked_out_by_hand():
    counts = EventCounts.fit(make_timeline(TRAINING_TRACES).to_frame())
    assert counts.predict_first_activity(4).tolist() == pytest.approx([0.025, 0.825, 0.125, 0.025])
    # B is followed 3 times by B and 9 times by C.
    after_b = counts.advance_distributions(torch.tensor([[0, 0, 1, 0]], dtype=torch.float64))
    assert after_b[0].tolist() == pytest.approx([0, 0, 3 / 13, 9 / 13])
    # 9 cases have B, and 3 have it twice. The prior is 0.25.
    hazards, survival = counts.compute_repeat_probabilities(
        np.array([2, 2, 2, 2]), np.array([True, False, False, True])
    )
    assert hazards == pytest.approx([1, 2.25 / 9, 0.25 / 3, 1]) and survival[2] == pytest.approx(0.25 * 0.25 / 3)
    # C occurs 9 times, 8 of them after A. A never occurs after A.
    ratios = counts.compute_precedence_ratios(np.array([1, 1, 3, 3]), np.array([True, False, False, True]))
    assert ratios[counts.frequent_codes.index(1)] == pytest.approx([8 / 7.5, 8 / 0.5, 9 / 7.5, 9 / 0.5])
    # Ann does all 8 events of A, among 29 events.
    ratios = counts.compute_resource_ratios(np.array([1, 1, 1]), pd.Index(["Ann", "Ben", "Cem"]))
    assert ratios == pytest.approx([8 / (7 * 29 / 8 + 1), 8, 0.8])


def test_scores_are_conformal_ranks():
    ratios = 100 / np.arange(999, 0, -1)
    scores = compute_anomaly_scores(ratios, torch.tensor(ratios).log())
    assert scores == pytest.approx(np.arange(1, 1000) / 1000)


@given(st.lists(st.floats(-8, 12), max_size=300))
def test_scores_rise_with_the_ratio_and_the_threshold_is_bounded(log_ratios):
    ratios = np.r_[np.geomspace(1e-4, 1e7, 200), np.inf]
    scores = compute_anomaly_scores(ratios, torch.tensor(sorted(log_ratios)))
    assert (np.diff(scores) >= 0).all() and scores[0] == 0 and scores[-1] == 1
    max_threshold = max(30, 15.001 * np.exp(np.quantile(log_ratios or [0], 0.75)))
    assert (scores[ratios < 3] < 0.99).all() and (scores[ratios > max_threshold] > 0.99).all()
