"""Which cases are open: as the user declares it, or else as the status model estimates it."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import pandas as pd

from ppm_lightning.data.options import DataOptions, report_as_finished_option
from ppm_lightning.data.status_model import StatusModel, Waits
from ppm_lightning.data.timeline import Timeline
from ppm_lightning.errors import UserError
from ppm_lightning.formatting import format_values
from ppm_lightning.logs import EventLog
from ppm_lightning.logs.event_log import CaseRows
from ppm_lightning.logs.rules import YES, Rule

MIN_OPEN_PROBABILITY = 0.2
"""Predictions list a case as open from this probability. Training uses 0.5."""
UNCERTAIN_RANGE = (0.05, 0.9)
"""Predictions mark a status as uncertain if its `open_probability` is in this range."""
CONTINUES_COLUMN = "(continues after the cutoff)"


def rewind_log(log: EventLog, cutoff: pd.Timestamp, options: DataOptions) -> EventLog:
    """Return `log` as an export at `cutoff` would have shown it.

    The column that `data.finished` reads may hold today's status on every event. So the cases that have a later event
    are marked in `CONTINUES_COLUMN`, which overrides that rule.
    """
    rewound, events = log.truncate(cutoff), log.events
    if rewound is log or not options.finished:
        return rewound
    is_later = (events["timestamp"] > cutoff) & ~events["timestamp"].isin(log.outlier_times)
    continuing_cases = events["case_id"][is_later | events.get(CONTINUES_COLUMN, False)].unique()
    continues = rewound.events["case_id"].isin(continuing_cases)
    return replace(rewound, events=rewound.events.assign(**{CONTINUES_COLUMN: continues}))


def find_declared_finished(
    events: pd.DataFrame, last_rows: np.ndarray, options: DataOptions, is_predicting: bool
) -> np.ndarray | None:
    """Return whether the options declare each case finished, or None if they leave that to the status model."""
    ends = options.end_activities
    if ends == "none":
        return np.zeros(len(last_rows), bool)
    if options.finished:
        rule = Rule.parse(options.finished)
        if rule.find_column(events) is None:
            raise UserError(
                f"`data.finished` names {rule.reads!r}, which the log does not have. Export that column too, or "
                "set `data.end_activities=none` if every case is open."
            )
        codes, texts = rule.classify_prefixes(events, CaseRows.from_events(events))
        is_finished = (np.array([text.casefold() for text in texts]) == YES)[codes[last_rows]]
        if CONTINUES_COLUMN in events:
            is_finished &= ~events[CONTINUES_COLUMN].to_numpy(bool)[last_rows]
        return is_finished
    if isinstance(ends, list):
        return events["activity"].array[last_rows].isin(ends)
    # "all" describes the training log, not the running cases that are predicted later.
    return np.ones(len(last_rows), bool) if ends == "all" and not is_predicting else None


def estimate_status(timeline: Timeline, model: StatusModel, is_predicting: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return each case's probability of being open, and whether its outcome is final."""
    states, last_rows = model.find_states(Waits.from_timeline(timeline)), timeline.last_rows
    idle_days = timeline.wait[last_rows]
    open_probability = model.compute_open_probability(states, idle_days * timeline.has_real_times[last_rows])
    if len(model.max_idle_days) and not is_predicting:
        open_probability *= idle_days <= model.max_idle_days[states]
    if not is_predicting:
        return open_probability, open_probability < 0.5
    # A case that counts as finished only because it is idle can still change its outcome.
    is_end_state = model.continuation_probability[states, 0] < 0.5
    return open_probability, (open_probability < MIN_OPEN_PROBABILITY) & is_end_state


def build_status_table(log: EventLog, options: DataOptions) -> pd.DataFrame:
    """Return each case's last `activity`, `open_probability` and `is_finished`, judged on the whole log."""
    events = log.events
    check_declared_ends(options, events)
    last_rows = np.flatnonzero(CaseRows.from_events(events).is_last)
    table = events.iloc[last_rows][["case_id", "activity"]].set_index("case_id")
    if (declared := find_declared_finished(events, last_rows, options, is_predicting=False)) is not None:
        return table.assign(open_probability=1.0 - declared, is_finished=declared)
    codes, activities = pd.factorize(events["activity"])
    timeline = Timeline.from_events(events, log.now, outlier_cases=log.outlier_cases).update(code=codes + 1)
    model = StatusModel.fit(Waits.from_timeline(timeline, skips_outliers=True), len(activities))
    if model.is_ambiguous:
        raise UserError(
            "Cannot tell which cases are finished: many wait about as long as the log is old, so a wait looks like an "
            f"end. The most frequent last activities are {_format_last_activities(events)}.\n"
            "Name those that finish a case with `data.end_activities='[A,B]'`, give a rule with `data.finished`, "
            "or set `data.end_activities=all` if every case is finished."
        )
    open_probability, _ = estimate_status(timeline, model, is_predicting=False)
    return table.assign(open_probability=open_probability.astype(np.float32), is_finished=open_probability < 0.5)


def check_declared_ends(options: DataOptions, events: pd.DataFrame) -> None:
    """Raise if the options leave no finished case to train on, or name what the log lacks."""
    if options.end_activities == "none":
        raise UserError("`data.end_activities=none` is for `ppm predict`. Training needs some finished cases.")
    if options.finished:
        with report_as_finished_option():
            Rule.parse(options.finished).check(events)
    check_end_activities(options, events)


def check_end_activities(options: DataOptions, events: pd.DataFrame, vocabulary: Iterable[str] = ()) -> None:
    declared = options.end_activities if isinstance(options.end_activities, list) else []
    if (unknown := set(declared).difference(vocabulary)) and (
        unknown := unknown.difference(events["activity"].unique())
    ):
        raise UserError(
            f"`data.end_activities` names {format_values(sorted(unknown))}, which the log does not have. "
            f"Its cases end with {_format_last_activities(events)}."
        )


def _format_last_activities(events: pd.DataFrame) -> str:
    return format_values(events.groupby("case_id")["activity"].last().value_counts().index, 10)
