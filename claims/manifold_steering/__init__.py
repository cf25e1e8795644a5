"""Wurgaft et al., "Manifold Steering Reveals the Shared Geometry of ...", arXiv 2605.05115."""
