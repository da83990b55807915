"""Intervals cover what they promise, however few cases they were calibrated on."""

import pytest
import torch

from ppm_lightning.tasks.calibration import RatioQuantiles


def simulate_durations(cases, prefixes):
    """Predicted and true times. All of a case's prefixes have nearly the same size and the same error."""
    size, error = torch.randn(2, cases, 1).exp()
    predicted = size * (1 + torch.rand(cases, prefixes) / 10)
    return predicted.flatten(), (predicted * error).flatten()


@pytest.mark.parametrize(("cases", "prefixes"), [(20, 40), (100, 40), (3000, 1)])
@pytest.mark.parametrize("promised", [0.5, 0.8])
def test_coverage_on_new_cases(cases, prefixes, promised):
    torch.manual_seed(0)
    fractions = []
    for _ in range(100):
        calibration = RatioQuantiles.fit(*simulate_durations(cases, prefixes), cases, offset=1e-6)
        predicted, true = simulate_durations(500, 1)
        tail = calibration.find_tail_probability(promised)
        low, high = map(calibration.to_distribution(predicted).quantile, (tail, 1 - tail))
        fractions.append(((low <= true) & (true <= high)).float().mean())
    assert float(torch.stack(fractions).mean()) == pytest.approx(promised, abs=0.04)
