"""What `ppm predict`, `forecast`, `simulate` and `serve` share. It does not import Lightning."""

import json
import os
import re
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

import pandas as pd

from ppm_lightning.cli.arguments import CommandLine
from ppm_lightning.cli.messages import (
    CHECKPOINT_HELP,
    INTERVAL_HELP,
    make_missing_checkpoint_error,
    print_stored_config,
)
from ppm_lightning.cli.run_files import read_scores
from ppm_lightning.data.options import DataOptions
from ppm_lightning.data.splits import SplitOptions
from ppm_lightning.errors import UserError
from ppm_lightning.parser import Parser, build_command_parser
from ppm_lightning.report.worklist.snapshot import TrainedModel
from ppm_lightning.training.config import VERSION_KEY, RunConfig
from ppm_lightning.training.devices import choose_device
from ppm_lightning.training.options import flatten_config
from ppm_lightning.training.run_directory import BEST, OPEN_CASE_SCORES, REFIT, find_checkpoint
from ppm_lightning.training.stored_run import StoredRun

_PREDICT_KEYWORDS = "as_of interval deadline sla calendar keep_columns alarm_cost miss_cost anomalies".split()
_TRAINING_DATA_OPTIONS = {"attributes", "batch_size", "keep_decided", "outcome", *vars(SplitOptions())}
_UNLISTED_OPTION = re.compile(
    rf"data(\.(class_path|init_args.*|{'|'.join(_TRAINING_DATA_OPTIONS)}))?|(model|mto|optimizer|lr_scheduler)(\..*)?"
)
_RUN_CONFIG_KEYS = {VERSION_KEY, *(field.name for field in fields(RunConfig))}
_DESCRIPTION = (
    "Name a log with --data.path FILE or --data NAME; by default it is the run's. If the run used classes of your own, "
    "name them again with --model.backbone, --model.tasks or --data. A --config file's training options are ignored."
)


def build_prediction_parser(command: str, has_deadlines: bool = True) -> Parser:
    """Build the parser of the options that these commands share."""
    parser = build_command_parser(command)
    parser.usage, parser.description = "%(prog)s --ckpt_path RUN [options]", _DESCRIPTION
    parser.allow_abbrev = False  # An override is recognized by its full name.
    add = parser.add_argument
    add("--ckpt_path", type=str | None, help=CHECKPOINT_HELP)
    add("--as_of", help="The time to predict at: a timestamp, or 'now'. By default, the log's last timestamp.")
    if command != "simulate":
        add("--interval", type=float, default=0.8, help=INTERVAL_HELP)
    if has_deadlines:
        add("--deadline", help="Add the probability of being late: the days that a case may last, a time, or a column.")
        add(
            "--sla",
            type=str | dict | None,
            help="An SLA file, which sets the deadlines. By default the run's; or none.",
        )
        add("--calendar", help="A country, such as NL, whose holidays delay cases and do not count towards a deadline.")
        add("--keep_columns", type=list[str | int] | str | None, help="Columns to copy, such as '[priority,team]'.")
        add("--alarm_cost", type=float | None, help="The cost of acting on a case. It adds the column alarm.")
        add("--miss_cost", type=float | None, help="The cost of a missed deadline, or else of a positive outcome.")
        add("--anomalies", action="store_true", help="Score how unusual each case's events are, and name the reason.")
    add("--trainer.accelerator", type=str, default="auto", help="auto, cpu or cuda.")
    add("--trainer.devices", type=int | list[int] | str, default=1, help="The index of the GPU, such as '[1]'.")
    group = parser.add_argument_group("How to read the log (by default, as in training)")
    group.add_argument("--data.path", type=str | None, help="The log's file, or a database URL with --data.query.")
    group.add_class_arguments(DataOptions, "data", as_group=False, instantiate=False, skip=_TRAINING_DATA_OPTIONS)
    return parser


class TrainedCommand:
    """A parsed command line. The checkpoint supplies the `data` options that the user does not set.

    Attributes:
        stored: The checkpoint.
        options: All options of the command.
        overrides: The options that the user has set.
        predict_kwargs: The options that are keywords of `Predictor.predict` and that the command has.
    """

    def __init__(self, command: str, parser: Parser, arguments: list[str]) -> None:
        self._line = line = CommandLine(arguments)
        defaults = flatten_config(parser.get_defaults())
        unlisted_options, arguments = line.extract_options(_UNLISTED_OPTION.fullmatch)
        options = line.config_options | unlisted_options
        # Training options bypass the parser. `StoredRun` compares those of the model with the checkpoint's.
        unparsed = {
            name: value
            for name, value in options.items()
            if name not in defaults and name.partition(".")[0] in _RUN_CONFIG_KEYS
        }
        config = {name: value for name, value in options.items() if name not in unparsed}
        if line.checkpoint_path:
            arguments = [argument for argument in arguments if not argument.startswith("--print_config")]
        parsed = flatten_config(parser.parse_args([f"--config={json.dumps(config, default=str)}", *arguments]))
        if not line.checkpoint_path:
            raise make_missing_checkpoint_error(command)
        self.stored = StoredRun.open(self.find_checkpoint())
        self.options, self.overrides = parsed, line.select_overrides(parsed) | unparsed
        self.predict_kwargs = {name: parsed[name] for name in _PREDICT_KEYWORDS if name in parsed}
        if parsed.get("deadline") not in (None, line.config_options.get("deadline")) and "sla" in line.config_options:
            self.predict_kwargs["sla"] = None  # --deadline overrides a config file's SLA.
        if line.prints_config:
            print_stored_config(self.stored, self.overrides)

    @property
    def is_rank_zero(self) -> bool:
        """False in the other processes of a launcher such as torchrun or srun, which must write nothing."""
        return os.environ.get("RANK", os.environ.get("SLURM_PROCID", "0")) == "0"

    def find_checkpoint(self) -> Path:
        return find_checkpoint(str(self._line.checkpoint_path), REFIT, BEST)

    def open_log(self, stored: StoredRun | None = None, **overrides: Any) -> Any:
        """Return the source of the log that the user names, or else of the run's."""
        return (stored or self.stored).open_log(self.overrides | overrides, self._line.classes)

    def load_model(self, data: Any, stored: StoredRun | None = None) -> TrainedModel:
        """Load the model, which reads logs with the options of `data`."""
        stored = stored or self.stored
        path, directory = stored.path, stored.run_directory
        assert path
        device = choose_device(self.options["trainer.accelerator"], self.options["trainer.devices"])
        scores: dict[str, float] = {}
        if directory and path in (directory / BEST, directory / REFIT):
            # Predictions do not depend on the scores, so a missing or damaged file is skipped.
            with suppress(OSError, ValueError, TypeError):
                stored_scores = dict(json.loads((directory / OPEN_CASE_SCORES).read_bytes()))
                scores = {name: float(score) for name, score in stored_scores.items()}
            with suppress(OSError, UserError):
                scores |= read_scores(directory)
        return TrainedModel(
            stored.load_predictor(self._line.classes, device).with_options(**vars(data.options)),
            name=f"{directory.name}/{path.name}" if directory else path.name,
            trained=pd.Timestamp(path.stat().st_mtime_ns, tz="UTC"),
            scores=scores,
        )
