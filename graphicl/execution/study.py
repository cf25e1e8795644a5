"""Study: runs each of a subject's experiments at most once, and reads the model's outputs and states for them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import astuple, replace
from functools import partial, update_wrapper
from typing import Any

import numpy as np

from graphicl.common.arrays import Arrays, Floats
from graphicl.common.copying import copy_result
from graphicl.edits import Edit, Site, Sweep
from graphicl.errors import MeasurementError, NotApplicable, SetupError
from graphicl.execution import requests
from graphicl.execution.inputs.prompts import parse_prompts
from graphicl.execution.measurement import Measurement, Trial
from graphicl.execution.progress import track_progress
from graphicl.execution.runner import Runner
from graphicl.models import resolve_model_info
from graphicl.models.info import READ_ONLY, ModelInfo
from graphicl.models.protocol import Prompt, UsageCounters, get_lengths
from graphicl.profile import Profile
from graphicl.registry import Experiment, get_registry, get_required_parameters
from graphicl.store.disk import Store

ExperimentOverrides = Mapping[str, Callable[..., Any]]
ExperimentKey = tuple[Experiment, tuple[Any, ...]]  # An experiment, and the values of its parameters.
_MAX_UNVALIDATED_EDIT_COUNT = 16  # Full passes for this many edits cost less than validating a faster engine.
_NO_PROMPTS = object()


class Study:
    """One subject under one profile and seed. Every declared experiment is a method, as in `study.patching()`.

    Attributes:
        runner: Runs and stores the measurements.
        unsupported_reason: None for a language model. Any other subject has only the experiments that it overrides, and
            this is the NotApplicable reason for those that need a model.
        results: The cached result of each experiment that has been run.
        usage: The work of each experiment that has been run, excluding that of the experiments it called.
        requested_experiments: The names of the experiments that will be run, so that they can share forward passes.
    """

    def __init__(
        self, runner: Runner, overrides: ExperimentOverrides | None = None, unsupported_reason: str | None = None
    ) -> None:
        """Create a study. `overrides` maps experiments' names to the functions that replace them."""
        self.runner = runner
        self.unsupported_reason = unsupported_reason
        self.results: dict[ExperimentKey, Any] = {}
        self.usage: dict[ExperimentKey, UsageCounters] = {}
        self.requested_experiments: set[str] = set()
        self._overrides = dict(overrides or {})
        self._errors: dict[ExperimentKey, Exception] = {}
        self._progress_label = "prompts"
        self._scope_depth = 0

    @property
    def model(self) -> ModelInfo:
        """The model's description, with its `name`, `blocks`, `ordinary_tokens` and `find_token(word)`."""
        return self.runner.info

    @property
    def profile(self) -> Profile:
        """The profile in effect, with its lengths truncated to the model's context."""
        return self.runner.profile

    @property
    def seed(self) -> int:
        """The run's seed."""
        return self.runner.seed

    @property
    def chat_prefix(self) -> tuple[int, ...]:
        """The ids of the chat turn that the built-in prompts continue. It is empty unless the profile sets one."""
        return self.runner.chat_prefix

    @property
    def cost(self) -> UsageCounters:
        """The work done so far, without the results that the store already held."""
        return self.runner.cost

    @property
    def store(self) -> Store:
        """The store, whose `get(key)` and `put(key, arrays)` serve work that is saved in stages."""
        return self.runner.store

    def random(self, *labels: str | int | float) -> np.random.Generator:
        """Return a new random generator, seeded by the run's seed and `labels`.

        Use a separate generator for each prompt, so that a run with more prompts reuses a smaller run's measurements.
        """
        return self.runner.create_rng(*labels)

    def outputs(self, prompts: Any, tokens: Any = None, positions: Any = -1) -> Floats:
        """Return the log-probability that each token comes after each position, [prompt, position, token].

        Args:
            prompts: One prompt or several. A prompt is a text, a list of ids, a tokenizer's output or chat messages.
            tokens: Ids or words, by default the whole vocabulary. A word is the token that continues the prompt.
            positions: Indices into the prompts without their padding. A negative one counts from the end.
                Like `tokens`, it is one list for all prompts or one for each. With "all", the result is NaN beyond
                the end of a shorter prompt.

        Raises:
            SetupError: If an argument is invalid, or the result cannot fit in memory.
        """
        with self._open_request(prompts) as parsed:
            return self._measure_request(requests.request_outputs(self.model, parsed, tokens, positions))

    def states(
        self,
        prompts: Any,
        blocks: Any,
        positions: Any = -1,
        weights: Any = None,
        *,
        site: Site = "residual",
        edits: Edit | Iterable[Edit] | None = None,
    ) -> Floats:
        """Return the activations at `site` in each of the model's `blocks`, [prompt, block, position, width].

        Args:
            prompts: As for `outputs`.
            blocks: Block indices. A negative one counts from the end.
            positions: As for `outputs`.
            weights: One weight for each position. If given, the position axis holds only the weighted sum.
            site: See `graphicl.edits`. For "head", the last axis becomes [head, head width].
            edits: Edits that are applied together. An activation is read after any edit of it.

        Raises:
            SetupError: If an argument is invalid, or the result cannot fit in memory.
            NotApplicable: If a block lacks a site.
        """
        with self._open_request(prompts) as parsed:
            request = requests.request_states(self.runner, parsed, blocks, positions, weights, site, edits)
            return self._measure_request(request)

    def attention(self, prompts: Any, blocks: Any, positions: Any = -1) -> Floats:
        """Return each head's attention from `positions` to every token, [prompt, block, head, position, key].

        The arguments are as for `states`. The weights beyond the end of a shorter prompt are 0.

        Raises:
            SetupError: If an argument is invalid, or the result cannot fit in memory.
            NotApplicable: If a block's attention patterns cannot be read.
        """
        with self._open_request(prompts) as parsed:
            return self._measure_request(requests.request_attention(self.runner, parsed, blocks, positions))

    def edited(
        self,
        prompts: Any,
        edits: Iterable[Edit | Sweep | Sequence[Edit | Sweep]],
        tokens: Any = None,
        positions: Any = -1,
    ) -> Floats:
        """Return the `outputs` under each edit separately, [prompt, edit, position, token].

        Args:
            prompts: As for `outputs`.
            edits: Edits from `graphicl.edits`. A list within the list is applied together, and an empty one gives the
                unedited outputs.
            tokens: As for `outputs`.
            positions: As for `outputs`, or "own", to edit each of an edit's positions alone and read it there.

        Raises:
            SetupError: If an argument is invalid, or the result cannot fit in memory.
            NotApplicable: If a block lacks a site.
        """
        edit_list = list(edits) if isinstance(edits, Iterable) else [edits]
        is_small = len(edit_list) <= _MAX_UNVALIDATED_EDIT_COUNT and not isinstance(positions, str)
        needs_fast_engine = not is_small or any(isinstance(edit, Sweep) for edit in edit_list)
        with self._open_request(prompts, needs_fast_engine) as parsed:
            return self._measure_request(requests.request_edited(self.runner, parsed, edit_list, tokens, positions))

    def list_heads(self) -> list[tuple[int, int]]:
        """Return (block, head) for every attention head, or raise NotApplicable if the model has none to edit."""
        with self._open_request(_NO_PROMPTS):
            site_info = self.runner.describe_sites()
        site_info.require_site("head")
        return [(block, head) for block in site_info.blocks["head"] for head in range(site_info.head_count)]

    def measure(
        self, measurement: Measurement, trials: Iterable[Trial], also: tuple[Measurement, Sequence[Trial]] | None = None
    ) -> Iterator[Arrays]:
        """Run a measurement function on the `trials` that are not in the store, and return each trial's result.

        Args:
            measurement: A function that takes a `Batch` and reduces what it reads before that is stored.
            trials: The trials, in the order of their results.
            also: Another measurement with its trials, to be stored for a later call. Where one of `trials` has the
                same prompts and parameters, its `batch.cache` serves both. It must have a setting `blocks`.

        Returns:
            An iterator that reads one result at a time from the store.

        Raises:
            SetupError: If a prompt or the function's result is invalid.
            MeasurementError: If a single trial does not fit in memory, or a result is not finite.
        """
        self._require_language_model()
        with self.call_scope():

            def parse_trials(unparsed: Iterable[Trial]) -> list[Trial]:
                return [replace(trial, prompts=parse_prompts(trial.prompts, self.model)) for trial in unparsed]

            shared_pass = also and (also[0], parse_trials(also[1]))
            return self.runner.measure(self._progress_label, measurement, parse_trials(trials), shared_pass)

    def get_or_compute(self, inputs: object, compute: Callable[[], Arrays]) -> Arrays:
        """Return the dict of arrays from `compute`, a slow calculation without prompts, through the store.

        The store's key covers `inputs` and the code of `compute`.
        """
        return self.runner.get_or_compute(inputs, compute)

    def acquire_lock(self, key: str, label: str) -> AbstractContextManager[None]:
        """Return a context manager that holds the store's inter-process lock on `key`. `label` names the work."""
        return self.runner.acquire_lock(key, label)

    def track_progress(self, label: str, total: int) -> AbstractContextManager[Callable[[int], None]]:
        """Return a context manager that shows the progress of `total` steps, and yields a function that adds steps."""
        return track_progress(label, total, self.runner.console)

    def add_deviation(self, description: str) -> None:
        """Record a departure from the protocol, which the report lists."""
        self.runner.add_deviation(description)

    def add_substitutions(self, substitutions: Mapping[str, str]) -> None:
        """Record the word that replaces each of the protocol's words, which the report lists."""
        self.runner.substituted_words |= substitutions

    def run(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Return a copy of the result of the experiment `name`, with `args` and `kwargs` as its parameters.

        The experiment runs on the first call only. If it raised an error, later calls raise the same error.

        Raises:
            SetupError: If the arguments do not match the experiment's parameters.
            NotApplicable: If the experiment does not apply to this subject.
        """
        with self.call_scope():
            return copy_result(self._get_or_run(name, args, kwargs))

    def _get_or_run(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Return the experiment's cached result or raise its cached error, after running it if it has neither."""
        experiment = get_registry().experiments[name]
        parameter_names = experiment.parameters
        parameters = dict(zip(parameter_names, args, strict=False), **kwargs)
        if set(parameters) != set(parameter_names) or len(args) + len(kwargs) != len(parameter_names):
            raise SetupError(f"The experiment '{name}' takes {', '.join(parameter_names) or 'no parameters'}.")
        key = experiment, tuple(parameters[parameter_name] for parameter_name in parameter_names)
        if key in self._errors:
            raise self._errors[key]
        if key not in self.results:
            try:
                self.results[key] = self._run_experiment(key, parameters)
            except Exception as error:
                self._errors[key] = error
                raise
        return self.results[key]

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_") or name not in get_registry().experiments:
            raise AttributeError(f"A study has no experiment or attribute '{name}'", name=name, obj=self)
        return update_wrapper(partial(self.run, name), get_registry().experiments[name].function)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *get_registry().experiments]

    def resolve_argument(self, name: str, experiment: Experiment, parameters: Mapping[str, Any]) -> Any:
        """Return the value of the argument `name` for `experiment` or its table function.

        The value is another experiment's result, the experiment's `sizes`, the `study`, or one of the
        experiment's `parameters`.
        """
        if dependency := get_registry().experiments.get(name):
            return self.run(name, *(parameters[parameter_name] for parameter_name in dependency.parameters))
        if name == "sizes" and experiment.section:
            return self.profile.get_sizes(experiment.section)
        return {"study": self, **parameters}[name]

    def override_experiments(self, **overrides: Callable[..., Any]) -> "Study":
        """Return a study of the same subject in which `overrides` replace the experiments of the same names.

        It shares the cached results that do not depend on those experiments.
        """
        study = Study(self.runner, self._overrides | overrides, self.unsupported_reason)
        study._scope_depth = self._scope_depth
        study.results = {
            (experiment, values): result
            for (experiment, values), result in self.results.items()
            if not any(dependency.name in overrides for dependency in experiment.resolve_dependencies())
        }
        return study

    def scale_sample_sizes(self, factor: int) -> "Study":
        """Return a study of the same subject with `factor` times as many independent units in each experiment."""
        runner = self.runner.with_profile(self.profile.scale_sample_sizes(factor))
        study = Study(runner, self._overrides, self.unsupported_reason)
        study._scope_depth = self._scope_depth
        return study

    def create_control(self, name: str) -> "Study":
        """Return the study of a control, a subject that should not pass, under the same profile and seed.

        Args:
            name: A registered control, which is derived from this study, or else a model's name.
        """
        runner = self.runner
        if control_spec := get_registry().controls.get(name):
            control: Study = control_spec.build(self)
        else:
            info = resolve_model_info(name, device=runner.info.device, profile=runner.profile)
            control = Study(
                Runner(info, runner.profile, runner.seed, runner.persistent_store, runner.console, runner.scheduler)
            )
        control.requested_experiments = self.requested_experiments
        control._scope_depth = self._scope_depth
        return control

    def get_key_parts(self) -> object:
        """Return the value that represents this study in the fingerprint of a function that refers to it."""
        return self.runner

    @contextmanager
    def call_scope(self) -> Iterator[None]:
        """Treat the model as unchanged within the scope. The outermost scope discards volatile measurements."""
        if self._scope_depth == 0:
            runner = self.runner.reopen()
            if runner is not self.runner:
                self.runner = runner
                self.results = {}
                self.usage = {}
                self._errors = {}
        self._scope_depth += 1
        try:
            yield
        finally:
            self._scope_depth -= 1

    def _run_experiment(self, key: ExperimentKey, parameters: Mapping[str, Any]) -> Any:
        """Call the experiment's function or its override, record its `usage`, and return its result."""
        experiment, parameter_values = key
        if experiment.name not in self._overrides:
            self._check_applicable(experiment)
        self._run_prompt_sharing_experiments(experiment)
        function = self._overrides.get(experiment.name, experiment.function)
        arguments = {
            name: self.resolve_argument(name, experiment, parameters) for name in get_required_parameters(function)
        }
        outer_label = self._progress_label
        self._progress_label = ", ".join(map(str, [experiment.name, *parameter_values]))
        usage_before = self._compute_unattributed_usage()
        try:
            return function(**arguments)
        finally:
            self._progress_label = outer_label
            self.usage[key] = UsageCounters(*(self._compute_unattributed_usage() - usage_before))

    def _check_applicable(self, experiment: Experiment) -> None:
        """Raise NotApplicable if `experiment` needs a language model that this subject lacks, or another source."""
        if self.unsupported_reason and "study" in get_required_parameters(experiment.function):
            raise NotApplicable(self.unsupported_reason)
        if experiment.source:
            raise NotApplicable(f"it is an experiment on {experiment.source}")

    def _run_prompt_sharing_experiments(self, experiment: Experiment) -> None:
        """Run the requested experiments whose forward passes also measure the prompts of `experiment`."""
        for candidate in list(get_registry().experiments.values()):
            if candidate.shares_prompts_with == experiment.name and candidate.name in self.requested_experiments:
                with suppress(MeasurementError, NotApplicable):  # The candidate's own claims report the error.
                    self.run(candidate.name)

    def _compute_unattributed_usage(self) -> np.ndarray:
        """Return the runner's cost minus that of all finished experiments, with one entry for each usage counter."""
        counters = np.array([astuple(usage) for usage in (self.runner.cost, *self.usage.values())], dtype=object)
        unattributed_usage: np.ndarray = counters[0] - counters[1:].sum(axis=0)
        return unattributed_usage

    def _require_language_model(self) -> None:
        """Raise NotApplicable if the subject takes no prompts."""
        if self.unsupported_reason:
            raise NotApplicable(self.unsupported_reason)

    @contextmanager
    def _open_request(self, prompts: Any, needs_fast_engine: bool = False) -> Iterator[list[Prompt]]:
        """Yield the parsed `prompts` in a call scope, in which a request is built and measured on an unchanged model.

        A model that is validated for this call alone gets a fast engine only if the call `needs_fast_engine`.
        """
        self._require_language_model()
        is_top_level = self._scope_depth == 0
        with self.call_scope():
            parsed = [] if prompts is _NO_PROMPTS else parse_prompts(prompts, self.model)
            if is_top_level and self.runner.is_volatile:
                self.runner.validation_length = int(get_lengths(parsed).max()) if needs_fast_engine else READ_ONLY
            yield parsed

    def _measure_request(self, request: requests.Request) -> Floats:
        """Return the result of `request`."""
        return request.measure(self.runner, self._progress_label)
