"""Validation and execution of an outcome comparison, on a study's workers."""

from dataclasses import replace
from pathlib import Path

from ppm_lightning.console import print_message
from ppm_lightning.errors import UserError
from ppm_lightning.outcome.results import OUTPUT_FILES
from ppm_lightning.outcome.spec import MULTI_TASK, MULTI_TASK_DEFAULTS, OutcomeSpec
from ppm_lightning.outcome.trial import OutcomeTrial, OutcomeTrialConfig, build_cases
from ppm_lightning.study.executor import DeviceConfig, run_trials
from ppm_lightning.study.queue import GridQueue, TrialLease
from ppm_lightning.study.runner import pin_study_options
from ppm_lightning.study.storage import Storage
from ppm_lightning.training.job import Job
from ppm_lightning.training.parser import resolve_config


class OutcomeRunner:
    """Reads and labels the logs of a comparison file, and runs its trials."""

    def __init__(self, spec: OutcomeSpec) -> None:
        self.spec, self.protocols = spec, spec.build_protocols()
        jobs = {
            log: Job.from_config(resolve_config(MULTI_TASK_DEFAULTS, protocol.options))
            for log, protocol in self.protocols.items()
        }
        self.device_config = DeviceConfig.from_trainer_options(next(iter(jobs.values())).trainer)
        if self.device_config.devices > 1:
            raise UserError("Each classifier trains on one device. Set `workers` to use several devices.")
        self.configs = [config for log, job in jobs.items() for config in self._build_configs(log, job)]

    def _build_configs(self, log: str, job: Job) -> list[OutcomeTrialConfig]:
        try:
            cases = build_cases(job.data, self.protocols[log])
        except UserError as error:
            raise UserError(f"{log}: {error}") from error
        counts = ", ".join(
            f"{count:,} {name}" for name, count in zip(cases.classes, cases.count_classes(1), strict=True)
        )
        last_point = cases.points[-1]
        truncation_note = (
            f" After point {last_point}, a class is too rare for the folds."
            if last_point < self.protocols[log].prediction_points
            else ""
        )
        print_message(f"{log} has {counts} cases at point 1.{truncation_note}")
        # The multi-task trial takes longest, so it starts first.
        names = sorted(dict.fromkeys(self.spec.classifiers), key=lambda name: name != MULTI_TASK)
        return [
            OutcomeTrialConfig(log, name, point)
            for name in names
            for point in ([last_point] if name == MULTI_TASK else cases.points)
        ]

    def open_queue(self, storage: Storage, directory: Path) -> GridQueue:
        """Check the logs and protocols against the stored ones, and return the queue of remaining trials."""
        storage.require_unchanged("kind", {"outcome": True, "search": False, "keep_decided": self.spec.keep_decided})
        for log, protocol in self.protocols.items():
            sizes = {name: value for name, value in vars(protocol).items() if name != "options"}
            storage.require_unchanged(f"protocol of {log}", sizes)
            outputs = [directory / name for name in OUTPUT_FILES]
            options = pin_study_options(storage, log, protocol.options, outputs, defaults=MULTI_TASK_DEFAULTS)
            self.protocols[log] = replace(
                protocol, options=resolve_config(options, self.device_config.trial_options).to_options()
            )
        return GridQueue(storage, self.configs)

    def run(self, queue: GridQueue, directory: Path, worker_count: int) -> None:
        def build_job(lease: TrialLease) -> OutcomeTrial:
            accelerator = "cuda" if self.device_config.gpus else "cpu"
            return OutcomeTrial(lease.config, self.protocols[lease.config.log], accelerator)

        run_trials(queue, build_job, worker_count, self.device_config)
