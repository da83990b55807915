"""Reading a scenario file."""

import pytest
from helpers import write_file

from ppm_lightning.errors import UserError
from ppm_lightning.inference.planning.scenario import Scenario

NAMES = ["Receive info"], ["network", "007", "NO"]


@pytest.mark.parametrize(
    "text",
    [
        "arrival_factor: 1.3\nwait_factor: {Receive info: 0.5}\ncapacity: {'007': 40, 'NO': 2}",
        "\ufeff# Next month\r\nArrival Factor: '1.30'\r\n\r\n"
        "WAIT-FACTOR:\r\n  receive INFO : .5\r\ncapacity: {7: 4e1, NO: 2}",
    ],
)
def test_a_file_as_users_type_it(text):
    scenario = Scenario.load(write_file("scenario.yaml", text)).match_names(*NAMES)
    assert scenario == Scenario(1.3, {"Receive info": 0.5}, capacity={"007": 40, "NO": 2})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "there is no change"),
        ("arrivals_factor: 2", "Did you mean 'arrival_factor'"),
        ("arrival_factor: 30%", "For 30% more, write 1.3"),
        ("arrival_factor: 1,3", "got '1,3'"),
        ("arrival_factor: -1", "from 0 up to 100; got '-1'"),
        ("arrival_factor: nan", "got 'nan'"),
        ("capacity: {network: inf}", "got 'inf'"),
        ("capacity_factor: {network: 0}", "above 0"),
        ("capacity_factor: 0.5", "a number by name"),
        ("wait_factor: {Recieve: 2}", "names 'Recieve'.* activities are 'Receive info'"),
        ("capacity: {netwrk: 2}", "names 'netwrk'.* resources are 'network'"),
        ("capacity: {network: 2, NETWORK: 3}", "twice"),
    ],
)
def test_an_error_names_its_cause(text, message):
    with pytest.raises(UserError, match=message):
        Scenario.load(write_file("scenario.yaml", text)).match_names(*NAMES)
