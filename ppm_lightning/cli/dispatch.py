"""The entry points of `ppm`. A command's module is imported only when that command runs."""

import argparse
import contextlib
import contextvars
import importlib
import io
import re
import sys
from collections.abc import Sequence

from ppm_lightning.cli.flags import format_flags
from ppm_lightning.console import use_message_formatter
from ppm_lightning.errors import UserError
from ppm_lightning.startup import is_embedded, suspend_gc

# On a CPU, torch reports a failed allocation as a plain RuntimeError.
_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|not enough memory|bad_alloc")
# Command: (its module in this package, its help text).
_COMMANDS = {
    "inspect": ("logs", "show what was understood of an event log"),
    "convert": ("logs", "write a log as clean CSV, Parquet or XES"),
    "fit": ("train", "train a model on a log, or resume a run"),
    "validate": ("train", "score a checkpoint on the validation cases"),
    "test": ("train", "score a checkpoint on the test cases, beside a baseline"),
    "predict": ("predict", "predict how running cases go on, as a table or a worklist page"),
    "forecast": ("forecast", "forecast arrivals, closures, backlog and workload by week, also under a scenario"),
    "simulate": ("forecast", "write one possible future of the whole process as an event log"),
    "serve": ("serve", "take events over HTTP, and serve predictions and the worklist live"),
    "backtest": ("train", "replay past exports of a log, and score the predictions for their open cases"),
    "export": ("export", "write a trained network as ONNX, with a description of its inputs"),
    "study": ("study", "compare backbones, task sets and MTO methods over logs and seeds"),
    "outcome": ("study", "compare deep and classical models of how cases end"),
    "report": ("report", "write an HTML report on a run, a study or an outcome comparison"),
}


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command in the caller's process, leaving its streams and garbage collector unchanged."""
    context = contextvars.copy_context()
    context.run(is_embedded.set, True)
    context.run(_run_command, list(sys.argv[1:] if arguments is None else arguments))


def run_script() -> None:
    """Run the command in `sys.argv`, in a process that does nothing else."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # A label outside the terminal's encoding must not stop a command.
        sys.stdout.reconfigure(errors="replace")
    _run_command(sys.argv[1:])


@use_message_formatter(format_flags)
def _run_command(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="ppm",
        description="Predict a running case's next activity, next event time, remaining time and outcome.",
        epilog="Try `ppm fit --data Demo`. `ppm COMMAND --help` lists a command's options.",
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (_, help_text) in _COMMANDS.items():
        commands.add_parser(name, help=help_text)
    command = parser.parse_args(arguments[:1] or ["--help"]).command
    try:
        with suspend_gc():
            module = importlib.import_module(f"ppm_lightning.cli.{_COMMANDS[command][0]}")
        if not any(argument.startswith("--print_config") for argument in arguments):
            module.run(command, arguments[1:])
            return
        config = io.StringIO()
        try:
            with contextlib.redirect_stdout(config):
                module.run(command, arguments[1:])
        finally:
            print(_redact_passwords(config.getvalue()), end="")
    except Exception as error:
        if (message := _format_error(error, command)) is None:
            raise
        print(f"Error: {message}", file=sys.stderr)
        raise SystemExit(1) from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None


def _format_error(error: Exception, command: str) -> str | None:
    """Return the message for an error that the user can correct, or None for a bug, which keeps its traceback."""
    from ppm_lightning.parser import OPTION_NAME, OptionError

    if _is_out_of_memory(error):
        return (
            "There is not enough memory for this command. Close other programs, use fewer cases or columns, or train "
            "with a smaller --data.batch_size or backbone."
        )
    if isinstance(error, OptionError):
        message, option_count = OPTION_NAME.subn(r"--\1", _redact_passwords(str(error)))
        return message if option_count else f"{message}\n`ppm {command} --help` lists the options."
    if isinstance(error, UserError):
        return format_flags(_redact_passwords(str(error)))
    if isinstance(error, OSError):  # Such as a full disk under TensorBoard's writer.
        return f"{error.filename or 'Cannot continue'}: {error.strerror or error}."
    return None


def _is_out_of_memory(error: BaseException | None) -> bool:
    """Follow `__cause__` too, since a reader reports any failure as a corrupt file."""
    if error is None:
        return False
    is_from_torch = isinstance(error, RuntimeError) and _OUT_OF_MEMORY.search(str(error)) is not None
    return isinstance(error, MemoryError) or is_from_torch or _is_out_of_memory(error.__cause__)


def _redact_passwords(text: str) -> str:
    """The parser echoes its input, in errors and in configs."""
    if "://" not in text:
        return text
    from ppm_lightning.logs.database import redact_password

    return re.sub(r"[a-zA-Z][\w+]+://\S+", lambda url: redact_password(url[0]), text)
