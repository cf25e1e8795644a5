"""243 interventions on one prompt of 1,400 tokens, the prompt included: 9 layers × 9 strengths × 3 vectors."""

import numpy as np
import pytest
import torch
import transformers

from benchmarks.subjects import SAMPLE_ROWS, Sweep, copy_to_numpy, has_random_weights, load_stock_model
from graphicl.models.engines.validation import ROUNDING_TOLERANCES
from graphicl.models.runtime.hooked_model import find_blocks
from graphicl.papers.graph_learning.experiments.patching import build_pair_trials
from graphicl.papers.graph_learning.vocabulary import Vocabulary
from graphicl.papers.layers import map_layer_to_block

pytestmark = pytest.mark.benchmark(group="a sweep of 243 interventions")


@pytest.fixture(scope="module")
def sweep(study):
    clean, corrupt = build_pair_trials(study, 1, min(1400, study.profile.max_prompt_length + 1) - 1, 1)[0].prompts
    blocks = np.repeat([map_layer_to_block(study.model, layer) for layer in range(20, 29)], 27)
    distinct_blocks = np.unique(blocks).tolist()
    states = dict(
        zip(distinct_blocks, study.states([clean, corrupt], distinct_blocks)[:, :, 0].swapaxes(0, 1), strict=True)
    )
    rng = np.random.default_rng(0)
    alphas = np.tile([-5, -2, -1, -0.5, 0, 0.5, 1, 2, 5], 27)[:, None]
    vectors = np.array([rng.permuted(states[block][0] - states[block][1]) for block in blocks])
    vocabulary = Vocabulary.from_study(study)
    tokens = vocabulary.get_token_ids(vocabulary.build_graphs("closed"))
    return Sweep(corrupt, tokens, blocks, (0.2 * alphas * vectors).astype(np.float32))


@pytest.fixture
def model(study):
    with torch.no_grad():
        yield load_stock_model(study.model)


@pytest.fixture
def mutable_model(model, study):
    if has_random_weights(study.model):
        pytest.skip("this baseline modifies the shared model, and a second copy might not fit in memory")
    return model


@pytest.fixture
def input_ids(sweep, study):
    return torch.tensor(sweep.prompt.ids[None], dtype=torch.long, device=study.model.device)


@pytest.fixture(scope="module")
def assert_logits_match(study, sweep):
    expected = sweep.compute_logits(study.runner.loaded_engine)

    def assert_close(logits, rows=slice(None)):
        tolerance = ROUNDING_TOLERANCES[getattr(torch, study.model.dtype)]
        assert np.std(logits - expected[rows]) < tolerance * 2 * np.std(expected)

    return assert_close


def test_graphicl(time_function, study, sweep):
    assert study.runner.loaded_engine.name == "replay"
    assert np.ptp(time_function(lambda: sweep.compute_logits(study.runner.loaded_engine)), axis=0).min() > 0


def test_one_stock_pass(time_function, model, input_ids, sweep, assert_logits_match):
    """Time one unedited pass, with logits for the last position only. It matches row 4, where alpha is 0."""
    assert_logits_match(
        time_function(
            lambda: copy_to_numpy(model(input_ids, use_cache=False, logits_to_keep=1).logits[0, -1, sweep.tokens])
        ),
        4,
    )


def test_transformers_full_passes(time_function, model, input_ids, sweep, assert_logits_match):
    def run_forward_pass(row):
        with find_blocks(model)[sweep.blocks[row]].register_forward_hook(
            lambda _, __, hidden: sweep.add_vector(row, hidden)
        ):
            return copy_to_numpy(model(input_ids, use_cache=False, logits_to_keep=1).logits[0, -1, sweep.tokens])

    assert_logits_match(
        time_function(
            lambda: np.array([run_forward_pass(row) for row in SAMPLE_ROWS]), len(SAMPLE_ROWS) / 243, rounds=2
        ),
        SAMPLE_ROWS,
    )


def test_transformer_lens_hooks(time_function, mutable_model, input_ids, sweep, assert_logits_match, study):
    from graphicl.models.engines.transformer_lens import TransformerLensBackend

    model = mutable_model
    bridge = TransformerLensBackend(model, transformers.AutoTokenizer.from_pretrained(study.model.name)).bridge

    def run_forward_pass(row):
        hook = (f"blocks.{sweep.blocks[row]}.hook_out", lambda hidden, hook: sweep.add_vector(row, hidden))
        return copy_to_numpy(bridge.run_with_hooks(input_ids, fwd_hooks=[hook])[0, -1, sweep.tokens])

    assert_logits_match(
        time_function(
            lambda: np.array([run_forward_pass(row) for row in SAMPLE_ROWS]), len(SAMPLE_ROWS) / 243, rounds=2
        ),
        SAMPLE_ROWS,
    )


def test_nnsight(time_function, mutable_model, input_ids, sweep, assert_logits_match):
    model = mutable_model
    nnsight = pytest.importorskip("nnsight", reason="needs the benchmark extra")
    path = next(name for name, module in model.named_modules() if module is find_blocks(model))
    traced = blocks = nnsight.NNsight(model)
    for name in path.split("."):
        blocks = getattr(blocks, name)

    def run_forward_pass(row):
        with traced.trace(input_ids, use_cache=False, logits_to_keep=1):
            sweep.add_vector(row, blocks[int(sweep.blocks[row])].output)
            logits = traced.output.logits.save()
        return copy_to_numpy(logits[0, -1, sweep.tokens])

    assert_logits_match(
        time_function(
            lambda: np.array([run_forward_pass(row) for row in SAMPLE_ROWS]), len(SAMPLE_ROWS) / 243, rounds=2
        ),
        SAMPLE_ROWS,
    )


@pytest.mark.parametrize("batch_size", [9, 27, 81])
def test_transformers_cache_repeated_over_a_batch(
    time_function, model, input_ids, sweep, assert_logits_match, batch_size
):
    """The KV cache is repeated once, and cropped to the prompt after each batch."""

    def register_hook(block, rows):
        def add_vectors(module, inputs, hidden):
            vectors = sweep.vectors[rows] * (sweep.blocks[rows] == block)[:, None]
            return hidden + torch.tensor(vectors).to(hidden)[:, None]

        return find_blocks(model)[block].register_forward_hook(add_vectors)

    def run_sweep():
        kv_cache = model(input_ids[:, :-1], logits_to_keep=1).past_key_values
        kv_cache.batch_repeat_interleave(batch_size)
        logits = []
        for rows in np.arange(243).reshape(-1, batch_size):
            hooks = [register_hook(block, rows) for block in np.unique(sweep.blocks[rows])]
            logits.append(
                copy_to_numpy(
                    model(input_ids[:, -1:].expand(batch_size, 1), past_key_values=kv_cache).logits[:, -1, sweep.tokens]
                )
            )
            kv_cache.crop(-1)
            for hook in hooks:
                hook.remove()
        return np.concatenate(logits)

    try:
        assert_logits_match(time_function(run_sweep, rounds=2))
    except torch.OutOfMemoryError:
        pytest.skip(f"{batch_size} copies of the KV cache do not fit in memory")
