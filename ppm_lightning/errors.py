"""Errors and warnings that the `ppm` command shows without a traceback."""


class UserError(ValueError):
    """An error that the user can correct. The message names the cause and the fix.

    A message writes a parameter in backticks, as `data.batch_size`, or with a value as `data.split=temporal`. The
    command line shows those as flags.
    """


class StaleExportWarning(UserWarning):
    """`as_of` is much later than the log's last event."""
