"""The demo log: a seeded simulation of an insurer's claims desk."""

import random
from collections.abc import Iterator
from datetime import datetime, timedelta

import pandas as pd

_START_HOUR, _END_HOUR = 8, 17
_CLERKS = ["clerk-1", "clerk-2", "clerk-3"]
_SURVEYOR_HOURS = {"surveyor-1": 9, "surveyor-2": 24}

Step = tuple[str, str, float]
"""An activity, its resource, and its median wait in working hours."""


def demo_log(cases: int = 1200, seed: int = 7) -> pd.DataFrame:
    """Simulate `cases` claims. The log ends when the last claim arrives, so the newest ones are still open."""
    rng = random.Random(seed)
    arrival = datetime(2024, 1, 8, _START_HOUR)
    rows = []
    for number in range(1, cases + 1):
        time = arrival = add_working_hours(arrival, rng.expovariate(1 / 1.8))
        for activity, resource, hours in _simulate_claim(rng):
            time = add_working_hours(time, hours * rng.lognormvariate(0, 0.3))
            rows.append((f"claim-{number:04}", activity, time.replace(microsecond=0), resource))
    log = pd.DataFrame(rows, columns=["case_id", "activity", "timestamp", "resource"])
    return log[log["timestamp"] <= arrival].reset_index(drop=True)


def _simulate_claim(rng: random.Random) -> Iterator[Step]:
    clerk = rng.choice(_CLERKS)
    is_online = rng.random() < 0.6
    is_large = rng.random() < (0.2 if is_online else 0.7)
    handler = "senior-handler" if is_large else "handler"
    yield "Register claim", "portal" if is_online else clerk, 0
    yield "Check documents", clerk, 2 if is_online else 6
    # clerk-3 requests documents most often, and each repetition is less likely.
    rework_probability = 0.7 if clerk == "clerk-3" else 0.12
    while rng.random() < rework_probability:
        yield "Request documents", clerk, 0.5
        yield "Receive documents", "portal" if is_online else "mailroom", 12 if is_online else 36
        yield "Check documents", clerk, 3
        rework_probability *= 0.3
    yield "Assess claim", handler, 10 if is_large else 4
    if is_large:
        surveyor = rng.choice(list(_SURVEYOR_HOURS))
        yield "Inspect damage", surveyor, 18
        yield "Write report", surveyor, _SURVEYOR_HOURS[surveyor]
    if rng.random() < (0.25 if is_large else 0.1):
        yield "Reject claim", handler, 3
    else:
        yield "Approve claim", handler, 3
        yield "Pay claim", "finance", 27 if is_large else 8
    yield "Close claim", clerk, 2


def add_working_hours(time: datetime, hours: float) -> datetime:
    days, hours_into_day = divmod(
        time.hour + time.minute / 60 + time.second / 3600 - _START_HOUR + hours, _END_HOUR - _START_HOUR
    )
    weeks, weekday = divmod(time.weekday() + int(days), 5)
    midnight = datetime(time.year, time.month, time.day)
    return midnight + timedelta(weeks=weeks, days=weekday - time.weekday(), hours=_START_HOUR + hours_into_day)
