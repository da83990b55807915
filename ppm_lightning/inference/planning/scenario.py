"""`Scenario`: changes to the process that apply from now on, and their file format."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

from ppm_lightning.errors import UserError
from ppm_lightning.formatting import format_values
from ppm_lightning.logs.matching import match_values
from ppm_lightning.logs.settings_file import SettingsSource, load_settings, normalize_keys

_MAX_FACTOR, _MAX_CAPACITY = 100, 10**9


@dataclass(frozen=True)
class Scenario:
    """The default is the unchanged process.

    Attributes:
        arrival_factor: Multiplies the rate of new cases.
        wait_factor: By activity, multiplies the wait before it, except for the time spent in a queue.
        capacity_factor: By resource, multiplies its capacity.
        capacity: By resource, a capacity in events per week that replaces the estimate.
    """

    arrival_factor: float = 1
    wait_factor: dict[str, float] = field(default_factory=dict)
    capacity_factor: dict[str, float] = field(default_factory=dict)
    capacity: dict[str, float] = field(default_factory=dict)

    @classmethod
    def load(cls, source: SettingsSource | None) -> Self:
        return cls() if source is None else load_settings(source, "scenario", cls._parse)

    def match_names(self, activities: Iterable[str], resources: Iterable[str]) -> Self:
        """Return a copy with the names spelt as in the log. Raise `UserError` for a name that the log lacks."""
        activities, resources = list(activities), list(resources)
        return replace(
            self,
            wait_factor=_match_keys("wait_factor", self.wait_factor, activities, "activities"),
            capacity_factor=_match_keys("capacity_factor", self.capacity_factor, resources, "recent resources"),
            capacity=_match_keys("capacity", self.capacity, resources, "recent resources"),
        )

    @classmethod
    def _parse(cls, contents: dict[str, Any]) -> Self:
        keys = tuple(each.name for each in fields(cls))
        if not (values := normalize_keys(contents, keys)):
            raise UserError(f"there is no change. A scenario takes the keys {format_values(keys)}.")
        arrival_factor = _parse_number("arrival_factor", values.pop("arrival_factor", "1"))
        for key, numbers in values.items():
            if not isinstance(numbers, dict):
                example = "{Receive info: 0.5}" if key == "wait_factor" else "{network: 2}"
                raise UserError(f"`{key}` takes a number by name, such as {example}; got {numbers!r}.")
            values[key] = {name: _parse_number(key, number) for name, number in numbers.items()}
        return cls(arrival_factor, **values)


def _parse_number(key: str, text: Any) -> float:
    try:
        number = float(text)
    except (TypeError, ValueError):
        number = math.nan
    is_capacity, maximum = key.startswith("capacity"), _MAX_CAPACITY if key == "capacity" else _MAX_FACTOR
    if not 0 <= number <= maximum or (is_capacity and number == 0):
        bounds = f"{'above' if is_capacity else 'from'} 0 up to {maximum:,}"
        hint = " For 30% more, write 1.3." if key != "capacity" else ""
        raise UserError(f"`{key}` takes a number {bounds}; got {text!r}.{hint}")
    return number


def _match_keys(key: str, numbers: dict[str, float], names: list[str], noun: str) -> dict[str, float]:
    matched = dict(zip(match_values(list(numbers), names), numbers.values(), strict=True))
    if unknown := sorted(set(matched).difference(names)):
        raise UserError(
            f"The scenario's {key} names {format_values(unknown)}, which the log does not have. "
            f"Its {noun} are {format_values(names)}."
        )
    if len(matched) < len(numbers):
        raise UserError(f"The scenario's {key} has one name twice: {format_values(numbers)}.")
    return matched
