"""Reading a small hand-written YAML file, such as an SLA, in which every value is text."""

import difflib
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import pandas as pd
import yaml

from ppm_lightning.errors import UserError
from ppm_lightning.formatting import format_values
from ppm_lightning.logs.matching import match_values
from ppm_lightning.logs.text import as_text, format_cell, normalize_name

type SettingsSource = str | os.PathLike | Mapping[str, Any]
"""A YAML file's path, YAML text in braces, or the file's contents as a mapping."""

_NULLS = ("", "~", "null")


def load_settings[T](source: SettingsSource, option_name: str, parse: Callable[[dict[str, Any]], T]) -> T:
    """Return `parse` of the contents of `source`. An error of `parse` continues the words "In FILE, "."""
    name, text = f"`{option_name}`", None
    if isinstance(source, str) and source.lstrip().startswith("{"):
        text = source
    elif not isinstance(source, Mapping):
        try:
            name, text = str(source), Path(source).expanduser().read_text(encoding="utf-8-sig")
        except (OSError, UnicodeDecodeError, TypeError) as error:
            raise UserError(f"{name} takes a YAML file in UTF-8; cannot read {source}: {error}") from error
    try:
        contents = _convert_to_text(source if text is None else yaml.load(text, _TextLoader) or {})
        if not isinstance(contents, dict):
            raise UserError("each line must be a key, a colon, a space and a value.")
        return parse(contents)
    except yaml.YAMLError as error:
        raise UserError(f"{name} is not valid YAML: {' '.join(str(error).split())}") from error
    except UserError as error:  # A name without a dot is one of the file's keys, and must not be spelled as a flag.
        message = re.sub(r"`(\w+)`", r"'\1'", str(error))
        raise UserError(f"In {name}, {message}") from None


class _TextLoader(yaml.BaseLoader):
    """Keeps every scalar as text, so that NO is not false and 09:00 is not 540. It rejects a repeated key."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        check_distinct_keys([str(key.value) for key, _ in node.value])
        return super().construct_mapping(node, deep)


def _convert_to_text(value: Any) -> Any:
    """Convert each key and scalar to text, normalized as the cells of a log are."""
    if isinstance(value, Mapping):
        return {_convert_to_text(key): _convert_to_text(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_convert_to_text, value))
    return "" if value is None else as_text(pd.Series([format_cell(value)])).item()


def normalize_keys(mapping: dict[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
    """Spell the keys as in `keys`, ignoring letter case and punctuation, and drop those without a value."""
    spellings = {normalize_name(key): key for key in keys}
    check_distinct_keys([spellings.get(normalize_name(key), key) for key in mapping])
    for key in mapping:
        if normalize_name(key) not in spellings:
            matches = difflib.get_close_matches(key.lower(), keys, 1)
            hint = (
                "Put a space after the colon. " if ":" in key else f"Did you mean {matches[0]!r}? " if matches else ""
            )
            raise UserError(f"the key {key!r} is unknown. {hint}The keys here are {format_values(keys)}.")
    return {spellings[normalize_name(key)]: value for key, value in mapping.items() if value not in _NULLS}


def check_distinct_keys(keys: list[str]) -> None:
    for index, key in enumerate(keys):
        if match_values([key], keys[:index])[0] in keys[:index]:
            raise UserError(f"the key {key!r} appears twice.")
