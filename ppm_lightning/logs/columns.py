"""Inference of column roles: case id, activity, timestamp, resource, lifecycle and order."""

import re
from collections.abc import Iterable, Sequence
from functools import reduce

import numpy as np
import pandas as pd

from ppm_lightning.errors import UserError
from ppm_lightning.formatting import format_values
from ppm_lightning.logs.cells import Columns, format_mixed_column, is_blank, is_varying, normalize_column
from ppm_lightning.logs.column_names import (
    REQUIRED_ROLES,
    ROLE_NAMES,
    TICKET_NAMES,
    deduplicate_names,
    get_requested_columns,
    rank_candidates,
    require_unique_match,
)
from ppm_lightning.logs.conventions import Conventions
from ppm_lightning.logs.options import ReadOptions
from ppm_lightning.logs.text import TEXT, as_text, normalize_name
from ppm_lightning.logs.timestamps.columns import add_time_parts, infer_timestamp_columns
from ppm_lightning.logs.timestamps.dates import DATE

Roles = dict[str, list[str]]
"""The source columns of each role."""


def split_columns(raw: pd.DataFrame) -> Columns:
    columns = (normalize_column(column) for _, column in raw.items())
    return dict(zip(deduplicate_names(raw.columns), columns, strict=True))


def select_attributes(raw: pd.DataFrame, table: Columns, excluded: Sequence[str]) -> Columns:
    """Return the columns of `table` that are not `excluded`. `table` is a row subset of `split_columns(raw)`."""
    attributes = {}
    for position, ((name, column), dtype) in enumerate(zip(table.items(), raw.dtypes, strict=True)):
        if name not in excluded:
            is_mixed = dtype == np.dtype(object) and pd.api.types.infer_dtype(raw.iloc[:, position]).startswith("mixed")
            attributes[name] = format_mixed_column(raw.iloc[:, position].loc[column.index]) if is_mixed else column
    return attributes


def select_unassigned(table: Columns, roles: Roles) -> Columns:
    assigned = {name for names in roles.values() for name in names}
    return {name: column for name, column in table.items() if name not in assigned}


def join_columns(table: Columns, names: list[str]) -> pd.Series:
    texts = [table[name] if table[name].dtype == TEXT else as_text(table[name]) for name in names]
    return reduce(lambda left, right: left + "+" + right, texts)


def infer_roles(table: Columns, options: ReadOptions, conventions: Conventions, notes: list[str]) -> Roles:
    """Return each role's columns: those in `options`, else those in `conventions`, else those with a known name."""
    roles: Roles = {}
    for role in ROLE_NAMES:
        names = _resolve_columns(table, role, get_requested_columns(role, options), conventions.columns.get(role, []))
        if names is not None:
            roles[role] = names
    ticket_roles: list[str] = []
    for role in [role for role in ROLE_NAMES if role not in roles]:
        unassigned = select_unassigned(table, roles)
        cases = join_columns(table, roles["case"]) if roles.get("case") else None
        candidates = rank_candidates(unassigned, ROLE_NAMES[role])
        if role == "timestamp":
            roles[role] = infer_timestamp_columns(unassigned, cases, options, notes)
        elif candidates:
            roles[role] = [require_unique_match(unassigned, role, candidates[0])]
        elif role in TICKET_NAMES and (role in REQUIRED_ROLES or ticket_roles):
            roles[role] = _infer_ticket_column(unassigned, role, cases)
        else:
            roles[role] = []
        if roles[role] and not candidates:
            ticket_roles.append(role)
    _check_required_roles(table, roles)
    if ticket_roles:
        assignments = (f"{format_values(roles[role])} as `data.{role}_column`" for role in ticket_roles)
        notes.append(f"Read a ticket history, with {', '.join(assignments)}. Set these options to override that.")
    roles["timestamp"] = add_time_parts(table, roles["timestamp"], options, conventions, notes)
    _compare_with_training(table, roles, options, conventions, notes)
    return {role: roles[role] for role in ROLE_NAMES if roles[role]}


def _infer_ticket_column(table: Columns, role: str, cases: pd.Series | None) -> list[str]:
    """Match `TICKET_NAMES`. A case column must repeat values, and an activity column must vary within a case."""

    def is_plausible(column: pd.Series) -> bool:
        if role == "case":
            return not column[~is_blank(column)].is_unique
        return role != "activity" or (cases is not None and is_varying(column, cases))

    for group in rank_candidates(table, TICKET_NAMES[role]):
        if matches := [name for name in group if is_plausible(table[name])]:
            return [require_unique_match(table, role, matches)]
    return []


def _resolve_columns(table: Columns, role: str, requested: list[str], stored: list[str]) -> list[str] | None:
    """Find the `requested` columns, or else the `stored` ones. Return None if the role must be inferred."""
    if requested == ["none"] and role not in REQUIRED_ROLES:
        return []
    expected = requested or stored
    matches = [_find_column(table, role, name) for name in expected]
    if expected and all(matches):
        return list(filter(None, matches))
    advice = f"Set `data.{role}_column` to one of {format_values(table)}."
    # A stored option may name a column that a later export, such as a converted log, has under its standard name.
    if requested and not _has_same_names(requested, stored):
        raise UserError(f"There is no column {requested[matches.index(None)]!r}. {advice}{_check_header(table)}")
    if expected and role in REQUIRED_ROLES and not _has_standard_name(table, role) and (requested or any(matches)):
        raise UserError(f"There is no column {expected[matches.index(None)]!r}, which the model's log had. {advice}")
    return None


def _has_same_names(names: list[str], other_names: list[str]) -> bool:
    return list(map(normalize_name, names)) == list(map(normalize_name, other_names))


def _has_standard_name(names: Iterable[str], role: str) -> bool:
    """Return True if one of `names` is the role's XES key, or its name in a converted log."""
    return any(normalize_name(name) in ROLE_NAMES[role][:2] for name in names)


def _find_column(table: Columns, role: str, name: str) -> str | None:
    if name in table:
        return name
    keys = ROLE_NAMES[role][:2] if _has_standard_name([name], role) else [normalize_name(name)]
    matches = [candidate for candidate in table if normalize_name(candidate) in keys]
    return require_unique_match(table, role, matches) if matches else None


def _check_required_roles(table: Columns, roles: Roles) -> None:
    if advice := _check_header(roles["timestamp"]):
        raise UserError(advice.strip())
    if not (missing := [role for role in REQUIRED_ROLES if not roles[role]]):
        return
    if any(name.lower().startswith("ocel:") for name in table):
        raise UserError(
            "This is an object-centric table (OCEL), which has no case ids. Flatten it on one object type, "
            "or export it as OCEL 2 and set `data.object_type`."
        )
    parameters = " and ".join(f"`data.{role}_column`" for role in missing)
    raise UserError(
        f"Found no {' and no '.join(missing)} column among {format_values(table)}."
        + (_check_header(table) or f"\nSet {parameters}.")
        + ("\nIf the fields were not split, set `data.separator`." if len(table) == 1 else "")
    )


def _check_header(names: Iterable[str]) -> str:
    """Return a message if one of the column `names` is a date, and "" otherwise."""
    dates = [name for name in names if DATE.match(name) or re.fullmatch(r"\d{5,}(\.\d+)?", name)]
    if not dates:
        return ""
    return f"\nThe first row holds {dates[0]!r}, so the file has no header. Add a row that names the columns."


def _compare_with_training(
    table: Columns, roles: Roles, options: ReadOptions, conventions: Conventions, notes: list[str]
) -> None:
    """Note the roles whose columns differ from `conventions.columns`, and reject a missing lifecycle column."""
    for role, stored in conventions.columns.items():
        names = roles.get(role) or stored
        if not _has_same_names(names, stored) and not _has_standard_name(names, role):
            notes.append(
                f"Read the {role} from {format_values(names)}, where the model's log had {format_values(stored)}."
            )
    # Without the lifecycle column, starts would be read as completions. A converted log has only completions.
    is_converted = {"case_id", "activity", "timestamp"}.issubset(table) or "time:timestamp" in table
    is_lost = conventions.lifecycle == "completions" and not roles["lifecycle"] and not is_converted
    if is_lost and options.lifecycle_column != "none":
        raise UserError(
            f"The model's log had the lifecycle column {format_values(conventions.columns.get('lifecycle', []))}, "
            "which this one lacks.\nExport it too, or set `data.lifecycle_column=none` if every row is a completion."
        )
