"""The weekly forecast, against `predict` and against what happened."""

import numpy as np
import pandas as pd
import pytest

import ppm_lightning
from ppm_lightning.errors import UserError
from ppm_lightning.logs.demo import demo_log

WEEK = pd.Timedelta(weeks=1)
LOG = demo_log(800, seed=1).assign(timestamp=lambda log: log["timestamp"].dt.tz_localize("UTC"))
CASES = LOG.groupby("case_id")["timestamp"].agg(["first", "last"])
ENDS = [LOG["activity"].iloc[0], "Close claim"]
NOW = pd.Timestamp("2024-04-03 12:00", tz="UTC")


@pytest.fixture(scope="module")
def model(_trained_once):
    return ppm_lightning.load(_trained_once)


def test_the_closures_are_the_sum_of_the_cases_chances(model):
    closed = model.forecast(LOG, as_of=NOW, weeks=2).query("quantity == 'closed'")
    assert closed["week_start"].tolist() == [NOW, NOW + WEEK]
    for weeks, total in enumerate(closed["expected"].cumsum(), 1):
        rows = model.predict(LOG, as_of=NOW, deadline=NOW + weeks * WEEK, only_open=True)
        assert total == pytest.approx((rows["open_probability"] * (1 - rows["late_probability"])).sum(), abs=0.2)


@pytest.mark.slow
def test_forecasts_at_past_moments_come_true(model):
    tables = []
    for now in pd.date_range("2024-02-07 12:00", periods=6, freq="26D", tz="UTC"):
        begun = CASES[CASES["first"] <= now]
        in_week = LOG[LOG["case_id"].isin(begun.index) & LOG["timestamp"].between(now, now + WEEK)]
        counts = {"": begun["last"].between(now, now + WEEK).sum(), **in_week["activity"].value_counts()}
        table = model.forecast(LOG, as_of=now, weeks=1).query("quantity in ['closed', 'events']")
        tables.append(table.assign(true=table["group"].map(counts).fillna(0)))
    rows = pd.concat(tables)
    totals = rows.groupby("group")[["expected", "true"]].sum().query("true > 35")
    assert {"", "Pay claim", "Close claim"} <= set(totals.index)
    assert totals["expected"].tolist() == pytest.approx(totals["true"].tolist(), rel=0.3)
    assert rows["true"].between(rows["low"], rows["high"]).mean() > 0.7


@pytest.mark.slow
def test_later_events_change_nothing_and_a_wider_interval_holds_a_narrower(model):
    table = model.forecast(LOG, as_of=NOW, weeks=1)
    pd.testing.assert_frame_equal(table, model.forecast(LOG[LOG["timestamp"] <= NOW], as_of=NOW, weeks=1))
    wide = model.forecast(LOG, as_of=NOW, weeks=1, interval=0.999)
    assert (wide["low"] <= table["low"]).all() and (wide["high"] > table["high"]).iloc[0]


def test_no_more_cases_close_than_are_open(model):
    with pytest.warns(UserWarning, match="counts only the open cases"):
        one = model.forecast(LOG.head(2), weeks=8, interval=0.99).query("quantity == 'closed'")
        none = model.forecast(LOG[LOG["case_id"] == "claim-0001"], end_activities=["Close claim"])
    assert one["high"].max() == 1 and one["expected"].sum() == pytest.approx(1, abs=0.05)
    assert len(none) == 4 and not none[["expected", "low", "high"]].to_numpy().any()


@pytest.mark.parametrize("options", [{"weeks": 0}, {"weeks": 1.5}, {"weeks": 1000}, {"interval": 80}])
def test_invalid_options_are_named(model, options):
    with pytest.raises(UserError, match=f"`{next(iter(options))}` (takes|must)"):
        model.forecast(LOG.head(20), **options)


def get_counts(table, quantity, column="expected"):
    """Return a quantity's sum over its groups, by week."""
    return table[table["quantity"] == quantity].groupby("week_start")[column].sum().to_numpy()


def repeat_cases(weekly_counts):
    """Return a log in which copies of finished cases arrive in these numbers, in the weeks before NOW."""
    rng, starts = np.random.default_rng(0), CASES["first"].iloc[:400]
    weeks = np.arange(-len(weekly_counts), 0).repeat(weekly_counts)
    originals = starts.iloc[rng.integers(len(starts), size=len(weeks))]
    shifts = (weeks - ((originals - NOW) // WEEK).to_numpy()) * WEEK
    log = pd.DataFrame({"case_id": originals.index, "shift": shifts}).reset_index().merge(LOG)
    log = log.assign(case_id="copy-" + log["index"].astype(str), timestamp=log["timestamp"] + log["shift"])
    return log.loc[log["timestamp"] <= NOW, list(LOG)]


def test_the_totals_come_true_and_agree_with_each_other(model):
    log = LOG.assign(team=LOG["case_id"].str[-1].map(lambda digit: "small" if digit < "2" else "large"))
    table = model.forecast(log, as_of=NOW, weeks=6, group_by="Team")
    future = log[log["timestamp"].between(NOW, NOW + 6 * WEEK, inclusive="right")]
    totals = table.groupby(["quantity", "group"])["expected"].sum()
    assert totals["arrivals", ""] == pytest.approx(CASES["first"].between(NOW, NOW + 6 * WEEK).sum(), rel=0.25)
    assert totals["total_closed", ""] == pytest.approx(CASES["last"].between(NOW, NOW + 6 * WEEK).sum(), rel=0.25)
    for quantity, column in {"total_events": "activity", "resource_events": "resource", "team_events": "team"}.items():
        assert totals[quantity].sub(future[column].value_counts(), fill_value=0).abs().sum() < 0.25 * len(future)
        assert get_counts(table, quantity) == pytest.approx(get_counts(table, "total_events"), rel=0.02)
    open_count = ((CASES["first"] <= NOW) & (CASES["last"] > NOW)).sum()
    net_arrivals = get_counts(table, "arrivals") - get_counts(table, "total_closed")
    assert get_counts(table, "backlog") == pytest.approx(open_count + net_arrivals.cumsum(), abs=0.5)
    assert (get_counts(table, "total_closed") >= get_counts(table, "closed")).all()


def test_arrivals_follow_a_trend(model):
    arrivals = get_counts(model.forecast(repeat_cases(np.arange(10, 100, 5)), as_of=NOW), "arrivals")
    assert arrivals == pytest.approx([100, 105, 110, 115], rel=0.05)


def test_arrivals_repeat_a_dip_of_the_year_before(model):
    weekly_counts = np.full(62, 20)
    weekly_counts[-51] = 2
    first, second, third = get_counts(model.forecast(repeat_cases(weekly_counts), as_of=NOW, weeks=3), "arrivals")
    assert second < 12 and [first, third] == pytest.approx([20, 20], rel=0.05)


@pytest.mark.slow
def test_intervals_are_as_wide_as_the_logs_past_errors(model):
    steady, volatile = (
        model.forecast(repeat_cases(counts), as_of=NOW, weeks=1).query("quantity == 'arrivals'").iloc[0]
        for counts in ([60] * 16, np.resize([20, 100, 60, 100, 20], 16))
    )
    assert [steady["low"], steady["high"]] == [50, 70]  # Poisson's.
    assert volatile["high"] - volatile["low"] > 60


@pytest.mark.slow
def test_holidays_reduce_their_weeks_counts(model):
    now = pd.Timestamp("2024-05-05 12:00", tz="UTC")  # 9 May is Ascension Day, and the next week has no holiday.
    plain, german = (model.forecast(LOG, as_of=now, weeks=2, calendar=country) for country in (None, "DE"))
    for quantity in ("arrivals", "total_events"):
        first_week, second_week = get_counts(german, quantity)
        assert first_week / second_week == pytest.approx(0.8 * np.divide(*get_counts(plain, quantity)), abs=0.07)


def test_a_log_that_is_younger_than_a_week_is_scaled_to_one(model):
    cases = [
        (f"c{n}", name, NOW - pd.Timedelta(hours=84 - n, minutes=-k)) for n in range(84) for k, name in enumerate(ENDS)
    ]
    log = pd.DataFrame(cases, columns=["case_id", "activity", "timestamp"]).assign(resource=LOG["resource"].iloc[0])
    table = model.forecast(log, as_of=NOW, end_activities=[ENDS[1]])
    assert get_counts(table, "arrivals") == pytest.approx([168] * 4, rel=0.02)


def test_an_unknown_group_is_named(model):
    with pytest.raises(UserError, match="`group_by` names 'squad', which the log does not have"):
        model.forecast(LOG, group_by="squad")


def test_weeks_start_at_the_same_local_time_after_a_change_of_the_clocks(model):
    table = model.forecast(LOG, as_of="2024-03-25 00:00", weeks=2, timezone="Europe/Berlin")
    assert table["week_start"].unique().strftime("%m-%d %H:%M%z").tolist() == ["03-25 00:00+0100", "04-01 00:00+0200"]
