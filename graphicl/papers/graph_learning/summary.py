"""Registers the graph-learning paper, and the headline claims that summarise it at the top of a report."""

from graphicl.registry import register_paper
from graphicl.registry.records import Headline, Paper

_CLAIM_ID_PREFIXES = [
    "behaviour.",
    "geometry.",
    "patching.",
    "steering.",
    "circuits.",
    "replication.",
    "strict.beyond-own-counts",
    "strict.unseen-edges",
    "strict.not-a-blend",
    "strict.steering-",
]

HEADLINES = [
    Headline(
        "behaviour.positive-lambda",
        "The fitted complexity penalty λ is positive",
        "behaviour.complexity-prior",
        "λ stays positive under wider bounds",
    ),
    Headline(
        "behaviour.per-graph-wins",
        "The per-graph model beats the mixture-bias model",
        "behaviour.per-graph-beats-shared",
        "it beats one curve that knows the mixture",
    ),
    Headline(
        "geometry.orthogonal-subspaces",
        "The two graphs lie in orthogonal subspaces",
        "strict.not-a-blend",
        "they are two codes, and not one blend",
    ),
    Headline(
        "patching.late-layer-transfers",
        "A late-layer patch transfers the graph preference",
        "strict.unseen-edges",
        "it infers an edge that it was never shown",
    ),
    Headline(
        "steering.controls-near-zero",
        "Random and shuffled steering vectors have a mean effect near zero",
        "strict.steering-beats-damage",
        "the real vector does more than damage or rescale",
    ),
]

register_paper(
    Paper(
        "Belief or Circuitry? Causal Evidence for In-Context Graph Learning",
        "Kowalyshyn et al.",
        "2605.08405",
        _CLAIM_ID_PREFIXES,
        HEADLINES,
    )
)
