"""Chooses the device and dtype on which a model runs."""

import os
from pathlib import Path
from typing import Any

import psutil
import torch

from graphicl.errors import SetupError

_DEVICE_FILE_DIRECTORY = Path("/dev")
_ACCELERATOR_TYPES = ("cuda", "mps", "xpu", "hpu", "mtia", "npu")


def choose_device(requested_device: str | None) -> str:
    """Return `requested_device` after validating it, or for None, "cuda" if it is available and else "cpu".

    Raises:
        SetupError: If `requested_device` is unknown or unavailable, or it is None and torch cannot use an installed
            NVIDIA GPU.
    """
    if requested_device is None:
        return _choose_default_device()
    device_type, _, index = requested_device.partition(":")
    is_valid_index = (index or "0").isdecimal()
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    is_current_accelerator = accelerator is not None and accelerator.type == device_type
    device_count = torch.accelerator.device_count() if is_current_accelerator else 0
    if requested_device == "cpu" or (is_valid_index and int(index or 0) < device_count):
        return requested_device
    is_known_type = device_type in _ACCELERATOR_TYPES or is_current_accelerator
    if not (is_known_type and is_valid_index):
        raise SetupError(
            f"There is no device '{requested_device}'. Use cpu, or an accelerator such as cuda, cuda:1 or mps."
        )
    raise SetupError(
        f"--device={requested_device} was requested, but torch {torch.__version__} sees {device_count} "
        f"{device_type.upper()} devices. Check the driver and that torch is built for {device_type.upper()}, or use "
        "--device=cpu."
    )


def _choose_default_device() -> str:
    """Return "cuda" or "cpu". Raise SetupError instead of silently ignoring an NVIDIA GPU that torch cannot use."""
    if torch.cuda.is_available():
        return "cuda"
    if _has_nvidia_gpu():
        raise SetupError(
            f"This machine has an NVIDIA GPU that torch {torch.__version__} cannot use. Update the driver, or "
            "install a torch that is built for its CUDA version. To run on the CPU, pass --device=cpu."
        )
    return "cpu"


def _has_nvidia_gpu() -> bool:
    """Return True if an NVIDIA GPU is installed and CUDA_VISIBLE_DEVICES does not hide it."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    # A CPU-only build of torch counts no devices, so check the driver's device files too.
    return torch.cuda.device_count() > 0 or any(_DEVICE_FILE_DIRECTORY.glob("nvidia[0-9]*"))


def choose_dtype(checkpoint_dtype: str, device: str, is_bfloat16_fast: bool) -> str:
    """Return `checkpoint_dtype` if it is a half precision that is fast on `device`, and else "float32".

    One half precision never replaces the other, because a float16 model loses much of its accuracy in bfloat16.
    """
    if checkpoint_dtype == "bfloat16" and is_bfloat16_fast:
        return checkpoint_dtype
    if checkpoint_dtype == "float16" and device != "cpu":
        return checkpoint_dtype
    return "float32"


def has_fast_bfloat16(device: str) -> bool:
    """Return True if `device` has native bfloat16 instructions. Accelerators other than CUDA are assumed to."""
    if device.startswith("cuda"):
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    if device != "cpu":
        return True
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


def get_placement_options(device: str) -> dict[str, Any]:
    """Return the `from_pretrained` arguments that load a model onto `device`.

    "cuda" uses as few GPUs as possible, and reserves a fifth of each one's free memory for activations.
    """
    if device != "cuda":
        return {"device_map": device}
    torch.cuda.empty_cache()  # Release the previous model's cached memory.
    gpu_budgets = {gpu: torch.cuda.mem_get_info(gpu)[0] * 4 // 5 for gpu in range(torch.cuda.device_count())}
    return {"device_map": "sequential", "max_memory": {**gpu_budgets, "cpu": psutil.virtual_memory().available}}


def describe_hardware(device: str) -> str:
    """Return the accelerator's product name, or the CPU's name and torch's thread count."""
    if device != "cpu":
        get_device_name = getattr(torch.get_device_module(device), "get_device_name", str)
        return str(get_device_name(device))
    return f"{torch.cpu.get_capabilities().get('cpu_name', 'CPU')}, {torch.get_num_threads()} threads"
