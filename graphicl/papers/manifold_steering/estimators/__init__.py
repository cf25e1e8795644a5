"""Manifold fitting and the statistics of paths on manifolds, shared by the language tasks and the mountain car."""
