"""Matching a later export's values to a model's vocabularies, and rejecting an export that does not fit them."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ppm_lightning.errors import UserError
from ppm_lightning.formatting import format_values
from ppm_lightning.logs.numbers import as_numbers
from ppm_lightning.logs.text import MISSING_WORDS, TEXT, factorize_text

MIN_CASES = 20
"""With fewer cases, an export may consist of new values by chance."""
_MIN_UNKNOWN_ACTIVITIES = 3
# The groups are a number without its leading zeros and without trailing zeros after the decimal mark.
_PADDED_NUMBER = r"^0*([0-9]+)(?:[.,]0+|([.,][0-9]*[1-9])0*)?$"


def normalize_case_ids(ids: Iterable[str]) -> pd.Series:
    """Return the ids in a form that a spreadsheet does not change: 000123, 123 and 123.0 all give "123"."""
    texts = pa.array(pd.array(ids if hasattr(ids, "dtype") else list(ids), TEXT))
    return pd.Series(pd.array(pc.replace_substring_regex(texts, _PADDED_NUMBER, r"\1\2"), TEXT))


def match_values(values: Sequence[str], vocabulary: Iterable[str]) -> list[str]:
    """Replace each unknown value by the one entry of `vocabulary` that differs only in letter case or zero padding.

    "true" matches "TRUE", and "101" or "101.0" matches "0101". A value with no match, or several, is unchanged.
    """
    vocabulary = set(vocabulary)
    if vocabulary.issuperset(values):
        return list(values)
    by_key: dict[str, str | None] = {}
    for word in vocabulary:
        key = _normalize_value(word)
        by_key[key] = None if key in by_key else word
    return [value if value in vocabulary else by_key.get(_normalize_value(value)) or value for value in values]


def require_numbers(column: pd.Series, missing_words: Iterable[str] = ()) -> None:
    """Reject a numeric feature's column if it has more words than numbers, `missing_words` aside."""
    codes, texts = factorize_text(column)
    is_number = np.isfinite(as_numbers(texts))
    if is_number[:-1].all():
        return
    missing = MISSING_WORDS.union(word.casefold() for word in missing_words)
    is_word = ~is_number & np.array([text.casefold() not in missing for text in texts])
    if is_word[codes].sum() > is_number[codes].sum():
        examples = [texts[index] for index in np.flatnonzero(is_word)]
        raise UserError(
            f"The model reads {column.name!r} as numbers, but here it holds {format_values(examples, 4)}.\n"
            "Export the column as plain numbers, or fit a model on this kind of export."
        )


def require_known_activities(events: pd.DataFrame, vocabulary: Sequence[str]) -> None:
    """Reject mostly unknown activities. A few new ones are accepted, even if they make up a single case."""
    unknown, fraction = _find_unknown_values(events["activity"], vocabulary)
    if fraction > 0.5 and (len(unknown) >= _MIN_UNKNOWN_ACTIVITIES or events["case_id"].nunique() >= MIN_CASES):
        raise UserError(
            f"{fraction:.0%} of the events have an activity that the model does not know, such as "
            f"{format_values(unknown, 3)}. It knows {format_values(vocabulary, 3)}.\n"
            "Check `data.activity_column` and `data.encoding`, or fit a model on this kind of export."
        )


def require_known_values(
    column: pd.Series, case_ids: pd.Series, vocabulary: Sequence[str], unknown_in_training: float = 0.0
) -> None:
    """Reject a categorical column that is filled in at least `MIN_CASES` cases and has no value in `vocabulary`.

    `unknown_in_training` is the fraction of training values that were too rare for the vocabulary. Above 0.5, as for
    customer ids, a column of only new values is accepted.
    """
    unknown, fraction = _find_unknown_values(column, vocabulary)
    if fraction < 1 or unknown_in_training > 0.5 or not any(vocabulary):
        return
    if case_ids[(column.notna() & (column != "")).to_numpy()].nunique() >= MIN_CASES:
        raise UserError(
            f"The model knows none of the values of {column.name!r}, such as {format_values(unknown, 3)}. "
            f"It knows {format_values(filter(None, vocabulary), 3)}.\n"
            "Export the column as it was for training, or fit a model on this kind of export."
        )


def check_not_garbled(name: str, values: Iterable[str], vocabulary: set[str]) -> None:
    """Reject a value that is a vocabulary entry whose UTF-8 was decoded as cp1252, or whose accents were replaced."""
    suspects = [value for value in values if not value.isascii() or "?" in value]
    words = [word for word in vocabulary if not word.isascii()] if suspects else []
    originals = {word.encode().decode("cp1252", "replace").replace("\ufffd", "?"): word for word in words}
    originals |= {word.encode("ascii", "replace").decode(): word for word in words}
    for value in suspects:
        if word := originals.get(value.replace("\ufffd", "?")):
            raise UserError(
                f"The {name} {value!r} is {word!r} in the wrong encoding.\n"
                "Set `data.encoding` to this file's encoding, such as utf-8, or export it again."
            )


def _normalize_value(value: str) -> str:
    return re.sub(_PADDED_NUMBER, r"\1\2", unicodedata.normalize("NFKC", value)).casefold()


def _find_unknown_values(column: pd.Series, vocabulary: Sequence[str]) -> tuple[list[str], float]:
    """Return the unmatched values by descending frequency, and their fraction of the non-blank cells."""
    codes, texts = factorize_text(column)
    words = {*vocabulary, ""}
    if words.issuperset(texts):
        return [], 0.0
    counts = np.bincount(codes[codes >= 0], minlength=len(texts))
    matches = zip(match_values(texts, words), counts, strict=True)
    unknown = Counter({text: count for text, count in matches if text not in words})
    check_not_garbled(str(column.name), unknown, words)
    filled_count = counts[[text != "" for text in texts]].sum()
    return [text for text, _ in unknown.most_common()], float(unknown.total() / filled_count)
