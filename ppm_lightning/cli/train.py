"""`ppm fit`, `validate`, `test` and `backtest`."""

import argparse
import time
from dataclasses import fields
from pathlib import Path
from typing import Any

from jsonargparse import DefaultHelpFormatter
from lightning import Trainer
from lightning.pytorch.cli import LightningCLI

from ppm_lightning.atomic_io import check_output_is_not_input
from ppm_lightning.cli.arguments import CommandLine
from ppm_lightning.cli.messages import (
    CHECKPOINT_HELP,
    INTERVAL_HELP,
    get_log_name,
    make_missing_checkpoint_error,
    print_stored_config,
    shorten_path,
)
from ppm_lightning.console import print_message
from ppm_lightning.data import EventLogDataModule
from ppm_lightning.evaluation.censoring import write_open_case_scores
from ppm_lightning.evaluation.scoring import evaluate_module, make_changed_log_error
from ppm_lightning.formatting import format_count
from ppm_lightning.inference import Predictor
from ppm_lightning.logs.database import is_database_url
from ppm_lightning.models import MultiTaskModule
from ppm_lightning.tasks import Outcome
from ppm_lightning.training.config import RunConfig
from ppm_lightning.training.job import Job
from ppm_lightning.training.options import CLASS_OPTIONS, flatten_config, get_builtin_choices, get_group
from ppm_lightning.training.parser import RunParser
from ppm_lightning.training.refit import start_refit
from ppm_lightning.training.run_directory import BEST, LAST, METRICS, REFIT, TEST_PREDICTIONS, find_checkpoint
from ppm_lightning.training.stored_run import StoredRun
from ppm_lightning.training.summary import describe_log
from ppm_lightning.training.train import train
from ppm_lightning.training.trainer import is_global_zero, suppress_warnings

_DESCRIPTION = (
    "Name a log with --data.path FILE or --data NAME; `--data.help Demo` lists the options for reading and "
    "splitting it. Every argument of Lightning's Trainer works as --trainer.NAME."
)
_LISTED_TRAINER_OPTIONS = ("max_epochs", "default_root_dir", "accelerator", "devices", "strategy", "precision")


def run(command: str, arguments: list[str]) -> None:
    suppress_warnings()
    if command == "backtest":
        _run_backtest(CommandLine(arguments))
    else:
        RunCLI(command, CommandLine(arguments))


class RunCLI(LightningCLI):
    """Parses and runs `fit`, `validate` or `test`. A checkpoint supplies the options that the user does not set."""

    def __init__(self, command: str, line: CommandLine) -> None:
        self.command, self.line = command, line
        self.stored: StoredRun | None = None
        super().__init__(
            MultiTaskModule,
            EventLogDataModule,
            seed_everything_default=RunConfig.seed_everything if command == "fit" else False,
            parser_class=RunParser,
            parser_kwargs={"prog": "ppm", "formatter_class": _HelpFormatter, command: {"description": _DESCRIPTION}},
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def subcommands(self) -> dict[str, set[str]]:  # type: ignore[override]
        # Building a parser takes 0.1 s, so only the selected command gets one.
        skipped = {"model", "train_dataloaders", "val_dataloaders", "dataloaders", "datamodule", "ckpt_path"}
        return {self.command: skipped | {"weights_only", "verbose"}}

    def add_core_arguments_to_parser(self, parser: Any) -> None:
        add = parser.add_argument
        add("--ckpt_path", type=str | None, help=CHECKPOINT_HELP)
        if self.command != "fit":
            add("--suffix", action="store_true", help="Also predict the rest of each case.")
            add("--interval", type=float, default=0.8, help=INTERVAL_HELP)
        if self.command == "test":
            add("--output", type=str | None, help="The directory for the scores. By default, the run directory.")
        parser.add_run_options()

    def parse_arguments(self, parser: Any, args: Any) -> None:
        if path := self.line.checkpoint_path:
            self.stored = StoredRun.open(find_checkpoint(path, LAST if self.command == "fit" else BEST))
        self.config = self.line.parse(parser, self.command, self.stored.options if self.stored else None)
        # Given the path, LightningCLI would import the classes that the checkpoint names.
        self.config.pop(f"{self.command}.ckpt_path")

    def instantiate_classes(self) -> None:
        self.options = flatten_config(self.config[self.command])
        self.overrides = self.line.select_overrides(self.options)
        self.config_init, self.model, self.datamodule = self.config, None, None
        self.trainer: Any = Trainer  # Each command builds its trainer once it knows the run directory.
        if self.stored and self.line.prints_config:
            print_stored_config(self.stored, self.overrides)

    def fit(self, **_: Any) -> None:
        start_time, stored = time.perf_counter(), self.stored
        if stored:
            job = stored.build_resumed_job(self.options, self.overrides, self.line.classes)
        else:
            job = Job.from_config(RunConfig.from_options(self.options))
        with start_refit(job) as finish_refit:
            result = train(job, run_directory=stored.run_directory, resume_from=stored.path) if stored else train(job)
            _print_on_rank_zero(f"Trained to epoch {result.epoch_count} in {time.perf_counter() - start_time:.1f} s.")
            if result.best_epoch >= 0:
                _print_on_rank_zero(f"Best validation loss: {result.best_loss:.4f}, in epoch {result.best_epoch + 1}.")
            _print_outcome_threshold(job.module)
            if not result.best_path:
                return
            if is_global_zero():
                write_open_case_scores(Predictor.from_module(job.module), job.data.log, result.best_path.parents[1])
            if job.config.refit:
                _print_on_rank_zero("Training the model that predicts, on all cases.")
                path = result.save_checkpoint(REFIT, finish_refit(result).snapshot())
                _print_on_rank_zero(
                    f"Wrote {path.name}. To use it: ppm predict --ckpt_path {shorten_path(path.parents[1])}"
                )
        _print_on_rank_zero(f"Next: ppm test --ckpt_path {shorten_path(result.best_path)}")

    def validate(self, **_: Any) -> None:
        self._score_checkpoint("validation")

    def test(self, **_: Any) -> None:
        self._score_checkpoint("test")

    def _score_checkpoint(self, partition: str) -> None:
        from ppm_lightning.report.console import print_scores

        stored, options = self.stored, self.options
        if stored is None:
            raise make_missing_checkpoint_error(self.command)
        stored.check_sla(self.overrides)
        data = stored.build_data_module(self.overrides, self.line.classes)
        module = stored.load_module(self.line.classes)
        assert module.preprocessor
        is_training_log = data.is_training_log(module.preprocessor)
        if not (is_training_log or self.overrides.keys() & {"data", "data.path"}):
            raise make_changed_log_error(data)
        predicting_path = find_checkpoint(str(self.line.checkpoint_path), REFIT, BEST)
        refit = None
        if not is_training_log and predicting_path != stored.path:
            refit = StoredRun.open(predicting_path).load_module(self.line.classes)
        trainer_options = get_group(options, "trainer.")
        result = evaluate_module(
            module, data, partition, trainer_options, options["suffix"], options["interval"], refit=refit
        )
        if not is_global_zero():
            return
        prefix, label = "test" if partition == "test" else "val", partition if is_training_log else "new"
        describe_log(data.log, module.preprocessor)
        print_message(
            f"Scored {result.scores[f'{prefix}/prefixes']:,} prefixes of {len(result.dataset):,} {label} cases."
        )
        print_scores(result.scores, prefix, module.task_names, options["interval"])
        if (positive_count := result.scores.get(f"{prefix}/outcome/positive_cases")) is not None:
            print_message(f"The outcome's scores rest on {format_count(int(positive_count), 'positive case')}.")
        _print_outcome_threshold(module)
        if result.monitoring:
            print_message(f"That check is of {predicting_path.name}.")
        if partition == "test":
            directory = Path(options["output"] or _get_scores_directory(stored, data, is_training_log)).expanduser()
            result.write(directory, data.path)
            print_message(f"Wrote {shorten_path(directory / METRICS)} and {TEST_PREDICTIONS}.")


def _run_backtest(line: CommandLine) -> None:
    from ppm_lightning.evaluation.backtest import CASES, WORKLISTS, run_backtest
    from ppm_lightning.evaluation.forecast_backtest import FORECASTS
    from ppm_lightning.evaluation.worklist import WorklistOptions
    from ppm_lightning.report.backtest import build_backtest_report, print_backtest
    from ppm_lightning.report.figures import use_report_style

    parser = RunParser(prog="ppm backtest", description=_DESCRIPTION, formatter_class=_HelpFormatter)
    add = parser.add_argument
    add("-c", "--config", action="config", help="A YAML file of options.")
    add("--output", default="lightning_logs/backtest", help="The directory for the results.")
    add("--moments", type=int, default=3, help="The number of past cutoff times to replay.")
    add("--interval", type=float, default=0.8, help=INTERVAL_HELP)
    add("--deadline", help="Score the worklist: the days that a case may last, a time, or a column. Or give --sla.")
    add("--calendar", help="A country, such as NL, whose holidays delay cases and do not count towards --deadline.")
    add("--top", type=int | None, help="The cases to take from each worklist. By default 50, or half of the list.")
    add("--group_by", help="Also give the scores for each value of this column.")
    add("--alarm_cost", type=float | None, help="The cost of acting on a case.")
    add("--miss_cost", type=float | None, help="The cost of a missed deadline, or else of the positive outcome.")
    parser.add_seed_option()
    parser.add_run_options()
    options = flatten_config(line.parse(parser))
    job, output_directory = Job.from_config(RunConfig.from_options(options)), Path(options["output"]).expanduser()
    for name in (CASES, WORKLISTS, FORECASTS):
        check_output_is_not_input(output_directory / name, job.data.path, job.data.options.case_table)
    worklist_options = {field.name: options[field.name] for field in fields(WorklistOptions)}
    result = run_backtest(job, options["moments"], options["interval"], _print_on_rank_zero, **worklist_options)
    if not is_global_zero():
        return
    result.write(output_directory)
    title = Path(path).name if (path := job.data.path) and not is_database_url(path) else options["data"]
    with use_report_style():
        report_path = build_backtest_report(title, result).write(output_directory)
    print_backtest(result)
    print_message(f"Wrote {report_path}, {CASES}{f', {WORKLISTS}' if result.worklist else ''} and {METRICS}.")


class _HelpFormatter(DefaultHelpFormatter):
    """Lists the built-in classes by name, and omits most of the trainer's forty options."""

    def add_usage(self, *args: Any, **kwargs: Any) -> None:
        """Omit the usage line, which would repeat every option."""

    def add_argument(self, action: argparse.Action) -> None:
        group, _, name = action.dest.partition(".")
        if action.dest in CLASS_OPTIONS:
            choices = ", ".join(sorted(get_builtin_choices(action.dest)))
            summary = f"One of {choices}" if choices else "Any of PyTorch's"
            action.metavar, action.help = "NAME", f"{summary}. --{action.dest}.help NAME lists its options."
        if group != "trainer" or name in _LISTED_TRAINER_OPTIONS:
            super().add_argument(action)


def _print_outcome_threshold(module: MultiTaskModule) -> None:
    for task in module.tasks:
        if isinstance(task, Outcome) and (description := task.describe_threshold()):
            _print_on_rank_zero(description)


def _get_scores_directory(stored: StoredRun, data: EventLogDataModule, is_training_log: bool) -> Path:
    """The run directory holds the scores of `best.ckpt` on the test cases. Other scores get a subdirectory."""
    assert stored.path
    if stored.run_directory and is_training_log and stored.path == stored.run_directory / BEST:
        return stored.run_directory
    return (stored.run_directory or stored.path.parent) / f"test_{stored.path.stem}_on_{get_log_name(data)}"


def _print_on_rank_zero(text: str) -> None:
    if is_global_zero():
        print_message(text)
