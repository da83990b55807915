"""A mock CUDA device: CPU arithmetic under CUDA's placement rules. Use `with simulate_gpu() as mode:`.

It raises where tensors of two devices meet, and `mode.waits` counts host synchronizations. It does not model kernels,
cuDNN, CUDA graphs, CUDA's autocast or NCCL, so it measures nothing about a GPU.
"""

import contextlib
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

GPU = torch.device("cuda", 0)
CROSS_DEVICE_FUNCTIONS = {
    "copy_",
    "_foreach_copy_",
    "_has_compatible_shallow_copy_type",
    "__set__",
    "expand_as",
    "view_as",
}
INDEXING_FUNCTIONS = {"__getitem__", "__setitem__"}
SYNCHRONIZING_FUNCTIONS = {
    *("item", "tolist", "__bool__", "__int__", "__float__", "__index__"),
    *("nonzero", "unique", "bincount", "masked_select", "linalg_solve"),
}


def is_on_gpu(tensor):
    """A sparse tensor has no storage to mark, so it always counts as a CPU tensor."""
    return tensor.layout == torch.strided and getattr(tensor.untyped_storage(), "is_on_mock_gpu", False)


def mark_as_on_gpu(result):
    for tensor in tree_leaves(tuple(result) if isinstance(result, tuple) else result):
        if isinstance(tensor, Tensor):
            tensor.untyped_storage().is_on_mock_gpu = True
    return result


def is_synchronizing_index(index):
    """A mask, and a scalar on the GPU, are read by the host. An index tensor on the CPU is copied with blocking."""
    return isinstance(index, Tensor) and (index.dtype == torch.bool or (index.dim() == 0) == is_on_gpu(index))


class PlacementMode(TorchFunctionMode):
    waits = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if name in ("_parse_to", "device", "untyped_storage", "__repr__", "__reduce_ex__"):
            return func(*args, **kwargs)
        if name in ("to", "cpu", "cuda"):
            return self._move_tensor(name, args[0], args[1:], kwargs)
        if (device := kwargs.get("device")) is not None and torch.device(device).type == "cuda":
            self.waits += name == "tensor"
            return mark_as_on_gpu(func(*args, **kwargs | {"device": "cpu"}))
        tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, Tensor)]
        if not any(map(is_on_gpu, tensors)):
            return func(*args, **kwargs)
        if name == "__get__" and func.__self__.__name__ in ("device", "is_cuda", "is_cpu"):
            return {"device": GPU, "is_cuda": True, "is_cpu": False}[func.__self__.__name__]
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy.")
        if name == "register_hook":
            return func(args[0], lambda gradient: self._call_hook(args[1], mark_as_on_gpu(gradient)))
        if name in CROSS_DEVICE_FUNCTIONS:
            self.waits += name == "copy_" and not all(map(is_on_gpu, tensors)) and not kwargs.get("non_blocking")
            return func(*args, **kwargs)
        if name in INDEXING_FUNCTIONS and is_on_gpu(args[0]):  # Indices may be on the CPU.
            indices = [index for index in tree_leaves(args[1]) if isinstance(index, Tensor)]
            self.waits += any(map(is_synchronizing_index, indices))
            tensors = [t for t in args[2:] if isinstance(t, Tensor) and indices]
        is_in_place = name.endswith("_") and not name.endswith("__") and isinstance(args[0], Tensor)
        if any(not is_on_gpu(t) and t.dim() for t in tensors) or (is_in_place and not is_on_gpu(args[0])):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")
        self.waits += name in SYNCHRONIZING_FUNCTIONS
        result = func(*args, **kwargs)
        return result if device is not None else mark_as_on_gpu(result)

    def _call_hook(self, hook, gradient):
        with self:
            return hook(gradient)

    def _move_tensor(self, name, tensor, args, kwargs):
        copy = kwargs.pop("copy", False)
        if name != "to":
            to_gpu, dtype = name == "cuda", None
        elif args and isinstance(args[0], Tensor):
            to_gpu, dtype = is_on_gpu(args[0]), args[0].dtype
        else:
            device, dtype, _, _ = torch._C._nn._parse_to(*args, **kwargs)
            to_gpu = is_on_gpu(tensor) if device is None else device.type == "cuda"
        changes_device = to_gpu != is_on_gpu(tensor)
        self.waits += changes_device and not kwargs.get("non_blocking")
        result = tensor.to(dtype or tensor.dtype, copy=copy or changes_device)
        return mark_as_on_gpu(result) if to_gpu else result


@contextlib.contextmanager
def simulate_gpu(count=1):
    rng_state = torch.zeros(1, dtype=torch.uint8)
    return_values = {
        "is_available": True,
        "device_count": count,
        "current_device": 0,
        "get_device_capability": (7, 5),
        "get_rng_state": rng_state,
        "get_rng_state_all": [rng_state],
        "is_current_stream_capturing": False,
        "is_bf16_supported": True,
        **dict.fromkeys(["set_device", "set_rng_state", "set_rng_state_all", "synchronize"]),
    }
    with contextlib.ExitStack() as stack:
        for name, value in return_values.items():
            stack.enter_context(mock.patch(f"torch.cuda.{name}", lambda *_, value=value, **__: value))
        stack.enter_context(mock.patch("torch.backends.cudnn.is_acceptable", lambda _: False))
        # Optimizers ask the real driver whether it is capturing a graph.
        stack.enter_context(mock.patch("torch.accelerator.current_accelerator", lambda **_: None))
        yield stack.enter_context(PlacementMode())
