"""A seeded simulation of a service desk's ticket export, for examples with an SLA."""

import random
from collections.abc import Iterator
from datetime import datetime

import pandas as pd

from ppm_lightning.logs.demo import Step, add_working_hours

_PRIORITY_FRACTIONS = {"high": 0.15, "normal": 0.6, "low": 0.25}
_WAIT_FACTORS = {"high": 0.3, "normal": 1.0, "low": 2.2}
_TEAM_HOURS = {"accounts": 7, "hardware": 12, "network": 18}
_AGENT_FACTORS = {1: 0.7, 2: 1.0, 3: 1.5}


def simulate_tickets(ticket_count: int = 2000, seed: int = 1) -> pd.DataFrame:
    """Return a row per event of each ticket. The desk works from Monday to Friday, 08:00 to 17:00.

    The export ends when the last ticket arrives, so the newest ones are still open.
    """
    rng, arrival, rows = random.Random(seed), datetime(2024, 1, 8, 8), []
    for number in range(1, ticket_count + 1):
        time = arrival = add_working_hours(arrival, rng.expovariate(1 / 0.35))
        (priority,) = rng.choices(list(_PRIORITY_FRACTIONS), list(_PRIORITY_FRACTIONS.values()))
        team = rng.choice(list(_TEAM_HOURS))
        for activity, resource, hours in _simulate_steps(rng, priority, team):
            time = add_working_hours(time, hours * rng.lognormvariate(0, 0.45))
            rows.append((f"T-{number:04}", activity, time.replace(microsecond=0), resource, priority, team))
    log = pd.DataFrame(rows, columns=["Ticket", "Activity", "Timestamp", "Agent", "Priority", "Team"])
    return log[log["Timestamp"] <= arrival].reset_index(drop=True)


def _simulate_steps(rng: random.Random, priority: str, team: str) -> Iterator[Step]:
    agent_number = rng.choice(list(_AGENT_FACTORS))
    agent, factor = f"{team}-{agent_number}", _WAIT_FACTORS[priority]
    work_hours = _TEAM_HOURS[team] * _AGENT_FACTORS[agent_number] * factor
    yield "Open", "portal", 0
    yield "Assign", agent, 1.5 * factor
    if rng.random() < 0.25:
        yield "Request info", agent, 2 * factor
        yield "Receive info", "portal", 14
    if rng.random() < (0.3 if team == "network" else 0.1):
        yield "Escalate", agent, work_hours / 3
        agent, work_hours = "second-line", 20 * factor
    yield "Resolve", agent, work_hours
    if rng.random() < 0.03:
        yield "Reopen", "portal", 6
        yield "Resolve", agent, work_hours / 2
    yield "Close", "portal", 18
