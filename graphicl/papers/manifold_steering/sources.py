"""Registers the scripted models `reference:geometer` and `reference:straight-geometer`."""

from functools import partial
from typing import Any

from graphicl.measuring import ModelInfo
from graphicl.models.reference import describe_scripted_model
from graphicl.papers.manifold_steering.custom_tasks import build_custom_tasks
from graphicl.papers.manifold_steering.learners.geometer import WORDS, Geometer
from graphicl.profile import Profile
from graphicl.registry import register_synthetic_model


def describe_geometer(name: str, profile: Profile, **fields: Any) -> ModelInfo:
    """Return the `ModelInfo` of a scripted model that runs a `Geometer`.

    Args:
        name: The model's name.
        profile: Its vocabulary and the concepts of its custom tasks are added to the model's vocabulary.
        **fields: Values for the fields of `Geometer`.
    """
    custom_concepts = [concept for task in build_custom_tasks(profile).values() for concept in task.concepts]
    vocabulary = [*profile.vocabulary, *WORDS, *custom_concepts]
    return describe_scripted_model(name, vocabulary, partial(Geometer, **fields))


register_synthetic_model("geometer", describe_geometer)
register_synthetic_model("straight-geometer", partial(describe_geometer, code="straight"))
