"""A profile's specification of a graph: a networkx generator or an edge list."""

import inspect
import itertools
import json
import math
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Annotated, Any, Self

import networkx as nx
from pydantic import Field, model_validator

from graphicl.common.arrays import Bools
from graphicl.papers.graph_learning.tasks.graphs import build_adjacency
from graphicl.profile.values import Section, explain_union

MIN_NODES = 5
MAX_NODES = 256
# The limit on Python function calls in a generator. Any graph of up to `MAX_NODES` nodes needs far fewer.
_MAX_CALL_COUNT = 600_000
# These generators allocate all their nodes in one call, so a mistyped argument would exhaust the memory before the
# call limit applied. Their node count is computed from the arguments in advance.
_NODE_COUNT_FORMULAS: dict[str, Callable[..., float]] = {
    "kneser_graph": lambda n, k: math.comb(n, k),
    "navigable_small_world_graph": lambda n, p=1, q=1, r=2, dim=2: n ** min(dim, 64),
}
_BoundedInt = Annotated[int, Field(ge=-MAX_NODES, le=MAX_NODES)]


class _CallLimitExceeded(BaseException):
    """Aborts a generator. It does not derive from Exception, which the generator might catch."""


def _run_with_call_limit(generate: Callable[[], Any]) -> Any:
    """Return `generate()`, or raise NetworkXError if it makes more than `_MAX_CALL_COUNT` function calls.

    A graph's size can be exponential in an argument, and a list of such generators would not stay complete.
    """
    event_counter = itertools.count()

    def count_event(*_: object) -> None:
        """Count one profiler event, and stop the generator if it has made too many calls."""
        if next(event_counter) > 2 * _MAX_CALL_COUNT:  # A call produces two events: entry and return.
            raise _CallLimitExceeded

    def generate_with_profiler() -> Any:
        """Call the graph generator under a profiler that limits its number of function calls."""
        sys.setprofile(count_event)
        try:
            return generate()
        finally:
            sys.setprofile(None)

    try:
        # Use a separate thread: each thread has one profile function, and the calling thread's may be in use.
        with ThreadPoolExecutor(1) as executor:
            return executor.submit(generate_with_profiler).result()
    except _CallLimitExceeded:
        raise nx.NetworkXError(f"it has more than {MAX_NODES} nodes, or the generator does not terminate") from None


@cache
def _generate_graph(name: str, arguments_json: str) -> "nx.Graph[Any]":
    """Return the graph from the networkx generator `name`. The arguments are in JSON so that they are hashable."""
    arguments = json.loads(arguments_json)
    generator = getattr(nx.generators, name, None) or getattr(nx.bipartite.generators, name, None)
    if not (callable(generator) and generator.__module__.startswith("networkx")):
        raise ValueError(
            f"networkx has no generator '{name}'. Set `generator` to a name such as 'cycle_graph', or set `edges`"
        )
    # A random graph must be identical in every run.
    seed_kwargs = {"seed": 0} if "seed" in inspect.signature(generator).parameters else {}
    try:
        if name in _NODE_COUNT_FORMULAS and _NODE_COUNT_FORMULAS[name](*arguments) > MAX_NODES:
            raise nx.NetworkXError(f"it has more than {MAX_NODES} nodes")
        graph: nx.Graph[Any] = _run_with_call_limit(lambda: generator(*arguments, **seed_kwargs))
        if len(graph) <= MAX_NODES:
            graph = nx.Graph(graph)  # Make it undirected, and merge parallel edges.
        sorted(graph)  # Check that the nodes are sortable, because words are assigned to them in sorted order.
    except Exception as error:
        raise ValueError(f"{name}{tuple(arguments)} is not a valid graph ({error}). Mend `arguments`") from error
    return graph


_GeneratorArgument = Annotated[
    bool
    | _BoundedInt
    | Annotated[float, Field(ge=-MAX_NODES, le=MAX_NODES)]
    | Annotated[list[bool | _BoundedInt], Field(max_length=MAX_NODES)],
    explain_union(f"an argument is a number up to {MAX_NODES}, true, false or a list of integers"),
]


class GraphSpec(Section):
    """A connected graph without self-loops, specified by exactly one of `generator` and `edges`.

    Attributes:
        name: The graph's display name in results.
        generator: The name of a networkx generator.
        arguments: The generator's positional arguments.
        edges: The undirected edges, as pairs of node numbers.
    """

    name: Annotated[str, Field(pattern=r"^\w[\w-]*$", max_length=40)] | None = None
    generator: str | None = None
    arguments: list[_GeneratorArgument] = Field(default=[])
    edges: list[Annotated[list[int], Field(min_length=2, max_length=2)]] | None = None

    def build_adjacency(self) -> Bools:
        """Return the adjacency matrix, [node, node], with the nodes in sorted order."""
        return build_adjacency(self._build_graph())

    def _build_graph(self) -> "nx.Graph[Any]":
        """Return the networkx graph from `edges` or `generator`."""
        if self.edges is not None:
            return nx.Graph([(start, end) for start, end in self.edges])
        return _generate_graph(self.generator or "", json.dumps(self.arguments))

    @model_validator(mode="after")
    def _validate_graph(self) -> Self:
        """Raise ValueError unless the graph is specified once, has a valid size and no self-loops, and is connected."""
        if (self.generator is None) == (self.edges is None):
            raise ValueError("set exactly one of `generator` and `edges`")
        graph = self._build_graph()
        if not MIN_NODES <= len(graph) <= MAX_NODES:
            raise ValueError(f"the graph has {len(graph)} nodes. It must have between {MIN_NODES} and {MAX_NODES}")
        if self_loop_nodes := list(nx.nodes_with_selfloops(graph)):
            raise ValueError(f"node {self_loop_nodes[0]} is joined to itself. Remove that self-loop")
        if not nx.is_connected(graph):
            first, second, *_ = (min(component) for component in nx.connected_components(graph))
            raise ValueError(
                f"the graph is disconnected: no path leads from node {first} to node {second}. "
                "Add an edge between their components"
            )
        return self
