"""The commands of docs/analyst.md and of the pages that continue it run, from a ticket export to a nightly job."""

import shlex
import sqlite3
from contextlib import closing
from pathlib import Path

import pandas as pd
import pytest
from helpers import read_table
from manual import read_blocks, read_page, run_transcripts

from ppm_lightning.logs.demo_tickets import simulate_tickets


def run_script(ppm, text):
    return "".join(ppm(*shlex.split(line)[1:]) for line in text.splitlines() if line.startswith("ppm "))


def find_unresolved_tickets(events):
    return set(events["Ticket"]) - set(events["Ticket"][events["Activity"] == "Resolve"])


@pytest.mark.slow
def test_the_analysts_walk_through(ppm):
    output = run_transcripts(ppm, read_page("analyst.md").replace("simulate_tickets()", "simulate_tickets(500)"))
    assert "sorting by due date finds" in output and "for alarming on every case" in output
    assert pd.read_csv("backtest/backtest.csv")["moment"].nunique() == 3
    for page in ("forecast.md", "simulation.md"):
        run_transcripts(ppm, read_page(page))
    for page in ("analyst.md", "alarms.md"):
        run_script(ppm, "".join(read_blocks(page, "sh")))
    events, cases = pd.read_csv("tickets.csv"), read_table("predictions.csv")
    unresolved = find_unresolved_tickets(events)
    assert set(cases["case_id"][cases["sla_status"].isin(["running", "paused"])]) == unresolved
    page = Path("worklist.html").read_text(encoding="utf-8")
    assert {ticket for ticket in set(events["Ticket"]) if f'"{ticket}"' in page} == unresolved
    with closing(sqlite3.connect("desk.db")) as database:
        assert len(pd.read_sql("SELECT * FROM history", database)) == (cases["status"] == "open").sum()

    script = Path("nightly.sh").read_text(encoding="utf-8")
    assert "Added 0 rows" in run_script(ppm, script)
    (newer_events := simulate_tickets(530)).to_csv("tickets.csv", index=False)
    run_script(ppm, script)
    pending = read_table("history.csv").query("sla_status in ('running', 'paused')").groupby("as_of")["case_id"]
    assert pending.agg(set).tolist() == [unresolved, find_unresolved_tickets(newer_events)]
