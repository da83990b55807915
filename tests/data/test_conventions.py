"""A later export is read as the first was read."""

import json
import time
from dataclasses import asdict, replace

import numpy as np
import openpyxl
import pandas as pd
import pytest
from helpers import get_traces, make_log, write_file

from ppm_lightning.errors import UserError
from ppm_lightning.logs import Conventions, ReadOptions, read_log
from ppm_lightning.logs.attributes import convert_numbers, require_features
from ppm_lightning.logs.timestamps import parse_time_option

HEADER = "Case;Activity;Date;Time;Status;Amount\n"
FIRST = f"""{HEADER}\
1;Order;14.03.2024;81500;complete;1.234,50
1;Pack;15.03.2024;90000;start;1.234,50
1;Pack;15.03.2024;100000;complete;1.234,50
"""


def fit_conventions(text=FIRST, options=None):
    """The conventions of a first export, after a trip through a checkpoint."""
    log = convert_numbers(read_log(write_file("first.csv", text), options), ["amount"])
    return Conventions(**json.loads(json.dumps(asdict(log.conventions))))


def read_later_export(rows, header=HEADER, options=None):
    return read_log(write_file("later.csv", header + rows), options, fit_conventions())


def make_ambiguous_export(rng):
    """Forty cases, in a style of dates, numbers, lifecycle and row order that a lone case may not reveal."""
    form = rng.choice(["%d.%m.%Y", "%m/%d/%Y", "%Y-%m-%d", "%d/%m/%y"])
    marks = str.maketrans(",.", rng.choice([",.", ".,"]))
    rows = []
    for case in range(40):
        timestamp = pd.Timestamp("2024-01-01") + pd.Timedelta(
            days=int(rng.integers(90)), minutes=int(rng.integers(1, 600))
        )
        amount = f"{rng.integers(500, 9000):,}" if rng.random() < 0.7 else f"{rng.uniform(1, 9000):,.2f}"
        steps = [(activity, step) for activity in rng.permutation(list("ABCD")) for step in ("start", "complete")]
        for activity, step in steps[: rng.integers(1, 9)]:
            timestamp += pd.Timedelta(minutes=int(rng.choice([0, 0, 70, 3000])))
            rows.append(
                [case, activity, timestamp.strftime(form), int(f"{timestamp:%H%M%S}"), step, amount.translate(marks)]
            )
    export = pd.DataFrame(
        rows, columns=["Case", "Activity", "Date", "Time", rng.choice(["Phase", "Lifecycle"]), "Amount"]
    )
    return export.iloc[:: rng.choice([1, -1])]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_a_case_is_read_the_same_alone_as_in_any_file(seed):
    rng = np.random.default_rng(seed)
    export = make_ambiguous_export(rng)
    export.to_csv("all.csv", sep=";", index=False)
    full = convert_numbers(read_log("all.csv"), ["Amount"])
    assert full.eventless_cases and full.events["Amount"].max() > 1000
    conventions = asdict(full.conventions)
    for cases in [*([case] for case in range(40)), *(rng.choice(40, size, replace=False) for size in (2, 3, 10))]:
        export[export["Case"].isin(cases)].to_csv("some.csv", sep=";", index=False)
        subset, ids = read_log("some.csv", None, full.conventions), {*map(str, cases)}
        expected = full.events[full.events["case_id"].isin(ids)].reset_index(drop=True)
        pd.testing.assert_frame_equal(subset.events, expected)
        assert set(subset.eventless_cases) == ids.intersection(full.eventless_cases)
    assert asdict(full.conventions) == conventions


def test_one_running_case():
    (event,) = read_later_export("7;Order;03.02.2025;500;complete;4.741\n").events.itertuples()
    assert (event.timestamp, event.Amount) == (pd.Timestamp("2025-02-03 00:05Z"), 4741)


def test_a_case_with_only_a_start_has_no_events():
    log = read_later_export("7;Order;03.02.2025;500;start;4.741\n")
    assert log.eventless_cases == ["7"] and log.events.empty and pd.isna(log.now)
    assert log.events.dtypes.equals(read_later_export("7;Order;03.02.2025;500;complete;4.741\n").events.dtypes)


@pytest.mark.parametrize(
    ("rows", "header", "message"),
    [
        ("7;Order;02/25/2025;500;complete;5\n", HEADER, "day first, as the model's log was.*`data.date_order`"),
        ("7;Order;03.02.2025;500;parked;5\n", HEADER, "lifecycle column holds 'parked'"),
        ("7;Order;03.02.2025;500;complete;high\n", HEADER, "'Amount' as numbers, but here it holds 'high'"),
        (
            "7;Order;03.02.2025;500;5\n",
            HEADER.replace("Status;", ""),
            "lifecycle column 'Status', which this one lacks",
        ),
        ("7;Order;03.02.2025;complete;5\n", HEADER.replace("Time;", ""), "no column 'Time'"),
    ],
)
def test_a_contradiction_is_rejected(rows, header, message):
    with pytest.raises(UserError, match=message):
        read_later_export(rows, header)


@pytest.mark.parametrize(("text", "amount"), [("1200 EUR", 1200), ("4741.5", 4741.5), ("n/a", np.nan), ("", np.nan)])
def test_amounts_whose_meaning_is_plain(text, amount):
    log = read_later_export(f"7;Order;03.02.2025;500;complete;{text}\n")
    assert log.events["Amount"].tolist() == pytest.approx([amount], nan_ok=True)
    require_features(log, ["amount"])


def test_a_word_that_stood_for_no_number_in_training_still_does():
    rows = "".join(f"{case};Order;14.03.2024;81500;complete;{case or 'k.A.'}\n" for case in range(12))
    single_case = write_file("later.csv", HEADER + rows.splitlines()[0])
    assert read_log(single_case, None, fit_conventions(HEADER + rows)).events["Amount"].isna().all()


def test_typed_numbers_are_never_read_with_text_marks():
    frame = make_log({"7": [("Order", 0)], "8": [("Order", 1)]})
    book = openpyxl.Workbook()
    for row in (
        ["case_id", "activity", "timestamp", "amount"],
        [7, "a", "2024-01-01", 4.741],
        [8, "a", "2024-01-01", "-"],
    ):
        book.active.append(row)
    book.save("mixed.xlsx")
    frame.assign(amount=[4.741, None], timestamp="2024-01-01").to_excel("numbers.xlsx", index=False)
    frames = [frame.assign(amount=pd.Series([4.741, None], dtype=dtype)) for dtype in (float, object, "category")]
    for source in ("mixed.xlsx", "numbers.xlsx", frame.assign(amount=[4.741, "n/a"]), *frames):
        assert read_log(source, None, fit_conventions()).events["amount"].tolist() == pytest.approx(
            [4.741, np.nan], nan_ok=True
        )


def test_remembered_options_do_not_block_a_plain_later_file():
    options = ReadOptions("Beleg", "Schritt", "Zeit", separator=";", timestamp_format="%d%m%Y %H%M", sheet="Daten")
    conventions = fit_conventions("Beleg;Schritt;Zeit\n1;Order;14032024 0815\n", options)
    expected = [["7", "Order", pd.Timestamp("2025-02-03 08:15Z"), ""]]
    pd.DataFrame({"Beleg": [7], "Schritt": "Order", "Zeit": "03.02.2025 08:15"}).to_excel("later.xlsx", index=False)
    for source in (
        write_file("same.csv", "Beleg;Schritt;Zeit\n7;Order;03022025 0815\n"),
        write_file("converted.csv", "case_id,activity,timestamp\n7,Order,2025-02-03T08:15:00\n"),
        "later.xlsx",
    ):
        assert read_log(source, options, conventions).events.to_numpy().tolist() == expected
    with pytest.raises(UserError, match="no column 'Typo'"):
        read_log("converted.csv", replace(options, case_column="Typo"), conventions)


def test_a_later_export_may_run_the_other_way():
    rows = "7;Ship;04.02.2025;500;complete;5\n7;Pack;03.02.2025;500;complete;5\n7;Order;03.02.2025;500;complete;5\n"
    assert get_traces(read_later_export(rows).events) == {"7": ["Order", "Pack", "Ship"]}


def test_a_missing_feature_is_rejected():
    log = read_later_export("7;Order;03.02.2025;500;complete\n", HEADER.replace(";Amount", ""))
    with pytest.raises(UserError, match="reads 'Amount', 'resource', which this log lacks"):
        require_features(log, ["Amount", "resource"])


def test_another_time_column_is_noted():
    log = read_later_export("7;Order;03.02.2025 08:00;complete\n", "Case;Activity;Start Time;Status\n")
    assert log.notes == ["Read the timestamp from 'Start Time', where the model's log had 'Date', 'Time'."]


def test_times_that_gain_an_offset_are_noted():
    assert "`data.timezone" in read_log(make_log({"7": [("Order", 0)]}), None, fit_conventions()).notes[0]


def test_a_typed_timestamp_is_read_like_the_log():
    assert parse_time_option("as_of", "03.02.2025", ReadOptions(), fit_conventions()) == pd.Timestamp(
        "2025-02-03", tz="UTC"
    )
    with pytest.raises(UserError, match=r"in the option `as_of` .*`data\.date_order`"):
        parse_time_option("as_of", "03.02.2025", ReadOptions())


@pytest.mark.skipif(not hasattr(time, "tzset"), reason="The system's time zone cannot be changed here")
def test_now_is_the_local_clock_for_bare_times(monkeypatch):
    def compute_offset_hours(*arguments):
        return round((parse_time_option("as_of", "now", *arguments) - pd.Timestamp.now("UTC")) / pd.Timedelta(hours=1))

    with monkeypatch.context() as patch:
        patch.setenv("TZ", "JST-9")
        time.tzset()
        bare, ahead = fit_conventions(), pd.Timestamp.now("UTC") + pd.Timedelta(hours=12)
        actual = [
            compute_offset_hours(ReadOptions(), bare),
            compute_offset_hours(ReadOptions(timezone="Asia/Tokyo"), bare),
            compute_offset_hours(ReadOptions(), Conventions(bare_times=False)),
            compute_offset_hours(ReadOptions(), bare, ahead),
        ]
    time.tzset()
    assert actual == [9, 0, 0, 12]
