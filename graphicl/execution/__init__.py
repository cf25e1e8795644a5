"""Runs experiments: settings, studies, batching, dry runs and progress."""
