"""Targets, features and batches."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import make_log
from hypothesis import given
from hypothesis import strategies as st

from ppm_lightning.data import EventLogDataModule
from ppm_lightning.data.batching import CaseLoader
from ppm_lightning.data.targets import Targets
from ppm_lightning.errors import UserError
from ppm_lightning.logs.demo import demo_log
from ppm_lightning.models import MultiTaskModule
from ppm_lightning.models.objective import compute_task_losses

NAN = float("nan")
OLD_CASES = {f"old{n}": [("a", n), ("b", n + 1), ("c", n + 4)] for n in range(8)}
NEWEST = {"done": [("a", 20), ("new", 20.25), ("b", 22), ("c", 23)], "open": [("a", 21), ("b", 22.5)]}
LOG = make_log(OLD_CASES | NEWEST)


def get_labels(data, part="test"):
    cases = data.dataset(part)
    return {task.name: cases.get_labels(task).tolist() for task in build_tasks(data)}


def build_tasks(data):
    model = MultiTaskModule(distributions=False)
    model.prepare(data)
    return model.tasks


def test_targets_match_hand_worked_values():
    # Codes: 0 is the end, a to c are 1 to 3, and the unseen activity is negative.
    np.testing.assert_equal(
        get_labels(EventLogDataModule(LOG)),
        {
            "next_activity": [-1, 2, 3, 0, 2, NAN],
            "next_time": [0.25, 1.75, 1, NAN, 1.5, NAN],
            "remaining_time": [3, 2.75, 1, NAN, NAN, NAN],
        },
    )


@pytest.mark.parametrize(
    ("options", "remaining"),
    [
        ({"end_activities": "all"}, [3, 2.75, 1, NAN, 1.5, NAN]),
        ({"finished": {"longer_than_days": 3.5}}, [NAN, NAN, NAN, NAN, NAN, NAN]),
        ({"end_activities": ["b", "c"]}, [3, 2.75, 1, NAN, 1.5, NAN]),
        ({"score_end": True}, [3, 2.75, 1, 0, NAN, NAN]),
    ],
)
def test_only_finished_cases_have_a_remaining_time(options, remaining):
    np.testing.assert_equal(get_labels(EventLogDataModule(LOG, **options))["remaining_time"], remaining)


def test_the_demos_open_cases_are_recognised():
    full, cut = demo_log(), demo_log().query("timestamp < '2024-06-05'")
    for log in (full, cut):
        timeline = EventLogDataModule(log).dataset("predict").timeline.to_frame().query("is_last")
        assert timeline["is_finished"].tolist() == (timeline["activity"] == "Close claim").tolist()
        assert 10 < (~timeline["is_finished"]).sum() < 60


def test_features_are_scaled_on_training_cases_and_read_in_the_users_zone():
    codes, numbers = (x[:-1] for x in map(vars(EventLogDataModule(LOG).dataset("test")).get, ("codes", "numbers")))
    assert codes[:, 0].tolist() == [1, 0, 2, 3, 1, 2]
    elapsed = np.log1p([0, 1, 4])
    assert numbers[3, 0].item() == pytest.approx((np.log1p(3) - elapsed.mean()) / elapsed.std())
    # The first test event is at midnight UTC on a Sunday.
    assert codes[0, 2] == 7
    assert EventLogDataModule(LOG, timezone="America/Lima").dataset("test").codes[0, 2] == 6


def test_attributes_carry_forward_within_their_case_and_never_backward():
    log = demo_log(100)
    position = log.groupby("case_id").cumcount()
    log["duration"] = (log.index * 1.5).where(position == 1)
    log["Team"] = log["case_id"].str[-1].isin(["1", "2", "3"]).where(position == 0)
    data = EventLogDataModule(log, attributes=["duration", "team"])
    timeline, encoder = data.dataset("predict").timeline.to_frame(), data.preprocessor.encoder
    assert (encoder.numeric, encoder.vocabularies["attribute:team"]) == (["attribute:duration"], ["false", "true"])
    expected = log.groupby("case_id")["duration"].ffill()
    np.testing.assert_equal(pd.to_numeric(timeline["attribute:duration"].astype(str)).to_numpy(), expected.to_numpy())
    with pytest.raises(UserError, match="can name: 'duration', 'Team'"):
        EventLogDataModule(log, attributes=["cost"]).dataset("train")


DEMO = EventLogDataModule(demo_log(200))
CASES, MODEL = DEMO.dataset("train"), MultiTaskModule()
MODEL.prepare(DEMO)
TARGETS = Targets(CASES, MODEL.tasks)


def get_event_rows(*batches):
    rows = torch.cat([batch.rows for batch in batches])
    return sorted(rows[rows < len(CASES.timeline)].tolist())


@pytest.mark.slow
@given(size=st.integers(1, 200), world_size=st.integers(1, 5), epoch=st.integers(0, 9), fixed_shapes=st.booleans())
def test_all_processes_take_the_same_steps_and_see_each_event_once(size, world_size, epoch, fixed_shapes):
    def make_loader(rank, world_size):
        return CaseLoader(CASES, size, TARGETS, 0, rank, world_size, epoch, fixed_shapes=fixed_shapes)

    seen = []
    for batch, *parts in zip(make_loader(0, 1), *(make_loader(n, world_size) for n in range(world_size)), strict=True):
        assert get_event_rows(*parts) == get_event_rows(batch)
        assert len(batch.rows) <= size or len(batch.codes) == 1
        assert parts[-1].target_counts[0] == batch.weights["next_activity"].count_nonzero()
        seen += get_event_rows(batch)
    assert sorted(seen) == list(range(len(CASES.timeline)))


def test_fixed_shapes_are_few_and_padding_changes_no_loss():
    torch.manual_seed(0)
    network, shapes = MODEL.network.eval(), set()
    assert len(set(CASES.lengths)) >= 8
    for batch in CaseLoader(CASES, 64, TARGETS, fixed_shapes=True):
        shapes.add((*batch.codes.shape, len(batch.waits.positions)))
        (unpadded,) = CASES.iterate_batches(CASES.prepare_chunk([batch.case_indexes.numpy()], seed=0))
        expected = compute_task_losses(network, TARGETS.add_to(unpadded))
        torch.testing.assert_close(compute_task_losses(network, batch), expected)
    assert len(shapes) <= 8
