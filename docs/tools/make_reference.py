"""Writes docs/reference.md from the docstrings of the public names."""

import importlib
import inspect
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

PAGE = Path(__file__).parent.parent / "reference.md"
# Module: its public names, where it has no `__all__`.
MODULES = {
    "ppm_lightning": None,
    "ppm_lightning.evaluation.backtest": ["Backtest"],
    "ppm_lightning.errors": ["UserError", "StaleExportWarning"],
    "ppm_lightning.logs": None,
    "ppm_lightning.logs.demo": ["demo_log"],
    "ppm_lightning.data": None,
    "ppm_lightning.data.options": ["DataOptions"],
    "ppm_lightning.data.splits": ["SplitOptions"],
    "ppm_lightning.distributions": ["Distribution", "Categorical", "Histogram", "PointEstimate"],
    "ppm_lightning.models": None,
    "ppm_lightning.tasks": None,
    "ppm_lightning.mto": None,
    "ppm_lightning.estimators": None,
    "ppm_lightning.inference": None,
}
INTRODUCTION = """# Python reference

<!-- Written by docs/tools/make_reference.py. Change the docstrings, and run that script. -->

The public names, by the module that they are imported from. [Predictions](predictions.md#in-python) has a first
example. Wherever a signature takes `**options` or `**reading`, those are the `--data` options, which
[`DataOptions`](#dataoptions), [`SplitOptions`](#splitoptions) and [`ReadOptions`](#readoptions) list. For `fit` and
`backtest`, they are the keys of a [config file](training.md#options)."""
_MADE_BY_THE_PACKAGE = {"Model", "Backtest"}
_LINE_LENGTH = 100
# These classes also have documented members that only the package calls.
_LISTED_MEMBERS = {
    "Batch": [],
    "CaseDataset": ["collate", "get_labels", "get_scored_examples", "to"],
    "EventLogDataModule": ["dataset", "default_options", "source", "with_log", "with_split"],
    "MultiTaskModule": ["build", "calibrate", "estimator", "forward", "load_from_checkpoint", "log_scores"],
    "Network": ["compute_features", "forward"],
    "Preprocessor": ["build_history", "feature_names", "fit", "read", "transform", "validate_schema"],
}


def build_reference() -> str:
    parts = [INTRODUCTION]
    for module_name, names in MODULES.items():
        module = importlib.import_module(module_name)
        public = {name: getattr(module, name) for name in sorted(names or module.__all__, key=str.lower)}
        public = {name: value for name, value in public.items() if callable(value)}
        parts += [f"## `{module_name}`", _to_markdown(module.__doc__ or "")]
        if len(public) > 2:
            parts.append(" · ".join(f"[`{name}`](#{name.lower()})" for name in public))
        for name, value in public.items():
            parts += _format_entry(name, value)
    return "\n\n".join(parts) + "\n"


def _format_entry(name: str, value: Any) -> Iterator[str]:
    yield f"### `{name}`"
    if not inspect.isclass(value):
        yield _format_signature(name, value)
        yield _to_markdown(value.__doc__)
        return
    # A class without arguments of its own would show those of torch or of `object`.
    has_constructor = getattr(value.__init__, "__module__", "").startswith("ppm_lightning")
    if has_constructor and name not in _MADE_BY_THE_PACKAGE:
        yield _format_signature(name, value.__init__)
    yield _to_markdown(value.__doc__)
    if bases := [base.__name__ for base in value.__bases__ if base is not object]:
        yield f"Derives from {', '.join(f'`{base}`' for base in bases)}."
    for member_name, member in vars(value).items():
        is_internal = name in _LISTED_MEMBERS and member_name not in _LISTED_MEMBERS[name]
        if is_internal or member_name.startswith("_") or not getattr(member, "__doc__", None):
            continue
        if isinstance(member, property):
            yield f"```text\n{name}.{member_name}\n```"
        elif inspect.isfunction(function := getattr(member, "__func__", member)):
            yield _format_signature(f"{name}.{member_name}", function)
        else:
            continue
        yield _to_markdown(member.__doc__ or "")


def _format_signature(name: str, function: Callable[..., Any]) -> str:
    """Without the annotations, whose full import paths would bury the names."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name not in ("self", "cls")
    ]
    call = name + str(inspect.Signature(parameters))
    lines = re.findall(rf"\S.{{0,{_LINE_LENGTH}}}(?:,(?= )|$)", call)
    return "```text\n" + "\n    ".join(lines) + "\n```"


def _to_markdown(docstring: str) -> str:
    """The entries under "Args:" and "Attributes:" become a list."""
    text = inspect.cleandoc(docstring).replace("Args:\n", "Arguments:\n\n").replace("Attributes:\n", "Attributes:\n\n")
    text = re.sub(r"^ {4}(\w+(?:, \w+)*): ", r"- `\1`: ", text, flags=re.M)
    return re.sub(r"^ {8}", "  ", text, flags=re.M)


if __name__ == "__main__":
    PAGE.write_text(build_reference(), encoding="utf-8")
