"""`ppm forecast` and `ppm simulate`."""

import warnings
from pathlib import Path
from typing import Any

from ppm_lightning.cli.messages import get_log_name, shorten_path
from ppm_lightning.cli.output import Output, add_output_options
from ppm_lightning.cli.trained import TrainedCommand, build_prediction_parser
from ppm_lightning.console import print_message
from ppm_lightning.errors import StaleExportWarning
from ppm_lightning.formatting import format_count
from ppm_lightning.inference.planning.plan import compute_plan
from ppm_lightning.inference.planning.simulation import simulate_log
from ppm_lightning.inference.planning.state import ProcessState
from ppm_lightning.logs.write import LOG_WRITERS, write_table
from ppm_lightning.parser import Parser
from ppm_lightning.report.forecast import build_forecast_page, check_page_path, print_forecast
from ppm_lightning.training.summary import describe_log

_PAGE_SUFFIX, _XES_SUFFIX = ".html", ".xes"
_PLAN_OPTIONS = ("weeks", "interval", "group_by", "scenario", "deadline", "sla")


def run(command: str, arguments: list[str]) -> None:
    parsed, is_forecast = TrainedCommand(command, _build_parser(command), arguments), command == "forecast"
    options, data = parsed.options, parsed.open_log()
    default_name, other_suffix = ("forecast.csv", _PAGE_SUFFIX) if is_forecast else ("simulated.csv", _XES_SUFFIX)
    output = Output.from_command(parsed, data, default_name, [other_suffix])
    if not parsed.is_rank_zero:
        return
    model = parsed.load_model(data)
    describe_log(data.log, model.predictor.preprocessor)
    with warnings.catch_warnings(record=True) as caught:  # They are printed after the result.
        warnings.simplefilter("always", StaleExportWarning)
        state = model.predictor.read_state(data.log, as_of=options["as_of"], calendar=options["calendar"])
        if is_forecast:
            written = _write_forecast(state, options, output, get_log_name(data))
        else:
            written = _write_simulation(state, options, output)
    for message in dict.fromkeys(str(warning.message) for warning in caught):
        print_message(message)
    print_message(f"Wrote {written}, from {Path(model.name).name}.")


def _build_parser(command: str) -> Parser:
    parser = build_prediction_parser(command, has_deadlines=False)
    add = parser.add_argument
    add("--weeks", type=int, default=4, help="How many weeks to look ahead.")
    add("--scenario", help="A YAML file with arrival_factor, wait_factor, capacity_factor or capacity.")
    add("--calendar", help="A country, such as NL, on whose holidays the process is as quiet as on its quietest day.")
    if command == "forecast":
        add("--group_by", help="Also count the events by this attribute.")
        add("--deadline", type=float, help="The days after which a scenario counts a case as late.")
        add(
            "--sla", type=str | dict | None, help="The SLA by which a scenario counts late cases. By default the run's."
        )
        add_output_options(parser, "A .csv or .parquet file, which gets a page beside it; only the page as .html")
    else:
        add("--seed", type=int, default=0, help="The same seed gives the same log.")
        add_output_options(parser, "A .csv, .parquet or .xes file")
    return parser


def _write_forecast(state: ProcessState, options: dict[str, Any], output: Output, log_name: str) -> str:
    """Return the description of what was written."""
    page_path = output.path
    if page_path and page_path.suffix.lower() != _PAGE_SUFFIX:
        check_page_path(page_path := page_path.with_suffix(_PAGE_SUFFIX))
    plan, written = compute_plan(state, *(options[name] for name in _PLAN_OPTIONS)), []
    table = plan.to_table()
    if page_path is None or page_path != output.path:
        output.write(table)
        written.append(output.describe())
    if page_path:
        build_forecast_page(log_name, plan, table).write_html(page_path)
        written.append(str(shorten_path(page_path)))
    print_forecast(plan, table)
    return " and ".join(written)


def _write_simulation(state: ProcessState, options: dict[str, Any], output: Output) -> str:
    """Return the description of what was written."""
    events = simulate_log(state, options["weeks"], options["scenario"], options["seed"])
    if output.path and output.path.suffix.lower() == _XES_SUFFIX:
        write_table(events, output.path, LOG_WRITERS)
    else:
        output.write(events)
    counts = format_count(len(events), "event"), format_count(events["case_id"].nunique(), "case")
    return f"{' of '.join(counts)} to {output.describe()}"
