"""Building a model's parts from its hyperparameters, with or without Lightning."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from ppm_lightning.components import Classes, build, check_class_allowlist, serialize_spec
from ppm_lightning.data.preprocessor import Preprocessor
from ppm_lightning.errors import UserError
from ppm_lightning.formatting import format_values
from ppm_lightning.models.backbones import Backbone
from ppm_lightning.models.backbones.base import copy_backbone
from ppm_lightning.models.ensemble import Ensemble
from ppm_lightning.models.network import Network
from ppm_lightning.models.sharing import Sharing
from ppm_lightning.tasks import TASKS, Task, TaskConfig


def build_tasks(tasks: Sequence[Any], classes: Classes | None = None) -> list[Task]:
    """Build tasks from names, import paths, specs or objects. A repeated task counts once."""
    if isinstance(tasks, str) or not tasks:
        raise UserError(f"`model.tasks` takes a list of some of {format_values(TASKS)}; got {tasks!r}.")
    built = [copy.copy(build(Task, task, "model.tasks", {**TASKS, **(classes or {})})) for task in tasks]
    return list({task.name: task for task in built}.values())


def serialize_task(task: Task) -> Any:
    """Return the task's spec, or only its name or import path if it has no arguments."""
    spec = serialize_spec(task)
    spec["init_args"] = {name: value for name, value in spec["init_args"].items() if value is not None}
    if spec["init_args"]:
        return spec
    return task.name if TASKS.get(task.name) is type(task) else spec["class_path"]


def build_stored_components(hyperparameters: dict[str, Any], classes: Classes) -> dict[str, Any]:
    """Return a checkpoint's hyperparameters with objects as its backbone, sharing and tasks.

    Only built-in classes and those in `classes` are imported.
    """
    specs = hyperparameters["tasks"]
    tasks = [{"class_path": task} if isinstance(task, str) and task not in TASKS else task for task in specs]
    check_class_allowlist({"model.tasks": tasks}, classes)
    return (
        hyperparameters | build_stored_architecture(hyperparameters, classes) | {"tasks": build_tasks(tasks, classes)}
    )


def build_stored_architecture(hyperparameters: dict[str, Any], classes: Classes) -> dict[str, Any]:
    """As `build_stored_components`, but return only the backbone and the sharing."""

    def build_trusted(base: type, name: str) -> Any:
        spec = {key: hyperparameters[name][key] for key in ("class_path", "init_args")}
        check_class_allowlist({f"model.{name}": spec}, classes)
        return build(base, spec, f"model.{name}", classes)

    sharing = build_trusted(Sharing, "sharing") if hyperparameters.get("sharing") else None
    return {"backbone": build_trusted(Backbone, "backbone"), "sharing": sharing}


def configure_tasks(tasks: list[Task], preprocessor: Preprocessor, hyperparameters: Mapping[str, Any]) -> None:
    config = TaskConfig(
        preprocessor.encoder.activities,
        preprocessor.labels.classes if preprocessor.labels else [],
        scale_loss=hyperparameters["scale_time_losses"],
        follow_drift=hyperparameters["follow_drift"],
        distributions=hyperparameters["distributions"],
        max_wait_days=preprocessor.wait_quantiles.max_wait_days,
        timezone=preprocessor.encoder.timezone,
        favors_recent_waits=preprocessor.options.split != "kfold",
    )
    for task in tasks:
        task.config = config


def build_network(preprocessor: Preprocessor, components: Mapping[str, Any]) -> Network:
    """`components` are the hyperparameters, with objects as the backbone, the sharing and the tasks."""
    options = {name: components[name] for name in ("tasks", "rich_features", "skip_path", "input_dropout", "sharing")}
    backbone, size = components["backbone"], components.get("ensemble_size", 1)
    backbones = [backbone, *(copy_backbone(backbone) for _ in range(size - 1))]
    members = [Network(backbone, preprocessor, **options) for backbone in backbones]
    return Ensemble(members) if size > 1 else members[0]


def restore_network(checkpoint: dict[str, Any], components: Mapping[str, Any]) -> tuple[Preprocessor, Network]:
    """Give the tasks their stored state. Return the preprocessor, and a network that fits the stored weights."""
    tasks = components["tasks"]
    if set(checkpoint["tasks"]) != (names := {task.name for task in tasks}):
        stored_names = format_values(checkpoint["tasks"])
        raise UserError(
            f"The checkpoint has the tasks {stored_names}, but this model has {format_values(sorted(names))}."
        )
    preprocessor = Preprocessor.from_state_dict(checkpoint["preprocessor"])
    configure_tasks(tasks, preprocessor, components)
    for task in tasks:
        task.state = dict(checkpoint["tasks"][task.name])
    return preprocessor, build_network(preprocessor, components)
