"""Scripted learners that represent a task's concepts with a known geometry."""
