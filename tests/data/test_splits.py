import numpy as np
import pandas as pd
import pytest
from helpers import make_log
from hypothesis import given
from hypothesis import strategies as st
from sklearn.model_selection import KFold

from ppm_lightning.data.splits import SplitOptions, split_cases
from ppm_lightning.errors import UserError
from ppm_lightning.logs import read_log


def make_random_log(seed, cases=300, days=400):
    """Whole days, so that many times tie."""
    rng = np.random.default_rng(seed)
    steps = {
        f"c{case}": rng.integers(days) + np.cumsum(rng.geometric(0.3, rng.integers(1, 7)) - 1) for case in range(cases)
    }
    return read_log(
        make_log({case: [(f"a{rng.integers(3)}", day) for day in case_days] for case, case_days in steps.items()})
    ).events


def get_case_ids(events, **options):
    return {name: set(part.events["case_id"]) for name, part in split_cases(events, SplitOptions(**options)).items()}


@pytest.mark.parametrize("split", ["temporal", "kfold", "strict"])
@given(seed=st.integers(0, 10**6))
def test_no_case_is_in_two_parts_or_divided(split, seed):
    events = make_random_log(seed).drop_duplicates()
    parts = split_cases(events, SplitOptions(split, fold=seed % 5))
    lengths = pd.concat([part.events["case_id"].value_counts() for part in parts.values()])
    assert lengths.index.is_unique
    assert lengths.to_dict() == events["case_id"].value_counts()[lengths.index].to_dict()
    assert split == "strict" or lengths.sum() == len(events)


@given(seed=st.integers(0, 10**6), max_days=st.none() | st.integers(5, 40))
def test_under_strict_nothing_trained_is_later_than_a_scored_prefix(seed, max_days):
    train, validation, test = split_cases(
        make_random_log(seed), SplitOptions("strict", max_duration_days=max_days)
    ).values()
    first_scored = test.events["timestamp"][test.mask].min()
    assert max(train.events["timestamp"].max(), validation.events["timestamp"].max()) < first_scored
    assert train.events["timestamp"].max() < validation.events["timestamp"][validation.mask].min()


@given(seed=st.integers(0, 10**6))
def test_strict_follows_the_published_steps(seed):
    events, day = make_random_log(seed), pd.Timedelta(days=1)
    cases = {}
    for case, _, time, _ in dict.fromkeys(events.itertuples(index=False)):
        cases.setdefault(case, []).append(time)
    first, last = pd.Timestamp("2024-02-01", tz="UTC"), pd.Timestamp("2025-01-01", tz="UTC")
    cases = {c: times for c, times in cases.items() if first <= times[0] and times[-1] < last}
    cases = {c: times for c, times in cases.items() if times[-1] - times[0] <= 15 * day}
    latest = max(times[-1] for times in cases.values()) - 15 * day
    cases = {c: times for c, times in cases.items() if times[0] <= latest}
    cutoff = sorted(times[0] for times in cases.values())[int(0.8 * len(cases))]
    training_cases = {c for c, times in cases.items() if times[-1] < cutoff}
    scored = [(c, time) for c in cases if c not in training_cases for time in cases[c] if cutoff <= time <= latest]

    options = SplitOptions("strict", max_duration_days=15, start_month="2024-02", end_month="2024-12")
    train, validation, test = split_cases(events, options).values()
    assert {*train.events["case_id"], *validation.events["case_id"]} == training_cases
    assert list(test.events.loc[test.mask, ["case_id", "timestamp"]].itertuples(index=False, name=None)) == scored


def test_temporal_orders_by_start_and_then_by_first_appearance():
    starts = {"j": 9, "b": 5, "a": 5, "z": 5, "c": 0, "d": 1, "e": 2, "f": 3, "g": 4, "i": 8}
    events = read_log(make_log({case: [("x", start), ("y", 50 - start)] for case, start in starts.items()})).events
    assert get_case_ids(events) == {"train": set("cdefgb"), "validation": set("az"), "test": set("ij")}


def test_the_folds_are_scikit_learns():
    events = make_random_log(0, cases=53)
    ids = np.array(sorted(set(events["case_id"])))
    for fold, (_, test) in enumerate(KFold(5, shuffle=True, random_state=42).split(ids)):
        assert get_case_ids(events, split="kfold", fold=fold)["test"] == set(ids[test])


@pytest.mark.parametrize(
    ("events", "split", "reason"),
    [
        (make_random_log(0, cases=2), "temporal", "too small to split"),
        (make_random_log(0, days=5), "strict", "too few cases"),
    ],
)
def test_a_split_that_leaves_too_few_cases_is_rejected(events, split, reason):
    with pytest.raises(UserError, match=reason):
        get_case_ids(events, split=split)


@pytest.mark.parametrize(
    ("split", "sizes"), [("temporal", [135, 135, 30]), ("kfold", [120, 120, 60])], ids=["temporal", "kfold"]
)
def test_the_fractions_set_the_sizes(split, sizes):
    parts = get_case_ids(make_random_log(0), split=split, test_share=0.1, validation_share=0.5)
    assert [len(cases) for cases in parts.values()] == sizes


def test_a_larger_test_fraction_starts_the_strict_test_period_earlier():
    baseline, larger = (
        get_case_ids(make_random_log(0), split="strict", test_share=fraction) for fraction in (0.2, 0.4)
    )
    assert baseline["test"] < larger["test"] and len(larger["test"]) > 1.6 * len(baseline["test"])


def make_marked_log():
    log = make_log({f"c{case}": [("a", case), ("b", case + 1), ("c", case + 3)] for case in range(30)})
    parts = {f"c{case}": ["Test", "train", "validation "][case % 3] for case in range(30)}
    return log.assign(part=log["case_id"].map(parts).where(log["activity"] == "b"))


def test_a_column_gives_each_case_its_part(ppm):
    make_marked_log().to_csv("log.csv", index=False)
    run = ppm.fit(".", "--data.path=log.csv", "--data.split_column=part", epochs=1)
    ppm("test", "--ckpt_path", run)
    assert set(pd.read_csv(run / "test_predictions.csv")["case_id"]) == {f"c{case}" for case in range(0, 30, 3)}
    assert get_case_ids(read_log("log.csv").events, split_column="part")["train"] == {f"c{n}" for n in range(1, 30, 3)}
    make_marked_log().drop(columns="part").to_csv("new.csv", index=False)
    ppm("predict", "--ckpt_path", run, "--data.path=new.csv", "--output=out.csv")
    assert len(pd.read_csv("out.csv")) == 30


@pytest.mark.parametrize(
    ("cells", "options", "mentions"),
    [
        ({1: "holdout"}, {}, "'c0' has 'holdout'"),
        ({0: "train"}, {}, "'c0' has several"),
        ({1: None}, {}, "'c0' has none"),
        (dict.fromkeys(range(1, 90, 9), "train"), {}, "is marked 'test'"),
        ({}, {"split_column": "parts"}, "can name: 'part'"),
        ({}, {"split": "kfold"}, "leave out `data.split=kfold`"),
        ({}, {"test_share": 20}, "below 1"),
    ],
)
def test_an_unclear_split_is_rejected(cells, options, mentions):
    log = make_marked_log()
    for row, value in cells.items():
        log.loc[row, "part"] = value
    with pytest.raises(UserError, match=mentions):
        get_case_ids(read_log(log).events, **{"split_column": "part"} | options)
