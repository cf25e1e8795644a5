"""Saved reports that later runs of the same model and profile are held to."""
