"""The registry of what papers declare: experiments, profile sections, subject sources and controls.

The harness accesses a paper only through this module. `import graphicl` loads it, so it imports no heavy dependency.
"""

import inspect
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any, TypeVar

from graphicl.errors import SetupError
from graphicl.registry.records import ControlSpec, Paper, Source

_PAPERS_PACKAGE = "graphicl.papers"
_DECLARING_MODULES = ("experiments", "sources", "summary")  # The modules or subpackages to import from each paper.
Decorated = TypeVar("Decorated", bound=Callable[..., Any])
Sizes = type | Mapping[str, Any]  # A section's schema: a Section subclass, or a mapping from keys to defaults.

INJECTED_ARGUMENTS = ("study", "sizes")  # The arguments that a study supplies to an experiment.


def get_required_parameters(function: Callable[..., Any]) -> list[str]:
    """Return the names of the parameters of `function` that have no default, which are injected as in pytest."""
    parameters = inspect.signature(function).parameters
    return [name for name, parameter in parameters.items() if parameter.default is parameter.empty]


def convert_to_kebab_case(name: str) -> str:
    """Return `name` with its underscores replaced by hyphens."""
    return name.replace("_", "-")


def get_figure_name(draw: Callable[..., Any]) -> str:
    """Return the name of the figure that `draw` creates: the function's name in kebab case, without "draw_"."""
    return convert_to_kebab_case(draw.__name__.removeprefix("draw_"))


@dataclass(frozen=True, eq=False)
class Experiment:
    """A function whose result a claim can request by name.

    `section` names its profile section, or is None if it has no sizes. The other fields hold the arguments of the
    `experiment` decorator.
    """

    function: Callable[..., Any]
    section: str | None
    grows: Sequence[str]
    table: Callable[..., Any] | None
    figures: Sequence[Callable[..., Any]]
    shares_prompts_with: str | None
    source: str | None
    reads: Sequence[str]
    dry_run: Callable[..., Any] | None

    @property
    def name(self) -> str:
        """The function's name, by which claims request the experiment."""
        return self.function.__name__

    @property
    def is_built_in(self) -> bool:
        """Whether the experiment is defined in `graphicl.papers`."""
        return self.function.__module__.startswith(f"{_PAPERS_PACKAGE}.")

    def resolve_dependencies(self, dependents: tuple[str, ...] = ()) -> list["Experiment"]:
        """Return the experiment's transitive dependencies in topological order, followed by the experiment itself.

        Args:
            dependents: The names of the experiments on the recursion stack, for cycle detection.

        Raises:
            SetupError: If the dependencies form a cycle.
        """
        if self.name in dependents:
            raise SetupError(f"The experiment '{self.name}' depends on itself. Rename it, or one of its arguments.")
        dependencies: list[Experiment] = []
        for name in get_required_parameters(self.function):
            if name in global_registry.experiments:
                dependencies += global_registry.experiments[name].resolve_dependencies((*dependents, self.name))
        return [*dict.fromkeys(dependencies), self]

    @property
    def parameters(self) -> list[str]:
        """The arguments of the experiment and its dependencies whose values the claim or the caller must supply."""
        argument_names = dict.fromkeys(
            name for dependency in self.resolve_dependencies() for name in get_required_parameters(dependency.function)
        )
        return [
            name
            for name in argument_names
            if name not in INJECTED_ARGUMENTS and name not in global_registry.experiments
        ]

    @property
    def output_labels(self) -> set[str]:
        """A label for each of its tables and figures, such as "table 'heads'". No two experiments may share one."""
        table_names = [name for draw in self.figures for name in get_required_parameters(draw)]
        if self.table:
            table_names.append(self.name)
        table_labels = {f"table '{convert_to_kebab_case(name)}'" for name in table_names}
        figure_labels = {f"figure '{get_figure_name(draw)}'" for draw in self.figures}
        return table_labels | figure_labels


class Registry:
    """Everything that the papers and the user have declared.

    Attributes:
        experiments: The experiments, by name.
        sections: The schema of each profile section, by name.
        shared_section_names: The name of each section that several experiments share, by the `id` of its schema.
        papers: The papers' metadata.
        sources: The kinds of subject that are not language models.
        learners: For each scripted subject's name, a function that takes (name, profile) and returns a ModelInfo.
        controls: The controls, by name.
        comparisons: The functions that draw figures of several runs.
    """

    def __init__(self) -> None:
        self.experiments: dict[str, Experiment] = {}
        self.sections: dict[str, Sizes] = {}
        self.shared_section_names: dict[int, str] = {}
        self.papers: list[Paper] = []
        self.sources: list[Source] = []
        self.learners: dict[str, Callable[..., Any]] = {}
        self.controls: dict[str, ControlSpec] = {}
        self.comparisons: list[Callable[..., Any]] = []

    def find_source(self, name: str) -> Source | None:
        """Return the source that the subject `name` belongs to, or None if there is none."""
        for source in self.sources:
            is_prefix = source.name.endswith(":")
            if name == source.name or (is_prefix and name.startswith(source.name)):
                return source
        return None

    def find_marker(self, name: str) -> str | None:
        """Return the pytest marker that selects the claims about the subject `name`, or None if --model selects it."""
        source = self.find_source(name)
        return source.marker if source else None


global_registry = Registry()


@cache
def get_registry() -> Registry:
    """Return the global registry. The first call imports each paper's `experiments`, `sources` and `summary`."""
    for paper_package in pkgutil.iter_modules(import_module(_PAPERS_PACKAGE).__path__, f"{_PAPERS_PACKAGE}."):
        if paper_package.ispkg:
            for module_name in _DECLARING_MODULES:
                _import_with_submodules(f"{paper_package.name}.{module_name}")
    return global_registry


def _import_with_submodules(module_name: str) -> None:
    """Import the module if it exists, and its direct submodules if it is a package."""
    if not find_spec(module_name):
        return
    search_path = getattr(import_module(module_name), "__path__", [])
    for submodule in pkgutil.iter_modules(search_path, f"{module_name}."):
        import_module(submodule.name)


def register_section(name: str) -> Callable[[Decorated], Decorated]:
    """Return a decorator that registers a Section subclass as the profile section `name`, for several experiments."""

    def register_schema(schema: Any) -> Any:
        global_registry.sections[name] = schema
        global_registry.shared_section_names[id(schema)] = name
        return schema

    return register_schema


def register_source(name: str, title: str, marker: str | None = None) -> Callable[[Decorated], Decorated]:
    """Return a decorator that registers a function as the `open` of a `Source` with these fields."""

    def register_function(open_study: Decorated) -> Decorated:
        global_registry.sources.append(Source(name, open_study, marker, title))
        return open_study

    return register_function


def register_synthetic_model(name: str, describe: Callable[..., Any]) -> None:
    """Register the scripted subject reference:`name`. `describe` takes (name, profile) and returns its ModelInfo."""
    global_registry.learners[name] = describe


def register_control(
    name: str, description: str, waives_preconditions: bool = False
) -> Callable[[Decorated], Decorated]:
    """Return a decorator that registers a function as the `build` of a `ControlSpec`, which claims select by `name`."""

    def register_function(build_control: Decorated) -> Decorated:
        global_registry.controls[name] = ControlSpec(description, build_control, waives_preconditions)
        return build_control

    return register_function


def register_paper(paper: Paper) -> None:
    """Register `paper`, so that reports summarize its claims."""
    global_registry.papers.append(paper)


def register_comparison(draw: Decorated) -> Decorated:
    """Register `draw` for `graphicl compare`. It takes `graphicl.figures.ComparedRun`s and returns Drawings."""
    global_registry.comparisons.append(draw)
    return draw
