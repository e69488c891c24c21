"""CPU tensors that say they are on a GPU, and that refuse to mix as CUDA's would.

It shows where the package makes its tensors, and nothing about CUDA's kernels or streams.
"""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

CPU = torch.device("cpu")


def _on(index):
    labels = {"is_cuda": True, "is_cpu": False, "device": torch.device("cuda", index)}
    labels |= {"__module__": "torch", "__torch_function__": torch._C._disabled_torch_function_impl}
    return type("Tensor", (torch.Tensor,), labels)


KINDS = {kind.device: kind for kind in map(_on, range(2))} | {CPU: torch.Tensor}


def _device(given):
    device = torch.device(given)
    device = torch.device("cuda", device.index or 0) if device.type == "cuda" else device
    if device not in KINDS:
        raise RuntimeError("CUDA error: invalid device ordinal")
    return device


def _moved(tensor, device):
    return tensor if tensor.device == device else tensor.clone().as_subclass(KINDS[device])


class Labelling(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, dict(kwargs or {})
        if name in ("cpu", "cuda"):
            return _moved(args[0], _device(name))
        if name == "to" and isinstance(args[1], str | torch.device):
            return _moved(args[0], _device(args[1]))
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        devices = {x.device for x in tensors if x.ndim or x.is_cuda}
        if len(devices) > 1:
            raise RuntimeError(f"{name} expected all tensors on one device, not {devices}")
        device = _device(kwargs.pop("device", None) or next(iter(devices), CPU))
        if name in ("numpy", "__array__") and device != CPU:
            if not kwargs.get("force"):
                raise TypeError(f"can't convert {device} device type tensor to numpy")
            args = (_moved(args[0], CPU),)

        def labelled(tensor):
            return tensor if tensor.device == device else tensor.as_subclass(KINDS[device])

        return tree_map_only(torch.Tensor, labelled, function(*args, **kwargs))
