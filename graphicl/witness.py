"""Witnesses: subjects with known ground truth, on which a claim's real experiment, estimator and verdict are tested."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import hypothesis
import numpy as np
from hypothesis import strategies

from graphicl.errors import SetupError
from graphicl.execution.runner import Runner
from graphicl.execution.study import Study
from graphicl.models import resolve_model_info
from graphicl.models.info import ModelInfo
from graphicl.models.reference import describe_circuit_model
from graphicl.models.reference.circuit import Head
from graphicl.profile import Profile
from graphicl.profile.loader import load_profile, merge_settings, read_built_in_profile
from graphicl.store.disk import Store

__all__ = ["Family", "Head", "Witness", "linear_range", "log_range"]

StudyFactory = Callable[[Profile, int, Store], Study]  # (profile, seed, store) -> Study
Member = Mapping[str, Any]  # One subject of a family: a value for each of its parameters.
WITNESS_PROFILE = "witness"  # The profile name that selects witness.toml, overridden by the witness's `sizes`.
_RANGE_VALUE_COUNT = 21


@dataclass(frozen=True, eq=False, kw_only=True)
class _ParameterFilter:
    """The base of Witness and Family, which restricts them to some values of a claim's parameters.

    Attributes:
        only: The allowed values of each restricted parameter, by name.
    """

    only: Mapping[str, Sequence[Any]] = field(default_factory=dict)

    def at(self, **parameters: Any) -> Self:
        """Return a copy that applies only at these values of a claim's parameters, each one value or a list."""
        only = {name: value if isinstance(value, list) else [value] for name, value in parameters.items()}
        return replace(self, only={**self.only, **only})

    def applies_to(self, parameters: Mapping[str, Any]) -> bool:
        """Return whether it applies to a claim with these `parameters`."""
        return all(parameters[name] in values for name, values in self.only.items() if name in parameters)


@dataclass(frozen=True, eq=False)
class Witness(_ParameterFilter):
    """A subject on which a claim is known to be true, or known to be false.

    Attributes:
        description: The mechanism that is built into the subject.
        study_factory: Creates the subject's study from a profile, a seed and a store.
        sizes: Profile sections that override those of witness.toml.
    """

    description: str
    study_factory: StudyFactory
    sizes: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, description: str, info: Callable[[Profile, int], ModelInfo], **sizes: Any) -> Self:
        """Return a witness for the model that `info` describes.

        Args:
            description: The mechanism that is built into the model.
            info: Takes a profile and a seed, and returns the model's ModelInfo.
            **sizes: Profile sections that override those of witness.toml.
        """

        def open_study(profile: Profile, seed: int, store: Store) -> Study:
            return Study(Runner(info(profile, seed), profile, seed, store))

        return cls(description, open_study, sizes)

    @classmethod
    def named(cls, model: str, **sizes: Any) -> Self:
        """Return a witness for `model`, which is any model or reference subject that --model accepts."""
        return cls.of(model, lambda profile, _: resolve_model_info(model, profile=profile), **sizes)

    @classmethod
    def circuit(cls, description: str, *heads: Head, **sizes: Any) -> Self:
        """Return a witness that is a small transformer whose only components are the attention `heads`."""
        return cls.of(
            description, lambda profile, _: describe_circuit_model(description, profile.vocabulary, heads), **sizes
        )

    def open(self, seed: int, store: Store, profile: str = WITNESS_PROFILE) -> Study:
        """Return the witness's study under a built-in `profile`, or by default under witness.toml with its `sizes`."""
        if profile != WITNESS_PROFILE:
            return self.study_factory(load_profile(profile), seed, store)
        settings = {**read_built_in_profile("witness"), "name": "witness.toml"}
        return self.study_factory(Profile.from_content(merge_settings(settings, dict(self.sizes))), seed, store)


@dataclass(frozen=True, eq=False)
class Family(_ParameterFilter):
    """A set of witnesses that differ in nuisance parameters, and on which a claim has the same ground truth.

    Attributes:
        description: What all the members have in common.
        build: Takes a member's parameters by name, and returns its witness.
        members: A Hypothesis strategy for the parameters.
        examples: Members that are always tested, in addition to those that are drawn.
        profiles: The profiles under which the members can be run, the cheapest first.
    """

    description: str
    build: Callable[..., Witness]
    members: strategies.SearchStrategy[Member]
    examples: Sequence[Member] = ()
    profiles: Sequence[str] = ("quick", "thorough", "paper")

    @classmethod
    def of(cls, description: str, build: Callable[..., Witness], **parameters: strategies.SearchStrategy[Any]) -> Self:
        """Return the family of `build(**member)`, with a Hypothesis strategy for each of its `parameters`.

        Raises:
            SetupError: If one of `parameters` is not a Hypothesis strategy.
        """
        for name, strategy in parameters.items():
            if not isinstance(strategy, strategies.SearchStrategy):
                raise SetupError(
                    f"The parameter `{name}` of the family '{description}' is {strategy!r}. Give a Hypothesis "
                    "strategy, such as linear_range(low, high) or strategies.just(value)."
                )
        return cls(description, build, strategies.fixed_dictionaries(parameters))

    def with_example(self, **member: Any) -> Self:
        """Return a copy that always tests the member with these parameter values."""
        return replace(self, examples=[*self.examples, member])

    def with_own_sizes(self) -> Self:
        """Return a copy whose members run only under witness.toml and their own `sizes`."""
        return replace(self, profiles=[WITNESS_PROFILE])

    def draw_members(self, count: int, seed: int) -> list[Member]:
        """Return up to `count` distinct members, drawn by Hypothesis from `seed`."""
        members: list[Member] = []

        @hypothesis.seed(seed)
        @hypothesis.settings(
            max_examples=count + 1,
            database=None,
            derandomize=False,
            deadline=None,
            phases=[hypothesis.Phase.generate],
            suppress_health_check=list(hypothesis.HealthCheck),
        )
        @hypothesis.given(self.members)
        def record_member(member: Member) -> None:
            """Add a drawn `member` to the list, unless it is there already."""
            if member not in members:  # Hypothesis also varies the order of the keys.
                members.append(member)

        record_member()
        # Take the last members, because Hypothesis always starts with the simplest one, regardless of the seed.
        return members[::-1][:count]


def linear_range(low: float, high: float) -> strategies.SearchStrategy[float]:
    """Return a strategy for 21 evenly spaced values from `low` to `high`, rounded to three significant figures.

    `strategies.floats` is unsuitable, because most of its first draws are close to 0.
    """
    return _create_rounded_strategy(np.linspace(low, high, _RANGE_VALUE_COUNT).round(12).tolist())


def log_range(low: float, high: float) -> strategies.SearchStrategy[float]:
    """Return a strategy for 21 log-spaced values from `low` to `high`, both positive, rounded as in `linear_range`."""
    return _create_rounded_strategy(np.geomspace(low, high, _RANGE_VALUE_COUNT).tolist())


def _create_rounded_strategy(values: Sequence[float]) -> strategies.SearchStrategy[float]:
    """Return a strategy that samples from `values`, rounded to three significant figures."""
    return strategies.sampled_from([float(f"{value:.3g}") for value in values])
