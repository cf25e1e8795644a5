"""A study's outputs, states and edits, compared with plain forward passes and hooks."""

import numpy as np
import pytest
import torch

import graphicl
from graphicl.edits import Add, Replace
from graphicl.errors import NotApplicable, SetupError
from graphicl.measuring import Prompt
from graphicl.models.runtime.hooked_model import find_blocks
from tests.helpers.forward_passes import LENGTH, PROMPTS, TOKENS, compute_stock_logits, load_eager_model
from tests.helpers.models import save_tiny_model

RNG = np.random.default_rng(0)
IDS = [RNG.integers(3, 40, length).tolist() for length in (60, 45, 60)]


def load_study(model, store, **options):
    return graphicl.load(str(model), profile="smoke", device="cpu", store=store, **options)


@torch.no_grad()
def run_with_hook(model, ids, block=0, on_states=lambda states: None):
    """Return [position, token] log-probabilities. `on_states` may edit the [position, width] output of `block`."""

    def pass_states(module, inputs, output):
        """Call `on_states` with the hooked block's output for the only prompt."""
        on_states((output[0] if isinstance(output, tuple) else output)[0])

    with find_blocks(model)[block].register_forward_hook(pass_states):
        return model(torch.tensor([ids]), use_cache=False).logits[0].log_softmax(-1).numpy()


def test_outputs_and_states_use_per_prompt_positions_and_tokens(tiny_llama, tmp_path):
    study = load_study(tiny_llama, tmp_path)
    model = load_eager_model(tiny_llama)
    positions = np.array([[0, -1], [7, 3], [-2, 5]])
    tokens = np.array([[9, 4], [4, 4], [200, 3]])
    outputs = study.outputs(IDS, tokens, positions)
    states = study.states(IDS, [-1, 1], positions)
    for ids, prompt_positions, prompt_tokens, prompt_outputs, prompt_states in zip(
        IDS, positions, tokens, outputs, states, strict=True
    ):
        expected_outputs = run_with_hook(model, ids)[prompt_positions][:, prompt_tokens]
        np.testing.assert_allclose(prompt_outputs, expected_outputs, atol=1e-4)
        for block, block_states in zip((3, 1), prompt_states, strict=True):
            captured_states = []
            run_with_hook(model, ids, block, captured_states.append)
            np.testing.assert_allclose(block_states, captured_states[0][prompt_positions], atol=1e-4)

    weighted_sum = study.states(IDS, [3, 1], positions, weights=[2, -1])
    np.testing.assert_allclose(weighted_sum[:, :, 0], 2 * states[:, :, 0] - states[:, :, 1], atol=1e-4)

    reloaded_study = load_study(tiny_llama, tmp_path)
    np.testing.assert_array_equal(reloaded_study.states(IDS, [3, 1], positions), states)
    assert reloaded_study.cost.prompts == 0


def test_outputs_accept_text_prompts_and_word_tokens(tiny_llama, tmp_path):
    study = load_study(tiny_llama, tmp_path)
    apple, bird, car = map(study.model.find_token, ("apple", "bird", "car"))
    all_outputs = study.outputs([[apple, bird]])
    assert all_outputs.shape == (1, 1, 256)
    word_outputs = study.outputs("apple bird", ["car", " apple"])
    np.testing.assert_allclose(word_outputs, all_outputs[..., [car, apple]], atol=1e-6)


@pytest.mark.parametrize(
    ("architecture", "engine"),
    [*((name, "replay") for name in ("llama", "mistral", "gemma2", "gpt2", "lfm2")), ("llama", "transformer-lens")],
)
@pytest.mark.parametrize(
    ("edit_positions", "output_positions"),
    [([-1] * 4, [-1]), ([30] * 4, [30]), ([2, -3, -1, 40], [-1]), ([-9, -5, -5, -1], [-7, -2])],
)
@pytest.mark.slow
def test_edit_at_any_position_matches_a_forward_hook(architecture, engine, edit_positions, output_positions, tmp_path):
    model_directory = save_tiny_model(architecture, tmp_path / "model")
    study = load_study(model_directory, tmp_path, engine=engine)
    model = load_eager_model(model_directory)
    vectors = 3 * np.random.default_rng(1).normal(size=(3, 32)).astype(np.float32)  # [prompt, width]
    float64_vector = vectors[0].astype(np.float64)
    specs = [(Replace, 1, vectors), (Add, 1, vectors), (Add, 0, float64_vector), (Replace, 3, vectors[1])]
    edits = [
        edit_class(block, values, position)
        for (edit_class, block, values), position in zip(specs, edit_positions, strict=True)
    ]
    actual = study.edited(IDS, edits, TOKENS, output_positions)
    for prompt_index, ids in enumerate(IDS):
        for edit_index, ((edit_class, block, values), position) in enumerate(zip(specs, edit_positions, strict=True)):
            vector = torch.tensor(values[prompt_index] if values.ndim > 1 else values).float()

            def apply_edit(states, edit_class=edit_class, position=position, vector=vector):
                states[position] = states[position] + vector if edit_class is Add else vector

            expected = run_with_hook(model, ids, block, apply_edit)[output_positions][:, TOKENS]
            np.testing.assert_allclose(actual[prompt_index, edit_index], expected, atol=2e-4)
    unedited = study.outputs(IDS, TOKENS, output_positions)
    assert np.abs(actual[:, 0] - unedited).max() > 0.01, "the earliest edit must change the outputs"


@pytest.mark.parametrize("architecture", ["llama", "mistral", "gemma2", "gemma3_text", "gpt2", "gpt_neox", "lfm2"])
def test_edit_read_in_place_matches_a_full_pass_on_the_truncated_prompt(architecture, tmp_path):
    model_directory = save_tiny_model(architecture, tmp_path / "model")
    positions = np.array([[0, 70, LENGTH - 1], [100, 5, 30]])
    study = load_study(model_directory, tmp_path)
    model = load_eager_model(model_directory)
    blocks = [2, 0]
    states = study.states(PROMPTS, blocks, positions)[::-1, :, ::-1]
    edits = [Replace(block, states[:, index], positions) for index, block in enumerate(blocks)]
    outputs = study.edited(PROMPTS, edits, TOKENS, "own")
    for index in np.ndindex(outputs.shape[:3]):
        prompt_index, edit_index, position_index = index
        prompt = Prompt(PROMPTS[prompt_index].ids[: positions[prompt_index, position_index] + 1])
        logits = compute_stock_logits(model, [prompt], blocks[edit_index], states[index])
        np.testing.assert_allclose(outputs[index], logits[0, -1].log_softmax(-1)[TOKENS], atol=1e-4)


def test_sweep_runs_each_prompt_once_and_replays_only_the_edited_suffix(tiny_llama, tmp_path):
    study = load_study(tiny_llama, tmp_path)
    study.edited(IDS, [Add(1, np.full(32, alpha), position=-3) for alpha in range(10)], TOKENS)
    assert study.cost.prompts == 3
    assert study.cost.replays == 3 * 10 * 3


@pytest.mark.parametrize(
    ("call_study", "message"),
    [
        (lambda study: study.outputs([]), "`prompts` is empty"),
        (lambda study: study.outputs(None), "`prompts` is None"),
        (lambda study: study.outputs({"apple", "bird"}), "A prompt is a text, a list of token ids"),
        (lambda study: study.outputs({"text": ["apple"]}), "A prompt is a text, a list of token ids"),
        (lambda study: study.outputs(torch.ones(1, 3)), r"`prompts\[0\]` must be one or more integers"),
        (lambda study: study.outputs([IDS[::2]]), r"`prompts\[0\]` must be 1-D"),
        (lambda study: study.outputs({"input_ids": [3, 4, 5], "attention_mask": [1, 0, 1]}), "one run of ones"),
        (lambda study: study.outputs({"input_ids": [3], "pixel_values": [1]}), "has `pixel_values`"),
        (lambda study: study.outputs([{"role": "user", "content": "apple"}]), "has no chat template"),
        (lambda study: study.outputs([[3, 999]]), "has 999, which is out of range. Use 0 to 255"),
        (lambda study: study.outputs(IDS, [-1]), "`tokens` has -1"),
        (lambda study: study.outputs(IDS, ["apple", 0.5]), "`tokens` must be ids or words"),
        (lambda study: study.outputs(IDS, [3], 50), "`positions` has 50, which is out of range. Use 0 to 44"),
        (lambda study: study.outputs(IDS, [3], [[1], [1, 2], [1]]), "`positions` must be integers, in lists of equal"),
        (lambda study: study.outputs(IDS, [[3], [4]]), "one for each of 3 prompts"),
        (lambda study: study.states(IDS, [4]), "`blocks` has 4, which is out of range. Use 0 to 3"),
        (lambda study: study.states(IDS, [0.5]), "`blocks` must be one or more integers"),
        (lambda study: study.states(IDS, 0, [1, 2], weights=[1]), "`weights` has 1 numbers. Give 2"),
        (lambda study: study.edited(IDS, [np.ones(32)]), "Give a Replace, Add, Zero or Project from graphicl.edits"),
        (lambda study: study.edited(IDS, [Add([0, 1], np.ones(32))]), r"`edits\[0\].block` is \[0, 1\]"),
        (lambda study: study.edited(IDS, [Add(0, np.ones(31))]), "width 31 for .* activations have width 32"),
        (lambda study: study.edited(IDS, [Add(0, np.ones(32), -50)]), r"`edits\[0\].position` has -50"),
        (lambda study: study.edited(IDS, [Add(0, np.full(32, np.nan))]), "not finite"),
        (lambda study: study.behaviour(), "'behaviour' takes vocabulary"),
        (lambda study: study.behaviour("joint"), "no vocabulary 'joint'"),
    ],
)
def test_invalid_argument_raises_setup_error(call_study, message, tiny_llama, shared_store):
    with pytest.raises(SetupError, match=message):
        call_study(load_study(tiny_llama, shared_store))


def test_scripted_learner_rejects_an_edit_before_the_read_position(tmp_path):
    study = load_study("reference:copier", tmp_path)
    state = study.states(IDS, 30)[:, 0, 0]
    np.testing.assert_allclose(study.edited(IDS, [Replace(30, state)])[:, 0], study.outputs(IDS), atol=1e-4)
    with pytest.raises(NotApplicable, match="no attention"):
        study.edited(IDS, [Replace(30, state, position=-2)])


@pytest.mark.slow
def test_all_blocks_of_a_deep_model_are_measured_in_one_pass(tmp_path):
    model_directory = save_tiny_model("llama", tmp_path / "model", num_hidden_layers=40)
    profile_path = tmp_path / "deep.toml"
    profile_path.write_text('extends = "smoke"\ngeometry.blocks = "all"\npatching.blocks = [0, 39]')
    study = graphicl.load(str(model_directory), profile=str(profile_path), device="cpu", store=tmp_path)
    default_study = load_study(model_directory, tmp_path)
    assert list(study.geometry_by_block()) == list(range(40))
    np.testing.assert_allclose(
        study.geometry()[1].compute_learned_means(0.5),
        default_study.geometry()[1].compute_learned_means(0.5),
        atol=1e-3,
    )
    assert study.cost.tokens == default_study.cost.tokens
    assert not np.allclose(
        study.geometry_by_block()[0][1].compute_learned_means(0.5),
        study.geometry()[1].compute_learned_means(0.5),
        atol=0.1,
    )
    assert study.patching().groupby("block")["layer"].first()[[0, 20, 39]].tolist() == pytest.approx([-0.2, 16, 31])
