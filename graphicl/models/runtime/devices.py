"""Transfers arrays to and from a torch device without blocking the work that is queued on it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from graphicl.common import batch_executor
from graphicl.common.arrays import DeviceArray
from graphicl.models.runtime.torch_state import reset_torch_state

ASYNC_DEVICE_TYPES = {"cuda"}  # Device types that run kernels asynchronously to the host.


@contextmanager
def prepare_forward_pass(gradients: bool = False) -> Iterator[None]:
    """Time the scope as model execution, reset torch's global settings, and enable autograd only if `gradients`."""
    with batch_executor.time_model_execution(), reset_torch_state(), torch.set_grad_enabled(gradients):
        yield


def to_device(array: DeviceArray, device: torch.device) -> Tensor:
    """Return `array` as a tensor on `device`.

    A tensor keeps its dtype. Otherwise floats become float32, and integers int64. A copy to CUDA goes through pinned
    memory, so that it is queued without blocking the host.
    """
    if isinstance(array, Tensor):
        return array.to(device)
    array = np.asarray(array)
    dtype = {"f": np.float32, "b": bool}.get(array.dtype.kind, np.int64)
    tensor = torch.from_numpy(array.astype(dtype, order="C"))
    if device.type in ASYNC_DEVICE_TYPES:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def to_numpy(tensor: Tensor) -> NDArray[Any]:
    """Return `tensor` as a numpy array, with floats in float32.

    On CUDA this waits for the copy of `tensor` only. `.cpu()` would also wait for kernels that another batch queues.
    """
    if tensor.is_floating_point():
        tensor = tensor.detach().float()
    if tensor.device.type not in ASYNC_DEVICE_TYPES:
        return tensor.cpu().numpy()
    host_tensor = tensor.to("cpu", non_blocking=True)
    copy_event = torch.cuda.current_stream(tensor.device).record_event()
    batch_executor.wait_for_device(copy_event.synchronize)
    return host_tensor.numpy()
