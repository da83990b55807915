"""Outcome labels: each case's class index, and the events at which it is final."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ppm_lightning.errors import UserError
from ppm_lightning.formatting import format_values
from ppm_lightning.logs.event_log import CaseRows
from ppm_lightning.logs.rules import NO, YES, Declaration, Rule, apply_outcome_function

MAX_CLASSES = 50
UNSEEN = -1
"""The index of a class that no training case has."""

OutcomeFunction = Callable[[pd.DataFrame], Any]


@dataclass
class Labels:
    """The classes of an outcome, fitted on the finished training cases.

    Attributes:
        declared: The rule. It is empty for a function, which cannot be stored.
        classes: The classes. Of two, the second is the positive one: "true", or else the rarer one.
        final: The class that no later event can change, if there is one.
    """

    declared: Declaration
    classes: list[str]
    final: str | None

    @classmethod
    def fit(cls, outcome: Declaration | OutcomeFunction, finished_cases: pd.DataFrame) -> "Labels":
        counts = count_classes(outcome, finished_cases)
        if len(counts) < 2:
            problems = {(YES,): "matches every case", (NO,): "matches no case", (): "gives no case a class"}
            raise UserError(
                f"The outcome {problems.get(tuple(counts), f'is always {format_values(counts)}')} among the "
                f"{finished_cases['case_id'].nunique():,} finished training cases, so there is nothing to learn.\n"
                "Check `data.outcome` and `data.end_activities`."
            )
        if len(counts) > MAX_CLASSES:
            raise UserError(
                f"The outcome has {len(counts):,} classes, past the limit of {MAX_CLASSES}. "
                "For a number, declare a threshold: {attribute: X, aggregate: last, above: 3}."
            )
        classes = sorted(counts, key=str.casefold) if {*map(str.casefold, counts)} == {NO, YES} else list(counts)
        if callable(outcome):
            return cls({}, classes, None)
        return cls(outcome, classes, Rule.parse(outcome).get_final_class(finished_cases))

    def encode(self, events: pd.DataFrame, function: OutcomeFunction | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Return each prefix's class index if the case ended there (NaN if unknown), and whether it is final."""
        outcome = self.declared or function
        codes, texts = _compute_classes(outcome, events) if outcome else (np.zeros(len(events), int), [""])
        indices = {name.casefold(): float(index) for index, name in enumerate(self.classes)}
        labels = np.array([indices.get(text.casefold(), UNSEEN) if text else np.nan for text in texts])
        return labels[codes], np.array([text == self.final for text in texts])[codes]


def count_classes(outcome: Declaration | OutcomeFunction, events: pd.DataFrame) -> dict[str, int]:
    """Count the cases per class, in descending order. Classes that differ only in letter case are merged."""
    codes, texts = _compute_classes(outcome, events)
    last_codes = codes[CaseRows.from_events(events).is_last]
    spellings = pd.Series(texts, dtype=object).take(last_codes).value_counts()
    spellings = spellings.drop("", errors="ignore").rename_axis("name").reset_index()
    classes = spellings.groupby(spellings["name"].map(str.casefold)).agg({"name": "first", "count": "sum"})
    return dict(classes.sort_values("count", ascending=False, kind="stable").itertuples(index=False))


def _compute_classes(outcome: Declaration | OutcomeFunction, events: pd.DataFrame) -> tuple[np.ndarray, list[str]]:
    if callable(outcome):
        return apply_outcome_function(outcome, events)
    return Rule.parse(outcome).classify_prefixes(events, CaseRows.from_events(events))
