"""Wurgaft et al., "Manifold Steering", arXiv 2605.05115, on language models."""
