"""Converts a profile's words and graphs into one model's tokens and prompts."""

from collections.abc import Mapping
from weakref import WeakKeyDictionary

import numpy as np

from graphicl.common.arrays import Ints
from graphicl.errors import SetupError
from graphicl.measuring import ModelInfo, Prompt, Study, Trial
from graphicl.papers.graph_learning.tasks.graphs import LabelledGraphs
from graphicl.papers.graph_learning.tasks.sections import Graphs, WordLists
from graphicl.papers.graph_learning.tasks.walks import Walk
from graphicl.papers.nouns import find_substitutions
from graphicl.profile import Profile

VOCABULARIES = ("disjoint", "overlap")  # The behaviour experiment's vocabularies. All other experiments use "closed".
# Each with the description that it was built from, which is renewed whenever a model in memory may have changed.
_vocabularies: "WeakKeyDictionary[Study, tuple[ModelInfo, Vocabulary]]" = WeakKeyDictionary()


def build_labelled_graphs(profile: Profile, vocabulary: str, substitutions: Mapping[str, str]) -> LabelledGraphs:
    """Return the profile's two graphs under the paper's labelling, which assigns words to nodes in listed order.

    Args:
        profile: The profile that defines the graphs and the word lists.
        vocabulary: The ring's word list: "disjoint", "overlap", or "closed" for the same words as the grid's.
        substitutions: Replacements for the words that are not single tokens.

    Raises:
        SetupError: If `vocabulary` is not one of those three.
    """
    graphs: Graphs = profile.graphs
    words: WordLists = profile.words
    word_lists = {"closed": words.grid, "disjoint": words.disjoint, "overlap": words.overlap}
    if vocabulary not in word_lists:
        raise SetupError(f"There is no vocabulary '{vocabulary}'. Use one of {', '.join(word_lists)}.")
    grid_words = [substitutions.get(word, word) for word in words.grid]
    ring_words = [substitutions.get(word, word) for word in word_lists[vocabulary]]
    return LabelledGraphs.from_adjacency(
        [graphs.grid.build_adjacency(), graphs.ring.build_adjacency()], [grid_words, ring_words]
    )


class Vocabulary:
    """Builds one model's prompts from walks.

    Attributes:
        substitutions: The single-token noun that replaces each word that is not a single token for the model.
    """

    def __init__(self, study: Study) -> None:
        info, profile = study.model, study.profile
        words = [word for name in ("closed", *VOCABULARIES) for word in build_labelled_graphs(profile, name, {}).words]
        self.substitutions = find_substitutions(words, info.find_token)
        substituted_words = [self.substitutions.get(word, word) for word in words]
        self._token_ids = {word: info.find_token(word) for word in substituted_words}
        self._profile = profile
        self._start_tokens = np.array(study.chat_prefix or info.start_or_bos, dtype=np.int32)

    @classmethod
    def from_study(cls, study: Study) -> "Vocabulary":
        """Return the study's vocabulary, and record any substituted words and custom graphs for the report."""
        if study not in _vocabularies or _vocabularies[study][0] is not study.model:
            _vocabularies[study] = study.model, cls(study)
        vocabulary = _vocabularies[study][1]
        study.add_substitutions(vocabulary.substitutions)
        graphs = study.profile.graphs
        if not graphs.has_paper_graphs:
            study.add_deviation(
                f"The graphs are the profile's own: {graphs.names['grid']} in the grid's place, and "
                f"{graphs.names['ring']} in the ring's. The first paper's values are not shown beside them"
            )
        return vocabulary

    def build_graphs(self, vocabulary: str) -> LabelledGraphs:
        """Return the graphs under the paper's labelling in `vocabulary`, with `substitutions` applied."""
        return build_labelled_graphs(self._profile, vocabulary, self.substitutions)

    def get_token_ids(self, labelled_graphs: LabelledGraphs) -> Ints:
        """Return the token id of each word of `labelled_graphs`."""
        return np.array([self._token_ids[word] for word in labelled_graphs.words], dtype=np.int32)

    def build_prompt(self, walk: Walk) -> Prompt:
        """Return the prompt for `walk`, with the walk as its metadata.

        The prompt is built from token ids, because joined text can tokenise differently from its separate words.
        """
        ids = self.get_token_ids(walk.labelled)[walk.words]
        return Prompt(self.prepend_start_tokens(ids), walk)

    def build_trial(self, *walks: Walk, **parameters: object) -> Trial:
        """Return a trial with these `parameters` and one prompt for each of `walks`."""
        return Trial(tuple(map(self.build_prompt, walks)), parameters)

    def prepend_start_tokens(self, ids: Ints) -> Ints:
        """Return `ids` after any chat prefix, or else the tokenizer's start tokens or BOS, as in the authors' code."""
        return np.concatenate([self._start_tokens, ids], dtype=np.int32)


def get_trial_walk(trial: Trial) -> Walk:
    """Return the walk of the trial's last prompt, which is its only prompt or the corrupt prompt of a pair."""
    walk = trial.prompts[-1].metadata
    assert isinstance(walk, Walk)
    return walk


def convert_to_negative_positions(positions: Ints, walk: Walk) -> Ints:
    """Return `positions` in `walk` counted from its end, so that they index its prompt with or without BOS."""
    return positions - len(walk.words)
