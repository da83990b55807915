"""Parsing the working hours and the durations of an SLA."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby, pairwise

from ppm_lightning.errors import UserError
from ppm_lightning.sla.working_time import ALL_WEEK, DAY, HOUR, MINUTE, WEEK, Intervals

_WEEKDAYS = ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"]
_DAY_GROUPS = {"weekdays": "mon-fri", "weekends?": "sat-sun", "daily|every day": "mon-sun", "24 ?[/x] ?7": "mon-sun"}
_TIME = r"(\d{1,2})(?:[:.]?([0-5]\d)(?::00)?)? ?([ap]m)?"
_DAY_RANGE, _TIME_RANGE = re.compile(r"([a-z]{2,})\.?(?:-([a-z]{2,})\.?)?"), re.compile(f"{_TIME}-{_TIME}")
_SEPARATOR = re.compile(r"(?:[\s,;:&]|\band\b|\bfrom\b)*")
_DURATION_PART = re.compile(r"(\d+(?:\.\d+|,\d\d?)?) ?(business|working|work|calendar)? ?([a-z]+)[ ,]*")
_UNIT_SPELLINGS = {
    "minute": "m min mins minute minutes",
    "hour": "h hr hrs hour hours",
    "day": "d day days",
    "week": "w wk week weeks",
}
_UNITS = {spelling: unit for unit, spellings in _UNIT_SPELLINGS.items() for spelling in spellings.split()}
_MAX_LIMIT_WEEKS = 52 * 50


@dataclass(frozen=True)
class WeeklyHours:
    """`day_length` is the working time of each working day, or None if that differs by weekday."""

    intervals: Intervals
    day_length: int | None


def parse_working_hours(text: str) -> WeeklyHours:
    """Parse weekdays followed by their hours, such as "Mon-Thu 09:00-12:00, 13:00-17:00; Fri 9am-1pm"."""
    normalized = re.sub(r"\s*(?:[-\N{EN DASH}\N{EM DASH}]|\bto\b|\bthrough\b)\s*", "-", text.lower())
    for pattern, days in _DAY_GROUPS.items():
        normalized = re.sub(rf"\b(?:{pattern})\b", days, normalized)
    try:
        shifts = list(_iterate_shifts(normalized))
    except ValueError as error:
        raise UserError(f"`working_hours` {text!r} {error}. Write it like Mon-Fri 09:00-17:00.") from None
    day_lengths = {sum(end - start for start, end in shifts if start // DAY == day) for day in range(7)} - {0}
    pieces = [(start, min(end, (start // DAY + 1) * DAY)) for start, end in shifts]
    pieces += [
        (midnight % WEEK, midnight % WEEK + end - midnight)
        for (_, end), (_, midnight) in zip(shifts, pieces, strict=True)
    ]
    intervals = tuple(sorted((start, end) for start, end in pieces if end > start))
    for (_, end), (start, _) in pairwise(intervals):
        if start < end:
            raise UserError(f"`working_hours` {text!r} has overlapping hours on {_WEEKDAYS[start // DAY].title()}.")
    return WeeklyHours(intervals, day_lengths.pop() if len(day_lengths) == 1 else None)


def parse_duration(text: str, hours: WeeklyHours | None, calendar: str | None) -> int:
    """Return a duration such as "4h" or "1 day 30 min" in microseconds on the clock.

    A day is one working day, and a week is the working time of one week.
    """
    normalized = " ".join(text.lower().split())
    parts = list(_DURATION_PART.finditer(normalized))
    if not parts or "".join(part[0] for part in parts) != normalized or any(part[3] not in _UNITS for part in parts):
        raise UserError(f"the limit {text!r} must be a number with the unit min, h, d or w, such as 4h or 14d.")
    intervals = hours.intervals if hours else ALL_WEEK[:5] if calendar else ALL_WEEK
    week_length, skips_time = sum(end - start for start, end in intervals), bool(calendar) or intervals != ALL_WEEK
    lengths = {"minute": MINUTE, "hour": HOUR, "day": hours.day_length if hours else DAY, "week": week_length}
    total = 0.0
    for number, kind, unit in (part.groups() for part in parts):
        if kind == "calendar" and skips_time:
            raise UserError(f"the limit {text!r} is in calendar time, but the clock runs only in working time.")
        if kind not in (None, "calendar") and not skips_time:
            raise UserError(f"the limit {text!r} is in working time, which needs `working_hours` or `calendar`.")
        if (length := lengths[_UNITS[unit]]) is None:
            raise UserError(f"the limit {text!r} must be in hours, since the working days differ in length.")
        total += float(number.replace(",", ".")) * length
    if not 0 < total <= _MAX_LIMIT_WEEKS * week_length:
        raise UserError(f"the limit {text!r} must be above 0, and at most 50 years.")
    return round(total)


def _iterate_shifts(text: str) -> Iterator[tuple[int, int]]:
    """Yield the start and the end of each shift since Monday 00:00. Weekdays without hours are whole days."""
    groups = [list(group) for _, group in groupby(_tokenize(text), key=lambda match: match.re)]
    if groups and groups[0][0].re is _TIME_RANGE:  # The hours come first, as in "9-17 Mon-Fri".
        if len(groups) % 2:
            raise ValueError("has hours without weekdays")
        groups = [groups[index ^ 1] for index in range(len(groups))]
    if not groups:
        raise ValueError("has no weekdays")
    for index in range(0, len(groups), 2):
        ranges = list(map(_parse_time_range, groups[index + 1])) if index + 1 < len(groups) else [(0, DAY)]
        for match in groups[index]:
            first, last = _parse_weekday(match[1]), _parse_weekday(match[2] or match[1])
            for day in range(first, first + (last - first) % 7 + 1):
                yield from ((day % 7 * DAY + start, day % 7 * DAY + end) for start, end in ranges)


def _tokenize(text: str) -> Iterator[re.Match]:
    while text := _SEPARATOR.sub("", text, count=1):
        if not (match := _TIME_RANGE.match(text) or _DAY_RANGE.match(text)):
            raise ValueError(f"cannot be read from {text!r}")
        yield match
        text = text[match.end() :]


def _parse_weekday(name: str) -> int:
    for index, weekday in enumerate(_WEEKDAYS):
        if f"{weekday}s".startswith(name):
            return index
    raise ValueError(f"has {name!r}, which is not an English weekday")


def _parse_time_range(match: re.Match) -> tuple[int, int]:
    start, end = _parse_time(*match.groups()[:3]), _parse_time(*match.groups()[3:])
    if start >= DAY or end > DAY:
        raise ValueError(f"has a time past 24:00 in {match[0]!r}")
    if match[6] == "pm" and not match[3] and 0 < start < end - 12 * HOUR:
        raise ValueError(f"is ambiguous in {match[0]!r}: add am or pm to both times")
    if 0 < end < start <= 12 * HOUR and not match[6]:
        raise ValueError(f"ends before it starts in {match[0]!r}: use 24-hour times, or am and pm")
    return start, end if end > start else end + DAY


def _parse_time(hour: str, minute: str | None, half: str | None) -> int:
    hours = int(hour) % 12 + 12 * (half == "pm") if half and int(hour) <= 12 else int(hour)
    return hours * HOUR + int(minute or 0) * MINUTE
