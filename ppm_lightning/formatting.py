"""Formatting of values in messages."""

from collections.abc import Iterable


def format_values(values: Iterable[object], max_count: int = 30) -> str:
    """Quote values, so that extra spaces and control characters are visible."""
    quoted = [repr(str(value)[:60]) for value in values]
    remainder = f" and {len(quoted) - max_count} more" if len(quoted) > max_count else ""
    return ", ".join(quoted[:max_count]) + remainder


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
