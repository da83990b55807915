"""Inference of the columns that hold an event's timestamp: its date, time of day, meridiem (AM/PM) and start."""

import re
from contextlib import suppress
from itertools import pairwise

import numpy as np
import pandas as pd

from ppm_lightning.errors import UserError
from ppm_lightning.formatting import format_values
from ppm_lightning.logs.cells import SAMPLE_SIZE, Columns, is_blank, is_varying, match_words, sample_values
from ppm_lightning.logs.column_names import (
    END_NAMES,
    ROLE_NAMES,
    START_NAMES,
    TICKET_NAMES,
    get_key,
    rank_candidates,
    require_unique_match,
)
from ppm_lightning.logs.conventions import Conventions
from ppm_lightning.logs.options import ReadOptions
from ppm_lightning.logs.text import MISSING_WORDS, TEXT, as_text, factorize_text
from ppm_lightning.logs.timestamps.dates import DATE
from ppm_lightning.logs.timestamps.parse import is_null_date, read_timestamps

_TIME = re.compile(r"(?i)(?:[01]?\d|2[0-4]):[0-5]\d[\d:.,]*\s*(?:[ap]\.?m\.?)?")
# These spellings could also be amounts or dates, so they count only under a name such as Time.
_DOTTED_TIME = re.compile(r"(?:[01]?\d|2[0-4])(?:\.[0-5]\d){1,2}")
_DECIMAL_HOURS = re.compile(r"(?:[1-9]?\d)\.(?:00|25|50|75)")
_NUMERIC_TIME = re.compile(r"\d{1,6}")
_MERIDIEM = re.compile(r"(?i)[ap]\.? ?m\.?")
_HOUR = r"(?:^|[ T])(\d\d??)(?:[:.]?\d\d){1,2}(?:\.\d+)?$"
_MIDNIGHT = r"[T ]00:00(?::00(?:\.0+)?)?"

_TIME_WORD = re.compile(r"time(?:stamp|ofday)?|uhrzeit|zeit|zet|uhr|hour|clock|heure|hora|tijd")
_DATE_WORD = re.compile(r"datum|date?|day")
_NUMERIC_TIME_NAME = re.compile(r"(?:event|end|start|u|uhr|er)?(?:time|zeit|zet)")
_EVENT_QUALIFIERS = {"", "event", "activity", "end", "complete", "completion", "start"}
_DURATION_NAME = re.compile(
    r"dur[aé]|dauer|span|elapsed|spent|wait|lead|cycle|handl|process|service|work|total|hours|zone|sla|due|plan"
)
_START_NAME = re.compile(r"(?i)start|begin|from")
_END_NAME = re.compile(r"(?i)end|complet")
_EVIDENCE_ROWS, _MIN_ORDERED_STEPS = 2000, 10
_MAX_DURATION_SECONDS = 6 * 3600


def infer_timestamp_columns(
    table: Columns, cases: pd.Series | None, options: ReadOptions, notes: list[str]
) -> list[str]:
    """Return the best-named timestamp column, or date and time columns, unless the values favor another candidate."""
    standard_groups = rank_candidates(table, ROLE_NAMES["timestamp"])
    if not (groups := standard_groups + rank_candidates(table, TICKET_NAMES["timestamp"])):
        return []
    names, reason = _select_date_and_time(table, groups[0], groups, cases), ""
    if cases is not None and len(groups) > 1:
        if not any(is_varying(table[name], cases) for name in names):
            varying = ([name for name in group if is_varying(table[name], cases)] for group in groups[1:])
            if group := next(filter(None, varying), None):
                reason = f"{format_values(names)} never changes within a case"
                names = _select_date_and_time(table, group, groups, cases)
        elif event_names := _find_better_than_end(table, names, standard_groups, cases, options):
            names, reason = event_names, f"{format_values(names)} does not hold the end of each event"
    if reason or len(names) > 1:
        source = " and ".join(map(repr, names)) + (f", since {reason}" if reason else "")
        notes.append(f"Read the timestamp from {source}. Set `data.timestamp_column` to override that.")
    return names


def add_time_parts(
    table: Columns, names: list[str], options: ReadOptions, conventions: Conventions, notes: list[str]
) -> list[str]:
    """Return the timestamp's columns `names` plus their meridiem column, and note an unused time-of-day column."""
    if conventions.columns:
        stored_keys = list(map(get_key, conventions.columns.get("timestamp", [])))
        table = {name: column for name, column in table.items() if name in names or get_key(name) in stored_keys}
    elif options.timestamp_column and len(names) == 1 and (times := _find_time_columns(table, names[0])):
        notes.append(
            f"{names[0]!r} has no time of day. If {times[0]!r} holds it, set {_format_option(*names, times[0])}."
        )
    if "%p" in (options.timestamp_format or "%p") and (meridiem := _find_meridiem_column(table, names)):
        notes.append(f"Read AM and PM from {meridiem!r}. A `data.timestamp_format` without %p ignores that column.")
        return [*names, meridiem]
    return names


def find_start_columns(table: Columns, timestamp_names: list[str]) -> list[str]:
    """Return the columns of each event's start time, if `timestamp_names` are its end."""
    unassigned = [name for name in table if name not in timestamp_names]
    if _START_NAME.search(timestamp_names[0]) or not (groups := rank_candidates(unassigned, [START_NAMES])):
        return []
    times = [name for name in groups[0] if _is_time_of_day(name, table[name])]
    dates = [name for name in groups[0] if name not in times] or timestamp_names[:1]
    if not _has_dates_only(table[dates[0]]):
        names = [] if dates[0] in timestamp_names else dates[:1]
    elif times or (len(timestamp_names) == 1 and _has_dates_only(table[timestamp_names[0]])):
        names = dates[:1] + times[:1]
    else:
        names = []  # A start date cannot order events whose ends have a time of day.
    return names + list(filter(None, [_find_meridiem_column(table, names)])) if names else []


def find_missing_parts(table: Columns, names: list[str], options: ReadOptions) -> dict[str, np.ndarray]:
    """Return, per timestamp column, a mask of the rows that lack a required value.

    A time of day is optional, unless it is an end time: then a blank means that the work is still running.
    """
    masks = {names[0]: _is_missing(table[names[0]]) | is_null_date(table[names[0]], options)}
    for previous, name in pairwise(names):
        if _is_meridiem(table[name]):
            masks[name] = _is_missing(table[name]) & ~_is_missing(table[previous])
        elif _END_NAME.search(name):
            masks[name] = _is_missing(table[name])
    return masks


def join_time_parts(columns: list[pd.Series], options: ReadOptions, conventions: Conventions) -> pd.Series:
    """Join a date, a time of day and a meridiem to one text column. Updates `conventions.clock_digits`."""
    if len(columns) == 1:
        return columns[0] if columns[0].dtype.kind == "M" or columns[0].dtype == TEXT else as_text(columns[0])
    text, *parts = map(as_text, columns)
    text = text.str.replace(_MIDNIGHT + r"(?:\+00:00)?$", "", regex=True)
    is_present = np.ones(len(text), bool)
    for part in parts:
        is_present &= ~_is_missing(part)
        if is_present.any() and part is parts[0] and part[is_present].str.isdigit().all():
            part = _pad_numeric_times(part.where(is_present, ""), bool(options.timestamp_format), conventions)
        text = text.mask(is_present, text + " " + part)
    return text


def parse_present_timestamps(
    table: Columns, names: list[str], rows: np.ndarray, options: ReadOptions, conventions: Conventions
) -> np.ndarray:
    """Return microseconds since the epoch for `rows` of a secondary timestamp; NaN where it is missing."""
    table, conventions = {name: table[name].iloc[rows] for name in names}, conventions.copy()
    is_present = ~np.any(
        [_is_missing(column) | match_words(column, [name.lower()]) for name, column in table.items()], 0
    )
    is_present &= ~is_null_date(table[names[0]], ReadOptions(skip_incomplete=True))
    instants = np.full(len(rows), np.nan)
    if is_present.any():
        cells = join_time_parts([column[is_present] for column in table.values()], options, conventions)
        instants[is_present] = read_timestamps(cells, options, conventions).asi8
    return instants


def has_dates(column: pd.Series) -> bool:
    return column.dtype.kind == "M" or any(map(DATE.match, sample_values(column)))


def _is_missing(column: pd.Series) -> np.ndarray:
    return match_words(column, MISSING_WORDS) if column.dtype == TEXT else is_blank(column)


def _sample_text(column: pd.Series) -> list[str]:
    sample = sample_values(column if column.dtype == TEXT else as_text(column.head(SAMPLE_SIZE)))
    return [value for value in sample if value.lower() not in MISSING_WORDS]


def _has_dates_only(column: pd.Series) -> bool:
    if column.dtype.kind == "M":
        local_times = column.array[:SAMPLE_SIZE].tz_localize(None).dropna()
        return bool((local_times == local_times.normalize()).all())
    sample = _sample_text(column)
    dates = (re.sub(_MIDNIGHT + "$", "", value) for value in sample if value[0].isdigit() or DATE.match(value))
    return any(map(DATE.match, sample)) and all(map(DATE.fullmatch, dates))


def _is_time_of_day(name: str, column: pd.Series) -> bool:
    """Return True if at least half of the sampled cells are times of day. The rest may be headers or footers."""
    if column.dtype.kind == "M":
        return False
    patterns = [_TIME]
    if _TIME_WORD.search(key := get_key(name)):
        sample = _sample_text(column)
        decimals = [value for value in sample if re.fullmatch(r"\d+\.\d+", value)]
        if all(map(_DOTTED_TIME.fullmatch, decimals)) and not (
            decimals and all(map(_DECIMAL_HOURS.fullmatch, decimals))
        ):
            patterns += [_DOTTED_TIME, _NUMERIC_TIME] if _NUMERIC_TIME_NAME.fullmatch(key) else [_DOTTED_TIME]
    else:
        sample = sample_values(column)
    count = sum(any(pattern.fullmatch(value) for pattern in patterns) for value in sample)
    return count >= max(len(sample) / 2, 1)


def _is_meridiem(column: pd.Series) -> bool:
    sample = sample_values(column)
    return (
        any(map(_MERIDIEM.fullmatch, sample[:2])) and sum(map(bool, map(_MERIDIEM.fullmatch, sample))) > len(sample) / 2
    )


def _get_qualifier(name: str) -> str:
    """Return the name without its word for date or time: "event" for both Event Date and Event Time."""
    return _DATE_WORD.sub("", _TIME_WORD.sub("", get_key(name)))


def _format_option(*names: str) -> str:
    return f"`data.timestamp_column='{names[0] if len(names) == 1 else '[' + ','.join(names) + ']'}'`"


def _find_time_columns(table: Columns, date: str) -> list[str]:
    """Return the columns that could hold the time of day for `date`. One that pairs with another date cannot."""
    if not _has_dates_only(table[date]):
        return []
    names = [name for name in table if name != date and not _DURATION_NAME.search(get_key(name))]
    times = [name for name in names if _is_time_of_day(name, table[name])]
    if paired := [name for name in times if _get_qualifier(name) == _get_qualifier(date)]:
        return paired
    other_dates = {_get_qualifier(name) for name in names if name not in times and _has_dates_only(table[name])}
    return [name for name in times if _get_qualifier(name) not in other_dates]


def _select_date_and_time(
    table: Columns, matches: list[str], groups: list[list[str]], cases: pd.Series | None
) -> list[str]:
    """Return the timestamp column among `matches`, and the column of its time of day if that is separate."""
    dates = [name for name in matches if not _is_time_of_day(name, table[name])]
    if not dates:
        dates = [name for group in groups for name in group if not _is_time_of_day(name, table[name])]
        dates = [name for name in dates if _get_qualifier(name) == _get_qualifier(matches[0])] or dates
    if not dates and ":" not in "".join(sample_values(table[matches[0]])):
        return [require_unique_match(table, "timestamp", matches)]  # 45365 may be a serial date, and 14.03.24 a date.
    if not dates:
        raise UserError(f"{matches[0]!r} holds a time of day without a date. Set {_format_option('DATE', matches[0])}.")
    full_dates = [name for name in dates if has_dates(table[name])]
    if len(dates) == 2 and len(full_dates) == 1 and _has_dates_only(table[date := full_dates[0]]):
        raise _build_time_error(date, [name for name in dates if name != date])
    date = require_unique_match(table, "timestamp", dates)
    times = _find_time_columns(table, date)
    starts = [name for name in times if _START_NAME.search(name)]
    ends = [name for name in times if name not in starts]
    if not (times := (starts or ends) if _START_NAME.search(date) else (ends or starts)):
        return [date]
    named = [name for name in times if _TIME_WORD.search(get_key(name)) and _get_qualifier(name) in _EVENT_QUALIFIERS]
    time, *alternatives = named or times
    if alternatives or not _is_confirmed_time(table, date, time, bool(named), cases):
        raise _build_time_error(date, [time, *alternatives])
    if starts and time not in starts and not _END_NAME.search(date):
        is_overnight = _parse_seconds(table[time]) < _parse_seconds(table[starts[0]])
        if is_overnight.any() and not _find_meridiem_column(table, [date, time]):
            index = table[time].index
            raise UserError(
                f"{str(index.name).capitalize()} {index[is_overnight.argmax()]} ends after midnight, and {date!r} may "
                f"be its start date.\nAdd the end date, or set {_format_option(date, time)} or "
                f"{_format_option(date, starts[0])}."
            )
    return [date, time]


def _build_time_error(date: str, times: list[str]) -> UserError:
    return UserError(
        f"{date!r} has no time of day, and {format_values(times)} could hold it, or else a duration or a 12-hour time "
        f"without AM and PM.\nSet {_format_option(date, times[0])} to join them, or {_format_option(date)} not to."
    )


def _is_confirmed_time(table: Columns, date: str, time: str, is_named: bool, cases: pd.Series | None) -> bool:
    """Tell a time of day from a duration by the row order: between a case's rows of one date, it runs one way.

    A column that `is_named` like a time of day passes unless it is out of order and mostly short, like a duration.
    """
    if cases is None or _find_meridiem_column(table, [date, time]):
        return True
    seconds = pd.Series(_parse_seconds(table[time].head(_EVIDENCE_ROWS)))
    keys = [column.head(_EVIDENCE_ROWS).reset_index(drop=True) for column in (cases, table[date])]
    steps = seconds.groupby(keys, sort=False).diff()
    forward, backward = (steps > 0).sum(), (steps < 0).sum()
    if not is_named:
        return bool(max(forward, backward) >= max(_MIN_ORDERED_STEPS, 0.9 * (forward + backward)))
    if seconds.median() >= _MAX_DURATION_SECONDS or not forward + backward:
        return True
    with suppress(UserError):  # The dates give the direction. If they are invalid, the parser reports that later.
        days = parse_present_timestamps(table, [date], np.arange(len(seconds)), ReadOptions(), Conventions())
        day_steps = np.sign(pd.Series(days).groupby(keys[0], sort=False).diff())
        if abs(direction := day_steps.sum()) == day_steps.abs().sum() > 0:
            return bool((forward if direction > 0 else backward) > 2 / 3 * (forward + backward))
    return True


def _find_better_than_end(
    table: Columns, names: list[str], groups: list[list[str]], cases: pd.Series, options: ReadOptions
) -> list[str]:
    """Return the event time's columns if `names`, such as End Date, do not hold the events' completions; else [].

    A completion lies between the row's own event time and the next one of its case, in at least half of the steps.
    """
    if get_key(names[0]) not in END_NAMES.split():
        return []
    is_date = len(names) == 1 and _has_dates_only(table[names[0]])
    # Parallel work also ends after the next start, so a start column competes only with an end that is a bare date.
    candidates = [name for group in groups[1:] for name in group if is_date or not _START_NAME.search(name)]
    candidates = [name for name in candidates if name not in names and has_dates(table[name])]
    pairs = ([name, *_find_time_columns(table, name)[:1]] for name in candidates)
    if not (event_names := next((pair for pair in pairs if any(is_varying(table[name], cases) for name in pair)), [])):
        return []
    has_time = len(event_names) > 1 or not _has_dates_only(table[event_names[0]])
    if not has_time and (not is_date or _START_NAME.search(event_names[0])):
        return []
    rows = np.arange(min(len(cases), _EVIDENCE_ROWS))
    sample = pd.DataFrame({"case": cases.array[rows]})
    with suppress(UserError):
        for key, columns in {"event": event_names, "end": names}.items():
            sample[key] = parse_present_timestamps(table, columns, rows, options, Conventions())
        steps = sample.sort_values("event").assign(next=lambda rows: rows.groupby("case")["event"].shift(-1)).dropna()
        steps = steps[steps["next"] > steps["event"]]
        if len(steps) and steps["end"].between(steps["event"], steps["next"]).mean() >= 0.5:
            return []
    end_count, event_count = (
        len(pd.DataFrame([cases.array[rows], *(table[name].array[rows] for name in columns)]).T.drop_duplicates())
        for columns in (names, event_names)
    )
    if (is_date and has_time) or end_count < 0.9 * event_count:
        return _select_date_and_time(table, event_names[:1], groups, cases)
    raise UserError(
        f"Either {names[0]!r} or {event_names[0]!r} could be the timestamp column. "
        f"Set {_format_option(*names)} or {_format_option(*event_names)}."
    )


def _find_meridiem_column(table: Columns, names: list[str]) -> str | None:
    """Return the column of AM and PM for the timestamp in `names`, provided that no hour of it exceeds 12."""
    matches = [name for name, column in table.items() if _is_meridiem(column)]
    if not matches or set(matches) & set(names) or _has_dates_only(table[names[-1]]):
        return None
    if not pd.to_numeric(as_text(table[names[-1]]).str.extract(_HOUR)[0]).max() <= 12:
        return None
    next_names = list(table)[list(table).index(names[-1]) + 1 :]
    if next_names and next_names[0] in matches:
        return next_names[0]
    if len(matches) > 1:
        raise UserError(
            f"Any of {format_values(matches)} could hold AM and PM for {names[-1]!r}. "
            f"Name it last, as in {_format_option(*names, matches[0])}."
        )
    return matches[0]


def _pad_numeric_times(times: pd.Series, has_format: bool, conventions: Conventions) -> pd.Series:
    """Restore the leading zeros of times that were stored as numbers: 500 in HHMMSS is 00:05:00."""
    width = times.str.len().max()
    if width > 4:
        conventions.clock_digits = 6
    elif width == 4 and conventions.clock_digits is None:
        conventions.clock_digits = 4
    if conventions.clock_digits is None:
        if has_format:
            return times
        raise UserError(
            f"The time of day {times.max()!r} could be hours, HHMM or HHMMSS. Set `data.timestamp_format` for the date "
            "and time together, such as '%Y%m%d %H', or name only the date with `data.timestamp_column`."
        )
    padded = times.str.zfill(conventions.clock_digits)
    return padded + "00" if conventions.clock_digits == 4 and not has_format else padded


def _parse_seconds(column: pd.Series) -> np.ndarray:
    """Return the seconds since midnight of each time of day; NaN for other cells."""
    codes, texts = factorize_text(column)
    width = 6 if any(text.isdigit() and len(text) > 4 for text in texts) else 4
    parts = pd.Series([text.zfill(width) if text.isdigit() else text for text in texts]).str.extract(
        r"(?i)^(\d\d?)[:.]?(\d\d)(?:[:.]?(\d\d))?[\d.,]*\s*([ap])?"
    )
    hours, minutes, seconds = (pd.to_numeric(parts[index]) for index in range(3))
    hours = hours.mask(parts[3].notna(), hours % 12 + 12 * parts[3].isin(["p", "P"]))
    return (hours * 3600 + minutes * 60 + seconds.fillna(0)).to_numpy()[codes]
