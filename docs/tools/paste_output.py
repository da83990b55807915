"""Runs the manual's transcripts in an empty directory, and pastes their output into the pages.

In a `console` block, `$ ` starts a command, and in a `pycon` block, `>>> ` starts a statement. The lines after it are
its output. A code block that begins with a comment such as `# study.yaml` is saved as that file, and so is the text
after `$ cat FILE` if there is no such file yet.
"""

import contextlib
import io
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

DOCS = Path(__file__).absolute().parent.parent
TRANSCRIPTS = [
    ["analyst.md", "forecast.md", "simulation.md"],
    ["predictions.md", "backtest.md", "monitoring.md"],
    ["researcher.md"],
    ["logs.md"],
    ["outcome.md"],
]
"""The pages that share a working directory, in execution order."""

Ppm = Callable[..., str]
"""Runs `ppm` with these arguments, and returns its standard output."""


def fill_transcripts(page: str, ppm: Ppm) -> str:
    """Run the page's transcripts in the working directory, and return its text with their output."""
    names: dict[str, Any] = {}

    def run_block(block: re.Match[str]) -> str:
        language, text = block.groups()
        if file := re.match(r"# (\w+\.\w+)\n", text):
            Path(file[1]).write_text(text, encoding="utf-8")
        elif language == "console":
            text = _run_transcript(
                text, "$ ", lambda command, documented_output: _run_command(command, documented_output, ppm)
            )
        elif language == "pycon":
            text = _run_transcript(text, ">>> ", lambda statement, _: _run_statement(statement, names))
        return f"```{language}\n{text}```"

    return re.sub(r"```(\w+)\n(.*?)```", run_block, page, flags=re.DOTALL)


def _run_transcript(text: str, prompt: str, run_step_text: Callable[[str, str], str]) -> str:
    def run_step(step: re.Match[str]) -> str:
        output = run_step_text(step[1].replace("\\\n", ""), step[2])
        return prompt + step[1] + "\n" + "".join(line.rstrip() + "\n" for line in output.rstrip().splitlines())

    start = re.escape(prompt)
    return re.sub(rf"^{start}((?:.*\\\n)*.*)\n((?:(?!{start}).*\n)*)", run_step, text, flags=re.MULTILINE)


def _run_command(command: str, documented_output: str, ppm: Ppm) -> str:
    match shlex.split(command):
        case ["ppm", *arguments] | ["PYTHONPATH=.", "ppm", *arguments]:
            return ppm(*arguments)
        case ["cat", file]:
            if not Path(file).exists():
                Path(file).write_text(documented_output, encoding="utf-8")
            return Path(file).read_text(encoding="utf-8")
        case ["head", "-n", count, file]:
            return "\n".join(Path(file).read_text(encoding="utf-8").splitlines()[: int(count)])
    raise ValueError(f"A transcript has only `ppm`, `cat FILE` and `head -n COUNT FILE`; got {command!r}.")


def _run_statement(statement: str, names: dict[str, Any]) -> str:
    with contextlib.redirect_stdout(io.StringIO()) as output:
        exec(compile(statement, "<page>", "single"), names)
    return output.getvalue()


def _run_ppm_process(*arguments: str) -> str:
    paths = os.pathsep.join([".", os.environ.get("PYTHONPATH", ".")])
    environment = os.environ | {"COLUMNS": "100", "PYTHONPATH": paths, "PYTHONUTF8": "1"}
    command = [sys.executable, "-m", "ppm_lightning", *arguments]
    result = subprocess.run(command, env=environment, stdout=subprocess.PIPE, encoding="utf-8", check=True)
    return result.stdout.replace(f"{Path.cwd()}{os.sep}", "")


if __name__ == "__main__":
    import pandas as pd

    pd.set_option("display.width", 110, "display.max_columns", None, "display.max_colwidth", 70)
    for pages in TRANSCRIPTS:
        if not sys.argv[1:] or set(pages) & set(sys.argv[1:]):
            with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
                for path in (DOCS / name for name in pages):
                    path.write_text(
                        fill_transcripts(path.read_text(encoding="utf-8"), _run_ppm_process), encoding="utf-8"
                    )
