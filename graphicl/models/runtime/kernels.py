"""Faster `forward` replacements: prepacked projections on the CPU, fused RMS norms on CUDA, and a fused GELU.

Prepacking is used only where a short benchmark favours it. Load-time validation covers both.
"""

import inspect
import timeit
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import psutil
import torch
from torch import Tensor, nn
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

_BENCHMARK_ROUND_COUNT = 7
_BENCHMARK_ROW_COUNT = 256
_BENCHMARK_MAX_WIDTH = 2048


def is_faster(candidate: Callable[[], object], baseline: Callable[[], object]) -> bool:
    """Return True if the best time of `candidate` over several rounds is below that of `baseline`.

    The calls alternate, so that a spike in system load slows both.
    """
    candidate_seconds, baseline_seconds = [], []
    with torch.no_grad():
        for _ in range(_BENCHMARK_ROUND_COUNT):
            candidate_seconds.append(timeit.timeit(candidate, number=1))
            baseline_seconds.append(timeit.timeit(baseline, number=1))
    return min(candidate_seconds) < min(baseline_seconds)


def get_projection_weights(root: nn.Module) -> dict[Any, Tensor]:
    """Return the [output, input] weight of each `nn.Linear` and `Conv1D` under `root`. Subclasses are excluded."""
    projections: list[Any] = [module for module in root.modules() if type(module) in (nn.Linear, Conv1D)]
    return {module: module.weight.T if isinstance(module, Conv1D) else module.weight for module in projections}


def build_packed_forwards(blocks: nn.ModuleList) -> dict[nn.Module, Callable[..., Any]]:
    """Return a `forward` with a prepacked weight for each projection in `blocks` that is faster with one.

    Prepacking converts a weight to oneDNN's layout once, instead of at every call, and keeps a second copy of it. The
    result is empty unless all weights are on the CPU, in a supported dtype, and within a third of the available memory.
    """
    weights = {
        module: weight for module, weight in get_projection_weights(blocks).items() if "forward" not in vars(module)
    }
    weight_bytes = sum(weight.nbytes for weight in weights.values())
    is_supported = all(weight.is_cpu and _can_pack(weight.dtype) for weight in weights.values())
    if not (is_supported and weight_bytes < psutil.virtual_memory().available / 3):
        return {}
    return {
        module: partial(_apply_packed_linear, _pack_weight(weight), module.bias, module.forward)
        for module, weight in weights.items()
        if _is_packing_faster(weight.dtype, *(min(width, _BENCHMARK_MAX_WIDTH) for width in weight.shape))
    }


def _can_pack(dtype: torch.dtype) -> bool:
    """Return True if oneDNN is available and supports `dtype` on this CPU."""
    if not torch.backends.mkldnn.is_available():  # type: ignore[no-untyped-call]
        return False
    return dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def _pack_weight(weight: Tensor) -> Tensor:
    """Return a copy of `weight` in oneDNN's layout."""
    packed_weight: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 1024)
    return packed_weight


@cache
def _is_packing_faster(dtype: torch.dtype, output_width: int, input_width: int) -> bool:
    """Return True if a projection of this shape and `dtype` is faster with a prepacked weight."""
    weight = torch.ones(output_width, input_width, dtype=dtype)
    hidden = torch.ones(_BENCHMARK_ROW_COUNT, input_width, dtype=dtype)
    original_forward = partial(nn.functional.linear, weight=weight)
    packed_forward = partial(_apply_packed_linear, _pack_weight(weight), None, original_forward)
    return is_faster(partial(packed_forward, hidden), baseline=partial(original_forward, hidden))


def _apply_packed_linear(
    packed_weight: Tensor, bias: Tensor | None, original_forward: Callable[[Tensor], Tensor], hidden: Tensor
) -> Tensor:
    """Project `hidden` with `packed_weight`, or with `original_forward` if it requires gradients."""
    if hidden.requires_grad:  # The packed kernel has no backward pass.
        return original_forward(hidden)
    output: Tensor = torch.ops.mkldnn._linear_pointwise(hidden, packed_weight, bias, "none", [], "")
    return output


def build_fused_activations(model: nn.Module) -> dict[nn.Module, Callable[..., Any]]:
    """Return a fused `forward` for each tanh-approximated GELU, which GPT-2's class computes in eight operations."""
    activations = (module for module in model.modules() if type(module) is NewGELUActivation)
    fused_forward = partial(nn.functional.gelu, approximate="tanh")
    return {activation: fused_forward for activation in activations if "forward" not in vars(activation)}


def build_fused_norms(model: nn.Module) -> dict[nn.Module, Callable[..., Any]]:
    """Return a fused `forward` for each standard RMS norm on CUDA. It takes one kernel, and transformers' eight."""
    norms: list[Any] = [module for module in model.modules() if type(module).__name__.endswith("RMSNorm")]
    return {norm: partial(_rms_norm, norm) for norm in norms if _can_fuse_norm(norm)}


def _can_fuse_norm(norm: Any) -> bool:
    """Return True if `norm` is on CUDA and equals `_rms_norm`.

    Some classes named RMSNorm add one to the weight, take a gate, or normalise in groups.
    """
    if "forward" in vars(norm) or not hasattr(norm, "variance_epsilon") or getattr(norm, "weight", None) is None:
        return False
    if len(inspect.signature(norm.forward).parameters) != 1 or norm.weight.ndim != 1 or not norm.weight.is_cuda:
        return False
    hidden = torch.linspace(-1, 3, len(norm.weight), device=norm.weight.device).to(norm.weight.dtype)[None, None]
    native_output = norm.forward(hidden)
    fused_output = _rms_norm(norm, hidden)
    if native_output.dtype != fused_output.dtype:
        return False
    return torch.allclose(native_output, fused_output, rtol=4 * torch.finfo(native_output.dtype).eps, atol=1e-6)


def _rms_norm(norm: Any, hidden: Tensor) -> Tensor:
    """Apply torch's fused RMS norm to `hidden`, with the weight and epsilon of `norm`."""
    return nn.functional.rms_norm(hidden, norm.weight.shape, norm.weight.detach().to(hidden), norm.variance_epsilon)
