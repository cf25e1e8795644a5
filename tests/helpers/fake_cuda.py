"""Emulates CUDA devices on the CPU: enforces CUDA's device and memory rules, and counts host-device transfers.

Installation patches torch for the rest of the process. Kernel selection, TF32, fragmentation and timing are not
emulated.
"""

import os
import sys
import threading
import time
import weakref
from collections import Counter
from functools import cache
from types import SimpleNamespace

import accelerate.big_modeling
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_ATEN = torch.ops.aten
_HOST = torch.device("cpu")
_BACKEND_NAME = "fakegpu"  # Passed to torch's C++ instead of "cuda", for which a CPU build has no device guard.
_COPY_OPERATORS = (_ATEN._to_copy, _ATEN.copy_)
_INDEXING_OPERATORS = (_ATEN.index, _ATEN.index_put, _ATEN.index_put_, _ATEN._index_put_impl_)  # Accept host indices.
_SYNCHRONIZING_OPERATORS = (_ATEN._local_scalar_dense, _ATEN.is_nonzero, _ATEN.nonzero, _ATEN.equal)


class FakeDevices:
    """The state of the fake GPUs.

    Attributes:
        device_count: The number of GPUs.
        capacity_bytes: The memory of each.
        counters: Totals of uploaded_bytes, downloaded_bytes, synchronizations and out_of_memory_errors.
        is_installed: Whether `install_fake_cuda` has been called.
    """

    def __init__(self):
        self.device_count = 1
        self.capacity_bytes = 2**32
        self.counters = Counter()
        self.is_installed = False
        self._storage_addresses = set()
        self._bytes_by_device_index = Counter()

    def get_allocated_bytes(self, device=None):
        """Return the bytes in use on `device`, which is an index, a device, or None for GPU 0."""
        index = device if isinstance(device, int) else torch.device(device or "cuda").index or 0
        return self._bytes_by_device_index[index]

    def allocate_tensor(self, host_tensor, device):
        """Return `host_tensor` as a tensor on `device`, and count its storage against that device's capacity."""
        storage = host_tensor.untyped_storage()
        address = storage._cdata
        if address not in self._storage_addresses:
            size = storage.nbytes()
            if size > 2**12 and self.get_allocated_bytes(device) + size > self.capacity_bytes:
                self.counters["out_of_memory_errors"] += 1
                raise torch.OutOfMemoryError("CUDA out of memory")
            self._storage_addresses.add(address)
            self._bytes_by_device_index[device.index] += size
            weakref.finalize(storage, self._release_storage, address, device.index, size)
        return FakeCudaTensor(host_tensor, device)

    def _release_storage(self, address, device_index, size):
        """Stop counting the freed storage at `address`, of `size` bytes, against its device's capacity."""
        self._storage_addresses.remove(address)
        self._bytes_by_device_index[device_index] -= size


FAKE_DEVICES = FakeDevices()


class FakeEvent:
    """A CUDA event. Operations complete immediately, so synchronizing only yields to other threads."""

    def synchronize(self):
        time.sleep(0.001)


class FakeCudaTensor(torch.Tensor):
    """A tensor that reports `cuda_device` as its device, and stores its values in `host_tensor`."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    is_cuda = True
    is_cpu = False

    def __new__(cls, values, cuda_device=None, requires_grad=False):
        if cuda_device is None:  # accelerate recreates a parameter by calling its class.
            return torch.nn.Parameter(values, requires_grad)
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, device=_translate_name(cuda_device), **layout)
        tensor.host_tensor = values
        tensor.cuda_device = cuda_device
        return tensor

    @property
    def device(self):
        return self.cuda_device

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _dispatch_operation(operation, args, kwargs or {})

    def __tensor_flatten__(self):
        return ["host_tensor"], self.cuda_device

    @staticmethod
    def __tensor_unflatten__(inner_tensors, cuda_device, *_):
        return FakeCudaTensor(inner_tensors["host_tensor"], cuda_device)

    def __repr__(self):
        return f"{self.host_tensor!r} on {self.cuda_device}"

    def __deepcopy__(self, memo):
        return memo.setdefault(id(self), self.detach().clone())

    def numpy(self, **_):
        raise TypeError(f"can't convert {self.cuda_device} device type tensor to numpy")

    def tolist(self):
        return self.cpu().tolist()

    def data_ptr(self):
        return self.host_tensor.data_ptr()

    def untyped_storage(self):
        return self.host_tensor.untyped_storage()


def _translate_device(value):
    """Return the fake backend's device if `value` names a CUDA device, and else `value`."""
    return _translate_name(value) if type(value) in (str, torch.device) else value


@cache
def _translate_name(name):
    """Return `_translate_device(name)` for a string or a `torch.device`."""
    is_cuda_device = str(name).partition(":")[0] == "cuda"
    return torch.device(_BACKEND_NAME, torch.device(name).index or 0) if is_cuda_device else name


def _map_leaves(leaf_type, function, tree):
    """Apply `function` to each `leaf_type` in `tree`. torch's tree_map_only would take half of an operation's time."""
    if isinstance(tree, leaf_type):
        return function(tree)
    if isinstance(tree, (list, tuple)):
        return type(tree)([_map_leaves(leaf_type, function, child) for child in tree])
    if isinstance(tree, dict):
        return {name: _map_leaves(leaf_type, function, child) for name, child in tree.items()}
    return tree


def _dispatch_operation(operation, args, kwargs):
    """Run an aten `operation` under CUDA's rules if it involves a fake GPU, and else unchanged."""
    tensors = []
    _map_leaves(torch.Tensor, tensors.append, (*args, *kwargs.values()))
    operator = operation.overloadpacket
    target_device = kwargs.get("device")
    if target_device is not None and target_device.type == _BACKEND_NAME:
        target_device = torch.device("cuda", target_device.index or 0)
        kwargs = kwargs | {"device": _HOST}
    cuda_devices = [tensor.cuda_device for tensor in tensors if isinstance(tensor, FakeCudaTensor)]
    if not cuda_devices and getattr(target_device, "type", None) != "cuda":
        return operation(*args, **kwargs)
    if target_device is None:
        target_device = tensors[0].device if operator in (_ATEN.copy_, *_INDEXING_OPERATORS) else cuda_devices[0]
    if operator in _COPY_OPERATORS:
        _count_transfer(tensors[-1].device, target_device, tensors[0].nbytes)
    else:
        _require_same_device(operation, tensors, indices=args[1] if operator in _INDEXING_OPERATORS else ())
        if operator in _SYNCHRONIZING_OPERATORS:
            FAKE_DEVICES.counters["synchronizations"] += 1
    return _execute_on_host(operation, args, kwargs, target_device)


def _count_transfer(source_device, target_device, byte_count):
    """Count a copy between the host and a GPU. A download also counts as a synchronization."""
    route = source_device.type, target_device.type
    if route == ("cpu", "cuda"):
        FAKE_DEVICES.counters["uploaded_bytes"] += byte_count
    elif route == ("cuda", "cpu"):
        FAKE_DEVICES.counters["downloaded_bytes"] += byte_count
        FAKE_DEVICES.counters["synchronizations"] += 1


def _require_same_device(operation, tensors, indices):
    """Raise RuntimeError if `tensors` span several devices. As on CUDA, scalars and `indices` may be on the host."""
    index_ids = {id(index) for index in indices}
    devices = {tensor.device for tensor in tensors if tensor.is_cuda or (tensor.ndim and id(tensor) not in index_ids)}
    if len(devices) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {operation} got {devices}")


def _execute_on_host(operation, args, kwargs, target_device):
    """Run `operation` on the host tensors behind its arguments, and return the result on `target_device`."""
    host_args, host_kwargs = _map_leaves(FakeCudaTensor, lambda tensor: tensor.host_tensor, (args, kwargs))
    if operation is _ATEN.mm.dtype:  # Only CUDA implements it, and only from half precision to float32.
        left, right, output_dtype = host_args
        assert (left.dtype.itemsize, left.dtype, output_dtype) == (2, right.dtype, torch.float32)
        return FAKE_DEVICES.allocate_tensor(left.float() @ right.float(), target_device)
    if operation.overloadpacket is _ATEN.histc:  # Only the CUDA kernel accepts integers.
        histogram = operation(host_args[0].float(), *host_args[1:]).to(args[0].dtype)
        return FAKE_DEVICES.allocate_tensor(histogram, target_device)
    result = operation(*host_args, **host_kwargs)
    if target_device.type != "cuda":
        return result
    result = _map_leaves(torch.Tensor, lambda tensor: FAKE_DEVICES.allocate_tensor(tensor, target_device), result)
    return return_and_correct_aliasing(operation, args, kwargs, result) if _has_aliases(operation) else result


@cache
def _has_aliases(operation):
    """Return whether `operation` modifies an argument or returns a view of one."""
    return any(argument.alias_info for argument in operation._schema.arguments)


class _FakeCudaDispatchMode(TorchDispatchMode):
    """Intercepts every operation, including those that create a fake GPU's tensor from host arguments."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return _dispatch_operation(operation, args, kwargs or {})


class _DeviceTranslationMode(TorchFunctionMode):
    """Replaces CUDA devices in the arguments of torch functions with the fake backend's."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function in (torch.device, torch._C._nn._parse_to):
            return function(*args, **kwargs)
        if function is torch.Tensor.new_tensor:
            kwargs.setdefault("device", args[0].device)
        if function is torch.gru and args[0].is_cuda:  # On a device it uses a fused cell, which has no CPU kernel.
            outputs = function(*_map_leaves(FakeCudaTensor, torch.Tensor.cpu, args))
            return tuple(output.to(_translate_device(args[0].device)) for output in outputs)
        kwargs.pop("non_blocking", None)  # It would need pinned memory, which a CPU build cannot allocate.
        translated_kwargs = {name: _translate_device(value) for name, value in kwargs.items()}
        return function(*map(_translate_device, args), **translated_kwargs)


def install_fake_cuda():
    """Patch torch and accelerate so that "cuda" refers to the fake GPUs. This cannot be undone."""
    FAKE_DEVICES.is_installed = True
    _setup_privateuseone_for_python_backend(_BACKEND_NAME)
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"
    return_values = {
        "is_available": True,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "current_device": 0,
        "get_device_name": "Pretend GPU",
        "get_device_capability": (9, 0),
        **dict.fromkeys(["_lazy_init", "empty_cache", "synchronize", "reset_peak_memory_stats"]),
    }
    for name, return_value in return_values.items():
        setattr(torch.cuda, name, lambda *_, return_value=return_value, **__: return_value)
    torch.cuda.device_count = torch.accelerator.device_count = lambda: FAKE_DEVICES.device_count
    for name in ("memory_allocated", "memory_reserved", "max_memory_allocated"):
        setattr(torch.cuda, name, lambda device=None: FAKE_DEVICES.get_allocated_bytes(device))
    torch.cuda.mem_get_info = lambda device=None: (
        FAKE_DEVICES.capacity_bytes - FAKE_DEVICES.get_allocated_bytes(device),
        FAKE_DEVICES.capacity_bytes,
    )
    torch.cuda.get_device_properties = lambda _=None: SimpleNamespace(
        is_integrated=False, total_memory=FAKE_DEVICES.capacity_bytes
    )
    torch.accelerator.current_accelerator = lambda **_: torch.device("cuda")
    torch.backends.cudnn.is_acceptable = lambda _: False
    accelerate.big_modeling.check_cuda_p2p_ib_support = lambda: True
    torch.Tensor.pin_memory = lambda self: self
    torch.cuda.current_stream = lambda device=None: SimpleNamespace(record_event=FakeEvent)
    enter_in_every_thread(_enter_modes)


def enter_in_every_thread(enter_modes):
    """Call `enter_modes` now, and at the start of every new non-daemon thread.

    torch's modes are thread-local, and a profile function is the only hook that each new thread calls.
    """

    def initialize_thread(*_):
        """Remove this profile function, and call `enter_modes` unless the thread is a daemon."""
        sys.setprofile(None)
        # A daemon thread with active modes, such as tqdm's monitor, would abort the process at exit.
        if not threading.current_thread().daemon:
            enter_modes()

    enter_modes()
    threading.setprofile(initialize_thread)


def _enter_modes():
    """Activate device translation and dispatch interception in the current thread."""
    torch.autograd.set_multithreading_enabled(False)
    torch._C._set_only_lift_cpu_tensors(True)
    _DeviceTranslationMode().__enter__()
    _FakeCudaDispatchMode().__enter__()
