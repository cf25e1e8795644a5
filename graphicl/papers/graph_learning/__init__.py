"""Kowalyshyn, Duggan, Little and Hughes, "Belief or Circuitry?", arXiv 2605.08405."""
