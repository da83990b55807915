"""`ppm inspect` and `ppm convert`."""

import json
from dataclasses import fields
from pathlib import Path
from typing import Any

from ppm_lightning.atomic_io import check_output_is_not_input
from ppm_lightning.console import print_message
from ppm_lightning.logs import ReadOptions, read_log, write_log
from ppm_lightning.logs.catalog import NAMED_LOGS
from ppm_lightning.logs.process_map import draw_process_map
from ppm_lightning.logs.rules import Declaration
from ppm_lightning.logs.summary import print_summary, summarize_log
from ppm_lightning.logs.write import LOG_WRITERS, check_output_name
from ppm_lightning.parser import build_command_parser


def run(command: str, arguments: list[str]) -> None:
    parser = build_command_parser(command)
    parser.add_argument("log", help="An event log's file or database URL, the name of a public log, or Demo.")
    if command == "inspect":
        parser.add_argument("--json", action="store_true", help="Print JSON instead of text.")
        parser.add_argument("--map", type=Path | None, help="Draw the process map to this .png, .svg or .pdf file.")
    else:
        parser.add_argument("output", type=Path, help="The .csv, .parquet or .xes file to write.")
    parser.add_class_arguments(ReadOptions, "data", instantiate=False)
    if command == "inspect":
        parser.add_argument("--data.outcome", type=Declaration | None, help="Count the classes of this outcome rule.")
    args = parser.parse_args(arguments)
    named_log = NAMED_LOGS[args.log] if args.log in NAMED_LOGS and not Path(args.log).is_file() else None
    source = named_log.source() if named_log else args.log
    values = (named_log.defaults if named_log else {}) | {k: v for k, v in vars(args.data).items() if v is not None}
    options = ReadOptions(**{field.name: values[field.name] for field in fields(ReadOptions) if field.name in values})
    if command == "inspect":
        _inspect_log(source, options, values.get("outcome"), args)
    else:
        _convert_log(source, options, args.output)


def _inspect_log(source: Any, options: ReadOptions, outcome: Declaration | None, args: Any) -> None:
    log = read_log(source, options)
    summary = summarize_log(log, outcome)
    if args.json:
        print(json.dumps(summary, indent=2))
    else:
        print_summary(summary)
    if args.map:
        check_output_is_not_input(args.map, source)
        draw_process_map(log, args.map)


def _convert_log(source: Any, options: ReadOptions, output: Path) -> None:
    check_output_name(output, LOG_WRITERS)
    check_output_is_not_input(output, source, options.case_table)
    log = read_log(source, options)
    write_log(log, output)
    for note in log.notes:
        print_message(note)
    print_message(f"Wrote {log.events['case_id'].nunique():,} cases and {len(log.events):,} events to {output}.")
