"""Converting the store's rows to DataFrames and logs."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from ppm_lightning.data import Preprocessor
from ppm_lightning.data.schema import strip_number_formats
from ppm_lightning.errors import UserError
from ppm_lightning.inference.kept_columns import get_output_names, is_resource_column
from ppm_lightning.logs.attributes import find_attribute
from ppm_lightning.logs.column_names import ROLE_NAMES, rank_candidates, rename_reserved
from ppm_lightning.logs.event_log import CORE_COLUMNS
from ppm_lightning.logs.text import TEXT
from ppm_lightning.logs.timestamps import parse_time_option
from ppm_lightning.logs.validation import find_id_lists
from ppm_lightning.report.worklist.snapshot import LogSubset
from ppm_lightning.serve.store import StoreReader
from ppm_lightning.sla import Sla

_ROLE_COLUMNS = {role: [name] for role, name in zip(["case", *CORE_COLUMNS[1:]], CORE_COLUMNS, strict=True)}


class LogBuilder:
    """Builds the events that one model reads. A table of events is indexed by case number, and sorted by it.

    Attributes:
        deadline_column: The attribute that holds each case's deadline, if `deadline` names one.
        attributes: The attributes that predictions depend on. The others stay in the store.
        sla: The SLA that applies, if any.
    """

    def __init__(self, preprocessor: Preprocessor, predict_options: dict[str, Any], sla: Sla | None) -> None:
        self.sla = sla
        deadline, kept_columns = predict_options["deadline"], get_output_names(predict_options["keep_columns"])
        self._preprocessor, self._timezone = preprocessor, preprocessor.options.timezone
        self.deadline_column = None if deadline is None or self._is_days_or_time(deadline) else deadline
        rule_columns = [rule.reads for rule in preprocessor.options.rules]
        self.attributes: list[str] = []
        kept_attributes = [name for name in kept_columns if not is_resource_column(name, preprocessor.conventions)]
        option_columns = [self.deadline_column, sla.by if sla else None, *kept_attributes]
        for name in filter(None, [*preprocessor.encoder.attributes, *rule_columns, *option_columns]):
            if not find_attribute([*CORE_COLUMNS, *self.attributes], name):
                self.attributes.append(name)
        if self.deadline_column:
            self.deadline_column = find_attribute(self.attributes, self.deadline_column) or self.deadline_column

    def build_events(self, rows: Sequence[Sequence]) -> pd.DataFrame:
        events = _build_table(rows, self.attributes, self._timezone or "UTC")
        if self.deadline_column in self.attributes and self._timezone is None:
            # Times with and without an offset can be mixed only under a time zone. Without one, they are in UTC.
            deadlines = events[self.deadline_column].str.replace(r"^(\S+T[\d:.]+)$", r"\1+00:00", regex=True)
            events[self.deadline_column] = deadlines
        return events

    def read_events(self, reader: StoreReader, case_numbers: Iterable[int]) -> pd.DataFrame:
        return pd.concat(
            [self.build_events(rows) for rows in reader.read_cases(case_numbers)] or [self.build_events([])]
        )

    def build_log(self, events: pd.DataFrame, now: pd.Timestamp, outlier_cases: Sequence[str] = ()) -> LogSubset:
        conventions = strip_number_formats(self._preprocessor.conventions)
        events = events.reset_index(drop=True)
        return LogSubset(
            events, _ROLE_COLUMNS, conventions=conventions, outlier_cases=list(outlier_cases), export_time=now
        )

    def build_example_log(self) -> LogSubset:
        """Return a log of one synthetic event, on which the options can be validated without the stored events."""
        events = self.build_events([(0, "example", self._preprocessor.encoder.activities[0], 0, "", "{}")])
        return self.build_log(events, events["timestamp"].iloc[0])

    def _is_days_or_time(self, deadline: Any) -> bool:
        try:
            if np.isnan(pd.to_numeric(str(deadline), errors="coerce")):
                parse_time_option("deadline", deadline, self._preprocessor.options, self._preprocessor.conventions)
        except UserError:
            return False
        return True


def export_events(reader: StoreReader, model_attributes: list[str]) -> pd.DataFrame:
    """Return all events in time order. An attribute that `read_log` would give a role gets " (original)" appended."""
    chunks = reader.read_cases(reader.list_changed_cases(after_revision=0))
    events = pd.concat([_build_table(rows, None, "UTC") for rows in chunks] or [_build_table([], None, "UTC")])
    # The ids "a", "b" and "a, b" can arrive in separate requests, and `read_log` would take the last for a list.
    while len(id_lists := find_id_lists(events["case_id"].unique())):
        renamed = events["case_id"] + " (case " + events.index.astype(TEXT).array + ")"
        events["case_id"] = renamed.where(events["case_id"].isin(id_lists), events["case_id"])
    optional_roles = ROLE_NAMES["lifecycle"] + ROLE_NAMES["order"]
    names = [
        f"{name} (original)" if name not in model_attributes and rank_candidates([name], optional_roles) else name
        for name in events.columns[len(CORE_COLUMNS) :]
    ]
    return events.set_axis([*CORE_COLUMNS, *rename_reserved(names)], axis=1).sort_values("timestamp", kind="stable")


def _build_table(rows: Sequence[Sequence], attributes: list[str] | None, timezone: str) -> pd.DataFrame:
    """Build a table with `attributes` as text, under any spelling that they were stored with. None selects all."""
    case_numbers, case_ids, activities, times, resources, texts = zip(*rows, strict=True) if rows else [()] * 6
    columns = {"case_id": case_ids, "activity": activities, "timestamp": (), "resource": resources}
    if attributes != []:
        objects = json.loads(f"[{','.join(texts)}]")
        keys = dict.fromkeys(key for values in objects for key in values)
        names = {key: key if attributes is None else find_attribute(attributes, key) for key in keys}
        objects = [{names[key]: value for key, value in values.items()} for values in objects]
        columns |= {name: tuple(values.get(name) for values in objects) for name in attributes or keys}
    arrays = {name: pd.array(np.array(cells, object), TEXT) for name, cells in columns.items()}
    arrays["timestamp"] = pd.array(np.array(times, "datetime64[us]")).tz_localize("UTC").tz_convert(timezone)
    return pd.DataFrame(arrays, pd.Index(np.array(case_numbers, np.int64)), copy=False)
