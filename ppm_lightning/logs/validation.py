"""Checks of case ids and labels: rounded, missing or composite ids, and spellings that are nearly equal."""

import re
from collections import Counter
from typing import NoReturn

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.api.extensions import ExtensionArray

from ppm_lightning.errors import UserError
from ppm_lightning.formatting import format_count, format_values
from ppm_lightning.logs.cells import MAX_EXACT_FLOAT, Columns
from ppm_lightning.logs.columns import join_columns
from ppm_lightning.logs.matching import normalize_case_ids
from ppm_lightning.logs.numbers import ROUNDED_NUMBER
from ppm_lightning.logs.options import MAX_CASE_LENGTH
from ppm_lightning.logs.text import MISSING_WORDS, TEXT, as_list, normalize_name

_OBJECT_LIST = r"""^[\[{].+(?:,|['"] ['"]).+[\]}]$"""
_FLOAT_SUFFIX = re.compile(r"(?<![^+])(\d+)[.,]00?(?![^+])")
# These are also valid ids, so they are reported only for a case that is far longer than all others.
_AMBIGUOUS_IDS = {"na", "0", "-1"}
_NULL_IDS = pa.array(sorted(MISSING_WORDS | _AMBIGUOUS_IDS), pa.large_string())


def factorize_cases(table: Columns, names: list[str], notes: list[str]) -> tuple[np.ndarray, ExtensionArray]:
    """Return each row's case index, and the case ids in order of first appearance.

    4701.0 is the id 4701 if the log has both spellings, and no id has a non-zero fraction.
    """
    cases, ids = join_columns(table, names).array.factorize()
    for name in names:
        check_case_ids(name, ids if len(names) == 1 and table[name].dtype == TEXT else table[name].array)
    has_fraction = np.asarray(pc.match_substring_regex(pa.array(ids), r"\d[.,]\d"))
    fractional = as_list(ids[has_fraction]) if has_fraction.any() else []
    if fractional and all(map(_FLOAT_SUFFIX.search, fractional)):
        normalized = ids.copy()
        normalized[has_fraction] = [_FLOAT_SUFFIX.sub(r"\1", case) for case in fractional]
        codes, merged_ids = normalized.factorize()
        if len(merged_ids) < len(ids):
            spellings = ids[codes == np.bincount(codes).argmax()]
            notes.append(
                f"Merged {format_count(len(ids) - len(merged_ids), 'case id')} that {format_values(names)} spells both "
                f"as an integer and as a float, such as {format_values(spellings)}."
            )
            return codes[cases], merged_ids
    return cases, ids


def check_case_ids(name: str, ids: ExtensionArray) -> None:
    """Reject ids that were rounded, and cells that list several objects."""
    if ids.dtype.kind == "f" and (largest := pd.Series(ids).abs().max()) > MAX_EXACT_FLOAT:
        _raise_rounded_id(name, f"{largest:.15E}")
    if ids.dtype != TEXT:
        return
    cells = _select_matching(ids, r"\+")
    if len(cells) and len(rounded := cells[cells.str.fullmatch(ROUNDED_NUMBER)]):
        _raise_rounded_id(name, rounded.iloc[0])
    if len(lists := find_id_lists(ids)):
        raise UserError(
            f"The cell {lists.iloc[0][:60]!r} in {name!r} lists several objects, so this is an object-centric table.\n"
            "Flatten it to a row per event and object, or export it as OCEL 2 and set `data.object_type`."
        )


def find_id_lists(ids: ExtensionArray) -> pd.Series:
    """Return the text `ids` that list several objects."""
    if (cells := _select_matching(ids, r"[,;|[{]")).empty:
        return cells
    # "o1, o2" is a list if each part is also an id. "1,200" is one number.
    parts = cells.str.split(r"\s*[,;|]\s*", regex=True).explode().isin(ids).groupby(level=0).agg(["all", "size"])
    is_list = parts["all"] & (parts["size"] > 1) & ~cells.str.fullmatch(r"\d{1,3}(?:,\d{3})+")
    return cells[is_list | cells.str.match(_OBJECT_LIST)]


def _select_matching(ids: ExtensionArray, pattern: str) -> pd.Series:
    return pd.Series(ids[np.asarray(pc.match_substring_regex(pa.array(ids), pattern))])


def _raise_rounded_id(name: str, example: str) -> NoReturn:
    raise UserError(
        f"The case id {example!r} in {name!r} has been rounded, as spreadsheets do to long numbers, so different "
        "cases may share it.\nExport the log again, and keep the column as text."
    )


def check_cases(case_ids: ExtensionArray, lengths: np.ndarray, notes: list[str]) -> None:
    """Reject a case that is too long. Note empty cases, ids such as NULL, and ids that are nearly equal."""
    if lengths.max() > MAX_CASE_LENGTH:
        raise UserError(
            f"Case {case_ids[lengths.argmax()]!r} has {lengths.max():,} events, past the limit of "
            f"{MAX_CASE_LENGTH:,}. Check `data.case_column`, or remove that case."
        )
    if empty_count := int((lengths == 0).sum()):
        notes.append(f"Not counted: {format_count(empty_count, 'case')} with no completed event.")
    keys = pc.ascii_lower(pa.array(case_ids))
    for index in np.flatnonzero(pc.is_in(keys, _NULL_IDS)):
        is_outlier = len(lengths) > 2 and lengths[index] > 2 * np.delete(lengths, index).max()
        if case_ids[index].lower() not in _AMBIGUOUS_IDS or is_outlier:
            notes.append(
                f"The case id {case_ids[index]!r} looks like a missing value, and joins "
                f"{format_count(lengths[index], 'event')} into one case. If they are unrelated, remove their rows."
            )
    if pc.any(pc.match_substring_regex(keys, r"^(?:0|[\d.,]+[.,]0+$|\d{1,3}[ ,.]\d{3})")).as_py():
        keys = pc.replace_substring_regex(keys, r"^(\d{1,3})[ ,.](\d{3})(?:[ ,.](\d{3}))?$", r"\1\2\3")
        keys = pa.array(normalize_case_ids(pd.array(keys, TEXT)).array)
    if pc.count_distinct(keys).as_py() < len(keys):
        texts = pd.Series(pd.array(keys, TEXT))
        spellings = case_ids[(texts == texts[texts.duplicated().argmax()]).to_numpy()]
        notes.append(
            f"These case ids differ only in letter case or number format, and were kept apart: "
            f"{format_values(spellings, 3)}."
        )


def report_similar_labels(noun: str, cells: ExtensionArray, notes: list[str]) -> None:
    keys = {label: normalize_name(label.removesuffix(".0")) for label in as_list(cells.unique()[:10_000])}
    counts = Counter(keys.values())
    if similar := [label for label, key in keys.items() if key and counts[key] > 1]:
        notes.append(
            f"These {noun} differ only in letter case, spacing or punctuation, and were kept apart: "
            f"{format_values(sorted(similar, key=keys.__getitem__), 6)}."
        )
