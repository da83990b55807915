"""Serialization of backbones, tasks, methods and other objects as plain values, and the allowlist for loading them.

A spec is LightningCLI's mapping `{"class_path": ..., "init_args": {...}}`.
"""

import inspect
import pkgutil
import re
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, Self

from ppm_lightning.errors import UserError
from ppm_lightning.formatting import format_values

Spec = dict[str, Any]
Classes = Mapping[str, Any]
"""An allowlist by import path. A value is the class itself, which need not be importable, or None."""

# These classes have no side effects, so a checkpoint may name them without an allowlist entry.
_TRUSTED_CLASS = re.compile(
    r"ppm_lightning\.(data|models|mto|tasks)\.[A-Z]\w+"
    r"|torch\.optim\.(lr_scheduler\.)?[A-Z]\w+|torch\.nn\.\w+Loss|lightning\.pytorch\.cli\.ReduceLROnPlateau"
)


class Component:
    """Records its constructor's arguments for `serialize_spec`."""

    init_args: dict[str, Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        component = super().__new__(cls)
        parameters = _get_named_parameters(cls)
        defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        component.init_args = defaults | {p.name: value for p, value in zip(parameters, args, strict=False)} | kwargs
        return component


def get_builtin_subclasses[T](base: type[T]) -> dict[str, type[T]]:
    """Return the concrete classes of this package among `base` and its subclasses, by name."""
    is_usable = base.__module__.startswith("ppm_lightning.") and not inspect.isabstract(base)
    classes = {base.__name__: base} if is_usable else {}
    for subclass in base.__subclasses__():
        classes |= get_builtin_subclasses(subclass)
    return classes


def get_class_path(cls: Any) -> str:
    """Return the shortest import path of a class or function, such as `torch.optim.SGD`."""
    parts = cls.__module__.split(".")
    packages = (".".join(parts[:length]) for length in range(1, len(parts)))
    exporters = (name for name in packages if getattr(pkgutil.resolve_name(f"{name}:"), cls.__name__, None) is cls)
    return f"{next(exporters, cls.__module__)}.{cls.__name__}"


def serialize_spec(value: Any) -> Any:
    """Convert `value` to plain values, with a spec for each object in it."""
    if isinstance(value, Mapping):
        return {key: serialize_spec(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [serialize_spec(item) for item in value]
    if value is None or type(value) in (str, bool, int, float):
        return value
    if isinstance(value, partial):
        return {"class_path": get_class_path(value.func), "init_args": serialize_spec(value.keywords)}
    if inspect.isclass(value) or inspect.isroutine(value):
        return {"class_path": get_class_path(value), "init_args": {}}
    if type(value).__module__ == "numpy":
        return value.tolist()
    if not hasattr(value, "__dict__"):  # Such as a path or a duration.
        return str(value)
    if isinstance(value, Component):
        return {"class_path": get_class_path(type(value)), "init_args": serialize_spec(value.init_args)}
    # Other libraries' objects keep most arguments as attributes of the same name.
    attributes = {p.name: getattr(value, p.name, None) for p in _get_named_parameters(type(value))}
    arguments = {name: item for name, item in attributes.items() if type(item) in (str, bool, int, float)}
    return {"class_path": get_class_path(type(value)), "init_args": arguments}


def find_class[T](base: type[T], name: str, option: str, classes: Classes | None = None) -> type[T]:
    """Return the subclass of `base` that has this class name, `name` attribute or import path."""
    builtins = {} if base is object else get_builtin_subclasses(base)
    choices = {getattr(choice, "name", key): choice for key, choice in builtins.items()}
    cls = builtins.get(name) or _resolve_path(name, classes) or choices.get(name)
    if not (inspect.isclass(cls) and issubclass(cls, base)):
        listed = f"one of {format_values(sorted(choices))}, or " if choices else ""
        raise UserError(f"`{option}` cannot be {name!r}. It takes {listed}the import path of a class in PYTHONPATH.")
    return cls


def build[T](base: type[T], value: Any, option: str, classes: Classes | None = None) -> T:
    """Return an instance of `base`, given its name, its spec, its class or the instance itself."""
    if isinstance(value, base):
        return value
    if inspect.isclass(value) and issubclass(value, base):
        return value()
    factory = build_factory(base, value, option, classes)
    try:
        inspect.signature(factory.func.__init__).bind(None, **factory.keywords)
    except TypeError as error:
        raise UserError(f"In `{option}`, {factory.func.__name__} {error}.") from error
    return factory()


def build_factory[T](base: type[T], value: Any, option: str, classes: Classes | None = None) -> "partial[T]":
    """Return the class of a name or a spec, bound to the spec's arguments."""
    spec = value if isinstance(value, Mapping) else {"class_path": value}
    arguments = {**spec.get("init_args", {}), **spec.get("dict_kwargs", {})}
    cls = find_class(base, str(spec.get("class_path")), option, classes)
    return partial(cls, **{name: build_all(item, option, classes) for name, item in arguments.items()})


def build_all(value: Any, option: str, classes: Classes | None = None) -> Any:
    """Return `value` with an object in place of each spec."""
    if isinstance(value, list):
        return [build_all(item, option, classes) for item in value]
    if not _is_spec(value):
        return value
    if inspect.isroutine(function := _resolve_path(value["class_path"], classes)):
        return function
    return build_factory(object, value, option, classes)()


def find_untrusted_classes(value: Any) -> Iterator[str]:
    """Yield the import paths in the specs of `value` that need an allowlist entry."""
    if isinstance(value, Mapping):
        if _is_spec(value) and not is_trusted(str(value["class_path"])):
            yield str(value["class_path"])
        value = list(value.values())
    for item in value if isinstance(value, list | tuple) else ():
        yield from find_untrusted_classes(item)


def is_trusted(path: str) -> bool:
    """Return whether `path` names a built-in class, or a PyTorch optimizer, scheduler or loss."""
    return bool(_TRUSTED_CLASS.fullmatch(path))


def _resolve_path(path: str, classes: Classes | None) -> Any:
    try:
        return (classes or {}).get(path) or (pkgutil.resolve_name(path) if "." in path else None)
    except (ImportError, AttributeError, ValueError):
        return None


def _is_spec(value: Any) -> bool:
    return isinstance(value, Mapping) and "class_path" in value


def _get_named_parameters(cls: type) -> list[inspect.Parameter]:
    _, *parameters = inspect.signature(cls.__init__).parameters.values()  # type: ignore[misc]
    return [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def build_class_allowlist(value: Any) -> dict[str, Any]:
    """Return the allowlist for nested import paths, specs, classes and objects, including constructor arguments."""
    if isinstance(value, str):
        return {value: None}
    if isinstance(value, Mapping | list | tuple):
        items = value.values() if isinstance(value, Mapping) else value
        return {path: cls for item in items for path, cls in build_class_allowlist(item).items()}
    cls = value if inspect.isclass(value) else type(value)
    return {get_class_path(cls): cls} | build_class_allowlist(getattr(value, "__dict__", {}).get("init_args", {}))


def check_class_allowlist(options: dict[str, Any], classes: Classes) -> None:
    """Raise `UserError` if a spec in the stored `options` names an untrusted class that is not in `classes`."""
    for option, value in options.items():
        for path in find_untrusted_classes(value):
            if path not in classes:
                hint = " (in the list, as for `ppm fit`)" if isinstance(value, list) else ""
                raise UserError(
                    "This run used a class of your own, and a checkpoint never loads code.\n"
                    f"If you trust it, name it again: `{option}` {path[:300]!r}{hint}"
                )
