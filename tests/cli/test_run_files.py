"""The errors for a run's corrupt or re-saved files."""

import shutil
from pathlib import Path

import pytest
from helpers import write_file

from ppm_lightning.training.run_directory import OPEN_CASE_SCORES


@pytest.fixture(scope="module")
def tested_run(ppm, claims, tmp_path_factory):
    options = ["--data.outcome={contains: Pay claim}", "--model.tasks=[remaining_time, outcome]", "--refit=false"]
    run = ppm.fit(tmp_path_factory.mktemp("tested"), f"--data.path={claims}", *options, epochs=1)
    ppm("test", f"--ckpt_path={run}")
    return run


CORRUPTIONS = {
    "emptied": lambda text: "",
    "cut off": lambda text: text[: len(text) // 2],
    "UTF-16": lambda text: text.encode("utf-16"),
    "another file": lambda text: "[1]",
}
SPREADSHEET_EDITS = {
    "semicolons": lambda text: text.replace(",", ";"),
    "decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "TRUE": lambda text: text.replace(",true", ",TRUE").replace(",TRUE_", ",true_"),
    "a note among the numbers": lambda text: text.replace(",1,", ",first,"),
}


@pytest.mark.parametrize("name", ["test_predictions.csv", "metrics.json", "report_data.json", "checkpoints/last.ckpt"])
def test_a_report_names_the_file_that_is_damaged(ppm, tested_run, name):
    run = shutil.copytree(tested_run, Path("run"))
    original = (run / name).read_text("latin-1")
    for description, corrupt in (CORRUPTIONS | (SPREADSHEET_EDITS if name.endswith(".csv") else {})).items():
        write_file(run / name, corrupt(original))
        assert f"{Path(name)} is damaged" in ppm.run_and_expect_error("report", run), description
    assert not (run / "report.html").exists()


@pytest.mark.slow
def test_testing_again_repairs_a_run_that_lacks_a_column(ppm, tested_run):
    run = shutil.copytree(tested_run, Path("run"))
    predictions = run / "test_predictions.csv"
    write_file(predictions, predictions.read_text().replace("true_outcome", "truth"))
    assert "ppm test --ckpt_path run" in ppm.run_and_expect_error("report", run)
    ppm("test", f"--ckpt_path={run}")
    write_file(
        predictions, predictions.read_text().replace("\n", "\r\n").encode("utf-8-sig")
    )  # CRLF and a BOM are valid.
    assert "report.html" in ppm("report", run)


def test_a_damaged_metrics_file_does_not_stop_the_worklist(ppm, tested_run):
    run = shutil.copytree(tested_run, Path("run"))
    write_file(run / "metrics.json", '{"test/prefixes": "many"}')
    ppm("predict", f"--ckpt_path={run}", "--output=worklist.html")
    page = Path("worklist.html").read_text(encoding="utf-8")
    assert '"days_left/mae_days":' in page and '"many"' not in page  # The scores from `fit` remain.
    write_file(run / OPEN_CASE_SCORES, "[1")
    ppm("predict", f"--ckpt_path={run}", "--output=worklist.html")
    assert '"scores":{}' in Path("worklist.html").read_text(encoding="utf-8")


def test_a_damaged_pointer_to_a_study_is_named(ppm):
    write_file("study.json", '{"name": "stu')
    assert "study.json is damaged" in ppm.run_and_expect_error("report", ".")
