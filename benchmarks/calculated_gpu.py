"""Simulate a full run at Llama-3.1-8B's shape on a stub device that only waits for an H100's calculated time.

    python -m benchmarks.calculated_gpu thorough

The engine and transformers run unmodified, on meta tensors. Each operation is queued for the longer of its compute time
and its memory transfer time. Host time is real, and includes the stub's overhead, which exceeds a kernel launch.
Outputs are noise, so the pullback runs to its step limit. The stub patches torch for the rest of the process.
"""

import json
import sys
import tempfile
import time
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from benchmarks.subjects import LLAMA_SHAPE, open_random_weights_study, run_all_claims
from graphicl.execution.runner import Runner
from graphicl.models.engines import full_passes
from graphicl.models.engines.replay import ReplayEngine
from graphicl.models.protocol import SiteInfo
from graphicl.models.runtime import attention, devices, kernels, mixed_precision
from graphicl.models.runtime.hooked_model import HookedModel, LogitsMode
from graphicl.models.variants import HookPoint
from tests.helpers.fake_cuda import enter_in_every_thread

# About 70% of the SXM H100's peak rates, and half of that for fused attention.
BF16_FLOPS = 700e12
FP32_FLOPS = 47e12
ATTENTION_FLOPS = 350e12
MEMORY_BYTES_PER_SECOND = 2.4e12
BUS_BYTES_PER_SECOND = 25e9
MIN_KERNEL_SECONDS = 3e-6
FREE_MEMORY_BYTES = 60 * 2**30
_OPS = torch.ops.aten
_GATHER_OPS = (_OPS.index, _OPS.index_select, _OPS.embedding, _OPS.gather)
_ZERO_COST_OPS = (_OPS._unsafe_view, _OPS.empty, _OPS.new_empty, _OPS.empty_like, _OPS.empty_strided)
_NOISE = -4 - np.random.default_rng(0).random(2**24, dtype=np.float32)


class SimulatedStream:
    """A simulated CUDA stream.

    Attributes:
        completion_time: The `time.perf_counter()` value at which all queued kernels will have finished.
        busy: Device seconds by kernel category.
        traffic: Counts of synchronizations and of bytes copied in each direction.
    """

    def __init__(self):
        self.completion_time = 0.0
        self.busy = Counter()
        self.traffic = Counter()

    def enqueue(self, category, seconds):
        self.completion_time = max(self.completion_time, time.perf_counter()) + seconds
        self.busy[category] += seconds

    def record_event(self):
        return SimpleNamespace(
            synchronize=lambda deadline=self.completion_time: time.sleep(max(0, deadline - time.perf_counter()))
        )

    def synchronize(self):
        self.traffic["syncs"] += 1
        self.record_event().synchronize()


QUEUE = SimulatedStream()
# (operation, argument signatures) -> (cost, output layout, is_in_place, has_host_index)
_OPERATION_CACHE = {}


def _get_signature(value):
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype, value.is_meta
    return tuple(map(_get_signature, value)) if isinstance(value, list | tuple) else (type(value), value)


def _list_tensors(values):
    """Return the tensors in `values`, flattening one level of lists and tuples."""
    groups = (value if isinstance(value, list | tuple) else [value] for value in values)
    return [item for group in groups for item in group if isinstance(item, torch.Tensor)]


def _estimate_cost(operation, args, kwargs, result):
    """Return (kernel category, device seconds) for `operation`, or None if it launches no kernel."""
    packet = operation.overloadpacket
    outputs = _list_tensors([result])
    if packet in _ZERO_COST_OPS or not any(tensor.is_meta for tensor in outputs):
        return None
    if packet in _GATHER_OPS:
        inputs = outputs
    elif packet.__name__.startswith("new_"):
        inputs = []
    else:
        inputs = _list_tensors(args)
    byte_count = sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in (*inputs, *outputs))
    if packet not in flop_registry:
        return "other kernels", max(byte_count / MEMORY_BYTES_PER_SECOND, MIN_KERNEL_SECONDS)
    flop_count = flop_registry[packet](*_list_tensors(args), out_val=result)
    category, rate = (
        ("fp32 products", FP32_FLOPS) if inputs[0].dtype == torch.float32 else ("bf16 products", BF16_FLOPS)
    )
    return category, max(flop_count / rate, byte_count / MEMORY_BYTES_PER_SECOND, MIN_KERNEL_SECONDS)


class _SimulatedTimingMode(TorchDispatchMode):
    """Queues each operation's calculated time on QUEUE, and blocks wherever CUDA would synchronize."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operation.is_view:
            return operation(*args, **kwargs)
        if operation is _OPS._local_scalar_dense.default and args[0].is_meta:
            QUEUE.synchronize()
            return True
        if (
            operation is _OPS._to_copy.default
            and (target_device := kwargs.get("device"))
            and target_device != args[0].device
        ):
            return _simulate_copy(args[0], target_device, kwargs)
        key = operation, _get_signature(args), _get_signature(tuple(kwargs.items()))
        if (entry := _OPERATION_CACHE.get(key)) is None:
            result = operation(*args, **kwargs)
            cost = _estimate_cost(operation, args, kwargs, result)
            is_gather = operation.overloadpacket in _GATHER_OPS
            has_host_index = is_gather and cost and not all(tensor.is_meta for tensor in _list_tensors(args))
            has_layout = cost and isinstance(result, torch.Tensor)
            layout = (result.shape, result.stride(), result.dtype) if has_layout else None
            _OPERATION_CACHE[key] = cost, layout, operation._schema.is_mutable, has_host_index
        else:
            cost, layout, is_in_place, has_host_index = entry
            if layout:  # Skip the meta kernel, which takes far longer than a real kernel launch.
                shape, strides, dtype = layout
                result = args[0] if is_in_place else torch.empty_strided(shape, strides, dtype=dtype, device="meta")
            else:
                result = operation(*args, **kwargs)
        if has_host_index:
            QUEUE.synchronize()
        if cost:
            QUEUE.enqueue(*cost)
        return result


def _simulate_copy(tensor, target_device, kwargs):
    """Queue a host-device copy, and return a meta tensor for an upload, or placeholder values for a download."""
    QUEUE.enqueue("copies", tensor.nbytes / BUS_BYTES_PER_SECOND)
    QUEUE.traffic["bytes up" if target_device.type == "meta" else "bytes down"] += tensor.nbytes
    if not kwargs.get("non_blocking"):
        QUEUE.synchronize()
    if target_device.type == "meta":
        return torch.empty(tensor.shape, dtype=kwargs.get("dtype") or tensor.dtype, device=target_device)
    if tensor.dtype == torch.bool:  # False would mean that no edit changes an activation, so that none would be run.
        return torch.ones(tensor.shape, dtype=torch.bool)
    if not tensor.is_floating_point():
        return torch.zeros(tensor.shape, dtype=tensor.dtype)
    # Return overlapping views of _NOISE, because a real copy takes no host time.
    strides = [4 * (1 + 101 * axis) for axis in reversed(range(tensor.ndim))]
    start = QUEUE.traffic["bytes down"] // 4096 % 1_000_003
    return torch.from_numpy(np.lib.stride_tricks.as_strided(_NOISE[start:], tensor.shape, strides))


def _simulate_fused_attention(query, key, value, **_):
    QUEUE.enqueue("attention", max(2 * query.numel() * key.shape[2] / ATTENTION_FLOPS, MIN_KERNEL_SECONDS))
    return torch.empty_like(query)


def create_stub_engine(config):
    """Return a ReplayEngine for a meta-device model of `config`, and patch torch to simulate its timing."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    with mock.patch.object(torch.Tensor, "is_meta", False):
        hooked_model = HookedModel(model)
    hooked_model.attention = attention.IMPLEMENTATION_NAME
    hooked_model.logits_mode = LogitsMode.FLOAT32
    hooked_model.get_free_bytes = lambda: FREE_MEMORY_BYTES
    hooked_model.gradient_forwards = mixed_precision.build_float32_forwards(model)
    norms = (module for module in model.modules() if type(module) is type(model.model.norm))
    hooked_model.forwards = {module: partial(kernels._rms_norm, module) for module in norms}
    blocks = list(range(config.num_hidden_layers))
    hooked_model.site_modules = {
        HookPoint(block, "head"): hooked_model.blocks[block].self_attn.o_proj for block in blocks
    }
    engine = ReplayEngine(hooked_model, can_skip_blocks=True)
    engine.can_truncate = True
    engine.validate_sites = lambda _: SiteInfo({"head": blocks, "pattern": blocks}, config.num_attention_heads)
    devices.ASYNC_DEVICE_TYPES.add("meta")
    full_passes._MAX_OUTPUT_COUNTS["meta"] = full_passes._MAX_OUTPUT_COUNTS["cuda"]
    torch.Tensor.is_cuda = property(lambda self: self.is_meta)
    torch.Tensor.pin_memory = lambda self: self
    torch.cuda.current_stream = lambda _: QUEUE
    torch.nn.functional.scaled_dot_product_attention = _simulate_fused_attention
    # A single multiplication has the same memory traffic as the fused kernel.
    torch.nn.functional.rms_norm = lambda hidden, _, weight, __: hidden * weight
    enter_in_every_thread(lambda: _SimulatedTimingMode().__enter__())
    return engine


def simulate_run(profile, directory):
    """Run both papers under `profile` on the stub, and return the token counts, timings and errors."""
    runner = open_random_weights_study(
        LLAMA_SHAPE, directory / "model", profile=profile, device="cpu", store=directory
    ).runner
    engine = create_stub_engine(LLAMA_SHAPE)
    info = replace(runner.info, device="cuda", load=lambda _: engine)
    study, results, seconds = run_all_claims(Runner(info, runner.profile, 0, runner.store))
    busy_seconds = QUEUE.busy.total()
    model_seconds = Counter()
    for (experiment, _), usage in study.usage.items():
        model_seconds[experiment.name] += usage.model_seconds
    return {
        "tokens": study.cost.tokens,
        "replays": study.cost.replays,
        "seconds": round(seconds, 1),
        "idle share": round(1 - busy_seconds / seconds, 3),
        "device's seconds": {name: round(duration, 1) for name, duration in QUEUE.busy.most_common()},
        "model's seconds": {
            name: round(duration, 1) for name, duration in model_seconds.most_common() if duration > 0.05
        },
        **QUEUE.traffic,
        "errors": sorted({result.reason for result in results if result.verdict == "error"}),
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        print(json.dumps(simulate_run(sys.argv[1], Path(temporary_directory)), indent=1))
