"""Experiments that find induction and previous-token heads, zero-ablate them, and patch heads one at a time."""

from typing import Annotated, Any

import numpy as np
import pandas as pd
from pydantic import Field

from graphicl.common.arrays import Arrays, Bools, Ints
from graphicl.edits import Replace
from graphicl.errors import NotApplicable
from graphicl.measuring import Batch, Measurement, Prompt, Study, Trial
from graphicl.papers.graph_learning.estimators.circuits import GeometryAblations
from graphicl.papers.graph_learning.estimators.contrasts import compute_contrast
from graphicl.papers.graph_learning.estimators.geometry import Geometry
from graphicl.papers.graph_learning.experiments import geometry
from graphicl.papers.graph_learning.experiments.patching import (
    CLEAN,
    CORRUPT,
    build_pair_trials,
    get_sites,
    tabulate_pairs,
    truncate_corrupt_walk,
)
from graphicl.papers.graph_learning.figures.circuits import draw_ablation, draw_heads, tabulate_heads
from graphicl.papers.graph_learning.shared_walks import PURE_RATIOS, SharedWalks
from graphicl.papers.graph_learning.tasks.graphs import GRAPHS
from graphicl.papers.graph_learning.vocabulary import Vocabulary
from graphicl.profile.values import Count, Length, Section
from graphicl.registry import register_section
from graphicl.registry.decorator import experiment

SEQUENCE_LENGTH = 32  # The number of distinct random tokens in each sequence, which its prompt holds twice.
SEQUENCE_COUNT = 16
HEAD_KINDS = ("induction", "previous_token")


@register_section("circuits")
class CircuitsSizes(Section):
    """The `circuits` section of a profile.

    Attributes:
        walks: The number of walks on which the accuracy is measured under ablation.
        length: The number of words in those walks, and in the walks of a pair.
        labellings: The maximum number of labellings on which the geometry is measured under ablation.
        pairs: The number of (clean, corrupt) pairs on which heads are patched.
        window: Each word is patched at its last visit within this many words of the end, as in `patching`.
        head_share: The fraction of all heads that is zeroed. At least one head is.
    """

    walks: Count
    length: Length
    labellings: Count
    pairs: Count
    window: Count
    head_share: Annotated[float, Field(gt=0, le=0.25)] = 1 / 32

    def count_tokens(self) -> int:
        """Return the number of prompt tokens that this section costs."""
        return (4 * self.walks + 2 * self.pairs) * self.length


def measure_head_attention(batch: Batch, blocks: list[int]) -> list[Arrays]:
    """Measure each head's mean attention at two offsets, over the second copy of each trial's repeated sequence.

    An induction head attends to the token after the current token's first occurrence, `SEQUENCE_LENGTH - 1` positions
    back. A previous-token head attends 1 position back.

    Returns:
        One chunk for each trial, with "scores" [block, head, kind].
    """
    positions = np.arange(-SEQUENCE_LENGTH, 0)
    patterns = batch.read_attention(blocks, positions)  # [prompt, block, head, position, key]
    scores = [patterns[..., positions, positions - offset].mean(axis=-1) for offset in (SEQUENCE_LENGTH - 1, 1)]
    return [{"scores": trial_scores} for trial_scores in np.stack(scores, axis=-1)]


@experiment
def head_scores(study: Study) -> pd.DataFrame:
    """Each attention head's mean induction and previous-token attention on repeated random tokens.

    The table has one row for each head. Its columns are block, head, induction and previous_token.
    """
    heads = pd.DataFrame(study.list_heads(), columns=["block", "head"])
    ordinary_tokens = np.array(study.model.ordinary_tokens)
    vocabulary = Vocabulary.from_study(study)
    trials = []
    for sequence_index in range(SEQUENCE_COUNT):
        rng = study.random("head scores", sequence_index)
        sequence = rng.choice(ordinary_tokens, SEQUENCE_LENGTH, replace=False)
        prompt = Prompt(vocabulary.prepend_start_tokens(np.tile(sequence, 2)))
        trials.append(Trial((prompt,)))
    chunks = study.measure(Measurement(measure_head_attention, blocks=heads["block"].unique().tolist()), trials)
    scores = np.mean([chunk["scores"] for chunk in chunks], axis=0)
    return heads.join(pd.DataFrame(scores.reshape(-1, 2).astype(float), columns=list(HEAD_KINDS)))


def _build_head_mask(scores: pd.DataFrame, rows: Any) -> Bools:
    """Return the [block, head] mask of the heads at the index labels `rows` of the `head_scores` table."""
    mask = np.zeros((scores["block"].max() + 1, scores["head"].max() + 1), dtype=bool)
    mask[scores["block"], scores["head"]] = scores.index.isin(rows)
    return mask


def _list_top_heads(scores: pd.DataFrame, kind: str, head_share: float) -> pd.Index:
    """Return the index labels of the `head_share` of the heads, and at least one, that rank highest by `kind`."""
    return scores.nlargest(max(1, round(head_share * len(scores))), kind).index


def _list_other_heads(scores: pd.DataFrame, head_share: float) -> pd.Index:
    """Return the index labels of the heads that are among the top `head_share` of neither kind."""
    induction_heads, previous_token_heads = (_list_top_heads(scores, kind, head_share) for kind in HEAD_KINDS)
    return scores.index.difference(induction_heads.union(previous_token_heads))


def select_top_heads(scores: pd.DataFrame, kind: str, head_share: float) -> Bools:
    """Return the [block, head] mask of the top `head_share` of the heads, and of at least one head.

    Args:
        scores: The `head_scores` table.
        kind: The column to rank by, one of `HEAD_KINDS`.
        head_share: The fraction of all heads to select.
    """
    return _build_head_mask(scores, _list_top_heads(scores, kind, head_share))


def draw_random_heads(scores: pd.DataFrame, head_share: float, rng: np.random.Generator) -> Bools:
    """Return the [block, head] mask of as many heads as `select_top_heads` gives, drawn from those of neither kind.

    Raises:
        NotApplicable: If there are too few such heads.
    """
    head_count = len(_list_top_heads(scores, "induction", head_share))
    other_heads = _list_other_heads(scores, head_share)
    if len(other_heads) < head_count:
        raise NotApplicable(f"{len(scores)} heads are too few to draw random ones beside the top heads of both kinds")
    return _build_head_mask(scores, rng.permutation(other_heads)[:head_count])


@experiment(sizes=CircuitsSizes, grows=["walks", "labellings", "pairs"], figure=draw_ablation, reads=["geometry"])
def ablation(study: Study, sizes: CircuitsSizes, head_scores: pd.DataFrame) -> pd.DataFrame:
    """Accuracy over the second half of pure walks, with each kind of head zeroed and with none zeroed.

    The table has one row for each walk, alternating between the grid and the ring. Its columns are the accuracies none,
    random, induction and previous_token, and graph. The random heads are drawn anew for each walk, from the heads of
    neither kind, so that an interval over the walks covers the variance of that draw too.
    """
    shared_walks = SharedWalks(study)
    walks = [
        shared_walks.sample_walk(index // 2, PURE_RATIOS[index % 2], min_length=sizes.length)
        for index in range(sizes.walks)
    ]
    induction_mask, previous_token_mask = (select_top_heads(head_scores, kind, sizes.head_share) for kind in HEAD_KINDS)
    rngs = (study.random("ablation", index) for index in range(sizes.walks))
    random_masks = [draw_random_heads(head_scores, sizes.head_share, rng) for rng in rngs]
    # Other experiments share the intact walks, at their full length. An ablated walk needs only its first words.
    truncated_walks = [walk.truncate_to(sizes.length) for walk in walks]
    conditions = {
        "none": (walks, []),
        "random": (truncated_walks, random_masks),
        "induction": (truncated_walks, [induction_mask] * len(walks)),
        "previous_token": (truncated_walks, [previous_token_mask] * len(walks)),
    }
    second_half = slice(sizes.length // 2, sizes.length)
    columns = {}
    for name, (condition_walks, masks) in conditions.items():
        accuracies = shared_walks.measure_accuracy(condition_walks, masks)
        columns[name] = accuracies[:, second_half].mean(axis=1)
    return pd.DataFrame(columns).assign(graph=np.resize(GRAPHS, sizes.walks))


@experiment(sizes=CircuitsSizes, reads=["geometry"])
def ablated_geometry(study: Study, sizes: CircuitsSizes, head_scores: pd.DataFrame) -> Geometry:
    """Class means of the pure walks of `geometry`'s first labellings, with the induction heads zeroed."""
    labelling_count = min(study.profile.geometry.labellings, sizes.labellings)
    ablation_mask = select_top_heads(head_scores, "induction", sizes.head_share)
    return geometry.measure_ablated_labellings(study, [ablation_mask] * labelling_count)


@experiment(sizes=CircuitsSizes, reads=["geometry"])
def geometry_ablations(study: Study, sizes: CircuitsSizes, head_scores: pd.DataFrame) -> GeometryAblations:
    """Class means of `geometry`'s first labellings, with the previous-token heads or random heads zeroed."""
    labelling_count = min(study.profile.geometry.labellings, sizes.labellings)
    previous_token_mask = select_top_heads(head_scores, "previous_token", sizes.head_share)
    rngs = (study.random("geometry ablation", index) for index in range(labelling_count))
    random_masks = [draw_random_heads(head_scores, sizes.head_share, rng) for rng in rngs]
    return GeometryAblations(
        previous_token=geometry.measure_ablated_labellings(study, [previous_token_mask] * labelling_count),
        random=geometry.measure_ablated_labellings(study, random_masks),
        draw_probability=previous_token_mask.sum() / len(_list_other_heads(head_scores, sizes.head_share)),
    )


def measure_head_patches(batch: Batch, blocks: list[int], tokens: Ints) -> list[Arrays]:
    """Patch the outputs of the attention heads in `blocks` from each pair's clean prompt into its corrupt prompt.

    Returns:
        One chunk for each trial, with the "logits" of `tokens`, [site, variant, word]. The variants patch no head, then
        every head (which reproduces the clean prompt's output, since the word is the same), then each head alone.
    """
    cache = batch.cache(blocks, get_sites(batch), site="head")
    clean_states = {block: cache.get_states(block, "head")[CLEAN::2] for block in blocks}
    corrupt_cache = cache.select_prompts(range(CORRUPT, len(batch.prompts), 2))
    sites = corrupt_cache.positions
    all_heads = [Replace(block, states, sites, "head") for block, states in clean_states.items()]
    single_heads = [
        Replace(block, states[:, :, head], sites, "head", head)
        for block, states in clean_states.items()
        for head in range(states.shape[2])
    ]
    logits = corrupt_cache.edited([[], all_heads, *single_heads], tokens, "own", normalize=False)
    return [{"logits": trial_logits} for trial_logits in batch.transfer.to_host(logits).swapaxes(1, 2)]


@experiment(sizes=CircuitsSizes, table=tabulate_heads, figure=draw_heads)
def head_patching(study: Study, sizes: CircuitsSizes, head_scores: pd.DataFrame) -> pd.DataFrame:
    """The effect of patching each attention head alone.

    The table has one row for each pair and head. Its columns are pair, those of `head_scores`, and Eq. 8's numerator
    (moved) and denominator (gap).
    """
    vocabulary = Vocabulary.from_study(study)
    labelled_graphs = vocabulary.build_graphs("closed")
    trials = build_pair_trials(study, sizes.pairs, sizes.length, sizes.window, "head pairs")

    def compute_columns(trial: Trial, chunk: Arrays) -> Arrays:
        """Return one pair's "moved" and "gap" for each head, averaged over its sites."""
        site_contrasts = []
        for logits, walk in zip(chunk["logits"], truncate_corrupt_walk(trial), strict=True):
            grid_neighbours, ring_neighbours = labelled_graphs.edges[:, walk.words[-1]]
            site_contrasts.append(compute_contrast(logits, grid_neighbours, ring_neighbours))
        contrasts = np.mean(site_contrasts, axis=0)
        unpatched, fully_patched = contrasts[:2]
        return {"moved": contrasts[2:] - unpatched, "gap": np.full(len(head_scores), fully_patched - unpatched)}

    measurement = Measurement(
        measure_head_patches,
        blocks=head_scores["block"].unique().tolist(),
        tokens=vocabulary.get_token_ids(labelled_graphs),
    )
    chunks = study.measure(measurement, trials)
    return tabulate_pairs(head_scores, map(compute_columns, trials, chunks))
