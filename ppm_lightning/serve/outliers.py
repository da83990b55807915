"""Keeping one case's misdated events from moving the service's "now"."""

import numpy as np

from ppm_lightning.data.history import MICROSECONDS_PER_DAY
from ppm_lightning.logs.options import MAX_CASE_LENGTH

MIN_ALLOWED_GAP = int(4 * MICROSECONDS_PER_DAY)
"""A long weekend, in microseconds."""
_GAP_SAMPLE_SIZE, _MIN_EVENT_COUNT = 1000, 20
_GAP_RANK, _GAP_FACTOR = 3, 2
TAIL_LENGTH = MAX_CASE_LENGTH + _GAP_SAMPLE_SIZE
"""The number of latest events that `find_now` needs."""


def find_now(times: np.ndarray, case_numbers: np.ndarray) -> int:
    """Return the latest of the ascending `times` that is at most the allowed gap after another case's event.

    The allowed gap is twice the third-largest of the previous 1,000 gaps between events, and at least four days. The
    two largest gaps are ignored because other misdated events can cause them. Fewer than 20 events allow any gap.
    """
    stop = len(times)
    while len(others := np.flatnonzero(case_numbers[:stop] != case_numbers[stop - 1])):
        if (previous := others[-1]) + 1 < _MIN_EVENT_COUNT:
            break
        gaps = np.sort(np.diff(times[max(0, previous - _GAP_SAMPLE_SIZE) : previous + 1]))
        limit = times[previous] + max(MIN_ALLOWED_GAP, _GAP_FACTOR * gaps[-_GAP_RANK])
        stop = int(np.searchsorted(times[:stop], limit, "right"))
        if stop > previous + 1:
            break
    return int(times[stop - 1])
