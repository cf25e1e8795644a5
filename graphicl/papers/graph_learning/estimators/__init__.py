"""Estimators of the graph-learning paper: pure functions from measurements to an estimate with its interval."""
