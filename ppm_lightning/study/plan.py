"""Expansion of a study file into trial configurations, and of those into `ppm fit` options."""

import inspect
import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import cache

from ppm_lightning.components import find_class, get_class_path
from ppm_lightning.errors import UserError
from ppm_lightning.models import Sharing
from ppm_lightning.study.search_spec import Range
from ppm_lightning.study.spec import StudySpec, cast_like_defaults, expand_axes, get_hyperparameter_names
from ppm_lightning.study.trial_config import (
    BASELINE,
    LEARNING_RATE,
    SHARING,
    TrialConfig,
    format_value,
    get_class_name,
    is_objective_option,
)
from ppm_lightning.tasks import DEFAULT_TASKS, TASKS
from ppm_lightning.training.config import RunConfig
from ppm_lightning.training.job import Job
from ppm_lightning.training.options import Options, flatten_config, merge_options
from ppm_lightning.training.parser import resolve_config

_DEFAULT_RANGES = {"model.input_dropout": Range(0.0, 0.4), "model.weight_decay": Range(0.001, 0.3, log=True)}


class Plan:
    """A study's trials, validated as far as possible without reading the logs.

    Args:
        spec: The study file.
        options: The base options of each log's trials.
        learning_rates: Each backbone's learning rate if the file lists none. By default, that of `ppm fit`.

    Attributes:
        configs: The grid, ordered by seed so that an interrupted study has complete comparisons. For a search,
            only the baselines.
    """

    def __init__(
        self, spec: StudySpec, options: dict[str, Options], learning_rates: dict[str, float] | None = None
    ) -> None:
        self.spec, self.options = spec, options
        self._resolve_defaults = cache(
            lambda log, backbone: resolve_config(options[log], {"model.backbone": backbone}).to_options()
        )
        jobs = [Job.from_config(resolve_config(values)) for values in options.values()]
        self.learning_rates = learning_rates or {
            backbone: Job.from_config(
                RunConfig.from_options(self._resolve_defaults(next(iter(options)), backbone))
            ).module.learning_rate
            for backbone in spec.backbones
        }
        self.task_classes = spec.get_task_classes()
        has_outcome = all(job.data.user_options.outcome for job in jobs) or all(spec.grid.get("data.outcome", [None]))
        self.task_sets = spec.get_task_sets(list(TASKS) if has_outcome else DEFAULT_TASKS)
        self.tasks = list(dict.fromkeys(task for tasks in self.task_sets for task in tasks.split("+")))
        networks = list(self._iter_network_configs())
        self._validate(networks)
        configs = [*self._iter_baseline_configs(), *([] if spec.search_spec else networks)]
        self.configs = list({config.key: config for config in configs}.values())

    def get_options(self, config: TrialConfig) -> Options:
        classes = [self.task_classes[name] for name in config.tasks.split("+")]
        tasks = [cls.name if TASKS.get(cls.name) is cls else get_class_path(cls) for cls in classes]
        overrides: Options = {"model.tasks": tasks, "seed_everything": config.seed}
        if config.mto != BASELINE:
            overrides |= {"model.backbone": config.backbone, LEARNING_RATE: config.learning_rate, "mto": config.mto}
            overrides |= {f"mto.{name}": value for name, value in config.mto_options.items()}
        return merge_options(self.options[config.log], overrides | flatten_config(config.axes))

    def has_option(self, option: str, backbone: str, mto: str) -> bool:
        """Return True if `option` exists for `backbone` and `mto`. For example, only some backbones have a `width`."""
        if option.startswith("model.backbone."):
            return option in self._resolve_defaults(next(iter(self.options)), backbone)
        return not option.startswith("mto.") or option.removeprefix("mto.") in get_hyperparameter_names(mto)

    def remove_unused_sharing_axes(self, config: TrialConfig) -> TrialConfig:
        """A single task has nothing to share, and an argument of a sharing applies only to the classes that have it."""
        sharing = config.axes.get(SHARING, self.options[config.log].get(SHARING))
        used = {SHARING} if "+" in config.tasks else set()
        if sharing and "+" in config.tasks:
            arguments = inspect.signature(find_class(Sharing, get_class_name(sharing), SHARING).__init__).parameters
            used |= {f"{SHARING}.{name}" for name in arguments}
        axes = {name: value for name, value in config.axes.items() if name in used or not name.startswith(SHARING)}
        return replace(config, axes=axes, unchanged=[name for name in config.unchanged if name in axes])

    def build_search_templates(self) -> list[TrialConfig]:
        """Return one config per search, for the sampler to complete."""
        variants = {name: values for name, values in self.spec.grid.items() if is_objective_option(name)}
        backbone, seed = self.spec.backbones[0], self.spec.seeds[0]
        return [
            TrialConfig(log, backbone, tasks, "EW", None, seed, {}, *axes)
            for log in self.options
            for axes in self._iter_axis_values(variants, log, backbone)
            for tasks in self.task_sets
        ]

    def get_default_space(self) -> dict[str, Options]:
        """Return the default ranges of a search without a `space`, except for options that the file sets."""
        explicit = set(self.spec.grid).union(*self.spec.get_log_options().values())
        return {name: vars(bounds) for name, bounds in _DEFAULT_RANGES.items() if name not in explicit}

    def get_ranges(self, default_space: dict[str, Options]) -> dict[str, Range]:
        search, learning_rates = self.spec.search_spec, self.spec.learning_rates
        assert search
        ranges = search.ranges if search.space else {name: Range(**bounds) for name, bounds in default_space.items()}
        if not search.space:
            default_rates = self.learning_rates.values()
            learning_rates = learning_rates or [min(default_rates) / 10, max(default_rates) * 10]
        if learning_rates:
            ranges = {LEARNING_RATE: Range(min(learning_rates), max(learning_rates), log=True)} | ranges
        # `{low: 0, high: 1}` is an integer range only if the option's default is not a float.
        defaults = self._resolve_defaults(next(iter(self.options)), self.spec.backbones[0]) | {LEARNING_RATE: 1.0}
        return {
            name: replace(bounds, low=cast_like_defaults(defaults, {name: bounds.low})[name])
            for name, bounds in ranges.items()
            if name not in self.spec.grid
        }

    def format_axes(self) -> dict[str, str]:
        """Return each axis with its values as text, for a dry run."""
        spec = self.spec
        methods = dict.fromkeys(name for tasks in self.task_sets for name in spec.get_method_settings(tasks))
        axes: Options = {
            "data": self.options,
            "model.backbone": spec.backbones,
            "model.tasks": self.task_sets,
            "mto": methods,
            LEARNING_RATE: spec.learning_rates or sorted(set(self.learning_rates.values())),
            "seed_everything": spec.seeds[:1] if spec.search_spec else spec.seeds,
        }
        texts = {name: ", ".join(map(format_value, values)) for name, values in (axes | spec.grid).items()}
        for name, bounds in self.get_ranges(self.get_default_space()).items() if spec.search_spec else ():
            texts[name] = f"from {bounds.low:g} to {bounds.high:g}{' on a log scale' if bounds.log else ''}"
        return texts | ({"baselines": ", ".join(spec.baselines)} if spec.baselines else {})

    def _iter_network_configs(self) -> Iterator[TrialConfig]:
        spec = self.spec
        settings = [
            (tasks, name, options)
            for tasks in dict.fromkeys([*self.tasks, *self.task_sets])
            for name, grid in spec.get_method_settings(tasks).items()
            for options in grid
        ]
        axes = {name: values for name, values in spec.grid.items() if not name.startswith("mto.")}
        for seed, log, backbone in itertools.product(spec.seeds, self.options, spec.backbones):
            for values, (tasks, mto, mto_options), learning_rate in itertools.product(
                self._iter_axis_values(axes, log, backbone),
                settings,
                spec.learning_rates or [self.learning_rates[backbone]],
            ):
                config = TrialConfig(log, backbone, tasks, mto, learning_rate, seed, mto_options, *values)
                yield self.remove_unused_sharing_axes(config)

    def _iter_baseline_configs(self) -> Iterator[TrialConfig]:
        """Yield the baselines' configs. Baselines are deterministic, so they use one seed."""
        axes = {name: values for name, values in self.spec.grid.items() if name.startswith("data.")}
        axes.pop("data.batch_size", None)
        axes |= {name: values for name, values in self.spec.grid.items() if is_objective_option(name)}
        for log, name, task in itertools.product(self.options, self.spec.baselines, self.tasks):
            for values in self._iter_axis_values(axes, log, self.spec.backbones[0]):
                yield TrialConfig(log, name, task, BASELINE, None, 0, {}, *values)

    def _iter_axis_values(self, axes: Options, log: str, backbone: str) -> Iterator[tuple[Options, list[str]]]:
        """Yield `TrialConfig.axes` and `TrialConfig.unchanged` for each combination of `axes`."""
        defaults = self._resolve_defaults(log, backbone) if axes else {}
        for values in expand_axes({name: axis for name, axis in axes.items() if self.has_option(name, backbone, "EW")}):
            unchanged = [name for name, value in values.items() if name in defaults and defaults[name] == value]
            yield cast_like_defaults(defaults, values), unchanged

    def _validate(self, configs: list[TrialConfig]) -> None:
        """Build one job per distinct option value, so that an invalid one fails before any trial starts."""
        seen: set[object] = set()
        checks_options = self.spec.sets_method_options
        for config in configs:
            method = f"{config.mto} {config.mto_options}" if checks_options else config.mto
            features: set[object] = {config.backbone, config.tasks, method, config.learning_rate}
            features |= {(config.backbone, name, format_value(value)) for name, value in config.axes.items()}
            features |= {(config.log, name) for name in config.axes if name.startswith("data.")}
            if not features <= seen:
                seen |= features
                job = Job.from_config(resolve_config(self.get_options(config)))
                if "data.fold" in config.axes and "data.split" not in config.axes and job.data.options.split != "kfold":
                    raise UserError(f"The axis data.fold needs 'split: kfold' in the 'data' entry of {config.log}.")
        ranges = self.get_ranges({}) if self.spec.search_spec else {}
        representatives = {(config.backbone, config.mto): config for config in configs}
        for name in [*self.spec.grid, *ranges]:
            matching = [
                config for (backbone, mto), config in representatives.items() if self.has_option(name, backbone, mto)
            ]
            if name.startswith(f"{SHARING}."):
                probes = (replace(config, axes=config.axes | {name: None}) for config in configs)
                is_used = (name in self.remove_unused_sharing_axes(probe).axes for probe in probes)
                matching = list(itertools.compress(configs, is_used))
            if not matching:
                owner = name.rpartition(".")[0]
                raise UserError(f"No {owner} of this study has the option {name}. See ppm fit `{owner}.help=NAME`.")
            for bound in (ranges[name].low, ranges[name].high) if name in ranges else ():
                Job.from_config(resolve_config(self.get_options(matching[0]), {name: bound}))
