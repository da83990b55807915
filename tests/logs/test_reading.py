"""Real-world variants of a file give the same events as a clean one, or an error that names the cause."""

import csv
import datetime
import gzip
import io
import json
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest
from helpers import ROOT, get_traces, read_table, write_file

from ppm_lightning.errors import UserError
from ppm_lightning.logs import ReadOptions, read_log

FIXTURES = {
    directory / name: expected
    for directory in (ROOT / "tests" / "fixtures" / name for name in ("inputs", "exports", "imports"))
    for name, expected in json.loads((directory / "expected.json").read_text(encoding="utf-8")).items()
}
REJECTED = {
    "duration_beside_date.csv",
    "format_ignores_pm.csv",
    "rounded_unix_times.csv",
    "twelve_hours_unmarked.csv",
    "year_first_month_name.csv",
}

CLEAN = """\
Case ID,Activity,Timestamp,Resource
NA,"Check, then sign",2023-04-17 09:00:00,007
1e3,Prüfung,2023-04-17 10:00:00,null
NA,Pay,2023-04-18 09:30:00,
"""
EVENTS = [
    ["NA", "Check, then sign", pd.Timestamp("2023-04-17 09:00Z"), "007"],
    ["NA", "Pay", pd.Timestamp("2023-04-18 09:30Z"), ""],
    ["1e3", "Prüfung", pd.Timestamp("2023-04-17 10:00Z"), "null"],
]
HEADER, *ROWS = CLEAN.splitlines()


def read_events(source, **options):
    return read_log(source, ReadOptions(**options)).events.iloc[:, :4].to_numpy().tolist()


def replace_separator(separator):
    return CLEAN.replace(", then", "§").replace(",", separator).replace("§", ", then")


def assert_expected_result(ppm, path, expected):
    """Check `path` against its entry in expected.json. Only the files in `REJECTED` may take an optional error."""
    options = expected.get("options", [])
    if "error_mentions" in expected or path.name in REJECTED:
        message = ppm.run_and_expect_error("convert", path, "out.csv", *options).replace(str(path), "").lower()
        words = expected.get("error_mentions") or expected.get("or_error_mentions") or expected["says"]
        assert all(word.lower() in message for word in words), message
        assert not any(word in message for word in expected.get("error_omits", []))
        return None
    output = ppm("convert", path, "out.csv", *options)
    assert all(words.lower() in output.lower() for words in expected.get("says", []))
    events = pd.read_csv("out.csv", dtype=str, keep_default_na=False)
    if "traces" in expected:
        assert get_traces(events) == expected["traces"]
    times = pd.to_datetime(events["timestamp"], format="ISO8601", utc=True).groupby(events["case_id"])
    if "total_duration_seconds" in expected:
        assert (times.last() - times.first()).sum().total_seconds() == expected["total_duration_seconds"]
    return events


@pytest.mark.parametrize(("path", "expected"), FIXTURES.items(), ids=[path.name for path in FIXTURES])
def test_fixture_files(ppm, path, expected):
    if (events := assert_expected_result(ppm, path, expected)) is not None:
        options = expected.get("options", [])
        output, summary = ppm("inspect", path, *options), json.loads(ppm("inspect", path, *options, "--json"))
        assert f"{events['case_id'].nunique()} cases, {len(events)} events" in output
        assert all(words in output and words in " ".join(summary["notes"]) for words in expected.get("says", []))
        assert "`data." not in output + json.dumps(summary)


@pytest.mark.parametrize(
    "path",
    [path for path in FIXTURES if path.suffix == ".csv" and path.name != "western_bytes.csv"],
    ids=lambda path: path.name,
)
def test_fixture_files_with_another_separator_line_ending_and_header_case(ppm, path):
    text = path.read_text(encoding="utf-8")
    delimiter = max(",;", key=text.partition("\n")[0].count)
    header, *rows = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
    for separator, newline, change_case in [("\t", "\r\n", str.upper), (";", "\r", str.lower)]:
        buffer = io.StringIO(newline="")
        csv.writer(buffer, delimiter=separator, lineterminator=newline).writerows([map(change_case, header), *rows])
        content = buffer.getvalue() if text.endswith("\n") else buffer.getvalue().removesuffix(newline)
        assert_expected_result(ppm, write_file(path.name, content), FIXTURES[path])


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        *map(replace_separator, [";", "\t", "|", ", ", "; "]),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\r\n", 2),
        CLEAN.rstrip(),
        "\ufeff" + CLEAN,
        CLEAN.replace(HEADER, " CASE_id , activity,TIME STAMP,resource "),
        'Export of "cases, activities\nActivity,all\n\n' + CLEAN,
        "sep=;\n" + replace_separator(";"),
        "\n".join([HEADER, "", ROWS[0], "  ", ",,,", *ROWS[1:], "", ""]),
        "\n".join([HEADER, ROWS[0], HEADER, *ROWS[1:]]),
        "\n".join([HEADER, ROWS[0], "\ufeff" + HEADER.upper(), *ROWS[1:]]),
        "\n".join(["\ufeff" + HEADER, ROWS[0] + "\ufeff" + HEADER, *ROWS[1:]]),
        CLEAN.replace("\n", ",\n"),
        "\n".join([HEADER, *(row + ",," for row in ROWS)]),
        CLEAN.replace("09:30:00,", "09:30:00"),
        CLEAN.replace("then sign", "then\xa0sign"),
        CLEAN.replace("ü", "u\u0308").replace("Pay", " Pay\xa0"),
        "\n".join([HEADER + ",Note", *(row + ',"two\nlines"' for row in ROWS)]),
    ],
)
def test_variants_of_a_table(text):
    assert read_events(write_file("log.CSV", text)) == EVENTS


@pytest.mark.parametrize(
    "footer", ["\nTotal: 3 rows\n", "\n\nGenerated by,Ann,8:00 AM,Example\nPage 1, of 1", ",,,\nEnd"]
)
def test_a_footer_is_dropped_with_skip_incomplete(footer):
    with pytest.raises(UserError, match=r"no value for .*\n.*`data\.skip_incomplete=true`"):
        read_log(path := write_file("log.csv", CLEAN + footer))
    assert read_events(path, skip_incomplete=True) == EVENTS


def test_archives():
    assert read_events(write_file("log.tsv.gz", gzip.compress(replace_separator("\t").encode()))) == EVENTS
    with zipfile.ZipFile("log.zip", "w") as archive:
        archive.writestr("export/log.csv", CLEAN)
        archive.writestr("export/readme.txt", "Hello")
    assert read_events("log.zip") == EVENTS
    with zipfile.ZipFile("log.zip", "a") as archive:
        archive.writestr("other.csv", "a,b")
    with pytest.raises(UserError, match=r"`data\.sheet"):
        read_log("log.zip")
    assert read_events("log.zip", sheet="export/log.csv") == EVENTS


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_other_encodings_must_be_named(encoding):
    path = write_file("log.csv", CLEAN.encode(encoding))
    with pytest.raises(UserError, match=r"`data\.encoding"):
        read_log(path)
    assert read_events(path, encoding=encoding) == EVENTS


def test_workbook_with_a_title_typed_cells_and_a_notes_sheet():
    book = openpyxl.Workbook()
    book.active.append(["Exported on Monday"])
    sheet = book.create_sheet("Events")
    for row in (["Orders"], [], ["Case", "Activity", "Date", "Time"], [7, "Open", datetime.date(2023, 4, 3), "9:00"]):
        sheet.append(row)
    sheet.append(["007", 10, datetime.date(2023, 4, 4), datetime.time(23, 59, 59)])
    book.save("log.xlsx")
    assert read_events("log.xlsx") == [
        ["7", "Open", pd.Timestamp("2023-04-03 09:00Z"), ""],
        ["007", "10", pd.Timestamp("2023-04-04 23:59:59Z"), ""],
    ]
    book.copy_worksheet(sheet)
    book.save("log.xlsx")
    with pytest.raises(UserError, match=r"`data\.sheet"):
        read_log("log.xlsx")
    assert len(read_events("log.xlsx", sheet="Events")) == 2


@pytest.mark.parametrize(
    ("classifier", "advice"),
    [
        ("concept:name lifecycle:transition", None),
        ("org:resource", None),
        ("concept:name 'work type'", "'[concept:name,work type]'"),
        ("work type", "'[work type]'"),
    ],
)
def test_an_xes_classifier_that_differs_from_the_activity_is_noted(classifier, advice):
    events = "".join(
        f'<event><string key="concept:name" value="a"/><date key="time:timestamp" value="2024-01-0{day}T08:00:00Z"/>'
        f'<string key="org:resource" value="{day}"/><string key="work type" value="{day}"/></event>'
        for day in (1, 2)
    )
    trace = f'<trace><string key="concept:name" value="1"/>{events}</trace>'
    path = write_file("log.xes", f'<log><classifier name="x" keys="{classifier}"/>{trace}</log>')
    assert [advice in note for note in read_log(path).notes] == [True] * bool(advice)
    assert not read_log(path, ReadOptions(activity_column="concept:name")).notes


def test_data_frames_are_read_and_not_modified():
    frame = pd.DataFrame(
        {
            "case:concept:name": [2**60 + 1, 2**60, 2**60 + 1],
            "concept:name": pd.Categorical(["b", "a", "a"]),
            "time:timestamp": pd.to_datetime(["2023-01-02", "2023-01-01", "2023-01-01"]).tz_localize("Asia/Tokyo"),
            "org:resource": [112.0, np.nan, 7.0],
        },
        index=[5, 5, 1],
    )
    before = frame.copy()
    assert read_events(frame) == [
        [str(2**60 + 1), "a", pd.Timestamp("2022-12-31 15:00Z"), "7"],
        [str(2**60 + 1), "b", pd.Timestamp("2023-01-01 15:00Z"), "112"],
        [str(2**60), "a", pd.Timestamp("2022-12-31 15:00Z"), ""],
    ]
    pd.testing.assert_frame_equal(frame, before)


def test_xes_spellings():
    xes = """<?xml version='1.0' encoding='ISO-8859-1'?><!-- <trace> -->
    <x:log xmlns:x="urn:x"><global scope="event"><string key="concept:name" value="x"/></global><x:trace>
    <event><string value='a &amp; b > "ü"/' key='concept:name'><string key="concept:name" value="inner"/></string>
    <![CDATA[<event>]]><date
      key="time:timestamp" value="2023-04-17T09:00:00"></date></event>
    <int key="concept:name" value="12"/></x:trace><trace/></x:log>"""
    path = write_file("log.xes", xes.encode("latin-1"))
    assert read_events(path, timezone="Europe/Berlin") == [
        ["12", 'a & b > "ü"/', pd.Timestamp("2023-04-17 07:00Z"), ""]
    ]
    assert read_log(path).notes == ["Dropped 1 empty trace."]


@pytest.mark.parametrize(
    ("name", "content", "mentions"),
    [
        ("log.csv", "", ["empty"]),
        ("log.csv", HEADER, ["no events"]),
        ("log.csv", CLEAN.replace("Case ID", "Order"), ["'Order'", "--data.case_column"]),
        ("log.csv", CLEAN.replace("Resource", "Activity"), ["Any of", "--data.activity_column"]),
        ("log.csv", "Title\n" + CLEAN.replace("Pay", ""), ["Row 5", "'Activity'", "--data.skip_incomplete"]),
        ("log.csv", "case,task,time\n1,,2023-04-17\n1,,2023-04-18\n", ["'task' is empty", "--data.activity_column"]),
        ("log.csv", CLEAN.replace('"', ""), ["Row 2 has 5 fields"]),
        ("log.csv", CLEAN.replace("007", '"007'), ["quotation mark in row 2"]),
        ("log.csv", CLEAN.rstrip() + '"Bob\n', ["quotation mark in row 4"]),
        ("log.csv", CLEAN.replace("\n", "\n\n")[:-7], ["row 7", "truncated"]),
        ("log.csv", CLEAN[:-6], ["row 4", "truncated"]),
        ("log.csv.gz", gzip.compress(CLEAN.encode(), mtime=0)[:-12], ["truncated"]),
        ("log.parquet", b"PAR1 and nothing else", ["damaged"]),
        ("log.xlsx", b"not a workbook", ["damaged"]),
        ("log.xes", "<svg/>", ["<svg>"]),
        ("log.xes", "<log><trace></log>", ["line 1"]),
        ("log.xes", "<log><event/></log>", ["outside any trace"]),
    ],
)
def test_broken_files_name_the_cause(ppm, name, content, mentions):
    message = ppm.run_and_expect_error("inspect", write_file(name, content))
    assert all(words in message for words in [name, *mentions]), message


def test_named_columns_and_dropped_rows_are_the_same_for_every_command(ppm):
    path = write_file("log.csv", "Beleg;Pos;Schritt;Tag;Uhr\n1;1;A;20230417;091500\n1;2;;20230417;091600\n")
    options = [
        "--data.case_column=[beleg,pos]",
        "--data.activity_column=Schritt",
        "--data.timestamp_column=[Tag,Uhr]",
        "--data.skip_incomplete=true",
    ]
    assert "Dropped 1 incomplete row." in ppm("inspect", path, *options)
    assert "Dropped 1 incomplete row." in ppm("convert", path, "out.csv", *options)
    assert read_table("out.csv").iloc[:, :3].to_numpy().tolist() == [["1+1", "A", "2023-04-17T09:15:00+00:00"]]
    assert "of its 1 cases" in ppm.run_and_expect_error("fit", f"--data.path={path}", *options)


def test_similar_activities_are_kept_apart_and_named():
    log = read_log(write_file("log.csv", CLEAN + "NA,PAY.,2023-04-19 09:30:00,\n"))
    assert log.events["activity"].nunique() == 4
    assert "'Pay', 'PAY.'" in log.notes[0]


def test_similar_resources_are_kept_apart_and_named():
    log = read_log(write_file("log.csv", "case,activity,time,resource\n1,A,2023-04-19,Ann\n1,B,2023-04-20,ANN.\n"))
    assert log.events["resource"].tolist() == ["Ann", "ANN."]
    assert any("resources" in note and "'Ann', 'ANN.'" in note for note in log.notes)


@pytest.mark.parametrize("suffix", ["csv", "parquet", "xes"])
def test_ties_keep_their_order_in_a_large_log(ppm, suffix):
    rng, size = np.random.default_rng(0), 100_000
    cases, days = rng.integers(300, size=size).tolist(), rng.integers(1, 4, size=size).tolist()
    rows = "".join(f"{case},{row},2023-01-0{day}\n" for row, (case, day) in enumerate(zip(cases, days, strict=True)))
    ppm("convert", write_file("log.csv", "case,activity,timestamp\n" + rows), f"out.{suffix}")
    expected = {str(case): [] for case in cases}
    for row in sorted(range(size), key=days.__getitem__):
        expected[str(cases[row])].append(str(row))
    assert list(get_traces(read_log(f"out.{suffix}").events).items()) == list(expected.items())


@pytest.mark.slow
def test_pm4py_discards_that_a_timestamp_had_no_offset_and_a_note_says_so():
    import pm4py

    event = '<string key="concept:name" value="a"/><date key="time:timestamp" value="2023-04-17T09:00:00{}"/>'
    xes = f'<log><trace><string key="concept:name" value="1"/><event>{event}</event></trace></log>'
    paths = write_file("naive.xes", xes.format("")), write_file("utc.xes", xes.format("Z"))
    naive, utc = (pm4py.read_xes(str(path), variant="iterparse") for path in paths)
    pd.testing.assert_frame_equal(naive, utc)  # If this fails, `read_log` can apply `timezone` to pm4py's tables.

    options = ReadOptions(timezone="Europe/Berlin")
    assert read_log(paths[0], options).events["timestamp"].item() == pd.Timestamp("2023-04-17 07:00Z")
    assert "pass the file's path" in read_log(naive, options).notes[0]
