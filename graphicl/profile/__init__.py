"""Profiles: the sizes, layers and tasks of a run."""

from graphicl.profile.loader import load_profile
from graphicl.profile.schema import Profile
from graphicl.profile.values import Section

__all__ = ["Profile", "Section", "load_profile"]
