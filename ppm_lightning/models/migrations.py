"""Migrations of a checkpoint from each released format to the next."""

import json
import math
from dataclasses import fields
from typing import Any

import pandas as pd
import torch

from ppm_lightning.components import get_builtin_subclasses, get_class_path
from ppm_lightning.data.options import DataOptions
from ppm_lightning.data.provenance import Provenance
from ppm_lightning.data.status_model import EDGES
from ppm_lightning.logs.catalog import NAMED_LOGS
from ppm_lightning.logs.conventions import Conventions
from ppm_lightning.models.backbones import Backbone
from ppm_lightning.models.backbones.lstm import migrate_backbone_spec
from ppm_lightning.tasks import Outcome

FORMAT_1_RECIPE = {
    "data.context": False,
    "model.distributions": False,
    "model.learning_rate": 0.003,
    "patience": 10,
    "min_improvement": 0.0,
    "refit": False,
}
"""Format 1's values of the options whose defaults have changed since, or that it did not have."""
_HEAD_LAYERS = {"next_activity": "", "next_time": "layers.", "remaining_time": "layers.", "outcome": "layers."}


def migrate_format_1(checkpoint: dict[str, Any]) -> None:
    options, fitted = FORMAT_1_RECIPE | checkpoint.pop("options"), checkpoint.pop("fitted")
    model, backbone = _select_prefix(options, "model."), options["model.backbone"]
    model["tasks"] = tasks = list(dict.fromkeys(model["tasks"]))
    backbone_class = get_builtin_subclasses(Backbone).get(backbone)
    model["backbone"] = {
        "class_path": get_class_path(backbone_class) if backbone_class else backbone,
        "init_args": _select_prefix(options, "model.backbone."),
    }
    weights = checkpoint["state_dict"]
    heads = {name: _select_prefix(weights, f"heads.{number}.", nested=True) for number, name in enumerate(tasks)}
    shared = {f"network.{name}": tensor for name, tensor in weights.items() if not name.startswith("heads.")}
    checkpoint |= {
        "hyper_parameters": model,
        "options": {name: value for name, value in options.items() if not name.startswith("model.")},
        "preprocessor": _build_preprocessor_state(fitted, options),
        "tasks": {name: _build_task_state(name, heads[name], fitted) for name in tasks},
        "baselines": {name: fitted["baselines"][name] for name in tasks},
        "state_dict": shared
        | {
            f"network.heads.{name}.{_HEAD_LAYERS[name]}{part}": heads[name][f"head.{part}"]
            for name in tasks
            for part in ("weight", "bias")
        },
        "migrated_from": 1,
    }
    if "callbacks" in checkpoint:
        _migrate_callbacks(checkpoint)


def migrate_format_2(checkpoint: dict[str, Any]) -> None:
    state, model = checkpoint["preprocessor"], checkpoint["hyper_parameters"]
    _rename_keys(state["wait_scale"], longest_wait="max_wait_days")
    _rename_keys(
        state["status"],
        goes_on="continuation_probability",
        usual_wait="wait_limit_days",
        is_unclear="is_ambiguous",
        idle_limits="max_idle_days",
    )
    _rename_keys(
        state,
        wait_scale="wait_quantiles",
        context_scale="context_quantiles",
        longest_case="max_case_length",
        unknown_shares="unknown_fractions",
    )
    model["backbone"] = migrate_backbone_spec(model["backbone"])
    # Format 2 used the multipliers for exactly this recipe, unless the stored optimiser has a single rate.
    is_default_network = model["backbone"]["class_path"].endswith(".SmallLSTM") and model["distributions"]
    has_one_rate = any(len(each["param_groups"]) == 1 for each in checkpoint.get("optimizer_states", []))
    model["rate_multipliers"] = is_default_network and not (
        has_one_rate or model.get("optimizer") or model.get("lr_scheduler")
    )


MIGRATIONS = {1: migrate_format_1, 2: migrate_format_2}


def _rename_keys(state: dict[str, Any], **new_names: str) -> None:
    state.update({new_name: state.pop(name) for name, new_name in new_names.items() if name in state})


def _select_prefix(flat: dict[str, Any], prefix: str, nested: bool = False) -> dict[str, Any]:
    selected = {name.removeprefix(prefix): value for name, value in flat.items() if name.startswith(prefix)}
    return {name: value for name, value in selected.items() if nested or "." not in name}


def _build_preprocessor_state(fitted: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    stored, named_log = _select_prefix(options, "data."), NAMED_LOGS.get(options["data"])
    arguments = {field.name: stored[field.name] for field in fields(DataOptions) if stored.get(field.name) is not None}
    data_options = DataOptions(**(named_log.defaults if named_log else {}) | arguments)
    provenance = Provenance.from_case_ids(fitted["fingerprint"], pd.Index(json.loads(fitted["learnt_cases"])))
    return {
        "options": data_options.describe(),
        "conventions": vars(Conventions(ties_by_start=False)),
        "status": _build_status_state(fitted["endings"], fitted["encoder"]["vocabularies"]["activity"]),
        "wait_scale": {"longest_wait": 0.0, "knots": torch.zeros(2, 2)},
        "provenance": vars(provenance),
        "unknown_shares": {},
        "history": None,
        "context_scale": None,
        **{name: fitted[name] for name in ("encoder", "labels", "activity_counts", "longest_case", "successors")},
    }


def _build_status_state(endings: dict[str, Any], activities: list[str]) -> dict[str, Any]:
    """A case was open unless it had reached an end activity, or had been idle for longer than was usual."""
    names, min_wait_days = [None, *activities], min(endings["other_wait"], 4)
    waits = torch.tensor(
        [max(endings["waits"].get(name, endings["other_wait"]), min_wait_days) for name in names], dtype=torch.float64
    )
    goes_on = torch.tensor([float(name not in endings["activities"]) for name in names])
    zeros = torch.zeros(len(names), dtype=torch.int64)
    tables = {"goes_on": goes_on[:, None].repeat(1, len(EDGES)), "usual_wait": waits, "idle_limits": waits}
    return {"bits": zeros, "relevant": zeros, "states": zeros[:0], **tables}


def _build_task_state(name: str, head: dict[str, Any], fitted: dict[str, Any]) -> dict[str, Any]:
    statistics = fitted["surveys"][name]
    if name == "next_activity":
        return {"drift": head["drift"]}
    if name == "outcome":
        counts = statistics + [0] * (len(fitted["labels"]["classes"]) - len(statistics))
        calibration = {"slope": float(head["slope"]), "shift": head["shift"], "thresholds": head["bars"]}
        return Outcome.build_initial_state(counts) | calibration
    state = {"median": statistics[0], "spread": statistics[1], "drift": float(head["drift"])}
    if head["calibration.prefixes"]:
        state["calibration"] = [head["calibration.borders"].float(), head["calibration.ratios"].float()]
    return state


def _migrate_callbacks(checkpoint: dict[str, Any]) -> None:
    callbacks = checkpoint["callbacks"]
    best = callbacks.pop("BestAndLast")
    loss = torch.tensor(best["best_scores"].get("val/loss", math.inf))
    wait_count = checkpoint["epoch"] - best["best_epoch"] if best["best_scores"] else 0
    callbacks["Patience"] = {"wait_count": wait_count, "stopped_epoch": 0, "best_score": loss}
    callbacks["BestAndLast"] = {"best_loss": float(loss), "best_epoch": best["best_epoch"]}
    if "unaveraged_weights" in checkpoint:
        callbacks["RunningAverage"] = {"trained_weights": checkpoint.pop("unaveraged_weights")}
