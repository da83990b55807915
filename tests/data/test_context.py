"""Context: what other cases did strictly before the moment of a prediction."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import load_run_checkpoint, make_log
from hypothesis import given, settings
from hypothesis import strategies as st

import ppm_lightning
from ppm_lightning.data import CaseDataset
from ppm_lightning.data.batching import CaseLoader
from ppm_lightning.data.context import FEATURE_NAMES, Context

REGIME_LENGTH = 25
LATER = "2030-01-01"


def make_regime_log(cases, seed, start="2024-01-01"):
    """A case a day. For 25 cases at a time they all go `left` or all go `right`, which no case shows by itself."""
    branches = np.random.default_rng(seed).choice(["left", "right"], cases // REGIME_LENGTH + 1)
    steps = {f"{seed}-{n}": [("a", n), (branches[n // REGIME_LENGTH], n + 0.25), ("z", n + 0.5)] for n in range(cases)}
    return make_log(steps, start)


def make_random_log(seed):
    """Whole days, so that many events share an instant."""
    rng = np.random.default_rng(seed)
    paths = [
        ["a", *rng.choice(["left", "right", "new"], rng.integers(1, 3), p=[0.5, 0.4, 0.1]), "z"] for _ in range(14)
    ]
    steps = {
        n: zip(path, rng.integers(8) + rng.integers(1, 4, len(path)).cumsum(), strict=True)
        for n, path in enumerate(paths)
    }
    return make_log(steps, LATER)


def fit(**data):
    return ppm_lightning.fit(
        make_regime_log(800, seed=0),
        data={"batch_size": 128, **data},
        trainer={"max_epochs": 6, "enable_checkpointing": False, "logger": False},
        refit=False,
    )


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("spells"))
        return fit()


def compute_outputs(model, log):
    """The network's output at every event, by case and time."""
    dataset, actual = CaseDataset(model.predictor.preprocessor.transform(log), model.predictor.preprocessor), []
    for batch in CaseLoader(dataset, 4096):
        with torch.no_grad():
            values = model.predictor.network(batch.codes, batch.numbers, batch.context).values()
        actual.append(pd.DataFrame(torch.cat(list(values), 1).numpy(), batch.rows.numpy()))
    events = dataset.timeline.to_frame()[["case_id", "timestamp"]].astype({"case_id": str})
    return events.join(pd.concat(actual)).set_index(["case_id", "timestamp"]).sort_index()


@pytest.mark.slow
def test_context_tells_what_no_case_shows_by_itself(model):
    newer = make_regime_log(500, seed=1, start=LATER)
    assert model.test(newer)["test/next_activity/accuracy"] > 0.93
    assert fit(context=False).test(newer)["test/next_activity/accuracy"] < 0.87


@pytest.mark.slow
def test_training_hides_the_numbers_but_never_the_age_of_the_history(model):
    layer = copy.deepcopy(model.predictor.network.context)
    context = Context.make_empty(200)
    context.numbers[:] = 0.1
    shown, trained_on = (layer.train(mode).embed(context, torch.zeros(200)) for mode in (False, True))
    shown, trained_on = (pieces.unflatten(1, (len(FEATURE_NAMES), -1)) for pieces in (shown, trained_on))
    assert FEATURE_NAMES[0] == "age of the history" and torch.equal(trained_on[:, 0], shown[:, 0])
    assert (trained_on[:, 1:] == 0).all(2).float().mean().item() == pytest.approx(0.5, abs=0.05)


@pytest.mark.slow
@settings(max_examples=15)
@given(seed=st.integers(0, 10**6), day=st.integers(4, 12))
def test_nothing_at_or_after_a_moment_changes_an_answer_up_to_it(model, seed, day):
    log, cutoff = make_random_log(seed), pd.Timestamp(LATER, tz="UTC") + pd.Timedelta(days=day)
    is_asked = log["case_id"] % 2 == 0
    changes = (log["timestamp"] > cutoff) | ((log["timestamp"] == cutoff) & ~is_asked)
    changed = log.copy()
    changed.loc[changes, "activity"] = log["activity"].replace({"left": "right", "right": "left"})
    changed.loc[log["timestamp"] > cutoff, "timestamp"] += pd.Timedelta(days=3)
    unchanged = pd.MultiIndex.from_frame(log[~changes][["case_id", "timestamp"]].astype({"case_id": str}))
    pd.testing.assert_frame_equal(*(compute_outputs(model, each).loc[unchanged] for each in (log, changed)), atol=1e-5)


@pytest.mark.slow
@settings(max_examples=10)
@given(seed=st.integers(0, 10**6))
def test_the_order_of_the_rows_changes_no_answer(model, seed):
    log = make_random_log(seed)
    pd.testing.assert_frame_equal(
        compute_outputs(model, log), compute_outputs(model, log.sample(frac=1, random_state=seed)), atol=1e-5
    )


@pytest.mark.slow
@settings(max_examples=10)
@given(seed=st.integers(0, 10**6))
def test_the_waits_and_shares_are_moving_averages_over_other_cases(model, seed):
    log = make_random_log(seed).replace({"left": "b", "right": "left", "new": "right"}).query("activity != 'b'")
    preprocessor = model.predictor.preprocessor
    dataset = CaseDataset(preprocessor.transform(log), preprocessor)
    events = dataset.timeline.to_frame()[["case_id", "activity", "timestamp"]]
    transitions = pd.concat([make_regime_log(800, seed=0)[: 3 * 640], log.astype({"case_id": str})], ignore_index=True)
    transitions = transitions.join(transitions.groupby("case_id").shift(-1).add_prefix("next_")).dropna()
    for row, event in enumerate(events.itertuples()):
        previous = transitions[
            (transitions["activity"] == event.activity) & (transitions["next_timestamp"] < event.timestamp)
        ]
        latest = previous.sort_values("next_timestamp").tail(32)[::-1]
        weights = 0.05 * 0.95 ** np.arange(len(latest)) * (latest["case_id"] != event.case_id)
        if latest.empty:
            assert dataset.context.numbers[row].isnan().all()
            continue
        # Moves at one instant may come in any order, which shifts their weights a little.
        log_waits = np.log((latest["next_timestamp"] - latest["timestamp"]) / pd.Timedelta(days=1))
        actual = dataset.context.numbers[row, FEATURE_NAMES.index("waits after the activity")]
        assert float(actual) == pytest.approx(np.average(log_waits, weights=weights), abs=0.02)
        codes, fractions = dataset.context.successors[row].tolist(), dataset.context.fractions[row, 1].tolist()
        named = {preprocessor.encoder.activities[code - 1]: x for code, x in zip(codes, fractions, strict=True) if code}
        expected = weights.groupby(latest["next_activity"]).sum()
        assert named == pytest.approx(expected[expected > 0].to_dict(), abs=0.015)


@pytest.mark.slow
def test_a_large_log_whose_context_is_not_kept_gives_the_same_model(model, monkeypatch):
    monkeypatch.setattr("ppm_lightning.data.dataset._MAX_CACHED_CONTEXTS", 0)
    monkeypatch.delattr(CaseDataset, "context")
    torch.testing.assert_close(fit().predictor.network.state_dict(), model.predictor.network.state_dict())


@pytest.mark.slow
def test_running_cases_get_the_stored_history_whether_alone_or_together(model):
    running = make_log({n: [("a", 640 + n)] for n in range(20)})
    asked = {"as_of": running["timestamp"].max(), "end_activities": "none"}
    together, alone = (model.predict(log, **asked).set_index("case_id") for log in (running, running[3:4]))
    pd.testing.assert_frame_equal(together.loc[["3"]], alone, atol=1e-5)


def test_a_checkpoint_keeps_the_latest_events_without_their_cases(ppm, claims, trained):
    history = load_run_checkpoint(trained, "refit")["preprocessor"]["history"]
    assert len(history["time"]) == len(pd.read_csv(claims)) and not history["case"].any()
    without = ppm.fit(".", f"--data.path={claims}", "--data.context=false", epochs=1)
    assert load_run_checkpoint(without, "refit")["preprocessor"]["history"] is None
