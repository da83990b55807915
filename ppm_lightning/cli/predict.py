"""`ppm predict`."""

import warnings
from pathlib import Path

import pandas as pd

from ppm_lightning.cli.messages import get_log_name
from ppm_lightning.cli.output import Output, add_output_options
from ppm_lightning.cli.trained import TrainedCommand, build_prediction_parser
from ppm_lightning.console import print_message
from ppm_lightning.errors import StaleExportWarning, UserError
from ppm_lightning.formatting import format_count
from ppm_lightning.parser import Parser
from ppm_lightning.report.open_cases import print_open_cases
from ppm_lightning.report.worklist.page import write_worklist
from ppm_lightning.report.worklist.snapshot import Snapshot
from ppm_lightning.training.summary import describe_log

_WORKLIST_SUFFIX = ".html"


def run(command: str, arguments: list[str]) -> None:
    parsed = TrainedCommand(command, _build_parser(command), arguments)
    options, data = parsed.options, parsed.open_log()
    output = Output.from_command(parsed, data, "predictions.csv", [_WORKLIST_SUFFIX])
    worklist_path = output.path if output.path and output.path.suffix.lower() == _WORKLIST_SUFFIX else None
    if worklist_path and options["append"]:
        raise UserError(f"`append` needs a .csv or .parquet file or a database as `output`; got {worklist_path}.")
    if not parsed.is_rank_zero:
        return
    model, result = parsed.load_model(data), f"Wrote {output.describe()}"
    with warnings.catch_warnings(record=True) as caught:  # They are printed after the predictions.
        warnings.simplefilter("always", StaleExportWarning)
        if worklist_path:
            snapshot = Snapshot(model, data.log, parsed.predict_kwargs)
            table = snapshot.table
            write_worklist(snapshot, worklist_path, get_log_name(data), options["explain"])
        else:
            extras = {name: options[name] for name in ("only_open", "suffix", "explain")}
            table = model.predictor.predict(data.log, **parsed.predict_kwargs, **extras)
            if options["append"]:
                result = _append_rows(table, output)
            else:
                output.write(table)
    describe_log(data.log, model.predictor.preprocessor)
    print_open_cases(table, model.predictor.tasks, parsed.predict_kwargs)
    for message in dict.fromkeys(str(warning.message) for warning in caught):
        print_message(message)
    print_message(f"{result}, from {Path(model.name).name}.")


def _build_parser(command: str) -> Parser:
    parser = build_prediction_parser(command)
    add = parser.add_argument
    add("--only_open", action="store_true", help="Omit the finished cases.")
    add("--suffix", action="store_true", help="Also predict the rest of each case.")
    add("--explain", action="store_true", help="Add each open case's three main reasons.")
    add_output_options(parser, "A .csv or .parquet file, a worklist as an .html file")
    add("--append", action="store_true", help="Add the rows to the output, unless it has their as_of and case_id.")
    return parser


def _append_rows(table: pd.DataFrame, output: Output) -> str:
    """Return the start of the message about the result."""
    added_count = output.append(table)
    note = f" (it already had {len(table) - added_count:,} for this as_of)" if added_count < len(table) else ""
    return f"Added {format_count(added_count, 'row')} to {output.describe()}{note}"
