"""An option parser whose errors are a few lines that list the valid choices."""

import difflib
import re
from typing import NoReturn

import jsonargparse

from ppm_lightning.errors import UserError

OPTION_NAME = re.compile(r"`([\w.+-]+)`")
_UNKNOWN = re.compile(r"unrecognized arguments: --([\w.+-]+)|(?:Group '(.+?)' does not accept option|Option) '(.+?)'")
_NESTED_ERROR = re.compile(r"(?:There is no option|The option) `.*")


class OptionError(UserError):
    """A parser's error. Each name in backticks is an option, whether valid or not."""


class Parser(jsonargparse.ArgumentParser):
    """jsonargparse also instantiates this class for the arguments of a selected class, and quotes its errors."""

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        key = re.match(r'Parser key "(.+?)":', message)
        if key and (nested := _NESTED_ERROR.search(message)):
            message = OPTION_NAME.sub(lambda name: f"`{key[1]}.{name[1]}`", nested[0])
        elif unknown := _UNKNOWN.search(message):
            message = self._format_unknown_option(".".join(filter(None, unknown.groups())))
        elif key:
            message = self.format_value_error(key[1], message[key.end() :])
        raise OptionError(message) from ex

    def format_value_error(self, option: str, reason: str) -> str:
        types = re.findall(r"Expected a (.+?)(?:\. Got value.*)?$", reason, re.M)
        expected = " or ".join(dict.fromkeys(name for name in types if "None" not in name))
        values = re.findall(r"(?:Given|Got) value: (.*)", reason)
        if not (expected and values):
            return f"The option `{option}` cannot be used: {' '.join(reason.split())}"
        expected = re.sub(r"<class '([\w.]+)'>", r"\1", expected).replace("typing.Literal", "one of ")
        expected = expected.replace("collections.abc.Sequence", "a list such as '[a,b]'")
        return f"The option `{option}` takes {expected}; got {values[-1]}."

    def _format_unknown_option(self, name: str) -> str:
        options = [key for key in self.get_defaults(skip_validation=True).keys() if "init_args" not in key]  # noqa: SIM118
        siblings = [f"`{option}`" for option in options if option.rpartition(".")[0] == name.rpartition(".")[0]]
        matches = [option for option in options if option.endswith(f".{name}")]
        matches = matches or difflib.get_close_matches(name, options)
        suggestion = f" Did you mean `{matches[0]}`?" if matches else ""
        return f"There is no option `{name}`.{suggestion} Valid here: {', '.join(siblings) or 'none'}."


def build_command_parser(command: str) -> Parser:
    """Return a parser with the options `config` and `print_config`, which every command has."""
    parser = Parser(prog=f"ppm {command}")
    parser.add_argument("-c", "--config", action="config", help="A YAML file of options.")
    return parser
