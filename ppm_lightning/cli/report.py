"""`ppm report`."""

import json
from pathlib import Path

from ppm_lightning.cli.run_files import check_test_files, format_retest_advice
from ppm_lightning.console import print_message
from ppm_lightning.errors import UserError
from ppm_lightning.models.checkpoint import CORRUPTION_ERRORS
from ppm_lightning.outcome import results as outcome_results
from ppm_lightning.parser import build_command_parser
from ppm_lightning.report.figures import use_report_style
from ppm_lightning.report.outcome import build_outcome_report
from ppm_lightning.report.page import Page
from ppm_lightning.report.run import build_run_report
from ppm_lightning.report.study import build_study_report
from ppm_lightning.study.results import Results
from ppm_lightning.study.storage import POINTER_FILE, open_storage
from ppm_lightning.training.run_directory import BEST


def run(command: str, arguments: list[str]) -> None:
    parser = build_command_parser(command)
    parser.add_argument("directory", type=Path, help="The directory of a run, a study or an outcome comparison.")
    parser.add_argument("--storage", type=str | None, help="The study's URL, on a machine that did not run it.")
    parser.add_argument("--name", type=str | None, help="The study's name in that storage, if it is not 'study'.")
    args = parser.parse_args(arguments)
    directory: Path = args.directory
    with use_report_style():
        if args.storage or (directory / POINTER_FILE).exists():
            page = _build_study_page(directory, args.storage, args.name)
        elif (directory / BEST).exists():
            page = _build_run_page(directory)
        else:
            raise UserError(
                f"{directory} holds no run and no study. Name a directory such as lightning_logs/version_0, "
                "or the --output of `ppm study` or `ppm outcome`."
            )
    print_message(f"Wrote {page.write(directory)}, and its tables in {directory / 'tables'}.")


def _build_run_page(directory: Path) -> Page:
    check_test_files(directory)
    try:
        return build_run_report(directory)
    except UserError:
        raise
    except (*CORRUPTION_ERRORS, ValueError) as error:
        reason = f"a file lacks a column or a value, or has a wrong one ({error!r})"
        raise UserError(f"Cannot report on {directory}: {reason}.\n{format_retest_advice(directory)}") from error


def _read_pointer(path: Path) -> dict[str, str]:
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is damaged. Run the study's command again, which rewrites it.") from error


def _build_study_page(directory: Path, address: str | None, name: str | None) -> Page:
    pointer = _read_pointer(directory / POINTER_FILE)
    name = name or pointer.get("name", "study")
    with open_storage(directory, address or pointer.get("storage"), name, create=False) as storage:
        trials, metadata = storage.load_trials(), storage.record.user_attrs
    if metadata.get("kind", {}).get("outcome"):
        return build_outcome_report(name, outcome_results.write_results(trials, directory), metadata)
    results = Results(trials, metadata)
    page = build_study_report(name, results)
    results.write(directory)
    return page
