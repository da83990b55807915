"""The 'search' section of a study file: its budget, space, sampler and pruner."""

import inspect
import math
import warnings
from dataclasses import dataclass, field
from typing import Any, Self

import optuna
from optuna.distributions import FloatDistribution
from optuna.exceptions import ExperimentalWarning
from optuna.pruners import BasePruner
from optuna.samplers import BaseSampler, BruteForceSampler, GridSampler

from ppm_lightning.errors import UserError
from ppm_lightning.study.spec_file import check_keys, find_class_for_key

ClassSpec = str | dict[str, dict[str, Any]]
"""A class name, or a mapping from a class name to its arguments."""


@dataclass
class Range:
    """A numeric search range. It is an integer range if `low`, `high` and `step` are all integers."""

    low: float
    high: float
    log: bool = False
    step: float | None = None

    @classmethod
    def parse(cls, option: str, value: Any) -> Self:
        try:
            bounds = cls(**value)
            if not (math.isfinite(bounds.low) and math.isfinite(bounds.high)):
                raise ValueError("The bounds must be finite")
            FloatDistribution(**vars(bounds))
        except (TypeError, ValueError) as error:
            raise UserError(
                f"In 'search.space', {option} takes a list of choices, or a range such as "
                f"{{low: 0.0001, high: 0.01, log: true}}; got {value}."
                + (f" {str(error).rstrip('.')}." if isinstance(error, ValueError) else "")
            ) from error
        return bounds

    @property
    def is_integer(self) -> bool:
        return all(isinstance(number, int) for number in (self.low, self.high, self.step or 1))


@dataclass
class SearchSpec:
    """The 'search' section of a study file.

    Attributes:
        trials: The number of trials for each log and task combination.
        minutes: The time after which one command starts no more trials.
        space: For each option of `ppm fit`, its choices or its range.
        sampler: One of `optuna.samplers`, or an import path.
        pruner: One of `optuna.pruners`, or an import path.
    """

    trials: int | None = None
    minutes: float | None = None
    space: dict[str, Any] = field(default_factory=dict)
    sampler: ClassSpec = field(default_factory=lambda: {"TPESampler": {"constant_liar": True}})
    pruner: ClassSpec = field(default_factory=lambda: {"MedianPruner": {"n_warmup_steps": 5}})

    @classmethod
    def parse(cls, value: dict[str, Any]) -> Self:
        check_keys(cls, value, prefix="search.")
        search = cls(**value)
        budgets = [budget for budget in (search.trials, search.minutes) if budget is not None]
        if not budgets or not all(type(budget) in (int, float) and budget > 0 for budget in budgets):
            raise UserError(f"'search' needs a budget: 'trials' or 'minutes' above 0; got {budgets}.")
        if not isinstance(search.space, dict):
            raise UserError("'search.space' takes a mapping from options of `ppm fit` to their choices or ranges.")
        search.trials = search.trials and math.ceil(search.trials)
        search.make_sampler(seed=0)
        search.make_pruner()
        return search

    @property
    def choices(self) -> dict[str, list[Any]]:
        return {name: values for name, values in self.space.items() if isinstance(values, list)}

    @property
    def ranges(self) -> dict[str, Range]:
        return {name: Range.parse(name, value) for name, value in self.space.items() if name not in self.choices}

    def make_sampler(self, seed: int) -> BaseSampler:
        return _build_optuna_object("sampler", self.sampler, optuna.samplers, BaseSampler, {"seed": seed % 2**32})

    def make_pruner(self) -> BasePruner:
        return _build_optuna_object("pruner", self.pruner, optuna.pruners, BasePruner, {})


def _build_optuna_object(key: str, value: Any, module: Any, base: type, defaults: dict[str, Any]) -> Any:
    name, arguments = next(iter(value.items())) if isinstance(value, dict) and len(value) == 1 else (value, {})
    choices = [export for export in module.__all__ if export.endswith(key.capitalize()) and export != base.__name__]
    cls: Any = (
        getattr(module, name) if name in choices else find_class_for_key(base, str(name), f"search.{key}", choices)
    )
    if issubclass(cls, GridSampler | BruteForceSampler):
        raise UserError(f"{name} repeats trials under several workers. To run a whole grid, remove 'search'.")
    defaults = {option: value for option, value in defaults.items() if option in inspect.signature(cls).parameters}
    try:
        with warnings.catch_warnings(action="ignore", category=ExperimentalWarning):
            return cls(**defaults | (arguments or {}))
    except (TypeError, ValueError, ImportError) as error:
        raise UserError(f"In 'search.{key}': {error}") from error
