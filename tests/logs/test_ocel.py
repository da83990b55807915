"""Object-centric logs in OCEL 2."""

import gzip
import json
from pathlib import Path

import pandas as pd
import pytest
from helpers import get_public_log, get_traces, read_table, write_file

from ppm_lightning.errors import UserError
from ppm_lightning.logs import ReadOptions, read_log

ORDERS = ReadOptions(object_type="order")


def make_event(day, activity, *objects):
    relationships = [{"objectId": name, "qualifier": "of"} for name in objects]
    return {"id": f"e{day}", "type": activity, "time": f"2024-03-0{day}T08:00:00Z", "relationships": relationships}


def make_document(order_attributes):
    attributes = [{"name": name, "time": time, "value": value} for name, time, value in order_attributes]
    declarations = [{"name": "price", "type": "float"}, {"name": "verdict", "type": "string"}]
    return {
        "objectTypes": [{"name": "order", "attributes": declarations}, {"name": "item", "attributes": []}],
        "eventTypes": [{"name": name, "attributes": []} for name in ("Order", "Add", "Ship")],
        "objects": [
            {"id": "o1", "type": "order", "attributes": attributes},
            {"id": "o2", "type": "order"},
            *({"id": name, "type": "item"} for name in ("i1", "i2")),
        ],
        "events": [
            make_event(1, "Order", "o1", "i1"),
            make_event(2, "Add", "o1", "i1", "i2"),
            make_event(3, "Order", "o2"),
            make_event(4, "Ship", "o1", "o2", "i2"),
        ],
    }


PRICES = [("price", "1970-01-01T00:00:00Z", 5.5), ("price", "2024-03-02T08:00:00Z", 7.5)]


@pytest.mark.parametrize("suffix", ["json", "json.gz", "xml", "sqlite", None])
def test_attributes_and_counts_are_those_known_at_each_event(suffix):
    import pm4py

    source = path = write_file("log.json", json.dumps(make_document(PRICES)))
    if suffix == "json.gz":
        source = write_file("log.json.gz", gzip.compress(path.read_bytes()))
    elif suffix is None:
        source = pm4py.read_ocel2_json(str(path))
    elif suffix != "json":
        pm4py.write_ocel2(pm4py.read_ocel2_json(str(path)), source := f"log.{suffix}")
    events = read_log(source, ORDERS).events
    assert get_traces(events) == {"o1": ["Order", "Add", "Ship"], "o2": ["Order", "Ship"]}
    assert events["case:price"].astype(float).fillna(0).tolist() == [5.5, 7.5, 7.5, 0, 0]
    assert events["item count"].tolist() == [1, 2, 2, 0, 1]
    assert events["order count"].tolist() == [0, 0, 1, 0, 1]
    with pytest.raises(UserError, match=r"`data.object_type`.*'item' \(2 objects, 4 events\), 'order' \(2 objects, 5"):
        read_log(source)


def test_an_attribute_is_missing_before_its_first_value():
    path = write_file("log.json", json.dumps(make_document([*PRICES, ("verdict", "2024-03-03T00:00:00Z", "late")])))
    assert read_log(path, ORDERS).events["case:verdict"].fillna("").tolist() == ["", "", "late", "", ""]
    xml = """<log><object-types/><event-types/>
    <objects><object id="o1" type="order"><attributes>
    <attribute name="verdict" time="2024-03-02T00:00:00">spät</attribute></attributes></object></objects><events>"""
    for day in (1, 2):
        xml += f'<event id="e{day}" type="A" time="2024-03-0{day}T08:00:00"><objects><relationship object-id="o1"/>'
        xml += "</objects></event>"
    events = read_log(
        write_file("log.xml", xml + "</events></log>"), ReadOptions(object_type="order", timezone="Asia/Tokyo")
    ).events
    assert events["case:verdict"].fillna("").tolist() == ["", "spät"]
    assert events["timestamp"][0] == pd.Timestamp("2024-03-01 08:00", tz="Asia/Tokyo")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("log.json", json.dumps(make_document([])), "no object type 'Order'"),
        ("log.json", json.dumps(make_document([]))[:-20], "not a valid object-centric log"),
        ("log.xml", "<?xml version='1.0'?><!DOCTYPE log []><log><object-types/></log>", "DOCTYPE"),
        ("log.csv", "case,activity,timestamp\n1,a,2024-03-14\n", "not an OCEL 2 file"),
    ],
    ids=["type", "truncated", "doctype", "csv"],
)
def test_errors(name, content, message):
    with pytest.raises(UserError, match=message):
        read_log(write_file(name, content), ReadOptions(object_type="Order"))


@pytest.mark.slow
def test_the_logistics_log_equals_pm4py_flattening_and_trains(ppm):
    import pm4py

    path = get_public_log("formats/ocel2_logistics.sqlite")
    events = read_log(path, ReadOptions(object_type="Container")).events
    expected = pm4py.ocel_flattening(
        pm4py.read_ocel2_sqlite(str(write_file("copy.sqlite", path.read_bytes()))), "Container"
    )
    expected = expected.sort_values("case:concept:name", kind="stable")
    assert (events["case_id"].nunique(), len(events)) == (510, 5_336)
    assert (
        events.sort_values("case_id", kind="stable")[["case_id", "activity", "timestamp"]].to_numpy().tolist()
        == expected[["case:concept:name", "concept:name", "time:timestamp"]].to_numpy().tolist()
    )
    options = ["--data.object_type=Container", "--data.attributes=[Weight,Status,Truck count]"]
    run = ppm.fit(Path(), f"--data.path={path}", *options, epochs=1)
    ppm("predict", f"--ckpt_path={run}", "--output=predictions.csv")
    predictions = read_table("predictions.csv")
    assert len(predictions) and predictions["case_id"].isin(events["case_id"]).all()
    assert predictions["remaining_time_days"].notna().all()
