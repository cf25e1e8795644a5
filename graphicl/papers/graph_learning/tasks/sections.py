"""The profile sections that define the two graphs and their words."""

from collections.abc import Mapping
from functools import cache
from typing import Annotated

import numpy as np
from pydantic import AfterValidator, Field, StringConstraints

from graphicl.common.arrays import Bools
from graphicl.papers.graph_learning.tasks.graph_spec import MAX_NODES, GraphSpec
from graphicl.papers.graph_learning.tasks.graphs import GRAPHS
from graphicl.profile.loader import read_built_in_profile
from graphicl.profile.values import SWEEP_LIMITS, Count, Length, Section, sort_unique
from graphicl.registry import register_section

_FALLBACK_NAMES = {"grid": "first-graph", "ring": "second-graph"}


def _require_distinct(words: list[str]) -> list[str]:
    """Return `words`, or raise ValueError if it contains a duplicate."""
    if duplicates := [word for index, word in enumerate(words) if word in words[:index]]:
        raise ValueError(f"'{duplicates[0]}' is listed twice. Each node needs a distinct word")
    return words


def _require_pure_ratios(ratios: list[float]) -> list[float]:
    """Return `ratios`, or raise ValueError unless it contains 0 and 1."""
    if not {0, 1} <= set(ratios):
        raise ValueError("the mixture ratio of a pure graph is missing. Include 0 and 1")
    return ratios


MixtureRatios = Annotated[
    list[Annotated[float, Field(ge=0, le=1)]],
    SWEEP_LIMITS,
    AfterValidator(sort_unique),
    AfterValidator(_require_pure_ratios),
]
Words = Annotated[
    list[Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]],
    Field(max_length=4 * MAX_NODES),
    AfterValidator(_require_distinct),
]


@cache
def _load_paper_adjacency(graph: str) -> Bools:
    """Return the adjacency matrix of `graph`, "grid" or "ring", in the built-in profile `paper`."""
    return GraphSpec.model_validate(read_built_in_profile("paper")["graphs"][graph]).build_adjacency()


def _is_paper_graph(graph: str, spec: GraphSpec) -> bool:
    """Return whether `spec` has the same adjacency matrix as the paper's `graph`."""
    return np.array_equal(_load_paper_adjacency(graph), spec.build_adjacency())


def _get_display_name(graph: str, spec: GraphSpec) -> str:
    """Return the display name of `spec`, which is configured under the key `graph`. See `Graphs.names`."""
    if spec.name:
        return spec.name
    if _is_paper_graph(graph, spec):
        return graph
    return (spec.generator or "").removesuffix("_graph") or _FALLBACK_NAMES[graph]


@register_section("graphs")
class Graphs(Section):
    """The two competing graphs. Tables call the first "grid" and the second "ring", whatever their structure."""

    grid: GraphSpec
    ring: GraphSpec

    @property
    def has_paper_graphs(self) -> bool:
        """Whether both graphs have the same adjacency matrices as the paper's."""
        return _is_paper_graph("grid", self.grid) and _is_paper_graph("ring", self.ring)

    @property
    def names(self) -> dict[str, str]:
        """Each graph's display name in results and figures, keyed by "grid" and "ring".

        In order of precedence, it is the graph's `name`, its key if it is the paper's graph, its generator's name, or
        "first-graph" or "second-graph". Equal names get the suffixes "-1" and "-2".
        """
        names = [_get_display_name("grid", self.grid), _get_display_name("ring", self.ring)]
        if names[0] == names[1]:
            names = [f"{names[0]}-1", f"{names[1]}-2"]
        return dict(zip(GRAPHS, names, strict=True))


@register_section("words")
class WordLists(Section):
    """The words that label the graphs' nodes. In the vocabulary "closed", the ring uses the grid's words.

    Attributes:
        grid: The grid's words.
        disjoint: The ring's words in the vocabulary "disjoint". None may be in `grid`.
        overlap: The ring's words in the vocabulary "overlap".
    """

    grid: Words
    disjoint: Words
    overlap: Words

    def list_words(self) -> list[str]:
        """Return the concatenation of the three word lists."""
        return [*self.grid, *self.disjoint, *self.overlap]

    def check_against(self, sections: Mapping[str, Section]) -> None:
        """Validate the word lists against the graphs in `sections["graphs"]`.

        Raises:
            ValueError: A list has fewer words than its graph has nodes, or `disjoint` and `grid` share a word.
        """
        grid_node_count, ring_node_count = (len(spec.build_adjacency()) for _, spec in sections["graphs"])
        node_counts = {
            "grid": max(grid_node_count, ring_node_count),
            "disjoint": ring_node_count,
            "overlap": ring_node_count,
        }
        for key, node_count in node_counts.items():
            word_count = len(getattr(self, key))
            if word_count < node_count:
                raise ValueError(
                    f"`{key}` has {word_count} words for {node_count} nodes. Add {node_count - word_count}"
                )
        if shared_words := [word for word in self.disjoint if word in self.grid]:
            raise ValueError(f"'{shared_words[0]}' is in both `grid` and `disjoint`. Replace it in one of the lists")


class Walks(Section):
    """The sizes of an experiment on pure walks.

    Attributes:
        walks: The number of walks on each graph.
        length: The number of words in each walk.
    """

    walks: Count
    length: Length

    def count_tokens(self) -> int:
        """Return the total number of tokens in the walks on both graphs."""
        return 2 * self.walks * self.length
