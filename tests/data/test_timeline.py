"""After any edit, a timeline's derived columns equal those that pandas computes from its events."""

import numpy as np
import pandas as pd
from hypothesis import given
from hypothesis import strategies as st

from ppm_lightning.data import Preprocessor
from ppm_lightning.logs.demo import demo_log

LOG = demo_log(40).assign(cost=lambda log: log.index % 7)
TIMELINE = Preprocessor(attributes=["cost"]).fit(LOG).transform(LOG)
DAY = pd.Timedelta(days=1)


def assert_derived_columns_are_current(timeline):
    frame = timeline.to_frame()
    times = frame["timestamp"].groupby(np.repeat(np.arange(timeline.case_count), np.diff(timeline.offsets)))
    expected = {
        "position": times.cumcount() + 1,
        "is_last": times.cumcount(ascending=False) == 0,
        "elapsed": (frame["timestamp"] - times.transform("first")) / DAY,
        "gap": (times.diff() / DAY).fillna(0),
        "duration": (times.transform("last") - times.transform("first")) / DAY,
        "until_now": ((timeline.now - frame["timestamp"]) / DAY).clip(0),
        "wait": ((times.shift(-1).fillna(timeline.now) - frame["timestamp"]) / DAY).clip(0),
    }
    pd.testing.assert_frame_equal(frame[list(expected)], pd.DataFrame(expected), check_dtype=False)


@given(seed=st.integers(0, 10**6), edits=st.lists(st.sampled_from(["take", "truncate", "append", "gaps"]), max_size=4))
def test_derived_columns_follow_every_edit(seed, edits):
    rng, timeline = np.random.default_rng(seed), TIMELINE
    for edit in edits:
        timeline.to_frame()  # Fills the caches that the edit must not inherit.
        count = timeline.case_count
        if edit == "take":
            timeline = timeline.take(rng.integers(count, size=5))
        elif edit == "truncate":
            timeline = timeline.truncate(rng.integers(timeline.lengths) + 1)
        elif edit == "append":
            timeline = timeline.append(np.full(count, "new", object), np.ones(count, int), rng.random(count))
        else:
            timeline = timeline.with_gaps(rng.random(len(timeline)))
    assert_derived_columns_are_current(timeline)


def test_a_truncated_case_is_open_and_an_appended_event_keeps_the_attributes():
    first_case = TIMELINE.take(np.array([0]))
    assert first_case.is_finished.all()
    frame = (
        first_case.truncate(np.array([2])).append(np.array(["new"], object), np.array([3]), np.array([1.5])).to_frame()
    )
    assert frame["activity"].tolist() == [*LOG["activity"][:2], "new"]
    assert frame["attribute:cost"].tolist() == ["0", "1", "1"] and frame["gap"][2] == 1.5
    assert not frame["is_finished"].any() and (frame["open_probability"] == 1).all()
    assert first_case.activity.tolist() == LOG["activity"][: len(first_case)].tolist()
