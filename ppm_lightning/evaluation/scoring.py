"""Scoring a trained model on validation or test cases."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd
from lightning import Trainer

from ppm_lightning.atomic_io import check_output_is_not_input, write_text
from ppm_lightning.data import CaseDataset, EventLogDataModule
from ppm_lightning.errors import UserError
from ppm_lightning.evaluation.censoring import score_open_cases
from ppm_lightning.evaluation.intervals import compute_gap_margins
from ppm_lightning.evaluation.monitoring import Monitoring, compute_monitoring, estimate_export_time
from ppm_lightning.evaluation.report_data import REPORT_DATA, build_report_data
from ppm_lightning.inference import Predictor
from ppm_lightning.inference.suffixes import score_suffixes
from ppm_lightning.logs.write import write_table
from ppm_lightning.models import MultiTaskModule
from ppm_lightning.models.predictions import PrefixPredictions
from ppm_lightning.tasks import Outcome, Task
from ppm_lightning.training.run_directory import METRICS, TEST_PREDICTIONS
from ppm_lightning.training.trainer import NO_OUTPUT_OPTIONS, make_trainer

MONITORING = "monitoring.csv"


@dataclass
class EvaluationResult:
    """A model's scores, and the predictions that they were computed from."""

    scores: dict[str, float]
    predictions: PrefixPredictions
    dataset: CaseDataset
    module: MultiTaskModule
    data: EventLogDataModule
    suffixes: pd.DataFrame | None
    monitoring: Monitoring | None

    @property
    def tasks(self) -> list[Task]:
        return self.module.tasks

    def to_frame(self) -> pd.DataFrame:
        """Return a row per scored prefix, with its predictions and true values."""
        timeline = self.dataset.timeline.to_frame()
        events = timeline.take(self.predictions.rows.numpy())
        columns = {"case_id": events["case_id"].array, "prefix_length": events["position"].to_numpy()}
        targets = {}
        for task in self.tasks:
            task_columns = task.columns(self.predictions.to_numpy(task))
            columns |= task_columns
            targets[f"true_{next(iter(task_columns))}"] = task.target(timeline).where(task.mask(timeline))
        table = pd.DataFrame(columns, events.index).assign(**targets)[events["is_prefix"]]
        return table if self.suffixes is None else table.join(self.suffixes.drop(columns="baseline_similarity"))

    def write(self, directory: Path, log_path: Any) -> None:
        check_output_is_not_input(directory / TEST_PREDICTIONS, log_path)
        check_output_is_not_input(directory / MONITORING, log_path)
        write_table(self.to_frame(), directory / TEST_PREDICTIONS)
        if self.monitoring:
            write_table(self.monitoring.weeks, directory / MONITORING)
        assert self.module.preprocessor
        if self.data.is_training_log(self.module.preprocessor):
            validation = self.data.dataset("validation", self.module.preprocessor)
            report_data = build_report_data(
                Predictor.from_module(self.module), self.module.baseline, self.dataset, validation
            )
            write_text(directory / REPORT_DATA, json.dumps(report_data) + "\n")
        write_text(directory / METRICS, json.dumps(self.scores, indent=2) + "\n")


def evaluate_module(
    module: MultiTaskModule,
    data: EventLogDataModule,
    partition: str,
    trainer_options: dict[str, Any] | None = None,
    suffix: bool = False,
    interval: float = 0.8,
    detailed: bool = True,
    refit: MultiTaskModule | None = None,
) -> EvaluationResult:
    """Score `module` on a partition of its training log, or on the new cases of another log.

    Args:
        module: A trained model.
        data: The log.
        partition: "validation" or "test".
        trainer_options: The arguments of the Trainer that runs the evaluation.
        suffix: Also score the predicted suffixes.
        interval: The nominal coverage of the prediction intervals.
        detailed: Also compute the margins of the differences from the baseline and, in a test, the open cases' scores.
        refit: The model that predicts in place of `module`, and is therefore the one to monitor on a newer log.
    """
    assert module.preprocessor
    provenance, is_training_log = module.preprocessor.provenance, data.is_training_log(module.preprocessor)
    if is_training_log and provenance.filter_new_cases(data.split["test"].case_ids).empty:
        raise UserError("This model was refitted on all of these cases. Score best.ckpt, or a newer log.")
    dataset, is_test = data.dataset(partition, module.preprocessor), partition == "test"
    module.interval = interval
    options = trainer_options or {}
    logger = options.get("logger") or False
    trainer = make_trainer(options | NO_OUTPUT_OPTIONS | {"logger": logger is not True and logger}, [])
    (trainer.test if is_test else trainer.validate)(module, datamodule=data, verbose=False)

    predictions, scores = module.pop_evaluation()
    predictor, monitoring = _build_predictor(module, data, trainer), None
    if detailed:
        margins = compute_gap_margins(predictions, module.tasks, dataset, module.baseline)
        scores |= {f"margin/{name}": margin for name, margin in margins.items()}
    for task in module.tasks:
        if isinstance(task, Outcome) and len(task.classes) == 2:
            scores["outcome/positive_cases"] = task.count_cases(dataset.timeline.to_frame())[1]
    if detailed and is_test:
        scores |= {"interval": interval} | score_open_cases(predictor, data.log, interval)
    if is_test and not is_training_log:
        deployed = _build_predictor(refit, data, trainer) if refit else predictor
        export_time = estimate_export_time(refit or module, data.log)
        case_ids = pd.Index(dataset.timeline.case_id[dataset.timeline.starts])
        if monitoring := compute_monitoring(predictor, deployed, data.log, case_ids, export_time, interval):
            scores |= {f"monitoring/{name}": value for name, value in monitoring.scores.items()}
    suffixes = score_suffixes(predictor.estimator, dataset.preprocessor, dataset.timeline) if suffix else None
    if suffixes is not None and len(suffixes):
        scores["suffix/similarity"] = float(suffixes["suffix_similarity"].mean())
        scores["baseline/suffix/similarity"] = float(suffixes["baseline_similarity"].mean())
    scores = {f"{'test' if is_test else 'val'}/{name}": value for name, value in scores.items()}
    return EvaluationResult(scores, predictions, dataset, module, data, suffixes, monitoring)


def _build_predictor(module: MultiTaskModule, data: EventLogDataModule, trainer: Trainer) -> Predictor:
    """Return a predictor on the trainer's device that determines each case's status by the options of `data`."""
    predictor = Predictor.from_module(module).to(trainer.strategy.root_device)
    return replace(predictor, preprocessor=predictor.preprocessor.with_options(data.options))


def make_changed_log_error(data: EventLogDataModule) -> UserError:
    return UserError(
        f"{data.path or 'The log'} has changed since the model was trained, so its split would differ.\n"
        "To score only the cases that are new to the model, name the log with `data.path`."
    )
