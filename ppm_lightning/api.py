"""The Python interface, over the same code as the `ppm` command.

Loading and predicting must not import Lightning, so the functions that train or score import their modules.
"""

import os
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from ppm_lightning.components import Classes, build_class_allowlist
from ppm_lightning.errors import UserError
from ppm_lightning.formatting import format_values
from ppm_lightning.inference import Predictor
from ppm_lightning.inference.deadlines import Deadline
from ppm_lightning.inference.kept_columns import ColumnNames
from ppm_lightning.inference.planning.plan import compute_plan
from ppm_lightning.inference.planning.simulation import simulate_log
from ppm_lightning.logs.database import is_database_url
from ppm_lightning.logs.labels import OutcomeFunction
from ppm_lightning.logs.settings_file import SettingsSource
from ppm_lightning.models.export import export_onnx
from ppm_lightning.sla import SlaSource
from ppm_lightning.training.devices import choose_device
from ppm_lightning.training.options import Options, as_list, flatten_config
from ppm_lightning.training.run_directory import BEST, REFIT, find_checkpoint
from ppm_lightning.training.stored_run import StoredRun

if TYPE_CHECKING:
    from lightning.pytorch.loggers import Logger

    from ppm_lightning.evaluation.backtest import Backtest
    from ppm_lightning.training.job import Job

_NO_SOURCE: Options = dict.fromkeys(["data.path", "data.query", "data.case_table"])


class Model:
    """A trained model. Wherever it takes a log, that is a path, a pandas DataFrame or a pm4py log.

    Attributes:
        checkpoint: Its file, unless checkpointing was disabled.
        predictor: What `predict` calls. It is thread-safe.
    """

    def __init__(
        self,
        latest: StoredRun,
        held_out: StoredRun,
        classes: Classes,
        data_options: Options,
        accelerator: str = "auto",
        loggers: "list[Logger] | None" = None,
    ) -> None:
        """`latest` predicts. `held_out` is scored, since a refitted model has no test cases left."""
        self.checkpoint, self._latest, self._held_out, self._loggers = latest.path, latest, held_out, loggers
        self._classes, self._data_options, self._device = classes, data_options, choose_device(accelerator)
        options = latest.open_log(data_options | _NO_SOURCE, classes).options
        self.predictor = latest.load_predictor(classes, self._device).with_options(**vars(options))

    def predict(
        self,
        log: Any,
        *,
        as_of: str | datetime | None = None,
        deadline: Deadline | None = None,
        sla: SlaSource | None = None,
        only_open: bool = False,
        suffix: bool = False,
        interval: float = 0.8,
        calendar: str | None = None,
        explain: bool = False,
        anomalies: bool = False,
        keep_columns: ColumnNames = None,
        alarm_cost: float | None = None,
        miss_cost: float | None = None,
        **data_options: Any,
    ) -> pd.DataFrame:
        """Return the table that `ppm predict` writes. Other keywords are `data` options, such as `timezone`."""
        return self._get_predictor(data_options).predict(
            log,
            as_of=as_of,
            deadline=deadline,
            sla=sla,
            only_open=only_open,
            suffix=suffix,
            interval=interval,
            calendar=calendar,
            explain=explain,
            anomalies=anomalies,
            keep_columns=keep_columns,
            alarm_cost=alarm_cost,
            miss_cost=miss_cost,
        )

    def forecast(
        self,
        log: Any,
        *,
        weeks: int = 4,
        as_of: str | datetime | None = None,
        interval: float = 0.8,
        calendar: str | None = None,
        group_by: str | None = None,
        scenario: SettingsSource | None = None,
        deadline: float | None = None,
        sla: SlaSource | None = None,
        **data_options: Any,
    ) -> pd.DataFrame:
        """Return the table that `ppm forecast` writes. Other keywords are `data` options."""
        state = self._get_predictor(data_options).read_state(log, as_of=as_of, calendar=calendar)
        return compute_plan(state, weeks, interval, group_by, scenario, deadline, sla).to_table()

    def simulate(
        self,
        log: Any,
        *,
        weeks: int = 4,
        as_of: str | datetime | None = None,
        calendar: str | None = None,
        scenario: SettingsSource | None = None,
        seed: int = 0,
        **data_options: Any,
    ) -> pd.DataFrame:
        """Return the events that `ppm simulate` writes. Other keywords are `data` options."""
        state = self._get_predictor(data_options).read_state(log, as_of=as_of, calendar=calendar)
        return simulate_log(state, weeks, scenario, seed)

    def embed(self, log: Any, *, as_of: str | datetime | None = None, **data_options: Any) -> pd.DataFrame:
        """Return a row per case, indexed by its id: the features from which the heads predict at its last event."""
        return self._get_predictor(data_options).embed(log, as_of=as_of)

    def export(self, output: str | Path) -> None:
        """Write the network as an .onnx file with a .json description beside it, as `ppm export` does."""
        predictor = self.predictor
        export_onnx(predictor.network, predictor.preprocessor, predictor.tasks, Path(output).expanduser())

    def test(
        self, log: Any = None, *, suffix: bool = False, interval: float = 0.8, **data_options: Any
    ) -> dict[str, float]:
        """Return the scores that `ppm test` writes: on the test cases, or on the cases of `log` that are new.

        Without `log`, they also go to the run's loggers. After `load`, those are its TensorBoard and CSV loggers.
        """
        scores = self._compute_scores("test", log, suffix, interval, data_options)
        for logger in self._get_loggers() if log is None else ():
            logger.log_metrics(scores)
            logger.finalize("success")
        return scores

    def validate(
        self, log: Any = None, *, suffix: bool = False, interval: float = 0.8, **data_options: Any
    ) -> dict[str, float]:
        """As `test`, on the validation cases. Select options by `val/loss`, so that test cases decide nothing."""
        return self._compute_scores("validation", log, suffix, interval, data_options)

    def _get_predictor(self, data_options: dict[str, Any]) -> Predictor:
        return self.predictor.with_options(**data_options) if data_options else self.predictor

    def _get_loggers(self) -> "list[Logger]":
        from ppm_lightning.training.loggers import open_file_loggers

        directory = self._held_out.run_directory
        if self._loggers is None and directory and os.access(directory, os.W_OK):
            self._loggers = open_file_loggers(self._held_out.options.get("trainer.logger"), directory)
        return self._loggers or []

    def _compute_scores(
        self, partition: str, log: Any, suffix: bool, interval: float, data_options: dict[str, Any]
    ) -> dict[str, float]:
        from ppm_lightning.evaluation.scoring import evaluate_module, make_changed_log_error

        self.predictor.preprocessor.options.with_changes(data_options)  # Rejects unknown options by name.
        source = {} if log is None else _NO_SOURCE | {"data.path": log}
        overrides = self._data_options | source | flatten_config({"data": data_options})
        module = self._held_out.load_module(self._classes)
        data = self._held_out.build_data_module(overrides, self._classes)
        assert module.preprocessor
        if log is None and not data.is_training_log(module.preprocessor):
            raise make_changed_log_error(data)
        refit = None if log is None or self._latest is self._held_out else self._latest.load_module(self._classes)
        trainer_options = {"accelerator": self._device.type}
        return evaluate_module(module, data, partition, trainer_options, suffix, interval, refit=refit).scores


def fit(log: Any = None, *, config: str | Path | None = None, **options: Any) -> Model:
    """Train as `ppm fit` does.

    Keywords are a config file's, with objects wherever it has names: `model={"backbone": CNN()}, mto="UW"`.
    """
    from ppm_lightning.evaluation.censoring import write_open_case_scores
    from ppm_lightning.training.refit import start_refit
    from ppm_lightning.training.train import train
    from ppm_lightning.training.trainer import is_global_zero

    job = _build_job(log, config, options)
    with start_refit(job) as finish_refit:
        result = train(job)
        if result.best_path and is_global_zero():
            write_open_case_scores(Predictor.from_module(job.module), job.data.log, result.best_path.parents[1])
        refit_checkpoint = finish_refit(result).snapshot() if job.config.refit else None
    run_options = {"options": job.serialize_config().to_options()}
    latest = held_out = StoredRun(result.checkpoint | run_options, result.best_path)
    if refit_checkpoint:
        path = result.best_path and result.save_checkpoint(REFIT, refit_checkpoint)
        latest = StoredRun(refit_checkpoint | run_options, path)

    data, data_options = job.data, {}
    if not isinstance(data.path, str | Path) or is_database_url(data.path):  # A config cannot hold this source.
        data_options = dict(
            zip(_NO_SOURCE, [data.path, data.user_options.query, data.user_options.case_table], strict=True)
        )
    if callable(data.user_options.outcome):
        data_options["data.outcome"] = data.user_options.outcome
    classes = build_class_allowlist([job.module.backbone, job.module.sharing, job.module.tasks, data])
    return Model(latest, held_out, classes, data_options, result.strategy.root_device.type, result.loggers)


def load(
    checkpoint: str | Path,
    *,
    backbone: Any = None,
    sharing: Any = None,
    tasks: Any = None,
    data: Any = None,
    outcome: OutcomeFunction | None = None,
) -> Model:
    """Load the model of a checkpoint or a run directory.

    A checkpoint holds no code. If the run used classes of yours, pass them or their import paths again.
    """
    latest = held_out = StoredRun.open(find_checkpoint(checkpoint, REFIT, BEST))
    if (directory := latest.run_directory) and latest.path == directory / REFIT and (directory / BEST).exists():
        held_out = StoredRun.open(directory / BEST)
    classes = build_class_allowlist([backbone, sharing, tasks, data])
    model = Model(latest, held_out, classes, {"data.outcome": outcome} if outcome else {})
    trained_tasks = list(latest.checkpoint["tasks"])
    for task in as_list(tasks):
        name = getattr(task, "name", task)
        if isinstance(name, str) and "." not in name and name not in trained_tasks:
            raise UserError(f"`tasks` has {name!r}, but the checkpoint was trained on {format_values(trained_tasks)}.")
    return model


def backtest(
    log: Any = None,
    *,
    moments: int = 3,
    interval: float = 0.8,
    deadline: Deadline | None = None,
    calendar: str | None = None,
    top: int | None = None,
    group_by: str | None = None,
    alarm_cost: float | None = None,
    miss_cost: float | None = None,
    output: str | Path | None = None,
    config: str | Path | None = None,
    **options: Any,
) -> "Backtest":
    """Replay past exports of a log, as `ppm backtest` does. Other keywords are those of `fit`.

    The result has the `metrics` and the scored `cases`. With an `output` directory they are also written there.
    """
    from ppm_lightning.evaluation.backtest import run_backtest

    result = run_backtest(
        _build_job(log, config, options),
        moments,
        interval,
        deadline=deadline,
        calendar=calendar,
        top=top,
        group_by=group_by,
        alarm_cost=alarm_cost,
        miss_cost=miss_cost,
    )
    if output is not None:
        result.write(Path(output).expanduser())
    return result


def _build_job(log: Any, config_path: str | Path | None, keywords: dict[str, Any]) -> "Job":
    from ppm_lightning.data import EventLogDataModule
    from ppm_lightning.training.job import Job
    from ppm_lightning.training.parser import read_config_options, resolve_config

    layers = [read_config_options(config_path) if config_path else {}, flatten_config(keywords)]
    if (layers[0] | layers[1]).get("ckpt_path"):
        raise UserError("`ckpt_path` is not supported in Python. To resume a run, use the command `ppm fit`.")
    if log is not None:
        if isinstance(keywords.get("data"), EventLogDataModule):
            raise UserError("Pass either `log` or a data module as `data`, not both.")
        layers.append({"data.path": log.copy() if isinstance(log, pd.DataFrame) else log})
    return Job.from_config(resolve_config(*layers))
