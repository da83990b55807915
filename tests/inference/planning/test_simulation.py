"""Simulated logs and scenarios, against the service desk's known future."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import read_table, write_file
from service_desk import CUTOFF, Scenario, export_log, simulate_log

import ppm_lightning
from ppm_lightning.errors import UserError

pytestmark = pytest.mark.slow

EXPORT = export_log(simulate_log(1))
END = CUTOFF + pd.Timedelta(weeks=8)


@pytest.fixture(scope="module")
def run(ppm, get_shared_directory):
    def fill(directory):
        EXPORT.to_csv(directory / "desk.csv", index=False)
        ppm("fit", f"--data.path={directory}/desk.csv", f"--trainer.default_root_dir={directory}")

    return get_shared_directory("desk_simulation", fill) / "lightning_logs" / "version_0"


@pytest.fixture(scope="module")
def model(run):
    return ppm_lightning.load(run)


def compute_true_backlog(change):
    cases = [simulate_log(1, change, seed).groupby("case_id")["timestamp"] for seed in range(6)]
    return np.mean([((times.min() <= END) & (times.max() > END)).sum() for times in cases])


def get_last_week(table):
    return table[table["week_start"] == table["week_start"].max()].set_index(["quantity", "group"]).sort_index()


def test_a_simulated_log_continues_the_export(ppm, run):
    import pm4py

    simulate = ["simulate", f"--ckpt_path={run}", "--weeks=8"]
    ppm(*simulate, "--output=a.csv"), ppm(*simulate, "--output=a.xes"), ppm(*simulate, "--output=b.csv", "--seed=1")
    log, traces = read_table("a.csv"), pm4py.read_xes("a.xes")
    assert list(log) == list(EXPORT) and Path("a.csv").read_text() != Path("b.csv").read_text()
    assert traces[["case:concept:name", "concept:name"]].to_numpy().tolist() == log.iloc[:, :2].to_numpy().tolist()
    assert json.loads(ppm("inspect", "a.csv", "--json"))["events"] == len(log)

    times = pd.to_datetime(log["timestamp"]).dt.tz_localize(None)
    assert (
        times.between(EXPORT["timestamp"].max(), END).all()
        and times.groupby(log["case_id"]).is_monotonic_increasing.all()
    )
    assert (times.dt.day_of_week < 5).all() and (times - times.dt.normalize()).between("9h", "17h").all()
    last_activities = EXPORT.groupby("case_id")["activity"].last()
    is_old = log["case_id"].isin(last_activities.index)
    assert (last_activities[log["case_id"][is_old]] != "Close").all()
    assert last_activities.index[last_activities == "Resolve"].isin(log["case_id"]).mean() > 0.95
    assert (log[~is_old].groupby("case_id")["activity"].first() == "Open").all()
    resolved = log[log["activity"] == "Resolve"]
    assert (resolved["resource"] == resolved["team"]).mean() > 0.97
    actual = simulate_log(1).query("@CUTOFF < timestamp <= @END")
    fractions = [events["activity"].value_counts(normalize=True) for events in (log, actual)]
    assert fractions[0].sub(fractions[1], fill_value=0).abs().max() < 0.01
    assert len(log) == pytest.approx(len(actual), rel=0.2)  # Two Poisson draws of the arrivals differ by 6%.


def test_simulated_events_keep_local_office_hours_and_holidays(model):
    export = EXPORT.assign(timestamp=EXPORT["timestamp"] + pd.Timedelta(weeks=18))  # It ends on 20 September.
    times = model.simulate(export, weeks=7, timezone="Europe/Berlin", calendar="DE")["timestamp"]
    assert times.map(pd.Timestamp.utcoffset).nunique() == 2 and set(times.dt.hour) - {17} == set(range(9, 17))
    dates = set(times.dt.strftime("%m-%d"))
    assert {"10-02", "10-04"} <= dates and "10-03" not in dates


def test_a_simulation_can_be_continued(model):
    export = EXPORT.assign(timestamp=EXPORT["timestamp"].dt.tz_localize("UTC"))
    longer = pd.concat([export, model.simulate(export, weeks=1)])
    case_ids = model.simulate(longer, weeks=1)["case_id"].drop_duplicates()
    assert (~case_ids.isin(longer["case_id"])).sum() == pytest.approx(70, rel=0.4)


@pytest.mark.parametrize(
    ("scenario", "change"),
    [
        ({"arrival_factor": 1.6}, Scenario(arrival_factor=1.6)),
        ({"capacity_factor": {"Network": 0.5}}, Scenario(staff={"network": 1})),
    ],
)
def test_an_overloaded_team_builds_the_true_backlog(model, scenario, change):
    week = get_last_week(model.forecast(EXPORT, weeks=8, scenario=scenario))
    assert week["expected"]["backlog", ""] == pytest.approx(compute_true_backlog(change), rel=0.2)
    assert week["expected_unchanged"]["backlog", ""] == pytest.approx(compute_true_backlog(Scenario()), rel=0.2)
    assert week["expected"]["load"].idxmax() == "network"
    for quantity in ("cycle_time_days", "late_fraction"):
        assert week["expected"][quantity, ""] > 1.2 * week["expected_unchanged"][quantity, ""]


def test_capacities_are_estimated_and_an_idle_team_gains_nothing(model):
    week = get_last_week(model.forecast(EXPORT, weeks=8, scenario={"capacity_factor": {"accounts": 2}}))
    true_capacities = {"network": 2 * 40 / 2.4, "accounts": 3 * 40 / 2.0}
    estimates = week["expected_unchanged"]
    assert estimates["capacity"][list(true_capacities)].to_dict() == pytest.approx(true_capacities, rel=0.2)
    assert set(estimates["capacity_lower_bound"].index) == {"portal", "vendor"}
    assert week["expected"]["backlog", ""] == pytest.approx(estimates["backlog", ""], rel=0.03)


def test_a_shorter_wait_shortens_the_cycle_time_by_that_wait(model):
    table = model.forecast(EXPORT, scenario={"wait_factor": {"Close": 0.2}, "capacity": {"portal": 1e6}})
    cycle_times = table[table["quantity"] == "cycle_time_days"]
    assert (cycle_times["expected_unchanged"] - cycle_times["expected"]).mean() == pytest.approx(0.8 * 7, abs=0.7)


def test_without_arrivals_the_backlog_drains(model):
    week = get_last_week(model.forecast(EXPORT, weeks=8, scenario={"arrival_factor": 0}, deadline=10))
    assert week["expected"]["arrivals", ""] == 0 and np.isnan(week["expected"]["cycle_time_days", ""])
    assert week["expected"]["backlog", ""] < 0.4 * week["expected_unchanged"]["backlog", ""]


def test_the_command_reports_a_scenario(ppm, run):
    label = "<script>alert(1)</script>"
    EXPORT.replace("vendor", label).to_csv("desk.csv", index=False)
    sla = write_file("sla.yaml", "within: {by: priority, values: {high: 1min, normal: 9999d, low: 9999d}}")
    forecast = ["forecast", f"--ckpt_path={run}", "--data.path=desk.csv", "--group_by=team", "--output=weeks.csv"]
    output = ppm(*forecast, f"--sla={sla}", f"--scenario={write_file('more.yaml', 'arrival_factor: 1.6')}")
    assert "'network' fills up first" in output and "lower bound" in output
    table, page = read_table("weeks.csv"), Path("weeks.html").read_text()
    assert table.query("quantity == 'late_fraction'")["expected"].mean() == pytest.approx(0.15, abs=0.04)
    series = table[table["quantity"].str.endswith("_events")].groupby(["quantity", "group"])
    assert page.count("<svg") == 3 + len(series) and "&lt;script&gt;" in page and "<script>" not in page

    write_file("weeks.html", "My notes")
    assert "would replace" in ppm.run_and_expect_error(*forecast)
    assert Path("weeks.html").read_text() == "My notes"


def test_an_export_of_open_cases_cannot_be_simulated(model):
    is_closed = EXPORT["activity"].eq("Close").groupby(EXPORT["case_id"]).transform("any")
    with pytest.raises(UserError, match="too few finished cases"):
        model.simulate(EXPORT[~is_closed])
