"""The study file: its axes, tasks, methods and baselines."""

import inspect
import itertools
import json
import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from ppm_lightning.components import get_builtin_subclasses
from ppm_lightning.errors import UserError
from ppm_lightning.estimators import Baseline, Boosting, Counting
from ppm_lightning.formatting import format_values
from ppm_lightning.mto import MTOMethod
from ppm_lightning.study.search_spec import SearchSpec
from ppm_lightning.study.spec_file import SpecFile, find_class_for_key
from ppm_lightning.study.trial_config import LEARNING_RATE, is_objective_option
from ppm_lightning.tasks import TASKS, Task

_NAMED_AXES = {
    "model.backbone": "backbones",
    "model.tasks": "tasks",
    "mto": "mto",
    LEARNING_RATE: "learning_rates",
    "seed_everything": "seeds",
}
"""The options that have a dedicated key in the file."""
_FIXED_OPTIONS = re.compile(
    r"data|data\.path|model|trainer|config|ckpt_path|refit|trainer\.(accelerator|devices|strategy)"
)


@dataclass
class StudySpec(SpecFile):
    """A study file.

    Args:
        backbones: The backbones.
        tasks: The task combinations, or "all". By default all tasks together. The single-task baselines
            are added.
        mto: The methods, or "all". A mapping such as {CAGrad: {c: [0.3, 0.5]}} replaces a method's grid.
        mto_grids: Whether each method brings its own grid. If not, it runs with its defaults.
        learning_rates: The learning rates. By default, that of `ppm fit`.
        seeds: The seeds.
        grid: More axes: the values of any option of `ppm fit`.
        baselines: The estimators to compare with: "counting", "boosting" or the import path of a `Baseline`.
        search: A budget of `trials` or `minutes`, to search instead of running the grid, and optionally a `space`,
            a `sampler` and a `pruner`.
        name: The study's name in its storage.
    """

    backbones: list[str] = field(default_factory=lambda: ["SmallLSTM"])
    tasks: list[list[str]] | Literal["all"] | None = None
    mto: list[str | dict[str, dict[str, Any]]] | Literal["all"] = field(default_factory=lambda: ["EW"])
    mto_grids: bool = True
    learning_rates: list[float] | None = None
    seeds: list[int] = field(default_factory=lambda: [42])
    grid: dict[str, list[Any]] = field(default_factory=dict)
    baselines: list[str] = field(default_factory=list)
    search: dict[str, Any] | None = None
    name: str = "study"

    @cached_property
    def search_spec(self) -> SearchSpec | None:
        return None if self.search is None else SearchSpec.parse(self.search)

    @property
    def sets_method_options(self) -> bool:
        """False if every method uses only its defaults or its built-in grid."""
        return any(isinstance(entry, dict) for entry in self.mto) or any(name.startswith("mto.") for name in self.grid)

    def validate(self) -> None:
        """Also merge the search's choices into `grid`, and move the named axes from `grid` to their keys."""
        ranges = self.search_spec.ranges if self.search_spec else {}
        if self.search_spec:
            if duplicates := sorted(self.grid.keys() & self.search_spec.space.keys()):
                raise UserError(f"{duplicates[0]} is in both 'grid' and 'search.space'. Keep one.")
            self.grid |= self.search_spec.choices
        for option in [*self.grid, *ranges]:
            if _FIXED_OPTIONS.fullmatch(option):
                raise UserError(
                    f"{option!r} cannot be an axis. An axis is one option, such as model.input_dropout; "
                    "logs are listed under 'data', and all trials use the same devices."
                )
        for option in ranges:
            if is_objective_option(option) or (option in _NAMED_AXES and option != LEARNING_RATE):
                raise UserError(f"{option} cannot be searched over a range. List its values.")
        self._move_named_axes()
        for name, values in [*((key, getattr(self, key)) for key in _NAMED_AXES.values()), *self.grid.items()]:
            if values == []:
                raise UserError(f"{name!r} is empty.")
        for name in self.baselines:
            try:
                find_baseline_class(name)()
            except TypeError as error:
                raise UserError(f"In 'baselines', {name} cannot be built without arguments: {error}.") from error
        if isinstance(self.tasks, list) and not all(self.tasks):
            raise UserError(f"'tasks' takes non-empty lists of {format_values(TASKS)}.")

    def _move_named_axes(self) -> None:
        defaults = StudySpec(self.data)
        for option, key in _NAMED_AXES.items():
            # In a search, `learning_rates` is a range, while a list in `space` is a choice.
            if option not in self.grid or (self.search_spec and key == "learning_rates"):
                continue
            if getattr(self, key) != getattr(defaults, key):
                raise UserError(f"{key!r} and the axis {option} set the same option. Keep one.")
            setattr(self, key, self.parse(json.dumps({"data": [], key: self.grid.pop(option)}))[key])

    def get_task_classes(self) -> dict[str, type[Task]]:
        """Return the built-in task classes and those given by import path, by name."""
        task_sets = self.tasks if isinstance(self.tasks, list) else []
        listed = [_find_task_class(task) for tasks in task_sets for task in tasks]
        classes = {cls.name: cls for cls in listed}
        if conflicts := [cls.name for cls in listed if classes[cls.name] is not cls]:
            raise UserError(f"Two classes under 'tasks' have the name {conflicts[0]!r}. Give one another name.")
        return dict(TASKS) | classes

    def get_task_sets(self, available: list[str]) -> list[str]:
        """Return the names of the requested task sets. "all" and the default draw on the `available` tasks."""
        if self.tasks == "all":
            sizes = range(1, len(available) + 1)
            return ["+".join(names) for size in sizes for names in itertools.combinations(available, size)]
        order = [*TASKS, *sorted(self.get_task_classes())]
        combinations = ({_find_task_class(task).name for task in tasks} for tasks in self.tasks or [available])
        return list(dict.fromkeys("+".join(sorted(names, key=order.index)) for names in combinations))

    def get_method_settings(self, tasks: str) -> dict[str, list[dict[str, Any]]]:
        """Return each method's hyperparameter settings for the task set `tasks`. A single task uses only EW."""
        count = len(tasks.split("+"))
        if count == 1:
            return {"EW": [{}]}
        settings: dict[str, list[dict[str, Any]]] = {}
        for entry in sorted(get_builtin_subclasses(MTOMethod)) if self.mto == "all" else self.mto:
            for name, explicit_grid in ({entry: None} if isinstance(entry, str) else entry).items():
                method = _find_method_class(name)
                grid = expand_axes(explicit_grid or {})
                if self.mto_grids and not explicit_grid:
                    grid = method.search_grid(count)
                axes = {
                    key: self.grid[f"mto.{key}"] for key in get_hyperparameter_names(name) if f"mto.{key}" in self.grid
                }
                settings.setdefault(name, []).extend(
                    _add_defaults(method, options | axis_values)
                    for options in grid
                    for axis_values in expand_axes(axes)
                )
        return settings


def _find_task_class(name: str) -> type[Task]:
    return find_class_for_key(Task, name, "tasks", TASKS, TASKS)


def _find_method_class(name: str) -> type[MTOMethod]:
    return find_class_for_key(MTOMethod, name, "mto", sorted(get_builtin_subclasses(MTOMethod)))


def find_baseline_class(name: str) -> type[Baseline]:
    return find_class_for_key(Baseline, name, "baselines", [Counting.name, Boosting.name])


def get_hyperparameter_names(method: str) -> list[str]:
    return list(inspect.signature(_find_method_class(method)).parameters)


def expand_axes(axes: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the Cartesian product of `axes`. A value that is not a list is an axis of length 1."""
    values = [value if isinstance(value, list) else [value] for value in axes.values()]
    return [dict(zip(axes, combination, strict=True)) for combination in itertools.product(*values)]


def cast_like_defaults(defaults: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    """Cast an int in `options` to float if its default is a float, so that 1 and 1.0 give the same trial key."""
    return {
        name: float(value) if isinstance(defaults.get(name), float) and type(value) is int else value
        for name, value in options.items()
    }


def _add_defaults(method: type[MTOMethod], options: dict[str, Any]) -> dict[str, Any]:
    """Add the defaults of `method`, so that a setting has the same trial key whether it is explicit or not."""
    parameters = inspect.signature(method).parameters.items()
    defaults = {name: entry.default for name, entry in parameters if isinstance(entry.default, int | float | str)}
    return cast_like_defaults(defaults, defaults | options)
