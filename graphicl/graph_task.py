"""The first paper's graph task, for experiments of your own: labellings, walks, accuracy, class means and energies."""

from collections.abc import Sequence

import numpy as np

from graphicl.common.arrays import Floats, Ints
from graphicl.edits import Edit
from graphicl.errors import SetupError
from graphicl.measuring import Prompt, Study
from graphicl.papers.graph_learning.estimators.class_means import ClassMeans
from graphicl.papers.graph_learning.estimators.energy import compute_dirichlet_energy, compute_normalised_energy
from graphicl.papers.graph_learning.estimators.planes import compute_lowest_modes
from graphicl.papers.graph_learning.shared_walks import SharedWalks
from graphicl.papers.graph_learning.tasks.graphs import GRID, RING, LabelledGraphs
from graphicl.papers.graph_learning.tasks.walks import Walk, sample_pure_walk, sample_stepwise_walk
from graphicl.papers.graph_learning.vocabulary import Vocabulary

__all__ = [
    "GRID",
    "RING",
    "GraphTask",
    "LabelledGraphs",
    "Walk",
    "compute_dirichlet_energy",
    "compute_lowest_modes",
    "compute_normalised_energy",
    "sample_pure_walk",
    "sample_stepwise_walk",
]


class GraphTask:
    """The profile's two graphs on one subject, with both labelled by the grid's words.

    Attributes:
        tokens: [word] The token id of each word, in the order of every word axis.
    """

    def __init__(self, study: Study) -> None:
        self._study = study
        self._vocabulary = Vocabulary.from_study(study)
        self._shared_walks = SharedWalks(study)
        self.tokens: Ints = self._vocabulary.get_token_ids(self.sample_labelling(0))

    def sample_labelling(self, index: int) -> LabelledGraphs:
        """Return the graphs under an assignment of words to nodes: the paper's at 0, and a seeded random one above."""
        return self._shared_walks.sample_labelling(index)

    def build_prompt(self, walk: Walk) -> Prompt:
        """Return the prompt of `walk`, for any method of a study. Its last tokens are the walk's words."""
        return self._vocabulary.build_prompt(walk)

    def measure_accuracy(self, walks: Sequence[Walk], window: int, edits: Sequence[Edit] = ()) -> Floats:
        """Return the probability of the current word's neighbours after each of the last words, [walk, position].

        Args:
            walks: The walks.
            window: The number of words at the end of each walk that are read.
            edits: Edits that are applied together.
        """
        positions = _list_window_positions(walks, window)
        prompts = list(map(self.build_prompt, walks))
        if edits:
            outputs = self._study.edited(prompts, [edits], self.tokens, positions)[:, 0]
        else:
            outputs = self._study.outputs(prompts, self.tokens, positions)
        return np.array([walk.compute_accuracy(positions, row) for walk, row in zip(walks, outputs, strict=True)])

    def measure_class_means(self, walks: Sequence[Walk], window: int, block: int, edits: Sequence[Edit] = ()) -> Floats:
        """Return each word's mean state after `block`, [word, width]. A word that does not occur has NaN.

        The other arguments are as for `measure_accuracy`.
        """
        positions = _list_window_positions(walks, window)
        states = self._study.states(list(map(self.build_prompt, walks)), block, positions, edits=edits)[:, 0]
        words = np.concatenate([walk.words[positions] for walk in walks])
        sums = np.zeros((len(self.tokens), states.shape[-1]))
        np.add.at(sums, words, states.reshape(len(words), -1))
        return ClassMeans(sums, np.bincount(words, minlength=len(self.tokens)).astype(float)).pooled


def _list_window_positions(walks: Sequence[Walk], window: int) -> Ints:
    """Return the last `window` positions as negative indices, or raise SetupError if a walk is shorter."""
    length = min((len(walk.words) for walk in walks), default=0)
    if not 1 <= window <= length:
        raise SetupError(f"`window` is {window}, and the shortest of `walks` has {length} words. Use 1 to {length}.")
    return np.arange(-window, 0)
