"""A baseline's trial in a worker process."""

import time
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import torch

from ppm_lightning.errors import UserError
from ppm_lightning.evaluation.report_data import compute_errors_by_length
from ppm_lightning.study.resampling import compute_group_totals
from ppm_lightning.study.spec import find_baseline_class
from ppm_lightning.study.trial import build_trial_job, pack_details
from ppm_lightning.study.workers import LogCache
from ppm_lightning.tasks import DecodeOptions
from ppm_lightning.training.job import Job
from ppm_lightning.training.options import Options


@dataclass
class BaselineTrial:
    name: str
    options: Options

    def run(self, logs: LogCache, pipe: Connection) -> dict[str, Any]:
        return score_baseline(self.name, build_trial_job(self.options, logs))


def score_baseline(name: str, job: Job) -> dict[str, Any]:
    """Fit the baseline with this name or import path to the job's tasks, and return a report like a network's.

    The report's `value` is the sum of the main metrics on the validation cases, signed so that lower is better.
    """
    job.module.prepare(job.data)
    train, validation, test = (job.data.dataset(partition) for partition in ("train", "validation", "test"))
    started = time.perf_counter()
    estimator = find_baseline_class(name)()
    estimator.tasks = job.module.tasks
    estimator.fit(job.module.tasks, train, validation)
    report: dict[str, Any] = {"value": 0.0, "scores": {}, "train_seconds": time.perf_counter() - started}
    details: dict[str, Any] = {"groups": {}, "by_length": {}}
    for prefix, dataset in (("val", validation), ("test", test)):
        timeline = dataset.timeline
        distributions = estimator.predict_distributions(timeline, np.arange(len(timeline)))
        for task in job.module.tasks:
            if task.name not in distributions:
                raise UserError(f"The baseline {name} returns no distribution for {task.name}.")
            if (row_count := len(distributions[task.name])) != len(timeline):
                raise UserError(f"The baseline {name} returns {row_count:,} predictions for {len(timeline):,} rows.")
            rows, labels = dataset.get_scored_examples(task)
            if not len(rows):
                raise UserError(f"No {'test' if dataset is test else 'validation'} case has a target for {task.name}.")
            fields = task.summarize(
                distributions[task.name][torch.from_numpy(rows)], DecodeOptions(timeline.scores_end)
            )
            metrics = {metric: float(value) for metric, value in task.metrics(fields, labels).items()}
            report["scores"] |= {f"{prefix}/{task.name}/{metric}": value for metric, value in metrics.items()}
            if dataset is test:
                details["groups"] |= compute_group_totals(task, test, rows, fields["answer"])
                details["by_length"] |= compute_errors_by_length(
                    task, timeline.position[rows], fields["answer"], labels
                )
            else:
                report["value"] += metrics.get(task.main_metric, 0.0) * (-1 if task.higher_is_better else 1)
    return report | pack_details(details)
