"""Outcome rules, and the prefixes at which their class is final."""

import json

import numpy as np
import pandas as pd
import pytest
from helpers import get_public_log, make_log
from hypothesis import given
from hypothesis import strategies as st

from ppm_lightning.data import EventLogDataModule
from ppm_lightning.logs import read_log
from ppm_lightning.logs.catalog import NAMED_LOGS
from ppm_lightning.logs.demo import demo_log
from ppm_lightning.logs.event_log import CaseRows
from ppm_lightning.logs.rules import Rule

EVENT = st.tuples(st.sampled_from(["a", "B", "ab"]), st.integers(0, 3), st.none() | st.integers(0, 4))
CASES = st.lists(st.lists(EVENT, min_size=1, max_size=5), min_size=1, max_size=6)


def get_costs(case):
    return [cost for *_, cost in case if cost is not None]


def make_cost_rule(aggregate, **bound):
    return {"attribute": "Cost", "aggregate": aggregate, **bound}


# Each rule, and an independent implementation of it.
RULES = [
    ({"contains": "b"}, lambda case: any(event[0] == "B" for event in case)),
    ({"ends_with": ["a", "ab"]}, lambda case: case[-1][0] != "B"),
    ({"attribute": "activity", "matches": "b"}, lambda case: any(event[0] != "a" for event in case)),
    ({"attribute": "cost", "equals": [1, "2.0"]}, lambda case: not {1, 2}.isdisjoint(get_costs(case))),
    ({"longer_than_days": 2}, lambda case: sum(event[1] for event in case[1:]) > 2),
    (make_cost_rule("sum", above=3), lambda case: sum(get_costs(case)) > 3),
    (make_cost_rule("count", below=2), lambda case: len(get_costs(case)) < 2),
    (make_cost_rule("max", below=3), lambda case: max(get_costs(case), default=9) < 3),
    (make_cost_rule("min", below=2), lambda case: min(get_costs(case), default=9) < 2),
    (make_cost_rule("min", above=1), lambda case: min(get_costs(case), default=0) > 1),
    (make_cost_rule("mean", above=1.5), lambda case: np.mean(get_costs(case) or 0) > 1.5),
    (make_cost_rule("last", above=1), lambda case: [0, *get_costs(case)][-1] > 1),
]


@pytest.mark.parametrize(("declared", "is_positive"), RULES, ids=[str(rule) for rule, _ in RULES])
@given(cases=CASES)
def test_a_rule_agrees_with_plain_python_and_a_final_class_is_never_undone(declared, is_positive, cases):
    cases = [[("a", 0, 0)], *cases]
    days = {n: [(e[0], sum(x[1] for x in case[: m + 1])) for m, e in enumerate(case)] for n, case in enumerate(cases)}
    events = read_log(make_log(days).assign(cost=[event[2] for case in cases for event in case])).events
    rule, rows = Rule.parse(declared), CaseRows.from_events(events)
    codes, texts = rule.classify_prefixes(events, rows)
    classes = np.array(texts)[codes]
    prefixes = [case[:length] for case in cases for length in range(1, len(case) + 1)]
    assert (classes == "true").tolist() == [bool(is_positive(prefix)) for prefix in prefixes]
    is_final = classes == rule.get_final_class(events)
    assert (classes[rows.last][is_final] == classes[is_final]).all()


def test_a_sum_that_can_fall_is_never_decided_early():
    events = read_log(make_log({1: [("a", 0), ("b", 1)]}).assign(cost=[5, -5])).events
    assert Rule.parse(make_cost_rule("sum", above=3)).get_final_class(events) is None


def get_outcome_targets(log, **options):
    timeline = EventLogDataModule(log, **options).dataset("test").timeline.to_frame()
    return timeline["outcome"].where(timeline["is_prefix"]).groupby(timeline["case_id"], sort=False).agg(list)


def test_decided_prefixes_and_open_cases_have_no_target():
    variants = ["abz", "axbz"]
    cases = {n: [(step, n + m) for m, step in enumerate(variants[n % 2])] for n in range(14)}
    log, rule = make_log(cases | {"open": [("a", 16), ("x", 16.5)]}), {"contains": "x"}
    nan = np.nan
    np.testing.assert_equal(
        get_outcome_targets(log, outcome=rule).tolist(), [[0, 0, nan], [1, nan, nan, nan], [nan, nan]]
    )
    kept = get_outcome_targets(log, outcome=rule, keep_decided=True).tolist()
    np.testing.assert_equal(kept, [[0, 0, nan], [1, 1, 1, nan], [nan, nan]])


def test_a_label_column_is_no_feature_however_its_classes_are_typed():
    log = demo_log(100)
    number = log["case_id"].str[-3:].astype(int)
    result = pd.Series(np.where(number % 3, "Paid", "Lost")).mask(number % 12 == 6, " lost").mask(number == 5, "")
    data = EventLogDataModule(
        log.assign(Result=result, n=number), outcome={"column": "result"}, attributes=["RESULT", "n"]
    )
    assert (data.preprocessor.labels.classes, data.preprocessor.encoder.attributes) == (["Paid", "Lost"], ["n"])
    outcomes = data.dataset("train").timeline.to_frame().groupby("case_id")["outcome"].first()
    np.testing.assert_equal(outcomes.head(6).to_numpy(), [0, 0, 1, 0, np.nan, 1])


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("{contains: Rejected}", "matches no case with 'Rejected'. The log's activity values are 'Register claim'"),
        ("{contains: Register claim}", "matches every case"),
        ("{longer_than_days: 999}", "matches no case"),
        ("{attribute: cost, equals: 3}", "names 'cost', which the log does not have"),
        ("{attribute: resource, aggregate: sum, above: 3}", "holds no numbers"),
        ("{attribute: resource, aggregate: eval, above: 3}", "'sum', 'max'"),
        ("{longer_than_days: soon}", "takes a number"),
        ("{contain: A}", "{contains: A}"),
        ("{attribute: resource, equals: portal, above: 3}", "Its forms are"),
    ],
)
def test_a_rule_that_cannot_work_is_rejected(ppm, claims, rule, message):
    assert message in ppm.run_and_expect_error("fit", f"--data.path={claims}", f"--data.outcome={rule}")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "positive", "negative"),
    [
        ("BPIC11", 268, 875),
        ("RoadTrafficFines", 555, 149_815),
        ("Production", 50, 175),
        ("BPIC13I", 544, 7_010),
        ("Review", 45, 55),
    ],
)
def test_the_public_logs_have_their_class_counts(ppm, name, positive, negative):
    get_public_log(NAMED_LOGS[name].publication.file)
    assert json.loads(ppm("inspect", name, "--json"))["properties"]["classes"] == {"true": positive, "false": negative}
