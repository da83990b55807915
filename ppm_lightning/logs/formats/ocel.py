"""OCEL 2 in SQLite, JSON and XML: pm4py reads the file and flattens it on `data.object_type`."""

import io
import json
import sqlite3
import tempfile
from contextlib import closing, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import pandas as pd

from ppm_lightning.errors import UserError
from ppm_lightning.formatting import format_count
from ppm_lightning.logs.formats.archive import to_utf8
from ppm_lightning.logs.formats.xes import CASE_KEY
from ppm_lightning.logs.formats.xml_tags import check_xml
from ppm_lightning.logs.options import ReadOptions, check_cell_count

_OBJECT, _EVENT, _TYPE, _TIME, _FIELD = "ocel:oid", "ocel:eid", "ocel:type", "ocel:timestamp", "ocel:field"
_FirstTimes = dict[tuple[str, str], str | None]
"""For an object id and an attribute name, the time of the first value in the file."""


def import_pm4py() -> Any:
    """Import pm4py, which takes seconds, without its banner."""
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        import pm4py
    return pm4py


def read_ocel(content: bytes, file_format: str, options: ReadOptions) -> pd.DataFrame:
    """`file_format` is "SQLite", "JSON" or "XML". Other SQLite and JSON files raise `UserError`."""
    if file_format != "SQLite":
        content = check_xml(content, options.encoding) if file_format == "XML" else to_utf8(content, options.encoding)
    scan = {"SQLite": _scan_sqlite, "JSON": _scan_json, "XML": _scan_xml}[file_format]
    with tempfile.TemporaryDirectory() as directory:
        # pm4py reads only paths, and opens SQLite files for writing.
        path = Path(directory) / f"log.{file_format.lower()}"
        path.write_bytes(content)
        try:
            event_time, first_times = scan(path)
            is_naive = pd.Timestamp(event_time).tz is None
            ocel = getattr(import_pm4py(), f"read_ocel2_{file_format.lower()}")(str(path), encoding="utf-8")
        except UserError:
            raise
        except Exception as error:  # pm4py does not validate its input, so any exception is possible.
            raise UserError(
                f"This {file_format} file is not a valid object-centric log in OCEL 2 ({error!r}). Export it again."
            ) from error
    table = flatten_ocel(ocel, options, first_times, f"OCEL 2 in {file_format}")
    # pm4py labels naive timestamps as UTC. Without the label, `data.timezone` applies as in other formats.
    return table.assign(**{"time:timestamp": table["time:timestamp"].dt.tz_localize(None)}) if is_naive else table


def flatten_ocel(
    ocel: Any, options: ReadOptions, first_times: _FirstTimes | None = None, label: str = "OCEL"
) -> pd.DataFrame:
    """Return a row per event and object of `options.object_type`, with attributes that are known at that event."""
    relations = ocel.relations[[_EVENT, _OBJECT, _TYPE]].drop_duplicates()
    sizes = relations.groupby(_TYPE)[_OBJECT].agg(["nunique", "size"])
    if options.object_type not in sizes.index:
        types = (
            f"{name!r} ({format_count(object_count, 'object')}, {format_count(event_count, 'event')})"
            for name, object_count, event_count in sizes.itertuples()
        )
        problem = f", with no object type {options.object_type!r}" if options.object_type else ""
        raise UserError(
            f"This is an object-centric log ({label}){problem}. "
            f"Set `data.object_type` to the type whose objects are the cases: {', '.join(types)}."
        )
    table = import_pm4py().ocel_flattening(ocel, options.object_type).drop_duplicates([CASE_KEY, _EVENT])
    table = table[[CASE_KEY, *(name for name in table if not name.startswith("case:"))]].reset_index(drop=True)
    table["time:timestamp"] = _to_utc(table["time:timestamp"])
    rows = table[[CASE_KEY, _EVENT, "time:timestamp"]].set_axis([_OBJECT, _EVENT, _TIME], axis=1)
    attributes = _find_attribute_values(ocel, rows, first_times or {})
    attributes |= _count_related_objects(rows, relations, sizes.index)
    return table.assign(**attributes).set_axis(pd.RangeIndex(1, len(table) + 1, name="event"))


def _find_attribute_values(ocel: Any, rows: pd.DataFrame, first_times: _FirstTimes) -> dict[str, pd.Series]:
    """Return each object attribute's latest value at or before the time of each row."""
    objects = ocel.objects[ocel.objects[_OBJECT].isin(rows[_OBJECT])].drop_duplicates(_OBJECT)
    changes = ocel.object_changes[ocel.object_changes[_OBJECT].isin(rows[_OBJECT])]
    events = rows[[_OBJECT, _TIME]].astype({_OBJECT: str}).sort_values(_TIME, kind="stable")
    attributes = {}
    for name in dict.fromkeys([*objects.columns.drop([_OBJECT, _TYPE]), *changes[_FIELD].dropna()]):
        parts = []
        if name in objects and len(initial := objects[[_OBJECT, name]].dropna()):
            # pm4py takes an attribute's first value for its initial one, even if it is set later.
            times = pd.Series([first_times.get((key, name)) for key in initial[_OBJECT]], initial.index, object)
            parts.append(initial.assign(**{_TIME: _to_utc(times).fillna(events[_TIME].min())}))
        if name in changes and len(updates := changes.loc[changes[_FIELD] == name, [_OBJECT, name, _TIME]]):
            parts.append(updates.assign(**{_TIME: _to_utc(updates[_TIME])}).dropna(subset=_TIME))
        if parts:
            # Initial values precede all events, and must also precede the changes.
            if len(parts) > 1 and not first_times:
                parts[0][_TIME] = min(part[_TIME].min() for part in parts)
            history = pd.concat(parts).astype({_OBJECT: str}).sort_values(_TIME, kind="stable")
            attributes[f"case:{name}"] = pd.merge_asof(events, history, _TIME, by=_OBJECT)[name].set_axis(events.index)
    return attributes


def _count_related_objects(rows: pd.DataFrame, relations: pd.DataFrame, types: pd.Index) -> dict[str, pd.Series]:
    """Count, per object type, the other objects that have shared an event with the row's object so far.

    Object-to-object relations have no timestamp, so counting them would leak the future.
    """
    check_cell_count(rows[_EVENT].map(relations[_EVENT].value_counts()).sum(), 4)
    pairs = rows[[_OBJECT, _EVENT]].reset_index(names="row").merge(relations, on=_EVENT, suffixes=("", "_other"))
    pairs = pairs[pairs[_OBJECT] != pairs[f"{_OBJECT}_other"]].drop_duplicates([_OBJECT, f"{_OBJECT}_other"])
    new_counts = (
        pairs.groupby(["row", _TYPE]).size().unstack(fill_value=0).reindex(rows.index, columns=types, fill_value=0)
    )
    return {f"{name} count": counts for name, counts in new_counts.groupby(rows[_OBJECT]).cumsum().items()}


def _to_utc(times: pd.Series) -> pd.Series:
    return pd.to_datetime(times, utc=True, format="ISO8601", errors="coerce").dt.as_unit("us")


def _scan_sqlite(path: Path) -> tuple[str, _FirstTimes]:
    """Return one event's timestamp as written, and the first-value times. `_scan_json` and `_scan_xml` do likewise."""
    with closing(sqlite3.connect(path)) as connection:
        if not connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'event_map_type'").fetchone():
            raise UserError(
                "This is a SQLite database. Pass it as sqlite:///FILE, and select events with `data.query`."
            )
        query = "SELECT ocel_type_map FROM event_map_type JOIN event USING (ocel_type) LIMIT 1"
        table_name = "event_" + connection.execute(query).fetchone()[0].replace('"', '""')
        return connection.execute(f'SELECT ocel_time FROM "{table_name}" LIMIT 1').fetchone()[0], {}


def _scan_json(path: Path) -> tuple[str, _FirstTimes]:
    content = path.read_bytes()
    if b'"objectTypes"' not in content:
        raise UserError("JSON is read only as an object-centric log in OCEL 2. Export a table of events, such as CSV.")
    document = json.loads(content)
    first_times = {
        (item["id"], attribute["name"]): attribute.get("time")
        for item in document["objects"]
        for attribute in reversed(item.get("attributes") or [])
    }
    return document["events"][0]["time"], first_times


def _scan_xml(path: Path) -> tuple[str, _FirstTimes]:
    root = ElementTree.parse(path, ElementTree.XMLParser(encoding="utf-8")).getroot()
    first_times = {
        (item.attrib["id"], attribute.attrib["name"]): attribute.get("time")
        for item in root.iterfind("{*}objects/{*}object")
        for attribute in reversed(item.findall("{*}attributes/{*}attribute"))
    }
    return root.findall("{*}events/{*}event")[0].attrib["time"], first_times
