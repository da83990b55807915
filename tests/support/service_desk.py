"""A simulated service desk whose future is known: office hours, finite teams, priorities and a leaking column.

    python -m tests.support.service_desk OUTPUT_DIRECTORY [SEED]

Writes `export.csv`, the log as exported at CUTOFF (a Friday at 17:00 UTC), and `complete.csv`, the same
process until all cases have ended. `simulate_log(seed, scenario, future_seed)` gives other futures of the
same export, which are the ground truth for what-if scenarios.
"""

import heapq
import itertools
import sys
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

HOURS_PER_DAY, CUTOFF_DAY, LAST_ARRIVAL_DAY = 8, 100, 140  # Working days since the start.
WORKING_DAYS = pd.bdate_range("2024-01-01", periods=2000)
CUTOFF = WORKING_DAYS[CUTOFF_DAY - 1] + pd.Timedelta(hours=17)
ARRIVALS_PER_DAY = 14
PRIORITIES = {"high": 0.15, "normal": 0.6, "low": 0.25}
TEAMS = {"network": 0.42, "accounts": 0.53, "vendor": 0.05}
STAFF = {"desk": 2, "network": 2, "accounts": 3, "vendor": 10**6}
SERVICE_HOURS = {"desk": 0.6, "network": 2.4, "accounts": 2.0, "vendor": 640.0}


@dataclass
class Scenario:
    """What changes at CUTOFF. `speed` and `staff` are keyed by team."""

    arrival_factor: float = 1.0
    speed: dict[str, float] = field(default_factory=dict)
    staff: dict[str, int] = field(default_factory=dict)


def simulate_log(seed: int = 1, scenario: Scenario | None = None, future_seed: int = 0) -> pd.DataFrame:
    rng, active = np.random.default_rng(seed), Scenario()
    agenda, sequence, rows, cases = [], itertools.count(), [], {}
    queues, busy = {team: [] for team in STAFF}, dict.fromkeys(STAFF, 0)

    def schedule(hour: float, kind: str, case: int = -1) -> None:
        heapq.heappush(agenda, (hour, next(sequence), kind, case))

    def start_work(team: str, hour: float) -> None:
        while queues[team] and busy[team] < active.staff.get(team, STAFF[team]):
            case = heapq.heappop(queues[team])[-1]
            busy[team] += 1
            duration = rng.gamma(3, SERVICE_HOURS[team] / active.speed.get(team, 1) / 3)
            schedule(hour + duration, "Triage" if team == "desk" else "Resolve", case)

    def enqueue_case(team: str, hour: float, case: int) -> None:
        heapq.heappush(queues[team], (list(PRIORITIES).index(cases[case]["priority"]), hour, case))
        start_work(team, hour)

    schedule(0.01, "Open")
    schedule(CUTOFF_DAY * HOURS_PER_DAY, "cutoff")
    while agenda:
        hour, _, kind, case = heapq.heappop(agenda)
        if kind == "cutoff":
            rng, active = np.random.default_rng([seed, future_seed]), scenario or active
            for team in STAFF:
                start_work(team, hour)
            continue
        resource = "portal"
        if kind == "Open":
            case = len(cases)
            priority, team = (rng.choice(list(table), p=list(table.values())) for table in (PRIORITIES, TEAMS))
            cases[case] = {"priority": priority, "team": team, "region": rng.choice(list("ABCDEF"))}
            enqueue_case("desk", hour, case)
            if hour < LAST_ARRIVAL_DAY * HOURS_PER_DAY:
                schedule(hour + rng.exponential(HOURS_PER_DAY / ARRIVALS_PER_DAY / active.arrival_factor), "Open")
        elif kind in ("Triage", "Resolve"):
            resource = "desk" if kind == "Triage" else cases[case]["team"]
            busy[resource] -= 1
            start_work(resource, hour)
            draw = rng.random()
            if kind == "Resolve":
                cases[case]["resolved_by"] = f"{resource}-{rng.integers(3)}"
                schedule(*((hour + rng.uniform(1, 16), "Reopen") if draw < 0.01 else (hour + 40, "Close")), case)
            elif draw < 0.008:
                schedule(hour + 0.1, "Wait for change", case)
            elif draw < 0.25:
                schedule(hour + 0.1, "Request info", case)
            else:
                enqueue_case(cases[case]["team"], hour, case)
        elif kind == "Request info":
            schedule(hour + rng.gamma(2, 8), "Receive info", case)
        elif kind == "Wait for change":
            schedule(hour + rng.uniform(250, 1500), "Change done", case)
        elif kind != "Close":
            enqueue_case(cases[case]["team"], hour, case)
        rows.append((case, kind, hour, resource))

    log = pd.DataFrame(rows, columns=["case_id", "activity", "timestamp", "resource"])
    day, hour = np.divmod(log["timestamp"], HOURS_PER_DAY)
    log["timestamp"] = (WORKING_DAYS[day.astype(int)] + pd.to_timedelta(9 + hour.to_numpy(), "h")).floor("s")
    log = log.join(pd.DataFrame.from_dict(cases, "index"), on="case_id")
    return log.assign(case_id=log["case_id"].map("T{:05}".format))


def export_log(log: pd.DataFrame, cutoff: pd.Timestamp = CUTOFF) -> pd.DataFrame:
    """As a ticket system exports it: `resolved_by` is on every row of a resolved case, and empty otherwise."""
    export = log[log["timestamp"] <= cutoff]
    is_resolved = export["activity"].eq("Resolve").groupby(export["case_id"]).transform("any")
    return export.assign(resolved_by=export["resolved_by"].where(is_resolved))


if __name__ == "__main__":
    output_directory = Path(sys.argv[1])
    output_directory.mkdir(parents=True, exist_ok=True)
    complete = simulate_log(int(sys.argv[2]) if len(sys.argv) > 2 else 1)
    complete.to_csv(output_directory / "complete.csv", index=False)
    export_log(complete).to_csv(output_directory / "export.csv", index=False)
