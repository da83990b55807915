"""Conversion between a nested config and options with dotted names, such as `model.backbone.width`.

Dotted options are the form of partial overrides: a command line, a study's axes, the keywords of `fit`.
"""

import pkgutil
from collections.abc import Mapping
from typing import Any

from jsonargparse import Namespace

from ppm_lightning.components import get_builtin_subclasses, get_class_path

Options = dict[str, Any]

BASE_CLASS_PATHS = {
    "data": "ppm_lightning.data.EventLogDataModule",
    "model.backbone": "ppm_lightning.models.Backbone",
    "model.sharing": "ppm_lightning.models.Sharing",
    "mto": "ppm_lightning.mto.MTOMethod",
}
CLASS_OPTIONS = (*BASE_CLASS_PATHS, "optimizer", "lr_scheduler")
"""The options that select a class. The options below them are its constructor's arguments."""
GROUP_OPTIONS = (*CLASS_OPTIONS, "model", "trainer")


def get_builtin_choices(option: str) -> dict[str, type]:
    """Return the classes that `option` accepts by short name."""
    base_path = BASE_CLASS_PATHS.get(option)
    return get_builtin_subclasses(pkgutil.resolve_name(base_path)) if base_path else {}


def flatten_config(config: Mapping[str, Any] | Namespace, prefix: str = "") -> Options:
    """Convert a nested config to dotted options, with short names for built-in classes."""
    options: Options = {}
    for key, value in _convert_namespaces(config).items():
        name = f"{prefix}{key}".replace(".init_args", "").replace(".dict_kwargs", "").removesuffix(".class_path")
        if name in GROUP_OPTIONS and isinstance(value, Mapping):
            options |= flatten_config(value, f"{name}.")
        elif name in BASE_CLASS_PATHS and isinstance(value, str):
            package, _, short_name = value.rpartition(".")
            is_builtin = f"{package}.".startswith(f"{BASE_CLASS_PATHS[name].rpartition('.')[0]}.")
            options[name] = short_name if is_builtin else value
        else:
            options[name] = value
    return options


def nest_options(options: Options) -> dict[str, Any]:
    """Convert dotted options to a nested config in LightningCLI's format."""
    config = get_group(options, "") | {name: get_group(options, f"{name}.") for name in ("trainer", "model")}
    for name in CLASS_OPTIONS:
        parent_name, _, key = name.rpartition(".")
        parent = config[parent_name] if parent_name else config
        if name in options:
            parent[key] = get_spec(options, name)
        elif arguments := get_group(options, f"{name}."):
            parent[key] = {"init_args": arguments}
    return config


def get_group(options: Options, prefix: str) -> Options:
    """Return the options directly below `prefix`, such as "trainer.", with the prefix removed."""
    group = {name.removeprefix(prefix): value for name, value in options.items() if name.startswith(prefix)}
    return {name: value for name, value in group.items() if "." not in name}


def get_spec(options: Options, name: str) -> Any:
    """Return the spec of one of the `CLASS_OPTIONS`, or its value if that is an object or None."""
    if not isinstance(class_name := options.get(name), str):
        return class_name
    builtin = get_builtin_choices(name).get(class_name)
    spec: Options = {"class_path": get_class_path(builtin) if builtin else class_name}
    return spec | ({"init_args": arguments} if (arguments := get_group(options, f"{name}.")) else {})


def merge_options(base: Options, overrides: Options) -> Options:
    """Apply `overrides` to `base`. Replacing a class other than `data` discards the previous class's arguments."""
    replaced = [
        name for name in CLASS_OPTIONS if name != "data" and overrides.get(name, base.get(name)) != base.get(name)
    ]
    return {name: value for name, value in base.items() if name.rpartition(".")[0] not in replaced} | overrides


def select_options(options: Options, names: set[str]) -> Options:
    """Return the options that `names` set: directly, by appending, by a sub-key, or by a file for their group."""
    groups_from_files = names & {"model", "trainer"}

    def is_selected(option: str) -> bool:
        if option in names or f"{option}+" in names or option.partition(".")[0] in groups_from_files:
            return True
        return option not in CLASS_OPTIONS and any(name.startswith(f"{option}.") for name in names)

    return {name: value for name, value in options.items() if is_selected(name)}


def as_list(value: Any) -> list:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def _convert_namespaces(value: Any) -> Any:
    if isinstance(value, Namespace | dict):
        items = value.as_dict() if isinstance(value, Namespace) else value
        return {key: _convert_namespaces(item) for key, item in items.items() if not str(key).startswith("__")}
    return [_convert_namespaces(item) for item in value] if isinstance(value, list) else value
