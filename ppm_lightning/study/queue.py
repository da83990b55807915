"""Trial queues that complete each trial exactly once, across any number of processes and machines.

The process that runs a trial holds its lock, so a RUNNING trial without a lock was interrupted.

Optuna's queue and heartbeat alone do not guarantee this (see tests/study/test_optuna_limits.py): two processes can
enqueue the same parameters, and a trial that is killed before its first heartbeat stays RUNNING.
"""

import time
from abc import ABC, abstractmethod
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Protocol

import optuna
from optuna.exceptions import UpdateFinishedTrialError
from optuna.trial import FrozenTrial, TrialState

from ppm_lightning.errors import UserError
from ppm_lightning.study.plan import Plan
from ppm_lightning.study.search_spec import Range
from ppm_lightning.study.storage import Storage
from ppm_lightning.study.trial_config import LEARNING_RATE, GridParameters, TrialConfig, is_objective_option, to_choice

INTERRUPTED_REASON = "The study was stopped during this trial."


class GridConfig(Protocol):
    """A dataclass whose fields are stored in the trial's user attribute `point`."""

    @property
    def key(self) -> str: ...

    @property
    def study(self) -> str:
        """The name of its Optuna study within the storage."""

    @property
    def parameters(self) -> dict[str, Any]: ...


@dataclass
class TrialLease:
    """A running trial, its configuration and the name of the lock held on it."""

    config: Any
    trial: optuna.Trial
    lock: str


class TrialQueue(ABC):
    """The trials that remain to be run."""

    total: int | None

    def __init__(self, storage: Storage) -> None:
        self.storage = storage

    @property
    @abstractmethod
    def finished_count(self) -> int:
        """The number of finished trials among `total`, as of the last query."""

    @property
    @abstractmethod
    def is_exhausted(self) -> bool: ...

    @abstractmethod
    def acquire(self) -> TrialLease | None:
        """Lock and start the next trial. Return None if none is available now."""

    def retry(self, lease: TrialLease) -> None:  # noqa: B027
        """Requeue a trial whose worker died. A search needs no retry: its sampler proposes the next trial."""

    def finish(self, lease: TrialLease, state: TrialState, report: dict[str, Any] | None) -> bool:
        """Store the result and release the lock. Return False if another process has taken the trial over."""
        try:
            if report:
                lease.trial.set_user_attr("report", report)
            value = (report or {}).get("value")
            is_recorded = lease.trial.study.tell(lease.trial, value, state, skip_if_finished=True).state == state
        except UpdateFinishedTrialError:
            is_recorded = False
        self.storage.locks.release(lease.lock)
        return is_recorded


def was_interrupted(trial: FrozenTrial) -> bool:
    """Return True if `trial` has state FAIL because the study process was interrupted."""
    reason = trial.user_attrs.get("report", {}).get("reason", INTERRUPTED_REASON)
    return trial.state == TrialState.FAIL and reason == INTERRUPTED_REASON


def fail_stale_trial(study: optuna.Study, trial: FrozenTrial) -> None:
    with suppress(UpdateFinishedTrialError):  # Its former lock holder has just finished it.
        study.tell(trial.number, state=TrialState.FAIL, skip_if_finished=True)


class GridQueue(TrialQueue):
    """The configurations that have no completed trial."""

    total: int

    def __init__(self, storage: Storage, configs: Sequence[GridConfig]) -> None:
        super().__init__(storage)
        self.total = len(configs)
        self._configs = {config.key: config for config in configs}
        by_study = defaultdict(list)
        for config in configs:
            by_study[config.study].append(config.parameters)
        self._parameters = {name: GridParameters(parameters) for name, parameters in by_study.items()}
        self._finished = self.load_completed_keys()
        self._pending = deque(key for key in self._configs if key not in self._finished)
        self._retried: set[str] = set()

    @property
    def finished_count(self) -> int:
        return len(self._finished)

    @property
    def is_exhausted(self) -> bool:
        return not self._pending

    def acquire(self) -> TrialLease | None:
        for _ in range(len(self._pending)):
            key = self._pending.popleft()
            config, lock = self._configs[key], f"{self.storage.name}:{key}"
            if key in self._finished:
                continue
            if not self.storage.locks.try_acquire(lock):
                self._pending.append(key)  # Locked by another process, which may still die.
                continue
            if trial := self._start_trial(config):
                return TrialLease(config, trial, lock)
            self.storage.locks.release(lock)
        return None

    def finish(self, lease: TrialLease, state: TrialState, report: dict[str, Any] | None) -> bool:
        if is_recorded := super().finish(lease, state, report):
            self._finished.add(lease.config.key)
        else:
            self._pending.append(lease.config.key)
        return is_recorded

    def retry(self, lease: TrialLease) -> None:
        if lease.config.key not in self._retried:
            self._retried.add(lease.config.key)
            self._finished.discard(lease.config.key)
            self._pending.append(lease.config.key)

    def load_completed_keys(self) -> set[str]:
        return self._filter_completed(self.storage.load_trials())

    def _filter_completed(self, trials: list[FrozenTrial]) -> set[str]:
        keys = (trial.user_attrs.get("key") for trial in trials if trial.state == TrialState.COMPLETE)
        return {key for key in keys if key in self._configs}

    def _start_trial(self, config: GridConfig) -> optuna.Trial | None:
        """Create a running trial for `config`. Return None if another process has completed it."""
        study, key = self.storage.open_study(config.study), config.key
        # The lock ensures that `ask` returns the trial that is enqueued here.
        with self.storage.locks.lock(study.study_name):
            trials = study.get_trials(deepcopy=False)
            for trial in trials:
                if trial.state == TrialState.WAITING:  # A process died between `add_trial` and `ask`.
                    study.tell(study.ask(), state=TrialState.FAIL)
                elif trial.state == TrialState.RUNNING and trial.user_attrs.get("key") == key:
                    fail_stale_trial(study, trial)
                    trials = study.get_trials(deepcopy=False)
            self._finished |= self._filter_completed(trials)
            if key in self._finished:
                return None
            values, distributions = self._parameters[config.study].encode(config.parameters, trials)
            # `enqueue_trial` would write each parameter in a separate transaction.
            waiting = optuna.trial.create_trial(
                state=TrialState.WAITING,
                params=values,
                distributions=distributions,
                user_attrs={"key": key, "point": vars(config)},
            )
            study.add_trial(waiting)
            return study.ask()


class SearchQueue(TrialQueue):
    """One sampled search per log, task set and data variant, served round-robin within a budget."""

    def __init__(self, storage: Storage, plan: Plan) -> None:
        super().__init__(storage)
        spec, search = plan.spec, plan.spec.search_spec
        assert search
        self._plan = plan
        self._methods = {tasks: spec.get_method_settings(tasks) for tasks in plan.task_sets}
        self._choices = {
            name: values
            for name, values in spec.grid.items()
            if not (is_objective_option(name) or name.startswith("mto."))  # `_methods` holds these.
        }
        # Optuna cannot change the choices of a categorical parameter. Ranges may change.
        choices = {"backbones": spec.backbones, "tasks and methods": self._methods, "choices": self._choices}
        storage.require_unchanged("search space", choices)
        self._ranges = plan.get_ranges(storage.get_or_set("default search space", plan.get_default_space()))
        self._templates = {config.study: config for config in plan.build_search_templates()}
        self._studies = {name: storage.open_study(name) for name in self._templates}
        for study in self._studies.values():
            # Offset the seed, or a resumed search or a second machine would repeat earlier proposals.
            study.sampler = search.make_sampler(spec.seeds[0] + len(study.get_trials(deepcopy=False)) + 1)
            study.pruner = search.make_pruner()
        self._budget = search.trials or 10**9
        self._deadline = time.monotonic() + 60 * (search.minutes or float("inf"))
        self.total = search.trials and search.trials * len(self._studies)
        with storage.locks.lock(storage.name):
            self._fail_stale_trials()

    @property
    def finished_count(self) -> int:
        return sum(self._count_used_trials(name, include_running=False) for name in self._studies)

    @property
    def is_exhausted(self) -> bool:
        return min(map(self._count_used_trials, self._studies)) >= self._budget or time.monotonic() > self._deadline

    def acquire(self) -> TrialLease | None:
        with self.storage.locks.lock(self.storage.name):  # Makes the budget check and `ask` atomic.
            if self.is_exhausted:
                return None
            name = min(self._studies, key=self._count_used_trials)
            trial = self._studies[name].ask()
            self.storage.locks.try_acquire(lock := _get_lock_name(trial.study, trial.number))
            try:
                config = self._suggest_config(trial, self._templates[name])
            except ImportError as error:  # Optuna imports a sampler's dependencies lazily.
                raise UserError(f"The search's sampler needs another package: {error}") from error
            trial.set_user_attr("point", vars(config))
            return TrialLease(config, trial, lock)

    def _suggest_config(self, trial: optuna.Trial, template: TrialConfig) -> TrialConfig:
        methods = self._methods[template.tasks]
        backbone = _suggest_value(trial, "model.backbone", self._plan.spec.backbones)
        mto = _suggest_value(trial, "mto", list(methods))
        values = {
            name: _suggest_value(trial, name, space)
            for name, space in (self._choices | self._ranges).items()
            if self._plan.has_option(name, backbone, mto)
        }
        method_counts = Counter(name for settings in methods.values() for name in _collect_choices(settings))
        mto_options = {}
        for name, choices in _collect_choices(methods[mto]).items():
            # Two methods may have different choices for hyperparameters of the same name.
            label = f"mto.{name}" if method_counts[name] == 1 else f"mto.{name} ({mto})"
            mto_options[name] = None if f"mto.{name}" in values else _suggest_value(trial, label, choices)
        for name in [name for name in values if name.startswith("mto.")]:
            mto_options[name.removeprefix("mto.")] = values.pop(name)
        learning_rate = values.pop(LEARNING_RATE, self._plan.learning_rates[backbone])
        sampled = {"backbone": backbone, "mto": mto, "mto_options": mto_options, "learning_rate": learning_rate}
        return self._plan.remove_unused_sharing_axes(replace(template, **sampled, axes=template.axes | values))

    def _fail_stale_trials(self) -> None:
        for study in self._studies.values():
            for trial in study.get_trials(deepcopy=False, states=[TrialState.RUNNING]):
                if self.storage.locks.try_acquire(lock := _get_lock_name(study, trial.number)):
                    fail_stale_trial(study, trial)
                    self.storage.locks.release(lock)

    def _count_used_trials(self, name: str, include_running: bool = True) -> int:
        return sum(
            (trial.state.is_finished() and not was_interrupted(trial))
            or (include_running and trial.state == TrialState.RUNNING)
            for trial in self._studies[name].get_trials(deepcopy=False)
        )


def _get_lock_name(study: optuna.Study, number: int) -> str:
    return f"{study.study_name}:{number}"


def _suggest_value(trial: optuna.Trial, name: str, space: list[Any] | Range) -> Any:
    if isinstance(space, list):
        by_choice = {to_choice(value): value for value in space}
        return by_choice[trial.suggest_categorical(name, list(by_choice))] if len(by_choice) > 1 else space[0]
    if space.is_integer:
        return trial.suggest_int(name, int(space.low), int(space.high), step=int(space.step or 1), log=space.log)
    return trial.suggest_float(name, space.low, space.high, step=space.step, log=space.log)


def _collect_choices(settings: list[dict[str, Any]]) -> dict[str, list[Any]]:
    """Return the values of each hyperparameter across a method's `settings`."""
    names = dict.fromkeys(name for setting in settings for name in setting)
    return {name: [setting[name] for setting in settings if name in setting] for name in names}
