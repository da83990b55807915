"""Timestamps: finding their columns, parsing them, and detecting outliers."""

from ppm_lightning.logs.timestamps.parse import is_date_only, parse_time_option, parse_timestamps, read_timestamps

__all__ = ["is_date_only", "parse_time_option", "parse_timestamps", "read_timestamps"]
