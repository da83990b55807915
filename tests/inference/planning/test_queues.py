"""The queue simulation, against Lindley's recursion and queueing theory."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ppm_lightning.inference.planning.queues import run_queues

DURATIONS = st.floats(0, 10)


def run_single_queue(ready_times, interval, burst=0.0):
    count = len(ready_times)
    limits = np.array([interval]), np.array([burst])
    return run_queues(np.array(ready_times), np.ones(count, bool), np.zeros(count, int), *limits)


@given(st.lists(DURATIONS, min_size=1).map(sorted), DURATIONS)
def test_one_server_follows_lindleys_recursion(ready_times, interval):
    expected = [ready_times[0]]
    for time in ready_times[1:]:
        expected.append(max(time, expected[-1] + interval))
    assert run_single_queue(ready_times, interval) == pytest.approx(expected)


def test_the_mean_delay_is_that_of_an_md1_queue():
    ready_times = np.random.default_rng(0).exponential(1 / 0.7, 100_000).cumsum()
    assert (run_single_queue(ready_times, 1.0) - ready_times).mean() == pytest.approx(0.7 / (2 * 0.3), rel=0.05)


def test_a_burst_passes_at_once_and_the_rest_at_the_rate():
    assert run_single_queue([5.0] * 5, interval=1.0, burst=2.0).tolist() == [5, 5, 5, 6, 7]


@given(st.lists(st.tuples(DURATIONS, st.booleans(), st.integers(0, 2)), min_size=1))
def test_events_keep_their_waits_and_servers_their_rates(rows):
    waits, is_first, servers = map(np.array, zip(*rows, strict=True))
    is_first[0], intervals = True, np.array([0, 0.5, 3])
    times = run_queues(waits, is_first, servers, intervals, np.zeros(3))
    delays = times - np.where(is_first, 0, np.roll(times, 1)) - waits
    assert (delays > -1e-9).all() and (delays[servers == 0] < 1e-9).all()
    for server, interval in enumerate(intervals):
        assert (np.diff(np.sort(times[servers == server])) > interval - 1e-9).all()
