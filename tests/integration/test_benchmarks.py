"""Tests of the benchmarks' random-weight model and simulated GPU."""

import json

import numpy as np
import pytest
import transformers

from benchmarks.subjects import LLAMA_SHAPE, load_stock_model, open_random_weights_study
from tests.helpers.models import SIZES
from tests.helpers.paths import ROOT
from tests.helpers.processes import run_python


def test_cuda_benchmark_model_needs_no_download(tmp_path):
    study = open_random_weights_study(
        transformers.LlamaConfig(**SIZES | {"vocab_size": 512}),
        tmp_path / "random-weights",
        profile="smoke",
        store=tmp_path,
    )
    assert np.isfinite(study.patching()["edited"]).all()
    assert study.runner.engine_info[:2] == ("replay", None)
    assert load_stock_model(study.runner.info) is study.runner.loaded_engine.network.model, (
        "the other libraries share the engine's model"
    )
    full_size_study = open_random_weights_study(LLAMA_SHAPE, tmp_path / "full-size", store=tmp_path)
    assert full_size_study.runner.info.get_size().parameter_count == 8_030_261_248


def test_stub_matmul_time_equals_flop_count_over_throughput():
    script = """if True:
        import numpy as np
        from benchmarks import calculated_gpu as gpu
        from graphicl.models.protocol import Prompt, ReadSpec
        from graphicl.models.variants import HookPoint

        positions = np.full((8, 1), 1399)
        spec = ReadSpec(np.arange(4), positions[:, :0], [HookPoint(31)], positions)
        gpu.create_stub_engine(gpu.LLAMA_SHAPE).read([Prompt(np.arange(1400))] * 8, spec)
        print(gpu.QUEUE.busy["bf16 products"])"""
    process = run_python("-c", script, cwd=ROOT)
    block_parameter_count = 8_030_261_248 - 2 * 128_256 * 4096
    assert json.loads(process.stdout) == pytest.approx(2 * block_parameter_count * 8 * 1400 / 700e12, rel=0.01)
