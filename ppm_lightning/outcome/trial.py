"""Comparison trials: one per classifier and prediction point, and one for the multi-task model at all points."""

import json
import time
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from statistics import fmean
from typing import Any

import numpy as np
import optuna
import torch

from ppm_lightning.data import EventLogDataModule
from ppm_lightning.data.batching import choose_batch_size
from ppm_lightning.data.splits import Partition, make_split
from ppm_lightning.inference import Predictor
from ppm_lightning.outcome.classifiers import DNN, LSTM, RF, SVM, Examples, PrefixClassifier
from ppm_lightning.outcome.encoding import Prefixes
from ppm_lightning.outcome.folds import Cases, Fold
from ppm_lightning.outcome.spec import MULTI_TASK, Protocol
from ppm_lightning.study.workers import LogCache
from ppm_lightning.tasks import DEFAULT_TASKS, Outcome
from ppm_lightning.tasks.base import DecodeOptions
from ppm_lightning.tasks.class_metrics import compute_class_metrics
from ppm_lightning.training.config import RunConfig
from ppm_lightning.training.devices import choose_device
from ppm_lightning.training.job import Job, build_data_module
from ppm_lightning.training.train import train

_CLASSIFIERS: dict[str, type[PrefixClassifier]] = {cls.__name__: cls for cls in (LSTM, DNN, RF, SVM)}
_MIN_BATCH_SIZE = 256
"""The early prefixes of a few hundred cases would fill too few batches of the default size."""


@dataclass
class OutcomeTrialConfig:
    """A trial's stored config. `points` is its prediction point, or the last one for the multi-task model."""

    log: str
    classifier: str
    points: int

    @property
    def key(self) -> str:
        return json.dumps(vars(self), sort_keys=True)

    @property
    def study(self) -> str:
        return self.log

    @property
    def parameters(self) -> dict[str, Any]:
        return {"classifier": self.classifier, "prediction_point": self.points}


def build_cases(data: EventLogDataModule, protocol: Protocol) -> Cases:
    return Cases(data, protocol.prediction_points, protocol.folds, protocol.seed)


@dataclass
class OutcomeTrial:
    """Runs one config. The report's `rows` has one entry per prediction point and fold."""

    config: OutcomeTrialConfig
    protocol: Protocol
    accelerator: str

    def run(self, logs: LogCache, pipe: Connection) -> dict[str, Any]:
        cases = logs.get(
            self.config.log,
            lambda: build_cases(build_data_module(RunConfig.from_options(self.protocol.options)), self.protocol),
        )
        if self.config.classifier == MULTI_TASK:
            report = {"rows": [row for fold in cases.folds for row in self._evaluate_multi_task(cases, fold)]}
        else:
            report = self._search_and_cross_validate(cases)
        return report | {"value": 1 - fmean(row["roc_auc"] for row in report["rows"])}

    def _search_and_cross_validate(self, cases: Cases) -> dict[str, Any]:
        prefixes, started = Prefixes(cases, self.config.points), time.perf_counter()

        def evaluate_setting(trial: optuna.Trial) -> float:
            _CLASSIFIERS[self.config.classifier].suggest(trial)
            return self._evaluate_classifier(cases, prefixes, cases.search, trial.params)["roc_auc"]

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        sampler = optuna.samplers.RandomSampler((self.protocol.seed + self.config.points) % 2**32)
        search = optuna.create_study(direction="maximize", sampler=sampler)
        search.optimize(evaluate_setting, self.protocol.settings)
        return {
            "search_seconds": time.perf_counter() - started,
            "searched": [{**trial.params, "roc_auc": trial.value} for trial in search.trials],
            "setting": search.best_params,
            "rows": [self._evaluate_classifier(cases, prefixes, fold, search.best_params) for fold in cases.folds],
        }

    def _evaluate_classifier(
        self, cases: Cases, prefixes: Prefixes, fold: Fold, setting: dict[str, Any]
    ) -> dict[str, Any]:
        fold, started = fold.select(cases.last_point >= self.config.points), time.perf_counter()
        if not len(fold.validation):  # No validation case reaches this prediction point.
            fold = Fold(fold.train[1:], fold.train[:1], fold.test)
        fit_cases = np.concatenate([fold.train, fold.validation])
        encoded = prefixes.encode(fit_cases)
        classifier = _CLASSIFIERS[self.config.classifier](
            setting, len(cases.classes), self.protocol.seed, self.accelerator
        )
        examples = Examples(encoded[np.searchsorted(prefixes.cases, fit_cases)], cases.labels[fit_cases])
        classifier.fit(examples, np.arange(len(fit_cases)) >= len(fold.train))
        seconds = time.perf_counter() - started
        class_scores = classifier.predict_scores(encoded[np.searchsorted(prefixes.cases, fold.test)])
        metrics = _compute_metrics(class_scores.argmax(1), class_scores, cases.labels[fold.test])
        sizes = {"cases": len(fold.test), "features": encoded.feature_count}
        return {"point": self.config.points, **sizes, "seconds": seconds, "note": classifier.note, **metrics}

    def _evaluate_multi_task(self, cases: Cases, fold: Fold) -> list[dict[str, Any]]:
        events, started = cases.data.log.events, time.perf_counter()
        ids = events["case_id"].take(cases.starts)
        split = make_split(
            *(Partition.from_events(events, ids.take(part)) for part in (fold.train, fold.validation, fold.test))
        )
        data = cases.data.with_split(split, max_length=cases.points[-1])
        data.preprocessor.labels = cases.data.preprocessor.labels  # Keeps the class indices equal across folds.
        if not data.options.batch_size:
            prefix_count = int(cases.last_point[fold.train].sum())
            batch_size = choose_batch_size(prefix_count, choose_device(self.accelerator), min_size=_MIN_BATCH_SIZE)
            data.options = replace(data.options, batch_size=batch_size)
        tasks = [*(self.protocol.options["model.tasks"] or DEFAULT_TASKS), Outcome.name]
        job = Job.from_config(RunConfig.from_options(self.protocol.options | {"model.tasks": tasks}), data)
        job.monitor = f"val/{Outcome.name}/loss"  # Early stopping monitors only the outcome, as for the other networks.
        train(job, write_outputs=False)
        seconds = (time.perf_counter() - started) / len(cases.points)
        timeline, estimator = data.dataset("test").timeline, Predictor.from_module(job.module).estimator
        distribution = estimator.predict_distributions(timeline, np.arange(len(timeline)))[Outcome.name]
        fields = job.module.tasks[job.module.task_names.index(Outcome.name)].summarize(distribution, DecodeOptions())
        classes, probabilities = fields["answer"].numpy(), fields["probabilities"].numpy()
        test, rows = np.sort(fold.test), []
        for point in cases.points:
            is_scored = cases.last_point[test] >= point
            indices = timeline.starts[is_scored] + point - 1
            metrics = _compute_metrics(classes[indices], probabilities[indices], cases.labels[test[is_scored]])
            rows.append({"point": point, "cases": len(indices), "seconds": seconds, **metrics})
        return rows


def _compute_metrics(predicted: np.ndarray, class_scores: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    tensors = torch.tensor(predicted), torch.tensor(class_scores), torch.tensor(labels)
    return {name: float(value) for name, value in compute_class_metrics(*tensors, class_scores.shape[1]).items()}
