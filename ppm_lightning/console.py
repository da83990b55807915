"""Terminal output. Labels from a log are printed literally, never interpreted as markup or escape codes."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

console = Console(markup=False, highlight=False, emoji=False)
_message_formatter: ContextVar[Callable[[str], str]] = ContextVar("message_formatter", default=str)


@contextmanager
def use_message_formatter(formatter: Callable[[str], str]) -> Iterator[None]:
    """Apply `formatter` to each message within the block. The command line spells parameters as flags with it."""
    token = _message_formatter.set(formatter)
    try:
        yield
    finally:
        _message_formatter.reset(token)


def format_message(text: str) -> str:
    return _message_formatter.get()(text)


def sanitize_text(text: str) -> Text:
    return Text(re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", " ", text))


def print_message(text: str) -> None:
    console.print(sanitize_text(format_message(text)), soft_wrap=True)


def print_table(header: Sequence[str], rows: Iterable[Sequence[str | float]]) -> None:
    """Print a table. Numbers get three decimals."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for name in header:
        table.add_column(sanitize_text(name), overflow="fold")
    for row in rows:
        table.add_row(*(sanitize_text(cell if isinstance(cell, str) else f"{cell:.3f}") for cell in row))
    console.print(table)
