"""Computes float32 results from half-precision weights, without a float32 copy of the weights.

A bfloat16 logit near 20 has a resolution of 0.125, so the output head is always computed this way. Rows that need
gradients are computed this way in every block: rounding in the residual stream makes an optimiser stop early, on a
different path than in float32.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from graphicl.models.runtime.kernels import get_projection_weights, is_faster

_OUTPUT_CHUNK_SIZE = 1024  # Output features per product, so that a chunk fits in the CPU cache.


def apply_linear_float32(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return `hidden @ weight.T + bias` in float32, on the device of `weight`. Only `hidden` receives gradients.

    Args:
        hidden: [..., input] activations.
        weight: [output, input], in any floating-point dtype.
        bias: [output], or None.
    """
    hidden = hidden.to(weight.device)
    weight = weight.detach()
    if weight.dtype.itemsize > 2:
        output = _multiply_upcast(hidden, weight)
    else:
        output = _MixedPrecisionLinear.apply(hidden.flatten(0, -2), weight)  # type: ignore[no-untyped-call]
        output = output.view(*hidden.shape[:-1], len(weight))
    return output if bias is None else output + bias.detach()


def build_float32_forwards(model: Any) -> dict[nn.Module, Callable[..., Any]]:
    """Return replacement forwards that keep the activations of `model` in float32 from the embedding onwards."""
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    forwards: dict[nn.Module, Callable[..., Any]] = {embedding: partial(_upcast_output, embedding.forward)}
    for projection, weight in get_projection_weights(model).items():
        if projection is not head:
            forwards[projection] = partial(apply_linear_float32, weight=weight, bias=projection.bias)
    for module in model.modules():
        if type(module) is nn.LayerNorm:
            forwards[module] = partial(_apply_layer_norm, module)
    return forwards


def _upcast_output(forward: Callable[..., Tensor], *inputs: Any) -> Tensor:
    """Return `forward(*inputs)` in float32."""
    return forward(*inputs).float()


def _apply_layer_norm(norm: nn.LayerNorm, hidden: Tensor) -> Tensor:
    """Apply `norm` with its parameters cast to the dtype of `hidden`."""
    weight, bias = (None if parameter is None else parameter.to(hidden) for parameter in (norm.weight, norm.bias))
    return nn.functional.layer_norm(hidden, norm.normalized_shape, weight, bias, norm.eps)


class _MixedPrecisionLinear(torch.autograd.Function):
    """The product `hidden @ weight.T`, with a half-precision weight and a float32 result.

    A float32 input is split into the sum of a high and a low half-precision part. The backward pass stays in half
    precision, where its error is relative to the gradient's own size.
    """

    @staticmethod
    def forward(context: Any, hidden: Tensor, weight: Tensor) -> Tensor:
        """Return `hidden @ weight.T` in float32."""
        context.save_for_backward(weight)
        hidden_high = hidden.to(weight.dtype)
        hidden_low = None if hidden.dtype == weight.dtype else (hidden - hidden_high).to(weight.dtype)
        if hidden.is_cuda:  # The only device on which torch can return the unrounded float32 product.
            output = torch.mm(hidden_high, weight.T, out_dtype=torch.float32)
            return output if hidden_low is None else output.add_(hidden_low @ weight.T)
        output = hidden.new_empty((len(hidden), len(weight)), dtype=torch.float32)
        is_compensated = hidden.is_cpu and _is_compensated_product_faster(weight.dtype)
        for start in range(0, len(weight), _OUTPUT_CHUNK_SIZE):
            chunk = slice(start, start + _OUTPUT_CHUNK_SIZE)
            if is_compensated:
                output[:, chunk] = _multiply_compensated(hidden_high, weight[chunk], hidden_low)
            else:
                output[:, chunk] = _multiply_upcast(hidden, weight[chunk])
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        """Return the gradient with respect to `hidden`, and None for the weight."""
        (weight,) = context.saved_tensors
        if weight.dtype == torch.bfloat16:
            return gradient.to(weight.dtype) @ weight, None
        scale = torch.linalg.vector_norm(gradient, dim=-1, keepdim=True) + 1e-30  # Prevents float16 underflow.
        return (gradient / scale).to(weight.dtype) @ weight * scale, None


def _multiply_upcast(hidden: Tensor, weight: Tensor) -> Tensor:
    """Return `hidden @ weight.T`, with both cast to float32."""
    return hidden.float() @ weight.float().T


def _multiply_compensated(hidden_high: Tensor, weight: Tensor, hidden_low: Tensor | None = None) -> Tensor:
    """Return `(hidden_high + hidden_low) @ weight.T` in float32, from half-precision products.

    A product accumulates in float32 and rounds last, so a second product can recover the first one's rounding error.
    """
    rounded = hidden_high @ weight.T
    correction = torch.addmm(rounded, hidden_high, weight.T, beta=-1)
    if hidden_low is not None:
        correction.addmm_(hidden_low, weight.T)
    return rounded.float().add_(correction)


@cache
def _is_compensated_product_faster(dtype: torch.dtype) -> bool:
    """Return True if `_multiply_compensated` is accurate for `dtype` on this CPU, and faster than upcasting."""
    weight = torch.arange(_OUTPUT_CHUNK_SIZE * 512).sin().to(dtype).view(-1, 512)
    hidden = weight[:128]
    multiply_compensated = partial(_multiply_compensated, hidden, weight)
    multiply_upcast = partial(_multiply_upcast, hidden, weight)
    # Not every kernel rounds last.
    is_accurate = torch.allclose(multiply_compensated(), multiply_upcast(), rtol=1e-4, atol=1e-3)
    return is_accurate and is_faster(multiply_compensated, baseline=multiply_upcast)
