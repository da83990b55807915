"""Distributions, against SciPy."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from ppm_lightning.distributions import Categorical, Histogram


def make_histogram(rng):
    edges, logits = np.r_[0, rng.exponential(2, 6).cumsum()], rng.normal(size=6)
    histogram = Histogram.from_logits(torch.tensor(logits)[None], torch.tensor(edges))
    return histogram, stats.rv_histogram((np.exp(logits), edges), density=False)


@given(seed=st.integers(0, 10**6), level=st.floats(0.01, 0.99), days=st.floats(0, 15))
def test_cdf_quantile_and_mixture(seed, level, days):
    rng = np.random.default_rng(seed)
    (first, expected_first), (second, expected_second) = make_histogram(rng), make_histogram(rng)
    assert first.cdf(days).item() == pytest.approx(expected_first.cdf(days), abs=1e-3)
    assert first.quantile(level).item() == pytest.approx(expected_first.ppf(level), abs=1e-3)
    expected_mixture = (expected_first.cdf(days) + expected_second.cdf(days)) / 2
    assert Histogram.mix([first, second]).cdf(days).item() == pytest.approx(expected_mixture, abs=1e-3)


def test_a_mixture_keeps_a_point_mass():
    at_two, uniform = (Histogram(torch.tensor([edges]), torch.tensor([[0.0, 1]])) for edges in ([2.0, 2], [0.0, 4]))
    mixture = Histogram.mix([at_two, uniform])
    assert [mixture.cdf(days).item() for days in (1, 2, 3)] == [0.125, 0.75, 0.875]


def test_samples_follow_the_distribution():
    histogram, expected = make_histogram(np.random.default_rng(0))
    generator, rows = torch.Generator().manual_seed(0), torch.zeros(4000, dtype=torch.long)
    assert stats.kstest(histogram[rows].sample(generator), expected.cdf).pvalue > 0.01
    mixture = Categorical.mix([Categorical(torch.tensor([p]).log()) for p in ([0.9, 0.1], [0.5, 0.5])])
    assert mixture[rows].sample(generator).float().mean().item() == pytest.approx(0.3, abs=0.02)
