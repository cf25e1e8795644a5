"""Edits at every site, on every engine, compared with plain forward hooks."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import graphicl
from graphicl.edits import Add, Project, Replace, Sweep, Zero
from graphicl.errors import NotApplicable, SetupError
from graphicl.measuring import Measurement, Trial
from graphicl.models.engines.replay_pass import ReplayPass
from tests.helpers.forward_passes import load_eager_model
from tests.helpers.hooked_passes import find_site_module, run_hooked_pass
from tests.helpers.models import SIZES, WINDOW, save_tiny_model

TOKENS = np.arange(3, 20)
WIDTH, HEAD_COUNT, BLOCK_COUNT = SIZES["hidden_size"], SIZES["num_attention_heads"], SIZES["num_hidden_layers"]
SITES = ("residual", "attention", "mlp", "head")
IDS = [np.random.default_rng(length).integers(3, 40, length).tolist() for length in (12, 9, 12)]
ENGINE_CASES = [
    *(("llama", engine) for engine in ("replay", "cache", "full-passes")),
    *((architecture, "replay") for architecture in ("gemma2", "gpt2", "gpt_neox", "gpt_oss")),
    ("lfm2", "cache"),
]


@pytest.fixture(scope="module")
def load_subject(tmp_path_factory):
    """A function that returns a study of a tiny checkpoint and the same model for plain hooks, each loaded once."""
    subjects = {}

    def get_subject(architecture="llama", engine="replay"):
        if (architecture, engine) not in subjects:
            directory = tmp_path_factory.mktemp(architecture)
            save_tiny_model(architecture, directory / "model")
            study = graphicl.load(directory / "model", profile="smoke", device="cpu", store=directory, engine=engine)
            subjects[architecture, engine] = study, load_eager_model(directory / "model")
        return subjects[architecture, engine]

    return get_subject


def draw_indices(counts):
    """Return a strategy for every form of an edit's `position` or `head`, given each prompt's number of indices."""

    def draw_list(count, min_size):
        return st.lists(st.integers(-count, count - 1), min_size=min_size, max_size=3, unique_by=lambda i: i % count)

    shared_list = st.lists(st.integers(0, min(counts) - 1), min_size=1, max_size=3, unique=True)
    list_for_each_prompt = st.tuples(*(draw_list(count, int(not index)) for index, count in enumerate(counts))).map(
        list
    )
    return st.one_of(st.integers(-min(counts), min(counts) - 1), shared_list, list_for_each_prompt, st.just("all"))


@st.composite
def draw_edit(draw, model, lengths, position=None):
    """Draw an edit of any kind, at any block and site that `model` has, with values of any accepted shape."""
    points = [(block, site) for site in SITES for block in range(BLOCK_COUNT) if find_site_module(model, block, site)]
    block, site = draw(st.sampled_from(points))
    position = draw(draw_indices(lengths)) if position is None else position
    head = draw(st.none() | draw_indices([HEAD_COUNT] * len(lengths))) if site == "head" else None
    width = (WIDTH,)
    if site == "head":
        width = (HEAD_COUNT, WIDTH // HEAD_COUNT)[head is not None :]
    rng = np.random.default_rng(draw(st.integers(0, 100)))
    kind = draw(st.sampled_from([Replace, Add, Zero, Project]))
    if kind is Zero:
        return Zero(block, position, site, head)
    if kind is Project:
        return Project(block, rng.normal(size=(2, *width)).astype("f"), position, site, head)
    if isinstance(position, list):
        position_count = max(map(len, position)) if isinstance(position[0], list) else len(position)
    else:
        position_count = max(lengths) if position == "all" else 1
    values = rng.normal(size=(*(len(lengths), position_count)[: draw(st.integers(0, 2))], *width)).astype("f")
    edit = kind(block, values, position, site, head)
    return replace(edit, strength=draw(st.sampled_from([1, -0.5, 0]))) if kind is Add else edit


@st.composite
def draw_prompts(draw):
    """Draw one to three prompts of unequal length, some of them longer than the sliding windows."""
    lengths = draw(st.lists(st.integers(2, WINDOW + 12), min_size=1, max_size=3))
    rng = np.random.default_rng(lengths)
    return [rng.integers(3, 40, length).tolist() for length in lengths]


@pytest.mark.parametrize(("architecture", "engine"), ENGINE_CASES)
@pytest.mark.slow
@settings(max_examples=settings().max_examples * 2)
@given(data=st.data(), prompts=draw_prompts())
def test_groups_of_edits_match_forward_hooks(architecture, engine, load_subject, data, prompts):
    study, model = load_subject(architecture, engine)
    lengths = list(map(len, prompts))
    groups = data.draw(st.lists(st.lists(draw_edit(model, lengths), max_size=3), min_size=1, max_size=4))
    positions = [data.draw(st.lists(st.integers(-length, length - 1), min_size=2, max_size=2)) for length in lengths]
    recorded = data.draw(draw_edit(model, lengths))
    outputs = study.edited(prompts, groups, TOKENS, positions)
    states = study.states(prompts, recorded.block, positions, site=recorded.site, edits=groups[0])
    assert study.runner.engine_info.name == engine
    assert not study.runner.describe_sites().notes, "no site may fall back to full passes"
    for index, ids in enumerate(prompts):
        for group_index, group in enumerate(groups):
            expected, (activations,) = run_hooked_pass(model, ids, group, index, [(recorded.block, recorded.site)])
            np.testing.assert_allclose(outputs[index, group_index], expected[positions[index]][:, TOKENS], atol=1e-4)
            if group_index == 0:
                actual = states[index, 0].reshape(2, -1)
                np.testing.assert_allclose(actual, activations[positions[index]], atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize(("architecture", "engine"), ENGINE_CASES)
@pytest.mark.slow
@given(data=st.data(), prompts=draw_prompts())
def test_own_positions_are_edited_one_at_a_time(architecture, engine, load_subject, data, prompts):
    study, model = load_subject(architecture, engine)
    lengths = list(map(len, prompts))
    positions = [data.draw(st.lists(st.integers(0, length - 1), min_size=2, max_size=2)) for length in lengths]
    edits = data.draw(st.lists(draw_edit(model, lengths, positions), min_size=1, max_size=2))
    outputs = study.edited(prompts, [[], *edits], TOKENS, "own")
    for index, slot in np.ndindex(len(prompts), 2):
        position = positions[index][slot]
        groups = [[]]
        for edit in edits:
            field = {Replace: "state", Add: "vector"}.get(type(edit))
            has_position_axis = field and getattr(edit, field).ndim == 3 + (edit.site == "head" and edit.head is None)
            values = {field: getattr(edit, field)[:, [slot]]} if has_position_axis else {}
            groups.append([replace(edit, position=position, **values)])
        expected = [run_hooked_pass(model, prompts[index], group, index)[0][position, TOKENS] for group in groups]
        np.testing.assert_allclose(outputs[index, :, slot], expected, atol=1e-4)


@pytest.mark.parametrize("site", SITES)
def test_patch_at_all_positions_of_unequal_prompts_matches_hooks(site, load_subject):
    """The prompts share their first four tokens, so only some of the patched positions change anything."""
    study, model = load_subject()
    corrupt = [ids[:4] + ids[:3:-1] for ids in IDS]
    states = study.states(IDS, [0, 2], "all", site=site)
    assert np.isnan(states[1, :, 9:]).all()
    assert np.isfinite(states[1, :, :9]).all()
    edits = [Replace(block, states[:, index], "all", site) for index, block in enumerate([0, 2])]
    edits.append(Replace(2, states[:, 1, 1], 1, site))
    outputs = study.edited(corrupt, edits, TOKENS)
    for index, ids in enumerate(corrupt):
        expected = [run_hooked_pass(model, ids, [edit], index)[0][-1, TOKENS] for edit in edits]
        np.testing.assert_allclose(outputs[index, :, 0], expected, atol=1e-4)


def test_later_edit_that_restores_the_unedited_value_is_applied(load_subject):
    study, _ = load_subject()
    restore = Replace(2, study.states(IDS, 2, "all")[:, 0], "all")
    outputs = study.edited(IDS, [[Zero(0, 3), restore], Zero(0, 3), []], TOKENS)
    np.testing.assert_allclose(outputs[:, 0], outputs[:, 2], atol=1e-4)
    assert np.abs(outputs[:, 1] - outputs[:, 2]).max() > 0.01


def test_replay_runs_only_the_rows_that_an_edit_reaches(load_subject, monkeypatch):
    study, _ = load_subject()
    ids = IDS[0]
    states = study.states(ids, range(BLOCK_COUNT), "all")[0]
    row_counts = np.zeros((2, BLOCK_COUNT), dtype=int)  # Through the attention's inputs, and through the MLP.
    compute_logits = ReplayPass.compute_logits

    def count_rows(replay_pass, *arguments):
        handles = [
            module.register_forward_hook(lambda _, __, output, i=(part, block): np.add.at(row_counts, i, len(output)))
            for block, layer in enumerate(study.runner.loaded_engine.network.blocks)
            for part, module in enumerate([layer.self_attn.k_proj, layer.mlp])
        ]
        logits = compute_logits(replay_pass, *arguments)
        for handle in handles:
            handle.remove()
        return logits

    monkeypatch.setattr(ReplayPass, "compute_logits", count_rows)
    unchanged = [
        Replace(block, states[block, position], position) for block in range(BLOCK_COUNT) for position in (0, 5)
    ]
    study.edited(ids, [*unchanged, Add(0, np.ones(WIDTH), strength=0), Zero(3, 2), Zero(1, -5)], TOKENS)
    assert row_counts.tolist() == [[0, 0, 5, 5], [0, 0, 5, 1]]


def test_sweep_equals_its_edits_listed_one_by_one(load_subject):
    study, _ = load_subject()
    vectors = np.random.default_rng(0).normal(size=(len(IDS), 4, 2, WIDTH))
    for sweep_values, position in [(vectors, [1, -1]), (vectors[:, :, 0], 2), (vectors[0, :, 0], "all")]:
        values = np.moveaxis(sweep_values, 1, 0) if sweep_values.ndim > 2 else sweep_values
        expected = study.edited(IDS, [Zero(0), *(Add(1, value, position) for value in values)], TOKENS)
        actual = study.edited(IDS, [Zero(0), Sweep(Add(1, sweep_values, position))], TOKENS)
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_projection_ignores_dependent_rows_of_the_basis(load_subject):
    study, _ = load_subject()
    basis = np.random.default_rng(0).normal(size=(2, WIDTH)) * [[1], [1e-8]]
    redundant_basis = np.vstack([basis, 3 * basis[0], 0 * basis[0]])
    states = study.states(IDS, 1, edits=Project(1, redundant_basis))[:, 0, 0]
    change = study.states(IDS, 1)[:, 0, 0] - states
    np.testing.assert_allclose(states @ (basis / np.linalg.norm(basis, axis=1, keepdims=True)).T, 0, atol=1e-5)
    assert np.linalg.matrix_rank(change, tol=1e-3) == 2


@pytest.mark.parametrize(
    ("architecture", "engine"), [("llama", "full-passes"), ("gemma2", "replay"), ("lfm2", "cache")]
)
def test_attention_matches_the_models_own_weights(architecture, engine, load_subject):
    study, model = load_subject(architecture, engine)
    blocks = sorted({block for block, _ in study.list_heads()})
    prompts = [IDS[0] * 3, IDS[1] * 3]
    patterns = study.attention(prompts, blocks, "all")
    for pattern, ids in zip(patterns, prompts, strict=True):
        expected = torch.cat(model(torch.tensor([ids]), output_attentions=True).attentions).detach()
        np.testing.assert_allclose(pattern[:, :, : len(ids), : len(ids)], expected, atol=1e-5)
    assert np.isnan(patterns[1, :, :, 27:]).all()
    assert not patterns[1, :, :, :27, 27:].any()


def measure_gradient(batch, site, position):
    """Return the gradient of the first token's log-probability with respect to a vector that is added at block 1."""
    cache = batch.cache([1], [position, -1], site)
    outputs, backpropagate = cache.differentiate(Add(1, np.zeros((len(batch.prompts), WIDTH)), position, site), TOKENS)
    return [{"gradient": row} for row in backpropagate(0 * outputs + batch.transfer.to_device(TOKENS == 3))]


@pytest.mark.parametrize("engine", ["replay", "cache", "full-passes"])
@pytest.mark.parametrize(("site", "position"), [("residual", -1), ("mlp", 4)])
def test_gradient_with_respect_to_an_edit_matches_autograd(engine, site, position, load_subject):
    study, model = load_subject("llama", engine)
    results = study.measure(Measurement(measure_gradient, site=site, position=position), [Trial([ids]) for ids in IDS])
    for ids, result in zip(IDS, results, strict=True):
        vectors = torch.zeros(len(ids), WIDTH, requires_grad=True)
        with find_site_module(model, 1, site).register_forward_hook(lambda _, __, output, v=vectors: output + v):
            model(torch.tensor([ids])).logits[0, -1].log_softmax(-1)[3].backward()
        np.testing.assert_allclose(result["gradient"], vectors.grad[position], atol=1e-4)


@pytest.mark.parametrize(
    ("architecture", "edit", "message"),
    [
        ("lfm2", Zero(0, site="attention"), "the site 'attention' in block 0, which has none"),
        ("lfm2", Zero(2, site="head", head=1), r"\(the site 'head'\) in block 2"),
        ("bloom", Zero(1, site="mlp"), "the site 'mlp', and this model adds the residual stream inside"),
        ("bloom", Zero(1, site="attention"), "the site 'attention', and this model adds the residual stream inside"),
    ],
)
def test_missing_site_is_not_applicable_by_name(architecture, edit, message, load_subject):
    study, _ = load_subject(architecture, "cache")
    with pytest.raises(NotApplicable, match=message):
        study.edited(IDS, [edit], TOKENS)
    with pytest.raises(NotApplicable, match=message):
        study.states(IDS, edit.block, site=edit.site)


def test_site_whose_fast_edits_are_wrong_falls_back_to_full_passes(tiny_llama, tmp_path, monkeypatch):
    find_entry_rows = ReplayPass._find_entry_rows
    monkeypatch.setattr(
        ReplayPass, "_find_entry_rows", lambda self, edit: find_entry_rows(self, edit) - (edit.point.site == "mlp")
    )
    study = graphicl.load(tiny_llama, profile="smoke", device="cpu", store=tmp_path)
    edits = [Zero(1, 3, "mlp"), Zero(2, 5, "mlp")]
    expected = [run_hooked_pass(load_eager_model(tiny_llama), IDS[0], [edit])[0][-1, TOKENS] for edit in edits]
    np.testing.assert_allclose(study.edited(IDS[0], edits, TOKENS)[0, :, 0], expected, atol=1e-4)
    assert study.runner.protocol_deviations == ["Full forward passes were used for edits of the site 'mlp'"]


def test_changing_any_field_of_an_edit_changes_the_stored_key(tiny_llama, tmp_path):
    study = graphicl.load(tiny_llama, profile="smoke", device="cpu", store=tmp_path)
    edit = Add(1, np.ones(8), 3, "head", 1)
    changes = [{}, {"block": 2}, {"vector": -np.ones(8)}, {"position": 4}, {"head": 2}, {"strength": 2}]
    for count, change in enumerate([*changes, *changes], start=1):
        study.edited(IDS[0], [replace(edit, **change), []], TOKENS)
        assert study.cost.prompts == min(count, len(changes))
    study.edited([IDS[1], IDS[0]], [edit, []], TOKENS)
    assert study.cost.prompts == len(changes) + 1, "a prompt's result is reused in a call with other prompts"


@pytest.mark.parametrize(
    ("edits", "positions", "message"),
    [
        ([], -1, "`edits` is empty"),
        ([Zero(0, site="ffn")], -1, r"`edits\[0\].site` is 'ffn'. Use one of residual, attention, mlp, head"),
        ([Zero(0, head=1)], -1, r"`edits\[0\].head` is 1, but its site is not 'head'"),
        ([[Zero(0), Zero(0, site="head", head=4)]], -1, r"`edits\[0\]\[1\].head` has 4, which is out of range"),
        ([Zero(0, "last")], -1, r"`edits\[0\].position` must be one or more integers"),
        ([Zero(0, [[1], [10], [1]])], -1, r"`edits\[0\].position` has 10, which is out of range. Use 0 to 8"),
        ([Add(0, np.ones((2, WIDTH)), [1, 2])], -1, r"`edits\[0\].vector` has shape \(2, 32\)"),
        ([Add(0, np.ones(WIDTH), site="head")], -1, r"`edits\[0\].vector` has shape \(32,\)"),
        ([Add(0, np.ones(WIDTH), site="head", head=0)], -1, "width 32 for the site 'head' of block 0"),
        ([Add(0, np.ones(WIDTH), strength=[1, 2])], -1, r"`edits\[0\].strength` is \[1, 2\]"),
        ([Project(0, np.ones((3, 2, WIDTH)))], -1, r"`edits\[0\].basis` has shape \(3, 2, 32\)"),
        ([Sweep(Zero(0))], -1, "a Sweep of a Replace or an Add"),
        ([[Sweep(Add(0, np.ones((2, WIDTH)))), Zero(1)]], -1, r"sweeps of the sizes \[1, 2\]"),
        ([Zero(0, [1, 2]), Zero(0)], "own", "equally many positions"),
    ],
)
def test_invalid_edit_raises_setup_error(edits, positions, message, load_subject):
    with pytest.raises(SetupError, match=message):
        load_subject()[0].edited(IDS, edits, TOKENS, positions)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda batch: {"values": 1}, "one dict of arrays for each of `batch.trials`"),
        (lambda batch: batch.read(), "nothing to read"),
        (lambda batch: batch.cache([1]).edited([Zero(2)], TOKENS), "'residual' of block 2 is not cached"),
        (lambda batch: batch.cache([1]).edited([Zero(1, 2)], TOKENS), "Position 2 is not cached"),
    ],
)
def test_invalid_measurement_function_raises_setup_error(function, message, load_subject):
    with pytest.raises(SetupError, match=message):
        load_subject()[0].measure(Measurement(function), [Trial([IDS[0]])])
