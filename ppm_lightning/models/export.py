"""Exporting a network to ONNX, with a JSON description of its inputs and outputs."""

import copy
import importlib.util
import json
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ppm_lightning.atomic_io import open_atomically, write_text
from ppm_lightning.data import CaseDataset, Preprocessor
from ppm_lightning.data.context import Context
from ppm_lightning.errors import UserError
from ppm_lightning.models.network import Network
from ppm_lightning.tasks import ClassificationTask, Task
from ppm_lightning.tasks.duration_losses import HistogramLoss

_EXAMPLE_SHAPE = (3, 5)
_WEEKDAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday".split()


def encode_inputs(preprocessor: Preprocessor, log: Any) -> dict[str, np.ndarray]:
    """Return the exported network's inputs for the cases of `log`, in their order. Shorter cases are padded."""
    dataset = CaseDataset(preprocessor.transform(log), preprocessor)
    batch = dataset.collate(range(len(dataset)))
    context = (batch.context or Context.make_empty(len(batch.rows))) if preprocessor.context_quantiles else None
    inputs = _name_inputs(batch.codes, batch.numbers, batch.origins, context)
    return {name: values.numpy() for name, values in inputs.items()}


def export_onnx(network: Network, preprocessor: Preprocessor, tasks: Sequence[Task], path: Path) -> Path:
    """Write `network` to `path`, and its description to a .json file of the same stem. Return the latter's path."""
    if path.suffix.lower() != ".onnx":
        raise UserError(f"`output` must end in .onnx; got {path}.")
    if importlib.util.find_spec("onnxscript") is None:
        raise UserError("Exporting needs the onnx extra: pip install 'ppm_lightning[onnx]'")
    encoder, row_count = preprocessor.encoder, torch.Size(_EXAMPLE_SHAPE).numel()
    inputs = _name_inputs(
        torch.zeros(*_EXAMPLE_SHAPE, len(encoder.code_names)).long(),
        torch.zeros(*_EXAMPLE_SHAPE, len(encoder.number_names)),
        torch.zeros(row_count, 2),
        Context.make_empty(row_count) if preprocessor.context_quantiles else None,
    )
    module = _CaseNetwork(network if network.device.type == "cpu" else copy.deepcopy(network).cpu()).eval()
    with torch.no_grad():
        output_names = list(module(inputs))
    axes = {0: torch.export.Dim("cases"), 1: torch.export.Dim("events")}
    try:
        with _suppress_exporter_warnings():
            program = torch.onnx.export(
                module,
                kwargs={"inputs": inputs},
                input_names=list(inputs),
                output_names=output_names,
                dynamic_shapes={"inputs": dict.fromkeys(inputs, axes)},
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UserError(f"PyTorch cannot export this network with dynamic shapes: {cause}") from error
    assert program
    if any(isinstance(size, int) for value in program.model.graph.inputs for size in value.shape[:2]):
        raise UserError(
            "This network exports only with a fixed shape. In a backbone or head of yours, use `tensor.shape[0]` "
            "in place of `len(tensor)`, and do not branch or loop on a size."
        )
    description = json.dumps(_describe_encoding(preprocessor, tasks), indent=2, ensure_ascii=False)
    with open_atomically(path) as temporary_path:
        temporary_path.write_bytes(program.model_proto.SerializeToString())
        write_text(path.with_suffix(".json"), description + "\n")
    return path.with_suffix(".json")


class _CaseNetwork(nn.Module):
    """Wraps a network, so that each input and output is a tensor whose first axes are cases and events."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        context = [values.flatten(0, 1) for name, values in inputs.items() if name.startswith("context_")]
        outputs = self.network(inputs["codes"], inputs["numbers"], Context(*context) if context else None)
        week_times, activity_codes = inputs["origins"].flatten(0, 1).unbind(1)
        for name, loss in self.network.losses.items():
            if isinstance(loss, HistogramLoss):
                logits = loss.bins.adjust_logits(outputs[name], week_times, activity_codes)
                outputs[f"{name}_probabilities"] = logits.softmax(1)
        return {name: output.unflatten(0, inputs["codes"].shape[:2]) for name, output in outputs.items()}


def _name_inputs(codes: Tensor, numbers: Tensor, origins: Tensor, context: Context | None) -> dict[str, Tensor]:
    """Return the graph's inputs, in 64-bit integers and 32-bit floats, which every runtime supports."""
    inputs = {"codes": codes, "numbers": numbers, "origins": origins.unflatten(0, codes.shape[:2])}
    for name, values in vars(context).items() if context else ():
        inputs[f"context_{name}"] = values.unflatten(0, codes.shape[:2])
    return {name: values.float() if values.is_floating_point() else values.long() for name, values in inputs.items()}


def _describe_encoding(preprocessor: Preprocessor, tasks: Sequence[Task]) -> dict[str, Any]:
    encoder = preprocessor.encoder
    codes = [
        {"name": name, "values": [None, *encoder.vocabularies[name]]}
        if name in encoder.vocabularies
        else {"name": name, "values": [None, *_WEEKDAYS] if name == "weekday" else [False, True]}
        for name in encoder.code_names
    ]
    transforms = ["log1p(days)", "log1p(days)", "hours since midnight", *["asinh(value)"] * len(encoder.numeric)]
    columns = zip(encoder.number_names, transforms, encoder.mean.tolist(), encoder.deviation.tolist(), strict=True)
    return {
        "timezone": encoder.timezone,
        "codes": codes,
        "numbers": [dict(zip(("name", "transform", "mean", "deviation"), column, strict=True)) for column in columns],
        "context_numbers": preprocessor.feature_names["context"],
        "outputs": {task.name: _describe_output(task) for task in tasks},
    }


def _describe_output(task: Task) -> dict[str, Any]:
    if isinstance(task, ClassificationTask):
        return {"classes": task.classes}
    return {"bin_edges_days": task.state["edges"].clamp(min=0).tolist()} if "edges" in task.state else {}


@contextmanager
def _suppress_exporter_warnings() -> Iterator[None]:
    """The exporter warns about its own internals, such as the absence of torchvision."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
