"""The graph experiments' results, checked against the same quantities computed from stock forward passes."""

import io
from dataclasses import replace

import numpy as np
import pytest
import torch
from rich.console import Console

import graphicl
from graphicl.estimators.patching import patch_effect
from graphicl.execution.progress import track_progress
from graphicl.execution.study import Study
from graphicl.models.reference import describe_scripted_model
from graphicl.papers.graph_learning.estimators.steering import estimate_steering_effect
from graphicl.papers.graph_learning.experiments import patching, steering
from graphicl.papers.graph_learning.experiments.behaviour import sample_mixed_walks
from graphicl.papers.graph_learning.learners.guesser import Guesser
from graphicl.papers.graph_learning.shared_walks import SharedWalks
from graphicl.papers.graph_learning.tasks.walks import sample_stepwise_walk
from graphicl.papers.graph_learning.vocabulary import Vocabulary
from graphicl.papers.layers import map_layer_to_block
from graphicl.profile import Profile
from graphicl.profile.loader import merge_settings
from graphicl.store.disk import Store
from graphicl.witness import Witness
from tests.helpers.forward_passes import compute_stock_logits, load_eager_model
from tests.helpers.models import build_word_tokenizer, save_tiny_model
from tests.helpers.synthetic_data import GRID_EDGES, RING_EDGES


@pytest.fixture(scope="module", params=[True, False], ids=["BOS", "no BOS"])
def study(request, tmp_path_factory, shared_store):
    tokenizer = build_word_tokenizer(["mango"], bos=request.param)
    directory = save_tiny_model("llama", tmp_path_factory.mktemp("model"), tokenizer)
    study = graphicl.load(str(directory), profile="smoke", device="cpu", store=shared_store)
    assert (study.model.bos_token is not None) == request.param
    return study


@pytest.fixture(scope="module")
def model(study):
    return load_eager_model(study.model.name)


@pytest.fixture(scope="module")
def vocabulary(study):
    return Vocabulary.from_study(study)


def override_profile(study, **sections):
    """Return a study of the same model, with `sections` merged into its profile."""
    profile = Profile.from_content(merge_settings(study.profile.to_content(), sections))
    return Study(study.runner.with_profile(profile))


def compute_hidden_states(model, prompts, block):
    """Return the [prompt, position, width] output of `block`."""
    ids = torch.tensor(np.stack([prompt.ids for prompt in prompts]))
    with torch.no_grad():
        return model(ids, output_hidden_states=True).hidden_states[block + 1].numpy()


def compute_expected_contrast(vocabulary, logits, word, positive_edges=GRID_EDGES):
    """Return Eq. 7 at the last position: the neighbours of `word` in `positive_edges` against those in the ring."""
    word_logits = logits[0, -1, vocabulary.get_token_ids(vocabulary.build_graphs("closed"))].numpy()
    return word_logits[positive_edges[word]].mean() - word_logits[RING_EDGES[word]].mean()


def test_multi_token_word_is_substituted_and_recorded(vocabulary):
    assert vocabulary.substitutions == {"mango": "table"}
    assert vocabulary.build_graphs("closed").words[11] == "table"


def test_layers_map_to_same_relative_depth_and_never_to_last_block(study):
    def map_layers(block_count):
        info = replace(study.model, blocks=block_count)
        return [map_layer_to_block(info, layer) for layer in (0, 14, 25, 30, 31)]

    assert map_layers(32) == [0, 14, 25, 30, 30]
    assert map_layers(30) == [0, 13, 23, 28, 28]
    assert map_layers(12) == [0, 5, 9, 10, 10]


@pytest.mark.parametrize(("window", "midpoints"), [(1, [20, 45, 120]), (10, [15, 43, 115])])
def test_accuracy_is_neighbour_probability_over_window_within_segment(study, model, vocabulary, window, midpoints):
    study = override_profile(study, behaviour={"window": window, "lengths": [20, 45, 120]})
    rows = study.behaviour("overlap").query("mixture_ratio == 0.5 and walk == 1")
    walk = sample_mixed_walks(study, study.profile.behaviour, "overlap", 0.5)[1]
    assert rows["length"].tolist() == midpoints
    for row, window_end, segment_start in zip(rows.itertuples(), (20, 45, 120), (1, 41, 101), strict=True):
        graph = ["grid", "ring"].index(row.graph)
        accuracies = []
        for length in range(max(window_end - window + 1, segment_start), window_end + 1):
            neighbour_tokens = vocabulary.get_token_ids(walk.labelled)[
                walk.labelled.edges[graph, walk.words[length - 1]]
            ]
            logits = compute_stock_logits(model, [vocabulary.build_prompt(walk.truncate_to(length))])
            accuracies.append(logits[0, -1].softmax(-1)[neighbour_tokens].sum())
        assert graph == walk.graphs[window_end - 1]
        assert row.accuracy == pytest.approx(np.mean(accuracies), rel=1e-3)


def test_fresh_labellings_gives_one_labelling_per_walk_instead_of_per_ratio(study):
    for is_fresh, expected_count in ((False, 1), (True, 3)):
        sizes = study.profile.behaviour.model_copy(update={"fresh_labellings": is_fresh})
        walks = sample_mixed_walks(study, sizes, "overlap", 0.5)
        for graph in (0, 1):
            assert len({walk.labelled.edges[graph].tobytes() for walk in walks}) == expected_count


@pytest.mark.parametrize(("graph", "graph_name"), [(0, "grid"), (1, "ring")])
def test_learning_is_last_quarter_accuracy_on_named_graph(study, model, vocabulary, graph, graph_name):
    (row,) = study.learning().query("graph == @graph_name and walk == 1").itertuples()
    walk = SharedWalks(study).sample_walk(1, float(graph), min_length=250)
    positions = np.arange(187, 250)
    logits = compute_stock_logits(model, [vocabulary.build_prompt(walk)])[0, -250:]
    probabilities = logits.softmax(-1)[positions].numpy()[:, vocabulary.get_token_ids(walk.labelled)]
    neighbours = walk.labelled.edges[graph, walk.words[positions]]
    assert row.accuracy == pytest.approx((probabilities * neighbours).sum(1).mean(), rel=1e-3)
    assert row.chance == pytest.approx([19 / 96, 1 / 8][graph], abs=0.02)


def test_crossing_has_each_graph_under_each_labelling(study, model, vocabulary):
    crossing = study.crossed()[2]
    grid_labelling, ring_labelling = map(SharedWalks(study).sample_labelling, (4, 5))
    rng = study.random("crossed", 2, 1, 0, 1, 0)
    walk = sample_stepwise_walk(grid_labelling.with_ring_of(ring_labelling), 0.5, 150, rng)
    block = map_layer_to_block(study.model, 25)
    states = compute_hidden_states(model, [vocabulary.build_prompt(walk)], block)[0, -120:]
    np.testing.assert_array_equal(walk.labelled.edges, [crossing.edges[0, 0], crossing.edges[1, 1]])
    word = walk.words[-1]
    np.testing.assert_allclose(crossing.means[1, 0, 1, word], states[walk.words[-120:] == word].mean(axis=0), atol=1e-3)


@pytest.mark.parametrize(("ratio", "length"), [(1.0, 160), (0.0, 210), (0.5, 210)])
def test_class_means_pool_window_over_walks(study, model, vocabulary, ratio, length):
    walks = [SharedWalks(study).sample_walk(1, ratio, walk_index) for walk_index in range(2)]
    prompts = [vocabulary.build_prompt(walk) for walk in walks]
    window = slice(length - 150, length)
    states = compute_hidden_states(model, prompts, map_layer_to_block(study.model, 25))[:, -210:][:, window]
    words = np.stack([walk.words[window] for walk in walks])
    class_means = override_profile(study, geometry={"layers": [5]}).geometry()[1].get_class_means(ratio, length).pooled
    for word in np.unique(words):
        np.testing.assert_allclose(class_means[word], states[words == word].mean(axis=0), atol=1e-3)


@pytest.mark.slow
def test_walk_shared_by_experiments_is_run_once(tmp_path):
    study = graphicl.load("reference:induction", profile="quick", device="cpu", store=tmp_path)
    study.geometry()
    study.ablated_geometry()
    initial_prompt_count = study.cost.prompts
    study.learning()
    assert study.cost.prompts == initial_prompt_count
    study.crossed()
    study.ablation()
    unshared_prompt_count = 4 * study.profile.crossed.crossings + 3 * study.profile.circuits.walks
    assert study.cost.prompts == initial_prompt_count + unshared_prompt_count


def build_truncated_pairs(study, pair_index, window):
    """Return (clean, corrupt) prompts that end at the last visit to each word in both walks' last `window` words."""
    vocabulary = Vocabulary.from_study(study)
    trial = patching.build_pair_trials(study, pair_index + 1, 150, 1)[pair_index]
    walks = [prompt.metadata for prompt in trial.prompts]
    pairs = []
    for word in sorted(set(walks[0].words[-window:]) & set(walks[1].words[-window:])):
        prefixes = [walk.truncate_to(np.flatnonzero(walk.words == word)[-1] + 1) for walk in walks]
        pairs.append([vocabulary.build_prompt(prefix) for prefix in prefixes])
    return pairs


@pytest.mark.parametrize("window", [1, 60])
def test_patching_table_matches_eq_7_on_truncated_prompts(study, model, vocabulary, window):
    study = override_profile(study, patching={"window": window})
    (row,) = study.patching().query("pair == 2 and layer == 16").itertuples()
    expected = []
    for clean, corrupt in build_truncated_pairs(study, 2, window):
        word = corrupt.metadata.words[-1]
        clean_state = compute_hidden_states(model, [clean], 1)[:, -1]
        patched_logits = compute_stock_logits(model, [corrupt], 1, clean_state)
        held_out_edges = GRID_EDGES & ~corrupt.metadata.find_seen_neighbours()
        expected.append(
            [
                compute_expected_contrast(vocabulary, compute_stock_logits(model, [corrupt]), word),
                compute_expected_contrast(vocabulary, compute_stock_logits(model, [clean]), word),
                compute_expected_contrast(vocabulary, patched_logits, word),
                compute_expected_contrast(vocabulary, patched_logits, word, held_out_edges),
            ]
        )
    assert row.block == 1
    assert (len(expected) > 5) == (window > 1)
    assert [row.source, row.target, row.edited, row.held_out] == pytest.approx(np.mean(expected, axis=0), abs=1e-4)


def test_paired_walk_cancels_token_bias(tmp_path):
    token_biases = np.random.default_rng(0).normal(0, 3, 100)

    class BiasedGuesser(Guesser):
        def compute_decision(self, prompt, positions):
            return np.tile(token_biases[: len(self.ids) + 1], (len(positions), 1))

    witness = Witness.of("", lambda profile, _: describe_scripted_model("", profile.vocabulary, BiasedGuesser))
    table = witness.open(0, Store(tmp_path)).unseen_edges()
    assert table["unseen"].abs().max() < 1e-5
    assert table["seen"].std() > 1


def test_patch_at_last_block_has_effect_one(study, monkeypatch):
    monkeypatch.setattr("graphicl.papers.layers.map_layer_to_block", lambda info, layer: info.blocks - 1)
    assert patch_effect(Study(study.runner).patching(), 30).value == pytest.approx(1, abs=1e-6)


def compute_expected_differences(study, model, block, window):
    """Return each training pair's grid state minus its ring state, averaged over the words in both windows."""
    differences = []
    for trial in patching.build_pair_trials(study, 4, 150, 1, "training"):
        grid_states, ring_states = compute_hidden_states(model, trial.prompts, block)[:, -window:]
        grid_words, ring_words = (prompt.metadata.words[-window:] for prompt in trial.prompts)
        word_differences = [
            grid_states[grid_words == word].mean(0) - ring_states[ring_words == word].mean(0)
            for word in set(grid_words) & set(ring_words)
        ]
        differences.append(np.mean(word_differences, axis=0))
    return differences


@pytest.mark.parametrize(("towards", "prompt_index", "sign"), [("grid", 1, 1), ("ring", 0, -1)])
@pytest.mark.parametrize("window", [1, 60])
def test_steering_table_matches_eq_9(study, model, vocabulary, towards, prompt_index, sign, window):
    study = override_profile(study, steering={"window": window})
    block = map_layer_to_block(study.model, 20)
    rows = study.steering().query(
        "pair == 1 and layer == 20 and alpha == 2 and vector == 'real' and towards == @towards"
    )
    differences = compute_expected_differences(study, model, block, window)
    full_vector = np.mean(differences, axis=0)
    jackknife_vector = np.mean(np.delete(differences, 2, axis=0), axis=0)
    expected = []
    for pair in build_truncated_pairs(study, 1, window):
        prompt = pair[prompt_index]
        state = compute_hidden_states(model, [prompt], block)[:, -1]
        variant_logits = [
            compute_stock_logits(model, [prompt], block, state + sign * 2 * full_vector),
            compute_stock_logits(model, [prompt], block, state + sign * 2 * jackknife_vector),
            compute_stock_logits(model, [prompt]),
            compute_stock_logits(model, [pair[1 - prompt_index]]),
        ]
        word = pair[0].metadata.words[-1]
        expected.append([compute_expected_contrast(vocabulary, logits, word) for logits in variant_logits])
    steered, jackknife, source, target = np.transpose(expected)
    # The vector without fold 2 is applied at every fourth site, or at the only site.
    uses_fold = (1 + np.arange(len(steered))) % 4 == 2 if window > 1 else [True]
    rows_by_fold = rows.set_index("fold")
    assert rows_by_fold.loc[-1, ["edited", "source", "target"]].tolist() == pytest.approx(
        [steered.mean(), source.mean(), target.mean()], abs=1e-4
    )
    expected_jackknife = steered.mean() + (jackknife - steered)[uses_fold].mean()
    assert rows_by_fold.loc[2, "edited"] == pytest.approx(expected_jackknife, abs=1e-4)


def test_zero_alpha_has_no_effect_and_patch_rows_match_patching(study):
    assert [estimate_steering_effect(study.steering(), 0, vector).value for vector in steering.VECTORS] == [0, 0, 0]
    patch_rows = study.steering().query("vector == 'patch' and towards == 'grid' and layer == 20")
    np.testing.assert_allclose(patch_rows["edited"], study.patching().query("layer == 20")["edited"], atol=1e-4)


def test_control_vectors_are_redrawn_norm_matched_and_free_of_real_vector():
    differences = 3 + np.random.default_rng(0).normal(0, 0.1, (48, 2, 500)).astype(np.float32)
    real_vectors = steering.compute_real_vectors(differences, 8)
    norms = steering.estimate_vector_norms(differences, real_vectors)[0]
    first_draw, second_draw = steering.draw_control_vectors(differences, norms, [np.random.default_rng(1)] * 2)
    random_vector, shuffled_vector = first_draw
    assert np.linalg.norm(random_vector, axis=-1) == pytest.approx(np.linalg.norm(real_vectors[0], axis=-1), rel=1e-4)
    assert shuffled_vector.std() == pytest.approx(0.1 / 48**0.5, rel=0.1)
    assert abs(shuffled_vector.mean()) < 0.005
    assert not np.allclose(random_vector, second_draw[0])
    assert not np.allclose(shuffled_vector, second_draw[1])


def test_vector_norm_excludes_sampling_noise():
    differences = (0.1 + np.random.default_rng(0).normal(0, 0.5, (12, 1, 10_000))).astype(np.float32)
    norms = steering.estimate_vector_norms(differences, steering.compute_real_vectors(differences, 4))
    included = np.delete(differences[:, 0], [1, 5, 9], axis=0)
    assert np.linalg.norm(differences.mean(axis=0)) > 17
    assert norms[0, 0] == pytest.approx(10, rel=0.05)
    assert norms[1 + 1, 0] ** 2 == pytest.approx((included @ included.T)[np.triu_indices(9, 1)].mean(), rel=1e-4)


def test_patching_reuses_steering_forward_passes(tiny_llama, tmp_path):
    combined_study = graphicl.load(str(tiny_llama), profile="smoke", device="cpu", store=tmp_path / "combined")
    patching_study = graphicl.load(str(tiny_llama), profile="smoke", device="cpu", store=tmp_path / "patching")
    combined_study.steering()
    np.testing.assert_allclose(combined_study.patching()["edited"], patching_study.patching()["edited"], atol=1e-4)
    assert combined_study.cost.prompts == 2 * 4 + 2 * 4
    assert patching_study.cost.prompts == 2 * 4


@pytest.mark.parametrize(
    ("is_terminal", "ci", "is_shown"), [(True, "", True), (False, "", False), (True, "true", False)]
)
def test_progress_bar_shows_remaining_time_only_on_terminal(is_terminal, ci, is_shown, monkeypatch):
    monkeypatch.setenv("CI", ci)
    monkeypatch.setenv("TERM", "xterm")
    console = Console(file=io.StringIO(), force_terminal=is_terminal)
    with track_progress("[walks]", 2, console) as advance:
        advance(1)
    output = console.file.getvalue()
    if is_shown:
        assert "[walks]" in output
        assert "left" in output
    else:
        assert output == ""


def test_progress_logs_every_30_seconds(monkeypatch):
    current_time = 0
    console = Console(file=io.StringIO())
    monkeypatch.setattr("graphicl.execution.progress.time.monotonic", lambda: current_time)
    for label in ("first", "second"):
        with track_progress(label, 4, console) as advance:
            for _ in range(4):
                current_time += 6
                advance(1)
    assert console.file.getvalue() == "second: 1 of 4, about 18 s left\n"
