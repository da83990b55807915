"""`Deployment`: one model's predictions for the stored events."""

import threading
import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from time import monotonic
from typing import Any, Literal, cast

import numpy as np
import pandas as pd

from ppm_lightning.data.case_status import rewind_log
from ppm_lightning.data.history import History
from ppm_lightning.data.schema import normalize_values
from ppm_lightning.data.timeline import Timeline
from ppm_lightning.errors import UserError
from ppm_lightning.formatting import format_count
from ppm_lightning.inference.sla_deadlines import NO_SLA
from ppm_lightning.logs.text import factorize_text
from ppm_lightning.report.worklist.snapshot import LogSubset, Snapshot, TrainedModel
from ppm_lightning.serve.index import LogIndex, LogState
from ppm_lightning.serve.store import EventStore, StoreReader
from ppm_lightning.serve.stored_log import LogBuilder

type Selection = Literal["all", "open", "forecast"]

_SELECTORS: dict[Selection, Callable[[LogIndex], np.ndarray]] = {
    "all": LogIndex.select_all_cases,
    "open": LogIndex.select_open_cases,
    "forecast": LogIndex.select_forecast_cases,
}
_VALIDATION_CASE_COUNT = 1000
_MAX_WARNING_COUNT = 5
_MIN_FORECAST_SECONDS, _FORECAST_AGE_FACTOR = 60, 20
"""A forecast is recent for this many seconds, or for this multiple of its computing time if that is longer."""


@dataclass(frozen=True)
class _Forecast:
    """`recent_until` is a value of `time.monotonic`."""

    table: pd.DataFrame
    state: weakref.ref[LogState]
    recent_until: float


class LiveSnapshot(Snapshot):
    """Predicts some of the stored cases, with the inter-case features of the whole log.

    Args:
        looks_ahead: Whether reasons, suffixes or a forecast will be computed. They look up features for events that
            the cases do not have, so they need the full history.

    Attributes:
        page_json: The cached response for the worklist page.
    """

    def __init__(
        self, model: TrainedModel, log: LogSubset, predict_options: dict[str, Any], state: LogState, looks_ahead: bool
    ) -> None:
        as_of = None if state.cutoff is None else state.to_timestamp(state.cutoff)
        super().__init__(model, log, predict_options | {"as_of": as_of})
        self.state, self._looks_ahead = state, looks_ahead
        self.page_json: bytes | None = None

    @cached_property
    def history(self) -> History | None:
        if self._looks_ahead:
            return self.state.full_history
        events = normalize_values(self.log.events, self.log.conventions, self.model.predictor.preprocessor.encoder)
        timeline = Timeline.from_events(events, self.log.now)
        # Anomalies are scored at every event of a case, and everything else at its last.
        keys = timeline.keys if self.predict_options["anomalies"] else timeline.keys[timeline.last_rows]
        return self.state.build_history(keys)

    @cached_property
    def median_waits(self) -> pd.Series:
        return self.state.median_waits


class Deployment:
    """Keeps a `LogIndex` current, and reads from the store only the cases that a request needs. It is thread-safe."""

    def __init__(self, store: EventStore, model: TrainedModel, predict_options: dict[str, Any]) -> None:
        preprocessor = model.predictor.preprocessor
        sla = model.predictor.resolve_sla(predict_options["sla"], predict_options["deadline"])  # Reads its file once.
        self.model, self._store, self.predict_options = model, store, predict_options | {"sla": sla or NO_SLA}
        self.log_builder = LogBuilder(preprocessor, predict_options, sla)
        example = self.log_builder.build_example_log()
        Snapshot(model, example, self.predict_options).predict(["example"])  # Invalid options fail now.
        self._index = LogIndex(preprocessor, self.log_builder, predict_options["as_of"])
        self._index_lock = threading.Lock()
        self._snapshots: dict[Selection, LiveSnapshot] = {}
        self._snapshot_locks = {selection: threading.Lock() for selection in _SELECTORS}
        self._forecast: _Forecast | None = None
        self._open_events = (0, self.log_builder.build_events([]))  # The revision and the events of the last list.

    @property
    def state(self) -> LogState:
        return self._index.state

    def update(self) -> LogState:
        with self._open_current() as (_, state, _):
            return state

    def load_case(self, case_id: str, wait: bool = True, looks_ahead: bool = False) -> LiveSnapshot:
        """Return a snapshot of one case. Unless `wait`, now and the other cases' history may be out of date."""
        with self._store.open_reader() as reader:
            state = self.state
            if state.is_current(reader.get_revision()) if wait else state.now is not None:
                return self._build_snapshot(
                    reader, state, self.log_builder.build_events(reader.read_case(case_id)), looks_ahead
                )
        with self._open_current() as (reader, state, _):
            return self._build_snapshot(
                reader, state, self.log_builder.build_events(reader.read_case(case_id)), looks_ahead
            )

    @contextmanager
    def open_snapshot(self, selection: Literal["all", "open"]) -> Iterator[LiveSnapshot]:
        """Yield a current snapshot of the selected cases. Callers are serialized, so that they share its caches."""
        with self._snapshot_locks[selection]:
            with self._open_current(selection) as (reader, state, case_numbers):
                if (snapshot := self._snapshots.get(selection)) is None or snapshot.state is not state:
                    events = self._read_events(reader, state, case_numbers)
                    if selection == "open":
                        self._open_events = state.revision, events
                    snapshot = self._build_snapshot(reader, state, events, looks_ahead=False)
                    self._snapshots[selection] = snapshot
            yield snapshot

    def get_forecast(self, accepts_recent: bool = False) -> pd.DataFrame:
        """Return the rows of forecast.csv. With `accepts_recent`, they may omit the latest changes.

        Only the result is cached, because its snapshot holds the finished cases of many months.
        """
        with self._snapshot_locks["forecast"]:
            start, cached = monotonic(), self._forecast
            if cached and ((accepts_recent and start < cached.recent_until) or cached.state() is self.update()):
                return cached.table
            with self._open_current("forecast") as (reader, state, case_numbers):
                events = self._read_events(reader, state, case_numbers)
                snapshot = self._build_snapshot(reader, state, events, looks_ahead=True)
            table = snapshot.forecast
            max_age_seconds = max(_MIN_FORECAST_SECONDS, _FORECAST_AGE_FACTOR * (monotonic() - start))
            self._forecast = _Forecast(table, weakref.ref(state), start + max_age_seconds)
            return table

    def validate_events(self) -> None:
        """Raise `UserError` if the model cannot predict the stored events."""
        with self._open_current() as (reader, _, _):
            self._validate_newest_cases(reader)

    def describe_misdated_events(self, times: Collection[int] | None = None) -> list[str]:
        """Return a warning for each event that does not set now, or for those of them that have one of `times`."""
        with self._open_current() as (reader, state, _):
            events = zip(state.misdated.case_numbers.tolist(), state.misdated.times.tolist(), strict=True)
            misdated = [(number, time) for number, time in events if times is None or time in times]
            named = dict.fromkeys(misdated[:_MAX_WARNING_COUNT])
            chunks = reader.read_cases(sorted({number for number, _ in named}))
            warnings = [
                f"The event {activity!r} of case {case_id!r} is dated {state.to_timestamp(time):%Y-%m-%d %H:%M}, far "
                "from the other cases' events, so it does not set the current time. If the date is wrong, correct it."
                for rows in chunks
                for number, case_id, activity, time, *_ in rows
                if (number, time) in named
            ]
        if (omitted_count := len(misdated) - _MAX_WARNING_COUNT) > 0:
            warnings.append(f"Not listed: {format_count(omitted_count, 'more event')} with such a date.")
        return list(dict.fromkeys(warnings))

    @contextmanager
    def _open_current(self, selection: Selection | None = None) -> Iterator[tuple[StoreReader, LogState, Any]]:
        """Yield a reader, the index's state at the reader's revision, and the numbers of the selected cases."""
        with ExitStack() as stack:
            with self._index_lock:  # A reader that was opened earlier could be behind the index.
                reader, previous = stack.enter_context(self._store.open_reader()), self.state
                if (state := self._index.update(reader)) is not previous:
                    self._snapshots.clear()
                if state.revision < previous.revision:
                    self._open_events = (0, self.log_builder.build_events([]))
                case_numbers = selection and _SELECTORS[selection](self._index)
            yield reader, state, case_numbers

    def _read_events(self, reader: StoreReader, state: LogState, case_numbers: np.ndarray) -> pd.DataFrame:
        """Read the cases' events, except those that the last list of open cases has and that are unchanged."""
        revision, cached = self._open_events
        if len(cached) and revision <= state.revision:
            cached = cached[cached.index.isin(np.setdiff1d(case_numbers, reader.list_changed_cases(revision)))]
        else:
            cached = cached[:0]
        missing = self.log_builder.read_events(reader, np.setdiff1d(case_numbers, cached.index).tolist())
        return pd.concat([cached, missing]).sort_index(kind="stable")

    def _build_snapshot(
        self, reader: StoreReader, state: LogState, events: pd.DataFrame, looks_ahead: bool
    ) -> LiveSnapshot:
        if state.now is None or (state.cutoff is not None and (events["timestamp"].array.asi8 > state.cutoff).all()):
            events = events[:0]
        outlier_cases = state.outliers.case_numbers
        outlier_ids = events["case_id"][events.index.isin(outlier_cases)].unique() if len(outlier_cases) else []
        log = self.log_builder.build_log(events, state.to_timestamp(state.now), outlier_ids)
        if state.cutoff is not None:
            log.outlier_times = [state.to_timestamp(time) for time in state.outliers.times.tolist()]
            options = self.model.predictor.preprocessor.options
            log = cast(LogSubset, rewind_log(log, state.to_timestamp(state.cutoff), options))
        try:
            self.model.predictor.preprocessor.validate_schema(log)
        except UserError:  # A few atypical cases can fail the validation that the log passes.
            self._validate_newest_cases(reader)
        return LiveSnapshot(self.model, log, self.predict_options, state, looks_ahead)

    def _validate_newest_cases(self, reader: StoreReader) -> None:
        events = self.log_builder.read_events(reader, reader.list_newest_cases(_VALIDATION_CASE_COUNT))
        try:
            self.model.predictor.preprocessor.validate_schema(log := self.log_builder.build_log(events, pd.NaT))
            if sla := self.log_builder.sla:
                sla.get_limits(factorize_text(sla.get_limit_column(log))[1])
        except UserError as error:
            raise UserError(
                f"{str(error).splitlines()[0]}\nThe events are in {self._store.address}. Remove wrong cases with "
                "DELETE /cases/{id}, or restart with another `ckpt_path` or `storage`."
            ) from error
