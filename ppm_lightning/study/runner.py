"""Validation and execution of a study."""

import re
from pathlib import Path

from ppm_lightning.atomic_io import check_output_is_not_input, write_text
from ppm_lightning.components import get_class_path, serialize_spec
from ppm_lightning.console import print_message
from ppm_lightning.study.baseline_trial import BaselineTrial
from ppm_lightning.study.executor import DeviceConfig, run_trials
from ppm_lightning.study.plan import Plan
from ppm_lightning.study.queue import GridQueue, SearchQueue, TrialLease, TrialQueue
from ppm_lightning.study.results import OUTPUT_FILES, TASK_KEY_PREFIX
from ppm_lightning.study.spec import StudySpec
from ppm_lightning.study.storage import Storage, check_unchanged, find_changed_keys
from ppm_lightning.study.trial import Trial
from ppm_lightning.study.trial_config import BASELINE, LEARNING_RATE, TrialConfig, format_assignments, to_file_name
from ppm_lightning.training.config import (
    LAST_UNVERSIONED_FORMAT,
    RECIPE_OPTIONS,
    VERSION_KEY,
    format_config,
    migrate_options,
)
from ppm_lightning.training.job import Job
from ppm_lightning.training.options import Options
from ppm_lightning.training.parser import resolve_config

_PER_TRIAL_OPTIONS = r"mto.*|seed_everything|model\.(tasks|learning_rate)"
_CHECKSUM = "data checksum"
# Options that do not affect a trial's result: file locations, devices, logging, and those that trials ignore.
_NOT_RECORDED = (
    r"data\.(path|case_table)|refit.*"
    r"|trainer\.(accelerator|devices|strategy|default_root_dir|logger|enable_.*|log_every_n_steps|profiler)"
)


class StudyRunner:
    def __init__(self, spec: StudySpec) -> None:
        self.spec, self.plan = spec, Plan(spec, spec.get_log_options())
        config = resolve_config(next(iter(self.plan.options.values())))
        self.device_config = DeviceConfig.from_trainer_options(dict(config.trainer))

    def open_queue(self, storage: Storage, directory: Path) -> TrialQueue:
        """Check the logs and options against the stored setup, and return the queue of remaining trials."""
        storage.require_unchanged("kind", {"outcome": False, "search": self.spec.search is not None})
        outputs = [directory / name for name in OUTPUT_FILES]
        options = {
            log: pin_study_options(storage, log, values, outputs, _PER_TRIAL_OPTIONS)
            for log, values in self.plan.options.items()
        }
        if options != self.plan.options:
            self.plan = Plan(self.spec, options)
        default_rates = self.plan.learning_rates
        rates = {name: storage.get_or_set(f"learning rate of {name}", rate) for name, rate in default_rates.items()}
        if rates != default_rates and all(values.get(LEARNING_RATE) is None for values in options.values()):
            self.plan = Plan(self.spec, options, rates)
        for name in self.plan.tasks:  # Stored so that a report need not import the user's task classes.
            task_class = self.plan.task_classes[name]
            metadata = {
                "class": get_class_path(task_class),
                "metric": task_class.main_metric,
                "higher_is_better": task_class.higher_is_better,
            }
            storage.require_unchanged(TASK_KEY_PREFIX + name, metadata)
        return SearchQueue(storage, self.plan) if self.spec.search else GridQueue(storage, self.plan.configs)

    def run(self, queue: TrialQueue, directory: Path, worker_count: int) -> None:
        def build_job(lease: TrialLease) -> Trial | BaselineTrial:
            config = lease.config
            options = self.plan.get_options(config) | self.device_config.trial_options
            if config.mto == BASELINE:
                return BaselineTrial(config.backbone, options)
            name = "-".join(map(to_file_name, (config.study, f"{lease.trial.number}-{config.backbone}-{config.mto}")))
            return Trial(options, directory.absolute() / "trials" / name, self.spec.search is not None)

        run_trials(queue, build_job, worker_count, self.device_config)
        if self.spec.search and self.plan.configs:
            run_trials(GridQueue(queue.storage, self.plan.configs), build_job, worker_count, self.device_config)

    def write_config(self, config: TrialConfig, directory: Path) -> Path | None:
        """Write `config` as a `ppm fit` config file. Return None if the spec no longer has its log or tasks."""
        if config.log not in self.plan.options or not set(config.tasks.split("+")) <= self.plan.task_classes.keys():
            return None
        options = self.plan.get_options(config)
        options.pop("trainer.enable_checkpointing", None)  # The study may disable checkpoints; a fit needs them.
        path = directory / "best" / f"{to_file_name(config.study)}.yaml"
        write_text(path, format_config(Job.from_config(resolve_config(options)).serialize_config().to_options()))
        return path


def pin_study_options(
    storage: Storage,
    log: str,
    user_options: Options,
    outputs: list[Path],
    varied: str = "",
    defaults: Options | None = None,
) -> Options:
    """Return `user_options` merged over the options that the study stored on its first run.

    A study thus keeps its recipe when a release changes a default.

    Args:
        storage: The study's storage.
        log: The log's name.
        user_options: The options that the spec file sets for the log.
        outputs: The study's output files, none of which may be the log.
        varied: A regular expression for the options that each trial sets. The spec file may change these.
        defaults: Overrides of the defaults of `ppm fit`.

    Raises:
        UserError: If an option or the log's checksum differs from the stored one.
    """
    key = f"setup of {log}"
    stored = {name: value for name, value in storage.record.user_attrs.get(key, {}).items() if name != _CHECKSUM}
    if is_unversioned := bool(stored) and VERSION_KEY not in stored:
        stored = migrate_options(stored, LAST_UNVERSIONED_FORMAT)
    new_options, resumed_options = (defaults or {}) | user_options, (defaults or {}) | stored | user_options
    current = _select_recorded(resolve_config(new_options).to_options(), varied)
    if stored:
        # An option added after the study was created had its default value.
        initial = _select_recorded(resolve_config().to_options(), varied) | stored
        compared = {name: current[name] for name in user_options if name in current and name in initial}
        check_unchanged(key, {name: initial[name] for name in compared}, compared)

    job = Job.from_config(config := resolve_config(resumed_options))
    settings = _select_recorded(resolved := config.to_options(), varied)
    for output in outputs:
        check_output_is_not_input(output, job.data.path)
    # If the trials vary the learning rate, it is stored but not compared.
    effective = {LEARNING_RATE: resolved[LEARNING_RATE]} | settings
    checksum = {_CHECKSUM: job.data.preprocessor.provenance.log_checksum}
    recorded = storage.get_or_set(key, effective | checksum)
    compared, expected = settings | checksum, recorded | stored
    check_unchanged(key, {name: expected[name] for name in compared if name in expected}, compared)
    if added := {name: value for name, value in settings.items() if name not in expected}:
        storage.record.set_user_attr(key, added | recorded)

    current = {LEARNING_RATE: new_options.get(LEARNING_RATE)} | current
    if pinned := {name: effective[name] for name in find_changed_keys(effective, current)}:
        print_message(f"{log} keeps the options that it began with: {format_assignments(pinned)}.")
    options = resumed_options if pinned else new_options
    if is_unversioned:  # The recipe depended on each trial's backbone and losses, so each trial is migrated by itself.
        options = {name: value for name, value in options.items() if name not in RECIPE_OPTIONS}
        options[VERSION_KEY] = LAST_UNVERSIONED_FORMAT
    return options


def _select_recorded(options: Options, varied: str) -> Options:
    return serialize_spec(
        {name: value for name, value in options.items() if not re.fullmatch(f"{_NOT_RECORDED}|{varied}", name)}
    )
