"""The migration of a study or an outcome comparison from format 1 to format 2.

Format 1 stored all trials of a grid in one Optuna study, and each config field as a separate user attribute.
"""

import copy
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState

from ppm_lightning.models.migrations import FORMAT_1_RECIPE
from ppm_lightning.study.trial_config import GridParameters, TrialConfig

_CONFIG_FIELDS = ("log", "backbone", "tasks", "mto", "learning_rate", "seed", "mto_options", "classifier", "points")
_SOURCE_TRIAL = "format 1 trial"


def upgrade_trial(trial: FrozenTrial) -> FrozenTrial:
    """Return `trial` with its config in the user attribute `point`, if it has a config.

    The trials of a search are upgraded on every load, since Optuna cannot modify a finished trial.
    """
    if "point" in trial.user_attrs or not (fields := _get_config_fields(trial)):
        return trial
    upgraded = copy.copy(trial)
    upgraded.user_attrs = trial.user_attrs | {"point": fields}
    return upgraded


def _get_config_fields(trial: FrozenTrial) -> dict[str, Any]:
    return {name: trial.user_attrs[name] for name in _CONFIG_FIELDS if name in trial.user_attrs}


def migrate_study(record: optuna.Study, open_study: Callable[[str], optuna.Study]) -> None:
    """Copy the finished trials of `record` to their own studies. Safe to rerun after an interruption."""
    for key, setup in record.user_attrs.items():
        if key.startswith("setup of "):
            record.set_user_attr(key, FORMAT_1_RECIPE | setup)
    record.set_user_attr("default search space", {})  # A format 1 search tuned only the learning rate.

    by_study = defaultdict(list)
    for trial in record.get_trials(deepcopy=False, states=[TrialState.COMPLETE, TrialState.FAIL]):
        fields = _get_config_fields(trial)
        if "classifier" in fields:
            by_study[fields["log"]].append((trial, {"classifier": fields["classifier"], **trial.params}))
        else:
            by_study[TrialConfig(**fields).study].append((trial, TrialConfig(**fields).parameters))
    for name, trials in by_study.items():
        _copy_trials(trials, open_study(name))


def _copy_trials(trials: list[tuple[FrozenTrial, dict[str, Any]]], study: optuna.Study) -> None:
    existing = study.get_trials(deepcopy=False)
    copied = {trial.user_attrs.get(_SOURCE_TRIAL) for trial in existing}
    parameters = GridParameters(values for _, values in trials)
    for trial, values in trials:
        if trial.number in copied:
            continue
        params, distributions = parameters.encode(values, existing)
        attributes = {name: value for name, value in trial.user_attrs.items() if name not in _CONFIG_FIELDS}
        attributes |= {"point": _get_config_fields(trial), _SOURCE_TRIAL: trial.number}
        migrated = optuna.trial.create_trial(
            state=trial.state, value=trial.value, params=params, distributions=distributions, user_attrs=attributes
        )
        migrated.datetime_start, migrated.datetime_complete = trial.datetime_start, trial.datetime_complete
        study.add_trial(migrated)
