"""Parsing of localized numbers."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import load_weights
from hypothesis import given
from hypothesis import strategies as st

from ppm_lightning.logs.numbers import as_numbers, infer_decimal_mark

MARKS = [(",", "."), (".", ","), ("\xa0", ","), ("'", "."), ("", ","), ("", ".")]


def format_amount(number, marks, digits=2):
    return f"{number:,.{digits}f}".translate(str.maketrans(dict(zip(",.", marks, strict=True))))


@given(st.lists(st.integers(-(10**11), 10**11), min_size=1), st.sampled_from(MARKS), st.sampled_from(["", " €"]))
def test_amounts_with_cents(cents, marks, currency):
    amounts = [count / 100 for count in cents]
    assert as_numbers([format_amount(amount, marks) + currency for amount in amounts]) == pytest.approx(amounts)


@pytest.mark.parametrize(
    ("texts", "numbers"),
    [
        (["950", "1,200", "n/a", ""], [950, 1200, np.nan, np.nan]),
        (["950", "1.200"], [950, 1200]),
        (["1.234", "2.345.678"], [1234, 2345678]),
        (["1.234", "0,5"], [1234, 0.5]),
        (["1,234", "0,5"], [1.234, 0.5]),
        (["1,234", "0,125"], [1.234, 0.125]),
        (["950", "1.234", "1e3"], [950, 1.234, 1000]),
        (["1.200", "2.500"], [1.2, 2.5]),
        (["1.234", "1.5e3", "7,5"], [1.234, 1500, 7.5]),
    ],
)
def test_the_column_resolves_an_ambiguous_mark(texts, numbers):
    assert as_numbers(texts) == pytest.approx(numbers, nan_ok=True)


@pytest.mark.parametrize(
    ("first", "later", "numbers"),
    [
        (["1.234,50"], ["4.741", "4,741"], [4741, 4.741]),
        (["0.5"], ["950", "1.200", "4,741"], [950, 1.2, 4741]),
        (["950", "1200"], ["4.741", "4,741"], [4741, 4741]),
        (["1.234,50"], ["4.741", "0.5"], [4.741, 0.5]),
    ],
)
def test_the_first_export_decides_unless_a_later_one_shows_otherwise(first, later, numbers):
    assert as_numbers(later, infer_decimal_mark(first)) == pytest.approx(numbers)


def test_currencies_and_signs_are_read_but_codes_and_dates_are_not():
    amounts = ["1200 EUR", "USD 1,200.00", "1200-", "(1,200)", "\u22121200", "1,23,456.5", "\uff11\uff0e\uff15"]
    assert as_numbers(amounts).tolist() == [1200, 1200, -1200, -1200, -1200, 123456.5, 1.5]
    assert np.isnan(as_numbers(["INC 1200", "3rd", "14.03.2024", "1,2,3", ".", "inf"])).all()


@pytest.mark.slow
def test_a_german_export_trains_the_same_model(ppm, claims):
    log = pd.read_csv(claims)
    amounts = pd.Series(np.random.default_rng(0).lognormal(7, 1, 250).round(2)[pd.factorize(log["case_id"])[0]])
    log.assign(amount=amounts).to_csv("plain.csv", index=False)
    log.assign(amount=amounts.map(lambda x: format_amount(x, ".,") + " €")).to_csv("german.csv", sep=";", index=False)
    assert json.loads(ppm("inspect", "german.csv", "--json"))["attributes"]["amount"]["kind"] == "numeric"
    runs = [ppm.fit(".", f"--data.path={name}.csv", "--data.attributes=amount") for name in ("plain", "german")]
    assert torch.equal(*map(load_weights, runs))
