"""Outcome rules: the declarations of `data.outcome`, which are data and never code."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
import pandas as pd

from ppm_lightning.errors import UserError
from ppm_lightning.formatting import format_values
from ppm_lightning.logs.attributes import find_attribute, get_latest_values
from ppm_lightning.logs.event_log import CaseRows, compute_days_between
from ppm_lightning.logs.numbers import as_numbers, is_numeric_column
from ppm_lightning.logs.text import factorize_text, format_cell

Declaration = dict[str, str | bool | int | float | list[str | bool | int | float]]
"""A rule in its config form."""

_AGGREGATES = ("sum", "max", "min", "mean", "last", "count")
_FORMS = (
    {"contains"},
    {"ends_with"},
    {"attribute", "equals"},
    {"attribute", "matches"},
    {"attribute", "aggregate", "above"},
    {"attribute", "aggregate", "below"},
    {"longer_than_days"},
    {"column"},
    {"column", "positive"},
)
_EXAMPLES = (
    "{contains: A}, {ends_with: A}, {attribute: X, equals: V}, {attribute: X, matches: TEXT}, "
    "{attribute: X, aggregate: sum, above: 3} (or below), {longer_than_days: 30} and {column: X} (or with positive: V)"
)
YES, NO = "true", "false"


@dataclass
class Rule:
    """Assigns a class to a case. Text comparisons ignore letter case."""

    contains: list[str] = field(default_factory=list)
    ends_with: list[str] = field(default_factory=list)
    attribute: str = ""
    equals: list[str] = field(default_factory=list)
    matches: list[str] = field(default_factory=list)
    aggregate: str = ""
    above: float | None = None
    below: float | None = None
    longer_than_days: float | None = None
    column: str = ""
    positive: list[str] = field(default_factory=list)

    @classmethod
    def parse(cls, declared: Declaration) -> "Rule":
        if set(declared) not in _FORMS:
            raise UserError(
                f"`data.outcome` cannot have the keys {format_values(declared)}. Its forms are {_EXAMPLES}."
            )
        field_types = {field.name: field.type for field in fields(cls)}
        rule = cls(**{key: _parse_argument(key, value, field_types[key]) for key, value in declared.items()})
        if rule.aggregate and rule.aggregate not in _AGGREGATES:
            raise UserError(
                f"In `data.outcome`, `aggregate` must be one of {format_values(_AGGREGATES)}; got {rule.aggregate!r}."
            )
        return rule

    @property
    def reads(self) -> str:
        """The name of the column that the rule reads."""
        return self.column or self.attribute or "activity"

    def find_column(self, events: pd.DataFrame) -> str | None:
        return find_attribute(events.columns.drop(["case_id", "timestamp"]), self.reads)

    def check(self, events: pd.DataFrame) -> None:
        if (name := self.find_column(events)) is None:
            columns = format_values(events.columns.drop(["case_id", "timestamp"]))
            raise UserError(f"`data.outcome` names {self.reads!r}, which the log does not have. It has {columns}.")
        codes, texts = factorize_text(events[name])
        if self.aggregate not in ("", "count") and not is_numeric_column(codes, texts):
            raise UserError(f"`data.outcome` takes the {self.aggregate} of {name!r}, which holds no numbers.")
        for expected in (*self.contains, *self.ends_with, *self.equals, *self.positive):
            if not _match_texts(texts, [expected]).any():
                raise UserError(
                    f"`data.outcome` matches no case with {expected!r}. "
                    f"The log's {name} values are {format_values(filter(None, texts), 20)}."
                )

    def get_final_class(self, events: pd.DataFrame) -> str | None:
        """Return the class that no later event can change, or None. A sum has one only if no value is negative."""
        if self.column or self.ends_with or self.aggregate in ("mean", "last"):
            return None
        if not self.aggregate:
            return YES
        if self.aggregate == "sum" and (as_numbers(factorize_text(events[self.find_column(events)])[1]) < 0).any():
            return None
        return YES if (self.aggregate == "min") == (self.above is None) else NO

    def classify_prefixes(self, events: pd.DataFrame, rows: CaseRows) -> tuple[np.ndarray, list[str]]:
        """Return each prefix's class if its case ended there, in the form of `factorize_text`; "" if unknown."""
        if (name := self.find_column(events)) is None:
            return np.zeros(len(events), int), [""]
        if self.column:
            codes, texts = get_latest_values(events[name], rows.first)
            if self.positive:
                return codes, [text and (YES if _match_texts([text], self.positive)[0] else NO) for text in texts]
            return codes, texts
        if self.longer_than_days is not None:
            is_positive = compute_days_between(events["timestamp"], rows.first, slice(None)) > self.longer_than_days
            return is_positive.astype(int), [NO, YES]
        codes, texts = factorize_text(events[name])
        if self.aggregate:
            values = np.where(texts == np.array(""), np.nan, 1.0) if self.aggregate == "count" else as_numbers(texts)
            total = _accumulate(pd.Series(values[codes]), rows.first, self.aggregate)
            is_positive = total < self.below if self.above is None else total > self.above
            return np.where(np.isnan(total), np.where(rows.is_last, 0, -1), is_positive), [NO, YES, ""]
        if self.matches:
            is_match = np.array([any(part.casefold() in text.casefold() for part in self.matches) for text in texts])
        else:
            is_match = _match_texts(texts, self.contains or self.ends_with or self.equals)
        if self.ends_with:
            return is_match[codes].astype(int), [NO, YES]
        match_rows = np.where(is_match[codes], np.arange(len(codes)), -1)
        latest = np.maximum.accumulate(match_rows)
        return (latest >= rows.first).astype(int), [NO, YES]


def apply_outcome_function(
    function: Callable[[pd.DataFrame], Any], events: pd.DataFrame
) -> tuple[np.ndarray, list[str]]:
    """Like `Rule.classify_prefixes`, for a `function` of a complete case's events."""
    cases = events.groupby("case_id", sort=False)
    labels = [function(case) for _, case in cases]
    if not all(label is None or pd.api.types.is_scalar(label) for label in labels):
        raise UserError("The outcome function must return one scalar per case: a bool, a class, or None if unknown.")
    codes, texts = factorize_text(pd.Series(labels))
    return np.repeat(codes, cases.size()), texts


def _parse_argument(key: str, value: Any, field_type: Any) -> Any:
    texts = [format_cell(item).strip() for item in (value if isinstance(value, list) else [value])]
    if not texts or not all(texts) or (field_type != list[str] and len(texts) > 1):
        raise UserError(
            f"In `data.outcome`, `{key}` takes {'some values' if field_type == list[str] else 'one value'}."
        )
    if field_type in (list[str], str):
        return texts[0] if field_type is str else texts
    if math.isnan(number := as_numbers(texts)[0]):
        raise UserError(f"In `data.outcome`, `{key}` takes a number; got {texts[0]!r}.")
    return float(number)


def _match_texts(texts: list[str], expected: list[str]) -> np.ndarray:
    # YAML reads an unquoted yes as true, and a column with NaNs may hold 7 as 7.0.
    spellings = {"yes": YES, "no": NO}
    keys = {spellings.get(text.casefold(), text.casefold()) for text in expected}
    is_same_text = np.array([spellings.get(text.casefold(), text.casefold()) in keys for text in texts])
    return is_same_text | np.isin(as_numbers(texts), as_numbers(expected))


def _accumulate(values: pd.Series, case: np.ndarray, aggregate: str) -> np.ndarray:
    """Return the cumulative `aggregate` per case. Before the first value it is NaN, or 0 for a sum or count."""
    if aggregate in ("sum", "count", "mean"):
        total = values.fillna(0).groupby(case).cumsum()
        return (total / values.notna().groupby(case).cumsum() if aggregate == "mean" else total).round(9).to_numpy()
    extreme = values if aggregate == "last" else values.groupby(case).transform(f"cum{aggregate}")
    return extreme.groupby(case).ffill().to_numpy()
