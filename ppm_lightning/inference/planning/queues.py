"""A discrete-event simulation that delays events until their resource has capacity."""

import heapq

import numpy as np


def run_queues(
    waits: np.ndarray, is_first: np.ndarray, servers: np.ndarray, intervals: np.ndarray, bursts: np.ndarray
) -> np.ndarray:
    """Return the time of each event. A server completes events in the order in which they become ready.

    Each server is a token bucket, by the generic cell rate algorithm.

    Args:
        waits: The time from the case's previous event, or from 0, until each event is ready.
        is_first: Whether the event is the first row of its case. A case's rows are adjacent.
        servers: Each event's server, as an index into `intervals` and `bursts`.
        intervals: The time that one event uses of each server. 0 is an unlimited server.
        bursts: The time by which each server can work ahead of that rate.
    """
    # Lists are several times as fast as arrays for access by element.
    wait_list, server_list, interval_list, burst_list = (x.tolist() for x in (waits, servers, intervals, bursts))
    has_next, times, free_times = np.append(~is_first[1:], False).tolist(), [0.0] * len(waits), [0.0] * len(intervals)
    ready = sorted((wait_list[row], row) for row in np.flatnonzero(is_first).tolist())
    while ready:
        time, row = heapq.heappop(ready)
        server = server_list[row]
        times[row] = time = max(time, free_times[server] - burst_list[server])
        free_times[server] = max(time, free_times[server]) + interval_list[server]
        if has_next[row]:
            heapq.heappush(ready, (time + wait_list[row + 1], row + 1))
    return np.array(times)
