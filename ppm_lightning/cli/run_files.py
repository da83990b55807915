"""Validation of the files that `ppm test` wrote, which may have been truncated or resaved by a spreadsheet."""

import json
from pathlib import Path
from typing import Any

import pandas as pd

from ppm_lightning.errors import UserError
from ppm_lightning.evaluation.report_data import REPORT_DATA
from ppm_lightning.formatting import format_values
from ppm_lightning.logs.text import unescape_formulas
from ppm_lightning.models.checkpoint import read_checkpoint
from ppm_lightning.training.run_directory import BEST, METRICS, TEST_PREDICTIONS


def read_scores(run_directory: Path) -> dict[str, float]:
    scores = _read_json_object(run_directory / METRICS)
    if "test/prefixes" not in scores or not all(isinstance(score, int | float) for score in scores.values()):
        raise _build_damage_error(run_directory / METRICS, "it does not hold a run's scores")
    return scores


def check_test_files(run_directory: Path) -> None:
    """Raise UserError if a test file in `run_directory` is damaged. An untested run passes."""
    if not ((run_directory / METRICS).exists() and (run_directory / TEST_PREDICTIONS).exists()):
        return
    _check_predictions(run_directory / TEST_PREDICTIONS, read_scores(run_directory)["test/prefixes"])
    if (run_directory / REPORT_DATA).exists():
        _read_json_object(run_directory / REPORT_DATA)


def format_retest_advice(run_directory: Path) -> str:
    return f"Write the test's files again with: ppm test --ckpt_path {run_directory}"


def _check_predictions(path: Path, prefix_count: float) -> None:
    try:
        table = pd.read_csv(path, dtype=str, keep_default_na=False)
        numbers = table.filter(regex=r"^prefix_length$|_(days|probability)$")
        numbers.mask(numbers == "").astype(float)
    except ValueError as error:
        raise _build_damage_error(path, "it is not a CSV file in UTF-8, with commas and decimal points") from error
    if "prefix_length" not in table:
        raise _build_damage_error(path, "it has no column 'prefix_length' between commas")
    if len(table) != prefix_count:
        raise _build_damage_error(path, f"it has {len(table):,} rows, while {prefix_count:,} prefixes were scored")
    if "outcome" in table:  # A spreadsheet turns true into TRUE, which the report would count as another class.
        classes = read_checkpoint(path.parent / BEST)["preprocessor"]["labels"]["classes"]
        if unknown := set(unescape_formulas(table["outcome"])).difference(classes, [""]):
            raise _build_damage_error(path, f"the model has no outcome {format_values(sorted(unknown), 3)}")


def _read_json_object(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
    except ValueError as error:
        raise _build_damage_error(path, "it is not JSON in plain UTF-8") from error
    if not isinstance(content, dict):
        raise _build_damage_error(path, "it is not a JSON object")
    return content


def _build_damage_error(path: Path, reason: str) -> UserError:
    return UserError(
        f"{path} is damaged, or another program has saved it: {reason}.\n{format_retest_advice(path.parent)}"
    )
