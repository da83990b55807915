"""`EventLogDataModule`: from a log to batches."""

import copy
import os
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import pandas as pd
import pyarrow as pa
import torch
from lightning import LightningDataModule

from ppm_lightning.components import Component, get_class_path, serialize_spec
from ppm_lightning.data.batching import CaseLoader, choose_batch_size, get_evaluation_batch_size
from ppm_lightning.data.case_status import build_status_table
from ppm_lightning.data.dataset import CaseDataset
from ppm_lightning.data.history import History
from ppm_lightning.data.options import DataOptions
from ppm_lightning.data.preprocessor import Preprocessor, get_training_cutoff
from ppm_lightning.data.provenance import Provenance, compute_log_checksum
from ppm_lightning.data.schema import strip_number_formats
from ppm_lightning.data.selection_bias import check_not_selected_by_end
from ppm_lightning.data.splits import Partition, Split, split_cases
from ppm_lightning.data.targets import Targets
from ppm_lightning.errors import UserError
from ppm_lightning.logs import EventLog, read_log
from ppm_lightning.logs.attributes import find_attribute
from ppm_lightning.logs.conventions import Conventions
from ppm_lightning.logs.database import is_database_url, redact_password


class EventLogDataModule(Component, LightningDataModule):
    """An event log, split by case.

    Its loaders encode for the trainer's model: with that model's preprocessor if it has one, and else with one
    that is fitted on this log's training cases. The module mutates only its caches.

    Args:
        path: The log: CSV, TSV, XES, Parquet or xlsx, plain or compressed. Or a database URL, with
            `data.query`. In Python, also a DataFrame or a pm4py log.
    """

    def __init__(self, path: str | None = None, **options: Any) -> None:
        super().__init__()
        self.path = path
        self.user_options = DataOptions(**options)
        unset = {
            name: value for name, value in self.default_options().items() if getattr(self.user_options, name) is None
        }
        self.options = replace(self.user_options, **unset)
        self.max_length: int | None = None
        self.conventions: Conventions | None = None
        """A trained model's conventions, if the log is a later export."""
        self._fixed_split: Split | None = None
        self._datasets: dict[str, tuple[Preprocessor, CaseDataset]] = {}
        self._checksum_matches: dict[str, bool] = {}

    def default_options(self) -> dict[str, Any]:
        """Return a subclass's values for the options that the user leaves unset."""
        return {}

    def source(self) -> Any:
        """Return the argument for `read_log`. A subclass may supply a default log when `path` is None."""
        if self.path is None:
            raise UserError("Name an event log with `data.path` FILE, or try the built-in one with --data Demo.")
        return self.path

    @cached_property
    def log(self) -> EventLog:
        return read_log(self.source(), self.options, self.conventions and strip_number_formats(self.conventions))

    @cached_property
    def split(self) -> Split:
        return self._fixed_split or split_cases(self.log.events, self.options)

    @cached_property
    def statuses(self) -> pd.DataFrame:
        """Each case's status, estimated on the whole log. It is reported, and never trained on."""
        return build_status_table(self.log, self.options)

    @cached_property
    def preprocessor(self) -> Preprocessor:
        """Fitted on this log's training cases."""
        self.log.require_times()
        check_not_selected_by_end(self.log, self.statuses["is_finished"])
        try:
            return Preprocessor(**vars(self.options)).fit(self.log, self.split)
        except UserError:
            if self.options.outcome is self.user_options.outcome:
                raise
        # A named log's default rule need not fit the user's copy of that log.
        self.options = replace(self.options, outcome=None)
        return Preprocessor(**vars(self.options)).fit(self.log, self.split)

    def with_split(self, split: Split, max_length: int | None = None) -> Self:
        """Return a data module for another split of the same log. `max_length` caps the events per case in a batch."""
        other = self.with_log(self.log)
        other._fixed_split, other.max_length, other.statuses = split, max_length, self.statuses
        return other

    def with_log(self, log: EventLog, **options: Any) -> Self:
        """Return a data module for another log, with these changes to the options."""
        other = copy.copy(self)
        for cached in ("split", "statuses", "preprocessor"):
            vars(other).pop(cached, None)
        other.log, other.options, other._datasets, other._checksum_matches = (
            log,
            self.options.with_changes(options),
            {},
            {},
        )
        other._fixed_split = None
        return other

    def with_attribute(self, name: str) -> Self:
        """Return a data module for the same log and split, which also has the attribute `name` as a feature."""
        if find_attribute(attributes := self.options.attributes or [], name):
            return self
        other = self.with_log(self.log, attributes=[*attributes, name])
        other._fixed_split = self._fixed_split
        return other

    def describe(self) -> dict[str, Any]:
        """Return the spec that rebuilds this data module. Its path is None if the log is not a file."""
        extra_args = {
            name: value for name, value in self.init_args.items() if name not in ("path", *vars(self.user_options))
        }
        arguments = {"path": _get_location(self.path), **serialize_spec(extra_args), **self.user_options.describe()}
        arguments["case_table"] = _get_location(self.user_options.case_table)
        return {"class_path": get_class_path(type(self)), "init_args": arguments}

    def is_training_log(self, preprocessor: Preprocessor) -> bool:
        expected = preprocessor.provenance.log_checksum
        if expected not in self._checksum_matches:
            self._checksum_matches[expected] = (
                self._has_fitted(preprocessor) or compute_log_checksum(self.log, preprocessor.options) == expected
            )
        return self._checksum_matches[expected]

    def is_training_split(self, preprocessor: Preprocessor) -> bool:
        """Return whether `preprocessor` was last fitted on exactly this log and split."""
        return self._has_fitted(preprocessor) or (
            self.is_training_log(preprocessor)
            and Provenance.from_split(self.log, self.split, preprocessor.options).has_same_split(
                preprocessor.provenance
            )
        )

    def require_training_split(self, preprocessor: Preprocessor | None) -> None:
        if not (preprocessor and self.is_training_split(preprocessor)):
            raise UserError(
                "The log or its split is not the one this run was trained on. "
                "Use the original `data.path` and split, or start a new run."
            )

    def _has_fitted(self, preprocessor: Preprocessor) -> bool:
        """A shortcut that avoids computing the log's checksum."""
        return "preprocessor" in vars(self) and self.preprocessor.provenance is preprocessor.provenance

    def dataset(self, part: str, preprocessor: Preprocessor | None = None) -> CaseDataset:
        """Return the encoded cases of "train", "validation", "test" or "predict".

        If `preprocessor` was fitted on another log, "validation" and "test" are all cases that it has not seen.
        """
        preprocessor = preprocessor or self.preprocessor
        cached_for, dataset = self._datasets.get(part, (None, None))
        # A model keeps its training dataset's preprocessor, which is a copy of the given one.
        if dataset is None or not (preprocessor is cached_for or preprocessor is dataset.preprocessor):
            dataset = self._encode(part, preprocessor)
            self._datasets[part] = preprocessor, dataset
            pa.default_memory_pool().release_unused()  # Arrow would keep more than the log itself takes.
        return dataset

    def free_memory(self) -> None:
        """Release the trainer, the split and the encoded cases. The last two are recomputed on demand."""
        self.trainer, self._datasets = None, {}
        vars(self).pop("split", None)

    def train_dataloader(self) -> CaseLoader:
        seed = self.trainer.strategy.broadcast(torch.initial_seed()) if self.trainer else torch.initial_seed()
        loader = self._make_loader("train")
        batch_size = self.options.batch_size or choose_batch_size(loader.dataset.event_count, self._device)
        return replace(loader, batch_size=batch_size, seed=seed, fixed_shapes=self._device.type != "cpu")

    def val_dataloader(self) -> CaseLoader:
        return self._make_loader("validation", self.trainer.limit_val_batches if self.trainer else 1.0)

    def test_dataloader(self) -> CaseLoader:
        return self._make_loader("test", self.trainer.limit_test_batches if self.trainer else 1.0)

    def predict_dataloader(self) -> CaseLoader:
        return self._make_loader("predict")

    @property
    def _device(self) -> torch.device:
        return self.trainer.strategy.root_device if self.trainer else torch.device("cpu")

    def _make_loader(self, part: str, limit: float = 1.0) -> CaseLoader:
        trainer, batch_size = self.trainer, get_evaluation_batch_size(self._device)
        if trainer is None:
            return CaseLoader(self.dataset(part), batch_size)
        module = trainer.lightning_module
        dataset = self.dataset(part, getattr(module, "preprocessor", None))
        is_sampled = part == "validation" and trainer.state.fn == "fit"  # Early stopping needs no more cases.
        dataset = (dataset.sample_cases() if is_sampled else dataset).to(self._device)
        tasks = getattr(module, "tasks", None)
        targets = None if part == "predict" or tasks is None else Targets(dataset, tasks)
        # A limit takes the first batches, which in length order would hold only the shortest cases.
        by_length = isinstance(limit, float) and limit == 1
        return CaseLoader(
            dataset, batch_size, targets, None, trainer.global_rank, trainer.world_size, by_length=by_length
        )

    def _encode(self, name: str, preprocessor: Preprocessor) -> CaseDataset:
        if name == "predict":
            preprocessor = preprocessor.with_options(self.options)
            return CaseDataset(preprocessor.transform(self.log), preprocessor)
        is_training_log = self.is_training_log(preprocessor)
        preprocessor = preprocessor.with_options(self.options)
        is_held_out = name == "test" or (name == "validation" and not is_training_log)
        part = self.split[name] if is_training_log or not is_held_out else Partition.from_events(self.log.events)
        if not is_training_log and is_held_out:
            preprocessor.validate_schema(self.log)
        if is_held_out:
            part = part.select(preprocessor.provenance.filter_new_cases(part.case_ids))
        if not part.has_prefixes:
            raise UserError("The log has no case of two or more events that is new to the model, so nothing is scored.")
        now = self.log.now if is_held_out else get_training_cutoff(self.log, self.split)
        history = self._build_history(preprocessor, now, is_held_out)
        timeline = preprocessor.build_timeline(self.log, part, now).update(history=history)
        return CaseDataset(timeline, preprocessor, self.max_length, is_held_out, is_training=name == "train")

    def _build_history(self, preprocessor: Preprocessor, now: pd.Timestamp, is_held_out: bool) -> History | None:
        """Held-out cases have the whole log as context. The context of other cases excludes the test cases."""
        if is_held_out:
            return preprocessor.extend_history(self.log, self.log.events, now)
        for _, other in self._datasets.values():
            if other.timeline.history and not other.is_held_out and other.preprocessor.history is preprocessor.history:
                return other.timeline.history
        events = pd.concat([self.split[name].events for name in ("train", "validation")], ignore_index=True)
        return preprocessor.extend_history(self.log, events, now)


def _get_location(source: Any) -> str | None:
    """Return a file's absolute path, or a database's URL without its password."""
    if is_database_url(source):
        return redact_password(source)
    return str(Path(source).expanduser().absolute()) if isinstance(source, str | os.PathLike) else None
