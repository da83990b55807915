"""`Sla`: a validated SLA file."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date
from typing import Any

import numpy as np
import pandas as pd

from ppm_lightning.calendars import parse_country
from ppm_lightning.errors import UserError
from ppm_lightning.formatting import format_values
from ppm_lightning.logs import EventLog
from ppm_lightning.logs.attributes import find_attribute
from ppm_lightning.logs.matching import match_values
from ppm_lightning.logs.settings_file import SettingsSource, check_distinct_keys, load_settings, normalize_keys
from ppm_lightning.logs.text import factorize_text, normalize_name
from ppm_lightning.sla.clock import Clock
from ppm_lightning.sla.parsing import parse_duration, parse_working_hours
from ppm_lightning.sla.working_time import WorkingTime

type SlaSource = Sla | SettingsSource

_KEYS = ("until", "within", "working_hours", "calendar", "holidays", "pause_after")
_LIMIT_KEYS = ("by", "values", "default")
_LIMIT_EXAMPLE = "one duration, such as 14d, or {by: priority, values: {high: 4h, low: 16h}}"


@dataclass(frozen=True)
class Sla:
    """A service-level agreement: a clock, and each case's limit on it in microseconds.

    Attributes:
        contents: The file's contents, with text as each value. `Sla.load` restores the SLA from them.
        by: The attribute whose value selects one of `limits`.
        default_limit: The limit of a case whose value is empty or not in `limits`.
    """

    contents: dict[str, Any]
    clock: Clock
    by: str | None
    limits: dict[str, int]
    default_limit: int | None

    @classmethod
    def load(cls, source: SlaSource) -> "Sla":
        return source if isinstance(source, Sla) else load_settings(source, "sla", cls._parse)

    def validate_log(self, log: EventLog) -> None:
        """Raise `UserError` if a training log lacks one of the SLA's activities, or has a value without a limit."""
        activities = log.events["activity"].value_counts().index.tolist()
        for key, names in {"until": self.clock.until, "pause_after": self.clock.pause_after}.items():
            if missing := sorted(set(names).difference(match_values(activities, names))):
                raise UserError(
                    f"The SLA's '{key}' names {format_values(missing)}, which the log does not have. "
                    f"Its activities are {format_values(activities)}."
                )
        self.get_limits(factorize_text(self.get_limit_column(log))[1])

    def get_limit_column(self, log: EventLog) -> pd.Series:
        """Return each event's value of `by`. It is empty if the SLA has one limit."""
        if self.by and (column := find_attribute(log.attributes, self.by)):
            return log.events[column]
        if self.by and log.lists_all_columns:
            raise UserError(
                f"The SLA's limits are by {self.by!r}, which is not an attribute of the log. Its attributes are "
                f"{format_values(log.attributes) or 'none'}; `data.case_table` adds more."
            )
        return pd.Series("", log.events.index, "str")

    def get_limits(self, values: Iterable[str]) -> np.ndarray:
        """Return the limit for each value of `by`. Without a default, it is 0 for an empty value, and others raise."""
        keys = match_values(list(values), self.limits)
        if self.default_limit is None and (unknown := sorted(set(keys).difference(self.limits, [""]))):
            raise UserError(
                f"The SLA has no limit for {self.by} {format_values(unknown, 10)}, only for "
                f"{format_values(self.limits)}. Add each to its 'values', or add a 'default' beside them."
            )
        return np.array([self.limits.get(key, self.default_limit or 0) for key in keys], np.int64)

    @classmethod
    def _parse(cls, contents: dict[str, Any]) -> "Sla":
        if "timezone" in map(normalize_name, contents):
            raise UserError("`timezone` is not a key. The working hours are in the time zone `data.timezone`.")
        contents = normalize_keys(contents, _KEYS)
        hours = calendar = None
        if "working_hours" in contents:
            hours = parse_working_hours(_join_texts(contents["working_hours"]))
        if country := contents.get("calendar"):  # Outside this file, YAML reads Norway's code NO as false.
            calendar = "-".join(filter(None, parse_country("NO" if country == "false" else str(country))))
        holidays = tuple(map(_parse_date, _get_names(contents, "holidays")))
        working_time = WorkingTime(hours.intervals if hours else None, calendar, holidays)
        clock = Clock(_get_names(contents, "until"), _get_names(contents, "pause_after"), working_time)
        if both := set(match_values(clock.until, clock.pause_after)).intersection(clock.pause_after):
            raise UserError(f"{format_values(sorted(both))} cannot be in both `until` and `pause_after`.")

        def parse_limit(text: Any) -> int:
            return parse_duration(_join_texts(text), hours, calendar)

        if (within := contents.get("within")) is None:
            raise UserError(f"`within` is required. It takes {_LIMIT_EXAMPLE}.")
        if isinstance(within, str):
            return cls(contents, clock, None, {}, parse_limit(within))
        if isinstance(within, dict) and not {"by", "values"}.isdisjoint(map(normalize_name, within)):
            within = normalize_keys(within, _LIMIT_KEYS)
            if isinstance(by := within.get("by"), str) and isinstance(values := within.get("values"), dict) and values:
                check_distinct_keys(list(values))
                if empty := [value for value, text in values.items() if not text]:
                    raise UserError(f"{format_values(empty)} needs a colon, a space and a limit, as in high: 4h.")
                limits = {value: parse_limit(text) for value, text in values.items()}
                return cls(contents, clock, by, limits, parse_limit(within["default"]) if "default" in within else None)
        raise UserError(f"`within` takes {_LIMIT_EXAMPLE}; got {within}.")


def _get_names(contents: dict[str, Any], key: str) -> tuple[str, ...]:
    value = contents.get(key, [])
    names = value if isinstance(value, list) else [value]
    if not all(name and isinstance(name, str) for name in names):
        raise UserError(f"`{key}` takes a list of texts; got {value}. Put a text with a colon in quotes.")
    return tuple({name.casefold(): name for name in names}.values())


def _join_texts(value: Any) -> str:
    """Flatten a list or a mapping, so that {Mon-Fri: 9-17} reads as "Mon-Fri 9-17"."""
    if isinstance(value, dict):
        return "; ".join(f"{key} {_join_texts(item) or '?'}" for key, item in value.items())
    return "; ".join(map(_join_texts, value)) if isinstance(value, list) else value


def _parse_date(text: str) -> date:
    try:
        return date.fromisoformat(text)
    except ValueError:
        raise UserError(
            f"`holidays` takes dates such as 2025-12-24; got {text!r}. `calendar` takes a country."
        ) from None
