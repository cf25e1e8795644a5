"""Isolates measurements from process-wide and thread-wide torch settings that the caller may have changed."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch


@contextmanager
def override_attribute(owner: object, name: str, value: object) -> Iterator[None]:
    """Set `owner.name` to `value`, and restore the previous value on exit."""
    previous = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, previous)


def _list_precision_settings() -> list[Any]:
    """Return the objects that have `fp32_precision`, each before those that inherit from it."""
    backends: Any = torch.backends
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    return [
        backends,
        cudnn,
        mkldnn,
        backends.cuda.matmul,
        cudnn.conv,
        cudnn.rnn,
        mkldnn.matmul,
        mkldnn.conv,
        mkldnn.rnn,
    ]


@contextmanager
def reset_torch_state() -> Iterator[None]:
    """Turn off autocast, inference mode, gradients and TF32, and default to float32 on the CPU. Restore on exit.

    A setting that already has the right value is not written, so threads may nest this within one outer scope.
    """
    with ExitStack() as stack:
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        accelerator = torch.accelerator.current_accelerator()
        for device_type in ["cpu", *([accelerator.type] if accelerator else [])]:
            if torch.is_autocast_enabled(device_type):
                stack.enter_context(torch.autocast(device_type, enabled=False))
        if torch.get_default_dtype() != torch.float32:
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(torch.float32)
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        for setting in _list_precision_settings():
            if setting.fp32_precision != "ieee":
                stack.enter_context(override_attribute(setting, "fp32_precision", "ieee"))
        # cuDNN's attention builds a plan for each shape in each thread. The other SDPA backends need none.
        cuda: Any = torch.backends.cuda
        if cuda.cudnn_sdp_enabled() and cuda.math_sdp_enabled():
            stack.callback(cuda.enable_cudnn_sdp, True)
            cuda.enable_cudnn_sdp(False)
        yield
