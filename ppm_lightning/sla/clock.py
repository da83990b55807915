"""`Clock`: the time that counts towards an SLA's limit."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ppm_lightning.logs.matching import match_values
from ppm_lightning.logs.text import factorize_text
from ppm_lightning.sla.working_time import DAY, WorkingTime


@dataclass(frozen=True)
class ClockReadings:
    """The clock at each event of a timeline. Times and durations are in microseconds.

    Attributes:
        times: The event's timestamp.
        wait_ends: The time of the case's next event, or now after its last event.
        last_rows: The row of the case's last event.
        is_pending: Whether the milestone is neither this event nor an earlier one.
        is_running: Whether the clock runs, in working time, from this event to the next.
        used: The clock time from the case's first event to this one.
        waits: The clock time from this event to `wait_ends`.
    """

    times: np.ndarray
    wait_ends: np.ndarray
    last_rows: np.ndarray
    is_pending: np.ndarray
    is_running: np.ndarray
    used: np.ndarray
    waits: np.ndarray


@dataclass(frozen=True)
class Clock:
    """Starts at a case's first event, runs in `working_time`, and stops at the milestone or at the end of the case.

    Attributes:
        until: The activities of which the first occurrence is the milestone.
        pause_after: The activities after which the clock pauses until the case's next event.
    """

    until: tuple[str, ...] = ()
    pause_after: tuple[str, ...] = ()
    working_time: WorkingTime = WorkingTime()  # noqa: RUF009 (It is immutable.)

    @property
    def runs_to_case_end(self) -> bool:
        """Whether the deadline depends only on the start, and is missed exactly if the case ends after it."""
        return not (self.until or self.pause_after)

    def list_differences(self, other: "Clock") -> list[str]:
        """Return the keys of the SLA file in which the clocks differ."""
        differences = {
            name: set(match_values(getattr(self, name), getattr(other, name))) != set(getattr(other, name))
            for name in ("until", "pause_after")
        }
        differences["working_hours"] = self.working_time.hours != other.working_time.hours
        differences["calendar"] = self.working_time.calendar != other.working_time.calendar
        return [name for name, is_different in differences.items() if is_different]

    def find_pending(self, events: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return for each event whether the milestone is still to come after it, and after its case's last event.

        `events` is a `Timeline`, or its DataFrame.
        """
        first_rows, last_rows = _find_case_rows(events)
        milestone_rows = np.where(find_activities(events.activity, self.until), np.arange(len(first_rows)), -1)
        is_pending = np.maximum.accumulate(milestone_rows) < first_rows
        return is_pending, is_pending[last_rows]

    def compute_readings(self, events: Any, timezone: str) -> ClockReadings:
        times = events.timestamp.to_numpy("datetime64[us]").view(np.int64)
        nows = times + (np.asarray(events.until_now) * DAY).round().astype(np.int64)
        wait_ends = np.where(events.is_last, nows, np.roll(times, -1))
        (first_rows, last_rows), (is_pending, _) = _find_case_rows(events), self.find_pending(events)
        is_running = is_pending & ~find_activities(events.activity, self.pause_after)
        waits = self.working_time.measure_durations(times, wait_ends, timezone) * is_running
        totals = waits.cumsum() - waits  # An overflow wraps around, and cancels in the difference.
        return ClockReadings(times, wait_ends, last_rows, is_pending, is_running, totals - totals[first_rows], waits)


def find_activities(activities: Any, names: Sequence[str]) -> np.ndarray:
    """Return a mask of the `activities` that are among `names`, ignoring letter case."""
    codes, texts = factorize_text(activities)
    return np.array([text in names for text in match_values(texts, names)])[codes]


def _find_case_rows(events: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return for each event the rows of its case's first and last events."""
    is_last = np.asarray(events.is_last)
    first_rows = np.arange(1, len(is_last) + 1) - np.asarray(events.position)
    return first_rows, np.flatnonzero(is_last)[is_last.cumsum() - is_last]
