"""A trial's configuration, its identity, and its encoding as Optuna parameters."""

import hashlib
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial

from ppm_lightning.training.options import Options, get_builtin_choices

BASELINE = "baseline"
"""The value of `TrialConfig.mto` for a baseline."""
LEARNING_RATE, SHARING = "model.learning_rate", "model.sharing"

# These change the validation cases, their targets or the unit of the loss. The exceptions only change the inputs.
_OBJECTIVE_OPTIONS = re.compile(
    r"data\.(?!(batch_size|attributes|context)$).*|model\.(distributions|scale_time_losses)|trainer\.limit_val_batches"
)
_MAX_NAME_LENGTH = 100
OTHER_CHOICE = "(other)"
"""Placeholder for a choice that was added to the grid later. The user attribute `point` has the real value."""


@dataclass
class TrialConfig:
    """The values that distinguish a trial within its study. The field names are stored keys.

    Attributes:
        log: The name of the log.
        backbone: The backbone's name or import path, or the name of a baseline.
        tasks: The tasks' names, joined with "+".
        mto: The method's name or import path.
        learning_rate: The learning rate. A baseline has none.
        seed: The random seed.
        mto_options: The method's hyperparameters.
        axes: The values of the other axes, by option name.
        unchanged: The axes whose value equals the option's default. `key` excludes them, so that adding an axis
            to a study does not rerun its completed trials.
    """

    log: str
    backbone: str
    tasks: str
    mto: str
    learning_rate: float | None
    seed: int
    mto_options: dict[str, Any] = field(default_factory=dict)
    axes: Options = field(default_factory=dict)
    unchanged: list[str] = field(default_factory=list)

    @property
    def overrides(self) -> Options:
        return {name: value for name, value in self.axes.items() if name not in self.unchanged}

    @property
    def variant(self) -> Options:
        """The overrides, such as the fold, across which validation losses are not comparable."""
        return {name: value for name, value in self.overrides.items() if is_objective_option(name)}

    @property
    def method(self) -> str:
        """The label under which results are selected and compared: `mto`, with the sharing if that is an axis."""
        sharing = self.axes.get(SHARING)
        return f"{self.mto} + {get_class_name(sharing)}" if sharing else self.mto

    @property
    def key(self) -> str:
        fields = {name: value for name, value in vars(self).items() if name not in ("axes", "unchanged")}
        return json.dumps(fields | self.overrides, sort_keys=True)

    @property
    def study(self) -> str:
        """The name of the Optuna study, shared by all trials with comparable objectives."""
        variant = [_truncate_name(format_assignments(self.variant))] if self.variant else []
        return "/".join([self.log, self.tasks, *variant, *(["baselines"] if self.mto == BASELINE else [])])

    @property
    def parameters(self) -> Options:
        """The Optuna parameters. The seed is excluded, since it is repeated rather than tuned."""
        tuned = {name: value for name, value in self.axes.items() if not is_objective_option(name)}
        if self.mto == BASELINE:
            return {"baseline": self.backbone, **tuned}
        method = {"mto": self.mto, **{f"mto.{name}": value for name, value in self.mto_options.items()}}
        model = {"model.backbone": self.backbone, LEARNING_RATE: self.learning_rate}
        return model | (method if "+" in self.tasks else {}) | tuned


def is_objective_option(option: str) -> bool:
    return bool(_OBJECTIVE_OPTIONS.fullmatch(option))


def get_class_name(value: str | dict[str, Any]) -> str:
    """Return the class of an axis value that is a name, an import path or a spec."""
    return value["class_path"] if isinstance(value, dict) else value


def format_value(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True, ensure_ascii=False)


def format_assignments(options: Options) -> str:
    return ", ".join(f"{name}={format_value(value)}" for name, value in sorted(options.items()))


def to_file_name(text: str) -> str:
    return _truncate_name(re.sub(r"[^\w+=.-]", "_", text.replace("/", "-")))


def _truncate_name(text: str) -> str:
    """Truncate `text` and append its hash, since databases and file systems limit the length of names."""
    if len(text) <= _MAX_NAME_LENGTH:
        return text
    return f"{text[: _MAX_NAME_LENGTH - 9]}-{hashlib.sha256(text.encode()).hexdigest()[:8]}"


class GridParameters:
    """Encodes the grid values of one Optuna study as trial parameters.

    A grid may be extended, but Optuna fixes each parameter's distribution type and choices at the first trial.
    """

    def __init__(self, parameter_sets: Iterable[Options]) -> None:
        self._values: dict[str, dict[Any, None]] = {}
        for parameters in parameter_sets:
            for name, value in parameters.items():
                self._values.setdefault(name, {})[to_choice(value)] = None

    def encode(self, parameters: Options, existing: list[FrozenTrial]) -> tuple[Options, dict[str, BaseDistribution]]:
        """Return the values and distributions of `parameters`, compatible with those of the `existing` trials."""
        fixed = {name: stored for trial in existing for name, stored in trial.distributions.items()}
        values: Options = {}
        distributions: dict[str, BaseDistribution] = {}
        for name, raw_value in parameters.items():
            value = to_choice(raw_value)
            distribution: Any = fixed.get(name) or self._infer_distribution(name)
            if isinstance(distribution, CategoricalDistribution):
                values[name], distributions[name] = (
                    value if value in distribution.choices else OTHER_CHOICE,
                    distribution,
                )
            elif _can_hold(distribution, value):
                numbers = [number for number in self._values[name] if _can_hold(distribution, number)]
                values[name], distributions[name] = (
                    value,
                    type(distribution)(min(numbers), max(numbers), log=distribution.log),
                )
        return values, distributions

    def _infer_distribution(self, name: str) -> BaseDistribution:
        values = list(self._values[name])
        for distribution in (IntDistribution(1, 1), FloatDistribution(1, 1, log=name == LEARNING_RATE)):
            if all(_can_hold(distribution, value) for value in values):
                return distribution
        builtin_choices: list[Any] = sorted(get_builtin_choices(name))
        if isinstance(values[0], bool):
            builtin_choices = [False, True]
        return CategoricalDistribution(list(dict.fromkeys([*values, *builtin_choices, OTHER_CHOICE])))


def to_choice(value: Any) -> Any:
    """Serialize lists and dicts, since Optuna stores only scalar choices."""
    return format_value(value) if isinstance(value, list | dict) else value


def _can_hold(distribution: Any, value: Any) -> bool:
    types = (int,) if isinstance(distribution, IntDistribution) else (int, float)
    return type(value) in types and (value > 0 or not distribution.log)
