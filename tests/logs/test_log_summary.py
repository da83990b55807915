import json
import shutil
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from helpers import get_public_log, make_log, run_subprocess

from ppm_lightning.logs.demo import demo_log

LOG = make_log({"1": [("[red]a", 0), ('<b> "x" \\n', 1), ("c", 3)], "2": [("[red]a", 1), ("c", 2)]})


def test_the_summary(ppm):
    LOG.assign(team=["x", "x", "x", "y", "y"], cost=["1", "", "", "2", "3"]).to_csv("log.csv", index=False)
    summary = json.loads(ppm("inspect", "log.csv", "--json"))
    assert (summary["cases"], summary["events"], summary["activities"]) == (2, 5, 3)
    assert (summary["first_event"], summary["last_event"]) == ("2024-01-01T00:00:00+00:00", "2024-01-04T00:00:00+00:00")
    assert summary["case_duration_days"] == {"min": 1, "median": 2, "mean": 2, "max": 3}
    assert (summary["start_activities"], summary["end_activities"]) == ({"[red]a": 2}, {"c": 2})
    assert summary["attributes"] == {
        "team": {"level": "case", "kind": "categorical", "filled": 1, "distinct": 2, "example": "x", "warning": None},
        "cost": {"level": "event", "kind": "numeric", "filled": 0.6, "distinct": 3, "example": "1", "warning": None},
    }
    assert "[red]a (2)" in ppm("inspect", "log.csv")


def test_the_log_properties(ppm):
    log = make_log(
        {1: [("a", 0), ("b", 1), ("b", 2), ("b", 3)], 2: [("b", 0), ("a", 1)], 3: [("b", 0), ("a", 1)], 4: [("a", 0)]}
    )
    log.assign(cost=log.index, weight=-log.index, team="x").to_csv("log.csv", index=False)
    properties = json.loads(ppm("inspect", "log.csv", "--json", "--data.outcome={ends_with: b}"))["properties"]
    advice = properties.pop("propositions")
    assert properties == {
        "variant_to_instance": 3 / 4,
        "event_to_activity": 9 / 7,
        "activity_to_instance_payload": 2,
        "numeric_to_categorical": 2,
        "classes": {"false": 3, "true": 1},
        "rarest_class_share": 1 / 4,
    }
    assert "favours deep" in advice["P1"] and "imbalanced" in advice["P2"] and "favours an LSTM" in advice["P3"]
    assert "Proposition P1" in ppm("inspect", "log.csv", "--data.outcome={ends_with: b}")
    assert "Proposition" not in ppm("inspect", "log.csv")


def test_identifiers_and_leaks_are_flagged_and_safe_attributes_are_not(ppm):
    log, rng = demo_log(300), np.random.default_rng(0)
    cases = log.groupby("case_id")
    case_index, times = cases.ngroup(), cases["timestamp"]
    log.assign(
        amount=rng.lognormal(5, 1, 300).round(2)[case_index],
        region=rng.integers(9, size=300)[case_index],
        reference=case_index + 5000,
        row=log.index,
        path=cases["activity"].transform("|".join),
        hours=(times.transform("max") - times.transform("min")).dt.total_seconds() / 3600,
        due=times.transform("max"),
        bucket=cases["activity"].transform(lambda steps: "Reject claim" in set(steps)),
    ).to_csv("log.csv", index=False)
    attributes = json.loads(ppm("inspect", "log.csv", "--json", "--data.outcome.contains=Reject claim"))["attributes"]
    assert {name: attribute["warning"] for name, attribute in attributes.items()} == {
        "amount": None,
        "region": None,
        "reference": "identifier",
        "row": "identifier",
        "path": "leak: gives away the variant",
        "hours": "leak: gives away the duration",
        "due": "leak: a date",
        "bucket": "leak: gives away the outcome",
    }
    without_a_rule = json.loads(ppm("inspect", "log.csv", "--json"))["attributes"]
    assert without_a_rule["bucket"]["warning"].startswith("leak: gives away the occurrence of")


@pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")
def test_the_process_map_shows_labels_as_text(ppm):
    LOG.to_csv("log.csv", index=False)
    ppm("inspect", "log.csv", "--map", "map.svg")
    texts = {element.text for element in ElementTree.fromstring(Path("map.svg").read_text()).iterfind(".//{*}text")}
    assert {"[red]a (2)", '<b> "x" \\n (1)', "c (2)"} <= texts


@pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")
def test_the_process_map_keeps_numbered_activities_apart(ppm):
    make_log({"1": [(f"activity {case_index}", case_index) for case_index in (1, 2, 3)]}).to_csv("log.csv", index=False)
    ppm("inspect", "log.csv", "--map", "map.svg")
    assert all(f"activity {case_index} (1)" in Path("map.svg").read_text() for case_index in (1, 2, 3))


def test_a_label_is_flagged_by_its_name(ppm):
    LOG.assign(label=list("xxxyy"), target=["", "", "1", "", "0"], labelled_by=list("abcde")).to_csv(
        "log.csv", index=False
    )
    attributes = json.loads(ppm("inspect", "log.csv", "--json"))["attributes"]
    assert [attribute["warning"] for attribute in attributes.values()] == ["leak: named like a label"] * 2 + [None]


@pytest.mark.slow
def test_reading_commands_do_not_import_torch(claims):
    calls = [["inspect", str(claims)], ["convert", str(claims), "out.xes"], ["inspect", "Demo"]]
    slow = {"torch", "sqlalchemy"}
    script = f"import sys, ppm_lightning.cli as c; [*map(c.main, {calls})]; print({slow} & {{*sys.modules}})"
    assert run_subprocess(sys.executable, "-c", script).stdout.endswith("set()\n")


@pytest.mark.parametrize("placeholder", ["", "?", "pending"])
def test_a_column_that_is_filled_in_when_a_case_ends_is_flagged(ppm, placeholder):
    log, rng = demo_log(300), np.random.default_rng(0)
    cases = log.groupby("case_id")
    is_finished = cases["activity"].transform("last").isin(["Pay claim", "Reject claim", "Close claim"])
    agents = rng.choice(list("abcde"), 300)[cases.ngroup()]
    log.assign(
        agent=np.where(is_finished, agents, placeholder),
        optional=np.where(rng.random(300)[cases.ngroup()] < 0.4, agents, placeholder),
        month=cases["timestamp"].transform("min").dt.month,
    ).to_csv("log.csv", index=False)
    attributes = json.loads(ppm("inspect", "log.csv", "--json"))["attributes"]
    assert [value["warning"] for value in attributes.values()] == ["leak: filled in when the case ends", None, None]


@pytest.mark.slow
def test_attributes_that_determine_the_route_are_not_leaks(ppm):
    get_public_log("BPIC20_InternationalDeclarations.xes.gz")
    attributes = json.loads(ppm("inspect", "BPIC20ID", "--json"))["attributes"]
    assert {attribute["warning"] for attribute in attributes.values()} == {None, "identifier"}
