"""A simulated process in which the reasons are known: half of the cases have one planted cause of delay."""

import numpy as np
import pandas as pd

NOISE = ["colour", "branch", "score", "weight"]
ATTRIBUTES = ["amount", "channel", *NOISE]
CAUSES = {
    "amount": r"amount ",
    "channel": r"channel paper",
    "activity": r"Escalate happened",
    "resource": r"Check done by Dana",
    "wait": r"waiting .* after Check",
}
"""For each cause, a pattern for the start of the reason that names it."""
START = pd.Timestamp("2024-01-01")
PERIOD = pd.Timedelta(days=40)


def make_planted_log(cases, seed):
    """Return complete cases. The cause "wait" is a long wait for `Review`, and the others delay `Decide`."""
    return _simulate_log(cases, seed, lambda random, _: random.choice([*CAUSES, *["none"] * len(CAUSES)]))


def make_backlog_log(cases, seed):
    """Return complete cases, of which those that start in every third `PERIOD` wait long for `Review`."""
    return _simulate_log(cases, seed, lambda _, start: "wait" if (start - START) // PERIOD % 3 == 2 else "none")


def _simulate_log(cases, seed, draw_cause):
    random, rows = np.random.default_rng(seed), []
    for number in range(cases):
        time = START + pd.Timedelta(days=random.uniform(0, 365))
        cause = draw_cause(random, time)
        attributes = {
            "cause": cause,
            "amount": round(random.uniform(8000, 12000) if cause == "amount" else random.uniform(100, 2000)),
            "channel": "paper" if cause == "channel" else random.choice(["web", "phone"]),
            "colour": random.choice(["red", "green", "blue"]),
            "branch": f"branch {random.integers(12)}",
            "score": round(random.normal(), 2),
            "weight": round(random.lognormal(3, 1)),
        }
        checker = "Dana" if cause == "resource" else random.choice(["Ali", "Bo", "Chen"])
        steps = [
            ("Register", "portal", 0),
            ("Check", checker, 1),
            *[("Escalate", "desk", 0.5)] * int(cause == "activity"),
            ("Review", "desk", 12 if cause == "wait" else 2),
            ("Decide", "desk", 2 if cause in ("none", "wait") else 10),
            ("Close", "desk", 1),
        ]
        for activity, resource, days in steps:
            time += pd.Timedelta(days=days * random.lognormal(0, 0.25))
            event = {"case_id": f"{seed}-{number}", "activity": activity, "timestamp": time.round("s")}
            rows.append(event | {"resource": resource} | attributes)
    return pd.DataFrame(rows)


def truncate_during_wait(log, now):
    """Shift each case so that `now` is halfway through its wait for `Review`, and drop the later events."""
    following = log.groupby("case_id")["timestamp"].shift(-1)
    halfway = (log["timestamp"] + (following - log["timestamp"]) / 2)[log["activity"].shift(-1) == "Review"]
    shift = log["case_id"].map((pd.Timestamp(now) - halfway).set_axis(log["case_id"][halfway.index]))
    moved = log.assign(timestamp=(log["timestamp"] + shift).dt.round("s"))
    return moved[moved["timestamp"] <= now]


def compute_detection_rates(predictions, log):
    """Return each cause's recall as the first reason, and the fraction of cases whose first reason is noise."""
    first = predictions.set_index("case_id")["reason_1"]
    causes = log.groupby("case_id")["cause"].first()[first.index]
    results = {cause: first[causes == cause].str.match(pattern).mean() for cause, pattern in CAUSES.items()}
    return results | {"noise": first.str.match("|".join(NOISE)).mean()}


def get_period_reasons(model, log, period):
    """Return the first reasons of the cases whose last event is a recent `Check`, at three cutoffs in `period`."""
    cutoffs = [START + (period + fraction) * PERIOD for fraction in (0.6, 0.75, 0.9)]
    rows = pd.concat([model.predict(log, as_of=now, only_open=True, explain=True) for now in cutoffs])
    is_recent = rows["as_of"] - rows["last_event_time"] < pd.Timedelta(days=2)
    return rows["reason_1"][is_recent & (rows["last_activity"] == "Check")]
