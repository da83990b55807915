"""The arguments of a command that takes run options: which ones the user has set, and which classes they name."""

import argparse
import json
import re
from collections.abc import Callable

from jsonargparse import ArgumentParser, Namespace, get_loader

from ppm_lightning.components import is_trusted
from ppm_lightning.errors import UserError
from ppm_lightning.training.config import migrate_config_text, parse_config_text, read_config_text
from ppm_lightning.training.options import (
    CLASS_OPTIONS,
    GROUP_OPTIONS,
    Options,
    flatten_config,
    get_spec,
    nest_options,
    select_options,
)

_IMPORT_PATH = r"\w+(?:\.\w+)+"


class CommandLine:
    """The arguments after the command's name.

    Attributes:
        config_options: What the --config files set, migrated but not validated.
        checkpoint_path: The --ckpt_path, which is needed before the other options can be parsed.
        classes: The allowlist for a checkpoint: the import paths in the arguments and the config files.
    """

    def __init__(self, arguments: list[str]) -> None:
        preparser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
        preparser.add_argument("-c", "--config", action="append", default=[], nargs="?")
        preparser.add_argument("--ckpt_path", nargs="?")
        preparsed = preparser.parse_known_args(arguments)[0]
        self.arguments, texts = arguments, []
        self.config_options: Options = {}
        self._migrated_configs = {}
        for config in filter(None, preparsed.config):  # A file's path, or inline YAML.
            texts.append(text := config if config.lstrip().startswith("{") else read_config_text(config))
            if (migrated := migrate_config_text(text)) != text:
                self._migrated_configs[config] = migrated
            self.config_options |= parse_config_text(migrated)
        self.checkpoint_path = preparsed.ckpt_path or self.config_options.get("ckpt_path")
        self.classes = dict.fromkeys(re.findall(_IMPORT_PATH, "\n".join([*arguments, *texts])))
        self.prints_config = any(argument.startswith("--print_config") for argument in arguments)

    def parse(self, parser: ArgumentParser, command: str | None = None, stored: Options | None = None) -> Namespace:
        """Parse the arguments. Of the `stored` options, pass only the classes whose arguments the user overrides."""
        arguments = [self._inline_migrated_config(argument) for argument in self.arguments]
        if stored:
            parents = {name.rpartition(".")[0] for name in self._get_option_names()}
            classes = {
                name: stored[name] for name in CLASS_OPTIONS if name in parents and self._may_import(stored, name)
            }
            arguments = [argument for argument in arguments if not argument.startswith("--print_config")]
            arguments.insert(0, f"--config={json.dumps(nest_options(classes))}")
        return parser.parse_args([*filter(None, [command]), *_discard_replaced_arguments(parser, command, arguments)])

    def select_overrides(self, options: Options) -> Options:
        """Return the parsed `options` that the user has set."""
        return select_options(options, self._get_option_names() - {"config"})

    def extract_options(self, should_extract: Callable[[str], object]) -> tuple[Options, list[str]]:
        """Return the unvalidated options whose names pass `should_extract`, and the other arguments but --config."""
        options: Options = {}
        remaining, arguments = [], iter(self.arguments)
        for argument in arguments:
            flag, equals, value = argument.partition("=")
            if flag in ("-c", "--config"):
                value = value if equals else next(arguments, "")
            elif flag.startswith("--") and should_extract(flag[2:]):
                if not (value := value if equals else next(arguments, "")):
                    raise UserError(f"{flag} needs a value.")
                options |= flatten_config({flag[2:]: get_loader("yaml")(value)})
            else:
                remaining.append(argument)
        return options, remaining

    def _get_option_names(self) -> set[str]:
        names = set(self.config_options)
        for index, argument in enumerate(self.arguments):
            if argument.startswith("--"):
                name, value = _get_flag_and_value(self.arguments, index)
                is_mapping = name[2:] in GROUP_OPTIONS and value.startswith("{")
                names.update(
                    parse_config_text(f"{name[2:]}: {value}") if is_mapping else flatten_config({name[2:]: None})
                )
        return names

    def _may_import(self, stored: Options, name: str) -> bool:
        spec = get_spec(stored, name)
        return isinstance(stored.get(name), str) and (is_trusted(spec["class_path"]) or stored[name] in self.classes)

    def _inline_migrated_config(self, argument: str) -> str:
        flag, equals, value = argument.partition("=") if argument.startswith("-") else ("", "", argument)
        return f"{flag}{equals}{self._migrated_configs.get(value, value)}"


def _get_flag_and_value(arguments: list[str], index: int) -> tuple[str, str]:
    flag, _, value = arguments[index].partition("=")
    return flag, value or "".join(arguments[index + 1 : index + 2])


def _discard_replaced_arguments(parser: ArgumentParser, command: str | None, arguments: list[str]) -> list[str]:
    """Make a class that replaces another start from its defaults, and not from the other's same-named arguments."""
    arguments = list(arguments)
    for index, argument in enumerate(arguments):
        flag, class_name = _get_flag_and_value(arguments, index)
        preceding = [other for other in arguments[:index] if not other.startswith("--print_config")]
        may_be_set = any(other.startswith(("--config", "-c", flag)) for other in preceding)
        if flag[2:] in CLASS_OPTIONS and flag != "--data" and may_be_set:
            parsed = parser.parse_args([command, *preceding])[command] if command else parser.parse_args(preceding)
            previous = parsed[flag[2:]]
            if previous and previous["class_path"].rpartition(".")[2] != class_name.rpartition(".")[2]:
                arguments[index] = argument.replace(flag, f"{flag}:discard", 1)
    return arguments
