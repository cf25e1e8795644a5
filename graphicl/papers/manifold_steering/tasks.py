"""The second paper's tasks: prompts whose answers are concepts on a line, a circle, a grid or a cylinder."""

from dataclasses import dataclass
from functools import cache
from itertools import product

import networkx as nx
import numpy as np

from graphicl.common.arrays import Bools, Floats, Ints

DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
MONTHS = tuple("January February March April May June July August September October November December".split())  # noqa: SIM905
LETTERS = tuple("ABCDEFGHIJKLMNOPQRSTUVWXYZ")
NUMBER_WORDS = """one two three four five six seven eight nine ten
    eleven twelve thirteen fourteen fifteen sixteen seventeen eighteen nineteen twenty""".split()  # noqa: SIM905
SUCCESSOR_TEMPLATES = (
    "The {unit} after {entity} is",
    "The {unit} that comes after {entity} is",
    "The {unit} that follows {entity} is",
    "The next {unit} after {entity} is",
    "The {unit} right after {entity} is",
    "One {unit} after {entity} comes",
    "Q: What {unit} comes after {entity}?\nA:",
    "Q: Which {unit} follows {entity}?\nA:",
)
SEPARATOR = "|"
PAPER_WALK_NODE_COUNT = 2048  # The number of nodes in each of the authors' walks.
INCREMENTS_PER_GROUP = 5  # In the task "weekdays-by-increment".

CIRCLE_TASKS = ("weekdays", "months", "next-weekday", "next-month")
CURVE_TASKS = (*CIRCLE_TASKS, "letters", "ages")
SURFACE_TASKS = ("grid", "cylinder")
BUILT_IN_TASKS = (*CURVE_TASKS, *SURFACE_TASKS)


@dataclass(frozen=True)
class ConceptSpace:
    """The ground-truth geometry of a task's concepts.

    Attributes:
        coordinates: [concept, coordinate] intrinsic coordinates.
        periods: The period of each coordinate, or 0 if it is not periodic.
        valid_answers: [concept, answer] mask of the correct answers: the concept itself, or on a graph its neighbours.
    """

    coordinates: Floats
    periods: tuple[float, ...]
    valid_answers: Bools


@dataclass(frozen=True)
class Question:
    """A prompt's ground truth, stored as its metadata. Scripted learners can read it, and language models cannot.

    Attributes:
        space: The geometry of the task's concepts.
        concept_names: The name of each concept.
        concept_indices: [position] index of the current concept: the answer, or on a graph the current node.
    """

    space: ConceptSpace
    concept_names: tuple[str, ...]
    concept_indices: Ints


@dataclass(frozen=True)
class Task:
    """A text task, which has prompts whose answers are concepts, or a graph task, whose prompts are random walks.

    Attributes:
        name: The value of a claim's `task` parameter.
        space: The geometry of the concepts.
        concepts: The name of each concept. Empty for a graph task, whose node labels depend on the tokenizer.
        prompts: (text, index of the correct concept) pairs. Empty for a graph task.
        norm_penalty: The weight of the pullback's penalty on the norm of the path (A.8).
    """

    name: str
    space: ConceptSpace
    concepts: tuple[str, ...] = ()
    prompts: tuple[tuple[str, int], ...] = ()
    norm_penalty: float = 0

    def list_spellings(self, concept_index: int) -> list[str]:
        """Return a concept's name and its lower-case form. A letter has only one, as "a" is a different word."""
        word = self.concepts[concept_index]
        return [word] if len(word) == 1 else [word, word.lower()]


def build_curve_task(
    name: str, concepts: tuple[str, ...], prompts: list[tuple[str, int]], is_circle: bool, norm_penalty: float
) -> Task:
    """Return a text task whose `concepts` are evenly spaced on a line or a circle, in the given order."""
    concept_count = len(concepts)
    space = ConceptSpace(
        coordinates=np.arange(concept_count, dtype=float)[:, None],
        periods=(concept_count if is_circle else 0,),
        valid_answers=np.eye(concept_count, dtype=bool),
    )
    return Task(name, space, concepts, tuple(prompts), norm_penalty)


def _build_addition_task(
    name: str, unit: str, concepts: tuple[str, ...], max_increment: int, norm_penalty: float
) -> Task:
    """Return a circular task that asks for the concept 1 to `max_increment` steps after each concept."""
    prompts = []
    for increment, (index, entity) in product(range(1, max_increment + 1), enumerate(concepts)):
        text = f"Q: What {unit} is {NUMBER_WORDS[increment - 1]} {unit}s after {entity}?\nA:"
        prompts.append((text, (index + increment) % len(concepts)))
    return build_curve_task(name, concepts, prompts, is_circle=True, norm_penalty=norm_penalty)


def _build_successor_task(name: str, unit: str, concepts: tuple[str, ...], norm_penalty: float) -> Task:
    """Return a circular task that asks for the successor of each concept, with each of `SUCCESSOR_TEMPLATES`."""
    prompts = [
        (template.format(unit=unit, entity=entity), (index + 1) % len(concepts))
        for template, (index, entity) in product(SUCCESSOR_TEMPLATES, enumerate(concepts))
    ]
    return build_curve_task(name, concepts, prompts, is_circle=True, norm_penalty=norm_penalty)


def _build_letters_task() -> Task:
    """Return the task of incrementing a letter by one or two, with the answers C to Z."""
    template = "Consider letters in the alphabet. Starting at letter {}, we increment by {}. The result is letter"
    prompts = [
        (template.format(LETTERS[answer + 2 - increment], NUMBER_WORDS[increment - 1]), answer)
        for increment, answer in product((1, 2), range(24))
    ]
    return build_curve_task("letters", LETTERS[2:], prompts, is_circle=False, norm_penalty=5e-4)


def _build_ages_task() -> Task:
    """Return the task of adding 1 to 10 years to an age, with the answers 10 to 100."""
    template = "Alice is {} years old. Bob is {} years older than Alice. Q: How old is Bob?\nA: Bob is "
    prompts = [
        (template.format(age, increment), age + increment - 10)
        for increment, age in product(range(1, 11), range(1, 100))
        if 10 <= age + increment <= 100
    ]
    return build_curve_task("ages", tuple(map(str, range(10, 101))), prompts, is_circle=False, norm_penalty=1e-3)


def _build_surface_task(name: str, side_length: int, is_periodic: bool) -> Task:
    """Return a graph task on a square lattice, whose second coordinate wraps if `is_periodic`."""
    graph = nx.grid_2d_graph(side_length, side_length, periodic=(False, is_periodic))  # type: ignore[call-overload]
    space = ConceptSpace(
        coordinates=np.indices((side_length, side_length), dtype=float).reshape(2, -1).T,
        periods=(0, side_length if is_periodic else 0),
        valid_answers=nx.to_numpy_array(graph, nodelist=sorted(graph)).astype(bool),
    )
    return Task(name, space)


@cache
def build_tasks() -> dict[str, Task]:
    """Return the built-in tasks by name."""
    tasks = [
        _build_addition_task("weekdays", "day", DAYS, max_increment=7, norm_penalty=0),
        _build_addition_task("months", "month", MONTHS, max_increment=7, norm_penalty=5e-4),
        _build_addition_task("weekdays-by-increment", "day", DAYS, max_increment=20, norm_penalty=0),
        _build_successor_task("next-weekday", "day", DAYS, norm_penalty=0),
        _build_successor_task("next-month", "month", MONTHS, norm_penalty=5e-4),
        _build_letters_task(),
        _build_ages_task(),
        _build_surface_task("grid", side_length=5, is_periodic=False),
        _build_surface_task("cylinder", side_length=9, is_periodic=True),
    ]
    return {task.name: task for task in tasks}


def sample_non_backtracking_walk(adjacency: Bools, final_node: int, node_count: int, rng: np.random.Generator) -> Ints:
    """Return a random walk that never returns directly to the previous node. It is sampled backwards from its end.

    Args:
        adjacency: [node, node] adjacency matrix.
        final_node: The index of the walk's last node.
        node_count: The length of the walk.
        rng: The random number generator.
    """
    neighbours = [np.flatnonzero(row).tolist() for row in adjacency]
    nodes = [final_node]
    previous_node = -1
    for uniform_sample in rng.random(node_count - 1).tolist():
        candidates = [node for node in neighbours[nodes[-1]] if node != previous_node]
        previous_node = nodes[-1]
        nodes.append(candidates[int(uniform_sample * len(candidates))])
    return np.array(nodes[::-1], dtype=np.int16)


def sample_pairs(concept_count: int, pair_count: int, rng: np.random.Generator) -> Ints:
    """Return up to `pair_count` distinct ordered pairs of concepts, [pair, (start, end)].

    No pair occurs in both directions until every pair has occurred in one.
    """
    shuffled_pairs = rng.permutation(np.column_stack(np.triu_indices(concept_count, 1)))
    directed_pairs = rng.permuted(shuffled_pairs, axis=1)
    return np.vstack([directed_pairs, directed_pairs[:, ::-1]])[:pair_count]
