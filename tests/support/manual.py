"""Access to the manual's examples, so that tests run the pages themselves."""

import re
import runpy
import shlex

from helpers import ROOT


def load_tool(name):
    """Return the globals of a script in docs/tools."""
    return runpy.run_path(ROOT / "docs" / "tools" / f"{name}.py")


def read_page(page):
    return (ROOT / "docs" / page).read_text(encoding="utf-8")


def read_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", read_page(page), re.DOTALL)


def limit_to_one_epoch(ppm):
    """Wrap `ppm` so that each command that trains stops after one epoch."""
    return lambda command, *options: ppm(
        command, *options, *["--trainer.max_epochs=1"] * (command in ("fit", "backtest"))
    )


def run_transcripts(ppm, text):
    """Run the transcripts in a page's `text`, and return it with their output. Its kinds of lines must not change."""
    actual = load_tool("paste_output")["fill_transcripts"](text, limit_to_one_epoch(ppm))
    for prefix in ("Wrote", "Read", "Scored", "Taken as", "Open cases", "The study has"):
        assert actual.count(f"\n{prefix}") == text.count(f"\n{prefix}"), "Run docs/tools/paste_output.py."
    return actual


def read_example(page, name):
    """Return the code block of `page` that begins with the comment `# name`."""
    (source,) = re.findall(rf"```\w+\n(# {re.escape(name)}\n.*?)```", read_page(page), re.DOTALL)
    return source


def run_example(ppm, page, name, *fit_options):
    """Run the `ppm` commands of an example, with `fit_options` added to each `ppm fit`. Return what they print."""
    commands = [shlex.split(line)[1:] for line in read_example(page, name).splitlines()[1:]]
    return "".join(ppm(*command, *fit_options * (command[0] == "fit")) for command in commands)
