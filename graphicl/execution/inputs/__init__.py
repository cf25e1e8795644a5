"""Validates the arguments of a study's `outputs`, `states` and `edited`, and converts them to arrays."""
