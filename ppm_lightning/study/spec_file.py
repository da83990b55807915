"""The keys and the parsing that a study file and an outcome comparison file share.

Messages quote the file's keys, as 'data', since the command line would show `data` as a flag.
"""

import difflib
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Self

import jsonargparse
import yaml

from ppm_lightning.components import find_class
from ppm_lightning.errors import UserError
from ppm_lightning.formatting import format_values
from ppm_lightning.logs.catalog import NAMED_LOGS
from ppm_lightning.logs.database import is_database_url, redact_password
from ppm_lightning.training.options import Options, flatten_config, merge_options
from ppm_lightning.training.parser import read_config_options


@dataclass
class SpecFile:
    """The keys that a study file and an outcome comparison file share.

    Args:
        data: Each log, as a public log's name, a path, or a mapping of `data.*` options with an optional `name`.
        trainer: Options for Lightning's Trainer.
        config: A `ppm fit` config file that all trials start from, or a list of them.
    """

    data: list[str | dict[str, Any]]
    trainer: dict[str, Any] = field(default_factory=dict)
    config: str | list[str] | None = None

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            spec = cls(**cls.parse(path.read_text(encoding="utf-8-sig")))
            if not spec.data:
                raise UserError("'data' is empty.")
            spec.validate()
        except (OSError, UnicodeDecodeError) as error:
            raise UserError(f"Cannot read {path}: {error}") from error
        except UserError as error:
            raise UserError(f"{path}: {error}") from error
        spec.config = [
            _resolve_path(path, name) for name in ([spec.config] if isinstance(spec.config, str) else spec.config or [])
        ]
        spec.data = [_normalize_data_entry(entry, path) for entry in spec.data]
        return spec

    @classmethod
    def parse(cls, text: str) -> dict[str, Any]:
        """Parse YAML `text`, and check each value against the type of its field."""
        parser = jsonargparse.ArgumentParser(exit_on_error=False)
        parser.add_class_arguments(cls)
        try:
            values = yaml.safe_load(text)
            if not isinstance(values, dict) or "data" not in values:
                raise UserError("The file must be a mapping with the key 'data'.")
            return parser.parse_string(text).as_dict()
        except yaml.YAMLError as error:
            raise UserError(f"Invalid YAML: {' '.join(str(error).split())}") from error
        except jsonargparse.ArgumentError as error:
            check_keys(cls, values)
            for entry in fields(cls):
                if f'key "{entry.name}"' in str(error) and entry.name in values:
                    expected = str(entry.type.__name__ if isinstance(entry.type, type) else entry.type)
                    raise UserError(
                        f"{entry.name!r} takes {expected.replace('typing.', '')}; got {values[entry.name]!r}."
                    ) from error
            raise UserError(" ".join(str(error).split())) from error

    def validate(self) -> None:
        """Raise UserError for values that have the right type but are invalid."""

    def get_log_options(self) -> dict[str, Options]:
        """Return the `ppm fit` options that the file sets for all trials of each log, by log name."""
        shared: Options = {}
        for layer in (*map(read_config_options, self.config or []), flatten_config({"trainer": self.trainer})):
            shared = merge_options(shared, layer)
        logs = {}
        for entry in self.data:
            assert isinstance(entry, dict)
            options = dict(entry)
            name = str(options.pop("name", None) or _get_stem(options.get("path", "")))
            if not name or name in logs:
                raise UserError(f"Each log needs a 'path' or a 'name', and names must be unique; got {name!r}.")
            named_log = {"data": name} if name in NAMED_LOGS and "name" in entry else {}
            logs[name] = shared | named_log | flatten_config({"data": options})
        return logs


def check_keys(cls: Any, values: dict[str, Any], prefix: str = "") -> None:
    """Raise UserError if `values` has a key that is not a field of the dataclass `cls`."""
    valid_keys = [entry.name for entry in fields(cls)]
    for key in map(str, values):
        if key not in valid_keys:
            hint = "".join(f" Did you mean {match!r}?" for match in difflib.get_close_matches(key, valid_keys, n=1))
            raise UserError(f"There is no key {prefix + key!r}.{hint} Valid keys: {format_values(valid_keys)}.")


def _get_stem(path: str) -> str:
    return re.split(r"[.?]", Path(redact_password(path)).name)[0]


def _resolve_path(spec_file: Path, name: str) -> str:
    """Resolve `name` against the spec file's directory if it exists there, else against the working directory."""
    candidate = spec_file.parent / Path(name).expanduser()
    return str((candidate if candidate.exists() else Path(name).expanduser()).absolute())


def _normalize_data_entry(entry: str | dict[str, Any], spec_file: Path) -> dict[str, Any]:
    if isinstance(entry, str):
        if entry not in NAMED_LOGS and "." not in entry:
            raise UserError(f"There is no log {entry!r}. 'data' takes a path, or one of {format_values(NAMED_LOGS)}.")
        entry = {"name" if entry in NAMED_LOGS else "path": entry}
    files = [name for name in ("path", "case_table") if entry.get(name) and not is_database_url(entry[name])]
    return entry | {name: _resolve_path(spec_file, str(entry[name])) for name in files}


def find_class_for_key(base: type, name: str, key: str, choices: Iterable[str], builtins: Any = None) -> Any:
    """Like `find_class`, with an error that names the file's `key` and its `choices`."""
    try:
        return find_class(base, name, key, builtins)
    except UserError:
        raise UserError(
            f"{key!r} takes one of {format_values(choices)}, or the import path of a class; got {name!r}."
        ) from None
