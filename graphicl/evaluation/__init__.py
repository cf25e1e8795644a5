"""Declares claims and evaluates them, with their preconditions, controls and witnesses."""
