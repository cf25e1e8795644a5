"""Mutations of the graph-learning paper's experiments."""

from operator import neg

from validation.mutations.mutation import Mutation
from validation.mutations.wrappers import intercept_call, patch_collaborator, replace_body, transform_result

_PAPER = "graphicl.papers.graph_learning"
_EXPERIMENTS = f"{_PAPER}.experiments"
_WITNESS_TESTS = "tests/integration/test_witnesses.py"
_EXPERIMENT_TESTS = "tests/unit/papers/test_graph_experiments.py"
_CIRCUIT_TESTS = "tests/unit/papers/test_circuits.py"


def _swap_graph_names(table):
    return table.assign(graph=table["graph"].map({"grid": "ring", "ring": "grid"}))


def _swap_source_and_target(original, trial, source_logits, target_logits, edited_logits):
    return original(trial, target_logits, source_logits, edited_logits)


def _use_real_vector_as_random(original, differences, norms, rngs):
    controls = original(differences, norms, rngs)  # [draw, (random, shuffled), block, width]
    controls[:, 0] = differences.mean(axis=0, dtype=float)
    return controls


def _use_start_node_as_unseen_word(samples):
    """Replace the unseen neighbour in each sample with the edge's start node, at which the walk ends."""
    return [(walk, int(walk.words[-1]), control_word) for walk, _, control_word in samples]


MUTATIONS = [
    Mutation(
        "labellings of a crossing swapped",
        f"{_EXPERIMENTS}.geometry:crossed",
        patch_collaborator(
            f"{_PAPER}.tasks.graphs:LabelledGraphs.with_ring_of",
            intercept_call(lambda original, grid_labelling, ring_labelling: original(ring_labelling, grid_labelling)),
        ),
        _EXPERIMENT_TESTS,
        "crossing_has_each_graph",
    ),
    Mutation(
        "geometry read at the first measured block",
        f"{_EXPERIMENTS}.geometry:geometry",
        replace_body(lambda geometry_by_block, **_: geometry_by_block[min(geometry_by_block)]),
        _EXPERIMENT_TESTS,
        "class_means_pool_window",
    ),
    Mutation(
        "grid and ring swapped in the learning table",
        f"{_EXPERIMENTS}.behaviour:learning",
        transform_result(_swap_graph_names),
        _EXPERIMENT_TESTS,
        "learning_is_last_quarter_accuracy",
    ),
    Mutation(
        "accuracy read one word early",
        f"{_EXPERIMENTS}.behaviour:behaviour",
        patch_collaborator(
            f"{_PAPER}.vocabulary:convert_to_negative_positions", transform_result(lambda positions: positions - 1)
        ),
        _EXPERIMENT_TESTS,
        "accuracy_is_neighbour_probability",
    ),
    Mutation(
        "clean and corrupt swapped",
        f"{_EXPERIMENTS}.patching:patching",
        patch_collaborator(f"{_EXPERIMENTS}.patching:compute_contrasts", intercept_call(_swap_source_and_target)),
        _WITNESS_TESTS,
        "patching.late-layer-transfers and true:",
    ),
    Mutation(
        "seen edges held out",
        f"{_EXPERIMENTS}.patching:compute_contrasts",
        transform_result(lambda contrasts: contrasts | {"held_out": contrasts["seen"]}),
        _WITNESS_TESTS,
        "replication.held-out-contrast and true:",
    ),
    Mutation(
        "site scored on the previous word",
        f"{_EXPERIMENTS}.patching:truncate_corrupt_walk",
        transform_result(lambda walks: [walk.truncate_to(len(walk.words) - 1) for walk in walks]),
        _EXPERIMENT_TESTS,
        "patching_table_matches_eq_7",
    ),
    Mutation(
        "prompts of the unrelated patch swapped",
        f"{_EXPERIMENTS}.patching:unrelated_patching",
        # Swapping the prompts negates the difference d. That negates `moved`, and leaves `gap` = d·d unchanged.
        transform_result(lambda table: table.assign(moved=-table["moved"])),
        "tests/integration/test_corrections.py",
        "unrelated_effect",
    ),
    Mutation(
        "sign of the steering vector",
        f"{_EXPERIMENTS}.steering:measure_training_differences",
        transform_result(neg),
        _WITNESS_TESTS,
        "steering.moves-prediction and true:",
    ),
    Mutation(
        "real vector used as the random vector",
        f"{_EXPERIMENTS}.steering:draw_control_vectors",
        intercept_call(_use_real_vector_as_random),
        _WITNESS_TESTS,
        "steering.controls-near-zero[random and true:",
    ),
    Mutation(
        "induction offset off by one",
        f"{_EXPERIMENTS}.circuits:measure_head_attention",
        # The offset is SEQUENCE_LENGTH - 1. The prompts are built outside this function, and keep their period.
        patch_collaborator(f"{_EXPERIMENTS}.circuits:SEQUENCE_LENGTH", lambda length: length + 1),
        _CIRCUIT_TESTS,
        "reference_circuit_heads_are_detected",
    ),
    Mutation(
        "induction heads zeroed in the previous-token column",
        f"{_EXPERIMENTS}.circuits:ablation",
        transform_result(lambda table: table.assign(previous_token=table["induction"])),
        _CIRCUIT_TESTS,
        "each_ablation_column",
    ),
    Mutation(
        "previous-token heads zeroed in the ablated geometry",
        f"{_EXPERIMENTS}.circuits:ablated_geometry",
        patch_collaborator(
            f"{_EXPERIMENTS}.circuits:select_top_heads",
            intercept_call(lambda original, scores, _, head_share: original(scores, "previous_token", head_share)),
        ),
        _WITNESS_TESTS,
        "circuits.geometry-survives and true:",
    ),
    Mutation(
        "unseen edge scored at its start node",
        f"{_EXPERIMENTS}.strict:_sample_counterbalanced_walks",
        transform_result(_use_start_node_as_unseen_word),
        _WITNESS_TESTS,
        "strict.unseen-edges and true:",
    ),
]
