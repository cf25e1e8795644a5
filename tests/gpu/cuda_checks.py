"""Compares the CUDA code paths with results on the CPU. `make gpu-check` runs these, on real or fake GPUs."""

import gc

import numpy as np
import pandas as pd
import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import graphicl
from benchmarks.subjects import create_study_without_task_checks
from graphicl.edits import Add, Project, Replace, Sweep, Zero
from graphicl.measuring import Prompt
from graphicl.models import resolve_model_info
from graphicl.models.engines import prompt_cache
from graphicl.models.runtime import kernels, precision, span_attention
from graphicl.models.runtime.devices import to_device
from graphicl.models.runtime.hooked_model import HookedModel
from graphicl.papers.mountain_car import tasks
from graphicl.papers.mountain_car.world_model import Car
from tests.helpers.batches import create_batch
from tests.helpers.fake_cuda import FAKE_DEVICES
from tests.helpers.forward_passes import compute_outputs_and_gradient, get_last_states
from tests.helpers.models import build_tiny_model, build_word_tokenizer, save_tiny_model

PAIR_SIZES = {"length": 60, "window": 8, "pairs": 2}
PROFILE = {
    "extends": "smoke",
    "patching": PAIR_SIZES,
    "steering": PAIR_SIZES | {"alphas": [0, 5]},
    "circuits": PAIR_SIZES | {"walks": 2, "labellings": 1},
    "behaviour": {"mixture_ratios": [0, 1]},
    "pullback": {"pairs": 3, "base_prompts": 2, "steps": 1},
}
WEEKDAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]
PROMPT_IDS = np.random.default_rng(0).integers(3, 40, (2, 30)).tolist()
UNEQUAL_PROMPT_IDS = [PROMPT_IDS[0], PROMPT_IDS[1][:23]]  # Close enough in length to share a padded batch.
TOKENS = np.arange(3, 20)
SITES = ("residual", "attention", "mlp", "head")
SITE_BLOCKS = [1, 3]  # One on each of two GPUs. Both have attention in every tested architecture.
TWO_GPU_DEVICE_MAP = {
    "model.embed_tokens": 0,
    "model.rotary_emb": 0,
    "lm_head": 0,  # On the embedding's device, as the two may be tied.
    "model.norm": 1,
    "model.embedding_norm": 1,
    **{f"model.layers.{block}": block // 2 for block in range(4)},
}
WIDE_MODEL_SIZES = {"hidden_size": 1024, "head_dim": 8, "max_position_embeddings": 64}
WIDE_ROW_BYTES = 1024 * 4  # One float32 state of that model: 4 KiB, against 16 KiB for the paper's.


def measure_edits(study):
    """Return the results of the edits that every engine supports: last-position rows with gradients, and suffixes."""
    batch = create_batch(study.runner.loaded_engine, [Prompt(np.array(ids)) for ids in PROMPT_IDS])
    outputs, gradient = compute_outputs_and_gradient(batch.cache([1]), 1, TOKENS)
    cache = batch.cache([1], [28, 29])
    suffix_outputs = cache.edited([Replace(1, cache.get_states(1).flip(0), cache.positions)], TOKENS)
    return np.concatenate([array.ravel() for array in (outputs, gradient, batch.transfer.to_host(suffix_outputs))])


def measure_mixed_length_edits(study):
    """Return the results of editing prompts of different lengths in one batch, as `paths` and `pullback` do."""
    prompts = [Prompt(np.array(PROMPT_IDS[0])), Prompt(np.array(PROMPT_IDS[1][:9]))]
    batch = create_batch(study.runner.loaded_engine, prompts)
    for index in range(len(prompts)):
        batch.select_trials([index]).read(tokens=TOKENS, blocks=[1], keep=[0])
    cache = batch.get_kept_cache([1])
    outputs = batch.transfer.to_host(cache.edited([Replace(1, get_last_states(cache, 1)[::-1])], TOKENS))
    return np.concatenate([array.ravel() for array in (outputs, *compute_outputs_and_gradient(cache, 1, TOKENS))])


def measure_site_edits(study):
    """Return the results of each kind of edit at each site, read in place and at the end, and of edited states."""
    positions = [5, -3]
    edits, results = [], []
    for site in SITES:
        states = study.states(UNEQUAL_PROMPT_IDS, SITE_BLOCKS, positions, site=site)
        vectors = np.random.default_rng(0).normal(size=(2, *states.shape[3:]))
        for index, block in enumerate(SITE_BLOCKS):
            edits += [
                Replace(block, states[::-1, index], positions, site),
                Add(block, vectors[0], positions, site, strength=[1, -2]),
                Zero(block, positions, site, head=[[0, 2], [1]] if site == "head" else None),
                Project(block, vectors, positions, site),
            ]
        results += [states, study.states(UNEQUAL_PROMPT_IDS, -1, positions, site=site, edits=edits[-8:])]
    results.append(study.edited(UNEQUAL_PROMPT_IDS, edits, TOKENS, "own"))
    results.append(study.edited(UNEQUAL_PROMPT_IDS, [[], *edits, edits[1::4]], TOKENS, [-3, -1]))
    assert not study.runner.describe_sites().notes, "no site may fall back to full passes"
    return np.concatenate([array.ravel() for array in results])


MEASUREMENTS = {
    "patching": lambda study: study.patching(),
    "steering": lambda study: study.steering(),
    "edits": measure_edits,
    "mixed_length_edits": measure_mixed_length_edits,
    "site_edits": measure_site_edits,
    "attention": lambda study: study.attention(UNEQUAL_PROMPT_IDS, SITE_BLOCKS, [5, -1]),
    "head_scores": lambda study: study.head_scores(),
    "ablation": lambda study: study.ablation(),
    "head_patching": lambda study: study.head_patching(),
    "learning": lambda study: study.learning(),
    "behaviour": lambda study: study.behaviour("disjoint"),
    "geometry": lambda study: study.geometry()[0].compute_learned_means(0.5),
    "own_counts": lambda study: study.own_counts(),
    "unseen_edges": lambda study: study.unseen_edges(),
    "concepts": lambda study: study.task_run("next-weekday").readings[0]["states"],
    "written_in": lambda study: study.written_in("next-weekday"),
    "paths": lambda study: np.stack(list(study.paths("next-weekday").energies.values())),
    "pullback": lambda study: study.pullback("next-weekday"),
}
EDIT_AND_HEAD_MEASUREMENTS = list(MEASUREMENTS)[:9]

requires_fake_cuda = pytest.mark.skipif(
    not FAKE_DEVICES.is_installed, reason="only a fake GPU counts its transfers and has an adjustable capacity"
)


@pytest.fixture
def study_factory(tmp_path, monkeypatch):
    """A function that loads a study of a tiny model on `gpu_count` GPUs, or on the CPU if that is 0."""
    get_default_placement = precision.get_placement_options

    def load_study(architecture, gpu_count=0, engine="replay", profile=PROFILE, **model_options):
        gc.collect()
        device = "cuda" if gpu_count else "cpu"
        monkeypatch.setattr(FAKE_DEVICES, "device_count", max(gpu_count, 1))
        monkeypatch.setattr(
            precision,
            "get_placement_options",
            lambda _: {"device_map": TWO_GPU_DEVICE_MAP} if gpu_count == 2 else get_default_placement(device),
        )
        if gpu_count > torch.cuda.device_count():
            pytest.skip(f"needs {gpu_count} GPUs")
        tokenizer = build_word_tokenizer(extra=WEEKDAYS)
        directory = save_tiny_model(architecture, tmp_path / "model", tokenizer, **model_options)
        study = graphicl.load(directory, profile=profile, engine=engine, device=device, store=tmp_path / "store")
        return create_study_without_task_checks(study.runner)

    return load_study


def run_measurement(study, name):
    result = MEASUREMENTS[name](study)
    return result.select_dtypes("float").to_numpy() if isinstance(result, pd.DataFrame) else result


def assert_measurements_match(study, expected_by_name):
    for name, expected in expected_by_name.items():
        rtol = 2e-3 if name in ("paths", "pullback") else 1e-7  # Sums over waypoints, and an optimiser's result.
        np.testing.assert_allclose(run_measurement(study, name), expected, atol=5e-4, rtol=rtol, err_msg=name)


@pytest.mark.parametrize(
    ("architecture", "engine", "gpu_count", "measurement_names"),
    [
        ("llama", "replay", 1, list(MEASUREMENTS)),
        ("llama", "replay", 2, list(MEASUREMENTS)),
        ("gemma2", "replay", 2, EDIT_AND_HEAD_MEASUREMENTS),
        ("lfm2", "cache", 1, [*EDIT_AND_HEAD_MEASUREMENTS, "paths"]),
        ("lfm2", "cache", 2, EDIT_AND_HEAD_MEASUREMENTS),
        ("llama", "full-passes", 2, ["patching", "edits", "site_edits", "attention"]),
    ],
    ids=lambda value: str(len(value)) if isinstance(value, list) else str(value),
)
def test_gpu_results_match_the_cpu(study_factory, architecture, engine, gpu_count, measurement_names):
    cpu_study = study_factory(architecture, 0, engine)
    expected = {name: run_measurement(cpu_study, name) for name in measurement_names}
    gpu_study = study_factory(architecture, gpu_count, engine)
    assert gpu_study.runner.engine_info == cpu_study.runner.engine_info
    model = gpu_study.runner.loaded_engine.backend.model
    assert len({weight.device for weight in model.parameters() if weight.is_cuda}) == gpu_count
    assert_measurements_match(gpu_study, expected)


@requires_fake_cuda
def test_batches_are_halved_when_the_gpu_is_out_of_memory(study_factory, monkeypatch):
    expected = run_measurement(study_factory("llama"), "learning")
    study = study_factory("llama", 1)
    assert study.runner.loaded_engine.name == "replay"
    monkeypatch.setattr(HookedModel, "get_batch_token_limit", lambda _: 10**6)
    monkeypatch.setattr(FAKE_DEVICES, "capacity_bytes", FAKE_DEVICES.get_allocated_bytes(0) + 6_000_000)
    FAKE_DEVICES.counters.clear()
    assert_measurements_match(study, {"learning": expected})
    assert FAKE_DEVICES.counters["out_of_memory_errors"] > 0


@requires_fake_cuda
def test_steering_uploads_vectors_instead_of_rows(study_factory):
    """Uses the paper's steering strengths and folds."""
    profile = {"extends": "paper", "steering": {"length": 30, "pairs": 4, "training_contexts": 20}}
    study = study_factory("mistral", 1, profile=profile, **WIDE_MODEL_SIZES)
    assert study.runner.loaded_engine.name == "replay"
    FAKE_DEVICES.counters.clear()
    study.steering()
    assert 0 < FAKE_DEVICES.counters["uploaded_bytes"] < 0.1 * study.cost.replays * WIDE_ROW_BYTES
    assert FAKE_DEVICES.counters["synchronizations"] < 12


@requires_fake_cuda
@pytest.mark.parametrize("experiment", ["paths", "pullback"])
def test_manifold_steering_rows_stay_on_the_gpu(study_factory, experiment):
    profile = {"extends": "paper", "manifold": {"pairs": 4}, "pullback": {"pairs": 4, "steps": 2}}
    study = study_factory("mistral", 1, profile=profile, **WIDE_MODEL_SIZES)
    study.concepts("next-weekday")
    FAKE_DEVICES.counters.clear()
    study.run(experiment, "next-weekday")
    transferred_bytes = FAKE_DEVICES.counters["uploaded_bytes"] + FAKE_DEVICES.counters["downloaded_bytes"]
    assert 0 < transferred_bytes < 0.05 * study.cost.replays * WIDE_ROW_BYTES
    assert FAKE_DEVICES.counters["synchronizations"] < 40, "a few per round over all pairs, and none per pair"


@pytest.mark.parametrize("gpu_count", [0, 1, 2])
def test_bfloat16_logits_and_gradients_are_not_rounded(study_factory, gpu_count):
    study = study_factory("llama", gpu_count, dtype=torch.bfloat16)
    engine = resolve_model_info(study.model.name, device=study.model.device, dtype="bfloat16").load(30)
    assert engine.name == "replay"
    assert engine.notes == []
    if gpu_count == 1:
        assert engine.network.model.model.norm in engine.network.forwards
    cache = create_batch(engine, [Prompt(np.array(PROMPT_IDS[0]))]).cache([1])
    states = get_last_states(cache, 1)
    step = np.random.default_rng(0).normal(size=32) * states.std() * 2**-10  # Below bfloat16's resolution.
    sweep = Sweep(Replace(1, states + np.array([[-1], [0], [1]]) * step))
    device_outputs, backpropagate = cache.differentiate(sweep, np.arange(3, 200))
    outputs = engine.transfer.to_host(device_outputs)[0, :, 0]
    difference = (outputs[2] - outputs[0]) / 2  # The central difference along `step`.
    gradient = engine.transfer.to_host(backpropagate(np.tile(difference, (3, 1))))[1]
    assert gradient @ step == pytest.approx(difference @ difference, rel=0.05)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_only_standard_rms_norms_are_fused(dtype):
    class OffsetRMSNorm(LlamaRMSNorm):
        def forward(self, hidden):
            return super().forward(hidden) * (1 + 1 / self.weight)

    class GatedRMSNorm(LlamaRMSNorm):
        def forward(self, hidden, gate=1):
            return super().forward(hidden) * gate

    model = build_tiny_model("llama").requires_grad_(False)
    model.model.norm.weight.uniform_(0.5, 2)
    variant_norms = torch.nn.ModuleList([OffsetRMSNorm(32), GatedRMSNorm(32), build_tiny_model("gemma2").model.norm])
    assert kernels.build_fused_norms(model) == {}
    fused_forwards = kernels.build_fused_norms(torch.nn.ModuleList([model, variant_norms]).to("cuda", dtype))
    assert set(fused_forwards) == {module for module in model.modules() if type(module) is LlamaRMSNorm}


def test_world_model_training_on_the_gpu_matches_the_cpu():
    with tasks.create_environment() as environment:
        rollout = tasks.sample_rollout(environment, np.random.default_rng(2))
    frames = {}
    for device in ("cpu", "cuda"):
        car = Car(0, device)
        car.set_scene([rollout])
        list(car.train([rollout], 2))
        resumed_car = Car(0, device)
        resumed_car.restore(car.get_state())
        list(resumed_car.train([rollout], 3))
        frames[device] = resumed_car.decode(resumed_car.encode_rollout(rollout)[0][:3])
    np.testing.assert_allclose(frames["cpu"], frames["cuda"], atol=1e-3)


# The arguments of monkeypatch.setattr for each fault.
FAULTS = {
    "span positions stay on the first GPU": (
        span_attention,
        "to_device",
        lambda array, device: to_device(array, torch.device("cuda", 0) if device.type == "cuda" else device),
    ),
    "result is not copied to the host": (prompt_cache, "to_numpy", lambda tensor: tensor.detach().numpy()),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_injected_fault_passes_on_the_cpu_and_fails_on_two_gpus(study_factory, fault, monkeypatch):
    cpu_study = study_factory("llama")
    assert cpu_study.runner.loaded_engine.name == "replay"
    gpu_study = study_factory("llama", 2)
    assert gpu_study.runner.loaded_engine.name == "replay"
    monkeypatch.setattr(*FAULTS[fault])
    assert np.isfinite(measure_edits(cpu_study)).all()
    with pytest.raises((RuntimeError, TypeError), match=r"same device|to numpy"):
        measure_edits(gpu_study)
