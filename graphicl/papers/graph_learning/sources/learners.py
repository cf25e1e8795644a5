"""Registers the scripted learners that --model accepts as `reference:NAME`."""

from functools import partial

from graphicl.measuring import ModelInfo
from graphicl.models.reference import LearnerFactory, describe_scripted_model
from graphicl.papers.graph_learning.learners.believer import Believer
from graphicl.papers.graph_learning.learners.copier import Copier
from graphicl.profile import Profile
from graphicl.registry import register_synthetic_model

LEARNERS: dict[str, LearnerFactory] = {
    "believer": Believer,
    "copier": Copier,
    "sharp-copier": partial(Copier, sharpness=2),
    "seen-copier": partial(Copier, sharpness=0),
    "two-way-copier": partial(Copier, is_symmetric=True),
    "two-round-copier": partial(Copier, rounds=2),
}


def _describe_learner(factory: LearnerFactory, name: str, profile: Profile) -> ModelInfo:
    """Return the description of the learner that `factory` builds for the vocabulary of `profile`."""
    return describe_scripted_model(name, profile.vocabulary, factory)


for _name, _factory in LEARNERS.items():
    register_synthetic_model(_name, partial(_describe_learner, _factory))
