"""Alarms from costs: which open cases are worth an intervention."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ppm_lightning.errors import UserError
from ppm_lightning.tasks import Outcome, Task


@dataclass(frozen=True)
class AlarmCosts:
    """An intervention costs `alarm_cost` and prevents a miss, which costs `miss_cost`.

    It lowers the expected cost if probability * `miss_cost` > `alarm_cost`. A miss is a missed deadline if the
    predictions have deadlines, and otherwise the outcome's positive class.
    """

    alarm_cost: float
    miss_cost: float

    def __post_init__(self) -> None:
        if not 0 < self.alarm_cost < self.miss_cost < math.inf:
            raise UserError(
                f"`alarm_cost` must be above 0 and below `miss_cost`; got {self.alarm_cost:g} and {self.miss_cost:g}."
            )

    @classmethod
    def from_options(cls, alarm_cost: float | None, miss_cost: float | None) -> "AlarmCosts | None":
        """Return None if neither cost is set."""
        if alarm_cost is None and miss_cost is None:
            return None
        if alarm_cost is None or miss_cost is None:
            raise UserError("`alarm_cost` and `miss_cost` must be set together.")
        return cls(alarm_cost, miss_cost)

    @property
    def threshold(self) -> float:
        """The probability of a miss above which a case has an alarm."""
        return self.alarm_cost / self.miss_cost

    def describe_threshold(self) -> str:
        return f"At these costs, acting on a case pays off above a risk of {100 * self.threshold:.3g}%."

    def compute_alarms(self, table: pd.DataFrame) -> np.ndarray:
        """Return the `alarm` column for a table of predictions."""
        column = get_risk_column(table)
        if column not in table:  # No case has an event.
            return np.zeros(len(table), bool)
        return find_preventable_cases(table) & (table[column].to_numpy(float) > self.threshold)


def check_alarm_target(tasks: list[Task], has_deadlines: bool) -> None:
    """Raise `UserError` unless the predictions have deadlines or an outcome with two classes."""
    if not (has_deadlines or any(isinstance(task, Outcome) and len(task.classes) == 2 for task in tasks)):
        raise UserError("`alarm_cost` needs `sla`, `deadline` or a model whose outcome has two classes.")


def get_risk_column(table: pd.DataFrame) -> str:
    """Return the name of the column that holds the probability of a miss."""
    return "late_probability" if "late_probability" in table else "outcome_probability"


def has_outcome_alarms(table: pd.DataFrame) -> bool:
    """Return True if `alarm` refers to the outcome. It then takes the place of the outcome's F1 threshold."""
    return "alarm" in table and "late_probability" not in table


def find_preventable_cases(table: pd.DataFrame) -> np.ndarray:
    """Return a mask of the open cases that can still miss, and have not missed yet."""
    is_settled = table["overdue" if "overdue" in table else "outcome_decided"].to_numpy(bool, na_value=False)
    return find_pending_cases(table) & ~is_settled


def find_pending_cases(table: pd.DataFrame) -> np.ndarray:
    """Return a mask of the open cases, except those whose SLA clock has stopped."""
    is_open = np.asarray(table["status"].array == "open", bool)
    return is_open & ~table["sla_status"].array.isin(["met", "missed"]) if "sla_status" in table else is_open
