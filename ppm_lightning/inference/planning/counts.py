"""Weekly counts of observed and simulated events.

A table of counts has a row per (quantity, group) and a column per week. Week 0 is the seven days after now.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from ppm_lightning.errors import UserError
from ppm_lightning.formatting import format_values
from ppm_lightning.inference.kept_columns import is_resource_column
from ppm_lightning.inference.planning.arrivals import to_week_numbers
from ppm_lightning.inference.planning.resources import HALF_LIFE_DAYS, list_case_attributes
from ppm_lightning.inference.planning.state import ProcessState
from ppm_lightning.logs.attributes import find_attribute, get_latest_values
from ppm_lightning.logs.text import TEXT

SERIES_KEY = ["quantity", "group"]
ARRIVALS, TOTAL_CLOSED, BACKLOG = ("arrivals", ""), ("total_closed", ""), ("backlog", "")
CLOSED = ("closed", "")
EVENTS, TOTAL_EVENTS, RESOURCE_EVENTS = "events", "total_events", "resource_events"
MAX_GROUP_COUNT = 1000


@dataclass(frozen=True)
class Counter:
    """Counts events by activity, by resource and by the attribute `group_column`, if there is one."""

    state: ProcessState
    group_column: str | None = None

    @classmethod
    def from_option(cls, state: ProcessState, group_by: str | None) -> Self:
        log = state.log
        column = None if group_by is None else find_attribute(log.attributes, str(group_by))
        if column is None and not (
            group_by in (None, "activity") or is_resource_column(str(group_by), log.conventions)
        ):
            raise UserError(
                f"`group_by` names {group_by!r}, which the log does not have. Its attributes are "
                f"{format_values(log.attributes) or 'none'}."
            )
        if column and (count := log.events[column].nunique()) > MAX_GROUP_COUNT:
            raise UserError(
                f"`group_by` takes at most {MAX_GROUP_COUNT:,} groups, but {column!r} has {count:,} values."
            )
        return cls(state, column)

    @property
    def group_quantity(self) -> str:
        quantity = f"{self.group_column}_events"
        return f"{self.group_column} (original)_events" if quantity in (TOTAL_EVENTS, RESOURCE_EVENTS) else quantity

    def count_observed(self, weeks: range) -> pd.DataFrame:
        """Count the log's totals in past `weeks`. A case's last event closes it with 1 - `open_probability`."""
        events = self._observed
        table = self._count(events, weeks, {RESOURCE_EVENTS: events["resource"]} | self._get_groups(events))
        changes = (events["is_arrival"] - events["is_end"]).groupby(events["week"].clip(weeks[0], weeks[-1] + 1)).sum()
        table.loc[BACKLOG, :] = changes.reindex(weeks, fill_value=0).cumsum()
        return table

    def count_observed_since(self, first_week: int, week_count: int) -> pd.DataFrame:
        """Return what a forecast at the start of `first_week` should have said. Its columns count from 0."""
        events, weeks = self._observed, range(first_week, first_week + week_count)
        start_weeks = self.state.timeline.repeat(events["week"].to_numpy()[self.state.timeline.starts])
        old_cases = to_open_case_rows(self._count(events[start_weeks < first_week], weeks, {}))
        return pd.concat([old_cases, self.count_observed(weeks)]).set_axis(range(week_count), axis=1)

    def count_simulated(self, events: pd.DataFrame, week_count: int) -> pd.DataFrame:
        """Count the totals of `events` from `Prefixes.sample_events`, except for the backlog.

        Where the events lack a resource or a group, each activity's count is divided as its recent events were.
        """
        events = events.assign(week=to_week_numbers(events["day"].to_numpy()).clip(0))
        known = {RESOURCE_EVENTS: events["resource"]} if "resource" in events else {}
        if self._is_group_constant:
            last_rows = self.state.timeline.last_rows[events["case"]]
            known[self.group_quantity] = pd.Series(self._observed["group"].array[last_rows], events.index)
        table = self._count(events, range(week_count), known)
        by_activity = select_quantity(table, TOTAL_EVENTS).droplevel("quantity")
        divided = {
            quantity: fractions.reindex(columns=by_activity.index, fill_value=0) @ by_activity
            for quantity, fractions in self._fractions.items()
            if quantity not in known
        }
        return pd.concat([table, pd.concat(divided, names=SERIES_KEY)]) if divided else table

    @cached_property
    def _observed(self) -> pd.DataFrame:
        state, timeline = self.state, self.state.timeline
        columns = {
            "week": to_week_numbers(state.event_days),
            "activity": timeline.activity,
            "resource": timeline.resource,
            "is_arrival": timeline.position == 1,
            "is_end": timeline.is_last * (1 - timeline.open_probability.astype(float)),
        }
        if self.group_column:
            codes, texts = get_latest_values(state.log.events[self.group_column], timeline.repeat(timeline.starts))
            if self._is_group_constant:
                codes = timeline.repeat(codes[timeline.last_rows])
            columns["group"] = pd.array(texts, TEXT)[codes]
        return pd.DataFrame(columns)

    @cached_property
    def _is_group_constant(self) -> bool:
        return self.group_column is not None and self.group_column in list_case_attributes(self.state)

    @cached_property
    def _fractions(self) -> dict[str, pd.DataFrame]:
        """By quantity, a table of groups x activities whose columns add up to 1."""
        rows = self.state.recent_rows
        events = self._observed.iloc[rows]
        weights = pd.Series(self.state.compute_recency_weights(rows, HALF_LIFE_DAYS), events.index)
        groups = {RESOURCE_EVENTS: events["resource"]} | self._get_groups(events)
        totals = {name: weights.groupby([group, events["activity"]]).sum() for name, group in groups.items()}
        return {
            name: (total / total.groupby(level=1).transform("sum")).unstack(fill_value=0)
            for name, total in totals.items()
        }

    def _get_groups(self, events: pd.DataFrame) -> dict[str, pd.Series]:
        return {self.group_quantity: events["group"]} if self.group_column else {}

    @staticmethod
    def _count(events: pd.DataFrame, weeks: range, groups: dict[str, pd.Series]) -> pd.DataFrame:
        is_included = events["week"].between(weeks[0], weeks[-1]).to_numpy()
        columns, tables = events["week"].to_numpy()[is_included] - weeks[0], {}
        for (quantity, _), name in ((ARRIVALS, "is_arrival"), (TOTAL_CLOSED, "is_end")):
            tables[quantity] = pd.DataFrame([np.bincount(columns, events[name][is_included], len(weeks))], [""], weeks)
        for quantity, group in ({TOTAL_EVENTS: events["activity"]} | groups).items():
            codes, names = group.array[is_included].factorize()
            counts = np.bincount(codes * len(weeks) + columns, minlength=len(names) * len(weeks))
            tables[quantity] = pd.DataFrame(counts.reshape(-1, len(weeks)), names, weeks)
        return pd.concat(tables, names=SERIES_KEY).astype(float)


def select_quantity(table: pd.DataFrame, *quantities: str) -> pd.DataFrame:
    """Return the rows of `quantities`, of which there may be none."""
    return table[table.index.isin(quantities, level="quantity")]


def to_open_case_rows(totals: pd.DataFrame) -> pd.DataFrame:
    """Give the closures and events of the open cases alone their own quantities."""
    names = {TOTAL_CLOSED[0]: CLOSED[0], TOTAL_EVENTS: EVENTS}
    return select_quantity(totals, *names).rename(names, level="quantity")
