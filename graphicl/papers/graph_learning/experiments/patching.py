"""Experiments that patch a clean prompt's final state into a corrupt prompt (Eq. 7 and 8, Appendix C.3)."""

from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from graphicl.common.arrays import Arrays, Floats, Ints
from graphicl.edits import Replace
from graphicl.errors import NotApplicable
from graphicl.measuring import Batch, CachedPrompts, Measurement, Study, Trial
from graphicl.papers.graph_learning.estimators.contrasts import compute_contrast
from graphicl.papers.graph_learning.figures.patching import draw_patching, tabulate_patches
from graphicl.papers.graph_learning.figures.scale import draw_patch_curves, draw_size
from graphicl.papers.graph_learning.tasks.pairs import find_matched_sites, sample_matched_pairs
from graphicl.papers.graph_learning.tasks.walks import Walk, sample_structureless_walk
from graphicl.papers.graph_learning.vocabulary import Vocabulary, get_trial_walk
from graphicl.papers.layers import list_depths
from graphicl.profile.values import Blocks, Count, Layers, Length, Section
from graphicl.registry import register_comparison
from graphicl.registry.decorator import experiment

CLEAN, CORRUPT = 0, 1  # The indices of a pair's grid prompt and ring prompt.
# `unrelated_patching` gives only a reference value and no verdict, so its sizes are capped.
_MAX_UNRELATED_PAIR_COUNT = 16
_MAX_UNRELATED_LENGTH = 64

register_comparison(draw_size)
register_comparison(draw_patch_curves)


class PatchingSizes(Section):
    """The `patching` section of a profile.

    Attributes:
        pairs: The number of pairs of a clean and a corrupt walk.
        length: The number of words in each walk.
        window: Each word is patched at its last visit within this many words of the end.
        layers: The paper's layers to patch.
        blocks: More of the model's blocks to patch, or "all".
    """

    pairs: Count
    length: Length
    window: Count
    layers: Layers
    blocks: Blocks

    def count_tokens(self) -> int:
        """Return the number of prompt tokens that this section costs."""
        return 2 * self.pairs * self.length


def build_pair_trials(study: Study, pair_count: int, length: int, window: int, purpose: str = "pairs") -> list[Trial]:
    """Return trials of a clean grid walk and a corrupt ring walk in the closed vocabulary that end on the same word.

    Args:
        study: The subject, which gives the graphs, the tokens and the seed.
        pair_count: The number of trials.
        length: The number of words in each walk.
        window: A trial's parameter "sites", [(clean, corrupt), site], holds the positions of the last visits to each
            word that both walks visit in their last `window` words.
        purpose: A label that is hashed into the seed, so that different purposes get independent pairs.

    Raises:
        NotApplicable: If the profile's two graphs are identical.
    """
    vocabulary = Vocabulary.from_study(study)
    labelled_graphs = vocabulary.build_graphs("closed")
    grid_edges, ring_edges = labelled_graphs.edges
    if np.array_equal(grid_edges, ring_edges):
        raise NotApplicable("the profile's two graphs are the same, so no word's neighbours tell them apart")
    trials = []
    for clean_walk, corrupt_walk in sample_matched_pairs(labelled_graphs, pair_count, length, study.seed, purpose):
        sites = find_matched_sites(clean_walk, corrupt_walk, window) - length
        trials.append(vocabulary.build_trial(clean_walk, corrupt_walk, sites=sites))
    return trials


def truncate_corrupt_walk(trial: Trial) -> list[Walk]:
    """Return the prefix of the trial's corrupt walk that ends at each of its sites."""
    walk = get_trial_walk(trial)
    return [walk.truncate_to(len(walk.words) + site + 1) for site in trial.parameters["sites"][CORRUPT].tolist()]


def tabulate_layers(depths: Sequence[tuple[float, int]]) -> tuple[pd.DataFrame, Ints, Ints]:
    """Tabulate the (layer, block) pairs in `depths`, of which several can share a block in a shallow model.

    Returns:
        A table with the columns layer and block; the sorted unique blocks; and each row's index among those blocks.
    """
    table = pd.DataFrame(depths, columns=["layer", "block"])
    blocks, block_indices = np.unique(table["block"].to_numpy(), return_inverse=True)
    return table, blocks, block_indices


def get_sites(batch: Batch) -> Ints:
    """Return the [prompt, site] positions at which the pairs of `batch` are edited and read."""
    return np.vstack([trial.parameters["sites"] for trial in batch.trials])


def build_patches(batch: Batch, cache: CachedPrompts, blocks: Ints) -> list[Replace]:
    """Return an edit for each of `blocks`, which gives each prompt the states of the other prompt of its pair."""
    partners = batch.transfer.to_device(np.arange(len(batch.prompts)) ^ 1)
    return [Replace(block, cache.get_states(block)[partners], cache.positions) for block in blocks.tolist()]


def measure_patches(batch: Batch, blocks: Ints, tokens: Ints) -> list[Arrays]:
    """Replace each prompt's state, at each site and each of `blocks`, with that of the other prompt of its pair.

    Returns:
        One chunk for each trial, with the "logits" of `tokens`, [prompt, edit, site, word]. The first edit is none,
        and the others are the patches of `blocks`.
    """
    cache = batch.cache(blocks, get_sites(batch))
    logits = cache.edited([[], *build_patches(batch, cache, blocks)], tokens, "own", normalize=False)
    return [{"logits": pair_logits} for pair_logits in np.split(batch.transfer.to_host(logits), len(batch.trials))]


def _select_layers(chunk: Arrays, block_indices: Ints) -> tuple[Floats, Floats]:
    """Return the unedited and the patched logits in a chunk of `measure_patches`, [prompt, site, layer, word] each."""
    logits = chunk["logits"].swapaxes(1, 2)
    return logits[:, :, 0 * block_indices], logits[:, :, 1 + block_indices]


def build_patch_measurement(study: Study) -> Measurement:
    """Return the measurement that patches a pair of prompts at each depth of the profile's `patching` section."""
    sizes = study.profile.patching
    vocabulary = Vocabulary.from_study(study)
    _, blocks, _ = tabulate_layers(list_depths(study.model, sizes.layers, sizes.blocks))
    tokens = vocabulary.get_token_ids(vocabulary.build_graphs("closed"))
    return Measurement(measure_patches, blocks=blocks, tokens=tokens)


def build_patch_trials(study: Study) -> tuple[Measurement, list[Trial]]:
    """Return the measurement and the trials of the `patching` experiment."""
    sizes = study.profile.patching
    return build_patch_measurement(study), build_pair_trials(study, sizes.pairs, sizes.length, sizes.window)


def compute_contrasts(trial: Trial, source_logits: Floats, target_logits: Floats, edited_logits: Floats) -> Arrays:
    """Return Eq. 7 at each site: the mean logit of the current word's grid neighbours minus that of its ring ones.

    Args:
        trial: The pair of prompts.
        source_logits: [site, ..., word], of the prompt to be edited, without the edit.
        target_logits: [site, ..., word], of the other prompt of the pair.
        edited_logits: [site, ..., word], of the edited prompt.

    Returns:
        [site, ...] arrays named "source", "target" and "edited". Two more, "seen" and "held_out", restrict "edited" to
        the grid neighbours whose edge the corrupt walk has crossed and has not crossed.
    """
    contrasts: dict[str, list[Floats]] = {}
    for site, corrupt_walk in enumerate(truncate_corrupt_walk(trial)):
        grid_neighbours, ring_neighbours = corrupt_walk.labelled.edges[:, corrupt_walk.words[-1]]
        is_seen = corrupt_walk.find_seen_neighbours()
        inputs_by_column = {
            "source": (source_logits, grid_neighbours),
            "target": (target_logits, grid_neighbours),
            "edited": (edited_logits, grid_neighbours),
            "seen": (edited_logits, grid_neighbours & is_seen),
            "held_out": (edited_logits, grid_neighbours & ~is_seen),
        }
        for name, (logits, positive_mask) in inputs_by_column.items():
            contrasts.setdefault(name, []).append(compute_contrast(logits[site], positive_mask, ring_neighbours))
    return {name: np.array(values) for name, values in contrasts.items()}


def average_over_sites(values: Floats) -> Floats:
    """Return the mean of the [site, ...] `values` over the sites that are not NaN, or NaN where all are.

    The sites of a pair are not independent, so the pair is the sampling unit.
    """
    site_counts = (~np.isnan(values)).sum(axis=0)
    mean: Floats = np.nansum(values, axis=0) / np.where(site_counts, site_counts, np.nan)
    return mean


def tabulate_pairs(conditions: pd.DataFrame, pair_columns: Iterable[Arrays]) -> pd.DataFrame:
    """Return a table with one row for each pair and each row of `conditions`.

    Args:
        conditions: The columns that identify a condition.
        pair_columns: For each pair, arrays by column name, which flatten to the row order of `conditions`.
    """
    pairs = list(pair_columns)
    table = pd.DataFrame({"pair": range(len(pairs))}).merge(conditions, how="cross")
    columns = {name: np.concatenate([pair[name].ravel() for pair in pairs]) for name in pairs[0]}
    return table.assign(**columns)


@experiment(sizes=PatchingSizes, grows="pairs", table=tabulate_patches, figure=draw_patching)
def patching(study: Study, sizes: PatchingSizes) -> pd.DataFrame:
    """Logit contrasts after patching one position, with one row for each pair and layer.

    The columns are pair, layer (the paper's), block (the model's), Eq. 7 for the corrupt prompt (source), the clean
    prompt (target) and the patched prompt (edited), and the patched prompt's seen and held_out contrasts. Each value is
    the mean over the pair's sites.
    """
    layer_table, _, block_indices = tabulate_layers(list_depths(study.model, sizes.layers, sizes.blocks))
    measurement, trials = build_patch_trials(study)

    def compute_columns(trial: Trial, chunk: Arrays) -> Arrays:
        """Return one pair's contrasts at each layer, averaged over its sites."""
        unedited, patched = _select_layers(chunk, block_indices)
        contrasts = compute_contrasts(trial, unedited[CORRUPT], unedited[CLEAN], patched[CORRUPT])
        return {name: average_over_sites(values) for name, values in contrasts.items()}

    chunks = study.measure(measurement, trials)
    return tabulate_pairs(layer_table, map(compute_columns, trials, chunks))


@experiment(reads=["patching"])
def unrelated_patching(study: Study) -> pd.DataFrame:
    """The patch of `patching`, between two sequences of uniform random words that end on the same word.

    The table has one row for each pair and layer. Let d be the target's logits minus the source's, centred over the
    graph's words. The column gap is d·d, and moved is d·(edited - source). Their ratio is Eq. 8 along the direction in
    which the two outputs differ.
    """
    sizes = study.profile.patching
    vocabulary = Vocabulary.from_study(study)
    layer_table, _, block_indices = tabulate_layers(list_depths(study.model, sizes.layers, sizes.blocks))
    labelled_graphs = vocabulary.build_graphs("closed")
    length = min(sizes.length, _MAX_UNRELATED_LENGTH)
    trials = []
    for pair_index in range(min(sizes.pairs, _MAX_UNRELATED_PAIR_COUNT)):
        rng = study.random("unrelated pairs", pair_index)
        target_walk = sample_structureless_walk(labelled_graphs, length, rng)
        source_walk = sample_structureless_walk(labelled_graphs, length, rng)
        source_walk.words[-1] = target_walk.words[-1]
        trials.append(vocabulary.build_trial(target_walk, source_walk, sites=np.full((2, 1), -1)))

    def project_on_difference(chunk: Arrays) -> Arrays:
        """Return one pair's "moved" and "gap" at each layer, along the difference of its two outputs."""
        unedited, patched = (logits[:, 0].astype(float) for logits in _select_layers(chunk, block_indices))
        difference = unedited[CLEAN] - unedited[CORRUPT]
        difference -= difference.mean(axis=-1, keepdims=True)
        change = patched[CORRUPT] - unedited[CORRUPT]
        return {"moved": (difference * change).sum(axis=-1), "gap": (difference**2).sum(axis=-1)}

    chunks = study.measure(build_patch_measurement(study), trials)
    return tabulate_pairs(layer_table, map(project_on_difference, chunks))
