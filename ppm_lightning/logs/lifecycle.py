"""Detection of the lifecycle column, and conversion of lifecycle transitions to events."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from pandas.api.extensions import ExtensionArray

from ppm_lightning.errors import UserError
from ppm_lightning.formatting import format_count, format_values
from ppm_lightning.logs.cells import Columns, sample_values
from ppm_lightning.logs.conventions import Conventions
from ppm_lightning.logs.options import ReadOptions
from ppm_lightning.logs.ordering import argsort_integers
from ppm_lightning.logs.text import MISSING_WORDS, TEXT, factorize_text, normalize_name

# The transitions of the XES lifecycle extension, and their other spellings.
_SPELLINGS = {
    "start": "started begin",
    "complete": "completed end ended finish finished done",
    "schedule": "scheduled",
    "assign": "assigned",
    "reassign": "reassigned",
    "withdraw": "withdrawn",
    "suspend": "suspended",
    "resume": "resumed",
    "ate_abort": "abort_activity abort aborted",
    "pi_abort": "abort_case",
    "autoskip": "",
    "manualskip": "",
}
_STANDARD_STEPS = {normalize_name(word): step for step, words in _SPELLINGS.items() for word in [step, *words.split()]}
# Names that suggest a lifecycle, but are also used for other attributes.
_AMBIGUOUS_NAMES = {"lifecycleid", "transition", "registrationtype", "eventtype"}


@dataclass
class Transitions:
    """The rows of a log with a lifecycle column, in event order.

    Attributes:
        cells: The lifecycle column.
        cases: Each row's case index.
        activities: Each row's activity.
    """

    cells: ExtensionArray
    cases: np.ndarray
    activities: ExtensionArray

    def __post_init__(self) -> None:
        self.codes, self.labels = factorize_text(self.cells)
        self.steps = [_normalize_step(label) for label in self.labels]
        self.step_set = set(self.steps[:-1])

    @cached_property
    def groups(self) -> np.ndarray:
        """An index for each combination of case and activity."""
        return pd.factorize(self.cases * len(self.cases) + self.activities.factorize()[0])[0]

    def select(self, steps: Collection[str]) -> np.ndarray:
        """Return a mask of the rows with one of `steps`. A missing step is ""."""
        return np.array([step in steps for step in self.steps])[self.codes]

    def count_by_group(self, mask: np.ndarray) -> np.ndarray:
        return np.bincount(self.groups[mask], minlength=len(mask))

    def count_starts(self) -> tuple[int, int]:
        """Count the starts with an explicit completion, and those with no other step that do not end their case."""
        is_start = self.select(["start"])
        is_paired = self.count_by_group(self.select(["complete"]))[self.groups] > 0
        is_unpaired = self.count_by_group(~self.select(["start", ""]))[self.groups] == 0
        is_last = np.diff(self.cases, append=-1) != 0
        return int((is_start & is_paired).sum()), int((is_start & is_unpaired & ~is_last).sum())

    def has_paired_starts(self) -> bool:
        paired_count, unpaired_count = self.count_starts()
        return paired_count >= max(unpaired_count, 1)

    def find_start_rows(self) -> np.ndarray:
        """Return, for each row, the start that directly precedes it in its case and activity; -1 if there is none."""
        rows = argsort_integers(self.groups)
        is_selected = self.select(["start", "complete", ""])[rows]
        rows = rows[is_selected]
        previous, rows = rows[:-1], rows[1:]
        follows_start = self.select(["start"])[previous] & (self.groups[rows] == self.groups[previous])
        start_rows = np.full(len(self.codes), -1)
        start_rows[rows[follows_start]] = previous[follows_start]
        return start_rows


def infer_lifecycle_column(
    columns: Columns,
    order: np.ndarray,
    cases: np.ndarray,
    activities: ExtensionArray,
    options: ReadOptions,
    is_later: bool,
) -> str | None:
    """Return the column that holds a lifecycle under a non-standard name. `cases` and `activities` are in `order`.

    A status column has the same words. In a lifecycle, most starts have a completion of the same activity and case.
    """
    for name, column in columns.items():
        is_suggested = normalize_name(name) in _AMBIGUOUS_NAMES
        if is_suggested and options.lifecycle != "merge":
            return name
        if not is_suggested and (is_later or "start" not in map(_normalize_step, set(sample_values(column)))):
            continue
        transitions = Transitions(column.array.take(order), cases, activities)
        if (is_suggested and transitions.step_set == {"complete"}) or transitions.has_paired_starts():
            return name
    return None


def check_starts_are_paired(name: str, transitions: Transitions) -> None:
    """Reject a column that is named like a lifecycle, but marks the start and end of the case."""
    if {"start", "complete"} <= transitions.step_set:
        paired_count, unpaired_count = transitions.count_starts()
        if not paired_count and unpaired_count > 1:
            raise UserError(
                f"No start in {name!r} has a completion of the same activity, so it may not be a lifecycle.\nSet "
                f"`data.lifecycle_column` to none to keep every row, or to {name!r} to drop the starts."
            )


def apply_lifecycle(
    name: str, transitions: Transitions, mode: str, conventions: Conventions, notes: list[str]
) -> tuple[np.ndarray, ExtensionArray] | None:
    """Return a mask of the rows that are events under `mode`, and every row's activity. Updates `conventions`.

    Return None if the column `name` holds other labels than lifecycle steps, and is an ordinary attribute.
    """
    steps = {step or "complete" for step in transitions.step_set}
    _classify_steps(transitions, steps, conventions)
    activities, keep_all = transitions.activities, np.ones(len(transitions.codes), bool)
    is_labels = conventions.lifecycle == "labels"
    if mode != "merge":
        suffixes = transitions.labels if is_labels else [step or "complete" for step in transitions.steps]
        activities = activities + pd.array([f"+{suffix}" for suffix in suffixes], TEXT)[transitions.codes]
    elif is_labels:
        if unknown := sorted(steps - _SPELLINGS.keys()):
            notes.append(
                f"{name!r} holds other values ({format_values(unknown, 3)}) than a lifecycle, so all rows are events."
            )
        return None
    if is_labels or mode == "all" or steps == {"complete"}:
        return keep_all, activities
    if conventions.lifecycle == "no completions":
        if len(steps) > 1:
            notes.append(f"The lifecycle column {name!r} marks no completion, so all rows are events.")
        return keep_all, activities

    is_start, is_complete = transitions.select(["start"]), transitions.select(["complete", ""])
    if other_count := int((~is_start & ~is_complete).sum()):
        other_steps = format_values(sorted(steps - {"start", "complete"}), 10)
        notes.append(
            f"Dropped {format_count(other_count, 'other lifecycle step')} in {name!r} ({other_steps}); "
            "`data.lifecycle=all` keeps them."
        )
    if mode == "apart":
        return is_start | is_complete, activities
    merged_count = int(np.minimum(*map(transitions.count_by_group, (is_start, is_complete))).sum())
    if merged_count:
        notes.append(
            f"Merged {format_count(merged_count, 'start')} in {name!r} into completions; "
            "`data.lifecycle=apart` keeps both."
        )
    if running_count := int(is_start.sum()) - merged_count:
        notes.append(
            f"Dropped {format_count(running_count, 'start')} with no completion; `data.lifecycle=apart` keeps them."
        )
    return is_complete, activities


def _normalize_step(label: str) -> str:
    """Return the standard step for `label`, "" for a missing value, or else the lower-case label."""
    return "" if label.lower() in MISSING_WORDS else _STANDARD_STEPS.get(normalize_name(label), label.lower())


def _classify_steps(transitions: Transitions, steps: set[str], conventions: Conventions) -> None:
    """Set `conventions.lifecycle`, or check `steps` against it. A few running cases need not have every step."""
    unknown = steps - _SPELLINGS.keys() - set(conventions.other_steps)
    if conventions.lifecycle is None:
        # A non-standard value that follows the activity's start, such as "cancelled", is a step like ate_abort.
        if unknown and "start" in steps and transitions.has_paired_starts():
            started_count = pd.Series(transitions.select(["start"])).groupby(transitions.groups).cumsum()
            if started_count[transitions.select(unknown)].all():
                conventions.other_steps, unknown = sorted(unknown), set()
        conventions.lifecycle = "labels" if unknown else "completions" if "complete" in steps else "no completions"
    elif conventions.lifecycle != "labels":
        if conventions.lifecycle == "no completions":
            unknown |= steps & {"complete"}
        if unknown:
            raise UserError(
                f"The lifecycle column holds {format_values(sorted(unknown), 3)}, unlike the training log, so it is "
                "unclear which rows are events.\nCorrect or remove those rows, or fit a model on this export."
            )
