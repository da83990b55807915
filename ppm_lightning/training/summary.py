"""The messages that summarize a run's log."""

from typing import TYPE_CHECKING

import pandas as pd

from ppm_lightning.console import print_message
from ppm_lightning.data import Preprocessor
from ppm_lightning.formatting import format_count, format_values
from ppm_lightning.inference.sla_deadlines import summarize_clocks
from ppm_lightning.logs import EventLog
from ppm_lightning.sla import Sla
from ppm_lightning.tasks import Outcome
from ppm_lightning.tasks.sla_time import get_trained_sla

if TYPE_CHECKING:
    from ppm_lightning.data import EventLogDataModule
    from ppm_lightning.models import MultiTaskModule

_MAX_LISTED_ENDS = 4


def describe_log(log: EventLog, preprocessor: Preprocessor) -> None:
    columns = ", ".join(f"{role} = {' + '.join(names)}" for role, names in log.columns.items())
    print_message(f"Read {log.events['case_id'].nunique():,} cases and {len(log.events):,} events ({columns}).")
    for note in log.notes:
        print_message(note)
    encoder = preprocessor.encoder
    if unseen := sorted(set(log.events["activity"].unique()).difference(encoder.activities)):
        count = log.events["activity"].isin(unseen).sum()
        print_message(f"Events with an activity that no training case has: {count:,} ({format_values(unseen, 3)}).")


def describe_training(module: "MultiTaskModule", data: "EventLogDataModule") -> None:
    preprocessor = module.preprocessor
    assert preprocessor
    describe_log(data.log, preprocessor)
    sizes = ", ".join(f"{len(part.case_ids):,} {name}" for name, part in data.split.items())
    print_message(f"Split ({data.options.split}): {sizes} cases.")
    test_cases = data.split["test"].case_ids
    if module.pretrained and (count := len(test_cases) - len(preprocessor.provenance.filter_new_cases(test_cases))):
        print_message(f"`pretrained` was trained on {count:,} of the test cases, so those will not be scored.")
    _describe_ends(data.statuses)
    if sla := get_trained_sla(module.tasks):
        _describe_sla(sla, data, preprocessor.encoder.timezone)
    if Outcome.name in module.task_names:
        _describe_outcome(data, preprocessor)


def _describe_ends(statuses: pd.DataFrame) -> None:
    ends = statuses.loc[statuses["is_finished"], "activity"].value_counts()
    listed = ", ".join(
        f"{format_values([activity])} ({count:,})" for activity, count in ends.head(_MAX_LISTED_ENDS).items()
    )
    remainder = f" and {len(ends) - _MAX_LISTED_ENDS} more" * (len(ends) > _MAX_LISTED_ENDS)
    print_message(f"Taken as finished: {format_count(ends.sum(), 'case')}, which end with {listed}{remainder}.")
    print_message(
        f"Taken as open: {format_count(len(statuses) - ends.sum(), 'case')}. "
        "If that is wrong, give `data.end_activities` or `data.finished`."
    )


def _describe_sla(sla: Sla, data: "EventLogDataModule", timezone: str) -> None:
    cases = summarize_clocks(sla, data.log, timezone, data.statuses["is_finished"].to_numpy())
    stopped = cases.dropna(subset="stop_time")
    met_count, missed_count = ((stopped["breached"] == value).sum() for value in (0, 1))
    print_message(
        f"SLA: {met_count:,} cases met it, {missed_count:,} missed it, and {len(cases) - len(stopped):,} are pending."
    )
    if sla.clock.until and (count := (~stopped["has_milestone"]).sum()):
        print_message(f"Finished without {format_values(sla.clock.until)}, which also stops the clock: {count:,}.")
    if count := cases["deadline"].isna().sum():
        print_message(f"Without a limit, since their {sla.by} is empty: {format_count(count, 'case')}.")
    if not sla.clock.working_time.is_continuous:
        print_message(f"The SLA's working hours are in the time zone {timezone}; `data.timezone` sets it.")


def _describe_outcome(data: "EventLogDataModule", preprocessor: Preprocessor) -> None:
    assert preprocessor.labels
    timeline = data.dataset("train", preprocessor).timeline.to_frame()
    counts = timeline.loc[timeline["is_last"] & timeline["is_finished"], "decided_outcome"].value_counts()
    classes = ", ".join(f"{counts.get(index, 0):,} {name}" for index, name in enumerate(preprocessor.labels.classes))
    print_message(f"Outcomes of the training cases: {classes}.")
    decided = (timeline["is_prefix"] & timeline["is_finished"] & timeline["decided_outcome"].notna()).sum()
    if decided and not data.options.keep_decided:
        print_message(f"Left out of the outcome, since they have decided it already: {decided:,} of their prefixes.")
    if label_column := set(data.options.attributes or []).difference(preprocessor.encoder.attributes):
        print_message(f"{format_values(label_column)} is the outcome, and so no feature.")
