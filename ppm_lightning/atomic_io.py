"""Atomic file writes, and protection of inputs from being overwritten."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ppm_lightning.errors import UserError


@contextmanager
def open_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` if the block raises no exception."""
    temporary_path = path.with_name(f".{uuid.uuid4().hex[:12]}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            if is_replacing := path.is_file():
                temporary_path.touch(0o600)  # The existing file may be private.
            yield temporary_path
            if is_replacing:
                shutil.copymode(path, temporary_path)
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror or error}.") from error


def write_text(path: Path, text: str) -> None:
    with open_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def check_output_is_not_input(output: Path, *inputs: object) -> None:
    for source in inputs:
        if isinstance(source, str | Path) and output.exists() and Path(source).exists() and output.samefile(source):
            raise UserError(f"{output} is an input of this command. Choose another name for the output.")
