"""The inferences made while reading a log, which are stored so that a later export is read the same way."""

from dataclasses import dataclass, field, replace


@dataclass
class Conventions:
    """Plain values whose field names are keys in checkpoints. None, or an empty dict, means unknown.

    Attributes:
        columns: The source columns of each role.
        date_order: "dmy", "mdy" or "ymd", for dates such as 03.02.2025.
        timestamp_format: The strptime format, or "unix", "unix_ms" or "excel", that the timestamps had.
        clock_digits: The full width of a time of day that is written as a number: 6 for HHMMSS, 4 for HHMM.
        bare_times: Whether the timestamps had no UTC offset.
        lifecycle: What the lifecycle column held: "completions" for standard steps of which the completions are
            the events, "no completions" for standard steps that are all events, or "labels" for other values.
        newest_first: Whether a case's rows ran from its newest event to its oldest.
        rows_in_order: Whether every case's rows ran in that direction.
        midnight_is_date: Whether a time of 00:00 stood for a date without a time of day.
        longest_wait_days: The longest time between two events of a case, excluding outliers.
        decimal_marks: For each column that is read as numbers, ".", "," or "" (integers only).
        missing_words: For each of those columns, the texts that meant a missing number, such as "k.A.".
        ties_by_start: Whether start times order events with equal timestamps. Not true in checkpoints that predate it.
        missing_values: The texts that meant a missing resource or attribute.
        other_steps: Non-standard lifecycle steps that followed a start, such as "cancelled".
    """

    columns: dict[str, list[str]] = field(default_factory=dict)
    date_order: str | None = None
    timestamp_format: str | None = None
    clock_digits: int | None = None
    bare_times: bool | None = None
    lifecycle: str | None = None
    newest_first: bool | None = None
    rows_in_order: bool | None = None
    midnight_is_date: bool | None = None
    longest_wait_days: float | None = None
    decimal_marks: dict[str, str | None] = field(default_factory=dict)
    missing_words: dict[str, list[str]] = field(default_factory=dict)
    ties_by_start: bool | None = None
    missing_values: list[str] = field(default_factory=list)
    other_steps: list[str] = field(default_factory=list)

    def copy(self) -> "Conventions":
        """Return a copy that can be updated without changing this one."""
        return replace(self, decimal_marks=dict(self.decimal_marks), missing_words=dict(self.missing_words))
