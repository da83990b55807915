"""The histogram's losses, against SciPy and values worked out by hand."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from ppm_lightning.distributions import Histogram
from ppm_lightning.tasks import duration_losses as losses


@given(seed=st.integers(0, 10**6))
def test_a_histogram_agrees_with_scipy(seed):
    rng = np.random.default_rng(seed)
    edges, logits = torch.tensor(np.cumsum(rng.random(9) + 0.1)).float(), torch.tensor(rng.normal(size=(1, 8))).float()
    expected = stats.rv_histogram((logits.softmax(1)[0].double().numpy(), edges.double().numpy()), density=False)
    actual, level, days = Histogram.from_logits(logits, edges, 12), rng.uniform(0.02, 0.98), rng.uniform(0, edges[-2])
    assert float(actual.quantile(level)) == pytest.approx(expected.ppf(level), abs=1e-3)
    assert float(1 - actual.cdf(days)) == pytest.approx(expected.sf(days), abs=1e-4)
    loss = losses.compute_likelihood_loss(
        logits.log_softmax(1), edges, torch.zeros(1), torch.zeros(1), torch.tensor([days]).float(), torch.ones(1)
    )
    assert float(loss) == pytest.approx(-expected.logsf(days), abs=1e-3)


@given(seed=st.integers(0, 10**6))
def test_the_starting_histogram_is_near_the_kaplan_meier_estimate(seed):
    rng = np.random.default_rng(seed)
    true, until_now = rng.exponential(60, 3000), rng.uniform(0, 100, 3000)
    days, is_censored = np.minimum(true, until_now), true > until_now
    edges = losses._fit_edges(days)
    expected = stats.ecdf(stats.CensoredData.right_censored(days, is_censored)).cdf.evaluate(edges[1:-3].numpy())
    assert losses.fit_log_prior(edges, days, is_censored).exp().cumsum(0)[:-3].numpy() == pytest.approx(
        expected, abs=0.01
    )


def test_the_ranked_score_of_a_point_mass_is_its_distance_from_the_truth():
    edges, point_masses = torch.arange(11.0), torch.eye(10)[[2, 2, 7]].log()
    days = torch.tensor([2.5, 8.5, 1.5])
    assert losses._compute_ranked_loss(point_masses, edges, days, None).tolist() == [0, 6, 6]
    assert losses._compute_ranked_loss(point_masses, edges, days, torch.full([3], 5.5)).tolist() == [0, 3, 4]
