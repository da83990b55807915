"""Reading and writing XES. Trace attributes are columns with the prefix `case:`; nested attributes are ignored."""

import re
from contextlib import suppress
from pathlib import Path
from xml.sax.saxutils import quoteattr

import numpy as np
import pandas as pd
import pyarrow as pa

from ppm_lightning.errors import UserError
from ppm_lightning.formatting import format_count
from ppm_lightning.logs.cells import NULLABLE_TYPES
from ppm_lightning.logs.column_names import ROLE_NAMES, rank_candidates
from ppm_lightning.logs.formats.csv_writer import format_iso_timestamps
from ppm_lightning.logs.formats.xml_tags import Tags, read_tags
from ppm_lightning.logs.options import ReadOptions, check_cell_count
from ppm_lightning.logs.text import as_text

CASE_KEY = "case:concept:name"
_KEYS = {"case_id": CASE_KEY, "activity": "concept:name", "timestamp": "time:timestamp", "resource": "org:resource"}
_ARROW_TYPES = {"int": pa.int64(), "float": pa.float64(), "boolean": pa.bool_(), "date": pa.timestamp("us", "UTC")}
_ELEMENTS = {"b": "boolean", "i": "int", "u": "int", "f": "float", "M": "date"}
_XSD_SPELLINGS = {"True": "true", "False": "false", "inf": "INF", "-inf": "-INF"}
_INVALID_XML_CHARACTER = "[\0-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]"
_HEADER = """\
<?xml version="1.0" encoding="UTF-8"?>
<log xes.version="1849-2016" xmlns="http://www.xes-standard.org/">
  <extension name="Concept" prefix="concept" uri="http://www.xes-standard.org/concept.xesext"/>
  <extension name="Time" prefix="time" uri="http://www.xes-standard.org/time.xesext"/>
  <extension name="Organizational" prefix="org" uri="http://www.xes-standard.org/org.xesext"/>
"""


def read_xes(content: bytes, options: ReadOptions, notes: list[str]) -> pd.DataFrame:
    tags = read_tags(content, options.encoding)
    if (root := tags.unique["element"].iloc[tags.codes[0]]) != "log":
        raise UserError(f"The XML document's root is <{root}>, not an XES <log>. Export the log as XES.")
    is_top_level = tags.depths == 1
    if (tags.match("objects", "events") & is_top_level).any():
        raise UserError("This is an object-centric log in OCEL 1. Convert it to OCEL 2, as pm4py.write_ocel2 does.")
    is_trace = tags.match("trace") & is_top_level
    is_event = tags.match("event") & _find_children(tags, is_trace, 2)
    if (tags.match("event") & is_top_level).any():
        raise UserError("Some events are outside any trace, so they have no case. Export the log with traces.")
    if not is_event.any():
        raise UserError("The log holds no events. Check the export.")

    traces = _read_attributes(tags, is_trace, 2).add_prefix("case:")
    events = _read_attributes(tags, is_event, 3)
    check_cell_count(len(events), events.shape[1] + traces.shape[1])
    trace_indices = np.cumsum(is_trace)[is_event] - 1
    used_traces = np.unique(trace_indices)
    if len(used_traces) < len(traces):
        notes.append(f"Dropped {format_count(len(traces) - len(used_traces), 'empty trace')}.")
    activity_names = rank_candidates(events, ROLE_NAMES["activity"])
    if options.activity_column is None:
        classifiers = tags.unique.loc[tags.unique["element"] == "classifier", "value"].dropna().tolist()
        _check_classifiers(classifiers, events, activity_names[0][0] if activity_names else None, notes)
    has_case_column = rank_candidates([*traces, *events], ROLE_NAMES["case"])
    lacks_only_names = (activity_names or options.activity_column) and not has_case_column
    if options.case_column is None and (CASE_KEY in traces or lacks_only_names):
        traces[CASE_KEY] = _get_trace_names(traces, used_traces, notes)
    table = pd.concat([traces.iloc[trace_indices].reset_index(drop=True), events], axis=1)
    # Some tools copy a trace's attributes into its events. The trace's value takes precedence.
    return table.loc[:, ~table.columns.duplicated()].set_axis(pd.RangeIndex(1, len(table) + 1, name="event"))


def _check_classifiers(classifiers: list[str], events: pd.DataFrame, activity: str | None, notes: list[str]) -> None:
    """Report a classifier with more classes than the activity, or a first (default) one that differs from it.

    The lifecycle has its own option, and a classifier on resources does not define activities.
    """
    resources = {name for group in rank_candidates(events, ROLE_NAMES["resource"]) for name in group}
    for position, text in enumerate(classifiers):
        keys = [text] if text in events else [quoted or word for quoted, word in re.findall(r"'([^']*)'|(\S+)", text)]
        keys = [key for key in keys if key in events and key != "lifecycle:transition"]
        if resources.issuperset(keys) or keys == [activity]:
            continue
        advice = f"The log declares a classifier, which `data.activity_column='[{','.join(keys)}]'` applies."
        if activity is None:
            raise UserError(f"The events have no 'concept:name'. {advice}")
        is_finer = len(events[keys].drop_duplicates()) > events[activity].nunique(dropna=False)
        if is_finer or (position == 0 and not any(events[key].equals(events[activity]) for key in keys)):
            notes.append(f"Read the activity from {activity!r}. {advice}")
            return


def _find_children(tags: Tags, is_parent: np.ndarray, depth: int) -> np.ndarray:
    """Return a mask of the tags at `depth` whose parent is in the mask `is_parent`."""
    is_above = tags.depths == depth - 1
    return (tags.depths == depth) & np.append(False, is_parent[is_above])[np.cumsum(is_above)]


def _read_attributes(tags: Tags, is_parent: np.ndarray, depth: int) -> pd.DataFrame:
    """Return a row for each tag in the mask `is_parent`, with a column for each attribute key."""
    # Tools that write from a DataFrame spell a missing value of any type as the float nan.
    is_nan = (tags.unique["element"] == "float") & tags.unique["value"].isin(["nan", "NaN"])
    has_value = (tags.unique[["key", "value"]].notna().all(axis=1) & ~is_nan).to_numpy()
    is_attribute = _find_children(tags, is_parent, depth) & has_value[tags.codes]
    parents, tag_codes = np.cumsum(is_parent)[is_attribute] - 1, tags.codes[is_attribute]
    key_codes, keys = pd.factorize(tags.unique["key"])
    groups = pd.Series(tag_codes).groupby(key_codes[tag_codes]).indices
    row_count = int(is_parent.sum())
    check_cell_count(row_count, len(groups))
    columns = {}
    for key_code, members in groups.items():
        codes, unique_codes = pd.factorize(tag_codes[members])
        indices = np.full(row_count, -1)
        indices[parents[members]] = codes
        values = _cast_values(tags.unique.iloc[unique_codes]).take(pa.array(indices, mask=indices < 0))
        columns[keys[key_code]] = values.to_pandas(types_mapper=NULLABLE_TYPES.get)
    return pd.DataFrame(columns, pd.RangeIndex(row_count))


def _cast_values(tags: pd.DataFrame) -> pa.Array:
    """Cast the values to their declared type. If that fails, or the types differ, they remain text."""
    values, elements = pa.array(tags["value"]), set(tags["element"].unique())
    element = "float" if elements == {"int", "float"} else elements.pop() if len(elements) == 1 else None
    if element in _ARROW_TYPES:
        with suppress(pa.ArrowInvalid):
            return values.cast(_ARROW_TYPES[element])
    return values


def _get_trace_names(traces: pd.DataFrame, used_traces: np.ndarray, notes: list[str]) -> pd.Series:
    """Name unnamed traces by position, and reject duplicate names."""
    names = as_text(traces[CASE_KEY]) if CASE_KEY in traces else pd.Series("", traces.index, "str")
    if unnamed_count := int((names.iloc[used_traces] == "").sum()):
        names = names.mask(names == "", "trace " + pd.Series(traces.index + 1).astype("str"))
        notes.append(f"Named {format_count(unnamed_count, 'trace')} without a name by position, as in 'trace 1'.")
    if len(duplicates := names.iloc[used_traces][names.iloc[used_traces].duplicated()]):
        raise UserError(
            f"Several traces are named {duplicates.iloc[0]!r}. Give each a unique name, or set `data.case_column`; "
            f"'{CASE_KEY}' merges traces of the same name."
        )
    return names


def write_xes(events: pd.DataFrame, path: Path) -> None:
    table = events.assign(resource=events["resource"].mask(events["resource"] == "")).rename(columns=_KEYS)
    cases = table.groupby(CASE_KEY, sort=False)
    trace_keys = [key for key in table if key.startswith("case:") and cases[key].nunique(dropna=False).max() == 1]
    first_rows = table[table[CASE_KEY] != table[CASE_KEY].shift()]
    traces = zip(*(_format_tags(key.removeprefix("case:"), first_rows[key], 4) for key in trace_keys), strict=True)
    rows = zip(*(_format_tags(key, table[key], 6) for key in table if key not in trace_keys), strict=True)
    with path.open("w", encoding="utf-8", newline="") as file:
        file.write(_HEADER)
        for trace, length in zip(traces, cases.size(), strict=True):
            body = "".join(f"    <event>\n{''.join(next(rows))}    </event>\n" for _ in range(length))
            file.write(f"  <trace>\n{''.join(trace)}{body}  </trace>\n")
        file.write("</log>\n")


def _format_tags(key: str, column: pd.Series, indent: int) -> np.ndarray:
    """Return a line of XML for each value, and "" for each missing one."""
    element = _ELEMENTS.get(column.dtype.kind, "string")
    codes, uniques = pd.factorize(column)
    values = format_iso_timestamps(pd.Series(uniques)) if element == "date" else pd.Series(uniques).astype("str")
    texts = pd.Series([key, *values], dtype="str")
    if len(invalid := texts[texts.str.contains(_INVALID_XML_CHARACTER)]):
        raise UserError(f"XES cannot hold the control character in {invalid.iloc[0][:60]!r}. Write CSV or Parquet.")
    prefix = f"{' ' * indent}<{element} key={quoteattr(key)} value="
    spellings = {} if element == "string" else _XSD_SPELLINGS
    return np.array([*(f"{prefix}{quoteattr(spellings.get(value, value))}/>\n" for value in values), ""], object)[codes]
