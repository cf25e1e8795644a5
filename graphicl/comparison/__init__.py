"""Comparison of runs with baselines and with each other."""
