"""Simulated processes in which open cases are hard to distinguish from finished ones."""

import random
from datetime import UTC, datetime, timedelta
from functools import partial

import pandas as pd

START = datetime(2024, 1, 1, tzinfo=UTC)


def generate_order_steps(days_to_pay, rng):
    yield from [("Create", 0), ("Check", 1)]
    if rng.random() < 0.3:
        yield "Clarify", 2
    yield from [("Ship", 2), ("Invoice", 1), ("Pay", days_to_pay), ("Close", 0.3)]


def generate_offer_steps(rng):
    yield from [("Request", 0), ("Send offer", 2)]
    if rng.random() < 0.45:
        yield from [("Accept", 15), ("Deliver", 5), ("Close", 1)]


def generate_ticket_steps(rng):
    yield from [("Open", 0), ("Work", 3), ("Resolve", 2)]
    while rng.random() < 0.3:
        yield from [("Reopen", 5), ("Work", 3), ("Resolve", 2)]


# By name: a generator of (activity, median days before it), and the number of days over which the cases arrive.
PROCESSES = {
    "slow_payers": (partial(generate_order_steps, 90), 200),  # Most cases are open, all after the same activity.
    "migration": (partial(generate_order_steps, 25), 25),  # An export spans less time than the longer cases take.
    "silent_offers": (generate_offer_steps, 280),  # The most frequent end activity can also precede a long wait.
    "reopened": (generate_ticket_steps, 280),  # A resolved case can continue.
}


def simulate_cases(name, rng, case_count=800):
    """Return complete cases, as {case id: [(activity, days since the start of the log), ...]}."""
    (generate_steps, arrival_days), cases = PROCESSES[name], {}
    for index, day in enumerate(sorted(rng.uniform(0, arrival_days) for _ in range(case_count))):
        cases[f"c{index:04}"] = [
            (activity, day := day + wait * rng.lognormvariate(0, 0.5)) for activity, wait in generate_steps(rng)
        ]
    return cases


def write_simulated_logs(directory, seed=0):
    """Write NAME.csv for each process, with the columns that `ppm convert` writes."""
    rng = random.Random(seed)
    for name in PROCESSES:
        rows = [
            (case_id, activity, (START + timedelta(days=day)).isoformat("T", "seconds"))
            for case_id, events in simulate_cases(name, rng).items()
            for activity, day in events
        ]
        events = pd.DataFrame(rows, columns=["case_id", "activity", "timestamp"])
        events.assign(resource="").to_csv(directory / f"{name}.csv", index=False)
