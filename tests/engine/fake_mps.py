"""A stand-in for Apple's GPU that computes real values, so that whole commands can run on it.

Tensors stay on the CPU. Those that were sent to "mps" have their memory marked, say that they are there, and meet a
GPU's refusals: float64, NumPy, tensors that were left on the CPU, `foreach=True`, and pooling to sizes that do not
divide. No kernel of Apple's runs, and backward passes are not watched.
"""

import os

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

MPS = torch.device("mps", 0)
TAKE_BOTH_DEVICES = ("copy_", "__getitem__", "__setitem__", "__set__", "_has_compatible_shallow_copy_type")


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor) and not leaf.is_meta]


def is_on_mps(tensor):
    return hasattr(tensor.untyped_storage(), "on_mps")


def mark(result):
    for tensor in tensors_in(result):
        if tensor.dtype == torch.float64:
            raise TypeError("mps has no float64")
        tensor.untyped_storage().on_mps = True
    return result


def named_device(value):
    is_name = isinstance(value, torch.device) or (isinstance(value, str) and value.split(":")[0] in ("cpu", "mps"))
    return torch.device(value).type if is_name else None


class FakeMps(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, function.__name__
        given = tensors_in((args, kwargs))
        any_on_mps = any(map(is_on_mps, given))
        if name == "__get__" and any_on_mps:
            answers = {"device": MPS, "is_cpu": False, "is_mps": True}
            attribute = getattr(function.__self__, "__name__", "")
            return answers[attribute] if attribute in answers else mark(function(*args))
        if name in ("numpy", "__array__") and any_on_mps:
            raise TypeError("NumPy cannot read a tensor on mps")
        if name == "adaptive_avg_pool2d" and any_on_mps and np.mod(args[0].shape[-2:], args[1]).any():
            raise RuntimeError("adaptive pooling on mps needs sizes that divide")
        if name == "_parse_to" and any_on_mps:  # a module's `to`, given a tensor
            return (MPS, *function(*args, **kwargs)[1:])
        if name in ("_parse_to", "device"):
            return function(*args, **kwargs)

        target = "cpu" if name == "cpu" else next(filter(None, map(named_device, [*args, *kwargs.values()])), None)
        if name in ("to", "type_as") and len(given) == 2:
            target = "mps" if is_on_mps(given[1]) else "cpu"
        if target:
            args, kwargs = tree_map(lambda value: "cpu" if named_device(value) == "mps" else value, (args, kwargs))
            result = function(*args, **kwargs)
            if name in ("to", "type_as", "cpu", "as_tensor") and any_on_mps != (target == "mps"):
                result = result.clone()
            return mark(result) if target == "mps" else result
        if name in TAKE_BOTH_DEVICES:
            if name == "__getitem__" and any_on_mps and not is_on_mps(args[0]):
                raise RuntimeError("a tensor on the CPU has indices on mps")
            any_on_mps = is_on_mps(args[0])
        elif any_on_mps and any(tensor.ndim and not is_on_mps(tensor) for tensor in given):
            raise RuntimeError(f"{name} mixes tensors of the CPU and mps")
        result = function(*args, **kwargs)
        return mark(result) if any_on_mps else result


def use_it():
    """For the rest of this process."""
    os.environ["DIPTYCH_DEVICE"] = "mps"
    torch.backends.mps.is_available = lambda: True
    torch.mps.manual_seed = torch.mps.set_rng_state = torch.mps.get_rng_state = lambda *args: None
    clip_grad = torch.nn.utils.clip_grad
    clip_grad._has_foreach_support = clip_grad._device_has_foreach_support = lambda *args: False
    FakeMps().__enter__()
