"""The limits of Optuna's queue that make studies use locks. A failure here may mean the locks are obsolete."""

import optuna
import pytest
import sqlalchemy
from optuna.storages import RDBStorage

pytestmark = pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning", "ignore:Heartbeat of storage")


def open_study(**options):
    return optuna.create_study(storage=RDBStorage("sqlite:///a.db", **options), study_name="a", load_if_exists=True)


def test_two_commands_can_both_enqueue_a_point(monkeypatch):
    first, second = open_study(), open_study()
    add_trial = first.add_trial

    def add_after_concurrent_enqueue(trial):
        second.enqueue_trial({"x": 1}, skip_if_exists=True)
        add_trial(trial)

    monkeypatch.setattr(first, "add_trial", add_after_concurrent_enqueue)
    first.enqueue_trial({"x": 1}, skip_if_exists=True)
    assert [study.ask().suggest_int("x", 0, 10**6) for study in (first, second)] == [1, 1]


def test_a_trial_that_is_killed_before_its_first_heartbeat_stays_running():
    study = open_study(heartbeat_interval=1)
    study.ask()
    study.ask()
    engine = sqlalchemy.create_engine("sqlite:///a.db")
    with engine.begin() as connection:
        connection.exec_driver_sql("UPDATE trials SET datetime_start = '2000-01-01 00:00:00'")
        connection.exec_driver_sql("INSERT INTO trial_heartbeats VALUES (1, 1, '2000-01-01 00:00:00')")
    engine.dispose()
    optuna.storages.fail_stale_trials(study)
    assert [trial.state.name for trial in study.trials] == ["FAIL", "RUNNING"]
