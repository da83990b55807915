"""An independent SLA clock, which steps through time with the standard library and shares no code with the package."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

STEP = timedelta(minutes=30)
"""Working hours and time zones change only at multiples of this."""


@dataclass
class Oracle:
    """`is_working` takes a local time."""

    is_working: object
    timezone: str
    until: tuple = ()
    pause_after: tuple = ()

    def advance_clock(self, time, end, left):
        """Run from `time` to `end`, or without one until `left` is used up. Return the rest, and when it reached 0."""
        zone, deadline = ZoneInfo(self.timezone), None
        while time < end if end else not deadline:
            step_end = time + STEP - (time - datetime(2000, 1, 1, tzinfo=UTC)) % STEP
            step_end = min(step_end, end or step_end)
            if self.is_working(time.astimezone(zone)):
                if timedelta() < left <= step_end - time:
                    deadline = time + left
                left -= step_end - time
            time = step_end
        return left, deadline

    def evaluate_case(self, events, limit, now, is_open):
        """Return the deadline, the status, whether the case is overdue and the hours left. An event is (name, time)."""
        names, times = zip(*((name, time.to_pydatetime().astimezone(UTC)) for name, time in events), strict=True)
        milestone = next((index for index, name in enumerate(names) if name in self.until), None)
        is_ticking = is_open and milestone is None
        if is_ticking:
            times = [*times, now.to_pydatetime().astimezone(UTC)]
        elif milestone is not None:
            times = times[: milestone + 1]
        left, deadline = limit, None
        for name, start, end in zip(names, times, times[1:], strict=False):
            if name not in self.pause_after:
                left, reached = self.advance_clock(start, end, left)
                deadline = deadline or reached
        deadline = deadline or self.advance_clock(times[-1], None, left)[1]
        is_overdue = times[-1] > deadline
        if is_ticking:
            status = "paused" if names[-1] in self.pause_after else "running"
        else:
            status = "missed" if is_overdue else "met"
        return deadline, status, is_overdue, left / timedelta(hours=1)
