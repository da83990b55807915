import gzip
import zipfile

import pandas as pd
import pytest
from helpers import write_file

from ppm_lightning.logs import options


def test_entities_are_not_expanded(ppm):
    entities = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(9))
    path = write_file(
        "log.xes", f'<!DOCTYPE log [<!ENTITY e0 "ha">{entities}]><log><string key="a" value="&e9;"/></log>'
    )
    assert "DOCTYPE" in ppm.run_and_expect_error("inspect", path)


def test_deep_nesting(ppm):
    assert "limit of 64 levels" in ppm.run_and_expect_error(
        "inspect", write_file("log.xes", f"<log>{'<a>' * 10**5}{'</a>' * 10**5}</log>")
    )


def test_a_gzip_bomb(ppm):
    assert "expands past" in ppm.run_and_expect_error(
        "inspect", write_file("log.csv.gz", gzip.compress(b"0" * 2**24) * 20)
    )


def test_a_huge_plain_file(ppm):
    with write_file("log.csv", "").open("wb") as file:
        file.truncate(options.MAX_BYTES + 1)
    assert "4 GiB" in ppm.run_and_expect_error("inspect", "log.csv")


@pytest.mark.parametrize("members", [["log.csv"], ["[Content_Types].xml", "xl/worksheets/sheet1.xml"]])
def test_zip_archives_and_workbooks_count_what_they_unpack_to(ppm, monkeypatch, members):
    monkeypatch.setattr(options, "MAX_BYTES", 10_000)
    with zipfile.ZipFile("log.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for member in members:
            archive.writestr(member, "0" * 20_000)
    assert "larger than the limit" in ppm.run_and_expect_error("inspect", "log.zip")


def test_a_case_over_the_length_limit(ppm):
    pd.DataFrame({"case": ["all"] * 20_001, "activity": "a", "timestamp": "2023-01-01"}).to_parquet("log.parquet")
    assert "'all' has 20,001 events" in ppm.run_and_expect_error("inspect", "log.parquet")
