import datetime

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ppm_lightning.errors import UserError
from ppm_lightning.logs import ReadOptions, read_log


def parse(*texts, **options):
    frame = pd.DataFrame({"case": range(len(texts)), "activity": "a", "timestamp": texts})
    return read_log(frame, ReadOptions(**options)).events["timestamp"].tolist()


def to_utc(*texts):
    return [pd.Timestamp(text, tz="UTC") for text in texts]


@pytest.mark.parametrize(
    "time_format",
    [
        "%Y-%m-%dT%H:%M:%SZ",
        "%Y/%m/%d %H:%M:%S.000",
        "%Y-%m-%d %H:%M:%S,0000000 UTC",
        "%d.%m.%Y %H:%M:%S",
        "%d/%m/%Y, %H:%M:%S",
        "%m/%d/%Y %I:%M:%S %p",
        "%m-%d-%Y %I:%M:%S\u202f%p",
        "%d-%b-%y %I.%M.%S.000000 %p",
        "%B %d, %Y %H:%M:%S",
        "%a, %d %b %Y %H:%M:%S GMT",
        "%Y%m%d%H%M%S",
        "%Y%m%dT%H%M%SZ",
    ],
)
@given(st.lists(st.datetimes(datetime.datetime(1990, 1, 1), datetime.datetime(2050, 1, 1)), max_size=4))
def test_common_spellings(time_format, times):
    anchor = datetime.datetime(2045, 4, 17)  # 17 cannot be a month, and 45 cannot be a day.
    times = [time.replace(microsecond=0) for time in [*times, anchor]]
    assert parse(*(time.strftime(time_format) for time in times)) == to_utc(*times)


@pytest.mark.parametrize(
    ("texts", "options", "expected"),
    [
        (["9.3.10 8:05", "25.3.10"], {}, ["2010-03-09 08:05", "2010-03-25"]),
        (["17/04/23", "02/05/23"], {}, ["2023-04-17", "2023-05-02"]),
        (["23/04/17", "23/05/02"], {"date_order": "ymd"}, ["2023-04-17", "2023-05-02"]),
        (["02/03/2023"], {"date_order": "mdy"}, ["2023-02-03"]),
        (["2023-04-17", "18/04/2023", "01/05/2023"], {}, ["2023-04-17", "2023-04-18", "2023-05-01"]),
        (["2023-04-17", "18.04.23"], {}, ["2023-04-17", "2023-04-18"]),
        (["2023-04-17T24:00:00"], {}, ["2023-04-18"]),
        (["2023-04-17 09:00 CEST", "Mon Apr  3 09:00:00 PDT 2023"], {}, ["2023-04-17 07:00", "2023-04-03 16:00"]),
        (["2023-04-17 09:00 IST"], {"timezone": "Asia/Kolkata"}, ["2023-04-17 03:30"]),
        (["14-Mar-24", "02-Apr-24"], {}, ["2024-03-14", "2024-04-02"]),
        (["14-Mar-24"], {}, ["2024-03-14"]),
        (["24-Mar-14", "24-Apr-02"], {"date_order": "ymd"}, ["2024-03-14", "2024-04-02"]),
        (["14. März 2024", "1. Okt. 2024", "3-DEZ-2024"], {}, ["2024-03-14", "2024-10-01", "2024-12-03"]),
        (["14/févr./24 3:05 p.m.", "15/juil./24", "16/août/24"], {}, ["2024-02-14 15:05", "2024-07-15", "2024-08-16"]),
        (["14 de enero de 2024", "2 mrt 2024", "3 mag 2024"], {}, ["2024-01-14", "2024-03-02", "2024-05-03"]),
        (["14/03/2024 03:00 PM"], {"timestamp_format": "%d/%m/%Y %I:%M %p"}, ["2024-03-14 15:00"]),
        (["1.710403200E+09"], {"timestamp_format": "unix"}, ["2024-03-14 08:00"]),
        (["03/03/2023"], {}, ["2023-03-03"]),
        (["2023/04/17 09:00 +0530", "2023/04/17 09:00-03"], {}, ["2023-04-17 03:30", "2023-04-17 12:00"]),
        (
            ["2023-01-17 09:00", "2023-07-17 09:00"],
            {"timezone": "Europe/Rome"},
            ["2023-01-17 08:00", "2023-07-17 07:00"],
        ),
        (
            ["2023-01-17 09:00Z", "2023-01-17 09:00"],
            {"timezone": "Europe/Rome"},
            ["2023-01-17 09:00", "2023-01-17 08:00"],
        ),
        (["2023-10-29 02:30"], {"timezone": "Europe/Rome", "clock_change": "earlier"}, ["2023-10-29 00:30"]),
        (["2023-10-29 02:30"], {"timezone": "Europe/Rome", "clock_change": "later"}, ["2023-10-29 01:30"]),
        (["1681722000", "1681722000.5"], {"timezone": "Asia/Tokyo"}, ["2023-04-17 09:00", "2023-04-17 09:00:00.5"]),
        (["1681722000250"], {}, ["2023-04-17 09:00:00.25"]),
        (["45033.375", "45033,3333333333"], {"timestamp_format": "excel"}, ["2023-04-17 09:00", "2023-04-17 08:00"]),
        (["17042023 0900"], {"timestamp_format": "%d%m%Y %H%M"}, ["2023-04-17 09:00"]),
    ],
)
def test_unambiguous_values(texts, options, expected):
    assert parse(*texts, **options) == to_utc(*expected)


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        (["01.02.2023", "03.04.2023"], {}, "'01.02.2023' in row 1 .*`data.date_order`"),
        (["23/04/17", "23/05/02"], {}, "year first.*`data.date_order`"),
        (["17/04/2023", "18/04/2023", "04/19/2023"], {}, "'04/19/2023' in row 3"),
        (["2023-04-17", "03/04/2023"], {}, "'03/04/2023' in row 2.*`data.date_order`"),
        (["2023-01-04", "2023-02-04", "2023-03-04", "13/04/2023"], {}, "day and month swapped"),
        (["2023-04-17 24:30"], {}, "time of day"),
        (["17/04/2023"], {"date_order": "mdy"}, "not a real date when read month first"),
        (["2023-04-17 25:00"], {}, "time of day"),
        (["2023-04-17", "NULL"], {}, "(?s)Row 2 has no value .*'NULL'.*`data.skip_incomplete=true`"),
        (["2023-04-17", "now"], {"timestamp_format": "%Y-%m-%d"}, "'now' in row 2"),
        (["2023-04-17 09:00 IST"], {}, "ambiguous.*`data.timezone`"),
        (["2023-04-17 09:00+25:00"], {}, "row 1"),
        (["45033.375"], {}, "excel"),
        (["23 Dec 30", "24 Jan 02"], {}, "day first or year first.*`data.date_order`"),
        (["14 maalis 2024"], {}, "month name.*English"),
        (["14 марта 2024 08:00"], {}, "month name.*English"),
        (["14 jui 2024"], {}, "month name.*English"),
        (["14/Mai/24"], {"timestamp_format": "%d/%b/%y"}, "only English"),
        (["14/03/2024 03:00 PM"], {"timestamp_format": "%d/%m/%Y %H:%M %p"}, "Use %I"),
        (["14/03/2024 03:00"], {"timestamp_format": "%d/%m/%Y %I:%M"}, "without %p"),
        (["2024-03-14 08:05"], {"timestamp_format": "%Y-%M-%d %H:%m"}, "The month is %m"),
        (["2024-03-14 08:05"], {"timestamp_format": "%Y-%M-%d %H:%M"}, "no month"),
        (["2024-03-14 08:05"], {"timestamp_format": "%Y-%m-%d %H:%m"}, "The minute is %M"),
        (["1,7104E+09"], {}, "'1,7104E\\+09' in row 1 has been rounded"),
        ([f"17104{index // 3}0000000" for index in range(30)], {}, "'1710400000000' in row 1 has been rounded"),
        (["2023-04-17", "0001-01-01T00:00:00"], {}, "row 2.*`data.skip_incomplete=true`"),
        (["2023-04-17", "9999-12-31"], {}, "placeholder"),
        (["2023-04-17 09:00Z", "2023-04-17 09:00"], {}, "row 2 has no UTC offset.*`data.timezone`"),
        (["2023-03-26 02:30"], {"timezone": "Europe/Rome"}, "`data.clock_change`"),
    ],
)
def test_ambiguous_or_invalid_values_are_rejected(texts, options, message):
    with pytest.raises(UserError, match=message):
        parse(*texts, **options)


@pytest.mark.parametrize(
    ("valid", "null"),
    [
        *(
            ("2024-03-14 08:00", null)
            for null in ["NA", "null", "0001-01-01T00:00:00", "1900-01-01", "9999-12-31 23:59"]
        ),
        ("3/14/2024 8:00 AM", "1/1/0001 12:00:00 AM"),
        ("14.03.2024 08:00", "30.12.1899"),
        (datetime.datetime(2024, 3, 14, 8), datetime.datetime(1, 1, 1)),
    ],
)
def test_skip_incomplete_drops_null_dates(valid, null):
    with pytest.raises(UserError, match=r"`data\.skip_incomplete=true`"):
        parse(valid, null)
    assert parse(valid, null, skip_incomplete=True) == to_utc("2024-03-14 08:00")
