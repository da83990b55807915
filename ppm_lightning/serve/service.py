"""`Service`: the store, the current model and their predictions, independent of HTTP."""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from ppm_lightning.console import format_message
from ppm_lightning.errors import UserError
from ppm_lightning.logs import EventLog
from ppm_lightning.report.worklist.snapshot import Snapshot, TrainedModel
from ppm_lightning.serve.deployment import Deployment
from ppm_lightning.serve.merging import EventRecord
from ppm_lightning.serve.outliers import MIN_ALLOWED_GAP
from ppm_lightning.serve.schemas import check_sla_values, convert_log, normalize_deadlines, parse_batch, to_records
from ppm_lightning.serve.store import EventStore, StorageError, WriteCounts
from ppm_lightning.training.run_directory import METRICS

_LOGGER = logging.getLogger(__name__)


class Service:
    """Validates and writes events, and replaces the `deployment` when the checkpoint changes. It is thread-safe.

    Args:
        find_checkpoint: Returns the checkpoint's path. When the file at that path changes, it is loaded again.
        load_model: Loads a checkpoint.
        predict_options: As for `Snapshot`.

    Attributes:
        model_problem: Why the model in use is not the one at the checkpoint's path. None if it is.
    """

    def __init__(
        self,
        store: EventStore,
        find_checkpoint: Callable[[], Path],
        load_model: Callable[[Path], TrainedModel],
        predict_options: dict[str, Any],
    ) -> None:
        self.store, self._find_checkpoint, self._load_model = store, find_checkpoint, load_model
        self._predict_options, self._reload_lock = predict_options, threading.Lock()
        self._file_versions = _get_file_versions(path := find_checkpoint().resolve())
        self._load_error: str | None = None
        self.model_problem: str | None = None
        self.deployment = Deployment(store, load_model(path), predict_options)

    def import_log(self, log: EventLog) -> WriteCounts:
        deployment = self.deployment
        preprocessor = deployment.model.predictor.preprocessor
        if len(log.events):  # Validate the log and `deadline` before anything is stored.
            Snapshot(deployment.model, log, deployment.predict_options).predict(log.events["case_id"][:1].tolist())
        events = convert_log(log, preprocessor, deployment.log_builder.attributes)
        return self.store.import_events(self._build_records(deployment, events))

    def write_batch(self, batch: list[dict[str, Any]], case_id: str | None = None) -> tuple[WriteCounts, list[str]]:
        """Store all events or none, and also return warnings. With `case_id`, they replace that case's events."""
        if not batch:
            return WriteCounts(), []
        deployment = self.deployment
        events = parse_batch(batch, deployment.model.predictor.preprocessor, deployment.log_builder.attributes, case_id)
        records = self._build_records(deployment, events)
        counts = self.store.add_events(records) if case_id is None else self.store.replace_case(case_id, records)
        times, state = {record.unix_microseconds for record in records}, deployment.state
        if state.now is None or max(times) > state.now + MIN_ALLOWED_GAP:
            with suppress(UserError):  # The events are committed, so the request has succeeded.
                return counts, deployment.describe_misdated_events(times)
        return counts, []

    def get_deployment(self) -> Deployment:
        """Return the deployment of the newest usable checkpoint."""
        self.reload_model()
        return self.deployment

    def reload_model(self, blocking: bool = True) -> None:
        """Switch to a changed checkpoint if it loads and fits the stored events. Otherwise set `model_problem`."""
        if not self._reload_lock.acquire(blocking):
            return
        try:
            file_versions = _get_file_versions(path := self._find_checkpoint().resolve())
            if file_versions[0] != self._file_versions[0]:
                self._load_error = self._try_deploy(path)
            elif file_versions != self._file_versions and self._load_error is None:  # `ppm test` has written scores.
                self.deployment.model = replace(self.deployment.model, scores=self._load_model(path).scores)
            self._file_versions = file_versions
            self._set_model_problem(self._load_error)
        except StorageError:
            raise
        except (UserError, OSError) as error:
            self._set_model_problem(str(error))
        finally:
            self._reload_lock.release()

    def _try_deploy(self, path: Path) -> str | None:
        """Return an error message if the current deployment stays."""
        try:
            model = self._load_model(path)
            old, new = (
                each.predictor.preprocessor.options.timezone or "UTC" for each in (self.deployment.model, model)
            )
            if old != new:
                return (
                    f"The new model has `data.timezone={new}` instead of {old}, which would change the meaning of "
                    "posted times. Retrain it with the run's config.yaml, or restart the service to change the zone."
                )
            deployment = Deployment(self.store, model, self._predict_options)
            deployment.validate_events()
        except StorageError:
            raise
        except Exception as error:  # No checkpoint may take down a running service.
            return str(error) if isinstance(error, UserError) else f"Cannot load {path}: {error!r}"
        self.deployment = deployment
        _LOGGER.info("Now predicting with %s.", model.name)
        return None

    def _set_model_problem(self, problem: str | None) -> None:
        problem = problem and format_message(problem)
        if problem and problem != self.model_problem:
            _LOGGER.warning("Still predicting with %s. %s", self.deployment.model.name, problem)
        self.model_problem = problem

    def _build_records(self, deployment: Deployment, events: pd.DataFrame) -> list[EventRecord]:
        if (column := deployment.log_builder.deadline_column) and column in events:
            preprocessor = deployment.model.predictor.preprocessor
            normalize = partial(
                normalize_deadlines, events[column], bool(self._predict_options["calendar"]), preprocessor
            )
            deadlines = None
            # Update the index only if it has no deadline yet, or has one of another type that may since be deleted.
            if (stored_are_days := deployment.state.deadlines_are_days) is not None:
                with suppress(UserError):
                    deadlines = normalize(stored_are_days)
            if deadlines is None:
                deadlines = normalize(deployment.update().deadlines_are_days)
            events = events.assign(**{column: deadlines})
        if sla := deployment.log_builder.sla:
            check_sla_values(events, sla)
        return to_records(events)


def _get_file_versions(checkpoint: Path) -> tuple[tuple, tuple | None]:
    """Return values that change whenever the checkpoint, or its run's metrics file, is replaced or rewritten."""

    def get_version(path: Path) -> tuple:
        status = path.stat()
        return status.st_dev, status.st_ino, status.st_mtime_ns, status.st_size

    metrics = checkpoint.parent.parent / METRICS
    return get_version(checkpoint), get_version(metrics) if metrics.exists() else None
