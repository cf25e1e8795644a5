"""The `experiment` decorator, and its checks of a declaration."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, overload

from graphicl.errors import SetupError
from graphicl.registry import (
    INJECTED_ARGUMENTS,
    Decorated,
    Experiment,
    Registry,
    Sizes,
    get_registry,
    get_required_parameters,
    global_registry,
)

_RESERVED_NAMES = {*INJECTED_ARGUMENTS, "subject", "expect", "request", "claims", "name", "format", "extends"}


@overload
def experiment(function: Decorated, /) -> Decorated: ...


@overload
def experiment(
    *,
    sizes: Sizes | None = None,
    grows: str | Sequence[str] = (),
    table: Callable[..., Any] | None = None,
    figure: Callable[..., Any] | Sequence[Callable[..., Any]] = (),
    shares_prompts_with: str | None = None,
    source: str | None = None,
    reads: Sequence[str] = (),
    dry_run: Callable[..., Any] | None = None,
) -> Callable[[Decorated], Decorated]: ...


def experiment(
    function: Callable[..., Any] | None = None,
    /,
    *,
    sizes: Sizes | None = None,
    grows: str | Sequence[str] = (),
    table: Callable[..., Any] | None = None,
    figure: Callable[..., Any] | Sequence[Callable[..., Any]] = (),
    shares_prompts_with: str | None = None,
    source: str | None = None,
    reads: Sequence[str] = (),
    dry_run: Callable[..., Any] | None = None,
) -> Any:
    """Register a function as an experiment, which becomes a pytest fixture and a method of every study.

    An experiment runs once for each subject. Its arguments are injected by name: `study`, `sizes`, and the results of
    other experiments. Any other argument is a parameter, whose value comes from the claim.

    Args:
        function: The experiment, if the decorator is used without arguments.
        sizes: The schema of its profile section: a mapping from keys to defaults, or a `graphicl.profile.Section`.
        grows: The keys of `sizes` that count its independent units, which --decide multiplies.
        table: Reduces the result to the DataFrame that is saved with the report, or to a dict of DataFrames by name.
            Its other arguments are injected like the experiment's. With `figure` and no `table`, the result itself is
            saved.
        figure: One or more functions that take saved tables by name and return a `graphicl.figures.Drawing`. For an
            experiment with parameters, each argument is a dict from parameter values to tables.
        shares_prompts_with: The name of an experiment whose prompts this one also runs. If both are requested, this
            one runs first.
        source: The name of the only subject that it applies to, if that is not a language model.
        reads: The other profile sections that it reads, so that a comparison can list the claims that they affect.
        dry_run: A substitute for `function` in a dry run, which estimates the cost from random outputs. It is needed
            if the experiment's workload depends on the model's outputs.

    Returns:
        `function` unchanged, or a decorator if `function` is omitted.

    Raises:
        SetupError: If a name is already in use, a key in `grows` is not an integer in `sizes`, or the function takes
            `sizes` and none are declared.
    """

    def register_function(function: Decorated) -> Decorated:
        figures = [figure] if callable(figure) else list(figure)
        section_name = None if sizes is None else global_registry.shared_section_names.get(id(sizes), function.__name__)
        new_experiment = Experiment(
            function=function,
            section=section_name,
            grows=[grows] if isinstance(grows, str) else list(grows),
            table=table or (_return_unchanged if figures else None),
            figures=figures,
            shares_prompts_with=shares_prompts_with,
            source=source,
            reads=reads,
            dry_run=dry_run,
        )
        _validate_growth_keys(new_experiment, sizes)
        # Built-in experiments are registered during `get_registry`, so they must not call it.
        _validate_declaration(new_experiment, global_registry if new_experiment.is_built_in else get_registry())
        global_registry.experiments[new_experiment.name] = new_experiment
        if sizes is not None and section_name:
            global_registry.sections[section_name] = sizes
        return function

    return register_function(function) if function else register_function


def _return_unchanged(result: Any) -> Any:
    return result


def _validate_growth_keys(new_experiment: Experiment, sizes: Sizes | None) -> None:
    """Raise SetupError unless each key in `grows` has an integer default in `sizes`, or is a field of its class."""
    defaults = sizes if isinstance(sizes, Mapping) else dict.fromkeys(getattr(sizes, "model_fields", ()), 1)
    for key in new_experiment.grows:
        if type(defaults.get(key)) is not int:
            raise SetupError(
                f"The experiment '{new_experiment.name}' grows `{key}`, which is not an integer key of its `sizes`."
            )


def _validate_declaration(new_experiment: Experiment, registry: Registry) -> None:
    """Raise SetupError if the experiment has a name conflict, or takes `sizes` without declaring them."""
    name = new_experiment.name
    if conflict := _find_name_conflict(new_experiment, registry):
        raise SetupError(f"The experiment '{name}' cannot be declared: {conflict}. Choose another name.")
    if "sizes" in get_required_parameters(new_experiment.function) and not new_experiment.section:
        raise SetupError(f"The experiment '{name}' takes `sizes` and has none. Declare them with sizes={{...}}.")


def _find_name_conflict(new_experiment: Experiment, registry: Registry) -> str | None:
    """Describe what already uses the name of the experiment or of one of its outputs, or return None.

    The same file may redeclare an experiment, as a notebook cell does when it is rerun.
    """
    name = new_experiment.name
    other_experiments = dict(registry.experiments)
    previous = other_experiments.pop(name, None)
    if previous and previous.function.__globals__.get("__file__") != new_experiment.function.__globals__.get(
        "__file__"
    ):
        return f"{previous.function.__module__} has an experiment of that name"
    if name in _RESERVED_NAMES or (name in registry.shared_section_names.values() and not new_experiment.is_built_in):
        return "graphicl uses that name"
    used_labels = {label for other in other_experiments.values() for label in other.output_labels}
    if conflicting_labels := new_experiment.output_labels & used_labels:
        return f"another has the {min(conflicting_labels)}"
    return None
