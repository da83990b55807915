import pandas as pd
import pytest
from helpers import make_log

from ppm_lightning.errors import UserError
from ppm_lightning.logs.matching import match_values, normalize_case_ids, require_known_activities, require_known_values

ACTIVITIES = ["Order", "Prüfung", "Ship"]


def make_events(*cases):
    return make_log({str(case): [(activity, 0) for activity in steps] for case, steps in enumerate(cases)})


def test_values_are_matched_only_if_unambiguous():
    vocabulary = ["TRUE", "0101", "7", "07", "12", "Pay", "PAY", "2.50", ""]
    expected = {"True": "TRUE", "101": "0101", "12.0": "12", "2.5": "2.50", "07": "07", "PAY": "PAY", "": ""}
    unmatched = ["007", "pay", "120", "new"]
    assert match_values([*expected, *unmatched], vocabulary) == [*expected.values(), *unmatched]


def test_case_keys_survive_a_spreadsheet():
    ids = ["000123", "123", "123.0", "123,00", "1230", "000", "A007", "1.5", "12345678901234567890"]
    keys = ["123", "123", "123", "123", "1230", "0", "A007", "1.5", "12345678901234567890"]
    assert normalize_case_ids(ids).tolist() == normalize_case_ids(pd.Series(ids, index=[5] * 9)).tolist() == keys


@pytest.mark.parametrize(
    ("cases", "message"),
    [
        ([["Call"]], None),
        ([["ORDER", "PRÜFUNG", "SHIP"]], None),
        ([["Order", "Ship", f"Größe {number}"] for number in range(30)], None),
        ([["Order", "PrÃ¼fung", "Ship"]], "'PrÃ¼fung' is 'Prüfung' in the wrong encoding"),
        ([["Order", "Pr\ufffdfung"]], "wrong encoding"),
        ([["Bestellen", "Packen", "Senden", "Ship"]], "75% .* such as 'Bestellen'"),
        ([["10"]] * 20, "100% .* such as '10'"),
    ],
)
def test_activities_must_fit_the_model(cases, message):
    if message is None:
        assert require_known_activities(make_events(*cases), ACTIVITIES) is None
        return
    with pytest.raises(UserError, match=message):
        require_known_activities(make_events(*cases), ACTIVITIES)


def test_a_column_of_only_new_values_is_rejected_in_a_large_file():
    log = make_events(*[["Order"]] * 20).assign(region="Nord")
    with pytest.raises(UserError, match="none of the values of 'region', such as 'Nord'"):
        require_known_values(log["region"], log["case_id"], ["N", "S"])
    require_known_values(log["region"].head(1), log["case_id"].head(1), ["N", "S"])
    require_known_values(log["region"], log["case_id"], ["N", "S"], unknown_in_training=0.9)
    require_known_values(log["region"], log["case_id"], ["NORD", "S"])
