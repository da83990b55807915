"""Outlier timestamps are reported; sparse tails and small files of running cases are not."""

import numpy as np
import pandas as pd
import pytest
from helpers import get_public_log, make_log

from ppm_lightning.logs import read_log
from ppm_lightning.logs.demo import demo_log
from ppm_lightning.logs.timestamps.outliers import find_outliers

DEMO = read_log(demo_log(300)).events
END = DEMO["timestamp"].max()


def read_with_dates(dates):
    log = DEMO.copy()
    for row, date in dates.items():
        log.loc[row, "timestamp"] = date
    return read_log(log)


@pytest.mark.parametrize("years", [[-54], [75], [1], [-1], [-10], [1, 1, 2, 18, -54]])
def test_a_wrong_year_is_named_and_does_not_set_now(years):
    rows = DEMO.index[DEMO.duplicated("case_id") & (DEMO["timestamp"] < END)][50::300][: len(years)]
    dates = {row: DEMO["timestamp"][row] + pd.DateOffset(years=shift) for row, shift in zip(rows, years, strict=True)}
    log = read_with_dates(dates)
    assert log.now == END
    assert set(log.outlier_cases) == set(DEMO["case_id"][rows])
    assert all(f"{date:%Y-%m-%d}" in log.notes[-1] for date in dates.values())


def test_a_placeholder_on_many_rows():
    log = read_with_dates(dict.fromkeys(DEMO.index[DEMO["timestamp"] < END][::4], pd.Timestamp("2099-12-31", tz="UTC")))
    assert log.now == END and len(log.outlier_cases) > 200


def test_a_single_case_is_judged_by_the_waits_of_the_first_log():
    def get_outlier_cases(days, first):
        return read_log(
            make_log({"7": [("a", 0), ("b", days)]}), None, first and read_log(first).conventions
        ).outlier_cases

    assert get_outlier_cases(600, None) == [] and get_outlier_cases(27_000, None) == ["7"]
    make_log({"1": [("a", 0), ("b", 800)]}).to_csv("slow.csv", index=False)
    make_log({"1": [("a", 0), ("b", 8)]}).to_csv("quick.csv", index=False)
    assert get_outlier_cases(600, "slow.csv") == [] and get_outlier_cases(600, "quick.csv") == ["7"]


def test_a_new_case_with_a_wrong_year_and_a_unix_time_of_zero():
    log = make_log({"1": [("a", 0), ("b", 1)], "2": [("a", 2), ("b", 3)], "3": [("a", 18 * 365)]})
    assert read_log(log).outlier_cases == ["3"]
    assert read_log(log.assign(timestamp=[0, *range(1_710_400_000, 1_710_400_004)])).outlier_cases == ["1"]


def test_an_old_stalled_case_and_a_second_season_are_not_outliers():
    recent = {str(case): [("a", case), ("b", case + 1)] for case in range(30)}
    assert not read_log(make_log({**recent, "old": [("a", -700), ("b", -699)]})).outlier_cases
    season = {f"next {case}": [("a", 400 + case), ("b", 401 + case)] for case in range(10)}
    assert read_log(make_log(recent | season)).now == pd.Timestamp("2024-01-01", tz="UTC") + pd.Timedelta(days=410)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["BPIC13_incidents.xes.gz", "BPIC15_1.xes.gz", "BPIC20_InternationalDeclarations.xes.gz", "Sepsis.xes.gz"]
)
def test_public_logs_with_sparse_tails_have_no_outliers_at_any_cutoff(name):
    events = read_log(get_public_log(name)).events
    cases, instants = events["case_id"].factorize()[0], events["timestamp"].array.asi8
    cutoffs = np.sort(instants)
    for cutoff in [*cutoffs[:30], *cutoffs[-30:], *np.linspace(cutoffs[0], cutoffs[-1], 40)]:
        assert not find_outliers(cases[instants <= cutoff], instants[instants <= cutoff], None)[0].any()
