"""A device that is not the CPU, as a PrivateUse1 back end over the CPU's memory and kernels.

Like CUDA, it refuses a tensor that was left on the host. Like MPS, it has no FP64. It notes each time that a GPU would
make the host wait. `device: auto` finds it. A back end cannot be removed again, so it lives in a process of its own.
"""

import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from forking import forks
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

NAME = "second"
CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
TENSOR = torch.TensorType.get()
VIEWS = {"as_strided", "view", "_reshape_alias", "unfold", "set_", "is_set_to"}  # they touch no element
READS = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "_unique2", "repeat_interleave"}
INDEXING = {"index", "_index_put_impl_"}  # their indices may be on the host
AUTOCAST = "linear", "matmul", "mm", "bmm", "baddbmm", "scaled_dot_product_attention"


class Wait(NamedTuple):
    operation: str  # "upload" is a blocking copy to the device, and "download" one from it
    place: str  # the innermost function of ours, as "training/modules.py:optimizer_step"


waits: list[Wait] = []


@contextmanager
def second_device():
    """Yield `run(function, *args)`, which calls a module's function in a process that has the device."""
    with ProcessPoolExecutor(1, forks, install) as process:
        yield lambda function, *args: process.submit(function, *args).result()


def _caller(package):
    frame = sys._getframe()
    while frame and not frame.f_globals["__name__"].startswith(package):
        frame = frame.f_back
    return frame


def _note(operation):
    frame = _caller("niels_gpt.")
    file = frame and "/".join(Path(frame.f_code.co_filename).parts[-2:])
    waits.append(Wait(operation, f"{file}:{frame.f_code.co_name}" if frame else ""))


def _host_view(tensor):
    if tensor.is_cpu:
        return tensor
    memory = getattr(tensor.untyped_storage(), "memory", torch.UntypedStorage())
    return torch.empty(0, dtype=tensor.dtype).set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


def _device_view(host, tensor=None):
    if host.dtype == torch.float64 and not _caller("torch.amp."):  # the loss scaler spares only MPS, by its name
        raise TypeError("This device has no float64.")
    memory, place = host.untyped_storage(), torch.device(NAME, 0)
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), place, memory.nbytes())
    storage.memory = memory
    tensor = torch._C._acc.create_empty_tensor((0,), host.dtype) if tensor is None else tensor
    layout = host.storage_offset(), host.shape, host.stride()
    torch.ops.aten.set_.source_Storage_storage_offset.redispatch(CPU_KERNEL, tensor, storage, *layout)
    return tensor


def _kernel(operator, *args, **options):
    name, formals = operator.overloadpacket.__name__, operator._schema.arguments
    if name in VIEWS:
        return operator.redispatch(CPU_KERNEL, *args, **options)
    if name == "_copy_from":
        source, target, non_blocking = *args[:2], any(args[2:])
        if target.is_cpu or (source.is_cpu and not non_blocking):
            _note("download" if target.is_cpu else "upload")
        _host_view(target).copy_(_host_view(source))
        return target
    tensors = [leaf for leaf in tree_leaves((args, options)) if isinstance(leaf, torch.Tensor)]
    indices = [index for index in args[1] if index is not None] if name in INDEXING else []
    if any(tensor.is_cpu and tensor.dim() and not any(tensor is index for index in indices) for tensor in tensors):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got one on the CPU.")
    if name in READS or any(index.is_cpu or index.dtype == torch.bool for index in indices):
        _note(name)
    views = {id(tensor): _host_view(tensor) for tensor in tensors}
    args, options = tree_map_only(torch.Tensor, lambda tensor: views[id(tensor)], (args, options))
    if any(formal.type == TENSOR and isinstance(arg, int | float) for formal, arg in zip(formals, args, strict=False)):
        operator = operator.overloadpacket  # Python gets a number where the dispatcher had wrapped it
    result = operator(*args, **options | ({"device": "cpu"} if "device" in options else {}))
    given = {id(views[id(tensor)]): tensor for tensor in tensors}

    def returned(host):
        if (tensor := given.get(id(host))) is None:
            return _device_view(host)
        if tensor.is_cpu:
            raise RuntimeError(f"Expected all tensors to be on the same device, but {name} writes to the CPU.")
        return tensor if tensor.shape == host.shape else _device_view(host, tensor)  # an `out` that was resized

    return tree_map_only(torch.Tensor, returned, result)


def _autocast(operator, *args, **options):
    def cast(tensor):
        return tensor.to(torch.get_autocast_dtype(NAME)) if tensor.is_floating_point() else tensor

    with torch.autocast(NAME, enabled=False):
        args, options = tree_map_only(torch.Tensor, cast, (args, options))
        return operator(*args, **options)


class _Module(_DummyBackendModule):
    """`torch.second`."""

    def synchronize(self, device=None):
        _note("synchronize")

    def empty_cache(self):
        pass

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]


def install():
    from lightning.pytorch.accelerators import AcceleratorRegistry, CPUAccelerator
    from lightning.pytorch.strategies import SingleDeviceStrategy
    from lightning.pytorch.trainer.connectors.accelerator_connector import _AcceleratorConnector

    from niels_gpt.runtime import devices

    _setup_privateuseone_for_python_backend(NAME, _Module())
    torch.autograd.set_multithreading_enabled(False)  # so that a wait in a backward pass has a place
    install.libraries = fallbacks, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    fallbacks.fallback(_kernel, "PrivateUse1")
    fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    aten.impl("_copy_from", partial(_kernel, torch.ops.aten._copy_from.default), "PrivateUse1")
    for name in AUTOCAST:
        aten.impl(name, partial(_autocast, getattr(torch.ops.aten, name).default), "AutocastPrivateUse1")

    class Accelerator(CPUAccelerator):
        def setup_device(self, device):
            pass

    def strategy(connector):
        return SingleDeviceStrategy(torch.device(NAME, 0) if connector._accelerator_flag == NAME else "cpu")

    AcceleratorRegistry.register(NAME, Accelerator)
    _AcceleratorConnector._choose_strategy = strategy  # Lightning puts all but CUDA and MPS on the CPU
    pytest.MonkeyPatch().setattr(devices, "device_counts", lambda: {NAME: 1, "cpu": 1})  # it fails if that has moved
