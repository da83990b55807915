"""A chunked history, and its subsets, give the inter-case features of a history that is built from scratch."""

import numpy as np
import pandas as pd
import pytest
import torch

from ppm_lightning.data.context import ContextSource
from ppm_lightning.data.timeline import Timeline
from ppm_lightning.serve import history
from ppm_lightning.serve.history import Chunk, ChunkedHistory

CASE_COUNT, ACTIVITIES = 400, list("ABCDEF")


def generate_events(random, case_numbers):
    """Some activities and resources are rare, and many times are equal."""
    cases = np.repeat(case_numbers, random.integers(1, 9, len(case_numbers)))
    hours = cases + pd.Series(random.integers(0, 20, len(cases))).groupby(cases).cumsum().to_numpy()
    columns = {
        "case_id": cases.astype(str),
        "activity": random.choice(ACTIVITIES, len(cases), p=[0.5, 0.3, 0.15, 0.03, 0.015, 0.005]),
        "timestamp": pd.to_datetime(hours, unit="h", utc=True).as_unit("us"),
        "resource": random.geometric(0.5, len(cases)).astype(str),
    }
    return pd.DataFrame(columns, cases)


@pytest.mark.parametrize("seed", range(4))
def test_a_subset_gives_the_features_of_the_full_history(seed, monkeypatch):
    monkeypatch.setattr(history, "CHUNK_SIZE", 16)
    random, now = np.random.default_rng(seed), pd.Timestamp(0, tz="UTC") + pd.Timedelta(hours=380)
    previous = Timeline.from_events(generate_events(random, np.arange(30)), now).build_history().anonymize_latest()
    chunked, events = ChunkedHistory(), generate_events(random, np.arange(0))
    for changed in (np.arange(CASE_COUNT), *(np.unique(random.integers(CASE_COUNT, size=n)) for n in (1, 5, 100))):
        added = generate_events(random, changed[: 1 + len(changed) * 9 // 10])  # The other cases are deleted.
        times = pd.concat([events[events.index.isin(changed)], added])["timestamp"].array.asi8
        chunk = Chunk.from_timeline(Timeline.from_events(added, now), added.index.to_numpy())
        chunked = chunked.replace_cases(np.isin(np.arange(CASE_COUNT), changed), (times.min(), times.max()), chunk)
        events = pd.concat([events[~events.index.isin(changed)], added]).sort_index(kind="stable")

    excluded = events.index.unique()[200:203].to_numpy()
    timeline = Timeline.from_events(events, now, outlier_cases=excluded.astype(str).tolist())
    full_history, sizes = timeline.build_history().merge(previous), []
    for case_count in (1,) * 15 + (3, 30):
        rows = random.choice(timeline.last_rows, case_count)
        keys = timeline.keys[rows]
        subset = chunked.build_history(previous, full_history.end, excluded, events.index.isin(excluded).sum(), keys)
        sizes.append(len(subset.time))
        for wait_days in (0, timeline.wait[rows], timeline.wait[rows] + 3):
            actual, expected = (
                ContextSource(each, ACTIVITIES).look_up(keys, wait_days) for each in (subset, full_history)
            )
            torch.testing.assert_close(vars(actual), vars(expected), rtol=0, atol=0, equal_nan=True)
    assert np.median(sizes) < len(full_history.time) / 2
