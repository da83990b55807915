"""Running `ppm` without a new interpreter, whose imports take longer than most tests."""

import contextlib
import io
import multiprocessing
import os
import resource
import signal
import sys
from dataclasses import dataclass
from pathlib import Path

from ppm_lightning.cli import main
from ppm_lightning.study.workers import start_fork_server


@dataclass
class CommandResult:
    """A command's exit code, stdout and stderr."""

    code: int
    out: str
    err: str

    @property
    def output(self):
        return self.out + self.err


class Command:
    """The `ppm` command, in this process."""

    def attempt(self, *arguments):
        """Run a command, whatever its exit code."""
        out, err, code = io.StringIO(), io.StringIO(), 0
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            try:
                main([str(argument) for argument in arguments])
            except SystemExit as stop:
                code = stop.code or 0
        return CommandResult(code, out.getvalue(), err.getvalue())

    def __call__(self, *arguments):
        result = self.attempt(*arguments)
        assert result.code == 0, result.err
        return result.out

    def run_and_expect_error(self, *arguments):
        result = self.attempt(*arguments)
        assert result.code != 0
        assert len(result.err.splitlines()) <= 6, result.err
        return result.err

    def fit(self, root, *arguments, epochs=2):
        """Train for `epochs`, and return the run directory."""
        self("fit", *arguments, f"--trainer.default_root_dir={root}", f"--trainer.max_epochs={epochs}")
        return max((Path(root) / "lightning_logs").iterdir(), key=lambda run: int(run.name.split("_")[1]))


class BackgroundCommand:
    """A command in a child process. `max_file_bytes` sets its RLIMIT_FSIZE, which simulates a full disk."""

    def __init__(self, *arguments, max_file_bytes=None):
        start_fork_server("ppm_lightning.study.trial")
        context = multiprocessing.get_context("forkserver")
        self._streams, write_ends = zip(context.Pipe(duplex=False), context.Pipe(duplex=False), strict=True)
        process_arguments = list(map(str, arguments)), dict(os.environ), write_ends, max_file_bytes
        self.process = context.Process(target=_run_child, args=process_arguments)
        self.process.start()
        for end in write_ends:
            end.close()

    def send_signal(self, number):
        if self.process.is_alive():
            os.kill(self.process.pid, number)

    def finish(self, status=0):
        """Wait for the process, and assert its exit `status`."""
        self.process.join(300)
        assert self.process.exitcode is not None, "The command is still running after 300 s."
        result = CommandResult(self.process.exitcode, *map(_read_stream, self._streams))
        assert result.code == status and "Traceback" not in result.output, result.output
        return result

    def kill(self):
        self.process.kill()
        return self.finish(-signal.SIGKILL)


def _read_stream(stream):
    with open(stream.fileno(), closefd=False) as file:
        return file.read()


def _run_child(arguments, environment, streams, max_file_bytes):
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, stream in enumerate(streams, 1):
        os.dup2(stream.fileno(), descriptor)
    sys.stdout, sys.stderr = (open(descriptor, "w", buffering=1, closefd=False) for descriptor in (1, 2))  # noqa: SIM115
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job inherits SIG_IGN.
    if max_file_bytes:
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))
    main(arguments)
