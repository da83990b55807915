"""Parsing of localized numbers: 1,234.5 or 1.234,5 or € 1 234,50 or 1200 EUR."""

import re
from collections.abc import Iterable

import numpy as np
import pandas as pd

AMBIGUOUS_NUMBER = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
"""The only spelling whose value depends on the column's decimal mark: 4.741 is 4741 among German amounts."""
ROUNDED_NUMBER = r"\d(?:[.,]\d{1,8})?[eE]\+\d\d"
"""A long integer that a spreadsheet has rounded, such as 4.51E+11."""

_FULL_WIDTH = {ord(sign) + 0xFEE0: sign for sign in "0123456789.,+-"}
_SYMBOLS = {**str.maketrans("\u2212", "-", " \xa0\u202f'\u2019€$£¥₹%"), **_FULL_WIDTH}
_CURRENCY = "|".join(
    "EUR USD GBP CHF JPY CNY RMB INR CAD AUD NZD SEK NOK DKK PLN CZK HUF RON TRY RUB UAH BRL MXN ARS CLP COP ZAR "
    "SGD HKD KRW TWD THB IDR MYR AED SAR ILS Euro euro eur usd gbp chf kr zł Kč".split()
)
_WITH_CURRENCY = re.compile(rf"(?:{_CURRENCY})([-+]?[\d.,]+)|([-+]?[\d.,]+-?)(?:{_CURRENCY})")
_ACCOUNTING_NEGATIVE = re.compile(r"([\d.,]+)-|\(([\d.,]+)\)")
_OTHER_MARK = {".": ",", ",": "."}
# Per decimal mark, the numbers that can be written with it. India groups by hundreds above the first thousand.
_PATTERNS = {
    mark: re.compile(
        rf"[-+]?(?:[1-9]\d{{0,2}}(?:[{group}]\d{{2,3}})*[{group}]\d{{3}}|\d*)(?:[{mark}]\d*)?(?:[eE][-+]?\d+)?"
    )
    for mark, group in _OTHER_MARK.items()
}


def as_numbers(texts: Iterable[str], stored_mark: str | None = None) -> np.ndarray:
    """Parse one column's `texts`. A missing, invalid or infinite value is NaN.

    `stored_mark` is the training log's decimal mark. It applies unless `texts` unambiguously use the other one.
    """
    stripped = [_strip_symbols(text) for text in texts]
    mark = _select_mark(stripped, stored_mark)
    normalized = [_normalize_marks(text, mark) if "," in text or "." in text else text for text in stripped]
    numbers = pd.to_numeric(np.array(normalized, object), "coerce")
    return np.where(np.isfinite(numbers), numbers, np.nan)


def infer_decimal_mark(texts: Iterable[str]) -> str:
    """Return "." or ",", or "" if all numbers are integers without a mark."""
    return _select_mark([_strip_symbols(text) for text in texts], None)


def is_numeric_column(codes: np.ndarray, texts: list[str]) -> bool:
    """Return True if at least 90% of the non-blank cells are numbers. `codes, texts` come from `factorize_text`."""
    filled_count = np.array([text != "" for text in texts])[codes].sum()
    return bool(filled_count and np.isfinite(as_numbers(texts))[codes].sum() >= 0.9 * filled_count)


def _strip_symbols(text: str) -> str:
    text = text.translate(_SYMBOLS)
    if text[:1].isdigit() and text[-1].isdigit():
        return text
    if amount := _WITH_CURRENCY.fullmatch(text):
        text = amount[1] or amount[2]
    negative = _ACCOUNTING_NEGATIVE.fullmatch(text)
    return f"-{negative[1] or negative[2]}" if negative else text


def _select_mark(texts: list[str], stored_mark: str | None) -> str:
    marked = [text for text in texts if ("," in text or "." in text) and len(text) > 1]
    ambiguous = list(filter(AMBIGUOUS_NUMBER.fullmatch, marked))
    unambiguous = set(marked).difference(ambiguous)
    used_marks = [mark for mark, pattern in _PATTERNS.items() if any(map(pattern.fullmatch, unambiguous))]
    if len(used_marks) == 1:
        return used_marks[0]
    if stored_mark:
        return stored_mark
    if used_marks:
        return "."
    if stored_mark == "" or not ambiguous:
        return ""
    # Programs write decimal points, but never 1.200 beside 950.
    has_padded_point = any("." in text and text.endswith("0") for text in ambiguous)
    return "," if has_padded_point and any(text.lstrip("-").isdigit() for text in texts) else "."


def _normalize_marks(text: str, mark: str) -> str:
    if not mark and AMBIGUOUS_NUMBER.fullmatch(text):
        return text.replace(".", "").replace(",", "")
    for candidate in ".," if mark == "." else ",.":
        if _PATTERNS[candidate].fullmatch(text):
            return text.replace(_OTHER_MARK[candidate], "").replace(",", ".")
    return ""
