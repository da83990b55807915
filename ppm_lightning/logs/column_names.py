"""Column names: the recognized names of each role, header detection, and unique attribute names."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache

from ppm_lightning.errors import UserError
from ppm_lightning.formatting import format_values
from ppm_lightning.logs.cells import Columns
from ppm_lightning.logs.options import ReadOptions
from ppm_lightning.logs.text import normalize_name

REQUIRED_ROLES = ("case", "activity", "timestamp")
MAX_HEADER_ROW, MAX_FOOTER_ROWS = 100, 20

END_NAMES = (
    "completetimestamp completetime completiontime completiontimestamp completiondate completedat timecomplete "
    "endtimestamp endtime enddate enddatetime"
)
START_NAMES = "starttimestamp starttime startdate startdatetime startedat start"
NEW_VALUE_NAMES = "tostring newstring newvalue tovalue to"
# Per role, groups of normalized names in descending priority: the XES key, the name in a converted log, then others.
ROLE_NAMES = {
    "case": [
        "caseconceptname",
        "caseid",
        "case casekey casenumber caseno casenr casename caseidentifier traceid trace processinstanceid instanceid",
    ],
    "activity": [
        "conceptname",
        "activity",
        "activityname activityen activitylabel eventname taskname",
        "task event eventtype action step activityid",
    ],
    "timestamp": [
        "timetimestamp",
        "timestamp",
        END_NAMES,
        "eventtime eventtimestamp datetime activitytime",
        "time date eventdate complete end",
        START_NAMES,
    ],
    "resource": [
        *("orgresource", "resource", "resourceid resourcename", "user username", "userid"),
        *("performer originator employee agent worker", "orggroup", "orgrole"),
    ],
    "lifecycle": ["lifecycletransition", "lifecycle"],
    "order": ["sorting", "sortkey", "sortorder sortindex eventorder activityorder"],
}
# The change histories of ServiceNow and Jira. These names are too generic to decide without evidence from the values.
TICKET_NAMES = {
    "case": [
        "issuekey incidentnumber ticketnumber documentkey",
        "issueid incidentid ticketid",
        *("number", "key", "issue incident ticket"),
    ],
    "activity": ["tostatus newstatus statusto tostate newstate", NEW_VALUE_NAMES, "incidentstate", "state status"],
    "timestamp": [
        "sysupdatedat sysupdatedon",
        "changedat changedon changed changedate changetime transitiondate transitiontime historycreated changecreated",
        "updated updatedat updatedon",
        "syscreatedon syscreatedat created createdat createdon createddate",
    ],
    "resource": ["assignmentgroup", "assignedto", "author authorname changedby sysupdatedby updatedby", "assignee"],
    "order": ["sysmodcount"],
}
_RESERVED_NAMES = {name for role in (*REQUIRED_ROLES, "resource") for name in ROLE_NAMES[role][:2]}
_HEADER_NAMES = {role: set(" ".join(ROLE_NAMES[role] + TICKET_NAMES[role]).split()) for role in REQUIRED_ROLES}


def deduplicate_names(names: Iterable[object]) -> list[str]:
    """Trim `names`, name blank ones by position, and number repeats as "name (2)"."""
    unique_names: dict[str, None] = {}
    for position, raw_name in enumerate(names, 1):
        base = name = str(raw_name).strip() or f"column {position}"
        count = 1
        while name in unique_names:
            count += 1
            name = f"{base} ({count})"
        unique_names[name] = None
    return list(unique_names)


def rename_reserved(names: Iterable[str]) -> list[str]:
    """Return attribute names that take no role when a converted log is read again."""
    return deduplicate_names(f"{name} (original)" if get_key(name) in _RESERVED_NAMES else name for name in names)


@lru_cache(4096)
def get_key(name: str) -> str:
    """Return the normalized name, without the number that `deduplicate_names` gives a repeat."""
    return normalize_name(re.sub(r" \(\d+\)$", "", name))


def get_requested_columns(role: str, options: ReadOptions) -> list[str]:
    names = getattr(options, f"{role}_column") or []
    return [names] if isinstance(names, str) else names


def rank_candidates(names: Iterable[str], groups: Sequence[str]) -> list[list[str]]:
    """Return the `names` in each of `groups`, such as `ROLE_NAMES[role]`. Groups without a match are omitted."""
    keys = {name: get_key(name) for name in names}
    matches = ([name for name, key in keys.items() if key in group] for group in map(str.split, groups))
    return list(filter(None, matches))


def require_unique_match(table: Columns, role: str, matches: list[str]) -> str:
    """Return the first of `matches`, provided that all have equal values."""
    if all(table[name].equals(table[matches[0]]) for name in matches[1:]):
        return matches[0]
    raise UserError(
        f"Any of {format_values(matches)} could be the {role} column. Choose one with `data.{role}_column`."
    )


def find_header(rows: Sequence[Sequence[str]], options: ReadOptions) -> tuple[int, tuple[int, int]]:
    """Return the header's index in `rows`, and its score (roles, filled cells) for comparing separators or sheets."""
    widths = [sum(bool(cell.strip()) for cell in row) for row in rows]
    scores, max_width = [], max(widths, default=0)
    requested = {role: set(map(normalize_name, get_requested_columns(role, options))) for role in REQUIRED_ROLES}
    role_keys = [requested[role] | _HEADER_NAMES[role] for role in REQUIRED_ROLES]
    for row, width in zip(rows, widths, strict=True):
        keys = set(map(normalize_name, row))
        role_count = sum(not keys.isdisjoint(names) for names in role_keys)
        # A single name counts only if it is `options.case_column`, and is not a label above a wider header.
        is_header = role_count > 1 or (not keys.isdisjoint(requested["case"]) and width >= max(max_width - 1, 2))
        scores.append((role_count, width) if is_header else (0, min(width, 3)))
    best_score = max(scores, default=(0, 0))
    return (scores.index(best_score) if scores else 0), best_score
