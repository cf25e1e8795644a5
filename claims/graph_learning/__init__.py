"""Kowalyshyn, Duggan, Little and Hughes, "Belief or Circuitry?", arXiv 2605.08405."""

from functools import partial

from graphicl import plugin
from graphicl.papers.graph_learning.naming import apply_graph_names

claim = partial(plugin.claim, adapted=apply_graph_names)
