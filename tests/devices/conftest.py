"""A GPU for the tests: the real one, or else a mock that enforces CUDA's rules on the CPU."""

import pytest
import torch
from lightning.pytorch.accelerators import CUDAAccelerator
from torch.overrides import TorchFunctionMode
from torch.utils._device import _device_constructors
from torch.utils._pytree import tree_leaves

CUDA = torch.device("cuda:0")
# How values or a module change their device.
MOVING = {"__set__", "_has_compatible_shallow_copy_type", "copy_"}
INDEXING = {"__getitem__", "__setitem__", "index_put"}


def is_on_gpu(tensor):
    return getattr(tensor.untyped_storage(), "on_gpu", False)


def mark_device(result, gpu):
    for leaf in tree_leaves(result):
        if isinstance(leaf, torch.Tensor):
            leaf.untyped_storage().on_gpu = gpu
    return result


class MockCUDA(TorchFunctionMode):
    """Marks the memory that would be on a GPU, and raises where CUDA would."""

    operations = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), func.__name__
        requested = kwargs.get("device")
        if func in _device_constructors():
            requested = requested
        elif name == "to" and isinstance(args[-1], torch.Tensor):
            requested = "cuda" if is_on_gpu(args[-1]) else "cpu"
        elif name == "to":
            requested = torch._C._nn._parse_to(*args[1:], **kwargs)[0]
        elif name == "cpu":
            requested = "cpu"
        with torch._C.DisableTorchFunction():
            if requested is not None and name != "_parse_to":
                return self._create_tensor(
                    func, args, kwargs, torch.device(requested).type == "cuda"
                )
            tensors = [x for x in tree_leaves([args, kwargs]) if isinstance(x, torch.Tensor)]
            if not any(map(is_on_gpu, tensors)) or name in MOVING:
                return func(*args, **kwargs)
            if name == "__deepcopy__":
                return mark_device(func(*args, **kwargs), is_on_gpu(args[0]))
            if func == torch.Tensor.device.__get__:
                return CUDA
            if name == "__array__" or (name == "numpy" and not kwargs.get("force")):
                raise TypeError("NumPy cannot read a tensor on the GPU.")
            if kwargs.get("driver", "gels") != "gels":
                raise RuntimeError("CUDA has no such driver.")
            operands = [args[0], *args[2:]] if name in INDEXING else tensors
            if any(isinstance(x, torch.Tensor) and x.ndim and not is_on_gpu(x) for x in operands):
                raise RuntimeError(f"{name} was given tensors on two devices.")
            self.operations += 1
            return mark_device(func(*args, **kwargs), True)

    def _create_tensor(self, func, args, kwargs, gpu):
        if func.__name__ == "to":
            result = args[0].to(torch._C._nn._parse_to(*args[1:], **kwargs)[1] or args[0].dtype)
        else:
            result = func(*args, **(kwargs | {"device": "cpu"} if func.__name__ != "cpu" else {}))
        return result if is_on_gpu(result) == gpu else mark_device(result.clone(), gpu)


@pytest.fixture
def gpu(monkeypatch):
    """Yield a function that says how much has been done on the device "cuda"."""
    if torch.cuda.is_available():
        yield lambda: torch.cuda.memory_stats().get("allocation.all.allocated", 0)
        return
    monkeypatch.setattr(CUDAAccelerator, "is_available", staticmethod(lambda: True))
    monkeypatch.setattr(CUDAAccelerator, "parse_devices", staticmethod(lambda devices: [0]))
    for hook in ("setup_device", "setup", "teardown"):
        monkeypatch.setattr(CUDAAccelerator, hook, lambda *args: None)
    with MockCUDA() as mock:
        yield lambda: mock.operations
