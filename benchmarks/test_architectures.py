"""The sweep of 243 interventions on a hybrid and on a model with attention sinks, with random weights."""

import numpy as np
import pytest
import torch
from torch.profiler import profile

from benchmarks.subjects import SAMPLE_ROWS, Sweep, copy_to_numpy
from graphicl.models.engines import selection
from graphicl.models.protocol import Prompt
from graphicl.models.runtime import precision
from validation.architectures import build_tiny_architecture

PROMPT_LENGTH = 1400
LAYER_COUNT = 12
_COMMON_CONFIG = {
    "hidden_size": 768,
    "num_hidden_layers": LAYER_COUNT,
    "vocab_size": 32_000,
    "max_position_embeddings": 2048,
}
_COMMON_CONFIG |= {"num_attention_heads": 12, "num_key_value_heads": 2, "head_dim": 64}
CONFIGS = {
    "qwen3_5_text": {
        "intermediate_size": 2048,
        "layer_types": ["linear_attention", "linear_attention", "linear_attention", "full_attention"] * 3,
        "linear_num_key_heads": 6,
        "linear_num_value_heads": 6,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
    },
    "gpt_oss": {
        "intermediate_size": 768,
        "layer_types": ["sliding_attention", "full_attention"] * 6,
        "sliding_window": 128,
    },
}
RNG = np.random.default_rng(0)
SWEEP = Sweep(
    Prompt(RNG.integers(100, 116, PROMPT_LENGTH)),
    np.arange(100, 116),
    np.repeat(np.linspace(20 / 32 * LAYER_COUNT, 28 / 32 * LAYER_COUNT, 9).astype(int), 27),
    RNG.normal(size=(243, 768)).astype(np.float32),
)


def measure_peak_bytes(function):
    """Return the peak CPU memory, in bytes, that torch allocates during `function()`."""
    with profile(profile_memory=True) as profiler:
        function()
    events = profiler.profiler.kineto_results.events()
    allocations = sorted((event.start_ns(), event.nbytes()) for event in events if event.name() == "[memory]")
    return np.cumsum([size for _, size in allocations]).max()


@pytest.fixture(scope="module", params=CONFIGS)
def model(request):
    return build_tiny_architecture(request.param, **_COMMON_CONFIG | CONFIGS[request.param]).to(
        precision.choose_device(None)
    )


@pytest.fixture(scope="module")
def subject(model):
    return selection.start_engine(model, None, "replay", PROMPT_LENGTH)


@torch.no_grad()
def run_stock_pass(model, row):
    input_ids = torch.tensor(SWEEP.prompt.ids[None], device=model.device)
    with model.model.layers[SWEEP.blocks[row]].register_forward_hook(
        lambda _, __, hidden: SWEEP.add_vector(row, hidden)
    ):
        return copy_to_numpy(model(input_ids, use_cache=False, logits_to_keep=1).logits[0, -1, SWEEP.tokens])


def test_graphicl(time_function, benchmark, model, subject, capsys):
    benchmark.group = f"243 interventions on {model.config.model_type}"
    assert subject.name != "full-passes"
    time_function(lambda: SWEEP.compute_logits(subject), rounds=2)
    if model.device.type == "cpu":
        weight_bytes = sum(parameter.nbytes for parameter in model.parameters())
        sweep_bytes = measure_peak_bytes(lambda: SWEEP.compute_logits(subject))
        packed_bytes = sum(module.weight.nbytes for module in subject.network.forwards if hasattr(module, "weight"))
        total_bytes = weight_bytes + packed_bytes + sweep_bytes
        baseline_bytes = weight_bytes + measure_peak_bytes(lambda: run_stock_pass(model, 0))
        with capsys.disabled():
            print(f"\n{model.num_parameters() / 1e6:.0f}M parameters on the engine '{subject.name}'")
            print(f"Memory over that of the weights and one pass: {total_bytes / baseline_bytes:.2f}")
        assert total_bytes <= 2 * baseline_bytes


def test_full_passes(time_function, benchmark, model, subject):
    benchmark.group = f"243 interventions on {model.config.model_type}"
    logits = time_function(
        lambda: np.array([run_stock_pass(model, row) for row in SAMPLE_ROWS]), len(SAMPLE_ROWS) / 243, rounds=1
    )
    np.testing.assert_allclose(SWEEP.compute_logits(subject)[SAMPLE_ROWS], logits, atol=2e-3)
