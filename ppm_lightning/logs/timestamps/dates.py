"""Parsing of common date spellings, with one order of day, month and year for the whole column."""

import re
from collections.abc import Callable
from datetime import datetime, timedelta
from functools import lru_cache
from typing import NoReturn
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ppm_lightning.logs.options import ReadOptions

Reject = Callable[[np.ndarray, str], NoReturn]
"""Raises `UserError` with the first value that the mask selects, and the reason."""

_WORD = "[a-zà-ü]{3,9}"
DATE = re.compile(
    rf"(?i)\d{{4}}[-/.]\d\d?[-/.]\d\d?|\d\d?(?:[-/. ]\d\d?|\.?[-/. ]{_WORD}\.?)[-/. ]\d{{2,4}}|{_WORD} \d\d?,? \d{{4}}"
    r"|(?:19|20)\d\d[01]\d[0-3]\d"
)
"""Common spellings of a date, for detecting what a column holds."""

_MONTH_NAMES = {
    "English": "january february march april may june july august september october november december",
    "German": "januar/jänner februar märz/mrz april mai juni juli august september oktober november dezember",
    "French": "janvier février mars avril mai juin juillet août septembre octobre novembre décembre",
    "Spanish": "enero febrero marzo abril mayo junio julio agosto septiembre octubre noviembre diciembre",
    "Italian": "gennaio febbraio marzo aprile maggio giugno luglio agosto settembre ottobre novembre dicembre",
    "Portuguese": "janeiro fevereiro março abril maio junho julho agosto setembro outubro novembro dezembro",
    "Dutch": "januari februari maart/mrt april mei juni juli augustus september oktober november december",
}
_ORDER_NAMES = {"dmy": "day first", "mdy": "month first", "ymd": "year first"}

_COMPACT_DATE = r"^((?:19|20)\d\d)(\d\d)(\d\d)[t ]?"
_COMPACT_TIME = r" (\d\d)(\d\d)(\d\d)"
_FIELDS = (
    r"^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
    rf"(?P<first>\d{{1,4}}|{_WORD})[-/. ] ?(?P<second>\d{{1,2}}|{_WORD})\.?[-/., ] ?(?P<third>\d{{1,4}})"
    r"(?:(?:t|,? +|:)(?P<hour>\d{1,2})[:.](?P<minute>\d\d)(?:[:.](?P<seconds>\d\d)(?:[.,](?P<fraction>\d+))?)?"
    r" ?(?P<meridiem>[ap]\.? ?m\.?)? ?(?P<zone>[a-z]{1,5})? ?(?P<offset>[+-][01]\d(?::?[0-5]\d)?)?)?$"
)
# Java and Unix write the year last: Sat Mar 30 08:00:00 CET 2024.
_YEAR_LAST = r"^((?:[a-z]{3} )?[a-z]{3} \d\d?) (\d\d?:\S+(?: \S+)?) (\d{4})$"
# Hours east of UTC. Ambiguous abbreviations, such as IST and CST, are resolved only through `data.timezone`.
_ZONE_OFFSETS = {
    **{"": 0, "z": 0, "utc": 0, "gmt": 0, "wet": 0, "west": 1, "cet": 1, "cest": 2, "mez": 1, "mesz": 2, "eet": 2},
    **{"eest": 3, "msk": 3, "jst": 9, "aest": 10, "aedt": 11, "nzst": 12, "nzdt": 13},
    **{"est": -5, "edt": -4, "mst": -7, "mdt": -6, "pst": -8, "pdt": -7},
}

_Fields = dict[str, pa.Array]


def parse_dates(
    text: pd.Series, options: ReadOptions, stored_order: str | None, reject: Reject
) -> tuple[np.ndarray, np.ndarray, str | None]:
    """Return the local times, their UTC offsets (NaT if absent), and the date order if the values determine one.

    `stored_order` is the training log's date order; `options.date_order` overrides it.
    """
    fields = _split_fields(text)
    if (is_invalid := np.asarray(fields["first"].is_null())).any():
        _check_month_names(text.iloc[is_invalid.argmax()].lower().partition(":")[0], is_invalid, reject)
        reject(
            is_invalid,
            "is not a recognized date. Correct it, or set `data.timestamp_format` to a strptime format, "
            "'excel' for spreadsheet serial numbers, 'unix' or 'unix_ms'",
        )
    dates, order = _parse_days(fields, options.date_order, stored_order, reject)
    return dates + _parse_time_of_day(fields, reject), _parse_offsets(fields, options.timezone, dates, reject), order


def _split_fields(text: pd.Series) -> _Fields:
    cells = pc.replace_substring_regex(pc.utf8_lower(pa.array(text.array)), r"[\s\x{a0}\x{202f}]+", " ")
    cells = pc.replace_substring_regex(cells, _COMPACT_DATE, r"\1-\2-\3 ")
    cells = pc.utf8_rtrim_whitespace(pc.replace_substring_regex(cells, _COMPACT_TIME, r" \1:\2:\3"))
    fields = pc.extract_regex(cells, _FIELDS)
    if fields.null_count:
        cells = pc.replace_substring(cells, " de ", " ")  # 14 de marzo de 2024
        fields = pc.extract_regex(pc.replace_substring_regex(cells, _YEAR_LAST, r"\1 \3 \2"), _FIELDS)
    return {field.name: values for field, values in zip(fields.type, fields.flatten(), strict=True)}


@lru_cache(1024)
def _parse_month(word: str) -> int | None:
    """Return the number of the one month whose name starts with `word`."""
    numbers = {
        number
        for names in _MONTH_NAMES.values()
        for number, spellings in enumerate(names.split(), 1)
        if any(name.startswith(word) for name in spellings.split("/"))
    }
    return numbers.pop() if len(numbers) == 1 else None


def _check_month_names(date: str, mask: np.ndarray, reject: Reject) -> None:
    words = re.findall(r"[^\W\d_]{3,}", date)
    if words and re.search(r"\d", date) and not any(map(_parse_month, words)):
        reject(mask, f"has no recognized month name. Use numbers, or names in {', '.join(_MONTH_NAMES)}")


def _parse_days(
    fields: _Fields, order: str | None, stored_order: str | None, reject: Reject
) -> tuple[np.ndarray, str | None]:
    # A log has few distinct days, so each candidate order is tried only on those.
    separator = pa.scalar(" ", fields["first"].type)
    keys = pc.binary_join_element_wise(fields["first"], fields["second"], fields["third"], separator)
    unique_keys = pc.unique(keys)
    days, codes = [key.split(" ") for key in unique_keys.to_pylist()], np.asarray(pc.index_in(keys, unique_keys))
    # A date that starts with a four-digit year is parsed the same under every order.
    is_iso = np.array([len(day[0]) == 4 and day[0].isdigit() for day in days])
    example = days[is_iso.argmin()]
    orders = _list_date_orders(example, order)
    is_stored = len(orders) > 1 and stored_order in orders
    candidates = {}
    for name in [str(stored_order)] if is_stored else orders:
        is_short = len(example[name.index("y")]) <= 2
        parsed = [
            _parse_day(day, "ymd" if iso else name, is_short and not iso) for day, iso in zip(days, is_iso, strict=True)
        ]
        candidates[name] = np.array(parsed, "datetime64[us]")
    valid = {name: dates for name, dates in candidates.items() if not np.isnat(dates).any()}
    if not valid:
        name, dates = min(candidates.items(), key=lambda candidate: np.isnat(candidate[1]).sum())
        is_invalid = np.isnat(dates)[codes]
        _check_month_names(keys[is_invalid.argmax()].as_py(), is_invalid, reject)
        advice = "model's log was. Correct it, or set `data.date_order`" if is_stored else "column is. Correct it"
        reject(is_invalid, f"is not a real date when read {_ORDER_NAMES[name]}, as the {advice}")
    is_numeric = "".join(example).isdigit()
    if "ymd" in valid and len(valid) > 1:
        # Reading days as years spreads a log over decades. With a month name, day first is the default.
        span, other_span = np.ptp(valid["ymd"]), min(np.ptp(valid[name]) for name in valid if name != "ymd")
        if span > other_span if is_numeric else 2 * span >= other_span:
            del valid["ymd"]
    (name, dates), *alternatives = valid.items()
    for other_name, other_dates in alternatives:
        if (differs := dates != other_dates).any():
            reject(
                differs[codes],
                f"could be {_ORDER_NAMES[name]} or {_ORDER_NAMES[other_name]}, and no value determines the order of "
                f"day, month and year. Set `data.date_order` to {name} or {other_name}",
            )
    if is_iso.any() and not is_iso.all():
        months = dates.astype("datetime64[M]")
        if np.array_equal(dates - months < np.timedelta64(12, "D"), is_iso) and len(np.unique(months[is_iso])) >= 3:
            reject(
                is_iso[codes],
                "may have its day and month swapped: only the dates up to the 12th are written year first, as happens "
                "when a spreadsheet opens a file with the wrong date order. Export the log again",
            )
    is_determined = not is_iso.all() and not alternatives and (is_numeric or name == "ymd")
    return dates[codes], name if is_determined else None


def _list_date_orders(day: list[str], order: str | None) -> list[str]:
    first, second, third = day
    if len(first) == 4 and first.isdigit():
        return ["ymd"]
    if first.isalpha():
        return ["mdy"]
    orders = [name for name in _ORDER_NAMES if name != "mdy" or second.isdigit()]
    return [order] if order in orders else [name for name in orders if name != "ymd" or len(third) < 4]


def _parse_day(day: list[str], order: str, has_short_year: bool) -> datetime | None:
    year, month, day_of_month = (day[order.index(letter)] for letter in "ymd")
    if len(year) != (2 if has_short_year else 4) or len(day_of_month) > 2:
        return None
    try:
        century = 0 if not has_short_year else 1900 if int(year) >= 69 else 2000  # As strptime's %y.
        return datetime(century + int(year), int(_parse_month(month) or month), int(day_of_month))
    except ValueError:
        return None


def _parse_time_of_day(fields: _Fields, reject: Reject) -> np.ndarray:
    hour, minute, second = (_to_integers(fields[name]) for name in ("hour", "minute", "seconds"))
    is_12_hour = _is_present(fields["meridiem"])
    is_end_of_day = (hour == 24) & (minute == 0) & (second == 0)
    is_invalid = ((hour > 23) & ~is_end_of_day) | (minute > 59) | (second > 59) | (is_12_hour & (hour > 12))
    if is_invalid.any():
        reject(is_invalid, "is not a valid time of day. Correct it")
    hour = np.where(is_12_hour, hour % 12 + 12 * np.asarray(pc.starts_with(fields["meridiem"], "p")), hour)
    microseconds = _to_integers(pc.ascii_rpad(pc.utf8_slice_codeunits(fields["fraction"], 0, 6), 6, "0"))
    return (((hour * 60 + minute) * 60 + second) * 10**6 + microseconds).astype("timedelta64[us]")


def _parse_offsets(fields: _Fields, timezone: str | None, dates: np.ndarray, reject: Reject) -> np.ndarray:
    offset = pc.replace_substring(fields["offset"], ":", "")
    hours, minutes = (_to_integers(pc.utf8_slice_codeunits(offset, start, start + 2)) for start in (1, 3))
    seconds = (hours * 60 + minutes) * np.where(pc.starts_with(offset, "-"), -60, 60)
    has_offset, has_zone = _is_present(offset), _is_present(fields["zone"])
    if has_zone.any():
        zones = {name: zone_hours * 3600.0 for name, zone_hours in _ZONE_OFFSETS.items()}
        for month in (1, 7):  # The standard and daylight abbreviations of `timezone`.
            day = datetime(dates.max().item().year, month, 1, tzinfo=ZoneInfo(timezone or "UTC"))
            zones[str(day.tzname()).lower()] = (day.utcoffset() or timedelta()).total_seconds()
        indices = pc.index_in(fields["zone"], pa.array(list(zones))).fill_null(-1)
        zone_seconds = np.array([*zones.values(), np.nan])[indices]
        if (is_unknown := np.isnan(zone_seconds) & ~has_offset).any():
            reject(is_unknown, "names a time zone that is unknown or ambiguous. Set `data.timezone`")
        seconds = np.where(has_offset, seconds, zone_seconds).astype(np.int64)
    return np.where(has_offset | has_zone, seconds.astype("timedelta64[s]"), np.timedelta64("NaT", "s"))


def _is_present(texts: pa.Array) -> np.ndarray:
    return np.asarray(pc.binary_length(texts)) > 0


def _to_integers(digits: pa.Array) -> np.ndarray:
    return np.asarray(pc.ascii_lpad(digits, 1, "0").cast(pa.int64()))
