"""The prompts and output bins of a concept task, in one subject's tokens."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from array_api_compat import array_namespace

from graphicl.common.arrays import DeviceArray, Ints
from graphicl.errors import NotApplicable
from graphicl.measuring import Prompt, Study
from graphicl.papers.manifold_steering.tasks import SEPARATOR, Question, Task, sample_non_backtracking_walk
from graphicl.papers.nouns import BARE_NOUNS


@dataclass(frozen=True)
class Bins:
    """The bins of an output distribution: one for each concept, and a last one for all other tokens.

    Attributes:
        names: The name of each concept.
        tokens: [token] ids of the tokens that spell a concept.
        membership: [token, bin] matrix with 1 in each token's bin and -1 in the last bin.
    """

    names: tuple[str, ...]
    tokens: Ints
    membership: DeviceArray

    def compute_distributions(self, log_probabilities: DeviceArray) -> DeviceArray:
        """Return [..., bin] distributions, clipped below at 1e-12, from the [..., token] log-probabilities."""
        xp = array_namespace(log_probabilities)
        distributions = xp.exp(xp.astype(log_probabilities, self.membership.dtype)) @ self.membership
        distributions[..., -1] += 1
        return xp.clip(distributions, min=1e-12)


def build_bins(study: Study, task: Task) -> Bins:
    """Return the output bins of `task` for the subject's tokenizer.

    A text task's bin holds every single-token spelling of its concept. A graph task's bin holds one noun.

    Raises:
        NotApplicable: If the tokenizer cannot give each concept a distinct single token.
    """
    concept_count = len(task.space.coordinates)
    if task.prompts:
        names = task.concepts
        tokens_by_concept = [_find_concept_tokens(study, task, index) for index in range(concept_count)]
        for name, concept_tokens in zip(names, tokens_by_concept, strict=True):
            if not concept_tokens:
                raise NotApplicable(f"the tokenizer has no single token for '{name}'")
    else:
        noun_by_token = _select_node_labels(study, concept_count)
        names = tuple(noun_by_token.values())
        tokens_by_concept = [[token] for token in noun_by_token]
    tokens = np.concatenate(tokens_by_concept)
    if len(tokens) > len(np.unique(tokens)):
        raise NotApplicable(f"two concepts of {task.name} are the same token in this tokenizer")
    concept_by_token = [index for index, concept_tokens in enumerate(tokens_by_concept) for _ in concept_tokens]
    one_hot = np.eye(concept_count + 1)
    return Bins(names, tokens, one_hot[concept_by_token] - one_hot[-1])


def _select_node_labels(study: Study, node_count: int) -> dict[int, str]:
    """Return the first `node_count` nouns that are a single token after the separator, by token id."""
    info = study.model
    noun_by_token = {token: noun for noun in BARE_NOUNS if (token := info.find_token(noun, SEPARATOR)) is not None}
    if len(noun_by_token) < node_count or info.unknown_token in info.encode(SEPARATOR):
        raise NotApplicable(f"the tokenizer lacks '{SEPARATOR}' or {node_count} single-token nouns")
    return dict(list(noun_by_token.items())[:node_count])


def _find_concept_tokens(study: Study, task: Task, concept_index: int) -> list[int]:
    """Return the sorted ids of a concept's single-token spellings, with and without a leading space."""
    info = study.model
    spellings = task.list_spellings(concept_index)
    bare_tokens = [ids[0] for ids in map(info.encode, spellings) if len(ids) == 1]
    candidates = [*map(info.find_token, spellings), *bare_tokens]
    return sorted({token for token in candidates if token is not None and token != info.unknown_token})


def _prepend_start_tokens(study: Study, ids: Ints) -> Ints:
    """Return `ids` after any chat prefix, or else after the tokens that the tokenizer prepends to a text.

    No other BOS is added, as that can halve a small model's accuracy.
    """
    return np.concatenate(
        [np.array(study.chat_prefix or study.model.start_tokens, dtype=np.int32), ids], dtype=np.int32
    )


def _sample_prompts(study: Study, task: Task) -> list[tuple[str, int]]:
    """Return up to `manifold.most_prompts` of the task's prompts in their original order, stratified by answer."""
    shuffled_indices = study.random(task.name, "prompts").permutation(len(task.prompts))
    answers = [task.prompts[index][1] for index in shuffled_indices]
    rank_within_answer = pd.Series(shuffled_indices).groupby(answers).cumcount().to_numpy()
    round_robin_indices = shuffled_indices[np.argsort(rank_within_answer, kind="stable")]
    selected_indices = round_robin_indices[: study.profile.manifold.most_prompts]
    return [task.prompts[index] for index in np.sort(selected_indices)]


def build_text_prompts(study: Study, task: Task) -> list[Prompt]:
    """Return up to `manifold.most_prompts` tokenised prompts of a text task, each with its `Question` as metadata."""
    prompts = []
    for text, answer in _sample_prompts(study, task):
        ids = _prepend_start_tokens(study, np.array(study.model.encode(text)))
        concept_indices = np.full(len(ids), answer, dtype=np.int16)
        prompts.append(Prompt(ids, metadata=Question(task.space, task.concepts, concept_indices)))
    return prompts


def build_walk_prompts(study: Study, task: Task, bins: Bins, walk_count: int) -> list[Prompt]:
    """Return `walk_count` random walks of a graph task, each with its `Question` as metadata.

    A prompt alternates nouns and separators without spaces, and ends on a separator. The final nodes of the walks cycle
    through a random permutation of all nodes.
    """
    node_count = len(bins.names)
    walk_length = study.profile.surfaces.length // 2
    separator_token = study.model.encode(f"the{SEPARATOR}")[-1]
    final_nodes = study.random(task.name, "final nodes").permutation(node_count)
    prompts = []
    for walk_index in range(walk_count):
        rng = study.random(task.name, walk_index)
        final_node = int(final_nodes[walk_index % node_count])
        walk = sample_non_backtracking_walk(task.space.valid_answers, final_node, walk_length, rng)
        walk_ids = np.column_stack([bins.tokens[walk], np.full(walk_length, separator_token)]).ravel()
        ids = _prepend_start_tokens(study, walk_ids)
        start_token_count = len(ids) - len(walk_ids)
        concept_indices = np.r_[np.resize(walk, start_token_count), walk.repeat(2)]
        prompts.append(Prompt(ids, metadata=Question(task.space, bins.names, concept_indices)))
    return prompts


def get_question(prompt: Prompt) -> Question:
    """Return the `Question` in the metadata of `prompt`."""
    assert isinstance(prompt.metadata, Question)
    return prompt.metadata


def get_answer(prompt: Prompt) -> int:
    """Return the index of the concept at the last position of `prompt`."""
    return int(get_question(prompt).concept_indices[-1])
