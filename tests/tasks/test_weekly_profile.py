"""Working time: the clock against numeric integration, and the profiles on logs whose week is known."""

import numpy as np
import pytest
import torch
from helpers import make_log
from hypothesis import given
from hypothesis import strategies as st

from ppm_lightning.data import Preprocessor
from ppm_lightning.distributions import Histogram
from ppm_lightning.tasks.weekly_profile import fit_weekly_profiles
from ppm_lightning.week_clock import WeekClock

OFFICE_HOURS = np.array([day < 5 and 9 <= hour < 17 for day in range(7) for hour in range(24)])


@given(seed=st.integers(0, 10**6), start_minute=st.integers(0, 10079), minute_count=st.integers(0, 30_000))
def test_the_clock_integrates_the_rate_and_inverts(seed, start_minute, minute_count):
    rates = np.random.default_rng(seed).exponential(size=(3, 168)) + 0.01
    clock, origins = (
        WeekClock(torch.tensor(rates)),
        torch.tensor([[start_minute / 1440, seed % 3]], dtype=torch.float64),
    )
    expected = rates[seed % 3, (start_minute + np.arange(minute_count)) // 60 % 168].sum() / 1440
    working_days = clock.to_working_days(origins, torch.tensor([[minute_count / 1440]], dtype=torch.float64))
    assert working_days.item() == pytest.approx(expected, abs=1e-6)
    assert clock.to_calendar_days(origins, working_days).item() == pytest.approx(minute_count / 1440, abs=1e-6)


def test_a_histogram_has_no_mass_on_a_weekend_or_a_day_off():
    clock = WeekClock(torch.tensor(OFFICE_HOURS + 1e-6)[None])
    friday_noon = torch.tensor([[4.5, 0]])
    histogram = Histogram(torch.tensor([[0.0, 7]]), torch.tensor([[0.0, 1]]), clock, friday_noon)
    # Of the next 40 office hours, 5 are on Friday and 3 on Monday morning.
    assert [histogram.cdf(days).item() for days in (0.5, 2.5, 3)] == pytest.approx([5 / 40, 5 / 40, 8 / 40], abs=1e-4)
    assert histogram.quantile(0.2).item() == pytest.approx(3, abs=1e-3)
    monday_off = histogram.with_clock(clock.with_days_off(np.arange(14) == 7))
    assert [monday_off.cdf(days).item() for days in (3, 4)] == pytest.approx([5 / 32, 8 / 32], abs=1e-4)


def test_each_activity_gets_the_profile_that_it_follows():
    rng = np.random.default_rng(0)
    office_hours = np.flatnonzero(OFFICE_HOURS)
    ends = {
        "office": lambda: (rng.choice(office_hours) + rng.random()) / 24,
        "payment": lambda: 3 + 17.5 / 24,
        "timer": lambda: 7 * rng.random(),
    }
    cases = {
        f"{activity}{n}": [(activity, 7 * (n % 30) + 7 * rng.random()), ("end", 7 * (n % 30 + 2) + draw_end())]
        for activity, draw_end in ends.items()
        for n in range(600)
    }
    log = make_log(cases)
    preprocessor = Preprocessor(end_activities=["end"]).fit(log)
    frame = preprocessor.transform(log).to_frame()
    rates, indexes = fit_weekly_profiles(frame, frame["wait"].to_numpy(), 1.0 - frame["is_last"].to_numpy(), "UTC")
    fractions = {name: rates[indexes[preprocessor.encoder.activities.index(name) + 1]].numpy() / 168 for name in ends}
    assert fractions["office"][OFFICE_HOURS].sum() > 0.97
    assert fractions["payment"][3 * 24 + 17] > 0.95
    assert fractions["timer"][5 * 24 :].sum() == pytest.approx(2 / 7, abs=0.04)
