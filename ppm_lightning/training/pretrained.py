"""The options `pretrained` and `freeze`."""

import inspect
from typing import Any

import pandas as pd

from ppm_lightning.components import build_class_allowlist, build_factory, get_class_path, serialize_spec
from ppm_lightning.data import Preprocessor
from ppm_lightning.errors import UserError
from ppm_lightning.logs import EventLog
from ppm_lightning.models import MultiTaskModule, SmallLSTM
from ppm_lightning.models.assembly import build_stored_architecture
from ppm_lightning.models.checkpoint import report_corruption
from ppm_lightning.models.transfer import is_same_process

_ARCHITECTURE_OPTIONS = ("backbone", "sharing", "rich_features", "skip_path")
_DEFAULT_VALUES = (None, True, {"class_path": get_class_path(SmallLSTM), "init_args": {}})


def adopt_architecture(arguments: dict[str, Any], checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Return the module's `arguments`, with the architecture of `checkpoint` wherever they have their defaults.

    A class counts as a default if it is the checkpoint's, and none of its arguments is set.
    """
    arguments, stored = dict(arguments), checkpoint["hyper_parameters"]
    with report_corruption():
        classes = build_class_allowlist([arguments["backbone"], arguments["sharing"]])
        architecture = stored | build_stored_architecture(stored, classes)
    for name in _ARCHITECTURE_OPTIONS:
        value = _remove_default_arguments(serialize_spec(arguments[name]), f"model.{name}", classes)
        is_stored_class = isinstance(stored.get(name), dict) and value == stored[name] | {"init_args": {}}
        if value in _DEFAULT_VALUES or is_stored_class:
            arguments[name] = architecture[name]
    return arguments


def check_architecture(module: MultiTaskModule, checkpoint: dict[str, Any]) -> None:
    for name in _ARCHITECTURE_OPTIONS:
        if (value := module.hparams[name]) != (stored := checkpoint["hyper_parameters"].get(name)):
            raise UserError(
                f"`model.{name}` must be that of `pretrained`, which is {_format_value(stored)}; "
                f"got {_format_value(value)}."
            )


def check_no_future_cases(checkpoint: dict[str, Any], log: EventLog, past_export: EventLog) -> None:
    """Raise if `checkpoint` was trained on cases of `log` that have events after `past_export`."""
    source, events = Preprocessor.from_state_dict(checkpoint["preprocessor"]), log.events
    case_ids = pd.Index(events.loc[events["timestamp"] > past_export.now, "case_id"].unique())
    leaked_count = len(case_ids) - len(source.provenance.filter_new_cases(case_ids))
    if leaked_count and is_same_process(source, events["activity"].value_counts().to_dict()):
        raise UserError(
            f"`pretrained` was trained on {leaked_count:,} cases that have events after {past_export.now:%Y-%m-%d}, "
            "so a backtest would leak their future. Pretrain on cases that had ended by then, or on another process."
        )


def freeze_layers(module: MultiTaskModule, layers: str) -> None:
    """Exclude the "backbone", or all "shared" layers, from training."""
    network = module.network
    for parameter in network.backbone.parameters() if layers == "backbone" else network.get_shared_parameters():
        parameter.requires_grad_(False)


def _remove_default_arguments(spec: Any, option: str, classes: dict[str, Any]) -> Any:
    if not isinstance(spec, dict):
        return spec
    parameters = inspect.signature(build_factory(object, spec, option, classes).func.__init__).parameters
    defaults = {name: serialize_spec(parameter.default) for name, parameter in parameters.items()}
    changed = {name: value for name, value in spec.get("init_args", {}).items() if value != defaults.get(name)}
    return {"class_path": spec["class_path"], "init_args": changed}


def _format_value(value: Any) -> str:
    if not isinstance(value, dict):
        return str(value)
    arguments = ", ".join(f"{name}={argument}" for name, argument in value["init_args"].items())
    return f"{value['class_path'].rpartition('.')[2]}({arguments})"
